"""Starting values from the measurements alone: tilt from gravity, heading from the motion.

Horizontal vectors are complex numbers here, so that a heading is a phase.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

from factree.fusion.series import PLACE, Series, interpolated
from factree.geometry.rotation import SO3
from factree.imu.preintegration import Preintegration
from factree.runtime.arrays import Floats, Mask

UP = np.array([0.0, 0.0, 1.0])
_LEVELLING_SECONDS = 5.0  # over which a vehicle's own acceleration averages out
_LEVELLING_PASSES = 3
_HEADING_SECONDS = 60.0  # over which the heading error of a gyroscope stays linear
_BASELINE_SECONDS = 2.0  # between fixes that are differenced, so that motion outweighs noise
_NEIGHBOURS = 41  # fixes, of which most must be true
_NEAR = 100.0  # m, within which the solve itself copes with false fixes
_GYROSCOPE_BIAS = 0.05  # rad/s
_MOST_OFFSET = 40.0  # s between two clocks; GPS time is 18 s ahead of UTC, and TAI 37 s
_LEAST_OFFSET = 1.0  # s, below which the solve itself finds it
_OFFSET_STEP = 0.25  # s
_LEAST_OFFSET_FIXES = 12
_COHERENT_FIXES = 100  # over which a gyroscope's heading error grows steadily


class Reckoning(NamedTuple):
    """A dead-reckoned path, of which the derivative of some `order` compares with the fixes'."""

    times: Floats
    path: Floats
    fixes: Series
    order: int


def _horizontal(vectors: Floats) -> Any:
    return vectors[:, 0] + 1j * vectors[:, 1]


def _about_z(angles: Any) -> SO3:
    return SO3.exp(np.multiply.outer(angles, UP))


