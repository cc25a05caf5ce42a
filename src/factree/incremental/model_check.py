"""Compares the linear model with the factors that a step touched, and marks what is out of date.

Two things are measured, and neither has units: the error of the predicted residual in standard
deviations, and the relative change of the Jacobian, on which covariances depend.
"""

import math
from typing import Any, NamedTuple

from factree.incremental import layout
from factree.incremental.layout import IS_DUE, Tree, Work, applied_at, information_at, members
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail, window

WILD_CHANGE = 0.5  # of a Jacobian: past it, the linear model no longer says where to go
IMPROBABLE_COST = 4.5  # of one factor: three standard deviations
_CHART_ANGLE = 0.1  # radians
_ERRORS_TOGETHER = 2.5  # times what one factor may be off by
_ERROR_PER_TRAVEL = 0.003
_ROUNDING = 1e-15  # of a coordinate
_SHARE_OF_MOTION = 0.01  # of a factor's largest squared motion: a variable with less is not marked
_MOST_SHARE_OF_MOTION = 0.9

# What a check marks as due.
NOTHING, ALL_BUT_WILD, ALL = range(3)


class Tolerances(NamedTuple):
    propagate: float  # on a step's change, in conditional standard deviations
    # A factor past the first of each pair is due. Past the second, it is a *misfit*.
    error: float
    misfit_error: float
    change: float
    misfit_change: float
    unchecked_step: float
    # If not negative, these on a step's components decide what is due, and when to iterate.
    component: float
    repeat: float
    is_thorough: int  # every factor that is visited is checked


@inline
def mark_due(tree: Tree, work: Work, index: int) -> None:
    variable = tree.variables[index]
    if not tree.numbers[variable.block + IS_DUE]:
        layout.remember(tree, work.journal, variable)
        tree.numbers[variable.block + IS_DUE] = 1.0
        tree.due[tree.state[0].due] = index
        tree.state[0].due += 1


@subroutine
def model_errors(tree: Tree, work: Work, factor: Any) -> tuple[float, float]:
    """The squared error of the predicted residual, and the squared change of the Jacobian.

    A long step can be exact by luck, as a translation is, and still leave wrong lever arms. So the
    error is at least a share of the residual's travel. Marginal priors are read in other charts, so
    where they are made it is at least the second-order term that the Jacobian's change implies.
    """
    old = layout.jacobian_in(tree, tree.groups, factor)
    new = layout.jacobian_in(tree, tree.trial_groups, factor)
    own = members(tree, factor)
    height = layout.height_of(tree, factor)
    width = layout.width_of(tree, factor)
    misses = window(work.misses, 0, height)
    travel = 0.0
    for line in range(height):
        misses[line] = new[(line + 1) * width - 1] - old[(line + 1) * width - 1]
        travel += misses[line] ** 2
    error = change = size = 0.0
    column = 0
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        applied = window(tree.numbers, applied_at(variable), variable.dim)
        holds = tail(tree.numbers, layout.holds_at(variable))
        information = tail(tree.numbers, information_at(variable))
        for k in range(len(applied)):
            step = applied[k]
            own_change = own_size = 0.0
            for line in range(height):
                entry = old[line * width + column]
                misses[line] -= entry * step
                own_change += (new[line * width + column] - entry) ** 2
                own_size += entry**2
            weight = 1 / information[k] if information[k] > 0 and not holds[k] else 0.0
            change += weight * own_change
            size += weight * own_size
            column += 1
    for line in range(height):
        error += misses[line] ** 2
    change = change / size if size else 0.0
    share = max(change / 4 if tree.state[0].gauge_code else 0.0, _ERROR_PER_TRAVEL**2)
    return max(error, share * travel if change else 0.0), change


@subroutine
def _motion_in(tree: Tree, factor: Any, slot: int, by_rounding: int) -> float:
    """The squared effect on a factor of one variable's step, or of the rounding of its place."""
    own = members(tree, factor)
    variable = tree.variables[own[slot]]
    width = layout.width_of(tree, factor)
    column = 0
    for earlier in range(slot):
        column += tree.variables[own[earlier]].dim
    old = tail(layout.jacobian_in(tree, tree.groups, factor), column)
    new = tail(layout.jacobian_in(tree, tree.trial_groups, factor), column)
    lengths = tree.families[variable.family].translation_size
    distance = total = 0.0
    for k in range(lengths):
        distance = max(distance, abs(tree.numbers[variable.block + k]))
    for k in range(variable.dim):
        step = tree.numbers[applied_at(variable) + k]
        if by_rounding:
            step = _ROUNDING * (distance if k < lengths else 1.0)
        for line in range(layout.height_of(tree, factor)):
            total += step**2 * (old[line * width + k] ** 2 + new[line * width + k] ** 2)
    return total


@subroutine
def _mark_movers(tree: Tree, work: Work, factor: Any) -> None:
    """Not all its variables. One that many factors share takes them all with it, so it needs a
    larger share of the motion to be blamed."""
    own = members(tree, factor)
    largest = 0.0
    for slot in range(len(own)):
        largest = max(largest, _motion_in(tree, factor, slot, 0))
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        share = min(_SHARE_OF_MOTION * layout.sharing(tree, variable) ** 2, _MOST_SHARE_OF_MOTION)
        if _motion_in(tree, factor, slot, 0) > share * largest or layout.is_waiting(tree, variable):
            mark_due(tree, work, own[slot])


@inline
def _has_left_its_chart(tree: Tree, variable: Any) -> bool:
    """Poses that move together spoil no factor, but one with a new neighbour would.

    A translation counts as the angle that would disturb the pose's factors as much.
    """
    lengths = tree.families[variable.family].translation_size
    turn = shift = stiffness = 0.0
    for k in range(variable.dim):
        square = tree.numbers[applied_at(variable) + k] ** 2
        information = tree.numbers[information_at(variable) + k]
        if k < lengths:
            shift += square * information
        else:
            turn += square
            stiffness += information
    return turn > _CHART_ANGLE**2 or shift > _CHART_ANGLE**2 * stiffness


