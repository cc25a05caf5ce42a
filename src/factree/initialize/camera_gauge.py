"""Holds the gauge of a bundle adjustment, by fixing a camera and one coordinate of another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.graph import Graph, require_graph
from factree.core.problem import Batch, Problem
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import UnderconstrainedError, VariableTypeError
from factree.factors.projection import (
    POINT_SLOT,
    projections,
    require_values,
    rig_projection,
    stereo_projection,
)
from factree.geometry.cameras import bal_pose


def _measures_scale(problem: Problem, batch: Batch) -> bool:
    kind = batch.form.residual.kind
    if kind is not rig_projection or batch.families[1] is None:
        return kind in (stereo_projection, rig_projection)
    return bool((problem.flags[batch.members()[1]] & FIXED).any())


def has_free_gauge(graph: Graph) -> bool:
    return is_unanchored(Problem.of(require_graph(graph)))


def is_unanchored(problem: Problem) -> bool:
    """Whether it has only built-in projections, and none of their poses or points is fixed."""
    pinned = problem.pinned()
    batches = projections(problem)
    ends = (batch.families[slot] for batch in batches for slot in (0, POINT_SLOT))
    is_anchored = any(family is None or pinned[family.variables].any() for family in ends)
    return 0 < len(batches) == len(problem.batches) and not is_anchored


def fix_gauge(graph: Graph, *, scale: bool | None = None) -> tuple[Keys, ...]:
    """Hold what images cannot determine, so that covariances exist. Returns the cameras it holds.

    It fixes the pose with the most observations and, for the scale, one coordinate of a distant
    one. `scale=None` leaves the scale free if a stereo pair or a fixed rig offset measures it.
    """
    problem = Problem.of(require_graph(graph))
    batches = [batch for batch in projections(problem) if batch.families[0] is not None]
    if not batches:
        raise VariableTypeError("No built-in projection has a pose to fix. Use graph.fix.")
    family = batches[0].variables[0][0]
    for batch in batches:
        require_values(problem, batch, but=batch.families[POINT_SLOT])
    counts: NDArray[Any] = sum(
        np.bincount(batch.variables[0][1], minlength=family.count)
        for batch in batches
        if batch.families[0] is family
    ) + np.zeros(family.count)
    numbers = family.rows_in(problem.values)
    is_bal = family.space.manifold is None
    poses = bal_pose(numbers) if is_bal else family.space.from_rows(numbers)
    anchor = int(counts.argmax())
    # How each camera's translation changes when the scene is scaled about the anchor.
    baselines = poses.translation - poses.translation[anchor]
    baselines = abs(poses.rotation.inverse() @ baselines if is_bal else baselines)
    baselines[counts < np.median(counts[counts > 0]) / 2] = 0
    farthest, axis = map(int, np.unravel_index(baselines.argmax(), baselines.shape))
    if scale is None:
        scale = not any(_measures_scale(problem, batch) for batch in batches)
    if scale and baselines[farthest, axis] == 0:
        raise UnderconstrainedError("All the cameras are at one place, so none can hold the scale.")
    held = [family.table.family[int(family.table.ids[row])] for row in (anchor, farthest)]
    graph.fix(held[0], range(6))
    if scale:
        graph.fix(held[1], [axis + 3 * is_bal])
    return tuple(held[: 1 + scale])
