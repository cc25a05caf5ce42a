"""Everything that a COLMAP model holds, as its files have it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.geometry.cameras import MODELS, Camera
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats

# By their number in binary files.
MODEL_NAMES = (
    "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "OPENCV_FISHEYE",
    "FULL_OPENCV", "FOV", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "THIN_PRISM_FISHEYE",
    "RAD_TAN_THIN_PRISM_FISHEYE", "SIMPLE_DIVISION", "DIVISION", "SIMPLE_FISHEYE", "FISHEYE",
    "EUCM", "EQUIRECTANGULAR",
)  # fmt: skip
SENSOR_NAMES = ("CAMERA", "IMU")
CAMERA_SENSOR = 0
NO_POINT = -1

FEATURE = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])
POINT = np.dtype(
    [("id", "<u8"), ("place", "<f8", 3), ("colour", "u1", 3), ("error", "<f8"), ("length", "<u8")]
)

Motion: TypeAlias = Sequence[float]
"""From the world's frame to the sensor's: a quaternion w, x, y, z, then a translation."""


class CameraEntry(NamedTuple):
    id: int
    model: str
    params: Sequence[float]
    width: int
    height: int


class Image(NamedTuple):
    id: int
    motion: Motion
    camera_id: int
    name: bytes
    features: NDArray[Any]
    indices: NDArray[np.uint32] | None = None  # of the features, if they are one rank's share


class Sensor(NamedTuple):
    kind: int
    id: int
    motion: Motion | None  # from the rig's frame, which is that of its first sensor


class Rig(NamedTuple):
    id: int
    sensors: list[Sensor]


class Frame(NamedTuple):
    id: int
    rig_id: int
    motion: Motion
    data: list[tuple[int, ...]]  # a sensor's kind and id, and the id of what it recorded


class Model(NamedTuple):
    cameras: list[CameraEntry]
    images: list[Image]
    points: NDArray[Any]
    tracks: NDArray[np.uint32]  # point after point: rows of an image's id and a feature's index
    rigs: list[Rig] | None = None  # older models have neither
    frames: list[Frame] | None = None


Points: TypeAlias = tuple[NDArray[Any], NDArray[np.uint32]]
"""Some of a model's `points`, and their `tracks`."""


def joined_records(parts: Iterable[NDArray[Any]], kind: np.dtype[Any]) -> NDArray[Any]:
    """As bytes, since NumPy would copy them field by field."""
    pieces = [np.ascontiguousarray(part, kind).view(np.uint8) for part in parts]
    return np.concatenate([np.empty(0, np.uint8), *pieces]).view(kind)


def joined_points(batches: Iterable[Points]) -> Points:
    points, tracks = zip((np.empty(0, POINT), np.empty((0, 2), np.uint32)), *batches, strict=True)
    return joined_records(points, POINT), np.concatenate(tracks)


def camera_type(name: str, place: str) -> type[Camera]:
    if name not in MODELS:
        raise FormatError(
            f"{place}: the camera model {name} is not supported; these are: {', '.join(MODELS)}."
        )
    return MODELS[name]


def poses_of(motions: Sequence[Motion]) -> SE3:
    numbers = np.reshape(motions, (-1, 7))
    return SE3.from_xyz_wxyz(np.hstack([numbers[:, 4:], numbers[:, :4]])).inverse()


def motions_of(poses: SE3) -> Floats:
    return np.roll(poses.inverse().to_xyz_wxyz(), 4, axis=-1)
