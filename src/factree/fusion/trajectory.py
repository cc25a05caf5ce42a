"""The result of a fusion, and its files."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from factree.errors import FormatError, InvalidValueError
from factree.fusion.geodesy import LocalFrame, cut_at_antimeridian
from factree.geometry.spatial import SE3
from factree.io.streams import plain_suffix, replacing
from factree.io.text.plain import lines_of
from factree.io.trajectory import write_poses
from factree.runtime.arrays import Floats, Mask

TABLES = "tum", "csv", "geojson"
_AXES = ("x", "y", "z", "rx", "ry", "rz")


def output_format(path: Path) -> str:
    """One of `TABLES`, or "html", or "picture"."""
    if (name := plain_suffix(path)[1:]) in TABLES:
        return name
    from factree.plot.figures import PICTURE_SUFFIXES
    from factree.plot.style import require_matplotlib

    if (suffix := path.suffix.lower()) not in (".html", *PICTURE_SUFFIXES):
        raise FormatError(
            f"{path}: end the name in .tum, .csv, .geojson, .html, {', '.join(PICTURE_SUFFIXES)}."
        )
    require_matplotlib()
    return "html" if suffix == ".html" else "picture"


class Fixes(NamedTuple):
    """Those that were judged, in the path's frame."""

    times: Floats
    positions: Floats
    errors: Floats  # from where the path has the antenna
    is_false: Mask


def _geodetic(origin: LocalFrame | None, positions: Floats) -> Floats:
    if origin is None:
        raise InvalidValueError("Without GNSS fixes, the path has no place on the Earth.")
    return origin.to_geodetic(positions)


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedState:
    """Where a live `Fusion` has the vehicle at its newest sample."""

    time: float
    """In seconds."""
    pose: SE3
    """Of the vehicle, or of the IMU if nothing tells of a vehicle."""
    velocity: Floats
    """In the world's axes."""
    covariance: Floats
    """Shape (6, 6): of position and rotation, along the world's axes."""
    is_absolute: bool
    """Whether the world is that of the fixes. Until they come, it is where the drive began."""
    origin: LocalFrame | None
    """The latitude, longitude and altitude at which x, y and z are east, north and up."""

    def geodetic(self) -> Floats:
        """Latitude and longitude in degrees, and height above the WGS 84 ellipsoid."""
        return _geodetic(self.origin, self.pose.translation)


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
    fixes: Fixes | None
    """Their `times`, `positions`, `errors` and `is_false`, if there are any."""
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
        return _geodetic(self.origin, self.poses.translation)

    def write(self, path: str | os.PathLike[str]) -> None:
        """As .tum, .csv (with covariances and geodetic coordinates) or .geojson.

        A name such as .png gives a picture, and .html a report. Those need Matplotlib.
        """
        path = Path(path)
        format = output_format(path)
        if format not in TABLES:
            from factree.fusion import pictures

            (pictures.write_report if format == "html" else pictures.write_picture)(path, self)
            return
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
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "LineString", "coordinates": line[:, :3].tolist()},
                "properties": {"times": line[:, 3].tolist()},
            }
            for line in cut_at_antimeridian(np.c_[self.geodetic()[:, [1, 0, 2]], self.times])
        ]
        return orjson.dumps({"type": "FeatureCollection", "features": features}) + b"\n"
