"""Prepares and checks graphs of the built-in projections: first points, depths, and the gauge."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from factree.core.graph import Graph, require_graph
from factree.core.group import Handle
from factree.core.problem import Batch, Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys
from factree.errors import HandleError, MissingValueError, UnderconstrainedError, VariableTypeError
from factree.factors.projection import (
    DEPTHS,
    bal_projection,
    depths,
    rig_projection,
    stereo_projection,
)
from factree.geometry.cameras import RadialCamera, bal_pose
from factree.geometry.triangulation import intersect_rays
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.batch.solution import Solution


def projections(problem: Problem) -> list[Batch]:
    return [batch for batch in problem.batches if batch.form.residual.kind in DEPTHS]


def _require_values(problem: Problem, batch: Batch, but: Family | None = None) -> None:
    for family, rows in batch.variables:
        unset = problem.flags[family.variables][rows] & HAS_VALUE == 0
        if family is not but and unset.any():
            missing = family.keys(np.unique(rows[unset]))
            raise MissingValueError(f"{missing} has no value. Call graph.set.")


def _problem(graph: Graph) -> Problem:
    require_graph(graph)
    return Problem.of(graph)


def behind_camera(graph: Graph, handle: Handle, solution: "Solution | None" = None) -> Any:
    """For each of some built-in projections, whether its point is not in front of its camera.

    That is at the graph's values, or at the solution's.
    """
    problem = _problem(graph)
    graph.group_of(handle)  # refuses what is not this graph's
    if handle.group.key.form.residual.kind not in DEPTHS:
        raise VariableTypeError(f"{handle.name} is not a built-in projection.")
    problem = problem if solution is None else solution.applied_to(problem)
    found = np.full(handle.group.count, -1, np.int8)
    for batch in problem.batches:
        if batch.group is handle.group:
            _require_values(problem, batch)
            found[batch.rows_in_group] = depths(batch, problem.values) <= 0
    if (found[handle.rows] < 0).any():
        raise HandleError(f"Some of these {handle.name} factors were removed.")
    return found[handle.rows] == 1


def count_points_behind(problem: Problem, values: Floats) -> int | None:
    """The points that are behind a camera that sees them; None if nothing is a projection."""
    is_behind = np.zeros(len(problem.flags), np.bool_)
    batches = projections(problem)
    for batch in batches:
        if batch.families[-2] is not None:
            is_behind[batch.members()[-1][depths(batch, values) <= 0]] = True
    return int(is_behind.sum()) if batches else None


def _rays(batch: Batch, values: Floats) -> tuple[Floats, Floats, Any]:
    """Each observation's origin and direction, and its distance if it measures that."""
    kind = batch.form.residual.kind
    spaces = batch.form.residual.spaces
    *leading, _, pixel = (
        space.from_rows(array.repeat(batch.count // len(array), 0) if rows is None else array[rows])
        for space, (array, rows) in zip(spaces, batch.ports(values), strict=False)
    )
    if kind is bal_projection:
        pose = bal_pose(leading[0])
        (focal, k1, k2) = leading[0][:, 6:].T
        seen = RadialCamera.of([focal, 0.0, 0.0, k1, k2]).unproject(pixel * [1, -1])
    else:
        pose = leading[0] @ leading[1] if kind is rig_projection else leading[0]
        seen = leading[-1].unproject(pixel)
    length = np.linalg.norm(seen, axis=1)
    distance = length if kind is stereo_projection else np.full(batch.count, np.nan)
    return pose.translation, pose.rotation @ (seen / length[:, np.newaxis]), distance


def triangulate(graph: Graph, points: Keys | None = None) -> None:
    """Set points from their built-in projections: those with no value, or else `points`.

    A point goes where it is nearest to its rays. If they do not meet in front of the cameras, or
    there is only one, it goes along its first ray to the others' median distance.
    """
    problem = _problem(graph)
    found = []
    if points is not None:
        graph.is_fixed(points)  # refuses what is not this graph's
    for family in problem.families.values():
        batches = [batch for batch in projections(problem) if batch.families[-2] is family]
        if not batches or (points is not None and points.family != family.table.family):
            continue
        for batch in batches:
            _require_values(problem, batch, but=family)
        rows = np.concatenate([batch.variables[-1][1] for batch in batches])
        rays = map(np.concatenate, zip(*(_rays(b, problem.values) for b in batches), strict=True))
        places = intersect_rays(rows, family.count, *rays)
        ids = family.table.ids[: family.count]
        if points is None:
            wanted = problem.flags[family.variables] & HAS_VALUE == 0
            wanted &= np.bincount(rows, minlength=family.count) > 0
        else:
            wanted = np.isin(ids, points.ids)
        if (lost := wanted & np.isnan(places[:, 0])).any():
            raise UnderconstrainedError(f"No pixel gives a ray to {family.keys(lost)}.")
        found.append((Keys(family.table.family, ids[wanted]), places[wanted]))
    if points is not None and not found:
        raise VariableTypeError(f"{points} is not a point of a built-in projection.")
    for keys, places in found:
        graph.set(keys, places)


def _measures_scale(problem: Problem, batch: Batch) -> bool:
    kind = batch.form.residual.kind
    if kind is not rig_projection or batch.families[1] is None:
        return kind in (stereo_projection, rig_projection)
    return bool((problem.flags[batch.members()[1]] & FIXED).any())


def has_free_gauge(graph: Graph) -> bool:
    return is_unanchored(_problem(graph))


def is_unanchored(problem: Problem) -> bool:
    """Whether it has only built-in projections, and none of their poses or points is fixed."""
    pinned = problem.pinned()
    batches = projections(problem)
    ends = (batch.families[slot] for batch in batches for slot in (0, -2))
    is_anchored = any(family is None or pinned[family.variables].any() for family in ends)
    return 0 < len(batches) == len(problem.batches) and not is_anchored


def fix_gauge(graph: Graph, *, scale: bool | None = None) -> tuple[Keys, ...]:
    """Hold what images cannot determine, so that covariances exist. Returns the cameras it holds.

    It fixes the pose with the most observations and, for the scale, one coordinate of a distant
    one. `scale=None` leaves the scale free if a stereo pair or a fixed rig offset measures it.
    """
    problem = _problem(graph)
    batches = [batch for batch in projections(problem) if batch.families[0] is not None]
    if not batches:
        raise VariableTypeError("No built-in projection has a pose to fix. Use graph.fix.")
    family = batches[0].variables[0][0]
    for batch in batches:
        _require_values(problem, batch, but=batch.families[-2])
    counts: NDArray[Any] = sum(
        np.bincount(batch.variables[0][1], minlength=family.count)
        for batch in batches
        if batch.families[0] is family
    ) + np.zeros(family.count)
    numbers = family.rows_in(problem.values)
    is_bal = family.space.manifold is None
    poses = bal_pose(numbers) if is_bal else family.space.from_rows(numbers)
    anchor = int(counts.argmax())
    # How each camera's translation changes when the scene grows about the anchor.
    growth = poses.translation - poses.translation[anchor]
    growth = abs(poses.rotation.inverse() @ growth if is_bal else growth)
    growth[counts < np.median(counts[counts > 0]) / 2] = 0
    ruler, axis = map(int, np.unravel_index(growth.argmax(), growth.shape))
    if scale is None:
        scale = not any(_measures_scale(problem, batch) for batch in batches)
    if scale and growth[ruler, axis] == 0:
        raise UnderconstrainedError("All the cameras are at one place, so none can hold the scale.")
    held = [family.table.family[int(family.table.ids[row])] for row in (anchor, ruler)]
    graph.fix(held[0], range(6))
    if scale:
        graph.fix(held[1], [axis + 3 * is_bal])
    return tuple(held[: 1 + scale])
