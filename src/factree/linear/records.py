"""The linear system as the factors give it: one dense record for each factor.

For a factor with Jacobian J and right-hand sides r, the record is the lower triangle of
[J r]' [J r], row after row. Its last rows are therefore the gradients.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import tiles
from factree.linear.front import TILE_SIZE, Front, row_start, strips
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANE_BITS, LANES
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.memory import doubles_at, stack_words
from factree.runtime.spans import wide, window
from factree.symbolic.graph import Lists, indices

_RUN = np.dtype(
    [
        ("first_factor", np.int64),
        ("count", np.int64),
        ("first_record", np.int64),
        ("record_size", np.int64),
        ("first_slot", np.int64),  # in `slot_sizes`
        ("arity", np.int64),  # 0 for factors that take no part in this system
        ("pair_size", np.int64),  # if it joins two variables of one size, that size
        ("height", np.int64),  # of [J r], if that is what its records are; else 0
    ]
)


class RecordShapes(NamedTuple):
    """Consecutive factors whose records have one shape form a run."""

    runs: Annotated[NDArray[Any], _RUN]
    slot_sizes: Indices
    side_count: int  # right-hand sides
    total_size: int

    def matches(self, other: "RecordShapes") -> bool:
        same_runs = self.runs.tobytes() == other.runs.tobytes()
        return same_runs and self.slot_sizes.tobytes() == other.slot_sizes.tobytes()


def record_size(columns: int) -> int:
    return columns * (columns + 1) // 2


def record_shapes(
    runs: list[tuple[int, tuple[int, ...]]], side_count: int = 1, heights: list[int] | None = None
) -> RecordShapes:
    """From each run's count of factors and the sizes of its variables; with `heights`, for QR."""
    table = []
    slot_sizes = list[int]()
    factor = offset = 0
    for (count, sizes), height in zip(runs, heights or [0] * len(runs), strict=True):
        width = sum(sizes) + side_count if sizes else 0
        size = height * width or record_size(width)
        pair_size = sizes[0] if len(sizes) == 2 and sizes[0] == sizes[1] else 0
        table.append((factor, count, offset, size, len(slot_sizes), len(sizes), pair_size, height))
        slot_sizes += sizes
        factor += count
        offset += count * size
    return RecordShapes(np.array(table, _RUN), np.array(slot_sizes, np.int32), side_count, offset)


def run_records(shapes: RecordShapes, records: Floats, run: int) -> Floats:
    """The part of `records` that holds one run, with a row for each factor."""
    _, count, offset, size, *_ = shapes.runs[run].item()
    return records[offset : offset + count * size].reshape(count, size)


@inline
def record_entry(row: int, column: int) -> int:
    return ((row * (row + 1)) >> 1) + column


class Destination(NamedTuple):
    """The strips of a front that are being assembled."""

    storage: Floats
    front: Front
    first: int
    end: int


class _Slot(NamedTuple):
    column: int  # in the record
    row: int  # in the front
    size: int


@inline
def _add_block(to: Destination, records: Floats, record: int, rows: _Slot, columns: _Slot) -> None:
    """Add the block of two slots, of which `rows` is not the earlier one in the front."""
    for i in range(rows.size):
        row = rows.row + i
        if to.first <= row >> LANE_BITS < to.end:
            start = row_start(to.front, row, columns.row) + columns.row * LANES
            if rows.column >= columns.column:
                source = record + record_entry(rows.column + i, columns.column)
                for j in range(i + 1 if rows.column == columns.column else columns.size):
                    to.storage[start + j * LANES] += records[source + j]
            else:
                source = record + record_entry(columns.column, rows.column + i)
                for j in range(columns.size):
                    to.storage[start + j * LANES] += records[source]
                    source += columns.column + j + 1


@inline
def _add_pair(
    to: Destination, records: Floats, record: int, rows: tuple[int, int, int], size: int, sides: int
) -> None:
    """`add_record` for two distinct free variables of one size. Constant sizes unroll it."""
    a, b = _Slot(0, rows[0], size), _Slot(size, rows[1], size)
    side = _Slot(2 * size, rows[2], sides)
    _add_block(to, records, record, a, a)
    _add_block(to, records, record, b, b)
    if a.row < b.row:
        _add_block(to, records, record, b, a)
    else:
        _add_block(to, records, record, a, b)
    _add_block(to, records, record, side, a)
    _add_block(to, records, record, side, b)
    _add_block(to, records, record, side, side)


