"""A primal-dual interior point method, which hands over to Newton's method on the active set.

It follows Wächter and Biegler (2006), with proximal multipliers in the place of an indefinite
factorisation. It has no restoration phase: where it makes no progress it gives up.
"""

import math

import numpy as np

from factree.linear.records import dot
from factree.nonlinear import primal_dual, scaling
from factree.nonlinear.active_set_newton import solve_on_active_set
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.newton_system import NewtonStep, NewtonSystem

_FIRST_GAP = 10.0  # times the cost that is expected; a wide gap keeps clear of poor local optima
_MOST_BARRIER = 0.01  # of that cost, or a few wide bounds would pull a good guess to their middle
_FIRST_SLACK = 3.0  # times the worst violation, so that the first steps are long
_MARGIN = 0.1  # of the range between two bounds
_TO_BOUNDARY = 0.95
_LONG_STEP = 0.5
_SHORT_STEP = 0.3
_JAMMED_STEP = 1e-3
_HOPELESS = 1e4  # times the expected cost; multipliers grow so when constraints conflict
_MOST_JAMMED_STEPS = 10
_MOST_HALVINGS = 20
_MOST_ITERATIONS = 200
_ITERATIONS_PER_SCALING = 10
_ARMIJO = 1e-4
_COST_ROUNDING = 1e-14
_SLOWEST_FALL = 0.2  # of the barrier
_FASTEST_FALL = 0.01
# Of the gap. Where the problem is not convex, the values must settle before the barrier falls, or
# they would have to slide along an obstacle that has become rough.
_SETTLED = 1e-3
_LEAST_COST = 1e-8  # of the expected one, as the measure of an exact fit
_FIRST_HANDOVER = 1e-4  # the error, as a part of the cost
_HANDOVER_FALL = 1e-2
_MOST_HANDOVERS = 4


