"""Hands an update that cannot settle to the batch minimiser.

The smoother shortens a step without factorising again, which is cheap but only approximates
Levenberg-Marquardt. Where weak directions are very nonlinear, as at the start of an inertial run,
it needs the real thing.
"""

import contextlib
from dataclasses import replace

import numpy as np

from factree.batch.constrained import solve_constrained
from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.batch.solver import solve_batch
from factree.core.between_factors import between_factors_of
from factree.core.graph import Graph, constraint_names
from factree.core.problem import Problem
from factree.core.rebuild import add_variables, graph_from
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys
from factree.errors import FactreeError, InvalidValueError, NumericalError
from factree.factors.projection import POINT_SLOT, projections
from factree.incremental import layout, snapshot
from factree.incremental.kinds import LiveFamily
from factree.incremental.store import AT, Store
from factree.initialize.guesses import completed
from factree.initialize.triangulation import triangulate
from factree.runtime.arrays import NONE, Floats

_MOST_ITERATIONS = 50
_LEAST_GAIN = 0.5  # the cost of one standard deviation


def _has_points_seen_in_part(store: Store) -> bool:
    """For a slight gain, a batch solve lets such a point run into its camera or to infinity."""
    return any(
        len(group.families) > 1 and group.form.residual.size < family.space.dim
        for group in store.groups.values()
        for family in group.families
        if family.space.manifold is None
    )


def _triangulated_anew(problem: Problem) -> Problem:
    """Poses from the odometry, and points from their rays.

    The first views of a slow camera can settle on a reversed relief, which no descent undoes.
    """
    graph = graph_from(problem)
    flags = problem.flags.copy()
    between = [link.batch for link in between_factors_of(problem)]
    for batch in between:
        later = np.maximum(*batch.members())
        flags[later[~problem.pinned()[later]]] &= ~np.uint8(HAS_VALUE)
    reckoned = completed(replace(problem, batches=between, flags=flags))
    add_variables(graph, reckoned, flags != problem.flags)
    for family in {batch.families[POINT_SLOT] for batch in projections(problem)}:
        if family:
            seen = np.zeros(len(flags), np.bool_)
            seen[np.concatenate([batch.members()[-1] for batch in projections(problem)])] = True
            triangulate(graph, family.keys((seen & ~problem.pinned())[family.variables]))
    return Problem.of(graph)


def _solved(store: Store, graph: Graph) -> Solution | None:
    """None if the estimates are about as good."""
    if constraint_names(graph):
        solution = solve_constrained(graph, Options(initialize=False), None)
        return solution if solution.converged else None
    problem = Problem.of(graph)
    linear_solver = "qr" if store.counters[AT.is_root_form] else "cholesky"
    options = Options(
        linear_solver=linear_solver, initialize=False, max_iterations=_MOST_ITERATIONS
    )
    solution = solve_batch(problem, options)
    cost = solution.initial_cost
    if not _has_points_seen_in_part(store):
        return solution if solution.cost < cost - _LEAST_GAIN else None
    if projections(problem) and solution.cost > problem.residual_count:
        with contextlib.suppress(FactreeError):
            anew = solve_batch(_triangulated_anew(problem), options)
            solution = anew if anew.cost < solution.cost else solution
    return solution if solution.cost < cost / 2 else None


def better_values(store: Store) -> list[tuple[LiveFamily, int, Floats]]:
    """For each variable in the tree that does not wait; none if the estimates are about as good."""
    graph = snapshot.graph_at_estimates(store, has_constraints=True)
    try:
        solution = _solved(store, graph)
    except (NumericalError, InvalidValueError):
        solution = None
    if solution is None:
        return []
    problem = Problem.of(graph, takes_constraints=True)
    found = []
    for family in store.families.values():
        slots = np.array(list(family.slots.values()), np.intp)
        is_waiting = store.numbers[store.variables["block"][slots] + layout.IS_WAITING] != 0
        slots = slots[(store.variables["clique"][slots] != NONE) & ~is_waiting]
        if len(slots):
            solved, rows = problem.locate(Keys(family.family, store.labels[slots, 1]))
            values = solved.rows_in(solution.values)[rows]
            found += [(family, *pair) for pair in zip(slots.tolist(), values, strict=True)]
    return found
