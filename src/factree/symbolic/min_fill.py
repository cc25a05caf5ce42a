"""Greedy minimum fill orderings for discrete variables, whose cliques cost a product of sizes.

Fill is kept up to date edge by edge, so a step costs only what it changes. Trials with other scores
and some noise go on while they cost a small part of the elimination itself (Kask et al., 2011).
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import wide
from factree.symbolic.forest import grow_forest
from factree.symbolic.graph import Lists, indices

HOPELESS = 2.0**50  # entries in all cliques together

_SIZE_WEIGHTED_FILL, _PLAIN_FILL, _CLIQUE_SIZE = range(3)
_NEEDS_ROOM = -1
_PAUSED = -2
_STEPS_TO_A_PAUSE = 1 << 25  # Ctrl-C is seen only between kernels
_ENTRIES_PER_STEP = 8  # a step of the search must be worth this many entries of the cliques
_STEPS_PER_CALL = 2000
_MOST_STEPS = 1 << 29  # about a second
_WORTH_A_SWEEP = 1e8

_NODE = np.dtype(
    [
        ("weight", np.float64),  # a whole number, so that the sums below are exact
        ("around", np.float64),  # the weight of its neighbours
        ("fill", np.float64),  # the products of weights, over pairs of neighbours not yet joined
        ("bits", np.float64),
        ("clique_bits", np.float64),
        ("score", np.float64),
        ("mark", np.int64),
        ("start", np.int32),
        ("length", np.int32),  # eliminated neighbours are dropped only when the list is next read
        ("room", np.int32),
        ("group", np.int32),
        ("place", np.int32),  # in the heap; NONE once eliminated
        ("next_changed", np.int32),  # itself while it is not on that list
    ],
    align=True,
)
_PROGRESS = np.dtype(
    [(name, np.int64) for name in ("top", "waiting", "stamp", "steps", "changed", "trial")]
)


class _Search(NamedTuple):
    nodes: Annotated[NDArray[Any], _NODE]
    lists: Indices
    heap: Indices
    progress: Annotated[NDArray[Any], _PROGRESS]


class Ordering(NamedTuple):
    order: Indices
    entries: float  # in the cliques of all variables together


@inline
def _precedes(a: Any, b: Any) -> bool:
    return bool(a.score < b.score if a.group == b.group else a.group < b.group)


@subroutine
def _sift(search: _Search, variable: int, place: int) -> None:
    nodes = search.nodes
    heap = search.heap
    waiting = search.progress[0].waiting
    while place and _precedes(nodes[variable], nodes[heap[(place - 1) >> 1]]):
        heap[place] = heap[(place - 1) >> 1]
        nodes[heap[place]].place = place
        place = (place - 1) >> 1
    while 2 * place + 1 < waiting:
        child = 2 * place + 1
        child += child + 1 < waiting and _precedes(nodes[heap[child + 1]], nodes[heap[child]])
        if not _precedes(nodes[heap[child]], nodes[variable]):
            break
        heap[place] = heap[child]
        nodes[heap[place]].place = place
        place = child
    heap[place] = variable
    nodes[variable].place = place


@subroutine
def _rescore(search: _Search, variable: int) -> None:
    node = search.nodes[variable]
    progress = search.progress[0]
    if node.fill == 0:  # eliminating it costs nothing that could be avoided
        node.score = -1 / (1 + node.clique_bits)
    else:
        by_size = progress.trial % 3 == _CLIQUE_SIZE
        node.score = node.clique_bits if by_size else node.fill + node.clique_bits / 64
        if progress.trial >= 3:
            noise = ((variable + 1) * (2 * progress.trial + 1) * 0x9E3779B1) & 0xFFFFFFFF
            noise = ((noise ^ (noise >> 15)) * 0x2C1B3C6D >> 16) & 0xFFFF
            node.score *= 1 + noise / 0xFFFF * (0.15 if by_size else 0.5)
    progress.steps += 12
    _sift(search, variable, node.place)


@subroutine
def _mark_neighbours(search: _Search, variable: int) -> int:
    node = search.nodes[variable]
    progress = search.progress[0]
    progress.stamp += 1
    progress.steps += node.length
    kept = wide(node.start)
    for at in range(node.start, node.start + node.length):
        neighbour = search.nodes[search.lists[at]]
        neighbour.mark = progress.stamp if neighbour.place != NONE else 0
        search.lists[kept] = search.lists[at]
        kept += neighbour.place != NONE
    node.length = kept - node.start
    return wide(progress.stamp)


@inline
def _note_change(search: _Search, variable: int) -> None:
    node = search.nodes[variable]
    progress = search.progress[0]
    if node.next_changed == variable:
        node.next_changed = progress.changed
        progress.changed = variable


@subroutine
def _set_up(search: _Search, graph: Lists, sizes: Indices, groups: Indices) -> None:
    nodes = search.nodes
    progress = search.progress[0]
    for variable in range(len(nodes)):
        node = nodes[variable]
        node.weight = sizes[variable] if progress.trial % 3 == _SIZE_WEIGHTED_FILL else 1
        node.clique_bits = node.bits = math.log2(sizes[variable])
        node.start = graph.start[variable]
        node.group = groups[variable]
        node.room = node.length = graph.start[variable + 1] - node.start
        node.around = node.fill = node.mark = 0
        node.place = node.next_changed = variable
    for variable in range(len(nodes)):
        node = nodes[variable]
        for at in range(node.start, node.start + node.length):
            search.lists[at] = graph.items[at]
            neighbour = nodes[graph.items[at]]
            node.fill += node.around * neighbour.weight
            node.around += neighbour.weight
            node.clique_bits += neighbour.bits
    for variable in range(len(nodes)):  # each edge reads its shorter list, so hubs are cheap
        node = nodes[variable]
        stamp = _mark_neighbours(search, variable)
        for at in range(node.start, node.start + node.length):
            other = nodes[search.lists[at]]
            if other.length + (search.lists[at] > variable) <= node.length:
                progress.steps += other.length
                for far in range(other.start, other.start + other.length):
                    third = nodes[search.lists[far]]
                    third.fill -= node.weight * other.weight * (third.mark == stamp)
    for variable in range(len(nodes)):
        progress.waiting += 1
        _rescore(search, variable)


@subroutine
def _attach(search: _Search, variable: int, neighbour: int, shared_weight: float) -> bool:
    node = search.nodes[variable]
    other = search.nodes[neighbour]
    progress = search.progress[0]
    if node.length == node.room:
        node.room = 2 * node.room + 2
        if progress.top + node.room > len(search.lists):
            return False
        for k in range(node.length):
            search.lists[progress.top + k] = search.lists[node.start + k]
        node.start = progress.top
        progress.top += node.room
    search.lists[node.start + node.length] = neighbour
    node.length += 1
    node.fill += other.weight * (node.around - shared_weight)
    node.around += other.weight
    node.clique_bits += other.bits
    return True


@inline
def _join_neighbours(search: _Search, pivot: Any) -> bool:
    nodes = search.nodes
    end = pivot.start + pivot.length
    for at in range(pivot.start, end - 1):  # the last list is read least, so a hub goes there
        if nodes[search.lists[at]].length > nodes[search.lists[end - 1]].length:
            search.lists[at], search.lists[end - 1] = search.lists[end - 1], search.lists[at]
    for at in range(pivot.start, end - 1):
        if pivot.fill == 0:
            break
        a = search.lists[at]
        stamp = _mark_neighbours(search, a)
        for later in range(at + 1, end):
            b = search.lists[later]
            if nodes[b].mark == stamp:
                continue
            shared = 0.0
            search.progress[0].steps += nodes[b].length + 8
            for far in range(nodes[b].start, nodes[b].start + nodes[b].length):
                third = nodes[search.lists[far]]
                if third.mark == stamp:
                    shared += third.weight
                    third.fill -= nodes[a].weight * nodes[b].weight
                    _note_change(search, search.lists[far])
            if not (_attach(search, a, b, shared) and _attach(search, b, a, shared)):
                return False
            nodes[b].mark = stamp
    return True


@kernel
def _try_order(
    search: _Search,
    graph: Lists,
    sizes: Indices,
    groups: Indices,
    trial: int,
    bound: float,
    order: Indices,
    entries: float,
) -> tuple[float, int]:
    """The entries of the cliques, or infinity as soon as they pass `bound`; and the steps taken.

    `entries` is 0 at the start, or what it returned when it paused.
    """
    nodes = search.nodes
    progress = search.progress[0]
    if entries == 0:
        progress.top = len(graph.items)
        progress.changed = NONE
        progress.trial = trial
        progress.waiting = progress.stamp = progress.steps = 0
        _set_up(search, graph, sizes, groups)
    pause = progress.steps + _STEPS_TO_A_PAUSE
    for position in range(len(order) - progress.waiting, len(order)):
        if progress.steps > pause:
            return entries, _PAUSED
        order[position] = search.heap[0]
        pivot = nodes[order[position]]
        entries += math.exp(math.log(2.0) * pivot.clique_bits)
        if entries > bound:
            return math.inf, progress.steps
        progress.waiting -= 1
        _sift(search, search.heap[progress.waiting], 0)
        _mark_neighbours(search, order[position])
        if not _join_neighbours(search, pivot):
            return math.inf, _NEEDS_ROOM
        pivot.place = NONE
        for at in range(pivot.start, pivot.start + pivot.length):
            node = nodes[search.lists[at]]
            node.around -= pivot.weight
            node.fill -= pivot.weight * (node.around - pivot.around + node.weight)
            node.clique_bits -= pivot.bits
            _note_change(search, search.lists[at])
        while progress.changed != NONE:
            variable = progress.changed
            progress.changed = nodes[variable].next_changed
            nodes[variable].next_changed = variable
            if nodes[variable].place != NONE:
                _rescore(search, variable)
    return entries, progress.steps


def _sweep_groups(graph: Lists, groups: Indices) -> Indices:
    """Groups that cross the graph from one far end. On grids that beats every greedy order."""
    count = len(groups)
    roots = np.arange(count, dtype=np.int32)
    owners = roots.repeat(np.diff(graph.start))
    for _ in range(2):
        forest = grow_forest(owners, graph.items, np.zeros(count, np.bool_), roots)
        roots = forest.variables[::-1].copy()
    depths = np.zeros(count, np.int64)
    depths[forest.variables] = forest.depths
    ranks = groups.astype(np.int64) * count - depths
    return np.unique(ranks, return_inverse=True)[1].astype(np.int32)


def minimum_fill(graph: Lists, sizes: Indices, groups: Indices | None = None) -> Ordering | None:
    """An order with small cliques, for variables with these counts of states; None if HOPELESS.

    With `groups`, every variable of a group comes before those of a higher one.
    """
    count = len(sizes)
    groups = np.zeros(count, np.int32) if groups is None else groups
    lists = indices(8 * len(graph.items) + 64)
    search = _Search(np.empty(count, _NODE), lists, indices(count), np.empty(1, _PROGRESS))
    best = None
    least = HOPELESS
    spent = 0
    trial = 0
    while True:
        sweeps = trial == 1 and least > _WORTH_A_SWEEP and len(graph.items)
        order = indices(count)
        tried_groups = _sweep_groups(graph, groups) if sweeps else groups
        entries = 0.0
        steps = _PAUSED
        while steps == _PAUSED:
            task = graph, sizes, tried_groups, trial, least
            entries, steps = _try_order(search, *task, order, entries)
        if steps == _NEEDS_ROOM:
            search = search._replace(lists=indices(2 * len(search.lists)))
            continue
        if entries < least:
            best = Ordering(order, entries)
            least = entries
        spent = spent + steps + _STEPS_PER_CALL
        trial = trial + 1
        if spent > min(least / _ENTRIES_PER_STEP, _MOST_STEPS) or (best is None and trial > 1):
            return best
