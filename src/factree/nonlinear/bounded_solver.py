"""Steps for an augmented Lagrangian within bounds, by Newton's method where its model is convex."""

import contextlib
import functools

import numpy as np

from factree.linear.cholesky import Cholesky
from factree.nonlinear.bounded_state import BoundedState
from factree.nonlinear.curvature import Curvature
from factree.nonlinear.linear_solver import TIGHTEST_FORCING, Step
from factree.nonlinear.penalty import Penalty
from factree.nonlinear.quadratic_program import ActiveSet, Minimum, minimize
from factree.nonlinear.sparse_solver import SparseSolver, count_doubtful
from factree.runtime.arrays import Floats, Mask

# While steps promise more of the cost than this, Gauss-Newton does better (Fletcher and Xu, 1987).
_QUICK_PROGRESS = 0.2


class _NotConvexError(Exception):
    pass


class BoundedSolver(SparseSolver):
    """It is also the `Model` of its own steps."""

    state: BoundedState
    state_type = BoundedState
    least_scale: Floats | float = 0.0
    """Stands in for the curvature of unknowns that only constraints involve."""
    _damping = 0.0
    _is_curved = False
    _active: ActiveSet | None = None  # at the last step's end
    _estimates: Floats | None = None  # of the multipliers there, once progress is slow

    @property
    def penalty(self) -> Penalty:
        return self.state.evaluator

    def scale(self) -> Floats:
        return self.state.scale(
            lambda: np.maximum(self.penalty.measured_diagonal(), self.least_scale)
        )

    def diagonals(self) -> tuple[Floats, Floats]:
        return self._measured_before, self.penalty.measured_diagonal()

    def rounding_costs(self) -> Floats:
        penalty = self.penalty
        squares = penalty.weights**2 * penalty.is_active(penalty.shifted)
        return self.state.rounding_costs(penalty.column_squares(squares))

    def rounding_cost(self) -> float:
        return float(self.rounding_costs().sum())

    def gradient(self) -> Floats:
        """Without the parts that push against a bound."""
        gradient = self.penalty.gradient(self.penalty.limits.clip(self.penalty.shifted))
        _, at_lower, at_upper = ActiveSet.at_start(self.penalty, self.state.room())
        return np.where(self.state.held | at_lower | at_upper, 0.0, gradient)

    def solve_again(self, most_decrease: float) -> Step | None:
        return None

    @functools.cached_property
    def _curvature(self) -> Curvature:
        like = self._squared.records
        records = like._replace(values=np.zeros(len(like.values)))
        return Curvature(self.problem, self.state.trial, self.penalty.rows, records)

    @functools.cached_property
    def _squared(self) -> Cholesky:
        """QR cannot take the curvature, which has no square root."""
        return Cholesky(self.analysis.symbolic) if self.uses_qr else self.cholesky

    def _factorize_with(self, factor: Cholesky, shares: Floats, shifts: Floats) -> bool:
        """Returns whether no pivot is in doubt."""
        self._factor = factor
        self.penalty.record(factor.records, shares)
        diagonal = factor.diagonal()
        if self._is_curved:
            factor.records.values[:] += self._curvature.records.values
        factor.pivoting.floors[:] = factor.LEAST_PIVOT * diagonal
        factor.pivoting.shifts[:] = shifts
        factor.factorize()
        return count_doubtful(factor.pivots(), diagonal) <= int(np.isinf(shifts).sum())

    def prepare(self, shares: Floats, is_held: Mask, diagonal: Floats | float = 0.0) -> None:
        self.state.clock.start("factorize")
        shifts = np.where(
            is_held | self.state.held, np.inf, diagonal + self._damping * self.scale()
        )
        if self._is_curved:
            if not self._factorize_with(self._squared, shares, shifts):
                raise _NotConvexError
        elif not self._factorize_with(self.cholesky, shares, shifts) and self._may_switch:
            self.use_qr(None)
            self._factorize_with(self.cholesky, shares, shifts)
        self.state.clock.start("substitute")

    def newton_step(self, slope: Floats) -> Floats:
        self._factor.replace_gradient(slope)
        return self._factor.solve()

    def _second_order(self, step: Floats) -> Floats:
        """The part of the model's Hessian that no row gives, times a step."""
        product = self._damping * self.scale() * step
        return product + self._curvature.times(step) if self._is_curved else product

    def slope(self, step: Floats, rows: Floats) -> Floats:
        return self.penalty.gradient(rows) + self._second_order(step)

    def decrease(self, step: Floats) -> float:
        """It is summed from changes, since a difference of costs loses digits."""
        penalty = self.penalty
        change = penalty.change(step)
        before = penalty.limits.clip(penalty.shifted)
        after = penalty.limits.clip(penalty.shifted + change)
        change = np.where((before == 0) | (after == 0), after - before, change)
        return -self.dot(change, before + change / 2) - self.dot(step, self._second_order(step)) / 2

    def _minimize(self) -> Minimum:
        room = self.state.room()
        guess = self._active or ActiveSet.at_start(self.penalty, room)
        if self._estimates is not None and not self._curvature.is_zero:
            self._curvature.evaluate(self._estimates, self.threads)
            self._is_curved = bool(np.isfinite(self._curvature.records.values.sum()))
            with contextlib.suppress(_NotConvexError):
                if (
                    self._is_curved
                    and self.decrease((found := minimize(self, room, guess)).step) > 0
                ):
                    return found
        self._is_curved = False
        return minimize(self, room, guess)

    def solve(self, damping: float, forcing: float = TIGHTEST_FORCING) -> Step:
        penalty = self.penalty
        self._measured_before = self.penalty.measured_diagonal()
        self._damping = damping
        step, self._active, is_found = self._minimize()
        self._damping = 0.0
        decrease = max(self.decrease(step), 0.0)
        is_slow = decrease < _QUICK_PROGRESS * self._cost
        self._estimates = penalty.multipliers_after(step) if is_slow else None
        return Step(step, decrease, is_found and damping == 0)
