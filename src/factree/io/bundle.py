"""A problem in BAL's camera model, as BAL and Bundler files hold it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Origin
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import Variables
from factree.factors.projection import BalCamera, bal_projection
from factree.geometry.spaces import Vec
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import Floats

CAMERA = Variables("camera", BalCamera)
POINT = Variables("point", Vec(3))


class Bundle(NamedTuple):
    cameras: Floats
    points: Floats
    camera_rows: NDArray[Any]  # by observation
    point_rows: NDArray[Any]
    pixels: Floats

    def graph(
        self,
        point_ids: NDArray[Any] | None = None,
        processes: Processes = ALONE,
        read_from: tuple[Path, NDArray[np.int64]] | None = None,
    ) -> Graph:
        """Ids are rows, unless given. `read_from` is a file and each observation's line."""
        graph = Graph()
        cameras = CAMERA[0 : len(self.cameras)]
        points = POINT[0 : len(self.points)] if point_ids is None else POINT[point_ids]
        graph.set(cameras, self.cameras)
        graph.set(points, self.points)
        observers = cameras[self.camera_rows]
        observed = points[self.point_rows]
        factors = bal_projection(observers, observed, self.pixels, noise=Noise.sigma(1.0))
        if read_from:
            path, lines = read_from
            factors.origin = Origin(str(path), bal_projection.name)
            factors.columns = replace(factors.columns, line=lines[:, np.newaxis])
        graph.add(factors)
        graph.notes += notes_on_underobserved(
            self.camera_rows, len(cameras), self.point_rows, len(self.points), processes
        )
        return graph


def notes_on_underobserved(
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
