"""Families of variables, and references to their members."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.errors import InvalidValueError, LimitError, VariableTypeError
from factree.geometry.checks import require_unmasked
from factree.geometry.spaces import Space, space_of

Ids = NDArray[np.uint64]

MOST_VARIABLES = 200_000_000
_LARGEST_ID = 2**64 - 1
_new = object.__new__

# Equal families are one object, so that comparing and hashing them runs no Python.
_families: weakref.WeakValueDictionary[tuple[str, Space], "Variables"] = (
    weakref.WeakValueDictionary()
)
_families_lock = threading.Lock()


class Variables:
    """A family of variables of one type. `x[7]` is one of them, and `x[ids]` many.

    Ids are labels from 0 to 2**64 - 1, not positions. Families are equal by name and type.
    """

    __slots__ = ("__weakref__", "name", "space")

    name: str
    space: Space

    def __new__(cls, name: str, type: Any) -> "Variables":
        if not isinstance(name, str) or not name:
            raise VariableTypeError(f"A family's name must be a non-empty string, not {name!r}.")
        family = object.__new__(cls)
        family.name, family.space = key = name, space_of(type)
        with _families_lock:
            return _families.setdefault(key, family)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variables, (self.name, self.type)

    @property
    def type(self) -> Any:
        return self.space.manifold or self.space

    def __repr__(self) -> str:
        return f"Variables({self.name!r}, {self.space})"

    def __iter__(self) -> Iterator["Keys"]:
        raise VariableTypeError(
            f"The family {self.name} has every id. graph.keys({self.name}) gives those in a graph."
        )

    def __getitem__(self, ids: Any) -> "Keys":
        if type(ids) is int and not ids >> 64:  # from 0 to _LARGEST_ID
            keys = _new(Keys)
            keys.family = self
            keys.label = ids
            keys._ids = None
            return keys
        if isinstance(ids, np.integer):
            return self[int(ids)]
        if isinstance(ids, slice | range):
            return Keys(self, self._range(ids))
        array = np.asarray(ids)
        require_unmasked(ids, f"The array of ids of {self.name}", array.ndim)
        if array.dtype.kind not in "iu" and not isinstance(ids, np.ndarray):
            array = np.array(ids, object)  # NumPy makes floats of small ids mixed with huge ones
        if array.size:
            whole = array.dtype.kind in "iu" or all(
                isinstance(item, int | np.integer) and not isinstance(item, bool)
                for item in array.flat
            )
            if not whole:
                raise VariableTypeError(f"Ids of {self.name} must be integers, not {ids!r:.60}.")
            self._check(array.min())
            self._check(array.max())
        return Keys(self, array.astype(np.uint64))

    def _check(self, label: Any) -> None:
        if not 0 <= label <= _LARGEST_ID:
            raise InvalidValueError(
                f"{self.name}[{label}]: ids are labels from 0 to 2**64 - 1, not positions."
            )

    def _range(self, span: "slice | range") -> Ids:
        if span.stop is None:
            raise InvalidValueError(f"A slice of {self.name} needs its end: ids are labels.")
        if isinstance(span, slice):
            self._check(span.stop and span.stop - 1)
            span = range(span.start or 0, span.stop, 1 if span.step is None else span.step)
        if span[MOST_VARIABLES:]:
            raise LimitError(f"A family holds at most {MOST_VARIABLES:,} variables.")
        if not span:
            return np.empty(0, np.uint64)
        self._check(span[0])
        self._check(span[-1])
        steps = np.arange(len(span), dtype=np.uint64)
        return (steps if span.step == 1 else steps * np.uint64(span.step % 2**64)) + span[0]


class Keys:
    """One variable of a family, or an array of them."""

    __slots__ = ("_ids", "family", "label")

    def __init__(self, family: Variables, ids: Ids) -> None:
        self.family = family
        self.label: int | None = None if ids.ndim else ids.item()  # the id, if it is just one
        self._ids: Ids | None = ids

    @property
    def ids(self) -> Ids:
        if self._ids is None:
            self._ids = np.array(self.label, np.uint64)
        return self._ids

    def labels(self) -> list[int]:
        """The ids as a flat list."""
        return self.ids.ravel().tolist() if self.label is None else [self.label]

    def __len__(self) -> int:
        return self.ids.size if self.ids.ndim == 0 else len(self.ids)

    def __getitem__(self, index: Any) -> "Keys":
        require_unmasked(index, "The index")
        return Keys(self.family, np.asarray(np.atleast_1d(self.ids)[index]))

    def __iter__(self) -> Iterator["Keys"]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Keys)
            and self.family == other.family
            and np.array_equal(self.ids, other.ids)
        )

    def __hash__(self) -> int:
        return hash((self.family, self.ids.tobytes()))

    def __repr__(self) -> str:
        """Runs of ids are shortened, as in x[0..499, 512]."""
        ids = self.ids.ravel()
        breaks = (ids[1:] - ids[:-1] != 1).nonzero()[0]
        firsts = ids[:1].tolist() + ids[breaks[:5] + 1].tolist()
        lasts = ids[breaks[:5]].tolist()
        runs = [
            str(first) if first == last else f"{first}..{last}"
            for first, last in zip(firsts[:5], lasts + ids[-1:].tolist(), strict=False)
        ]
        more = f", ... ({ids.size:,} in all)" if len(breaks) >= 5 else ""
        return f"{self.family.name}[{', '.join(runs)}{more}]"


def require_keys(keys: Any) -> Keys:
    if not isinstance(keys, Keys):
        raise VariableTypeError(f"Expected variables, such as x[3] or x[ids], not {keys!r:.60}.")
    return keys
