"""Estimates the real variance of each sensor over its stated one, whichever policy rejects.

A sensor is the candidates of one kind. Its scale is the least at which the factors within the limit
have the median that the scale predicts. A limit that is too tight cuts a flat slice out of the
residuals, whose median asks for a wider one, so the estimate climbs until it meets a gap. This is
the selective estimator of Bab-Hadiashar and Suter (1999), with a median in the place of the mean.
"""

import math
from collections.abc import Callable

import numpy as np

from factree.robust.candidates import chi_square_limit
from factree.robust.estimate import Estimate
from factree.robust.forward_search import past_chance_gaps
from factree.robust.odometry_scale import with_noisier_odometry
from factree.robust.sensors import (
    FEWEST_FOR_A_MEDIAN,
    FEWEST_TO_DOUBT_NOISE,
    SAME_SCALE,
    Sensor,
    absorbed_count,
    is_noise,
    sensors_of,
)
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Mask

# The logarithm of an estimate from n numbers has a standard error of this over the root of n.
_STANDARD_ERROR = 2.3
# A run at too small a scale may have fitted false factors, and then asks for a scale that takes in
# all of them. So the scale first rises in steps, at which a run can find the true ones.
_MOST_RISES = (25, 25, 25, math.inf, math.inf, math.inf)
_FEW_CLOSURES = 100


def median_scale(squares: Floats, size: int) -> float:
    return float(np.median(squares) / chi_square_limit(size, 0.5))


def understated_scale(squares: Floats, size: int, absorbed: int, needs_them: bool) -> float:
    """1, unless the squares show a larger one. The `absorbed` smallest show nothing."""
    majority = (len(squares) - absorbed) // 2 + 1
    limit = float(chi_square_limit(size))
    may_all_be_false = not needs_them and len(squares) < FEWEST_TO_DOUBT_NOISE
    squares = np.sort(squares[np.isfinite(squares)])[absorbed:]
    count, near = squares.searchsorted([limit, 100 * limit]).tolist()
    if (count < 3 or near > 2 * count) and not may_all_be_false:  # they may be within it by chance
        count = min(max(count, min(FEWEST_FOR_A_MEDIAN, majority)), len(squares))
    if count < 3:
        return 1.0
    while True:
        scale = median_scale(squares[:count], size)
        error = _STANDARD_ERROR / (count * size) ** 0.5
        if (within := int(squares.searchsorted(scale * math.exp(error) * limit))) <= count:
            return scale * math.exp(error) if scale > math.exp(3 * error) else 1.0
        count = within


def _understated_scales(estimate: Estimate, inliers: Mask) -> Floats:
    candidates = estimate.candidates
    scales = np.ones(len(inliers))
    if estimate.is_trajectory:
        squares = estimate.leave_one_out(inliers).distances
    else:
        squares = candidates.squares(estimate.values)
    squares = squares / candidates.weights
    for sensor in sensors_of(candidates):
        own = squares[sensor.factors]
        absorbed = absorbed_count(candidates, sensor, inliers)
        needs_them = not candidates.odometry.any() or absorbed > 1
        if estimate.is_trajectory:  # distances allow for what the fit absorbs, unless that is all
            absorbed = int((own < UNCHECKED).sum())
        # Where the map is vague, crowds of false closures come near. Those that were kept decide.
        agreed = own[(inliers & candidates.is_closure)[sensor.factors] & (own > UNCHECKED)]
        if len(agreed) >= FEWEST_FOR_A_MEDIAN and median_scale(agreed, sensor.size) < SAME_SCALE:
            continue
        scale = understated_scale(own, sensor.size, absorbed, needs_them)
        if scale > 1 and is_noise(estimate, sensor, inliers, own, scale):
            scales[sensor.factors] = scale
    return scales


def _overstated_scale(squares: Floats, size: int, redundancy: float) -> float:
    if len(squares) < FEWEST_FOR_A_MEDIAN or redundancy <= 0:
        return math.inf
    return median_scale(squares, size) / redundancy


def _without_the_overstated(estimate: Estimate, inliers: Mask, sensor: Sensor) -> Mask:
    """If most of a sensor's factors are far within one stated sigma, those beyond it are false."""
    candidates = estimate.candidates
    start = estimate.values
    size = sensor.size
    redundancy = 1 - candidates.problem.structure.sizes.sum() / max(
        candidates.sizes[inliers].sum(), 1
    )
    factors = sensor.factors[inliers[sensor.factors]]
    trial = inliers
    last = 1.0
    while True:
        squares = candidates.stated_squares(estimate.values)[factors]
        scale = _overstated_scale(squares, size, redundancy)
        beyond = squares > size
        if np.array_equal(beyond, ~trial[factors]) or not scale < last / 2:
            break
        trial = inliers.copy()
        last = scale
        trial[factors[beyond]] = False
        estimate.fit(trial)
    # Were some as noisy as stated, more of those would lie within one sigma than beyond it.
    far = 4 * scale * chi_square_limit(size)
    if far < size and 2 * ((far < squares) & ~beyond).sum() < beyond.sum():
        trial[factors] = ~beyond
        return trial
    estimate.values = start
    return inliers


def at_estimated_scales(
    estimate: Estimate,
    policy: Callable[[Estimate], Mask],
    refine: Callable[[Mask], Mask] = lambda inliers: inliers,
) -> Mask:
    """The inliers. The policy runs again for as long as its result changes the scales.

    `refine` waits until they have settled: at too tight a limit it has many true factors to try.
    But among few closures, one false one can bend the map so that all seem noisy.
    """
    start = estimate.values
    trusted = ~estimate.candidates.mask

    def run() -> tuple[Mask, bool]:
        """The inliers, and whether they are refined."""
        inliers = policy(estimate) | trusted
        are_few = np.count_nonzero(inliers & estimate.candidates.is_closure) < _FEW_CLOSURES
        return (refine(inliers), True) if are_few else (inliers, False)

    inliers, is_refined = run()
    for most_rise in _MOST_RISES:
        scales = np.minimum(_understated_scales(estimate, inliers), most_rise * estimate.scales())
        changes = np.log(scales / estimate.scales())[~trusted]
        if (abs(changes) < math.log(SAME_SCALE)).all():
            break
        if (changes > math.log(SAME_SCALE)).any():  # the last run may have gone astray
            estimate.values = start
        estimate.rescale(scales)
        inliers, is_refined = run()
    if not is_refined:
        inliers = refine(inliers)

    def run_from_start() -> Mask:
        estimate.values = start
        return refine(policy(estimate) | trusted)

    inliers = with_noisier_odometry(estimate, inliers, run_from_start)
    for sensor in sensors_of(estimate.candidates):
        if not estimate.is_trajectory:
            inliers = past_chance_gaps(estimate, inliers, sensor)
        inliers = _without_the_overstated(estimate, inliers, sensor)
    return inliers
