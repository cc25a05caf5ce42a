"""Which variables each factor touches, and which variables are neighbours."""

from typing import NamedTuple

import numpy as np

from factree.errors import LimitError
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel

MOST_INDICES = 500_000_000  # leaves the ordering's workspace within 32-bit indices


class Lists(NamedTuple):
    """List i is `items[start[i]:start[i + 1]]`."""

    start: Indices
    items: Indices


def indices(count: int) -> Indices:
    if count > 4 * MOST_INDICES:
        raise LimitError(
            f"The graph needs {count:,} indices, and {4 * MOST_INDICES:,} is the limit."
        )
    return np.empty(count, np.int32)


@inline
def counts_to_ends(start: Indices) -> None:
    """Turn list lengths into list ends. Filling each list from its end then leaves its start."""
    total = 0
    for index in range(len(start)):
        total += start[index]
        start[index] = total


@inline
def prepend(lists: Lists, index: int, item: int) -> None:
    lists.start[index] -= 1
    lists.items[lists.start[index]] = item


@kernel
def _count_pairs(factors: Lists, counts: Indices) -> int:
    total = 0
    for factor in range(len(factors.start) - 1):
        begin = factors.start[factor]
        end = factors.start[factor + 1]
        for slot in range(begin, end):
            if factors.items[slot] != NONE:
                counts[factors.items[slot]] += end - begin - 1
                total += end - begin - 1
    return total


@kernel
def _list_neighbours(factors: Lists, graph: Lists, last_owner: Indices) -> None:
    counts_to_ends(graph.start)
    for factor in range(len(factors.start) - 2, -1, -1):
        begin = factors.start[factor]
        for slot in range(begin + 1, factors.start[factor + 1]):
            for earlier in range(begin, slot):
                a, b = factors.items[slot], factors.items[earlier]
                if a != NONE:
                    prepend(graph, a, b)
                if b != NONE:
                    prepend(graph, b, a)
    kept = 0
    for variable in range(len(last_owner)):
        begin = graph.start[variable]
        end = graph.start[variable + 1]
        graph.start[variable] = kept
        last_owner[variable] = variable
        for at in range(begin, end):
            neighbour = graph.items[at]
            if neighbour != NONE and last_owner[neighbour] != variable:
                last_owner[neighbour] = variable
                graph.items[kept] = neighbour
                kept += 1
    graph.start[len(last_owner)] = kept


def adjacency(factors: Lists, variable_count: int) -> Lists:
    """Each variable's distinct neighbours, from each factor's variables (NONE is skipped)."""
    start = np.zeros(variable_count + 1, np.int32)
    pairs = _count_pairs(factors, start)
    if pairs > MOST_INDICES:
        raise LimitError(
            f"The factors join {pairs:,} pairs of variables; {MOST_INDICES:,} at most."
        )
    graph = Lists(start, indices(pairs))
    _list_neighbours(factors, graph, np.full(variable_count, NONE, np.int32))
    return Lists(start, graph.items[: start[-1]])


def bipartite(factors: Lists, variable_count: int) -> Lists:
    """Each variable's factors, then each factor's variables. Factors are numbered last."""
    factor_count = len(factors.start) - 1
    owners = np.arange(variable_count, variable_count + factor_count, dtype=np.int32)
    pairs = np.column_stack([factors.items, owners.repeat(np.diff(factors.start))])
    pairs = pairs[factors.items != NONE].ravel()
    edges = Lists(np.arange(0, len(pairs) + 1, 2, dtype=np.int32), pairs)
    return adjacency(edges, variable_count + factor_count)
