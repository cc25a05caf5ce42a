"""The second half of a pass: make new cliques, and hang the orphans on them."""

from factree.incremental import arena, layout
from factree.incremental.elimination import count_in_totals, eliminate
from factree.incremental.layout import Tree, Work, children, factors_at, frontals, separator
from factree.incremental.priors import prior_from
from factree.linear import small
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import wide, window
from factree.symbolic.tree import CliqueTree

_LEAST_REPEATS = 32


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


@inline
def _has_same_members(tree: Tree, index: int, model: Indices) -> bool:
    own = layout.members(tree, tree.factors[index])
    is_same = len(own) == len(model)
    for slot in range(len(own) if is_same else 0):
        is_same &= own[slot] == model[slot]
    return is_same


@subroutine
def _sum_repeated_factors(tree: Tree, work: Work, elements: Indices) -> int:
    """Give the factors that pile up on the same variables a clique with no frontal ones, which
    later updates add as one. It adopts the earlier such cliques. NONE if there is none."""
    state = tree.state[0]
    middle = elements[len(elements) >> 1]
    if not 0 <= middle < state.gathered:
        return NONE
    model = layout.members(tree, tree.factors[work.gathered[middle]])
    state.marks += 1
    variable_count = factor_count = child_count = 0
    for slot in range(len(model)):
        variable_count += tree.variables[model[slot]].mark != state.marks
        tree.variables[model[slot]].mark = state.marks
    for k in range(len(elements)):
        if 0 <= elements[k] < state.gathered:
            factor_count += _has_same_members(tree, work.gathered[elements[k]], model)
        elif elements[k] != NONE:
            child_count += _is_sum_of_marked(tree, work.orphans[elements[k] - state.gathered])
    if factor_count < _LEAST_REPEATS or variable_count < len(model):
        return NONE
    index = arena.new_clique(tree, work.fresh, (0, len(model), factor_count, child_count))
    if index == NONE:
        return NONE
    clique = tree.cliques[index]
    small.assign(separator(tree, clique), model)
    factor_count = child_count = 0
    for k in range(len(elements)):
        if 0 <= elements[k] < state.gathered:
            if _has_same_members(tree, work.gathered[elements[k]], model):
                factors_at(tree, clique)[factor_count] = work.gathered[elements[k]]
                factor_count += 1
                elements[k] = NONE
        elif elements[k] != NONE:
            orphan = work.orphans[elements[k] - state.gathered]
            if _is_sum_of_marked(tree, orphan):
                children(tree, clique)[child_count] = orphan
                child_count += 1
                elements[k] = NONE
    if eliminate(tree, work, index):
        arena.link(tree, index)
        count_in_totals(tree, clique, 1)
    return index


@inline
def _is_sum_of_marked(tree: Tree, index: int) -> bool:
    clique = tree.cliques[index]
    is_sum = clique.frontal_count == 0 and clique.factor_count > 0
    return bool(is_sum and all_marked(tree, separator(tree, clique)))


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
    elements = window(
        found.factors.items, first_element, found.factors.start[number + 1] - first_element
    )
    if len(elements) > 2 * _LEAST_REPEATS and not _leaves(tree, work, found, number):
        below[child_count] = _sum_repeated_factors(tree, work, elements)
        child_count += below[child_count] != NONE
        if state.status != layout.OK:
            return NONE
    for k in range(len(elements)):
        element = elements[k]
        if element >= state.gathered:
            below[child_count] = work.orphans[element - state.gathered]
            child_count += 1
        elif element != NONE:
            elements[factor_count] = element
            factor_count += 1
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
    for k in range(factor_count):
        factors_at(tree, clique)[k] = work.gathered[elements[k]]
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
