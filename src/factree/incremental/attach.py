"""The second half of a pass: make new cliques, hang the orphans on them, and substitute back."""

import math
from typing import Any

from factree.incremental import arena, layout
from factree.incremental.elimination import count_in_totals, eliminate
from factree.incremental.layout import Tree, Work, children, factors_at, frontals, separator
from factree.incremental.model_check import Tolerances, list_unverified
from factree.incremental.priors import prior_from
from factree.linear import front as dense
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail, wide, window
from factree.symbolic.tree import CliqueTree

# Tolerances shrink once the residuals show the noise to be overstated this many times.
_OVERSTATED = 10.0
_LEAST_NOISE_SCALE = 1e-6


@inline
def _leaves(tree: Tree, work: Work, found: CliqueTree, number: int) -> bool:
    first = work.locals[found.order[found.first_frontal[number]]]
    return bool(tree.variables[first].left == tree.state[0].now)


@inline
def _leaves_a_prior(tree: Tree, work: Work, found: CliqueTree, number: int) -> bool:
    parent = found.parent[number]
    stays_above = parent != NONE and not _leaves(tree, work, found, parent)
    return stays_above and _leaves(tree, work, found, number)


@inline
def all_marked(tree: Tree, variables: Indices) -> bool:
    found = True
    for k in range(len(variables)):
        found &= tree.variables[variables[k]].mark == tree.state[0].marks
    return found


@subroutine
def _list_absorbed_priors(
    tree: Tree, work: Work, found: CliqueTree, number: int, absorbed: Indices
) -> int:
    """Take from a leaving clique's parent the priors that fit in its separator, so that they merge
    with its own. Otherwise priors on a variable that stays for good would pile up."""
    state = tree.state[0]
    state.marks += 1
    for at in range(found.separators.start[number], found.separators.start[number + 1]):
        tree.variables[work.locals[found.order[found.separators.items[at]]]].mark = state.marks
    parent = found.parent[number]
    count = 0
    for at in range(found.factors.start[parent], found.factors.start[parent + 1]):
        element = found.factors.items[at]
        if element >= state.gathered:
            index = work.orphans[element - state.gathered]
            orphan = tree.cliques[index]
            if layout.is_prior(orphan) and all_marked(tree, separator(tree, orphan)):
                absorbed[count] = index
                count += 1
                found.factors.items[at] = NONE
    return count


@subroutine
def _make_clique(
    tree: Tree, work: Work, found: CliqueTree, number: int, made: Indices, below: Indices
) -> int:
    """`made` has what stands for each earlier clique, and `below` is scratch."""
    state = tree.state[0]
    child_count = factor_count = 0
    if _leaves_a_prior(tree, work, found, number):
        child_count = _list_absorbed_priors(tree, work, found, number, below)
    child = found.first_child[number]
    while child != NONE:
        below[child_count] = made[child]
        child_count += 1
        child = found.next_sibling[child]
    first_element = found.factors.start[number]
    for at in range(first_element, found.factors.start[number + 1]):
        element = found.factors.items[at]
        if element >= state.gathered:
            below[child_count] = work.orphans[element - state.gathered]
            child_count += 1
        factor_count += 0 <= element < state.gathered
    first_frontal = wide(found.first_frontal[number])
    first_given = wide(found.separators.start[number])
    frontal_count = found.first_frontal[number + 1] - first_frontal
    separator_count = found.separators.start[number + 1] - first_given
    counts = frontal_count, separator_count, factor_count, child_count
    index = arena.new_clique(tree, work.fresh, counts)
    if index == NONE:
        return NONE
    clique = tree.cliques[index]
    for k in range(frontal_count):
        frontals(tree, clique)[k] = work.locals[found.order[first_frontal + k]]
    for k in range(separator_count):
        position = found.separators.items[first_given + k]
        separator(tree, clique)[k] = work.locals[found.order[position]]
    for k in range(factor_count):  # they come before the orphans
        factors_at(tree, clique)[k] = work.gathered[found.factors.items[first_element + k]]
    for k in range(child_count):
        children(tree, clique)[k] = below[k]
    return index if eliminate(tree, work, index) else NONE


