"""Bundler's version 0.3 files, whose cameras are BAL's with a rotation matrix."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.file_source import FileSource, own_source
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.variables import MOST_VARIABLES
from factree.errors import FactreeError, FormatError
from factree.geometry.rotation import SO3
from factree.io.bundle import Bundle
from factree.io.options import ReadOptions
from factree.io.streams import replacing
from factree.io.text.plain import (
    Numbers,
    joined_rows,
    lines_of,
    ranks_within,
    read_numbers,
    rows_as_text,
)
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import Floats
from factree.symbolic.ranges import spans_of

_CAMERA_SIZE = 15
_POINT_SIZE = 7
_VIEW_SIZE = 4


class Source(NamedTuple):
    """What a graph keeps of its file besides its variables and factors."""

    colours: NDArray[Any]  # by point
    keys: NDArray[Any]  # by observation: its index among its image's features
    format: str = "bundler"
    shares: list[int] | None = None  # of one rank: its count of points from each piece of the file

    def extras(self) -> list[str]:
        return ["Bundler's colours and keys are not carried."]


class Piece(NamedTuple):
    """Some points of a file, and their views."""

    ids: NDArray[Any]
    points: Floats
    colours: NDArray[Any]
    lengths: NDArray[Any]
    observers: NDArray[Any]  # by view
    keys: NDArray[Any]
    pixels: Floats


def _extended(numbers: Numbers, at: int, rest: Iterator[bytes]) -> Numbers | None:
    """The numbers from `at` on and then some of the rest, or None at the end of the file."""
    path, values, ends, first_line = numbers
    # More chunks after a long remainder, so that copying it again takes linear time in all.
    if not (chunks := list(itertools.islice(rest, 1 + ((len(values) - at) >> 17)))):
        return None
    more = read_numbers(path, chunks, first_line + len(ends))
    past = ends.searchsorted(at)
    ends = np.append(ends[past:], more.line_ends + len(values)) - at
    return Numbers(path, np.append(values[at:], more.values), ends, first_line + int(past))


def _point_starts(numbers: Numbers, at: int, most: int) -> tuple[NDArray[np.intp], int]:
    """Of the points that are whole, and where they end."""
    values = numbers.values
    starts = list[int]()
    while len(starts) < most and at + _POINT_SIZE <= len(values):
        views = values[at + _POINT_SIZE - 1]
        if views < 0 or views != int(views):
            raise numbers.error(at + _POINT_SIZE - 1, f"{views:g} is no count of views.")
        if (end := at + _POINT_SIZE + _VIEW_SIZE * int(views)) > len(values):
            break
        starts.append(at)
        at = end
    return np.array(starts, np.intp), at


def _cameras(numbers: Numbers, count: int) -> Floats:
    """One that was not reconstructed is all zeros, here as in the file."""
    rows = numbers.values[2 : 2 + _CAMERA_SIZE * count].reshape(count, _CAMERA_SIZE)
    matrices = np.where(rows[:, 3:12].any(axis=1, keepdims=True), rows[:, 3:12], np.eye(3).ravel())
    rotation_vectors = np.empty((count, 3))
    for index, matrix in enumerate(matrices.reshape(-1, 3, 3)):
        try:
            rotation_vectors[index] = SO3.from_matrix(matrix).log()
        except FactreeError as error:
            raise numbers.error(5 + _CAMERA_SIZE * index, f"camera {index}: {error}") from None
    return np.hstack([rotation_vectors, rows[:, 12:], rows[:, :3]])


def _piece(numbers: Numbers, starts: NDArray[np.intp], first_id: int, cameras: Floats) -> Piece:
    values = numbers.values
    firsts = starts[:, np.newaxis]
    lengths = values[starts + _POINT_SIZE - 1].astype(np.intp)
    views = spans_of(starts + _POINT_SIZE, lengths, _VIEW_SIZE)
    observers = numbers.integers(views, len(cameras), "the index of a camera")
    if (lost := cameras[observers, 6] == 0).any():
        complaint = f"camera {observers[lost][0]} sees a point, but was not reconstructed."
        raise numbers.error(views[lost][0], complaint)
    return Piece(
        first_id + np.arange(len(starts)),
        values[firsts + np.arange(3)],
        numbers.integers((firsts + np.arange(3, 6)).ravel(), 256, "a colour").reshape(-1, 3),
        lengths,
        observers,
        numbers.integers(views + 1, 2**31, "a key", -1),
        values[views[:, np.newaxis] + [2, 3]],
    )


def read_pieces(path: Path, chunks: Iterable[bytes]) -> Iterator[Any]:
    """The cameras, and then at least one `Piece`."""
    rest = iter(chunks)
    head = next(rest, b"")
    if re.match(rb"\s*# Bundle file v(?!0\.3\s)", head):
        raise FormatError(f"{path}:1: of Bundler's formats, only v0.3 is read.")
    numbers = read_numbers(path, [head])
    while len(numbers.values) < 2 and (longer := _extended(numbers, 0, rest)):
        numbers = longer
    camera_count, count = numbers.leading_counts(2, MOST_VARIABLES)
    at = 2 + _CAMERA_SIZE * camera_count
    done = 0
    while len(numbers.values) < at:
        if (longer := _extended(numbers, 0, rest)) is None:
            complaint = f"the header promises {camera_count:,} cameras. Is the file cut short?"
            raise numbers.error(at, complaint)
        numbers = longer
    yield (cameras := _cameras(numbers, camera_count))
    while True:
        starts, at = _point_starts(numbers, at, count - done)
        if done + len(starts) == count and at < len(numbers.values):
            raise numbers.error(at, f"more follows the {count:,} points that the header promises.")
        yield _piece(numbers, starts, done, cameras)
        done += len(starts)
        if (longer := _extended(numbers, at, rest)) is None:
            break
        numbers = longer
        at = 0
    if done < count:
        complaint = f"it ends in point {done:,} of the {count:,} that its header promises."
        raise numbers.error(len(numbers.values), f"{complaint} Is the file cut short?")


def graph_of(
    path: Path,
    cameras: Floats,
    pieces: Iterable[Piece],
    processes: Processes = ALONE,
    shares: list[int] | None = None,
) -> Graph:
    ids, points, colours, lengths, observers, keys, pixels = map(
        np.concatenate, zip(*pieces, strict=True)
    )
    if processes.total(len(observers)) == 0:
        raise FormatError(f"{path}: it holds no observation.")
    bundle = Bundle(cameras, points, observers, np.arange(len(points)).repeat(lengths), pixels)
    graph = bundle.graph(ids, processes)
    graph.source = Source(colours, keys, shares=shares)
    return graph


def read_bundler(path: Path, chunks: Iterable[bytes], _: ReadOptions) -> Graph:
    pieces = read_pieces(path, chunks)
    return graph_of(path, next(pieces), pieces)


def head_text(cameras: Floats, point_count: int) -> Iterator[bytes]:
    matrices = SO3.exp(cameras[:, :3]).to_matrix().reshape(-1, 9)
    matrices = matrices * cameras.any(axis=1, keepdims=True)
    yield f"# Bundle file v0.3\n{len(cameras)} {point_count}\n".encode()
    yield from lines_of(np.hstack([cameras[:, 6:], matrices, cameras[:, 3:6]]).reshape(-1, 3))


def _source_for(problem: Problem, bundle: Bundle, read: Source | None, notes: list[str]) -> Source:
    """The colours and keys that were read, as far as they still apply, less any removed ones."""
    batch, *others = problem.batches
    count = len(bundle.points)
    if read is None or len(read.colours) != count:
        notes.append("Bundler's colours and keys are made up.")
        return Source(np.zeros((count, 3), int), ranks_within(bundle.camera_rows))
    if others or batch.group.count != len(read.keys):
        notes.append("Bundler's keys are made up.")
        return Source(read.colours, ranks_within(bundle.camera_rows))
    return Source(read.colours, read.keys[batch.rows_in_group])


def point_texts(bundle: Bundle, source: Source) -> Iterator[bytes]:
    """One for each point."""
    _, points, camera_rows, point_rows, pixels = bundle
    order = np.argsort(point_rows, kind="stable")
    views = joined_rows(np.column_stack([camera_rows, source.keys])[order], pixels[order])
    lengths = np.bincount(point_rows, minlength=len(points))
    entries = rows_as_text(points), rows_as_text(source.colours), lengths, lengths.cumsum()
    for place, colour, length, end in zip(*entries, strict=True):
        track = b" ".join([b"%d" % length, *views[end - length : end]])
        yield b"%s\n%s\n%s\n" % (place, colour, track)


def write_bundler(path: Path, problem: Problem, source: FileSource | None) -> list[str]:
    from factree.io import scene  # which takes long to import, and reading does not need

    notes: list[str] = []
    own = own_source(source, Source, notes)
    bundle = scene.bundle_of(problem, "Bundler", notes)
    own = _source_for(problem, bundle, own, notes)
    with replacing(path) as stream:
        stream.writelines(head_text(bundle.cameras, len(bundle.points)))
        stream.writelines(point_texts(bundle, own))
    return notes + scene.fixes_lost(problem) + scene.weights_lost(problem)
