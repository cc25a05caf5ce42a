"""Keeps variables from leaving until the new factors on them have been judged."""

import math

from factree.core.variables import Variables
from factree.incremental.changes import Changes
from factree.incremental.engine import Engine
from factree.incremental.rejection.kinds import Candidate


def postpone_departure(
    engine: Engine, changes: Changes, undecided: list[Candidate]
) -> Changes | None:
    """If these changes would marginalise such a variable, take that part out, and return it."""
    window = engine.window
    if not (window or changes.leaving):
        return None
    new_slots: dict[tuple[Variables, int], int] = {}

    def slot_of(family: Variables, label: int) -> int:
        live = engine.store.families.get(family.name)
        if live and live.family is family and label in live.slots:
            return live.slots[label]
        return new_slots.setdefault((family, label), -1 - len(new_slots))

    stamps = {slot_of(*name): stamp for name, stamp in changes.stamps.items()}
    leaving = set(window.expired(stamps) if window else ())
    leaving.update(slot_of(keys.family, k) for keys in changes.leaving for k in keys.labels())
    members = (keys for candidate in undecided for keys in candidate.factor.members)
    if leaving.isdisjoint(slot_of(keys.family, keys.label) for keys in members):
        return None
    if not new_slots.keys() <= changes.values.keys():  # the engine will name the unknown one
        return None
    departure = Changes()
    departure.stamps = changes.stamps
    departure.leaving = changes.leaving
    changes.stamps = dict.fromkeys(changes.stamps, math.inf)
    changes.leaving = []
    return departure
