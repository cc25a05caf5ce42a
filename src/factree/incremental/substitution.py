"""The end of a pass: back-substitution, from the new roots down to where steps stop changing."""

import math
from typing import Any, NamedTuple

from factree.incremental import layout
from factree.incremental.layout import Tree, Work, children, frontals, members, separator
from factree.incremental.model_check import Tolerances
from factree.linear import front as dense
from factree.runtime.arrays import Floats
from factree.runtime.kernel import inline, subroutine
from factree.runtime.memory import prefetch
from factree.runtime.spans import tail, wide, window

# Tolerances shrink once the residuals show the noise to be overstated this many times.
_OVERSTATED = 10.0
_LEAST_NOISE_SCALE = 1e-6
# A step is checked again once it changes by this share of itself.
_UNCHECKED_GROWTH = 0.5
_LEAST_CHECKED_STEP = 1e-4  # standard deviations
_MOST_UNCHECKED_STEP = 15.0  # standard deviations
# A variable that many factors share moves each by a small part of its own change. Passing every
# such change on would visit ever more cliques, so its squared threshold grows with its degree.
_MOST_SHARING = 100.0
_CACHE_LINE = 8  # numbers
_MOST_PREFETCHED = 24 * _CACHE_LINE


class _Shape(NamedTuple):
    """A variable's place in `numbers`. With a constant size and dim, loops over it unroll."""

    block: int
    size: int
    dim: int


@inline
def _noise_scale(tree: Tree, root: Any) -> float:
    """A root's update is the least sum of squares of its whole tree."""
    if root.redundancy <= 0:
        return 1.0
    update = tree.reals[layout.front_at(root).update]
    squares = update * update if root.is_root_form else max(update, 0.0)
    return min(max(_OVERSTATED * math.sqrt(squares / root.redundancy), _LEAST_NOISE_SCALE), 1.0)


@inline
def _has_outgrown_its_check(tree: Tree, shape: _Shape, family: Any, tolerances: Tolerances) -> bool:
    """A model's error grows with the square of the step, so one check serves for similar steps.

    A pose's components count together. Any one of a vector's may be the nonlinear one, and a
    point's depth is judged by the precision of its bearing, since it has next to none itself. The
    last bit of a point's step can take it through a camera, so its growth is not relied on.
    """
    step = tail(tree.numbers, layout.applied_at(shape))
    verified = tail(tree.numbers, layout.verified_at(shape))
    information = tail(tree.numbers, layout.information_at(shape))
    total = turn = stiffness = longest = strongest = worst = 0.0
    for k in range(shape.dim):
        square = (step[k] - verified[k]) ** 2
        excess = square - (_UNCHECKED_GROWTH * verified[k]) ** 2
        total += excess * information[k]
        if k >= family.translation_size:
            turn += square
            stiffness += information[k]
        longest = max(longest, square)
        strongest = max(strongest, information[k])
        worst = max(worst, excess * information[k])
    if family.is_group:
        least_turn = (tolerances.change / 2) ** 2
        as_much = min(stiffness * least_turn, _MOST_UNCHECKED_STEP**2)  # as that turn disturbs
        return turn > least_turn or total > max(tolerances.unchecked_step**2, as_much)
    if family.translation_size == shape.dim > 1:
        return longest * strongest > tolerances.unchecked_step**2
    return worst > max(tolerances.propagate, _LEAST_CHECKED_STEP) ** 2


@inline
def _take_step(
    tree: Tree,
    work: Work,
    variable: Any,
    shape: _Shape,
    row: int,
    diagonal: Floats,
    tolerances: Tolerances,
) -> float:
    """From the solution in `work.front`. Returns its squared change in standard deviations."""
    now = tree.state[0].now
    layout.remember_block(tree, work.journal, variable, shape)
    is_waiting = layout.is_waiting(tree, shape)
    numbers = tree.numbers
    change = 0.0
    for k in range(shape.dim):
        step = work.front[row + k]
        numbers[layout.step_at(shape) + k] = step
        numbers[layout.previous_at(shape) + k] = numbers[layout.applied_at(shape) + k]
        numbers[layout.applied_at(shape) + k] = 0.0 if is_waiting else step
        numbers[layout.information_at(shape) + k] = diagonal[row + k]
        change += (step - numbers[layout.propagated_at(shape) + k]) ** 2 * diagonal[row + k]
    least = tolerances.propagate * (tree.state[0].noise_scale if tolerances.is_thorough else 1.0)
    if change > least**2 * min(layout.sharing(tree, shape), _MOST_SHARING) or least == 0:
        variable.changed = now
        layout.copy(numbers, layout.step_at(shape), layout.propagated_at(shape), shape.dim)
    family = tree.families[variable.family]
    is_new = tolerances.is_thorough or variable.observed == now
    if is_new or _has_outgrown_its_check(tree, shape, family, tolerances):
        variable.unverified = now
        layout.copy(numbers, layout.applied_at(shape), layout.verified_at(shape), shape.dim)
    return change


