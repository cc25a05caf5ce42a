"""Multifrontal Cholesky factorisation (Duff and Reid, 1983) of a system of records."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.linear import front as dense
from factree.linear.front import TILE_SIZE, Pivoting, strips
from factree.linear.plan import Fronts, Layout, Plan, front_of, lay_out
from factree.linear.records import (
    Destination,
    Records,
    RecordShapes,
    add_record,
    curvature,
    sum_rows,
)
from factree.linear.schedule import Schedule, Tasks, schedule
from factree.runtime import atomics, host, thread_pool
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.memory import address_of_array, doubles_at, stack_words
from factree.runtime.spans import tail, wide
from factree.symbolic.graph import Lists
from factree.symbolic.tree import CliqueTree

_LARGEST_SUMMED_RECORD = 256
# About a millisecond's pass.
_UNKNOWNS_AT_ONCE = 1 << 16
_FRONTS_AT_ONCE = 1 << 13


@inline
def _repeats(loads: Indices, load: int, length: int, end: int) -> bool:
    """Whether the next load is of the same run and on the same variables."""
    if load + length >= end or loads[load + length] != loads[load]:
        return False
    at = load + 2
    while at < load + length and loads[at] == loads[at + length]:
        at += 1
    return at == load + length


@subroutine
def _sum_repeats(
    values: Floats, run: Any, loads: Indices, load: int, end: int, sums: Floats
) -> int:
    """A curve fit's records all go to one place, so they go together. Returns the last's load."""
    for at in range(run.record_size):
        sums[at] = 0.0
    while True:
        record = run.first_record + loads[load + 1] * run.record_size
        for at in range(run.record_size):
            sums[at] += values[record + at]
        if not _repeats(loads, load, 2 + run.arity, end):
            return load
        load += 2 + run.arity


@inline
def _assemble(
    to: Destination, plan: Plan, entry: Any, records: Records, preloaded: bool, sums: Floats
) -> None:
    dense.clear(to.storage, to.front, to.first, to.end, preloaded)
    child = entry.first_child
    while child != NONE:
        below = plan.fronts[child]
        dense.add_update(
            to.storage,
            to.front,
            to.first,
            to.end,
            front_of(below),
            plan.row_targets,
            below.first_row,
        )
        child = below.next_sibling
    load = wide(entry.first_load)
    while load < entry.end_load:
        run = records.shapes.runs[plan.loads[load]]
        values = records.values
        record = run.first_record + plan.loads[load + 1] * run.record_size
        may_repeat = not run.pair_size and run.record_size <= len(sums)
        if may_repeat and _repeats(plan.loads, load, 2 + run.arity, entry.end_load):
            load = _sum_repeats(values, run, plan.loads, load, entry.end_load, sums)
            values = sums
            record = 0
        add_record(to, values, record, records.shapes, run, plan.loads, load + 2)
        load += 2 + run.arity


@inline
def eliminate_in_step(
    to: Destination, pivoting: Pivoting, done: NDArray[np.int64], run: int
) -> None:
    """Factorise some strips of a front while other threads do those above them."""
    pivot_strips = strips(to.front.pivot_count)
    for block in range(min(pivot_strips, to.first)):
        atomics.wait_until(done, run, block + 1)
        dense.eliminate(to.storage, to.front, pivoting, to.first, to.end, (block, block + 1))
    dense.eliminate(to.storage, to.front, pivoting, to.first, to.end, (to.first, pivot_strips))
    atomics.wait_until(done, run, to.first)
    atomics.fetch_add(done, run, to.end - to.first)
    dense.eliminate(to.storage, to.front, pivoting, to.first, to.end, (pivot_strips, to.end))


@kernel
def _factorize(
    worker: thread_pool.Worker,
    plan: Plan,
    tasks: Tasks,
    done: NDArray[np.int64],
    records: Records,
    pivoting: Pivoting,
    storage: Floats,
    preloaded: bool,
) -> None:
    """`done` counts each run's finished inputs, then the finished strips of each split front."""
    sums = doubles_at(stack_words(_LARGEST_SUMMED_RECORD), _LARGEST_SUMMED_RECORD)
    index = thread_pool.first_task(worker)
    while index < len(tasks):
        task = tasks[index]
        atomics.wait_until(done, task.run, task.waits_for)
        for current in range(task.first_front, task.end_front):
            front = front_of(plan.fronts[current])
            whole = task.end_strip == NONE
            end = strips(front.pivot_count) + strips(front.row_count) if whole else task.end_strip
            to = Destination(storage, front, wide(task.first_strip), end)
            _assemble(to, plan, plan.fronts[current], records, preloaded, sums)
            if whole:
                dense.eliminate(storage, front, pivoting, to.first, end, (to.first, end))
            else:
                eliminate_in_step(to, pivoting, tail(done, len(tasks)), task.run)
        if task.next_run != NONE:
            atomics.fetch_add(done, task.next_run, 1)
        index = thread_pool.next_task(worker)
    thread_pool.join(worker, len(tasks))


