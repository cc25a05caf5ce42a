"""Intrinsics: short pieces of LLVM code, mostly over vectors of LANES doubles."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import extending, types

from factree.runtime.host import LANES, has_feature
from factree.runtime.numba_internals import declare_function, unpack_tuple
from factree.runtime.spans import element_pointer

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_CONTRACT = ["contract"]


class _VectorType(types.Type):  # type: ignore[misc]
    pass


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _DOUBLES)


VECTOR = _VectorType("Vector")
TILE = types.UniTuple(VECTOR, LANES)
INTEGER = types.int64
REAL = types.float64
NOTHING = types.none


class Vector:
    """A vector value in the code being written, with arithmetic operators."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder = builder
        self.value = value

    def _apply(self, operation: str, other: "Vector") -> "Vector":
        result = getattr(self._builder, operation)(self.value, other.value, flags=_CONTRACT)
        return Vector(self._builder, result)

    def __add__(self, other: "Vector") -> "Vector":
        return self._apply("fadd", other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self._apply("fsub", other)

    def __mul__(self, other: "Vector") -> "Vector":
        return self._apply("fmul", other)

    def shuffle(self, other: "Vector", lanes: Sequence[int]) -> "Vector":
        """The given lanes of this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(_INT32, LANES), list(lanes))
        return Vector(self._builder, self._builder.shuffle_vector(self.value, other.value, mask))

    def unless(self, flag: Any, other: "Vector") -> "Vector":
        return Vector(self._builder, self._builder.select(flag, other.value, self.value))

    def lane(self, index: int) -> Any:
        return self._builder.extract_element(self.value, _INT32(index))


class Code:
    """Writes the body of an intrinsic. A place is a span, an index and a constant offset."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context = context
        self.builder = builder

    def pointer(self, span: Any, index: Any, offset: int = 0, count: int = 1) -> Any:
        index = self.builder.add(index, _INT64(offset))
        return element_pointer(self._context, self.builder, span, index, count)

    def _vector_pointer(self, span: Any, index: Any, offset: int) -> Any:
        return self.builder.bitcast(self.pointer(span, index, offset, LANES), _DOUBLES.as_pointer())

    def load(self, span: Any, index: Any, offset: int = 0) -> Vector:
        pointer = self._vector_pointer(span, index, offset)
        return Vector(self.builder, self.builder.load(pointer, align=8))

    def store(self, vector: Vector, span: Any, index: Any, offset: int = 0) -> None:
        self.builder.store(vector.value, self._vector_pointer(span, index, offset), align=8)

    def scalar(self, span: Any, index: Any, offset: int = 0) -> Any:
        return self.builder.load(self.pointer(span, index, offset))

    def number(self, value: float) -> Any:
        return ir.DoubleType()(value)

    def splat(self, scalar: Any) -> Vector:
        first = self.builder.insert_element(_DOUBLES(ir.Undefined), scalar, _INT32(0))
        vector = Vector(self.builder, first)
        return vector.shuffle(vector, [0] * LANES)

    def with_lane(self, vector: Vector, index: int, scalar: Any) -> Vector:
        replaced = self.builder.insert_element(vector.value, scalar, _INT32(index))
        return Vector(self.builder, replaced)

    def sqrt(self, scalar: Any) -> Any:
        return self._call_intrinsic("llvm.sqrt.f64", scalar)

    def _pick_lanes(self, vector: Any, sources: Any) -> Any:
        """LLVM has no portable permutation by indices that are known only at run time."""
        builder = self.builder
        if has_feature("avx512f"):
            return self._call_intrinsic("llvm.x86.avx512.permvar.df.512", vector, sources)
        if has_feature("avx2"):  # it permutes only 32-bit lanes, so move both halves of each double
            halves = ir.VectorType(_INT32, 2 * LANES)
            pairs = builder.mul(sources, sources.type([2 + (2 << 32)] * LANES))
            pairs = builder.bitcast(builder.add(pairs, sources.type([1 << 32] * LANES)), halves)
            moved = self._call_intrinsic(
                "llvm.x86.avx2.permd", builder.bitcast(vector, halves), pairs
            )
            return builder.bitcast(moved, _DOUBLES)
        moved = _DOUBLES(ir.Undefined)
        for lane in map(_INT32, range(LANES)):
            picked = builder.extract_element(vector, builder.extract_element(sources, lane))
            moved = builder.insert_element(moved, picked, lane)
        return moved

    def _call_intrinsic(self, name: str, *args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return self.builder.call(declare_function(self.builder.module, kind, name), args)

    def permute(self, vector: Vector, selector: Any) -> Vector:
        """Lane i takes the lane that byte i of `selector` names, less one; a zero byte gives 0."""
        builder = self.builder
        indices = ir.VectorType(_INT64, LANES)
        packed = builder.trunc(selector, ir.IntType(8 * LANES)) if LANES < 8 else selector
        choice = builder.zext(builder.bitcast(packed, ir.VectorType(_INT8, LANES)), indices)
        sources = builder.and_(
            builder.sub(choice, indices([1] * LANES)), indices([LANES - 1] * LANES)
        )
        moved = self._pick_lanes(vector.value, sources)
        wanted = builder.icmp_unsigned("!=", choice, indices(None))
        return Vector(builder, builder.select(wanted, moved, _DOUBLES(None)))

    @contextmanager
    def first_lanes(self, count: Any) -> Iterator[Iterator[int]]:
        """Unrolls `for lane in range(count)`, for a count from 1 to LANES known at run time."""
        builder = self.builder
        done = builder.append_basic_block()

        def lanes() -> Iterator[int]:
            for lane in range(LANES):
                if lane:
                    more = builder.append_basic_block()
                    builder.cbranch(builder.icmp_signed(">", count, _INT64(lane)), more, done)
                    builder.position_at_end(more)
                yield lane

        yield lanes()
        builder.branch(done)
        builder.position_at_end(done)

    def call(self, callee: Any, *args: Any, returns_double: bool = False) -> Any:
        """Call a C function, given its symbol or its address."""
        result = ir.DoubleType() if returns_double else ir.VoidType()
        kind = ir.FunctionType(result, [arg.type for arg in args])
        if isinstance(callee, str):
            function = declare_function(self.builder.module, kind, callee)
        else:
            function = self.builder.inttoptr(callee, kind.as_pointer())
        return self.builder.call(function, args)

    def _wrap(self, kind: Any, value: Any) -> Any:
        if kind == TILE:
            return [Vector(self.builder, v) for v in unpack_tuple(self.builder, value)]
        return Vector(self.builder, value) if kind == VECTOR else value

    def _unwrap(self, kind: Any, result: Any) -> Any:
        if kind == TILE:
            return self._context.make_tuple(self.builder, TILE, [v.value for v in result])
        if kind == NOTHING:
            return self._context.get_dummy_value()
        return result.value if kind == VECTOR else result


def intrinsic(returns: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `body(code, *args)` callable from kernels as `body(*args)`.

    Integers arrive as 64-bit values, vectors as `Vector` and tiles as lists of column vectors.
    """

    def decorate(body: Callable[..., Any]) -> Any:
        def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            code = Code(context, builder)
            return code._unwrap(returns, body(code, *map(code._wrap, signature.args, args)))

        @functools.wraps(body)
        def declare(_: Any, *kinds: Any) -> Any:
            return returns(*(INTEGER if isinstance(k, types.Integer) else k for k in kinds)), write

        return extending.intrinsic(declare)

    return decorate
