"""The factor graph of a log, and the rounds that solve it and reject false fixes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from factree.api import solve
from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.group import Handle
from factree.core.loss import Huber
from factree.core.noise import Noise
from factree.core.variables import Keys, Variables
from factree.errors import InvalidValueError
from factree.factors.motion import between, prior
from factree.fusion import factors, noise, start
from factree.fusion.geodesy import EARTH_RADIUS
from factree.fusion.series import (
    FORCE,
    PLACE,
    PLACE_VARIANCE,
    RATE,
    VELOCITY,
    VELOCITY_VARIANCE,
    YAW_RATE,
    Series,
)
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Scalar, Vec, Vec3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.imu.preintegration import Preintegration
from factree.runtime.arrays import Floats

POSE = Variables("pose", SE3)
SPEED = Variables("velocity", Vec3)
BIAS = Variables("bias", Vec(6))
DRIFT = Variables("fix_drift", Vec3)
ANTENNA = Variables("antenna", Vec3)[0]
FIX_DELAY = Variables("fix_delay", Scalar)[0]
WHEEL_AXES = Variables("wheel_axes", SO3)[0]
WHEEL_CENTRE = Variables("wheel_centre", Vec3)[0]
WHEEL_SCALE = Variables("wheel_scale", Scalar)[0]

_BIAS_SECONDS = 1.0  # for which one bias serves
_BIAS_SIGMAS = [0.2] * 3 + [0.05] * 3
_DRIFT_SECONDS = 60.0  # the correlation time of a receiver's error
_LEVER_SIGMA = 0.5  # m
_DELAY_SIGMA = 0.1  # s
_AXES_SIGMA = 0.2  # rad
_SCALE_SIGMA = 0.1
_SLIP = 0.05  # of the speed
_SLIP_SECONDS = 0.1  # for which the wheels' error in speed lasts
_STANDSTILL = 0.01  # m/s and rad/s, below which wheels do not slip
_FALSE_FIX = 6.0  # standard deviations
_MISSED_FIX = 2.5
_MOST_MISSED = 0.03  # the share of fixes that may be missed in runs
_IMU_INFLATIONS = (3.0, 10.0, 30.0)
_WHEEL_INFLATIONS = (3.0, 10.0)
_NOTABLE_RATIO = 1.25  # of a standard deviation to its estimate
_COARSE_IMU_INFLATION = 10.0
_COARSE_FIX_SIGMA = 1.5  # m
_ROUNDS = 6
_TOLERANCE = 1e-4
_LOSS = Huber(3.0)  # convex, so that it adds no minimum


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


class Model:
    def __init__(self, sensors: Sensors, times: Floats) -> None:
        self.sensors = sensors
        self.times = times
        self.period = float(times[1] - times[0])
        self.states = np.arange(len(times))
        self.intervals = self.states[:-1]
        self.knots = self.intervals // max(1, round(_BIAS_SECONDS / self.period))
        self.is_observed = sensors.samples.covers(times)
        self.values: dict[str, tuple[Keys, Any]] = {}
        self.imu_inflation = 1.0
        self.wheel_inflation = 1.0
        self.is_coarse = False
        self.handles: dict[str, Handle] = {}
        if sensors.odometry:
            self._prepare_wheels(sensors.odometry)
        if sensors.fixes:
            self.white_sigma, self.drift_sigma = noise.fix_noise(sensors.fixes)
            self.fix_sigma = self.white_sigma
            self.noise_scale = 1.0
            self.assumed_delay = 0.0
            self.is_false = start.are_astray(sensors.fixes)
        self._start()

    def _set(self, keys: Keys, value: Any) -> None:
        self.values[keys.family.name] = keys, value

    def _get(self, keys: Keys | Variables) -> Any:
        return self.values[(keys.family if isinstance(keys, Keys) else keys).name][1]

    def _preintegrate(self, bias: Floats, imu: Imu | None = None) -> Preintegration:
        samples = self.sensors.samples
        return (imu or self.sensors.imu).preintegrate(
            samples.times,
            accelerometer=samples.rows[:, FORCE],
            gyroscope=samples.rows[:, RATE],
            keyframes=self.times,
            bias=bias,
            max_gap=float(samples.times[-1]),
        )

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
        self.turn_scale, self.turn_sigma = noise.turn_fit(
            wheels[:, YAW_RATE], felt[:, RATE] @ (self.axes @ start.UP), self.period
        )

    def _start(self) -> None:
        fixes = self.sensors.fixes and self.sensors.fixes.without(self.is_false, "astray")
        attitudes, bias, motions = start.levelled_attitudes(self._preintegrate, self.period)
        path = np.zeros((len(self.times), 3))
        if self.sensors.odometry:
            velocities = self.axes @ self.wheels[:, VELOCITY]
            if fixes:
                path = start.wheel_path(attitudes, velocities, self.period)
                attitudes = start.heading_corrections(self.times, path, fixes, 1) @ attitudes
            path = start.wheel_path(attitudes, velocities, self.period)
        elif fixes:
            reckoned = start.inertial_path(attitudes, motions, self.period)
            attitudes = start.heading_corrections(self.times, reckoned, fixes, 2) @ attitudes
        if fixes:
            path = start.path_through(self.times, fixes, path)
        turns = attitudes[:-1].local(attitudes[1:])
        bias[3:] = motions.bias[0, 3:] + (motions.rotation.log() - turns).mean(axis=0) / self.period
        self._set(POSE[self.states], SE3.from_parts(translation=path, rotation=attitudes))
        self._set(SPEED[self.states], np.gradient(path, self.period, axis=0))
        self._set(BIAS[np.unique(self.knots)], np.tile(bias, (self.knots[-1] + 1, 1)))

    def _constant(self, graph: Graph, key: Keys, value: Any, sigma: float | None) -> None:
        """A calibration, held at `value` if it has no `sigma`."""
        self.values.setdefault(key.family.name, (key, value))
        if sigma is None:
            graph.set(key, value)
            graph.fix(key)
        else:
            graph.add(prior(key, value, noise=Noise.sigma(sigma)))

    def _add_imu(self, graph: Graph) -> None:
        biases = self._get(BIAS)[self.knots]
        # The vertical turns as the vehicle moves over the Earth.
        down = -self._get(POSE).translation[:-1] / EARTH_RADIUS * [1, 1, 0] - start.UP
        for name, imu, is_chosen in (
            ("gaps", noise.UNOBSERVED_MOTION, ~self.is_observed),
            ("imu", noise.noisier(self.sensors.imu, self.imu_inflation), self.is_observed),
        ):
            if len(k := self.intervals[is_chosen]):
                states = POSE[k], SPEED[k], POSE[k + 1], SPEED[k + 1], BIAS[self.knots[k]]
                motions = self._preintegrate(biases, imu)[k]
                gravity = -self.sensors.imu.gravity[2] * down[k]
                self.handles[name] = graph.add(motions.factors(*states, gravity=gravity))
        scale = 1.0 if self.sensors.has_gyroscope else 0.01
        graph.add(prior(BIAS[0], np.zeros(6), noise=Noise.sigma(scale * np.array(_BIAS_SIGMAS))))
        if len(k := np.arange(self.knots[-1])):
            seconds = self.period * np.count_nonzero(self.knots == 0)
            walk = Noise.sigma(self.sensors.imu.random_walks * np.sqrt(seconds))
            graph.add(between(BIAS[k], BIAS[k + 1], np.zeros(6), noise=walk))

    def _add_wheels(self, graph: Graph) -> None:
        vehicle = self.sensors.vehicle
        centre = vehicle.translation if vehicle else np.zeros(3)
        self._constant(graph, WHEEL_AXES, self.axes, None if vehicle else _AXES_SIGMA)
        self._constant(graph, WHEEL_CENTRE, centre, None if vehicle else _LEVER_SIGMA)
        self._constant(graph, WHEEL_SCALE, 1.0, _SCALE_SIGMA if self.sensors.fixes else None)
        k = self.rolling
        wheels = self.wheels[k]
        speed = np.linalg.norm(wheels[:, VELOCITY], axis=1, keepdims=True)
        variance = wheels[:, VELOCITY_VARIANCE] + (_SLIP * speed) ** 2
        variance *= self.wheel_inflation**2
        self.handles["odometry"] = graph.add(
            factors.wheel_velocity(
                POSE[k],
                POSE[k + 1],
                WHEEL_AXES,
                WHEEL_CENTRE,
                WHEEL_SCALE,
                wheels[:, VELOCITY],
                self.period,
                noise=Noise.sigma(np.sqrt(variance * _SLIP_SECONDS / self.period)),
                loss=_LOSS,
            )
        )
        if self.sensors.has_gyroscope:
            is_still = np.maximum(speed[:, 0], abs(wheels[:, YAW_RATE])) < _STANDSTILL
            sigma = np.where(is_still, _STANDSTILL / 2, self.turn_sigma)
            graph.add(
                factors.wheel_turn(
                    POSE[k],
                    POSE[k + 1],
                    self.axes @ start.UP,
                    self.turn_scale * wheels[:, YAW_RATE],
                    self.period,
                    noise=Noise.sigma(sigma[:, np.newaxis]),
                    loss=_LOSS,
                )
            )

    def _add_drift(self, graph: Graph, fixes: Series) -> Keys:
        """The slow part of the error of each fix, as a first-order Gauss-Markov process."""
        _, firsts, own = np.unique(
            fixes.times // self.period, return_index=True, return_inverse=True
        )
        keys = DRIFT[np.arange(len(firsts))]
        sigma = self.drift_sigma[firsts]
        self.values.setdefault(DRIFT.name, (keys, np.zeros_like(sigma)))
        graph.add(prior(DRIFT[0], np.zeros(3), noise=Noise.sigma(sigma[0])))
        if len(firsts) > 1:
            kept = np.exp(-np.diff(fixes.times[firsts]) / _DRIFT_SECONDS)[:, np.newaxis]
            # A leap in the stated accuracy means a new kind of solution, with an error of its own.
            kept = kept * (abs(np.diff(np.log2(sigma), axis=0)) < 1.5)
            renewed = Noise.sigma(np.sqrt(1 - kept**2) * sigma[1:])
            graph.add(factors.gauss_markov(keys[:-1], keys[1:], kept, noise=renewed))
        return DRIFT[own]

    def _add_fixes(self, graph: Graph, fixes: Series) -> None:
        antenna = self.sensors.antenna
        if antenna is None:
            self._constant(graph, ANTENNA, np.zeros(3), _LEVER_SIGMA)
        else:
            self._constant(graph, ANTENNA, antenna, None)
        self._constant(graph, FIX_DELAY, 0.0, None if self.is_coarse else _DELAY_SIGMA)
        taken = fixes.times - self.assumed_delay
        k = (self.times.searchsorted(taken) - 1).clip(0, self.intervals[-1])
        self.fix_states = k
        self.drifts = self._add_drift(graph, fixes)
        # A false fix stays with no weight, so that the next round can judge it again.
        sigma = np.where(self.is_false[:, np.newaxis], 1e30, self.fix_sigma)
        self.handles["fixes"] = graph.add(
            factors.stamped_fix(
                POSE[k],
                SPEED[k],
                POSE[k + 1],
                SPEED[k + 1],
                ANTENNA,
                FIX_DELAY,
                self.assumed_delay,
                np.diff(self._get(POSE).translation, axis=0)[k] / self.period,
                self.drifts,
                fixes.rows[:, PLACE],
                taken - self.times[k],
                self.period,
                noise=Noise.sigma(sigma),
                loss=_LOSS,
            )
        )

    def _solve_once(self) -> Solution:
        graph = Graph()
        self._add_imu(graph)
        if self.sensors.odometry:
            self._add_wheels(graph)
        if self.sensors.fixes:
            self._add_fixes(graph, self.sensors.fixes)
        # Without fixes this chooses the frame. With them it bounds a heading that no motion shows.
        sigmas = (
            [1e4] * 3 + [np.pi] * 3 if self.sensors.fixes else [1e-3] * 3 + [np.pi] * 2 + [1e-3]
        )
        graph.add(factors.world_prior(POSE[0], self._get(POSE)[0], noise=Noise.sigma(sigmas)))
        for keys, value in self.values.values():
            graph.set(keys, value)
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
        self.fix_sigma = self.white_sigma.clip(min=_COARSE_FIX_SIGMA)
        self.is_false = self._distances(self._solve_once(), fixes) > _FALSE_FIX
        self.is_coarse = False
        self.imu_inflation = 1.0
        self.fix_sigma = self.white_sigma

    def _inflate_wheel_noise(self, solution: Solution, fixes: Series) -> Solution:
        """Wheels slip more on some ground. Their noise is widened while the path is farther from
        the fixes, horizontally, than those allow."""
        for inflation in _WHEEL_INFLATIONS:
            errors = solution.residuals(self.handles["fixes"]) - solution[self.drifts]
            ratios = abs(errors / np.sqrt(fixes.rows[:, PLACE_VARIANCE]))[:, :2]
            if noise.SIGMA_PER_MEDIAN * np.median(ratios) < _NOTABLE_RATIO:
                break
            self.wheel_inflation = inflation
            solution = self._solve_once()
        return solution

    def _misses_in_runs(self, solution: Solution, fixes: Series) -> bool:
        errors = solution.residuals(self.handles["fixes"]) / np.sqrt(fixes.rows[:, PLACE_VARIANCE])
        errors = errors[~self.is_false]
        is_missed = np.linalg.norm(errors, axis=1) > _MISSED_FIX * noise.scatter(errors)
        return bool((is_missed[1:] & is_missed[:-1]).sum() > _MOST_MISSED * len(errors))

    def _inflate_imu_noise(self, solution: Solution, fixes: Series) -> Solution:
        """Where an IMU is worse than its model, the path misses fixes in runs. Its noise is widened
        until that ends, or not at all if no widening ends it."""
        if not self._misses_in_runs(solution, fixes):
            return solution
        for inflation in _IMU_INFLATIONS:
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
        is_false = self._distances(solution, fixes) > _FALSE_FIX
        growth = np.sqrt(np.square(solution[self.drifts] / self.drift_sigma).mean(axis=0)).clip(
            min=1
        )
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
        return solution