def _unit(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return units


def _levelling(up: Floats) -> SO3:
    """The roll and pitch that take a vector to the z axis."""
    x, y, z = up
    return SO3.from_rpy([np.arctan2(y, z), np.arctan2(-x, np.hypot(y, z)), 0.0])


def _chained(steps: SO3) -> SO3:
    """The identity and the products of the first 1, 2, ... steps, by Hillis and Steele's scan."""
    products = np.vstack([[0, 0, 0, 1], steps.to_xyzw()])
    for shift in 2 ** np.arange(len(steps).bit_length()):
        earlier = SO3.from_xyzw(products[:-shift])
        products[shift:] = (earlier @ SO3.from_xyzw(products[shift:])).to_xyzw()
    return SO3.from_xyzw(products)


def _summed(steps: Floats) -> Floats:
    return np.vstack([np.zeros(3), steps.cumsum(axis=0)])


def levelled_attitudes(
    preintegrate: Callable[[Floats], Preintegration], period: float
) -> tuple[SO3, Floats, Preintegration]:
    """Attitudes whose heading is arbitrary and drifts, the bias behind them, and the motions."""
    bias = np.zeros(6)
    for _ in range(_LEVELLING_PASSES):
        motions = preintegrate(bias)
        turned = _chained(motions.rotation)
        forces = turned[:-1] @ motions.velocity
        ups = _unit(gaussian_filter1d(forces, _LEVELLING_SECONDS / period, axis=0))
        ups = np.vstack([ups, ups[-1]])
        drifts = np.cross(ups[:-1], ups[1:])
        attitudes = _levelling(ups[0]) @ _chained(SO3.exp(-drifts)) @ turned
        bias[3:] += (turned[:-1].inverse() @ drifts).mean(axis=0) / period
    return attitudes, bias, motions


def vehicle_axes(forces: Floats, rates: Floats, velocities: Floats, period: float) -> SO3:
    """The vehicle's axes in the IMU's. Up is the mean force, and forward is the direction in which
    the accelerations that the wheels imply best match those that were felt."""
    level = _levelling(forces.mean(axis=0))
    velocity = _horizontal(velocities)
    implied = np.gradient(velocity, period) + 1j * (level @ rates)[:, 2] * velocity
    felt = _horizontal(level @ forces)
    match = np.vdot(implied - implied.mean(), felt)
    axes: SO3 = level.inverse() @ _about_z(np.angle(match))
    return axes


def wheel_path(attitudes: SO3, velocities: Floats, period: float) -> Floats:
    """Dead reckoning from velocities in the IMU's axes."""
    return _summed(attitudes[:-1] @ velocities * period)


def inertial_path(attitudes: SO3, motions: Preintegration, period: float) -> Floats:
    """Dead reckoning without gravity, of which only the horizontal acceleration means anything."""
    velocities = _summed(attitudes[:-1] @ motions.velocity)
    return _summed(velocities[:-1] * period + attitudes[:-1] @ motions.position)


def _derivatives(stamps: Floats, places: Any, stride: int, order: int) -> tuple[Floats, Any]:
    """Differences along the last axis over `stride` stamps, and the times at which they hold."""
    for _ in range(order):
        spans = stamps[stride:] - stamps[:-stride]
        places = (places[..., stride:] - places[..., :-stride]) / spans
        stamps = stamps[:-stride] + spans / 2
    return stamps, places


def _matches(measured: Any, reckoned: Any) -> Any:
    """The angles between them, with the lesser magnitude as a weight, which bounds a false fix."""
    weights = np.minimum(abs(measured), abs(reckoned)) ** 2
    return weights * np.exp(1j * np.angle(measured * reckoned.conj()))


def clock_offset(times: Floats, path: Floats, fixes: Series, order: int) -> float:
    """A guess of the seconds by which the fixes' stamps are late, or 0 if a descent can do.

    It is the peak of the cross-ambiguity function of the two paths' derivatives, over the offset
    and the steady turn that a gyroscope's bias causes.
    """
    reach = min(_MOST_OFFSET, times[-1] / 4)
    fixes = fixes.between(reach, times[-1] - reach)
    _, chosen = np.unique(fixes.times // _BASELINE_SECONDS, return_index=True)
    if len(chosen) < _LEAST_OFFSET_FIXES:
        return 0.0
    count = int(reach / _OFFSET_STEP)
    offsets = _OFFSET_STEP * np.arange(-count, count + 1)
    peaks = np.zeros(len(offsets))
    energies = np.full(len(offsets), np.finfo(float).tiny)
    for own in map(fixes.take, np.array_split(chosen, 1 + len(chosen) // _COHERENT_FIXES)):
        shifted = np.interp(own.times - offsets[:, np.newaxis], times, _horizontal(path))
        _, reckoned = _derivatives(own.times, shifted, 1, order)
        stamps, measured = _derivatives(own.times, _horizontal(own.rows), 1, order)
        rates = np.linspace(-3 * _GYROSCOPE_BIAS, 3 * _GYROSCOPE_BIAS, 4 * _COHERENT_FIXES)
        turns = np.exp(-1j * np.outer(stamps, rates))
        peaks += abs(_matches(measured, reckoned) @ turns).max(axis=1)
        energies += np.square(abs(reckoned)).sum(axis=1)
    best = float(offsets[(peaks / np.sqrt(energies)).argmax()])
    return best if abs(best) >= _LEAST_OFFSET else 0.0


def heading_corrections(times: Floats, path: Floats, fixes: Series, order: int) -> SO3:
    """The turns about z that best match a derivative of a dead-reckoned path to that of the fixes.

    A gyroscope's bias makes the angle between them grow steadily, which is a peak in a spectrum.
    """
    stride = round(_BASELINE_SECONDS / fixes.period())
    stride = max(1, min(stride, len(fixes) // (2 * order)))
    both = [_horizontal(fixes.rows), _horizontal(interpolated(fixes.times, times, path))]
    stamps, (measured, reckoned) = _derivatives(fixes.times, np.array(both), stride, order)
    matches = np.zeros(len(times), complex)
    places = times.searchsorted(stamps).clip(max=len(times) - 1)
    np.add.at(matches, places, _matches(measured, reckoned))

    period = times[1] - times[0]
    rates = 2 * np.pi * np.fft.fftfreq(8 * len(times), period)
    plausibility = 1 / (1 + (rates / (4 * _GYROSCOPE_BIAS)) ** 2)
    steady = rates[(abs(np.fft.fft(matches, len(rates))) * plausibility).argmax()] * times
    matches *= np.exp(-1j * steady)
    local = gaussian_filter1d(matches, _HEADING_SECONDS / period, mode="constant")
    return _about_z(steady + np.angle(local + 0.01 * matches.mean()))


def are_astray(fixes: Series) -> Mask:
    """Fixes far beyond the reach of their neighbours, as a receiver gives on a cold start."""
    places = fixes.rows[:, PLACE]
    usual = median_filter(places, (min(_NEIGHBOURS, len(places)), 1), mode="mirror")
    reach = _NEIGHBOURS * np.median(np.linalg.norm(np.diff(places, axis=0), axis=1))
    is_astray: Mask = np.linalg.norm(places - usual, axis=1) > reach + _NEAR
    return is_astray if (~is_astray).sum() > 2 else np.zeros_like(is_astray)


def path_through(times: Floats, fixes: Series, reckoned: Floats) -> Floats:
    """A path with the shape of `reckoned` that follows the fixes, but not lone false ones."""
    offsets = fixes.rows[:, PLACE] - interpolated(fixes.times, times, reckoned)
    offsets = median_filter(offsets, (5, 1), mode="mirror")
    path: Floats = reckoned + interpolated(times, fixes.times, offsets)
    return path
