"""Kernels on one variable and its own factors, with its neighbours held.

A distant point's depth, or a beacon's bearing, can be far less certain than the range over which
its factors are linear. Such a variable gets iterations of its own (Ruhe and Wedin, 1980), and
its factors are not marginalised until it is known well enough.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.incremental import layout, priors
from factree.incremental.layout import Tree, Work, applied_at, holds_at, members
from factree.incremental.model_check import IMPROBABLE_COST, model_errors
from factree.linear import small
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.native import call_on_row
from factree.runtime.spans import spans, tail, wide, window

_LEAST_SHARE = 1e-3  # of a variable's information; others hold it too tightly to move it alone
_MOST_ITERATIONS = 12
# Times the distance of its guess. Without parallax, noise alone would draw a point into its camera,
# or send it where it has no digits left.
_NEAREST = 0.01
_FARTHEST = 1e4
_LEAST_DAMPING = 1e-12
_MOST_DAMPING = 1e8

RATED = np.dtype(
    [("error", np.float64), ("worst_error", np.float64)]
    + [(name, np.int32) for name in ("factor", "landmark", "leaving", "factor_count")]
)


class _Own(NamedTuple):
    """A variable, with its factors and marginal priors."""

    variable: int
    factors: Indices
    priors: Indices


@inline
def _contains(listed: Indices, index: int) -> bool:
    found = False
    for k in range(len(listed)):
        found |= listed[k] == index
    return found


@subroutine
def _find_own(tree: Tree, work: Work, index: int) -> _Own:
    """They are in its clique, and in those below that have it in their separators."""
    work.top[0] = tree.variables[index].clique
    depth = 1
    factor_count = prior_count = 0
    while depth:
        depth -= 1
        clique = tree.cliques[work.top[depth]]
        for k in range(clique.factor_count):
            slot = layout.factors_at(tree, clique)[k]
            if _contains(members(tree, tree.factors[slot]), index):
                work.own_factors[factor_count] = slot
                factor_count += 1
        for k in range(clique.child_count):
            child = layout.children(tree, clique)[k]
            if not _contains(layout.separator(tree, tree.cliques[child]), index):
                continue
            if layout.is_prior(tree.cliques[child]):
                work.orphans[prior_count] = child
                prior_count += 1
            else:
                work.top[depth] = child
                depth += 1
    return _Own(
        index, window(work.own_factors, 0, factor_count), window(work.orphans, 0, prior_count)
    )


@subroutine
def _landmark_of(tree: Tree, factor: Any) -> int:
    """The variable that owes the factor the largest share of its information, or NONE."""
    own = members(tree, factor)
    jacobian = layout.jacobian_in(tree, tree.groups, factor)
    width = layout.width_of(tree, factor)
    best = NONE
    best_share = _LEAST_SHARE
    for slot in range(len(own)):
        variable = tree.variables[own[slot]]
        if layout.is_waiting(tree, variable):
            return wide(own[slot])
        share = 0.0
        for k in range(variable.dim):
            information = tree.numbers[layout.information_at(variable) + k]
            if information > 0 and not tree.numbers[holds_at(variable) + k]:
                for line in range(layout.height_of(tree, factor)):
                    share += jacobian[line * width + k] ** 2 / (information * variable.dim)
        if share > best_share:
            best = own[slot]
            best_share = share
        jacobian = tail(jacobian, variable.dim)
    return wide(best)


@subroutine
def _add_factor_models(
    tree: Tree, groups: Any, own: _Own, hessian: Floats, gradient: Floats, row: Floats
) -> None:
    dim = len(gradient)
    for k in range(len(own.factors)):
        factor = tree.factors[own.factors[k]]
        variables = members(tree, factor)
        entries = layout.jacobian_in(tree, groups, factor)
        for _ in range(layout.height_of(tree, factor)):
            small.fill(row, 0.0)
            for slot in range(len(variables)):
                if variables[slot] == own.variable:
                    small.add_multiple(row, 1.0, entries)
                entries = tail(entries, tree.variables[variables[slot]].dim)
            small.add_product(hessian, row, row, (dim, 1, dim), 0)
            small.add_multiple(gradient, entries[0], row)
            entries = tail(entries, 1)


@inline
def _decouple_held(tree: Tree, variable: Any, hessian: Floats, gradient: Floats) -> None:
    dim = len(gradient)
    for k in range(dim):
        if tree.numbers[holds_at(variable) + k]:
            for other in range(dim):
                hessian[k * dim + other] = hessian[other * dim + k] = 0.0
            hessian[k * dim + k] = 1.0
            gradient[k] = 0.0


@subroutine
def _move_to(tree: Tree, work: Work, own: _Own, step: Floats) -> float:
    """Apply a step. Returns the cost of the factors there, or infinity."""
    small.assign(window(tree.numbers, applied_at(tree.variables[own.variable]), len(step)), step)
    work.targets[0] = own.variable
    layout.update_estimates(tree, window(work.targets, 0, 1))
    layout.linearize(tree, tree.trial_groups, own.factors)
    cost = 0.0
    for k in range(len(own.factors)):
        cost += layout.cost_in(tree.trial_groups, tree.factors[own.factors[k]])
    return cost if math.isfinite(cost) else math.inf


@subroutine
def _distance(first: Floats, second: Floats) -> float:
    square = 0.0
    for k in range(len(first)):
        square += (first[k] - second[k]) ** 2
    return math.sqrt(square)


class _Scratch(NamedTuple):
    hessian: Floats
    prior_hessian: Floats
    damped: Floats
    gradient: Floats
    prior_gradient: Floats  # at the step of the linear system, `full`
    full: Floats
    current: Floats
    trial: Floats
    chosen: Floats
    best: Floats
    observer: Floats  # its place
    limits: Floats  # the least and the most distance from there; zeros if it has no observer
    spare: Floats


@subroutine
def _prepare(tree: Tree, work: Work, own: _Own) -> _Scratch:
    variable = tree.variables[own.variable]
    dim = wide(variable.dim)
    square = dim * dim
    small.fill(window(work.dense, 0, 3 * square + 9 * dim + 2), 0.0)
    vectors = tail(work.dense, 3 * square)
    scratch = _Scratch(
        window(work.dense, 0, square),
        window(work.dense, square, square),
        window(work.dense, 2 * square, square),
        window(vectors, 0, dim),
        window(vectors, dim, dim),
        window(vectors, 2 * dim, dim),
        window(vectors, 3 * dim, dim),
        window(vectors, 4 * dim, dim),
        window(vectors, 5 * dim, dim),
        window(vectors, 6 * dim, dim),
        window(vectors, 8 * dim, dim),
        window(vectors, 9 * dim, 2),
        window(vectors, 7 * dim, dim),
    )
    small.assign(scratch.full, tail(tree.numbers, applied_at(variable)))
    for k in range(len(own.priors)):
        prior = tree.cliques[own.priors[k]]
        priors.add_own_model(
            tree, work, prior, own.variable, scratch.prior_hessian, scratch.prior_gradient
        )
    return scratch


@subroutine
def _cost_at(tree: Tree, work: Work, own: _Own, scratch: _Scratch, step: Floats) -> float:
    """With the priors'. It leaves their gradient there in `spare`."""
    dim = len(step)
    cost = _move_to(tree, work, own, step)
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
def _damped_step(scratch: _Scratch, damping: float) -> float:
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
def _improve(tree: Tree, work: Work, own: _Own, scratch: _Scratch, tolerance: float) -> bool:
    """One Levenberg-Marquardt step from `current`: the shortest that is about as good as any.

    A longer one would send a point whose rays diverge off to infinity, for next to no gain.
    """
    cost = _cost_at(tree, work, own, scratch, scratch.current)
    small.assign(scratch.hessian, scratch.prior_hessian)
    small.assign(scratch.gradient, scratch.spare)
    _add_factor_models(
        tree, tree.trial_groups, own, scratch.hessian, scratch.gradient, scratch.spare
    )
    _decouple_held(tree, tree.variables[own.variable], scratch.hessian, scratch.gradient)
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
def _descend(tree: Tree, work: Work, own: _Own, scratch: _Scratch, tolerance: float) -> float:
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
def _choose_start(tree: Tree, point: Any, observer: Any, start: int, scratch: _Scratch) -> None:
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
def _is_contradicted(tree: Tree, own: _Own) -> bool:
    """Whether even the linear system, which lets the neighbours give way, leaves it a poor fit."""
    squares = 0.0
    for k in range(len(own.factors)):
        factor = tree.factors[own.factors[k]]
        entries = layout.jacobian_in(tree, tree.groups, factor)
        for _ in range(layout.height_of(tree, factor)):
            residual = 0.0
            for slot in range(len(members(tree, factor))):
                variable = tree.variables[members(tree, factor)[slot]]
                step = tail(tree.numbers, layout.step_at(variable))
                residual += small.inner(window(entries, 0, variable.dim), step)
                entries = tail(entries, variable.dim)
            squares += (residual + entries[0]) ** 2
            entries = tail(entries, 1)
    return squares / 2 > IMPROBABLE_COST


