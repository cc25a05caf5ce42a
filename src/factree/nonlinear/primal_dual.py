"""The rows' part in a Newton step on the optimality conditions.

A constraint c has a multiplier y and a slack s, which is zero for an equality. Both have the sign
of the side that an inequality forbids. With a small compliance e and a target t, a step solves

    c + J dx + s + ds = e dy        and        y ds + s dy = t - s y.

So y + dy = force + weight J dx, and dx solves (H + J' diag(weights) J) dx = -J' forces. That is
positive definite even if constraints are redundant. A measurement has its residual for its force.
"""

import math
from typing import NamedTuple

import numpy as np

from factree.nonlinear.bounded_state import Sides
from factree.runtime.arrays import Floats, Mask
from factree.runtime.kernel import kernel

# A bound adds only to the diagonal, so it can be stiffer than a constraint at no loss of digits.
_BOUND_STIFFENING = 1e4
_LEAST_RESET = 0.5  # of a slack


class Rows(NamedTuple):
    """Those of the factors, and then one for each bound."""

    is_constraint: Mask
    is_active: Mask
    signs: Floats
    residuals: Floats
    variances: Floats
    multipliers: Floats
    slacks: Floats
    trial_slacks: Floats
    weights: Floats
    forces: Floats
    targets: Floats  # t / y
    changes: Floats  # J dx
    multiplier_steps: Floats
    slack_steps: Floats

    @classmethod
    def of(cls, is_constraint: Mask, signs: Floats) -> "Rows":
        numbers = np.zeros((len(cls._fields) - 3, len(signs)))
        return cls(is_constraint, is_constraint.copy(), signs, *numbers)


class Sums(NamedTuple):
    """Over the rows, for one step."""

    primal_length: float  # at which a slack reaches zero
    dual_length: float  # at which a multiplier does
    gap: float  # s'y
    cost_slope: float
    barrier_slope: float  # of the sum of log |s|
    measured_square: float  # of J dx
    stiff_square: float  # the same for constraints, with their weights
    infeasibility: float  # the sum of |(y + dy) (c + s)|, which is a cost

    @property
    def reach(self) -> float:
        return min(self.primal_length, self.dual_length)

    def slope(self, barrier: float) -> float:
        """Of the barrier function."""
        return self.cost_slope - barrier * self.barrier_slope


@kernel
def weigh(rows: Rows, sides: Sides, stiffness: float, is_interior: bool, shifts: Floats) -> None:
    """Set the weights, and add those of the bounds to `shifts`."""
    first_bound = len(rows.signs) - len(sides.signs)
    softness = 1 / stiffness
    for row in range(len(rows.signs)):
        compliance = rows.variances[row] * softness
        if row >= first_bound:
            compliance = 0.0 if is_interior else compliance / _BOUND_STIFFENING
        if not rows.is_constraint[row]:
            weight = 1.0
        elif is_interior and rows.signs[row]:
            multiplier = rows.multipliers[row]
            weight = multiplier / (rows.slacks[row] + compliance * multiplier)
        else:
            weight = 1 / compliance if rows.is_active[row] and compliance else 0.0
        rows.weights[row] = weight
        if row >= first_bound:
            shifts[sides.unknowns[row - first_bound]] += weight


@kernel
def set_forces(rows: Rows, barrier: float, correction: float) -> None:
    """The target is `barrier`, less `correction` times ds dy of the last step."""
    for row in range(len(rows.signs)):
        if not rows.is_constraint[row]:
            rows.forces[row] = rows.residuals[row]
            continue
        multiplier = rows.multipliers[row]
        target = 0.0
        if barrier and rows.signs[row]:
            second_order = rows.slack_steps[row] * rows.multiplier_steps[row] if correction else 0.0
            target = (barrier - correction * second_order) / multiplier
        rows.targets[row] = target
        rows.forces[row] = multiplier + rows.weights[row] * (rows.residuals[row] + target)


@kernel
def add_bound_forces(sides: Sides, forces: Floats, gradient: Floats) -> None:
    first_bound = len(forces) - len(sides.signs)
    for side in range(len(sides.signs)):
        gradient[sides.unknowns[side]] += forces[first_bound + side]


