"""A fusion that runs as measurements arrive.

A smoother finds only the minimum that its guesses lead to, and cannot take back what it has
marginalised. So the batch solver starts it from the latest measurements, and starts it
again whenever those tell much more than they did.
"""

import logging
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from factree.errors import NumericalError, UnderconstrainedError
from factree.fusion import report, screening
from factree.fusion.fit import LEAST_MEASUREMENTS, Fit, Settings
from factree.fusion.hypotheses import Hypotheses
from factree.fusion.inbox import Inbox
from factree.fusion.series import FIX_ROLES, Series
from factree.fusion.terms import BIAS
from factree.fusion.tracker import Tracker
from factree.fusion.trajectory import FusedState
from factree.fusion.verdicts import Verdicts

WINDOW_SECONDS = 60.0  # for which measurements are kept
_START_SECONDS = 20.0  # which a start looks back, or more to find so many fixes
_START_FIXES = 12
_LEAST_SECONDS = 2.0  # that a sensor must span to be used
_REVIEW_SECONDS = 0.5  # between the tests for a new start
_RETRY_SECONDS = 1.0  # between starts of the usual length, while moving with an unknown heading
_KNOWN_HEADING = 0.1  # rad, within which a smoother's linearisations hold
_HEADING_GAIN = 0.7  # the fall of a heading's standard deviation that is worth a new start
_BLIND_SECONDS = 4.0  # of a gap, across which a heading may be lost
_BLIND_FIXES = 4  # after such a gap, among which a start can tell a false one
_LOST_SECONDS = 10.0
_LOST_SHARE = 0.9  # of the fixes in that time, which were rejected or far off


