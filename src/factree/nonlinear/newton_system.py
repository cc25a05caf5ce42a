"""The linear system of Newton's method on the optimality conditions, condensed for Cholesky."""

import math
from typing import NamedTuple

import numpy as np

from factree.core.problem import Problem
from factree.linear import sparse_rows
from factree.linear.cholesky import Cholesky
from factree.linear.records import dot
from factree.nonlinear import primal_dual, scaling
from factree.nonlinear.bounded_state import BoundedState
from factree.nonlinear.curvature import Curvature
from factree.nonlinear.primal_dual import Rows, Sums
from factree.nonlinear.sparse_solver import Analysis
from factree.nonlinear.state import EPSILON
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Mask

_MOST_STIFFNESS = 1e6
_LEAST_PIVOT = 1e-14  # of its diagonal entry
_MOST_ROUNDING = 0.1  # of a step's square in the matrix
_LEAST_DAMPING = 0.05
_DAMPING_FALL = 3.0
_DAMPING_RISE = 5.0


class NewtonStep(NamedTuple):
    vector: Floats
    decrement: float  # half its square in the Hessian of the Lagrangian
    sums: Sums


class NewtonSystem:
    """A constraint's compliance is its variance over a stiffness, as high as rounding allows.

    Where the constraints' curvature makes the matrix indefinite, the part `damping` of it is left
    out. That shortens the step in the metric of the measurements, whatever the units.
    """

    scales: Floats

    def __init__(
        self, problem: Problem, analysis: Analysis, values: Floats, clock: Stopwatch
    ) -> None:
        self.analysis = analysis
        layout = analysis.symbolic.layout
        first_unknown = layout.first_unknown.take(analysis.structure.numbers)
        self.state = state = BoundedState(
            problem, values, first_unknown, layout.unknown_count, analysis.threads, clock
        )
        self._jacobian = jacobian = state.evaluator
        self._cholesky = Cholesky(analysis.symbolic)
        self._curvature = Curvature(problem, state.trial, jacobian.rows, self._cholesky.records)
        self.rows = Rows.of(
            np.append(jacobian.is_constraint, state.sides.signs != 0),
            np.append(jacobian.signs, state.sides.signs),
        )
        self.of_factors = slice(len(jacobian.signs))
        self.of_bounds = slice(len(jacobian.signs), None)
        self._is_equality = self.rows.is_constraint & (self.rows.signs == 0)
        batches = problem.batches
        factors = analysis.structure.factors
        self._is_measurement = np.repeat(
            [float(not batch.form.constraint) for batch in batches], [b.count for b in batches]
        )
        self._cost_shares = self._is_measurement * (
            np.maximum.reduceat(factors.items, factors.start[:-1]) != NONE
        )
        self._held_shifts = np.where(state.held, np.inf, 0.0)
        self._held_count = int(np.count_nonzero(state.held))
        self._gradient = np.empty(layout.unknown_count)

    def restart(self, values: Floats) -> bool:
        """With no trace of earlier steps. Returns whether all is finite at these values."""
        self.state.restart(values)
        self.rows.multipliers.fill(0.0)
        self.rows.slacks.fill(0.0)
        self.rows.slack_steps.fill(0.0)
        self.activate_equalities()
        self._stiffness = _MOST_STIFFNESS
        self.damping = 0.0
        self.cost = self.evaluate()
        """At the accepted values."""
        self.expected_cost = self.cost
        """The size of cost beside which another counts as an exact fit."""
        if not math.isfinite(self.cost):
            return False
        self.rescale()
        return True

    def activate_equalities(self) -> None:
        self.rows.is_active[:] = self._is_equality

    def activate(self, multipliers: Floats, inequalities: Mask) -> None:
        rows = self.rows
        rows.is_active[:] = self._is_equality | (inequalities & rows.is_constraint)
        rows.multipliers[:] = multipliers * rows.is_active
        rows.slacks.fill(0.0)

    def evaluate(self) -> float:
        """At the trial values. Returns the cost of the measurements that have unknowns, or NaN if a
        residual or slope is not finite."""
        jacobian = self._jacobian
        state = self.state
        is_finite = jacobian.evaluate()
        primal_dual.read_residuals(
            state.sides, jacobian.residuals, state.trial, self.rows.residuals
        )
        return dot(jacobian.costs, self._cost_shares) if is_finite else math.nan

    def whole_cost(self) -> float:
        """Of all the measurements, at the last evaluation."""
        return dot(self._jacobian.costs, self._is_measurement)

    def accept(self, cost: float) -> None:
        self.state.accept()
        self.cost = cost
        self._measure_variances()

    def rescale(self) -> None:
        state = self.state
        self.scales = scaling.unknown_scales(state, self._jacobian.measured_diagonal())
        self._variances = state.moves / self.scales
        self.rows.variances[self.of_bounds] = self._variances[state.sides.unknowns]
        self._measure_variances()

    def _measure_variances(self) -> None:
        sparse_rows.multiply(self._jacobian.sparse, self._variances, self.rows.variances, True)

    def _factorize(self, curvature_share: float, is_interior: bool) -> bool:
        cholesky = self._cholesky
        jacobian = self._jacobian
        rows = self.rows
        shifts = cholesky.pivoting.shifts
        floors = cholesky.pivoting.floors
        shifts[:] = self._held_shifts
        primal_dual.weigh(rows, self.state.sides, self._stiffness, is_interior, shifts)
        cholesky.records.values.fill(0.0)
        if curvature_share:
            multipliers = curvature_share * rows.multipliers[self.of_factors]
            self._curvature.evaluate(multipliers, self.state.threads)
        sparse_rows.add_squares(
            jacobian.sparse, jacobian.dense.shapes, rows.weights, cholesky.records, floors
        )
        floors *= _LEAST_PIVOT
        cholesky.factorize()
        self._factorized_stiffness = self._stiffness
        return cholesky.pivots().held_count <= self._held_count

    def factorize(
        self, *, is_interior: bool, is_curved: bool = True, keeps_damping: bool = False
    ) -> bool:
        """Returns whether every unknown is determined."""
        self.state.clock.start("factorize")
        damping = self.damping if keeps_damping else self.damping / _DAMPING_FALL
        damping = damping if damping >= _LEAST_DAMPING else 0.0
        is_curved = is_curved and self.is_curved
        stiffness = self._stiffness
        while not self._factorize(share := is_curved * (1 - damping), is_interior):
            if share:
                damping = min(_DAMPING_RISE * damping, 1.0) or 1.0
            elif self._stiffness > 1:
                self._stiffness = max(self._stiffness / 100, 1.0)
            else:
                self._stiffness = stiffness
                return False
        self.damping = damping
        return True

    @property
    def is_curved(self) -> bool:
        return not self._curvature.is_zero

    def _has_pivots(self, curvature_share: float) -> Mask:
        self._factorize(curvature_share, is_interior=False)
        return np.asarray(self._cholesky.pivots().reciprocals != 0)

    def concave_unknowns(self) -> Mask:
        """One for each direction along the active constraints in which their curvature outweighs
        the measurements'. A free direction has no pivot with either sign of the curvature."""
        self.state.clock.start("factorize")
        if (is_lost := ~self._has_pivots(1.0) & self.state.moves).any():
            is_lost &= self._has_pivots(0.0) | self._has_pivots(-1.0)
        return is_lost

    def solve_forces(self) -> tuple[Floats, float]:
        """The step for the rows' forces, and its square in the matrix."""
        self.state.clock.start("substitute")
        gradient = self._gradient
        sparse_rows.multiply_transposed(self._jacobian.sparse, self.rows.forces, gradient, False)
        primal_dual.add_bound_forces(self.state.sides, self.rows.forces, gradient)
        reduced = self._cholesky.replace_gradient(gradient)
        return self._cholesky.solve(), dot(reduced, reduced)

    def _soften(self, step: Floats, square: float) -> None:
        """Along a long chain, the rounding of stiff rows can outweigh a smooth step's curvature."""
        rounding = EPSILON / _LEAST_PIVOT * dot(self._cholesky.pivoting.floors * step, step)
        if rounding > _MOST_ROUNDING * square:
            bearable = self._factorized_stiffness * _MOST_ROUNDING * square / rounding
            self._stiffness = max(min(self._stiffness, bearable), 1.0)

    def solve(
        self, *, is_interior: bool, barrier: float = 0.0, correction: float = 0.0
    ) -> NewtonStep:
        rows = self.rows
        primal_dual.set_forces(rows, barrier, correction)
        step, square = self.solve_forces()
        self._soften(step, square)
        sparse_rows.multiply(self._jacobian.sparse, step, rows.changes, False)
        sums = Sums(*primal_dual.follow(rows, self.state.sides, step, is_interior))
        return NewtonStep(step, max(square - sums.stiff_square, sums.measured_square) / 2, sums)
