"""Bends a dense map so that it follows its poses, by an embedded deformation graph.

Each node has a rigid motion (Sumner et al., 2007). It is tied to the corrections of the poses that
saw its points, as in Kintinuous (Whelan et al., 2015), and to the motions of its neighbours.
"""

import logging
import math
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from factree.api import solve
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import Variables
from factree.errors import (
    InvalidValueError,
    NumericalError,
    ShapeError,
    VariableTypeError,
    within_memory,
)
from factree.factors.motion import between, prior
from factree.geometry import checks
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3, Sim3
from factree.mapping.lattice import Lattice, blend, lattice_of
from factree.mapping.passes import inferred_poses, progress_of
from factree.mapping.poses import as_poses
from factree.runtime.arrays import Floats, Indices

_SAMPLED_POINTS = 20_000  # that tie nodes to poses
_DEFAULT_CUBES = 2_000  # so that the solve takes under a second
_SPACING_GROWTH = 1.2
_FINEST_SPACING = 0.25  # of the sensor's range, within which one pose's correction holds
_STIFFNESS = 0.25  # the weight of an edge, where each node's ties weigh 1 together
_LARGE_STRAIN = 0.5  # of the distance between nodes; drift causes a few percent
_LEAST_WEIGHT = 1e-3  # of a corner, whose points may all lie on the far side of their cubes


def _checked_points(points: ArrayLike) -> Floats:
    array = checks.shaped(points, (3,), "The points")
    if not np.isfinite(array.sum()):
        checks.require(np.isfinite(array).all(axis=-1), "The point", "holds NaN or infinity")
    return array


def _checked_poses(before: Any, after: Any) -> tuple[SE3, SE3]:
    for given in (before, after):
        if isinstance(given[0] if isinstance(given, list | tuple) and given else given, Sim3):
            raise VariableTypeError("deform takes rigid poses, SE3 or SE2, and not Sim3.")
    old = as_poses(before, "before")
    new = as_poses(after, "after")
    if len(old) != len(new):
        raise ShapeError(f"There are {len(old):,} poses before, but {len(new):,} after.")
    return old, new


def _checked_indices(seen_from: ArrayLike, shape: tuple[int, ...], count: int) -> Indices:
    checks.require_unmasked(seen_from, "seen_from")
    indices = np.asarray(seen_from)
    if indices.size and indices.dtype.kind not in "iu":
        raise VariableTypeError(f"seen_from must be integers, not {indices.dtype}.")
    if indices.shape not in (shape, ()):
        raise ShapeError(f"seen_from must have the points' shape {shape}, not {indices.shape}.")
    complaint = f"must be the index of a pose, from 0 to {count - 1:,}"
    checks.require((indices >= 0) & (indices < count), "seen_from", complaint)
    return np.broadcast_to(indices, shape).astype(np.int32).ravel()


def _default_spacing(sample: Floats, positions: Floats, sensor_range: float) -> float:
    """No finer than the poses lie, since the steps between their corrections would show."""
    gaps = np.asarray(KDTree(positions).query(positions, 2)[0])[:, 1]
    spacing = max(_FINEST_SPACING * sensor_range, np.median(gaps) if len(gaps) > 1 else 0) or 1.0
    offsets = sample - sample[0]
    while len(np.unique(np.floor(offsets / spacing), axis=0)) > _DEFAULT_CUBES:
        spacing *= _SPACING_GROWTH
    return float(spacing)


def _shifts(translations: Floats) -> SE3:
    return SE3.from_parts(translation=translations, rotation=SO3.identity())


def _node_motions(
    lattice: Lattice, corrections: SE3, points: Floats, rows: NDArray[np.intp], poses: Indices
) -> SE3:
    """In the lattice's coordinates, as the corrections are. `poses` saw the points in `rows`."""
    pairs = lattice.cell_nodes[lattice.point_cells[rows]] * len(corrections) + poses[:, np.newaxis]
    ties, places = np.unique(pairs.ravel(), return_inverse=True)
    tied_nodes, tied_poses = np.divmod(ties, len(corrections))
    weights = np.bincount(places, lattice.weights(points, rows).ravel() + _LEAST_WEIGHT)
    sigmas = np.sqrt(np.bincount(tied_nodes, weights)[tied_nodes] / weights)

    nodes = Variables("node", SE3)[np.arange(len(lattice.node_positions))]
    at_rest = _shifts(lattice.node_positions)
    targets = corrections[tied_poses] @ at_rest[tied_nodes]
    heaviest = np.lexsort([weights, tied_nodes])[np.bincount(tied_nodes).cumsum() - 1]
    first, second = lattice.edges()
    offsets = at_rest[first].inverse() @ at_rest[second]
    graph = Graph()
    graph.set(nodes, targets[heaviest])
    graph.add(prior(nodes[tied_nodes], targets, noise=Noise.sigma(sigmas[:, np.newaxis])))
    graph.add(between(nodes[first], nodes[second], offsets, noise=Noise.sigma(_STIFFNESS**-0.5)))
    solution = solve(graph, initialize=False)  # every node starts beside its optimum
    if not solution.converged:
        raise NumericalError(
            f"The deformation did not converge: {solution.reason}. Are the poses before and after "
            "in the same order?"
        )
    motions: SE3 = solution[nodes] @ at_rest.inverse()
    return motions


