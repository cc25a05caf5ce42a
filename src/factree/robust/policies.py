"""The rejection policies by name, and the choice that `robust=True` makes among them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factree.factors.uncertain import is_uncertain
from factree.robust import reweighting
from factree.robust.candidates import Candidates
from factree.robust.consensus import grow_consensus
from factree.robust.estimate import Estimate
from factree.robust.exchange import exchange_closures
from factree.robust.rrr import check_clusters
from factree.runtime.arrays import Mask

_FEW_OUTLIERS = 0.02  # so small a share of the sightings does not mislead graduation


class Policy(NamedTuple):
    find_inliers: Callable[[Estimate], Mask]
    """From the estimate's values, which it leaves near the fit of the inliers."""
    refine: Callable[[Estimate, Mask], Mask] = lambda _estimate, inliers: inliers
    """A slower local search that improves the inliers. It runs once, on the final ones."""


POLICIES = {
    "consensus": Policy(grow_consensus, exchange_closures),
    "gnc-tls": Policy(reweighting.graduated_truncation),
    "gnc-gm": Policy(reweighting.graduated_geman_mcclure),
    "switchable": Policy(reweighting.switch_constraints),
    "max-mixture": Policy(reweighting.mix_with_null),
    "rrr": Policy(check_clusters),
}


def _are_mostly_sightings(candidates: Candidates) -> bool:
    sightings = sum(
        candidates.mask[own].sum()
        for batch, own in candidates.batches()
        if len({family for family, _ in batch.variables}) > 1
    )
    return bool(2 * sightings > candidates.mask.sum())


def _has_uncertain_steps(candidates: Candidates) -> bool:
    """Consensus grows from the steps, so it would blame the closures across a false one."""
    batches = zip(candidates.whole.batches, candidates.slices, strict=True)
    return any(is_uncertain(batch) and candidates.odometry[own].any() for batch, own in batches)


def _graduated_from_least_squares(estimate: Estimate) -> Mask:
    """Dead reckoning meets every step exactly, so a false one shows only after a fit."""
    estimate.fit(np.ones_like(estimate.candidates.mask))
    return reweighting.graduated_truncation(estimate)


def apply_default_policy(estimate: Estimate) -> tuple[str, Mask]:
    """The name of the policy that suits the graph, and its inliers.

    Consensus needs odometry to grow from, and a factorisation of the whole graph. With landmarks,
    graduation is quicker, and can pull right a map whose odometry drifts far more than its noise
    allows. Many false sightings can mislead it, so then both are tried.
    """
    candidates = estimate.candidates
    start = estimate.values
    if estimate.is_trajectory and not _are_mostly_sightings(candidates):
        inliers = grow_consensus(estimate)
        if _has_uncertain_steps(candidates) and not inliers[candidates.mask].all():
            rival = estimate.try_rival(start, _graduated_from_least_squares)
            if rival is not None:
                return "gnc-tls", rival
        return "consensus", inliers
    inliers = reweighting.graduated_truncation(estimate) | ~candidates.mask
    are_many = (~inliers).sum() > _FEW_OUTLIERS * candidates.mask.sum()
    if estimate.is_trajectory and are_many:
        rival = estimate.try_rival(start, grow_consensus)
        if rival is not None:
            return "consensus", rival
    return "gnc-tls", inliers
