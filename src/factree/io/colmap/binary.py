"""COLMAP's .bin files, which are little-endian with no padding."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.io.colmap.model import (
    FEATURE,
    MODEL_NAMES,
    POINT,
    CameraEntry,
    Frame,
    Image,
    Model,
    Rig,
    Sensor,
    camera_type,
)

T = TypeVar("T")

_TRACK_ENTRY = 8  # bytes


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.path, self.data, self.at = path, path.read_bytes(), 0

    def skip(self, size: int) -> int:
        """Returns where the bytes start."""
        if size > len(self.data) - self.at:
            raise FormatError(
                f"{self.path}: {size:,} bytes are needed at byte {self.at:,}, but it has "
                f"{len(self.data):,} in all. Is the file cut short?"
            )
        self.at += size
        return self.at - size

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.data, self.skip(struct.calcsize("<" + layout)))

    def entries(self, read: Callable[["_Cursor"], T]) -> list[T]:
        """The whole file: a count, and that many entries."""
        (count,) = self.take("Q")
        if count > len(self.data) // 8:
            raise FormatError(
                f"{self.path}: its header promises {count:,} entries in {len(self.data):,} bytes. "
                "Is the file cut short, or not COLMAP's?"
            )
        found = [read(self) for _ in range(count)]
        if self.at < len(self.data):
            raise FormatError(
                f"{self.path}: more follows its {count:,} entries, at byte {self.at:,}."
            )
        return found


def _camera(cursor: _Cursor) -> CameraEntry:
    label, number, width, height = cursor.take("IiQQ")
    name = MODEL_NAMES[number] if 0 <= number < len(MODEL_NAMES) else f"number {number}"
    kind = camera_type(name, f"{cursor.path}: camera {label}")
    return CameraEntry(label, name, cursor.take(f"{kind.size}d"), width, height)


def _image(cursor: _Cursor) -> Image:
    label, *motion, camera_id = cursor.take("I7dI")
    end = cursor.data.find(b"\0", cursor.at) % (len(cursor.data) + 1)
    name = cursor.data[cursor.skip(end + 1 - cursor.at) : end]
    (count,) = cursor.take("Q")
    start = cursor.skip(count * FEATURE.itemsize)
    return Image(label, motion, camera_id, name, np.frombuffer(cursor.data, FEATURE, count, start))


def _point(cursor: _Cursor) -> int:
    start = cursor.skip(POINT.itemsize)
    cursor.skip(_TRACK_ENTRY * int.from_bytes(cursor.data[cursor.at - 8 : cursor.at], "little"))
    return start


def _in_points(lengths: NDArray[Any]) -> NDArray[np.bool_]:
    """Which bytes after the header are of the points themselves, and not of their tracks."""
    sizes = np.column_stack([np.full(len(lengths), POINT.itemsize), _TRACK_ENTRY * lengths])
    return np.tile([True, False], len(lengths)).repeat(sizes.ravel())


def _points(path: Path) -> tuple[NDArray[Any], NDArray[np.uint32]]:
    cursor = _Cursor(path)
    starts = np.array([*cursor.entries(_point), len(cursor.data)])
    in_points = _in_points((np.diff(starts) - POINT.itemsize) // _TRACK_ENTRY)
    body = np.frombuffer(cursor.data, np.uint8)[8:]
    return body[in_points].view(POINT), body[~in_points].view("<u4").reshape(-1, 2)


def _rig(cursor: _Cursor) -> Rig:
    (label, count), sensors = cursor.take("II"), []
    for index in range(count):
        kind, sensor = cursor.take("iI")
        sensors.append(
            Sensor(kind, sensor, cursor.take("7d") if index and cursor.take("?")[0] else None)
        )
    return Rig(label, sensors)


def _frame(cursor: _Cursor) -> Frame:
    label, rig_id, *motion, count = cursor.take("II7dI")
    return Frame(label, rig_id, motion, [cursor.take("iIQ") for _ in range(count)])


def read_binary(folder: Path) -> Model:
    cameras = _Cursor(folder / "cameras.bin").entries(_camera)
    images = _Cursor(folder / "images.bin").entries(_image)
    model = Model(cameras, images, *_points(folder / "points3D.bin"))
    if not any((folder / name).exists() for name in ("rigs.bin", "frames.bin")):
        return model
    rigs = _Cursor(folder / "rigs.bin").entries(_rig)
    return model._replace(rigs=rigs, frames=_Cursor(folder / "frames.bin").entries(_frame))


def _counted(entries: list[T], write: Callable[[T], bytes]) -> Iterator[bytes]:
    yield struct.pack("<Q", len(entries))
    yield from map(write, entries)


def _camera_bytes(entry: CameraEntry) -> bytes:
    label, name, params, *size = entry
    return struct.pack(f"<IiQQ{len(params)}d", label, MODEL_NAMES.index(name), *size, *params)


def _image_bytes(image: Image) -> bytes:
    start = struct.pack("<I7dI", image.id, *image.motion, image.camera_id)
    return start + image.name + struct.pack("<xQ", len(image.features)) + image.features.tobytes()


def _point_bytes(model: Model) -> Iterator[bytes]:
    in_points = _in_points(model.points["length"].astype(np.int64))
    body = np.empty(len(in_points), np.uint8)
    body[in_points] = np.frombuffer(model.points.tobytes(), np.uint8)
    body[~in_points] = np.frombuffer(model.tracks.astype("<u4").tobytes(), np.uint8)
    yield struct.pack("<Q", len(model.points))
    yield body.tobytes()


def _rig_bytes(rig: Rig) -> bytes:
    parts = [struct.pack("<II", rig.id, len(rig.sensors))]
    for index, (kind, label, motion) in enumerate(rig.sensors):
        parts.append(struct.pack("<iI", kind, label))
        if index:
            parts.append(b"\0" if motion is None else struct.pack("<?7d", True, *motion))
    return b"".join(parts)


def _frame_bytes(frame: Frame) -> bytes:
    start = struct.pack("<II7dI", frame.id, frame.rig_id, *frame.motion, len(frame.data))
    return start + b"".join(struct.pack("<iIQ", *datum) for datum in frame.data)


def binary_files(model: Model) -> dict[str, Iterator[bytes]]:
    files = {
        "cameras.bin": _counted(model.cameras, _camera_bytes),
        "images.bin": _counted(model.images, _image_bytes),
        "points3D.bin": _point_bytes(model),
    }
    if model.rigs is not None and model.frames is not None:
        files["rigs.bin"] = _counted(model.rigs, _rig_bytes)
        files["frames.bin"] = _counted(model.frames, _frame_bytes)
    return files
