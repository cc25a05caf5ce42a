"""Finds why the sensors of a log disagree: a clock, or wheels that lost the ground. Else refuses.

The model widens noise until anything fits, so agreement is measured at the stated noise.
"""

from collections.abc import Mapping

import numpy as np
from scipy.ndimage import binary_dilation, binary_opening, find_objects, label

from factree.errors import InvalidValueError
from factree.fusion import noise, start
from factree.fusion.fit import Fit, Settings
from factree.fusion.model import COARSE_FIX_SIGMA
from factree.fusion.series import PLACE_VARIANCE, VELOCITY, VELOCITY_VARIANCE, YAW_RATE, Series
from factree.fusion.terms import FALSE_FIX, SLIP, SPEED
from factree.runtime.arrays import Floats, Mask

_NOTABLE_MISFIT = 1.5
_UPPER_QUARTILE = 1.67  # of the length of two standard normal numbers
_LONG_RUN = 5  # of missed measurements, which chance seldom gives
_LEVER_ARM = 0.5  # m, by which turning sets the IMU's speed apart from the wheels'
_MARGIN_SECONDS = 1.0  # around false wheel speeds, in which the fault may have begun
_WITNESS_SECONDS = 5.0  # around them, in which the IMU and the fixes must agree


def _distances(fit: Fit) -> Floats:
    """Of each fix from the path, horizontally, in its stated standard deviations."""
    assert fit.model.sensors.fixes
    errors = fit.model.stated_errors(fit.solution, fit.model.sensors.fixes)
    return np.asarray(np.linalg.norm(errors[:, :2], axis=1))


def _excess(distances: Floats) -> float:
    return max(1.0, float(np.quantile(distances, 0.75)) / _UPPER_QUARTILE)


def _misfit(fit: Fit) -> float:
    """The product of the factors by which the sensors seem worse than was first assumed."""
    return _excess(_distances(fit)) * fit.model.imu_inflation * fit.model.wheel_inflation


def _on_the_best_clock(fit: Fit, series: Mapping[str, Series]) -> Fit:
    """A descent cannot find an offset of seconds. The likeliest stands if it explains most of the
    misfit, since among so many, one fits any fault somewhat better."""
    misfit = _misfit(fit)
    if misfit > _NOTABLE_MISFIT and (offset := start.clock_offset(*fit.model.reckoning)):
        rival = Fit(series, fit.settings, clock_offset=offset)
        if _NOTABLE_MISFIT * _misfit(rival) ** 2 < misfit:
            return rival
    return fit


def _are_wheels_in_doubt(fit: Fit) -> bool:
    if not (fit.has_imu and fit.model.sensors.odometry):
        return False
    residuals = fit.solution.residuals(fit.model.handles["odometry"], whitened=True)
    misses = fit.model.is_false, abs(residuals).max(axis=1) > FALSE_FIX
    has_run = any(binary_opening(own, np.ones(_LONG_RUN, np.bool_)).any() for own in misses)
    return has_run or _misfit(fit) > _NOTABLE_MISFIT


def _are_false_speeds(odometry: Series, witness: Fit) -> Mask:
    """Those that a fit without wheels contradicts, where that follows its fixes."""
    model = witness.model
    assert model.sensors.fixes
    times = odometry.times - witness.begin
    keys = SPEED[model.states]
    speeds = np.interp(times, model.times, np.linalg.norm(witness.solution[keys], axis=1))
    spreads = np.linalg.eigvalsh(witness.solution.covariance(keys))[:, -1]
    variances = np.interp(times, model.times, spreads) + odometry.rows[:, VELOCITY_VARIANCE][:, 0]
    variances += (SLIP * speeds) ** 2 + (_LEVER_ARM * odometry.rows[:, YAW_RATE]) ** 2
    limits = FALSE_FIX * np.sqrt(variances)
    rolled = np.linalg.norm(odometry.rows[:, VELOCITY], axis=1)
    if (is_moving := np.minimum(speeds, rolled) > limits).any():
        rolled *= np.median(speeds[is_moving] / rolled[is_moving])
    margin = max(1, round(_MARGIN_SECONDS / odometry.period()))
    is_false: Mask = binary_dilation(abs(speeds - rolled) > limits, iterations=margin)

    distances = _distances(witness)
    for (run,) in find_objects(label(is_false)[0]):
        span = times[run][[0, -1]] + [-_WITNESS_SECONDS, _WITNESS_SECONDS]
        nearby = distances[slice(*model.sensors.fixes.times.searchsorted(span))]
        is_false[run] = len(nearby) > noise.LEAST_FIXES and _excess(nearby) < 2 * _NOTABLE_MISFIT
    return is_false


def _without_false_speeds(fit: Fit, series: Mapping[str, Series]) -> Fit:
    """Wheels that spin, lock or fall silent give many measurements that agree with each other, and
    would outvote the fixes."""
    if not _are_wheels_in_doubt(fit):
        return fit
    others = {role: own for role, own in series.items() if role != "odometry"}
    witness = Fit(others, fit.settings, clock_offset=fit.clock_offset)
    odometry = fit.series["odometry"]
    is_false = _are_false_speeds(odometry, witness)
    if not is_false.any() or witness.model.imu_inflation > fit.model.imu_inflation:
        return fit
    others["odometry"] = odometry.without(is_false, "contradicted by the IMU and the fixes")
    return Fit(others, fit.settings, clock_offset=fit.clock_offset)


def are_far(fixes: Series, stated_errors: Floats) -> Mask:
    """A receiver may overstate its accuracy, but is seldom many metres off the true path."""
    stated = np.sqrt(fixes.rows[:, PLACE_VARIANCE][:, :2])
    sigmas = (stated * noise.jitter(fixes)[:2].clip(min=1)).clip(min=COARSE_FIX_SIGMA)
    return np.asarray(np.linalg.norm(stated_errors[:, :2] * stated / sigmas, axis=1) > FALSE_FIX)


def require_agreement(name: str, disagrees: Mask) -> None:
    if disagrees.mean() > 0.5:
        raise InvalidValueError(
            f"{name}: {disagrees.sum():,} of {len(disagrees):,} fixes disagree with the other "
            "sensors. Check their clocks, units and signs, or leave one out."
        )


def fit_log(series: Mapping[str, Series], settings: Settings) -> Fit:
    fit = Fit(series, settings)
    if not fit.fix_role:
        return fit
    fit = _without_false_speeds(_on_the_best_clock(fit, series), series)
    if fixes := fit.model.sensors.fixes:
        is_far = are_far(fixes, fit.model.stated_errors(fit.solution, fixes))
        require_agreement(fixes.name, fit.model.is_false | is_far)
    return fit