@inline
def _take_steps(tree: Tree, work: Work, clique: Any, tolerances: Tolerances) -> None:
    state = tree.state[0]
    own = frontals(tree, clique)
    diagonal = tail(tree.reals, layout.diagonal_at(clique))
    row = 0
    for k in range(len(own)):
        variable = tree.variables[own[k]]
        shape = _Shape(wide(variable.block), wide(variable.size), wide(variable.dim))
        if shape.size == 3 and shape.dim == 3:  # planar poses and points in space
            constant = _Shape(shape.block, wide(3), wide(3))
            change = _take_step(tree, work, variable, constant, row, diagonal, tolerances)
        else:
            change = _take_step(tree, work, variable, shape, row, diagonal, tolerances)
        if not math.isfinite(change):
            state.status = layout.STEP_NOT_FINITE
            state.culprit = own[k]
        work.visited_variables[state.visited_variables] = own[k]
        state.visited_variables += 1
        row += shape.dim


@inline
def _list_unverified(tree: Tree, work: Work, clique: Any) -> None:
    """Add to `checked` the clique's factors whose variables have outgrown their last check."""
    state = tree.state[0]
    now = state.now
    own = window(tree.ints, clique.lists, clique.frontal_count + clique.separator_count)
    for k in range(len(own)):
        if tree.variables[own[k]].unverified == now:
            break
    else:
        return
    factors = layout.factors_at(tree, clique)
    for k in range(len(factors)):
        variables = members(tree, tree.factors[factors[k]])
        for slot in range(len(variables)):
            if tree.variables[variables[slot]].unverified == now:
                work.checked[state.checked] = factors[k]
                state.checked += 1
                break


@inline
def _must_visit(tree: Tree, child: Any) -> bool:
    now = tree.state[0].now
    if layout.is_prior(child):
        return False
    if child.born == now:
        return True
    given = separator(tree, child)
    for k in range(len(given)):  # noqa: SIM110
        if tree.variables[given[k]].changed == now:
            return True
    return False


@inline
def _enqueue(tree: Tree, work: Work, index: int) -> None:
    """A visit waits mostly for memory, so that is asked for while others have their turn."""
    state = tree.state[0]
    work.visited[state.visited] = index
    state.visited += 1
    clique = tree.cliques[index]
    front = layout.front_at(clique)
    for at in range(front.panel, min(front.update, front.panel + _MOST_PREFETCHED), _CACHE_LINE):
        prefetch(tree.reals, at)
    prefetch(tree.reals, layout.diagonal_at(clique))
    prefetch(tree.ints, clique.rows)
    own = frontals(tree, clique)
    for k in range(len(own)):
        block = tree.variables[own[k]].block
        for at in range(block + layout.HEADER, block + 4 * _CACHE_LINE, _CACHE_LINE):
            prefetch(tree.numbers, at)
    below = children(tree, clique)
    for k in range(len(below)):
        prefetch(tree.cliques, below[k])


@subroutine
def substitute_back(tree: Tree, work: Work, tolerances: Tolerances) -> None:
    """From the roots in `top`, breadth first."""
    state = tree.state[0]
    state.noise_scale = 1.0
    for k in range(state.top):
        state.noise_scale = min(state.noise_scale, _noise_scale(tree, tree.cliques[work.top[k]]))
        _enqueue(tree, work, work.top[k])
    done = 0
    while done < state.visited:
        clique = tree.cliques[work.visited[done]]
        done += 1
        front = layout.front_at(clique)
        dense.substitute_back(tree.reals, front, tree.ints, clique.rows, tree.numbers, work.front)
        _take_steps(tree, work, clique, tolerances)
        _list_unverified(tree, work, clique)
        below = children(tree, clique)
        for k in range(len(below)):
            if _must_visit(tree, tree.cliques[below[k]]):
                _enqueue(tree, work, below[k])
    state.top = 0
