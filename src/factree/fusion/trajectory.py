"""The result of a fusion, and its files."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from factree.errors import FormatError, InvalidValueError
from factree.fusion.geodesy import LocalFrame
from factree.geometry.spatial import SE3
from factree.io.streams import plain_suffix, replacing
from factree.io.text.plain import lines_of
from factree.io.trajectory import write_poses
from factree.runtime.arrays import Floats

_AXES = ("x", "y", "z", "rx", "ry", "rz")


def output_format(path: Path) -> str:
    if (suffix := plain_suffix(path)) not in (".tum", ".csv", ".geojson"):
        raise FormatError(f"{path}: end the name in .tum, .csv or .geojson.")
    return suffix[1:]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FusedPath:
    """The states that `Fusion.solve` found, at even steps of the IMU's clock."""

    times: Floats
    """In seconds."""
    poses: SE3
    """Of the vehicle, or of the IMU if nothing tells of a vehicle."""
    velocities: Floats
    """In the world's axes."""
    origin: LocalFrame | None
    """The latitude, longitude and altitude at which x, y and z are east, north and up."""
    converged: bool
    report: dict[str, Any]
    """What was used, estimated and left out, and how well each sensor fits."""
    _find_covariances: Callable[[], Floats]

    @cached_property
    def covariances(self) -> Floats:
        """Shape (n, 6, 6): of position and rotation, along the world's axes."""
        return self._find_covariances()

    def __repr__(self) -> str:
        return f"<FusedPath of {len(self.times):,} poses over {np.ptp(self.times):.1f} s>"

    def geodetic(self) -> Floats:
        """Latitude and longitude in degrees, and height above the WGS 84 ellipsoid."""
        if self.origin is None:
            raise InvalidValueError("Without GNSS fixes, the path has no place on the Earth.")
        return self.origin.to_geodetic(self.poses.translation)

    def write(self, path: str | os.PathLike[str]) -> None:
        """As .tum, .csv (with covariances and geodetic coordinates) or .geojson."""
        path = Path(path)
        format = output_format(path)
        if format == "tum":
            write_poses(path, self.poses, self.times, format, "s")
            return
        lines = self._csv() if format == "csv" else [self._geojson()]
        with replacing(path) as stream:
            stream.writelines(lines)

    def _csv(self) -> list[bytes]:
        rows, columns = np.triu_indices(6)
        pairs = (f"cov_{_AXES[i]}_{_AXES[j]}" for i, j in zip(rows, columns, strict=True))
        tables = {
            "time": self.times,
            "x,y,z,qx,qy,qz,qw": self.poses.to_xyz_xyzw(),
            "vx,vy,vz": self.velocities,
            **({"latitude,longitude,altitude": self.geodetic()} if self.origin else {}),
            ",".join(pairs): self.covariances[:, rows, columns],
        }
        lines = lines_of(np.column_stack(list(tables.values())))
        return [",".join(tables).encode() + b"\n", *(text.replace(b" ", b",") for text in lines)]

    def _geojson(self) -> bytes:
        line = {"type": "LineString", "coordinates": self.geodetic()[:, [1, 0, 2]].tolist()}
        feature = {
            "type": "Feature",
            "geometry": line,
            "properties": {"times": self.times.tolist()},
        }
        return orjson.dumps({"type": "FeatureCollection", "features": [feature]}) + b"\n"
