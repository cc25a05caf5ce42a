"""Information matrices as the records hold them: upper triangles, by rows."""

import numpy as np
from numpy.typing import NDArray

from factree.core.noise import information_roots, upper_triangle
from factree.runtime.arrays import Floats


def triangle_count(size: int) -> int:
    return size * (size + 1) // 2


def from_triangles(triangles: Floats, size: int, *, symmetric: bool = True) -> Floats:
    """Matrices from their upper triangles by rows."""
    rows, columns = upper_triangle(size)
    matrices = np.zeros((len(triangles), size, size))
    matrices[:, rows, columns] = triangles
    if symmetric:
        matrices[:, columns, rows] = triangles
    return matrices


def to_triangles(matrices: Floats) -> Floats:
    rows, columns = upper_triangle(matrices.shape[-1])
    return matrices[:, rows, columns]


def for_quaternion_error(information: Floats) -> Floats:
    """Information on translation and angles, as that on g2o's error, which has half-angles."""
    scale = np.array([1.0, 1.0, 1.0, 2.0, 2.0, 2.0])
    scaled: Floats = information * np.outer(scale, scale)
    return scaled


def inverse_covariances(triangles: Floats, size: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Information matrices, and which of the covariances are not positive definite."""
    covariances = from_triangles(triangles, size)
    unusable = is_not_definite(covariances)
    covariances[unusable] = np.eye(size)
    return np.asarray(np.linalg.inv(covariances), np.float64), unusable


def is_not_definite(matrices: Floats) -> NDArray[np.bool_]:
    fails = np.asarray((np.diagonal(matrices, axis1=1, axis2=2) <= 0).any(axis=1))
    with np.errstate(all="ignore"):  # only the others need factorising
        roots, is_indefinite = information_roots(matrices[~fails].clip(-1e150, 1e150))
    fails[~fails] = is_indefinite | (np.diagonal(roots, axis1=1, axis2=2) == 0).any(axis=1)
    return fails
