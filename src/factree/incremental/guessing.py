"""Starting values for variables that were set with none, by the rules of a batch solve."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from factree.core.graph import Graph, checked_values
from factree.core.problem import Problem
from factree.core.rebuild import add_variables
from factree.core.variables import Keys
from factree.errors import MissingValueError
from factree.factors.projection import projections
from factree.incremental.staging import Changes
from factree.initialize.guesses import completed
from factree.initialize.triangulation import triangulate


def derive_values(changes: Changes, estimate_of: Callable[[Keys], Any]) -> None:
    """From the waiting factors on those variables, and the estimates of the others in them."""
    changes.valueless = {name: None for name in changes.valueless if name not in changes.values}
    graph = Graph()
    for factors, _ in changes.additions:
        members = zip(factors.families, factors.columns.arguments, strict=True)
        names = {
            (family, label) for family, ids in members if family for label in ids[:, 0].tolist()
        }
        if not names.isdisjoint(changes.valueless):
            graph.add(factors)
    for family in graph.variables.values():
        labels = graph.keys(family).labels()
        if known := [label for label in labels if (family, label) not in changes.valueless]:
            graph.set(family[known], estimate_of(family[known]))
    for family, label in changes.valueless:
        if family[label] not in graph:
            raise MissingValueError(
                f"{family[label]} was set with no value, and is in no new factor to take one from."
            )
    problem = Problem.of(graph)
    monocular = [batch for batch in projections(problem) if not batch.form.residual.kind.guesses]
    others = [batch for batch in problem.batches if batch not in monocular]
    add_variables(
        graph, completed(replace(problem, batches=others)), np.ones(len(problem.flags), np.bool_)
    )
    triangulate(graph)
    for family, label in changes.valueless:
        changes.values[family, label] = checked_values(family[label], graph[family[label]])[
            0
        ].tolist()
