"""Multiple hypothesis tracking (Reid, 1979), for fixes that the prediction was too vague to test.

A false fix then passes the gate, and the true ones after it fail. It has soon left the smoother's
lag, so a copy of the tracker is kept that leaves it out. Unlikely copies wait, and catch up only
when a fix is surprising.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from factree.fusion.series import Series
from factree.fusion.tracker import Tracker
from factree.fusion.trajectory import FusedState

_MOST_RIVALS = 3
_RIVAL_SECONDS = 30.0  # for which one may wait, well within the time that measurements are kept
_SURPRISE = 4.0  # standard deviations
_UNLIKELY_COST = 12.0  # beyond the best's, which is odds of 1 in 400
_HOPELESS_COST = 60.0


class Hypotheses:
    def __init__(self, tracker: Tracker) -> None:
        self.best = tracker
        self._rivals: list[Tracker] = []

    def _branch(self) -> None:
        if (stamp := self.best.untested_stamp) is not None:
            self._rivals = [self.best.without(stamp), *self._rivals][:_MOST_RIVALS]

    def _excess_cost(self, tracker: Tracker) -> float:
        costs = self.best.costs
        return sum(tracker.costs[stamp] - costs[stamp] for stamp in costs.keys() & tracker.costs)

    def _rivals_within(self, cost: float) -> list[Tracker]:
        return [rival for rival in self._rivals if self._excess_cost(rival) < cost]

    def advance(self, series: Mapping[str, Series], now: float, changed: float) -> None:
        best = self.best
        best.advance(series, now, changed)
        oldest = best.newest - _RIVAL_SECONDS / best.period
        self._rivals = [own for own in self._rivals_within(_HOPELESS_COST) if own.newest >= oldest]
        for rival in self._rivals:
            rival.postpone(changed)
        self._branch()
        active = self._rivals_within(_UNLIKELY_COST if best.surprise < _SURPRISE else np.inf)
        for rival in active:
            rival.advance(series, now, np.inf)
        self.best = min([best, *active], key=self._excess_cost)
        if self.best is not best:
            self._rivals = [best, *(own for own in self._rivals if own is not self.best)]
            self._branch()

    def state(self, series: Mapping[str, Series], now: float) -> FusedState:
        """The likeliest, with a covariance that allows for the others by their probabilities."""
        state = self.best.state(series, now)
        rivals = self._rivals_within(_UNLIKELY_COST)
        rivals = [rival for rival in rivals if rival.newest == self.best.newest]
        weights = softmax([-self._excess_cost(own) / 2 for own in (self.best, *rivals)])
        covariance = weights[0] * state.covariance
        for weight, rival in zip(weights[1:], rivals, strict=True):
            other = rival.state(series, now)
            turn = (other.pose.rotation @ state.pose.rotation.inverse()).log()
            offset = np.r_[other.pose.translation - state.pose.translation, turn]
            covariance += weight * (other.covariance + np.outer(offset, offset))
        return replace(state, covariance=covariance)
