"""The decorators for compiled functions. Every Numba option is set here.

Compiled code neither allocates nor counts references: callers pass in all storage.
"""

import functools
import hashlib
import logging
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from numba.core import caching, ccallback, codegen, compiler, config, registry, serialize, types

from factree.runtime import cache, host

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract"},  # fused multiply-add, with NaN checks kept
    "no_cfunc_wrapper": True,
}


@functools.cache
def _explain_the_wait() -> None:
    kept = (
        "They are kept for later runs." if cache.is_writable() else "No cache folder is writable."
    )
    logging.getLogger("factree").warning(
        "factree is compiling its kernels for this machine, which takes some seconds. %s", kept
    )


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """Numba's cache interface over ours.

    Numba's own loads its whole compiler and SciPy before it reads a file, which takes longer than
    most solves, and it fails on a damaged file.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        self._name = f"{function.__module__}.{function.__name__}"

    def _entry(self, signature: Any) -> str:
        digest = hashlib.sha256(cache.source_digest(self._module) + str(signature).encode())
        return f"{self._name}-{digest.hexdigest()[:16]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = cache.load(self._entry(signature))
        if stored is None:
            _explain_the_wait()
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        cache.store(self._entry(signature), serialize.dumps(compiled._reduce()))


def _hashed_flags(flags: Any) -> str:
    return hashlib.sha256(flags.summary().encode()).hexdigest()[:16]


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    """Changes two of Numba's globals while it compiles, under Numba's lock.

    NUMBA_DISABLE_JIT is for debugging the user's own functions: kernels cannot run as Python.
    Numba puts its flags in each symbol, compressed by zlib. That aborts the process if a library
    with its own copy of zlib, such as pycolmap, was loaded first, so the flags are hashed instead.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        was_disabled = config.DISABLE_JIT
        compressed_flags = compiler.Flags.get_mangle_string
        config.DISABLE_JIT = 0
        compiler.Flags.get_mangle_string = _hashed_flags
        try:
            return super().compile_extra(function)
        finally:
            config.DISABLE_JIT = was_disabled
            compiler.Flags.get_mangle_string = compressed_flags


def _dispatcher(function: Callable[..., Any], pipeline: type[_Compiler], **options: bool) -> Any:
    """What `numba.njit` returns, unless NUMBA_DISABLE_JIT is set."""
    all_options = {"nopython": True, "boundscheck": None, **_OPTIONS, **options}
    return registry.CPUDispatcher(function, targetoptions=all_options, pipeline_class=pipeline)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It is cached, and runs without the GIL."""
    dispatcher = _dispatcher(function, _Compiler, nogil=True)
    dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def direct(compiled: F) -> F:
    """A kernel whose arguments always have the same types, which only the first call looks at.

    That saves microseconds a call where they hold named tuples. Checking bounds checks this too.
    """
    dispatcher: Any = compiled
    entry: Any = None

    @functools.wraps(dispatcher.py_func)
    def call(*args: Any) -> Any:
        nonlocal entry
        if entry is not None:
            return entry(*args)
        result = dispatcher(*args)
        (overload,) = dispatcher.overloads.values()
        entry = None if host.CHECK_BOUNDS else overload.entry_point
        return result

    return cast(F, call)


def addressable(function: Callable[[int, int, int], None]) -> Callable[[], int]:
    """Compile a function of three integers with C's convention. Call the result for its address."""

    @functools.cache
    def compiled() -> Any:
        signature = (types.int64,) * 3, types.void
        callback: Any = ccallback.CFunc(
            function, signature, {}, {**_OPTIONS, "no_cfunc_wrapper": False}, _Compiler
        )
        callback._cache = _KernelCache(function)
        callback.compile()
        return callback

    return lambda: int(compiled().address)


class _LinkedOnly(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A subroutine's module, of which each kernel links in and optimises a copy.

    Numba would also optimise this one and make machine code of it, which nothing ever calls.
    """

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _SubroutineCompiler(_Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _LinkedOnly(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def _for_kernels(function: F, *, forceinline: bool) -> F:
    dispatcher = _dispatcher(
        function, _SubroutineCompiler, forceinline=forceinline, no_cpython_wrapper=True
    )
    template_for = dispatcher.get_call_template

    def with_wide_integers(args: Any, keywords: Any) -> Any:
        # Otherwise each width, and each literal, of an integer argument is compiled apart.
        wide = (types.int64 if isinstance(arg, types.Integer) else arg for arg in args)
        return template_for(tuple(wide), keywords)

    dispatcher.get_call_template = with_wide_integers
    return cast(F, dispatcher)


def subroutine(function: F) -> F:
    """Compile a function that only kernels call. Its integer arguments become int64."""
    return _for_kernels(function, forceinline=False)


def inline(function: F) -> F:
    """A subroutine that is compiled into each caller, so that constant arguments fold."""
    return _for_kernels(function, forceinline=True)
