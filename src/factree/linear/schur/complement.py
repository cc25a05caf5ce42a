"""The Schur complement of the points in the system [U W; W' V], whose V is block diagonal.

With N = -V^-1, it is S = U + W N W'. The kernels here supply the second term: its product with a
vector, or its diagonal blocks. Points are shared out in *spans* that depend only on the
problem. Each span sums into storage of its own, and those are added in order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import tiles, vectors
from factree.linear.schur import rows
from factree.linear.schur.processes import Processes
from factree.linear.schur.tracks import Tracks, running_total
from factree.linear.vectors import aligned_zeros
from factree.runtime import thread_pool
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.memory import prefetch
from factree.runtime.spans import wide

NO_NUMBERS = np.empty(0)
_STREAM_AHEAD = 512  # numbers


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
    tracks = points.tracks
    sums = tiles.zero_tile()
    for edge in range(tracks.start[point], tracks.start[point + 1]):
        at, size = couplings_of(tracks, edge)
        first = tracks.first_padded[tracks.variables[edge]]
        for lane in range(0, size, LANES):
            block = rows.load_rows(tracks.axes, points.couplings, at + lane, size)
            sums = rows.add_scaled(sums, block, tiles.load_vector(x, first + lane))
    return sums


@inline
def couplings_of(tracks: Tracks, edge: int) -> tuple[int, int]:
    """Where they start, and how many columns they have."""
    column = wide(tracks.columns[edge])
    return column * len(tracks.axes), tracks.columns[edge + 1] - column


@inline
def add_weighted_rows(points: Points, edge: int, weights: Any, total: Floats, start: int) -> None:
    """Add an edge's W times a vector, whose entries each fill a vector of `weights`."""
    axes = points.tracks.axes
    (at, size) = couplings_of(points.tracks, edge)
    for lane in range(0, size, LANES):
        block = rows.load_rows(axes, points.couplings, at + lane, size)
        rows.add_combination(axes, total, start + lane, block, weights)


@kernel
def _sweep(
    worker: thread_pool.Worker,
    points: Points,
    x: Floats,
    gradient: Floats,
    steps: Floats,
    sums: Floats,
) -> None:
    """steps = N (gradient + W' x) and sums = W steps. An empty array is left out."""
    tracks = points.tracks
    count = len(points.spans) - 1
    axes = tracks.axes
    length = len(sums) // count
    task = thread_pool.first_task(worker)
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
                ahead = couplings_of(tracks, edge)[0] + _STREAM_AHEAD
                prefetch(points.couplings, ahead)
                prefetch(points.couplings, ahead + 16)
                first = task * length + tracks.first_padded[tracks.variables[edge]]
                add_weighted_rows(points, edge, step, sums, first)
        task = thread_pool.next_task(worker)
    thread_pool.join(worker, count)


@inline
def weighted_columns(points: Points, point: int, edge: int, lane: int) -> Any:
    """LANES columns of an edge's N W'."""
    axes = points.tracks.axes
    (at, size) = couplings_of(points.tracks, edge)
    block = rows.load_rows(axes, points.couplings, at + lane, size)
    return rows.multiply(axes, points.inverses, point * len(axes) * len(axes), block)


@inline
def add_product(points: Points, edge: int, weighted: Any, total: Floats, start: int) -> None:
    """Add an edge's W times `weighted`, a vector for each of its unknowns."""
    at, size = couplings_of(points.tracks, edge)
    rows.add_outer(points.tracks.axes, total, start, weighted, points.couplings, at, size)


@kernel
def _sum_diagonal_blocks(
    worker: thread_pool.Worker, points: Points, starts: Indices, sums: Floats
) -> None:
    tracks = points.tracks
    count = len(points.spans) - 1
    length = len(sums) // count
    task = thread_pool.first_task(worker)
    while task < count:
        clear(sums, task * length, (task + 1) * length)
        for point in range(points.spans[task], points.spans[task + 1]):
            for edge in range(tracks.start[point], tracks.start[point + 1]):
                size = couplings_of(tracks, edge)[1]
                first = task * length + starts[tracks.variables[edge]]
                for lane in range(0, size, LANES):
                    weighted = weighted_columns(points, point, edge, lane)
                    add_product(points, edge, weighted, sums, first + lane * size)
        task = thread_pool.next_task(worker)
    thread_pool.join(worker, count)


class Complement:
    """W N W', for whatever `points` holds when it is asked for, in all the processes."""

    def __init__(self, points: Points, threads: int, processes: Processes) -> None:
        self.processes = processes
        self.points = points
        self.threads = min(threads, len(points.spans) - 1)
        tracks = points.tracks
        self.sizes = np.diff(tracks.first_unknown)
        padding = tracks.first_padded - tracks.first_unknown
        self.places = np.arange(tracks.first_unknown[-1]) + padding[:-1].repeat(self.sizes)
        """Of each kept unknown, in a vector whose variables are padded."""
        self._padded = aligned_zeros(tracks.first_padded[-1])
        self._sums = aligned_zeros(len(points.spans) - 1, len(self._padded))

    def _sweep(self, points: Points, x: Floats, gradient: Floats, steps: Floats) -> None:
        if len(x):
            self._padded[self.places] = x
        sums = NO_NUMBERS if len(steps) else self._sums.ravel()
        padded = self._padded if len(x) else NO_NUMBERS
        thread_pool.run(_sweep, points, padded, gradient, steps, sums, threads=self.threads)

    def spread(self, x: Floats = NO_NUMBERS, gradient: Floats = NO_NUMBERS) -> Floats:
        """W N (gradient + W' x)"""
        self._sweep(self.points, x, gradient, NO_NUMBERS)
        total = vectors.sum_of_rows(self._sums, self.threads)
        return self.processes.add_up(total.take(self.places))

    def substitute_back(self, x: Floats, gradient: Floats, steps: Floats) -> None:
        """steps = N (gradient + W' x)"""
        if len(steps):
            self._sweep(self.points, x, gradient, steps)

    def collect(self, x: Floats) -> Floats:
        """W' x"""
        size = len(self.points.tracks.axes)
        count = self.points.spans[-1]
        identities = np.tile(np.eye(size).ravel(), count)
        product = np.empty(size * count)
        self._sweep(self.points._replace(inverses=identities), x, NO_NUMBERS, product)
        return product

    def block_starts(self) -> Indices:
        """Where `diagonal_blocks` puts each block: in strips of LANES rows, column by column."""
        return running_total(np.diff(self.points.tracks.first_padded) * self.sizes)

    def diagonal_blocks(self) -> Floats:
        starts = self.block_starts()
        sums = aligned_zeros(len(self._sums), starts[-1])
        thread_pool.run(
            _sum_diagonal_blocks, self.points, starts, sums.ravel(), threads=self.threads
        )
        return self.processes.add_up(vectors.sum_of_rows(sums, self.threads))
