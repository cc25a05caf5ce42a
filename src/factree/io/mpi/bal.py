"""BAL files, whose text the ranks parse and format side by side."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.machines import RankProcesses
from factree.backends.mpi.part import ids_of
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import Route, dealt, even_cuts, route_in_order
from factree.core.factor import Origin
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.problem import Batch, Family, Problem
from factree.core.variables import MOST_VARIABLES
from factree.errors import FormatError
from factree.factors.projection import bal_projection
from factree.io import bal, scene
from factree.io.bal import CAMERA, POINT
from factree.io.mpi.joining import write_joined
from factree.io.text.plain import Numbers, lines_of, read_numbers
from factree.runtime.arrays import Floats

_WIDEST_RECORD = 9


def _pieces(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> Iterator[tuple[Numbers, range]]:
    """This rank's pieces, with their places among the file's numbers.

    Each has some earlier numbers in front, so that the records that end in it are whole.
    """
    line = 1
    count = 0
    tail = np.empty(0)
    for text in dealt(ranks, chunks):
        lines = ranks.gather(text.count(b"\n"))
        numbers = read_numbers(path, [text], line + sum(lines[: ranks.rank]))
        line += sum(lines)
        ends = ranks.gather((len(numbers.values), numbers.values[-_WIDEST_RECORD:]))
        for rank, (length, last) in enumerate(ends):
            if rank == ranks.rank and length:
                values = np.append(tail, numbers.values)
                line_ends = numbers.line_ends + len(tail)
                yield (
                    numbers._replace(values=values, line_ends=line_ends),
                    range(count, count + length),
                )
            count = count + length
            tail = np.append(tail, last)[-_WIDEST_RECORD:]


class _Records:
    """Those that end in this rank's pieces, as lists of arrays by the name of the column."""

    def __init__(self, counts: list[int]) -> None:
        self._counts = counts
        self.found = 0
        self.last_line = 0
        self.fault: FormatError | None = None
        self._columns: dict[str, list[NDArray[Any]]] = {}

    def _keep(self, **columns: NDArray[Any]) -> None:
        for name, column in columns.items():
            self._columns.setdefault(name, []).append(column)

    def column(self, name: str) -> NDArray[Any]:
        if len(pieces := self._columns[name]) > 1:
            pieces[:] = [np.concatenate(pieces)]
        return pieces[0]

    def pop(self, name: str) -> NDArray[Any]:
        column = self.column(name)
        del self._columns[name]
        return column

    def add(self, numbers: Numbers, places: range) -> None:
        (cameras, points, count) = self._counts
        offset = places.stop - len(numbers.values)
        self.found += len(places)
        if places and places.start <= (needed := bal.promised_numbers(*self._counts)):
            self.last_line = int(numbers.line_of(min(needed, places.stop - 1) - offset))

        def section(start: int, length: int, width: int) -> tuple[NDArray[Any], int, Floats]:
            first, end = (
                min(max(at - start, 0) // width, length) for at in (places.start, places.stop)
            )
            at = start + first * width - offset
            rows = numbers.values[at : at + (end - first) * width].reshape(-1, width)
            return np.arange(first, end), at, rows

        ids, _, rows = section(3 + 4 * count, cameras, 9)
        self._keep(camera_ids=ids, cameras=rows.copy())
        ids, _, rows = section(3 + 4 * count + 9 * cameras, points, 3)
        self._keep(point_ids=ids, points=rows.copy())
        _, at, rows = section(3, count, 4)
        end = at + rows.size

        def indices(column: int, bound: int, what: str) -> NDArray[Any]:
            found = numbers.integers(slice(at + column, end, 4), bound, f"the index of {what}")
            return found.astype(np.int32) if bound < 2**31 else found

        try:
            self._keep(
                observers=indices(0, cameras, "a camera"),
                observed=indices(1, points, "a point"),
                pixels=rows[:, 2:].copy(),
                lines=numbers.line_of(np.arange(at, end, 4)),
            )
        except FormatError as error:  # a wrong length, which shows last, would explain it
            self.fault = self.fault or error


def _read_records(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> _Records:
    first = list(itertools.islice(chunks, 1))
    counts = []
    if ranks.rank == 0:
        counts = bal.header(read_numbers(path, first), 3, ranks.size * MOST_VARIABLES)
    records = _Records(counts := ranks.from_rank(0, counts))
    records.add(read_numbers(path, []), range(0))  # a rank may get no piece
    for piece in _pieces(ranks, path, itertools.chain(first, chunks)):
        records.add(*piece)
    found, lines = zip(*ranks.gather((records.found, records.last_line)), strict=True)
    bal.check_length(path, counts, sum(found), max(lines))
    if records.fault:
        raise records.fault
    return records


def _in_order(route: Route, records: _Records, key: str, *others: str) -> list[NDArray[Any]]:
    """Some columns after their journey, sorted by the first."""
    order = np.argsort(keys := route.send(records.pop(key)), kind="stable")
    return [keys[order], *(route.send(records.pop(name)).take(order, axis=0) for name in others)]


def read_bal_part(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> Graph:
    """All the cameras, and a range of the points with their observations."""
    records = _read_records(ranks, path, chunks)
    graph = Graph()
    ids, cameras = (np.concatenate(ranks.gather(records.pop(n))) for n in ("camera_ids", "cameras"))
    graph.set(CAMERA[0 : len(ids)], cameras[np.argsort(ids)])
    cuts = even_cuts(ranks, records.column("observed"))

    def by_point(name: str) -> Route:
        return Route(ranks, cuts.searchsorted(records.column(name)))

    ids, points = _in_order(by_point("point_ids"), records, "point_ids", "points")
    graph.set(POINT[ids], points)
    lines, observers, observed, pixels = _in_order(
        by_point("observed"), records, "lines", "observers", "observed", "pixels"
    )
    graph.notes += bal.sparse_sightings(
        observers, len(cameras), observed - ids[:1].sum(), len(ids), RankProcesses(ranks)
    )
    factors = bal_projection(CAMERA[observers], POINT[observed], pixels, noise=Noise.sigma(1.0))
    factors.origin = Origin(str(path), bal_projection.name)
    factors.columns.append(lines[:, np.newaxis])
    graph.add(factors)
    return graph


class _Numbering:
    """Numbers a family's variables on all the ranks from 0, by their ids."""

    def __init__(self, ranks: Ranks, problem: Problem, family: Family | None, size: int) -> None:
        route = route_in_order(ranks, ids_of(family))
        ids, firsts, groups = np.unique(route.send(ids_of(family)), True, True)
        self.values = route.send(family.rows_in(problem.values) if family else np.empty((0, size)))[
            firsts
        ]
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
    lines = np.concatenate([np.empty(0, np.int64), *(b.columns[-1][:, 0] for b in batches)])
    route = route_in_order(ranks, lines)
    order = np.argsort(route.send(lines), kind="stable")
    return [route.send(column).take(order, axis=0) for column in (indices, pixels)]


def write_bal_parts(ranks: Ranks, path: Path, problem: Problem) -> list[str]:
    camera_family, point_family = _families(ranks, problem)
    cameras = _Numbering(ranks, problem, camera_family, 9)
    points = _Numbering(ranks, problem, point_family, 3)
    indices, pixels = _observations(ranks, problem.batches, [cameras, points])
    header = f"{cameras.count} {points.count} {int(ranks.total(len(pixels)))}\n"
    sections = [
        lines_of(indices, pixels),
        *(lines_of(n.values.reshape(-1, 1)) for n in (cameras, points)),
    ]
    pieces = ((k, text) for k, texts in enumerate(sections) for text in texts)
    write_joined(ranks, path, [header.encode()], pieces)
    notes = [scene.IDS_LOST] * (cameras.changes_ids or points.changes_ids)
    return notes + [scene.FIXED_LOST] * bool(problem.pinned().any())
