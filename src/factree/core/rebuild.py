"""Makes a graph from part of a problem."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.problem import Batch, Problem


def add_variables(graph: Graph, problem: Problem, chosen: NDArray[np.bool_]) -> None:
    """Copy the chosen variables, with their values and what is fixed of them, over any it has."""
    for family in problem.families.values():
        rows = np.flatnonzero(chosen[family.variables])
        table = graph.table_for(family.table.family)
        targets = table.include(family.table.ids[rows])
        table.hold(targets, None, False)
        table.values[targets] = family.rows_in(problem.values)[rows]
        table.flags[targets] = problem.flags[family.variables][rows]
        if family.held is not None:
            for component, is_held in enumerate(family.held[rows].T):
                table.hold(targets[is_held], np.array([component]), True)


def factors_from(batch: Batch) -> Factors:
    ids = [
        family.table.ids[rows]
        for family, rows in zip(batch.families, batch.columns.arguments, strict=True)
        if family is not None
    ]
    columns = batch.columns.map(lambda column: column.copy())
    columns = columns.with_arguments(batch.form.residual.variable_slots, ids)
    form, families, origin = batch.group.key
    return Factors(form, families, (batch.count,), columns, origin)


def add_factors(graph: Graph, batches: Iterable[Batch]) -> None:
    for batch in batches:
        if batch.count:
            graph.add(factors_from(batch))


def graph_from(problem: Problem) -> Graph:
    graph = Graph()
    add_variables(graph, problem, np.ones(len(problem.flags), np.bool_))
    for name, family in problem.families.items():
        if family.bounds is not None:
            graph.tables[name].bound(np.arange(family.count, dtype=np.int32), family.bounds)
    add_factors(graph, problem.batches)
    return graph
