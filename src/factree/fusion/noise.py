"""Noise models from the measurements themselves, since logs seldom state them well."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from factree.fusion.series import FORCE, PLACE, PLACE_VARIANCE, RATE, YAW_RATE, Series
from factree.imu.imu import Imu
from factree.runtime.arrays import Floats

GRAVITY = 9.81
SIGMA_PER_MEDIAN = 1.4826  # of the magnitude of a normal variable
LEAST_FIXES = 3  # beyond which they show their own noise
DRIFT_SECONDS = 60.0  # the correlation time of a receiver's error

# Samples show vibration, but not errors of scale and alignment, for which these floors stand.
_LEAST_ACCELEROMETER_DENSITY = 0.01
_LEAST_GYROSCOPE_DENSITY = 2e-4
_LEAST_WHITE_SHARE = 0.1  # of a fix's standard deviation
_WANDER_SECONDS = 10.0  # over which dead reckoning is steadier than a receiver
_SLIP_SECONDS = 10.0  # for which an error in the wheels' rate of turn may last


def _imu(accelerometer_density: float, gyroscope_density: float) -> Imu:
    return Imu(
        accelerometer_noise_density=accelerometer_density,
        gyroscope_noise_density=gyroscope_density,
        accelerometer_random_walk=1e-3,
        gyroscope_random_walk=2e-5,
        gravity=[0, 0, -GRAVITY],
    )


WHEELS_AS_IMU = _imu(1.0, 0.02)


def unobserved_motion(seconds: float) -> Imu:
    """How far a vehicle's motion may be from what is interpolated across a gap of that length.

    A turn may last for all of it, so the heading's error grows as the length, not as its root.
    """
    return _imu(1.0, 0.1 * seconds**0.5)


def imu_noise(samples: Series) -> Imu:
    """White noise from the second differences of the samples, which smooth motion hardly has."""
    variances = np.square(np.diff(samples.rows, 2, axis=0)).mean(axis=0) / 6
    densities = np.sqrt(variances * samples.period())
    return _imu(
        max(float(densities[FORCE].max()), _LEAST_ACCELEROMETER_DENSITY),
        max(float(densities[RATE].max()), _LEAST_GYROSCOPE_DENSITY),
    )


def noisier(imu: Imu, factor: float) -> Imu:
    return replace(
        imu,
        accelerometer_noise_density=factor * imu.accelerometer_noise_density,
        gyroscope_noise_density=factor * imu.gyroscope_noise_density,
    )


def scatter(errors: Floats) -> float:
    """The standard deviation of the white part of whitened errors, or 1 if that is more."""
    if len(errors) < 2:
        return 1.0
    return max(1.0, SIGMA_PER_MEDIAN * float(np.median(abs(np.diff(errors, axis=0)))) / 2**0.5)


def jitter(fixes: Series) -> Floats:
    """For each axis, the white noise that third differences show, in stated deviations.

    East and north share it, as they do `drift_growth`, which would magnify any difference.
    """
    if len(fixes) <= LEAST_FIXES:
        return np.ones(3)
    stated = np.sqrt(fixes.rows[3:, PLACE_VARIANCE])
    differences = np.diff(fixes.rows[:, PLACE], 3, axis=0) / (np.sqrt(20) * stated)
    horizontal, vertical = (np.median(abs(own)) for own in np.hsplit(differences, [2]))
    return SIGMA_PER_MEDIAN * np.array([horizontal, horizontal, vertical])


def fix_shares(fixes: Series) -> tuple[Floats, Floats]:
    """For each axis, the shares of the stated deviation that are white noise and slow drift.

    Receivers filter their output, so most of its error lasts for many fixes and does not average
    out. The white part is no more than third differences show.
    """
    share = jitter(fixes).clip(_LEAST_WHITE_SHARE, 1)
    return share, np.sqrt(1 - share**2).clip(min=0.01)


def drift_growth(times: Floats, drifts: Floats) -> Floats:
    """For each axis, the factor by which whitened drifts show their noise to be understated.

    Their size is one sign. The other is their variogram, which a few leaps do not sway: a receiver
    may wander faster than its model, though hardly farther. East and north share a factor, since a
    few minutes show too little of either.
    """
    growth = np.sqrt(np.square(drifts).mean(axis=0)).clip(min=1)
    later = times.searchsorted(times + _WANDER_SECONDS)
    if len(earlier := np.flatnonzero(later < len(times))):
        later = later[earlier]
        expected = np.sqrt(-2 * np.expm1((times[earlier] - times[later]) / DRIFT_SECONDS))
        steps = (drifts[later] - drifts[earlier]) / expected[:, np.newaxis]
        growth = np.maximum(growth, SIGMA_PER_MEDIAN * np.median(abs(steps), axis=0))
    return np.array([growth[:2].max(), growth[:2].max(), growth[2]])


class Turning(NamedTuple):
    """How the wheels' rate of turn relates to the gyroscope's."""

    up: Floats  # the vehicle's vertical, in the IMU's axes
    scale: float  # which skidding changes
    sigma: float  # in one interval


def turn_fit(odometry: Floats, samples: Floats, up: Floats, period: float) -> Turning:
    """From the mean rows of both sensors in some intervals.

    Slip is far from white, so the noise is that of white noise with the same long-term effect.
    """
    wheels = odometry[:, YAW_RATE]
    gyroscope = samples[:, RATE] @ up
    varying = wheels - wheels.mean()
    ridge = 1.0  # (rad/s)^2: without turns the scale stays 1
    scale = (varying @ gyroscope + ridge) / (varying @ varying + ridge)
    errors = gyroscope - scale * wheels
    count = max(1, round(_SLIP_SECONDS / period))
    lasting = uniform_filter1d(errors, count).std() * np.sqrt(count)
    return Turning(up, float(scale), float(max(lasting, errors.std(), 0.01)))
