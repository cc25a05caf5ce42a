"""Attitude and bias from a period at rest."""

import math
from typing import NamedTuple

import numpy as np

from factree.errors import InvalidValueError
from factree.geometry.rotation import SO3
from factree.imu.integrator import Samples
from factree.runtime.arrays import Floats

# Vibration cancels in an integral and motion does not, so rest is judged by integrals.
_MOST_SPEED = 0.2  # m/s
_MOST_TURN = 0.02  # rad
_GRAVITY_TOLERANCE = 0.1  # as a part of gravity; a wrong unit is far more


class Rest(NamedTuple):
    rotation: SO3
    """The body's attitude in the world, with a yaw of zero."""
    bias: Floats
    """The accelerometer's has only its part along gravity, since the rest looks like a tilt."""


def _level(up: Floats) -> SO3:
    """The roll and pitch that take a vector to the z axis."""
    x, y, z = up.tolist()
    return SO3.from_rpy([math.atan2(y, z), math.atan2(-x, math.hypot(y, z)), 0.0])


def _steady_mean(seconds: Floats, readings: Floats, most: float, change: str) -> Floats:
    mean: Floats = readings.mean(axis=0)
    steps = (readings[1:] - mean) * np.diff(seconds)[:, np.newaxis]
    drifts = np.linalg.norm(steps.cumsum(axis=0), axis=1)
    if drifts.max() > most:
        raise InvalidValueError(
            f"The sensor was not at rest: by sample {drifts.argmax() + 1} it has "
            f"{change.format(drifts.max())}, and {most} is allowed. Choose a quieter period."
        )
    return mean


def rest_from(samples: Samples, gravity: Floats, mounting: SO3) -> Rest:
    seconds, accelerometer, gyroscope = samples
    rate = _steady_mean(seconds, gyroscope, _MOST_TURN, "turned by {:.2g} rad")
    force = _steady_mean(seconds, accelerometer, _MOST_SPEED, "gained {:.2g} m/s")
    felt = np.linalg.norm(force)
    expected = np.linalg.norm(gravity)
    if not abs(felt - expected) < _GRAVITY_TOLERANCE * expected:
        raise InvalidValueError(
            f"At rest the accelerometer reads {felt:.3g}, but gravity is {expected:.3g}. Readings "
            "must be in m/s^2, with gravity left in."
        )
    rotation = _level(-gravity).inverse() @ _level(mounting @ force)
    return Rest(rotation, np.concatenate([force * (1 - expected / felt), rate]))
