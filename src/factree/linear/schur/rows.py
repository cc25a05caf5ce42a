"""Operations on the few rows that couple a point to one variable, held in vector registers.

`axes` is a tuple with an entry for each of a point's unknowns. Its length is part of its type, so
these unroll, and only that many vectors of a tile are used. Couplings may be single precision.
"""

import functools
import operator
from typing import Any

from llvmlite import ir

from factree.linear.tiles import Tile
from factree.runtime.host import LANES
from factree.runtime.simd import NOTHING, TILE, Code, Vector, intrinsic


def _tile(vectors: Tile) -> Tile:
    return vectors + vectors[:1] * (LANES - len(vectors))


def _starts(code: Code, axes: Any, at: Any, stride: Any) -> list[Any]:
    builder = code.builder
    return [builder.add(at, builder.mul(stride, at.type(k))) for k in range(axes.type.count)]


def _vector_pointer(code: Code, span: Any, at: Any) -> Any:
    pointer = code.pointer(span, at, 0, LANES)
    return code.builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _load(code: Code, span: Any, at: Any) -> Vector:
    stored = code.builder.load(_vector_pointer(code, span, at), align=4)
    return Vector(code.builder, code.builder.fpext(stored, ir.VectorType(ir.DoubleType(), LANES)))


@intrinsic(TILE)
def load_rows(code: Code, axes: Any, span: Any, at: Any, stride: Any) -> Tile:
    """LANES columns of each row. Lanes past the end of a row hold whatever follows it."""
    return _tile([_load(code, span, start) for start in _starts(code, axes, at, stride)])


def _column(code: Code, span: Any, starts: list[Any], column: int = 0) -> Tile:
    entries = (code.scalar(span, start, column) for start in starts)
    return [code.splat(code.builder.fpext(entry, ir.DoubleType())) for entry in entries]


@intrinsic(TILE)
def splat_column(code: Code, axes: Any, span: Any, at: Any, stride: Any) -> Tile:
    """One entry of each row, in every lane."""
    return _tile(_column(code, span, _starts(code, axes, at, stride)))


@intrinsic(TILE)
def add_scaled(_code: Code, sums: Tile, rows: Tile, scales: Vector) -> Tile:
    return [total + row * scales for total, row in zip(sums, rows, strict=True)]


@intrinsic(TILE)
def add_totals(_code: Code, base: Tile, rows: Tile) -> Tile:
    """`base` plus the sum of each row's lanes, in every lane."""
    step = LANES // 2
    while step:
        rows = [row + row.shuffle(row, [lane ^ step for lane in range(LANES)]) for row in rows]
        step //= 2
    return [start + row for start, row in zip(base, rows, strict=True)]


@intrinsic(TILE)
def multiply(code: Code, axes: Any, matrices: Any, at: Any, rows: Tile) -> Tile:
    """A square matrix in memory times the rows."""
    size = axes.type.count

    def row(i: int) -> Vector:
        terms = (code.splat(code.scalar(matrices, at, i * size + k)) * rows[k] for k in range(size))
        total: Vector = functools.reduce(operator.add, terms)
        return total

    return _tile([row(i) for i in range(size)])


def _add_weighted(code: Code, span: Any, at: Any, offset: int, rows: Tile, weights: Tile) -> None:
    total = code.load(span, at, offset)
    for row, weight in zip(rows, weights, strict=False):
        total += row * weight
    code.store(total, span, at, offset)


@intrinsic(NOTHING)
def add_combination(code: Code, axes: Any, span: Any, at: Any, rows: Tile, weights: Tile) -> None:
    """Add the weighted sum of the rows to a vector in memory."""
    _add_weighted(code, span, at, 0, rows, weights[: axes.type.count])


@intrinsic(NOTHING)
def add_outer(
    code: Code, axes: Any, total: Any, start: Any, rows: Tile, span: Any, at: Any, size: Any
) -> None:
    """`add_combination` to `size` vectors in turn, weighted by the columns of rows in memory."""
    builder = code.builder
    lanes = size.type(LANES)
    with code.loop(size, lanes) as first:
        starts = _starts(code, axes, builder.add(at, first), size)
        target = builder.add(start, builder.mul(first, lanes))
        with code.first_lanes(builder.sub(size, first)) as columns:
            for k in columns:
                _add_weighted(code, total, target, k * LANES, rows, _column(code, span, starts, k))


@intrinsic(NOTHING)
def store_column(code: Code, axes: Any, span: Any, at: Any, column: Tile) -> None:
    for k in range(axes.type.count):
        code.builder.store(column[k].lane(0), code.pointer(span, at, k))


@intrinsic(NOTHING)
def move_vector(code: Code, target: Any, at: Any, source: Any, start: Any, adding: Any) -> None:
    """Copy LANES numbers, or add them if `adding`, which should be a constant."""
    vector = code.load(source, start)
    vector = vector.unless(adding, vector + _load(code, target, at))
    pointer = _vector_pointer(code, target, at)
    code.builder.store(code.builder.fptrunc(vector.value, pointer.type.pointee), pointer, align=4)
