"""Spans: flat arrays as kernels see them.

Numba tests every signed index for wrap-around and passes seven words an array. A span is a pointer
and a length; it has no negative indices, and checks bounds only under NUMBA_BOUNDSCHECK=1.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from factree.runtime import host
from factree.runtime.numba_internals import check_bounds, declare_builtin, make_struct

T = TypeVar("T")


class Span(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Span({dtype})")


@register_model(Span)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span: Span) -> None:
        members = [("data", types.CPointer(span.dtype)), ("length", types.int64)]
        super().__init__(manager, span, members)


def element_pointer(context: Any, builder: Any, span: Any, index: Any, count: int = 1) -> Any:
    """The address of `count` elements from `span[index]`."""
    if host.CHECK_BOUNDS:
        for end in (index, builder.add(index, index.type(count - 1))):
            check_bounds(context, builder, end, builder.extract_value(span, 1))
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)


declare_builtin(operator.getitem, Span, lambda span: span.dtype(span, types.int64))
declare_builtin(operator.setitem, Span, lambda span: types.none(span, types.int64, span.dtype))
declare_builtin(len, Span, types.int64)


@lower_builtin(operator.getitem, Span, types.int64)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer = element_pointer(context, builder, *args)
    return context.unpack_value(builder, signature.return_type, pointer)


@lower_builtin(operator.setitem, Span, types.int64, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer = element_pointer(context, builder, args[0], args[1])
    context.pack_value(builder, signature.args[2], args[2], pointer)
    return context.get_dummy_value()


@lower_builtin(len, Span)
def _length(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


def _span_type(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError("kernels take contiguous arrays")
        return Span(kind.dtype)
    if isinstance(kind, types.BaseTuple):
        members = [_span_type(member) for member in kind]
        return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind


def _span_value(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        return make_struct(builder, [array.data, array.nitems])
    if isinstance(kind, types.BaseTuple):
        members = [
            _span_value(context, builder, member, builder.extract_value(value, index))
            for index, member in enumerate(kind)
        ]
        return context.make_tuple(builder, _span_type(kind), members)
    return value


@intrinsic
def _spans(_: Any, kind: Any) -> Any:
    return _span_type(kind)(kind), lambda context, builder, _, args: _span_value(
        context, builder, kind, args[0]
    )


class _Converter(Protocol):
    def __call__(self, arrays: T, /) -> T: ...


spans = cast(_Converter, _spans)
"""In a kernel: an array, or nested tuples that hold arrays, with each array made a span."""


@intrinsic
def _tail(_: Any, span: Any, _start: Any) -> Any:
    def write(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data, length = (builder.extract_value(args[0], member) for member in range(2))
        members = [builder.gep(data, [args[1]]), builder.sub(length, args[1])]
        return make_struct(builder, members)

    return span(span, types.int64), write


tail = cast(Callable[[Any, int], Any], _tail)
"""In a kernel: `span[start:]`."""


@intrinsic
def _window(_: Any, span: Any, _start: Any, _length: Any) -> Any:
    def write(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if host.CHECK_BOUNDS:
            room = builder.add(builder.extract_value(args[0], 1), args[1].type(1))
            check_bounds(context, builder, builder.add(args[1], args[2]), room)
        data = builder.gep(builder.extract_value(args[0], 0), [args[1]])
        return make_struct(builder, [data, args[2]])

    return span(span, types.int64, types.int64), write


class _Slicer(Protocol):
    def __call__(self, span: T, start: int, length: int, /) -> T: ...


window = cast(_Slicer, _window)
"""In a kernel: `span[start : start + length]`."""

wide = cast(Callable[[Any], int], np.int64)
"""In a kernel: an integer as 64 bits, which Numba's `int` does not give."""
