"""The factor graph of a log, and the rounds that solve it and reject false fixes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factree.api import solve
from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.group import Handle
from factree.core.noise import Noise
from factree.core.variables import Keys, Variables
from factree.errors import InvalidValueError
from factree.factors.motion import prior
from factree.fusion import factors, noise, start, terms
from factree.fusion.series import FORCE, PLACE, PLACE_VARIANCE, RATE, VELOCITY, Series, interpolated
from factree.fusion.terms import (
    ANTENNA,
    BIAS,
    DRIFT,
    FALSE_FIX,
    FIX_DELAY,
    LOG_WHEEL_SCALE,
    POSE,
    SPEED,
    WHEEL_AXES,
    WHEEL_CENTRE,
)
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

_BIAS_SECONDS = 1.0  # for which one bias serves
_BIAS_SIGMAS = [0.2] * 3 + [0.05] * 3
_LEVER_SIGMA = 0.5  # m
_DELAY_SIGMA = 0.1  # s
_AXES_SIGMA = 0.2  # rad
_SCALE_SIGMA = 0.1
_MOST_TURN_RATIO = 10.0  # of the gyroscope to the wheels
_MISSED_FIX = 2.5
_MOST_MISSED = 0.03  # the share of fixes that may be missed in runs
IMU_INFLATIONS = (3.0, 10.0, 30.0)
WHEEL_INFLATIONS = (3.0, 10.0, 20.0)
_NOTABLE_RATIO = 1.25  # of a standard deviation to its estimate
_MEDIAN_SPREAD = 2.3  # two standard errors of such an estimate, times the root of its count
_COARSE_IMU_INFLATION = 10.0
COARSE_FIX_SIGMA = 1.5  # m
_ROUNDS = 6
_TOLERANCE = 1e-4
_GAUGE_SIGMA = 1e-3  # m and rad


@dataclass(frozen=True)
class Sensors:
    """Times are seconds from the first sample, and fixes are in a frame whose z is up."""

    samples: Series
    imu: Imu
    fixes: Series | None
    odometry: Series | None
    vehicle: SE3 | None
    """The vehicle's frame in the IMU's, if that is known."""
    antenna: Floats | None
    """In the IMU's frame, if that is known."""
    has_gyroscope: bool


class Constant(NamedTuple):
    """A calibration, which is held at `value` if it has no `sigma`."""

    key: Keys
    value: Any
    sigma: float | None


