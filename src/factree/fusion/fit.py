"""Solves screened measurements in a frame and on a clock of their own, and converts the results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factree.batch.solution import Solution
from factree.core.variables import Keys
from factree.errors import InvalidValueError, LimitError
from factree.fusion import noise, screening
from factree.fusion.geodesy import LocalFrame
from factree.fusion.model import Model, Sensors
from factree.fusion.series import FIX_ROLES, FORCE, PLACE, RATE, VELOCITY, YAW_RATE, Series
from factree.fusion.start import UP
from factree.fusion.terms import POSE, WHEEL_AXES
from factree.fusion.trajectory import FusedState
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

LEAST_MEASUREMENTS = 3
_MOST_STATES = 1_000_000
_LEAST_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user or the log gave. `Fusion` explains them."""

    rate: float
    origin: LocalFrame | None = None
    imu_mounting: SE3 | None = None
    antenna: Floats | None = None
    imu: Imu | None = None


def _wheels_as_imu(odometry: Series) -> Series:
    """What an IMU would read on level ground, with none of its precision."""
    rows = np.zeros((len(odometry), 6))
    rows[:, RATE] = np.outer(odometry.rows[:, YAW_RATE], UP)
    rows[:, FORCE] = np.cross(rows[:, RATE], odometry.rows[:, VELOCITY]) + noise.GRAVITY * UP
    return replace(odometry, rows=rows)


def _keyframes(samples: Series, rate: float) -> Floats:
    seconds = samples.times[-1] - samples.times[0]
    if seconds < _LEAST_SECONDS:
        raise InvalidValueError(f"{samples.name} spans only {seconds:.3g} s.")
    if seconds * rate > _MOST_STATES:
        raise LimitError(
            f"{samples.name} spans {seconds:,.0f} s, which is over {_MOST_STATES:,} states. "
            "Lower the rate, or split the log."
        )
    return np.linspace(0, seconds, round(seconds * rate) + 1)


def _aids(series: dict[str, Series], samples: Series) -> list[str]:
    """The roles of the sensors that add to the samples. What cannot be used leaves `series`."""
    for role in series.keys() - {"imu"}:
        series[role] = own = screening.during(series[role], samples)
        if len(own) < LEAST_MEASUREMENTS:
            series[role] = own.without(np.ones(len(own), np.bool_), "too few")
    if not (roles := [role for role, own in series.items() if role != "imu" and own]):
        raise InvalidValueError(
            f"{samples.name} alone determines no path: fixes or odometry are needed."
            + "".join(f" {screening.losses(each)}" for each in series.values() if each.left_out)
        )
    return roles


def _upright(pose: SE3) -> SE3:
    heading = SO3.exp(pose.rotation.to_rpy()[2] * UP)
    return SE3.from_parts(translation=pose.translation, rotation=heading)


