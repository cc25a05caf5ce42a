"""Linearises further factors at the point where a linear graph was."""

import numpy as np

from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.rebuild import add_factors, add_variables
from factree.core.table import HAS_VALUE
from factree.errors import VariableTypeError
from factree.gaussian import blocks
from factree.gaussian.index import VariableIndex
from factree.initialize.guesses import completed
from factree.runtime.arrays import NONE


def linearize_beside(
    index: VariableIndex, addition: Graph | Factors
) -> tuple[VariableIndex, list[blocks.Blocks]]:
    """The index with the new variables at its end, and the new factors."""
    if isinstance(addition, Factors):
        factors = addition
        addition = Graph()
        addition.add(factors)
    if not isinstance(addition, Graph):
        raise VariableTypeError(f"Expected a graph or factors, not {type(addition).__name__}.")
    old = index.problem
    new = Problem.of(addition)
    graph = Graph()
    for source, chosen in (
        (old, old.flags >= 0),
        (new, new.flags >= 0),
        (old, old.flags & HAS_VALUE != 0),
    ):
        add_variables(
            graph, source, chosen
        )  # old ones keep their rows, and in the end their values
    add_factors(graph, new.batches)
    problem = completed(Problem.of(graph))
    renumbered = np.empty(len(old.flags), np.int32)
    for name, family in old.families.items():
        renumbered[family.variables] = problem.families[name].variables.start + np.arange(
            family.count
        )
    is_new = problem.structure.numbers != NONE
    is_new[renumbered[index.members]] = False
    members = np.concatenate([renumbered[index.members], np.flatnonzero(is_new)]).astype(np.int32)
    return VariableIndex(problem, members), blocks.linearize(problem, 1)
