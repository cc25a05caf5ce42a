"""Walks over the samples of each interval, and feeds them to the traced programs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Port, argument_table
from factree.factors.inertial import MOTION_SIZE
from factree.imu import recursion
from factree.imu.recursion import BIAS_START, STEP_LENGTH
from factree.runtime.arrays import Floats
from factree.runtime.kernel import inline, kernel
from factree.runtime.native import call_rows

RESULT_SIZE = MOTION_SIZE + 45  # with the triangle of its noise
NO_GAP = -1

_BEGIN, _STEP, _FINISH = range(3)


class Samples(NamedTuple):
    seconds: Floats
    accelerometer: Floats
    gyroscope: Floats


class Integrator:
    """The programs bound to their working storage, for one thread at a time."""

    def __init__(self, sensor: Floats) -> None:
        self._sensor = sensor
        self._reading = np.zeros(recursion.READING_SIZE)
        self._sums = np.zeros((2, recursion.SUMS_SIZE))
        self._result = np.zeros(RESULT_SIZE)
        given = [Port(sensor[np.newaxis]), Port(self._reading[np.newaxis]), Port(self._sums)]
        # A step reads one row of the sums and writes the other.
        outputs = self._sums, self._sums[::-1], self._result[np.newaxis]
        self._tables = np.array([argument_table([*given, Port(out)]) for out in outputs], np.int64)
        tables = [table.ctypes.data for table in self._tables]
        self._calls = np.array([*zip(recursion.addresses(), tables, strict=True)], np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        return Integrator, (self._sensor,)  # addresses mean nothing in a copy

    def run(
        self, samples: Samples, keyframes: Floats, biases: Floats, max_gap: float
    ) -> tuple[Floats, int]:
        """A row for each interval, and the sample before a gap in one of them, or NO_GAP.

        There are at least two samples, and one bias or one for each interval.
        """
        results = np.empty((len(keyframes) - 1, RESULT_SIZE))
        work = self._calls, self._reading, self._result
        return results, _integrate(*work, *samples, keyframes, biases, max_gap, results)


@inline
def _sample_before(seconds: Floats, time: float, may_equal: bool) -> int:
    """The index of the last sample before a time, but never that of the final sample."""
    low = 0
    high = len(seconds) - 2
    while low < high:
        middle = (low + high + 1) >> 1
        if seconds[middle] < time or (may_equal and seconds[middle] == time):
            low = middle
        else:
            high = middle - 1
    return low


@inline
def _interpolate(samples: Samples, sample: int, time: float, reading: Floats) -> None:
    seconds, accelerometer, gyroscope = samples
    late = (time - seconds[sample]) / (seconds[sample + 1] - seconds[sample])
    for axis in range(3):
        at = 3 * sample + axis
        reading[axis] = (1 - late) * accelerometer[at] + late * accelerometer[at + 3]
        reading[3 + axis] = (1 - late) * gyroscope[at] + late * gyroscope[at + 3]


@inline
def _call(calls: NDArray[np.int64], program: int, row: int) -> None:
    call_rows(calls[2 * program], calls[2 * program + 1], row, row + 1)


@kernel
def _integrate(
    calls: NDArray[np.int64],
    reading: Floats,
    result: Floats,
    seconds: Floats,
    accelerometer: Floats,
    gyroscope: Floats,
    keyframes: Floats,
    biases: Floats,
    max_gap: float,
    results: Floats,
) -> int:
    samples = Samples(seconds, accelerometer, gyroscope)
    times = samples.seconds
    for interval in range(len(keyframes) - 1):
        start = keyframes[interval]
        end = keyframes[interval + 1]
        first = _sample_before(times, start, True)
        last = _sample_before(times, end, False)
        for sample in range(first, last + 1):
            if times[sample + 1] - times[sample] > max_gap:
                return sample
        for k in range(6):
            reading[BIAS_START + k] = biases[(6 * interval + k) % len(biases)]
        _interpolate(samples, last, end, reading)
        _call(calls, _BEGIN, 0)
        for done in range(last - first + 1):
            sample = last - done
            begin = start if sample == first else times[sample]
            _interpolate(samples, sample, (begin + end) / 2, reading)
            reading[STEP_LENGTH] = end - begin
            end = begin
            _call(calls, _STEP, done & 1)
        _interpolate(samples, first, start, reading)
        _call(calls, _FINISH, (last - first + 1) & 1)
        for k in range(len(result)):
            results[interval * len(result) + k] = result[k]
    return NO_GAP