@subroutine
def _add_any(
    to: Destination,
    records: Floats,
    record: int,
    shapes: RecordShapes,
    run: Any,
    rows: Indices,
    at: int,
) -> None:
    side_row = (strips(to.front.pivot_count) << LANE_BITS) + to.front.row_count - shapes.side_count
    column = 0
    for slot in range(run.arity + 1):
        if slot < run.arity:
            own = _Slot(
                column,
                wide(rows[at + slot]),
                wide(shapes.slot_sizes[run.first_slot + slot]),
            )
        else:
            own = _Slot(column, side_row, shapes.side_count)
            _add_block(to, records, record, own, own)
        column += own.size
        other_column = 0
        for other_slot in range(run.arity):
            size = wide(shapes.slot_sizes[run.first_slot + other_slot])
            other = _Slot(other_column, wide(rows[at + other_slot]), size)
            other_column += size
            if other.row == NONE or other.row > own.row:
                continue
            if other.row < own.row or other_slot == slot:
                _add_block(to, records, record, own, other)
                continue
            for i in range(size):  # one variable in two slots: each adds its half of B + B'
                if to.first <= (own.row + i) >> LANE_BITS < to.end:
                    start = row_start(to.front, own.row + i, own.row) + own.row * LANES
                    for j in range(i + 1):
                        a, b = own.column + i, other.column + j
                        to.storage[start + j * LANES] += records[
                            record + record_entry(max(a, b), min(a, b))
                        ]


@inline
def add_record(
    to: Destination,
    records: Floats,
    record: int,
    shapes: RecordShapes,
    run: Any,
    rows: Indices,
    at: int,
) -> None:
    """Add a record to a front, in which its variables start at rows[at], rows[at + 1] and so on."""
    if run.pair_size and rows[at] != rows[at + 1] and min(rows[at], rows[at + 1]) != NONE:
        sides = shapes.side_count
        side_row = (strips(to.front.pivot_count) << LANE_BITS) + to.front.row_count - sides
        places = wide(rows[at]), wide(rows[at + 1]), side_row
        if run.pair_size == 2 and sides == 1:
            _add_pair(to, records, record, places, 2, 1)
            return
        if run.pair_size == 3 and sides == 1:
            _add_pair(to, records, record, places, 3, 1)
            return
        if run.pair_size == 6 and sides == 1:
            _add_pair(to, records, record, places, 6, 1)
            return
    _add_any(to, records, record, shapes, run, rows, at)


class Records(NamedTuple):
    """Records with the index of the first unknown of each factor's variables (NONE if fixed)."""

    values: Floats
    shapes: RecordShapes
    unknowns: Lists


@inline
def _add_entries(
    total: Floats, at: int, records: Floats, record: int, column: int, row: int, count: int
) -> None:
    """Add a record's entries from `column` on: those of `row`, or with NONE of the diagonal."""
    for k in range(count):
        own_row = column + k if row == NONE else row
        total[at + k] += records[record + record_entry(own_row, column + k)]


@kernel
def sum_rows(records: Records, diagonal: bool, total: Floats, first: int) -> None:
    """Sum the records' diagonals, or else their last right-hand sides, into `total`.

    That holds as many unknowns as it has room for, from `first` on.
    """
    shapes = records.shapes
    values = records.values
    for unknown in range(len(total)):
        total[unknown] = 0.0
    for index in range(len(shapes.runs)):
        run = shapes.runs[index]
        first_slot = records.unknowns.start[run.first_factor]
        columns = shapes.side_count
        for slot in range(run.arity):
            columns += shapes.slot_sizes[run.first_slot + slot]
        row = NONE if diagonal else columns - 1
        for factor in range(run.count if run.arity else 0):
            record = run.first_record + factor * run.record_size
            column = 0
            for slot in range(run.arity):
                unknown = records.unknowns.items[first_slot + factor * run.arity + slot]
                size = shapes.slot_sizes[run.first_slot + slot]
                at = unknown - first
                skipped = max(-at, 0)
                count = min(size, len(total) - at) - skipped if unknown != NONE else 0
                if count == 3:  # a constant count unrolls it
                    _add_entries(total, at + skipped, values, record, column + skipped, row, 3)
                else:
                    _add_entries(total, at + skipped, values, record, column + skipped, row, count)
                column += size


