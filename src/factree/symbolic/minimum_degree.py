"""Constrained approximate minimum degree ordering (Amestoy, Davis and Duff, 1996)."""

import math
from typing import TypeAlias

import numpy as np

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.symbolic import quotient
from factree.symbolic.graph import Lists, indices
from factree.symbolic.quotient import Quotient, quotient_for

_WORK_PER_CALL = 3_000_000  # entries of lists; Ctrl-C is seen only between kernels
_NO_LIMIT = 1 << 62

_Progress: TypeAlias = tuple[int, int, int, int, int, int]
_START = (0, 0, 0, 0, 0, 0)


@kernel
def _order_some(
    q: Quotient,
    graph: Lists,
    weights: Indices,
    groups: Indices,
    order: Indices,
    progress: _Progress,
    work: int,
) -> _Progress:
    """Eliminate until all are ordered or `work` is spent. Returns the count ordered first."""
    ordered, first_group, waiting, total, top, stamp = progress
    if stamp == 0:
        total = quotient.set_up(q, graph, weights, groups, 16 + 10 * math.sqrt(len(order)))
        top = len(graph.items)
        stamp = 2
    for group in range(first_group, len(q.group_heads)):
        lowest = 0
        if waiting == 0:
            quotient.start_group(q, group)
            variable = q.group_heads[group]
            while variable != NONE:
                waiting += q.nodes[variable].weight
                variable = q.nodes[variable].next_in_group
        while waiting:
            if work < 0:
                return ordered, group, waiting, total, top, stamp
            while q.score_heads[lowest] == NONE:
                lowest += 1
            pivot_index = q.score_heads[lowest]
            pivot = q.nodes[pivot_index]
            quotient.dequeue(q, pivot)
            weight = pivot.weight
            pivot.weight = 0
            if top + len(order) > len(q.lists):
                top = quotient.compact_elements(q, order, ordered, len(graph.items))
            quotient.form_element(q, pivot, top)
            around = pivot.degree
            quotient.measure_elements(q, pivot, stamp)
            for at in range(pivot.start, pivot.start + pivot.length):
                work -= q.nodes[q.lists[at]].length
                quotient.prune(q, q.lists[at], pivot_index, stamp)
            quotient.merge_indistinguishable(q, pivot)
            lowest = quotient.requeue(q, pivot, total, lowest)
            waiting -= weight + around - pivot.degree
            top += pivot.length
            pivot.outside = 1
            stamp += total + 1
            ordered = quotient.append_to_order(q, pivot_index, order, ordered)
        variable = q.group_heads[group]
        while variable != NONE:
            if q.nodes[variable].group != NONE:
                ordered = quotient.append_to_order(q, variable, order, ordered)
            variable = q.nodes[variable].next_in_group
    return ordered, len(q.group_heads), waiting, total, top, stamp


@inline
def order_into(
    q: Quotient, graph: Lists, weights: Indices, groups: Indices, order: Indices
) -> None:
    _order_some(q, graph, weights, groups, order, _START, _NO_LIMIT)


def minimum_degree(graph: Lists, sizes: Indices, groups: Indices | None = None) -> Indices:
    """An elimination order with little fill, for variables of the given positive sizes.

    `graph` is an `adjacency`, or a `bipartite` graph for the column form of the method (COLAMD).
    With `groups`, numbered from 0, every variable of a group comes before those of the next.
    """
    order = indices(len(sizes))
    if len(sizes):
        groups = np.zeros(len(sizes), np.int32) if groups is None else groups
        room, weights = quotient_for(graph, sizes, groups)
        progress = _START
        while progress[0] < len(order):
            progress = _order_some(room, graph, weights, groups, order, progress, _WORK_PER_CALL)
    return order