@kernel
def _substitute_back(
    worker: thread_pool.Worker,
    plan: Plan,
    tasks: Tasks,
    done: NDArray[np.int64],
    storage: Floats,
    x: Floats,
    work: Floats,
    tallest: int,
) -> None:
    index = thread_pool.first_task(worker)
    own = atomics.fetch_add(done, len(tasks), 1) * tallest
    while index < len(tasks):
        task = tasks[len(tasks) - 1 - index]
        if task.first_strip == 0:
            if task.next_run != NONE:
                atomics.wait_until(done, task.next_run, 1)
            for current in range(task.end_front - 1, task.first_front - 1, -1):
                entry = plan.fronts[current]
                dense.substitute_back(
                    storage, front_of(entry), plan.row_unknowns, entry.first_row, x, tail(work, own)
                )
                for pivot in range(entry.pivot_count):
                    x[entry.first_pivot + pivot] = work[own + pivot]
            atomics.fetch_add(done, task.run, 1)
        index = thread_pool.next_task(worker)
    thread_pool.join(worker, len(tasks))


@kernel
def _substitute_forward(plan: Plan, storage: Floats, y: Floats, work: Floats) -> None:
    for current in range(len(plan.fronts)):
        entry = plan.fronts[current]
        dense.substitute_forward(
            storage, front_of(entry), plan.row_unknowns, entry.first_row, y, work
        )
        for pivot in range(entry.pivot_count):
            storage[dense.last_row(front_of(entry)) + pivot * LANES] = y[entry.first_pivot + pivot]


@kernel
def _read_pivots(
    fronts: Fronts, storage: Floats, floors: Floats, reciprocals: Floats
) -> tuple[float, int, float]:
    square = 0.0
    held = 0
    worst = 0.0
    for current in range(len(fronts)):
        front = front_of(fronts[current])
        last_row = dense.last_row(front)
        for pivot in range(front.pivot_count):
            reciprocal = storage[dense.row_start(front, pivot, pivot) + pivot * LANES]
            reciprocals[front.first_pivot + pivot] = reciprocal
            square += storage[last_row + pivot * LANES] ** 2
            held += reciprocal == 0
            worst = max(worst, reciprocal * reciprocal * floors[front.first_pivot + pivot])
    return square, held, worst


class Pivots(NamedTuple):
    reciprocals: Floats  # 1 / L[k, k] for each unknown, and 0 where it is held
    square: float  # g' (L L')^-1 g
    held_count: int
    worst: float  # the largest ratio of a floor to its pivot


class Symbolic(NamedTuple):
    """Everything about a factorisation that does not depend on the numbers."""

    layout: Layout
    schedule: Schedule
    shapes: RecordShapes
    unknowns: Lists


def analyze(
    cliques: CliqueTree,
    factors: Lists,
    sizes: Indices,
    shapes: RecordShapes,
    threads: int,
    only: NDArray[np.bool_] | None = None,
) -> Symbolic:
    """`only` marks the cliques to eliminate, with all below them; their last updates are kept."""
    layout, unknowns = lay_out(cliques, factors, sizes, shapes)
    if only is not None:
        fronts = layout.plan.fronts
        fronts["parent"][~only[fronts["parent"]]] = fronts["first_child"][~only] = NONE
        for name in ("pivot_count", "row_count", "end_load"):
            fronts[name][~only] = 0
    # The schedule of a factor that is far too large would not fit either.
    host.require_memory(8 * layout.panel_size, "Factorising this graph")
    tasks = schedule(layout.plan.fronts, layout.panel_size, threads)
    host.require_memory(8 * (tasks.storage_size + shapes.total_size), "Factorising this graph")
    return Symbolic(layout, tasks, shapes, unknowns)


