"""From which factors touch which variables to the cliques that the solver eliminates."""

from factree.elimination.graph import Indices, Lists, adjacency
from factree.elimination.orderings import BlockGraph, ordered_tree
from factree.elimination.tree import CliqueTree, clique_tree
from factree.linear.merging import merge_cliques


def block_graph(factors: Lists, sizes: Indices) -> BlockGraph:
    return BlockGraph(factors, adjacency(factors, len(sizes)), sizes)


def find_cliques(
    factors: Lists, sizes: Indices, method: str = "auto", groups: Indices | None = None
) -> CliqueTree:
    graph = block_graph(factors, sizes)
    return clique_tree(
        factors, graph.neighbours, merge_cliques(ordered_tree(graph, method, groups))
    )
