"""Collects stamped measurements, and fuses them into a path."""

import errno
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from factree.batch.solution import Solution
from factree.errors import (
    InvalidValueError,
    LimitError,
    ShapeError,
    VariableTypeError,
    within_memory,
)
from factree.fusion import model, noise, report, screening
from factree.fusion.bags import read_bag
from factree.fusion.euroc import read_euroc, read_kalibr
from factree.fusion.geodesy import LocalFrame, is_geodetic
from factree.fusion.series import FORCE, PLACE, RATE, VELOCITY, YAW_RATE, Series
from factree.fusion.start import UP
from factree.fusion.trajectory import FusedPath
from factree.geometry import checks
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.imu.stamps import as_stamps
from factree.runtime.arrays import Floats

_MOST_STATES = 1_000_000
_LEAST_SECONDS = 1.0
_LEAST_FIXES = 3


def _vector(value: ArrayLike, what: str) -> Floats:
    vector = checks.as_array(value, what)
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise InvalidValueError(f"{what} must be three finite numbers, not {value!r}.")
    return vector


def _wheels_as_imu(odometry: Series) -> Series:
    """What an IMU would read on level ground, with none of its precision."""
    screening.require_continuity(odometry)
    rows = np.zeros((len(odometry), 6))
    rows[:, RATE] = np.outer(odometry.rows[:, YAW_RATE], UP)
    rows[:, FORCE] = np.cross(rows[:, RATE], odometry.rows[:, VELOCITY]) + noise.GRAVITY * UP
    return replace(odometry, rows=rows)


