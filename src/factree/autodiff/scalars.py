"""Scalar functions that take floats, NumPy arrays and traced values alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.arrays import is_traced, traced

are_floats = frozenset([float]).issuperset
"""Whether some types are all exactly `float`."""


def _quick_on_floats(single: Callable[..., float], ufunc: np.ufunc) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        if type(x) is float:
            try:
                return single(x)
            except (ValueError, OverflowError):
                pass  # NumPy gives NaN or infinity, as it would in an array
        return ufunc(x)

    return function


sqrt = _quick_on_floats(math.sqrt, np.sqrt)
sin = _quick_on_floats(math.sin, np.sin)
cos = _quick_on_floats(math.cos, np.cos)
exp = _quick_on_floats(math.exp, np.exp)
expm1 = _quick_on_floats(math.expm1, np.expm1)
log = _quick_on_floats(math.log, np.log)
rint = _quick_on_floats(lambda x: float(round(x)), np.rint)


def atan2(y: Any, x: Any) -> Any:
    return math.atan2(y, x) if type(y) is float and type(x) is float else np.arctan2(y, x)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where `condition` holds, and `otherwise` elsewhere: the `if` of a residual.

    Both sides are computed. NaN on the side not taken reaches neither value nor derivative.
    """
    if type(condition) is bool:
        return chosen if condition else otherwise
    sides = (traced(np.asarray(s)) if isinstance(s, list | tuple | np.ndarray) else s
             for s in (chosen, otherwise))  # fmt: skip
    return np.where(condition, *sides)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The sum of coefficients[k] * x**k."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def stack(components: Sequence[Any]) -> NDArray[Any]:
    """Scalars, or arrays that broadcast together, joined along a new last axis."""
    if are_floats(map(type, components)):
        return np.array(components)
    if any(map(is_traced, components)):
        vector: NDArray[Any] = traced(np.array(components, object))
        return vector
    shapes = {getattr(component, "shape", ()) for component in components}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    stacked = np.empty((*shape, len(components)))
    for index, component in enumerate(components):
        stacked[..., index] = component
    return stacked


def unstack(array: NDArray[Any]) -> tuple[Any, ...]:
    """The inverse of `stack`. One vector gives Python floats, on which arithmetic is quickest."""
    if array.ndim == 1:
        return tuple(array.tolist())
    return tuple([array[..., index] for index in range(array.shape[-1])])
