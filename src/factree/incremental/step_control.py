"""Decides, after each pass of an update, how much of its step stands and whether to iterate."""

import math

from factree.incremental import shortening
from factree.incremental.equalities import STIFFNESS
from factree.incremental.landmarks import refine_landmarks
from factree.incremental.model_check import Tolerances
from factree.incremental.settings import Settings
from factree.incremental.store import AT, Store

# What a linear model may be off by: in standard deviations, and in its Jacobian.
_ERROR = 0.1
_MISFIT_ERROR = 0.3
_CHANGE = 0.05
_MISFIT_CHANGE = 0.15
_UNCHECKED_STEP = 1.0  # standard deviations that any pose or point may move without a check
_REFINED = 0.01  # times those, in an empty update
_REPEAT_FROM = 5  # times a given threshold: a new factor's variable moved too far for one step
_LEAST_STEP = 1e-11

# Model errors of this norm, in standard deviations, call for another pass but spoil no step.
_MILD_ERROR = 5.0
_LEAST_GAIN = 0.005  # the cost of a tenth of a standard deviation
# Turning a trajectory is a curved valley: the cost rises first, and the next step repays that.
_MOST_RISES = 3
_HIGHEST_RISE = 1e12  # past it, rounding would hide whether it was repaid
GROSS_COST = 50.0  # for each factor: ten standard deviations
_MOST_IDLE_PASSES = 2
_DAMPING_RATIO = 16.0
_LEAST_DAMPING = 1e-24
_MOST_DAMPING = 1e12
_LEAST_PENALTY = 10.0
_PENALTY_MARGIN = 3.0


def tolerances_for(settings: Settings, *, is_refining: bool, strictness: float = 1.0) -> Tolerances:
    """`strictness` divides those that decide what is due."""
    scale = _REFINED if is_refining else 1.0
    threshold = settings.relinearize_threshold
    return Tolerances(
        propagate=scale * settings.propagate_threshold,
        error=scale * _ERROR / strictness,
        misfit_error=scale * _MISFIT_ERROR,
        change=scale * _CHANGE / strictness,
        unchecked_step=_UNCHECKED_STEP / strictness,
        misfit_change=scale * _MISFIT_CHANGE,
        component=-1.0 if threshold is None else float(threshold),
        repeat=max(_REPEAT_FROM * (threshold or 0.0), _LEAST_STEP),
        is_thorough=int(is_refining or threshold == 0),
    )


def _least_gain(store: Store, tolerances: Tolerances) -> float:
    scale = store.measures[AT.noise_scale] * tolerances.misfit_error / _MISFIT_ERROR
    return float(_LEAST_GAIN * scale**2)


def is_step_sound(store: Store, tolerances: Tolerances) -> bool:
    """Whether the last pass's models are only mildly off, once its wild landmarks are refined.

    Such a step need not be weighed by the cost of all that it touched.
    """
    counters = store.counters
    most_error = _MILD_ERROR**2 + _MISFIT_ERROR**2 * counters[AT.checked]
    if counters[AT.wild_misfits]:
        refine_landmarks(*store.views(), _least_gain(store, tolerances))
        counters[AT.checked] = counters[AT.outdated]
        shortening.assess(*store.views(), tolerances, shortening.ANEW)
    return bool(store.measures[AT.due_error] < most_error and not counters[AT.wild_misfits])


