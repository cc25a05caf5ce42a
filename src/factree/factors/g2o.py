"""Residuals as g2o defines them, which the information matrices in its files are meant for."""

from typing import Any

from numpy.typing import NDArray

from factree.autodiff.scalars import stack
from factree.core.factor import factor
from factree.geometry.planar import SE2
from factree.geometry.spaces import Vec2, Vec3
from factree.geometry.spatial import SE3

Pose = SE2 | SE3
Vector = NDArray[Any]


def _pose_error(error: SE3) -> Any:
    return error.translation, error.rotation.canonical().components[:3]


@factor(relative_pose="measured")
def edge_se2(a: SE2, b: SE2, measured: SE2) -> Any:
    return (measured.inverse() @ (a.inverse() @ b)).to_xytheta()


@factor(relative_pose="measured")
def edge_se3(a: SE3, b: SE3, measured: SE3) -> Any:
    return _pose_error(measured.inverse() @ (a.inverse() @ b))


@factor(guess={"pose": lambda measured: measured})
def prior_se2(pose: SE2, measured: SE2) -> Any:
    return (measured.inverse() @ pose).to_xytheta()


@factor(guess={"pose": lambda measured, offset: measured @ offset.inverse()})
def prior_se3(pose: SE3, measured: SE3, offset: SE3) -> Any:
    return _pose_error(measured.inverse() @ pose @ offset)


@factor(guess={"point": lambda pose, measured: pose @ measured})
def point_2d(pose: SE2, point: Vec2, measured: Vec2) -> Any:
    return pose.inverse() @ point - measured


@factor(guess={"point": lambda pose, measured, offset: pose @ offset @ measured})
def point_3d(pose: SE3, point: Vec3, measured: Vec3, offset: SE3) -> Any:
    return (pose @ offset).inverse() @ point - measured


@factor(guess={"b": lambda a, measured, first, second: a @ first @ measured @ second.inverse()})
def offset_edge(a: Pose, b: Pose, measured: Pose, a_offset: Pose, b_offset: Pose) -> Any:
    """Between two sensors, each at an offset from its pose."""
    edge = edge_se2 if isinstance(a, SE2) else edge_se3
    return edge.function(a @ a_offset, b @ b_offset, measured)


@factor(guess={"b": lambda a, offset, measured: a @ offset @ measured @ offset.inverse()})
def calibration_edge(a: Pose, b: Pose, offset: Pose, measured: Pose) -> Any:
    """The motion of a sensor whose offset is estimated."""
    return offset_edge.function(a, b, measured, offset, offset)


@factor(guess={"point": lambda pose, offset, measured: pose @ offset @ measured})
def calibration_point_2d(pose: SE2, point: Vec2, offset: SE2, measured: Vec2) -> Any:
    return point_2d.function(pose @ offset, point, measured)


@factor(
    guess={
        "first": lambda pose, _, measured: pose @ measured[:2],
        "second": lambda pose, _, measured: pose @ measured[2:],
    }
)
def two_points_2d(pose: SE2, first: Vec2, second: Vec2, measured: Vector) -> Any:
    return pose.inverse() @ first - measured[:2], pose.inverse() @ second - measured[2:]


@factor
def differential_drive(a: SE2, b: SE2, drive: Vec3, measured: Vec3) -> Any:
    """`drive` is the scale of each wheel and their distance; `measured`, two speeds and a time."""
    left, right = drive[:2] * measured[:2] * measured[2]
    arc = SE2.exp(stack([(left + right) / 2, 0.0, (right - left) / drive[2]]))
    return edge_se2.function(a, b, arc)


@factor
def point_match(a: SE3, b: SE3, measured: Vector) -> Any:
    """`measured` is one point in the frame of each pose."""
    return a.inverse() @ (b @ measured[3:]) - measured[:3]


@factor(relative_pose="measured")
def edge_se3_expmap(a: SE3, b: SE3, measured: SE3) -> Any:
    """A logarithm in the world's frame, with rotation first."""
    error = (b @ measured.inverse() @ a.inverse()).log()
    return error[..., [3, 4, 5, 0, 1, 2]]
