"""Every way of ordering a block graph, and what an order will cost."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factree.errors import MissingPackageError
from factree.runtime.arrays import Indices
from factree.symbolic.graph import Lists, bipartite
from factree.symbolic.minimum_degree import minimum_degree
from factree.symbolic.tree import EliminationTree, elimination_tree

# Operations for each edge, from which the time that a method takes is likely to be won back over
# the few factorisations of a solve. They ascend.
_WORTH_TRYING_FROM = {"colamd": 100_000, "metis": 200_000}


class BlockGraph(NamedTuple):
    factors: Lists
    neighbours: Lists
    sizes: Indices


class OrderingCost(NamedTuple):
    """What eliminating in some order takes, known from the structure alone."""

    new_edges: int
    """Pairs of variables that elimination joins and no factor did."""
    entries: int
    """Of R, counting each block above the diagonal whole."""
    operations: int
    """Additions and multiplications of a Cholesky factorisation."""
    largest_clique: int
    """In variables."""


def _operations(tree: EliminationTree) -> float:
    size = tree.size.astype(np.float64)
    separator = tree.separator_size
    return float((size * (size * size / 3 + separator * (size + separator))).sum())


def cost_of(graph: BlockGraph, tree: EliminationTree) -> OrderingCost:
    size = tree.size.astype(np.int64)
    return OrderingCost(
        int(tree.separator_count.sum()) - len(graph.neighbours.items) // 2,
        int((size * (size + 1) // 2 + size * tree.separator_size).sum()),
        round(_operations(tree)),
        int(tree.separator_count.max(initial=-1)) + 1,
    )


def _by_group(order: Indices, groups: Indices) -> Indices:
    return order[np.argsort(groups[order], kind="stable")]


def _exact(graph: BlockGraph, groups: Indices, multiple: bool) -> Indices:
    from factree.symbolic.exact_degree import exact_minimum_degree

    return exact_minimum_degree(graph.neighbours, groups, multiple=multiple)


def _nested_dissection(graph: BlockGraph, groups: Indices) -> Indices:
    if "metis" not in available_methods():
        raise MissingPackageError(
            'The ordering "metis" needs PyMetis, which has no wheel for ARM Linux or Windows. '
            'Use "auto", or with a C++ compiler: pip install pymetis'
        )
    if len(graph.neighbours.items) == 0:  # METIS cannot take a graph without edges
        return _by_group(np.arange(len(groups), dtype=np.int32), groups)
    import pymetis

    start, items, sizes = (
        a.astype(pymetis.zero_copy_dtype()) for a in (*graph.neighbours, graph.sizes)
    )
    result: Any = pymetis.nested_dissection(pymetis.CSRAdjacency(start, items), vweights=sizes)
    return _by_group(np.array(result[0], np.int32), groups)


_METHODS: dict[str, Callable[[BlockGraph, Indices], Indices]] = {
    "natural": lambda _, groups: _by_group(np.arange(len(groups), dtype=np.int32), groups),
    "minimum-degree": lambda graph, groups: _exact(graph, groups, False),
    "multiple-minimum-degree": lambda graph, groups: _exact(graph, groups, True),
    "amd": lambda graph, groups: minimum_degree(graph.neighbours, graph.sizes, groups),
    "colamd": lambda graph, groups: minimum_degree(
        bipartite(graph.factors, len(groups)), graph.sizes, groups
    ),
    "metis": _nested_dissection,
}
METHOD_NAMES = ("auto", *_METHODS)


@functools.cache
def available_methods() -> tuple[str, ...]:
    """PyMetis is installed with factree only where it has a wheel."""
    has_metis = importlib.util.find_spec("pymetis") is not None
    return tuple(name for name in METHOD_NAMES if has_metis or name != "metis")


def ordered_tree(graph: BlockGraph, method: str, groups: Indices | None = None) -> EliminationTree:
    """The tree of a method's order, in which each of `groups` comes before the next.

    "auto" is AMD or, where that is costly, the best of it, COLAMD and METIS, if that is there.
    """
    groups = np.zeros(len(graph.sizes), np.int32) if groups is None else groups
    order = _METHODS["amd" if method == "auto" else method](graph, groups)
    tree = elimination_tree(graph.neighbours, graph.sizes, order)
    edges = max(len(graph.neighbours.items) // 2, 1000)
    for candidate, operations in _WORTH_TRYING_FROM.items() if method == "auto" else ():
        if _operations(tree) <= operations * edges:
            break
        if candidate in available_methods():
            tree = min(tree, ordered_tree(graph, candidate, groups), key=_operations)
    return tree
