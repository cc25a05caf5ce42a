"""Equality constraints, by the method of weighting (Van Loan, 1985).

Each is a factor a million times as stiff as the measurements of its variables. QR keeps the
digits of both, and what is left of a violation is a millionth squared.
"""

from collections.abc import Collection

import numpy as np

from factree.errors import NumericalError
from factree.incremental import queries, snapshot
from factree.incremental.kinds import LiveGroup
from factree.incremental.layout import IS_WAITING
from factree.incremental.staging import Staging
from factree.incremental.store import Store
from factree.runtime.arrays import Floats, Indices

STIFFNESS = 1e6
_LEAST_SHARE = 0.1  # of its loosest variable's effect, which a constraint's tightest counts for
_ROUNDING = 1e-15  # of a coordinate; no constraint is weighted so that this would count
_GROWTH_TO_REWEIGH = 100.0  # of a family's information
_MOST_VIOLATION = 5.0  # weighted

Information = dict[str, list[float]]
"""By family: the most that one measurement has said of each component."""


def _blocks(store: Store, group: LiveGroup, slots: Indices) -> list[Floats]:
    """For each variable of these factors, the whitened Jacobians."""
    residual = group.form.residual
    jacobians = group.jacobians[store.factors["row"][slots]].reshape(len(slots), residual.size, -1)
    return np.split(np.nan_to_num(jacobians, posinf=0, neginf=0), np.cumsum(residual.dims), 2)[:-1]


def _by_group(store: Store, slots: list[int]) -> list[tuple[LiveGroup, Indices]]:
    listed = np.array(slots, np.int32)
    numbers = store.factors["group"][listed]
    found = ((group, listed[numbers == group.number]) for group in store.groups.values())
    return [(group, own) for group, own in found if len(own)]


def _equalities(store: Store, slots: list[int]) -> list[tuple[LiveGroup, Indices]]:
    return [(group, own) for group, own in _by_group(store, slots) if group.is_equality]


def _with_measurements(store: Store, slots: list[int], known: Information) -> Information:
    """If none has grown much, they are the known ones."""
    found = dict(known)
    for group, own in _by_group(store, slots):
        blocks = () if group.is_equality else _blocks(store, group, own)
        for family, block in zip(group.families, blocks, strict=False):
            before = np.array(found.get(family.family.name, 0.0))
            information = (block**2).sum(axis=1).max(axis=0)
            if (information > _GROWTH_TO_REWEIGH * before).any():
                found[family.family.name] = np.maximum(before, information).tolist()
    return found


def _weights(store: Store, group: LiveGroup, slots: Indices, known: Information) -> Floats:
    """A row for each constraint. Where no measurement tells its scale, that is one."""
    rows = store.factors["row"][slots]
    effects = []
    rounding = 0.0
    for place, block in enumerate(_blocks(store, group, slots)):
        family = group.families[place]
        block = block / group.columns().noise[rows, :, np.newaxis]
        information = np.array(known.get(family.family.name, [0.0]))
        variances = np.divide(1, information, where=information > 0, out=0 * information)
        effects.append(np.sqrt((block**2 * variances).sum(axis=2)))
        size = min(family.translation_size, family.space.dim)
        places = snapshot.block_columns(store, group.members[rows, place].tolist(), 0, size)
        rounding += _ROUNDING * abs(block[..., :size] * places[:, np.newaxis]).sum(axis=2)
    loosest = np.max(effects, axis=0)
    tightest = np.min(effects, axis=0, where=np.array(effects) > 0, initial=np.inf)
    scales = np.where(loosest > 0, np.maximum(tightest, _LEAST_SHARE * loosest), 1.0)
    weights: Floats = 1 / np.maximum(scales / STIFFNESS, rounding)
    return weights


def _with_implied(store: Store, slots: list[int], known: Information) -> Information:
    """A family that nothing measures takes its scale from those that constraints tie it to."""
    found = dict(known)
    equalities = _equalities(store, slots)
    for group, own in equalities * len(equalities):  # enough rounds for any chain of kinds
        names = [family.family.name for family in group.families]
        if found.keys() >= set(names) or found.keys().isdisjoint(names):
            continue
        noise = group.columns().noise[store.factors["row"][own]]
        ratios = (_weights(store, group, own, found) / noise / STIFFNESS)[..., np.newaxis]
        for name, block in zip(names, _blocks(store, group, own), strict=True):
            found.setdefault(name, ((ratios * block) ** 2).sum(axis=1).max(axis=0).tolist())
    return found


def weigh(staging: Staging, live: Collection[int], known: Information) -> Information:
    """Weigh the new constraints, and all of them if measurements have become much tighter.

    `live` has the factors that were there. Returns what is now known of the measurements.
    """
    store = staging.store
    added = list(staging.added.values())
    queries.linearize(store.views()[0], np.array(added, np.int32))
    found = _with_measurements(store, added if known else [*live, *added], known)
    found = _with_implied(store, added if found == known else [*live, *added], found)
    new = set(added)
    for group, own in _equalities(store, added if found == known else [*live, *added]):
        staging.set_noise(group, store.factors["row"][own], _weights(store, group, own, found))
        staging.renew([slot for slot in own.tolist() if slot not in new])
    return found


def require_met(store: Store, slots: list[int]) -> None:
    """Raise unless the constraints among these factors hold, or have a variable that waits."""
    for group, own in _equalities(store, slots):
        members = group.members[store.factors["row"][own]]
        waits = store.numbers[store.variables["block"][members] + IS_WAITING].any(axis=1)
        costs = np.where(waits, 0, snapshot.costs_of(store, group, own))
        if not costs.max() <= _MOST_VIOLATION**2 / 2:
            keys = ", ".join(str(snapshot.key_of(store, slot)) for slot in members[costs.argmax()])
            raise NumericalError(
                f"The constraint {group.form.residual.name} == 0 on {keys} cannot be met near the "
                "estimate. It conflicts with other constraints, bounds or fixed variables, or the "
                "guesses are too far off."
            )
