"""What a fusion used, estimated and left out, as plain numbers and text."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factree.batch.solution import Solution
from factree.core.variables import Keys
from factree.fusion import terms
from factree.fusion.noise import noisier
from factree.fusion.series import FIX_ROLES, Series

if TYPE_CHECKING:
    from factree.fusion.fit import Fit
    from factree.incremental.smoother import Smoother


def _rms(rows: Any) -> float:
    return float(np.sqrt(np.square(rows).mean()))


def sensor_report(fit: "Fit") -> dict[str, Any]:
    """The entry "fit" is the RMS of the residuals in standard deviations."""
    fitted = fit.model
    report = {}
    for role, each in fit.series.items():
        entry: dict[str, Any] = {"name": each.name, "used": len(each)}
        entry["left_out"] = dict(each.left_out)
        entry["gaps"] = int(each.gaps().sum()) if len(each) > 1 else 0
        is_fix = role in FIX_ROLES
        if handle := fitted.handles.get("fixes" if is_fix else role):
            residuals = fit.solution.residuals(handle, whitened=True)
            if is_fix:
                residuals = residuals[~fitted.is_false]
                entry["used"] = len(residuals)
                entry["rejected"] = (each.times[fitted.is_false] + fit.clock_offset).tolist()
            entry["fit"] = _rms(residuals)
        if role == "imu":
            imu = noisier(fitted.sensors.imu, fitted.imu_inflation)
            entry["noise_densities"] = [
                imu.accelerometer_noise_density,
                imu.gyroscope_noise_density,
            ]
        report[role] = entry
    return report


def amendments(series: Mapping[str, Series]) -> list[str]:
    return [
        f"{each.name}: {count:,} {what}."
        for each in series.values()
        for what, count in each.amended.items()
    ]


def estimates(fit: "Fit", solution: "Solution | Smoother", bias: Keys) -> dict[str, Any]:
    """The calibration that was not given, with standard deviations."""
    sensors = fit.model.sensors
    unknowns: dict[str, Keys] = {}
    if sensors.has_gyroscope:
        unknowns["imu_bias"] = bias
    if sensors.fixes:
        unknowns["fix_delay"] = terms.FIX_DELAY
        if sensors.antenna is None:
            unknowns["antenna"] = terms.ANTENNA
        if sensors.odometry:
            unknowns["wheel_scale"] = terms.LOG_WHEEL_SCALE
    if fit.free_axes:
        unknowns["wheel_centre"] = terms.WHEEL_CENTRE
        unknowns["imu_rpy"] = terms.WHEEL_AXES
    found = {}
    for name, key in unknowns.items():
        value = solution[key].inverse().to_rpy() if name == "imu_rpy" else solution[key]
        sigma = np.sqrt(np.diagonal(solution.covariance(key))).squeeze()
        found[name] = {"value": np.asarray(value).tolist(), "sigma": sigma.tolist()}
    if sensors.fixes:
        found["fix_delay"]["value"] += fit.clock_offset
    if logarithm := found.get("wheel_scale"):
        scale = math.exp(logarithm["value"])
        found["wheel_scale"] = {"value": scale, "sigma": scale * logarithm["sigma"]}
    return found


def _numbers(value: Any, digits: int) -> str:
    return " ".join(f"{x:.{digits}g}" for x in (value if isinstance(value, list) else [value]))


def rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    """Labels and text, for people."""
    lines: list[tuple[str, object]] = []
    for role, sensor in report["sensors"].items():
        counts = {"used": sensor["used"], "false": len(sensor.get("rejected", ()))}
        counts |= sensor["left_out"] | {"gaps": sensor["gaps"]}
        parts = [f"{reason} {count:,}" for reason, count in counts.items() if count]
        if "fit" in sensor:
            parts.append(f"residuals {sensor['fit']:.2f} sigma RMS")
        lines.append((role, f"{sensor['name']}: {', '.join(parts)}"))
    for name, estimate in report["estimated"].items():
        value = _numbers(estimate["value"], 4)
        lines.append(("estimated", f"{name} {value} (sigma {_numbers(estimate['sigma'], 2)})"))
    if report["origin"]:
        lines.append(("origin", _numbers(report["origin"], 12)))
    path = f"{report['poses']:,} poses of the {report['frame']} over {report['duration']:.1f} s"
    return [*lines, ("path", path), *(("note", note) for note in report["notes"])]
