"""Lets `np.array([a, b])` and `np.max([a, b])` see the traced values in their lists.

NumPy dispatches on its arguments, but not on their elements, and `np.array` not at all. It would
make a plain object array, whose comparisons ask each element for its truth value. So while a
function is traced, the names that it looks up in `np` and `np.linalg` give wrappers. No entry of
those modules changes, and other threads and NumPy itself get the functions as they are.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np

from factree.autodiff.arrays import TracedScalar, traced
from factree.autodiff.expr import are_conditions

_MODULES = np, np.linalg
_CONSTRUCTORS = np.array, np.asarray, np.asanyarray
_DISPATCHERS = np.ufunc, type(np.sum)
_UNAFFECTED_PACKAGES = {"factree", "importlib", "numba", "numpy", "scipy"}

_lock = threading.Lock()
_tracing_threads: list[int] = []  # one entry for each trace in progress


def _holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_traced, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return any(isinstance(item, TracedScalar) for item in value.flat)
    return isinstance(value, TracedScalar)


def _as_traced(value: Any) -> Any:
    """One traced array if `value` has the shape of one, and otherwise its parts as such."""
    if not _holds_traced(value):
        return value
    if not isinstance(value, list | tuple):
        return traced(value)
    with contextlib.suppress(ValueError):  # parts of different shapes, as np.hstack takes
        array = np.array(value, object)
        if all(isinstance(item, TracedScalar | Real) for item in array.flat):
            return traced(array)
    return list(map(_as_traced, value))


def _promoted(array: Any, dtype: Any) -> Any:
    """With its conditions as numbers, if NumPy would have made a numeric array."""
    kinds = set(map(are_conditions, np.asarray(array, object).flat))
    is_numeric = False in kinds or (dtype is not None and np.dtype(dtype).kind in "iuf")
    return +array if is_numeric and True in kinds else array


class _Wrapper:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if not _holds_traced(args):
            return function(*args, **kwargs)
        if function in _CONSTRUCTORS:
            array = traced(function(args[0], **{**kwargs, "dtype": object}))
            return _promoted(array, args[1] if len(args) > 1 else kwargs.get("dtype"))
        if function is np.block:  # it gives the nesting of its lists a meaning
            return traced(function(*args, **kwargs))
        return traced(function(*map(_as_traced, args), **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return bool(self._function == getattr(other, "_function", other))

    def __hash__(self) -> int:
        return hash(self._function)


class _InterceptedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = ModuleType.__getattribute__(self, name)
        is_function = isinstance(value, _DISPATCHERS) or any(value is c for c in _CONSTRUCTORS)
        if not is_function or threading.get_ident() not in _tracing_threads:
            return value
        caller = sys._getframe(1)
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        # A module that is imported meanwhile would keep the wrapper.
        is_import = caller.f_code.co_name == "<module>"
        return value if is_import or package in _UNAFFECTED_PACKAGES else _Wrapper(value)


@contextlib.contextmanager
def intercept_numpy() -> Iterator[None]:
    with _lock:
        _tracing_threads.append(threading.get_ident())
        for module in _MODULES:
            if type(module) is ModuleType:
                module.__class__ = _InterceptedModule
    try:
        yield
    finally:
        with _lock:
            _tracing_threads.remove(threading.get_ident())
            for module in _MODULES:
                if type(module) is _InterceptedModule and not _tracing_threads:
                    module.__class__ = ModuleType  # type: ignore[assignment]
