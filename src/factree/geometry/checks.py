"""The door through which users' numbers come in."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.trace.arrays import traced
from factree.trace.expr import Expr
from factree.trace.scalars import unstack

_SEQUENCES = list, tuple


def as_array(value: Any, what: str) -> NDArray[Any]:
    """A float64 copy of `value`, or a traced array if it holds traced values."""
    try:
        array = np.array(value, order="C")
    except ValueError:
        raise ShapeError(f"{what} has rows of different lengths.") from None
    if array.dtype.kind in "fiub":
        return array.astype(np.float64, copy=False)
    if array.dtype == object and all(isinstance(item, Expr | Real) for item in array.flat):
        if any(isinstance(item, Expr) for item in array.flat):
            return traced(array) if array.ndim else array
        return array.astype(np.float64)
    found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
    raise VariableTypeError(f"{what} must be real numbers, not {found}.")


def shaped(value: Any, tail: tuple[int, ...], what: str) -> NDArray[Any]:
    """`as_array`, where the last axes must be `tail`."""
    array = as_array(value, what)
    if array.shape[array.ndim - len(tail) :] != tail:
        axes = ", ".join(map(str, tail))
        raise ShapeError(f"{what} must have shape (..., {axes}), not {array.shape}.")
    return array


def components(value: Any, size: int, what: str) -> tuple[Any, ...]:
    """The entries along the last axis of `value`, which must have that size."""
    numbers = value.tolist() if type(value) is np.ndarray and value.shape == (size,) else value
    if type(numbers) in _SEQUENCES and len(numbers) == size:
        for number in numbers:
            if type(number) is not float:
                break
        else:
            return tuple(numbers)
    return unstack(shaped(value, (size,), what))


def scalar(value: Any, what: str) -> Any:
    """A float, a traced value, or an array of floats."""
    array = as_array(value, what)
    return array if array.ndim else array.item()


def require(
    holds: Any, what: str, complaint: str, error: type[Exception] = InvalidValueError
) -> None:
    """Refuse numbers for which `holds` is false, naming the first. Traced values pass."""
    if holds is True or isinstance(holds, Expr) or np.all(holds):
        return
    place = f" at index {', '.join(map(str, np.argwhere(~holds)[0]))}" if np.ndim(holds) else ""
    raise error(f"{what}{place} {complaint}.")
