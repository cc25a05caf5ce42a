"""Rotations and rigid motions of the plane. Both store the angle itself."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.scalars import atan2, cos, rint, sin, stack
from factree.errors import VariableTypeError
from factree.geometry import checks, matrices, series
from factree.geometry.manifold import LieGroup


def wrap_angle(angle: Any) -> Any:
    """The same direction as an angle from -pi to pi. An angle in that range keeps its bits."""
    return angle - math.tau * rint(angle * (1 / math.tau))


def _rotate(angle: Any, x: Any, y: Any) -> tuple[Any, Any]:
    cosine = cos(angle)
    sine = sin(angle)
    return cosine * x - sine * y, sine * x + cosine * y


class SO2(LieGroup):
    """A rotation of the plane. Stored and tangent: the angle in radians."""

    size = 1
    dim = 1
    point_size = 2
    _identity = (0.0,)

    __slots__ = ()

    @classmethod
    def from_angle(cls, angle: ArrayLike) -> Self:
        return cls.of([checks.scalar(angle, "The angle")])

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        return cls.from_angle(array)

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        return cls.from_rows(matrices.rows_of(matrix, 2, "The matrix"))

    @classmethod
    def from_rows(cls, rows: matrices.Rows) -> Self:
        matrices.require_rotation(rows, "The matrix")
        return cls.of([atan2(rows[1][0] - rows[0][1], rows[0][0] + rows[1][1])])

    @property
    def angle(self) -> Any:
        """From -pi to pi."""
        return wrap_angle(self.components[0])

    def rows(self) -> matrices.Rows:
        cosine = cos(self.components[0])
        sine = sin(self.components[0])
        return [(cosine, -sine), (sine, cosine)]

    def inverse(self) -> Self:
        return self.of([-self.components[0]])

    def normalized(self) -> Self:
        return self.of([self.angle])

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        return cls.of(tangent)

    def _log(self) -> Sequence[Any]:
        return [self.angle]

    def _compose(self, other: Self) -> Self:
        return self.of([self.components[0] + other.components[0]])

    def _act(self, *point: Any) -> Sequence[Any]:
        return _rotate(self.components[0], *point)

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        return tangent

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        return [0.0]


class SE2(LieGroup):
    """A pose in the plane. Stored: x, y, angle. Tangent: translation, then rotation."""

    size = 3
    dim = 3
    point_size = 2
    _identity = (0.0, 0.0, 0.0)

    __slots__ = ()

    @classmethod
    def from_xytheta(cls, xytheta: ArrayLike) -> Self:
        return cls.of(checks.components(xytheta, 3, "xytheta"))

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        numbers = checks.shaped(array, (3,), "SE2 (x, y, theta)")
        if numbers.shape[-2:] == (3, 3) and np.all(numbers[..., 2, :] == (0, 0, 1)):
            raise VariableTypeError(
                "These numbers may be a matrix or three poses. "
                "Use ft.SE2.from_matrix or ft.SE2.from_xytheta."
            )
        return cls(numbers)

    @classmethod
    def from_parts(cls, *, translation: ArrayLike, rotation: SO2) -> Self:
        if not isinstance(rotation, SO2):
            raise VariableTypeError("The rotation must be an SO2, such as SO2.from_angle(...).")
        return cls.of([*checks.components(translation, 2, "The translation"), *rotation.components])

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        rows, translation = matrices.split_homogeneous(matrix, 2, "The matrix")
        return cls.of([*translation, *SO2.from_rows(rows).components])

    @property
    def translation(self) -> NDArray[Any]:
        return self.params[..., :2]

    @property
    def rotation(self) -> SO2:
        return SO2.of(self.components[2:])

    @property
    def x(self) -> Any:
        return self.components[0]

    @property
    def y(self) -> Any:
        return self.components[1]

    @property
    def angle(self) -> Any:
        """From -pi to pi."""
        return wrap_angle(self.components[2])

    def to_xytheta(self) -> NDArray[Any]:
        return stack(self.normalized().components)

    def rows(self) -> matrices.Rows:
        return matrices.homogeneous(self.rotation.rows(), self.components[:2])

    def inverse(self) -> Self:
        x, y, angle = self.components
        return self.of((*_rotate(-angle, -x, -y), -angle))

    def normalized(self) -> Self:
        return self.of((self.x, self.y, self.angle))

    def shift(self, delta: Any) -> Self:
        step = checks.components(delta, 3, "The step")
        return self.of([a + b for a, b in zip(self.components, step, strict=True)]).normalized()

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        x, y, angle = tangent
        square = angle * angle
        along = series.sinc(square)
        across = angle * series.cosine_remainder(square)
        return cls.of((along * x - across * y, across * x + along * y, angle))

    def _log(self) -> Sequence[Any]:
        x, y, angle = self.normalized().components
        square = angle * angle
        along = series.half_cosine(square) / (2 * series.half_sinc(square))
        return along * x + angle / 2 * y, along * y - angle / 2 * x, angle

    def _compose(self, other: Self) -> Self:
        (x, y, angle) = self.components
        (forward, left, turn) = other.components
        across, up = _rotate(angle, forward, left)
        return self.of((x + across, y + up, angle + turn))

    def _act(self, *point: Any) -> Sequence[Any]:
        x, y, angle = self.components
        across, up = _rotate(angle, *point)
        return x + across, y + up

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        x, y, angle = self.components
        forward, left, turn = tangent
        across, up = _rotate(angle, forward, left)
        return across + turn * y, up - turn * x, turn

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        return b[2] * a[1] - a[2] * b[1], a[2] * b[0] - b[2] * a[0], 0.0
