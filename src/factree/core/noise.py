"""Gaussian noise on a residual."""

import contextlib
import functools
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.errors import NoiseError, ShapeError
from factree.geometry import checks

Matrices = NDArray[Any]

# With the diagonal scaled to 1, rounding in a text file moves an eigenvalue by less than this.
_ROUNDING = 1e-4
_NULL = 1e-14  # and that of doubles by less than this, whose root would be a false measurement


upper_triangle = functools.lru_cache(16)(np.triu_indices)  # making them takes 15 microseconds


def _refuse(bad: NDArray[np.bool_], what: str, complaint: str) -> None:
    checks.require(~bad, what, complaint, NoiseError)


def _square_matrices(value: ArrayLike, what: str, *, symmetric: bool) -> Matrices:
    matrices = checks.as_array(value, what)
    if matrices.ndim < 2 or not 0 < matrices.shape[-1] == matrices.shape[-2]:
        raise ShapeError(f"{what} must have shape (..., m, m), not {matrices.shape}.")
    checks.require(np.isfinite(matrices).all(axis=(-2, -1)), what, "holds NaN or infinity")
    if symmetric and not np.array_equal(matrices, matrices.swapaxes(-1, -2)):
        scale = _diagonal_scale(matrices)
        lopsided = abs(matrices - matrices.swapaxes(-1, -2)) > 1e-6 * scale * scale.swapaxes(-1, -2)
        _refuse(lopsided.any(axis=(-2, -1)), what, "is not symmetric")
        matrices = (matrices + matrices.swapaxes(-1, -2)) / 2
    return matrices


def _diagonal_scale(matrices: Matrices) -> Matrices:
    """Shape (..., m, 1): roots of the diagonal, kept away from zero."""
    diagonal = abs(np.diagonal(matrices, axis1=-2, axis2=-1))
    least = 1e-8 * abs(matrices).max(axis=(-2, -1))[..., np.newaxis] + 1e-300
    scale: Matrices = np.sqrt(np.maximum(diagonal, least))[..., np.newaxis]
    return scale


def _triangular(roots: Matrices) -> Matrices:
    """Upper triangular R with R' R = W' W, for each W."""
    return np.asarray(np.linalg.qr(roots, mode="r"))


def information_roots(matrices: Matrices) -> tuple[Matrices, NDArray[np.bool_]]:
    """Upper triangular R with R' R = each symmetric matrix, and which matrices are indefinite.

    Negative eigenvalues are taken as zero.
    """
    with contextlib.suppress(np.linalg.LinAlgError):
        roots = np.ascontiguousarray(np.linalg.cholesky(matrices).swapaxes(-1, -2))
        pivots, diagonal = (np.diagonal(m, axis1=-2, axis2=-1) for m in (roots, matrices))
        if (pivots * pivots > _NULL * diagonal).all():
            return roots, np.zeros(matrices.shape[:-2], np.bool_)
    scale = _diagonal_scale(matrices)
    eigenvalues, vectors = np.linalg.eigh(matrices / scale / scale.swapaxes(-1, -2))
    lengths = np.sqrt(np.where(eigenvalues > _NULL, eigenvalues, 0))
    roots = _triangular(lengths[..., np.newaxis] * (vectors * scale).swapaxes(-1, -2))
    return roots, eigenvalues[..., 0] < -_ROUNDING