class Fusion:
    """Fuses whichever of an IMU, position fixes and wheel odometry it is given.

    Times are seconds, and measurements may come in any order. `rate` is the count of states a
    second. `origin` is the latitude, longitude and altitude of the result's frame, by default the
    first fix. `imu_mounting` is the IMU's pose in the vehicle's frame, `antenna` is a place in the
    IMU's frame, and `kalibr` is a file with the IMU's noise. What is not given is estimated.
    """

    def __init__(
        self,
        *,
        rate: float = 10.0,
        origin: ArrayLike | None = None,
        imu_mounting: SE3 | None = None,
        antenna: ArrayLike | None = None,
        kalibr: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(rate, Real) and 2 <= float(rate) <= 50):
            raise InvalidValueError(f"rate must be from 2 to 50 states a second, not {rate!r}.")
        if origin is not None and not is_geodetic(origin := _vector(origin, "origin")):
            raise InvalidValueError(f"origin must begin with a latitude and longitude: {origin}.")
        if imu_mounting is not None and (not isinstance(imu_mounting, SE3) or imu_mounting.shape):
            raise VariableTypeError(f"imu_mounting must be one SE3, not {imu_mounting!r:.60}.")
        self._rate: float = float(rate)
        self._origin: LocalFrame | None = (
            None if origin is None else LocalFrame(*np.asarray(origin).tolist())
        )
        self._imu_mounting: SE3 | None = imu_mounting
        self._antenna: Floats | None = None if antenna is None else _vector(antenna, "antenna")
        self._imu: Imu | None = None if kalibr is None else read_kalibr(Path(kalibr))
        self._parts: dict[str, list[Series]] = {}
        self._notes: list[str] = []

    @classmethod
    def from_log(
        cls,
        path: str | os.PathLike[str],
        *,
        imu: str | None = None,
        gnss: str | None = None,
        odometry: str | None = None,
        **settings: Any,
    ) -> Self:
        """From a ROS 1 or ROS 2 bag, or a folder in EuRoC's layout.

        Name a topic where there are several of a kind, or pass "none" to leave a sensor out.
        `settings` are those of `Fusion`, and override the log's transforms.
        """
        fusion = cls(**settings)
        if not (path := Path(path)).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        is_bag = path.is_file() or (path / "metadata.yaml").exists()
        asked = {"imu": imu, "gnss": gnss, "odometry": odometry}
        log = (read_bag if is_bag else read_euroc)(path, asked)
        fusion._parts = {role: [series.on_one_clock()] for role, series in log.series.items()}
        fusion._notes = log.notes
        fusion._imu_mounting = fusion._imu_mounting or log.imu_mounting
        if fusion._antenna is None:
            fusion._antenna = log.antenna
        return fusion

    def _add(self, role: str, times: ArrayLike, **columns: tuple[ArrayLike, int]) -> None:
        stamps = as_stamps(times, "measurement").astype(np.float64)
        tables = []
        for name, (value, width) in columns.items():
            table = checks.as_array(value, name)
            shapes = [(len(stamps), width)] if width > 1 else [stamps.shape]
            if len(stamps) == 1 or name == "sigma":
                shapes.append(shapes[0][1:])
            if table.shape not in shapes and (name != "sigma" or table.ndim):
                raise ShapeError(f"{name} must have shape {shapes[0]}, not {table.shape}.")
            if name == "sigma":
                checks.require(table >= 0, name, "is negative or NaN")
                table = table**2
            tables.append(np.broadcast_to(table, shapes[0]))
        self._parts.setdefault(role, []).append(Series(role, stamps, np.column_stack(tables)))

    def add_imu(self, times: ArrayLike, *, accelerometer: ArrayLike, gyroscope: ArrayLike) -> None:
        """One sample or arrays of them: specific force in m/s^2, and angular rate in rad/s."""
        self._add("imu", times, accelerometer=(accelerometer, 3), gyroscope=(gyroscope, 3))

    def add_gnss(self, times: ArrayLike, geodetic: ArrayLike, *, sigma: ArrayLike = 0.0) -> None:
        """Latitude, longitude and altitude. `sigma` is metres east, north and up; 0 is unknown."""
        self._add("gnss", times, geodetic=(geodetic, 3), sigma=(sigma, 3))

    def add_positions(self, times: ArrayLike, positions: ArrayLike, *, sigma: ArrayLike) -> None:
        """Fixes in a frame of your own whose z is up, in the place of GNSS."""
        self._add("positions", times, positions=(positions, 3), sigma=(sigma, 3))

    def add_odometry(
        self, times: ArrayLike, *, velocity: ArrayLike, yaw_rate: ArrayLike, sigma: ArrayLike = 0.0
    ) -> None:
        """The vehicle's velocity along its own axes (forward, left, up), and its rate of turn."""
        self._add(
            "odometry", times, velocity=(velocity, 3), yaw_rate=(yaw_rate, 1), sigma=(sigma, 3)
        )

    def _usable(self, notes: list[str]) -> dict[str, Series]:
        if {"gnss", "positions"} <= self._parts.keys():
            raise InvalidValueError(
                "Give either GNSS fixes or positions, since their frames differ."
            )
        usable = {}
        for role, parts in self._parts.items():
            series = Series(
                parts[0].name,
                np.concatenate([part.times for part in parts]),
                np.concatenate([part.rows for part in parts]),
                sum((part.left_out for part in parts), Counter()),
            )
            if role == "imu":
                usable[role] = screening.usable_samples(series)
            elif role == "odometry":
                usable[role] = screening.usable_odometry(series, notes)
            else:
                usable[role] = screening.usable_fixes(series, notes, are_geodetic=role == "gnss")
        return usable

    def _keyframes(self, samples: Series) -> Floats:
        seconds = samples.times[-1] - samples.times[0]
        if seconds < _LEAST_SECONDS:
            raise InvalidValueError(f"{samples.name} spans only {seconds:.3g} s.")
        if seconds * self._rate > _MOST_STATES:
            raise LimitError(
                f"{samples.name} spans {seconds:,.0f} s, which is over {_MOST_STATES:,} states. "
                "Lower the rate, or split the log."
            )
        return np.linspace(0, seconds, round(seconds * self._rate) + 1)

    @within_memory("Fusing this log")
    def solve(self) -> FusedPath:
        """The likeliest path, given everything that was added so far."""
        notes = list(self._notes)
        series = self._usable(notes)
        has_imu = "imu" in series
        if not has_imu and "odometry" not in series:
            raise InvalidValueError("There is nothing to fuse: an IMU or odometry is needed.")
        samples = series["imu"] if has_imu else _wheels_as_imu(series["odometry"])
        times = self._keyframes(samples)
        begin = samples.times[0]
        aids = {}
        for role in sorted(series.keys() - {"imu"}):
            series[role] = screening.during(series[role], samples)
            if len(series[role]) >= _LEAST_FIXES:
                aids[role] = replace(series[role], times=series[role].times - begin)
            else:
                series[role] = series[role].without(np.ones(len(series[role]), bool), "too few")
        if not aids:
            raise InvalidValueError(
                f"{samples.name} alone determines no path: fixes or odometry are needed."
                + "".join(f" {screening.losses(each)}" for each in series.values() if each.left_out)
            )
        frame = None
        if gnss := aids.get("gnss"):
            middle = np.quantile(gnss.rows[:, PLACE], 0.5, axis=0, method="nearest")
            frame = LocalFrame(*middle.tolist())
            rows = gnss.rows.copy()
            rows[:, PLACE] = frame.from_geodetic(rows[:, PLACE])
            aids["gnss"] = replace(gnss, rows=rows)
        elif self._origin:
            raise InvalidValueError("An origin needs GNSS fixes, and there are none to use.")
        fixes = aids.get("gnss") or aids.get("positions")
        shift = np.zeros(3)
        if fixes:  # the model takes the vertical to be z at its own origin
            shift = np.median(fixes.rows[:, PLACE], axis=0)
            fixes = replace(fixes, rows=fixes.rows - [*shift, 0, 0, 0])
        mounting = self._imu_mounting if has_imu else SE3.identity()
        sensors = model.Sensors(
            samples=replace(samples, times=samples.times - begin),
            imu=(self._imu or noise.imu_noise(samples)) if has_imu else noise.WHEELS_AS_IMU,
            fixes=fixes,
            odometry=aids.get("odometry"),
            vehicle=mounting.inverse() if mounting else None,
            antenna=self._antenna,
            has_gyroscope=has_imu,
        )
        fitted = model.Model(sensors, times)
        solution = fitted.solve()

        world = SE3.from_parts(translation=shift, rotation=SO3.identity())
        origin = None
        if frame:
            first = series["gnss"].rows[fitted.is_false.argmin(), PLACE]
            origin = self._origin or LocalFrame(*first.tolist())
            world = origin.in_earth().inverse() @ frame.in_earth() @ world
        poses, velocities, covariances = _vehicle_states(fitted, solution, world)
        return FusedPath(
            times=begin + times,
            poses=poses,
            velocities=velocities,
            _find_covariances=covariances,
            origin=origin,
            converged=solution.converged,
            report={
                "converged": solution.converged,
                "poses": len(times),
                "duration": float(times[-1]),
                "frame": "vehicle" if mounting or sensors.odometry else "imu",
                "origin": origin and list(origin),
                "sensors": report.sensor_report(fitted, solution, series),
                "estimated": report.estimates(fitted, solution),
                "notes": notes,
            },
        )


