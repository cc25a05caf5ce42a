"""The recent measurements of a live fusion, screened and in order."""

from collections import Counter

import numpy as np

from factree.errors import InvalidValueError
from factree.fusion import screening
from factree.fusion.series import FIX_ROLES, Series

_RESET_SECONDS = 10.0  # beyond the lag, by which stamps must go back to show a reset
_RESET_COUNT = 5  # of such stamps in a row


class Inbox:
    def __init__(self, lag: float) -> None:
        self.series: dict[str, Series] = {}
        self.received: Counter[str] = Counter()
        self.now = -np.inf
        """The newest stamp of the carrier that its neighbours bear out."""
        self._lag = lag
        self._arrived: dict[str, list[Series]] = {}
        self._behind_count = 0

    @property
    def carrier(self) -> str | None:
        """The role of the sensor that carries the path from one state to the next."""
        return next((role for role in ("imu", "odometry") if self.series.get(role)), None)

    def add(self, role: str, part: Series) -> None:
        self._arrived.setdefault(role, []).append(part)
        self.received[role] += len(part)

    def _merge(self, role: str, new: Series) -> float:
        """Returns the time from which the series has changed."""
        due = self.now - self._lag
        new = new.without(new.times < due, "too late")
        old = self.series.get(role, Series(new.name, new.times[:0], new.rows[:0]))
        # Only the tail is screened again, so that the work does not grow with the window.
        split = max(0, int(old.times.searchsorted(due, "right")) - 1)
        tail = screening.usable(role, Series.joined([old.take(np.s_[split:]), new]))
        head = Series(old.name, old.times[:split], old.rows[:split])
        self.series[role] = Series.joined([head, tail])
        if not new:
            return np.inf
        first = float(new.times.min())
        before = old.times[old.times < first]
        return first if role in FIX_ROLES or not len(before) else float(before[-1])

    def _follow_clock(self, role: str, last_stamp: float) -> None:
        """Stamps far ahead count once three agree, and are stray if earlier ones follow them."""
        series = self.series[role]
        if len(series) < 3:
            return
        recent = series.since(min(self.now, series.times[-3]) - self._lag)
        is_dense = recent.times[2:] - recent.times[:-2] <= 2 * recent.reach()
        if is_dense.any():
            self.now = float(recent.times[2:][is_dense][-1])
            is_stray = series.times > max(self.now, last_stamp)
            self.series[role] = series.without(is_stray, "stray stamp")

    def _refuse_reset(self, new: Series) -> None:
        is_behind = new.times < self.now - self._lag - _RESET_SECONDS
        self._behind_count = self._behind_count + len(new) if is_behind.all() else 0
        if self._behind_count >= _RESET_COUNT:
            raise InvalidValueError(
                f"{new.name}: the stamps go back from {self.now:.3f} s to {new.times[-1]:.3f} s, "
                "as when a clock is reset. Make a new Fusion."
            )

    def take_in(self) -> float:
        """Screens what has arrived, and returns the time from which anything has changed."""
        arrived = {role: Series.joined(parts) for role, parts in self._arrived.items()}
        self._arrived = {}
        changed = min((self._merge(*item) for item in arrived.items()), default=np.inf)
        if (carrier := self.carrier) and (new := arrived.get(carrier)):
            self._refuse_reset(new)
            self._follow_clock(carrier, new.times[-1])
        return changed

    def usable(self) -> dict[str, Series]:
        """All but the carrier's stamps that lie ahead of `now`."""
        series = dict(self.series)
        if carrier := self.carrier:
            series[carrier] = series[carrier].between(-np.inf, self.now)
        return series

    def trim(self, seconds: float) -> None:
        """Keeps so many seconds before `now`, and of the other sensors as many after it."""
        for role, series in self.series.items():
            if role != self.carrier and np.isfinite(self.now):
                series = series.without(series.times > self.now + seconds, "ahead of the IMU")
            if series:
                series = series.since(
                    (self.now if np.isfinite(self.now) else series.times[-1]) - seconds
                )
            self.series[role] = series
