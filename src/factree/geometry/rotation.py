"""Rotations of space, stored as unit quaternions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.bulk import bulk_shape, evaluate
from factree.autodiff.expr import Expr
from factree.autodiff.scalars import atan2, cos, sin, sqrt, stack, unstack, where
from factree.errors import VariableTypeError
from factree.geometry import checks, matrices, series
from factree.geometry.manifold import LieGroup
from factree.geometry.matrices import cross, dot
from factree.geometry.planar import wrap_angle

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

# Wide enough for a quaternion printed to two decimals.
QUATERNION_TOLERANCE = 0.02
# Errors of a quaternion's squared length: what is left alone, and what is no longer rounding.
_LEAST_DRIFT = 1e-13
_MOST_DRIFT = 1e-9


def quaternion_product(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    ax, ay, az, aw = a
    bx, by, bz, bw = b
    return (
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by + ay * bw + az * bx - ax * bz,
        aw * bz + az * bw + ax * by - ay * bx,
        aw * bw - ax * bx - ay * by - az * bz,
    )


def rotate(quaternion: Sequence[Any], point: Sequence[Any]) -> tuple[Any, Any, Any]:
    x, y, z, w = quaternion
    px, py, pz = point
    tx, ty, tz = 2 * (y * pz - z * py), 2 * (z * px - x * pz), 2 * (x * py - y * px)
    return (
        px + w * tx + (y * tz - z * ty),
        py + w * ty + (z * tx - x * tz),
        pz + w * tz + (x * ty - y * tx),
    )


def unit(vector: Sequence[Any]) -> list[Any]:
    """`vector` at unit length. One that has it to rounding keeps its bits."""
    square = dot(vector, vector)
    if isinstance(square, Expr):
        scale = 1 / sqrt(square)
    else:
        scale = where(abs(square - 1) < 2e-15, 1.0, 1 / sqrt(square))
    return [part * scale for part in vector]


def require_unit_quaternion(quaternion: Sequence[Any], what: str) -> None:
    x, y, z, w = quaternion
    is_unit = abs(x * x + y * y + z * z + w * w - 1) < _MOST_DRIFT
    checks.require(is_unit, what, "has a quaternion whose length is not 1")


def refuse_plain_array(name: str, example: str) -> VariableTypeError:
    return VariableTypeError(
        f"A bare array does not say how it encodes an {name}. Name the encoding, as in "
        f"ft.{name}.{example}(array) or ft.{name}.from_matrix(array)."
    )


class SO3(LieGroup):
    """A rotation of space. Stored: a unit quaternion x, y, z, w. Tangent: a rotation vector."""

    size = 4
    dim = 3
    point_size = 3
    _identity = (0.0, 0.0, 0.0, 1.0)

    __slots__ = ()

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        raise refuse_plain_array("SO3", "from_xyzw")

    @classmethod
    def from_components(cls, xyzw: Sequence[Any]) -> Self:
        length = sqrt(dot(xyzw, xyzw))
        checks.require(
            abs(length - 1) < QUATERNION_TOLERANCE,
            "The quaternion",
            "is no rotation: its length is not 1",
        )
        return cls.of(unit(xyzw))

    @classmethod
    def from_xyzw(cls, quaternion: ArrayLike) -> Self:
        return cls.from_components(checks.components(quaternion, 4, "The quaternion"))

    @classmethod
    def from_wxyz(cls, quaternion: ArrayLike) -> Self:
        w, *xyz = checks.components(quaternion, 4, "The quaternion")
        return cls.from_components([*xyz, w])

    @classmethod
    def from_rpy(cls, angles: ArrayLike) -> Self:
        """Rz(yaw) Ry(pitch) Rx(roll), from roll, pitch and yaw along the last axis."""
        roll, pitch, yaw = (a / 2 for a in checks.components(angles, 3, "Roll, pitch and yaw"))
        heading = quaternion_product((0, 0, sin(yaw), cos(yaw)), (0, sin(pitch), 0, cos(pitch)))
        return cls.of(quaternion_product(heading, (sin(roll), 0, 0, cos(roll))))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> Self:
        single = cls._from_single_matrix(matrix)
        return single or cls.from_rows(matrices.rows_of(matrix, 3, "The matrix"))

    @classmethod
    def _from_entries(cls, *entries: Any) -> Sequence[Any]:
        return _quaternion_or_nan(*entries)

    @classmethod
    def from_rows(cls, rows: matrices.Rows) -> Self:
        if bulk_shape(entries := [entry for row in rows for entry in row]) is not None:
            quaternions = evaluate(_quaternion_or_nan, entries)
            if not np.isnan(quaternions.sum()):
                return cls.of(unstack(quaternions))
        matrices.require_rotation(rows, "The matrix")
        return cls.nearest(rows, squarings=2)

    @classmethod
    def nearest(cls, rows: matrices.Rows, squarings: int) -> Self:
        """The rotation nearest to a matrix whose singular values are around 1.

        Its quaternion is the dominant eigenvector of a 4 x 4 matrix (Bar-Itzhack, 2000), which for
        an exact rotation is 4 q q'. Each squaring squares the error that is left.
        """
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rows
        outer = [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
        for _ in range(squarings):
            outer = [[dot(row, column) for column in outer] for row in outer]
        best = outer[3]
        largest = outer[3][3]
        for index, row in enumerate(outer[:3]):
            better = row[index] > largest
            best = [where(better, new, old) for new, old in zip(row, best, strict=True)]
            largest = where(better, row[index], largest)
        return cls.of(unit(best)).canonical()

    @classmethod
    def from_scipy(cls, rotation: "Rotation") -> Self:
        return cls.from_xyzw(rotation.as_quat())

    def to_xyzw(self) -> NDArray[Any]:
        return stack(self.components)

    def to_wxyz(self) -> NDArray[Any]:
        return stack([self.components[3], *self.components[:3]])

    def to_rpy(self) -> NDArray[Any]:
        """Roll, pitch and yaw, as `from_rpy` takes them."""
        x, y, z, w = self.components
        # Half the sum and half the difference of the outer angles stay defined in gimbal lock.
        difference = atan2(z - x, w + y)
        total = atan2(z + x, w - y)
        tilt = atan2(sqrt((w + y) ** 2 + (z - x) ** 2), sqrt((w - y) ** 2 + (z + x) ** 2))
        roll = wrap_angle(total - difference)
        yaw = wrap_angle(total + difference)
        return stack([roll, 2 * tilt - np.pi / 2, yaw])

    def rows(self) -> matrices.Rows:
        x, y, z, w = self.components
        return [
            (1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
            (2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
            (2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
        ]

    def to_scipy(self) -> "Rotation":
        from scipy.spatial.transform import Rotation

        return Rotation.from_quat(self.to_xyzw())

    def inverse(self) -> Self:
        x, y, z, w = self.components
        return self.of((-x, -y, -z, w))

    def canonical(self) -> Self:
        """The same rotation with w >= 0."""
        sign = where(self.components[3] < 0, -1.0, 1.0)
        return self.of([sign * part for part in self.components])

    def normalized(self) -> Self:
        return self.of(unit(self.components))

    def _without_drift(self) -> Self:
        excess = dot(self.components, self.components) - 1
        size = abs(excess)
        has_drifted = (size > _LEAST_DRIFT) & (size < _MOST_DRIFT)
        if not isinstance(excess, Expr) and not np.count_nonzero(has_drifted):
            return self
        scale = where(has_drifted, 1 - 0.5 * excess, 1.0)
        return self.of([scale * part for part in self.components])

    def shift(self, delta: Any) -> Self:
        return self.exp(delta)._compose(self).normalized()

    def check(self, what: str) -> None:
        require_unit_quaternion(self.components, what)

    @classmethod
    def _exp(cls, *tangent: Any) -> Self:
        square = dot(tangent, tangent)
        scale = series.half_sinc(square)
        return cls.of([*(scale * part for part in tangent), series.half_cosine(square)])

    def log_and_cotangent(self) -> tuple[list[Any], Any]:
        """The rotation vector, and (t/2) cot(t/2) for its angle t."""
        *vector, w = self.components
        ratio = series.angle_over_sine(dot(vector, vector), abs(w))
        scale = where(w < 0, -2.0, 2.0) * ratio
        return [scale * part for part in vector], ratio * abs(w)

    def _log(self) -> Sequence[Any]:
        return self.log_and_cotangent()[0]

    def _compose(self, other: Self) -> Self:
        return self.of(quaternion_product(self.components, other.components))

    def _act(self, *point: Any) -> Sequence[Any]:
        return rotate(self.components, point)

    def _adjoint(self, *tangent: Any) -> Sequence[Any]:
        return self._act(*tangent)

    @classmethod
    def _bracket(cls, a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        return cross(a, b)


def _quaternion_or_nan(*entries: Any) -> list[Any]:
    rows = [entries[:3], entries[3:6], entries[6:]]
    orthonormal, is_proper = matrices.rotation_tests(rows)
    quaternion = SO3.nearest(rows, squarings=2).components
    return [where(orthonormal & is_proper, part, np.nan) for part in quaternion]


def skew_polynomial(
    coefficients: Sequence[Any], axis: Sequence[Any], vector: Sequence[Any]
) -> list[Any]:
    """(a I + b W + c W^2) vector, where W is the cross product with `axis`."""
    once = cross(axis, vector)
    return [dot(coefficients, terms) for terms in zip(vector, once, cross(axis, once), strict=True)]
