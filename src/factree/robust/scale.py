"""Estimates the real variance of each sensor over its stated one, whichever method rejects.

A sensor is the candidates of one kind. Its scale is the least at which the factors within the limit
have the median that the scale predicts. A limit that is too tight cuts a flat slice out of the
residuals, whose median asks for a wider one, so the estimate climbs until it meets a gap. This is
the selective estimator of Bab-Hadiashar and Suter (1999), with a median in the place of the mean.
"""

import math
from collections.abc import Callable

import numpy as np

from factree.robust.candidates import SIGNIFICANCE, chi_square_limit
from factree.robust.estimate import Estimate
from factree.robust.sensors import Sensor, absorbed_count, is_noise, sensors_of
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Mask

# The logarithm of an estimate from n numbers has a standard error of this over the root of n.
_STANDARD_ERROR = 2.3
_FEWEST_FOR_A_MEDIAN = 10
# Where other factors determine the map, fewer candidates than this may simply all be false.
_FEWEST_TO_DOUBT_NOISE = 30
_SAME_SCALE = 1.4  # a smaller ratio changes few verdicts
# A run at too small a scale may have fitted false factors, and then asks for a scale that takes in
# all of them. So the scale first rises in steps, at which a run can find the true ones.
_MOST_RISES = (25, 25, 25, math.inf, math.inf, math.inf)
_ODOMETRY_SCALES = (4.0**2, 16.0**2, 64.0**2)
_WIDEST_GAP = 1000.0  # as a ratio of squares; chance opens none so wide, so the search ends there


def _median_scale(squares: Floats, size: int) -> float:
    return float(np.median(squares) / chi_square_limit(size, 0.5))


def _understated_scale(squares: Floats, size: int, absorbed: int, needs_them: bool) -> float:
    """1, unless the squares show a larger one. The `absorbed` smallest show nothing."""
    majority = (len(squares) - absorbed) // 2 + 1
    limit = float(chi_square_limit(size))
    may_all_be_false = not needs_them and len(squares) < _FEWEST_TO_DOUBT_NOISE
    squares = np.sort(squares[np.isfinite(squares)])[absorbed:]
    count, near = squares.searchsorted([limit, 100 * limit]).tolist()
    if (count < 3 or near > 2 * count) and not may_all_be_false:  # they may be within it by chance
        count = min(max(count, min(_FEWEST_FOR_A_MEDIAN, majority)), len(squares))
    if count < 3:
        return 1.0
    while True:
        scale = _median_scale(squares[:count], size)
        error = _STANDARD_ERROR / (count * size) ** 0.5
        if (within := int(squares.searchsorted(scale * math.exp(error) * limit))) <= count:
            return scale * math.exp(error) if scale > math.exp(3 * error) else 1.0
        count = within


def _understated_scales(estimate: Estimate, kept: Mask) -> Floats:
    candidates = estimate.candidates
    scales = np.ones(len(kept))
    if estimate.is_trajectory:
        squares = estimate.leave_one_out(kept).distances
    else:
        squares = candidates.squares(estimate.values)
    squares = squares / candidates.weights
    for sensor in sensors_of(candidates):
        own = squares[sensor.factors]
        absorbed = absorbed_count(candidates, sensor, kept)
        needs_them = not candidates.odometry.any() or absorbed > 1
        if estimate.is_trajectory:  # distances allow for what the fit absorbs, unless that is all
            absorbed = int((own < UNCHECKED).sum())
        # Where the map is vague, crowds of false closures come near. Those that were kept decide.
        agreed = own[(kept & candidates.is_closure)[sensor.factors] & (own > UNCHECKED)]
        if len(agreed) >= _FEWEST_FOR_A_MEDIAN and _median_scale(agreed, sensor.size) < _SAME_SCALE:
            continue
        scale = _understated_scale(own, sensor.size, absorbed, needs_them)
        if scale > 1 and is_noise(estimate, sensor, kept, own, scale):
            scales[sensor.factors] = scale
    return scales


