"""The functions of the C library that kernels call."""

import ctypes
import sys
from typing import Any

import llvmlite.binding as llvm

from factree.runtime.simd import NOTHING, REAL, Code, intrinsic

if sys.platform == "win32":
    _SYMBOLS = {"yield": ctypes.windll.kernel32.SwitchToThread, "atof": ctypes.cdll.ucrtbase.atof}
else:
    _SYMBOLS = {"yield": ctypes.CDLL(None).sched_yield, "atof": ctypes.CDLL(None).atof}
for _name, _function in _SYMBOLS.items():
    llvm.add_symbol(f"factree_{_name}", ctypes.cast(_function, ctypes.c_void_p).value)


@intrinsic(NOTHING)
def yield_core(code: Code) -> None:
    """Let another thread have this core, if one is waiting."""
    code.call("factree_yield")


@intrinsic(REAL)
def parse_double(code: Code, text: Any) -> Any:
    """The number in a span of bytes that ends in a zero byte."""
    return code.call("factree_atof", code.builder.extract_value(text, 0), returns_double=True)
