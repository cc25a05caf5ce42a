"""Tests whether closures were rejected only because the odometry understates its noise."""

from collections.abc import Callable

import numpy as np

from factree.robust.estimate import Estimate
from factree.robust.sensors import FEWEST_FOR_A_MEDIAN, SAME_SCALE
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Mask

_ODOMETRY_SCALES = (4.0**2, 16.0**2, 64.0**2)  # the nearest is within twice the real sigma


def _surprises(estimate: Estimate, inliers: Mask) -> Floats:
    """Twice each closure's negative log-likelihood given the other inliers, as a part of its limit.

    Unlike a cost, it charges for a vague prediction, so it can compare scales. It is at most 1.
    """
    candidates = estimate.candidates
    distances, log_variances = estimate.leave_one_out(inliers)
    vagueness = candidates.sizes * (abs(log_variances) + np.log(estimate.scales()))
    surprises = (distances / estimate.scale + vagueness) / candidates.limits()
    return np.fmin(surprises, 1.0)[candidates.is_closure]


def _likeliest_odometry_scale(estimate: Estimate, inliers: Mask) -> tuple[float, Floats]:
    """The scale that leaves the least surprise, and the surprises at it."""
    trials = {}
    for odometry_scale in _ODOMETRY_SCALES:
        estimate.rescale(np.ones(len(inliers)), odometry_scale)
        trials[odometry_scale] = _surprises(estimate, inliers)
    return min(trials.items(), key=lambda trial: trial[1].sum())


def _seem_understated(estimate: Estimate, inliers: Mask) -> bool | None:
    """Whether the inlying closures misfit the stated noise. None if too few of them are checked."""
    candidates = estimate.candidates
    distances = estimate.leave_one_out(inliers).distances / candidates.weights
    is_checked = inliers & candidates.is_closure & (distances > UNCHECKED)
    if is_checked.sum() < FEWEST_FOR_A_MEDIAN:
        return None
    return bool(np.median((distances / candidates.limits(0.5))[is_checked]) > SAME_SCALE)


def with_noisier_odometry(estimate: Estimate, inliers: Mask, run: Callable[[], Mask]) -> Mask:
    """More inliers, if understated noise of the trusted odometry alone explains them better.

    A closure's distance is then large only where it spans much odometry, so no one scale of the
    closures suits them all. `run` applies the policy from the start.
    """
    candidates = estimate.candidates
    has_trusted_odometry = estimate.is_trajectory and (candidates.odometry & ~candidates.mask).any()
    is_kept = inliers[candidates.is_closure]
    if not has_trusted_odometry or is_kept.all() or len(is_kept) < FEWEST_FOR_A_MEDIAN:
        return inliers
    if (is_understated := _seem_understated(estimate, inliers)) is False:
        return inliers
    values = estimate.values
    scales = estimate.scales()
    surprise = _surprises(estimate, inliers).sum()
    stated = np.ones(len(inliers))
    rival = inliers
    tried = set()
    odometry_scale = _ODOMETRY_SCALES[-1] if is_understated is None else None
    while odometry_scale not in tried:
        if odometry_scale is not None:
            estimate.rescale(stated, odometry_scale)
            rival = run()
        tried.add(odometry_scale)
        odometry_scale, surprises = _likeliest_odometry_scale(estimate, rival)
        # Loose odometry lets false closures fit too, but then they do not predict each other.
        kept = surprises[rival[candidates.is_closure]]
        is_likelier = surprises.sum() < surprise and len(kept) > 0 and np.median(kept) < 1
        if not is_likelier:
            break
    if is_likelier and odometry_scale is not None and rival.sum() > inliers.sum():
        # The members of a false group do predict each other, but already at the stated noise.
        estimate.rescale(stated)
        if _seem_understated(estimate, rival):
            estimate.rescale(stated, odometry_scale)
            estimate.fit(rival)
            return rival
    estimate.rescale(scales)
    estimate.values = values
    return inliers
