"""Changes that wait for the next update, and their entry into the store."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.errors import InvalidValueError, UnknownVariableError
from factree.incremental import queries
from factree.incremental.detach import ADD, CREATE, MOVE, PLACE, REMOVE, TOUCH
from factree.incremental.store import LiveFamily, Store
from factree.linear.front import Floats
from factree.model.charts import world_to_body
from factree.model.factor import Factors, SingleFactor
from factree.model.variables import Keys, Variables

Name: TypeAlias = tuple[LiveFamily, int]  # of a variable


class Hold(NamedTuple):
    keys: Keys
    components: NDArray[np.intp] | None
    is_held: bool


class Changes:
    def __init__(self) -> None:
        self.values: dict[tuple[Variables, int], Any] = {}
        self.stamps: dict[tuple[Variables, int], float] = {}
        self.additions: list[tuple[Any, Any]] = []  # factors and serials, or a single and its own
        self.removals: dict[int, None] = {}  # serials, in order
        self.holds: list[Hold] = []
        self.leaving: list[Keys] = []

    def is_empty(self) -> bool:
        return not any(vars(self).values())


class Staging:
    """Writes changes where the kernels read them. `undo` takes them out again."""

    def __init__(self, store: Store, slot_of_serial: dict[int, int], has_priors: bool) -> None:
        self.store, self._slot_of_serial, self._has_priors = store, slot_of_serial, has_priors
        self.events: list[int] = []
        self.created: dict[int, Name] = {}  # by slot
        self.added: dict[int, int] = {}  # slots by serial
        self.removed: list[int] = []
        self.loosens = False  # whether it may take an anchor away
        self._undoing: list[Callable[[], None]] = []
        self._extent = store.extent()

    def slot_of(self, family: Variables, label: int) -> int:
        slot = self.store.family_for(family).slots.get(label)
        if slot is None:
            gone = (
                "It has left the window or was marginalised, or it was never set."
                if self._has_priors
                else "Give it a value with `set`."
            )
            raise UnknownVariableError(f"{family[label]} is not in the smoother. {gone}")
        return slot

    def slots_of(self, keys: Keys) -> list[int]:
        return [self.slot_of(keys.family, label) for label in keys.labels()]

    def _overwrite(self, start: int, numbers: Any) -> None:
        old = self.store.numbers[start : start + len(numbers)].copy()
        self._undoing.append(
            lambda: self.store.numbers.__setitem__(slice(start, start + len(old)), old)
        )
        self.store.numbers[start : start + len(numbers)] = numbers

    def _place(self, family: LiveFamily, slot: int, value: Floats) -> None:
        """Move a variable that exists. Priors follow it by the step from its old point."""
        block, space, step = self.store.blocks[slot], family.space, np.zeros(family.space.dim)
        if self._has_priors:
            point = self.store.numbers[block : block + space.size]
            step = (
                value - point
                if space.manifold is None
                else space.from_rows(point).local(space.from_rows(value))
            )
            if family.shifts:
                step = np.linalg.solve(world_to_body(space, point[np.newaxis])[0], step)
        self._overwrite(block + family.step, step)
        self.store.numbers[block + family.estimate : block + family.block_end] = value
        self.events += PLACE, slot

    def set_values(self, values: dict[tuple[Variables, int], Any]) -> None:
        store, moved = self.store, []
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
            self._place(*change)

    def _use_world_axes(self, family: LiveFamily, changes: Changes) -> None:
        """Holding single components of a pose needs other coordinates for its whole family."""
        if self._has_priors:
            raise InvalidValueError(
                f"Single components of {family.family.name} can be held only if the first is held "
                "before anything is marginalised. Add a tight prior instead."
            )
        labels = [label for label in family.slots if (family.family, label) not in changes.values]
        slots = [family.slots[label] for label in labels]
        for slot, value in zip(slots, estimates(self.store, family, slots), strict=True):
            self._place(family, slot, value)
        self._undoing.append(lambda: self._set_axes(family, False))
        self._set_axes(family, True)

    def _set_axes(self, family: LiveFamily, shifts: bool) -> None:
        self.store.invalidate()
        family.shifts = shifts

    def hold(self, changes: Changes) -> None:
        for keys, components, is_held in changes.holds:
            family, slots = self.store.family_for(keys.family), self.slots_of(keys)
            self.loosens |= not is_held
            if components is not None and family.space.has_world_axes and not family.shifts:
                self._use_world_axes(family, changes)
            for slot in slots:
                start = self.store.blocks[slot] + family.holds
                holds = self.store.numbers[start : start + family.space.dim].copy()
                holds[slice(None) if components is None else components] = (
                    np.inf if is_held else 0.0
                )
                self._overwrite(start, holds)
                self.events += MOVE if is_held else TOUCH, slot

    def remove(self, serials: dict[int, None]) -> None:
        for serial in serials:
            self.loosens = True
            self.removed.append(slot := self._slot_of_serial[serial])
            self.events += REMOVE, slot

    def add_single(self, factor: SingleFactor, serial: int) -> None:
        """One factor, as most are, without NumPy's overheads."""
        store, members = self.store, []
        group = store.group_for(factor)
        for keys in factor.members:
            slot = store.families[keys.family.name].slots.get(keys.label)
            members.append(self.slot_of(keys.family, keys.label) if slot is None else slot)
        self.added[serial] = slot = store.take_factor(group, serial, members, factor.numbers)
        self.events += ADD, slot

    def add(self, factors: Factors, serials: NDArray[np.int64]) -> None:
        store = self.store
        group, variable_slots = store.group_for(factors), factors.form.residual.variable_slots
        columns = factors.columns
        if len(serials) == 0:
            return
        found = [
            self.slots_of(Keys(f.family, columns[k]))
            for k, f in zip(variable_slots, group.families, strict=True)
        ]
        slots, rows = store.take_factors(group, len(serials))
        for name, entries in (
            ("serial", serials),
            ("group", group.number),
            ("row", rows),
            ("clique", -1),
        ):
            store.factors[name][slots] = entries
        self.added.update(zip(serials.tolist(), slots, strict=True))
        self.events += [word for slot in slots for word in (ADD, slot)]
        for place, members in enumerate(found):
            group.members[rows, place] = members
            group.blocks[place, rows] = store.variables["block"][members]
        for column, k in zip(group.columns(), group.data_slots, strict=True):
            column[rows] = columns[k]

    def undo(self) -> None:
        """Take back what was staged."""
        while self._undoing:
            self._undoing.pop()()
        added, self.added = list(self.added.values()), {}
        self.store.give_back_factors(self.store.factors_at(added))
        self.store.shrink_to(self._extent)
        while self.created:
            slot, (family, label) = self.created.popitem()
            family.slots.pop(label, None)
            if slot < len(self.store.blocks):
                family.free.append(slot)


def estimates(store: Store, family: LiveFamily, slots: list[int]) -> Floats:
    """A row of stored numbers for each variable."""
    tree, listed = store.views()[0], np.array(slots, np.int32)
    queries.estimate(tree.variables, tree.families, tree.numbers, listed)
    starts = store.variables["block"][listed] + family.estimate
    rows: Floats = store.numbers.take(starts[:, np.newaxis] + np.arange(family.space.size))
    return rows
