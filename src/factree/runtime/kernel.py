"""The decorators for compiled functions.

Compiled code neither allocates nor counts references: callers pass in all storage.
"""

import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from factree.runtime import cache, host, numba_internals

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract"},  # fused multiply-add, with NaN checks kept
}


@functools.cache
def _explain_the_wait() -> None:
    kept = (
        "They are kept for later runs." if cache.is_writable() else "No cache folder is writable."
    )
    logging.getLogger("factree").warning(
        "factree is compiling its kernels for this machine, which takes some seconds. %s", kept
    )


class _CachedCode:
    """A function's entries in the cache: one for each signature and state of its source."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        self._name = f"{function.__module__}.{function.__name__}"

    def _entry(self, signature: str) -> str:
        digest = hashlib.sha256(cache.source_digest(self._module) + signature.encode())
        return f"{self._name}-{digest.hexdigest()[:16]}"

    def load(self, signature: str) -> bytes | None:
        code = cache.load(self._entry(signature))
        if code is None:
            _explain_the_wait()
        return code

    def store(self, signature: str, code: bytes) -> None:
        cache.store(self._entry(signature), code)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It is cached, and runs without the GIL."""
    options = _OPTIONS | {"nogil": True}
    return cast(F, numba_internals.compile_for_python(function, options, _CachedCode(function)))


def direct(compiled: F) -> F:
    """A kernel whose arguments always have the same types, which only the first call looks at.

    That saves microseconds a call where they hold named tuples. With bounds checks on, every call
    looks at the types, and a change is an error.
    """
    dispatcher: Any = compiled
    entry: Any = None

    @functools.wraps(dispatcher.py_func)
    def call(*args: Any) -> Any:
        nonlocal entry
        if entry is not None:
            return entry(*args)
        result = dispatcher(*args)
        sole = numba_internals.sole_entry_point(dispatcher)
        if sole is None:
            raise TypeError(f"The types of the arguments of {call.__name__} must not vary.")
        entry = None if host.CHECK_BOUNDS else sole
        return result

    return cast(F, call)


def addressable(function: Callable[[int, int, int], None]) -> Callable[[], int]:
    """Compile a function of three integers with C's convention. Call the result for its address."""

    @functools.cache
    def compiled() -> Any:
        return numba_internals.compile_for_c(function, _OPTIONS, _CachedCode(function))

    return lambda: int(compiled().address)


def subroutine(function: F) -> F:
    """Compile a function that only kernels call. Its integer arguments become int64."""
    return cast(F, numba_internals.compile_for_kernels(function, _OPTIONS | {"forceinline": False}))


def inline(function: F) -> F:
    """A subroutine that is compiled into each caller, so that constant arguments fold."""
    return cast(F, numba_internals.compile_for_kernels(function, _OPTIONS | {"forceinline": True}))
