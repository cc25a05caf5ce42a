"""An IMU's noise and mounting, and what can be made of its samples."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from factree.choices import TimeUnit
from factree.errors import InvalidValueError, NoiseError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.spatial import SE3
from factree.imu.integrator import NO_GAP, Integrator, Samples
from factree.imu.preintegration import Preintegration, require_finite
from factree.imu.readings import checked_biases, checked_readings
from factree.imu.rest import Rest, rest_from
from factree.imu.stamps import SLACK, Clock, rising_stamps
from factree.imu.stream import ImuStream
from factree.runtime.arrays import Floats

_UNITS = {
    "accelerometer_noise_density": "m/s^2/sqrt(Hz)",
    "gyroscope_noise_density": "rad/s/sqrt(Hz)",
    "accelerometer_random_walk": "m/s^3/sqrt(Hz)",
    "gyroscope_random_walk": "rad/s^2/sqrt(Hz)",
}


def _samples(
    times: Any, accelerometer: Any, gyroscope: Any, unit: str, max_gap: float | None
) -> tuple[Clock, Samples]:
    stamps = rising_stamps(times, "sample")
    if len(stamps) < 2:
        raise ShapeError(f"At least two samples are needed, not {len(stamps)}.")
    clock = Clock(stamps[0].item(), unit, max_gap)
    return clock, Samples(
        clock.seconds(stamps),
        checked_readings(accelerometer, "accelerometer", len(stamps)),
        checked_readings(gyroscope, "gyroscope", len(stamps)),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Imu:
    """An inertial sensor. Its noise is given in continuous time, under Kalibr's names.

    Readings are in the sensor's axes: specific force in m/s^2, so that at rest it points up, and
    angular rate in rad/s. A bias is the accelerometer's, then the gyroscope's, and is subtracted.
    """

    accelerometer_noise_density: float
    """m/s^2/sqrt(Hz)"""
    gyroscope_noise_density: float
    """rad/s/sqrt(Hz)"""
    accelerometer_random_walk: float
    """m/s^3/sqrt(Hz)"""
    gyroscope_random_walk: float
    """rad/s^2/sqrt(Hz)"""
    gravity: Any
    """In the world's axes: [0, 0, -9.81] where z is up."""
    mounting: SE3 = field(default_factory=SE3.identity)
    """The sensor's pose in the body's frame."""

    def __post_init__(self) -> None:
        for name, unit in _UNITS.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise NoiseError(f"{name} must be a positive number of {unit}, not {value!r}.")
        gravity = checks.as_array(self.gravity, "gravity")
        if gravity.shape != (3,) or not np.isfinite(gravity).all():
            raise InvalidValueError(
                "gravity must be a finite vector in the world's axes, such as [0, 0, -9.81] where "
                f"z is up, not {self.gravity!r}."
            )
        object.__setattr__(self, "gravity", gravity)
        if not isinstance(self.mounting, SE3) or self.mounting.shape:
            raise VariableTypeError(f"mounting must be one SE3, not {self.mounting!r:.60}.")
        checks.require(np.isfinite(self.mounting.params).all(), "mounting", "is not finite")
        self.mounting.check("mounting")

    @cached_property
    def random_walks(self) -> Floats:
        """For each component of a bias."""
        return np.repeat([self.accelerometer_random_walk, self.gyroscope_random_walk], 3)

    def _integrator(self) -> Integrator:
        densities = self.accelerometer_noise_density, self.gyroscope_noise_density
        return Integrator(np.array([*self.mounting.components, *densities], np.float64))

    def preintegrate(
        self,
        times: ArrayLike,
        *,
        accelerometer: ArrayLike,
        gyroscope: ArrayLike,
        keyframes: ArrayLike,
        bias: ArrayLike | None = None,
        time_unit: TimeUnit = "s",
        max_gap: float | None = None,
    ) -> Preintegration:
        """The motion from each keyframe's time to the next, with readings linear between samples.

        `bias` is the best guess, one for all intervals or one for each. A step between samples of
        over `max_gap` seconds is an error; by default that is 5.5 times the usual step.
        """
        clock, samples = _samples(times, accelerometer, gyroscope, time_unit, max_gap)
        seconds = samples.seconds
        limit = clock.gap_limit(samples.seconds)
        ends = clock.seconds(rising_stamps(keyframes, "keyframe"))
        if len(ends) < 2:
            raise ShapeError(f"At least two keyframes are needed, not {len(ends)}.")
        if (outside := (ends < seconds[0] - SLACK) | (ends > seconds[-1] + SLACK)).any():
            raise clock.outside(f"Keyframe {outside.argmax()}", ends[outside.argmax()], seconds)
        rows, gap = self._integrator().run(
            samples, ends, checked_biases(bias, len(ends) - 1), limit
        )
        if gap != NO_GAP:
            raise clock.gap(seconds, gap, limit)
        require_finite(rows)
        return Preintegration(self, rows)

    def stream(
        self, start: float, *, time_unit: TimeUnit = "s", max_gap: float | None = None
    ) -> ImuStream:
        """`preintegrate` for samples as they arrive. The first interval begins at `start`."""
        return ImuStream(self, self._integrator(), start, time_unit, max_gap)

    def at_rest(
        self,
        times: ArrayLike,
        *,
        accelerometer: ArrayLike,
        gyroscope: ArrayLike,
        time_unit: TimeUnit = "s",
    ) -> Rest:
        """The body's attitude and the bias, from samples taken while it stood still."""
        clock, samples = _samples(times, accelerometer, gyroscope, time_unit, None)
        clock.gap_limit(samples.seconds)
        return rest_from(samples, self.gravity, self.mounting.rotation)
