"""Linearises the observations straight into the blocks of [U W; W' V].

A record for each observation would take three times the memory of W. So generated code writes a
few observations' products to scratch in the cache, and a kernel adds them where they belong.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Compiled, Port, argument_table, compile_program
from factree.autodiff.program import Program
from factree.core.loss import Loss
from factree.core.problem import Batch
from factree.core.residual import Form, Residual, dot, square_rows
from factree.linear.schur.complement import Points, clear
from factree.linear.schur.rows import move_vector
from factree.linear.vectors import aligned_zeros, sum_of_rows
from factree.nonlinear.schur.partition import Partition, joined
from factree.runtime import thread_pool
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.native import call_rows
from factree.runtime.spans import wide

_ROWS_AT_ONCE = 16
_LEAST_SPAN = 700  # observations

_PART = np.dtype(
    [
        ("code", np.int64),
        ("table", np.int64),  # where its arguments start among a thread's
        ("output", np.int64),  # which of those is the address of the output
        ("first_row", np.int64),
        ("first_target", np.int64),
        ("arity", np.int64),
        ("first_slot", np.int64),
        ("first_view", np.int64),
        ("view_size", np.int64),  # padded to whole vectors
    ]
)


def _compile(
    residual: Residual,
    diagonal_noise: bool,
    loss: type[Loss] | None,
    shifts: tuple[bool, ...],
    point_slot: int,
    kept_slots: tuple[int, ...],
) -> Compiled:
    """Its output: the cost; the point's gradient, diagonal and lower triangle; the couplings of
    each kept variable; the view's record."""
    entries, cost = Form(residual.fresh(), diagonal_noise, loss).outputs("jacobian", shifts)
    width = sum(residual.dims) + 1
    firsts = np.cumsum([0, *residual.dims])
    *columns, errors = (entries[k::width] for k in range(width))
    point, *kept = (columns[firsts[s] : firsts[s + 1]] for s in (point_slot, *kept_slots))
    output = [*cost, *(dot(a, errors) for a in point), *(dot(a, a) for a in point)]
    output += [dot(a, b) for k, a in enumerate(point) for b in point[:k]]
    output += [dot(a, b) for variable in kept for a in point for b in variable]
    view = [*(column for variable in kept for column in variable), errors]
    output += square_rows(list(zip(*view, strict=True))) if kept else []
    ports = len(residual.spaces) + 3
    return compile_program(Program(ports, [output], frozenset(residual.variable_slots)))


def observation_kernel(batch: Batch, point_slot: int, kept_slots: tuple[int, ...]) -> Compiled:
    form = batch.form
    shifts = tuple(f.in_world_axes for f, _ in batch.variables)
    return form.residual.derived(
        _compile, form.diagonal_noise, form.loss, shifts, point_slot, kept_slots
    )


class PointBlocks(NamedTuple):
    """V and the points' gradient, with a row for each point."""

    gradient: Floats
    diagonal: Floats
    lower: Floats  # below the diagonal, by rows


class _Job(NamedTuple):
    parts: NDArray[Any]
    slot_sizes: Indices
    bounds: NDArray[np.intp]  # for each span and one more: each part's first row
    points: Indices  # by row of all the parts
    views: Indices
    targets: Indices  # by row and kept slot, as `find_tracks` gives them
    tables: NDArray[np.int64]  # for each thread
    scratch: Floats
    view_sums: Floats  # for each span
    costs: Floats
    table_size: int
    width: int  # of a row of scratch
    tables_address: int
    scratch_address: int


@inline
def _move(target: Any, at: int, source: Floats, start: int, count: int, adding: bool) -> None:
    whole = count & -LANES
    for k in range(0, whole, LANES):
        move_vector(target, at + k, source, start + k, adding)
    if whole and not adding:  # the last vector overlaps the one before
        move_vector(target, at + count - LANES, source, start + count - LANES, False)
        return
    for k in range(count & (LANES - 1)):
        earlier = target[at + whole + k] if adding else 0.0
        target[at + whole + k] = earlier + source[start + whole + k]


@inline
def _add_row(job: _Job, part: Any, row: int, at: int, points: Points, blocks: PointBlocks) -> int:
    """Add what a row of scratch holds for its point. Returns where the view's record starts."""
    point = job.points[part.first_row + row]
    size = len(points.tracks.axes)
    lower = (size * (size - 1)) >> 1
    for k in range(size):
        blocks.gradient[point * size + k] += job.scratch[at + k]
        blocks.diagonal[point * size + k] += job.scratch[at + size + k]
    for k in range(lower):
        blocks.lower[point * lower + k] += job.scratch[at + 2 * size + k]
    at += 2 * size + lower
    for slot in range(part.arity):
        target = job.targets[part.first_target + row * part.arity + slot]
        count = size * job.slot_sizes[part.first_slot + slot]
        if target != NONE:
            start = size * wide(points.tracks.columns[target >> 1])
            if target & 1:
                _move(points.couplings, start, job.scratch, at, count, True)
            else:
                _move(points.couplings, start, job.scratch, at, count, False)
        at += count
    return at


