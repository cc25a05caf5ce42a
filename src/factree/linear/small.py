"""Dense algebra for kernels, on small matrices that are stored by rows."""

import math
from typing import Any

from numpy.typing import NDArray

from factree.runtime.arrays import Floats
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import window


@inline
def fill(numbers: Floats, value: float) -> None:
    for k in range(len(numbers)):
        numbers[k] = value


@inline
def assign(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Fill `target` from the start of `source`."""
    for k in range(len(target)):
        target[k] = source[k]


@inline
def inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@inline
def add_multiple(target: Floats, scale: float, source: Floats) -> None:
    for k in range(len(target)):
        target[k] += scale * source[k]


@subroutine
def add_product(
    out: Floats, a: Floats, b: Floats, shape: tuple[int, int, int], transposed: int
) -> None:
    """out += A B, or A' B. The shape is the rows of `out`, the rows of B, and their columns."""
    rows, depth, columns = shape
    for row in range(rows):
        for k in range(depth):
            scale = a[k * rows + row] if transposed else a[row * depth + k]
            if scale != 0:
                target = window(out, row * columns, columns)
                add_multiple(target, scale, window(b, k * columns, columns))


@subroutine
def multiply(
    out: Floats, a: Floats, b: Floats, shape: tuple[int, int, int], transposed: int
) -> None:
    fill(window(out, 0, shape[0] * shape[2]), 0.0)
    add_product(out, a, b, shape, transposed)


@inline
def transpose(matrix: Floats, size: int) -> None:
    for row in range(size):
        for column in range(row):
            kept = matrix[row * size + column]
            matrix[row * size + column] = matrix[column * size + row]
            matrix[column * size + row] = kept


@inline
def _swap_rows(matrix: Floats, columns: int, first: int, second: int) -> None:
    for k in range(columns):
        kept = matrix[first * columns + k]
        matrix[first * columns + k] = matrix[second * columns + k]
        matrix[second * columns + k] = kept


@subroutine
def solve(a: Floats, size: int, b: Floats, columns: int) -> None:
    """B becomes A^-1 B, by Gauss-Jordan elimination with partial pivoting. A is overwritten."""
    for pivot in range(size):
        best = pivot
        for row in range(pivot + 1, size):
            if abs(a[row * size + pivot]) > abs(a[best * size + pivot]):
                best = row
        if best != pivot:
            _swap_rows(a, size, pivot, best)
            _swap_rows(b, columns, pivot, best)
        for row in range(size):
            if row != pivot and a[row * size + pivot] != 0:
                scale = -a[row * size + pivot] / a[pivot * size + pivot]
                add_multiple(window(a, row * size, size), scale, window(a, pivot * size, size))
                target = window(b, row * columns, columns)
                add_multiple(target, scale, window(b, pivot * columns, columns))
    for row in range(size):
        inverse = 1 / a[row * size + row]
        for k in range(columns):
            b[row * columns + k] *= inverse


@subroutine
def cholesky(a: Floats, size: int, least_pivot: float) -> None:
    """A becomes L. A pivot under `least_pivot` times its diagonal entry gives a zero column."""
    for row in range(size):
        own = window(a, row * size, size)
        for column in range(row + 1):
            rest = own[column] - inner(window(own, 0, column), window(a, column * size, column))
            if column == row:
                own[column] = math.sqrt(rest) if rest > least_pivot * own[column] else 0.0
            else:
                pivot = a[column * size + column]
                own[column] = rest / pivot if pivot else 0.0
        fill(window(own, row + 1, size - row - 1), 0.0)
