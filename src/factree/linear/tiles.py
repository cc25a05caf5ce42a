"""Operations on a tile: LANES columns of one strip, held in vector registers.

In memory a tile is LANES x LANES doubles, column after column. In a factorised diagonal tile, the
diagonal holds the reciprocals of the factor's diagonal, and what lies above it is meaningless.
"""

from typing import Any

from factree.runtime.host import LANES
from factree.runtime.simd import NOTHING, TILE, VECTOR, Code, Vector, intrinsic

Tile = list[Vector]


@intrinsic(TILE)
def zero_tile(code: Code) -> Tile:
    return [code.splat(code.number(0))] * LANES


@intrinsic(TILE)
def load_tile(code: Code, storage: Any, at: Any) -> Tile:
    return [code.load(storage, at, column * LANES) for column in range(LANES)]


@intrinsic(NOTHING)
def store_tile(code: Code, tile: Tile, storage: Any, at: Any) -> None:
    for column, vector in enumerate(tile):
        code.store(vector, storage, at, column * LANES)


@intrinsic(TILE)
def subtract_outer(code: Code, tile: Tile, storage: Any, rows_at: Any, columns_at: Any) -> Tile:
    """tile - a b', for the vectors a and b at the two places."""
    rows = code.load(storage, rows_at)
    return [
        vector - rows * code.splat(code.scalar(storage, columns_at, column))
        for column, vector in enumerate(tile)
    ]


@intrinsic(NOTHING)
def store_factorized(
    code: Code, tile: Tile, storage: Any, at: Any, count: Any, shifts: Any, floors: Any, pivot: Any
) -> None:
    """Store `count` columns of the Cholesky factor of a diagonal tile plus diag(shifts).

    A pivot that is infinite, or not above its floor, gives a zero column: its unknown stays 0.
    """
    builder = code.builder
    tile = list(tile)
    with code.first_lanes(count) as columns:
        for j in columns:
            diagonal = builder.fadd(tile[j].lane(j), code.scalar(shifts, pivot, j))
            usable = builder.fcmp_ordered(">", diagonal, code.scalar(floors, pivot, j))
            inverse = builder.select(usable, builder.fdiv(code.number(1), diagonal), code.number(0))
            # The square root stays off the chain of dependent operations from pivot to pivot.
            multipliers = tile[j] * code.splat(inverse)
            for later in range(j + 1, LANES):
                tile[later] -= multipliers * code.splat(tile[j].lane(later))
            root = code.sqrt(inverse)
            code.store(code.with_lane(tile[j] * code.splat(root), j, root), storage, at, j * LANES)


@intrinsic(NOTHING)
def store_solved(
    code: Code, tile: Tile, storage: Any, at: Any, count: Any, diagonal_at: Any
) -> None:
    """Store `count` columns of tile L^-T, for the factorised diagonal tile L."""
    solved: Tile = []
    with code.first_lanes(count) as columns:
        for j in columns:
            vector = tile[j]
            for k, earlier in enumerate(solved):
                vector -= earlier * code.splat(code.scalar(storage, diagonal_at, k * LANES + j))
            solved.append(vector * code.splat(code.scalar(storage, diagonal_at, j * LANES + j)))
            code.store(solved[j], storage, at, j * LANES)


@intrinsic(TILE)
def add_scaled_rows(code: Code, sums: Tile, storage: Any, at: Any, scales: Vector) -> Tile:
    """sums + diag(scales) T, for the tile T in memory."""
    return [total + code.load(storage, at, j * LANES) * scales for j, total in enumerate(sums)]


def _transposed(tile: Tile) -> Tile:
    tile = list(tile)
    step = LANES // 2
    while step:
        for first in (first for first in range(LANES) if not first & step):
            a, b = tile[first], tile[first + step]
            tile[first] = a.shuffle(b, [k + LANES - step if k & step else k for k in range(LANES)])
            tile[first + step] = a.shuffle(
                b, [k + LANES if k & step else k + step for k in range(LANES)]
            )
        step //= 2
    return tile


@intrinsic(TILE)
def transpose(_code: Code, tile: Tile) -> Tile:
    return _transposed(tile)


@intrinsic(VECTOR)
def column_sums(_code: Code, tile: Tile) -> Vector:
    rows = _transposed(tile)
    while len(rows) > 1:
        rows = [a + b for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


@intrinsic(VECTOR)
def solve_transposed(
    code: Code, sums: Vector, storage: Any, diagonal_at: Any, count: Any
) -> Vector:
    """-L^-T sums, for the first `count` columns of a factorised diagonal tile; 0 in other lanes."""
    builder = code.builder
    rows = _transposed([code.load(storage, diagonal_at, j * LANES) for j in range(LANES)])
    solved = code.splat(code.number(0))
    for j in reversed(range(LANES)):
        value = builder.fmul(builder.fneg(sums.lane(j)), rows[j].lane(j))
        used = builder.icmp_signed(">", count, count.type(j))
        solved = solved.unless(used, code.with_lane(solved, j, value))
        sums = sums.unless(used, sums + rows[j] * code.splat(value))
    return solved


@intrinsic(VECTOR)
def zero_vector(code: Code) -> Vector:
    return code.splat(code.number(0))


@intrinsic(VECTOR)
def load_vector(code: Code, storage: Any, at: Any) -> Vector:
    return code.load(storage, at)


@intrinsic(NOTHING)
def store_vector(code: Code, vector: Vector, storage: Any, at: Any) -> None:
    code.store(vector, storage, at)


@intrinsic(VECTOR)
def gather_vector(code: Code, values: Any, index: Any, at: Any) -> Vector:
    """values[index[at]], values[index[at + 1]] and so on."""
    vector = code.splat(code.number(0))
    for lane in range(LANES):
        where = code.builder.zext(code.scalar(index, at, lane), at.type)
        vector = code.with_lane(vector, lane, code.scalar(values, where))
    return vector


@intrinsic(VECTOR)
def add_multiple(code: Code, total: Vector, storage: Any, at: Any, scale: Any) -> Vector:
    return total + code.load(storage, at) * code.splat(scale)


@intrinsic(NOTHING)
def add_permuted(code: Code, storage: Any, target: Any, source: Any, selector: Any) -> None:
    """Add chosen lanes of the vector at `source` to the one at `target`; see `Code.permute`."""
    moved = code.permute(code.load(storage, source), selector)
    code.store(code.load(storage, target) + moved, storage, target)
