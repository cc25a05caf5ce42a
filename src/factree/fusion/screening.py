"""Which measurements of each sensor can be used, by the conventions of ROS (REP 103 and 145)."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.ndimage import binary_opening

from factree.errors import InvalidValueError
from factree.fusion.geodesy import is_geodetic
from factree.fusion.noise import GRAVITY
from factree.fusion.series import (
    FORCE,
    PLACE,
    PLACE_VARIANCE,
    RATE,
    UNMEASURED,
    VELOCITY,
    VELOCITY_VARIANCE,
    YAW_RATE,
    Series,
)
from factree.runtime.arrays import Mask

LONGEST_GAP = 60.0  # s
_LEAST_JITTER = 1e-3  # m/s^2 between samples, in any real accelerometer
_MOST_FORCE = 2000.0  # m/s^2
_MOST_RATE = 100.0  # rad/s
_USUAL_RATE = 8.0  # rad/s, which no vehicle keeps up for a quarter of the time
_MOST_SPEED = 1000.0  # m/s
_MOST_ALTITUDE = 1e5  # m
_UNSTATED_FIX_VARIANCE = np.square([1.0, 1.0, 2.0])
_UNMEASURED_ALTITUDE_VARIANCE = 30.0**2
_LEAST_FIX_VARIANCE = 1e-3**2
_LEAST_WHEEL_VARIANCE = 0.02**2
_SIDESLIP_VARIANCE = 0.1**2


def losses(series: Series) -> str:
    reasons = "".join(f"; {reason}: {count:,}" for reason, count in series.left_out.items())
    return f"{series.name} has {len(series):,} usable measurements{reasons}."


def during(series: Series, samples: Series) -> Series:
    """Those within the time of the samples. If there are none, the clocks must differ."""
    is_outside = (series.times < samples.times[0]) | (series.times > samples.times[-1])
    if len(series) and is_outside.all():
        raise InvalidValueError(
            f"{series.name} is stamped from {series.times[0]:.3f} s to {series.times[-1]:.3f} s, "
            f"and {samples.name} from {samples.times[0]:.3f} s to {samples.times[-1]:.3f} s. "
            "They must be on one clock."
        )
    return series.without(is_outside, "outside the IMU's time")


def require_continuity(series: Series) -> None:
    """For the sensor that carries the path from one state to the next."""
    if len(series) < 3:
        raise InvalidValueError(losses(series))
    if (steps := np.diff(series.times)).max() > LONGEST_GAP:
        raise InvalidValueError(
            f"{series.name}: there is a gap of {steps.max():.6g} s after "
            f"{series.times[steps.argmax()]:.3f} s, and the longest that is bridged is "
            f"{LONGEST_GAP:g} s. Split the log there, or check that the stamps are in seconds."
        )


def _are_filled_in(samples: Series) -> Mask:
    """Runs with none of the sensor's usual noise, where a driver hid a dropout."""
    bends = abs(np.diff(samples.rows, 2, axis=0)).max(axis=1)
    usual = np.median(bends)
    is_straight = (bends < 1e-3 * usual) & (usual > _LEAST_JITTER)
    return np.pad(binary_opening(is_straight, np.ones(5, np.bool_)), 1)


def _usable_samples(samples: Series) -> Series:
    is_possible = (abs(samples.rows) < np.repeat([_MOST_FORCE, _MOST_RATE], 3)).all(axis=1)
    samples = samples.without(~is_possible, "not finite or out of range")
    samples = samples.without(~samples.rows.any(axis=1), "all zeros").in_order()
    if len(samples) < 3:
        return samples
    return samples.without(_are_filled_in(samples), "held or interpolated")


def require_units(samples: Series) -> None:
    felt = np.median(np.linalg.norm(samples.rows[:, FORCE], axis=1))
    if not 0.7 < felt / GRAVITY < 1.5:
        raise InvalidValueError(
            f"{samples.name}: the accelerometer usually reads {felt:.3g}, but gravity is "
            f"{GRAVITY}. Readings must be in m/s^2, with gravity left in."
        )
    if not samples.rows[:, RATE].any():
        raise InvalidValueError(f"{samples.name}: the gyroscope reads zero throughout.")
    if (turning := np.percentile(np.linalg.norm(samples.rows[:, RATE], axis=1), 75)) > _USUAL_RATE:
        raise InvalidValueError(
            f"{samples.name}: the gyroscope often reads {turning:.3g}. Readings must be in rad/s."
        )


def _usable_fixes(fixes: Series, *, are_geodetic: bool) -> Series:
    places = fixes.rows[:, PLACE]
    if are_geodetic:  # receivers without a fix write NaN or zeros
        is_place: Any = is_geodetic(places) & places[:, :2].any(axis=1)
    else:
        is_place = np.isfinite(places).all(axis=1)
    fixes = fixes.without(~is_place, "no fix")
    is_unmeasured = fixes.rows[:, PLACE_VARIANCE] >= UNMEASURED
    fixes = fixes.without(is_unmeasured[:, :2].any(axis=1), "variance of 1e6 or more").in_order()

    rows = fixes.rows.copy()
    variances = rows[:, PLACE_VARIANCE]
    is_stated = variances > 0
    fixes = fixes.noting(~is_stated.all(axis=1), "fixes state no covariance, and were given 1 m")
    variances[:] = np.where(is_stated, variances.clip(_LEAST_FIX_VARIANCE), _UNSTATED_FIX_VARIANCE)
    altitudes = rows[:, 2]
    is_known = (abs(altitudes) < _MOST_ALTITUDE) & (variances[:, 2] < UNMEASURED)
    if not is_known.all():
        fixes = fixes.noting(~is_known, "fixes have no altitude")
        known = (fixes.times[is_known], altitudes[is_known]) if is_known.any() else ([0], [0])
        altitudes[:] = np.interp(fixes.times, *known)
        variances[~is_known, 2] = _UNMEASURED_ALTITUDE_VARIANCE
    return replace(fixes, rows=rows)


def _usable_odometry(odometry: Series) -> Series:
    is_possible = (abs(odometry.rows[:, VELOCITY]) < _MOST_SPEED).all(axis=1)
    is_possible &= abs(odometry.rows[:, YAW_RATE]) < _MOST_RATE
    odometry = odometry.without(~is_possible, "not finite or out of range")
    forward = odometry.rows[:, VELOCITY_VARIANCE][:, 0]
    odometry = odometry.without((forward >= UNMEASURED) | (forward < 0), "no speed").in_order()

    rows = odometry.rows.copy()
    variances = rows[:, VELOCITY_VARIANCE]
    is_unmeasured = variances >= UNMEASURED
    odometry = odometry.noting(
        is_unmeasured.any(axis=1),
        "messages measure no sideways or vertical speed, which was taken to be near zero",
    )
    rows[:, VELOCITY][is_unmeasured] = 0
    variances[:] = np.where(
        is_unmeasured, _SIDESLIP_VARIANCE, np.fmax(variances, _LEAST_WHEEL_VARIANCE)
    )
    return replace(odometry, rows=rows)


def usable(role: str, series: Series) -> Series:
    """In order of time. What has passed once passes again unchanged."""
    if role == "imu":
        return _usable_samples(series)
    if role == "odometry":
        return _usable_odometry(series)
    return _usable_fixes(series, are_geodetic=role == "gnss")
