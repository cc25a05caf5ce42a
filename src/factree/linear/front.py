"""A frontal matrix and its dense kernels, on storage that the caller owns.

A front is the lower triangle of a symmetric matrix. Its rows are its pivots, padded to a multiple
of LANES, then its separator, then the right-hand sides. It is stored in *strips* of LANES rows,
each column after column, so that products stream through memory with no packing. The pivots'
columns form the *panel*, which becomes the factor L. The rest is the *update* for the parent.
"""

from typing import Any, NamedTuple

from factree.linear import tiles
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANE_BITS, LANES
from factree.runtime.kernel import inline, subroutine

TILE_SIZE = LANES * LANES
STRIPS_AT_ONCE = 3  # three tiles fill the vector registers


class Front(NamedTuple):
    pivot_count: int
    row_count: int  # below the pivots
    first_pivot: int  # the index of its first unknown
    panel: int  # offsets into the storage
    update: int


class Pivoting(NamedTuple):
    """For each unknown: what is added to its pivot, and the least pivot that counts."""

    shifts: Floats
    floors: Floats


@inline
def strips(rows: int) -> int:
    return (rows + LANES - 1) >> LANE_BITS


@inline
def unpadded(pivot_count: int, row: int) -> int:
    """A row's number if the pivots were not padded to whole strips."""
    padding = strips(pivot_count) * LANES - pivot_count
    return row if row < pivot_count else row - padding


@inline
def triangle_size(strip_count: int) -> int:
    return ((strip_count * (strip_count + 1)) >> 1) * TILE_SIZE


@inline
def panel_offset(pivot_count: int, strip: int) -> int:
    """Where a strip starts in the panel. Past the last strip, that is the panel's size."""
    full = min(strip, pivot_count >> LANE_BITS)
    return triangle_size(full) + (strip - full) * pivot_count * LANES


@inline
def panel_strip(front: Front, strip: int) -> int:
    return front.panel + panel_offset(front.pivot_count, strip)


@inline
def update_strip(front: Front, strip: int) -> int:
    """Where a strip of the update would start if it also had the padded pivots' columns."""
    pivot_strips = strips(front.pivot_count)
    return front.update + triangle_size(strip - pivot_strips) - pivot_strips * TILE_SIZE


@inline
def row_start(front: Front, row: int, column: int) -> int:
    """Entry (row, column) is LANES * column past this, as are its neighbours in the row."""
    strip = row >> LANE_BITS
    start = panel_strip(front, strip) if column < front.pivot_count else update_strip(front, strip)
    return start + (row & (LANES - 1))


@inline
def clear(storage: Floats, front: Front, first: int, end: int, keep_panel: bool = False) -> None:
    """Zero the strips from `first` to `end`."""
    for at in range(
        panel_strip(front, end if keep_panel else first), panel_strip(front, end), LANES
    ):
        tiles.store_vector(tiles.zero_vector(), storage, at)
    pivot_strips = strips(front.pivot_count)
    begin = front.update + triangle_size(max(first - pivot_strips, 0))
    for at in range(begin, front.update + triangle_size(max(end - pivot_strips, 0)), TILE_SIZE):
        tiles.store_tile(tiles.zero_tile(), storage, at)


@inline
def add_update(
    storage: Floats, front: Front, first: int, end: int, child: Front, targets: Indices, start: int
) -> None:
    """Add a child's update to the strips from `first` to `end`.

    The child's row i is the front's row targets[start + i]. The rows that one strip of the child
    sends to one strip of the front move together, by a permutation of lanes.
    """
    selector = 0
    for row in range(child.row_count):
        target = targets[start + row]
        strip = target >> LANE_BITS
        lane = row & (LANES - 1)
        selector |= (lane + 1) << (8 * (target & (LANES - 1)))
        more = (row + 1 < child.row_count) & (lane + 1 < LANES)
        if more & (targets[start + row + 1] >> LANE_BITS == strip):
            continue
        if first <= strip < end:
            source = child.update + triangle_size(row >> LANE_BITS)
            panel = panel_strip(front, strip)
            update = update_strip(front, strip)
            for column in range(row + 1):
                there = targets[start + column]
                base = panel if there < front.pivot_count else update
                tiles.add_permuted(storage, base + there * LANES, source + column * LANES, selector)
        selector = 0


@inline
def add_shuffled_update(
    storage: Floats, front: Front, first: int, end: int, child: Front, targets: Indices
) -> None:
    """`add_update` for a child whose rows come in another order in the front."""
    for row in range(child.row_count):
        source = child.update + triangle_size(row >> LANE_BITS) + (row & (LANES - 1))
        for column in range(row + 1):
            lower = max(targets[row], targets[column])
            left = min(targets[row], targets[column])
            if first <= lower >> LANE_BITS < end:
                place = row_start(front, lower, left) + left * LANES
                storage[place] += storage[source + column * LANES]


@inline
def last_row(front: Front) -> int:
    """Where the last right-hand side starts in the panel."""
    return row_start(front, strips(front.pivot_count) * LANES + front.row_count - 1, 0)


@inline
def _tile_at(front: Front, strip: int, block: int) -> int:
    column = block * LANES
    return row_start(front, strip * LANES, column) + column * LANES


