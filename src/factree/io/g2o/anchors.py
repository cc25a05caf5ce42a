"""Fixes the gauge of each connected part of a graph that its file leaves unanchored."""

import numpy as np

from factree.core.graph import Graph
from factree.core.hypotheses import plain_batches
from factree.core.problem import Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys
from factree.io.g2o.records import CALIBRATIONS, POINT, POSE
from factree.runtime.arrays import NONE, Indices
from factree.symbolic.forest import grow_forest


def _by_id(problem: Problem, family: Family) -> Indices:
    """The family's variables by ascending id, but those with no value last."""
    lacks_value = problem.flags[family.variables] & HAS_VALUE == 0
    order = np.lexsort([family.table.ids[: family.count], lacks_value])
    return np.asarray(order + family.variables.start, np.int32)


def anchor(graph: Graph) -> list[Keys]:
    """Fix the lowest pose, or else point, of each part that has no fixed variable and no prior."""
    problem = Problem.of(graph)
    anchored = problem.flags & FIXED != 0
    ends = []
    for batch in plain_batches(problem.batches):
        first, *others = (
            members
            for (family, _), members in zip(batch.variables, batch.members(), strict=True)
            if family.table.family.name not in CALIBRATIONS  # which have no place in the world
        )
        if not others:
            anchored[first] = True
        ends += [(first, other) for other in others]
    families = [problem.families[role] for role in (POSE, POINT) if role in problem.families]
    if not (ends and families):
        return []
    a, b = np.concatenate(ends, axis=1)
    candidates = np.concatenate([_by_id(problem, family) for family in families])
    forest = grow_forest(a, b, anchored, candidates)
    is_root = np.zeros(len(anchored), np.bool_)
    is_root[forest.variables[forest.parents == NONE]] = True
    fixed: list[Keys] = []
    for family in families:
        if is_root[family.variables].any():
            graph.fix(keys := family.keys(is_root[family.variables]))
            graph.notes.append(f"Fixed {keys}: nothing else anchors that part of the graph.")
            fixed.append(keys)
    return fixed
