"""Estimates the real variance of each sensor over its stated one, whichever method rejects.

A sensor is the suspects of one kind. Its scale is the least at which the factors within the limit
have the median that the scale predicts. A limit that is too tight cuts a flat slice out of the
residuals, whose median asks for a wider one, so the estimate climbs until it meets a gap. This is
the selective estimator of Bab-Hadiashar and Suter (1999), with a median in the place of the mean.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import links_of
from factree.initialize.chordal import TRANSLATION_SIZES
from factree.robust.candidates import Suspects, chi_square_limit
from factree.robust.estimate import Estimate
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Mask

# The logarithm of an estimate from n numbers has a standard error of this over the root of n.
_STANDARD_ERROR = 2.3
_FEWEST_FOR_A_MEDIAN = 10
# Where other factors determine the map, fewer suspects than this may simply all be false.
_FEWEST_TO_DOUBT_NOISE = 30
_LEAST_AGREEMENT = 0.4  # of loop closures, some of which agree by chance at any scale
# Closures that seem noisier than both of these are guesses, and no measurements.
# Radians.
_MOST_SCALE = 100
_MOST_TURN = 0.1
_SAME_SCALE = 1.4  # a smaller ratio changes few verdicts
# A run at too small a scale may have fitted false factors, and then asks for a scale that takes in
# all of them. So the scale first rises in steps, at which a run can find the true ones.
_MOST_RISES = (25, 25, 25, math.inf, math.inf, math.inf)


class _Sensor(NamedTuple):
    factors: NDArray[np.intp]
    size: int  # of a residual


def _sensors(suspects: Suspects) -> Iterator[_Sensor]:
    """Loop closures are one, of whatever kinds, as a kind of them may well be all false."""
    members: dict[object, list[NDArray[np.intp]]] = {}
    for batch, own in suspects.batches():
        residual = batch.form.residual
        is_closure = suspects.is_closure[own]
        others = suspects.mask[own] & ~is_closure
        for key, chosen in (
            ((residual.size, batch.families[residual.variable_slots[0]]), is_closure),
            ((residual, batch.families), others),
        ):
            members.setdefault(key, []).append(np.flatnonzero(chosen) + own.start)
    for factors in map(np.concatenate, members.values()):
        if len(factors):
            yield _Sensor(factors, int(suspects.sizes[factors[0]]))


def _absorbed(suspects: Suspects, sensor: _Sensor, kept: Mask) -> int:
    """How many of its factors the unknowns that nothing else measures can meet exactly."""
    others = suspects.sizes[kept].sum() - sensor.size * kept[sensor.factors].sum()
    return max(0, math.ceil((suspects.problem.structure.sizes.sum() - others) / sensor.size))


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


def _turn_information(estimate: Estimate, sensor: _Sensor) -> float:
    """The usual whitened square that a turn of a closure's end by a radian would give."""
    squares = []
    for link in links_of(estimate.suspects.problem):
        own = estimate.suspects.slices[link.run]
        first_turn = TRANSLATION_SIZES.get(link.space.manifold)
        factors = sensor.factors[(own.start <= sensor.factors) & (sensor.factors < own.stop)]
        if first_turn is not None and len(factors):
            slopes = estimate.simulation.jacobians(link.run, (factors - own.start).astype(np.int32))
            weighted = np.square(slopes[..., link.space.dim + first_turn :]).sum(1).max(1)
            squares.append(weighted / estimate.suspects.weights[factors])
    return float(np.median(np.concatenate(squares))) if squares else math.inf


def _is_credible(estimate: Estimate, sensor: _Sensor, squares: Floats, scale: float) -> bool:
    """Closures that are all false look like true ones with far more noise."""
    if not (estimate.can_judge and estimate.suspects.is_closure[sensor.factors[0]]):
        return True
    agreement = (squares < scale * chi_square_limit(sensor.size)).mean()
    most = max(_MOST_SCALE, _MOST_TURN**2 * _turn_information(estimate, sensor))
    return bool(agreement > _LEAST_AGREEMENT and scale < most)


def _understated_scales(estimate: Estimate, kept: Mask) -> Floats:
    suspects = estimate.suspects
    scales = np.ones(len(kept))
    if estimate.can_judge:
        squares = estimate.judge(kept).distances
    else:
        squares = suspects.squares(estimate.values)
    squares = squares / suspects.weights
    for sensor in _sensors(suspects):
        own = squares[sensor.factors]
        absorbed = _absorbed(suspects, sensor, kept)
        needs_them = not suspects.odometry.any() or absorbed > 1
        if estimate.can_judge:  # distances allow for what the fit absorbs, unless that is all
            absorbed = int((own < UNCHECKED).sum())
        # Where the map is vague, crowds of false closures come near. Those that were kept decide.
        agreed = own[(kept & suspects.is_closure)[sensor.factors] & (own > UNCHECKED)]
        if len(agreed) >= _FEWEST_FOR_A_MEDIAN and _median_scale(agreed, sensor.size) < _SAME_SCALE:
            continue
        scale = _understated_scale(own, sensor.size, absorbed, needs_them)
        if scale > 1 and _is_credible(estimate, sensor, own, scale):
            scales[sensor.factors] = scale
    return scales


def _overstated_scale(squares: Floats, size: int, redundancy: float) -> float:
    if len(squares) < _FEWEST_FOR_A_MEDIAN or redundancy <= 0:
        return math.inf
    return _median_scale(squares, size) / redundancy


def _without_the_overstated(estimate: Estimate, kept: Mask, sensor: _Sensor) -> Mask:
    """If most of a sensor's factors are far within one stated sigma, those beyond it are false."""
    suspects = estimate.suspects
    start = estimate.values
    size = sensor.size
    redundancy = 1 - suspects.problem.structure.sizes.sum() / max(suspects.sizes[kept].sum(), 1)
    factors = sensor.factors[kept[sensor.factors]]
    trial = kept
    last = 1.0
    while True:
        squares = (suspects.squares(estimate.values) / suspects.weights)[factors]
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


def at_estimated_scales(estimate: Estimate, method: Callable[[Estimate], Mask]) -> Mask:
    """Which factors to keep. The method runs again for as long as its result changes the scales."""
    start = estimate.values
    trusted = ~estimate.suspects.mask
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
    for sensor in _sensors(estimate.suspects):
        kept = _without_the_overstated(estimate, kept, sensor)
    return kept
