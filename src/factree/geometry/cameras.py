"""Camera models. A camera looks along its z axis, with x to the right and y down.

The models have COLMAP's names and order of parameters. A term that a model lacks is the constant
zero, which tracing removes.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.autodiff.scalars import atan2, polynomial, rint, sqrt, stack, where
from factree.errors import InvalidValueError
from factree.geometry import checks, series
from factree.geometry.manifold import Manifold
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3

_NEWTON_STEPS = 30
_DIFFERENCE = 1e-6

MODELS: dict[str, type["Camera"]] = {}


class Camera(Manifold):
    """A camera's intrinsics: a type of variable whose tangent is its parameters, in order."""

    names: ClassVar[tuple[str, ...]]
    model: ClassVar[str] = ""
    image_names: ClassVar[tuple[str, ...]] = ("cx", "cy")  # which COLMAP does not adjust

    _radial: ClassVar[tuple[str, ...]] = ("k1", "k2", "k3", "k4")
    _divisor: ClassVar[tuple[str, ...]] = ()
    _is_fisheye: ClassVar[bool] = False

    __slots__ = ()

    def __init_subclass__(cls, model: str = "", names: str = "") -> None:
        if names:
            cls.names = tuple(names.split())
            cls.size = cls.dim = len(cls.names)
        if model:
            cls.model = model
            MODELS[model] = cls

    @staticmethod
    def named(model: str) -> type["Camera"]:
        """The type of a COLMAP camera model, such as "OPENCV"."""
        if model not in MODELS:
            raise InvalidValueError(
                f"The camera model {model} is not supported; these are: {', '.join(MODELS)}."
            )
        return MODELS[model]

    def parameter(self, name: str) -> Any:
        """By name: `f` serves as `fx` and `fy`, and a coefficient that the model lacks is 0."""
        name = name if name in self.names else {"fx": "f", "fy": "f", "k1": "k"}.get(name, name)
        return self.components[self.names.index(name)] if name in self.names else 0.0

    def retract(self, delta: Any) -> Self:
        step = checks.components(delta, self.dim, "The step")
        return self.of([a + b for a, b in zip(self.components, step, strict=True)])

    def local(self, other: Self) -> NDArray[Any]:
        return stack([b - a for a, b in zip(self.components, other.components, strict=True)])

    def distort(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Where the lens moves a point of the plane z = 1."""
        if self._is_fisheye:  # the radius becomes the angle from the axis
            shrink = series.angle_over_sine(x * x + y * y, 1.0)
            x, y = shrink * x, shrink * y
        square = x * x + y * y
        get = self.parameter
        scale = polynomial(square, [1.0, *map(get, self._radial)])
        scale = scale / polynomial(square, [1.0, *map(get, self._divisor)])
        p1, p2 = get("p1"), get("p2")
        return (
            scale * x + 2 * p1 * x * y + p2 * (square + 2 * x * x) + get("sx1") * square,
            scale * y + 2 * p2 * x * y + p1 * (square + 2 * y * y) + get("sy1") * square,
        )

    def _pixel(self, x: Any, y: Any, z: Any) -> list[Any]:
        nearness = _reciprocal(z)
        return self._scaled(*self.distort(x * nearness, y * nearness))

    def _scaled(self, x: Any, y: Any) -> list[Any]:
        get = self.parameter
        return [get("fx") * x + get("cx"), get("fy") * y + get("cy")]

    def project(self, point: ArrayLike) -> NDArray[Any]:
        """The pixels of points (..., 3) in the camera's frame; NaN for those not in front."""
        return stack(self._pixel(*checks.components(point, 3, "The point")))

    def depth(self, point: ArrayLike) -> Any:
        """How far in front of the camera points (..., 3) of its frame are."""
        return checks.components(point, 3, "The point")[2]

    def difference(self, predicted: Any, measured: Any) -> Any:
        """The shortest step in the image from measured pixels to predicted ones."""
        return predicted - measured

    def image_size(self) -> tuple[Any, Any]:
        """The width and height that put the camera's axis in the middle."""
        return 2 * self.parameter("cx"), 2 * self.parameter("cy")

    def unproject(self, pixel: ArrayLike) -> NDArray[Any]:
        """The points at z = 1 that have the pixels (..., 2), by Newton's method; NaN if none."""
        (u, v) = checks.components(pixel, 2, "The pixel")
        get = self.parameter
        with np.errstate(all="ignore"):
            goal = stack([np.divide(u - get("cx"), get("fx")), np.divide(v - get("cy"), get("fy"))])
            x, y = goal[..., 0], goal[..., 1]
            for _ in range(_NEWTON_STEPS):
                here = stack(self.distort(x, y))
                miss = goal - here
                if not (is_off := abs(miss).max(axis=-1) > 1e-12).any():
                    break
                by_x = (stack(self.distort(x + _DIFFERENCE, y)) - here) / _DIFFERENCE
                by_y = (stack(self.distort(x, y + _DIFFERENCE)) - here) / _DIFFERENCE
                area = _cross(by_x, by_y)
                x, y = x + _cross(miss, by_y) / area, y + _cross(by_x, miss) / area
        return np.where(is_off[..., np.newaxis], np.nan, stack([x, y, 1.0]))


def _root(square: Any) -> Any:
    """NaN for a negative number, with no warning from NumPy."""
    return sqrt(where(square >= 0, square, np.nan))


def _reciprocal(depth: Any) -> Any:
    """NaN unless it is positive."""
    return where(depth > 0, 1 / where(depth > 0, depth, 1.0), np.nan)


def _cross(a: NDArray[Any], b: NDArray[Any]) -> Any:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


class SimplePinholeCamera(Camera, model="SIMPLE_PINHOLE", names="f cx cy"):
    """No distortion, and square pixels."""


class PinholeCamera(Camera, model="PINHOLE", names="fx fy cx cy"):
    """No distortion."""


class SimpleRadialCamera(Camera, model="SIMPLE_RADIAL", names="f cx cy k"):
    """Radial distortion by 1 + k r^2."""


class RadialCamera(Camera, model="RADIAL", names="f cx cy k1 k2"):
    """Radial distortion by 1 + k1 r^2 + k2 r^4."""


class OpenCVCamera(Camera, model="OPENCV", names="fx fy cx cy k1 k2 p1 p2"):
    """Radial and tangential distortion."""


class FullOpenCVCamera(Camera, model="FULL_OPENCV", names="fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"):
    """Rational radial distortion, and tangential."""

    _radial = ("k1", "k2", "k3")
    _divisor = ("k4", "k5", "k6")


class FOVCamera(Camera, model="FOV", names="fx fy cx cy omega"):
    """The field-of-view model: a radius r becomes atan(2 r tan(omega / 2)) / omega."""

    def distort(self, x: Any, y: Any) -> tuple[Any, Any]:
        square = self.parameter("omega") ** 2
        slope = 2 * series.half_sinc(square) / series.half_cosine(square)
        scale = slope * series.angle_over_sine((x * x + y * y) * slope * slope * square, 1.0)
        return scale * x, scale * y


class _Fisheye(Camera):
    _is_fisheye = True


class SimpleFisheyeCamera(_Fisheye, model="SIMPLE_FISHEYE", names="f cx cy"):
    """Equidistant, with square pixels."""


class FisheyeCamera(_Fisheye, model="FISHEYE", names="fx fy cx cy"):
    """Equidistant: the radius is the angle from the axis."""


class SimpleRadialFisheyeCamera(_Fisheye, model="SIMPLE_RADIAL_FISHEYE", names="f cx cy k"):
    """Equidistant, with one radial coefficient."""


class RadialFisheyeCamera(_Fisheye, model="RADIAL_FISHEYE", names="f cx cy k1 k2"):
    """Equidistant, with two radial coefficients."""


class OpenCVFisheyeCamera(_Fisheye, model="OPENCV_FISHEYE", names="fx fy cx cy k1 k2 k3 k4"):
    """Equidistant, with four radial coefficients."""


class ThinPrismFisheyeCamera(
    _Fisheye, model="THIN_PRISM_FISHEYE", names="fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1"
):
    """Equidistant, with radial, tangential and thin-prism distortion."""


class RadTanThinPrismFisheyeCamera(
    Camera,
    model="RAD_TAN_THIN_PRISM_FISHEYE",
    names="fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
):
    """Project Aria's: equidistant and radial, then tangential and thin-prism distortion of that."""

    def distort(self, x: Any, y: Any) -> tuple[Any, Any]:
        *radial, p0, p1, s0, s1, s2, s3 = self.components[4:]
        shrink = series.angle_over_sine(x * x + y * y, 1.0)
        scale = shrink * polynomial(shrink * shrink * (x * x + y * y), [1.0, *radial])
        x, y = scale * x, scale * y
        square = x * x + y * y
        return (
            x + 2 * p1 * x * y + p0 * (square + 2 * x * x) + square * (s0 + s1 * square),
            y + 2 * p0 * x * y + p1 * (square + 2 * y * y) + square * (s2 + s3 * square),
        )


class _Division(Camera):
    def _depth(self, x: Any, y: Any, z: Any) -> Any:
        """With a negative k, the lens sees past its own plane."""
        square = z * z - 4 * self.parameter("k") * (x * x + y * y)
        return where(square >= 0, (z + _root(square)) / 2, 0.0)

    def distort(self, x: Any, y: Any) -> tuple[Any, Any]:
        nearness = _reciprocal(self._depth(x, y, 1.0))
        return nearness * x, nearness * y

    def _pixel(self, x: Any, y: Any, z: Any) -> list[Any]:
        nearness = _reciprocal(self._depth(x, y, z))
        return self._scaled(nearness * x, nearness * y)


class SimpleDivisionCamera(_Division, model="SIMPLE_DIVISION", names="f cx cy k"):
    """`DivisionCamera` with square pixels."""


class DivisionCamera(_Division, model="DIVISION", names="fx fy cx cy k"):
    """Fitzgibbon's division model: dividing by 1 + k r^2 undoes the distortion."""


class EUCMCamera(Camera, model="EUCM", names="fx fy cx cy alpha beta"):
    """The enhanced unified model (Khomutenko, Garcia and Martinet, 2016)."""

    def distort(self, x: Any, y: Any) -> tuple[Any, Any]:
        alpha, beta = self.components[4:]
        scale = _reciprocal(alpha * _root(beta * (x * x + y * y) + 1) + 1 - alpha)
        return scale * x, scale * y


class EquirectangularCamera(Camera, model="EQUIRECTANGULAR", names="w h"):
    """A full panorama, with longitude across and latitude down. Nothing is behind it."""

    image_names = ("w", "h")

    def _pixel(self, x: Any, y: Any, z: Any) -> list[Any]:
        width, height = self.components
        longitude = atan2(x, z)
        latitude = atan2(y, sqrt(x * x + z * z))
        pixel = [(0.5 + longitude / math.tau) * width, (0.5 + latitude / math.pi) * height]
        return [where(x * x + y * y + z * z > 0, own, np.nan) for own in pixel]

    def depth(self, point: ArrayLike) -> Any:
        """The distances of points (..., 3) from the camera."""
        x, y, z = checks.components(point, 3, "The point")
        return sqrt(x * x + y * y + z * z)

    def difference(self, predicted: Any, measured: Any) -> Any:
        """The left and right edges of the image are one line, which the step may cross."""
        across, down = checks.components(predicted - measured, 2, "The pixel")
        width = self.parameter("w")
        return stack([across - width * rint(across / width), down])

    def image_size(self) -> tuple[Any, Any]:
        return self.parameter("w"), self.parameter("h")

    def unproject(self, pixel: ArrayLike) -> NDArray[Any]:
        """The unit vectors that have the pixels (..., 2)."""
        (u, v) = checks.components(pixel, 2, "The pixel")
        (width, height) = self.components
        longitude = (u / width - 0.5) * math.tau
        latitude = (v / height - 0.5) * math.pi
        level = np.cos(latitude)
        return stack([level * np.sin(longitude), np.sin(latitude), level * np.cos(longitude)])


class StereoCamera(Camera, names="fx fy cx cy baseline"):
    """A rectified pair, in the left camera's frame. Its pixels are left u, right u, and v."""

    def _pixel(self, x: Any, y: Any, z: Any) -> list[Any]:
        left, v = super()._pixel(x, y, z)
        return [left, super()._pixel(x - self.parameter("baseline"), y, z)[0], v]

    def unproject(self, pixel: ArrayLike) -> NDArray[Any]:
        """The points that have the pixels (..., 3). A disparity under 0.01 counts as that."""
        left, right, v = checks.components(pixel, 3, "The pixel")
        fx, fy, cx, cy, baseline = self.components
        z = fx * baseline / where(left - right > 0.01, left - right, 0.01)
        return stack([(left - cx) * z / fx, (v - cy) * z / fy, z])


def bal_seen(camera: Sequence[Any], point: Sequence[Any]) -> list[Any]:
    """A point in the frame of a BAL camera, turned so that it looks along z with y down."""
    turned = SO3._exp(*camera[:3])._act(*point)
    x, y, z = (a + b for a, b in zip(turned, camera[3:6], strict=True))
    return [x, -y, -z]


def bal_project(camera: ArrayLike, point: ArrayLike) -> NDArray[Any]:
    """BAL's model, whose camera is a rotation vector, a translation, f, k1 and k2.

    Its pixels are from the image's centre with y up. It has no depth test.
    """
    numbers = checks.components(camera, 9, "The camera")
    x, y, z = bal_seen(numbers, checks.components(point, 3, "The point"))
    focal = numbers[6]
    nearness = 1 / z
    x, y = RadialCamera.of([focal, 0.0, 0.0, *numbers[7:]]).distort(x * nearness, y * nearness)
    return stack([focal * x, -focal * y])


_HALF_TURN = SO3.of((1.0, 0.0, 0.0, 0.0))  # BAL's cameras look along -z, with y up


def bal_pose(cameras: NDArray[Any]) -> SE3:
    """The poses of BAL cameras, as `ft.projection` takes them."""
    turn = SO3.exp(cameras[..., :3]).inverse()
    return SE3.from_parts(translation=-(turn @ cameras[..., 3:6]), rotation=turn @ _HALF_TURN)


def bal_motion(pose: SE3) -> NDArray[Any]:
    """The inverse of `bal_pose`: the first six numbers of BAL cameras."""
    turn = _HALF_TURN @ pose.rotation.inverse()
    return np.concatenate([turn.log(), -(turn @ pose.translation)], axis=-1)
