"""The public calls that look inside a graph: linearising, marginalising and diagnosing it.

Given a robust solution, each leaves out the factors that it rejected.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factree.batch.solution import Solution, problem_at
from factree.core.graph import Graph, require_graph
from factree.core.ordering import OrderingLike, resolve
from factree.core.problem import Problem, Selection
from factree.core.rebuild import graph_from
from factree.core.variables import Keys
from factree.errors import within_memory
from factree.gaussian import marginalization
from factree.gaussian.linear_graph import LinearGraph
from factree.initialize.guesses import completed
from factree.linear.analysis import block_graph
from factree.marginals import diagnosis
from factree.runtime import host
from factree.runtime.arrays import NONE
from factree.symbolic.orderings import BlockGraph, OrderingCost, cost_of, ordered_tree
from factree.symbolic.tree import EliminationTree


@within_memory("Linearising this graph")
def linearize(graph: Graph, solution: Solution | None = None) -> LinearGraph:
    """The linear problem at the solution's values, or else at the graph's own."""
    return LinearGraph.of(completed(problem_at(graph, solution)))


@within_memory("Diagnosing this graph")
def diagnose(graph: Graph, solution: Solution | None = None) -> list[diagnosis.Finding]:
    """What the factors leave free, at the solution's values or the graph's. Empty if nothing."""
    problem = completed(problem_at(graph, solution))
    return diagnosis.diagnose(problem, problem.values, host.thread_count())


def ordered_blocks(problem: Problem, ordering: OrderingLike) -> tuple[BlockGraph, EliminationTree]:
    factors, sizes, numbers = problem.structure
    blocks = block_graph(factors, sizes)
    members = np.flatnonzero(numbers != NONE)
    return blocks, ordered_tree(blocks, *resolve(ordering, problem, members))


@within_memory("Ordering this graph")
def ordering_cost(graph: Graph, ordering: OrderingLike = "auto") -> OrderingCost:
    """What eliminating the graph in an order takes. It needs no values."""
    return cost_of(*ordered_blocks(Problem.of(require_graph(graph)), ordering))


def _marginalize(graph: Graph, problem: Problem, leaves: Any) -> Graph:
    reduced = marginalization.marginalize(problem, leaves)
    reduced.source = graph.source
    return reduced


@within_memory("Marginalising this graph")
def marginalize(graph: Graph, variables: Selection, solution: Solution | None = None) -> Graph:
    """A new graph without these variables, in which priors stand for the factors that they had.

    The priors are exact to first order at the solution's values, or else at the graph's own.
    """
    problem = completed(problem_at(graph, solution))
    leaves = np.zeros(len(problem.flags), np.bool_)
    leaves[problem.select(variables)] = True
    return _marginalize(graph, problem, leaves)


@within_memory("Thinning this graph")
def thin(graph: Graph, keyframes: Selection, solution: Solution | None = None) -> Graph:
    """`marginalize` all variables of the keyframes' families except the keyframes."""
    problem = completed(problem_at(graph, solution))
    leaves = np.ones(len(problem.flags), np.bool_)
    leaves[problem.select(keyframes)] = False
    for family in problem.families.values():
        leaves[family.variables] &= not leaves[family.variables].all()
    return _marginalize(graph, problem, leaves)


@within_memory("Conditioning this graph")
def condition(graph: Graph, values: Mapping[Keys, Any]) -> Graph:
    """A new graph in which these variables are fixed at these values."""
    problem = Problem.of(require_graph(graph))
    problem.select(list(values))
    conditioned = graph_from(problem)
    for keys, value in values.items():
        conditioned.set(keys, value)
        conditioned.fix(keys)
    conditioned.source = graph.source
    return conditioned
