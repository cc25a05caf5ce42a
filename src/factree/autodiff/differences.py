"""Central differences, with steps that adapt to the scale of each function and direction.

The size of a number says little about its scale: 5e6 may be a pressure, or a map coordinate. So the
first step is a short guess, and the second difference judges it. That grows with the step by
curvature, and stays as the step shrinks by noise. It cannot see a step that spans whole periods, so
a longer step must also confirm the slope of the shorter, and so must the first one at a timestamp.
Rounding inside the function, as to float32, shows in how few bits the first difference has.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats, Mask

Places: TypeAlias = NDArray[np.intp]
# The values of some functions, each after a step along one direction, with a row for each.
Moved: TypeAlias = Callable[[Places, Places, Floats], Floats]

_EPSILON = np.finfo(np.float64).eps
_RELATIVE_STEP = 2.0**-17  # about the cube root of epsilon, which suits a scale of one
_LARGEST_SCALE = 16.0  # for a first step: a larger number may be an offset, as a timestamp is
_LEAST_RELATIVE_STEP = 2.0**-44
_LONGEST_STEP = 2.0**63  # from zero, which says nothing of its scale
_LONGEST_SHARE = 2.0**-4  # of any other number, so that a step keeps it in its domain
_CHECK_RATIO = 5.0  # no power of two, so that two steps do not span the same periods
_LEAP = 2.0**20  # from a step that changes nothing
_UNEVEN = np.pi / 3  # a step with many bits makes a change with many, unless that is rounded
_FEW_BITS = 16
_RATIO = 32.0  # between the steps that are tried
_MOST_TRIES = 8
_TOLERANCE = 1e-4  # of the second difference over the first; curvature costs only its square
_ROUNDING_MARGIN = 100  # since rounding, unlike curvature, spoils a slope in full
_ROUGH = 0.1  # of the same, past which a step may span whole features of the function
_FAINT = 1e-7  # standard deviations; the rounding of a large measurement may hide in such a change


class Differences(NamedTuple):
    values: Floats  # (functions, components)
    slopes: Floats  # (functions, components, directions)
    uncertainties: Floats  # (functions, directions), of the weighted slopes


class _Estimates(NamedTuple):
    """With a row for each pair of a function and a direction."""

    steps: Floats
    slopes: Floats
    change: Floats  # the weighted first difference
    bend: Floats  # the weighted second difference
    rounding: Floats  # of the weighted values, which a second difference can miss by luck
    resolution: Floats  # the part of that which shows in the bits of the first difference

    @property
    def doubt(self) -> Floats:
        """One where nothing changes, and infinite where nothing is finite."""
        error = self.bend + _ROUNDING_MARGIN * self.rounding
        ratio = np.where(self.change > 0, error / self.change, 1.0)
        return np.where(np.isfinite(self.change), ratio, np.inf)

    def take(self, places: Places | Mask) -> "_Estimates":
        return _Estimates(*(column[places] for column in self))

    def put(self, places: Places, others: "_Estimates") -> None:
        for column, other in zip(self, others, strict=True):
            column[places] = other


def _resolution(changes: Floats, blur: Floats) -> Floats:
    """The last bit of the changes that have few, as those of float32 results do. Otherwise zero.

    Later arithmetic in float64, such as subtracting a measurement, may have added `blur`.
    """
    units = np.ldexp(1.0, np.frexp(changes)[1] - _FEW_BITS)
    counts = np.nan_to_num(np.rint(changes / units), posinf=0, neginf=0).astype(np.int64)
    has_few = abs(changes - counts * units) <= blur
    return np.where(has_few, (counts & -counts) * units, 0.0)


def _estimates(steps: Floats, centre: Floats, sides: Floats, weights: Floats) -> _Estimates:
    """At the edge of a function's domain, the difference is one-sided."""
    forward = sides[: len(steps)] - centre
    backward = centre - sides[len(steps) :]
    has_forward, has_backward = (np.isfinite(d).all(1, keepdims=True) for d in (forward, backward))
    change = np.where(
        has_backward, np.where(has_forward, (forward + backward) / 2, backward), forward
    )
    bend = np.where(has_forward & has_backward, abs(forward - backward), abs(change))
    resolution = _resolution(change, 4 * _EPSILON * (abs(centre) + abs(change)))
    rounding = _EPSILON * abs(centre) * (change != 0) + resolution
    sizes = ((weights * part).max(axis=1) for part in (abs(change), bend, rounding, resolution))
    return _Estimates(steps, change / steps[:, np.newaxis], *sizes)


