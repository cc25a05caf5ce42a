"""Positions and velocities measured by sensors that are fixed to a body.

A velocity variable is that of the body's origin, in the world's axes. A lever arm is in the body's
axes, and so is an angular rate, in rad/s.
"""

from typing import Any

import numpy as np

from factree.core.factor import factor
from factree.errors import ShapeError
from factree.geometry.planar import SE2
from factree.geometry.spaces import Vec3, Vector
from factree.geometry.spatial import SE3


def _require_sizes(pose: SE2 | SE3, **vectors: Vector) -> None:
    for name, vector in vectors.items():
        if np.shape(vector)[-1] != pose.point_size:
            raise ShapeError(
                f"With an {type(pose).__name__}, `{name}` has {pose.point_size} components, "
                f"not {np.shape(vector)[-1]}."
            )


@factor
def position_fix(pose: SE2 | SE3, measured: Vector, lever_arm: Vector) -> Any:
    """Where an antenna or marker is, in the world's frame."""
    _require_sizes(pose, measured=measured, lever_arm=lever_arm)
    return pose @ lever_arm - measured


@factor
def velocity_fix(
    pose: SE3, velocity: Vec3, measured: Vec3, lever_arm: Vec3, angular_rate: Vec3
) -> Any:
    """An antenna's velocity in the world's axes, as GNSS Doppler gives it."""
    return velocity + pose.rotation @ np.cross(angular_rate, lever_arm) - measured


@factor(guess={"velocity": lambda pose, measured: pose.rotation @ measured})
def body_velocity(pose: SE2 | SE3, velocity: Vector, measured: Vector) -> Any:
    """The body's velocity in its own axes, as wheels give it."""
    _require_sizes(pose, velocity=velocity, measured=measured)
    return pose.rotation.inverse() @ velocity - measured


@factor
def sensor_velocity(
    pose: SE3, velocity: Vec3, measured: Vec3, mounting: SE3, angular_rate: Vec3
) -> Any:
    """The velocity of a sensor at pose @ mounting in its own axes, as a Doppler log gives it."""
    moving = pose.rotation.inverse() @ velocity + np.cross(angular_rate, mounting.translation)
    return mounting.rotation.inverse() @ moving - measured
