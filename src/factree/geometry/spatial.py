"""Rigid motions and similarities of space."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike, NDArray

from factree.autodiff.bulk import bulk_shape, evaluate
from factree.autodiff.scalars import exp, expm1, log, polynomial, sqrt, stack, unstack, where
from factree.errors import MissingPackageError
from factree.geometry import checks, matrices, series
from factree.geometry.manifold import LieGroup
from factree.geometry.matrices import cross, dot
from factree.geometry.rotation import (
    SO3,
    quaternion_product,
    refuse_plain_array,
    require_unit_quaternion,
    rotate,
    skew_polynomial,
)

if TYPE_CHECKING:
    from scipy.spatial.transform import RigidTransform


def _parts(translation: ArrayLike, rotation: SO3) -> list[Any]:
    if not isinstance(rotation, SO3):
        raise refuse_plain_array("SO3", "from_xyzw")
    return [*checks.components(translation, 3, "The translation"), *rotation.components]


def _inverse_pose(*parts: Any) -> tuple[Any, ...]:
    x, y, z, qx, qy, qz, qw = parts
    back = (-qx, -qy, -qz, qw)
    return *rotate(back, (-x, -y, -z)), *back


def _similarity_adjoint(parts: Sequence[Any], tangent: Sequence[Any]) -> list[Any]:
    translation = parts[:3]
    linear = rotate(parts[3:7], tangent[:3])
    angular = rotate(parts[3:7], tangent[3:6])
    weights = parts[7], 1.0, -tangent[6]
    terms = zip(linear, cross(translation, angular), translation, strict=True)
    return [*(dot(weights, row) for row in terms), *angular, tangent[6]]


def _similarity_bracket(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    weights = 1.0, -1.0, a[6], -b[6]
    terms = zip(cross(a[3:6], b[:3]), cross(b[3:6], a[:3]), b[:3], a[:3], strict=True)
    return [*(dot(weights, row) for row in terms), *cross(a[3:6], b[3:6]), 0.0]


class _SpatialPose(LieGroup):
    """Stored: translation, quaternion, then whatever else the group has."""

    point_size = 3

    __slots__ = ()

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        raise refuse_plain_array(cls.__name__, "from_parts" if cls.size > 7 else "from_xyz_xyzw")

    @property
    def translation(self) -> NDArray[Any]:
        return self.params[..., :3]

    @property
    def rotation(self) -> SO3:
        return SO3.of(self.components[3:7])

    def normalized(self) -> Self:
        parts = self.components
        return self.of((*parts[:3], *self.rotation.normalized().components, *parts[7:]))

    def _without_drift(self) -> Self:
        parts = self.components
        return self.of((*parts[:3], *self.rotation._without_drift().components, *parts[7:]))

    def shift(self, delta: Any) -> Self:
        parts = self.components
        step = checks.components(delta, self.dim, "The step")
        moved = [a + b for a, b in zip(parts[:3], step[:3], strict=True)]
        turned = self.rotation.shift(stack(step[3:6])).components
        scaled = [a * exp(b) for a, b in zip(parts[7:], step[6:], strict=True)]
        return self.of((*moved, *turned, *scaled))

    def check(self, what: str) -> None:
        require_unit_quaternion(self.components[3:7], what)


class SE3(_SpatialPose):
    """A pose in space. Stored: x, y, z, then a unit quaternion x, y, z, w.

    Tangent: translation, then rotation.
    """

    size = 7
    dim = 6
    _identity = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0)

    __slots__ = ()

    @classmethod
    def from_parts(cls, *, translation: ArrayLike, rotation: SO3) -> Self:
        return cls.of(_parts(translation, rotation))

    @classmethod
    def from_xyz_xyzw(cls, numbers: ArrayLike) -> Self:
        parts = checks.components(numbers, 7, "xyz_xyzw")
        return cls.of((*parts[:3], *SO3.from_components(parts[3:]).components))

    @classmethod
    def from_xyz_wxyz(cls, numbers: ArrayLike) -> Self:
        parts = checks.components(numbers, 7, "xyz_wxyz")
        return cls.of((*parts[:3], *SO3.from_components((*parts[4:], parts[3])).components))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        if (single := cls._from_single_matrix(matrix)) is not None:
            return single
        rows, translation = matrices.split_homogeneous(matrix, 3, "The matrix")
        return cls.of((*translation, *SO3.from_rows(rows).components))

    @classmethod
    def _from_entries(cls, *entries: Any) -> Sequence[Any]:
        *vector, w = SO3._from_entries(*entries[:3], *entries[4:7], *entries[8:11])
        w = where(matrices.is_last_row(entries[12:]), w, math.nan)
        return *entries[3:12:4], *vector, w

    @classmethod
    def from_scipy(cls, transform: "RigidTransform") -> Self:
        rotation = SO3.from_scipy(transform.rotation)
        return cls.from_parts(translation=transform.translation, rotation=rotation)

    def to_xyz_xyzw(self) -> NDArray[Any]:
        return stack(self.components)

    def to_xyz_wxyz(self) -> NDArray[Any]:
        parts = self.components
        return stack((*parts[:3], parts[6], *parts[3:6]))

    def rows(self) -> matrices.Rows:
        return matrices.homogeneous(self.rotation.rows(), self.components[:3])

    def to_scipy(self) -> "RigidTransform":
        try:
            from scipy.spatial.transform import RigidTransform
        except ImportError:
            raise MissingPackageError(
                "SE3.to_scipy needs the RigidTransform of SciPy 1.16: pip install 'scipy>=1.16'"
            ) from None
        return RigidTransform.from_components(self.translation, self.rotation.to_scipy())

    def inverse(self) -> Self:
        parts = self.components
        if type(parts[0]) is float and (own := self._single.inverse(parts)) is not NotImplemented:
            return self.of(own)
        if bulk_shape(parts) is None:
            return self.of(_inverse_pose(*parts))
        return self.of(unstack(evaluate(_inverse_pose, parts)))

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        axis = tangent[3:]
        square = dot(axis, axis)
        coefficients = 1.0, series.cosine_remainder(square), series.sine_remainder(square)
        translation = skew_polynomial(coefficients, axis, tangent[:3])
        return cls.of((*translation, *SO3._exp(*axis).components))

    def _log(self) -> Sequence[Any]:
        axis, cotangent = self.rotation.log_and_cotangent()
        coefficients = 1.0, -0.5, series.cotangent_remainder(dot(axis, axis), cotangent)
        return [*skew_polynomial(coefficients, axis, self.components[:3]), *axis]

    def _compose(self, other: Self) -> Self:
        x, y, z, *turn = self.components
        theirs = other.components
        dx, dy, dz = rotate(turn, theirs[:3])
        return self.of((x + dx, y + dy, z + dz, *quaternion_product(turn, theirs[3:])))

    def _act(self, *point: Any) -> Sequence[Any]:
        x, y, z, *turn = self.components
        dx, dy, dz = rotate(turn, point)
        return x + dx, y + dy, z + dz

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        return _similarity_adjoint((*self.components, 1.0), (*tangent, 0.0))[:6]

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        return _similarity_bracket((*a, 0.0), (*b, 0.0))[:6]


def _similarity_integral(log_scale: Any, square: Any) -> tuple[Any, Any, Any]:
    """(exp(M) - I) / M for M = log_scale I + W, as the coefficients of I, W and W^2.

    W is the cross product with a vector whose squared length is `square`, so W^3 = -square W.
    """
    reciprocals = [1 / math.factorial(k + 1) for k in range(12)]
    flat = abs(log_scale) < 0.1
    constant = where(
        flat, polynomial(log_scale, reciprocals), expm1(log_scale) / where(flat, 1, log_scale)
    )

    a, b, c = reciprocals[-1], 0.0, 0.0
    for reciprocal in reciprocals[-2::-1]:
        a, b, c = a * log_scale + reciprocal, a + b * log_scale - c * square, b + c * log_scale

    size = log_scale * log_scale + square
    near = size < 0.01
    size = where(near, 1.0, size)
    scale = exp(log_scale)
    sine = scale * series.sinc(square) - constant
    cosine = scale * series.cosine_remainder(square)
    return (
        constant,
        where(near, b, (log_scale * sine + square * cosine) / size),
        where(near, c, (log_scale * cosine - sine) / size),
    )


class Sim3(_SpatialPose):
    """A similarity, p -> s R p + t. Stored: t, a unit quaternion x, y, z, w, then s.

    Tangent: translation, rotation, then the logarithm of the scale.
    """

    size = 8
    dim = 7
    _identity = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0)

    __slots__ = ()

    @classmethod
    def from_parts(cls, *, translation: ArrayLike, rotation: SO3, scale: ArrayLike) -> Self:
        value = cls.of((*_parts(translation, rotation), checks.scalar(scale, "The scale")))
        checks.require(value.scale > 0, "The scale", "must be positive")
        return value

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        rows, translation = matrices.split_homogeneous(matrix, 3, "The matrix")
        scale = sqrt(sum(dot(row, row) for row in rows) / 3)
        checks.require(scale > 0, "The matrix", "is no similarity: its scale is not positive")
        rotation = SO3.from_rows([tuple(entry / scale for entry in row) for row in rows])
        return cls.of((*translation, *rotation.components, scale))

    @property
    def scale(self) -> Any:
        return self.components[7]

    def rows(self) -> matrices.Rows:
        rows = [tuple(self.scale * entry for entry in row) for row in self.rotation.rows()]
        return matrices.homogeneous(rows, self.components[:3])

    def inverse(self) -> Self:
        back = self.rotation.inverse().components
        shrink = 1 / self.scale
        return self.of((*(-shrink * t for t in rotate(back, self.components[:3])), *back, shrink))

    def check(self, what: str) -> None:
        super().check(what)
        checks.require(self.scale > 0, what, "has a scale that is not positive")

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        axis = tangent[3:6]
        log_scale = tangent[6]
        integral = _similarity_integral(log_scale, dot(axis, axis))
        translation = skew_polynomial(integral, axis, tangent[:3])
        return cls.of((*translation, *SO3._exp(*axis).components, exp(log_scale)))

    def _log(self) -> Sequence[Any]:
        axis = self.rotation._log()
        log_scale = log(self.scale)
        square = dot(axis, axis)
        a, b, c = _similarity_integral(log_scale, square)
        real = a - square * c
        size = real * real + square * b * b
        inverse = 1 / a, -b / size, (b * b - c * real) / (a * size)
        return [*skew_polynomial(inverse, axis, self.components[:3]), *axis, log_scale]

    def _compose(self, other: Self) -> Self:
        mine = self.components
        theirs = other.components
        turn = quaternion_product(mine[3:7], theirs[3:7])
        return self.of((*self._act(*theirs[:3]), *turn, mine[7] * theirs[7]))

    def _act(self, *point: Any) -> Sequence[Any]:
        x, y, z, *turn, scale = self.components
        dx, dy, dz = rotate(turn, point)
        return x + scale * dx, y + scale * dy, z + scale * dz

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        return _similarity_adjoint(self.components, tangent)

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        return _similarity_bracket(a, b)
