"""Carries a solved stretch of a drive forward, with a fixed-lag smoother.

A new measurement changes the factors of the intervals from its stamp on. Those are removed and made
anew, so a late measurement takes the same path as a punctual one.
"""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from factree.batch.solution import Solution
from factree.core.factor import Factors
from factree.core.loss import Tukey
from factree.core.noise import Noise
from factree.core.variables import Keys
from factree.factors.motion import prior
from factree.fusion import conflicts, factors, noise, terms
from factree.fusion.course import Course
from factree.fusion.fit import Fit, in_world_axes
from factree.fusion.model import IMU_INFLATIONS, WHEEL_INFLATIONS, Sensors
from factree.fusion.series import PLACE, PLACE_VARIANCE, RATE, Series, interpolated
from factree.fusion.terms import ANTENNA, BIAS, DRIFT, FIX_DELAY, POSE, SPEED, WHEEL_AXES
from factree.fusion.trajectory import FusedState
from factree.geometry.rotation import SO3
from factree.incremental.handle import LiveHandle
from factree.incremental.smoother import Smoother
from factree.runtime.arrays import Floats, Mask

_STRIDE_SECONDS = 1.0  # between estimates of the noise, and the most that one update adds
_CONTEXT_SECONDS = 2.0  # of earlier measurements, which show their usual period
_MOST_DELAY = 0.5  # s, by which a fix is moved to other states
_MOVING = 5.0  # standard deviations of the velocity
_UNKNOWN_HEADING = 0.3  # rad
_HELD_HEADING = 0.1  # rad
_SLACK_SHARES = np.array([1, 1, 0.01])  # errors of attitude move the height only in second order
_ROUNDING = 1e-4  # of a period
_WITNESS_SECONDS = 10.0  # for which a true fix vouches for the IMU
_REDESCENDING = Tukey(6.0)  # any pull of false wheels, however slight, would in time win
_MISSED_FIX = 3.0  # standard deviations from the prediction
_INFLATION_SECONDS = 120.0  # in which a widening of the noise decays
_FALSE_SHARE = 0.05  # of all fixes
_FALSE_RANGE = 1e3  # the largest error of a false fix over the least


def _heading_variance(estimate: Solution | Smoother, key: Keys) -> float:
    up = estimate[key].rotation.to_matrix()[2]
    return float(up @ estimate.covariance(key)[3:, 3:] @ up)


def _costs(squares: Floats, spread: Floats, misses: Floats, is_false: Mask) -> Floats:
    """Twice the negative logarithm of each fix's density, where `spread` is the prediction's.

    A false fix may be off in any direction, and by any order of magnitude alike.
    """
    if_true = squares + np.linalg.slogdet(2 * np.pi * spread).logabsdet
    reach = np.sqrt(np.square(misses).sum(axis=1) + np.trace(spread))
    if_false = 2 * np.log(4 * np.pi * reach**3 * np.log(_FALSE_RANGE) / _FALSE_SHARE)
    return np.asarray(np.where(is_false, if_false, if_true))


