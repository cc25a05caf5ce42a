"""Lower and upper bounds on the numbers of scalars and vectors."""

from typing import Any, NamedTuple

import numpy as np

from factree.core.variables import Keys
from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.geometry.checks import as_array
from factree.runtime.arrays import Floats


class Bounds(NamedTuple):
    """Two arrays of one shape, which are infinite where there is no bound."""

    lower: Floats
    upper: Floats

    @classmethod
    def none(cls, *shape: int) -> "Bounds":
        return cls(np.full(shape, -np.inf), np.full(shape, np.inf))

    def resized(self, count: int) -> "Bounds":
        """A copy with `count` rows, of which any new ones have no bound."""
        resized = Bounds.none(count, self.lower.shape[1])
        resized.lower[: len(self.lower)] = self.lower[:count]
        resized.upper[: len(self.upper)] = self.upper[:count]
        return resized

    def clip(self, values: Floats) -> Floats:
        return np.minimum(np.maximum(values, self.lower), self.upper)

    def is_finite(self) -> Any:
        return np.isfinite(self.lower) | np.isfinite(self.upper)


def _checked_side(keys: Keys, given: Any, name: str) -> Floats:
    size = keys.family.space.size
    numbers = as_array(given, f"The {name} bound of {keys}")
    shape = (*keys.ids.shape, size)
    if size == 1 and numbers.shape == keys.ids.shape:
        numbers = numbers[..., np.newaxis]
    try:
        numbers = np.broadcast_to(numbers, shape)
    except ValueError:
        raise ShapeError(
            f"The {name} bound of {keys} has shape {numbers.shape}. Give one number, one "
            f"{keys.family.space} for all, or one for each."
        ) from None
    return numbers.reshape(-1, size)


def changed_bounds(keys: Keys, before: Bounds, lower: Any, upper: Any) -> Bounds:
    """A row for each variable. A side that is None stays as it was."""
    if keys.family.space.manifold is not None:
        raise VariableTypeError(
            f"Only scalars and vectors take bounds, and {keys.family.name} is {keys.family.space}. "
            'Add a factor with constraint="<=" or ">=".'
        )
    if lower is None and upper is None:
        raise InvalidValueError(f"Give {keys} lower=, upper= or both. Infinity lifts a bound.")
    after = Bounds(
        before.lower if lower is None else _checked_side(keys, lower, "lower"),
        before.upper if upper is None else _checked_side(keys, upper, "upper"),
    )
    has_room = (after.lower <= after.upper) & (after.lower < np.inf) & (after.upper > -np.inf)
    if not has_room.all():
        row = has_room.all(axis=1).argmin()
        raise InvalidValueError(
            f"No value of {keys.family[keys.ids.ravel()[row]]} lies between the lower bound "
            f"{after.lower[row].tolist()} and the upper bound {after.upper[row].tolist()}."
        )
    return after
