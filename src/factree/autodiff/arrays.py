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

    # NumPy's own versions of these methods bypass its dispatch.
    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        raise _refusal(np.argmax)

    def argmin(self, *args: Any, **kwargs: Any) -> Any:
        raise _refusal(np.argmin)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        raise _refusal(np.argsort)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if np.dtype(dtype) == np.float64:
            return np.positive(self)
        if np.dtype(dtype) == np.int64:
            return np.trunc(self)
        if np.dtype(dtype) == np.bool_:
            return self != 0
        return super().astype(dtype, *args, **kwargs)

    def round(self, *args: Any, **kwargs: Any) -> Any:
        return np.round(self, *args, **kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)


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


_NO_INDEX = "An index cannot be traced: choose the value itself with np.max, np.min or ft.where."
_NO_MASK = "The size of its result would depend on the values. Keep every entry, and use ft.where."
_NO_DECOMPOSITION = (
    "Use np.linalg.solve, inv, cholesky or det, or decompose data before you pass it in."
)
_CURES = {
    **dict.fromkeys(["argmax", "argmin", "argsort", "digitize", "searchsorted"], _NO_INDEX),
    **dict.fromkeys(["argwhere", "compress", "extract", "nonzero", "unique"], _NO_MASK),
    **dict.fromkeys(["eig", "eigh", "eigvals", "eigvalsh", "qr", "svd"], _NO_DECOMPOSITION),
    **dict.fromkeys(["lstsq", "pinv"], "Solve the normal equations with np.linalg.solve."),
    **dict.fromkeys(["divmod", "modf"], "Use // and %."),
    "piecewise": "Use np.select or ft.where.",
}


def _refusal(function: Any) -> TraceError:
    name = function.__name__
    module = getattr(function, "__module__", None)
    prefix = f"{module.replace('numpy', 'np', 1)}." if module else ""
    cure = _CURES.get(name, "Write out its formula, with ft.where for any choice between values.")
    return TraceError(f"{prefix}{name} cannot be traced. {cure}")


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    target, *_ = options.pop("out", (None,))
    if ufunc.signature and method == "__call__":  # matrix products need only + and *
        result = ufunc(*_plain(inputs), **options)
    elif ufunc.__name__ in UFUNCS:
        # An identity of None lets it reduce several axes at once.
        elementwise = np.frompyfunc(UFUNCS[ufunc.__name__], ufunc.nin, 1, identity=None)
        is_cast = options.pop("dtype", None) not in (None, bool)
        if ufunc in (np.add, np.multiply) and (is_cast or method != "__call__"):
            count = np.frompyfunc(UFUNCS["positive"], 1, 1)  # these count conditions
            inputs = np.asarray(count(_plain(inputs[0])), object), *inputs[1:]
        if method == "reduce" and ufunc.identity is not None:
            options.setdefault("initial", ufunc.identity)
        if method == "__call__" and "where" in options:
            if target is None:
                raise TraceError(f"np.{ufunc.__name__} needs out= with where=. Use ft.where.")
            mask = options.pop("where")
            result = np.where(mask, traced(elementwise(*_plain(inputs), **options)), target)
        else:
            result = getattr(elementwise, method)(*_plain(inputs), **options)
    else:
        raise _refusal(ufunc)
    if target is None:
        return traced(result)
    target[...] = result
    return target


def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in FUNCTIONS:
        own = FUNCTIONS[function]
        try:
            return traced(own(*_plain(args), **kwargs))
        except TraceError:
            raise
        except TypeError as error:
            raise TraceError(
                f"np.{function.__name__} cannot be traced with these arguments: {error}."
            ) from error
    return numpy_implementation(function, args, kwargs)


def numpy_implementation(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy's own, which reaches traced values through the ufuncs above."""
    args = [
        np.asarray(a, object).view(TracedArray) if isinstance(a, TracedScalar) else a for a in args
    ]
    try:
        result = function._implementation(*args, **kwargs)
    except (TraceError, TypeError, AttributeError, NotImplementedError) as error:
        raise _refusal(function) from error
    except ValueError as error:
        if isinstance(error.__cause__, TraceError):  # NumPy wraps what a conversion raises
            raise _refusal(function) from error
        raise
    return type(result)(map(traced, result)) if type(result) in (list, tuple) else traced(result)
