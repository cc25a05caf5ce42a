"""The regions in which variables lie with some probability."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.problem import Family, Problem, Selection
from factree.core.variables import Keys
from factree.errors import InvalidValueError, VariableTypeError
from factree.plot.places import Places, positions_of
from factree.plot.subject import Drawable
from factree.runtime.arrays import NONE, Floats

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

_MOST_CHOSEN = {"pose": 50, "camera": 50, "point": 200}
_STEP = 1e-4
_ANGLES = np.linspace(0, 2 * math.pi, 49)


def _slopes(family: Family, rows: Floats) -> Floats:
    """The position's Jacobian by a step, from finite differences, which suit every type."""

    def moved(step: Floats) -> Floats:
        if family.space.manifold is None:
            return positions_of(family, rows + step)
        return positions_of(family, family.space.from_rows(rows).retract(step).params)

    steps = _STEP * np.eye(family.space.dim)
    return np.stack([moved(step) - moved(-step) for step in steps], axis=-1) / (2 * _STEP)


class Regions(NamedTuple):
    """Ellipses or ellipsoids, with a column of `directions` for each of their `radii`."""

    centres: Floats
    radii: Floats
    directions: Floats

    def outlines(self) -> Floats:
        """Shape (curves, points, axes): an ellipse, or an ellipsoid's three principal ones."""
        size = self.centres.shape[1]
        circles = np.zeros((size * (size - 1) // 2, size, len(_ANGLES)))
        for number, circle in enumerate(circles):
            circle[[number, (number + 1) % size]] = np.cos(_ANGLES), np.sin(_ANGLES)
        rings = ((self.directions * self.radii[:, np.newaxis])[:, np.newaxis] @ circles).swapaxes(
            -1, -2
        )
        curves: Floats = rings + self.centres[:, np.newaxis, np.newaxis]
        return curves.reshape(-1, len(_ANGLES), size)


def _regions(
    problem: Problem,
    estimate: "Solution | Smoother",
    places: Places,
    variables: Selection | None,
    confidence: float,
    axes: Sequence[int],
) -> Regions:
    """Without `variables`, they are spread evenly over what is determined of each family."""
    from scipy.special import chdtri

    wanted = places.is_placed
    size = len(axes)
    if variables is None:
        wanted &= problem.structure.numbers != NONE
        if isinstance(estimate, Solution):
            families = problem.families.values()
            everything = (Keys(f.table.family, f.table.ids[: f.count]) for f in families)
            determined = wanted & np.concatenate(list(map(estimate.is_determined, everything)))
            wanted = determined if determined.any() else wanted  # then the refusal says why
    else:
        wanted &= np.bincount(problem.select(variables), minlength=len(wanted)) > 0
    centres = [np.empty((0, size))]
    covariances = [np.empty((0, size, size))]
    for family, role in places.roles.items():
        rows = np.flatnonzero(wanted[family.variables])
        if not len(rows):
            continue
        if variables is None:
            rows = rows[:: -math.ceil(len(rows) / _MOST_CHOSEN[role])]
        slopes = _slopes(family, family.rows_in(problem.values)[rows])
        slopes = np.pad(slopes, [(0, 0), (0, 3 - slopes.shape[1]), (0, 0)])[:, axes]
        blocks = estimate.covariance(Keys(family.table.family, family.table.ids[rows]))
        covariances.append(slopes @ blocks @ slopes.swapaxes(-1, -2))
        centres.append(places.xyz[family.variables][rows][:, axes])
    variances, directions = np.linalg.eigh(np.concatenate(covariances))
    radii = np.sqrt(variances.clip(0) * chdtri(size, 1 - confidence))
    return Regions(np.concatenate(centres), radii, directions)


def require_confidence(confidence: float) -> None:
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise InvalidValueError(f"confidence must lie between 0 and 1, not {confidence!r}.")


def chosen_regions(
    problem: Problem,
    item: Drawable,
    places: Places,
    covariances: bool | Selection | None,
    confidence: float,
    axes: Sequence[int],
) -> Regions | None:
    """For the option `covariances`, which is True, some variables, or false."""
    if covariances is False or covariances is None:
        return None
    if isinstance(item, Graph):
        raise VariableTypeError("Covariances belong to a solution. Pass what ft.solve gave.")
    variables = None if covariances is True else covariances
    return _regions(problem, item, places, variables, confidence, axes)
