"""NumPy's dispatch on traced values. A traced vector is an object array of traced scalars."""

from collections.abc import Callable
from typing import Any

import numpy as np

from factree.errors import TraceError

# What stands in for NumPy's own: a function of scalars for each ufunc's name, and a function of
# object arrays for some other functions. `ufuncs.register` fills them.
UFUNCS: dict[str, Callable[..., Any]] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


class TracedScalar:
    """The base of `Expr`, through which NumPy's functions reach it."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return apply_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # On a plain object array, np.sin calls each element's method `sin`.
        ufunc = getattr(np, name, None)
        if not isinstance(ufunc, np.ufunc):
            raise AttributeError(f"a traced scalar has no attribute {name!r}")
        return lambda *others: ufunc(self, *others)


class TracedArray(np.ndarray[Any, np.dtype[np.object_]]):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return apply_function(function, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return traced(super().__getitem__(index))


def traced(value: Any) -> Any:
    """An object array as a `TracedArray`, or as its element if it has no axes."""
    if not isinstance(value, np.ndarray) or value.dtype != object:
        return value
    return value.view(TracedArray) if value.ndim else value.item()


def is_traced(value: Any) -> bool:
    return isinstance(value, TracedScalar) or (
        isinstance(value, np.ndarray) and value.dtype == object
    )


def _plain(value: Any) -> Any:
    """`value` in a form that NumPy treats as ordinary objects."""
    if isinstance(value, list | tuple):
        return type(value)(_plain(item) for item in value)
    return np.asarray(value, object) if isinstance(value, TracedScalar | TracedArray) else value


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    (target,) = options.pop("out", (None,))
    if ufunc is np.matmul:
        result = np.matmul(*_plain(inputs))
    elif ufunc.__name__ in UFUNCS:
        elementwise = np.frompyfunc(UFUNCS[ufunc.__name__], ufunc.nin, 1)
        options.pop("dtype", None)
        if method == "reduce" and options.get("axis", 0) is None:
            inputs = [inputs[0].ravel()]
            options = {**options, "axis": 0}
        result = getattr(elementwise, method)(*_plain(inputs), **options)
    else:
        raise TraceError(f"np.{ufunc.__name__} cannot be traced.")
    if target is None:
        return traced(result)
    target[...] = result
    return target


_NEED_LAPACK = {"cholesky", "det", "eig", "eigh", "inv", "lstsq", "pinv", "qr", "solve", "svd"}


def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in FUNCTIONS:
        return traced(FUNCTIONS[function](*_plain(args), **kwargs))
    # NumPy's own implementation, which reaches traced values through the ufuncs above.
    args = [
        np.asarray(a, object).view(TracedArray) if isinstance(a, TracedScalar) else a for a in args
    ]
    if function.__module__ == "numpy.linalg" and function.__name__ in _NEED_LAPACK:
        raise TraceError(f"np.linalg.{function.__name__} cannot be traced. Write out its formula.")
    return traced(function._implementation(*args, **kwargs))
