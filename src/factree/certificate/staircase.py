"""The Riemannian staircase (Boumal, 2015) on one connected pose graph.

Where the dual matrix has a negative eigenvalue, its eigenvector leads downhill in one more
dimension. A lifted minimum that passes the test solves the semidefinite relaxation.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from factree.certificate.dual import Dual
from factree.certificate.lifted import Minimizer
from factree.certificate.objective import Edges
from factree.nonlinear.sparse_solver import Analysis
from factree.runtime.arrays import Floats

RELATIVE_GAP = 1e-5
_ROUNDING_GAP = 1e-14  # of the sum of the weights, for a graph with no noise
_MOST_GAP = 1e-2  # of the objective and the least weight of a rotation
_STATIONARY = 0.05  # of the allowed gap: the most by which the trace may miss the objective
_MOST_EXTRA_RANKS = 6
_STEP_LENGTHS = 2.0 ** np.arange(2, -12, -1)


class Proof(NamedTuple):
    objective: float  # of the local minimum below the start
    best_objective: float
    best: Any  # poses
    lower_bound: float
    allowed_gap: float
    has_solved_relaxation: bool


def _orthonormalized(blocks: Floats, size: int) -> Floats:
    """With the nearest orthonormal rows; at the lowest rank, with the nearest rotations."""
    left, _, right = np.linalg.svd(blocks[:, :size], full_matrices=False)
    if blocks.shape[2] == size:
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[:, np.newaxis]
    return np.concatenate([left @ right, blocks[:, size:]], axis=1)


def _blocks_of(poses: Any) -> Floats:
    blocks: Floats = poses.to_matrix()[:, : poses.point_size].swapaxes(-1, -2)
    return blocks


def _rounded(edges: Edges, blocks: Floats) -> Any:
    """Ordinary poses, from the subspace that holds most of the lifted rotations."""
    size = edges.dimension
    rows = blocks[:, :size].reshape(-1, blocks.shape[2])
    projected = blocks @ np.linalg.eigh(rows.T @ rows).eigenvectors[:, -size:]
    if np.sign(np.linalg.det(projected[:, :size])).sum() < 0:
        projected[..., 0] *= -1
    matrices = np.tile(np.eye(blocks.shape[1]), (len(blocks), 1, 1))
    matrices[:, :size] = _orthonormalized(projected, size).swapaxes(-1, -2)
    group: Any = edges.space.manifold
    return group.from_matrix(matrices)


def _escaped(edges: Edges, blocks: Floats, direction: Floats) -> Floats:
    """The lowest of some steps along a direction, into a new dimension."""
    steps = (np.dstack([blocks, length * direction]) for length in _STEP_LENGTHS)
    return min((_orthonormalized(step, edges.dimension) for step in steps), key=edges.objective)


def prove(
    edges: Edges, start: Any, threads: int, earlier: Analysis | None, *, may_climb: bool
) -> Proof:
    """The first of the poses `start` must lie at the origin."""
    size = edges.dimension
    dual = Dual(edges, len(start), threads)
    minimizer = Minimizer(edges, threads, earlier)
    best, objective = minimizer.ordinary(start)
    best_objective = objective
    blocks = _blocks_of(best)
    lower_bound = 0.0

    def allowed_gap(value: float) -> float:
        return RELATIVE_GAP * value + _ROUNDING_GAP * dual.total_weight

    def passes(point: Floats, value: float) -> bool:
        """Half of the gap is for the shift, and half for a point that is not quite stationary."""
        nonlocal lower_bound
        dual.set_multipliers(point)
        if abs(dual.trace - value) > _STATIONARY * allowed_gap(value):
            dual.set_multipliers(dual.with_best_translations(point))
        if dual.proves(gap := allowed_gap(value) / 2):
            lower_bound = max(lower_bound, dual.trace - gap)
        return value - lower_bound <= allowed_gap(value)

    is_solved = passes(blocks, objective)
    while not is_solved:
        gap = dual.least_gap(allowed_gap(best_objective) / 2)
        lower_bound = max(lower_bound, dual.trace - gap)
        if not may_climb or math.isinf(gap) or blocks.shape[2] == size + _MOST_EXTRA_RANKS:
            break
        blocks, relaxed = minimizer.lifted(_escaped(edges, blocks, dual.least_eigenvector()))
        rounded, value = minimizer.ordinary(_rounded(edges, blocks))
        if value < best_objective:
            best = rounded
            best_objective = value
            is_solved = passes(_blocks_of(best), value)
        is_solved = is_solved or passes(blocks, relaxed)
    lower_bound = min(lower_bound, best_objective)
    gap = allowed_gap(best_objective)
    # One very stiff edge makes the rounding so large that it would cover any local minimum.
    least_weight = float(edges.roots[:, 0].min()) ** 2
    if gap > _MOST_GAP * (best_objective + least_weight):
        gap = RELATIVE_GAP * best_objective
        is_solved = False
    return Proof(objective, best_objective, best, lower_bound, gap, is_solved)
