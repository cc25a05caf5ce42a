"""Fits a similarity to pairs of points in closed form (Umeyama, 1991), for each connected piece."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.geometry.rotation import SO3
from factree.initialize.similarity import Similarity
from factree.runtime.arrays import Floats, Indices, Mask

LEAST_IMPROVEMENT = 2.0
"""The factor by which a motion must lower the error, to be worth evaluating the whole cost."""
_CLOSE_PART = 0.03  # of the targets' spread: a close fit, where that is under a standard deviation
_MOST_REFITS = 50

Turning: TypeAlias = Literal["none", "yaw", "any"]


class Correspondences(NamedTuple):
    """Points of the map, and where measurements put them. Some directions may be unmeasured."""

    pieces: Indices
    has_loss: Mask
    sources: Floats
    targets: Floats  # the nearest positions that agree with the measurements
    projectors: Floats  # onto the measured directions
    weights: Floats  # one over the variance of a target
    rotations: Floats  # the matrices by which the measurements ask to turn the map
    rotation_weights: Floats

    def take(self, rows: Any) -> "Correspondences":
        return Correspondences(*(column[rows] for column in self))

    @classmethod
    def join(cls, parts: list["Correspondences"]) -> "Correspondences":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def best_rotation(products: Floats, turning: Turning) -> SO3:
    """The R that has the largest trace of R' products, and of several such the smallest."""
    if turning == "any":
        size = abs(products).max(axis=(1, 2), keepdims=True)
        left, _, right = np.linalg.svd(products + (1e-12 * size + 1e-300) * np.eye(3))
        left[..., 2] *= np.linalg.det(left @ right)[:, np.newaxis]
        return SO3.from_matrix(left @ right)
    vectors = np.zeros((len(products), 3))
    if turning == "yaw":
        sine = products[:, 1, 0] - products[:, 0, 1]
        cosine = products[:, 0, 0] + products[:, 1, 1]
        vectors[:, 2] = np.arctan2(sine, cosine)
    return SO3.exp(vectors)


class SimilarityFit:
    """Its similarities have a row for each of `pieces`."""

    def __init__(self, pairs: Correspondences) -> None:
        self.pieces, self._rows = np.unique(pairs.pieces, return_inverse=True)
        self._pairs = pairs
        self._robust_weights = np.ones(len(self._rows))
        self._mapped = pairs.sources
        self._counts = np.bincount(self._rows)
        centres = self._sum(pairs.targets) / self._counts[:, np.newaxis]
        squares = ((pairs.targets - centres[self._rows]) ** 2).sum(axis=1)
        spreads = np.sqrt(self._sum(pairs.weights * squares) / self._counts)[self._rows]
        self._close_errors = np.where(spreads > 0, np.minimum(_CLOSE_PART * spreads, 1), 1)

    def _sum(self, rows: NDArray[Any]) -> Floats:
        columns = rows.reshape(len(rows), -1).T
        sums = np.stack([np.bincount(self._rows, column) for column in columns], axis=-1)
        return np.asarray(sums, np.float64).reshape(-1, *rows.shape[1:])

    def _offsets(self) -> Floats:
        pairs = self._pairs
        return (pairs.projectors @ (self._mapped - pairs.targets)[..., np.newaxis])[..., 0]

    def _errors(self) -> Floats:
        """In standard deviations, and no less than those of a close fit."""
        squares = self._pairs.weights * (self._offsets() ** 2).sum(axis=1)
        return np.asarray(np.maximum(np.sqrt(squares), self._close_errors), np.float64)

    def _typical_errors(self) -> Floats:
        """Geometric means, which gross outliers hardly raise."""
        return np.exp(self._sum(np.log(self._errors())) / self._counts)

    def _least_squares(self, turning: Turning, with_scale: bool) -> Similarity:
        pairs = self._pairs
        weights = (self._robust_weights * pairs.weights)[:, np.newaxis]
        targets = self._mapped - self._offsets()
        centre = self._sum(weights * pairs.sources) / self._sum(weights)
        target = self._sum(weights * targets) / self._sum(weights)
        arms = pairs.sources - centre[self._rows]
        target_arms = targets - target[self._rows]
        products = self._sum((weights * target_arms)[..., np.newaxis] * arms[:, np.newaxis])
        rotation_weights = self._robust_weights * pairs.rotation_weights / 2
        rotations = self._sum(rotation_weights[:, np.newaxis, np.newaxis] * pairs.rotations)
        rotation = best_rotation(products + rotations, turning)
        scale = np.ones(len(centre))
        if with_scale:
            spread = self._sum(weights * arms * arms).sum(axis=1)
            agreement = (rotation.to_matrix() * products).sum(axis=(1, 2))
            np.divide(agreement, spread, out=scale, where=(agreement > 0) & (spread > 0))
        return Similarity(rotation.params, scale, centre, target)

    def _reweighted(self, turning: Turning, with_scale: bool) -> Similarity:
        """Pairs with a loss get Geman-McClure weights, whose width shrinks with the error."""
        for _ in range(_MOST_REFITS):
            motion = self._least_squares(turning, with_scale)
            before = self._mapped
            self._mapped = motion.take(self._rows).apply(self._pairs.sources)
            widths = 3 * self._typical_errors()[self._rows]
            weights = 1 / (1 + (self._errors() / widths) ** 2) ** 2
            self._robust_weights = np.where(self._pairs.has_loss, weights, 1.0)
            moves = self._pairs.weights * ((self._mapped - before) ** 2).sum(axis=1)
            if (moves < (0.01 * widths) ** 2).all():
                break
        return motion

    def candidates(self, is_planar: bool) -> Iterator[Similarity]:
        """Fits with more and more freedom, since relative factors may measure gravity or scale."""
        freedoms: list[tuple[Turning, bool]] = [("none", False), ("yaw", False)]
        freedoms += [("yaw", True)] if is_planar else [("any", False), ("any", True)]
        least = self._typical_errors()
        for turning, with_scale in freedoms:
            motion = self._reweighted(turning, with_scale)
            errors = self._typical_errors()
            if (LEAST_IMPROVEMENT * errors < least).any():
                least = np.minimum(least, errors)
                yield motion
