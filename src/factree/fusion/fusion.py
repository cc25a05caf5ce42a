"""Collects stamped measurements, and fuses them into a path or into the state now."""

import errno
import os
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from factree.errors import InvalidValueError, ShapeError, VariableTypeError, within_memory
from factree.fusion import report, screening
from factree.fusion.bags import read_bag
from factree.fusion.conflicts import fit_log
from factree.fusion.euroc import read_euroc, read_kalibr
from factree.fusion.fit import Fit, Settings, in_world_axes
from factree.fusion.geodesy import LocalFrame, is_geodetic
from factree.fusion.series import FIX_ROLES, PLACE, Series
from factree.fusion.terms import BIAS, POSE, SPEED
from factree.fusion.trajectory import Fixes, FusedPath, FusedState
from factree.geometry import checks
from factree.geometry.spatial import SE3
from factree.imu.stamps import as_stamps
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.fusion.live import Live

_LAGS = 1.0, 30.0  # s


def _vector(value: ArrayLike, what: str) -> Floats:
    vector = checks.as_array(value, what)
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise InvalidValueError(f"{what} must be three finite numbers, not {value!r}.")
    return vector


def _started(settings: Settings, lag_seconds: float) -> "Live":
    from factree.fusion.live import Live
    from factree.fusion.rehearsal import rehearse

    shortest, longest = _LAGS
    if not (isinstance(lag_seconds, Real) and shortest <= float(lag_seconds) <= longest):
        raise InvalidValueError(
            f"lag_seconds must be from {shortest:g} to {longest:g}, not {lag_seconds!r}."
        )
    rehearse()
    return Live(settings, float(lag_seconds))


class Fusion:
    """Fuses whichever of an IMU, position fixes and wheel odometry it is given.

    Times are seconds, and measurements may come in any order. `rate` is the count of states a
    second. `origin` is the latitude, longitude and altitude of the result's frame, by default the
    first fix. `imu_mounting` is the IMU's pose in the vehicle's frame, `antenna` is a place in the
    IMU's frame, and `kalibr` is a file with the IMU's noise. What is not given is estimated.

    With `lag_seconds` it runs live: `state` takes the place of `solve`, a measurement may come that
    much late, and old ones are forgotten. All that it needs is then compiled when it is made.
    """

    def __init__(
        self,
        *,
        rate: float = 10.0,
        origin: ArrayLike | None = None,
        imu_mounting: SE3 | None = None,
        antenna: ArrayLike | None = None,
        kalibr: str | os.PathLike[str] | None = None,
        lag_seconds: float | None = None,
    ) -> None:
        if not (isinstance(rate, Real) and 2 <= float(rate) <= 50):
            raise InvalidValueError(f"rate must be from 2 to 50 states a second, not {rate!r}.")
        if origin is not None and not is_geodetic(origin := _vector(origin, "origin")):
            raise InvalidValueError(f"origin must begin with a latitude and longitude: {origin}.")
        if imu_mounting is not None and (not isinstance(imu_mounting, SE3) or imu_mounting.shape):
            raise VariableTypeError(f"imu_mounting must be one SE3, not {imu_mounting!r:.60}.")
        self._settings: Settings = Settings(
            rate=float(rate),
            origin=None if origin is None else LocalFrame(*np.asarray(origin).tolist()),
            imu_mounting=imu_mounting,
            antenna=None if antenna is None else _vector(antenna, "antenna"),
            imu=None if kalibr is None else read_kalibr(Path(kalibr)),
        )
        self._live: Live | None = (
            None if lag_seconds is None else _started(self._settings, lag_seconds)
        )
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
        if settings.get("lag_seconds") is not None:
            raise InvalidValueError("A log is solved whole. Only `ft.Fusion` takes lag_seconds.")
        fusion = cls(**settings)
        if not (path := Path(path)).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        is_bag = path.is_file() or (path / "metadata.yaml").exists()
        asked = {"imu": imu, "gnss": gnss, "odometry": odometry}
        log = (read_bag if is_bag else read_euroc)(path, asked)
        fusion._parts = {role: [series.on_one_clock()] for role, series in log.series.items()}
        fusion._notes = log.notes
        given = fusion._settings
        fusion._settings = replace(
            given,
            imu_mounting=given.imu_mounting or log.imu_mounting,
            antenna=log.antenna if given.antenna is None else given.antenna,
        )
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
        roles = self._live.inbox.received if self._live else self._parts
        if {role, *roles} >= {*FIX_ROLES}:
            raise InvalidValueError(
                "Give either GNSS fixes or positions, since their frames differ."
            )
        part = Series(role, stamps, np.column_stack(tables))
        if self._live:
            self._live.inbox.add(role, part)
        else:
            self._parts.setdefault(role, []).append(part)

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

    def _running(self) -> "Live":
        if self._live is None:
            raise InvalidValueError("This needs a live fusion: ft.Fusion(lag_seconds=2).")
        return self._live

    def state(self) -> FusedState | None:
        """Live: the state at the newest sample, or None until some seconds of data have come."""
        return self._running().state()

    def status(self) -> dict[str, Any]:
        """Live: what was received, left out and estimated so far."""
        return self._running().status()

    @within_memory("Fusing this log")
    def solve(self) -> FusedPath:
        """The likeliest path, given everything that was added so far."""
        if self._live:
            raise InvalidValueError(
                "A live fusion forgets its past. Ask for its `state`, or leave out lag_seconds."
            )
        series = {
            role: screening.usable(role, Series.joined(parts))
            for role, parts in self._parts.items()
        }
        return _path(fit_log(series, self._settings), self._notes)