class StepControl:
    """For one attempt at an update."""

    has_shortened = False
    _has_diverged = False  # as steps that each seem to gain can, if priors are restated far away
    _first_cost: float | None = None
    _penalty = 0.0  # for a standard deviation of violation
    _net_rise = 0.0  # of the cost, by steps uphill that later ones have not yet repaid

    def __init__(self, store: Store, tolerances: Tolerances, *, is_monotone: bool) -> None:
        self._store = store
        self._tolerances = tolerances
        self._rises_left = 0 if is_monotone else _MOST_RISES
        self._idle_passes_left = _MOST_IDLE_PASSES

    @property
    def is_uphill(self) -> bool:
        """Whether the passes so far have left the cost higher than they found it."""
        return bool(self._net_rise or self._has_diverged)

    def _assess(self, check: int, tolerances: Tolerances | None = None) -> float:
        """The cost, with an exact penalty on the constraints. Their own would forbid a curve."""
        cost = shortening.assess(*self._store.views(), tolerances or self._tolerances, check)
        measures = self._store.measures
        if not self._penalty and math.isfinite(cost):  # which must exceed the multipliers
            self._penalty = _LEAST_PENALTY + _PENALTY_MARGIN * math.sqrt(
                2 * measures[AT.checked_cost]
            )
        return float(cost + self._penalty * measures[AT.checked_violation] / STIFFNESS)

    def _refined_cost(self, cost: float, least_gain: float, tolerances: Tolerances) -> float:
        if not self._store.counters[AT.wild_misfits]:
            return cost
        refine_landmarks(*self._store.views(), least_gain)
        return self._assess(shortening.ANEW, tolerances)

    def _shorten(self, before: float, least_gain: float, tolerances: Tolerances) -> float:
        """Raise the damping until the step goes downhill, and while it helps. Returns the gain."""
        tree, work = self._store.views()
        self.has_shortened = True

        def gain_at(damping: float) -> float:
            shortening.damp_steps(tree, work, damping)
            cost = self._assess(shortening.ANEW, tolerances)
            gain = before - self._refined_cost(cost, least_gain, tolerances)
            is_aimless = self._store.counters[AT.wild_misfits] and gain < least_gain
            return -math.inf if is_aimless or math.isnan(gain) else gain

        best_gain = -math.inf
        best_damping = math.inf
        damping = max(1 / shortening.greatest_weakness(tree, work), _LEAST_DAMPING)
        while damping < _MOST_DAMPING:
            gain = gain_at(damping)
            if best_gain >= 0 and gain < best_gain + least_gain:
                break
            if gain >= 0:
                best_gain = gain
                best_damping = damping
            damping *= _DAMPING_RATIO
        return gain_at(best_damping)

    def settle(self, *, can_repeat: bool) -> bool:
        """Returns whether another pass is needed."""
        counters = self._store.counters
        tolerances = self._tolerances
        least_gain = _least_gain(self._store, tolerances)
        cost = self._refined_cost(self._assess(shortening.AS_LEFT), least_gain, tolerances)
        is_automatic = tolerances.component < 0
        repeats = bool(counters[AT.misfits] if is_automatic else counters[AT.is_unsettled])
        if not (counters[AT.misfits] or self.is_uphill):
            return repeats
        is_wild = counters[AT.wild_misfits] > 0
        before = self._assess(shortening.BEFORE)
        self._first_cost = before if self._first_cost is None else self._first_cost
        was_misfit = counters[AT.misfits] > 0
        gain = before - cost if cost < math.inf else -math.inf
        if gain <= -least_gain or (gain < least_gain and is_wild and not was_misfit):
            # Whatever threshold was given, the factors that spoil the step must be renewed.
            tolerances = tolerances._replace(component=-1.0)
            self._assess(shortening.ANEW, tolerances)
            if self._rises_left and can_repeat and -gain < _HIGHEST_RISE:
                self._rises_left -= 1
                self._net_rise -= gain
                return True
            gain = self._shorten(before, least_gain, tolerances)
            cost = before  # or less
            repeats = True
        if self._net_rise:
            self._net_rise = self._net_rise - gain if self._net_rise > gain + least_gain else 0.0
        self._has_diverged = cost > self._first_cost + GROSS_COST * counters[AT.checked]
        if gain < least_gain and tolerances.component < 0:
            self._idle_passes_left -= 1
        return repeats and self._idle_passes_left >= 0
