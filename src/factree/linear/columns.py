"""Products and substitutions for COLUMNS right-hand sides at once.

A matrix of them has a row for each unknown, so a step of an algorithm is a few whole tiles.
"""

import functools
from typing import Any

from factree.linear import tiles
from factree.linear.cholesky import Cholesky
from factree.linear.front import TILE_SIZE, Front, row_start, strips
from factree.linear.plan import Plan, front_of
from factree.linear.vectors import aligned_zeros
from factree.runtime.arrays import Floats
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.simd import REAL, TILE, Code, intrinsic
from factree.runtime.spans import wide

COLUMNS = 64


@intrinsic(TILE)
def add_multiple(code: Code, total: tiles.Tile, matrix: Any, at: Any, scale: Any) -> tiles.Tile:
    """total + scale T, for the tile T in memory."""
    scales = code.splat(scale)
    return [sums + code.load(matrix, at, j * LANES) * scales for j, sums in enumerate(total)]


@intrinsic(REAL)
def row_product(code: Code, matrix: Any, first: Any, second: Any) -> Any:
    """The scalar product of two rows."""
    total = code.splat(code.number(0))
    for offset in range(0, COLUMNS, LANES):
        total += code.load(matrix, first, offset) * code.load(matrix, second, offset)
    return functools.reduce(code.builder.fadd, map(total.lane, range(LANES)))


@inline
def _store_scaled(tile: Any, x: Floats, at: int, scale: float) -> None:
    tiles.store_tile(tile, x, at)
    tiles.store_tile(add_multiple(tiles.zero_tile(), x, at, scale), x, at)


@inline
def _below(front: Front, row: int) -> int:
    return row_start(front, strips(front.pivot_count) * LANES + row, 0)


@inline
def _forward(plan: Plan, entry: Any, storage: Floats, x: Floats, part: int) -> None:
    front = front_of(entry)
    pivots = front.first_pivot * COLUMNS + part
    for pivot in range(front.pivot_count):
        start = row_start(front, pivot, 0)
        total = tiles.load_tile(x, pivots + pivot * COLUMNS)
        for k in range(pivot):
            total = add_multiple(total, x, pivots + k * COLUMNS, -storage[start + k * LANES])
        _store_scaled(total, x, pivots + pivot * COLUMNS, storage[start + pivot * LANES])
    for row in range(front.row_count - 1):  # the last is the gradient
        start = _below(front, row)
        at = wide(plan.row_unknowns[entry.first_row + row]) * COLUMNS
        total = tiles.load_tile(x, at + part)
        for k in range(front.pivot_count):
            total = add_multiple(total, x, pivots + k * COLUMNS, -storage[start + k * LANES])
        tiles.store_tile(total, x, at + part)


@inline
def _backward(plan: Plan, entry: Any, storage: Floats, x: Floats, part: int) -> None:
    front = front_of(entry)
    pivots = front.first_pivot * COLUMNS + part
    for pivot in range(front.pivot_count - 1, -1, -1):
        total = tiles.load_tile(x, pivots + pivot * COLUMNS)
        column = pivot * LANES
        for row in range(front.row_count - 1):
            at = wide(plan.row_unknowns[entry.first_row + row]) * COLUMNS + part
            total = add_multiple(total, x, at, -storage[_below(front, row) + column])
        for k in range(pivot + 1, front.pivot_count):
            entry_of_l = storage[row_start(front, k, 0) + column]
            total = add_multiple(total, x, pivots + k * COLUMNS, -entry_of_l)
        _store_scaled(
            total, x, pivots + pivot * COLUMNS, storage[row_start(front, pivot, 0) + column]
        )


@kernel
def _solve(plan: Plan, storage: Floats, x: Floats) -> None:
    for current in range(len(plan.fronts)):
        for part in range(0, COLUMNS, TILE_SIZE):
            _forward(plan, plan.fronts[current], storage, x, part)
    for current in range(len(plan.fronts) - 1, -1, -1):
        for part in range(0, COLUMNS, TILE_SIZE):
            _backward(plan, plan.fronts[current], storage, x, part)


def zero_columns(rows: int) -> Floats:
    return aligned_zeros(rows, COLUMNS)


def solve_columns(factor: Cholesky, x: Floats) -> None:
    """x = H^-1 x, with zeros for held unknowns."""
    _solve(factor.symbolic.layout.plan, factor.storage, x)
