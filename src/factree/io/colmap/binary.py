"""COLMAP's .bin files, which are little-endian with no padding."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from factree.errors import FormatError
from factree.io.colmap.model import (
    FEATURE,
    MODEL_NAMES,
    POINT,
    CameraEntry,
    Frame,
    Image,
    Model,
    Points,
    Rig,
    Sensor,
    camera_type,
)
from factree.io.text.numbers import Bytes
from factree.runtime.kernel import kernel

T = TypeVar("T")

# In bytes.
_POINT_SIZE = 51
_TRACK_ENTRY = 8
_POINTS_AT_ONCE = 1 << 14


class _Cursor:
    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path = path
        self._stream = stream
        self.size = path.stat().st_size
        self.at = 0

    def read(self, size: int) -> bytes:
        if size > self.size - self.at:
            raise FormatError(
                f"{self.path}: {size:,} bytes are needed at byte {self.at:,}, but it has "
                f"{self.size:,} in all. Is the file cut short?"
            )
        self.at += size
        return self._stream.read(size)

    def peek(self, size: int) -> bytes:
        ahead = self._stream.read(size)
        self._stream.seek(self.at)
        return ahead

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.read(struct.calcsize("<" + layout)))


@contextmanager
def _counted_file(path: Path) -> Iterator[tuple[_Cursor, int]]:
    """A file that has a count, and then just that many entries."""
    with path.open("rb") as stream:
        cursor = _Cursor(path, stream)
        (count,) = cursor.take("Q")
        if count > cursor.size // 8:
            raise FormatError(
                f"{path}: its header promises {count:,} entries in {cursor.size:,} bytes. "
                "Is the file cut short, or not COLMAP's?"
            )
        yield cursor, count
    if cursor.at < cursor.size:
        raise FormatError(f"{path}: more follows its {count:,} entries, at byte {cursor.at:,}.")


def _entries(path: Path, read: Callable[[_Cursor], T]) -> Iterator[T]:
    with _counted_file(path) as (cursor, count):
        yield from map(read, itertools.repeat(cursor, count))


def _camera(cursor: _Cursor) -> CameraEntry:
    label, number, width, height = cursor.take("IiQQ")
    name = MODEL_NAMES[number] if 0 <= number < len(MODEL_NAMES) else f"number {number}"
    kind = camera_type(name, f"{cursor.path}: camera {label}")
    return CameraEntry(label, name, cursor.take(f"{kind.size}d"), width, height)


def _image(cursor: _Cursor) -> Image:
    label, *motion, camera_id = cursor.take("I7dI")
    name = b""
    while not name.endswith(b"\0"):
        name += cursor.read(cursor.peek(64 + len(name)).find(0) + 1 or 64 + len(name))
    (count,) = cursor.take("Q")
    features = np.frombuffer(cursor.read(count * FEATURE.itemsize), FEATURE)
    return Image(label, motion, camera_id, name[:-1], features)


def read_images(folder: Path) -> Iterator[Image]:
    return _entries(folder / "images.bin", _image)


def _point(cursor: _Cursor) -> tuple[bytes, bytes]:
    point = cursor.read(POINT.itemsize)
    return point, cursor.read(_TRACK_ENTRY * int.from_bytes(point[-8:], "little"))


@kernel
def _split_points(block: Bytes, most: int, points: Bytes, tracks: Bytes) -> tuple[int, int]:
    """Copy out the whole points in a block. Returns their count, and their tracks' bytes."""
    count = used = at = 0
    while count < most and at + _POINT_SIZE <= len(block):
        length = 0
        for byte in range(1, 9):  # it stops growing once it is too long
            length = min((length << 8) + block[at + _POINT_SIZE - byte], len(block))
        if at + _POINT_SIZE + _TRACK_ENTRY * length > len(block):
            break
        for byte in range(_POINT_SIZE):
            points[count * _POINT_SIZE + byte] = block[at + byte]
        for byte in range(_TRACK_ENTRY * length):
            tracks[used + byte] = block[at + _POINT_SIZE + byte]
        count = count + 1
        used = used + _TRACK_ENTRY * length
        at = count * _POINT_SIZE + used
    return count, used


def _some_points(cursor: _Cursor, most: int) -> tuple[Any, Any]:
    block = np.frombuffer(cursor.peek(2 * _POINT_SIZE * most), np.uint8)
    points = np.empty(len(block), np.uint8)
    tracks = np.empty(len(block), np.uint8)
    count, used = _split_points(block, most, points, tracks)
    if count == 0:  # it is longer than the block, or cut short
        return _point(cursor)
    cursor.read(count * _POINT_SIZE + used)
    return points[: count * _POINT_SIZE], tracks[:used]


def read_points(folder: Path) -> Iterator[Points]:
    with _counted_file(folder / "points3D.bin") as (cursor, left):
        while left:
            points, tracks = _some_points(cursor, min(left, _POINTS_AT_ONCE))
            left -= len(points) // _POINT_SIZE
            yield np.frombuffer(points, POINT), np.frombuffer(tracks, "<u4").reshape(-1, 2)


def _rig(cursor: _Cursor) -> Rig:
    label, count = cursor.take("II")
    sensors = []
    for index in range(count):
        kind, sensor = cursor.take("iI")
        sensors.append(
            Sensor(kind, sensor, cursor.take("7d") if index and cursor.take("?")[0] else None)
        )
    return Rig(label, sensors)


def _frame(cursor: _Cursor) -> Frame:
    label, rig_id, *motion, count = cursor.take("II7dI")
    return Frame(label, rig_id, motion, [cursor.take("iIQ") for _ in range(count)])


def read_cameras(folder: Path) -> list[CameraEntry]:
    return list(_entries(folder / "cameras.bin", _camera))


def read_rigs(folder: Path) -> tuple[list[Rig] | None, list[Frame] | None]:
    rigs = folder / "rigs.bin"
    frames = folder / "frames.bin"
    if not (rigs.exists() or frames.exists()):
        return None, None
    return list(_entries(rigs, _rig)), list(_entries(frames, _frame))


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
    lengths = model.points["length"].astype(np.int64)
    sizes = np.column_stack([np.full(len(lengths), POINT.itemsize), _TRACK_ENTRY * lengths])
    in_points = np.tile([True, False], len(lengths)).repeat(sizes.ravel())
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
