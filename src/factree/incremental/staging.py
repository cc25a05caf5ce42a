"""Enters an update's changes into the store."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors, SingleFactor
from factree.core.variables import Keys, Variables
from factree.errors import InvalidValueError, UnknownVariableError
from factree.incremental import queries
from factree.incremental.changes import Changes, Hold
from factree.incremental.detach import ADD, CREATE, RELINEARIZE, REMOVE, RENEW, SET, TOUCH
from factree.incremental.kinds import LiveFamily, LiveGroup
from factree.incremental.layout import AT_BOUND, FIXED
from factree.incremental.store import Store
from factree.runtime.arrays import Floats

Name: TypeAlias = tuple[LiveFamily, int]  # of a variable


def events_for(kind: int, slots: Iterable[int]) -> list[int]:
    events: list[int] = []
    for slot in slots:
        events += kind, slot
    return events


class Staging:
    """Writes changes where the kernels read them. `undo` takes them out again."""

    def __init__(self, store: Store, slot_of_serial: dict[int, int]) -> None:
        self.store = store
        self._slot_of_serial = slot_of_serial
        self.events: list[int] = []
        self.created: dict[int, Name] = {}  # by slot
        self.added: dict[int, int] = {}  # slots by serial
        self.observed: list[int] = []  # the variables of those
        self.removed: list[int] = []
        self.placed: list[int] = []  # variables that were there, and are set
        self.loosened: list[int] = []  # variables that lose a factor or a hold
        self.fixed_elsewhere: dict[LiveFamily, list[int]] = {}  # those both placed and fixed
        self._undoing: list[Callable[[], None]] = []
        self._extent = store.extent()
        self._needs_linearizing = False

    def slot_of(self, family: Variables, label: int) -> int:
        slot = self.store.family_for(family).slots.get(label)
        if slot is None:
            gone = (
                "It has left the window or was marginalised, or it was never set."
                if self.store.gauge
                else "Give it a value with `set`."
            )
            raise UnknownVariableError(f"{family[label]} is not in the smoother. {gone}")
        return slot

    def slots_of(self, keys: Keys) -> list[int]:
        slots = self.store.family_for(keys.family).slots
        labels = keys.labels()
        if not slots.keys() >= set(labels):
            self.slot_of(keys.family, next(label for label in labels if label not in slots))
        return list(map(slots.__getitem__, labels))

    def _overwrite(self, start: int, numbers: Any) -> None:
        place = slice(start, start + len(numbers))
        old = self.store.numbers[place].copy()
        self._undoing.append(lambda: self.store.numbers.__setitem__(place, old))
        self.store.numbers[place] = numbers

    def place(self, family: LiveFamily, slot: int, value: Floats) -> None:
        """Move a variable that exists."""
        if self.store.gauge and not family.has_local:  # without which no prior can follow it
            family.space.from_rows(value).local(family.space.from_rows(value))
        if family.is_bounded:
            value = self._within_bounds(family, slot, value)
        self._overwrite(self.store.blocks[slot] + family.guess, value)
        self.placed.append(slot)
        self.events += SET, slot

    def _within_bounds(self, family: LiveFamily, slot: int, value: Floats) -> Floats:
        """Clip the value that a variable is about to take, and release its active bounds."""
        start = self.store.blocks[slot] + family.holds
        holds = self.store.numbers[start : start + family.space.dim]
        self._overwrite(start, np.where(holds == AT_BOUND, 0.0, holds))
        clipped: Floats = self.store.bounds_of(family, [slot]).clip(value)[0]
        if (clipped != value)[holds == FIXED].any():
            key = family.family[self.store.labels.item(slot, 1)]
            raise InvalidValueError(f"{key} is fixed at {value.tolist()}, outside its bounds.")
        return clipped

    def _allow_bounds(self, family: LiveFamily) -> None:
        store = self.store
        had_bounds = store.has_bounds

        def forbid() -> None:
            store.invalidate()
            family.is_bounded = False
            store.has_bounds = had_bounds

        for slot in family.slots.values():
            store.lift_bounds(family, slot)
        self._undoing.append(forbid)
        store.invalidate()
        store.has_bounds = family.is_bounded = True

    def bound(self, changes: Changes) -> None:
        """Enter the new bounds, and move the variables that these changes name into theirs."""
        store = self.store
        for (variables, label), bounds in changes.bounds.items():
            slot = self.slot_of(variables, label)
            family = store.family_for(variables)
            if not family.is_bounded:
                self._allow_bounds(family)
            self._overwrite(store.blocks[slot] + family.lower, np.concatenate(bounds))
        for name in changes.values | changes.bounds:
            family = store.family_for(name[0])
            if family.is_bounded:
                slot = family.slots[name[1]]
                value = np.array(changes.values.get(name) or estimates(store, family, [slot])[0])
                is_inside = (store.bounds_of(family, [slot]).clip(value) == value).all()
                if slot not in self.created or not is_inside:
                    self.place(family, slot, value)

    def set_noise(self, group: LiveGroup, rows: NDArray[Any], noise: Floats) -> None:
        old = group.columns().noise[rows]
        self._undoing.append(lambda: group.columns().noise.__setitem__(rows, old))
        group.columns().noise[rows] = noise

    def renew(self, factors: list[int]) -> None:
        """Have factors of the tree linearised again, since their numbers have changed."""
        self._needs_linearizing |= bool(factors)
        for slot in factors:
            self.events += RENEW, slot

    def place_tentatively(self, values: list[tuple[LiveFamily, int, Floats]]) -> Callable[[], None]:
        """Returns what takes that out of the changes again, and restores the guesses."""
        event_count = len(self.events)
        placed_count = len(self.placed)
        undoing_count = len(self._undoing)
        for change in values:
            self.place(*change)

        def withdraw() -> None:
            del self.events[event_count : event_count + 2 * len(values)]
            del self.placed[placed_count:]
            while len(self._undoing) > undoing_count:
                self._undoing.pop()()

        return withdraw

    def set_values(self, values: dict[tuple[Variables, int], Any]) -> None:
        store = self.store
        moved = []
        for (variables, label), value in values.items():
            family = store.family_for(variables)
            if label in family.slots:
                moved.append((family, family.slots[label], np.array(value)))
                continue
            slot = store.take_variable(family, label, value)
            self.created[slot] = family, label
            family.slots[label] = slot
            self.events += CREATE, slot
        for change in moved:
            self.place(*change)

    def _use_world_axes(self, family: LiveFamily) -> None:
        """Holding single components of a pose needs other coordinates for its whole family."""
        given = {*self.placed, *self.created}
        slots = [slot for slot in family.slots.values() if slot not in given]
        for slot, value in zip(slots, estimates(self.store, family, slots), strict=True):
            self.place(family, slot, value)
        self._undoing.append(lambda: self._restore_body_axes(family))
        self.store.invalidate()
        family.in_world_axes = True

    def _restore_body_axes(self, family: LiveFamily) -> None:
        self.store.invalidate()
        family.in_world_axes = False
        self._needs_linearizing = True

    def hold(self, holds: list[Hold]) -> None:
        for keys, components, is_held in holds:
            family = self.store.family_for(keys.family)
            slots = self.slots_of(keys)
            if components is not None and family.space.has_world_axes and not family.in_world_axes:
                self._use_world_axes(family)
            for slot in slots:
                start = self.store.blocks[slot] + family.holds
                numbers = self.store.numbers[start : start + family.space.dim].copy()
                numbers[slice(None) if components is None else components] = FIXED if is_held else 0
                self._overwrite(start, numbers)
                self.events += RELINEARIZE if is_held else TOUCH, slot
            self.loosened += () if is_held else slots
            if is_held and (moved := set(self.placed).intersection(slots)):
                self.fixed_elsewhere.setdefault(family, []).extend(s for s in slots if s in moved)

    def remove(self, slots: list[int]) -> None:
        groups = list(self.store.groups.values())
        for slot, (_, number, row, _) in self.store.factors_at(slots).items():
            self.loosened += groups[number].members[row].tolist()
            self.events += REMOVE, slot
        self.removed += slots

    def add_single(self, factor: SingleFactor, serial: int) -> None:
        """One factor, as most are, without NumPy's overheads."""
        store = self.store
        members = []
        group = store.group_for(factor)
        for keys in factor.members:
            slot = store.families[keys.family.name].slots.get(keys.label)
            members.append(self.slot_of(keys.family, keys.label) if slot is None else slot)
        self.added[serial] = slot = store.take_factor(group, serial, members, factor.numbers)
        self.observed += members
        self.events += ADD, slot

    def add(self, factors: Factors, serials: NDArray[np.int64]) -> None:
        store = self.store
        group = store.group_for(factors)
        variable_slots = factors.form.residual.variable_slots
        columns = factors.columns
        if len(serials) == 0:
            return
        found = [
            self.slots_of(Keys(f.family, columns.arguments[k]))
            for k, f in zip(variable_slots, group.families, strict=True)
        ]
        slots, rows = store.take_factors(group, len(serials))
        for name, entries in (
            ("serial", serials),
            ("group", group.number),
            ("row", rows),
            ("linearized", 0),
        ):
            store.factors[name][slots] = entries
        self.added.update(zip(serials.tolist(), slots, strict=True))
        self.events += [word for slot in slots for word in (ADD, slot)]
        for place, members in enumerate(found):
            self.observed += members
            group.members[rows, place] = members
            group.blocks[place, rows] = store.variables["block"][members]
        for slot, (column, given) in enumerate(zip(group.columns(), columns.inputs, strict=True)):
            if slot not in variable_slots:
                column[rows] = given

    def undo(self) -> None:
        """Take back what was staged."""
        while self._undoing:
            self._undoing.pop()()
        added = list(self.added.values())
        self.added = {}
        self.store.give_back_factors(self.store.factors_at(added))
        self.store.shrink_to(self._extent)
        while self.created:
            slot, (family, label) = self.created.popitem()
            family.slots.pop(label, None)
            if slot < len(self.store.blocks):
                family.free.append(slot)
        if self._needs_linearizing:
            queries.linearize(
                self.store.views()[0], np.array([*self._slot_of_serial.values()], np.int32)
            )


def estimates(store: Store, family: LiveFamily, slots: list[int]) -> Floats:
    """A row of stored numbers for each variable."""
    starts = store.variables["block"][slots] + family.estimate
    rows: Floats = store.numbers.take(starts[:, np.newaxis] + np.arange(family.space.size))
    return rows
