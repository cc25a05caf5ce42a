"""The files of Bundle Adjustment in the Large: a header, observations, cameras, points."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import MOST_VARIABLES, Variables
from factree.errors import FormatError
from factree.factors.projection import BalCamera, bal_projection
from factree.geometry.spaces import Vec
from factree.io.streams import replacing
from factree.io.text.plain import Numbers, lines_of, read_numbers
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import Floats

CAMERA = Variables("camera", BalCamera)
POINT = Variables("point", Vec(3))


class Bundle(NamedTuple):
    """A problem in BAL's camera model."""

    cameras: Floats
    points: Floats
    camera_rows: NDArray[Any]  # by observation
    point_rows: NDArray[Any]
    pixels: Floats

    def graph(self, point_ids: NDArray[Any] | None = None, processes: Processes = ALONE) -> Graph:
        """Ids are positions, unless they are given."""
        graph = Graph()
        cameras = CAMERA[0 : len(self.cameras)]
        points = POINT[0 : len(self.points)] if point_ids is None else POINT[point_ids]
        graph.set(cameras, self.cameras)
        graph.set(points, self.points)
        observers = cameras[self.camera_rows]
        observed = points[self.point_rows]
        graph.add(bal_projection(observers, observed, self.pixels, noise=Noise.sigma(1.0)))
        graph.notes += sparse_sightings(
            self.camera_rows, len(cameras), self.point_rows, len(self.points), processes
        )
        return graph


def sparse_sightings(
    camera_rows: NDArray[Any],
    camera_count: int,
    point_rows: NDArray[Any],
    point_count: int,
    processes: Processes = ALONE,
) -> list[str]:
    """Notes on the cameras and points that observations do not determine."""
    seen = np.bincount(point_rows, minlength=point_count)
    sees = processes.add_up(np.bincount(camera_rows, minlength=camera_count).astype(np.float64))
    findings = {
        "Cameras with no observations, which keep their values": np.sum(sees == 0),
        "Points with no observations, which keep their values": processes.total(np.sum(seen == 0)),
        "Points seen once, whose depth stays near its start": processes.total(np.sum(seen == 1)),
    }
    return [f"{what}: {count:,.0f}." for what, count in findings.items() if count]


def header(numbers: Numbers, count: int, most: int = MOST_VARIABLES) -> list[int]:
    if len(numbers.values) < count:
        raise FormatError(f"{numbers.path}: its header is missing or cut short.")
    counts: list[int] = numbers.integers(slice(0, count), most + 1, "a count").tolist()
    return counts


def promised_numbers(cameras: int, points: int, count: int) -> int:
    return 3 + 4 * count + 9 * cameras + 3 * points


def check_length(path: Path, counts: list[int], found: int, line: int) -> None:
    """`line` is where the first number too many is, or else the last number."""
    (cameras, points, count) = counts
    needed = promised_numbers(*counts)
    if found != needed:
        cause = " Is the file cut short?" if found < needed else ""
        if found == needed + 4 - 3 * cameras:
            cause = " It is not plain BAL: it has one line of intrinsics and six numbers a camera."
        raise FormatError(
            f"{path}:{line}: the header promises {cameras:,} cameras, {points:,} points and "
            f"{count:,} observations, which take {needed:,} numbers; the file has {found:,}.{cause}"
        )
    if count == 0:
        raise FormatError(f"{path}: it holds no observation.")


def read_bal(path: Path, chunks: Iterable[bytes]) -> Graph:
    numbers = read_numbers(path, chunks)
    cameras, points, count = counts = header(numbers, 3)
    values = numbers.values
    end = 3 + 4 * count
    last = min(promised_numbers(*counts), len(values) - 1)
    check_length(path, counts, len(values), numbers.line_of(last))
    return Bundle(
        values[end : end + 9 * cameras].reshape(-1, 9),
        values[end + 9 * cameras :].reshape(-1, 3),
        numbers.integers(slice(3, end, 4), cameras, "the index of a camera"),
        numbers.integers(slice(4, end, 4), points, "the index of a point"),
        values[3:end].reshape(-1, 4)[:, 2:],
    ).graph()


def write_bal(path: Path, bundle: Bundle) -> None:
    with replacing(path) as stream:
        stream.write(f"{len(bundle.cameras)} {len(bundle.points)} {len(bundle.pixels)}\n".encode())
        indices = np.column_stack([bundle.camera_rows, bundle.point_rows])
        stream.writelines(lines_of(indices, bundle.pixels))
        for values in (bundle.cameras, bundle.points):
            stream.writelines(lines_of(values.reshape(-1, 1)))
