"""Raw memory in kernels: spans at an address, and room on the stack."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from factree.runtime.numba_internals import make_struct
from factree.runtime.simd import INTEGER, Code, intrinsic
from factree.runtime.spans import Span


def _span_at(kind: Any, element: Any) -> Callable[..., Any]:
    def span(code: Code, address: Any, length: Any) -> Any:
        pointer = code.builder.inttoptr(address, element.as_pointer())
        return make_struct(code.builder, [pointer, length])

    return intrinsic(Span(kind))(span)


doubles_at = _span_at(types.float64, ir.DoubleType())
words_at = _span_at(types.int64, ir.IntType(64))
indices_at = _span_at(types.int32, ir.IntType(32))


@intrinsic(INTEGER)
def address_of_span(code: Code, span: Any) -> Any:
    return code.builder.ptrtoint(code.builder.extract_value(span, 0), ir.IntType(64))


@intrinsic(INTEGER)
def stack_words(code: Code, count: Any) -> Any:
    """The address of room for `count` 64-bit words, which lasts until the function returns."""
    return code.builder.ptrtoint(code.builder.alloca(ir.IntType(64), count), count.type)
