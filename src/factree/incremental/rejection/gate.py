"""Tests candidates against what the smoother predicts, alone and together."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from factree.incremental.rejection.kinds import Candidate, by_kind, squares_of
from factree.incremental.uncertainty import CANDIDATES_AT_ONCE, distances_of
from factree.robust.evidence import SAFE_RISK
from factree.runtime.arrays import Floats


class Outcome(NamedTuple):
    candidate: Candidate
    score: float  # the squared Mahalanobis distance, or a bound on it that is within the gate
    passes: bool
    log_variance: float = 0.0  # of its prediction; infinite if its variables are not determined
    residual: Floats = np.empty(0)
    covariance: Floats = np.empty(0)  # of its prediction, whitened

    @property
    def may_be_chance(self) -> bool:
        """Whether a false one would come this near more often than it would pass a sharp gate."""
        gate = self.candidate.kind.sensor.gate
        return self.score * math.exp(min(self.log_variance - SAFE_RISK, 100)) > gate

    @property
    def variance(self) -> float:
        """Of its prediction, as a mean over the axes."""
        return float(self.covariance.trace()) / len(self.residual) if self.covariance.size else 0.0

    def score_with(self, scale: float) -> float:
        """If the prediction's covariance were so many times as large."""
        (score,), _ = distances_of(self.residual[np.newaxis], scale * self.covariance[np.newaxis])
        return float(score)


def judge_each(candidates: Iterable[Candidate]) -> Iterator[Outcome]:
    for kind, own in by_kind(candidates).items():
        sensor = kind.sensor
        gate = max(sensor.gate, sensor.overruling_gate)
        linearized = kind.linearize([candidate.factor for candidate in own], {}).copy()
        squares = squares_of(linearized)
        near = max(gate, sensor.size)
        tested = []
        for place, square in enumerate(squares):
            if square == math.inf:
                yield Outcome(own[place], math.inf, False, residual=np.zeros(sensor.size))
            elif square < near and not sensor.needs_distances:
                yield Outcome(own[place], square, True)
            else:
                tested.append(place)
        for first in range(0, len(tested), CANDIDATES_AT_ONCE):
            places = tested[first : first + CANDIDATES_AT_ONCE]
            residuals, spreads, are_determined = kind.innovations(
                [own[place].factor for place in places], linearized[places]
            )
            covariances = spreads @ spreads.swapaxes(-1, -2)
            scores, log_variances = (a.tolist() for a in distances_of(residuals, covariances))
            for k, place in enumerate(places):
                if not are_determined[k]:
                    yield Outcome(own[place], 0.0, True, math.inf)
                elif squares[place] < near:
                    yield Outcome(own[place], scores[k], True)
                else:
                    details = log_variances[k], residuals[k], covariances[k]
                    yield Outcome(own[place], scores[k], scores[k] < gate, *details)


def agreeing_with_last(candidates: list[Candidate]) -> list[Candidate]:
    """Of one kind: the last, those that it predicts sharply and rightly, those that they do, ..."""
    kind = candidates[-1].kind
    factors = [candidate.factor for candidate in candidates]
    residuals, spreads, _ = kind.innovations(factors, kind.linearize(factors, {}).copy())
    count, size = residuals.shape
    spreads = spreads.reshape(count * size, -1)
    # The covariance of the predictions, and beside it the residuals, given the chosen factors.
    joint = np.column_stack([spreads @ spreads.T, residuals.ravel()])
    each = np.arange(count)
    is_chosen = is_new = each == count - 1
    while is_new.any() and np.isfinite(joint).all():
        rows = is_new.repeat(size)
        crossed = joint[rows, :-1]
        joint -= crossed.T @ np.linalg.solve(crossed[:, rows] + np.eye(len(crossed)), joint[rows])
        blocks = joint[:, :-1].reshape(count, size, count, size)[each, :, each]
        scores, log_variances = distances_of(joint[:, -1].reshape(count, size), blocks)
        is_new = ~is_chosen & (scores < kind.sensor.gate) & (log_variances <= SAFE_RISK)
        is_chosen = is_chosen | is_new
    return [candidates[place] for place in np.flatnonzero(is_chosen)]


def needs_confirmation(outcome: Outcome) -> bool:
    """Whether it is a fix amid rejected ones, which passes only because the prediction is vague.

    During a burst of false fixes the prediction grows vague, and would soon let one in.
    """
    kind = outcome.candidate.kind
    sensor = kind.sensor
    is_in_burst = sensor.run > 1 and kind.is_fix and not sensor.overruling_gate
    if not (is_in_burst and outcome.covariance.size):
        return False
    if not sensor.is_confirmed(outcome.residual, outcome.variance):
        return True
    # A gate that was widened for a noisy sensor overstates how fast the prediction grows vague.
    widening = max(sensor.gate / sensor.limit, 1)
    return not sensor.began_within_gate and outcome.score_with(1 / widening) >= sensor.gate


def outweighs_the_past(outcome: Outcome) -> bool:
    """Whether it would cost less to follow a run of rejections like this one than to reject them.

    The run counts as one measurement with as much information as all of its factors.
    """
    sensor = outcome.candidate.kind.sensor
    return outcome.covariance.size > 0 and outcome.score_with(sensor.repeats) < sensor.gate
