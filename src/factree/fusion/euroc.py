"""Reads folders in the layout of the EuRoC data sets, and Kalibr's description of an IMU."""

import re
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factree.errors import FormatError
from factree.fusion.extra import optional
from factree.fusion.log import Log, choose_topic
from factree.fusion.noise import GRAVITY
from factree.fusion.series import Series
from factree.geometry.spatial import SE3
from factree.imu.imu import Imu
from factree.io.streams import text_chunks

_FOLDERS = {"imu": r"imu\d*", "gnss": r"(leica|vicon|mocap|position)\d*"}
_TRACKER_VARIANCE = 0.01**2
_NOISE_NAMES = (
    "accelerometer_noise_density",
    "gyroscope_noise_density",
    "accelerometer_random_walk",
    "gyroscope_random_walk",
)


def _yaml(path: Path) -> dict[str, Any]:
    yaml = optional("ruamel.yaml")
    text = b"".join(text_chunks(path)).decode().replace("%YAML:", "#")  # OpenCV's own directive
    try:
        content = yaml.YAML(typ="safe").load(text)
    except yaml.YAMLError as error:
        raise FormatError(f"{path} is not YAML: {error}") from None
    return content if isinstance(content, dict) else {}


def read_kalibr(path: Path) -> Imu:
    content = _yaml(path)
    if isinstance(content.get("imu0"), dict):
        content = content["imu0"]
    if missing := [name for name in _NOISE_NAMES if name not in content]:
        raise FormatError(f"{path} has no {', '.join(missing)}.")
    return Imu(**{name: content[name] for name in _NOISE_NAMES}, gravity=[0, 0, -GRAVITY])


def _mounting(folder: Path) -> SE3 | None:
    if not (path := folder / "sensor.yaml").exists() or "T_BS" not in (content := _yaml(path)):
        return None
    try:
        return SE3.from_matrix(np.reshape(content["T_BS"]["data"], (4, 4)))
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{path}: T_BS is no 4 x 4 pose: {error}") from None


def _series(folder: Path, width: int) -> Series:
    """The stamps, and so many columns after them."""
    path = folder / "data.csv"
    numbers = array("d")
    lines = (line for chunk in text_chunks(path) for line in chunk.splitlines())
    for number, line in enumerate(lines, 1):
        line = line.replace(b'"', b"").strip()
        if not line or line.startswith(b"#") or (number == 1 and line[:1].isalpha()):
            continue
        try:
            row = list(map(float, line.split(b",")[: width + 1]))
        except ValueError as error:
            raise FormatError(f"{path}:{number}: {error}.") from None
        if len(row) <= width:
            raise FormatError(
                f"{path}:{number}: a row needs {width + 1} values, found {len(row)}. "
                "Is the file cut short?"
            )
        numbers.extend(row)
    table = np.array(numbers).reshape(-1, width + 1)
    return Series(folder.name, table[:, 0] / 1e9, table[:, 1:])


def read_euroc(path: Path, asked: Mapping[str, str | None]) -> Log:
    root = path / "mav0" if (path / "mav0").is_dir() else path
    names = sorted(file.parent.name for file in root.glob("*/data.csv"))
    if not names:
        raise FormatError(
            f"{path} holds neither a ROS 2 bag's metadata.yaml nor EuRoC's imu0/data.csv."
        )
    choose_topic(path, "odometry", [], asked["odometry"])
    imu, tracker = (
        choose_topic(path, role, [name for name in names if re.fullmatch(form, name)], asked[role])
        for role, form in _FOLDERS.items()
    )
    log = Log()
    if imu:
        samples = _series(root / imu, 6)
        rate, force = np.hsplit(samples.rows, 2)
        log.series["imu"] = Series(imu, samples.times, np.hstack([force, rate]))
        log.imu_mounting = _mounting(root / imu)
    if tracker:
        places = _series(root / tracker, 3)
        rows = np.hstack([places.rows, np.full_like(places.rows, _TRACKER_VARIANCE)])
        log.series["positions"] = Series(tracker, places.times, rows)
        if log.imu_mounting and (marker := _mounting(root / tracker)):
            log.antenna = log.imu_mounting.inverse() @ marker.translation
    if unused := [name for name in names if name not in (imu, tracker)]:
        log.notes.append(f"Not read: {', '.join(unused)}.")
    return log
