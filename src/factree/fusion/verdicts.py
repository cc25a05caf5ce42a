"""What the successive trackers of a live fusion made of its fixes."""

import numpy as np

from factree.fusion import conflicts
from factree.fusion.tracker import Tracker

_SAME_STAMP = 1e-3  # s, since each tracker has a clock of its own
_USUAL_SHARE = 0.2  # of fixes that may be false where nothing is amiss


class Verdicts:
    """No tracker judges a fix again that is over `seconds` old."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stamps = np.empty(0)
        self._is_false = np.empty(0, np.bool_)
        self._has_disagreed = np.empty(0, np.bool_)  # with any tracker
        self._forgotten_count = 0  # of false fixes
        self._has_agreed = False

    @property
    def false_count(self) -> int:
        return self._forgotten_count + int(self._is_false.sum())

    def update(self, tracker: Tracker) -> None:
        if not tracker.verdicts:
            return
        times, is_false = map(np.array, zip(*sorted(tracker.verdicts.items()), strict=True))
        stamps = tracker.fit.begin + times
        begin, end = self._stamps.searchsorted(stamps[0] - [self._seconds, _SAME_STAMP])
        self._forgotten_count += int(self._is_false[:begin].sum())
        earlier = np.r_[self._stamps[self._has_disagreed], np.inf]
        has_disagreed = earlier[earlier.searchsorted(stamps - _SAME_STAMP)] < stamps + _SAME_STAMP
        has_disagreed |= is_false | np.isin(times, tracker.far_stamps)
        self._stamps = np.r_[self._stamps[begin:end], stamps]
        self._is_false = np.r_[self._is_false[begin:end], is_false]
        self._has_disagreed = np.r_[self._has_disagreed[begin:end], has_disagreed]

    def require_agreement(self, name: str, now: float) -> None:
        """A wrong clock, unit or sign shows from the outset. Once the sensors have agreed, a
        conflict is a passing fault, and must not stop a running robot."""
        is_recent = self._stamps > now - self._seconds
        if self._has_agreed or not is_recent.any():
            return
        disagrees = self._has_disagreed[is_recent]
        if np.ptp(self._stamps[is_recent]) > self._seconds / 2:
            conflicts.require_agreement(name, disagrees)
            self._has_agreed = not is_recent.all() and disagrees.mean() < _USUAL_SHARE
