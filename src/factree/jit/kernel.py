"""The decorators for compiled functions. Every Numba option is set here.

Compiled code neither allocates nor counts references: callers pass in all storage.
"""

import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, serialize

from factree.jit import cache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract"},  # fused multiply-add, with NaN checks kept
    "no_cfunc_wrapper": True,
}


@functools.cache
def _explain_the_wait() -> None:
    kept = "They are kept for later runs." if cache.folder() else "No cache folder is writable."
    logging.getLogger("factree").warning(
        "factree is compiling its kernels for this machine, which takes some seconds. %s", kept
    )


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """Numba's cache interface over ours.

    Numba's own loads its whole compiler and SciPy before it reads a file, which takes longer than
    most solves, and it fails on a damaged file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"

    def _entry(self, signature: Any) -> str:
        digest = hashlib.sha256(f"{sys.implementation.cache_tag} {signature}".encode())
        return f"{self._name}-{digest.hexdigest()[:16]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = cache.load(self._entry(signature))
        if stored is None:
            _explain_the_wait()
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        cache.store(self._entry(signature), serialize.dumps(compiled._reduce()))


def kernel(function: F) -> F:
    """Compile a function that Python calls. It is cached, and runs without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def subroutine(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: F) -> F:
    """Compile a function into each kernel that calls it, so that constant arguments fold."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
