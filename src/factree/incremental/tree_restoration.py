"""Builds a saved Bayes tree again, and refuses one whose lists do not make a tree."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.incremental import arena, layout, priors, queries
from factree.incremental.attach import all_marked
from factree.incremental.elimination import count_in_totals, eliminate, make_room
from factree.incremental.layout import MALFORMED, OK, Tree, Work
from factree.linear import small
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import tail, wide, window


@inline
def _is_sound(tree: Tree, index: int) -> bool:
    """Whether a clique has all that its factors and children need, and nothing of another's."""
    state = tree.state[0]
    state.marks += 1
    clique = tree.cliques[index]
    sound = not layout.is_prior(clique) or clique.child_count == 0
    own = window(tree.ints, clique.lists, clique.frontal_count + clique.separator_count)
    for k in range(len(own)):
        variable = tree.variables[own[k]]
        sound &= variable.clique == NONE and variable.mark != state.marks
        variable.mark = state.marks
    for k in range(clique.factor_count):
        factor = tree.factors[layout.factors_at(tree, clique)[k]]
        sound &= factor.clique == NONE and all_marked(tree, layout.members(tree, factor))
        factor.clique = index
    for k in range(clique.child_count):
        child = tree.cliques[layout.children(tree, clique)[k]]
        sound &= child.parent == NONE and all_marked(tree, layout.separator(tree, child))
        child.parent = index
    return bool(sound)


@inline
def _fill_prior(tree: Tree, index: int, numbers: Floats, traits: Any, has_source: bool) -> int:
    """Returns how many numbers it took, or NONE. Format 1 has only the update and the diagonal."""
    prior = tree.cliques[index]
    triangle = (prior.row_count * (prior.row_count + 1)) >> 1
    count = triangle + prior.row_count
    if has_source:
        count = 2 * count + prior.origin_size
    if count > len(numbers):
        return NONE
    small.fill(window(tree.reals, prior.numbers, layout.real_size(prior)), 0.0)
    prior.redundancy = traits[0]
    prior.source_is_root_form = traits[1]
    queries.copy_prior(tree, index, window(numbers, 0, count), True)
    if not has_source:
        priors.take_as_source(tree, prior)
    return wide(count)


@kernel
def restore_tree(
    tree: Tree,
    work: Work,
    shape: tuple[Indices, Indices, Indices],
    saved_priors: tuple[Floats, NDArray[np.int64]],
    has_sources: bool,
) -> int:
    """Make the cliques in an empty tree, where the k-th gets the index k. Returns a status.

    The shape is four sizes for each clique, their lists, and all the factors. The priors are their
    numbers, and for each its redundancy and its source's form.
    """
    sizes, lists, factors = shape
    numbers, traits = saved_priors
    state = tree.state[0]
    state.now += 1
    state.status = OK
    layout.linearize(tree, tree.groups, factors)
    for k in range(len(factors)):
        if not math.isfinite(layout.cost_in(tree.groups, tree.factors[factors[k]])):
            return MALFORMED
    for index in range(len(sizes) >> 2):
        own = tail(sizes, 4 * index)
        counts = wide(own[0]), wide(own[1]), wide(own[2]), wide(own[3])
        if arena.new_clique(tree, work.fresh, counts) == NONE:
            break
        clique = tree.cliques[index]
        small.assign(window(tree.ints, clique.lists, layout.list_size(clique)), lists)
        lists = tail(lists, layout.list_size(clique))
        if not _is_sound(tree, index):
            return MALFORMED
        is_prior = layout.is_prior(clique)
        if not (make_room(tree, work, clique) if is_prior else eliminate(tree, work, index)):
            break
        arena.link(tree, index)
        count_in_totals(tree, clique, 1)
        if is_prior:
            count = _fill_prior(tree, index, numbers, traits, has_sources)
            if count == NONE:
                return MALFORMED
            numbers = tail(numbers, count)
            traits = tail(traits, 2)
    state.fresh = 0
    return wide(state.status)
