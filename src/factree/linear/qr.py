"""Multifrontal QR. It leaves R' where Cholesky leaves L, so all that uses the factor is shared.

It never squares the Jacobian, and so keeps twice as many digits of an ill-conditioned problem.
Each record is a factor's [J r] by rows, and each update the rows of R below the pivots, packed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import front as dense
from factree.linear.cholesky import Cholesky, Symbolic
from factree.linear.front import Front, Pivoting, strips
from factree.linear.plan import Plan, front_of
from factree.linear.records import Records, RecordShapes
from factree.linear.reflections import Triangle, empty_triangle, fold, room_for, waiting_entry
from factree.linear.schedule import Tasks
from factree.runtime import atomics, thread_pool
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, wide


class Accumulator(NamedTuple):
    """A front's triangle, whose columns are its pivots and then its other rows, with no padding."""

    triangle: Triangle
    pivot_count: int
    size: int
    state: NDArray[np.int64]  # how many rows wait, and the first column that any of them has


@inline
def _column(accumulator: Accumulator, front_row: int) -> int:
    return dense.unpadded(accumulator.pivot_count, front_row)


@subroutine
def _flush(accumulator: Accumulator) -> None:
    if accumulator.state[0]:
        fold(accumulator.triangle, accumulator.state[0], accumulator.state[1], accumulator.size)
    accumulator.state[0], accumulator.state[1] = 0, accumulator.size


@inline
def _put(accumulator: Accumulator, column: int, value: float) -> None:
    """Add to an entry of the row that is being written."""
    accumulator.triangle.work[
        waiting_entry(accumulator.triangle, accumulator.state[0], column)
    ] += value
    accumulator.state[1] = min(accumulator.state[1], column)


@inline
def _end_row(accumulator: Accumulator) -> None:
    accumulator.state[0] += 1
    if accumulator.state[0] == LANES:
        _flush(accumulator)


@inline
def empty_accumulator(work: Floats, front: Front, state: NDArray[np.int64]) -> Accumulator:
    size = front.pivot_count + front.row_count
    state[0] = 0
    state[1] = size
    return Accumulator(empty_triangle(work, strips(size) * LANES), front.pivot_count, size, state)


@inline
def add_child(
    accumulator: Accumulator,
    storage: Floats,
    child: Front,
    targets: Indices,
    start: int,
    ascends: bool,
) -> None:
    """If the targets ascend, a row whose place is still empty goes there with no arithmetic."""
    work = accumulator.triangle.work
    at = child.update
    for row in range(child.row_count):
        lead = _column(accumulator, targets[start + row])
        place = lead * accumulator.triangle.width
        if storage[at] != 0 and ascends and work[place + lead] == 0:
            for k in range(row, child.row_count):
                work[place + _column(accumulator, targets[start + k])] = storage[at + k - row]
        elif storage[at] != 0:
            for k in range(row, child.row_count):
                _put(accumulator, _column(accumulator, targets[start + k]), storage[at + k - row])
            _end_row(accumulator)
        at += child.row_count - row


@inline
def add_rows(
    accumulator: Accumulator,
    records: Floats,
    record: int,
    shapes: RecordShapes,
    run: Any,
    rows: Indices,
    at: int,
) -> None:
    """`records.add_record` for a record that is [J r]."""
    for _ in range(run.height):
        for slot in range(run.arity):
            size = shapes.slot_sizes[run.first_slot + slot]
            row = rows[at + slot]
            for k in range(size if row != NONE else 0):
                _put(accumulator, _column(accumulator, row) + k, records[record + k])
            record += size
        _put(accumulator, accumulator.size - 1, records[record])
        record += 1
        _end_row(accumulator)


@inline
def add_dense_row(accumulator: Accumulator, entries: Floats, stride: int) -> None:
    for column in range(accumulator.size):
        _put(accumulator, column, entries[column * stride])
    _end_row(accumulator)


@inline
def _settle_pivots(accumulator: Accumulator, pivoting: Pivoting, first_pivot: int) -> None:
    """Add the damping, and fold the row of a held or tiny pivot into the rest (Heath, 1982)."""
    work = accumulator.triangle.work
    width = accumulator.triangle.width
    for pivot in range(accumulator.pivot_count):
        if 0 < pivoting.shifts[first_pivot + pivot] < np.inf:
            _put(accumulator, pivot, np.sqrt(pivoting.shifts[first_pivot + pivot]))
            _end_row(accumulator)
    _flush(accumulator)
    for pivot in range(accumulator.pivot_count):
        row = pivot * width
        unknown = first_pivot + pivot
        if pivoting.shifts[unknown] == np.inf or work[row + pivot] ** 2 <= pivoting.floors[unknown]:
            work[row + pivot] = 0.0
            for column in range(pivot + 1, accumulator.size):
                _put(accumulator, column, work[row + column])
                work[row + column] = 0.0
            _end_row(accumulator)
            _flush(accumulator)


@inline
def _store(accumulator: Accumulator, storage: Floats, front: Front) -> None:
    work = accumulator.triangle.work
    width = accumulator.triangle.width
    pivot_strips = strips(front.pivot_count)
    for at in range(front.panel, dense.panel_strip(front, pivot_strips + strips(front.row_count))):
        storage[at] = 0.0
    for column in range(accumulator.size):
        row = (
            column
            if column < front.pivot_count
            else column - front.pivot_count + pivot_strips * LANES
        )
        start = dense.row_start(front, row, 0)
        for pivot in range(min(column + 1, front.pivot_count)):
            value = work[pivot * width + column]
            value = -value if work[pivot * width + pivot] < 0 else value
            storage[start + pivot * LANES] = 1 / value if pivot == column and value else value
    at = front.update
    for row in range(front.pivot_count, accumulator.size):
        for column in range(row, accumulator.size):
            storage[at] = work[row * width + column]
            at += 1


