"""The functions of the C library that kernels call. `machine_code.py` finds them."""

from typing import Any

from factree.runtime.simd import NOTHING, REAL, Code, intrinsic


@intrinsic(NOTHING)
def yield_core(code: Code) -> None:
    """Let another thread have this core, if one is waiting."""
    code.call("factree_yield")


@intrinsic(REAL)
def parse_double(code: Code, text: Any) -> Any:
    """The number in a span of bytes that ends in a zero byte."""
    return code.call("factree_atof", code.builder.extract_value(text, 0), returns_double=True)