@subroutine
def _refine(tree: Tree, work: Work, factor: Any, index: int, tolerance: float) -> None:
    """Descend from each start in turn, until one ends at a likely cost. The step of the linear
    system stands if it is better. A variable that waits only keeps up with its observer."""
    variable = tree.variables[index]
    own = _find_own(tree, work, index)
    scratch = _prepare(tree, work, own)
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
        if _move_to(tree, work, own, scratch.current) == math.inf:
            _move_to(tree, work, own, scratch.full)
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
        _move_to(tree, work, own, scratch.best)
        if least < IMPROBABLE_COST + len(own.factors):
            break


@kernel
def refine_landmarks(tree: Tree, work: Work, tolerance: float) -> None:
    """Those of the wild misfits. A gain under the tolerance is not worth a long step."""
    tree, work = spans((tree, work))
    state = tree.state[0]
    for k in range(state.visited_variables):
        tree.variables[work.visited_variables[k]].refined = 0
    for k in range(state.wild_misfits):
        factor = tree.factors[work.gathered[k]]
        index = _landmark_of(tree, factor)
        if index != NONE:
            variable = tree.variables[index]
            is_pose = tree.families[variable.family].is_group
            if not (is_pose or variable.refined == state.now):
                _refine(tree, work, factor, index, tolerance)


