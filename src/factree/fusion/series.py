"""Stamped measurements of one sensor, and leaving out those that cannot be used."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import median_filter

from factree.errors import InvalidValueError
from factree.imu.stamps import PERIODS_IN_A_GAP
from factree.runtime.arrays import Floats, Mask

UNMEASURED = 1e6  # the variance by which ROS drivers mark what they do not measure
_MOST_DISORDER = 1.0  # seconds by which a stamp may be out of place

FIX_ROLES = "gnss", "positions"

# The columns of each sensor's rows.
FORCE = slice(0, 3)
RATE = slice(3, 6)
PLACE = slice(0, 3)
PLACE_VARIANCE = slice(3, 6)
VELOCITY = slice(0, 3)
YAW_RATE = 3
VELOCITY_VARIANCE = slice(4, 7)


def interpolated(times: Floats, stamps: Floats, rows: Floats) -> Floats:
    return np.column_stack([np.interp(times, stamps, column) for column in rows.T])


@dataclass(frozen=True)
class Series:
    name: str
    times: Floats
    rows: Floats
    left_out: Counter[str] = field(default_factory=Counter)
    """How many measurements were dropped, by reason."""
    amended: Counter[str] = field(default_factory=Counter)
    """How many were changed, by what was done."""

    @classmethod
    def joined(cls, parts: Sequence["Series"]) -> "Series":
        return cls(
            parts[0].name,
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.rows for part in parts]),
            sum((part.left_out for part in parts if part.left_out), Counter()),
            sum((part.amended for part in parts if part.amended), Counter()),
        )

    def __len__(self) -> int:
        return len(self.times)

    def take(self, index: Any) -> "Series":
        return replace(self, times=self.times[index], rows=self.rows[index])

    def between(self, begin: float, end: float) -> "Series":
        return self.take(
            slice(self.times.searchsorted(begin), self.times.searchsorted(end, "right"))
        )

    def since(self, time: float) -> "Series":
        """From the last measurement that is no later than `time`."""
        return self.take(slice(max(0, int(self.times.searchsorted(time, "right")) - 1), None))

    def without(self, unusable: Any, reason: str) -> "Series":
        if not unusable.any():
            return self
        counts = self.left_out + Counter({reason: int(unusable.sum())})
        return replace(self.take(~unusable), left_out=counts)

    def noting(self, is_amended: Any, what: str) -> "Series":
        return replace(self, amended=self.amended + Counter({what: int(is_amended.sum())}))

    def reach(self) -> float:
        """How far a stamp may be from its neighbours."""
        return _MOST_DISORDER + PERIODS_IN_A_GAP * self.period()

    def on_one_clock(self) -> "Series":
        """For a recording: drops lone stamps far from their neighbours, and refuses a reset."""
        if len(self) < 5:
            return self
        usual = median_filter(self.times, 5, mode="mirror")
        allowed = self.reach()
        kept = self.without(~(abs(self.times - usual) <= allowed), "stray stamp")
        if (is_reset := np.diff(kept.times) < -allowed).any():
            at = is_reset.argmax()
            raise InvalidValueError(
                f"{self.name}: the stamps go back from {kept.times[at]:.3f} s to "
                f"{kept.times[at + 1]:.3f} s, as when a clock is reset. Split the log there."
            )
        return kept

    def in_order(self) -> "Series":
        ordered = self.take(np.argsort(self.times, kind="stable"))
        return ordered.without(np.diff(ordered.times, prepend=-np.inf) == 0, "repeated stamp")

    def period(self) -> float:
        return float(np.median(abs(np.diff(self.times))))

    def gaps(self) -> Mask:
        """For each step between measurements, whether it is far longer than usual."""
        return np.diff(self.times) > PERIODS_IN_A_GAP * self.period()

    def covers(self, keyframes: Floats) -> Mask:
        """For each interval, whether measurements span it without a gap."""
        missing = np.concatenate([[0], np.cumsum(self.gaps() * np.diff(self.times))])
        is_inside = (keyframes[:-1] >= self.times[0]) & (keyframes[1:] <= self.times[-1])
        covered: Mask = is_inside & (np.diff(np.interp(keyframes, self.times, missing)) == 0)
        return covered

    def spacings(self, keyframes: Floats) -> Floats:
        """For each interval, the longer of the steps between measurements in which its ends lie."""
        steps = np.diff(self.times)[self.times[1:-1].searchsorted(keyframes)]
        return np.asarray(np.maximum(steps[:-1], steps[1:]))

    def means(self, keyframes: Floats) -> Floats:
        """The mean row over each interval."""
        times = np.union1d(self.times, keyframes)
        rows = interpolated(times, self.times, self.rows)
        sums = cumulative_trapezoid(rows, times, axis=0, initial=0)[times.searchsorted(keyframes)]
        means: Floats = np.diff(sums, axis=0) / np.diff(keyframes)[:, np.newaxis]
        return means