class Cholesky:
    """Storage for the records of a system H x = -g and for the factor of H + diag(shifts).

    An unknown whose shift is infinite, or whose pivot is not above its floor, is held at zero.
    """

    LEAST_PIVOT = 2e-15
    """A pivot that is this small a part of its diagonal entry is rounding error."""

    def __init__(self, symbolic: Symbolic, memory: Floats | None = None) -> None:
        """`memory` is that of an earlier, finished factorisation, to use again if it is enough."""
        self.symbolic = symbolic
        layout = symbolic.layout
        record_count = symbolic.shapes.total_size
        storage_size = symbolic.schedule.storage_size + TILE_SIZE  # tiles are read whole
        needed = self.memory_needed(symbolic)
        self.memory = memory if memory is not None and len(memory) >= needed else np.empty(needed)
        start = -address_of_array(self.memory) % 64 // 8
        self.storage = self.memory[start : start + storage_size]
        values = self.memory[start + storage_size : start + storage_size + record_count]
        self.records = Records(values, symbolic.shapes, symbolic.unknowns)
        self.pivoting = Pivoting(*np.zeros((2, layout.unknown_count)))
        self._work = np.empty(layout.tallest * symbolic.schedule.threads)

    @staticmethod
    def memory_needed(symbolic: Symbolic) -> int:
        return symbolic.schedule.storage_size + symbolic.shapes.total_size + TILE_SIZE + 8

    def factorize(self) -> None:
        self.factorize_records(preloaded=False)

    def factorize_records(self, *, preloaded: bool) -> None:
        """With `preloaded`, what the panels hold is added to H."""
        tasks, threads, _ = self.symbolic.schedule
        done = np.zeros(2 * len(tasks), np.int64)
        arguments = self.symbolic.layout.plan, tasks, done, self.records, self.pivoting
        thread_pool.run(_factorize, *arguments, self.storage, preloaded, threads=threads)

    def _sum_rows(self, *, diagonal: bool) -> Floats:
        total = np.empty(self.symbolic.layout.unknown_count)
        if len(total) <= _UNKNOWNS_AT_ONCE:
            sum_rows(self.records, diagonal, total, 0)
            return total
        # Each part walks all the factors, so there are few. Every sum keeps its order.
        threads = self.symbolic.schedule.threads
        length = max(-(-len(total) // threads), _UNKNOWNS_AT_ONCE)
        thread_pool.map_items(
            lambda first: sum_rows(self.records, diagonal, total[first : first + length], first),
            range(0, len(total), length),
            threads,
        )
        return total

    def gradient(self) -> Floats:
        return self._sum_rows(diagonal=False)

    def diagonal(self) -> Floats:
        return self._sum_rows(diagonal=True)

    def curvature(self, x: Floats) -> float:
        """x' H x"""
        return curvature(self.records, x)

    def update_rows(self, front: int) -> Floats:
        """Rows [A r] whose record is the update of a front that has no parent."""
        entry = self.symbolic.layout.plan.fronts[front]
        rows, columns = np.tril_indices(size := int(entry["row_count"]))
        strip = rows // LANES
        places = strip * (strip + 1) // 2 * TILE_SIZE + columns * LANES + rows % LANES
        record = np.zeros((size, size))
        record[rows, columns] = self.storage[entry["update"] + places]
        sizes, axes = np.linalg.eigh(record)
        root: Floats = (axes * np.sqrt(np.maximum(sizes, 0))).T[sizes > 0]
        return root

    def _padded_vector(self) -> Floats:
        return np.zeros(self.symbolic.layout.unknown_count + self.symbolic.shapes.side_count + 1)

    def solve(self, side: int = -1) -> Floats:
        """x for one of the records' right-hand sides, or for the last `replace_gradient`."""
        layout = self.symbolic.layout
        (tasks, threads, _) = self.symbolic.schedule
        x = self._padded_vector()
        x[layout.unknown_count + side % self.symbolic.shapes.side_count] = 1.0
        done = np.zeros(len(tasks) + 1, np.int64)
        arguments = layout.plan, tasks, done, self.storage, x, self._work, layout.tallest
        thread_pool.run(_substitute_back, *arguments, threads=threads)
        return x[: layout.unknown_count]

    def replace_gradient(self, gradient: Floats) -> Floats:
        """Keep the factor, and make `gradient` the last right-hand side. Returns L^-1 gradient."""
        y = self._padded_vector()
        y[: len(gradient)] = gradient
        _substitute_forward(self.symbolic.layout.plan, self.storage, y, self._work)
        return y[: len(gradient)]

    def pivots(self) -> Pivots:
        layout = self.symbolic.layout
        floors = self.pivoting.floors
        reciprocals = np.empty(layout.unknown_count)
        fronts = layout.plan.fronts
        rest = (self.storage, floors, reciprocals)
        if len(fronts) <= _FRONTS_AT_ONCE:
            return Pivots(reciprocals, *_read_pivots(fronts, *rest))
        parts = thread_pool.map_items(
            lambda first: _read_pivots(fronts[first : first + _FRONTS_AT_ONCE], *rest),
            range(0, len(fronts), _FRONTS_AT_ONCE),
            self.symbolic.schedule.threads,
        )
        squares, held_counts, worsts = zip(*parts, strict=True)
        return Pivots(reciprocals, sum(squares), sum(held_counts), max(worsts))
