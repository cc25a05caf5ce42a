"""An IMU's samples along a known flight."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from factree.errors import InvalidValueError, LimitError, VariableTypeError
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.imu.readings import checked_biases
from factree.runtime.arrays import Floats
from factree.simulate.counts import require_count

MOST_SAMPLES = 20_000_000

_RADIUS = 5.0  # m
_ANGULAR_RATE = 0.4  # rad/s
_DIFFERENCE = 1e-3  # seconds, for central differences


class SimulatedImu(NamedTuple):
    """Each has a row for each sample. The last three are the body's true state."""

    times: Floats
    accelerometer: Floats
    gyroscope: Floats
    poses: SE3
    velocities: Floats
    biases: Floats


def _flight(times: Floats) -> SE3:
    """A circle, with enough sway about every axis that the biases can be told from a tilt."""
    angle = _ANGULAR_RATE * times
    radius = _RADIUS + 0.5 * np.sin(1.1 * times)
    position = radius * np.cos(angle), radius * np.sin(angle), 0.5 * np.sin(0.9 * times)
    sway = 0.3 * np.sin(1.3 * times), 0.2 * np.sin(0.7 * times), angle + 0.3 * np.sin(times)
    return SE3.from_parts(
        translation=np.stack(position, -1), rotation=SO3.from_rpy(np.stack(sway, -1))
    )


def simulate_imu(
    imu: Imu,
    duration: float,
    *,
    rate: float = 200.0,
    bias: Floats | None = None,
    noisy: bool = True,
    seed: int = 0,
) -> SimulatedImu:
    """`duration` seconds, at `rate` Hz, of a swaying flight at 5 m around the z axis.

    The body's x axis points outward. The bias starts at `bias`, and walks if `noisy`.
    """
    if not isinstance(imu, Imu):
        raise VariableTypeError(f"Expected an ft.Imu, not {type(imu).__name__}.")
    for name, value in (("duration", duration), ("rate", rate)):
        if not (isinstance(value, Real) and value > 0):
            raise InvalidValueError(f"{name} must be a positive number, not {value!r}.")
    require_count("seed", seed)
    if duration * rate > MOST_SAMPLES:
        raise LimitError(f"That is {duration * rate:,.0f} samples; the most is {MOST_SAMPLES:,}.")
    times = np.arange(round(duration * rate) + 1) / rate
    before, poses, after = (_flight(times + shift) for shift in (-_DIFFERENCE, 0, _DIFFERENCE))
    velocities = (after.translation - before.translation) / (2 * _DIFFERENCE)
    before, sensor, after = (pose @ imu.mounting for pose in (before, poses, after))
    acceleration = (
        after.translation - 2 * sensor.translation + before.translation
    ) / _DIFFERENCE**2
    force = sensor.rotation.inverse() @ (acceleration - imu.gravity)
    readings = np.hstack([force, before.rotation.local(after.rotation) / (2 * _DIFFERENCE)])
    biases = checked_biases(bias, 1).repeat(len(times), axis=0)
    if noisy:
        random = np.random.default_rng(seed)
        biases[1:] += random.normal(0, imu.random_walks / rate**0.5, biases[1:].shape).cumsum(0)
        densities = np.repeat([imu.accelerometer_noise_density, imu.gyroscope_noise_density], 3)
        readings += random.normal(0, densities * rate**0.5, readings.shape)
    readings += biases
    return SimulatedImu(times, readings[:, :3], readings[:, 3:], poses, velocities, biases)
