"""Folds rows into an upper triangular matrix by Householder reflections, LANES rows at a time.

This is the dense kernel of QR, and of updating an R that exists. A row of the triangle is empty
exactly when its diagonal entry is zero.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from factree.linear import tiles
from factree.linear.front import TILE_SIZE
from factree.runtime.arrays import Floats
from factree.runtime.host import LANE_BITS, LANES
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.simd import NOTHING, TILE, Code, Vector, intrinsic

_PIVOT_RATIO = 16.0


class Triangle(NamedTuple):
    """In `work`: the triangle by rows, the rows that wait (tile after tile), and a reflector."""

    work: Floats
    width: int  # a multiple of LANES
    waiting: int
    reflector: int


def room_for(width: int) -> int:
    return (width + LANES) * width + 2 * LANES


@inline
def empty_triangle(work: Floats, width: int) -> Triangle:
    for row in range(width + LANES):
        for at in range(row & -LANES if row < width else 0, width, LANES):
            tiles.store_vector(tiles.zero_vector(), work, row * width + at)
    return Triangle(work, width, width * width, (width + LANES) * width)


@inline
def waiting_entry(triangle: Triangle, row: int, column: int) -> int:
    return (
        triangle.waiting + (column >> LANE_BITS) * TILE_SIZE + row * LANES + (column & (LANES - 1))
    )


@intrinsic(NOTHING)
def _reflect(code: Code, work: Any, row_at: Any, tile_at: Any, vector: Any, scale: Any) -> None:
    """Apply I - scale [1 v]' [1 v] to LANES columns of a row and the tile below it."""
    top = code.load(work, row_at)
    rows = [code.load(work, tile_at, k * LANES) for k in range(LANES)]
    even = top + vector[0] * rows[0]
    odd = vector[1] * rows[1]
    for k in range(2, LANES, 2):
        even = even + vector[k] * rows[k]
        odd = odd + vector[k + 1] * rows[k + 1]
    product = (even + odd) * code.splat(scale)
    code.store(top - product, work, row_at)
    for k, row in enumerate(rows):
        code.store(row - vector[k] * product, work, tile_at, k * LANES)


@intrinsic(TILE)
def _splat_each(code: Code, work: Any, at: Any) -> list[Vector]:
    return [code.splat(code.scalar(work, at, k)) for k in range(LANES)]


@inline
def _exchange(triangle: Triangle, row: int, waiting_row: int, first: int) -> None:
    """Swap a row of the triangle with a waiting one, from a column that starts a tile."""
    for at in range(first, triangle.width, LANES):
        above = row * triangle.width + at
        below = waiting_entry(triangle, waiting_row, at)
        kept = tiles.load_vector(triangle.work, above)
        tiles.store_vector(tiles.load_vector(triangle.work, below), triangle.work, above)
        tiles.store_vector(kept, triangle.work, below)


@subroutine
def fold(triangle: Triangle, count: int, first: int, end: int) -> None:
    """Fold in the first `count` waiting rows, which are zero outside columns `first` to `end`.

    A much larger row takes the pivot's place first. That keeps each row's error small beside its
    own size, however unequal their weights are (Powell and Reid, 1969).
    """
    work = triangle.work
    width = triangle.width
    for column in range(first, end):
        below = waiting_entry(triangle, 0, column)
        square = 0.0
        for k in range(LANES):
            square += work[below + k * LANES] ** 2
        if square == 0:
            for k in range(LANES):  # too small to square
                work[below + k * LANES] = 0.0
            continue
        row = column * width
        aligned = column & -LANES
        was_empty = work[row + column] == 0
        if square > _PIVOT_RATIO**2 * work[row + column] ** 2 or was_empty:
            largest = 0
            for k in range(1, count):
                if abs(work[below + k * LANES]) > abs(work[below + largest * LANES]):
                    largest = k
            if was_empty:  # the last waiting row fills the gap, so that no rank is invented
                count -= 1
                _exchange(triangle, column, count, aligned)
            if largest < count:
                _exchange(triangle, column, largest, aligned)
            if count == 0:
                return
            square = work[row + column] ** 2
            for k in range(LANES):
                square += work[below + k * LANES] ** 2
        else:
            square += work[row + column] ** 2
        pivot = work[row + column]
        length = -math.copysign(math.sqrt(square), pivot)
        shrink = 1 / (pivot - length)
        for k in range(LANES):
            work[triangle.reflector + k] = work[below + k * LANES] * shrink
        vector = _splat_each(work, triangle.reflector)
        scale = (length - pivot) / length
        for at in range(aligned, width, LANES):
            _reflect(work, row + at, triangle.waiting + at * LANES, vector, scale)
        work[row + column] = length
        for k in range(LANES):
            work[below + k * LANES] = 0.0


@kernel
def _fold_rows(work: Floats, width: int, upper: Floats, rows: Floats, size: int) -> None:
    triangle = empty_triangle(work, width)
    for row in range(len(upper) // size):
        for column in range(row, size):
            work[row * width + column] = upper[row * size + column]
    count = len(rows) // size
    for row in range(count):
        for column in range(size):
            work[waiting_entry(triangle, row & (LANES - 1), column)] = rows[row * size + column]
        if row + 1 == count or (row + 1) & (LANES - 1) == 0:
            fold(triangle, (row & (LANES - 1)) + 1, 0, size)


def fold_rows(upper: Floats, rows: Floats) -> Floats:
    """The rows of the R of [upper; rows] that are not empty, and the first len(upper) in any case.

    `upper` is the top of an upper triangular matrix, and a row of it is zero if its diagonal is.
    """
    size = upper.shape[1]
    width = -(-upper.shape[1] // LANES) * LANES
    work = np.empty(room_for(width))
    _fold_rows(work, width, np.ascontiguousarray(upper), np.ascontiguousarray(rows), size)
    square = work[: width * width].reshape(width, width)[:size, :size]
    kept = np.flatnonzero((square.diagonal() != 0) | (np.arange(size) < len(upper)))
    result: Floats = np.where(np.arange(size) >= kept[:, np.newaxis], square[kept], 0.0)
    return result * np.where(square.diagonal()[kept] < 0, -1.0, 1.0)[:, np.newaxis]
