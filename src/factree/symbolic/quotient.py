"""The quotient graph, on which minimum degree orderings work (George and Liu, 1989).

An eliminated variable becomes an *element* that stands for the clique of its neighbours. A
variable's list holds its elements, then its variables. Variables with equal lists are merged, and a
variable's weight is the size of all that it stands for.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline
from factree.runtime.spans import wide
from factree.symbolic.graph import Lists, indices

NODE = np.dtype(
    [
        ("outside", np.int64),  # of an element: stamp + its weight outside the pivot's; 0 if dead
        ("weight", np.int32),  # 0 once out of the graph; negated while next to the pivot
        ("degree", np.int32),  # of an element: the weight of its variables
        ("start", np.int32),
        ("length", np.int32),
        ("element_count", np.int32),
        ("bucket", np.int32),  # its score bucket, or its hash bucket while next to the pivot
        ("next", np.int32),
        ("previous", np.int32),
        ("next_member", np.int32),  # chains the variables that are eliminated together
        ("last_member", np.int32),
        ("group", np.int32),
        ("next_in_group", np.int32),
    ],
    align=True,
)


class Quotient(NamedTuple):
    nodes: Annotated[NDArray[Any], NODE]
    lists: Indices  # the variables' lists, then the elements' in order of creation
    score_heads: Indices
    hash_heads: Indices
    group_heads: Indices
    marks: Indices


@inline
def enqueue(q: Quotient, variable: int, score: int) -> None:
    node = q.nodes[variable]
    head = q.score_heads[score]
    node.bucket = score
    node.next = head
    node.previous = NONE
    if head != NONE:
        q.nodes[head].previous = variable
    q.score_heads[score] = variable


@inline
def dequeue(q: Quotient, node: Any) -> None:
    if node.next != NONE:
        q.nodes[node.next].previous = node.previous
    if node.previous != NONE:
        q.nodes[node.previous].next = node.next
    else:
        q.score_heads[node.bucket] = node.next


@inline
def _order_after(q: Quotient, leader: Any, variable: int) -> None:
    """Have `variable` and its members eliminated right after `leader`'s."""
    node = q.nodes[variable]
    q.nodes[leader.last_member].next_member = variable
    leader.last_member = node.last_member
    node.weight = 0


