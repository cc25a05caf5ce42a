"""Converts users' numbers to arrays, and checks their shapes."""

import itertools
import sys
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.arrays import traced
from factree.autodiff.expr import Expr
from factree.autodiff.scalars import unstack
from factree.errors import InvalidValueError, ShapeError, VariableTypeError

_SEQUENCES = list, tuple
_DOUBLE = np.dtype(np.float64)


def require_unmasked(value: Any, what: str, ndim: int = 0) -> None:
    """Refuse masked entries, since NumPy would drop the mask. `ndim` is the depth of a list."""
    if type(value) is np.ndarray:
        return
    # No array is masked until numpy.ma has been imported, which takes as long as a small solve.
    if isinstance(value, np.ndarray) and "numpy.ma" in sys.modules and np.ma.is_masked(value):
        place = ", ".join(map(str, np.argwhere(np.atleast_1d(np.ma.getmask(value)))[0]))
        raise InvalidValueError(
            f"{what} has a masked entry at index {place}. Leave out what is masked, from the "
            "other arguments too, or fill it in with .filled(value)."
        )
    rows = value if isinstance(value, _SEQUENCES) else ()
    for depth in range(1, ndim):
        if not {list, tuple, np.ndarray}.issuperset(map(type, rows)):
            for number, row in enumerate(rows):
                require_unmasked(row, f"{what}, in row {number},")
        if depth < ndim - 1:
            rows = list(itertools.chain.from_iterable(r for r in rows if isinstance(r, _SEQUENCES)))


def as_array(value: Any, what: str) -> NDArray[Any]:
    """A float64 copy of `value`, or a traced array if it holds traced values."""
    try:
        array = np.array(value, order="C")
    except ValueError:
        raise ShapeError(f"{what} has rows of different lengths.") from None
    require_unmasked(value, what, array.ndim)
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
    if type(value) in _SEQUENCES and len(value) == size:
        for number in value:
            if type(number) is not float:
                break
        else:
            return tuple(value)
    elif type(value) is np.ndarray and value.dtype is _DOUBLE and value.shape == (size,):
        return tuple(value.tolist())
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
