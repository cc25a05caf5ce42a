"""Forms the points' part of the Schur complement, W N W', in the fronts of a factorisation.

A task is one variable's columns, from its diagonal block down. It sums them in *strips* of LANES
columns, which have a vector for each row, so no two tasks write to one place. A *lone* column
past the last whole strip, like the ninth of a BAL camera, is instead one padded vector.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import tiles
from factree.linear.cholesky import Cholesky
from factree.linear.front import row_start, strips
from factree.linear.plan import Plan, front_of
from factree.linear.schur import rows
from factree.linear.schur.complement import (
    Complement,
    Points,
    add_product,
    add_weighted_rows,
    clear,
    couplings_of,
    weighted_columns,
)
from factree.linear.schur.tracks import Sightings, sightings_of
from factree.linear.vectors import aligned_zeros
from factree.runtime import thread_pool
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.memory import prefetch

_LOOK_AHEAD = 6  # sightings


class _Panels(NamedTuple):
    plan: Plan
    owners: Indices  # by variable: its front
    places: NDArray[np.intp]  # by unknown: its place in a padded vector
    storage: Floats
    work: Floats  # zeros, with `room` of them for each thread
    room: int


@inline
def _columns_in_strips(size: int) -> int:
    return size - (size > LANES and size & (LANES - 1) == 1)


@inline
def _fetch_ahead(points: Points, sightings: Sightings, sighting: int, end: int) -> None:
    tracks = points.tracks
    ahead = min(sighting + _LOOK_AHEAD, end - 1)
    coming = couplings_of(tracks, sightings.edges.items[ahead])[0]
    for line in range(8):
        prefetch(points.couplings, coming + 8 * line)
    prefetch(points.inverses, sightings.points[ahead] * len(tracks.axes) ** 2)
    prefetch(tracks.columns, sightings.edges.items[min(ahead + _LOOK_AHEAD, end - 1)])


@inline
def _sum_columns(
    points: Points, sightings: Sightings, variable: int, work: Floats, at: int
) -> None:
    tracks = points.tracks
    axes = points.tracks.axes
    end = sightings.edges.start[variable + 1]
    height = tracks.first_unknown[len(tracks.first_unknown) - 1]
    size = tracks.first_unknown[variable + 1] - tracks.first_unknown[variable]
    wide = _columns_in_strips(size)
    for sighting in range(sightings.edges.start[variable], end):
        _fetch_ahead(points, sightings, sighting, end)
        edge = sightings.edges.items[sighting]
        point = sightings.points[sighting]
        lone = rows.splat_column(
            axes, points.couplings, couplings_of(tracks, edge)[0] + size - 1, size
        )
        lone = rows.multiply(axes, points.inverses, point * len(axes) * len(axes), lone)
        for lane in range(0, wide, LANES):
            weighted = weighted_columns(points, point, edge, lane)
            strip = at + lane * height
            for other in range(edge, tracks.start[point + 1]):
                first = tracks.first_unknown[tracks.variables[other]]
                add_product(points, other, weighted, work, strip + first * LANES)
                if lane == 0 and wide < size:
                    padded = at + wide * height + tracks.first_padded[tracks.variables[other]]
                    add_weighted_rows(points, other, lone, work, padded)


@inline
def _row_of(plan: Plan, entry: Any, place: int) -> tuple[int, int]:
    """A front's row, and its unknown, by their place among those that are not padding."""
    below = place - entry.pivot_count
    if below < 0:
        return place, entry.first_pivot + place
    return strips(entry.pivot_count) * LANES + below, plan.row_unknowns[entry.first_row + below]


@inline
def _move_columns(
    panels: _Panels, entry: Any, first: int, count: int, at: int, is_lone: bool
) -> None:
    """Move `count` columns, from that of unknown `first` on, into their front, and clear them."""
    front = front_of(entry)
    work = panels.work
    column = first - front.first_pivot
    end = front.pivot_count + front.row_count - 1
    for place in range(column, end):
        row, unknown = _row_of(panels.plan, entry, place)
        source = at + (panels.places[unknown] if is_lone else unknown * LANES)
        target = row_start(front, row, 0) + column * LANES
        for k in range(min(count, place - column + 1)):
            panels.storage[target + k * LANES] = work[source + k]
    for place in range(column, end):
        unknown = _row_of(panels.plan, entry, place)[1]
        source = panels.places[unknown] & -LANES if is_lone else unknown * LANES
        tiles.store_vector(tiles.zero_vector(), work, at + source)


@kernel
def _load(
    worker: thread_pool.Worker, points: Points, sightings: Sightings, panels: _Panels
) -> None:
    firsts = points.tracks.first_unknown
    count = len(panels.owners)
    at = thread_pool.thread_index(worker) * panels.room
    variable = thread_pool.first_task(worker)
    while variable < count:
        _sum_columns(points, sightings, variable, panels.work, at)
        first = firsts[variable]
        size = firsts[variable + 1] - firsts[variable]
        entry = panels.plan.fronts[panels.owners[variable]]
        for lane in range(0, size, LANES):
            strip = at + lane * firsts[count]
            is_lone = lane == _columns_in_strips(size)
            _move_columns(panels, entry, first + lane, min(LANES, size - lane), strip, is_lone)
            above = strip + (panels.places[first] if is_lone else first * LANES)  # the diagonal
            clear(panels.work, above, above + (lane if is_lone else lane * LANES))
        variable = thread_pool.next_task(worker)
    thread_pool.join(worker, count)


class PanelLoader:
    """The factorisation's order must be that of the tracks."""

    def __init__(self, complement: Complement, cholesky: Cholesky) -> None:
        self._complement = complement
        layout = cholesky.symbolic.layout
        tracks = complement.points.tracks
        first_pivots = layout.plan.fronts["first_pivot"]
        self._panel_size = layout.panel_size
        owners = first_pivots.searchsorted(tracks.first_unknown[:-1], side="right") - 1
        room = int(np.diff(tracks.first_padded).max()) * int(tracks.first_unknown[-1])
        work = aligned_zeros(complement.threads * room)
        self._panels = _Panels(
            layout.plan, owners.astype(np.int32), complement.places, cholesky.storage, work, room
        )
        arguments = complement.points, sightings_of(tracks), self._panels
        self._load = functools.partial(
            thread_pool.run, _load, *arguments, threads=complement.threads
        )

    def load(self) -> None:
        self._panels.storage[: self._panel_size] = 0
        self._load()
        self._complement.processes.add_up(self._panels.storage[: self._panel_size])
