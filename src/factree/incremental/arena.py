"""Allocates, links and frees cliques. A pass that finds no room says so, and is repeated."""

from typing import Any

from factree.incremental import layout
from factree.incremental.layout import OK, Tree, Work, children, factors_at, frontals
from factree.linear.front import TILE_SIZE, strips
from factree.runtime.arrays import NONE, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import wide

SIZE_CLASSES = 256


@inline
def _size_class(size: int) -> tuple[int, int]:
    """The class and its size. Sizes are rounded up to four a doubling, in units of LANES."""
    units = max(strips(size), 1)
    shift = 0
    while (units - 1) >> shift >= 8:
        shift += 1
    steps = ((units - 1) >> shift) + 1
    return 4 * shift + steps, (steps << shift) * LANES


@subroutine
def allocate(tree: Tree, size: int, is_real: bool) -> int:
    """A block of `ints` or `reals`; if there is no room, NONE and a status that says so."""
    state = tree.state[0]
    size_class, rounded = _size_class(size)
    free_list = size_class + SIZE_CLASSES * is_real
    start = tree.free_blocks[free_list]
    if start != NONE:
        tree.free_blocks[free_list] = wide(tree.reals[start]) if is_real else tree.ints[start]
    elif is_real and state.real_end + rounded + TILE_SIZE <= len(tree.reals):
        start = state.real_end  # with a tile to spare, since tiles are read whole
        state.real_end += rounded
    elif not is_real and state.int_end + rounded <= len(tree.ints):
        start = state.int_end
        state.int_end += rounded
    else:
        state.status = layout.NEEDS_REALS if is_real else layout.NEEDS_INTS
        state.needed = rounded
    return wide(start)


@subroutine
def release(tree: Tree, start: int, size: int, is_real: bool) -> None:
    if start != NONE:
        free_list = _size_class(size)[0] + SIZE_CLASSES * is_real
        if is_real:
            tree.reals[start] = tree.free_blocks[free_list]
        else:
            tree.ints[start] = tree.free_blocks[free_list]
        tree.free_blocks[free_list] = start


@subroutine
def new_clique(tree: Tree, fresh: Indices, counts: tuple[int, int, int, int]) -> int:
    """With room for that many frontals, separator variables, factors and children; or NONE."""
    state = tree.state[0]
    index = state.free_clique if state.free_clique != NONE else state.clique_end
    if index >= len(tree.cliques):
        state.status = layout.NEEDS_CLIQUES
        return NONE
    clique = tree.cliques[index]
    if index == state.free_clique:
        state.free_clique = clique.parent
    else:
        state.clique_end += 1
    fresh[state.fresh] = index
    state.fresh += 1
    clique.frontal_count, clique.separator_count, clique.factor_count, clique.child_count = counts
    clique.born = state.now
    clique.is_root_form = state.is_root_form
    clique.marked = clique.held_count = clique.redundancy = 0
    clique.growth = 0.0
    clique.parent = clique.rows = clique.numbers = NONE
    clique.lists = allocate(tree, layout.list_size(clique), False)
    return wide(index) if state.status == OK else NONE


@subroutine
def release_numbers(tree: Tree, clique: Any) -> None:
    release(tree, clique.numbers, layout.real_size(clique), True)
    release(tree, clique.rows, clique.row_count, False)
    clique.numbers = clique.rows = NONE


@subroutine
def free_clique(tree: Tree, index: int) -> None:
    state = tree.state[0]
    clique = tree.cliques[index]
    release_numbers(tree, clique)
    release(tree, clique.lists, layout.list_size(clique), False)
    clique.lists = NONE
    clique.parent = state.free_clique
    state.free_clique = index


@subroutine
def link(tree: Tree, index: int) -> None:
    """Make a clique the home of its variables, factors and children."""
    clique = tree.cliques[index]
    for k in range(clique.frontal_count):
        tree.variables[frontals(tree, clique)[k]].clique = index
    for k in range(clique.factor_count):
        tree.factors[factors_at(tree, clique)[k]].clique = index
    for k in range(clique.child_count):
        tree.cliques[children(tree, clique)[k]].parent = index


@inline
def retire(tree: Tree, work: Work, index: int) -> None:
    """Free a clique once the update is confirmed."""
    work.retired[tree.state[0].retired] = index
    tree.state[0].retired += 1


@subroutine
def retire_marginalized(tree: Tree, work: Work, index: int) -> None:
    """Retire a clique whose variables leave, with its factors and priors."""
    state = tree.state[0]
    clique = tree.cliques[index]
    retire(tree, work, index)
    for k in range(clique.frontal_count):
        tree.variables[frontals(tree, clique)[k]].clique = NONE
    for k in range(clique.factor_count):
        work.released[state.released] = factors_at(tree, clique)[k]
        state.released += 1
    for k in range(clique.child_count):
        child = children(tree, clique)[k]
        if layout.is_prior(tree.cliques[child]):
            retire(tree, work, child)


@inline
def swap_child(tree: Tree, clique: Any, old: int, new: int) -> None:
    below = children(tree, clique)
    for k in range(len(below)):
        below[k] = new if below[k] == old else below[k]
