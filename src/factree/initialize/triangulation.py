"""Starting values for the points of built-in projections, from the rays that see them."""

from typing import NamedTuple

import numpy as np

from factree.core.graph import Graph, require_graph
from factree.core.problem import Batch, Problem
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys
from factree.errors import UnderconstrainedError, VariableTypeError
from factree.factors.arguments import named_arguments
from factree.factors.projection import (
    POINT_SLOT,
    bal_projection,
    projections,
    require_values,
    rig_projection,
    stereo_projection,
)
from factree.geometry.cameras import RadialCamera, bal_pose
from factree.geometry.triangulation import intersect_rays
from factree.runtime.arrays import Floats


class Rays(NamedTuple):
    """One for each observation, in the world's frame."""

    origins: Floats
    directions: Floats
    distances: Floats  # NaN unless a stereo pair measures them


def rays_of(batch: Batch, values: Floats) -> Rays:
    kind = batch.form.residual.kind
    given = named_arguments(batch, values)
    if kind is bal_projection:
        pose = bal_pose(given["camera"])
        focal, k1, k2 = given["camera"][:, 6:].T
        seen = RadialCamera.of([focal, 0.0, 0.0, k1, k2]).unproject(given["pixel"] * [1, -1])
    else:
        pose = given["pose"] @ given["offset"] if kind is rig_projection else given["pose"]
        seen = given["camera"].unproject(given["pixel"])
    length = np.linalg.norm(seen, axis=1)
    distance = length if kind is stereo_projection else np.full(batch.count, np.nan)
    return Rays(pose.translation, pose.rotation @ (seen / length[:, np.newaxis]), distance)


def triangulate(graph: Graph, points: Keys | None = None) -> None:
    """Set points from their built-in projections: those with no value, or else `points`.

    A point goes where it is nearest to its rays. If they do not meet in front of the cameras, or
    there is only one, it goes along its first ray to the others' median distance.
    """
    problem = Problem.of(require_graph(graph))
    found = []
    if points is not None:
        graph.is_fixed(points)  # refuses what is not this graph's
    for family in problem.families.values():
        batches = [batch for batch in projections(problem) if batch.families[POINT_SLOT] is family]
        if not batches or (points is not None and points.family != family.table.family):
            continue
        for batch in batches:
            require_values(problem, batch, but=family)
        rows = np.concatenate([batch.variables[-1][1] for batch in batches])
        rays = map(np.concatenate, zip(*(rays_of(b, problem.values) for b in batches), strict=True))
        positions = intersect_rays(rows, family.count, *rays)
        ids = family.table.ids[: family.count]
        if points is None:
            wanted = problem.flags[family.variables] & HAS_VALUE == 0
            wanted &= np.bincount(rows, minlength=family.count) > 0
        else:
            wanted = np.isin(ids, points.ids)
        if (lost := wanted & np.isnan(positions[:, 0])).any():
            raise UnderconstrainedError(f"No pixel gives a ray to {family.keys(lost)}.")
        found.append((Keys(family.table.family, ids[wanted]), positions[wanted]))
    if points is not None and not found:
        raise VariableTypeError(f"{points} is not a point of a built-in projection.")
    for keys, positions in found:
        graph.set(keys, positions)