@inline
def finish(accumulator: Accumulator, pivoting: Pivoting, storage: Floats, front: Front) -> None:
    _settle_pivots(accumulator, pivoting, front.first_pivot)
    _store(accumulator, storage, front)


@inline
def _assemble(
    accumulator: Accumulator, plan: Plan, entry: Any, records: Records, storage: Floats
) -> None:
    child = entry.first_child
    load = wide(entry.first_load)
    while child != NONE:
        below = plan.fronts[child]
        add_child(accumulator, storage, front_of(below), plan.row_targets, below.first_row, True)
        child = below.next_sibling
    while load < entry.end_load:
        run = records.shapes.runs[plan.loads[load]]
        record = run.first_record + plan.loads[load + 1] * run.record_size
        add_rows(accumulator, records.values, record, records.shapes, run, plan.loads, load + 2)
        load += 2 + run.arity


@kernel
def _factorize(
    worker: thread_pool.Worker,
    plan: Plan,
    tasks: Tasks,
    done: NDArray[np.int64],
    records: Records,
    pivoting: Pivoting,
    storage: Floats,
    scratch: tuple[Floats, int, NDArray[np.int64]],
) -> None:
    work, room, states = scratch
    index = thread_pool.first_task(worker)
    thread = atomics.fetch_add(done, len(tasks), 1)
    while index < len(tasks):
        task = tasks[index]
        if task.first_strip == 0:  # fronts are not split here, so one task does all of one
            atomics.wait_until(done, task.run, task.waits_for)
            for current in range(task.first_front, task.end_front):
                front = front_of(plan.fronts[current])
                accumulator = empty_accumulator(
                    tail(work, thread * room), front, tail(states, 16 * thread)
                )
                _assemble(accumulator, plan, plan.fronts[current], records, storage)
                finish(accumulator, pivoting, storage, front)
        if task.next_run != NONE:
            atomics.fetch_add(done, task.next_run, 1)
        index = thread_pool.next_task(worker)
    thread_pool.join(worker, len(tasks))


@kernel
def _sweep_rows(records: Records, x: Floats, use_x: bool, total: Floats, diagonal: Floats) -> float:
    """For v = J x, or else v = r: add J' v and the diagonal of J' J to the arrays; return v' v."""
    shapes = records.shapes
    values = records.values
    square = 0.0
    for index in range(len(shapes.runs)):
        run = shapes.runs[index]
        first_slot = records.unknowns.start[run.first_factor]
        width = run.record_size // run.height
        for row in range(run.count * run.height):
            start = run.first_record + row * width
            slots = first_slot + row // run.height * run.arity
            v = 0.0 if use_x else values[start + width - 1]
            for is_adding in range(0 if use_x else 1, 2):
                at = start
                for slot in range(run.arity):
                    unknown = records.unknowns.items[slots + slot]
                    size = shapes.slot_sizes[run.first_slot + slot]
                    for k in range(size if unknown != NONE else 0):
                        if is_adding:
                            total[unknown + k] += values[at + k] * v
                            diagonal[unknown + k] += values[at + k] ** 2
                        else:
                            v += values[at + k] * x[unknown + k]
                    at += size
            square += v * v
    return square


class QR(Cholesky):
    """For a `Symbolic` whose shapes have heights, and one right-hand side."""

    LEAST_PIVOT = 1e-22

    def __init__(self, symbolic: Symbolic, memory: Floats | None = None) -> None:
        super().__init__(symbolic, memory)
        room = room_for(symbolic.layout.tallest)
        threads = symbolic.schedule.threads
        self._scratch = np.empty(room * threads), room, np.zeros(16 * threads, np.int64)

    def factorize(self) -> None:
        tasks, threads, _ = self.symbolic.schedule
        done = np.zeros(len(tasks) + 1, np.int64)
        arguments = self.symbolic.layout.plan, tasks, done, self.records, self.pivoting
        thread_pool.run(_factorize, *arguments, self.storage, self._scratch, threads=threads)

    def _sweep(self, x: Floats | None = None) -> tuple[Floats, Floats, float]:
        size = self.symbolic.layout.unknown_count
        # Apart, so that one can be freed.
        total = np.zeros(size)
        diagonal = np.zeros(size)
        return (
            total,
            diagonal,
            _sweep_rows(self.records, total if x is None else x, x is not None, total, diagonal),
        )

    def gradient(self) -> Floats:
        return self._sweep()[0]

    def diagonal(self) -> Floats:
        return self._sweep()[1]

    def curvature(self, x: Floats) -> float:
        return self._sweep(x)[2]

    def times(self, x: Floats) -> Floats:
        """H x"""
        return self._sweep(x)[0]

    def update_rows(self, front: int) -> Floats:
        entry = self.symbolic.layout.plan.fronts[front]
        size = int(entry["row_count"])
        start = int(entry["update"])
        triangle = np.zeros((size, size))
        triangle[~np.tri(size, k=-1, dtype=np.bool_)] = self.storage[
            start : start + size * (size + 1) // 2
        ]
        return triangle[np.flatnonzero(triangle.diagonal())]