@subroutine
def make_cliques(tree: Tree, work: Work, found: CliqueTree) -> bool:
    """Afterwards `top` lists the new roots. False if there is no room."""
    state = tree.state[0]
    for k in range(state.top):
        old = tree.cliques[work.top[k]]
        arena.retire(tree, work, work.top[k])
        count_in_totals(tree, old, -1)
        if old.born >= state.first_pass:  # nothing will roll back to it
            arena.release_numbers(tree, old)
    made = found.position
    for number in range(len(found.parent)):
        index = _make_clique(tree, work, found, number, made, work.top)
        if index == NONE:
            return False
        made[number] = index
        if not _leaves(tree, work, found, number):
            arena.link(tree, index)
            count_in_totals(tree, tree.cliques[index], 1)
            continue
        arena.retire_marginalized(tree, work, index)
        if _leaves_a_prior(tree, work, found, number):
            made[number] = prior_from(tree, work, tree.cliques[index])
            if made[number] == NONE:
                return False
    state.top = 0
    for number in range(len(found.parent)):
        if found.parent[number] == NONE and not _leaves(tree, work, found, number):
            work.top[state.top] = made[number]
            state.top += 1
    return True


@inline
def _noise_scale(tree: Tree, root: Any) -> float:
    """A root's update is the least sum of squares of its whole tree."""
    if root.redundancy <= 0:
        return 1.0
    update = tree.reals[layout.front_at(root).update]
    squares = update * update if root.is_root_form else max(update, 0.0)
    return min(max(_OVERSTATED * math.sqrt(squares / root.redundancy), _LEAST_NOISE_SCALE), 1.0)


@inline
def _take_step(
    tree: Tree, work: Work, index: int, solved: Floats, diagonal: Floats, least: float
) -> None:
    """It counts as changed past `least` standard deviations."""
    state = tree.state[0]
    variable = tree.variables[index]
    layout.remember(tree, work.journal, variable)
    work.visited_variables[state.visited_variables] = index
    state.visited_variables += 1
    is_waiting = layout.is_waiting(tree, variable)
    step = window(tree.numbers, layout.step_at(variable), variable.dim)
    propagated = tail(tree.numbers, layout.propagated_at(variable))
    applied = tail(tree.numbers, layout.applied_at(variable))
    previous = tail(tree.numbers, layout.previous_at(variable))
    information = tail(tree.numbers, layout.information_at(variable))
    change = 0.0
    for k in range(len(step)):
        step[k] = solved[k]
        previous[k] = applied[k]
        applied[k] = 0.0 if is_waiting else solved[k]
        information[k] = diagonal[k]
        change += (solved[k] - propagated[k]) ** 2 * diagonal[k]
    if not math.isfinite(change):
        state.status = layout.STEP_NOT_FINITE
        state.culprit = index
    if change > least**2 or least == 0:
        variable.changed = state.now
        for k in range(len(step)):
            propagated[k] = solved[k]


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


@subroutine
def substitute_back(tree: Tree, work: Work, tolerances: Tolerances) -> None:
    """From the roots in `top`, down to where the steps stop changing."""
    state = tree.state[0]
    state.noise_scale = 1.0
    for k in range(state.top):
        state.noise_scale = min(state.noise_scale, _noise_scale(tree, tree.cliques[work.top[k]]))
    least = tolerances.propagate * (state.noise_scale if tolerances.is_thorough else 1.0)
    while state.top:
        state.top -= 1
        work.visited[state.visited] = work.top[state.top]
        state.visited += 1
        clique = tree.cliques[work.top[state.top]]
        front = layout.front_at(clique)
        dense.substitute_back(tree.reals, front, tree.ints, clique.rows, tree.numbers, work.front)
        own = frontals(tree, clique)
        diagonal = tail(tree.reals, layout.diagonal_at(clique))
        row = 0
        for k in range(len(own)):
            _take_step(tree, work, own[k], tail(work.front, row), tail(diagonal, row), least)
            row += tree.variables[own[k]].dim
        list_unverified(tree, work, clique, tolerances)
        below = children(tree, clique)
        for k in range(len(below)):
            if _must_visit(tree, tree.cliques[below[k]]):
                work.top[state.top] = below[k]
                state.top += 1
