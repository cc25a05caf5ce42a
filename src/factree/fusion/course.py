"""The velocity by dead reckoning, which is the slope of a live fix by its delay if there is no IMU.

The estimated velocity then follows the last fixes' noise, which would pass for a delay. So the
wheels give the speed and the turns, and the estimate corrects the heading only slowly. Horizontal
vectors are complex numbers here, so that a heading is a phase.
"""

import cmath

import numpy as np
from numpy.typing import NDArray

from factree.fusion.series import YAW_RATE
from factree.runtime.arrays import Floats

_HEADING_SECONDS = 30.0  # over which the estimate's heading is averaged


class Course:
    def __init__(self, period: float) -> None:
        self._period = period
        self._headings: dict[int, complex] = {}  # by interval; the length is the weight
        self._velocities: dict[int, complex] = {}

    def reckon(self, k: NDArray[np.intp], wheels: Floats, estimated: Floats) -> None:
        """From the odometry's mean row and the estimated velocity in consecutive intervals."""
        for interval, row, velocity in zip(k.tolist(), wheels, estimated, strict=True):
            rolled = complex(*row[:2])
            seen = complex(*velocity[:2]) * rolled.conjugate()
            heading = self._headings.get(interval - 1, seen)
            heading *= cmath.exp(1j * row[YAW_RATE] * self._period)
            heading += (seen - heading) * self._period / _HEADING_SECONDS
            self._headings[interval] = heading
            self._velocities[interval] = rolled * cmath.exp(1j * cmath.phase(heading))

    def velocities(self, k: NDArray[np.intp]) -> Floats:
        """At the wheels' own scale."""
        own = np.array([self._velocities[interval] for interval in k.tolist()])
        return np.column_stack([own.real, own.imag, np.zeros(len(k))])

    def forget_before(self, interval: int) -> None:
        for old in [own for own in self._headings if own < interval]:
            del self._headings[old], self._velocities[old]
