"""Which variables are eliminated first, and which of the others each of them is coupled to.

No factor joins two of the former. They are called *points* whatever they stand for, and the others
*kept* variables. An *edge* joins a point to a kept variable; a point's edges are its *track*.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import LimitError
from factree.runtime.arrays import NONE, Indices
from factree.runtime.host import LANES, LEAST_LANES
from factree.runtime.kernel import kernel
from factree.symbolic.graph import Lists, counts_to_ends, indices, prepend

MOST_POINT_SIZE = LEAST_LANES  # a tile has a vector for each of a point's unknowns
_MOST_COLUMNS = 2**31 - 1


@kernel
def _thin_out(factors: Lists, chosen: NDArray[np.bool_], degrees: Indices) -> None:
    """Of the chosen variables that share a factor, keep the one with the fewest factors."""
    for at in range(len(factors.items)):
        if factors.items[at] != NONE:
            degrees[factors.items[at]] += 1
    for factor in range(len(factors.start) - 1):
        best = NONE
        for at in range(factors.start[factor], factors.start[factor + 1]):
            variable = factors.items[at]
            if variable == NONE or not chosen[variable]:
                continue
            if best == NONE:
                best = variable
            elif degrees[variable] < degrees[best]:
                chosen[best] = False
                best = variable
            else:
                chosen[variable] = False


def commonest_size(sizes: Indices) -> int:
    """Of those that a point can have."""
    counts = [np.count_nonzero(sizes == size) for size in range(1, MOST_POINT_SIZE + 1)]
    return 1 + counts.index(max(counts))


def thin_out(factors: Lists, chosen: NDArray[np.bool_]) -> None:
    """Unmark variables until no two that are chosen share a factor."""
    _thin_out(factors, chosen, np.zeros(len(chosen), np.int32))


class Tracks(NamedTuple):
    """Each track is sorted by variable. An edge's couplings are a row for each of the point's
    unknowns, with a column for each of the variable's; they start at len(axes) * its column."""

    axes: tuple[int, ...]
    start: Indices  # by point: its first edge
    variables: Indices  # by edge
    columns: Indices  # by edge, and one more: the total size of the edges before it
    first_unknown: Indices  # by variable, and one more
    first_padded: Indices  # the same, with each variable padded to whole vectors


def running_total(counts: NDArray[Any]) -> Indices:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


@kernel
def _merge_sightings(
    points: Indices, variables: Indices, order: NDArray[np.intp], tracks: Tracks, targets: Indices
) -> int:
    count = 0
    last_point = NONE
    last_variable = NONE
    column = 0
    for place in range(len(points)):
        at = order[place] if len(order) else place
        point = points[at]
        variable = variables[at]
        if variable == NONE:
            targets[at] = NONE
        elif point == last_point and variable == last_variable:
            targets[at] = 2 * count - 1
        elif point < last_point or (point == last_point and variable < last_variable):
            return NONE
        else:
            tracks.start[point + 1] += 1
            tracks.variables[count] = variable
            tracks.columns[count] = column
            targets[at] = 2 * count
            column += tracks.first_unknown[variable + 1] - tracks.first_unknown[variable]
            count = count + 1
            last_point = point
            last_variable = variable
    tracks.columns[count] = column
    counts_to_ends(tracks.start)
    return count


def find_tracks(
    point_count: int, point_size: int, sizes: Indices, points: Indices, variables: Indices
) -> tuple[Tracks, Indices]:
    """The tracks that hold the given pairs, of which those with the variable NONE are left out.

    Also returns, for each pair, twice its edge, plus one if an earlier pair has that edge too.
    """
    count = len(points)
    if count * max(int(sizes.max(initial=0)), 2) > _MOST_COLUMNS:
        raise LimitError(f"{count:,} observations are too many for 32-bit indices.")
    tracks = Tracks(
        tuple(range(point_size)),
        np.zeros(point_count + 1, np.int32),
        indices(count),
        indices(count + 1),
        running_total(sizes),
        running_total(-(-sizes // LANES) * LANES),
    )
    targets = indices(count)
    edges = _merge_sightings(points, variables, np.empty(0, np.intp), tracks, targets)
    if edges == NONE:  # they were not in order
        tracks.start[:] = 0
        order = np.argsort(points.astype(np.int64) * (len(sizes) + 1) + variables, kind="stable")
        edges = _merge_sightings(points, variables, order, tracks, targets)
    used = tracks._replace(variables=tracks.variables[:edges], columns=tracks.columns[: edges + 1])
    return used, targets


class Sightings(NamedTuple):
    """The edges of each kept variable, and beside them their points."""

    edges: Lists
    points: Indices


@kernel
def _list_sightings(tracks: Tracks, sightings: Sightings, stride: int) -> None:
    for edge in range(len(tracks.variables)):
        if tracks.variables[edge] & (stride - 1) == 0:
            sightings.edges.start[tracks.variables[edge]] += 1
    counts_to_ends(sightings.edges.start)
    for point in range(len(tracks.start) - 2, -1, -1):
        for edge in range(tracks.start[point], tracks.start[point + 1]):
            if tracks.variables[edge] & (stride - 1) == 0:
                prepend(sightings.edges, tracks.variables[edge], edge)
                sightings.points[sightings.edges.start[tracks.variables[edge]]] = point


def sightings_of(tracks: Tracks, stride: int = 1) -> Sightings:
    """Only of the variables whose numbers are multiples of `stride`, a power of two."""
    count = len(tracks.variables)
    sightings = Sightings(
        Lists(np.zeros_like(tracks.first_unknown), indices(count)), indices(count)
    )
    _list_sightings(tracks, sightings, stride)
    return sightings


@kernel
def _list_pairs(tracks: Tracks, sightings: Sightings, last_owner: Indices, pairs: Indices) -> int:
    count = 0
    for variable in range(len(last_owner)):
        for at in range(sightings.edges.start[variable], sightings.edges.start[variable + 1]):
            for edge in range(
                sightings.edges.items[at] + 1, tracks.start[sightings.points[at] + 1]
            ):
                other = tracks.variables[edge]
                if last_owner[other] != variable:
                    if count == len(pairs):
                        return NONE
                    last_owner[other] = variable
                    pairs[count] = variable
                    pairs[count + 1] = other
                    count += 2
    return count


def covisible_pairs(tracks: Tracks, most: int, stride: int = 1) -> Indices | None:
    """A row for each pair of variables that share a point, or None if there are over `most`.

    With a `stride`, only the pairs whose first variable `sightings_of` lists.
    """
    pairs = indices(2 * most)
    last_owner = np.full(len(tracks.first_unknown) - 1, NONE, np.int32)
    count = _list_pairs(tracks, sightings_of(tracks, stride), last_owner, pairs)
    return None if count == NONE else pairs[:count].reshape(-1, 2).copy()
