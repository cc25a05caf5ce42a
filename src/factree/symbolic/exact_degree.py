"""Minimum degree with true degrees: greedy, or with multiple elimination (Liu, 1985)."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.symbolic import quotient
from factree.symbolic.graph import Lists, indices
from factree.symbolic.quotient import Quotient, quotient_for

_OUT = np.iinfo(np.int64).max
_NO_GROUP = -2  # a pivot with it leaves the buckets of the approximate method alone
_WORK_PER_CALL = 20_000_000  # entries of lists; Ctrl-C is seen only between kernels

_Progress: TypeAlias = tuple[int, int, int, int, int, int, int]
_START = (0, 0, 0, 0, 0, 0, 0)


class _Queue(NamedTuple):
    keys: NDArray[np.int64]  # a tournament tree over degree * 2^32 + variable
    stale: Indices  # the variables whose degrees wait to be recomputed
    seen: NDArray[np.int64]


@inline
def _set_key(keys: NDArray[np.int64], variable: int, key: int) -> None:
    at = (len(keys) >> 1) + variable
    keys[at] = key
    while at > 1:
        at >>= 1
        keys[at] = min(keys[2 * at], keys[2 * at + 1])


@inline
def _enter(q: Quotient, queue: _Queue, variable: int, visit: int) -> int:
    """Queue a variable by the total weight of its neighbours. Returns the entries that it read."""
    node = q.nodes[variable]
    degree = 0
    work = 0
    queue.seen[variable] = visit
    for k in range(node.element_count + 1):
        begin = node.start + k
        end = node.start + node.length
        if k < node.element_count:
            element = q.nodes[q.lists[node.start + k]]
            begin = element.start
            end = element.start + (element.length if element.outside else 0)
        work += end - begin
        for at in range(begin, end):
            other = q.lists[at]
            degree += q.nodes[other].weight if queue.seen[other] != visit else 0
            queue.seen[other] = visit
    _set_key(queue.keys, variable, (degree << 32) + variable)
    return work


@kernel
def _order_some(
    q: Quotient,
    graph: Lists,
    weights: Indices,
    groups: Indices,
    queue: _Queue,
    multiple: bool,
    order: Indices,
    progress: _Progress,
    work: int,
) -> _Progress:
    """Eliminate until all are ordered or `work` is spent. Returns the count ordered first."""
    ordered, first_group, stale, visit, total, top, stamp = progress
    if stamp == 0:
        total = quotient.set_up(q, graph, weights, groups, np.inf)
        top = len(graph.items)
        stamp = 2
    leaves = len(queue.keys) >> 1
    for group in range(first_group, len(q.group_heads)):
        variable = NONE if stale else q.group_heads[group]
        while variable != NONE:
            queue.stale[stale] = variable
            stale = stale + 1
            variable = q.nodes[variable].next_in_group
        while stale or queue.keys[1] != _OUT:
            while stale:
                if work < 0:
                    return ordered, group, stale, visit, total, top, stamp
                stale = stale - 1
                visit = visit + 1
                work -= _enter(q, queue, queue.stale[stale], visit)
            least = queue.keys[1] >> 32
            while queue.keys[1] >> 32 == least:
                index = queue.keys[1] & 0xFFFFFFFF
                _set_key(queue.keys, index, _OUT)
                pivot = q.nodes[index]
                pivot.weight = 0
                pivot.group = _NO_GROUP
                if top + len(order) > len(q.lists):
                    top = quotient.compact_elements(q, order, ordered, len(graph.items))
                quotient.form_element(q, pivot, top)
                quotient.measure_elements(q, pivot, stamp)
                for at in range(pivot.start, pivot.start + pivot.length):
                    neighbour = q.lists[at]
                    quotient.prune(q, neighbour, index, stamp)
                    if queue.keys[leaves + neighbour] != _OUT:
                        _set_key(queue.keys, neighbour, _OUT)
                        queue.stale[stale] = neighbour
                        stale = stale + 1
                quotient.requeue(q, pivot, total, 0)
                top = top + pivot.length
                stamp = stamp + total + 1
                pivot.outside = 1
                order[ordered] = index
                ordered = ordered + 1
                if not multiple:
                    break
    return ordered, len(q.group_heads), stale, visit, total, top, stamp


def exact_minimum_degree(graph: Lists, groups: Indices, *, multiple: bool) -> Indices:
    """The degree is the count of neighbours, and ties go to the lowest index."""
    count = len(groups)
    order = indices(len(groups))
    if count:
        room, weights = quotient_for(graph, np.ones(count, np.int32), groups)
        keys = np.full(2 << count.bit_length(), _OUT, np.int64)
        queue = _Queue(keys, indices(count), np.zeros(count, np.int64))
        arguments = (room, graph, weights, groups, queue, multiple, order)
        progress = _START
        while progress[0] < count:
            progress = _order_some(*arguments, progress, _WORK_PER_CALL)
    return order