def _overstated_scale(squares: Floats, size: int, redundancy: float) -> float:
    if len(squares) < _FEWEST_FOR_A_MEDIAN or redundancy <= 0:
        return math.inf
    return _median_scale(squares, size) / redundancy


def _without_the_overstated(estimate: Estimate, kept: Mask, sensor: Sensor) -> Mask:
    """If most of a sensor's factors are far within one stated sigma, those beyond it are false."""
    candidates = estimate.candidates
    start = estimate.values
    size = sensor.size
    redundancy = 1 - candidates.problem.structure.sizes.sum() / max(candidates.sizes[kept].sum(), 1)
    factors = sensor.factors[kept[sensor.factors]]
    trial = kept
    last = 1.0
    while True:
        squares = candidates.stated_squares(estimate.values)[factors]
        scale = _overstated_scale(squares, size, redundancy)
        beyond = squares > size
        if np.array_equal(beyond, ~trial[factors]) or not scale < last / 2:
            break
        trial = kept.copy()
        last = scale
        trial[factors[beyond]] = False
        estimate.fit(trial)
    # Were some as noisy as stated, more of those would lie within one sigma than beyond it.
    far = 4 * scale * chi_square_limit(size)
    if far < size and 2 * ((far < squares) & ~beyond).sum() < beyond.sum():
        trial[factors] = ~beyond
        return trial
    estimate.values = start
    return kept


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
    if is_checked.sum() < _FEWEST_FOR_A_MEDIAN:
        return None
    return bool(np.median((distances / candidates.limits(0.5))[is_checked]) > _SAME_SCALE)


def _with_noisier_odometry(estimate: Estimate, inliers: Mask, run: Callable[[], Mask]) -> Mask:
    """More inliers, if understated noise of the trusted odometry alone explains them better.

    A closure's distance is then large only where it spans much odometry, so no one scale of the
    closures suits them all. `run` applies the policy from the start.
    """
    candidates = estimate.candidates
    has_trusted_odometry = estimate.is_trajectory and (candidates.odometry & ~candidates.mask).any()
    if not has_trusted_odometry or inliers[candidates.is_closure].all():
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
        is_likelier = surprises.sum() < surprise
        is_likelier = is_likelier and np.median(surprises[rival[candidates.is_closure]]) < 1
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


def _past_chance_gaps(estimate: Estimate, inliers: Mask, sensor: Sensor) -> Mask:
    """A forward search (Atkinson and Riani, 2000) for a likelier set with a larger scale.

    Among few factors, some meet a fit of their own far better than their noise would suggest, and
    the estimate of the scale then stops at a gap that is there by chance.
    """
    candidates = estimate.candidates
    factors = sensor.factors
    absorbed = absorbed_count(candidates, sensor, inliers)
    if not absorbed or inliers[factors].sum() - absorbed >= _FEWEST_TO_DOUBT_NOISE:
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


def at_estimated_scales(estimate: Estimate, method: Callable[[Estimate], Mask]) -> Mask:
    """Which factors to keep. The method runs again for as long as its result changes the scales."""
    start = estimate.values
    trusted = ~estimate.candidates.mask
    kept = method(estimate) | trusted
    for most_rise in _MOST_RISES:
        scales = np.minimum(_understated_scales(estimate, kept), most_rise * estimate.scales())
        changes = np.log(scales / estimate.scales())[~trusted]
        if (abs(changes) < math.log(_SAME_SCALE)).all():
            break
        if (changes > math.log(_SAME_SCALE)).any():  # the last run may have gone astray
            estimate.values = start
        estimate.rescale(scales)
        kept = method(estimate) | trusted

    def run_from_start() -> Mask:
        estimate.values = start
        return method(estimate) | trusted

    kept = _with_noisier_odometry(estimate, kept, run_from_start)
    for sensor in sensors_of(estimate.candidates):
        if not estimate.is_trajectory:
            kept = _past_chance_gaps(estimate, kept, sensor)
        kept = _without_the_overstated(estimate, kept, sensor)
    return kept
