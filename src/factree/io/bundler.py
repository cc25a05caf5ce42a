"""Bundler's version 0.3 files, whose cameras are BAL's with a rotation matrix."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import FactreeError, FormatError
from factree.geometry.rotation import SO3
from factree.io.bal import Bundle, header
from factree.io.plain import (
    Numbers,
    joined_rows,
    lines_of,
    places_in,
    ranks_within,
    read_numbers,
    rows_as_text,
)
from factree.io.streams import replacing
from factree.linear.front import Floats
from factree.model.graph import Graph

_CAMERA_SIZE, _POINT_SIZE, _VIEW_SIZE = 15, 7, 4


class Source(NamedTuple):
    """What a graph keeps of its file besides its variables and factors."""

    colours: NDArray[Any]  # by point
    keys: NDArray[Any]  # by observation: its index among its image's features
    format: str = "bundler"

    def extras(self) -> list[str]:
        return ["Bundler's colours and keys are not carried."]


def _point_starts(numbers: Numbers, at: int, count: int) -> NDArray[np.intp]:
    values, starts = numbers.values, []
    for point in range(count):
        starts.append(at)
        views = values[at + _POINT_SIZE - 1] if at + _POINT_SIZE <= len(values) else len(values)
        if views < 0 or views != int(views):
            raise numbers.error(at + _POINT_SIZE - 1, f"{views:g} is no count of views.")
        at += _POINT_SIZE + _VIEW_SIZE * int(views)
        if at > len(values):
            complaint = f"it ends in point {point:,} of the {count:,} that its header promises."
            raise numbers.error(at, f"{complaint} Is the file cut short?")
    if at < len(values):
        raise numbers.error(at, f"more follows the {count:,} points that the header promises.")
    return np.array(starts, np.intp)


def _cameras(numbers: Numbers, count: int) -> Floats:
    """One that was not reconstructed is all zeros, here as in the file."""
    rows = numbers.values[2 : 2 + _CAMERA_SIZE * count].reshape(count, _CAMERA_SIZE)
    matrices = np.where(rows[:, 3:12].any(axis=1, keepdims=True), rows[:, 3:12], np.eye(3).ravel())
    turns = np.empty((count, 3))
    for index, matrix in enumerate(matrices.reshape(-1, 3, 3)):
        try:
            turns[index] = SO3.from_matrix(matrix).log()
        except FactreeError as error:
            raise numbers.error(5 + _CAMERA_SIZE * index, f"camera {index}: {error}") from None
    return np.hstack([turns, rows[:, 12:], rows[:, :3]])


def read_bundler(path: Path, chunks: Iterable[bytes]) -> Graph:
    numbers = read_numbers(path, chunks)
    (camera_count, point_count), values = header(numbers, 2), numbers.values
    if (end := 2 + _CAMERA_SIZE * camera_count) > len(values):
        complaint = f"the header promises {camera_count:,} cameras. Is the file cut short?"
        raise numbers.error(end, complaint)
    starts, cameras = _point_starts(numbers, end, point_count), _cameras(numbers, camera_count)
    lengths = values[starts + _POINT_SIZE - 1].astype(np.intp)
    views = places_in(starts + _POINT_SIZE, lengths, _VIEW_SIZE)
    if len(views) == 0:
        raise FormatError(f"{path}: it holds no observation.")
    observers = numbers.integers(views, camera_count, "the index of a camera")
    if (lost := cameras[observers, 6] == 0).any():
        complaint = f"camera {observers[lost][0]} sees a point, but was not reconstructed."
        raise numbers.error(views[lost][0], complaint)
    points, pixels = (
        values[starts[:, np.newaxis] + np.arange(3)],
        values[views[:, np.newaxis] + [2, 3]],
    )
    graph = Bundle(
        cameras, points, observers, np.arange(point_count).repeat(lengths), pixels
    ).graph()
    colours = numbers.integers((starts[:, np.newaxis] + [3, 4, 5]).ravel(), 256, "a colour")
    graph.source = Source(colours.reshape(-1, 3), numbers.integers(views + 1, 2**31, "a key", -1))
    return graph


def write_bundler(path: Path, bundle: Bundle, source: Source | None, notes: list[str]) -> None:
    cameras, points, camera_rows, point_rows, pixels = bundle
    if source is None or (len(source.colours), len(source.keys)) != (len(points), len(pixels)):
        notes.append("Bundler's colours and keys are made up.")
        source = Source(np.zeros((len(points), 3), int), ranks_within(camera_rows))
    matrices = SO3.exp(cameras[:, :3]).to_matrix().reshape(-1, 9) * cameras.any(
        axis=1, keepdims=True
    )
    order = np.argsort(point_rows, kind="stable")
    views = joined_rows(np.column_stack([camera_rows, source.keys])[order], pixels[order])
    lengths = np.bincount(point_rows, minlength=len(points))
    entries = rows_as_text(points), rows_as_text(source.colours), lengths, lengths.cumsum()
    with replacing(path) as stream:
        stream.write(f"# Bundle file v0.3\n{len(cameras)} {len(points)}\n".encode())
        stream.writelines(
            lines_of(np.hstack([cameras[:, 6:], matrices, cameras[:, 3:6]]).reshape(-1, 3))
        )
        for place, colour, length, end in zip(*entries, strict=True):
            track = b" ".join([b"%d" % length, *views[end - length : end]])
            stream.write(b"%s\n%s\n%s\n" % (place, colour, track))
