"""Divides a problem into the factors that observe a point and those that do not."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Problem
from factree.linear import vectors
from factree.linear.records import RecordShapes, record_shapes
from factree.linear.schur.processes import ALONE
from factree.linear.schur.tracks import Tracks, find_tracks, running_total
from factree.runtime.arrays import NONE, Indices
from factree.symbolic.graph import Lists


class Observations(NamedTuple):
    """Factors of one batch that have a point in one argument, sorted by that point.

    Those on the same kept variables form a *view*, and add up to one record.
    """

    batch: Batch
    point_slot: int  # slots count the arguments that are variables
    kept_slots: tuple[int, ...]  # less those that are fixed in all the factors
    points: Indices
    views: Indices  # by factor
    view_variables: Indices  # a row of kept variables for each view

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.batch.form.residual.dims[slot] for slot in self.kept_slots)


def joined(arrays: list[NDArray[Any]]) -> Indices:
    """Flat and end to end, with no copy of a single array."""
    flat = [array.ravel() for array in arrays]
    return flat[0] if len(flat) == 1 else np.concatenate([np.empty(0, np.int32), *flat])


def _repeated(array: Indices, times: int) -> Indices:
    return array if times == 1 else array.repeat(times)


def distinct_rows(
    columns: list[Indices], count: int, bound: int, threads: int = 1
) -> tuple[Indices, Indices]:
    """A number for each row of some columns with entries from NONE to `bound`, and those rows."""
    numbers = np.zeros(count, np.int32)
    table = np.empty((1, 0), np.int32)
    base = bound + 1
    for column in columns:
        keys = column + 1 if len(table) == 1 else numbers.astype(np.int64) * base + 1 + column
        if len(table) * base <= 4 * count + 65536:
            present = np.zeros(len(table) * base, np.bool_)
            present[keys] = True
            used = np.flatnonzero(present)
            numbers = vectors.take(running_total(present), keys, threads)
        else:
            used, inverse = np.unique(keys, return_inverse=True)
            numbers = inverse.astype(np.int32)
        table = np.column_stack([table[used // base], used % base - 1]).astype(np.int32)
    return numbers, table


class KeptSystem(NamedTuple):
    """The records on the kept variables, and the variables of each."""

    factors: Lists
    shapes: RecordShapes


def kept_system(runs: list[tuple[tuple[int, ...], Indices]]) -> KeptSystem:
    """From each run's sizes of variables, and its table with a row of them for each record."""
    tables = [table for _, table in runs]
    lengths = joined([np.full(len(table), table.shape[1], np.int32) for table in tables])
    shapes = record_shapes([(len(table), sizes) for sizes, table in runs])
    return KeptSystem(Lists(running_total(lengths), joined(tables)), shapes)


class Partition:
    """Points and kept variables are numbered apart, each in the order of the problem's.

    `factors` and `shapes` are of the records that this process fills, and `kept` is their sum
    over `processes`.
    """

    processes = ALONE

    def __init__(self, problem: Problem, is_point: NDArray[np.bool_], threads: int = 1) -> None:
        """`is_point` is by variable of the problem's structure."""
        self.problem = problem
        self._threads = threads
        structure = problem.structure
        kept_numbers, self.sizes = self._number_kept(~is_point)
        self.point_count = int(np.count_nonzero(is_point))
        self.has_points = self.processes.total(self.point_count) > 0
        self.point_size = int(structure.sizes[is_point.argmax()]) if self.point_count else 3
        self._point_of, self._kept_of = (
            np.append(np.where(mask, numbers, NONE), np.int32(NONE)).take(structure.numbers)
            for mask, numbers in (
                (is_point, running_total(is_point)[:-1]),
                (~is_point, kept_numbers),
            )
        )
        self.observations: list[Observations] = []
        self.others: list[Batch] = []
        for batch in problem.batches:
            self._divide(batch)
        self.kept = self.factors, self.shapes = kept_system(self._record_runs())

    def _number_kept(self, is_kept: NDArray[np.bool_]) -> tuple[Indices, Indices]:
        """A number for each variable of the structure that is kept, and the size of each number."""
        return running_total(is_kept)[:-1], self.problem.structure.sizes[is_kept]

    def _numbers(self, table: Indices, batch: Batch, slot: int) -> Indices:
        family, rows = batch.variables[slot]
        return vectors.take(table[family.variables], rows, self._threads)

    def _divide(self, batch: Batch) -> None:
        is_left = np.ones(batch.count, np.bool_)
        for slot, (family, _) in enumerate(batch.variables):
            if self._point_of[family.variables].max() == NONE:
                continue
            part = batch
            points = self._numbers(self._point_of, batch, slot)
            is_left &= points == NONE
            if points[0] == NONE or (points[1:] < points[:-1]).any():
                rows = np.argsort(points, kind="stable")[np.count_nonzero(points == NONE) :]
                part = batch.take(rows)
                points = points[rows]
            if part.count:
                self.observations.append(self._observations(part, slot, points))
        if is_left.any():
            self.others.append(batch if is_left.all() else batch.take(np.flatnonzero(is_left)))

    def _observations(self, batch: Batch, point_slot: int, points: Indices) -> Observations:
        slots = (slot for slot in range(len(batch.variables)) if slot != point_slot)
        columns = {slot: self._numbers(self._kept_of, batch, slot) for slot in slots}
        columns = {slot: column for slot, column in columns.items() if column.max() != NONE}
        views = distinct_rows(list(columns.values()), batch.count, len(self.sizes), self._threads)
        return Observations(batch, point_slot, tuple(columns), points, *views)

    def _record_runs(self) -> list[tuple[tuple[int, ...], Indices]]:
        """For `kept_system`: the other factors, then the views."""
        runs = [
            (batch.form.residual.dims, self._kept_of.take(np.column_stack(batch.members())))
            for batch in self.others
        ]
        return runs + [(part.sizes, part.view_variables) for part in self.observations]

    def tracks(self, order: Indices | None = None) -> tuple[Tracks, Indices]:
        """With the kept variables renumbered in the given order; see `find_tracks`."""
        sizes = self.sizes
        rank = np.append(np.arange(len(self.sizes)), NONE).astype(np.int32)
        if order is not None:
            sizes = sizes[order]
            rank[order] = rank[:-1].copy()
        parts = self.observations
        points = joined([_repeated(part.points, len(part.kept_slots)) for part in parts])
        variables = joined(
            [vectors.take(rank[p.view_variables], p.views, self._threads) for p in parts]
        )
        return find_tracks(self.point_count, self.point_size, sizes, points, variables)

    def first_unknowns(self, kept_firsts: Indices) -> Indices:
        """By variable of the problem, given those of the kept ones, which the points' follow."""
        points = self._point_of * np.int32(self.point_size) + np.int32(self.sizes.sum())
        kept = np.append(kept_firsts, np.int32(NONE)).take(self._kept_of)
        return np.where(self._point_of == NONE, kept, points)