@inline
def _check_variable(tree: Tree, work: Work, index: int, tolerances: Tolerances) -> None:
    state = tree.state[0]
    variable = tree.variables[index]
    if tolerances.component < 0:
        is_pose = variable.unverified == state.now and tree.families[variable.family].is_group
        if is_pose and _has_left_its_chart(tree, variable):
            mark_due(tree, work, index)
        return
    largest = 0.0
    for k in range(variable.dim):
        largest = max(largest, abs(tree.numbers[applied_at(variable) + k]))
    if largest > tolerances.component:
        mark_due(tree, work, index)
    if variable.observed >= state.first_pass or tolerances.component == 0:
        state.is_unsettled |= largest > tolerances.repeat


@inline
def _has_member(tree: Tree, factor: Any, is_refined: bool) -> bool:
    """One that waits, or else one that this pass has refined."""
    own = members(tree, factor)
    found = False
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        if is_refined:
            found |= variable.refined == tree.state[0].now
        else:
            found |= layout.is_waiting(tree, variable)
    return found


@inline
def _needs_refinement(tree: Tree, factor: Any, cost: float, is_misfit: bool) -> bool:
    """Whether it has a landmark that may be drifting off, or that has news and does not fit."""
    state = tree.state[0]
    found = False
    is_improbable = cost > IMPROBABLE_COST + layout.height_of(tree, factor) - 1
    for slot in range(len(members(tree, factor)) if is_improbable or is_misfit else 0):
        variable = tree.variables[members(tree, factor)[slot]]
        is_landmark = tree.families[variable.family].is_vector != 0
        has_news = variable.observed >= state.first_pass and not layout.is_waiting(tree, variable)
        found |= is_landmark and variable.refined != state.now and (is_misfit or has_news)
    return found


@inline
def _check_factor(tree: Tree, work: Work, index: int, tolerances: Tolerances, marks: int) -> bool:
    """Returns whether its model is out of date."""
    state = tree.state[0]
    factor = tree.factors[index]
    is_equality = tree.groups[factor.group].is_equality != 0
    cost = layout.cost_in(tree.trial_groups, factor)
    if not math.isfinite(cost):
        state.checked_cost = math.inf
        error = change = math.inf
    else:
        # A variable that waits will absorb its factors' residuals, so theirs is no real cost.
        if not _has_member(tree, factor, False):
            state.checked_cost += 0.0 if is_equality else cost
            state.checked_violation += math.sqrt(2 * cost) if is_equality else 0.0
        error, change = model_errors(tree, work, factor)
        if error > (tolerances.error * state.noise_scale) ** 2:
            for slot in range(len(members(tree, factor))):
                error -= _motion_in(tree, factor, slot, 1)
        error /= state.noise_scale**2
    is_wild = change == math.inf or (
        change > WILD_CHANGE**2 and not (is_equality or _has_member(tree, factor, True))
    )
    is_misfit = change > tolerances.misfit_change**2
    is_first_look = marks == ALL_BUT_WILD and not (is_wild or is_equality) and change > 0
    if is_first_look and _needs_refinement(tree, factor, cost, is_misfit):
        work.gathered[state.wild_misfits] = index
        state.wild_misfits += 1
        state.misfits += 1
    if error <= tolerances.error**2 and change <= tolerances.change**2:
        return False
    if is_wild:
        work.gathered[state.wild_misfits] = index
        state.wild_misfits += 1
    state.misfits += error > tolerances.misfit_error**2 or is_misfit
    if error != math.inf and _has_member(tree, factor, True):
        # The landmark has left the linear model on purpose, so only a rise in cost counts.
        rise = cost - layout.cost_in(tree.groups, factor) - IMPROBABLE_COST
        state.due_error += 2 * max(rise, 0.0) / state.noise_scale**2
    elif error > tolerances.error**2 and error != math.inf:
        state.due_error += error
    state.is_unsettled |= is_equality and error > tolerances.misfit_error**2
    if marks > is_wild and change != math.inf and (tolerances.component < 0 or is_equality):
        _mark_movers(tree, work, factor)
    return True


@subroutine
def check_steps(tree: Tree, work: Work, tolerances: Tolerances, marks: int) -> None:
    """Move the estimates by the applied steps. Afterwards `gathered` lists the wild misfits, and
    `checked` starts with the factors that are out of date."""
    state = tree.state[0]
    state.misfits = state.wild_misfits = state.is_unsettled = state.outdated = 0
    state.checked_cost = state.checked_violation = state.due_error = 0.0
    layout.update_estimates(tree, window(work.visited_variables, 0, state.visited_variables))
    layout.linearize(tree, tree.trial_groups, window(work.checked, 0, state.checked))
    for k in range(state.visited_variables if marks else 0):
        _check_variable(tree, work, work.visited_variables[k], tolerances)
    for k in range(state.visited_variables if marks == ALL else 0):  # their steps were changed
        variable = tree.variables[work.visited_variables[k]]
        layout.copy(tree.numbers, applied_at(variable), layout.verified_at(variable), variable.dim)
    for k in range(state.checked):
        index = work.checked[k]
        if _check_factor(tree, work, index, tolerances, marks):
            work.checked[k] = work.checked[state.outdated]
            work.checked[state.outdated] = index
            state.outdated += 1
    # Errors of one sign along a chain add up, and their norm bounds the estimate's.
    state.misfits += state.due_error > (_ERRORS_TOGETHER * tolerances.misfit_error) ** 2
