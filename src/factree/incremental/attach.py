"""The second half of a pass: make new cliques, and hang the orphans on them."""

from factree.incremental import arena, layout
from factree.incremental.elimination import count_in_totals, eliminate
from factree.incremental.layout import Tree, Work, children, factors_at, frontals, separator
from factree.incremental.priors import prior_from
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import wide
from factree.symbolic.tree import CliqueTree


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
