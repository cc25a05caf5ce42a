"""COLMAP's .txt files."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from factree.errors import FormatError
from factree.io.colmap.model import (
    FEATURE,
    NO_POINT,
    POINT,
    SENSOR_NAMES,
    CameraEntry,
    Frame,
    Image,
    Model,
    Points,
    Rig,
    Sensor,
    camera_type,
)
from factree.io.streams import text_chunks
from factree.io.text.plain import Numbers, joined_rows, read_numbers, rows_as_text
from factree.symbolic.ranges import spans_of

T = TypeVar("T")

_LONGEST_LINE = 1 << 27  # one holds all of an image's features
_EXACT_IDS = 2**53
_POINT_WORDS = 8


class _Words:
    """The words of one line, taken in turn."""

    def __init__(self, path: Path, number: int, line: bytes) -> None:
        self.place = f"{path}:{number}"
        self.rest = line.strip()

    def word(self, what: str) -> str:
        if not self.rest:
            raise FormatError(f"{self.place}: {what} is missing. Is the file cut short?")
        first, self.rest = (*self.rest.split(None, 1), b"")[:2]
        return first[:400].decode(errors="replace")

    def integer(self, what: str, end: int = 2**32) -> int:
        word = self.word(what)
        if not (word.isdecimal() and int(word) < end):
            raise FormatError(f"{self.place}: {what} must be from 0 to {end - 1:,}, not {word!r}.")
        return int(word)

    def numbers(self, count: int, what: str) -> list[float]:
        found = []
        for word in (self.word(f"one of the {count} numbers of {what}") for _ in range(count)):
            try:
                found.append(float(word))
            except ValueError:
                found.append(math.nan)
            if not math.isfinite(found[-1]):
                raise FormatError(f"{self.place}: {word!r} in {what} is no finite number.")
        return found

    def sensor(self) -> tuple[int, int]:
        if (name := self.word("a sensor's type").upper()) not in SENSOR_NAMES:
            raise FormatError(f"{self.place}: {name!r} is no type of sensor.")
        return SENSOR_NAMES.index(name), self.integer("a sensor's id")


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    chunks = text_chunks(path, _LONGEST_LINE)
    return enumerate((line for chunk in chunks for line in chunk.split(b"\n")[:-1]), 1)


def _has_data(line: bytes) -> bool:
    return line.lstrip()[:1] not in (b"", b"#")


def _entries(path: Path, read: Callable[[_Words], T]) -> list[T]:
    found = []
    for number, line in _lines(path):
        if _has_data(line):
            found.append(read(words := _Words(path, number, line.partition(b"#")[0])))
            if words.rest:
                raise FormatError(
                    f"{words.place}: it has too many values, from {words.word('')!r}."
                )
    return found


def _camera(words: _Words) -> CameraEntry:
    label = words.integer("the camera's id")
    kind = camera_type(words.word("the model").upper(), words.place)
    size = words.integer("the width"), words.integer("the height")
    return CameraEntry(label, kind.model, words.numbers(kind.size, f"a {kind.model} camera"), *size)


def _rig(words: _Words) -> Rig:
    label = words.integer("the rig's id")
    sensors = []
    for index in range(words.integer("the count of sensors")):
        sensor = words.sensor()
        has_motion = index and words.integer("HAS_POSE", 2)
        sensors.append(Sensor(*sensor, words.numbers(7, "the pose") if has_motion else None))
    return Rig(label, sensors)


def _frame(words: _Words) -> Frame:
    label = words.integer("the frame's id")
    rig_id = words.integer("the rig's id")
    motion = words.numbers(7, "the pose")
    count = words.integer("the count of data")
    return Frame(
        label,
        rig_id,
        motion,
        [(*words.sensor(), words.integer("an id", 2**64)) for _ in range(count)],
    )


def read_images(folder: Path) -> Iterator[Image]:
    """Each has two lines, of which the second may be empty."""
    lines = _lines(path := folder / "images.txt")
    for number, line in lines:
        if not _has_data(line):
            continue
        words = _Words(path, number, line)
        label = words.integer("the image's id")
        motion = words.numbers(7, "the pose")
        camera_id = words.integer("the camera's id")
        name = words.rest
        words.word("the image's name")
        rest = (entry for entry in lines if not entry[1].lstrip().startswith(b"#"))
        number, line = next(rest, (number, b""))
        numbers = read_numbers(path, [line + b"\n"], number)
        if len(numbers.values) % 3:
            raise numbers.error(0, "each feature needs X, Y and POINT3D_ID. Is the file cut short?")
        features = np.empty(len(numbers.values) // 3, FEATURE)
        features["pixel"] = numbers.values.reshape(-1, 3)[:, :2]
        features["point"] = numbers.integers(
            slice(2, None, 3), _EXACT_IDS, "a point's id", NO_POINT
        )
        yield Image(label, motion, camera_id, name, features)


def _points(numbers: Numbers) -> Points:
    counts = np.diff(numbers.line_ends, prepend=0)
    starts = (numbers.line_ends - counts)[counts > 0]
    counts = counts[counts > 0] - _POINT_WORDS
    if (wrong := (counts < 0) | (counts % 2 == 1)).any():
        complaint = f"a point needs {_POINT_WORDS} values, then two for each image."
        raise numbers.error(starts[wrong][0], f"{complaint} Is the file cut short?")
    points = np.empty(len(starts), POINT)
    firsts = starts[:, np.newaxis]
    points["id"] = numbers.integers(starts, _EXACT_IDS, "a point's id")
    points["colour"] = numbers.integers(
        (firsts + np.arange(4, 7)).ravel(), 256, "a colour"
    ).reshape(-1, 3)
    points["place"] = numbers.values[firsts + np.arange(1, 4)]
    points["error"] = numbers.values[starts + 7]
    points["length"] = counts // 2
    tracks = numbers.integers(spans_of(starts + _POINT_WORDS, counts), 2**32, "a track's entry")
    return points, tracks.astype(np.uint32).reshape(-1, 2)


def read_points(folder: Path) -> Iterator[Points]:
    path = folder / "points3D.txt"
    line = 1
    for chunk in text_chunks(path, _LONGEST_LINE):
        yield _points(numbers := read_numbers(path, [chunk], line))
        line += len(numbers.line_ends)


def read_cameras(folder: Path) -> list[CameraEntry]:
    return _entries(folder / "cameras.txt", _camera)


def read_rigs(folder: Path) -> tuple[list[Rig] | None, list[Frame] | None]:
    rigs = folder / "rigs.txt"
    frames = folder / "frames.txt"
    if not (rigs.exists() or frames.exists()):
        return None, None
    return _entries(rigs, _rig), _entries(frames, _frame)


def _line(*words: object) -> bytes:
    return " ".join(map(str, words)).encode()


def _file(columns: str, lines: Iterable[bytes]) -> Iterator[bytes]:
    yield f"# {columns}\n".encode()
    yield from (line + b"\n" for line in lines)


def _image_lines(images: list[Image]) -> Iterator[bytes]:
    for label, motion, camera_id, name, features, _ in images:
        if not name.strip() or b"\n" in name or b"\r" in name:
            raise FormatError(f"A text model cannot hold the name of image {label}, {name!r}.")
        yield _line(label, *motion, camera_id, "") + name
        yield b" ".join(joined_rows(features["pixel"], features["point"][:, np.newaxis]))


def _point_lines(model: Model) -> Iterator[bytes]:
    points = model.points
    entries = rows_as_text(model.tracks)
    columns = points["id"][:, np.newaxis], points["place"], points["colour"]
    heads = joined_rows(*columns, np.nan_to_num(points["error"], nan=-1)[:, np.newaxis])
    lengths = points["length"].tolist()
    ends = points["length"].cumsum().tolist()
    for head, length, end in zip(heads, lengths, ends, strict=True):
        yield b" ".join([head, *entries[end - length : end]])


def _rig_line(rig: Rig) -> bytes:
    words: list[object] = [rig.id, len(rig.sensors)]
    for index, (kind, label, motion) in enumerate(rig.sensors):
        words += [SENSOR_NAMES[kind], label]
        if index:
            words += [0] if motion is None else [1, *motion]
    return _line(*words)


def _frame_line(frame: Frame) -> bytes:
    data = (word for kind, *ids in frame.data for word in (SENSOR_NAMES[kind], *ids))
    return _line(frame.id, frame.rig_id, *frame.motion, len(frame.data), *data)


def text_files(model: Model) -> dict[str, Iterator[bytes]]:
    pose = "QW QX QY QZ TX TY TZ"
    cameras = (_line(k, name, *size, *params) for k, name, params, *size in model.cameras)
    files = {
        "cameras.txt": _file("CAMERA_ID MODEL WIDTH HEIGHT PARAMS[]", cameras),
        "images.txt": _file(
            f"IMAGE_ID {pose} CAMERA_ID NAME, then a line of (X Y POINT3D_ID)[]",
            _image_lines(model.images),
        ),
        "points3D.txt": _file(
            "POINT3D_ID X Y Z R G B ERROR (IMAGE_ID POINT2D_IDX)[]", _point_lines(model)
        ),
    }
    if model.rigs is not None and model.frames is not None:
        files["rigs.txt"] = _file(
            f"RIG_ID NUM_SENSORS TYPE ID (TYPE ID HAS_POSE [{pose}])[]", map(_rig_line, model.rigs)
        )
        files["frames.txt"] = _file(
            f"FRAME_ID RIG_ID {pose} NUM_DATA_IDS (TYPE ID DATA_ID)[]",
            map(_frame_line, model.frames),
        )
    return files
