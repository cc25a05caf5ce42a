"""Tests whether factors were rejected only because a few others agree by chance."""

import math

import numpy as np

from factree.robust.candidates import SIGNIFICANCE
from factree.robust.estimate import Estimate
from factree.robust.sensors import (
    FEWEST_TO_DOUBT_NOISE,
    Sensor,
    absorbed_count,
)
from factree.runtime.arrays import Floats, Mask

_WIDEST_GAP = 1000.0  # as a ratio of squares; chance opens none so wide, so the search ends there


def _information_criterion(squares: Floats, is_inlier: Mask, size: int, absorbed: int) -> float:
    """Twice the negative log-likelihood of inliers and outliers, each with a variance of its own.

    That of the inliers is at least the stated one.
    """
    freedom = max(size * (int(is_inlier.sum()) - absorbed), 1)
    total = float(squares[is_inlier].sum())
    scale = max(total / freedom, 1.0)
    criterion = total / scale + freedom * math.log(scale)
    if count := int((~is_inlier).sum()):
        criterion += size * count * (1 + math.log(max(squares[~is_inlier].mean() / size, 1.0)))
        criterion += 2 * math.log(math.comb(len(squares), count))  # for the choice of them
    if 2 * count >= len(squares) - absorbed:  # a minority must be significantly likelier
        criterion -= 2 * math.log(SIGNIFICANCE)
    return criterion


def past_chance_gaps(estimate: Estimate, inliers: Mask, sensor: Sensor) -> Mask:
    """A forward search (Atkinson and Riani, 2000) for a likelier set with a larger scale.

    Among few factors, some meet a fit of their own far better than their noise would suggest, and
    the estimate of the scale then stops at a gap that is there by chance.
    """
    candidates = estimate.candidates
    factors = sensor.factors
    absorbed = absorbed_count(candidates, sensor, inliers)
    if not absorbed or inliers[factors].sum() - absorbed >= FEWEST_TO_DOUBT_NOISE:
        return inliers
    trials = []
    while True:
        squares = candidates.stated_squares(estimate.values)[factors]
        trials.append((inliers, estimate.values, squares))
        reached = inliers[factors]
        nearest = squares.min(where=~reached, initial=np.inf)
        if nearest >= _WIDEST_GAP * squares.max(where=reached, initial=sensor.size):
            break
        inliers = inliers.copy()
        inliers[factors] |= squares <= 2 * nearest
        estimate.fit(inliers)
    criteria = [
        _information_criterion(squares[reached], chosen[factors][reached], sensor.size, absorbed)
        for chosen, _, squares in trials
    ]
    inliers, estimate.values, _ = trials[np.argmin(criteria)]
    return inliers
