"""What fixes and wheels say of two neighbouring states. A pose is the IMU's."""

from typing import Any

import numpy as np

from factree.core.factor import factor
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Scalar, Vec3
from factree.geometry.spatial import SE3


@factor
def stamped_fix(
    pose: SE3,
    velocity: Vec3,
    next_pose: SE3,
    next_velocity: Vec3,
    antenna: Vec3,
    delay: Scalar,
    assumed_delay: Scalar,
    assumed_velocity: Vec3,
    drift: Vec3,
    measured: Vec3,
    since: Scalar,
    duration: Scalar,
) -> Any:
    """A fix that was taken `since` seconds after the first state, if its delay is as assumed.

    The slope by the delay is data. If it were a variable, a long delay would let small changes of
    velocity explain the fixes' noise.
    """
    fraction = since / duration
    travel = since * (velocity + fraction / 2 * (next_velocity - velocity))
    travel = travel - (delay - assumed_delay) * assumed_velocity
    lever_arm = (1 - fraction) * (pose.rotation @ antenna) + fraction * (
        next_pose.rotation @ antenna
    )
    return pose.translation + travel + lever_arm + drift - measured


@factor
def gauss_markov(value: Vec3, next_value: Vec3, correlation: Vec3) -> Any:
    return next_value - correlation * value


@factor
def wheel_velocity(
    pose: SE3,
    next_pose: SE3,
    axes: SO3,
    centre: Vec3,
    log_scale: Scalar,
    measured: Vec3,
    duration: Scalar,
) -> Any:
    """The mean velocity of the vehicle's frame, which has `axes` and `centre` in the IMU's.

    The scale cannot pass zero, beyond which a vehicle that faces backward would fit as well.
    """
    halfway = pose.rotation.retract(pose.rotation.local(next_pose.rotation) / 2)
    travel = (halfway @ axes).inverse() @ (next_pose @ centre - pose @ centre)
    return travel * np.exp(-log_scale) / duration - measured


@factor
def wheel_turn(pose: SE3, next_pose: SE3, up: Vec3, measured: Scalar, duration: Scalar) -> Any:
    """The mean rate of turn about the vehicle's vertical, which is `up` in the IMU's axes."""
    return pose.rotation.local(next_pose.rotation) @ up / duration - measured


@factor
def world_prior(pose: SE3, axes: SO3, measured: SE3) -> Any:
    """A prior along the world's axes, in which heading and tilt are separate components."""
    turn = pose.rotation @ axes @ measured.rotation.inverse()
    return pose.translation - measured.translation, turn.log()
