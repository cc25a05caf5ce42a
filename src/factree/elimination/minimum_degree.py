"""Constrained approximate minimum degree ordering (Amestoy, Davis and Duff, 1996)."""

import math

import numpy as np

from factree.elimination import quotient
from factree.elimination.graph import NONE, Indices, Lists, indices
from factree.elimination.quotient import Quotient, quotient_for
from factree.jit.kernel import kernel
from factree.jit.spans import spans


@kernel
def order_into(
    q: Quotient, graph: Lists, weights: Indices, groups: Indices, order: Indices
) -> None:
    q, graph, weights, groups, order = spans((q, graph, weights, groups, order))
    total = quotient.set_up(q, graph, weights, groups, 16 + 10 * math.sqrt(len(order)))
    top, stamp, ordered = len(graph.items), 2, 0
    for group in range(len(q.group_heads)):
        quotient.open_group(q, group)
        waiting, variable, lowest = 0, q.group_heads[group], 0
        while variable != NONE:
            waiting += q.nodes[variable].weight
            variable = q.nodes[variable].next_in_group
        while waiting:
            while q.score_heads[lowest] == NONE:
                lowest += 1
            pivot_index = q.score_heads[lowest]
            pivot = q.nodes[pivot_index]
            quotient.dequeue(q, pivot)
            weight, pivot.weight = pivot.weight, 0
            if top + len(order) > len(q.lists):
                top = quotient.compact_elements(q, order, ordered, len(graph.items))
            quotient.form_element(q, pivot, top)
            around = pivot.degree
            quotient.measure_elements(q, pivot, stamp)
            for at in range(pivot.start, pivot.start + pivot.length):
                quotient.prune(q, q.lists[at], pivot_index, stamp)
            quotient.merge_twins(q, pivot)
            lowest = quotient.requeue(q, pivot, total, lowest)
            waiting -= weight + around - pivot.degree
            top += pivot.length
            pivot.outside = 1
            stamp += total + 1
            ordered = quotient.emit(q, pivot_index, order, ordered)
        variable = q.group_heads[group]
        while variable != NONE:
            if q.nodes[variable].group != NONE:
                ordered = quotient.emit(q, variable, order, ordered)
            variable = q.nodes[variable].next_in_group


def minimum_degree(graph: Lists, sizes: Indices, groups: Indices | None = None) -> Indices:
    """An elimination order with little fill, for variables of the given positive sizes.

    `graph` is an `adjacency`, or a `bipartite` graph for the column form of the method (COLAMD).
    With `groups`, numbered from 0, every variable of a group comes before those of the next.
    """
    order = indices(len(sizes))
    if len(sizes):
        groups = np.zeros(len(sizes), np.int32) if groups is None else groups
        room, weights = quotient_for(graph, sizes, groups)
        order_into(room, graph, weights, groups, order)
    return order
