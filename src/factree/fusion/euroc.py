"""Reads folders in the layout of the EuRoC data sets, and Kalibr's description of an IMU."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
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
_IMU_COLUMNS = [f"{vector}_RS_S_{axis}" for vector in "wa" for axis in "xyz"]
_TRACKER_COLUMNS = [f"p_RS_R_{axis}" for axis in "xyz"]
_TRACKER_VARIANCE = 0.01**2
_NOISE_NAMES = (
    "accelerometer_noise_density",
    "gyroscope_noise_density",
    "accelerometer_random_walk",
    "gyroscope_random_walk",
)


def _yaml(path: Path) -> dict[str, Any]:
    yaml = optional("ruamel.yaml")
    text = (
        b"".join(text_chunks(path)).decode(errors="replace").replace("%YAML:", "#")
    )  # OpenCV's own directive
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


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers. Spreadsheets may part the cells by semicolons or tabs, and then
    write a comma for the decimal point."""
    chunks = (chunk.decode(errors="replace") for chunk in text_chunks(path))
    first = next(chunks, "")
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in first.split("\n", 9)[:9]))
    if delimiter != ",":
        first = first.replace(",", ".")
        chunks = (chunk.replace(",", ".") for chunk in chunks)
    lines = (line for chunk in itertools.chain([first], chunks) for line in chunk[:-1].split("\n"))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise FormatError(f"{path}:{reader.line_num}: {error}.") from None


def _places(header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Of the columns, if the header has EuRoC's names for them."""
    found = [re.sub(r"^[#\s]*|[\s\[].*", "", cell) for cell in header]
    return list(map(found.index, names)) if {*names} <= {*found} else None


def _series(folder: Path, columns: Sequence[str]) -> Series:
    """The stamps and some columns: by their names, or without those the first ones."""
    path = folder / "data.csv"
    names = ["timestamp", *columns]
    places = list(range(len(names)))
    width = 0  # of the header, or else of the first row
    numbers = array("d")
    for line, cells in _rows(path):
        if not width and (named := _places(cells, names)):
            places = named
            width = len(cells)
        elif not (cells[0].startswith("#") or (not width and cells[0][:1].isalpha())):
            width = width or max(len(cells), len(names))
            if len(cells) != width:
                raise FormatError(
                    f"{path}:{line}: a row needs {width} values, found {len(cells)}. "
                    "Is the file cut short, or does a number hold a comma?"
                )
            try:
                numbers.extend([float(cells[place]) for place in places])
            except ValueError as error:
                raise FormatError(f"{path}:{line}: {error}.") from None
    if not numbers:
        raise FormatError(f"{path}: it has no measurements.")
    table = np.array(numbers).reshape(-1, len(names))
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
        samples = _series(root / imu, _IMU_COLUMNS)
        rate, force = np.hsplit(samples.rows, 2)
        log.series["imu"] = Series(imu, samples.times, np.hstack([force, rate]))
        log.imu_mounting = _mounting(root / imu)
    if tracker:
        places = _series(root / tracker, _TRACKER_COLUMNS)
        rows = np.hstack([places.rows, np.full_like(places.rows, _TRACKER_VARIANCE)])
        log.series["positions"] = Series(tracker, places.times, rows)
        if log.imu_mounting and (marker := _mounting(root / tracker)):
            log.antenna = log.imu_mounting.inverse() @ marker.translation
    if unused := [name for name in names if name not in (imu, tracker)]:
        log.notes.append(f"Not read: {', '.join(unused)}.")
    return log
