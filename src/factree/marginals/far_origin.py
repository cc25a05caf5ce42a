"""Jacobians of relative factors that keep their digits far from the origin.

The derivative of `a.inverse() @ b` by a turn is a difference of terms as long as the poses'
positions. At map coordinates, its rounding is enough to make a free rotation look measured.
"""

import numpy as np

from factree.autodiff.launch import Launch, Port
from factree.core.problem import Batch
from factree.geometry.poses import translation_size
from factree.initialize.gauge import Gauge, with_own_variables
from factree.initialize.similarity import Role
from factree.linear.records import run_records
from factree.nonlinear.components import Pieces
from factree.nonlinear.sparse_solver import SparseSolver
from factree.nonlinear.state import EPSILON
from factree.runtime.arrays import NONE, Floats, Indices

_FAR = 100.0  # of a piece's extent
_MOST_ROUNDING = 100 * EPSILON  # of a factor's largest derivative, times its distance


def _has_distant_piece(pieces: Pieces, of_poses: Indices, positions: Floats) -> bool:
    centres = np.zeros((pieces.count, positions.shape[1]))
    centres[of_poses] = positions  # of any one pose in each piece
    extents = np.bincount(of_poses, abs(positions - centres[of_poses]).sum(axis=1))
    distances = np.bincount(of_poses, abs(positions).sum(axis=1))
    return bool(((distances > _FAR * extents) & (extents > 0)).any())


def is_far(pieces: Pieces, values: Floats) -> bool:
    """Whether the poses of some piece lie far from the origin, for their extent."""
    for family in pieces.problem.families.values():
        if size := translation_size(family.space.manifold):
            of_poses = pieces.of_variables[family.variables]
            rows = np.flatnonzero(of_poses != NONE)
            if _has_distant_piece(pieces, of_poses[rows], family.rows_in(values)[rows, :size]):
                return True
    return False


def _rewrite(gauge: Gauge, batch: Batch, values: Floats, records: Floats) -> None:
    """Each factor is moved to the origin. If more than rounding changes, it was not relative."""
    arguments = gauge.arguments(batch, values)
    origins = gauge.positions(batch, arguments)
    for (family, _), rows in zip(batch.variables, arguments, strict=True):
        if gauge.role(family) is Role.POSITION:
            size = gauge.layouts[family].dimensions
            rows[:, :size] -= origins[:, :size]
    moved, own_values = with_own_variables(batch, arguments)
    exact = np.empty_like(records)
    ports = [*moved.ports(own_values), Port(exact), Port(np.empty((batch.count, 1)))]
    Launch().add(moved.kernel("jacobian"), ports, batch.count).run()
    rounding = _MOST_ROUNDING * abs(origins).max(axis=1) * abs(records).max(axis=1)
    is_same = abs(exact - records).max(axis=1) <= rounding
    records[is_same] = exact[is_same]


def linearize_exactly(system: SparseSolver, values: Floats) -> None:
    """For a decision on the rank. Raises if a derivative is not finite."""
    if not np.isfinite(system.linearize()):
        raise system.explain_failure()
    problem = system.problem
    if system.uses_qr and is_far(Pieces(problem), values):
        gauge = Gauge(problem, values)
        records = system.cholesky.records
        for run, batch in enumerate(problem.batches):
            if batch in gauge.relative and batch.form.residual.has_function:
                _rewrite(gauge, batch, values, run_records(records.shapes, records.values, run))
