"""The variables of a fusion, and the factors that measurements put on them, in batch or live.

Interval `k` leads from state `k` to the next, and lasts `period` seconds.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from factree.core.factor import Factors
from factree.core.loss import Huber, Loss
from factree.core.noise import Noise
from factree.core.variables import Keys, Variables
from factree.factors.motion import between
from factree.fusion import factors, noise
from factree.fusion.geodesy import EARTH_RADIUS
from factree.fusion.series import FORCE, RATE, VELOCITY, VELOCITY_VARIANCE, YAW_RATE, Series
from factree.fusion.start import UP
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Scalar, Vec, Vec3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.imu.preintegration import Preintegration
from factree.runtime.arrays import Floats

POSE = Variables("pose", SE3)
SPEED = Variables("velocity", Vec3)
BIAS = Variables("bias", Vec(6))
DRIFT = Variables("fix_drift", Vec3)
ANTENNA = Variables("antenna", Vec3)[0]
FIX_DELAY = Variables("fix_delay", Scalar)[0]
WHEEL_AXES = Variables("wheel_axes", SO3)[0]
WHEEL_CENTRE = Variables("wheel_centre", Vec3)[0]
LOG_WHEEL_SCALE = Variables("log_wheel_scale", Scalar)[0]

FALSE_FIX = 6.0  # standard deviations
SLIP = 0.05  # of the speed

_SLIP_SECONDS = 0.1  # for which the wheels' error in speed lasts
_STANDSTILL = 0.01  # m/s and rad/s, below which wheels do not slip
LOSS = Huber(3.0)  # convex, so that it adds no minimum


def preintegrated(imu: Imu, samples: Series, keyframes: Floats, bias: Floats) -> Preintegration:
    return imu.preintegrate(
        samples.times,
        accelerometer=samples.rows[:, FORCE],
        gyroscope=samples.rows[:, RATE],
        keyframes=keyframes,
        bias=bias,
        max_gap=float(samples.times[-1]),
    )


def inertial(
    k: Any,
    *,
    imu: Imu,
    samples: Series,
    keyframes: Floats,
    bias_keys: Keys,
    biases: Floats,
    positions: Floats,
) -> Iterator[tuple[str, Any, Factors]]:
    """For the intervals with "gaps", and those with an "imu": their numbers and factors."""
    # The vertical turns as the vehicle moves over the Earth.
    gravity = imu.gravity[2] * (positions / EARTH_RADIUS * [1, 1, 0] + UP)
    is_observed = samples.covers(keyframes)
    # Gaps whose lengths are within a factor of four share a noise model.
    lengths = 4 ** (np.log2(samples.spacings(keyframes).clip(min=1)) // 2)
    gaps = [
        ("gaps", noise.unobserved_motion(length), ~is_observed & (lengths == length))
        for length in np.unique(lengths[~is_observed])
    ]
    for name, sensor, is_chosen in (*gaps, ("imu", imu, is_observed)):
        if len(own := k[is_chosen]):
            states = POSE[own], SPEED[own], POSE[own + 1], SPEED[own + 1], bias_keys[is_chosen]
            motions = preintegrated(sensor, samples, keyframes, biases)[is_chosen]
            yield name, own, motions.factors(*states, gravity=gravity[is_chosen])


def bias_walk(ids: Any, imu: Imu, seconds: float) -> Factors:
    walk = Noise.sigma(imu.random_walks * np.sqrt(seconds))
    return between(BIAS[ids], BIAS[ids + 1], np.zeros(6), noise=walk)


def wheel_velocities(
    k: Any, wheels: Floats, period: float, inflation: float, loss: Loss = LOSS
) -> Factors:
    """`wheels` has the odometry's mean row in each interval."""
    speed = np.linalg.norm(wheels[:, VELOCITY], axis=1, keepdims=True)
    variance = wheels[:, VELOCITY_VARIANCE] + (SLIP * speed) ** 2
    return factors.wheel_velocity(
        POSE[k],
        POSE[k + 1],
        WHEEL_AXES,
        WHEEL_CENTRE,
        LOG_WHEEL_SCALE,
        wheels[:, VELOCITY],
        period,
        noise=Noise.sigma(inflation * np.sqrt(variance * _SLIP_SECONDS / period)),
        loss=loss,
    )


def wheel_turns(
    k: Any, wheels: Floats, period: float, turning: noise.Turning, loss: Loss = LOSS
) -> Factors:
    speed = np.linalg.norm(wheels[:, VELOCITY], axis=1)
    is_still = np.maximum(speed, abs(wheels[:, YAW_RATE])) < _STANDSTILL
    sigma = np.where(is_still, _STANDSTILL / 2, turning.sigma)
    return factors.wheel_turn(
        POSE[k],
        POSE[k + 1],
        turning.up,
        turning.scale * wheels[:, YAW_RATE],
        period,
        noise=Noise.sigma(sigma[:, np.newaxis]),
        loss=loss,
    )


def drift_steps(keys: Keys, times: Floats, sigmas: Floats) -> Factors:
    """The slow part of the fixes' error, as a first-order Gauss-Markov process."""
    kept = np.exp(-np.diff(times) / noise.DRIFT_SECONDS)[:, np.newaxis]
    # A leap in the stated accuracy means a new kind of solution, with an error of its own.
    kept = kept * (abs(np.diff(np.log2(sigmas), axis=0)) < 1.5)
    renewed = Noise.sigma(np.sqrt(1 - kept**2) * sigmas[1:])
    return factors.gauss_markov(keys[:-1], keys[1:], kept, noise=renewed)


def fixes(
    k: Any,
    *,
    period: float,
    stamps: Floats,
    places: Floats,
    sigmas: Floats,
    drifts: Keys,
    assumed_delay: float,
    assumed_velocities: Floats,
) -> Factors:
    """Each was taken in or near its interval, if its stamp is late by the assumed delay."""
    return factors.stamped_fix(
        POSE[k],
        SPEED[k],
        POSE[k + 1],
        SPEED[k + 1],
        ANTENNA,
        FIX_DELAY,
        assumed_delay,
        assumed_velocities,
        drifts,
        places,
        stamps - assumed_delay - k * period,
        period,
        noise=Noise.sigma(sigmas),
        loss=LOSS,
    )