class Model:
    """`first_covariance` is that of the first pose, where there are no fixes to place it."""

    def __init__(self, sensors: Sensors, times: Floats, first_covariance: Floats | None) -> None:
        self.first_covariance = np.zeros((6, 6)) if first_covariance is None else first_covariance
        self.sensors = sensors
        self.times = times
        self.period = float(times[1] - times[0])
        self.states = np.arange(len(times))
        self.intervals = self.states[:-1]
        self.knots = self.intervals // max(1, round(_BIAS_SECONDS / self.period))
        self.values: dict[str, tuple[Keys, Any]] = {}
        self.imu_inflation = 1.0
        self.wheel_inflation = 1.0
        self.is_coarse = False
        self.handles: dict[str, Handle] = {}
        if sensors.odometry:
            self._prepare_wheels(sensors.odometry)
        if sensors.fixes:
            stated = np.sqrt(sensors.fixes.rows[:, PLACE_VARIANCE])
            white_share, drift_share = noise.fix_shares(sensors.fixes)
            self.white_sigma = white_share * stated
            self.drift_sigma = drift_share * stated
            self.fix_sigma = self.white_sigma
            self.noise_scale = 1.0
            self.assumed_delay = 0.0
            self.is_false = start.are_astray(sensors.fixes)
        self._start()

    def _set(self, keys: Keys, value: Any) -> None:
        self.values[keys.family.name] = keys, value

    def _get(self, keys: Keys | Variables) -> Any:
        return self.values[(keys.family if isinstance(keys, Keys) else keys).name][1]

    def _prepare_wheels(self, odometry: Series) -> None:
        self.wheels = odometry.means(self.times)
        self.rolling = np.flatnonzero(odometry.covers(self.times))
        if len(self.rolling) < 2:
            raise InvalidValueError(f"{odometry.name} spans too little of the IMU's time.")
        wheels = self.wheels[self.rolling]
        felt = self.sensors.samples.means(self.times)[self.rolling]
        if self.sensors.vehicle:
            self.axes = self.sensors.vehicle.rotation
        else:
            self.axes = start.vehicle_axes(
                felt[:, FORCE], felt[:, RATE], wheels[:, VELOCITY], self.period
            )
        self.turning = noise.turn_fit(wheels, felt, self.axes @ start.UP, self.period)
        if abs(self.turning.scale) > _MOST_TURN_RATIO:
            raise InvalidValueError(
                f"{self.sensors.samples.name}: the gyroscope reads {self.turning.scale:.0f} times "
                f"the rate of turn of {odometry.name}. Readings must be in rad/s."
            )

    def _start(self) -> None:
        fixes = self.sensors.fixes and self.sensors.fixes.without(self.is_false, "astray")
        preintegrate = partial(
            terms.preintegrated, self.sensors.imu, self.sensors.samples, self.times
        )
        attitudes, bias, motions = start.levelled_attitudes(preintegrate, self.period)
        path = np.zeros((len(self.times), 3))
        if self.sensors.odometry:
            velocities = self.axes @ self.wheels[:, VELOCITY]
            reckoned = start.wheel_path(attitudes, velocities, self.period)
        else:
            reckoned = start.inertial_path(attitudes, motions, self.period)
        if fixes:
            order = 1 if self.sensors.odometry else 2
            self.reckoning = start.Reckoning(self.times, reckoned, fixes, order)
            attitudes = start.heading_corrections(*self.reckoning) @ attitudes
        if self.sensors.odometry:
            path = start.wheel_path(attitudes, velocities, self.period)
        if fixes:
            path = start.path_through(self.times, fixes, path)
        turns = attitudes[:-1].local(attitudes[1:])
        bias[3:] = motions.bias[0, 3:] + (motions.rotation.log() - turns).mean(axis=0) / self.period
        self._set(POSE[self.states], SE3.from_parts(translation=path, rotation=attitudes))
        self._set(SPEED[self.states], np.gradient(path, self.period, axis=0))
        self._set(BIAS[np.unique(self.knots)], np.tile(bias, (self.knots[-1] + 1, 1)))
        for constant in self.constants():
            self._set(constant.key, constant.value)

    def constants(self) -> Iterator[Constant]:
        sensors = self.sensors
        if sensors.odometry:
            vehicle = sensors.vehicle
            centre = vehicle.translation if vehicle else np.zeros(3)
            yield Constant(WHEEL_AXES, self.axes, None if vehicle else _AXES_SIGMA)
            yield Constant(WHEEL_CENTRE, centre, None if vehicle else _LEVER_SIGMA)
            yield Constant(LOG_WHEEL_SCALE, 0.0, _SCALE_SIGMA if sensors.fixes else None)
        if sensors.fixes:
            if sensors.antenna is None:
                yield Constant(ANTENNA, np.zeros(3), _LEVER_SIGMA)
            else:
                yield Constant(ANTENNA, sensors.antenna, None)
            # The prior follows a delay that is clearly there, so as not to hold it back.
            yield Constant(FIX_DELAY, self.assumed_delay, None if self.is_coarse else _DELAY_SIGMA)

    def add_priors(self, graph: "Graph | Smoother") -> None:
        """On the calibrations, which must have their values, and on the first state."""
        for key, value, sigma in self.constants():
            if sigma is None:
                graph.fix(key)
            else:
                graph.add(prior(key, value, noise=Noise.sigma(sigma)))
        scale = 1.0 if self.sensors.has_gyroscope else 0.01
        graph.add(prior(BIAS[0], np.zeros(6), noise=Noise.sigma(scale * np.array(_BIAS_SIGMAS))))
        first = self._get(POSE)[0]
        if self.sensors.fixes:  # this only bounds a heading that no motion shows
            wide = Noise.sigma([1e4] * 3 + [np.pi] * 3)
            graph.add(factors.world_prior(POSE[0], SO3.identity(), first, noise=wide))
            return
        # The vehicle's first heading chooses the frame, however its axes turn out to lie.
        variances = self.first_covariance
        place = np.sqrt(np.linalg.eigvalsh(variances[:2, :2])[-1])
        sigmas = [place, place, np.sqrt(variances[2, 2]), np.pi, np.pi, np.sqrt(variances[5, 5])]
        axes = first.rotation @ self._get(WHEEL_AXES)
        measured = SE3.from_parts(translation=first.translation, rotation=axes)
        gauge = Noise.sigma(np.maximum(sigmas, _GAUGE_SIGMA))
        graph.add(factors.world_prior(POSE[0], WHEEL_AXES, measured, noise=gauge))

    def _add_imu(self, graph: Graph) -> None:
        for name, _, made in terms.inertial(
            self.intervals,
            imu=noise.noisier(self.sensors.imu, self.imu_inflation),
            samples=self.sensors.samples,
            keyframes=self.times,
            bias_keys=BIAS[self.knots],
            biases=self._get(BIAS)[self.knots],
            positions=self._get(POSE).translation[:-1],
        ):
            self.handles[name] = graph.add(made)
        if len(knots := np.arange(self.knots[-1])):
            seconds = self.period * np.count_nonzero(self.knots == 0)
            graph.add(terms.bias_walk(knots, self.sensors.imu, seconds))

    def _add_wheels(self, graph: Graph) -> None:
        k = self.rolling
        velocities = terms.wheel_velocities(k, self.wheels[k], self.period, self.wheel_inflation)
        self.handles["odometry"] = graph.add(velocities)
        if self.sensors.has_gyroscope:
            graph.add(terms.wheel_turns(k, self.wheels[k], self.period, self.turning))

    def _add_drift(self, graph: Graph, fixes: Series) -> Keys:
        """Fixes within one period share a drift."""
        _, firsts, own = np.unique(
            fixes.times // self.period, return_index=True, return_inverse=True
        )
        keys = DRIFT[np.arange(len(firsts))]
        sigma = self.drift_sigma[firsts]
        self.values.setdefault(DRIFT.name, (keys, np.zeros_like(sigma)))
        graph.add(prior(DRIFT[0], np.zeros(3), noise=Noise.sigma(sigma[0])))
        if len(firsts) > 1:
            graph.add(terms.drift_steps(keys, fixes.times[firsts], sigma))
        return DRIFT[own]

    def _add_fixes(self, graph: Graph, fixes: Series) -> None:
        taken = fixes.times - self.assumed_delay
        k = (self.times.searchsorted(taken) - 1).clip(0, self.intervals[-1])
        self.fix_states = k
        self.drifts = self._add_drift(graph, fixes)
        # Centred on each fix, whose noise bends the path toward it before, and away after. A slope
        # that went with the noise would pass it for a delay.
        velocities = np.gradient(self._get(POSE).translation, self.period, axis=0)
        self.handles["fixes"] = graph.add(
            terms.fixes(
                k,
                period=self.period,
                stamps=fixes.times,
                places=fixes.rows[:, PLACE],
                # A false fix stays with no weight, so that the next round can judge it again.
                sigmas=np.where(self.is_false[:, np.newaxis], 1e30, self.fix_sigma),
                drifts=self.drifts,
                assumed_delay=self.assumed_delay,
                assumed_velocities=interpolated(taken, self.times, velocities),
            )
        )

    def _solve_once(self) -> Solution:
        self.graph = graph = Graph()
        self._add_imu(graph)
        if self.sensors.odometry:
            self._add_wheels(graph)
        if self.sensors.fixes:
            self._add_fixes(graph, self.sensors.fixes)
        for keys, value in self.values.values():
            graph.set(keys, value)
        self.add_priors(graph)
        solution = solve(graph, initialize=False, tolerance=_TOLERANCE)
        for keys, _ in list(self.values.values()):
            self._set(keys, solution[keys])
        return solution

    def _distances(self, solution: Solution, fixes: Series) -> Floats:
        """Of each fix from the path, in standard deviations.

        The path is less sure where fixes were left out. Without allowing for that, each rejection
        would bring on the next.
        """
        variances = np.maximum(fixes.rows[:, PLACE_VARIANCE], self.fix_sigma**2)
        if self.is_false.any():
            spreads = solution.covariance(POSE[self.fix_states[self.is_false]])[:, :3, :3]
            variances[self.is_false] += np.linalg.eigvalsh(spreads)[:, -1:]
        errors = solution.residuals(self.handles["fixes"])
        distances: Floats = np.sqrt((errors**2 / variances).sum(axis=1))
        return distances

    def _reject_gross_errors(self, fixes: Series) -> None:
        """With wide noise, since a tight fix that is false can bend the path all the way to it."""
        self.is_coarse = True
        self.imu_inflation = _COARSE_IMU_INFLATION
        self.fix_sigma = self.white_sigma.clip(min=COARSE_FIX_SIGMA)
        self.is_false = self._distances(self._solve_once(), fixes) > FALSE_FIX
        self.is_coarse = False
        self.imu_inflation = 1.0
        self.fix_sigma = self.white_sigma

    def stated_errors(self, solution: Solution, fixes: Series) -> Floats:
        """The fixes' noise and drift together, in their stated standard deviations."""
        errors = solution.residuals(self.handles["fixes"]) - solution[self.drifts]
        return np.asarray(errors / np.sqrt(fixes.rows[:, PLACE_VARIANCE]))

    def _inflate_wheel_noise(self, solution: Solution, fixes: Series) -> Solution:
        """Wheels slip more on some ground. Their noise is widened while the path is farther from
        the fixes, horizontally, than those allow."""
        for inflation in (wider for wider in WHEEL_INFLATIONS if wider > self.wheel_inflation):
            errors = self.stated_errors(solution, fixes)
            ratios = abs(errors[:, :2]) / noise.scatter(errors)
            chance = _MEDIAN_SPREAD / np.sqrt(ratios.size)
            if noise.SIGMA_PER_MEDIAN * np.median(ratios) < _NOTABLE_RATIO + chance:
                break
            self.wheel_inflation = inflation
            solution = self._solve_once()
        return solution

    def _misses_in_runs(self, solution: Solution, fixes: Series) -> bool:
        errors = solution.residuals(self.handles["fixes"]) / np.sqrt(fixes.rows[:, PLACE_VARIANCE])
        errors = errors[~self.is_false]
        is_missed = np.linalg.norm(errors, axis=1) > _MISSED_FIX * noise.scatter(errors)
        return bool((is_missed[1:] & is_missed[:-1]).sum() > max(1, _MOST_MISSED * len(errors)))

    def _inflate_imu_noise(self, solution: Solution, fixes: Series) -> Solution:
        """Where an IMU is worse than its model, the path misses fixes in runs. Its noise is widened
        until that ends, or not at all if no widening ends it."""
        if not self._misses_in_runs(solution, fixes):
            return solution
        for inflation in IMU_INFLATIONS:
            self.imu_inflation = inflation
            if not self._misses_in_runs(solution := self._solve_once(), fixes):
                return solution
        self.imu_inflation = 1.0
        return self._solve_once()

    def _judge_fixes(self, solution: Solution, fixes: Series) -> bool:
        """Rejects fixes, and widens noise that was understated. Returns whether much changed."""
        errors = solution.residuals(self.handles["fixes"])
        scale = noise.scatter(errors / self.white_sigma)
        self.fix_sigma = scale * self.white_sigma
        is_false = self._distances(solution, fixes) > FALSE_FIX
        growth = noise.drift_growth(fixes.times, solution[self.drifts] / self.drift_sigma)
        change = max(growth.max(), scale / self.noise_scale, self.noise_scale / scale)
        has_changed = (is_false != self.is_false).any() or change > _NOTABLE_RATIO
        self.is_false = is_false
        self.noise_scale = scale
        self.drift_sigma = self.drift_sigma * growth
        return bool(has_changed)

    def _follow_delay(self, solution: Solution) -> bool:
        """Moves the fixes to other states if their delay is clearly not what was assumed."""
        step = abs(solution[FIX_DELAY] - self.assumed_delay)
        if step < self.period / 2 or step**2 < 9 * solution.covariance(FIX_DELAY).item():
            return False
        self.assumed_delay = solution[FIX_DELAY]
        return True

    def solve(self) -> Solution:
        """Each round preintegrates again with the biases of the last, so there are at least two."""
        if not (fixes := self.sensors.fixes):
            self._solve_once()
            return self._solve_once()
        self._reject_gross_errors(fixes)
        solution = self._solve_once()
        if self.sensors.odometry:
            solution = self._inflate_wheel_noise(solution, fixes)
        solution = self._inflate_imu_noise(solution, fixes)
        for _ in range(_ROUNDS):
            if not self._judge_fixes(solution, fixes) | self._follow_delay(solution):
                break
            solution = self._solve_once()
        if self.sensors.odometry:  # a wider drift has let the path stray again
            solution = self._inflate_wheel_noise(solution, fixes)
        return solution