@kernel
def follow(rows: Rows, sides: Sides, step: Floats, is_interior: bool) -> tuple[float, ...]:
    """Find dy and ds, once the factors' rows have their changes. Returns the fields of `Sums`."""
    first_bound = len(rows.signs) - len(sides.signs)
    for side in range(len(sides.signs)):
        rows.changes[first_bound + side] = step[sides.unknowns[side]]
    primal_rate = dual_rate = gap = 0.0
    cost_slope = barrier_slope = measured_square = stiff_square = infeasibility = 0.0
    for row in range(len(rows.signs)):
        change = rows.changes[row]
        if not rows.is_constraint[row]:
            cost_slope += rows.residuals[row] * change
            measured_square += change * change
            continue
        multiplier = rows.multipliers[row]
        slack = rows.slacks[row]
        dual = rows.weights[row] * (rows.residuals[row] + rows.targets[row] + change)
        rows.multiplier_steps[row] = dual
        stiff_square += rows.weights[row] * change * change
        infeasibility += abs((multiplier + dual) * (rows.residuals[row] + slack))
        if is_interior and rows.signs[row]:
            growth = dual / multiplier
            primal = rows.targets[row] - slack * (1 + growth)
            rows.slack_steps[row] = primal
            primal_rate = max(primal_rate, -(primal / slack))
            dual_rate = max(dual_rate, -growth)
            barrier_slope += primal / slack
            gap += slack * multiplier
    return (
        1 / primal_rate,
        1 / dual_rate,
        gap,
        cost_slope,
        barrier_slope,
        measured_square,
        stiff_square,
        infeasibility,
    )


@kernel
def read_residuals(sides: Sides, of_factors: Floats, values: Floats, residuals: Floats) -> None:
    for row in range(len(of_factors)):
        residuals[row] = of_factors[row]
    for side in range(len(sides.signs)):
        residuals[len(of_factors) + side] = values[sides.places[side]] - sides.limits[side]


@kernel
def try_slacks(rows: Rows, length: float) -> tuple[float, float]:
    """Returns the norm of c + s in deviations, and the change in the sum of log |s|.

    A constraint that holds with room to spare gets that room for its slack.
    """
    square = logarithm = 0.0
    product = 1.0
    for row in range(len(rows.signs)):
        error = rows.residuals[row]
        if rows.signs[row]:
            slack = rows.slacks[row] + length * rows.slack_steps[row]
            if -rows.signs[row] * error > _LEAST_RESET * abs(slack):
                slack = -error
            rows.trial_slacks[row] = slack
            error += slack
            product *= slack / rows.slacks[row]
            if not 1e-100 < product < 1e100:
                logarithm += math.log(product)
                product = 1.0
        if rows.is_constraint[row] and error and rows.variances[row]:
            square += error * error / rows.variances[row]
    return math.sqrt(square), logarithm + math.log(product)


@kernel
def advance(rows: Rows, primal_length: float, dual_length: float, barrier: float) -> None:
    """No product s y stays under the barrier, since such a pair would cut later steps short."""
    for row in range(len(rows.signs)):
        sign = rows.signs[row]
        length = dual_length if sign else primal_length
        rows.multipliers[row] += length * rows.multiplier_steps[row]
        if sign:
            rows.slacks[row] = rows.trial_slacks[row]
            central = barrier / abs(rows.slacks[row])
            rows.multipliers[row] = sign * max(sign * rows.multipliers[row], central)


@kernel
def exchange(rows: Rows, sides: Sides, tolerances: Floats, step: Floats) -> int:
    """Take the whole step of the multipliers, and end `step` exactly on the active bounds. An
    inequality that pulls becomes inactive, and one that is violated active. Returns their count."""
    first_bound = len(rows.signs) - len(sides.signs)
    count = 0
    for row in range(len(rows.signs)):
        rows.multipliers[row] += rows.multiplier_steps[row]
        sign = rows.signs[row]
        if not sign:
            continue
        if not rows.is_active[row]:
            rows.is_active[row] = sign * (rows.residuals[row] + rows.changes[row]) > tolerances[row]
            count += rows.is_active[row]
        elif sign * rows.multipliers[row] < 0:
            rows.is_active[row] = False
            rows.multipliers[row] = 0.0
            count += 1
        elif row >= first_bound:
            step[sides.unknowns[row - first_bound]] = -rows.residuals[row]
    return count
