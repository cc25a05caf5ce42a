"""The residuals that hdl_graph_slam and interactive_slam add to g2o's, and g2o's own on planes."""

from typing import Any

from numpy.typing import NDArray

from factree.autodiff.scalars import atan2, sqrt, stack, where
from factree.core.factor import factor
from factree.geometry.direction import Unit3
from factree.geometry.matrices import dot
from factree.geometry.plane import Plane
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Vec2, Vec3
from factree.geometry.spatial import SE3

Vector = NDArray[Any]

_VERTICAL = 1e-12  # radians from the z axis, within which a normal has no azimuth
_NEARLY_VERTICAL = 1e-4  # radians, within which `plane_tilt` changes to fixed axes


def _aligned(vector: Any, reference: Any) -> Any:
    """The vector or its opposite, whichever is nearer the reference."""
    return where(dot(vector, reference) < 0, -1.0, 1.0) * stack(vector)


@factor
def horizontal_position(pose: SE3, measured: Vec2) -> Any:
    return pose.translation[:2] - measured


@factor
def direction_prior(pose: SE3, measured: Vector) -> Any:
    """`measured` is a unit vector in the world's frame, then the same in the pose's."""
    return pose.rotation.inverse() @ measured[:3] - measured[3:]


@factor
def quaternion_prior(pose: SE3, measured: SO3) -> Any:
    target = measured.canonical().components
    return (_aligned(pose.rotation.components, target) - stack(target))[:3]


def _east_and_north(normal: Unit3) -> tuple[Vector, Vector]:
    """The directions in which its azimuth and its elevation grow."""
    x, y, z = normal.components
    is_vertical = x * x + y * y < _VERTICAL**2
    radius = sqrt(where(is_vertical, 1.0, x * x + y * y))
    cosine = where(is_vertical, 1.0, x / radius)
    sine = where(is_vertical, 0.0, y / radius)
    return stack([-sine, cosine, 0.0]), stack([-z * cosine, -z * sine, x * cosine + y * sine])


def _angles(normal: Unit3, east: Vector, north: Vector, measured: Unit3) -> tuple[Any, Any]:
    """The measurement's azimuth and elevation as seen along the normal."""
    ahead, across, up = (axis @ measured.vector for axis in (normal.vector, east, north))
    return atan2(across, ahead), atan2(up, sqrt(ahead * ahead + across * across))


@factor(guess={"plane": lambda pose, measured: pose @ measured})
def plane_angles(pose: SE3, plane: Plane, measured: Plane) -> Any:
    """g2o's difference of planes: an azimuth, an elevation and a distance."""
    seen = pose.inverse() @ plane
    angles = _angles(seen.normal, *_east_and_north(seen.normal), measured.normal)
    return *angles, measured.offset - seen.offset


@factor(guess={"plane": lambda pose, measured: pose @ measured})
def plane_tilt(pose: SE3, plane: Plane, measured: Plane) -> Any:
    """`plane_angles` along other axes, which has the same cost if both angles weigh alike.

    g2o's axes spin about a vertical normal, such as a floor's, and the spin would be in each step
    and covariance. Its cost also jumps there, by the angle to the fourth power, so the axes that
    it has at the vertical take over smoothly.
    """
    seen = pose.inverse() @ plane
    normal = seen.normal
    basis = seen.normal.basis()

    def tilt(east: Vector, north: Vector) -> Any:
        azimuth, elevation = _angles(normal, east, north, measured.normal)
        return (azimuth * east + elevation * north) @ basis

    on_g2o_axes = tilt(*_east_and_north(normal))
    on_fixed_axes = tilt(basis[:, 1], basis[:, 0])
    x, y, _ = normal.components
    share = 1 / (1 + ((x * x + y * y) / _NEARLY_VERTICAL**2) ** 2)
    return on_g2o_axes + share * (on_fixed_axes - on_g2o_axes), measured.offset - seen.offset


@factor(guess={"plane": lambda pose, offset, measured: pose @ offset @ measured})
def calibration_plane_angles(pose: SE3, plane: Plane, offset: SE3, measured: Plane) -> Any:
    return plane_angles.function(pose @ offset, plane, measured)


@factor(guess={"plane": lambda pose, offset, measured: pose @ offset @ measured})
def calibration_plane_tilt(pose: SE3, plane: Plane, offset: SE3, measured: Plane) -> Any:
    return plane_tilt.function(pose @ offset, plane, measured)


@factor
def plane_difference(a: Plane, b: Plane, measured: Vector) -> Any:
    return b.params - a.params - measured


@factor
def plane_identity(a: Plane, b: Plane, measured: Vector) -> Any:
    return _aligned(b.components, a.components) - a.params - measured


@factor
def parallel_planes(a: Plane, b: Plane, measured: Vec3) -> Any:
    return _aligned(b.normal.components, a.normal.components) - a.normal.vector - measured


@factor
def perpendicular_planes(a: Plane, b: Plane, unused: Vec3) -> Any:
    return dot(a.normal.components, b.normal.components)


@factor
def plane_normal_prior(plane: Plane, measured: Vec3) -> Any:
    return _aligned(plane.normal.components, measured) - measured


@factor
def plane_distance_prior(plane: Plane, measured: float) -> Any:
    return measured + plane.offset
