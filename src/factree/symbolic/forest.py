"""Breadth-first spanning forests."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import kernel
from factree.symbolic.graph import Lists, adjacency, counts_to_ends, indices, prepend


class Forest(NamedTuple):
    """Each variable that was reached, after its parent. A new root has the parent NONE."""

    variables: Indices
    parents: Indices
    arcs: Indices  # 2 e if edge e leads from the parent, and 2 e + 1 if it leads to it
    depths: Indices


@kernel
def _grow(
    ends: Indices, arcs: Lists, reached: NDArray[np.bool_], roots: Indices, forest: Forest
) -> tuple[int, int]:
    for arc in range(len(ends)):
        arcs.start[ends[arc]] += 1
    counts_to_ends(arcs.start)
    for arc in range(len(ends) - 1, -1, -1):
        prepend(arcs, ends[arc], arc)
    given = 0
    for variable in range(len(reached)):
        if reached[variable]:
            forest.variables[given] = variable
            given += 1
    head = 0
    count = given
    next_root = 0
    while head < count or next_root < len(roots):
        if head == count:
            root = roots[next_root]
            next_root += 1
            if reached[root] or arcs.start[root] == arcs.start[root + 1]:
                continue
            reached[root] = True
            forest.variables[count] = root
            forest.parents[count] = NONE
            forest.arcs[count] = NONE
            count += 1
        parent = forest.variables[head]
        head += 1
        for at in range(arcs.start[parent], arcs.start[parent + 1]):
            arc = arcs.items[at]
            child = ends[arc ^ 1]
            if not reached[child]:
                reached[child] = True
                forest.variables[count] = child
                forest.parents[count] = parent
                forest.arcs[count] = arc
                forest.depths[count] = forest.depths[head - 1] + 1
                count += 1
    return given, count


def grow_forest(a: Indices, b: Indices, reached: NDArray[np.bool_], roots: Indices) -> Forest:
    """Spread along the edges a-b from the variables marked in `reached`, marking more.

    Whenever that stalls, the next of `roots` that has an edge and is not reached starts a tree.
    """
    ends = indices(2 * len(a))
    ends[::2] = a
    ends[1::2] = b
    arcs = Lists(np.zeros(len(reached) + 1, np.int32), indices(len(ends)))
    forest = Forest(*np.zeros((4, len(reached)), np.int32))
    given, count = _grow(ends, arcs, reached, roots, forest)
    return Forest(*(column[given:count] for column in forest))


def connected_parts(factors: Lists, variable_count: int) -> Indices:
    """The number of the connected part that each variable is in."""
    graph = adjacency(factors, variable_count)
    variables = np.arange(variable_count, dtype=np.int32)
    a, b = variables.repeat(np.diff(graph.start)), graph.items
    a, b = (np.concatenate([ends[a < b], variables]) for ends in (a, b))  # so that each has an edge
    forest = grow_forest(a, b, np.zeros(variable_count, np.bool_), variables)
    parts = indices(variable_count)
    parts[forest.variables] = (forest.parents == NONE).cumsum() - 1
    return parts
