"""A hash of all that a kernel's machine code depends on: its code, and whatever that names.

It is taken from the objects in memory, not from files. So comments, and the other functions of a
module, may change and leave it the same, and a constant counts wherever it was defined.
"""

import enum
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from factree.runtime.callees import Intrinsic, Subroutine
from factree.runtime.signature import Array, Scalar

_PLAIN = int, float, str, bytes, type(None), np.generic, enum.Enum, Scalar, Array, type(...), slice


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    return top in ("numpy", "llvmlite") or top in sys.stdlib_module_names


def constant_text(value: Any) -> str | None:
    """Text that determines a constant. None for other values, which the compiler refuses."""
    if isinstance(value, _PLAIN):
        return f"{type(value).__name__}:{value!r}"
    if isinstance(value, tuple | frozenset):
        members = list(map(constant_text, value))
        if None in members:
            return None
        ordered = members if isinstance(value, tuple) else sorted(map(str, members))
        return f"{getattr(value, '_fields', '')}{ordered}"
    if isinstance(value, CodeType):
        names = value.co_argcount, value.co_varnames, value.co_names, value.co_freevars
        return f"{value.co_code.hex()} {names} {constant_text(value.co_consts)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype.descr} {value.shape} {value.tobytes().hex()}"
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, np.ufunc):
        return value.__name__
    if isinstance(value, type) and hasattr(value, "_fields"):
        return f"{value.__qualname__}{value._fields} {getattr(value, '_field_defaults', '')}"
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        # The source of simd.py goes into the name of the cache's folder.
        module = value.__module__ or ""
        if _is_library(module) or module == "factree.runtime.simd":
            return f"{module}.{value.__qualname__}"
    return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _named(namespace: dict[str, Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """What the names could mean, there and in the modules among them.

    Python lists globals and attributes together, so this is more than the code uses.
    """
    for name in filter(namespace.__contains__, names):
        value = namespace[name]
        yield name, value
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield from _named(vars(value), [other for other in names if other != name])


@functools.cache
def _describe(node: Any) -> tuple[str, list[Any]]:
    """Of a callee, or of a function that an intrinsic calls: its text, and the others it names."""
    function = getattr(node, "py_func", node)
    code = function.__code__
    role = getattr(node, "is_inline", None), getattr(node, "returns", None)
    parts = [f"{role}", constant_text(code)]
    values = [
        *enumerate(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).items(),
        *enumerate(cell.cell_contents for cell in function.__closure__ or ()),
        *_named(function.__globals__, list(_names_in(code))),
    ]
    runs_in_python = not isinstance(node, Subroutine)
    named = []
    for name, value in values:
        if (text := constant_text(value)) is not None:
            parts.append(f"{name}={text}")
        elif isinstance(value, FunctionType if runs_in_python else Subroutine | Intrinsic):
            parts.append(f"{name}()")
            named.append(value)
        elif runs_in_python and not isinstance(value, Subroutine | Intrinsic):
            raise TypeError(f"{function.__name__} uses {name}, whose changes the cache would miss.")
    return hashlib.sha256(repr(parts).encode()).hexdigest(), named


def of_kernel(kernel: Subroutine) -> str:
    numbers = {kernel: 0}
    reached = [kernel]
    parts = []
    for node in reached:
        text, named = _describe(node)
        for other in named:
            if other not in numbers:
                numbers[other] = len(reached)
                reached.append(other)
        parts.append(f"{text}{[numbers[other] for other in named]}")
    return "".join(parts)
