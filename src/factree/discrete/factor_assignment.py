"""Moves factors and subtrees out of large cliques, into smaller ones that hold their variables.

Every table that meets a clique costs a pass over it. Elimination leaves each at the clique of its
first variable, but a child whose separator covers it serves as well.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import wide
from factree.symbolic.graph import Lists, indices
from factree.symbolic.tree import CliqueTree

_ENTRIES_PER_CANDIDATE = 16  # keeps the search short beside the pass that it may save


class _Nodes(NamedTuple):
    """The cliques and then the factors, as one tree in which a factor's parent is its clique."""

    variables: Lists  # by position: a clique's separator, or a factor's scope
    parent: Indices
    first_child: Indices
    next_sibling: Indices
    masks: NDArray[np.int64]  # its variables, as bits that number the parent's axes


@inline
def _link(nodes: _Nodes, node: int, parent: int) -> None:
    nodes.parent[node] = parent
    nodes.next_sibling[node] = nodes.first_child[parent]
    nodes.first_child[parent] = node


@inline
def _set_masks(nodes: _Nodes, clique: int, frontals: Indices, bits: NDArray[np.int64]) -> None:
    starts, items = nodes.variables
    for at in range(starts[clique], starts[clique + 1]):
        bits[items[at]] = 1 << (at - starts[clique])
    for position in range(frontals[clique], frontals[clique + 1]):
        bits[position] = 1 << (starts[clique + 1] - starts[clique] + position - frontals[clique])
    node = nodes.first_child[clique]
    while node != NONE:
        nodes.masks[node] = 0
        for at in range(starts[node], starts[node + 1]):
            nodes.masks[node] |= 0 if items[at] == NONE else bits[items[at]]
        node = nodes.next_sibling[node]


@kernel
def _move_down(
    nodes: _Nodes,
    frontals: Indices,
    entries: NDArray[np.float64],
    bits: NDArray[np.int64],
    candidates: Indices,
    downward: Indices,
) -> None:
    cliques = len(entries)
    queued = 0
    for node in range(len(nodes.parent)):
        if nodes.parent[node] != NONE:
            _link(nodes, node, nodes.parent[node])
        elif node < cliques:
            downward[queued] = node
            queued = queued + 1
    for step in range(cliques):
        clique = wide(downward[step])
        count = 0
        _set_masks(nodes, clique, frontals, bits)
        node = nodes.first_child[clique]
        while node != NONE and (count + 1) * _ENTRIES_PER_CANDIDATE < entries[clique]:
            if node < cliques and entries[node] < entries[clique]:
                candidates[count] = node
                count = count + 1
            node = nodes.next_sibling[node]
        node = nodes.first_child[clique]
        nodes.first_child[clique] = NONE
        while node != NONE:
            best = clique
            next_sibling = nodes.next_sibling[node]
            for k in range(count):
                other = wide(candidates[k])
                covers = nodes.masks[node] & ~nodes.masks[other] == 0
                is_free = other != node and nodes.parent[other] == clique  # so no cycle forms
                best = other if covers and is_free and entries[other] < entries[best] else best
            _link(nodes, node, best)
            if best == clique and node < cliques:
                downward[queued] = node
                queued = queued + 1
            node = next_sibling


def _grouped(parents: Indices, count: int) -> Lists:
    items = np.argsort(parents, kind="stable").astype(np.int32)
    return Lists(parents[items].searchsorted(np.arange(count + 1)).astype(np.int32), items)


def reassign(
    cliques: CliqueTree, scopes: Lists, entries: NDArray[np.float64]
) -> tuple[CliqueTree, Indices]:
    """The new tree, whose cliques keep their numbers, and an order with children first."""
    count = len(entries)
    separators = cliques.separators
    assigned = cliques.factors
    positions = np.where(scopes.items == NONE, scopes.items, cliques.position[scopes.items])
    parents = np.concatenate([cliques.parent, np.full(len(scopes.start) - 1, NONE, np.int32)])
    parents[count + assigned.items[: assigned.start[-1]]] = np.arange(count).repeat(
        np.diff(assigned.start)
    )
    variables = Lists(
        np.concatenate([separators.start[:-1], len(separators.items) + scopes.start]),
        np.concatenate([separators.items, positions]),
    )
    first = np.full(count, NONE, np.int32)
    masks = np.empty(len(parents), np.int64)
    nodes = _Nodes(variables, parents, first, indices(len(parents)), masks)
    bits = np.empty(len(cliques.order), np.int64)
    downward = indices(count)
    _move_down(nodes, cliques.first_frontal, entries, bits, indices(count), downward)
    parent = parents[:count]
    starts, children = _grouped(parent, count)
    first_child = np.where(starts[:-1] < starts[1:], children[starts[:-1] % count], NONE)
    next_sibling = np.full(count, NONE, np.int32)
    is_sibling = parent[children[:-1]] == parent[children[1:]]
    next_sibling[children[:-1][is_sibling]] = children[1:][is_sibling]
    moved = cliques._replace(
        parent=parent,
        first_child=first_child,
        next_sibling=next_sibling,
        factors=_grouped(parents[count:], count),
    )
    return moved, downward[::-1].copy()
