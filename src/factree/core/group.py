"""The factors of a graph that share their code, stored as growing columns."""

import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.columns import Columns
from factree.core.factor import GroupKey, Layout
from factree.core.noise import Noise
from factree.core.residual import CONSTANTS
from factree.core.table import grown
from factree.errors import HandleError
from factree.geometry.checks import require_unmasked

_MOST_WAITING = 1 << 13  # numbers
_new = object.__new__
_settling = threading.Lock()  # several threads may solve one graph


class Column:
    """Rows that are never changed once written, so that a solution can keep a view of them.

    While all factors have the same row, only that one is stored.
    """

    def __init__(self, rows: NDArray[Any]) -> None:
        self._rows = rows
        self._is_shared = len(rows) == 1
        self.width = rows.shape[1]

    @classmethod
    def sharing(cls, rows: NDArray[Any]) -> "Column":
        """With a copy of the rows, or of one if they are all alike."""
        first = rows[:1]
        is_shared = len(rows) == 1 or rows.tobytes() == first.tobytes() * len(rows)
        return cls((first if is_shared else rows).copy())

    def view(self, count: int) -> NDArray[Any]:
        return self._rows[:count]

    def extend(self, count: int, rows: NDArray[Any], added: int) -> None:
        if self._is_shared:
            if rows.tobytes() == self._rows.tobytes() * len(rows):
                return
            self._rows = self._rows.repeat(count, axis=0)
            self._is_shared = False
        if count + added > len(self._rows):
            self._rows = grown(self._rows[:count], max(count + added, 2 * count))
        self._rows[count : count + added] = rows

    def replaced(self, count: int, where: NDArray[np.intp], rows: NDArray[Any]) -> "Column":
        changed = np.broadcast_to(self.view(count), (count, rows.shape[1])).copy()
        changed[where] = rows
        return Column(changed)


class FactorGroup:
    """Its columns are those of `Factors`, with each id replaced by its variable's row."""

    removed: NDArray[np.bool_] | None = None

    def __init__(self, key: GroupKey, columns: Columns[NDArray[Any]], count: int) -> None:
        self.key = key
        self.count = count
        self._columns = columns.map(Column)
        self._widths = [column.width for column in self._columns]
        self._waiting: list[float] = []  # NumPy is slow to write single rows

    @classmethod
    def of_single(cls, layout: Layout, numbers: list[float]) -> "FactorGroup":
        """With one factor, as `append` takes it. Its columns are made when they are first read."""
        group = cls.__new__(cls)
        group.key = layout.key
        group.count = 1
        group._widths = layout.widths.inputs
        group._waiting = numbers
        return group

    @property
    def columns(self) -> Columns[Column]:
        if self._waiting:
            with _settling:
                self._settle()
        return self._columns

    def arrays(self) -> Columns[NDArray[Any]]:
        """Views of the rows so far, which later changes leave alone."""
        return self.columns.map(operator.methodcaller("view", self.count))

    def _settle(self) -> None:
        """Move the waiting factors into the columns. If it is interrupted, it can start again."""
        if not (waiting := self._waiting):
            return
        packed = struct.pack(f"{len(waiting)}d", *waiting)  # several times quicker than np.array
        numbers = np.frombuffer(packed).reshape(-1, sum(self._widths))
        variable_slots = self.key.form.residual.variable_slots
        parts: list[NDArray[Any]] = []
        start = len(variable_slots)
        for slot, width in enumerate(self._widths):
            if slot in variable_slots:
                place = variable_slots.index(slot)
                parts.append(numbers[:, place : place + 1].astype(np.int32))
            else:
                parts.append(numbers[:, start : start + width])
                start += width
        if settled := self.count - len(numbers):
            for column, rows in zip(self._columns, parts, strict=True):
                column.extend(settled, rows, len(numbers))
        else:
            self._columns = Columns.from_stored(map(Column.sharing, parts), len(self.key.families))
        self._waiting = []

    def extend(self, columns: Columns[NDArray[Any]], added: int) -> None:
        for column, rows in zip(self.columns, columns, strict=True):
            column.extend(self.count, rows, added)
        self.count += added

    def append(self, numbers: list[float]) -> "Handle":
        """One factor: its variables' rows, then the numbers of its other columns."""
        if len(self._waiting) >= _MOST_WAITING:
            self._settle()
        handle = _new(Handle)
        handle.group = self
        handle._rows = self.count
        self._waiting += numbers
        self.count += 1
        return handle

    def replace(self, where: NDArray[np.intp], columns: Columns[NDArray[Any]]) -> None:
        pairs = zip(self.columns, columns, strict=True)
        replaced = (column.replaced(self.count, where, rows) for column, rows in pairs)
        self._columns = Columns.from_stored(replaced, len(columns.arguments))

    def is_removed(self) -> NDArray[np.bool_]:
        """A writable mask over the factors."""
        if self.removed is None or len(self.removed) < self.count:
            old = np.zeros(0, np.bool_) if self.removed is None else self.removed
            self.removed = grown(old, 2 * self.count)
        return self.removed[: self.count]

    def live_rows(self) -> NDArray[np.intp]:
        return np.arange(self.count) if self.removed is None else np.flatnonzero(~self.is_removed())


