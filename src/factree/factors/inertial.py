"""What an IMU says of two states (Forster, Carlone, Dellaert and Scaramuzza, 2017).

A state is a pose and a velocity in the world's axes. A bias is the accelerometer's, then the
gyroscope's. Errors are ordered position, rotation, velocity.
"""

from collections.abc import Sequence
from typing import Any

from factree.autodiff.scalars import stack, unstack
from factree.core.factor import factor
from factree.geometry.matrices import dot
from factree.geometry.rotation import SO3, rotate
from factree.geometry.spaces import Vec, Vec3
from factree.geometry.spatial import SE3

# The numbers of a motion. Saved files hold them, so their order must never change.
POSITION = slice(0, 3)
ROTATION = slice(3, 7)
VELOCITY = slice(7, 10)
DURATION = 10
BIAS = slice(11, 17)
# Derivatives by the bias, by rows. The rotation's are by the gyroscope's bias only.
POSITION_JACOBIAN = slice(17, 35)
ROTATION_JACOBIAN = slice(35, 44)
VELOCITY_JACOBIAN = slice(44, 62)
MOTION_SIZE = 62

Bias = Vec(6)
Motion = Vec(MOTION_SIZE)


def _times(slopes: Sequence[Any], change: Sequence[Any]) -> list[Any]:
    width = len(change)
    return [dot(slopes[row * width : (row + 1) * width], change) for row in range(3)]


def _sum(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [a[0] + b[0], a[1] + b[1], a[2] + b[2]]


def _corrected(motion: Sequence[Any], bias: Any) -> tuple[list[Any], SO3, list[Any]]:
    """The changes of position, rotation and velocity for another bias, to first order."""
    if bias is None:
        return list(motion[POSITION]), SO3.of(motion[ROTATION]), list(motion[VELOCITY])
    change = [new - old for new, old in zip(unstack(bias), motion[BIAS], strict=True)]
    return (
        _sum(motion[POSITION], _times(motion[POSITION_JACOBIAN], change)),
        SO3.of(motion[ROTATION]) @ SO3._exp(*_times(motion[ROTATION_JACOBIAN], change[3:])),
        _sum(motion[VELOCITY], _times(motion[VELOCITY_JACOBIAN], change)),
    )


def _free_fall(
    pose: SE3, velocity: Any, duration: Any, gravity: Any
) -> tuple[list[Any], list[Any]]:
    """The position and velocity that free fall would lead to."""
    axes = list(zip(pose.components[:3], unstack(velocity), unstack(gravity), strict=True))
    return (
        [p + duration * (v + duration / 2 * g) for p, v, g in axes],
        [v + duration * g for _, v, g in axes],
    )


def predict(pose: SE3, velocity: Any, bias: Any, motion: Any, gravity: Any) -> tuple[SE3, Any]:
    """The state at which `inertial` vanishes."""
    numbers = unstack(motion)
    attitude = pose.rotation
    delta_position, delta_rotation, delta_velocity = _corrected(numbers, bias)
    end_position, end_velocity = _free_fall(pose, velocity, numbers[DURATION], gravity)
    end_position = _sum(end_position, rotate(attitude.components, delta_position))
    return (
        SE3.of((*end_position, *(attitude @ delta_rotation).normalized().components)),
        stack(_sum(end_velocity, rotate(attitude.components, delta_velocity))),
    )


def _guess_velocity(pose: SE3, next_pose: SE3, _: Any, bias: Any, motion: Any, gravity: Any) -> Any:
    from_rest, _ = predict(pose, stack([0.0] * 3), bias, motion, gravity)
    return (next_pose.translation - from_rest.translation) / motion[DURATION]


@factor(
    guess={
        "velocity": _guess_velocity,
        "next_pose": lambda pose, velocity, _, *data: predict(pose, velocity, *data)[0],
        "next_velocity": lambda pose, velocity, _, *data: predict(pose, velocity, *data)[1],
        "bias": lambda _pose, _velocity, _next_pose, _next_velocity, motion, _gravity: motion[BIAS],
    }
)
def inertial(
    pose: SE3,
    velocity: Vec3,
    next_pose: SE3,
    next_velocity: Vec3,
    bias: Bias,  # type: ignore[valid-type]
    motion: Motion,  # type: ignore[valid-type]
    gravity: Vec3,
) -> Any:
    """The states' motion relative to free fall, less the measured one."""
    numbers = unstack(motion)
    to_body = pose.rotation.inverse()
    delta_position, delta_rotation, delta_velocity = _corrected(numbers, bias)
    end_position, end_velocity = _free_fall(pose, velocity, numbers[DURATION], gravity)
    return (
        to_body @ (next_pose.translation - stack(end_position)) - stack(delta_position),
        delta_rotation.local(to_body @ next_pose.rotation),
        to_body @ (next_velocity - stack(end_velocity)) - stack(delta_velocity),
    )