@inline
def _finish_tile(storage: Floats, front: Front, tile: Any, strip: int, block: int) -> None:
    at = _tile_at(front, strip, block)
    columns = front.pivot_count - block * LANES
    if columns > 0:
        tiles.store_solved(tile, storage, at, columns, _tile_at(front, block, block))
    else:
        tiles.store_tile(tile, storage, at)


@subroutine
def _eliminate_three_tiles(storage: Floats, front: Front, strip: int, block: int) -> None:
    upper = tiles.load_tile(storage, _tile_at(front, strip, block))
    middle = tiles.load_tile(storage, _tile_at(front, strip + 1, block))
    lower = tiles.load_tile(storage, _tile_at(front, strip + 2, block))
    upper_row = panel_strip(front, strip)
    middle_row = panel_strip(front, strip + 1)
    lower_row = panel_strip(front, strip + 2)
    column_row = panel_strip(front, block)
    for k in range(0, min(front.pivot_count, block * LANES) * LANES, LANES):
        upper = tiles.subtract_outer(upper, storage, upper_row + k, column_row + k)
        middle = tiles.subtract_outer(middle, storage, middle_row + k, column_row + k)
        lower = tiles.subtract_outer(lower, storage, lower_row + k, column_row + k)
    _finish_tile(storage, front, upper, strip, block)
    _finish_tile(storage, front, middle, strip + 1, block)
    _finish_tile(storage, front, lower, strip + 2, block)


@inline
def _eliminate_tile(
    storage: Floats, front: Front, pivoting: Pivoting, strip: int, block: int
) -> None:
    at = _tile_at(front, strip, block)
    columns = front.pivot_count - block * LANES
    tile = tiles.load_tile(storage, at)
    row = panel_strip(front, strip)
    column_row = panel_strip(front, block)
    for k in range(0, min(front.pivot_count, block * LANES) * LANES, LANES):
        tile = tiles.subtract_outer(tile, storage, row + k, column_row + k)
    if strip == block and columns > 0:
        pivot = front.first_pivot + block * LANES
        tiles.store_factorized(tile, storage, at, columns, pivoting.shifts, pivoting.floors, pivot)
    else:
        _finish_tile(storage, front, tile, strip, block)


@subroutine
def eliminate(
    storage: Floats, front: Front, pivoting: Pivoting, first: int, end: int, blocks: tuple[int, int]
) -> None:
    """Factorise the strips from `first` to `end`, within a range of blocks of LANES columns.

    Each tile is finished in one visit, from the finished tiles to its left and those of its
    column's own strip: C = (C - L[rows] L[columns]') L[columns, columns]^-T.
    """
    for group in range(first, end, STRIPS_AT_ONCE):
        alone = blocks[0]
        if group + STRIPS_AT_ONCE <= end:
            alone = max(alone, min(blocks[1], group))
            for block in range(blocks[0], alone):
                _eliminate_three_tiles(storage, front, group, block)
        for strip in range(group, min(group + STRIPS_AT_ONCE, end)):
            for block in range(alone, min(blocks[1], strip + 1)):
                _eliminate_tile(storage, front, pivoting, strip, block)


@inline
def substitute_back(
    storage: Floats, front: Front, unknowns: Indices, start: int, x: Floats, work: Floats
) -> None:
    """Start `work` with -L11^-T L21' x[rows], where row i is the unknown unknowns[start + i].

    A right-hand side is a row like any other, so giving its unknown the value 1 selects it. The
    list of unknowns is padded to whole strips with one whose value is 0.
    """
    pivot_strips = strips(front.pivot_count)
    end = pivot_strips + strips(front.row_count)
    for strip in range(pivot_strips, end):
        known = tiles.gather_vector(x, unknowns, start + (strip - pivot_strips) * LANES)
        tiles.store_vector(known, work, strip * LANES)
    for block in range(pivot_strips - 1, -1, -1):
        sums = tiles.zero_tile()
        for strip in range(block + 1, end):
            at = panel_strip(front, strip) + block * TILE_SIZE
            sums = tiles.add_scaled_rows(sums, storage, at, tiles.load_vector(work, strip * LANES))
        first = block * LANES
        diagonal = _tile_at(front, block, block)
        solved = tiles.solve_transposed(
            tiles.column_sums(sums), storage, diagonal, front.pivot_count - first
        )
        tiles.store_vector(solved, work, first)


@inline
def substitute_forward(
    storage: Floats, front: Front, unknowns: Indices, start: int, y: Floats, work: Floats
) -> None:
    """Solve L11 y[pivots] = y[pivots], and subtract L21 y[pivots] from y[rows]."""
    pivot_count = front.pivot_count
    pivot_strips = strips(front.pivot_count)
    for strip in range(pivot_strips + strips(front.row_count)):
        row = panel_strip(front, strip)
        first = strip * LANES
        total = tiles.zero_vector()
        for k in range(min(pivot_count, first)):
            total = tiles.add_multiple(total, storage, row + k * LANES, y[front.first_pivot + k])
        tiles.store_vector(total, work, 0)
        if strip >= pivot_strips:
            for lane in range(LANES):
                y[unknowns[start + first - pivot_strips * LANES + lane]] -= work[lane]
            continue
        for lane in range(min(LANES, pivot_count - first)):
            value = y[front.first_pivot + first + lane] - work[lane]
            for k in range(first, first + lane):
                value -= storage[row + k * LANES + lane] * y[front.first_pivot + k]
            y[front.first_pivot + first + lane] = (
                value * storage[row + (first + lane) * LANES + lane]
            )
