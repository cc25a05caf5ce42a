"""Gives landmarks iterations of their own (Ruhe and Wedin, 1980).

A distant point's depth, or a beacon's bearing, can be far less certain than the range over which
its factors are linear.
"""

import math
from typing import Any

from factree.incremental import layout
from factree.incremental.layout import Tree, Work, holds_at, members
from factree.incremental.model_check import IMPROBABLE_COST
from factree.incremental.neighborhood import (
    Neighborhood,
    Scratch,
    add_factor_models,
    decouple_held,
    find_neighborhood,
    landmark_of,
    move_to,
    predicted_residual,
    prepare,
)
from factree.linear import small
from factree.runtime.arrays import NONE, Floats
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.native import call_on_row
from factree.runtime.spans import tail, wide

_MOST_ITERATIONS = 12
# Times the distance of its guess. Without parallax, noise alone would draw a point into its camera,
# or send it where it has no digits left.
_NEAREST = 0.01
_FARTHEST = 1e4
_LEAST_DAMPING = 1e-12
_MOST_DAMPING = 1e8


@subroutine
def _distance(first: Floats, second: Floats) -> float:
    square = 0.0
    for k in range(len(first)):
        square += (first[k] - second[k]) ** 2
    return math.sqrt(square)


@subroutine
def _cost_at(tree: Tree, work: Work, own: Neighborhood, scratch: Scratch, step: Floats) -> float:
    """With the priors'. It leaves their gradient there in `spare`."""
    dim = len(step)
    cost = move_to(tree, work, own, step)
    if scratch.limits[1]:
        estimate = tail(tree.numbers, layout.estimate_at(tree.variables[own.variable]))
        if not scratch.limits[0] <= _distance(scratch.observer, estimate) < scratch.limits[1]:
            return math.inf
    for i in range(dim):
        pull = 0.0
        for j in range(dim):
            pull += scratch.prior_hessian[i * dim + j] * (step[j] - scratch.full[j])
        cost += (scratch.prior_gradient[i] + pull / 2) * (step[i] - scratch.full[i])
        scratch.spare[i] = scratch.prior_gradient[i] + pull
    return cost


@inline
def _damped_step(scratch: Scratch, damping: float) -> float:
    """Put the step after it in `trial`. Returns the decrease that the model predicts."""
    dim = len(scratch.trial)
    small.assign(scratch.damped, scratch.hessian)
    small.assign(scratch.spare, scratch.gradient)
    for k in range(dim):
        scratch.damped[k * dim + k] *= 1 + damping
    small.solve(scratch.damped, dim, scratch.spare, 1)
    predicted = 0.0
    for k in range(dim):
        scratch.trial[k] = scratch.current[k] - scratch.spare[k]
        pull = scratch.gradient[k] + damping * scratch.hessian[k * dim + k] * scratch.spare[k]
        predicted += scratch.spare[k] * pull / 2
    return predicted


@subroutine
def _improve(tree: Tree, work: Work, own: Neighborhood, scratch: Scratch, tolerance: float) -> bool:
    """One Levenberg-Marquardt step from `current`: the shortest that is about as good as any.

    A longer one would send a point whose rays diverge off to infinity, for next to no gain.
    """
    cost = _cost_at(tree, work, own, scratch, scratch.current)
    small.assign(scratch.hessian, scratch.prior_hessian)
    small.assign(scratch.gradient, scratch.spare)
    add_factor_models(
        tree, tree.trial_groups, own, scratch.hessian, scratch.gradient, scratch.spare
    )
    decouple_held(tree, tree.variables[own.variable], scratch.hessian, scratch.gradient)
    if not _damped_step(scratch, 0.0) > tolerance:
        return False
    best = cost
    damping = _LEAST_DAMPING
    last_predicted = math.inf
    while damping < _MOST_DAMPING:
        predicted = _damped_step(scratch, damping)
        damping *= 4
        if predicted > last_predicted * (1 - 1e-3 * min(damping, 1.0)) and damping < 1e-6:
            continue  # it is still the same step
        last_predicted = predicted
        reached = _cost_at(tree, work, own, scratch, scratch.trial)
        if cost - reached >= predicted:  # however little it gains, there is more beyond
            small.assign(scratch.current, scratch.trial)
            return True
        if best < cost - tolerance and reached > best + tolerance:
            break
        best = min(best, reached)
        small.assign(scratch.chosen, scratch.trial)
        if best >= cost - tolerance and predicted < tolerance:
            break
    if best < cost - tolerance:
        small.assign(scratch.current, scratch.chosen)
    return best < cost - tolerance


@subroutine
def _observer_of(tree: Tree, factor: Any, index: int) -> int:
    """The factor's variable that has a place in the same space as this point, or NONE."""
    point = tree.variables[index]
    for slot in range(len(members(tree, factor))):
        other = tree.variables[members(tree, factor)[slot]]
        if (
            tree.families[other.family].translation_size == point.dim
            and other.family != point.family
        ):
            return wide(members(tree, factor)[slot])
    return NONE


