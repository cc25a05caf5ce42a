"""Newton's method on the constraints that are guessed to be active, with a new guess each step.

This is the primal-dual method of Hintermüller, Ito and Kunisch (2002). It needs a start near the
optimum, and then ends exactly on the bounds in a few steps.
"""

import math

import numpy as np

from factree.nonlinear import primal_dual, scaling
from factree.nonlinear.minimizer import ZERO_COST, Descent
from factree.nonlinear.newton_system import NewtonSystem
from factree.runtime.arrays import Floats

_PATIENCE = 8  # steps that may fail to halve the decrement, or change the active set
_MOST_GROWTH = 100.0  # of the decrement; a wrong guess asks for a far longer step


def _tolerances(system: NewtonSystem) -> Floats:
    deviations = np.sqrt(system.rows.variances)
    return scaling.negligible_errors(deviations, 2 * system.cost, system.expected_cost)


def _is_met(system: NewtonSystem, tolerances: Floats) -> bool:
    rows = system.rows
    errors = np.where(rows.is_active, abs(rows.residuals), rows.signs * rows.residuals)
    return bool((errors <= tolerances).all())


def _allow_for_rounding(system: NewtonSystem, tolerances: Floats) -> float:
    """Widen the tolerances, and return the cost that rounding can cause."""
    state = system.state
    system.rescale()
    deviations = scaling.row_deviations(state, system.scales)
    negligible = scaling.negligible_errors(deviations, 2 * system.cost, system.expected_cost)
    tolerances[system.of_factors] = np.maximum(negligible, scaling.row_roundings(state))
    return float(state.rounding_costs(system.scales * state.moves).sum())


def solve_on_active_set(
    system: NewtonSystem, descent: Descent, limit: int, error: float = math.inf
) -> bool:
    """Returns whether it converged. `error` is how far the cost is thought to be from its least."""
    rows = system.rows
    tolerances = _tolerances(system)
    most = _MOST_GROWTH * error
    least = math.inf
    patience = _PATIENCE
    while patience and descent.may_go_on(limit) and system.factorize(is_interior=False):
        step = system.solve(is_interior=False)
        if not step.decrement <= most:
            break
        changes = primal_dual.exchange(rows, system.state.sides, tolerances, step.vector)
        system.state.retract(step.vector)
        if not math.isfinite(cost := system.evaluate()):
            break
        system.accept(cost)
        descent.record_step(cost, step.decrement, accepted=True)
        is_progress = step.decrement < least / 2
        patience -= changes > 0 or not is_progress
        least = min(least, step.decrement)
        if changes:
            least = math.inf
            continue
        negligible = descent.criterion.most(cost) + ZERO_COST * min(system.expected_cost, 1.0)
        if step.decrement <= negligible or not is_progress or cost < step.decrement:
            tolerances = _tolerances(system)
            if step.decrement <= negligible and _is_met(system, tolerances):
                return True
            negligible += _allow_for_rounding(system, tolerances)
            if step.decrement <= negligible and _is_met(system, tolerances):
                return True
    return False
