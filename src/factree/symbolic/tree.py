"""The elimination tree of an ordering, and its cliques: the shape of the Bayes tree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import LimitError
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.symbolic.graph import Lists, counts_to_ends, indices, prepend

# Ten times the blocks of any factor that fits in a large machine; counting them takes seconds.
MOST_BLOCKS = 4_000_000_000
_BLOCKS_PER_CALL = 100_000_000  # Ctrl-C is seen only between kernels
_NO_CLIQUE = np.full(1, NONE, np.int32)
_NO_SEPARATOR = Lists(np.zeros(2, np.int32), indices(0))


class EliminationTree(NamedTuple):
    """Everything but `position` is indexed by position in the order."""

    order: Indices
    position: Indices
    parent: Indices
    size: Indices
    separator_count: Indices  # the variables that its conditional depends on
    separator_size: Indices  # their total size
    joins_parent: NDArray[np.bool_]  # whether it is in its parent's clique


class CliqueTree(NamedTuple):
    """Cliques with children first. Variables are named by their position in `order`."""

    order: Indices
    position: Indices
    first_frontal: Indices  # clique c eliminates positions first_frontal[c] to first_frontal[c + 1]
    parent: Indices
    first_child: Indices  # the child with the most variables under it
    next_sibling: Indices
    separators: Lists  # ascending
    factors: Lists  # each factor is at the clique that eliminates its first variable


@kernel
def grow_tree(graph: Lists, tree: EliminationTree, visitor: Indices, first: int, most: int) -> int:
    """Row k of the factor is the union of the paths up from k's earlier neighbours (Liu, 1986).

    It starts at row `first`, and stops after `most` blocks or so. Returns the next row.
    """
    count = len(tree.order)
    blocks = 0
    for k in range(0 if first else count):
        tree.position[tree.order[k]] = k
    for k in range(first, count):
        if blocks > most:
            return k
        tree.parent[k] = NONE
        visitor[k] = k
        tree.separator_count[k] = tree.separator_size[k] = 0
        variable = tree.order[k]
        size = tree.size[k]
        for at in range(graph.start[variable], graph.start[variable + 1]):
            node = min(tree.position[graph.items[at]], k)
            while visitor[node] != k:
                visitor[node] = k
                tree.separator_count[node] += 1
                tree.separator_size[node] += size
                blocks += 1
                if tree.parent[node] == NONE:
                    tree.parent[node] = k
                node = tree.parent[node]
    # The last child whose separator is its parent's whole clique joins it.
    for k in range(count - 1, -1, -1):
        parent = tree.parent[k]
        joins = parent != NONE and tree.separator_count[k] == tree.separator_count[parent] + 1
        joins = joins and visitor[parent] != NONE
        tree.joins_parent[k] = joins
        if joins:
            visitor[parent] = NONE
    return count


def elimination_tree(graph: Lists, sizes: Indices, order: Indices) -> EliminationTree:
    """The tree of `order`, with `joins_parent` set for exact, maximal cliques."""
    position, parent, separator_count, separator_size, visitor = indices(5 * len(order)).reshape(
        5, -1
    )
    joins = np.empty(len(order), np.bool_)
    tree = EliminationTree(
        order, position, parent, sizes[order], separator_count, separator_size, joins
    )
    row = blocks = 0
    while (row := grow_tree(graph, tree, visitor, row, _BLOCKS_PER_CALL)) < len(order):
        if (blocks := blocks + _BLOCKS_PER_CALL) >= MOST_BLOCKS:
            needed = 8.0 * (separator_size[:row] * tree.size[:row].astype(np.float64)).sum()
            raise LimitError(
                f"Eliminating this graph would join over {MOST_BLOCKS:,} pairs of variables, and "
                f"need over {needed / 2**30:,.0f} GiB: too many of its factors link distant parts."
            )
    return tree


def cut_after(tree: EliminationTree, count: int) -> EliminationTree:
    """`tree`, with none of its first `count` variables in a clique with a later one."""
    joins = tree.joins_parent.copy()
    joins[:count] &= tree.parent[:count] < count
    return tree._replace(joins_parent=joins)


class Scratch(NamedTuple):
    top: Indices  # the last variable of each variable's clique
    frontals: Indices  # the rest are indexed by a clique's top
    variables_below: Indices
    cliques_below: Indices
    largest_child: Indices
    next_position: Indices
    next_clique: Indices
    clique_at: Indices  # by new position


@inline
def _measure_subtrees(tree: EliminationTree, s: Scratch) -> None:
    for k in range(len(tree.order) - 1, -1, -1):
        s.top[k] = s.top[tree.parent[k]] if tree.joins_parent[k] else k
        s.frontals[k] = s.variables_below[k] = s.cliques_below[k] = 0
        s.largest_child[k] = NONE
    for k in range(len(tree.order)):
        top = s.top[k]
        s.frontals[top] += 1
        s.variables_below[top] += 1
        if top == k:
            s.cliques_below[k] += 1
            if tree.parent[k] != NONE:
                above = s.top[tree.parent[k]]
                s.variables_below[above] += s.variables_below[k]
                s.cliques_below[above] += s.cliques_below[k]
                rival = s.largest_child[above]
                if rival == NONE or s.variables_below[rival] < s.variables_below[k]:
                    s.largest_child[above] = k


@inline
def _number_cliques(tree: EliminationTree, cliques: CliqueTree, s: Scratch) -> None:
    """Give each subtree a range of positions and of cliques, from the roots down.

    A clique takes the end of its range. Its largest child takes the start, which keeps few update
    matrices waiting at a time, and the other children fill in from the end.
    """
    free_position = len(tree.order)
    free_clique = len(cliques.parent)
    cliques.first_frontal[free_clique] = free_position
    cliques.separators.start[free_clique] = 0
    for k in range(len(tree.order) - 1, -1, -1):
        if s.top[k] == k:
            parent = above = NONE
            if tree.parent[k] == NONE:
                position_end = free_position
                clique_end = free_clique
                free_position -= s.variables_below[k]
                free_clique -= s.cliques_below[k]
            else:
                above = s.top[tree.parent[k]]
                parent = s.clique_at[s.frontals[above]]
                position_end = s.next_position[above]
                clique_end = s.next_clique[above]
                if s.largest_child[above] == k:
                    position_end = s.variables_below[above] + s.variables_below[k]
                    clique_end = s.cliques_below[above] + s.cliques_below[k]
                else:
                    s.next_position[above] -= s.variables_below[k]
                    s.next_clique[above] -= s.cliques_below[k]
            clique = clique_end - 1
            cliques.parent[clique] = parent
            cliques.first_child[clique] = NONE
            cliques.separators.start[clique] = tree.separator_count[k]
            cliques.first_frontal[clique] = s.next_position[k] = position_end - s.frontals[k]
            s.next_clique[k] = clique
            for position in range(s.next_position[k], position_end):
                s.clique_at[position] = clique
            # From here on these hold where the subtree starts, and the last frontal placed.
            s.variables_below[k] = position_end - s.variables_below[k]
            s.cliques_below[k] = clique_end - s.cliques_below[k]
            s.frontals[k] = position_end
        s.frontals[s.top[k]] -= 1
        cliques.order[s.frontals[s.top[k]]] = tree.order[k]
        cliques.position[tree.order[k]] = s.frontals[s.top[k]]


@inline
def _link_cliques(graph: Lists, cliques: CliqueTree, clique_at: Indices, visitor: Indices) -> None:
    for clique in range(len(cliques.parent) - 1, -1, -1):
        parent = cliques.parent[clique]
        visitor[clique] = NONE
        cliques.next_sibling[clique] = NONE if parent == NONE else cliques.first_child[parent]
        if parent != NONE:
            cliques.first_child[parent] = clique
    counts_to_ends(cliques.separators.start)
    for k in range(len(cliques.order) - 1, -1, -1):
        variable = cliques.order[k]
        own = clique_at[k]
        visitor[own] = k
        for at in range(graph.start[variable], graph.start[variable + 1]):
            clique = min(clique_at[cliques.position[graph.items[at]]], own)
            while visitor[clique] != k:
                visitor[clique] = k
                prepend(cliques.separators, clique, k)
                clique = cliques.parent[clique]


@inline
def _place_factors(factors: Lists, cliques: CliqueTree, clique_at: Indices, home: Indices) -> None:
    count = len(cliques.order)
    for factor in range(len(home)):
        first = count
        for slot in range(factors.start[factor], factors.start[factor + 1]):
            if factors.items[slot] != NONE:
                first = min(first, cliques.position[factors.items[slot]])
        home[factor] = clique_at[first] if first < count else NONE
        if first < count:
            cliques.factors.start[home[factor]] += 1
    counts_to_ends(cliques.factors.start)
    for factor in range(len(home) - 1, -1, -1):
        if home[factor] != NONE:
            prepend(cliques.factors, home[factor], factor)


@kernel
def form_cliques(
    factors: Lists,
    graph: Lists,
    tree: EliminationTree,
    cliques: CliqueTree,
    s: Scratch,
    home: Indices,
) -> None:
    _measure_subtrees(tree, s)
    _number_cliques(tree, cliques, s)
    _link_cliques(graph, cliques, s.clique_at, s.top)
    _place_factors(factors, cliques, s.clique_at, home)


def one_clique(variable_count: int, factors: Indices) -> CliqueTree:
    """All the variables in their own order, with the listed factors."""
    order = np.arange(variable_count, dtype=np.int32)
    ends = np.array([0, variable_count], np.int32)
    homes = Lists(np.array([0, len(factors)], np.int32), factors)
    return CliqueTree(order, order, ends, _NO_CLIQUE, _NO_CLIQUE, _NO_CLIQUE, _NO_SEPARATOR, homes)


def clique_tree(factors: Lists, graph: Lists, tree: EliminationTree) -> CliqueTree:
    """The cliques that `tree.joins_parent` marks out, in an order with the same fill."""
    count = len(tree.order)
    factor_count = len(factors.start) - 1
    separator_counts = tree.separator_count[~tree.joins_parent]
    clique_count = len(separator_counts)
    order, position = indices(2 * count).reshape(2, count)
    parent, first_child, next_sibling = indices(3 * clique_count).reshape(3, clique_count)
    separators = Lists(indices(clique_count + 1), indices(int(separator_counts.sum())))
    homes = Lists(np.zeros(clique_count + 1, np.int32), indices(factor_count))
    cliques = CliqueTree(
        order,
        position,
        indices(clique_count + 1),
        parent,
        first_child,
        next_sibling,
        separators,
        homes,
    )
    scratch = Scratch(*np.empty((len(Scratch._fields), count), np.int32))
    form_cliques(factors, graph, tree, cliques, scratch, indices(factor_count))
    return cliques
