"""The solve that `robust=` asks for."""

import functools
from collections.abc import Sequence

from factree.batch.isolation import solve_isolating_failures
from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.batch.solver import solve_batch
from factree.core.graph import Graph
from factree.core.group import Handle, as_handles
from factree.core.problem import Problem
from factree.robust.mixtures import solve_without_rejection
from factree.robust.rejection import solve_by_rejection


def _handles(graph: Graph, trusted: Handle | Sequence[Handle] | None) -> list[Handle] | None:
    if trusted is None:
        return None
    for handle in (handles := as_handles(trusted)):
        graph.group_of(handle)  # refuses another graph's
    return handles


def solve_robustly(
    graph: Graph, options: Options, asked: str | None, trusted: Handle | Sequence[Handle] | None
) -> Solution:
    """`asked` names a policy, or is None for the default."""
    fit = functools.partial(solve_without_rejection, solve=solve_batch)
    handles = _handles(graph, trusted)
    solve = functools.partial(solve_by_rejection, asked=asked, trusted=handles, solve=fit)
    return solve_isolating_failures(Problem.of(graph), options, solve)
