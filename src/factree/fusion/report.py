"""What a fusion used, estimated and left out, as plain numbers and text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factree.batch.solution import Solution
from factree.core.variables import Keys
from factree.fusion import model
from factree.fusion.noise import noisier
from factree.fusion.series import Series


def _rms(rows: Any) -> float:
    return float(np.sqrt(np.square(rows).mean()))


def sensor_report(
    fitted: model.Model, solution: Solution, series: Mapping[str, Series]
) -> dict[str, Any]:
    """`fit` is the RMS of the residuals in standard deviations."""
    report = {}
    for role, each in series.items():
        entry: dict[str, Any] = {"name": each.name, "used": len(each)}
        entry["left_out"] = dict(each.left_out)
        entry["gaps"] = int(each.gaps().sum()) if len(each) > 1 else 0
        is_fix = role in ("gnss", "positions")
        if handle := fitted.handles.get("fixes" if is_fix else role):
            residuals = solution.residuals(handle, whitened=True)
            if is_fix:
                residuals = residuals[~fitted.is_false]
                entry["used"] = len(residuals)
                entry["rejected"] = each.times[fitted.is_false].tolist()
            entry["fit"] = _rms(residuals)
        if role == "imu":
            imu = noisier(fitted.sensors.imu, fitted.imu_inflation)
            entry["noise_densities"] = [
                imu.accelerometer_noise_density,
                imu.gyroscope_noise_density,
            ]
        report[role] = entry
    return report


def estimates(fitted: model.Model, solution: Solution) -> dict[str, Any]:
    """The calibration that was not given, with standard deviations."""
    sensors = fitted.sensors
    unknowns: dict[str, Keys] = {}
    if sensors.has_gyroscope:
        unknowns["imu_bias"] = model.BIAS[int(fitted.knots[-1])]
    if sensors.fixes:
        unknowns["fix_delay"] = model.FIX_DELAY
        if sensors.antenna is None:
            unknowns["antenna"] = model.ANTENNA
        if sensors.odometry:
            unknowns["wheel_scale"] = model.WHEEL_SCALE
    if sensors.odometry and not sensors.vehicle:
        unknowns["wheel_centre"] = model.WHEEL_CENTRE
        unknowns["imu_rpy"] = model.WHEEL_AXES
    found = {}
    for name, key in unknowns.items():
        value = solution[key].inverse().to_rpy() if name == "imu_rpy" else solution[key]
        sigma = np.sqrt(np.diagonal(solution.covariance(key))).squeeze()
        found[name] = {"value": np.asarray(value).tolist(), "sigma": sigma.tolist()}
    return found
