"""Matrices to and from rows of scalars, with the checks that a user's matrix must pass."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.scalars import stack, unstack
from factree.geometry import checks

Rows = list[tuple[Any, ...]]

# Wide enough for a rotation printed to three decimals.
TOLERANCE = 5e-3


def rows_of(matrix: Any, size: int, what: str) -> Rows:
    array = checks.shaped(matrix, (size, size), what)
    return [unstack(array[..., row, :]) for row in range(size)]


def matrix_of(rows: Sequence[Sequence[Any]]) -> NDArray[Any]:
    flat = stack([entry for row in rows for entry in row])
    return flat.reshape(*flat.shape[:-1], len(rows), len(rows[0]))


def dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, map(operator.mul, a, b))


def cross(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, Any, Any]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def rotation_tests(rows: Rows) -> tuple[Any, Any]:
    """Whether the rows are orthonormal, and whether their determinant is positive."""
    orthonormal: Any = True
    for i, row in enumerate(rows):
        for j in range(i + 1):
            orthonormal = orthonormal & (abs(dot(row, rows[j]) - (i == j)) < TOLERANCE)
    if len(rows) == 2:
        return orthonormal, rows[0][0] * rows[1][1] - rows[0][1] * rows[1][0] > 0
    return orthonormal, dot(rows[0], cross(rows[1], rows[2])) > 0


def require_rotation(rows: Rows, what: str) -> None:
    with np.errstate(all="ignore"):
        orthonormal, is_proper = rotation_tests(rows)
    checks.require(orthonormal, what, "is no rotation: its rows are not orthonormal")
    checks.require(is_proper, what, "is no rotation: it is a reflection (determinant -1)")


def is_last_row(row: Sequence[Any]) -> Any:
    """Whether it is that of a homogeneous matrix."""
    fits: Any = True
    for column, entry in enumerate(row, 1):
        fits = fits & (abs(entry - (column == len(row))) < 1e-6)
    return fits


def split_homogeneous(matrix: Any, size: int, what: str) -> tuple[Rows, list[Any]]:
    """The linear part and the translation of a matrix that acts on points of `size` numbers."""
    *rows, last = rows_of(matrix, size + 1, what)
    complaint = f"must end in the row {[0] * size + [1]}; it may be transposed"
    checks.require(is_last_row(last), what, complaint)
    return [row[:size] for row in rows], [row[size] for row in rows]


def homogeneous(rows: Rows, translation: Sequence[Any]) -> Rows:
    upper = [(*row, offset) for row, offset in zip(rows, translation, strict=True)]
    return [*upper, (0.0,) * len(rows) + (1.0,)]