class Live:
    def __init__(self, settings: Settings, lag: float) -> None:
        self.inbox = Inbox(lag)
        self._hypotheses: Hypotheses | None = None
        self._settings = settings
        self._lag = lag
        self._trail: deque[FusedState] = deque()  # from which a start with no fixes can go on
        self._beginning = np.inf  # of the path
        self._roles: set[str] = set()  # these three are of the last start
        self._heading_sigmas = np.zeros(2)
        self._started = -np.inf
        self._resumed = np.inf  # after a gap that no start has yet solved
        self._start_count = 0
        self._verdicts = Verdicts(WINDOW_SECONDS)

    @property
    def tracker(self) -> Tracker | None:
        return self._hypotheses.best if self._hypotheses else None

    def _window(self, series: dict[str, Series], begin: float) -> dict[str, Series]:
        """The sensors that can be used for a start, from `begin` or the last long gap on."""
        now = self.inbox.now
        times = series[self.inbox.carrier or ""].between(begin, now).times
        after_gaps = times[np.diff(times, prepend=-np.inf) > screening.LONGEST_GAP]
        window = {}
        for role, own in series.items():
            own = own.between(after_gaps[-1], now)
            if len(own) >= LEAST_MEASUREMENTS and np.ptp(own.times) >= _LEAST_SECONDS:
                window[role] = own
        return window if self.inbox.carrier in window and window.keys() != {"imu"} else {}

    def _is_lost(self, tracker: Tracker) -> bool:
        verdicts = sorted(tracker.verdicts.items())
        since = self.inbox.now - tracker.fit.begin - _LOST_SECONDS
        count = max(LEAST_MEASUREMENTS, sum(time >= since for time, _ in verdicts))
        missed = (is_false or time in tracker.far_stamps for time, is_false in verdicts[-count:])
        return sum(missed) >= _LOST_SHARE * count

    def _has_fixes_since_gap(self, series: dict[str, Series]) -> bool:
        fixes = (series[role] for role in FIX_ROLES if role in series)
        return any(len(own.between(self._resumed, self.inbox.now)) >= _BLIND_FIXES for own in fixes)

    def _is_outdated(self, tracker: Tracker, window: dict[str, Series]) -> bool:
        fit = tracker.fit
        if fit.fix_role and fit.fix_role not in window:
            return False
        if window.keys() - self._roles or self._has_fixes_since_gap(window):
            return True
        age = self.inbox.now - self._started
        if age > _LOST_SECONDS / 2 and self._is_lost(tracker):
            return True
        if not tracker.is_moving():  # so nothing new is learnt of a heading
            return False
        seconds = float(fit.model.times[-1])
        if tracker.is_heading_held:
            return age >= _RETRY_SECONDS * max(1, seconds / _START_SECONDS)
        fixes = fit.model.sensors.fixes
        is_brief = seconds < _START_SECONDS / 2 or (fixes and len(fixes) < _START_FIXES / 2)
        if is_brief and np.ptp(window[self.inbox.carrier or ""].times) >= 2 * seconds:
            return True
        is_open = self._heading_sigmas > _KNOWN_HEADING
        sigmas = tracker.heading_sigmas() if is_open.any() else self._heading_sigmas
        return bool((is_open & (sigmas < _HEADING_GAIN * self._heading_sigmas)).any())

    def _start(self, window: dict[str, Series], first: FusedState | None) -> None:
        origin = self._settings.origin if window.keys() & {*FIX_ROLES} else None
        fit = Fit(window, replace(self._settings, origin=origin), first)
        tracker = Tracker(fit, self._lag)
        self._hypotheses = Hypotheses(tracker)
        self._settings = replace(self._settings, origin=self._settings.origin or fit.origin)
        self._beginning = min(self._beginning, fit.begin)
        self._roles = set(window)
        self._heading_sigmas = tracker.heading_sigmas()
        self._started = self.inbox.now
        self._start_count += 1
        if self._has_fixes_since_gap(window):
            self._resumed = np.inf

    def _review(self, series: dict[str, Series]) -> None:
        begin = self.inbox.now - _START_SECONDS
        for role in FIX_ROLES:
            if fixes := series.get(role):
                begin = min(begin, fixes.times[-_START_FIXES:][0])
        # An unknown heading needs all the motion that there has been.
        is_settled = self._start_count and self._heading_sigmas[0] <= _KNOWN_HEADING
        is_settled = is_settled and not self._has_fixes_since_gap(series)
        window = self._window(series, begin if is_settled else -np.inf)
        first = None
        if window and not window.keys() & {*FIX_ROLES} and self._trail:
            begin = window[self.inbox.carrier or ""].times[0]
            if begin > self._beginning:
                first = next((state for state in self._trail if state.time >= begin), None)
                window = self._window(series, first.time) if first else {}
        if window and (self.tracker is None or self._is_outdated(self.tracker, window)):
            self._start(window, first)

    def _advance(self, series: dict[str, Series], changed: float) -> None:
        """An update that fails or is interrupted costs the tracker, and a new one starts."""
        hypotheses = self._hypotheses
        self._hypotheses = None
        if hypotheses is None:
            return
        tracker = hypotheses.best
        reached = tracker.fit.begin + tracker.newest * tracker.period
        times = series[self.inbox.carrier or ""].since(reached).times
        steps = np.diff(times, prepend=reached)
        if steps.max() > _BLIND_SECONDS:
            self._resumed = times[steps > _BLIND_SECONDS][-1]
        if steps.max() > screening.LONGEST_GAP:
            self._trail.clear()
            self._beginning = np.inf
            return
        try:
            hypotheses.advance(series, self.inbox.now, changed)
        except (NumericalError, UnderconstrainedError) as error:
            logging.getLogger("factree").warning("The fusion starts again, since: %s", error)
        else:
            self._hypotheses = hypotheses

    def _catch_up(self) -> FusedState | None:
        inbox = self.inbox
        changed = inbox.take_in()
        state = None
        if np.isfinite(inbox.now):
            series = inbox.usable()
            self._advance(series, changed)
            is_due = not self._trail or inbox.now - self._trail[-1].time >= _REVIEW_SECONDS
            if is_due or self.tracker is None:
                self._review(series)
            if self._hypotheses:
                state = self._hypotheses.state(series, inbox.now)
                self._verdicts.update(self._hypotheses.best)
                self._trail.extend([state] * is_due)
            while self._trail and self._trail[0].time < inbox.now - WINDOW_SECONDS:
                self._trail.popleft()
        inbox.trim(WINDOW_SECONDS)
        return state

    def state(self) -> FusedState | None:
        state = self._catch_up()
        if state and self.tracker and (role := self.tracker.fit.fix_role):
            self._verdicts.require_agreement(role, state.time)
        return state

    def status(self) -> dict[str, Any]:
        self._catch_up()
        sensors: dict[str, Any] = {}
        for role, series in self.inbox.series.items():
            sensors[role] = {
                "received": self.inbox.received[role],
                "left_out": dict(series.left_out),
            }
            if role in FIX_ROLES:
                sensors[role]["false"] = self._verdicts.false_count
        estimated = {}
        if tracker := self.tracker:
            estimated = report.estimates(tracker.fit, tracker.smoother, BIAS[tracker.newest])
        return {
            "starts": self._start_count,
            "sensors": sensors,
            "estimated": estimated,
            "notes": report.amendments(self.inbox.series),
        }