def _first_steps(sizes: Floats) -> Floats:
    """They add to each number without rounding."""
    scales = np.where(sizes > _EPSILON**2, np.minimum(sizes, np.sqrt(sizes)), 1.0)
    scales = np.minimum(scales, _LARGEST_SCALE)
    steps = np.maximum(_RELATIVE_STEP * scales, _LEAST_RELATIVE_STEP * sizes)
    rounded: Floats = (sizes + _UNEVEN * np.exp2(np.rint(np.log2(steps)))) - sizes
    return rounded


def _shrink(
    best: _Estimates, estimate: Callable[[Places, Floats], _Estimates], least: Floats, noise: Floats
) -> None:
    """No step goes below `least`. A second difference within `noise` shows no curvature."""

    def is_curved(own: _Estimates, places: Places | slice) -> Mask:
        is_flat = own.bend <= np.maximum(_TOLERANCE * _FAINT, noise[places])
        return (own.doubt > _TOLERANCE) & ~is_flat & (own.steps / _RATIO >= least[places])

    places = np.flatnonzero(is_curved(best, slice(None)))
    steps = best.steps[places]
    for _ in range(_MOST_TRIES):
        if not len(places):
            return
        trial = estimate(places, steps / _RATIO)
        doubt = best.doubt[places]
        is_better = (trial.doubt < doubt) & (trial.change > 0)
        best.put(places[is_better], trial.take(is_better))
        goes_on = is_curved(trial, places) & (is_better | (doubt > _ROUGH))
        places = places[goes_on]
        steps = trial.steps[goes_on]


def _resolve_periods(
    best: _Estimates, estimate: Callable[[Places, Floats], _Estimates], sizes: Floats, noise: Floats
) -> None:
    """At a number that may be an offset, shorten the step until two in a row give one slope.

    Noise never does that, and leaves the first step as it is.
    """
    places = np.flatnonzero(sizes > _LARGEST_SCALE**2)
    longer = best.take(places)
    for tries in range(_MOST_TRIES):
        can_shrink = longer.steps / _CHECK_RATIO >= _EPSILON * sizes[places]
        places = places[can_shrink]
        longer = longer.take(can_shrink)
        if not len(places):
            return
        shorter = estimate(places, longer.steps / _CHECK_RATIO)
        change = longer.change * shorter.steps / longer.steps
        rounding = shorter.rounding + _EPSILON * sizes[places] * shorter.change / shorter.steps
        allowed = np.maximum(2 * rounding, noise[places] / 2) + _TOLERANCE * shorter.change
        agree = (abs(change - shorter.change) <= allowed) & (shorter.change > 0)
        if tries:
            best.put(places[agree], shorter.take(agree))
        goes_on = ~agree & (shorter.change > 0)
        places = places[goes_on]
        longer = shorter.take(goes_on)


def _confirms(longer: _Estimates, shorter: _Estimates) -> Mask:
    """Whether rounding or noise explains how the slopes differ. If not, the step spans features."""
    gap = abs(longer.change * shorter.steps / longer.steps - shorter.change)
    is_smoother = longer.bend * shorter.change < shorter.bend * longer.change
    was_noise = is_smoother & (longer.change > shorter.change) & (shorter.change > 0)
    return (gap <= 2 * np.maximum(shorter.rounding, longer.resolution)) | was_noise


