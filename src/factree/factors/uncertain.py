"""Relative poses that their source says may be false, which every batch solve judges."""

from typing import Any

from factree.core.factor import Factors, factor
from factree.core.mixture import NULL_WEIGHT, MixtureKind, max_mixture
from factree.core.noise import Noise
from factree.core.problem import Batch
from factree.core.variables import Keys
from factree.factors.motion import between
from factree.geometry.spatial import SE3


@factor(relative_pose="measured")
def uncertain_edge(a: SE3, b: SE3, measured: SE3) -> Any:
    return between.function(a, b, measured)


def uncertain_edges(a: Keys, b: Keys, measured: SE3, noise: Noise) -> Factors:
    """Each has a null hypothesis, so that a solver which cannot reject does not trust it either."""
    return max_mixture(uncertain_edge(a, b, measured, noise=noise), null_weight=NULL_WEIGHT)


def is_uncertain(batch: Batch) -> bool:
    kind = batch.form.residual.kind
    return isinstance(kind, MixtureKind) and kind.wrapped[0].kind is uncertain_edge