@subroutine
def _descend(
    tree: Tree, work: Work, own: Neighborhood, scratch: Scratch, tolerance: float
) -> float:
    """From `current`. Returns the cost where it ends."""
    is_finite = _cost_at(tree, work, own, scratch, scratch.current) < math.inf
    is_waiting = layout.is_waiting(tree, tree.variables[own.variable])
    for _ in range(_MOST_ITERATIONS if is_finite and not is_waiting else 0):
        if not _improve(tree, work, own, scratch, tolerance):
            break
    return _cost_at(tree, work, own, scratch, scratch.current)


# Moved as its observer was; where it was before its step; on the same ray at the distance of its
# guess, which brings it back from infinity; and on its observer's other side. A later start must
# fit clearly better, since two ranges fit on either side of the track.
_CARRIED, _IN_PLACE, _NEARER, _MIRRORED = range(4)


@inline
def _choose_start(tree: Tree, point: Any, observer: Any, start: int, scratch: Scratch) -> None:
    """The point's estimate is the best so far."""
    estimate = layout.estimate_at(point)
    place = layout.estimate_at(observer)
    ratio = -1.0
    if start == _NEARER:
        distance = _distance(scratch.observer, tail(tree.numbers, estimate))
        ratio = scratch.limits[1] / _FARTHEST / distance
    carry_code = tree.families[observer.family].carry_code
    if start == _CARRIED and carry_code:
        before = tail(tree.numbers, observer.block)
        after = tail(tree.numbers, place)
        call_on_row(carry_code, before, after, tail(tree.numbers, point.block), scratch.spare)
    for k in range(point.dim):
        if tree.numbers[holds_at(point) + k] == layout.FIXED:
            continue
        if start == _CARRIED and carry_code:
            scratch.current[k] = scratch.spare[k] - tree.numbers[point.block + k]
        elif start == _CARRIED:
            scratch.current[k] = tree.numbers[place + k] - tree.numbers[observer.block + k]
        else:
            ray = tree.numbers[estimate + k] - tree.numbers[place + k]
            scratch.current[k] = (
                tree.numbers[place + k] - tree.numbers[point.block + k] + ratio * ray
            )


@subroutine
def _is_contradicted(tree: Tree, own: Neighborhood) -> bool:
    """Whether even the linear system, which lets the neighbours give way, leaves it a poor fit."""
    squares = 0.0
    for k in range(len(own.factors)):
        factor = tree.factors[own.factors[k]]
        for line in range(layout.height_of(tree, factor)):
            squares += predicted_residual(tree, factor, line) ** 2
    return squares / 2 > IMPROBABLE_COST


@subroutine
def _refine(tree: Tree, work: Work, factor: Any, index: int, tolerance: float) -> None:
    """Descend from each start in turn, until one ends at a likely cost. The step of the linear
    system stands if it is better. A variable that waits only keeps up with its observer."""
    variable = tree.variables[index]
    own = find_neighborhood(tree, work, index)
    for k in range(len(own.factors)):  # alone, it could only crawl along a constraint
        if tree.groups[tree.factors[own.factors[k]].group].is_equality:
            variable.refined = tree.state[0].now
            return
    scratch = prepare(tree, work, own)
    observer = _observer_of(tree, factor, index)
    first = last = _IN_PLACE
    if observer != NONE:
        first = _CARRIED
        last = _MIRRORED if _is_contradicted(tree, own) else _NEARER
        small.assign(
            scratch.observer, tail(tree.numbers, layout.estimate_at(tree.variables[observer]))
        )
        guessed = _distance(scratch.observer, tail(tree.numbers, layout.guess_at(variable)))
        has_depth = layout.height_of(tree, factor) >= variable.dim
        scratch.limits[0] = 0.0 if has_depth else _NEAREST * guessed
        scratch.limits[1] = _FARTHEST * guessed
    variable.refined = tree.state[0].now
    if observer != NONE and layout.is_waiting(tree, variable):
        _choose_start(tree, variable, tree.variables[observer], _CARRIED, scratch)
        if move_to(tree, work, own, scratch.current) == math.inf:
            move_to(tree, work, own, scratch.full)
        return
    small.assign(scratch.best, scratch.full)
    least = _cost_at(tree, work, own, scratch, scratch.full) + tolerance
    for start in range(first, last + 1):
        small.assign(scratch.current, tail(tree.numbers, layout.previous_at(variable)))
        if start != _IN_PLACE:
            _choose_start(tree, variable, tree.variables[observer], start, scratch)
        cost = _descend(tree, work, own, scratch, tolerance)
        if cost < least - (0.0 if start == first else IMPROBABLE_COST / 2):
            least = cost
            small.assign(scratch.best, scratch.current)
        elif least == math.inf:
            small.assign(scratch.best, tail(tree.numbers, layout.previous_at(variable)))
        move_to(tree, work, own, scratch.best)
        if least < IMPROBABLE_COST + len(own.factors):
            break


@kernel
def refine_landmarks(tree: Tree, work: Work, tolerance: float) -> None:
    """Those of the wild misfits. A gain under the tolerance is not worth a long step."""
    state = tree.state[0]
    for k in range(state.visited_variables):
        tree.variables[work.visited_variables[k]].refined = 0
    for k in range(state.wild_misfits):
        factor = tree.factors[work.gathered[k]]
        index = landmark_of(tree, factor)
        if index != NONE:
            variable = tree.variables[index]
            is_pose = tree.families[variable.family].is_group
            if not (is_pose or variable.refined == state.now):
                _refine(tree, work, factor, index, tolerance)