def _fixes(fit: Fit) -> Fixes | None:
    model = fit.model
    if not (fit.fix_role and (fixes := model.sensors.fixes)):
        return None
    errors = fit.solution[model.drifts] - fit.solution.residuals(model.handles["fixes"])
    return Fixes(
        times=fit.series[fit.fix_role].times + fit.clock_offset,
        positions=fit.world @ fixes.rows[:, PLACE],
        errors=fit.world.rotation @ errors,
        is_false=model.is_false,
    )


def _covariances(fit: Fit) -> Floats:
    keys = POSE[fit.model.states]
    blocks = fit.solution.covariance(keys)
    for axes in fit.free_axes:
        cross = fit.solution.cross_covariance(keys, axes)
        own = np.broadcast_to(fit.solution.covariance(axes), (len(blocks), 3, 3))
        blocks = np.block([[blocks, cross], [cross.swapaxes(1, 2), own]])
    return blocks


def _path(fit: Fit, notes: list[str]) -> FusedPath:
    model = fit.model
    solution = fit.solution
    sensors = model.sensors
    vehicle = fit.vehicle(solution)
    keys = POSE[model.states]
    poses = fit.world @ solution[keys]
    velocities = fit.world.rotation @ solution[SPEED[model.states]]
    velocities += np.gradient(poses.rotation @ vehicle.translation, model.period, axis=0)
    return FusedPath(
        times=fit.begin + model.times,
        poses=poses @ vehicle,
        velocities=velocities,
        _find_covariances=lambda: in_world_axes(_covariances(fit), poses, vehicle),
        origin=fit.origin,
        fixes=_fixes(fit),
        converged=solution.converged,
        report={
            "converged": solution.converged,
            "poses": len(model.times),
            "duration": float(model.times[-1]),
            "frame": "vehicle" if sensors.vehicle or sensors.odometry else "imu",
            "origin": fit.origin and list(fit.origin),
            "sensors": report.sensor_report(fit),
            "estimated": report.estimates(fit, solution, BIAS[int(model.knots[-1])]),
            "notes": notes + report.amendments(fit.series),
        },
    )
