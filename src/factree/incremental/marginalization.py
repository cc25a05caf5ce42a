"""Chooses which variables may leave now, and finds the gauge that their priors must respect."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.incremental import snapshot, uncertainty
from factree.incremental.points import LEAST_RATIO
from factree.incremental.store import Store
from factree.incremental.symmetry import Gauge
from factree.incremental.views import RATED, count_staying_points, list_partial_views, rate_views
from factree.runtime.arrays import NONE, Mask

# The error that linearising a factor for good would risk, in standard deviations. Past the first,
# its variable outstays the lag if it may. Past the second, the factor is not used.
_ERROR_WORTH_WAITING = 0.1
_ERROR_TOO_LARGE = 1.0
_MOST_OVERDUE_VARIABLES = 100
_MOST_OVERDUE_FACTORS = 500
# With more views than this, the poses add little to a landmark's uncertainty.
_MOST_VIEWS_OF_LOOSE_MAP = 12
_MOST_POINTS_IN_PRIOR = 40
_LEAST_POINTS_PER_OVERDUE = 4  # with fewer, the overdue variables cost more than the prior would


class Departure(NamedTuple):
    variables: list[int]
    discarded_factors: list[int]
    weakened: list[int]  # the landmarks of those
    is_loose: bool = False  # whether a few views hold landmarks, which news can move far


def learn_gauge(store: Store, factors: list[int]) -> None:
    """From one of each kind, among these factors, that has not been examined."""
    store.invalidate()
    gauge = store.gauge = store.gauge or Gauge()
    records = store.factors[factors]
    groups = [group for group in store.groups.values() if not group.is_examined]
    for group in sorted(groups, key=lambda group: -len(group.families)):
        rows = records["row"][records["group"] == group.number]
        if len(rows) and group.form.residual.has_function:
            row = int(rows[0])
            variables = [
                (
                    f.family,
                    f.in_world_axes,
                    snapshot.block_columns(store, [slot], 0, f.space.size)[0],
                )
                for f, slot in zip(group.families, group.members[row].tolist(), strict=True)
            ]
            gauge.examine(variables, functools.partial(group.jacobians_at, row))
        group.is_examined = len(rows) > 0


def without_observers(
    store: Store, expired: list[int], is_permanent: Callable[[int], bool]
) -> list[int]:
    """Leave out the variables whose prior would join many points that will themselves leave later.

    Such a pose outstays the lag until its tracks have ended. That loses nothing, and lets the
    points be eliminated first.
    """
    *others, points = sorted(store.families.values(), key=lambda family: len(family.slots))
    least = max(LEAST_RATIO * len(others[-1].slots), _MOST_POINTS_IN_PRIOR) if others else math.inf
    if len(points.slots) <= least or is_permanent(next(iter(points.slots.values()))):
        return expired
    listed = np.array(expired, np.int32)
    variables = store.variables[listed]
    count = functools.partial(count_staying_points, *store.views())
    overdue: set[int] = set()
    for family in others:
        own = listed[(variables["family"] == family.number) & (variables["clique"] != NONE)]
        for place, slot in enumerate(own.tolist()):
            staying, in_leaves = count(slot, points.number, listed)
            if staying > _MOST_POINTS_IN_PRIOR and in_leaves:
                most = max(staying, count(own.item(-1), points.number, listed)[0])
                if (len(own) - place) * _LEAST_POINTS_PER_OVERDUE <= most:
                    overdue.update(own[place:].tolist())
                break
    return [slot for slot in expired if slot not in overdue]


def _is_risky(rated: NDArray[Any]) -> Mask:
    risky: Mask = (rated["error"] > _ERROR_WORTH_WAITING) | (
        rated["worst_error"] > _ERROR_TOO_LARGE
    )
    return risky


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
    rated = rated[: list_partial_views(tree, work, listed, rated)]
    rate_views(tree, work, rated, np.empty(0))
    is_risky = _is_risky(rated)
    is_loose = 0 < len(rated) <= _MOST_VIEWS_OF_LOOSE_MAP
    if is_loose and not is_risky.all():
        again = rated[~is_risky]
        axes = uncertainty.relative_axes(
            store, again["landmark"].tolist(), again["leaving"].tolist()
        )
        rate_views(tree, work, again, axes)
        is_risky[~is_risky] = _is_risky(again)
    rated = rated[is_risky]
    if not len(rated):
        return Departure(leaving, [], [], is_loose)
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
        is_loose,
    )
