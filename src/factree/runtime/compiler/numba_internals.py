"""The only file that imports `numba.core`, or touches a private attribute of Numba's objects.

The other files use the contexts and the base class that it hands out. The names that they all rely
on are in `tests/runtime/numba_interfaces.txt`, which a test compares with the installed Numba.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite.ir import Ret
from numba import config
from numba.core import (
    bytecode,
    callconv,
    cgutils,
    compiler,
    compiler_lock,
    cpu,
    fastmathpass,
    funcdesc,
    interpreter,
    ir,
    lowering,
    registry,
    ssa,
    targetconfig,
    typed_passes,
    typeinfer,
)

__all__ = ["cgutils", "ir"]

_FAST_MATH = cpu.FastMathOptions({"contract"})  # fused multiply-add, with NaN checks kept


class TypedFunction(NamedTuple):
    ir: Any
    variable_types: Any
    return_type: Any
    call_types: Any


@functools.cache
def target_context() -> Any:
    shared = registry.cpu_target.target_context
    shared.refresh()
    error_model = callconv.create_error_model("numpy", shared)
    return shared.subtarget(fastmath=_FAST_MATH, error_model=error_model)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Changes two of Numba's globals, under its lock, for the builtins that it compiles itself.

    NUMBA_DISABLE_JIT is for debugging the user's own functions: kernels cannot run as Python.
    Numba puts its flags in each symbol, compressed by zlib. That aborts the process if a library
    with its own copy of zlib, such as pycolmap, was loaded first, so the flags are hashed instead.
    """
    flags = compiler.Flags()
    flags.nrt = False
    flags.error_model = "numpy"
    with compiler_lock.global_compiler_lock, targetconfig.ConfigStack().enter(flags):
        was_disabled = config.DISABLE_JIT
        compressed_flags = compiler.Flags.get_mangle_string
        config.DISABLE_JIT = 0
        compiler.Flags.get_mangle_string = _hashed_flags
        try:
            yield
        finally:
            config.DISABLE_JIT = was_disabled
            compiler.Flags.get_mangle_string = compressed_flags


def _hashed_flags(flags: Any) -> str:
    return hashlib.sha256(flags.summary().encode()).hexdigest()[:16]


def read_bytecode(function: Any) -> Any:
    identity = bytecode.FunctionIdentity.from_function(function)
    return interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))


def definitions(func_ir: Any, variable: Any) -> Any:
    return func_ir._definitions[variable.name]


def operand_of(expression: Any) -> Any:
    return expression._kws.get("value")


def with_types(context: Any, func_ir: Any, args: Any) -> TypedFunction:
    func_ir = ssa.reconstruct_ssa(func_ir)
    warnings = SimpleNamespace(catch_warnings=lambda **_: contextlib.nullcontext())
    inferer = typeinfer.TypeInferer(context, func_ir, warnings)
    for index, (name, kind) in enumerate(zip(func_ir.arg_names, args, strict=True)):
        inferer.seed_argument(name, index, kind)
    inferer.build_constraint()
    inferer.propagate()
    variable_types, return_type, call_types = inferer.unify()
    func_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(func_ir)
    return TypedFunction(func_ir, variable_types, return_type, call_types)


def describe(typed: TypedFunction, symbol: str, is_inline: bool) -> Any:
    return funcdesc.PythonFunctionDescriptor.from_specialized_function(
        *typed, mangler=lambda *_, **__: symbol, inline=is_inline, noalias=False, abi_tags=()
    )


def empty_module(name: str) -> Any:
    return target_context().codegen()._create_empty_module(name)


def module_of(library: Any) -> Any:
    return library._get_module_for_linking()


class Lower(lowering.Lower):
    """Numba's lowering. A subclass decides how a variable is loaded and converted."""

    def load(self, variable: Any, kind: Any) -> Any:
        raise NotImplementedError

    def _cast_var(self, variable: Any, kind: Any) -> Any:
        is_starred = not isinstance(variable, ir.Var)
        return super()._cast_var(variable, kind) if is_starred else self.load(variable, kind)

    def storevar(self, value: Any, name: str, argidx: Any = None) -> None:
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def write_function(self) -> None:
        self.lower_normal_function(self.fndesc)
        fastmathpass.rewrite_module(self.module, _FAST_MATH)


def is_failure(block: Any) -> bool:
    """Numba's functions return a status, and their result through a pointer."""
    last = block.terminator
    return isinstance(last, Ret) and last.return_value is not callconv.RETCODE_OK
