"""Lays out small pieces of one shape for `piecewise.iterate`, and runs that on blocks of them."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.autodiff import callbacks
from factree.autodiff.launch import Port, argument_table
from factree.core.problem import Family
from factree.geometry.poses import translation_size
from factree.linear.lanes import Systems
from factree.linear.qr import QR
from factree.nonlinear import convergence, minimizer, piecewise, state, strategies
from factree.nonlinear.components import Counts
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import step_kernel
from factree.nonlinear.partition import Partition, compact
from factree.nonlinear.piece_evaluator import (
    ARGUMENT,
    ENTRY,
    FOLDED_ROWS,
    MEMBER,
    RUN,
    Layout,
    Workspace,
)
from factree.nonlinear.point_detection import has_many_points
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.memory import address_of_array

OUTCOMES = {
    piecewise.CONVERGED: minimizer.CONVERGED,
    piecewise.ROUNDED: minimizer.ROUNDED,
    piecewise.CONVERGED_BY_TRIAL: minimizer.CONVERGED_BY_TRIAL,
    piecewise.BLOCKED: minimizer.BLOCKED,
    piecewise.STUCK: minimizer.STUCK,
}

_BLOCK_NUMBERS = 1 << 17  # of a block's Jacobians, so that they stay in the cache
_MOST_IN_BLOCK = 1024
# A redundant arm's undamped step leaves its last joints alone, and throws the others too far.
_FIRST_DAMPING_WITHIN_BOUNDS = 1e-2


def _rules(limit: int, *, are_points: bool, is_bounded: bool) -> piecewise.Rules:
    first_damping = strategies.FIRST_DAMPING_OF_POINTS if are_points else 0.0
    return piecewise.Rules(
        limit=min(int(limit), np.iinfo(np.int32).max),
        most_failures=minimizer.MOST_FAILURES_IN_A_ROW,
        most_steps_uphill=minimizer.MOST_STEPS_UPHILL,
        patience=minimizer.PATIENCE,
        keeps_largest_scale=not are_points,
        expects_exact_fit=is_bounded,
        first_damping=_FIRST_DAMPING_WITHIN_BOUNDS if is_bounded else first_damping,
        least_damping=strategies.LEAST_DAMPING,
        least_ratio=strategies.LEAST_RATIO_OF_POINTS if are_points else strategies.LEAST_RATIO,
        least_pivot=QR.LEAST_PIVOT,
        least_curvature=minimizer.LEAST_CURVATURE,
        close_prediction=minimizer.CLOSE_PREDICTION,
        insignificant=minimizer.INSIGNIFICANT,
        short_step=minimizer.SHORT_STEP,
        cost_rounding=minimizer.COST_ROUNDING,
        value_rounding=state.VALUE_ROUNDING,
        zero_cost=minimizer.ZERO_COST,
        ordinary_share=state.ORDINARY_SHARE,
        steady_ratio=state.STEADY_RATIO,
        stale_ratio=state.STALE_RATIO,
        plausible_variance=convergence.PLAUSIBLE_VARIANCE,
        mean_over_median=convergence.MEAN_OVER_MEDIAN,
    )


class Shape:
    """Small pieces of one shape. Their blocks move the array `values`, from any threads."""

    def __init__(
        self,
        partition: Partition,
        chosen: NDArray[np.intp],
        values: Floats,
        criterion_for: Callable[[Counts], Criterion],
        limit: int,
    ) -> None:
        self.chosen = chosen
        self.size = int(partition.unknown_counts[chosen[0]])
        self._problem = problem = partition.problem_of(chosen)
        self._criterion_for = criterion_for
        self._rows = {
            family: own.rows(chosen)[0].reshape(len(chosen), -1)
            for family, own in partition.variables.items()
            if own.counts[chosen[0]]
        }
        self._tables: list[int] = []
        self._ports: list[Port] = []  # which own what the tables point to
        self._local = threading.local()
        self._trial = values.copy()
        self._before_step = np.empty(len(values))
        self._first_unknown = np.full(len(problem.flags), NONE, np.int32)

        counts = [own.counts[chosen] for own in partition.factors if own.counts[chosen[0]]]
        self._starts = np.zeros((len(counts), len(chosen) + 1), np.int32)
        np.cumsum(counts, axis=1, out=self._starts[:, 1:])
        runs, arguments, entries = self._runs()
        self._layout = Layout(
            runs=runs,
            arguments=arguments,
            entries=entries,
            members=self._members(),
            piece_count=len(chosen),
            slot_count=sum(rows.shape[1] for rows in self._rows.values()),
            starts=self._starts,
            rows=np.hstack(list(self._rows.values())),
            first_unknown=self._first_unknown,
            is_held=self._by_unknown(lambda family: family.held, False),
            lower=self._by_unknown(lambda f: f.bounds and f.bounds.lower, -np.inf),
            upper=self._by_unknown(lambda f: f.bounds and f.bounds.upper, np.inf),
            accepted=values,
            trial=self._trial,
            before_step=self._before_step,
        )
        are_points = has_many_points(compact(partition.problem_of(chosen[:1]))[0])
        self._rules = _rules(limit, are_points=are_points, is_bounded=self.is_bounded)
        record_sizes = runs["height"] * runs["width"]
        fitting = _BLOCK_NUMBERS * len(chosen) // int(record_sizes @ self._starts[:, -1])
        length = min(max(fitting // LANES, 1) * LANES, _MOST_IN_BLOCK)
        ends = [*range(0, len(chosen), length), len(chosen)]
        self.blocks = list(map(slice, ends, ends[1:]))
        factor_counts = np.diff(self._starts[:, ends], axis=1)
        self._most_factors = int(factor_counts.sum(axis=0).max())
        self._most_numbers = int((record_sizes @ factor_counts).max())

    @property
    def is_bounded(self) -> bool:
        return len(self._layout.lower) > 0

    def _add_table(self, ports: list[Port]) -> int:
        self._ports += ports
        start = len(self._tables)
        self._tables += argument_table(ports)
        return start

    def _runs(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        runs = []
        entries = list[tuple[int, int]]()
        arguments = list[tuple[int, ...]]()
        for batch in self._problem.batches:
            height = batch.form.residual.size
            width = sum(batch.form.residual.dims) + 1
            first_argument = len(arguments)
            column = 0
            for family, rows in batch.variables:
                if family in self._rows:
                    first_entry = len(entries)
                    entries += [
                        (row * width + column + k, (row * (self.size + 1) + k) * LANES)
                        for row in range(height)
                        for k in range(family.space.dim)
                    ]
                    where = address_of_array(rows), family.variables.start
                    arguments.append((*where, first_entry, len(entries)))
                column += family.space.dim
            table = self._add_table(batch.ports(self._trial))
            outputs = len(self._tables)
            self._tables += [0, height * width, 0, 0, 1, 0]  # the kernel gives addresses
            code = batch.kernel("jacobian").address
            runs.append((code, table, outputs, height, width, first_argument, len(arguments)))
        return np.array(runs, RUN), np.array(arguments, ARGUMENT), np.array(entries, ENTRY)

    def _members(self) -> NDArray[Any]:
        members = []
        slot = unknown = 0
        for family, rows in self._rows.items():
            space = family.space
            count = rows.shape[1]
            unknowns = unknown + space.dim * np.arange(count, dtype=np.int32)
            self._first_unknown[family.variables][rows] = unknowns
            code = table = 0
            if space.manifold:
                in_steps: Indices = np.zeros(family.count, np.int32)
                in_steps[rows] = unknowns + self.size * np.arange(len(rows))[:, np.newaxis]
                before = Port(family.rows_in(self._before_step))
                after = Port(family.rows_in(self._trial))
                table = self._add_table([before, Port(np.empty(0), in_steps), after])
                code = step_kernel(space, family.in_world_axes).address
            sizes = space.dim, space.size, translation_size(space.manifold) or space.dim
            members.append((code, table, slot, count, unknown, family.numbers.start, *sizes))
            slot += count
            unknown += count * space.dim
        return np.array(members, MEMBER)

    def _by_unknown(self, of_family: Callable[[Family], Any], default: float) -> NDArray[Any]:
        """A row for each piece, or none if no family has an array."""
        arrays = {family: of_family(family) for family in self._rows}
        if all(array is None for array in arrays.values()):
            return np.full((0, self.size), default)
        parts = [
            np.full((*rows.shape, family.space.dim), default) if own is None else own[rows]
            for (family, rows), own in zip(self._rows.items(), arrays.values(), strict=True)
        ]
        return np.hstack([part.reshape(len(self.chosen), -1) for part in parts])

    def new_block(self, pieces: slice) -> piecewise.Block:
        count = pieces.stop - pieces.start
        factors = np.diff(self._starts[:, pieces.start : pieces.stop + 1], axis=1)
        residuals = (self._layout.runs["height"] @ factors).astype(np.float64)
        criterion = self._criterion_for(Counts(np.full(count, self.size), residuals, 0))
        largest_diagonal, last_diagonal, proposed, steps = np.zeros((4, count, self.size))
        return piecewise.Block(
            first=pieces.start,
            pieces=np.zeros(count, piecewise.PIECE),
            tolerance=criterion.tolerance,
            sufficient_tolerance=np.maximum(criterion.tolerance, criterion.sufficient_tolerance),
            freedom=criterion.freedom,
            largest_diagonal=largest_diagonal,
            last_diagonal=last_diagonal,
            proposed=proposed,
            steps=steps,
            recent_costs=np.empty((self._rules.patience, count)),
            running=np.empty(count, np.int32),
            moving=np.empty(count, np.int32),
        )

    def _scratch(self) -> tuple[Workspace, Systems]:
        """This thread's."""
        if not hasattr(self._local, "work"):
            layout = self._layout
            self._local.work = Workspace(
                tables=np.array(self._tables, np.int64),
                jacobians=np.empty(self._most_numbers),
                costs=np.empty(self._most_factors),
                origins=np.empty(2 * len(layout.runs), np.int64),
                listed=np.empty(self._most_factors + self.blocks[0].stop * self.size, np.int32),
            )
            most_rows = max(FOLDED_ROWS, int(layout.runs["height"].max()))
            self._local.systems = Systems.of(self.size, most_rows)
        return self._local.work, self._local.systems

    def iterate(self, block: piecewise.Block, done: int, count: int) -> tuple[NDArray[Any], bool]:
        """Make up to `count` iterations after the `done` ones.

        Returns a `piecewise.ENTRY` for each, and whether all the pieces have ended.
        """
        work, systems = self._scratch()
        history = np.zeros(count, piecewise.ENTRY)
        left = piecewise.iterate(self._layout, work, self._rules, block, systems, history, done)
        callbacks.raise_caught()
        return history[: np.count_nonzero(history["tried"])], left == 0