class Noise:
    """The uncertainty of a residual: one model for all factors of a call, or one for each.

    The last axis is always the residual's, so one sigma for each of n factors has shape (n, 1).
    """

    __slots__ = ("is_diagonal", "numbers", "root")

    root: NDArray[np.float64]
    """The square-root information: its diagonal, or its upper triangle by rows."""

    numbers: tuple[float, ...]  # those of `root` if it is one model for all factors; else none

    is_diagonal: bool

    def __init__(self, *_: Any, **__: Any) -> None:
        raise NoiseError("Say what the numbers are: ft.Noise.sigma, .covariance or .information.")

    @classmethod
    def _of(cls, root: NDArray[np.float64], *, is_diagonal: bool) -> Self:
        noise = object.__new__(cls)
        noise.root = np.ascontiguousarray(root)
        noise.is_diagonal = is_diagonal
        noise.numbers = tuple(root.tolist()) if root.ndim == 1 else ()
        return noise

    @classmethod
    def from_triangle(cls, upper: Matrices) -> Self:
        """From finite upper triangular square roots of the information, unchecked."""
        size = upper.shape[-1]
        diagonal = np.diagonal(upper, axis1=-2, axis2=-1)
        if size > 1 and np.count_nonzero(upper) == np.count_nonzero(diagonal):
            return cls._of(diagonal, is_diagonal=True)
        return cls._of(upper[(..., *upper_triangle(size))], is_diagonal=False)

    @classmethod
    def sigma(cls, sigma: ArrayLike) -> Self:
        """Independent components: one standard deviation for all, or shape (..., m)."""
        sigmas = np.atleast_1d(checks.as_array(sigma, "sigma"))
        if not ((sigmas > 1e-150) & (sigmas < np.inf)).all():
            checks.require(np.isfinite(sigmas), "sigma", "is NaN or infinite")
            _refuse(sigmas <= 1e-150, "sigma", "must be positive. graph.fix holds a value exactly")
        return cls._of(1 / sigmas, is_diagonal=True)

    @classmethod
    def covariance(cls, covariance: ArrayLike) -> Self:
        """From positive definite matrices of shape (..., m, m)."""
        matrices = _square_matrices(covariance, "The covariance", symmetric=True)
        try:  # with the order reversed, the factor's inverse comes out upper triangular
            lower = np.linalg.cholesky(matrices[..., ::-1, ::-1])
        except np.linalg.LinAlgError:
            scale = _diagonal_scale(matrices)
            least = np.linalg.eigvalsh(matrices / scale / scale.swapaxes(-1, -2))[..., 0]
            _refuse(least <= max(least.min(), 0), "The covariance", "is not positive definite")
            raise
        return cls.from_triangle(np.triu(np.linalg.inv(lower)[..., ::-1, ::-1]))

    @classmethod
    def information(cls, information: ArrayLike) -> Self:
        """From inverse covariances of shape (..., m, m). Singular ones are allowed."""
        what = "The information matrix"
        roots, indefinite = information_roots(_square_matrices(information, what, symmetric=True))
        _refuse(indefinite, what, "is indefinite: it has a negative eigenvalue")
        return cls.from_triangle(roots)

    @classmethod
    def sqrt_information(cls, root: ArrayLike) -> Self:
        """From matrices W of shape (..., m, m) whose W' W is the information."""
        matrices = _square_matrices(root, "The square-root information", symmetric=False)
        return cls.from_triangle(_triangular(matrices))

    @property
    def size(self) -> int | None:
        """The length of the residual, or None if one sigma serves any length."""
        width = self.root.shape[-1]
        if self.is_diagonal:
            return None if width == 1 else width
        return math.isqrt(2 * width)

    def to_sqrt_information(self) -> Matrices:
        """Upper triangular matrices of shape (..., m, m). One sigma for any length has m = 1."""
        size = self.size or 1
        rows = self.root.reshape(-1, self.root.shape[-1])
        matrices = root_matrices(rows, size, is_diagonal=self.is_diagonal)
        return matrices.reshape(*self.root.shape[:-1], size, size)

    def to_information(self) -> Matrices:
        root = self.to_sqrt_information()
        information: Matrices = root.swapaxes(-1, -2) @ root
        return information

    def to_covariance(self) -> Matrices:
        root = self.to_sqrt_information()
        pivots = np.diagonal(root, axis1=-2, axis2=-1)
        is_null = pivots**2 <= _NULL * (root**2).sum(axis=-2)
        _refuse(is_null.any(axis=-1), "The information", "is singular, so it has no covariance")
        inverse = np.linalg.inv(root)
        covariance: Matrices = inverse @ inverse.swapaxes(-1, -2)
        return covariance

    def __repr__(self) -> str:
        form = "diagonal" if self.is_diagonal else "full"
        return f"<{form} Noise of size {self.size or 'any'}, batch {self.root.shape[:-1]}>"


def root_matrices(root: NDArray[np.float64], size: int, *, is_diagonal: bool) -> Matrices:
    """Rows of `Noise.root` as matrices."""
    matrices = np.zeros((len(root), size, size))
    rows, columns = np.diag_indices(size) if is_diagonal else upper_triangle(size)
    matrices[:, rows, columns] = root
    return matrices