def _grow(
    best: _Estimates,
    estimate: Callable[[Places, Floats], _Estimates],
    usual: Floats,
    longest: Floats,
    may: Mask,
) -> None:
    """`usual` is the step for a scale of one, or of the number's own size if that is larger.

    A step that changes nothing may be lost in the rounding of the values, and grows to `longest`.
    """
    for _ in range(2 * _MOST_TRIES):
        is_faint = (best.change < _FAINT) & (best.steps < usual)
        is_noisy = (best.doubt > _TOLERANCE) & (best.change > 0)
        is_lost = (best.change + best.bend == 0) & (best.rounding > 0) & (best.steps < longest)
        if not len(places := np.flatnonzero(may & (is_faint | is_noisy | is_lost))):
            return
        old = best.take(places)
        leaps = np.where(is_faint, usual, np.minimum(best.steps * _LEAP, longest))[places]
        trial = estimate(places, np.where(old.change > 0, old.steps * _RATIO, _UNEVEN * leaps))
        is_better = trial.doubt < np.maximum(old.doubt, _TOLERANCE)
        is_better &= is_faint[places] | _confirms(trial, old)
        # A change of a few roundings is doubtful, but more than none or a single one.
        is_single = (old.change < 1.5 * old.resolution) & (old.steps < longest[places])
        is_blind = is_lost[places] | is_single
        # The edge of a plateau may have few bits too, but a leap finds it on one side only.
        is_edge = (trial.bend >= trial.change) & (is_lost & ~is_faint)[places]
        rounding = trial.rounding - trial.resolution * is_edge
        is_better |= is_blind & (trial.change + trial.bend <= _RATIO**2 * rounding)
        may[places] = is_better
        best.put(places[is_better], trial.take(is_better))


def differences(moved: Moved, sizes: Floats, weights: Floats) -> Differences:
    """Of many functions at once. Unless a step must be tried again, `moved` is called once.

    `sizes` are those of the numbers that each function's directions move. `weights` are one over
    the standard deviations of each function's components.
    """
    count, width = sizes.shape
    functions, directions = np.divmod(np.arange(sizes.size), width)

    def estimate(places: Places, steps: Floats) -> _Estimates:
        own = functions[places]
        steps = (sizes.flat[places] + steps) - sizes.flat[places]  # what the number really moves by
        sides = moved(np.tile(own, 2), np.tile(directions[places], 2), np.append(steps, -steps))
        found = _estimates(steps, values[own], sides, weights[own])
        return found._replace(rounding=found.rounding + inherited[own])

    def argument_rounding(changes: Floats) -> Floats:
        slopes = np.nan_to_num(changes / best.steps).reshape(count, width)
        rounding: Floats = _EPSILON * (slopes * sizes).sum(axis=1)
        return rounding

    inherited = np.zeros(count)  # from the rounding of each function's arguments and values
    first = _first_steps(sizes.ravel())
    found = moved(
        np.concatenate([np.arange(count), functions, functions]),
        np.concatenate([np.zeros(count, np.intp), directions, directions]),
        np.concatenate([np.zeros(count), first, -first]),
    )
    values = found[:count]
    with np.errstate(all="ignore"):
        best = _estimates(first.copy(), values[functions], found[count:], weights[functions])
        if np.isfinite(values).all():
            noise = 4 * argument_rounding(np.where(best.doubt < _ROUGH, best.change, 0.0))
            _resolve_periods(best, estimate, sizes.ravel(), noise[functions])
            least = np.where(best.steps == first, _EPSILON * sizes.ravel(), best.steps)
            _shrink(best, estimate, least, noise[functions])
            inherited += argument_rounding(best.change)
            inherited += _EPSILON * (weights * abs(values)).max(axis=1)
            best.rounding[:] += inherited[functions]
            usual = _RELATIVE_STEP * np.maximum(sizes.ravel(), 1.0)
            longest = _RELATIVE_STEP * abs(values).max(axis=1)[functions]
            longest = np.maximum(longest, _LONGEST_SHARE * sizes.ravel())
            longest[sizes.ravel() == 0] = _LONGEST_STEP
            _grow(best, estimate, usual, longest, best.steps == first)
        uncertainties = ((best.bend + best.rounding) / best.steps).reshape(count, width)
    return Differences(
        values, best.slopes.reshape(count, width, -1).swapaxes(-1, -2), uncertainties
    )
