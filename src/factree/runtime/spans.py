"""Spans: flat arrays as kernels see them.

Numba tests every signed index for wrap-around and passes seven words an array. A span is a pointer
and a length; it has no negative indices, and checks bounds only under NUMBA_BOUNDSCHECK=1.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from factree.runtime.host import CHECK_BOUNDS
from factree.runtime.simd import LIKE_FIRST, Code, intrinsic

T = TypeVar("T")


@intrinsic(LIKE_FIRST)
def tail(code: Code, span: Any, start: Any) -> Any:
    """`span[start:]`"""
    builder = code.builder
    length = builder.sub(builder.extract_value(span, 1), start)
    return code.span(builder.gep(builder.extract_value(span, 0), [start]), length)


@intrinsic(LIKE_FIRST)
def _window(code: Code, span: Any, start: Any, length: Any) -> Any:
    builder = code.builder
    if CHECK_BOUNDS:
        room = builder.add(builder.extract_value(span, 1), start.type(1))
        code.check_index(builder.add(start, length), room)
    return code.span(builder.gep(builder.extract_value(span, 0), [start]), length)


class _Slicer(Protocol):
    def __call__(self, span: T, start: int, length: int, /) -> T: ...


window = cast(_Slicer, _window)
"""In a kernel: `span[start : start + length]`."""

wide = cast(Callable[[Any], int], np.int64)
"""In a kernel: an integer as 64 bits, which Numba's `int` does not give."""
