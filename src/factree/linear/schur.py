"""The Schur complement of the points in the system [U W; W' V], whose V is block diagonal.

With N = -V^-1, it is S = U + W N W'. The kernels here supply the second term: its product with a
vector, its diagonal blocks, or all of it. Points are shared out in *spans* that depend only on the
problem. Each span sums into storage of its own, and those are added in order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.elimination.graph import Indices
from factree.jit import team
from factree.jit.host import LANES
from factree.jit.kernel import inline, kernel
from factree.jit.spans import spans, wide
from factree.linear import rows, tiles
from factree.linear.cholesky import Cholesky
from factree.linear.front import Floats, row_start, strips
from factree.linear.plan import Plan, front_of
from factree.linear.tracks import Sightings, Tracks, running_total, sightings_of

NO_NUMBERS = np.empty(0)
_LOOK_AHEAD = 6  # sightings
_STREAM_AHEAD = 512  # numbers


def aligned_zeros(*shape: int) -> Floats:
    """Zeros that start on a cache line."""
    count = int(np.prod(shape))
    memory = np.zeros(count + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + count].reshape(shape)


class Points(NamedTuple):
    tracks: Tracks
    spans: Indices  # the first point of each, and one more
    couplings: NDArray[Any]  # W'
    inverses: Floats  # N


@inline
def clear(numbers: Floats, begin: int, end: int) -> None:
    for at in range(begin, end):
        numbers[at] = 0.0


@inline
def _gather(points: Points, point: int, x: Floats) -> Any:
    """W' x for one point, with its lanes still to be summed."""
    tracks, sums = points.tracks, tiles.zero_tile()
    for edge in range(tracks.start[point], tracks.start[point + 1]):
        at, size = _couplings_of(tracks, edge)
        first = tracks.first_padded[tracks.variables[edge]]
        for lane in range(0, size, LANES):
            block = rows.load_rows(tracks.axes, points.couplings, at + lane, size)
            sums = rows.add_scaled(sums, block, tiles.load_vector(x, first + lane))
    return sums


@inline
def _couplings_of(tracks: Tracks, edge: int) -> tuple[int, int]:
    """Where they start, and how many columns they have."""
    column = wide(tracks.columns[edge])
    return column * len(tracks.axes), tracks.columns[edge + 1] - column


@kernel
def _sweep(
    crew: team.Crew, points: Points, x: Floats, gradient: Floats, steps: Floats, sums: Floats
) -> None:
    """steps = N (gradient + W' x) and sums = W steps. An empty array is left out."""
    crew, points, x, gradient, steps, sums = spans((crew, points, x, gradient, steps, sums))
    tracks, count = points.tracks, len(points.spans) - 1
    axes, length = tracks.axes, len(sums) // count
    task = team.first_task(crew)
    while task < count:
        clear(sums, task * length, (task + 1) * length)
        for point in range(points.spans[task], points.spans[task + 1]):
            step = tiles.zero_tile()
            if len(gradient):
                step = rows.splat_column(axes, gradient, point * len(axes), 1)
            if len(x):
                step = rows.add_totals(step, _gather(points, point, x))
            step = rows.multiply(axes, points.inverses, point * len(axes) * len(axes), step)
            if len(steps):
                rows.store_column(axes, steps, point * len(axes), step)
            for edge in range(tracks.start[point], tracks.start[point + 1] if length else 0):
                at, size = _couplings_of(tracks, edge)
                first = task * length + tracks.first_padded[tracks.variables[edge]]
                for lane in range(0, size, LANES):
                    rows.prefetch(points.couplings, at + _STREAM_AHEAD + 2 * lane)
                    block = rows.load_rows(axes, points.couplings, at + lane, size)
                    rows.add_combination(axes, sums, first + lane, block, step)
        task = team.next_task(crew)
    team.leave(crew, count)


@inline
def _weighted(points: Points, point: int, edge: int, lane: int) -> Any:
    """LANES columns of an edge's N W'."""
    axes, (at, size) = points.tracks.axes, _couplings_of(points.tracks, edge)
    block = rows.load_rows(axes, points.couplings, at + lane, size)
    return rows.multiply(axes, points.inverses, point * len(axes) * len(axes), block)


