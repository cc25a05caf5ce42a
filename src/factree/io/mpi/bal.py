"""BAL files, whose text the ranks parse and format side by side."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.machines import RankProcesses
from factree.backends.mpi.part import ids_of
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import Route, dealt, even_cuts, route_in_order
from factree.core.graph import Graph
from factree.core.problem import Batch, Family, Problem
from factree.core.variables import MOST_VARIABLES
from factree.errors import FormatError
from factree.factors.projection import bal_projection
from factree.io import bal, scene
from factree.io.bundle import CAMERA, POINT, Bundle
from factree.io.mpi.joining import write_joined
from factree.io.text.plain import read_numbers


def _pieces(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> Iterator[bal.Piece]:
    """This rank's pieces of the file, of which the first is empty in case it gets no other."""
    yield bal.Piece(read_numbers(path, []), range(0))
    line = 1
    position = 0
    earlier = np.empty(0)
    for text in dealt(ranks, chunks):
        lines = ranks.gather(text.count(b"\n"))
        numbers = read_numbers(path, [text], line + sum(lines[: ranks.rank]))
        line += sum(lines)
        ends = ranks.gather((len(numbers.values), numbers.values[-bal.LONGEST_RECORD :]))
        for rank, (length, last) in enumerate(ends):
            if rank == ranks.rank and length:
                extended = numbers._replace(
                    values=np.append(earlier, numbers.values),
                    line_ends=numbers.line_ends + len(earlier),
                )
                yield bal.Piece(extended, range(position, position + length))
            position += length
            earlier = np.append(earlier, last)[-bal.LONGEST_RECORD :]


def _as_array(values: range) -> NDArray[np.int64]:
    return np.arange(values.start, values.stop, values.step)


def _read_columns(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> dict[str, NDArray[Any]]:
    """The records that end in this rank's pieces, copied so that the pieces can be freed."""
    first = list(itertools.islice(chunks, 1))
    header = bal.Header(0, 0, 0)
    if ranks.rank == 0:
        header = bal.Header.of(read_numbers(path, first), ranks.size * MOST_VARIABLES)
    header = ranks.from_rank(0, header)
    index_type = np.int32 if max(header.cameras, header.points) < 2**31 else np.int64
    pieces = _pieces(ranks, path, itertools.chain(first, chunks))
    parts = defaultdict[str, list[NDArray[Any]]](list)
    for records in bal.parse(path, header, pieces, RankProcesses(ranks)):
        parts["camera_ids"].append(_as_array(records.camera_ids))
        parts["cameras"].append(records.bundle.cameras.copy())
        parts["point_ids"].append(_as_array(records.point_ids))
        parts["points"].append(records.bundle.points.copy())
        parts["observers"].append(records.bundle.camera_rows.astype(index_type))
        parts["observed"].append(records.bundle.point_rows.astype(index_type))
        parts["pixels"].append(records.bundle.pixels.copy())
        parts["lines"].append(records.numbers.line_of(_as_array(records.observation_starts)))
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}


def read_bal_part(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> Graph:
    """All the cameras, and a range of the points with their observations."""
    columns = _read_columns(ranks, path, chunks)
    cuts = even_cuts(ranks, columns["observed"])

    def send(point_ids: str, key: str, *others: str) -> list[NDArray[Any]]:
        """Move columns to the ranks that own their points, and sort them there by `key`."""
        route = Route(ranks, cuts.searchsorted(columns[point_ids]))
        order = np.argsort(keys := route.send(columns.pop(key)), kind="stable")
        return [keys[order], *(route.send(columns.pop(name)).take(order, 0) for name in others)]

    camera_ids = np.concatenate(ranks.gather(columns["camera_ids"]))
    cameras = np.concatenate(ranks.gather(columns["cameras"]))[np.argsort(camera_ids)]
    ids, points = send("point_ids", "point_ids", "points")
    lines, observers, point_rows, pixels = send(
        "observed", "lines", "observers", "observed", "pixels"
    )
    point_rows -= ids[0] if len(ids) else 0
    bundle = Bundle(cameras, points, observers, point_rows, pixels)
    return bundle.graph(ids, RankProcesses(ranks), (path, lines))


class _Numbering:
    """Numbers a family's variables on all the ranks from 0, by their ids."""

    def __init__(self, ranks: Ranks, problem: Problem, family: Family | None, size: int) -> None:
        route = route_in_order(ranks, ids_of(family))
        ids, firsts, groups = np.unique(route.send(ids_of(family)), True, True)
        values = family.rows_in(problem.values) if family else np.empty((0, size))
        self.values = route.send(values)[firsts]
        """Of this rank's range of the numbers."""
        counts = ranks.gather(len(ids))
        first = sum(counts[: ranks.rank])
        self.count = sum(counts)
        self.numbers = route.reply(first + groups)
        """By row of the family on this rank."""
        self.changes_ids = bool((ids != np.arange(first, first + len(ids), dtype=np.uint64)).any())


def _families(ranks: Ranks, problem: Problem) -> list[Family | None]:
    """Those of the cameras and of the points, which a rank with no factors cannot tell itself."""
    batches = scene.checked_projections(problem, "BAL")[0] if problem.batches else []
    for batch in batches:
        if batch.form.residual.kind is not bal_projection:
            raise FormatError(
                f"On MPI, only ft.bal_projection is written as BAL, not the {batch.describe(0)}."
            )
    own = {tuple(family.table.family.name for family, _ in batch.variables) for batch in batches}
    if len(names := own.union(*ranks.gather(own))) != 1:
        raise FormatError("BAL holds observations of one family of points by one of cameras.")
    return [problem.families.get(name) for name in names.pop()]


def _observations(ranks: Ranks, batches: list[Batch], numberings: list[_Numbering]) -> list[Any]:
    """Indices and pixels: a range of the file's lines if they were read, or else this rank's."""
    indices = np.empty((0, 2), np.intp)
    pixels = np.empty((0, 2))
    if batches:
        rows = [np.concatenate([b.variables[slot][1] for b in batches]) for slot in (0, 1)]
        indices = np.column_stack([n.numbers[r] for n, r in zip(numberings, rows, strict=True)])
        pixels = scene.pixels_of(batches)
    if ranks.total(any(batch.group.key.origin is None for batch in batches)):
        return [indices, pixels]
    lines = np.concatenate([np.empty(0, np.int64), *(b.lines for b in batches)])
    route = route_in_order(ranks, lines)
    order = np.argsort(route.send(lines), kind="stable")
    return [route.send(column).take(order, axis=0) for column in (indices, pixels)]


def write_bal_parts(ranks: Ranks, path: Path, problem: Problem) -> list[str]:
    camera_family, point_family = _families(ranks, problem)
    cameras = _Numbering(ranks, problem, camera_family, CAMERA.space.size)
    points = _Numbering(ranks, problem, point_family, POINT.space.size)
    indices, pixels = _observations(ranks, problem.batches, [cameras, points])
    header = bal.Header(cameras.count, points.count, int(ranks.total(len(pixels))))
    sections = bal.section_texts(
        Bundle(cameras.values, points.values, indices[:, 0], indices[:, 1], pixels)
    )
    pieces = ((k, text) for k, texts in enumerate(sections) for text in texts)
    write_joined(ranks, path, [header.text()], pieces)
    notes = [scene.IDS_LOST] * (cameras.changes_ids or points.changes_ids)
    return notes + scene.fixes_lost(problem)
