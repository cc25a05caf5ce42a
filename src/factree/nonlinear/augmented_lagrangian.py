"""The method of multipliers: descents of the augmented Lagrangian, with new multipliers after each.

See Birgin and Martínez, Practical Augmented Lagrangian Methods for Constrained Optimization (2014).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.nonlinear import scaling
from factree.nonlinear.bounded_solver import BoundedSolver
from factree.nonlinear.minimizer import (
    CONVERGED_BY_TRIAL,
    STOPPED,
    Descent,
    Outcome,
    out_of_iterations,
)
from factree.runtime.arrays import Floats, Mask

OPTIMAL = Outcome(True, "the constraints hold, and no step that keeps them can lower the cost")
INFEASIBLE = Outcome(False, "no values near these meet all the constraints")
STALLED = Outcome(False, "no step lowers the cost, though the optimality conditions do not hold")

_HIDDEN_ROUNDING = 1e3  # a constraint's own constants may round worse than its variables do
_LEAST_STATIONARITY = 1e-10
_FIRST_STIFFNESS = 1e3
_MOST_STIFFNESS = 1e14  # then the measurements are lost in the rounding of the constraints
_GOOD_PROGRESS = 0.1  # the part of the violation that a descent may leave
_NO_PROGRESS = 0.9
_LOOSEST_TOLERANCE = 1e-4
_ITERATIONS_PER_DESCENT = 100  # after so many, the constraints' gradients are measured again


class AugmentedLagrangian:
    """A constraint's weight is the root of `stiffness` over the constraint's deviation, which is
    how far the measurements would let it vary. So the units of neither matter."""

    def __init__(self, solver: BoundedSolver) -> None:
        self.solver = solver
        self.penalty = solver.penalty
        self.stiffness = _FIRST_STIFFNESS
        self.deviations = np.ones_like(self.penalty.weights)
        self._measured = np.zeros(solver.unknown_count)  # the most that H's diagonal has been
        self._first_cost = 0.0
        self._cost_at_renewal = np.inf

    def _reweigh(self) -> float:
        """Returns the cost with the new weights."""
        penalty = self.penalty
        self._measured = np.maximum(self._measured, penalty.measured_diagonal())
        self.solver.least_scale = scales = scaling.unknown_scales(self.solver.state, self._measured)
        self.deviations = scaling.row_deviations(self.solver.state, scales)
        penalty.weights = np.where(penalty.is_constraint, self.stiffness**0.5 / self.deviations, 1)
        self.solver.restart(self.solver.values)
        return self.solver.linearize()

    def errors(self) -> Floats:
        """For each row, its violation, or with a multiplier its distance from zero."""
        penalty = self.penalty
        violations = penalty.limits.clip(penalty.residuals)
        errors = np.where(penalty.multipliers == 0, violations, penalty.residuals)
        return np.asarray(abs(errors) * penalty.is_constraint)

    def is_unmet(self, pieces: NDArray[Any] | None = None, slack: float = 1.0) -> Mask:
        """The rows whose error is neither rounding, nor negligible both in its own units and
        beside the residuals of the measurements in its piece, which `pieces` gives by row."""
        penalty = self.penalty
        squares = penalty.residuals**2 * ~penalty.is_constraint
        total = squares.sum() if pieces is None else np.bincount(pieces, squares)[pieces]
        negligible = scaling.negligible_errors(self.deviations, total, self._first_cost)
        rounding = scaling.row_roundings(self.solver.state)
        return np.asarray(self.errors() > slack * np.maximum(negligible, rounding))

    def _update_multipliers(self, negligible: float) -> None:
        """A step too small for the cost to judge still matters to the constraints. So it is taken,
        and the multipliers are those of the model's minimum, which rounding does not disturb."""
        solver = self.solver
        penalty = self.penalty
        step = solver.solve(0.0)
        negligible += solver.rounding_cost()
        is_small = step.decrease <= negligible
        multipliers = penalty.multipliers_after(step.vector * is_small)
        if is_small:
            before = penalty.costs.sum()
            solver.state.retract(step.vector)
            if solver.linearize() <= before + 100 * negligible:
                solver.state.accept()
            else:
                solver.state.revert()
                solver.linearize()
        penalty.multipliers = multipliers

    def _is_stationary(self, tolerance: float, cost: float) -> bool:
        """Steps can also fail because the constraints are stiff and curved. This is a test of the
        gradient along them, in the metric of the measurements."""
        negligible = max(tolerance, _LEAST_STATIONARITY) * cost + self.solver.rounding_cost()
        return self.solver.solve(1.0).decrease <= negligible

    def _renews_scale(self, cost: float, negligible: float) -> bool:
        """Slopes from a wild start can stall a descent. They are forgotten, while that helps."""
        measured = self.penalty.measured_diagonal()
        has_gained = self._cost_at_renewal - cost > negligible
        if not (has_gained and self.solver.state.is_stale(self._measured, measured, negligible)):
            return False
        self._measured = measured
        self._cost_at_renewal = cost
        return True

    def run(self, descent: Descent, limit: int) -> Outcome:
        """From the solver's values, which it leaves linearised."""
        solver = self.solver
        final = descent.criterion
        if not np.isfinite(solver.linearize()):
            raise solver.explain_failure()
        self._first_cost = self._reweigh()
        tolerance = _LOOSEST_TOLERANCE if self.penalty.is_constraint.any() else 0.0
        last_errors = None
        while descent.iterations_left(limit) > 0:
            descent.criterion = final._replace(tolerance=max(tolerance, final.tolerance))
            end = min(limit, len(descent.history) + _ITERATIONS_PER_DESCENT)
            outcome = descent.run(solver, end)
            cost = solver.linearize()
            if outcome.converged:
                is_stationary = outcome != CONVERGED_BY_TRIAL or self._is_stationary(
                    final.tolerance, cost
                )
                self._update_multipliers(descent.criterion.most(cost))
                is_met = not self.is_unmet().any()
                if is_met and is_stationary and tolerance <= final.tolerance:
                    negligible = final.sufficient().most(cost)
                    if outcome != CONVERGED_BY_TRIAL or not self._renews_scale(cost, negligible):
                        return OPTIMAL
                errors = self.errors()
                violation = np.linalg.norm(errors / self.deviations)
                if not is_met and last_errors is not None:
                    progress = violation / np.linalg.norm(last_errors / self.deviations)
                    if self.stiffness >= _MOST_STIFFNESS and progress > _NO_PROGRESS:
                        return (
                            INFEASIBLE
                            if self.is_unmet(slack=_HIDDEN_ROUNDING).any()
                            else (OPTIMAL if is_stationary else STALLED)
                        )
                    if progress > _GOOD_PROGRESS:
                        growth = 100 if progress > _NO_PROGRESS else 10
                        self.stiffness = min(growth * self.stiffness, _MOST_STIFFNESS)
                last_errors = errors
                left = 0.0 if is_met else 0.01 * self.stiffness * violation**2 / max(cost, 1e-300)
                tolerance = min(tolerance / 2, left)
            elif outcome != out_of_iterations(end):
                return outcome
            if descent.was_stopped:
                return STOPPED
            self._reweigh()
        return out_of_iterations(limit)