@inline
def _add_product(points: Points, edge: int, weighted: Any, total: Floats, start: int) -> None:
    """Add an edge's W times `weighted`, a vector for each of its unknowns."""
    axes, (at, size) = points.tracks.axes, _couplings_of(points.tracks, edge)
    for k in range(size):
        column = rows.splat_column(axes, points.couplings, at + k, size)
        rows.add_combination(axes, total, start + k * LANES, weighted, column)


@kernel
def _sum_diagonal_blocks(crew: team.Crew, points: Points, starts: Indices, sums: Floats) -> None:
    crew, points, starts, sums = spans((crew, points, starts, sums))
    tracks, count = points.tracks, len(points.spans) - 1
    length = len(sums) // count
    task = team.first_task(crew)
    while task < count:
        clear(sums, task * length, (task + 1) * length)
        for point in range(points.spans[task], points.spans[task + 1]):
            for edge in range(tracks.start[point], tracks.start[point + 1]):
                size = _couplings_of(tracks, edge)[1]
                first = task * length + starts[tracks.variables[edge]]
                for lane in range(0, size, LANES):
                    weighted = _weighted(points, point, edge, lane)
                    _add_product(points, edge, weighted, sums, first + lane * size)
        task = team.next_task(crew)
    team.leave(crew, count)


@inline
def _sum_columns(
    points: Points, sightings: Sightings, variable: int, work: Floats, at: int
) -> None:
    """A variable's columns of W N W', from its diagonal block down, in strips of LANES columns."""
    tracks, end = points.tracks, sightings.edges.start[variable + 1]
    height = tracks.first_unknown[len(tracks.first_unknown) - 1]
    for sighting in range(sightings.edges.start[variable], end):
        ahead = min(sighting + _LOOK_AHEAD, end - 1)
        coming = _couplings_of(tracks, sightings.edges.items[ahead])[0]
        for line in range(8):
            rows.prefetch(points.couplings, coming + 8 * line)
        rows.prefetch(points.inverses, sightings.points[ahead] * len(tracks.axes) ** 2)
        rows.prefetch(tracks.columns, sightings.edges.items[min(ahead + _LOOK_AHEAD, end - 1)])
        edge, point = sightings.edges.items[sighting], sightings.points[sighting]
        for lane in range(0, _couplings_of(tracks, edge)[1], LANES):
            weighted, strip = _weighted(points, point, edge, lane), at + lane * height
            for other in range(edge, tracks.start[point + 1]):
                first = tracks.first_unknown[tracks.variables[other]]
                _add_product(points, other, weighted, work, strip + first * LANES)


@inline
def _move_columns(
    plan: Plan, entry: Any, storage: Floats, first: int, count: int, work: Floats, at: int
) -> None:
    """Move a strip of `count` columns from unknown `first` on into their front, and clear it."""
    front = front_of(entry)
    column = first - front.first_pivot
    for place in range(column, front.pivot_count + front.row_count - 1):
        row, unknown = place, front.first_pivot + place
        if place >= front.pivot_count:
            row += strips(front.pivot_count) * LANES - front.pivot_count
            unknown = plan.row_unknowns[entry.first_row + place - front.pivot_count]
        target = row_start(front, row, 0) + column * LANES
        for k in range(min(count, place - column + 1)):
            storage[target + k * LANES] = work[at + unknown * LANES + k]
        tiles.store_vector(tiles.zero_vector(), work, at + unknown * LANES)


