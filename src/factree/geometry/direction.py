"""Directions in space."""

import math
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from factree.autodiff.scalars import stack, where
from factree.geometry import checks, series
from factree.geometry.manifold import LieGroup, Manifold
from factree.geometry.matrices import dot, matrix_of
from factree.geometry.rotation import SO3, rotate, unit


class Unit3(Manifold):
    """A unit vector. Tangent: two angles, along the columns of `basis()`."""

    size = 3
    dim = 2

    __slots__ = ()

    @classmethod
    def from_vector(cls, vector: ArrayLike) -> Self:
        """The direction of a vector of any length but zero."""
        parts = checks.components(vector, 3, "The vector")
        checks.require(dot(parts, parts) > 0, "The vector", "has no direction: it is zero or NaN")
        return cls.of(unit(parts))

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        return cls.from_vector(array)

    @property
    def vector(self) -> NDArray[Any]:
        return self.params

    def _axes(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # The x and y axes, carried along the great circle from the nearer pole.
        x, y, z = self.components
        sign = where(z < 0, -1.0, 1.0)
        bend = 1 / (1 + sign * z)
        first = (1 - x * x * bend, -x * y * bend, -sign * x)
        return first, (-sign * x * y * bend, sign * (1 - y * y * bend), -y)

    def basis(self) -> NDArray[Any]:
        """Shape (..., 3, 2): orthonormal columns that are perpendicular to the vector."""
        return matrix_of(list(zip(*self._axes(), strict=True)))

    def retract(self, delta: Any) -> Self:
        step = checks.components(delta, 2, "The step")
        square = dot(step, step)
        along = 1 - square * series.cosine_remainder(square)
        across = series.sinc(square)
        weights = along, across * step[0], across * step[1]
        frame = zip(self.components, *self._axes(), strict=True)
        return self.of(unit([dot(weights, row) for row in frame]))

    def local(self, other: Self) -> NDArray[Any]:
        first, second = (dot(axis, other.components) for axis in self._axes())
        square = first * first + second * second
        cosine = dot(self.components, other.components)
        scale = series.angle_over_sine(square, cosine)
        opposite = (square == 0) & (cosine < 0)
        return stack([where(opposite, math.pi, scale * first), scale * second])

    def check(self, what: str) -> None:
        square = dot(self.components, self.components)
        checks.require(abs(square - 1) < 1e-9, what, "is not of unit length")

    def _moved_by(self, transform: LieGroup) -> Self:
        if not isinstance(transform, SO3):
            return super()._moved_by(transform)
        return self.of(rotate(transform.components, self.components))
