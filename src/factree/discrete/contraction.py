"""Multiplies tables and sums the product onto others, without ever storing it.

The product is formed a cache-sized block at a time. Zeros leave the block as soon as they appear,
and the sparsest tables move to the front, so deterministic relations cost little. A variable with
many states instead gives rows, which need no maps and are multiplied by vector instructions.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.semiring import TINY, one, plus, times, zero
from factree.runtime import atomics
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail, wide
from factree.symbolic.graph import indices

_LONGEST_BLOCK = 512
_SHORTEST_ROW = 16
_MAP_ENTRIES = 1 << 15
_PATTERN_ENTRIES = 1 << 20
_MOST_PATTERNS = 1 << 12
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15  # odd, with no pattern in its bits

_OPERAND = np.dtype(
    [
        ("base", np.int64),  # of the current block's entries
        ("seen", np.float64),  # how many entries it has multiplied, and how many were not zero
        ("kept", np.float64),
        ("is_factor", np.bool_),  # it lies among the model's values, not in the store
        ("varies", np.bool_),  # within a block
    ],
    align=True,
)
_PATTERN_KEY = np.dtype([("tag", np.int64), ("length", np.int64)], align=True)  # tag names a slice


class Workspace(NamedTuple):
    """Operand k is a table whose stride along axis a of the product is `strides[k * axes + a]`."""

    extents: NDArray[np.int64]
    digits: NDArray[np.int64]
    strides: NDArray[np.int64]
    maps: Indices  # for each operand, where each entry of a block lies from its base
    operands: Annotated[NDArray[Any], _OPERAND]
    input_order: Indices  # the order in which the inputs multiply
    entries: Indices  # those of the block that are not zero
    products: Floats
    patterns: NDArray[np.int16]  # a cache of `entries` for slices of the first input, which recur
    pattern_keys: Annotated[NDArray[Any], _PATTERN_KEY]
    stop: NDArray[np.int64]  # another thread sets it to abandon the work, so it is read atomically


class Job(NamedTuple):
    axes: int
    inputs: int
    operands: int  # the inputs, then the outputs
    in_logs: bool
    maximize: bool


def workspace(most_axes: int, most_operands: int, most_entries: int, most_states: int) -> Workspace:
    block = min(most_entries, _LONGEST_BLOCK)
    return Workspace(
        np.empty(most_axes, np.int64),
        np.empty(most_axes, np.int64),
        np.empty(most_axes * most_operands, np.int64),
        indices(min(block * most_operands, _MAP_ENTRIES + most_operands)),
        np.empty(most_operands, _OPERAND),
        indices(most_operands),
        indices(block),
        np.empty(max(block, most_states)),
        np.empty(min(most_entries, _PATTERN_ENTRIES), np.int16),
        np.empty(min(most_entries, _MOST_PATTERNS), _PATTERN_KEY),
        np.zeros(1, np.int64),
    )


@inline
def start_operand(work: Workspace, axes: int, operand: int, base: int, is_factor: bool) -> None:
    """Begin a table that is constant along every axis. The caller then sets its strides."""
    work.operands[operand].base = base
    work.operands[operand].is_factor = is_factor
    for axis in range(axes):
        work.strides[operand * axes + axis] = 0


@inline
def _map_block(work: Workspace, job: Job) -> tuple[int, int, int]:
    """Take the last axes as the block. Returns the counts of other axes, entries and patterns."""
    total = 1
    outer = job.axes
    block = 1
    for axis in range(job.axes):
        total *= work.extents[axis]
        work.digits[axis] = 0
    room = min(len(work.entries), len(work.maps) // job.operands)
    # The maps cost as much as one block, so a block should be well short of the whole.
    while outer and block * work.extents[outer - 1] <= room and block * block <= 4 * total:
        outer -= 1
        block *= work.extents[outer]
    for k in range(job.operands):
        operand = work.operands[k]
        offsets = tail(work.maps, k * block)
        length = 1
        offsets[0] = 0
        work.input_order[k] = k
        operand.seen = operand.kept = 0
        for axis in range(job.axes - 1, outer - 1, -1):
            stride = work.strides[k * job.axes + axis]
            for state in range(1, work.extents[axis]):
                for entry in range(length):
                    offsets[state * length + entry] = offsets[entry] + state * stride
            length *= work.extents[axis]
        operand.varies = offsets[block - 1] != 0
    slots = 1
    while 2 * slots <= _MOST_PATTERNS and 2 * slots * block <= min(total, _PATTERN_ENTRIES):
        slots *= 2
    for slot in range(slots):
        work.pattern_keys[slot].tag = NONE
    return outer, block, slots


@inline
def _multiply(
    work: Workspace, job: Job, block: int, slots: int, values: Floats, store: Floats
) -> int:
    """Form one block of the product. Returns how many of its entries are not zero."""
    in_logs = job.in_logs
    entries = work.entries
    products = work.products
    common = one(in_logs)
    nothing = zero(in_logs)
    for k in range(job.inputs):
        operand = work.operands[k]
        if not operand.varies:
            weight = (values if operand.is_factor else store)[operand.base]
            if weight == nothing:
                return 0
            common = times(common, weight, in_logs)
    live = block
    previous = -1
    for rank in range(job.inputs):
        k = wide(work.input_order[rank])
        operand = work.operands[k]
        if not operand.varies:
            continue
        table = tail(values if operand.is_factor else store, operand.base)
        offsets = tail(work.maps, k * block)
        kept = 0
        if previous < 0:
            tag = operand.base * job.inputs + k
            slot = (tag * _HASH_MULTIPLIER >> 40) & (slots - 1)
            pattern = tail(work.patterns, slot * block)
            cached = work.pattern_keys[slot]
            if cached.tag != tag:
                for entry in range(block):
                    pattern[kept] = entry
                    kept += table[offsets[entry]] != nothing
                cached.tag = tag
                cached.length = kept
            kept = cached.length
            for at in range(kept):
                entry = pattern[at]
                entries[at] = entry
                products[at] = times(common, table[offsets[entry]], in_logs)
        else:
            for at in range(live):
                entry = entries[at]
                weight = table[offsets[entry]]
                entries[kept] = entry
                products[kept] = times(products[at], weight, in_logs)
                kept += weight != nothing
        operand.seen += live
        operand.kept += kept
        if previous >= 0:
            ahead = work.operands[work.input_order[previous]]
            if operand.kept * ahead.seen < ahead.kept * operand.seen:
                work.input_order[rank] = work.input_order[previous]
                work.input_order[previous] = k
        live = kept
        previous = rank
        if live == 0:
            break
    if previous < 0:
        for entry in range(block):
            entries[entry] = entry
            products[entry] = common
    return live


@inline
def _accumulate(work: Workspace, job: Job, block: int, live: int, store: Floats) -> None:
    entries = work.entries
    products = work.products
    in_logs = job.in_logs
    maximize = job.maximize
    total = zero(in_logs)
    for k in range(job.inputs, job.operands):
        table = tail(store, work.operands[k].base)
        offsets = tail(work.maps, k * block)
        if not work.operands[k].varies:
            if total == zero(in_logs):
                for at in range(live):
                    total = plus(total, products[at], in_logs, maximize)
            table[0] = plus(table[0], total, in_logs, maximize)
        elif in_logs or maximize:
            for at in range(live):
                place = offsets[entries[at]]
                table[place] = plus(table[place], products[at], in_logs, maximize)
        else:
            for at in range(live):
                table[offsets[entries[at]]] += products[at]


@inline
def _next_block(work: Workspace, job: Job, outer: int) -> bool:
    for axis in range(outer - 1, -1, -1):
        wraps = work.digits[axis] + 1 == work.extents[axis]
        step = -work.digits[axis] if wraps else 1
        work.digits[axis] += step
        for k in range(job.operands):
            work.operands[k].base += step * work.strides[k * job.axes + axis]
        if not wraps:
            return True
    return False


@inline
def _row_axis(work: Workspace, job: Job) -> int:
    """The long axis along which the tables lie closest in memory, or NONE."""
    best = NONE
    least_stride = 0
    for axis in range(job.axes):
        if work.extents[axis] >= _SHORTEST_ROW:
            stride = 0
            for k in range(job.operands):
                stride = max(stride, work.strides[k * job.axes + axis])
            if best == NONE or stride < least_stride:
                best = axis
                least_stride = stride
    return best


@inline
def _move_last(numbers: NDArray[np.int64], count: int, place: int) -> None:
    numbers[place], numbers[count - 1] = numbers[count - 1], numbers[place]


@inline
def _multiply_row(row: Floats, length: int, table: Floats, stride: int, in_logs: bool) -> int:
    """Returns how many entries fell below TINY."""
    tiny_entries = 0
    if in_logs:
        for at in range(length):
            row[at] += table[at * stride]
    else:
        for at in range(length):
            before = row[at]
            weight = table[at * stride]
            row[at] = before * weight
            tiny_entries += (before * weight < TINY) & (before != 0) & (weight != 0)
    return tiny_entries


@inline
def _add_row(
    row: Floats, length: int, table: Floats, stride: int, in_logs: bool, maximize: bool
) -> None:
    if stride:
        for at in range(length):
            table[at * stride] = plus(table[at * stride], row[at], in_logs, maximize)
        return
    first = second = third = fourth = zero(in_logs)  # four sums do not wait for each other
    for at in range(0, length - 3, 4):
        first = plus(first, row[at], in_logs, maximize)
        second = plus(second, row[at + 1], in_logs, maximize)
        third = plus(third, row[at + 2], in_logs, maximize)
        fourth = plus(fourth, row[at + 3], in_logs, maximize)
    for at in range(length & -4, length):
        first = plus(first, row[at], in_logs, maximize)
    for part in (first, second, third, fourth):
        table[0] = plus(table[0], part, in_logs, maximize)


@inline
def _contract_row(work: Workspace, job: Job, values: Floats, store: Floats) -> int:
    """Along the last axis. Returns how many entries fell below TINY."""
    last = job.axes - 1
    row = work.products
    in_logs = job.in_logs
    length = work.extents[last]
    common = one(in_logs)
    tiny_entries = 0
    for k in range(job.inputs):
        operand = work.operands[k]
        if work.strides[k * job.axes + last] == 0:
            weight = (values if operand.is_factor else store)[operand.base]
            if weight == zero(in_logs):
                return 0
            common = times(common, weight, in_logs)
    tiny_entries += common < TINY
    for at in range(length):
        row[at] = common
    for k in range(job.operands):
        operand = work.operands[k]
        stride = work.strides[k * job.axes + last]
        table = tail(values if operand.is_factor else store, operand.base)
        if k < job.inputs:
            tiny_entries += _multiply_row(row, length, table, stride, in_logs) if stride else 0
        elif in_logs or job.maximize:
            _add_row(row, length, table, stride, in_logs, job.maximize)
        else:
            _add_row(row, length, table, stride, False, False)
    return tiny_entries


@inline
def _contract_rows(work: Workspace, job: Job, axis: int, values: Floats, store: Floats) -> int:
    _move_last(work.extents, job.axes, axis)
    for k in range(job.operands):
        _move_last(tail(work.strides, k * job.axes), job.axes, axis)
    for outer in range(job.axes):
        work.digits[outer] = 0
    tiny_entries = 0
    while True:
        tiny_entries += _contract_row(work, job, values, store)
        if not _next_block(work, job, job.axes - 1) or atomics.load(work.stop, 0):
            return tiny_entries


@inline
def _contract_blocks(work: Workspace, job: Job, values: Floats, store: Floats) -> int:
    outer, block, slots = _map_block(work, job)
    tiny_entries = 0
    while True:
        live = _multiply(work, job, block, slots, values, store)
        if live:
            for at in range(live):
                tiny_entries += work.products[at] < TINY
            _accumulate(work, job, block, live, store)
        if not _next_block(work, job, outer) or atomics.load(work.stop, 0):
            return tiny_entries


@subroutine
def contract(work: Workspace, job: Job, values: Floats, store: Floats) -> bool:
    """Add the product of the inputs to each output. Returns whether an entry fell below TINY."""
    axis = _row_axis(work, job)
    if axis == NONE:
        tiny_entries = _contract_blocks(work, job, values, store)
    else:
        tiny_entries = _contract_rows(work, job, axis, values, store)
    return tiny_entries > 0 and not job.in_logs
