"""The kernels that linearise and move a block of small pieces of one shape.

`piece_layout.py` makes the arrays. Lists of pieces count from `first`, the start of the block.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import lanes
from factree.linear.small import assign, fill
from factree.runtime.arrays import NONE, Floats, Indices, Mask
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, subroutine
from factree.runtime.memory import address_of_span, indices_at
from factree.runtime.native import call_rows
from factree.runtime.spans import tail, wide, window

FOLDED_ROWS = 64  # at a time, unless one factor has more


def _integers(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names])


RUN = _integers(  # a batch of factors
    "code",
    "table",  # where its table of ports begins in `Workspace.tables`
    "outputs",  # and where the ports of [J r] and of the cost do
    "height",  # of [J r]
    "width",
    "first_argument",
    "end_argument",
)
ARGUMENT = _integers(  # of a batch, if any of its variables there is free
    "rows",  # the address of each factor's row in the family
    "first_variable",  # of the family
    "first_entry",
    "end_entry",
)
ENTRY = _integers(  # of an argument's block of J
    "source",  # in the factor's [J r]
    "target",  # in the lanes, from the factor's first row and the variable's first unknown
)
MEMBER = _integers(  # a family, with the variables that each piece has of it
    "code",  # of its retraction, or 0 for vectors
    "table",
    "first_slot",  # in a row of `Layout.rows`
    "count",
    "first_unknown",
    "first_number",  # of the family, in the values
    "dim",
    "size",
    "translation_size",
)


class Layout(NamedTuple):
    """Each piece has as many variables of each family, but may have more or fewer factors."""

    runs: Annotated[NDArray[Any], RUN]
    arguments: Annotated[NDArray[Any], ARGUMENT]
    entries: Annotated[NDArray[Any], ENTRY]
    members: Annotated[NDArray[Any], MEMBER]
    piece_count: int
    slot_count: int  # variables in a piece
    starts: Indices  # for each run, the first factor of each piece and the end of the last
    rows: Indices  # for each piece, the row of each variable in its family
    first_unknown: Indices  # for each variable of the problem: within its piece, or NONE
    is_held: Mask  # for each piece and unknown, or empty
    lower: Floats  # the same
    upper: Floats
    accepted: Floats
    trial: Floats
    before_step: Floats


class Workspace(NamedTuple):
    """It holds nothing from one round of a block to the next."""

    tables: NDArray[np.int64]
    jacobians: Floats
    costs: Floats  # by factor
    origins: NDArray[np.int64]  # for each run, where its factor 0 would be in those two
    listed: Indices


@inline
def factors_of(layout: Layout, run: int, piece: int) -> tuple[int, int]:
    at = run * (layout.piece_count + 1) + piece
    return wide(layout.starts[at]), wide(layout.starts[at + 1])


@subroutine
def linearize(layout: Layout, work: Workspace, first: int, pieces: Indices) -> None:
    """Find [J r] and the cost of each factor of some pieces, at the trial values."""
    jacobian_count = cost_count = 0
    for index in range(len(layout.runs)):
        run = layout.runs[index]
        count = 0
        for k in range(len(pieces)):
            begin, end = factors_of(layout, index, first + pieces[k])
            for factor in range(begin, end):
                work.listed[count] = factor
                count += 1
        lowest = wide(work.listed[0])
        size = run.height * run.width
        work.origins[2 * index] = jacobian_count - lowest * size
        work.origins[2 * index + 1] = cost_count - lowest
        cost_count += work.listed[count - 1] + 1 - lowest
        jacobian_count += (work.listed[count - 1] + 1 - lowest) * size
        work.tables[run.table] = address_of_span(work.listed)
        work.tables[run.outputs] = address_of_span(work.jacobians) + 8 * work.origins[2 * index]
        work.tables[run.outputs + 3] = address_of_span(work.costs) + 8 * work.origins[2 * index + 1]
        call_rows(run.code, address_of_span(tail(work.tables, run.table)), 0, count)


@inline
def costs_of(layout: Layout, work: Workspace, run: int, piece: int) -> Floats:
    begin, end = factors_of(layout, run, piece)
    return window(work.costs, work.origins[2 * run + 1] + begin, end - begin)


@inline
def cost_of(layout: Layout, work: Workspace, piece: int) -> float:
    """By Kahan's summation, since the minimiser trusts all but the last few bits."""
    total = error = 0.0
    for run in range(len(layout.runs)):
        costs = costs_of(layout, work, run, piece)
        for k in range(len(costs)):
            term = costs[k] - error
            error = ((total + term) - total) - term
            total += term
    return total


