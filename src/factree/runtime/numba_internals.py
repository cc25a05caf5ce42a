"""Every use of an interface that Numba does not promise to keep.

No other file imports from `numba.core`. Check this one against each new release of Numba:
tests/runtime/test_numba_internals.py names whatever has gone or changed.
"""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Protocol

from numba import config, mviewbuf, types
from numba.core import caching, ccallback, cgutils, codegen, compiler, registry, serialize
from numba.core.typing import templates
from numpy.typing import NDArray

Function = Callable[..., Any]

host_cpu_features = codegen.get_host_cpu_features

# Helpers for writing LLVM code.
check_bounds = cgutils.do_boundscheck
declare_function = cgutils.get_or_insert_function
for_range = cgutils.for_range_slice
make_struct = cgutils.make_anonymous_struct
unpack_tuple = cgutils.unpack_tuple


def address_of_array(array: NDArray[Any]) -> int:
    """Its `ctypes.data`, several times quicker."""
    address: int = mviewbuf.memoryview_get_buffer(array, True)
    return address


def declare_builtin(builtin: Function, owner: type, signature_for: Function) -> None:
    """Let `builtin` take a first argument of the Numba type `owner`, given as `signature_for`."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            return signature_for(args[0]) if isinstance(args[0], owner) else None

    templates.infer_global(builtin)(Template)


class CodeStore(Protocol):
    """Where one function's machine code is kept, for each signature."""

    def load(self, signature: str) -> bytes | None: ...

    def store(self, signature: str, code: bytes) -> None: ...


class _Cache(caching.NullCache):  # type: ignore[misc]
    """Numba's cache interface over ours.

    Numba's own loads its whole compiler and SciPy before it reads a file, which takes longer than
    most solves, and it fails on a damaged file.
    """

    def __init__(self, store: CodeStore) -> None:
        self._store = store

    def load_overload(self, signature: Any, context: Any) -> Any:
        code = self._store.load(str(signature))
        return code and compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._store.store(str(signature), serialize.dumps(compiled._reduce()))


def _hashed_flags(flags: Any) -> str:
    return hashlib.sha256(flags.summary().encode()).hexdigest()[:16]


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    """Changes two of Numba's globals while it compiles, under Numba's lock.

    NUMBA_DISABLE_JIT is for debugging the user's own functions: kernels cannot run as Python.
    Numba puts its flags in each symbol, compressed by zlib. That aborts the process if a library
    with its own copy of zlib, such as pycolmap, was loaded first, so the flags are hashed instead.
    """

    def compile_extra(self, function: Function) -> Any:
        was_disabled = config.DISABLE_JIT
        compressed_flags = compiler.Flags.get_mangle_string
        config.DISABLE_JIT = 0
        compiler.Flags.get_mangle_string = _hashed_flags
        try:
            return super().compile_extra(function)
        finally:
            config.DISABLE_JIT = was_disabled
            compiler.Flags.get_mangle_string = compressed_flags


class _LinkOnlyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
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
    def compile_extra(self, function: Function) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def _dispatcher(function: Function, options: Mapping[str, Any], pipeline: type[_Compiler]) -> Any:
    """What `numba.njit` returns, unless NUMBA_DISABLE_JIT is set."""
    all_options = {"nopython": True, "boundscheck": None, "no_cfunc_wrapper": True, **options}
    return registry.CPUDispatcher(function, targetoptions=all_options, pipeline_class=pipeline)


def compile_for_python(function: Function, options: Mapping[str, Any], store: CodeStore) -> Any:
    dispatcher = _dispatcher(function, options, _Compiler)
    dispatcher._cache = _Cache(store)
    return dispatcher


def compile_for_kernels(function: Function, options: Mapping[str, Any]) -> Any:
    dispatcher = _dispatcher(function, {**options, "no_cpython_wrapper": True}, _SubroutineCompiler)
    template_for = dispatcher.get_call_template

    def with_wide_integers(args: Any, keywords: Any) -> Any:
        # Otherwise each width, and each literal, of an integer argument is compiled apart.
        wide = (types.int64 if isinstance(arg, types.Integer) else arg for arg in args)
        return template_for(tuple(wide), keywords)

    dispatcher.get_call_template = with_wide_integers
    return dispatcher


def compile_for_c(function: Function, options: Mapping[str, Any], store: CodeStore) -> Any:
    """A callback of three integers, with an `address`."""
    signature = (types.int64,) * 3, types.void
    callback: Any = ccallback.CFunc(function, signature, {}, dict(options), _Compiler)
    callback._cache = _Cache(store)
    callback.compile()
    return callback


def sole_entry_point(dispatcher: Any) -> Function | None:
    """The function that skips the dispatch on types, if only one signature has been compiled."""
    first, *others = dispatcher.overloads.values()
    return None if others else first.entry_point
