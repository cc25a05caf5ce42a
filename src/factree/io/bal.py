"""The files of Bundle Adjustment in the Large: a header, observations, cameras, points.

Only this module knows that layout. It parses a file in pieces, which the ranks of an MPI solve
divide among themselves; one process takes the whole file as one piece.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from factree.core.file_source import FileSource
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.variables import MOST_VARIABLES
from factree.errors import FormatError
from factree.io.bundle import Bundle
from factree.io.options import ReadOptions
from factree.io.streams import replacing
from factree.io.text.plain import Numbers, lines_of, read_numbers
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import Floats

_HEADER_SIZE = 3
_OBSERVATION_SIZE = 4  # camera, point, x, y
_CAMERA_SIZE = 9
_POINT_SIZE = 3
LONGEST_RECORD = _CAMERA_SIZE


class Header(NamedTuple):
    cameras: int
    points: int
    observations: int

    @classmethod
    def of(cls, numbers: Numbers, most: int = MOST_VARIABLES) -> "Header":
        return cls(*numbers.leading_counts(_HEADER_SIZE, most))

    def text(self) -> bytes:
        return f"{self.cameras} {self.points} {self.observations}\n".encode()

    # Positions among the file's numbers.

    @property
    def cameras_start(self) -> int:
        return _HEADER_SIZE + _OBSERVATION_SIZE * self.observations

    @property
    def points_start(self) -> int:
        return self.cameras_start + _CAMERA_SIZE * self.cameras

    @property
    def end(self) -> int:
        return self.points_start + _POINT_SIZE * self.points


class Piece(NamedTuple):
    """Consecutive numbers of a file. Those before `own` only complete the first record."""

    numbers: Numbers
    own: range  # positions in the file, which end where `numbers` does

    def index_of(self, position: int) -> int:
        return position - self.own.stop + len(self.numbers.values)


class Section(NamedTuple):
    """The records of one kind that end in a piece."""

    ids: range
    span: slice  # of the piece's numbers
    rows: Floats


class Records(NamedTuple):
    """The records that end in a piece. Observations refer to cameras and points by their ids."""

    bundle: Bundle
    camera_ids: range
    point_ids: range
    observation_starts: range  # among the piece's numbers
    numbers: Numbers


def _section(piece: Piece, start: int, count: int, size: int) -> Section:
    first, end = (
        min(max(at - start, 0) // size, count) for at in (piece.own.start, piece.own.stop)
    )
    index = piece.index_of(start + first * size)
    span = slice(index, index + (end - first) * size)
    return Section(range(first, end), span, piece.numbers.values[span].reshape(-1, size))


def _records(header: Header, piece: Piece) -> Records:
    observations = _section(piece, _HEADER_SIZE, header.observations, _OBSERVATION_SIZE)
    cameras = _section(piece, header.cameras_start, header.cameras, _CAMERA_SIZE)
    points = _section(piece, header.points_start, header.points, _POINT_SIZE)
    start = observations.span.start
    stop = observations.span.stop
    integers = piece.numbers.integers
    bundle = Bundle(
        cameras.rows,
        points.rows,
        integers(slice(start, stop, _OBSERVATION_SIZE), header.cameras, "the index of a camera"),
        integers(slice(start + 1, stop, _OBSERVATION_SIZE), header.points, "the index of a point"),
        observations.rows[:, 2:],
    )
    starts = range(start, stop, _OBSERVATION_SIZE)
    return Records(bundle, cameras.ids, points.ids, starts, piece.numbers)


def _check_length(path: Path, header: Header, found: int, line: int) -> None:
    """`line` is where the first number too many is, or else the last number."""
    if found != header.end:
        cause = " Is the file cut short?" if found < header.end else ""
        if found == header.end + 4 - 3 * header.cameras:
            cause = " It is not plain BAL: it has one line of intrinsics and six numbers a camera."
        raise FormatError(
            f"{path}:{line}: the header promises {header.cameras:,} cameras, {header.points:,} "
            f"points and {header.observations:,} observations, which take {header.end:,} numbers; "
            f"the file has {found:,}.{cause}"
        )
    if header.observations == 0:
        raise FormatError(f"{path}: it holds no observation.")


def parse(
    path: Path, header: Header, pieces: Iterable[Piece], processes: Processes = ALONE
) -> Iterator[Records]:
    """The records of this process's pieces. Errors are raised only after the last."""
    found = 0
    last_line = 0
    bad_index = None
    for piece in pieces:
        found += len(piece.own)
        if piece.own and piece.own.start <= header.end:
            last = min(header.end, piece.own.stop - 1)
            last_line = int(piece.numbers.line_of(piece.index_of(last)))
        try:
            yield _records(header, piece)
        except FormatError as error:  # a wrong length, which shows last, would explain it
            bad_index = bad_index or error
    _check_length(path, header, int(processes.total(found)), max(processes.gather(last_line)))
    if bad_index:
        raise bad_index


def read_bal(path: Path, chunks: Iterable[bytes], _: ReadOptions) -> Graph:
    numbers = read_numbers(path, chunks)
    (records,) = parse(path, Header.of(numbers), [Piece(numbers, range(len(numbers.values)))])
    return records.bundle.graph()


def section_texts(bundle: Bundle) -> list[Iterator[bytes]]:
    """The lines of each section after the header."""
    return [
        lines_of(np.column_stack([bundle.camera_rows, bundle.point_rows]), bundle.pixels),
        lines_of(bundle.cameras.reshape(-1, 1)),
        lines_of(bundle.points.reshape(-1, 1)),
    ]


def write_bal(path: Path, problem: Problem, source: FileSource | None) -> list[str]:
    from factree.io import scene  # which takes long to import, and reading does not need

    notes = source.extras() if isinstance(source, FileSource) else []
    bundle = scene.bundle_of(problem, "BAL", notes)
    with replacing(path) as stream:
        stream.write(Header(len(bundle.cameras), len(bundle.points), len(bundle.pixels)).text())
        stream.writelines(itertools.chain(*section_texts(bundle)))
    return notes + scene.fixes_lost(problem) + scene.weights_lost(problem)
