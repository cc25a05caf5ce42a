"""Starting a solve from an earlier solution."""

import copy

import numpy as np

from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.problem import Batch
from factree.core.table import FIXED, HAS_VALUE
from factree.errors import UnknownVariableError, VariableTypeError
from factree.runtime.arrays import Floats


def started_from(graph: Graph, start: Solution) -> Graph:
    """A view of the graph whose free variables have the solution's values, where it has any."""
    graph.settle_anchors()
    view = copy.copy(graph)
    view.tables = dict(graph.tables)
    shared = graph.tables.keys() & start.problem.families.keys()
    if graph.tables and not shared:
        raise UnknownVariableError(
            f"start has none of this graph's families, {list(graph.tables)}, but only "
            f"{list(start.problem.families)}."
        )
    for name in shared:
        family = start.problem.families[name]
        table = view.tables[name] = copy.copy(graph.tables[name])
        if family.space != table.family.space:
            raise VariableTypeError(
                f"The family {name} is {table.family.space} in this graph, and {family.space} in "
                "the solution given as start."
            )
        count = table.count
        found = family.table.find(table.ids[:count])
        is_there = found.view(np.uint32) < family.count  # NONE wraps
        if not is_there.any():
            continue
        flags = table.flags[:count]
        has_value = start.flags[family.variables].take(found, mode="clip") & HAS_VALUE
        is_taken = (is_there & (has_value != 0) & (flags & FIXED == 0))[:, np.newaxis]
        table.flags = flags | is_taken[:, 0] * np.uint8(HAS_VALUE)
        if table.held is not None:
            held = table.held[:count] & (flags & HAS_VALUE != 0)[:, np.newaxis]
            # A manifold's numbers are not its components, so it stays whole.
            is_taken = is_taken & ~(
                held.any(axis=1, keepdims=True) if family.space.manifold else held
            )
        values = family.rows_in(start.values).take(found, axis=0, mode="clip")
        table.values = np.where(is_taken, values, table.values[:count])
    return view


def earlier_multipliers(batch: Batch, start: Solution | None) -> Floats:
    """Constraints of one kind are matched in the order in which they were added."""
    known = start.constraints.multipliers if start and start.constraints else {}
    for earlier, multipliers in known.items():
        if earlier.group.key != batch.group.key:
            continue
        if earlier.count == batch.count:
            return multipliers.copy()
        rows = batch.rows_in_group
        places = earlier.rows_in_group.searchsorted(rows).clip(max=earlier.count - 1)
        return np.where((earlier.rows_in_group[places] == rows)[:, None], multipliers[places], 0.0)
    return np.zeros((batch.count, batch.form.residual.size))
