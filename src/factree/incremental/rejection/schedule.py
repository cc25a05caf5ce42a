"""Decides when the verdicts are reviewed, so that reviews cost each factor a constant.

Work is counted in factors, and never by the clock, so that a run can be repeated.
"""

from dataclasses import dataclass
from enum import IntEnum

_SETTING_UP = 400  # a review takes as long as if it had so many factors more
_CREDIT_PER_FACTOR = 1.25  # so reviews that can wait come each time the graph has grown fivefold
_CREDIT_PER_REFINEMENT = 0.01  # for each factor that an update with no changes visits
_OVERDRAFT = 4000.0  # lets a small graph be reviewed at once, several times over
_MOST_CONTRADICTIONS = 16  # whatever the cost, so that no lock-out lasts


class Doubt(IntEnum):
    NONE = 0
    UNREVIEWED = 1  # candidates have come
    POSSIBLE = 2  # one was rejected, or passed only a widened gate
    CONTRADICTED = 3  # more so than the last review found to be right


@dataclass
class Schedule:
    credit: float = 0.0
    doubt: int = Doubt.NONE  # the strongest since the last review
    contradictions: int = 0  # since then

    def raise_doubt(self, doubt: Doubt) -> None:
        self.doubt = max(self.doubt, doubt)
        self.contradictions += doubt == Doubt.CONTRADICTED

    def earn(self, new_factors: int) -> None:
        self.credit += _CREDIT_PER_FACTOR * new_factors

    def earn_by_refining(self, factor_count: int) -> None:
        self.credit += _CREDIT_PER_REFINEMENT * (factor_count + _SETTING_UP)

    @property
    def can_answer_contradiction(self) -> bool:
        return self.credit >= -_OVERDRAFT or self.contradictions >= _MOST_CONTRADICTIONS

    def is_due(self, factor_count: int, *, is_refining: bool) -> bool:
        """Slighter doubts wait until they have paid, which leaves credit for stronger ones."""
        cost = factor_count + _SETTING_UP
        if is_refining:
            return self.doubt != Doubt.NONE and self.credit >= -_OVERDRAFT - cost
        if self.doubt == Doubt.CONTRADICTED:
            return self.can_answer_contradiction
        return self.doubt == Doubt.POSSIBLE and self.credit >= cost

    def spend(self, factor_count: int) -> None:
        cost = factor_count + _SETTING_UP
        self.credit = max(self.credit - cost, -_OVERDRAFT - 2 * cost)
        self.contradictions = 0
        self.doubt = Doubt.NONE
