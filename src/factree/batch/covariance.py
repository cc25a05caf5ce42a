"""The marginal covariance of each variable at a solution."""

import functools

import numpy as np

from factree.batch.moving_values import EPSILON
from factree.batch.sparse_system import Analysis, SparseSystem
from factree.batch.timing import Stopwatch
from factree.elimination.graph import NONE, Indices
from factree.errors import UnderconstrainedError
from factree.geometry.spaces import Space
from factree.linear.front import Floats
from factree.linear.inverse import SelectedInverse
from factree.model.problem import Family, Problem
from factree.model.residual import flatten, trace_step
from factree.model.table import FIXED
from factree.trace.derivatives import gradients_at_zero
from factree.trace.expr import Tape
from factree.trace.launch import Compiled, Launch, Port, compile_program
from factree.trace.program import Program

# Rounding H changes its inverse by about EPSILON * sum(H[k, k] * inverse[k, k]), relatively.
# A free direction whose pivot is rounding error, and so escapes notice, makes that about 1.
_MOST_RELATIVE_ERROR = 0.02


@functools.cache
def _shift_to_retract_kernel(space: Space) -> Compiled:
    """The matrix that takes a small `shift` to the `retract` that has the same effect."""
    tape = Tape()
    value, step = tape.inputs(0, space.size), tape.inputs(-1, space.dim)
    local = space.wrap(value).local(space.wrap(trace_step(space, value, step, shift=True)))
    rows = gradients_at_zero(flatten(local, f"{space}.local"), step)
    return compile_program(
        Program(1, [[row.get(k, 0.0) for row in rows for k in range(space.dim)]])
    )


class Marginals:
    def __init__(self, problem: Problem, analysis: Analysis, values: Floats) -> None:
        system = SparseSystem(problem, analysis, values, Stopwatch(""))
        if not np.isfinite(system.linearize()):
            raise system.explain_failure()
        system.factorize(0.0)
        system.require_determined()
        diagonal = system.diagonal()
        self._inverse = SelectedInverse(system.cholesky)
        self._problem, self._values, self._first_unknown = problem, values, system.first_unknown
        errors = self._inverse.blocks(np.arange(len(diagonal), dtype=np.int32), 1).ravel()
        errors = abs(errors) * diagonal * EPSILON
        if not errors.sum() < _MOST_RELATIVE_ERROR:
            raise system.undetermined(~(errors < 1e-4 * errors.max()))

    def of(self, family: Family, rows: Indices) -> Floats:
        firsts, dim = self._first_unknown[family.variables][rows], family.space.dim
        unused = (firsts == NONE) & (self._problem.flags[family.variables][rows] & FIXED == 0)
        if unused.any():
            raise UnderconstrainedError(
                f"{family.keys(rows[unused])} has no factor, and so no covariance."
            )
        blocks = self._inverse.blocks(firsts, dim)
        if not family.shifts:
            return blocks
        changes = np.empty_like(blocks)
        ports = Port(family.rows_in(self._values)[rows]), Port(changes.reshape(-1, dim * dim))
        Launch().add(_shift_to_retract_kernel(family.space), ports, len(rows)).run()
        return changes @ blocks @ changes.mT