@inline
def _gather(layout: Layout, run: Any, factor: int, record: Floats, rows: Floats, size: int) -> None:
    """Add a factor's [J r] to the rows, of which this is a view from its lane and first row on."""
    stride = (size + 1) * LANES
    height = run.height
    width = run.width
    for index in range(run.first_argument, run.end_argument):
        argument = layout.arguments[index]
        variable = argument.first_variable + indices_at(argument.rows, factor + 1)[factor]
        unknown = layout.first_unknown[variable]
        if unknown != NONE:
            for at in range(argument.first_entry, argument.end_entry):
                entry = layout.entries[at]
                rows[unknown * LANES + entry.target] += record[entry.source]
    for row in range(height):
        rows[size * LANES + row * stride] = record[row * width + width - 1]


@subroutine
def factorize(
    layout: Layout, work: Workspace, first: int, pieces: Indices, systems: lanes.Systems
) -> None:
    """Give each of up to LANES pieces its triangle, in which held unknowns have zero columns."""
    size = systems.size
    stride = (size + 1) * LANES
    fill(systems.triangle, 0.0)
    for index in range(len(layout.runs)):
        run = layout.runs[index]
        record_size = run.height * run.width
        most = 0
        for lane in range(len(pieces)):
            begin, end = factors_of(layout, index, first + pieces[lane])
            most = max(most, end - begin)
        at_once = max(FOLDED_ROWS // run.height, 1)
        for done in range(0, most, at_once):
            height = min(at_once, most - done) * run.height
            fill(window(systems.rows, 0, height * stride), 0.0)
            for lane in range(len(pieces)):
                piece = first + pieces[lane]
                begin, end = factors_of(layout, index, piece)
                for k in range(min(at_once, end - begin - done)):
                    factor = begin + done + k
                    record = tail(work.jacobians, work.origins[2 * index] + factor * record_size)
                    rows = tail(systems.rows, k * run.height * stride + lane)
                    _gather(layout, run, factor, record, rows, size)
                for k in range(size if len(layout.is_held) else 0):
                    for row in range(height if layout.is_held[piece * size + k] else 0):
                        systems.rows[row * stride + k * LANES + lane] = 0.0
            lanes.fold(systems.triangle, systems.rows, size, height)
    lanes.find_diagonal(systems)


@inline
def numbers_of(layout: Layout, member: Any, piece: int, slot: int, values: Floats) -> Floats:
    """Those of one of a member's variables."""
    row = layout.rows[piece * layout.slot_count + member.first_slot + slot]
    return window(values, member.first_number + row * member.size, member.size)


@inline
def copy_values(layout: Layout, piece: int, target: Floats, source: Floats) -> None:
    for index in range(len(layout.members)):
        member = layout.members[index]
        for slot in range(member.count):
            own = numbers_of(layout, member, piece, slot, target)
            assign(own, numbers_of(layout, member, piece, slot, source))


@inline
def set_room(layout: Layout, piece: int, systems: lanes.Systems, lane: int) -> None:
    """How far the bounds let each unknown move from its trial value."""
    for index in range(len(layout.members)):
        member = layout.members[index]
        for slot in range(member.count):
            numbers = numbers_of(layout, member, piece, slot, layout.trial)
            for k in range(member.dim):
                unknown = member.first_unknown + slot * member.dim + k
                value = 0.0 if member.code else numbers[k]
                at = piece * systems.size + unknown
                systems.lower[unknown * LANES + lane] = layout.lower[at] - value
                systems.upper[unknown * LANES + lane] = layout.upper[at] - value


@inline
def _moved(value: float, change: float, lower: float, upper: float) -> float:
    """A step that reaches a bound ends exactly on it."""
    if change <= lower - value:
        return lower
    return upper if change >= upper - value else min(max(value + change, lower), upper)


@subroutine
def retract(
    layout: Layout, work: Workspace, first: int, pieces: Indices, steps: Floats, size: int
) -> None:
    """Move the trial values of some pieces by their rows of `steps`."""
    for index in range(len(layout.members)):
        member = layout.members[index]
        count = 0
        for at in range(len(pieces)):
            piece = first + pieces[at]
            for slot in range(member.count):
                numbers = numbers_of(layout, member, piece, slot, layout.trial)
                if member.code:
                    assign(numbers_of(layout, member, piece, slot, layout.before_step), numbers)
                    slots = piece * layout.slot_count + member.first_slot
                    work.listed[count] = layout.rows[slots + slot]
                    count += 1
                    continue
                unknown = member.first_unknown + slot * member.dim
                for k in range(member.dim):
                    change = steps[pieces[at] * size + unknown + k]
                    if len(layout.lower):
                        bound = piece * size + unknown + k
                        lower = layout.lower[bound]
                        numbers[k] = _moved(numbers[k], change, lower, layout.upper[bound])
                    else:
                        numbers[k] += change
        if count:
            work.tables[member.table] = address_of_span(work.listed)
            work.tables[member.table + 4] = address_of_span(steps) - 8 * first * size
            call_rows(member.code, address_of_span(tail(work.tables, member.table)), 0, count)
