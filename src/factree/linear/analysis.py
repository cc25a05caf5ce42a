"""From which factors touch which variables to the cliques that the solver eliminates."""

from factree.elimination.graph import Indices, Lists, adjacency
from factree.elimination.minimum_degree import minimum_degree
from factree.elimination.tree import CliqueTree, clique_tree, elimination_tree
from factree.linear.merging import merge_cliques


def find_cliques(factors: Lists, sizes: Indices) -> CliqueTree:
    graph = adjacency(factors, len(sizes))
    tree = elimination_tree(graph, sizes, minimum_degree(graph, sizes))
    return clique_tree(factors, graph, merge_cliques(tree))
