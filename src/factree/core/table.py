"""The variables of one family in a graph: a row for each id, in order of first mention."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.bounds import Bounds
from factree.core.variables import MOST_VARIABLES, Ids, Keys, Variables
from factree.errors import LimitError, UnknownVariableError
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import wide
from factree.symbolic.graph import indices

HAS_VALUE = 1
FIXED = 2

_FIRST_CAPACITY = 128
_MOST_RECENT = 1024
_MOST_RESERVED = 1 << 20
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


@inline
def _row_of(slots: Indices, known: Ids, count: int, label: Any) -> int:
    """Look an id up by open addressing. A new one gets the row `count`, or NONE if that is past
    the end of `known`."""
    mask = len(slots) - 1
    label = np.uint64(label)
    slot = np.int64(((label ^ (label >> np.uint64(32))) * _SCRAMBLE) >> np.uint64(33)) & mask
    while slots[slot] != NONE and known[slots[slot]] != label:
        slot = (slot + 1) & mask
    if slots[slot] == NONE and count < len(known):
        slots[slot] = count
        known[count] = label
    return wide(slots[slot])


@kernel
def _find_rows(slots: Indices, known: Ids, count: int, ids: Ids, rows: Indices) -> int:
    """Returns the new count of rows."""
    for index in range(len(ids)):
        rows[index] = _row_of(slots, known, count, ids[index])
        count += rows[index] == count
    return count


@kernel
def _find_row(slots: Indices, known: Ids, count: int, signed_label: int) -> int:
    return _row_of(slots, known, count, signed_label)


def grown(array: NDArray[Any], capacity: int) -> NDArray[Any]:
    larger = np.zeros((capacity, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def _empty_slots(capacity: int) -> Indices:
    return np.full(2 << capacity.bit_length(), NONE, np.int32)


class VariableTable:
    bounds: Bounds | None = None  # once any was given
    held: NDArray[np.bool_] | None = None  # by component, once any is held singly

    def __init__(self, family: Variables) -> None:
        self.family = family
        self.count = 0
        self.ids: Ids = np.zeros(_FIRST_CAPACITY, np.uint64)
        self.values = np.zeros((_FIRST_CAPACITY, family.space.size))
        self.flags = np.zeros(_FIRST_CAPACITY, np.uint8)
        self._slots = _empty_slots(_FIRST_CAPACITY)
        self._views: tuple[Any, ...] | None = None  # for `set_one`
        self.recent: dict[int, int] = {}  # rows by id, which spare single look-ups a kernel's call

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": None}

    def find(self, ids: Ids) -> Indices:
        """The rows of a flat array of ids; NONE for those that are absent."""
        rows = indices(len(ids))
        _find_rows(self._slots, self.ids[: self.count], self.count, ids, rows)
        return rows

    def rows_of(self, keys: Keys, count: int, where: str) -> Indices:
        """The rows of variables that must be among the first `count`."""
        ids = keys.ids.ravel()
        rows = self.find(ids)
        if np.count_nonzero(absent := rows.view(np.uint32) >= count):  # NONE too, as it wraps
            raise UnknownVariableError(f"{self.family[ids[absent]]} is not in the {where}.")
        return rows

    def include(self, ids: Ids) -> Indices:
        """The rows of a flat array of ids, with new rows for new ids."""
        rows = indices(len(ids))
        if not self.count and len(ids) >= len(self.ids):
            self._reserve(max(min(len(ids) + 1, _MOST_RESERVED), len(self.ids)))
        while True:
            self.count = _find_rows(self._slots, self.ids, self.count, ids, rows)
            if self.count < len(self.ids) or not (left := np.count_nonzero(rows == NONE)):
                return rows
            self._reserve(self.count + max(self.count, min(int(left), _MOST_RESERVED)))

    def include_one(self, label: int) -> int:
        recent = self.recent
        if label in recent:
            return recent[label]
        count = self.count
        row = _find_row(self._slots, self.ids, count, label if label < 2**63 else label - 2**64)
        if row == count:
            self.count = count + 1
        elif row == NONE:
            row = int(self.include(np.array([label], np.uint64))[0])
        if len(recent) == _MOST_RECENT:
            self.recent = recent = {}
        recent[label] = row
        return row

    def set_one(self, label: int, numbers: tuple[float, ...]) -> None:
        row = self.include_one(label)
        if self._views is None:  # which take one row in half of NumPy's time
            form = struct.Struct(f"{len(numbers)}d")
            self._views = form.pack_into, form.size, self.values.data, self.flags.data
        pack_into, stride, values, flags = self._views
        pack_into(values, row * stride, *numbers)
        flags[row] |= HAS_VALUE

    def _reserve(self, capacity: int) -> None:
        if self.count >= MOST_VARIABLES:
            raise LimitError(f"A family holds at most {MOST_VARIABLES:,} variables.")
        ids = grown(self.ids, capacity)
        slots = _empty_slots(capacity)
        _find_rows(slots, ids, 0, self.ids[: self.count], indices(self.count))
        self._views = None
        self.values, self.flags = grown(self.values, capacity), grown(self.flags, capacity)
        self.held = None if self.held is None else grown(self.held, capacity)
        self.bounds = self.bounds and self.bounds.resized(capacity)
        self.ids = ids
        self._slots = slots

    @property
    def is_bounded(self) -> bool:
        return self.bounds is not None and bool(self.bounds.is_finite().any())

    def bound(self, rows: Indices, bounds: Bounds) -> None:
        self.bounds = self.bounds or Bounds.none(*self.values.shape)
        self.bounds.lower[rows] = bounds.lower
        self.bounds.upper[rows] = bounds.upper

    def hold(self, rows: Indices, components: NDArray[np.intp] | None, held: bool) -> None:
        """Fix or free whole variables, or the given components of them."""
        if components is None:
            whole: Any = held
            if self.held is not None:
                self.held[rows] = False
        else:
            if self.held is None:
                self.held = np.zeros((len(self.ids), self.family.space.dim), np.bool_)
            mask = self.held[rows] | (self.flags[rows, np.newaxis] & FIXED != 0)
            mask[:, components] = held
            whole = mask.all(axis=1)
            self.held[rows] = mask & ~whole[:, np.newaxis]
        self.flags[rows] = (self.flags[rows] & HAS_VALUE) | (whole * FIXED)
