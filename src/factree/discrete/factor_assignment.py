"""Moves factors and subtrees out of large cliques, into smaller ones that hold their variables.

Every table that meets a clique costs a pass over it. Elimination leaves each at the clique of its
first variable, but a child whose separator covers it serves as well.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import spans, wide
from factree.symbolic.graph import Lists, indices
from factree.symbolic.tree import CliqueTree

_ENTRIES_PER_CANDIDATE = 16  # keeps the search short beside the pass that it may save


class _Guests(NamedTuple):
    """The cliques and then the factors, each in a linked list at its host."""

    variables: Lists  # by position: a clique's separator, or a factor's scope
    host: Indices
    first: Indices
    following: Indices
    masks: NDArray[np.int64]  # its variables, as bits that number the host's axes


@inline
def _link(guests: _Guests, guest: int, host: int) -> None:
    guests.host[guest], guests.following[guest] = host, guests.first[host]
    guests.first[host] = guest


@inline
def _set_masks(guests: _Guests, clique: int, frontals: Indices, bits: NDArray[np.int64]) -> None:
    starts, items = guests.variables
    for at in range(starts[clique], starts[clique + 1]):
        bits[items[at]] = 1 << (at - starts[clique])
    for position in range(frontals[clique], frontals[clique + 1]):
        bits[position] = 1 << (starts[clique + 1] - starts[clique] + position - frontals[clique])
    guest = guests.first[clique]
    while guest != NONE:
        guests.masks[guest] = 0
        for at in range(starts[guest], starts[guest + 1]):
            guests.masks[guest] |= 0 if items[at] == NONE else bits[items[at]]
        guest = guests.following[guest]


@kernel
def _move_guests(
    guests: _Guests,
    frontals: Indices,
    entries: NDArray[np.float64],
    bits: NDArray[np.int64],
    candidates: Indices,
    downward: Indices,
) -> None:
    guests, frontals, entries = spans((guests, frontals, entries))
    bits, candidates, downward = spans((bits, candidates, downward))
    cliques = len(entries)
    queued = 0
    for guest in range(len(guests.host)):
        if guests.host[guest] != NONE:
            _link(guests, guest, guests.host[guest])
        elif guest < cliques:
            downward[queued] = guest
            queued = queued + 1
    for turn in range(cliques):
        clique = wide(downward[turn])
        count = 0
        _set_masks(guests, clique, frontals, bits)
        guest = guests.first[clique]
        while guest != NONE and (count + 1) * _ENTRIES_PER_CANDIDATE < entries[clique]:
            if guest < cliques and entries[guest] < entries[clique]:
                candidates[count] = guest
                count = count + 1
            guest = guests.following[guest]
        guest = guests.first[clique]
        guests.first[clique] = NONE
        while guest != NONE:
            best = clique
            following = guests.following[guest]
            for k in range(count):
                other = wide(candidates[k])
                covers = guests.masks[guest] & ~guests.masks[other] == 0
                is_free = other != guest and guests.host[other] == clique  # so no cycle forms
                best = other if covers and is_free and entries[other] < entries[best] else best
            _link(guests, guest, best)
            if best == clique and guest < cliques:
                downward[queued] = guest
                queued = queued + 1
            guest = following


def _grouped(hosts: Indices, count: int) -> Lists:
    items = np.argsort(hosts, kind="stable").astype(np.int32)
    return Lists(hosts[items].searchsorted(np.arange(count + 1)).astype(np.int32), items)


def rehost(
    cliques: CliqueTree, scopes: Lists, entries: NDArray[np.float64]
) -> tuple[CliqueTree, Indices]:
    """The new tree, whose cliques keep their numbers, and an order with children first."""
    count = len(entries)
    separators = cliques.separators
    homes = cliques.factors
    positions = np.where(scopes.items == NONE, scopes.items, cliques.position[scopes.items])
    hosts = np.concatenate([cliques.parent, np.full(len(scopes.start) - 1, NONE, np.int32)])
    hosts[count + homes.items[: homes.start[-1]]] = np.arange(count).repeat(np.diff(homes.start))
    variables = Lists(
        np.concatenate([separators.start[:-1], len(separators.items) + scopes.start]),
        np.concatenate([separators.items, positions]),
    )
    first = np.full(count, NONE, np.int32)
    masks = np.empty(len(hosts), np.int64)
    guests = _Guests(variables, hosts, first, indices(len(hosts)), masks)
    bits = np.empty(len(cliques.order), np.int64)
    downward = indices(count)
    _move_guests(guests, cliques.first_frontal, entries, bits, indices(count), downward)
    parent = hosts[:count]
    starts, children = _grouped(parent, count)
    first_child = np.where(starts[:-1] < starts[1:], children[starts[:-1] % count], NONE)
    next_sibling = np.full(count, NONE, np.int32)
    is_sibling = parent[children[:-1]] == parent[children[1:]]
    next_sibling[children[:-1][is_sibling]] = children[1:][is_sibling]
    moved = cliques._replace(
        parent=parent,
        first_child=first_child,
        next_sibling=next_sibling,
        factors=_grouped(hosts[count:], count),
    )
    return moved, downward[::-1].copy()