@subroutine
def _rate(tree: Tree, work: Work, entry: Any) -> None:
    """The linear model's error, a standard deviation along the worst axis of a variable.

    `error` is on the better side, outward for a distant point, and `worst_error` on either.
    """
    slot = wide(entry.factor)
    index = wide(entry.landmark)
    variable = tree.variables[index]
    dim = wide(variable.dim)
    own = _find_own(tree, work, index)
    scratch = _prepare(tree, work, own)
    small.assign(scratch.hessian, scratch.prior_hessian)
    _add_factor_models(tree, tree.groups, own, scratch.hessian, scratch.gradient, scratch.spare)
    _decouple_held(tree, variable, scratch.hessian, scratch.gradient)
    small.cholesky(scratch.hessian, dim, 0.0)
    small.transpose(scratch.hessian, dim)
    for k in range(dim):
        scratch.damped[k * dim + k] = 1.0
    small.solve(scratch.hessian, dim, scratch.damped, dim)
    own.factors[0] = slot
    alone = _Own(index, window(own.factors, 0, 1), own.priors)
    entry.error = entry.worst_error = 0.0
    for axis in range(dim):
        hold = tree.numbers[holds_at(variable) + axis]
        if hold == layout.FIXED:
            continue
        least = math.inf
        for sign in (-1.0, 1.0):
            found = math.inf
            for k in range(dim):
                scratch.trial[k] = scratch.full[k] + sign * scratch.damped[k * dim + axis]
            if _move_to(tree, work, alone, scratch.trial) < math.inf:
                error, change = model_errors(tree, work, tree.factors[slot])
                is_unbounded = hold == layout.UNMEASURED and _jacobians_differ(tree, slot)
                found = math.inf if is_unbounded else math.sqrt(error) * (change > 0)
            least = min(least, found)
            entry.worst_error = max(entry.worst_error, found)
        entry.error = max(entry.error, least)
    _move_to(tree, work, alone, scratch.full)


@inline
def _jacobians_differ(tree: Tree, slot: int) -> bool:
    factor = tree.factors[slot]
    old = layout.jacobian_in(tree, tree.groups, factor)
    new = layout.jacobian_in(tree, tree.trial_groups, factor)
    width = layout.width_of(tree, factor)
    differ = False
    for line in range(layout.height_of(tree, factor)):
        for at in range(line * width, (line + 1) * width - 1):
            differ |= old[at] != new[at]
    return differ


@kernel
def count_staying_points(
    tree: Tree, work: Work, index: int, family: int, leaving: Indices
) -> tuple[int, int]:
    """Those of a family that share a factor with a variable, and how many are in leaves."""
    tree, work, leaving = spans((tree, work, leaving))
    state = tree.state[0]
    state.marks += 1
    for k in range(len(leaving)):
        tree.variables[leaving[k]].mark = state.marks
    count = in_leaves = 0
    factors = _find_own(tree, work, index).factors
    for k in range(len(factors)):
        own = members(tree, tree.factors[factors[k]])
        for slot in range(len(own)):
            point = tree.variables[own[slot]]
            if point.family == family and point.mark != state.marks:
                point.mark = state.marks
                count += 1
                in_leaves += tree.cliques[point.clique].child_count == 0
    return count, in_leaves


@kernel
def rate_leaving_factors(tree: Tree, work: Work, leaving: Indices, rated: Any) -> int:
    """List the factors of the leaving variables that view a landmark which stays, but not all of
    it, with the error that linearising each for good would risk. Returns their count."""
    tree, work, leaving, rated = spans((tree, work, leaving, rated))
    state = tree.state[0]
    state.marks += 1
    for k in range(len(leaving)):
        tree.variables[leaving[k]].mark = state.marks
    count = 0
    for k in range(len(leaving)):
        factors = _find_own(tree, work, leaving[k]).factors
        first = count
        for at in range(len(factors)):
            factor = tree.factors[factors[at]]
            index = _landmark_of(tree, factor)
            if index == NONE or tree.variables[index].mark == state.marks:
                continue
            if layout.height_of(tree, factor) < tree.variables[index].dim:
                rated[count].factor = factors[at]
                rated[count].landmark = index
                rated[count].leaving = leaving[k]
                rated[count].factor_count = len(factors)
                count += 1
        for at in range(first, count):
            _rate(tree, work, rated[at])
    return count
