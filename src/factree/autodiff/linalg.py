"""`np.linalg` on small traced matrices. Pivots are chosen by `where`, as the compiled code runs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.arrays import traced
from factree.errors import ShapeError


def _matrix(value: Any, name: str) -> NDArray[Any]:
    """A copy of one square matrix, as a traced array even if its entries are constants."""
    matrix: NDArray[Any] = traced(np.array(value, object))
    if len(shape := np.shape(matrix)) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ShapeError(
            f"In a factor, np.linalg.{name} takes one square matrix, not an array of shape {shape}."
        )
    return matrix


def _largest_first(rows: NDArray[Any], size_of: Callable[[NDArray[Any]], Any]) -> Any:
    """Swap the largest row to the top, in place. Gives the sign of the permutation."""
    sign: Any = 1.0
    largest = size_of(rows[0])
    for index in range(1, len(rows)):
        size = size_of(rows[index])
        is_larger = size > largest
        rows[[0, index]] = np.where(is_larger, rows[[index, 0]], rows[[0, index]])
        largest = _choose(is_larger, size, largest)
        sign = _choose(is_larger, -sign, sign)
    return sign


def _choose(test: Any, chosen: Any, otherwise: Any) -> Any:
    return np.where(test, traced(np.array([chosen], object)), otherwise)[0]


def _leading_size(row: NDArray[Any]) -> Any:
    return abs(row[0])


def solve(a: Any, b: Any) -> NDArray[Any]:
    """Gaussian elimination with partial pivoting."""
    matrix = _matrix(a, "solve")
    size = len(matrix)
    shape = np.shape(b)
    if len(shape) not in (1, 2) or shape[0] != size:
        raise ShapeError(f"np.linalg.solve needs a right side of {size} rows, not shape {shape}.")
    rows: NDArray[Any] = np.column_stack([matrix, b])
    for k in range(size):
        rest = rows[k:, k:]
        _largest_first(rest, _leading_size)
        rest[1:, 1:] -= np.outer(rest[1:, 0] / rest[0, 0], rest[0, 1:])
    solution = rows[:, size:]
    for k in reversed(range(size)):
        solution[k] /= rows[k, k]
        solution[:k] -= np.outer(rows[:k, k], solution[k])
    return solution.reshape(shape)


def inv(a: Any) -> NDArray[Any]:
    matrix = _matrix(a, "inv")
    return solve(matrix, np.eye(len(matrix)))


def _determinant_factors(matrix: NDArray[Any]) -> list[Any]:
    """Signed pivots whose product is the determinant.

    With complete pivoting only the last pivot of a matrix of rank n - 1 is zero, so the derivative
    is right at singular matrices too.
    """
    factors = []
    for k in range(len(matrix)):
        rest = matrix[k:, k:]
        sign = _largest_first(rest.T, lambda column: abs(column).max())
        sign = sign * _largest_first(rest, _leading_size)
        pivot = rest[0, 0]
        rest[1:, 1:] -= np.outer(rest[1:, 0] / _choose(pivot == 0, 1.0, pivot), rest[0, 1:])
        factors.append(sign * pivot)
    return factors


def det(a: Any) -> Any:
    return functools.reduce(np.multiply, _determinant_factors(_matrix(a, "det")))


_SlogdetResult = type(np.linalg.slogdet(np.eye(1)))


def slogdet(a: Any) -> Any:
    factors = traced(np.array(_determinant_factors(_matrix(a, "slogdet")), object))
    return _SlogdetResult(np.sign(factors).prod(), np.log(abs(factors)).sum())


def cholesky(a: Any, *, upper: bool = False) -> NDArray[Any]:
    """Like NumPy's, it reads one triangle. A matrix that is not positive definite gives NaN."""
    matrix = _matrix(a, "cholesky")
    lower = matrix.T if upper else matrix
    for k in range(len(lower)):
        rest = lower[k:, k:]
        rest[:1, 0] = np.sqrt(rest[:1, 0])
        rest[0, 1:] = 0.0
        rest[1:, 0] /= rest[0, 0]
        rest[1:, 1:] -= np.outer(rest[1:, 0], rest[1:, 0])
    return matrix