@kernel
def add_product(records: Records, x: Floats, total: Floats, local: Indices) -> None:
    """total += H x. `local` has room for the widest factor's unknowns."""
    shapes = records.shapes
    for index in range(len(shapes.runs)):
        run = shapes.runs[index]
        first_slot = records.unknowns.start[run.first_factor]
        for factor in range(run.count):
            at = run.first_record + factor * run.record_size
            row = 0
            for slot in range(run.arity):
                first = records.unknowns.items[first_slot + factor * run.arity + slot]
                for k in range(shapes.slot_sizes[run.first_slot + slot]):
                    local[row] = NONE if first == NONE else first + k
                    if first != NONE:
                        own = x[first + k]
                        product = records.values[at + row] * own
                        for column in range(row):
                            if local[column] != NONE:
                                product += records.values[at + column] * x[local[column]]
                                total[local[column]] += records.values[at + column] * own
                        total[first + k] += product
                    row += 1
                    at += row


def curvature(records: Records, x: Floats) -> float:
    """x' H x"""
    product = np.zeros(len(x))
    add_product(records, x, product, indices(int(records.shapes.slot_sizes.sum())))
    return dot(x, product)


@inline
def _square_by_tiles(jacobian: Floats, width: int, record: Floats, room: Floats) -> None:
    """The last tiles overlap those before them, so that none reads past a row's end."""
    for end_row in range(LANES, width + LANES, LANES):
        first_row = min(end_row, width) - LANES
        for end_column in range(LANES, end_row + 1, LANES):
            first_column = min(end_column, width) - LANES
            tile = tiles.zero_tile()
            for line in range(0, len(jacobian), width):
                tile = tiles.subtract_outer(tile, jacobian, line + first_column, line + first_row)
            tiles.store_tile(tile, room, 0)
            for row in range(LANES):
                at = record_entry(first_row + row, first_column)
                for column in range(min(LANES, first_row + row + 1 - first_column)):
                    record[at + column] = -room[row * LANES + column]


@inline
def _square_entrywise(jacobian: Floats, height: int, width: int, record: Floats) -> None:
    for row in range(width):
        for column in range(row + 1):
            total = 0.0
            for line in range(height):
                total += jacobian[line * width + row] * jacobian[line * width + column]
            record[record_entry(row, column)] = total


@subroutine
def square_jacobian(jacobian: Floats, width: int, record: Floats) -> None:
    """The record of one factor's [J r], stored by rows."""
    if width == 7 and len(jacobian) == 21:  # between planar poses; constant sizes unroll it
        _square_entrywise(jacobian, 3, 7, record)
    elif width == 10 and len(jacobian) == 30:  # a stereo view
        _square_entrywise(jacobian, 3, 10, record)
    elif width == 10 and len(jacobian) == 20:  # a monocular one
        _square_entrywise(jacobian, 2, 10, record)
    elif width < LANES:
        _square_entrywise(jacobian, len(jacobian) // width, width, record)
    else:
        _square_by_tiles(jacobian, width, record, doubles_at(stack_words(TILE_SIZE), TILE_SIZE))


@kernel
def square_jacobians(jacobians: Floats, height: int, width: int, records: Floats) -> None:
    """Records from each factor's [J r]: the looped form, for wide factors."""
    size = record_entry(width, 0)
    for factor in range(len(records) // size):
        jacobian = window(jacobians, factor * height * width, height * width)
        square_jacobian(jacobian, width, window(records, factor * size, size))


@kernel
def total_cost(costs: Floats) -> float:
    """Summed in blocks, which keeps the rounding of a long sum below a small fit's tolerance."""
    total = 0.0
    for first in range(0, len(costs), 128):
        block = 0.0
        for at in range(first, min(first + 128, len(costs))):
            block += costs[at]
        total += block
    return total


@kernel
def dot(a: Floats, b: Floats) -> float:
    """Summed in one fixed order, which a threaded BLAS does not promise."""
    first = second = third = fourth = 0.0
    whole = len(a) & ~3
    for k in range(0, whole, 4):
        first = first + a[k] * b[k]
        second = second + a[k + 1] * b[k + 1]
        third = third + a[k + 2] * b[k + 2]
        fourth = fourth + a[k + 3] * b[k + 3]
    for k in range(whole, len(a)):
        first += a[k] * b[k]
    return (first + second) + (third + fourth)
