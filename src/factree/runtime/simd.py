"""Intrinsics: short pieces of LLVM code, mostly over vectors of LANES doubles."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from llvmlite import ir

from factree.runtime.callees import Intrinsic
from factree.runtime.host import CHECK_BOUNDS, LANES, TRIPLE, architecture, has_feature
from factree.runtime.signature import Array, Scalar

DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_CONTRACT = ["contract"]


class Returns(enum.Enum):
    VECTOR = enum.auto()
    TILE = enum.auto()
    NOTHING = enum.auto()
    LIKE_FIRST = enum.auto()  # the type of the first argument


VECTOR = Returns.VECTOR
TILE = Returns.TILE
NOTHING = Returns.NOTHING
LIKE_FIRST = Returns.LIKE_FIRST
INTEGER = Scalar(np.dtype(np.int64))
REAL = Scalar(np.dtype(np.float64))


def struct(builder: Any, *members: Any) -> Any:
    value = ir.LiteralStructType([member.type for member in members])(ir.Undefined)
    for index, member in enumerate(members):
        value = builder.insert_value(value, member, index)
    return value


def _lanes(numbers: Sequence[int]) -> Any:
    """The mask of a shuffle."""
    return ir.Constant(ir.VectorType(_INT32, len(numbers)), list(numbers))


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
        mask = _lanes(lanes)
        return Vector(self._builder, self._builder.shuffle_vector(self.value, other.value, mask))

    def unless(self, flag: Any, other: "Vector") -> "Vector":
        return Vector(self._builder, self._builder.select(flag, other.value, self.value))

    def lane(self, index: int) -> Any:
        return self._builder.extract_element(self.value, _INT32(index))


class Code:
    """Writes the body of an intrinsic. A place is a span, an index and a constant offset."""

    def __init__(self, builder: Any, check_index: Callable[[Any, Any], None]) -> None:
        self.builder = builder
        self.check_index = check_index  # against a length

    def span(self, pointer: Any, length: Any) -> Any:
        return struct(self.builder, pointer, length)

    def pointer(self, span: Any, index: Any, offset: int = 0, count: int = 1) -> Any:
        """The address of `count` elements."""
        builder = self.builder
        if offset:
            index = builder.add(index, _INT64(offset))
        if CHECK_BOUNDS:
            for end in (index, builder.add(index, _INT64(count - 1))):
                self.check_index(end, builder.extract_value(span, 1))
        return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)

    def _vector_pointer(self, span: Any, index: Any, offset: int) -> Any:
        return self.builder.bitcast(self.pointer(span, index, offset, LANES), DOUBLES.as_pointer())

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
        first = self.builder.insert_element(DOUBLES(ir.Undefined), scalar, _INT32(0))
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
            return builder.bitcast(moved, DOUBLES)
        if architecture(TRIPLE) == "aarch64":  # NEON looks up bytes, in a table of two registers
            places = builder.mul(sources, sources.type([0x0808080808080808] * LANES))
            places = builder.add(places, sources.type([0x0706050403020100] * LANES))
            table = self._neon_registers(vector)
            low, high = (
                self._call_intrinsic("llvm.aarch64.neon.tbl2.v16i8", *table, half)
                for half in self._neon_registers(places)
            )
            return builder.bitcast(builder.shuffle_vector(low, high, _lanes(range(32))), DOUBLES)
        moved = DOUBLES(ir.Undefined)
        for lane in map(_INT32, range(LANES)):
            picked = builder.extract_element(vector, builder.extract_element(sources, lane))
            moved = builder.insert_element(moved, picked, lane)
        return moved

    def _neon_registers(self, vector: Any) -> list[Any]:
        """Its two halves, of sixteen bytes each."""
        whole = self.builder.bitcast(vector, ir.VectorType(_INT8, 32))
        halves = range(16), range(16, 32)
        return [self.builder.shuffle_vector(whole, whole, _lanes(half)) for half in halves]

    def _declare(self, name: str, kind: Any) -> Any:
        module = self.builder.module
        return module.globals.get(name) or ir.Function(module, kind, name)

    def _call_intrinsic(self, name: str, *args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return self.builder.call(self._declare(name, kind), args)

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
        return Vector(builder, builder.select(wanted, moved, DOUBLES(None)))

    @contextmanager
    def loop(self, stop: Any, step: Any) -> Iterator[Any]:
        """`for index in range(0, stop, step)`, for a positive step."""
        builder = self.builder
        before = builder.block
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(_INT64)
        index.add_incoming(_INT64(0), before)
        builder.cbranch(builder.icmp_signed("<", index, stop), body, done)
        builder.position_at_end(body)
        yield index
        index.add_incoming(builder.add(index, step), builder.block)
        builder.branch(test)
        builder.position_at_end(done)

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
            function = self._declare(callee, kind)
        else:
            function = self.builder.inttoptr(callee, kind.as_pointer())
        return self.builder.call(function, args)


def intrinsic(returns: Returns | Scalar | Array) -> Callable[..., Callable[..., Any]]:
    """Make `body(code, *args)` callable from kernels as `body(*args)`.

    Integers arrive as 64-bit values, vectors as `Vector` and tiles as lists of column vectors.
    """
    return lambda body: cast(Callable[..., Any], Intrinsic(body, returns))
