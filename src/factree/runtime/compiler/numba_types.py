"""The types that kernels have beside Numba's numbers, records and tuples."""

from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.extending import models, register_model

from factree.runtime import host, simd
from factree.runtime.signature import Array, Group, Kind, Scalar

WORD = ir.IntType(64)


class Span(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Span({dtype})")


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        members = [("data", types.CPointer(span.dtype)), ("length", types.int64)]
        super().__init__(manager, span, members)


class Argument(types.NamedTuple):
    """A named tuple from Python, held as the address of its words in the kernel's entry.

    By value, each call of a subroutine would pass on every word, and LLVM would track them all.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        super().__init__([numba_type(member) for member in group.members], group.type)
        self.name = f"&{group.type.__name__}"

    @property
    def by_value(self) -> Any:
        return types.BaseTuple.from_types(self.types, self.instance_class)

    def unify(self, context: Any, other: Any) -> Any:
        return None if isinstance(other, Argument) else context.unify_pairs(self.by_value, other)


class _Vector(types.Type):
    pass


VECTOR = _Vector("Vector")
TILE = types.UniTuple(VECTOR, host.LANES)


class Range(types.SimpleIterableType):
    """Always of int64. Numba's own takes several times the instructions."""

    def __init__(self) -> None:
        super().__init__("Range", RangeIterator("RangeIterator", types.int64))


class RangeIterator(types.SimpleIteratorType):
    pass


RANGE = Range()
RANGE_FIELDS = ir.LiteralStructType([WORD, WORD, WORD])  # start, stop and step
ITERATOR_FIELDS = ir.LiteralStructType([WORD.as_pointer(), WORD, WORD])  # next, stop and step


class Callee(types.Dummy):
    """A subroutine, an intrinsic, or a builtin that is written out in place."""

    def __init__(self, callee: Any) -> None:
        self.callee = callee
        super().__init__(f"Callee({getattr(callee, 'py_func', callee).__name__})")

    @property
    def key(self) -> Any:
        return self.callee


def _represent(owner: type, llvm_type: Any) -> None:
    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, kind: Any) -> None:
            super().__init__(manager, kind, llvm_type)

    register_model(owner)(Model)


_represent(Argument, WORD.as_pointer())
_represent(_Vector, simd.DOUBLES)
_represent(Range, RANGE_FIELDS)
_represent(RangeIterator, ITERATOR_FIELDS)
register_model(Callee)(models.OpaqueModel)


def _holds_arrays(kind: Kind) -> bool:
    return any(map(_holds_arrays, kind.members)) if isinstance(kind, Group) else type(kind) is Array


def numba_type(kind: Kind) -> Any:
    if isinstance(kind, Scalar):
        return from_dtype(kind.dtype)
    if isinstance(kind, Array):
        return Span(from_dtype(kind.dtype))
    if kind.type is not tuple and _holds_arrays(kind):
        return Argument(kind)
    return types.BaseTuple.from_types([numba_type(member) for member in kind.members], kind.type)


def load_argument(context: Any, builder: Any, words: Any, offset: int, kind: Kind) -> Any:
    """The value whose words start at `words[offset]`. They never change while a kernel runs."""
    result = numba_type(kind)
    if isinstance(result, Argument):
        return builder.gep(words, [WORD(offset)], inbounds=True)
    if isinstance(kind, Group):
        members = [
            load_argument(context, builder, words, offset + start, member)
            for start, member in kind.offsets()
        ]
        return context.make_tuple(builder, result, members)

    def load(word: int, llvm_type: Any) -> Any:
        address = builder.gep(words, [WORD(offset + word)], inbounds=True)
        value = builder.load(builder.bitcast(address, llvm_type.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    llvm_type = context.get_value_type(result)
    if isinstance(kind, Array):
        return simd.struct(builder, load(0, llvm_type.elements[0]), load(1, WORD))
    return (
        builder.trunc(load(0, WORD), llvm_type) if result == types.boolean else load(0, llvm_type)
    )
