"""Finds the points of built-in projections that are not in front of their cameras."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factree.core.graph import Graph, require_graph
from factree.core.group import Handle
from factree.core.problem import Problem
from factree.errors import HandleError, VariableTypeError
from factree.factors.projection import (
    DEPTHS,
    POINT_SLOT,
    depths,
    projections,
    require_values,
)
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.batch.solution import Solution


def behind_camera(graph: Graph, handle: Handle, solution: "Solution | None" = None) -> Any:
    """For each of some built-in projections, whether its point is not in front of its camera.

    That is at the graph's values, or at the solution's.
    """
    problem = Problem.of(require_graph(graph))
    graph.group_of(handle)  # refuses what is not this graph's
    if handle.group.key.form.residual.kind not in DEPTHS:
        raise VariableTypeError(f"{handle.name} is not a built-in projection.")
    problem = problem if solution is None else solution.applied_to(problem)
    found = np.full(handle.group.count, -1, np.int8)
    for batch in problem.batches:
        if batch.group is handle.group:
            require_values(problem, batch)
            found[batch.rows_in_group] = depths(batch, problem.values) <= 0
    if (found[handle.rows] < 0).any():
        raise HandleError(f"Some of these {handle.name} factors were removed.")
    return found[handle.rows] == 1


def count_points_behind(problem: Problem, values: Floats) -> int | None:
    """The points that are behind a camera that sees them; None if nothing is a projection."""
    is_behind = np.zeros(len(problem.flags), np.bool_)
    batches = projections(problem)
    for batch in batches:
        if batch.families[POINT_SLOT] is not None:
            is_behind[batch.members()[-1][depths(batch, values) <= 0]] = True
    return int(is_behind.sum()) if batches else None
