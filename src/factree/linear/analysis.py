"""From which factors touch which variables to the cliques that the solver eliminates."""

from factree.linear.merging import merge_cliques
from factree.runtime.arrays import Indices
from factree.symbolic.graph import Lists, adjacency
from factree.symbolic.orderings import BlockGraph, ordered_tree
from factree.symbolic.tree import CliqueTree, clique_tree


def block_graph(factors: Lists, sizes: Indices) -> BlockGraph:
    return BlockGraph(factors, adjacency(factors, len(sizes)), sizes)


def find_cliques(
    factors: Lists, sizes: Indices, method: str = "auto", groups: Indices | None = None
) -> CliqueTree:
    graph = block_graph(factors, sizes)
    return clique_tree(
        factors, graph.neighbours, merge_cliques(ordered_tree(graph, method, groups))
    )
