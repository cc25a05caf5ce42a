"""Solves each connected piece of a problem as if it were alone.

Small pieces share compiled blocks. The others are cut out and solved in turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.batch.constraints import Constraints
from factree.batch.options import Options
from factree.batch.piece_history import STEP, MergedHistory
from factree.batch.search import Setup
from factree.batch.solution import Solution
from factree.batch.solver_choice import WITH_PIVOTS
from factree.batch.unstarted import NOT_FINITE, start_error, start_failure
from factree.batch.verdict import NOT_UNIQUE
from factree.core.problem import Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.errors import Interrupted, NumericalError, UnderconstrainedError
from factree.initialize.starts import may_need_start
from factree.nonlinear.components import Counts, Pieces
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import (
    CONVERGED,
    CONVERGED_BY_TRIAL,
    INTERRUPTED,
    ROUNDED,
    STOPPED,
    Iteration,
    Outcome,
    out_of_iterations,
)
from factree.nonlinear.partition import Partition, compact
from factree.nonlinear.timing import Stopwatch
from factree.runtime import thread_pool
from factree.runtime.arrays import NONE, Floats, Mask

Solver: TypeAlias = Callable[[Problem, Options], Solution]

_MOST_UNKNOWNS = 64  # past this, a dense factorisation loses more than a set-up costs
_FEWEST_SMALL = 16  # fewer are not worth compiling the blocks' kernel for
_MOST_IN_TURN = 1000  # of small pieces; each takes a good part of a millisecond to set up
_ITERATIONS_PER_CALL = 128  # between looks at Ctrl-C
_MOST_REASONS = 3
_EVIDENCE = [CONVERGED, ROUNDED, CONVERGED_BY_TRIAL]  # from strong to weak
_NOT_BEGUN = Outcome(False, "it was not begun")


def _blocks_can_serve(options: Options) -> bool:
    return options.method == "levenberg-marquardt" and options.linear_solver in ("auto", "qr")


def is_separable(pieces: Pieces, options: Options) -> bool:
    """An ordering by variables is one of the whole problem."""
    if pieces.count < 2 or not isinstance(options.ordering, str):
        return False
    return bool(
        _blocks_can_serve(options)
        or pieces.count <= _MOST_IN_TURN
        or np.count_nonzero(pieces.unknown_counts <= _MOST_UNKNOWNS) <= _MOST_IN_TURN
    )


def are_all_small(pieces: Pieces, options: Options) -> bool:
    """Whether blocks can take the whole problem, as bounds need."""
    return (
        pieces.count >= _FEWEST_SMALL
        and _blocks_can_serve(options)
        and isinstance(options.ordering, str)
        and pieces.unknown_counts.max() <= _MOST_UNKNOWNS
    )


class PiecewiseSolve:
    """`solve` is for a problem of one piece. Without it, all the pieces must be small."""

    def __init__(
        self, pieces: Pieces, setup: Setup, options: Options, solve: Solver | None
    ) -> None:
        problem, chains, self._guess, clock = setup
        self._pieces = pieces
        self._options = options
        self._clock = clock
        self._solve = solve
        self._values = self._guess.copy()
        self._is_small = pieces.unknown_counts <= _MOST_UNKNOWNS
        if solve is not None:
            self._is_small &= _blocks_can_serve(options)
            if options.initialize and np.count_nonzero(self._is_small) >= _FEWEST_SMALL:
                self._is_small &= ~may_need_start(pieces, chains, self._guess)
            self._is_small &= np.count_nonzero(self._is_small) >= _FEWEST_SMALL
        self._partition = Partition(pieces)
        self._outcomes = {_NOT_BEGUN: 0}
        self._endings = np.zeros(pieces.count, np.int32)  # numbers in `_outcomes`
        self._is_singular = np.zeros(pieces.count, np.bool_)
        self._errors: list[Exception] = []
        self._history = MergedHistory(self._constant_cost(), clock.began, options.callback)
        self._start = "guess"
        self._linear_solver = "qr" if options.linear_solver == "qr" else "dense-qr"
        calls_python = any(batch.form.residual.calls_python for batch in problem.batches)
        self._threads = 1 if calls_python else options.threads
        self._iterations_per_call = 1 if calls_python else _ITERATIONS_PER_CALL

    def _constant_cost(self) -> float:
        """That of the factors whose variables are all fixed."""
        problem = self._pieces.problem
        batches = [
            batch.take(np.flatnonzero(own == NONE))
            for batch, own in zip(problem.batches, self._pieces.of_batches, strict=True)
            if own.min() == NONE
        ]
        constant = replace(problem, batches=batches)
        if not np.isfinite(cost := Evaluator(constant, self._guess, 1).cost()):
            raise start_error(constant, self._guess)
        return cost

    def _end(self, chosen: Any, outcome: Outcome) -> None:
        self._endings[chosen] = self._outcomes.setdefault(outcome, len(self._outcomes))

    def _ended_with(self, outcome: Outcome) -> Mask:
        is_so: Mask = self._endings == self._outcomes.get(outcome, NONE)
        return is_so

    def _criterion(self, counts: Counts) -> Criterion:
        tolerance = np.full(len(counts.unknowns), self._options.tolerance_for(counts.unknowns[0]))
        return Criterion.of(tolerance, counts, self._options.tolerance)

    def _solve_small(self, *, is_last: bool) -> None:
        # Imported here, so that a graph with a stray piece does not wait for them.
        from factree.nonlinear import piecewise
        from factree.nonlinear.piece_layout import OUTCOMES, Shape

        self._clock.start("compile")
        limit = self._options.iterations_for(_MOST_UNKNOWNS)
        outcomes = OUTCOMES | {
            piecewise.RUNNING: _NOT_BEGUN,
            piecewise.OUT_OF_ITERATIONS: out_of_iterations(limit),
            piecewise.NOT_FINITE: NOT_FINITE,
        }
        endings = np.full(self._pieces.count, piecewise.RUNNING, np.uint8)
        is_live = is_last and self._options.callback is not None
        count = 1 if is_live else self._iterations_per_call
        is_cancelled = False

        def descend(shape: Shape, pieces: slice) -> Iterator[tuple[NDArray[Any], float]]:
            """The steps of each call, and the cost after them."""
            block = shape.new_block(pieces)
            done = 0
            has_ended = False
            while not (has_ended or is_cancelled):
                entries, has_ended = shape.iterate(block, done, count)
                done += count
                endings[shape.chosen[pieces]] = block.pieces["ending"]
                if not shape.is_bounded:  # a bound may hold what the factors leave free
                    self._is_singular[shape.chosen[pieces]] = block.pieces["is_singular"]
                cost = float(block.pieces["cost"].sum())
                steps = np.empty(len(entries), STEP)
                gains = entries["gain"]
                steps["cost"] = cost
                steps["cost"][:-1] += gains[:0:-1].cumsum()[::-1]
                steps["predicted"] = entries["predicted"]
                steps["accepted"] = entries["accepted"]
                yield steps, cost

        shapes = [
            Shape(self._partition, chosen, self._values, self._criterion, limit)
            for chosen in self._partition.by_shape(self._is_small)
        ]
        descents = [descend(shape, pieces) for shape in shapes for pieces in shape.blocks]
        self._clock.start("iterate")
        try:
            if is_live:
                self._history.follow_together(descents, self._threads)
            else:
                for calls in thread_pool.map_items(list, descents, self._threads):
                    self._history.add(np.concatenate([steps for steps, _ in calls]), calls[-1][1])
        finally:
            is_cancelled = True
            for ending in np.flatnonzero(np.bincount(endings[self._is_small])).tolist():
                self._end(self._is_small & (endings == ending), outcomes[ending])

    def _keep(self, piece: int, solution: Solution, kept: dict[str, Any]) -> None:
        for name, rows in kept.items():
            own = solution.problem.families[name].rows_in(solution.values)
            self._pieces.problem.families[name].rows_in(self._values)[rows] = own
        reason = solution.reason
        self._is_singular[piece] = NOT_UNIQUE in reason
        self._end(piece, Outcome(solution.converged, reason.removesuffix(f"; {NOT_UNIQUE}")))
        self._history.add_iterations(solution.history, solution.cost)
        for phase, seconds in solution.times.items():
            self._clock.move(seconds, phase)
        self._start = solution.start
        if self._linear_solver in WITH_PIVOTS:  # any other says less of the rank, so it stays
            self._linear_solver = solution.linear_solver

    def _solve_alone(self, piece: int, *, is_last: bool) -> None:
        assert self._solve is not None
        whole = self._partition.problem_of(np.array([piece]))
        problem, kept = compact(replace(whole, values=self._guess))
        problem.flags[problem.flags & FIXED != 0] |= HAS_VALUE  # which other pieces may share
        callback: Callable[[Iteration], object] | None = None
        if is_last and self._options.callback is not None:
            callback = self._history.follow
        options = self._options._replace(callback=callback, earlier=None)
        try:
            self._keep(piece, self._solve(problem, options), kept)
        except Interrupted as stop:
            self._keep(piece, stop.solution, kept)
            raise
        except (NumericalError, UnderconstrainedError) as error:
            if self._history.is_calling_back:
                raise
            self._errors.append(error)
            is_singular = isinstance(error, UnderconstrainedError)
            self._end(piece, Outcome(False, str(error).rstrip(".")) if is_singular else NOT_FINITE)

    def _failure(self, outcome: Outcome) -> str:
        failed = self._ended_with(outcome)
        if outcome == NOT_FINITE:
            return start_failure(self._pieces, failed, self._guess)
        return f"{outcome.reason}, for {self._pieces.name_variables(failed)}"

    def _reason(self, is_converged: Mask) -> str:
        if is_converged.all():
            reason = max(filter(_EVIDENCE.__contains__, self._outcomes), key=_EVIDENCE.index).reason
        else:
            failures = [outcome for outcome in self._outcomes if not outcome.converged]
            reasons = map(self._failure, failures[1 : 1 + _MOST_REASONS])
            left = f"{np.count_nonzero(~is_converged):,} of {len(is_converged):,}"
            reason = "; ".join([*reasons, f"{left} independent pieces did not converge"])
        if (is_singular := self._is_singular & is_converged).any():
            return f"{reason}; {NOT_UNIQUE}, for {self._pieces.name_variables(is_singular)}"
        return f"{reason}; {NOT_UNIQUE}" if self._pieces.has_unused_variable() else reason

    def _solution(self, outcome: Outcome | None, cost: float) -> Solution:
        is_converged = np.array([outcome.converged for outcome in self._outcomes])[self._endings]
        is_stopped = outcome is not None and not is_converged.all()
        reason = outcome.reason if outcome and is_stopped else self._reason(is_converged)
        self._clock.start("")
        return Solution(
            cost=cost,
            converged=bool(is_converged.all()),
            reason=reason,
            history=self._history.iterations,
            times=dict(self._clock.seconds),
            start=self._start,
            problem=self._pieces.problem,
            threads=self._options.threads,
            values=self._values,
            guess=self._guess,
            linear_solver=self._linear_solver,
            converged_variables=np.append(is_converged, True)[self._pieces.of_variables],
        )

    def run(self) -> Solution:
        """The part with the most unknowns goes last, since the callback can follow only that."""
        sizes = self._pieces.unknown_counts
        others = np.flatnonzero(~self._is_small)
        parts = [(int(sizes[piece]), piece) for piece in others.tolist()]
        if self._is_small.any():
            parts.append((int(sizes[self._is_small].sum()), NONE))
        parts.sort()
        try:
            for part in parts:
                if part[1] == NONE:
                    self._solve_small(is_last=part is parts[-1])
                else:
                    self._solve_alone(part[1], is_last=part is parts[-1])
            self._history.finish()
        except KeyboardInterrupt:
            self._values = self._values.copy()  # helper threads may still be writing
            evaluator = Evaluator(self._pieces.problem, self._values, 1)
            evaluator.cost()
            raise Interrupted(self._solution(INTERRUPTED, np.nansum(evaluator.costs))) from None
        is_unsolved = self._ended_with(NOT_FINITE)
        failed_count = np.count_nonzero(is_unsolved & self._is_small) + len(self._errors)
        if failed_count == len(sizes) or (failed_count and not self._options.isolates_failures):
            if not is_unsolved.any():
                raise self._errors[0]
            raise start_error(self._pieces.subproblem(is_unsolved), self._guess)
        return self._solution(STOPPED if self._history.was_stopped else None, self._history.cost)


def solve_within_bounds(
    pieces: Pieces, guess: Floats, options: Options, clock: Stopwatch
) -> Solution:
    """For pieces that `are_all_small`, with bounds and no other constraints."""

    def with_bounds(solution: Solution) -> Solution:
        assert solution.converged_variables is not None
        return replace(solution, constraints=Constraints({}, {}, solution.converged_variables))

    clock.start("analyze")
    setup = Setup(pieces.problem, [], guess, clock)
    options = options._replace(isolates_failures=True)
    try:
        return with_bounds(PiecewiseSolve(pieces, setup, options, None).run())
    except Interrupted as stop:
        raise Interrupted(with_bounds(stop.solution)) from None