class Fit:
    """Without fixes, the path begins with the state `first`, or else at the origin along x.

    `clock_offset` is taken from the fixes' stamps, and the model estimates the delay that remains.
    """

    def __init__(
        self,
        series: Mapping[str, Series],
        settings: Settings,
        first: FusedState | None = None,
        clock_offset: float = 0.0,
    ) -> None:
        self.series = dict(series)
        self.clock_offset = clock_offset
        for role in series.keys() & FIX_ROLES:
            self.series[role] = replace(series[role], times=series[role].times - clock_offset)
        self.settings = settings
        self.has_imu = "imu" in series
        if not self.has_imu and "odometry" not in series:
            raise InvalidValueError("There is nothing to fuse: an IMU or odometry is needed.")
        samples = series["imu" if self.has_imu else "odometry"]
        screening.require_continuity(samples)
        if self.has_imu:
            screening.require_units(samples)
        times = _keyframes(samples, settings.rate)
        self.begin = float(samples.times[0])
        self._aids = _aids(self.series, samples)
        self.fix_role = next((role for role in FIX_ROLES if role in self._aids), None)
        self._choose_frame()
        self.model = Model(self.sensors_of(self.series), times, first.covariance if first else None)
        self.solution = self.model.solve()
        self._place(first)

    def _choose_frame(self) -> None:
        """The model takes the vertical to be z at its own origin, so that lies amid the fixes."""
        self._frame: LocalFrame | None = None
        self._shift = np.zeros(3)
        if self.fix_role == "gnss":
            places = self.series["gnss"].rows[:, PLACE]
            self._frame = LocalFrame(*np.quantile(places, 0.5, axis=0, method="nearest").tolist())
        elif self.fix_role:
            self._shift = np.median(self.series[self.fix_role].rows[:, PLACE], axis=0)
        elif self.settings.origin:
            raise InvalidValueError("An origin needs GNSS fixes, and there are none to use.")
        if self.fix_role == "positions" and self.settings.origin:
            raise InvalidValueError("An origin needs GNSS fixes, and positions have their own.")

    def sensors_of(self, series: Mapping[str, Series], imu: Imu | None = None) -> Sensors:
        """Measurements of the same sensors, on the model's clock and in its frame."""
        own = {role: replace(each, times=each.times - self.begin) for role, each in series.items()}
        if fixes := own.get(self.fix_role or ""):
            rows = fixes.rows.copy()
            places = rows[:, PLACE]
            places[:] = self._frame.from_geodetic(places) if self._frame else places - self._shift
            fixes = replace(fixes, rows=rows)
        samples = own["imu"] if self.has_imu else _wheels_as_imu(own["odometry"])
        mounting = self.settings.imu_mounting if self.has_imu else SE3.identity()
        imu = (imu or self.settings.imu) if self.has_imu else noise.WHEELS_AS_IMU
        return Sensors(
            samples=samples,
            imu=imu or noise.imu_noise(samples),
            fixes=fixes,
            odometry=own["odometry"] if "odometry" in self._aids else None,
            vehicle=mounting.inverse() if mounting else None,
            antenna=self.settings.antenna,
            has_gyroscope=self.has_imu,
        )

    def _place(self, first: FusedState | None) -> None:
        """Finds `world`, the model's frame in the result's."""
        self.world = SE3.from_parts(translation=self._shift, rotation=SO3.identity())
        self.origin = None
        self.is_absolute = self.fix_role is not None
        if self._frame:
            place = self.series["gnss"].rows[self.model.is_false.argmin(), PLACE]
            self.origin = self.settings.origin or LocalFrame(*place.tolist())
            self.world = self.origin.in_earth().inverse() @ self._frame.in_earth()
        elif not self.fix_role:
            self.world = _upright(self.solution[POSE[0]] @ self.vehicle(self.solution)).inverse()
            if first:
                self.world = _upright(first.pose) @ self.world
                self.origin = first.origin
                self.is_absolute = first.is_absolute

    @property
    def free_axes(self) -> list[Keys]:
        """The vehicle's axes if they are estimated, for then their error is part of each pose's."""
        sensors = self.model.sensors
        return [WHEEL_AXES] if sensors.odometry and not sensors.vehicle else []

    def vehicle(self, estimate: "Solution | Smoother") -> SE3:
        """The frame of the result's poses, in the IMU's.

        An estimated mounting only turns the axes: motion on the ground hardly shows its offset.
        """
        sensors = self.model.sensors
        axes = estimate[WHEEL_AXES] if sensors.odometry else SO3.identity()
        return sensors.vehicle or SE3.from_parts(translation=np.zeros(3), rotation=axes)


def in_world_axes(covariances: Any, poses: SE3, vehicle: SE3) -> Floats:
    """Those of the vehicle's position and rotation.

    `covariances` are of the IMU's `poses`, followed by any `Fit.free_axes`.
    """
    attitudes = poses.rotation.to_matrix()
    slopes = np.zeros((*poses.shape, 6, 9))
    slopes[..., :3, :3] = slopes[..., 3:, 3:6] = attitudes
    slopes[..., :3, 3:6] = attitudes @ np.cross(np.eye(3), vehicle.translation).T
    slopes[..., 3:, 6:] = attitudes @ vehicle.rotation.to_matrix()
    slopes = slopes[..., : covariances.shape[-1]]
    return np.asarray(slopes @ covariances @ slopes.swapaxes(-1, -2))