class InteriorPoint:
    def __init__(self, system: NewtonSystem, descent: Descent, limit: int) -> None:
        self._system = system
        self._descent = descent
        self._limit = limit
        self._count = int(np.count_nonzero(system.rows.signs))
        self._barrier = 0.0

    def _expect_cost(self) -> float:
        """The largest of the cost now, that of meeting the linearised equalities, and that of
        meeting the sum of the violated inequalities."""
        system = self._system
        rows = system.rows
        system.factorize(is_interior=False, is_curved=False)
        sums = system.solve(is_interior=False).sums
        expected = system.cost + max(sums.cost_slope + sums.measured_square / 2, 0.0)
        violations = rows.signs * np.maximum(rows.signs * rows.residuals, 0.0)
        rows.forces[:] = violations * scaling.reciprocals(rows.variances)
        if (total := dot(rows.forces, violations)) and (square := system.solve_forces()[1]):
            expected = max(expected, total * total / square / 2)
        return expected

    def _start(self) -> None:
        system = self._system
        state = system.state
        rows = system.rows
        self._barrier = min(_FIRST_GAP / self._count, _MOST_BARRIER) * system.expected_cost
        room = state.room()
        margin = np.minimum(
            np.sqrt(self._barrier / system.scales), _MARGIN * (room.upper - room.lower)
        )
        inward = np.minimum(np.maximum(room.lower + margin, 0.0), room.upper - margin) * state.moves
        if inward.any():
            state.retract(inward)
            system.accept(system.evaluate())
        deviations = np.sqrt(rows.variances)
        worst = (rows.signs * rows.residuals * scaling.reciprocals(deviations)).max()
        least = deviations * max(_FIRST_SLACK * worst, math.sqrt(self._barrier))
        least[system.of_bounds] = 0.0
        sizes = np.maximum(abs(rows.residuals), least)
        sizes[sizes == 0] = 1.0  # such a row has no slope
        rows.slacks[:] = rows.signs * sizes
        rows.multipliers[:] = rows.signs * self._barrier / sizes

    def _corrected(self, step: NewtonStep) -> NewtonStep:
        """A step that a boundary cuts short gets Mehrotra's second-order term, if that helps."""
        if (reach := step.sums.reach) >= 1:
            return step
        solve = self._system.solve
        step = solve(is_interior=True, barrier=self._barrier, correction=math.sqrt(reach))
        if step.sums.reach >= reach and step.sums.slope(self._barrier) <= step.sums.infeasibility:
            return step
        return solve(is_interior=True, barrier=self._barrier)

    def _search(self, step: NewtonStep, length: float) -> float:
        """Move by the first length that lowers the barrier function, or else the violation if
        that is what the step is for. Returns the length, or zero."""
        system = self._system
        violation, _ = primal_dual.try_slacks(system.rows, 0.0)
        slope = step.sums.slope(self._barrier)
        is_for_feasibility = -slope < 2 * step.sums.infeasibility
        for _ in range(_MOST_HALVINGS):
            system.state.retract(length * step.vector)
            cost = system.evaluate()
            after, logarithms = primal_dual.try_slacks(system.rows, length)
            change = cost - system.cost - self._barrier * logarithms
            needed = _ARMIJO * length * min(slope, 0.0) + _COST_ROUNDING * system.cost
            if change <= needed or (is_for_feasibility and after < violation and change < math.inf):
                system.accept(cost)
                return length
            system.state.revert()
            length /= 2
        return 0.0

    def _update_barrier(self, step: NewtonStep, primal: float, dual: float, cost: float) -> None:
        """It falls after a good step. It rises after a short one that still gains much, since the
        values are then creeping along a boundary."""
        gap = self._barrier * self._count
        is_convex = self._system.damping == 0
        is_settled = step.decrement < gap * (1.0 if is_convex else _SETTLED)
        if min(primal, dual) > _SHORT_STEP and is_settled:
            fall = math.sqrt(gap / cost) if is_convex else _SLOWEST_FALL
            untaken = 1 - min(primal, dual)
            self._barrier *= max(min(fall, _SLOWEST_FALL), _FASTEST_FALL, untaken * untaken)
        elif primal < _SHORT_STEP and primal * step.decrement > gap > 0:
            self._barrier *= min(primal * step.decrement / gap, 10.0)

    def _hand_over(self, error: float) -> bool:
        """Guess the active set from a step with no barrier, and try it. A failure is undone."""
        system = self._system
        rows = system.rows
        values = system.state.accepted.copy()
        multipliers = rows.multipliers.copy()
        slacks = rows.slacks.copy()
        system.solve(is_interior=True)
        is_closing = rows.slack_steps / slacks < rows.multiplier_steps / multipliers
        system.activate(multipliers, is_closing)
        if solve_on_active_set(system, self._descent, self._limit, error):
            return True
        system.state.restart(values)
        system.accept(system.evaluate())
        rows.multipliers[:] = multipliers
        rows.slacks[:] = slacks
        system.activate_equalities()
        return False

    def run(self) -> bool:
        """From the values that the system has accepted and scaled. Returns whether it converged."""
        system = self._system
        descent = self._descent
        system.expected_cost = self._expect_cost()
        if not system.expected_cost:
            return solve_on_active_set(system, descent, self._limit)
        if self._count:
            self._start()
        handovers = jammed_steps = 0
        threshold = _FIRST_HANDOVER
        primal = 1.0
        for iteration in range(1, _MOST_ITERATIONS):
            if not (descent.may_go_on(self._limit) and math.isfinite(system.cost)):
                break
            if iteration % _ITERATIONS_PER_SCALING == 0:
                system.rescale()
            if not system.factorize(is_interior=True, keeps_damping=primal < _LONG_STEP):
                break
            step = system.solve(is_interior=True, barrier=self._barrier)
            cost = max(system.cost, _LEAST_COST * system.expected_cost, math.ulp(0.0))
            error = max(step.sums.gap, step.decrement, step.sums.infeasibility)
            if error <= threshold * cost:
                if self._hand_over(error):
                    return True
                handovers += 1
                threshold = _HANDOVER_FALL * error / cost
                if handovers == _MOST_HANDOVERS:
                    break
                continue
            step = self._corrected(step)
            fraction = max(_TO_BOUNDARY, 1 - error / cost)
            primal = self._search(step, min(fraction * step.sums.primal_length, 1.0))
            is_hopeless = step.sums.infeasibility > _HOPELESS * system.expected_cost
            jammed_steps += primal < (_SHORT_STEP if is_hopeless else _JAMMED_STEP)
            descent.record_step(system.cost, step.decrement, accepted=primal > 0)
            if not primal > 0 or jammed_steps == _MOST_JAMMED_STEPS:
                break
            dual = min(fraction * step.sums.dual_length, 1.0)
            primal_dual.advance(system.rows, primal, dual, self._barrier)
            self._update_barrier(step, primal, dual, cost)
        return False