class Handle:
    """Names factors of a graph, whatever else is added or removed. Index it for some of them."""

    __slots__ = ("_rows", "group")

    def __init__(self, group: FactorGroup, rows: NDArray[np.intp] | int) -> None:
        self.group = group
        self._rows = rows

    @property
    def rows(self) -> NDArray[np.intp]:
        return np.asarray(self._rows)

    @property
    def name(self) -> str:
        """The name of the factors' function, or the tag of their record in a file."""
        key = self.group.key
        return key.origin.tag if key.origin else key.form.residual.name

    def _entries(self, column: Column) -> NDArray[Any]:
        count = self.group.count
        return np.broadcast_to(column.view(count), (count, column.width)).take(self.rows, axis=0)

    @property
    def measurements(self) -> dict[str, Any]:
        """A copy of each argument that is no variable, by its name, with one value per factor."""
        residual = self.group.key.form.residual
        if not residual.has_function:
            raise HandleError("Linear factors have no measurements or noise, only whitened rows.")
        arguments = zip(residual.names, residual.spaces, self.group.columns.arguments, strict=True)
        return {
            name: space.from_rows(self._entries(column))
            for slot, (name, space, column) in enumerate(arguments)
            if slot not in residual.variable_slots and name != CONSTANTS
        }

    @property
    def noise(self) -> Noise:
        """With one model for each factor."""
        form = self.group.key.form
        is_mixture = hasattr(form.residual.kind, "components")  # whose noise is in its measurements
        if form.constraint or is_mixture or not form.residual.has_function:
            what = "constraints" if form.constraint else "factors"
            raise HandleError(f"These {self.name} {what} have no noise model of their own.")
        entries = self._entries(self.group.columns.noise)
        return Noise._of(entries, is_diagonal=form.diagonal_noise)

    def __len__(self) -> int:
        return self.rows.size if self.rows.ndim == 0 else len(self.rows)

    def __getitem__(self, index: Any) -> "Handle":
        require_unmasked(index, "The index")
        return Handle(self.group, np.asarray(np.atleast_1d(self.rows)[index]))

    def __repr__(self) -> str:
        return f"<handle of {self.rows.size:,} {self.name} factors>"


def require_handle(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise HandleError(f"Expected what Graph.add returned, not {type(handle).__name__}.")
    return handle


def as_handles(given: Handle | Sequence[Handle]) -> list[Handle]:
    handles = list(given) if isinstance(given, list | tuple) else [given]
    checked = [handle for handle in handles if isinstance(handle, Handle)]
    if len(checked) < len(handles):
        raise HandleError(f"Expected what Graph.add returned, or a list of it, not {given!r:.60}.")
    return checked
