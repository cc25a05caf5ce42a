"""Hands an update that cannot settle to the batch minimiser.

The smoother shortens a step without factorising again, which is cheap but only approximates
Levenberg-Marquardt. Where weak directions are very nonlinear, as at the start of an inertial run,
it needs the real thing.
"""

import numpy as np

from factree.batch.options import Options
from factree.batch.solver import solve_batch
from factree.core.problem import Problem
from factree.core.variables import Keys
from factree.errors import NumericalError
from factree.incremental import layout, snapshot
from factree.incremental.kinds import LiveFamily
from factree.incremental.store import AT, Store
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


def better_values(store: Store) -> list[tuple[LiveFamily, int, Floats]]:
    """For each variable in the tree that does not wait; none if the estimates are about as good."""
    problem = Problem.of(snapshot.graph_at_estimates(store))
    linear_solver = "qr" if store.counters[AT.is_root_form] else "cholesky"
    options = Options(
        linear_solver=linear_solver, initialize=False, max_iterations=_MOST_ITERATIONS
    )
    try:
        solution = solve_batch(problem, options)
    except NumericalError:
        return []
    least_gain = solution.cost if _has_points_seen_in_part(store) else _LEAST_GAIN
    if not solution.cost < solution.initial_cost - least_gain:
        return []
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