@kernel
def _load_panels(
    crew: team.Crew,
    points: Points,
    sightings: Sightings,
    plan: Plan,
    owners: Indices,
    storage: Floats,
    work: Floats,
    room: int,
) -> None:
    """A task is a variable's columns. `owners` has its front, and `work` room for each thread."""
    crew, points, sightings, plan = spans((crew, points, sightings, plan))
    owners, storage, work = spans((owners, storage, work))
    firsts, at = points.tracks.first_unknown, team.take_seat(crew) * room
    height, variable = firsts[len(owners)], team.first_task(crew)
    while variable < len(owners):
        _sum_columns(points, sightings, variable, work, at)
        first, size = firsts[variable], firsts[variable + 1] - firsts[variable]
        for lane in range(0, size, LANES):
            entry, strip = plan.fronts[owners[variable]], at + lane * height
            _move_columns(plan, entry, storage, first + lane, min(LANES, size - lane), work, strip)
            clear(work, strip + first * LANES, strip + (first + lane) * LANES)
        variable = team.next_task(crew)
    team.leave(crew, len(owners))


class Complement:
    """W N W', for whatever `points` holds when it is asked for."""

    def __init__(self, points: Points, threads: int) -> None:
        self.points, self.threads = points, min(threads, len(points.spans) - 1)
        tracks = points.tracks
        self.sizes, padding = (
            np.diff(tracks.first_unknown),
            tracks.first_padded - tracks.first_unknown,
        )
        self._places = np.arange(tracks.first_unknown[-1]) + padding[:-1].repeat(self.sizes)
        self._padded = aligned_zeros(tracks.first_padded[-1])
        self._sums = aligned_zeros(len(points.spans) - 1, len(self._padded))

    def _sweep(self, points: Points, x: Floats, gradient: Floats, steps: Floats) -> None:
        if len(x):
            self._padded[self._places] = x
        sums = NO_NUMBERS if len(steps) else self._sums.ravel()
        padded = self._padded if len(x) else NO_NUMBERS
        team.run(_sweep, points, padded, gradient, steps, sums, threads=self.threads)

    def spread(self, x: Floats = NO_NUMBERS, gradient: Floats = NO_NUMBERS) -> Floats:
        """W N (gradient + W' x)"""
        self._sweep(self.points, x, gradient, NO_NUMBERS)
        total: Floats = self._sums.sum(axis=0).take(self._places)
        return total

    def substitute_back(self, x: Floats, gradient: Floats, steps: Floats) -> None:
        """steps = N (gradient + W' x)"""
        if len(steps):
            self._sweep(self.points, x, gradient, steps)

    def collect(self, x: Floats) -> Floats:
        """W' x"""
        size, count = len(self.points.tracks.axes), self.points.spans[-1]
        identities, product = np.tile(np.eye(size).ravel(), count), np.empty(size * count)
        self._sweep(self.points._replace(inverses=identities), x, NO_NUMBERS, product)
        return product

    def block_starts(self) -> Indices:
        """Where `diagonal_blocks` puts each block: in strips of LANES rows, column by column."""
        return running_total(np.diff(self.points.tracks.first_padded) * self.sizes)

    def diagonal_blocks(self) -> Floats:
        starts = self.block_starts()
        sums = aligned_zeros(len(self._sums), starts[-1])
        team.run(_sum_diagonal_blocks, self.points, starts, sums.ravel(), threads=self.threads)
        total: Floats = sums.sum(axis=0)
        return total


class PanelLoader:
    """Puts W N W' into the fronts of a factorisation whose order is that of the tracks."""

    def __init__(self, complement: Complement, cholesky: Cholesky) -> None:
        self._complement, self._cholesky = complement, cholesky
        tracks, fronts = complement.points.tracks, cholesky.symbolic.layout.plan.fronts
        self._sightings = sightings_of(tracks)
        owners = fronts["first_pivot"].searchsorted(tracks.first_unknown[:-1], side="right") - 1
        self._owners = owners.astype(np.int32)
        room = int(np.diff(tracks.first_padded).max()) * int(tracks.first_unknown[-1])
        self._work = aligned_zeros(complement.threads, room)

    def load(self) -> None:
        layout, storage = self._cholesky.symbolic.layout, self._cholesky.storage
        storage[: layout.panel_size] = 0
        team.run(
            _load_panels,
            self._complement.points,
            self._sightings,
            layout.plan,
            self._owners,
            storage,
            self._work.ravel(),
            self._work.shape[1],
            threads=self._complement.threads,
        )
