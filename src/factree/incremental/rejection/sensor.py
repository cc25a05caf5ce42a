"""The gate of one sensor, which follows the scatter that its measurements really have."""

import math
from dataclasses import dataclass, field

import numpy as np

from factree.robust.candidates import chi_square_limit
from factree.robust.scale import median_scale, understated_scale
from factree.robust.sensors import FEWEST_FOR_A_MEDIAN, PLAUSIBLE_SCALE, SAME_SCALE
from factree.runtime.arrays import Floats

_HISTORY = 128  # scores
_SCORES_PER_ESTIMATE = 16
_MARGIN = 4.0  # of a gate that is tighter than the stated noise, for tails that are not Gaussian
_LEAST_SCALE = 1e-3  # exact data has no scatter
_NEWS = 2.5  # times what a review has upheld
_NEAR = 4.0  # times the gate
_SAME_ERROR = 0.1  # of a residual's square: so small a change leaves it the same error


@dataclass
class Sensor:
    """Loop closures are one sensor, and each other kind of candidate is another.

    A score is a squared whitened innovation. All fields are plain numbers, so they can be saved.
    """

    size: int  # of a residual
    is_closure: bool
    limit: float = 0.0  # on a score, by the stated noise
    gate: float = 0.0
    scale: float = 1.0  # the real variance over the stated one, if that is understated
    needs_distances: bool = False
    """Whether it has ever seemed to be. No square at the estimates then stands in for a score,
    since under vague predictions those would themselves look like understated noise."""
    reviewed_gate: float = 0.0  # the least that would have let in what the last review kept
    overturned_gate: float = 0.0  # what would have let in those that it rejected for no reason
    support: int = 1  # how many vaguely predicted closures must agree before they are admitted
    kept_scores: list[float] = field(default_factory=list)
    recent_scores: list[float] = field(default_factory=list)  # rejected ones too
    new_scores: int = 0
    run: int = 0  # of rejections in a row
    longest_run: int = 1  # that a review has upheld, with a margin; one outweighs nothing
    excesses: int = 0  # factors that passed only a widened gate, or nearly passed
    most_excesses: int = 0  # that a review has upheld, with a margin
    last_miss: list[float] = field(default_factory=list)  # the last rejected residual
    last_variance: float = 0.0  # of its prediction, whitened
    repeats: int = 0  # how many rejections in a row had about that residual
    began_within_gate: bool = False  # the first of those, which waited for confirmation
    last_reading: list[float] = field(default_factory=list)  # the numbers of its last fix
    varies: bool = False  # whether those have ever changed, as a constant prior's do not
    is_copy: bool = False  # whether it varies, and yet the last two readings were the same
    fix_count: int = 0  # counted only until it is known to be a source of fixes
    probation: int = 0  # how many more must be kept before those that nothing tested are final
    overruling_gate: float = 0.0  # while the estimate moves over to such a run

    def __post_init__(self) -> None:
        self.limit = float(chi_square_limit(self.size))
        self.gate = self.gate or self.limit

    def begin_probation(self) -> None:
        self.probation = self.probation or FEWEST_FOR_A_MEDIAN

    def note_reading(self, reading: list[float]) -> None:
        is_same = reading == self.last_reading
        self.varies |= bool(self.last_reading) and not is_same
        self.is_copy = is_same and self.varies
        self.last_reading = reading

    @property
    def is_stuck(self) -> bool:
        """Whether the prediction has moved on and the reading has not, as in a tunnel."""
        return self.is_copy and self.run > 0 and not self.repeats

    def record_kept(self, score: float) -> None:
        self.probation = max(self.probation - 1, 0)
        self.run = self.repeats = 0
        if score < self.gate:
            self.overruling_gate = 0.0
            self.excesses += score > self.scale * self.limit
            self.kept_scores.append(score)
            self.recent_scores.append(score)
            self.new_scores += 1

    def _is_repeat(self, miss: list[float], variance: float) -> bool:
        """Two errors differ by their noise, and by what the prediction has drifted between them."""
        if not self.repeats:
            return False
        drift = max(variance - self.last_variance, 0)
        by_noise = self.scale * (2 + drift) * self.limit
        change = math.dist(miss, self.last_miss)
        return change * change < max(by_noise, _SAME_ERROR * sum(now * now for now in miss))

    def is_near_miss(self, score: float) -> bool:
        """False factors mostly miss by far, so many of these mean that the gate is too tight."""
        return self.scale * self.limit < score < _NEAR * self.gate

    def is_confirmed(self, residual: Floats, variance: float) -> bool:
        """Whether enough in a row had this error. In a longer run, more agree by chance."""
        return self.repeats >= math.log2(self.run) and self._is_repeat(residual.tolist(), variance)

    def record_rejected(self, score: float, residual: Floats, variance: float) -> None:
        """An error that repeats is one error, and says nothing of the noise."""
        self.run += 1
        miss = residual.tolist()
        is_repeat = self._is_repeat(miss, variance)
        if self.is_copy:  # it is compared with the original, so that a slow drift shows
            self.repeats = self.repeats + 1 if is_repeat else 0
            return
        self.repeats = self.repeats + 1 if is_repeat else 1
        self.last_miss = miss
        self.last_variance = variance
        if not is_repeat:
            self.began_within_gate = score < self.gate
        if not is_repeat and score < math.inf:
            self.excesses += self.is_near_miss(score)
            self.recent_scores.append(score)
            self.new_scores += 1

    def record_review(self, *, has_admitted: bool) -> None:
        if has_admitted:
            self.run = 0
        self.longest_run = max(self.longest_run, int(_NEWS * self.run))
        self.most_excesses = int(_NEWS * self.excesses) + FEWEST_FOR_A_MEDIAN

    def follow_scatter(self, *, has_lag: bool) -> None:
        """Set the gate anew if enough is new."""
        if self.new_scores >= min(_SCORES_PER_ESTIMATE, len(self.recent_scores) / 2):
            self.set_gate(has_lag=has_lag)

    def set_gate(self, *, has_lag: bool) -> None:
        """A review finds understated noise more surely, but a lag may leave it too few factors."""
        self.new_scores = 0
        del self.kept_scores[:-_HISTORY], self.recent_scores[:-_HISTORY]
        count = len(self.kept_scores)
        is_known = count >= FEWEST_FOR_A_MEDIAN
        kept_scale = median_scale(np.array(self.kept_scores), self.size) if is_known else np.inf
        self.scale = 1.0
        if has_lag and not (self.is_closure and kept_scale < SAME_SCALE):
            scale = understated_scale(np.array(self.recent_scores), self.size, 0, False)
            self.scale = float(min(scale, PLAUSIBLE_SCALE))
            self.needs_distances |= self.scale > 1
        gate = self.scale * self.limit
        tight = _MARGIN * (1 + FEWEST_FOR_A_MEDIAN / max(count, 1)) * kept_scale
        tight = max(tight, _LEAST_SCALE) * self.limit
        if self.scale == 1 and self.is_closure:
            gate = min(gate, tight)
        elif self.scale == 1 and tight < self.size:
            gate = float(self.size)
        self.gate = float(max(gate, self.reviewed_gate, self.overturned_gate))
