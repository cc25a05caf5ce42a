"""Chooses which variables may leave now, and finds the gauge that their priors must respect."""

import functools
from typing import NamedTuple

import numpy as np

from factree.incremental import snapshot
from factree.incremental.landmarks import RATED, rate_leaving_factors
from factree.incremental.store import Store
from factree.incremental.symmetry import Gauge
from factree.runtime.arrays import NONE

# The error that linearising a factor for good would risk, in standard deviations. Past the first,
# its variable outstays the lag if it may. Past the second, the factor is not used.
_ERROR_WORTH_WAITING = 0.1
_ERROR_TOO_LARGE = 1.0
_MOST_OVERDUE_VARIABLES = 100
_MOST_OVERDUE_FACTORS = 500


class Departure(NamedTuple):
    variables: list[int]
    discarded_factors: list[int]
    weakened: list[int]  # the landmarks of those


def learn_gauge(store: Store, factors: list[int]) -> None:
    """From one of each kind, among these factors, that has not been examined."""
    store.invalidate()
    gauge = store.gauge = store.gauge or Gauge()
    records = store.factors[factors]
    groups = [group for group in store.groups.values() if not group.is_examined]
    for group in sorted(groups, key=lambda group: -len(group.families)):
        rows = records["row"][records["group"] == group.number]
        if len(rows) and group.form.residual.is_traced:
            row = int(rows[0])
            variables = [
                (f.family, f.shifts, snapshot.block_columns(store, [slot], 0, f.space.size)[0])
                for f, slot in zip(group.families, group.members[row].tolist(), strict=True)
            ]
            gauge.examine(variables, functools.partial(group.jacobians_at, row))
        group.is_examined = len(rows) > 0


def plan_departure(store: Store, expired: list[int], requested: list[int]) -> Departure:
    """`expired` has the oldest first. Those that the user asked for do not wait."""
    leaving = expired + requested
    tree, work = store.views()
    arity = store.arity_of_partial_views
    if not arity:
        return Departure(leaving, [], [])
    listed = np.array(leaving, np.int32)
    listed = listed[store.variables["clique"][listed] != NONE]
    rated = np.empty(len(store.factors) * min(arity, len(listed)), RATED)
    rated = rated[: rate_leaving_factors(tree, work, listed, rated)]
    rated = rated[rated["error"] > _ERROR_WORTH_WAITING]
    if not len(rated):
        return Departure(leaving, [], [])
    factor_counts = dict(
        zip(rated["leaving"].tolist(), rated["factor_count"].tolist(), strict=True)
    )
    overdue: set[int] = set()
    factor_total = 0
    for slot in reversed(expired):
        factor_total += factor_counts.get(slot, 0)
        has_room = len(overdue) < _MOST_OVERDUE_VARIABLES and factor_total <= _MOST_OVERDUE_FACTORS
        if slot in factor_counts and has_room:
            overdue.add(slot)
    discarded = rated[
        (rated["error"] > _ERROR_TOO_LARGE) & ~np.isin(rated["leaving"], list(overdue))
    ]
    return Departure(
        [slot for slot in leaving if slot not in overdue],
        list(dict.fromkeys(discarded["factor"].tolist())),
        list(dict.fromkeys(discarded["landmark"].tolist())),
    )
