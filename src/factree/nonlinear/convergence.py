"""When a step is too small to matter.

The decrease that the undamped step promises is half the square of its length in standard
deviations, the Newton decrement. It is compared with the scatter of the residuals, as in the
relative offset of Bates and Watts (1981), so that neither units nor the scale of the noise count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factree.nonlinear.components import Counts

SUFFICIENT_TOLERANCE = 1e-6
"""At this, a step is about a thousandth of a standard deviation for each unknown."""

_LEAST_TOLERANCE = 1e-20
_MOST_REDUNDANCY = 4  # degrees of freedom for each unknown
# Residuals up to twice their stated deviation are taken for noise without a look at each factor.
PLAUSIBLE_VARIANCE = 4.0
MEAN_OVER_MEDIAN = 10.0  # of the factors' costs: more than noise gives, even across kinds


class Criterion(NamedTuple):
    """A decrease is negligible up to `tolerance` times the part of the cost that is noise.

    What gross outliers add is no noise, and would otherwise swamp the rest. Without the counts,
    all of the cost is taken for noise. The fields are numbers, or arrays by connected piece.
    """

    tolerance: Any
    sufficient_tolerance: Any = 0.0  # where progress toward `tolerance` is too slow
    freedom: Any = float("inf")  # measurements less unknowns
    factor_count: Any = 0

    @classmethod
    def of(cls, tolerance: Any, counts: Counts, asked: float | None) -> "Criterion":
        """`asked` is the caller's tolerance, in whose place no looser one will do."""
        is_by_piece = isinstance(tolerance, np.ndarray)
        larger, smaller = (np.maximum, np.minimum) if is_by_piece else (max, min)
        freedom = larger(counts.residuals - counts.unknowns, 1)
        # More measurements of the same unknowns raise the cost, and must not loosen the test.
        share = smaller(_MOST_REDUNDANCY * counts.unknowns / freedom, 1.0)
        sufficient = share * (SUFFICIENT_TOLERANCE if asked is None else asked)
        return cls(larger(share * tolerance, _LEAST_TOLERANCE), sufficient, freedom, counts.factors)

    def sufficient(self) -> "Criterion":
        return self._replace(tolerance=max(self.tolerance, self.sufficient_tolerance))

    def most(self, cost: Any) -> Any:
        """No larger decrease is negligible."""
        return self.tolerance * cost

    def is_negligible(self, decrease: Any, cost: Any, count_over: Callable[[Any], Any]) -> Any:
        """`count_over` gives the count of the factors that cost at least so much."""
        is_within_cost = decrease <= self.most(cost)
        is_within_noise = decrease <= self.most(PLAUSIBLE_VARIANCE * self.freedom / 2)
        is_open = is_within_cost > is_within_noise
        if is_open is False or not np.any(is_open):
            return is_within_cost
        typical = decrease / self.tolerance / self.factor_count / MEAN_OVER_MEDIAN
        return is_within_cost & (is_within_noise | (2 * count_over(typical) >= self.factor_count))