def _warn_of_strain(lattice: Lattice, motions: SE3, *, knows_passes: bool) -> None:
    first, second = lattice.edges()
    positions = lattice.node_positions[second]
    strains = np.linalg.norm(motions[first] @ positions - motions[second] @ positions, axis=1)
    if strains.max() > _LARGE_STRAIN:
        logging.getLogger("factree").warning(
            "The map is strained by %.0f%% near %s, where the poses' corrections disagree. %s",
            100 * strains.max(),
            lattice.origin + lattice.spacing * positions[strains.argmax()],
            "Are the poses in order of time?"
            if knows_passes
            else "If two passes meet there, seen_from lets them move apart.",
        )


def _deform_in_place(
    points: Floats,
    normals: Floats,
    before: SE3,
    after: SE3,
    seen_from: Indices | None,
    spacing: float | None,
    *,
    infers_poses: bool,
) -> None:
    positions = before.translation
    tree = KDTree(positions)

    def poses_of(rows: NDArray[np.intp]) -> Indices:
        found = tree.query(points[rows])[1] if seen_from is None else seen_from[rows]
        return np.asarray(found, np.int32)

    sampled_count = min(len(points), _SAMPLED_POINTS)
    sampled = np.random.default_rng(0).choice(len(points), sampled_count, replace=False)
    ranges = np.linalg.norm(points[sampled] - positions[poses_of(sampled)], axis=1)
    sensor_range = float(np.median(ranges))
    spacing = spacing or _default_spacing(points[sampled], positions, sensor_range)
    if infers_poses:
        seen_from = inferred_poses(points, points[sampled], before, after, sensor_range, spacing)
    if seen_from is None:
        bins = np.zeros(len(points), np.int32)
    else:  # a bin lasts until the view has moved on
        bins = progress_of(before, sensor_range, spacing).astype(np.int32)[seen_from]
    lattice = lattice_of(points, spacing, bins)

    # In the lattice's coordinates the result depends on neither the unit nor the world's origin.
    new_origin = after[0] @ (before[0].inverse() @ lattice.origin)
    old = SE3.from_parts(translation=lattice.coordinates(positions), rotation=before.rotation)
    new_positions = (after.translation - new_origin) / spacing
    new = SE3.from_parts(translation=new_positions, rotation=after.rotation)
    rows = np.union1d(sampled, lattice.covering_rows())
    motions = _node_motions(lattice, new @ old.inverse(), points, rows, poses_of(rows))
    _warn_of_strain(lattice, motions, knows_passes=seen_from is not None)
    matrices = motions.to_matrix()[:, :3].copy()
    matrices[..., 3] = spacing * matrices[..., 3] + new_origin
    blend(lattice, matrices, points, normals)


@within_memory("Deforming this map")
def deform(
    points: ArrayLike,
    before: Any,
    after: Any,
    *,
    seen_from: ArrayLike | Literal["nearest"] | None = None,
    normals: ArrayLike | None = None,
    spacing: float | None = None,
) -> Any:
    """Bend a cloud or a mesh's vertices, without seams, as poses moved from `before` to `after`.

    `points` has shape (..., 3), in the world frame of `before`. The poses are in order of time.
    `seen_from` is the index of the pose that saw each point, which lets two passes over one place
    move apart. Without it, a point follows the nearest poses. If two passes then disagree, the
    points' order must tell them apart, or the map is refused. "nearest" moves them together.
    `spacing` is the distance between the nodes of the deformation graph.
    Returns the moved points, or with `normals` the moved points and normals.
    """
    moved = _checked_points(points)
    turned = np.empty((0, 3)) if normals is None else checks.as_array(normals, "The normals")
    if normals is not None and turned.shape != moved.shape:
        raise ShapeError(f"The points have shape {moved.shape}, but the normals {turned.shape}.")
    old, new = _checked_poses(before, after)
    indices = None
    if not (seen_from is None or (isinstance(seen_from, str) and seen_from == "nearest")):
        indices = _checked_indices(seen_from, moved.shape[:-1], len(old))
    if spacing is not None and not (isinstance(spacing, Real) and 0 < spacing < math.inf):
        raise InvalidValueError(f"spacing must be a positive length, not {spacing!r}.")
    if moved.size:
        length = None if spacing is None else float(spacing)
        _deform_in_place(
            moved.reshape(-1, 3),
            turned.reshape(-1, 3),
            old,
            new,
            indices,
            length,
            infers_poses=seen_from is None,
        )
    return moved if normals is None else (moved, turned)
