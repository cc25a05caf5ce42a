"""g2o's camera residuals. As there, a point behind a camera counts as its mirror image."""

from typing import Any

from factree.autodiff.scalars import stack, unstack
from factree.core.factor import factor
from factree.geometry.cameras import Camera, PinholeCamera, StereoCamera
from factree.geometry.spaces import Vec2, Vec3
from factree.geometry.spatial import SE3, Sim3


def _pixel(camera: Camera, x: Any, y: Any, z: Any) -> list[Any]:
    fx, fy, cx, cy = camera.components[:4]
    return [fx * x / z + cx, fy * y / z + cy]


@factor
def pinhole_pixel(point: Vec3, pose: SE3 | Sim3, measured: Vec2, camera: Camera) -> Any:
    return stack(_pixel(camera, *unstack(pose.inverse() @ point))) - measured


@factor
def calibration_pixel(point: Vec3, pose: SE3, camera: PinholeCamera, measured: Vec2) -> Any:
    return pinhole_pixel.function(point, pose, measured, camera)


@factor
def stereo_pixel(point: Vec3, pose: SE3, measured: Vec3, camera: StereoCamera) -> Any:
    """`measured` is u and v in the left image, then u in the right."""
    x, y, z = unstack(pose.inverse() @ point)
    right, _ = _pixel(camera, x - camera.parameter("baseline"), y, z)
    return stack([*_pixel(camera, x, y, z), right]) - measured


@factor
def pixel_and_depth(
    pose: SE3, point: Vec3, measured: Vec3, offset: SE3, camera: PinholeCamera
) -> Any:
    x, y, z = unstack((pose @ offset).inverse() @ point)
    return stack([*_pixel(camera, x, y, z), z]) - measured


@factor
def pixel_and_inverse_depth(
    pose: SE3, point: Vec3, measured: Vec3, offset: SE3, camera: PinholeCamera
) -> Any:
    x, y, z = unstack((pose @ offset).inverse() @ point)
    return stack([*_pixel(camera, x, y, z), 1 / z]) - measured