def quotient_for(graph: Lists, sizes: Indices, groups: Indices) -> tuple[Quotient, Indices]:
    """Room to order a graph, and its variables' weights."""
    count = len(sizes)
    node_count = len(graph.start) - 1
    weights = sizes // np.gcd.reduce(sizes[:1] if sizes.min() == sizes.max() else sizes)
    quotient = Quotient(
        nodes=np.empty(node_count, NODE),
        # Live elements never hold more than the graph did; the rest makes compaction rare.
        lists=indices(len(graph.items) * 5 // 2 + 2 * count),
        score_heads=np.full(int(weights.sum()) + 1, NONE, np.int32),
        hash_heads=np.full(1 << min(count.bit_length(), 14), NONE, np.int32),
        group_heads=np.full(int(groups.max()) + 1, NONE, np.int32),
        marks=np.zeros(node_count, np.int32),
    )
    return quotient, weights


@inline
def set_up(q: Quotient, graph: Lists, weights: Indices, groups: Indices, dense: float) -> int:
    """Returns the total weight. A variable with `dense` neighbours stays out and ends its group.

    Lists after the variables' are elements from the start. A variable's own list names them
    before its neighbours.
    """
    count = len(weights)
    total = 0
    for index in range(len(q.nodes)):
        node = q.nodes[index]
        node.start = graph.start[index]
        node.length = graph.start[index + 1] - node.start
        node.weight = 0
        node.outside = index >= count
        if index < count:
            node.weight = weights[index] if node.length < dense else 0
            node.element_count = 0
            node.next_member = NONE
            node.last_member = index
            node.group = groups[index]
            node.next_in_group = q.group_heads[groups[index]]
            q.group_heads[node.group] = index
            total += node.weight
    for index in range(len(q.nodes) - 1, -1, -1):
        node = q.nodes[index]
        degree = 0
        for at in range(node.start, node.start + node.length):
            q.lists[at] = graph.items[at]
            other = q.nodes[graph.items[at]]
            node.element_count += graph.items[at] >= count
            degree += other.degree - node.weight if graph.items[at] >= count else other.weight
        node.degree = min(degree, total)
    return total


@inline
def compact_elements(q: Quotient, order: Indices, ordered: int, top: int) -> int:
    for position in range(ordered):
        element = q.nodes[order[position]]
        if element.outside:
            for k in range(element.length):
                q.lists[top + k] = q.lists[element.start + k]
            element.start = top
            top += element.length
    return top


@inline
def form_element(q: Quotient, pivot: Any, top: int) -> None:
    """List the pivot's neighbours from `top` on, absorbing its elements."""
    end = top
    weight = 0
    for k in range(pivot.element_count + 1):
        if k < pivot.element_count:
            element = q.nodes[q.lists[pivot.start + k]]
            begin = element.start
            length = element.length
            element.outside = 0
        else:
            begin = pivot.start + k
            length = pivot.length - k
        for at in range(begin, begin + length):
            node = q.nodes[q.lists[at]]
            if node.weight > 0:
                weight += node.weight
                node.weight = -node.weight
                q.lists[end] = q.lists[at]
                end += 1
                if node.group == pivot.group:
                    dequeue(q, node)
    pivot.start = top
    pivot.length = end - top
    pivot.degree = weight


@inline
def measure_elements(q: Quotient, pivot: Any, stamp: int) -> None:
    """Find how much of each nearby element lies outside the pivot's."""
    for at in range(pivot.start, pivot.start + pivot.length):
        node = q.nodes[q.lists[at]]
        for k in range(node.start, node.start + node.element_count):
            element = q.nodes[q.lists[k]]
            outside = element.outside if element.outside >= stamp else stamp + element.degree
            element.outside = outside + node.weight if element.outside else 0


@inline
def prune(q: Quotient, variable: int, pivot_index: int, stamp: int) -> None:
    """Drop what the new element covers from a neighbour's list, and bound its degree."""
    node = q.nodes[variable]
    pivot = q.nodes[pivot_index]
    start = node.start
    kept = wide(node.start)
    degree = 0
    checksum = 0
    for at in range(start, start + node.element_count):
        item = q.lists[at]
        element = q.nodes[item]
        if element.outside > stamp:
            degree += element.outside - stamp
            checksum += item
            q.lists[kept] = item
            kept += 1
        else:
            element.outside = 0
    elements_end = kept
    for at in range(start + node.element_count, start + node.length):
        item = q.lists[at]
        weight = max(q.nodes[item].weight, 0)
        q.lists[kept] = item
        degree += weight
        checksum += item if weight else 0
        kept += weight > 0
    if kept == start and node.group == pivot.group:  # it has no other neighbour: no more fill
        pivot.degree += node.weight
        _order_after(q, pivot, variable)
        return
    # The list lost the pivot or an absorbed element, so there is room for the new element.
    q.lists[kept] = q.lists[elements_end]
    q.lists[elements_end] = pivot_index
    node.element_count = elements_end - start + 1
    node.length = kept - start + 1
    node.degree = min(node.degree, degree)
    node.bucket = checksum & (len(q.hash_heads) - 1)
    node.next = q.hash_heads[node.bucket]
    q.hash_heads[node.bucket] = variable


@inline
def _same_lists(q: Quotient, first: Any, second: Any, owner: int) -> bool:
    if second.length != first.length or second.group != first.group:
        return False
    for at in range(second.start, second.start + second.length):
        q.marks[q.lists[at]] = NONE
    for at in range(first.start, first.start + first.length):
        q.marks[q.lists[at]] = owner
    same = True
    for at in range(second.start, second.start + second.length):
        same &= q.marks[q.lists[at]] == owner
    return same


@inline
def merge_indistinguishable(q: Quotient, pivot: Any) -> None:
    for at in range(pivot.start, pivot.start + pivot.length):
        node = q.nodes[q.lists[at]]
        if node.weight == 0:
            continue
        leader_index = q.hash_heads[node.bucket]
        q.hash_heads[node.bucket] = NONE
        while leader_index != NONE:
            leader = before = q.nodes[leader_index]
            while before.next != NONE:
                other = q.nodes[before.next]
                if _same_lists(q, leader, other, leader_index):
                    leader.weight += other.weight
                    _order_after(q, leader, before.next)
                    before.next = other.next
                else:
                    before = other
            leader_index = leader.next


@inline
def requeue(q: Quotient, pivot: Any, total: int, lowest: int) -> int:
    """Finish the neighbours' degrees and drop merged ones. Returns the lowest score."""
    kept = wide(pivot.start)
    for at in range(pivot.start, pivot.start + pivot.length):
        variable = q.lists[at]
        node = q.nodes[variable]
        if node.weight == 0:
            continue
        node.weight = -node.weight
        node.degree = min(node.degree + pivot.degree, total) - node.weight
        q.lists[kept] = variable
        kept += 1
        if node.group == pivot.group:
            enqueue(q, variable, node.degree)
            lowest = min(lowest, node.degree)
    pivot.length = kept - pivot.start
    return lowest


@inline
def start_group(q: Quotient, group: int) -> None:
    variable = q.group_heads[group]
    while variable != NONE:
        if q.nodes[variable].weight:
            enqueue(q, variable, q.nodes[variable].degree)
        variable = q.nodes[variable].next_in_group


@inline
def append_to_order(q: Quotient, variable: int, order: Indices, ordered: int) -> int:
    while variable != NONE:
        order[ordered] = variable
        ordered += 1
        q.nodes[variable].group = NONE
        variable = q.nodes[variable].next_member
    return ordered
