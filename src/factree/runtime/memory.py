"""Raw memory in kernels: spans at an address, and room on the stack."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from factree.runtime.signature import Array
from factree.runtime.simd import INTEGER, NOTHING, Code, intrinsic

_word_at = ctypes.c_size_t.from_address
_DATA = object.__basicsize__  # the first field of an array


def address_of_array(array: NDArray[Any]) -> int:
    """For Python: its `ctypes.data`, several times quicker."""
    return _word_at(id(array) + _DATA).value


def _span_at(dtype: Any) -> Callable[..., Any]:
    is_real = dtype is np.float64
    bits = 8 * np.dtype(dtype).itemsize

    def span(code: Code, address: Any, length: Any) -> Any:
        element = ir.DoubleType() if is_real else ir.IntType(bits)
        return code.span(code.builder.inttoptr(address, element.as_pointer()), length)

    return intrinsic(Array(np.dtype(dtype)))(span)


doubles_at = _span_at(np.float64)
words_at = _span_at(np.int64)
indices_at = _span_at(np.int32)


@intrinsic(INTEGER)
def address_of_span(code: Code, span: Any) -> Any:
    return code.builder.ptrtoint(code.builder.extract_value(span, 0), ir.IntType(64))


@intrinsic(INTEGER)
def stack_words(code: Code, count: Any) -> Any:
    """The address of room for `count` 64-bit words, which lasts until the function returns."""
    return code.builder.ptrtoint(code.builder.alloca(ir.IntType(64), count), count.type)


@intrinsic(NOTHING)
def prefetch(code: Code, span: Any, at: Any) -> None:
    """Ask for a cache line, which need not be inside the span."""
    builder = code.builder
    flag = ir.IntType(32)
    pointer = builder.gep(builder.extract_value(span, 0), [at])
    address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    code.call("llvm.prefetch.p0", address, flag(0), flag(3), flag(1))