def _vehicle_states(
    fitted: model.Model, solution: Solution, world: SE3
) -> tuple[SE3, Floats, Callable[[], Floats]]:
    """Poses, velocities and covariances, moved from the IMU to the vehicle and into `world`.

    An estimated mounting only turns the axes, since motion on the ground hardly shows its offset.
    """
    sensors = fitted.sensors
    axes = solution[model.WHEEL_AXES] if sensors.odometry else SO3.identity()
    vehicle = sensors.vehicle or SE3.from_parts(translation=np.zeros(3), rotation=axes)
    keys = model.POSE[fitted.states]
    poses = solution[keys]
    if not sensors.fixes:  # the path begins at the origin, facing along x
        first = poses[0] @ vehicle
        heading = SO3.exp(first.rotation.to_rpy()[2] * UP)
        world = SE3.from_parts(translation=first.translation, rotation=heading).inverse()
    poses = world @ poses
    lever_arms = poses.rotation @ vehicle.translation
    velocities = world.rotation @ solution[model.SPEED[fitted.states]]
    velocities += np.gradient(lever_arms, fitted.period, axis=0)

    def covariances() -> Floats:
        attitudes = poses.rotation.to_matrix()
        slopes = np.zeros((len(poses), 6, 6))
        slopes[:, :3, :3] = slopes[:, 3:, 3:] = attitudes
        slopes[:, :3, 3:] = attitudes @ np.cross(np.eye(3), vehicle.translation).T
        return slopes @ solution.covariance(keys) @ slopes.swapaxes(-1, -2)

    return poses @ vehicle, velocities, covariances
