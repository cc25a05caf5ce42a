"""Residuals as g2o defines them, which the information matrices in its files are meant for."""

from typing import Any

from factree.geometry.planar import SE2
from factree.geometry.spaces import Vec2, Vec3
from factree.geometry.spatial import SE3
from factree.model.factor import factor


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
