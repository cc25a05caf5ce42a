"""Preintegration of samples as they arrive."""

import bisect
import math
import struct
from array import array
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from factree.errors import InvalidValueError, ShapeError
from factree.imu.integrator import NO_GAP, Integrator, Samples
from factree.imu.preintegration import Preintegration, require_finite
from factree.imu.readings import checked_biases, checked_readings
from factree.imu.stamps import SLACK, Clock, as_stamps, out_of_order, rising_stamps

if TYPE_CHECKING:
    from factree.imu.imu import Imu

_SAMPLES_FOR_THE_RATE = 20

_pack = struct.Struct("3d").pack


def _number(stamp: Any) -> Any:
    """A Python number, whose arithmetic is exact and quick; None for anything else."""
    if isinstance(stamp, float):
        return float(stamp) if math.isfinite(stamp) else None
    return int(stamp) if isinstance(stamp, int | np.integer) else None


def _keyframe(time: Any) -> Any:
    if (number := _number(time)) is not None:
        return number
    if np.ndim(time):
        raise ShapeError(f"A stream takes one keyframe's time, not shape {np.shape(time)}.")
    return as_stamps(time, "keyframe").item()


class ImuStream:
    """Holds the samples since the last keyframe. A call that fails changes nothing."""

    def __init__(
        self, imu: "Imu", integrator: Integrator, start: float, unit: str, max_gap: float | None
    ) -> None:
        self.imu = imu
        self._integrator = integrator
        self._clock = Clock(start := _keyframe(start), unit, max_gap)
        self._start = self._clock.second(start)
        self._last = -math.inf
        self._seconds = array("d")
        self._accelerometer = array("d")
        self._gyroscope = array("d")
        self._dropped = 0  # samples deleted from the buffers
        self._first = 0  # the first one in them that is still needed
        self._gap_limit: float | None = None

    def __repr__(self) -> str:
        count = self._dropped + len(self._seconds)
        return f"<ImuStream after {count:,} samples, from {self._clock.stamp(self._start)}>"

    def push(self, times: ArrayLike, *, accelerometer: ArrayLike, gyroscope: ArrayLike) -> None:
        """Add one sample, or arrays of them. Errors count samples from the first one pushed."""
        # One valid sample is taken as plain floats, since NumPy needs ten times as long.
        stamp: Any = times if type(times) is float else _number(times)
        if stamp is None or hasattr(accelerometer, "mask") or hasattr(gyroscope, "mask"):
            self._push_arrays(times, accelerometer, gyroscope)
            return
        force: Any = accelerometer.tolist() if type(accelerometer) is np.ndarray else accelerometer
        rate: Any = gyroscope.tolist() if type(gyroscope) is np.ndarray else gyroscope
        try:
            ax, ay, az = force
            gx, gy, gz = rate
            if stamp > self._last and math.isfinite(stamp + ax + ay + az + gx + gy + gz):
                packed = _pack(ax, ay, az), _pack(gx, gy, gz)
                self._seconds.append(self._clock.second(stamp))
                self._accelerometer.frombytes(packed[0])
                self._gyroscope.frombytes(packed[1])
                self._last = stamp
                return
        except (TypeError, ValueError, struct.error):
            pass
        self._push_arrays(times, accelerometer, gyroscope)

    def _push_arrays(self, times: Any, accelerometer: Any, gyroscope: Any) -> None:
        index = self._dropped + len(self._seconds)
        stamps = rising_stamps(times, "sample", index)
        forces = checked_readings(accelerometer, "accelerometer", len(stamps), index)
        rates = checked_readings(gyroscope, "gyroscope", len(stamps), index)
        if len(stamps):
            if stamps.item(0) <= self._last:
                raise out_of_order("sample", index, stamps[0], self._last)
            self._seconds.frombytes(self._clock.seconds(stamps).tobytes())
            self._accelerometer.frombytes(forces.tobytes())
            self._gyroscope.frombytes(rates.tobytes())
            self._last = stamps.item(-1)

    def covers(self, time: float) -> bool:
        """Whether the samples have reached a time, so that an interval can end there."""
        end = self._clock.second(_keyframe(time))
        return len(self._seconds) > 1 and end <= self._seconds[-1] + SLACK

    def _end(self, until: float) -> float:
        end = self._clock.second(_keyframe(until))
        if not end > self._start:
            raise InvalidValueError(
                f"The keyframe at {self._clock.stamp(end)} is not after the last one, at "
                f"{self._clock.stamp(self._start)}."
            )
        return end

    def peek(self, until: float, *, bias: ArrayLike | None = None) -> Preintegration:
        """The motion from the last keyframe to a time, for a prediction between keyframes."""
        clock = self._clock
        end = self._end(until)
        biases = checked_biases(bias, 1)
        if len(self._seconds) < 2:
            raise InvalidValueError("At least two samples are needed. Push more first.")
        first = self._first
        last = bisect.bisect_left(self._seconds, end) + _SAMPLES_FOR_THE_RATE
        samples = Samples(
            np.frombuffer(self._seconds[first:last]),
            np.frombuffer(self._accelerometer[3 * first : 3 * last]),
            np.frombuffer(self._gyroscope[3 * first : 3 * last]),
        )
        seconds = samples.seconds
        index = self._dropped + first
        limit = self._gap_limit or clock.gap_limit(seconds, index)
        if self._start < self._seconds[0] - SLACK:
            raise clock.outside("The interval's start", self._start, self._seconds)
        if end > self._seconds[-1] + SLACK:
            raise clock.outside("The keyframe", end, self._seconds)
        rows, gap = self._integrator.run(samples, np.array([self._start, end]), biases, limit)
        if gap != NO_GAP:
            raise clock.gap(seconds, gap, limit, index)
        require_finite(rows)
        if len(seconds) >= _SAMPLES_FOR_THE_RATE:
            self._gap_limit = limit
        return Preintegration(self.imu, rows[0])

    def skip(self, until: float) -> None:
        """Begin the next interval at a time, as after a gap."""
        self._start = self._end(until)
        # A few earlier samples stay, so that the usual step is known even after a gap.
        count = max(0, bisect.bisect_right(self._seconds, self._start) - _SAMPLES_FOR_THE_RATE)
        if 2 * count < len(self._seconds):  # deleting would move a long backlog every time
            self._first = count
            return
        del self._seconds[:count], self._accelerometer[: 3 * count], self._gyroscope[: 3 * count]
        self._dropped += count
        self._first = 0

    def take(self, until: float, *, bias: ArrayLike | None = None) -> Preintegration:
        """The motion from the last keyframe to a new one, where the next interval then begins."""
        motion = self.peek(until, bias=bias)
        self.skip(until)
        return motion