@kernel
def _accumulate(worker: thread_pool.Worker, job: _Job, points: Points, blocks: PointBlocks) -> None:
    count = len(job.costs)
    size = len(points.tracks.axes)
    thread = thread_pool.thread_index(worker)
    length = len(job.view_sums) // count
    scratch = thread * _ROWS_AT_ONCE * job.width
    task = thread_pool.first_task(worker)
    while task < count:
        first = points.spans[task]
        last = points.spans[task + 1]
        lower = (size * (size - 1)) >> 1
        clear(blocks.gradient, first * size, last * size)
        clear(blocks.diagonal, first * size, last * size)
        clear(blocks.lower, first * lower, last * lower)
        clear(job.view_sums, task * length, (task + 1) * length)
        cost = 0.0
        for index in range(len(job.parts)):
            part = job.parts[index]
            end = job.bounds[(task + 1) * len(job.parts) + index]
            table = thread * job.table_size + part.table
            for begin in range(job.bounds[task * len(job.parts) + index], end, _ROWS_AT_ONCE):
                # The output is placed so that its row `begin` is the start of the scratch.
                output = job.scratch_address + 8 * (scratch - begin * job.width)
                job.tables[table + part.output], stop = output, min(begin + _ROWS_AT_ONCE, end)
                call_rows(part.code, job.tables_address + 8 * table, begin, stop)
                some = 0.0
                for row in range(begin, stop):
                    at = scratch + (row - begin) * job.width
                    some += job.scratch[at]
                    at = _add_row(job, part, row, at + 1, points, blocks)
                    view = part.first_view + job.views[part.first_row + row] * part.view_size
                    for k in range(0, part.view_size, LANES):
                        move_vector(
                            job.view_sums, task * length + view + k, job.scratch, at + k, True
                        )
                cost += some
        job.costs[task] = cost
        task = thread_pool.next_task(worker)
    thread_pool.join(worker, count)


def _view_runs(partition: Partition) -> NDArray[Any]:
    return partition.shapes.runs[len(partition.others) :]


def spans_of(partition: Partition, track_starts: Indices) -> Indices:
    """Ranges of points with about equal work, so few that their sums stay smaller than W."""
    runs = _view_runs(partition)
    rows = sum(part.batch.count for part in partition.observations)
    view_size = int((runs["count"] * runs["record_size"]).sum())
    most = min(rows // _LEAST_SPAN, 8 * rows // (view_size + 1), partition.processes.most_spans)
    count = max(1, most)
    count = 1 << (count.bit_length() - 1)  # which shares out evenly
    work = track_starts + np.arange(len(track_starts))
    return np.array(work.searchsorted(np.arange(count + 1) * work[-1] // count), np.int32)


class Accumulator:
    """Fills `points.couplings`, `blocks` and the views' records, at whatever `values` holds."""

    def __init__(
        self,
        partition: Partition,
        targets: Indices,
        points: Points,
        blocks: PointBlocks,
        values: Floats,
        threads: int,
    ) -> None:
        parts = partition.observations
        runs = _view_runs(partition)
        self._batches = [part.batch for part in parts]
        self._arguments = (points, blocks)
        self._threads = min(threads, len(points.spans) - 1)
        self._first_view = int(runs["first_record"][0]) if parts else partition.shapes.total_size
        size = partition.point_size
        padded = -(-runs["record_size"] // LANES) * LANES
        view_starts = np.append(0, (runs["count"] * padded).cumsum())
        in_record = [
            np.tile(np.arange(p) < r["record_size"], r["count"])
            for p, r in zip(padded, runs, strict=True)
        ]
        self._in_record = np.flatnonzero(joined(in_record))
        widest = max((size * sum(part.sizes) for part in parts), default=0)
        width = 1 + size * (size + 3) // 2 + widest + int(padded.max(initial=0))
        scratch = aligned_zeros(self._threads * _ROWS_AT_ONCE, -(-width // LANES) * LANES)
        self._ports = [[*part.batch.ports(values), Port(scratch)] for part in parts]
        table = np.zeros(len(parts), _PART)
        arguments = [0]
        row = 0
        target = 0
        for index, (part, ports, run) in enumerate(zip(parts, self._ports, runs, strict=True)):
            own = argument_table(ports)
            view = view_starts[index], padded[index]
            place = len(arguments), len(own) - 3, row, target, run["arity"], run["first_slot"]
            code = observation_kernel(part.batch, part.point_slot, part.kept_slots)
            table[index] = code.address, *place, *view
            arguments += own
            row = row + part.batch.count
            target = target + part.batch.count * run["arity"]
        tables = np.tile(np.array(arguments + [0] * 16, np.int64), (self._threads, 1))
        bounds = [part.points.searchsorted(points.spans) for part in parts]
        self._bounds = np.array(bounds, np.intp).reshape(len(parts), len(points.spans)).T.copy()
        self._sums = aligned_zeros(len(points.spans) - 1, view_starts[-1])
        self._job = _Job(
            table,
            partition.shapes.slot_sizes,
            self._bounds,
            joined([part.points for part in parts]),
            joined([part.views for part in parts]),
            targets,
            tables,
            scratch,
            self._sums,
            np.zeros(len(self._sums)),
            tables.shape[1],
            scratch.shape[1],
            tables.ctypes.data,
            scratch.ctypes.data,
        )

    @cached_property
    def _accumulate(self) -> Callable[[], None]:
        arguments = self._job, *self._arguments
        return partial(
            thread_pool.run, _accumulate, *arguments, threads=self._threads, keep=self._ports
        )

    def linearize(self, records: Floats) -> float:
        """Returns the observations' cost, or NaN if a derivative is not finite."""
        if not self._batches:
            return 0.0
        self._accumulate()
        with np.errstate(all="ignore"):
            records[self._first_view :] = sum_of_rows(self._sums, self._threads)[self._in_record]
            return float(self._job.costs.sum())

    def costliest(self) -> list[Batch]:
        """The observations of the span whose last cost was highest, or NaN."""
        span = np.nan_to_num(self._job.costs, nan=np.inf, posinf=np.inf).argmax()
        ranges = zip(self._batches, self._bounds[span], self._bounds[span + 1], strict=True)
        return [batch.take(np.arange(begin, end)) for batch, begin, end in ranges if end > begin]