class Tracker:
    """Times are on the fit's clock. Every state has a bias, and with fixes a drift."""

    def __init__(self, fit: Fit, lag: float) -> None:
        model = fit.model
        self.fit = fit
        self.period = model.period
        self.smoother = Smoother(lag_seconds=lag + _MOST_DELAY + 3 * self.period)
        self.newest = int(model.states[-1])
        self.verdicts: dict[float, bool] = {}
        """By stamp, whether each recent fix is false."""
        self.far_stamps: Floats = np.empty(0)
        """Those of the recent fixes that only a drift of many metres explains."""
        self.costs: dict[float, float] = {}
        """By stamp, twice the negative logarithm of each gated fix's density."""
        self.surprise = 0.0
        """The farthest of the last `advance`'s new fixes from its prediction, in deviations."""
        self.untested_stamp: float | None = None
        """The last of those that passed the gate only because the prediction was vague."""
        self._barred: list[float] = []  # the stamps of fixes that count as false in any case
        self._changed = math.inf
        self._open_count = math.ceil(lag / self.period) + 1  # of intervals that may still change
        self._handles: list[tuple[Any, LiveHandle]] = []
        self._drifts: dict[float, Floats] = {}  # by the fixes' stamps, in stated deviations
        self._imu = model.sensors.imu
        self._turning = model.turning if model.sensors.odometry else None
        self._inflation = 1.0  # of the noise of dead reckoning, beyond the fit's
        self._are_missed: list[bool] = []  # the true fixes since the noise was last estimated
        self._course = Course(self.period) if fit.fix_role and not fit.has_imu else None
        self._tuned = self.newest
        self.is_heading_held = False
        self._held_covariance = np.zeros((6, 6))
        self._take_over()

    def _take_over(self) -> None:
        model = self.fit.model
        solution = self.fit.solution
        smoother = self.smoother
        states = model.states
        smoother.set(POSE[states], solution[POSE[states]], time=model.times)
        smoother.set(SPEED[states], solution[SPEED[states]], time=model.times)
        knots = np.r_[model.knots, model.knots[-1]]
        smoother.set(BIAS[states], solution[BIAS[knots]], time=model.times)
        for constant in model.constants():
            smoother.set(constant.key, solution[constant.key], permanent=True)
        model.add_priors(smoother)
        if fixes := model.sensors.fixes:
            stated = np.sqrt(fixes.rows[:, PLACE_VARIANCE])
            drifts = solution[model.drifts]
            self._white_share = model.fix_sigma[0] / stated[0]
            self._drift_share = model.drift_sigma[0] / stated[0]
            self._drifts = dict(zip(fixes.times.tolist(), drifts / stated, strict=True))
            self._find_far_fixes(fixes)
            values = interpolated(model.times, fixes.times, drifts)
            smoother.set(DRIFT[states], values, time=model.times)
            smoother.add(prior(DRIFT[0], np.zeros(3), noise=Noise.sigma(model.drift_sigma[0])))
        self._add_motion(model.sensors, model.intervals)
        if fixes:
            self._add_fixes(fixes, model.is_false)
            self._hold_unknown_heading()
        smoother.update()

    def _find_far_fixes(self, fixes: Series) -> None:
        fixes = fixes.take(np.isin(fixes.times, list(self._drifts)))
        drifts = np.reshape([self._drifts[stamp] for stamp in fixes.times.tolist()], (-1, 3))
        self.far_stamps = fixes.times[conflicts.are_far(fixes, drifts)]

    def _hold_unknown_heading(self) -> None:
        """Left free, it would wander with the noise, slow each update, and seem to become known.
        What the hold hides is added to the covariance of each state."""
        solution = self.fit.solution
        key = POSE[self.newest]
        variance = _heading_variance(solution, key)
        if variance > _UNKNOWN_HEADING**2:
            held = Noise.sigma([1e4] * 5 + [_HELD_HEADING])
            self.smoother.add(factors.world_prior(key, SO3.identity(), solution[key], noise=held))
            lever_arm = solution[ANTENNA] - self.fit.vehicle(solution).translation
            sweep = min(variance, 1) * (lever_arm @ lever_arm)
            self._held_covariance = np.diag([sweep, sweep, 0, 0, 0, variance])
            self.is_heading_held = True

    def _interval_of(self, times: Any) -> Any:
        return (np.ceil(times / self.period - _ROUNDING).astype(np.intp) - 1).clip(min=0)

    def _keyframes(self, samples: Series, k: Any) -> Floats:
        return np.asarray(np.minimum(np.r_[k, k[-1] + 1] * self.period, samples.times[-1]))

    def _add(self, k: Any, made: Factors) -> None:
        self._handles.append((k, self.smoother.add(made)))

    def _remove_from(self, first: int) -> None:
        kept = []
        for k, handle in self._handles:
            if k[-1] >= first:
                self.smoother.remove(handle[k >= first])
                handle = handle[k < first]
                k = k[k < first]
            if len(k) and k[-1] >= self.newest - self._open_count:
                kept.append((k, handle))
        self._handles = kept

    def _predict(self, sensors: Sensors, last: int) -> None:
        """Adds the states up to `last`, by dead reckoning."""
        smoother = self.smoother
        k = np.arange(self.newest, last)
        pose, velocity, bias = (smoother[own[self.newest]] for own in (POSE, SPEED, BIAS))
        keyframes = self._keyframes(sensors.samples, k)
        motions = terms.preintegrated(self._imu, sensors.samples, keyframes, bias)
        for row, state in enumerate((k + 1).tolist()):
            pose, velocity = motions[row].predict(pose, velocity)
            values = {POSE: pose, SPEED: velocity, BIAS: bias}
            if sensors.fixes:
                values[DRIFT] = smoother[DRIFT[self.newest]]
            for family, value in values.items():
                smoother.set(family[state], value, time=state * self.period)
        self.newest = last

    def _can_doubt_wheels(self, sensors: Sensors) -> bool:
        """The IMU shows wheels that spin or lock, while fixes show that it is not at fault."""
        since = self.newest * self.period - _WITNESS_SECONDS
        witnesses = (time > since and not is_false for time, is_false in self.verdicts.items())
        return sensors.has_gyroscope and not sensors.samples.gaps().any() and any(witnesses)

    def _add_motion(self, sensors: Sensors, k: Any) -> None:
        """All factors of some consecutive intervals, but for the fixes."""
        model = self.fit.model
        keyframes = self._keyframes(sensors.samples, k)
        for _, own, made in terms.inertial(
            k,
            imu=noise.noisier(
                self._imu, min(self._inflation * model.imu_inflation, IMU_INFLATIONS[-1])
            ),
            samples=sensors.samples,
            keyframes=keyframes,
            bias_keys=BIAS[k],
            biases=self.smoother[BIAS[k]],
            positions=self.smoother[POSE[k]].translation,
        ):
            self._add(own, made)
        self._add(k, terms.bias_walk(k, self._imu, self.period))
        odometry = sensors.odometry
        if odometry and len(odometry) > 1 and (is_rolling := odometry.covers(keyframes)).any():
            own = k[is_rolling]
            wheels = odometry.means(keyframes)[is_rolling]
            inflation = min(self._inflation * model.wheel_inflation, WHEEL_INFLATIONS[-1])
            loss = _REDESCENDING if self._can_doubt_wheels(sensors) else terms.LOSS
            self._add(own, terms.wheel_velocities(own, wheels, self.period, inflation, loss))
            if sensors.has_gyroscope and self._turning:
                self._add(own, terms.wheel_turns(own, wheels, self.period, self._turning, loss))
        if self._course and odometry:
            self._course.forget_before(int(k[0]) - 2 * self._open_count)
            self._course.reckon(k, odometry.means(keyframes), self.smoother[SPEED[k]])
        if fixes := sensors.fixes:
            states = np.r_[k, k[-1] + 1]
            latest = (self._interval_of(fixes.times).searchsorted(states) - 1).clip(min=0)
            sigmas = self._drift_share * np.sqrt(fixes.rows[latest, PLACE_VARIANCE])
            self._add(k, terms.drift_steps(DRIFT[states], keyframes, sigmas))

    def _fix_factors(self, fixes: Series, share: Floats, slack: Floats | float = 0.0) -> Factors:
        delay = float(np.clip(self.smoother[FIX_DELAY], -_MOST_DELAY, _MOST_DELAY))
        k = self._interval_of(fixes.times - delay).clip(max=self.newest - 1)
        velocities = self.smoother[SPEED[k]]
        if self._course:
            velocities = math.exp(self.smoother[terms.LOG_WHEEL_SCALE]) * self._course.velocities(k)
        return terms.fixes(
            k,
            period=self.period,
            stamps=fixes.times,
            places=fixes.rows[:, PLACE],
            sigmas=np.sqrt(share**2 * fixes.rows[:, PLACE_VARIANCE] + slack),
            drifts=DRIFT[self._interval_of(fixes.times) + 1],
            assumed_delay=delay,
            assumed_velocities=velocities,
        )

    def _add_fixes(self, fixes: Series, is_false: Mask) -> None:
        self.verdicts.update(zip(fixes.times.tolist(), is_false.tolist(), strict=True))
        if true := fixes.take(~is_false):
            self._add(self._interval_of(true.times), self._fix_factors(true, self._white_share))

    def _gate(self, fixes: Series) -> None:
        """After a rejection, the path counts as unsure in all horizontal directions alike. Its
        linear model is poor by then, and each rejection would bring on the next."""
        smoother = self.smoother
        key = POSE[self.newest]
        place = smoother[key].translation
        attitude = smoother[key].rotation.to_matrix()
        spread = attitude @ smoother.covariance(key)[:3, :3] @ attitude.T
        slack = np.zeros(3)
        earlier = max((time for time in self.verdicts if time < fixes.times[0]), default=None)
        if earlier is not None and self.verdicts[earlier]:
            slack = np.linalg.eigvalsh(spread)[-1] * _SLACK_SHARES
        candidates = self._fix_factors(fixes, self._white_share.clip(min=1), slack)
        squares = smoother.mahalanobis(candidates)
        is_false = (squares > terms.FALSE_FIX**2) | np.isin(fixes.times, self._barred)
        states = self._interval_of(fixes.times) + 1
        misses = fixes.rows[:, PLACE] - smoother[POSE[states]] @ smoother[ANTENNA]
        stamps = fixes.times.tolist()
        is_new = np.array([stamp not in self.verdicts for stamp in stamps])
        self._add_fixes(fixes, is_false)
        smoother.update()

        variances = fixes.rows[:, PLACE_VARIANCE]
        drifts = smoother[DRIFT[states]] / np.sqrt(variances)
        self._drifts.update(zip(stamps, drifts, strict=True))
        costs = _costs(squares, spread + np.diag(slack + variances[0]), misses, is_false)
        self.costs.update(zip(stamps, costs, strict=True))
        self._are_missed += (squares[is_new & ~is_false] > _MISSED_FIX**2).tolist()
        self.surprise = max(self.surprise, math.sqrt(squares.max(where=is_new, initial=0)))
        leaps = (np.square(smoother[key].translation - place) / variances).sum(axis=1)
        if (is_untested := is_new & ~is_false & (leaps > terms.FALSE_FIX**2)).any():
            self.untested_stamp = stamps[is_untested.argmax()]

    def without(self, stamp: float) -> "Tracker":
        """A copy that leaves a recent fix out, once it has advanced again from there."""
        other = copy.deepcopy(self, {id(self.fit): self.fit})
        other._barred.append(stamp)
        other.postpone(self.fit.begin + stamp)
        return other

    def postpone(self, changed: float) -> None:
        """Notes that the series is new from that time on, for the next `advance`."""
        self._changed = min(self._changed, changed)

    def _adapt_inflation(self) -> None:
        """Dead reckoning that is worse than its model misses fixes in runs, and would soon reject
        them. Its noise is doubled while it does so, and slowly returns."""
        is_run = any(map(all, itertools.pairwise(self._are_missed)))
        change = 2 if is_run else math.exp(-_STRIDE_SECONDS / _INFLATION_SECONDS)
        self._inflation = min(max(1, change * self._inflation), IMU_INFLATIONS[-1])
        self._are_missed = self._are_missed[-1:]

    def _tune(self, sensors: Sensors) -> None:
        """Estimates the noise again, since a vehicle shakes and skids only once it moves."""
        self._adapt_inflation()
        self._imu = sensors.imu
        samples = sensors.samples
        odometry = sensors.odometry
        if self._turning and odometry and len(odometry) > 1:
            keyframes = np.arange(samples.times[0], samples.times[-1], self.period)
            if (is_rolling := odometry.covers(keyframes)).sum() > 1:
                wheels, felt = (own.means(keyframes)[is_rolling] for own in (odometry, samples))
                self._turning = noise.turn_fit(wheels, felt, self._turning.up, self.period)
        begin = samples.times[0]
        self.verdicts = {time: own for time, own in self.verdicts.items() if time >= begin}
        self.costs = {time: own for time, own in self.costs.items() if time >= begin}
        self._barred = [time for time in self._barred if time >= begin]
        self._drifts = dict(sorted(item for item in self._drifts.items() if item[0] >= begin))
        if sensors.fixes and len(self._drifts) > noise.LEAST_FIXES:
            self._white_share, share = noise.fix_shares(sensors.fixes)
            self._white_share *= self.fit.model.noise_scale
            drifts = np.array(list(self._drifts.values())) / share
            self._drift_share = share * noise.drift_growth(np.array(list(self._drifts)), drifts)
            self._find_far_fixes(sensors.fixes)

    def _sensors(self, series: Mapping[str, Series], first: int) -> Sensors:
        begin = self.fit.begin + first * self.period - _CONTEXT_SECONDS
        recent = {role: own.since(begin) for role, own in series.items()}
        return self.fit.sensors_of(recent, self._imu)

    def advance(self, series: Mapping[str, Series], now: float, changed: float) -> None:
        """Takes in `series` up to `now`. It is new from the time `changed` on."""
        changed = min(changed, self._changed)
        self._changed = math.inf
        self.surprise = 0.0
        self.untested_stamp = None
        last = int((now - self.fit.begin) / self.period + _ROUNDING)
        first = self.newest
        if changed <= self.fit.begin + first * self.period:
            first = int(self._interval_of(np.array(changed - self.fit.begin)))
        stride = round(_STRIDE_SECONDS / self.period)
        if last >= self._tuned + stride:
            self._tune(self.fit.sensors_of(series))
            first = min(first, self._tuned)
            self._tuned = last
        if (first := max(first, self.newest - self._open_count)) >= last:
            return
        sensors = self._sensors(series, first)
        self._remove_from(first)
        while first < last:
            # No farther than keeps the first interval in the smoother for its fixes.
            if (end := min(last, self.newest + stride, first + self._open_count)) > self.newest:
                self._predict(sensors, end)
            self._add_motion(sensors, np.arange(first, self.newest))
            self.smoother.update()
            if fixes := sensors.fixes:
                own = self._interval_of(fixes.times)
                if fixes := fixes.take((own >= first) & (own < self.newest)):
                    self._gate(fixes)
            first = self.newest

    def state(self, series: Mapping[str, Series], now: float) -> FusedState:
        """The newest state, carried on to `now` by the samples since."""
        fit = self.fit
        smoother = self.smoother
        samples = self._sensors(series, self.newest).samples
        pose, velocity, bias = (smoother[own[self.newest]] for own in (POSE, SPEED, BIAS))
        joint = smoother.joint_covariance(POSE[self.newest], SPEED[self.newest], *fit.free_axes)
        slopes = np.delete(np.eye(len(joint)), np.s_[6:9], axis=0)
        added = np.zeros((len(slopes),) * 2)
        keyframes = np.array([self.newest * self.period, now - fit.begin])
        if (elapsed := keyframes[1] - keyframes[0]) > _ROUNDING * self.period:
            motion = terms.preintegrated(self._imu, samples, keyframes, bias)[0]
            slopes[:3, 6:9] = elapsed * pose.rotation.to_matrix().T
            slopes[:6] = np.kron(np.eye(2), motion.rotation.to_matrix().T) @ slopes[:6]
            added[:6, :6] = motion.covariance[:6, :6]
            pose, velocity = motion.predict(pose, velocity)
        covariance = slopes @ joint @ slopes.T + added
        vehicle = fit.vehicle(smoother)
        pose = fit.world @ pose
        circling = np.cross(samples.rows[-1, RATE] - bias[3:], vehicle.translation)
        return FusedState(
            time=now,
            pose=pose @ vehicle,
            velocity=fit.world.rotation @ velocity + pose.rotation @ circling,
            covariance=in_world_axes(covariance, pose, vehicle) + self._held_covariance,
            origin=fit.origin,
            is_absolute=fit.is_absolute,
        )

    def is_moving(self) -> bool:
        velocity = self.smoother[SPEED[self.newest]]
        covariance = self.smoother.covariance(SPEED[self.newest])
        return bool(velocity @ np.linalg.solve(covariance, velocity) > _MOVING**2)

    def heading_sigmas(self) -> Floats:
        """Of the IMU's heading among the fixes, and of the vehicle's in the IMU's frame."""
        variances = np.zeros(2)
        if self.fit.model.sensors.fixes:
            variances[0] = _heading_variance(self.smoother, POSE[self.newest])
        if self.fit.free_axes:
            variances[1] = self.smoother.covariance(WHEEL_AXES)[2, 2]
        return np.sqrt(variances)
