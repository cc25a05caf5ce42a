"""A batch solve with constraints or bounds."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.batch.constrained_start import off_singular_bounds, relaxed_start, within_bounds
from factree.batch.constraints import Constraints, without_constraints
from factree.batch.newton import perturb, try_newton
from factree.batch.options import Options
from factree.batch.piecewise import are_all_small, solve_within_bounds
from factree.batch.solution import Solution
from factree.batch.unstarted import start_failure, unable_to_start
from factree.batch.warm_start import earlier_multipliers
from factree.core.between_factors import between_factors_of
from factree.core.graph import Graph, refuse_constraints
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Batch, Problem
from factree.core.table import HAS_VALUE
from factree.core.untraced import refuse_finite_differences
from factree.errors import Interrupted
from factree.initialize.guesses import chains_of, complete
from factree.nonlinear import scaling
from factree.nonlinear.augmented_lagrangian import INFEASIBLE, OPTIMAL, AugmentedLagrangian
from factree.nonlinear.bounded_solver import BoundedSolver
from factree.nonlinear.components import Pieces
from factree.nonlinear.conflict import name_conflict
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import INTERRUPTED, STOPPED, Descent, Outcome, out_of_iterations
from factree.nonlinear.sparse_solver import analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Mask

_ITERATIONS = 2000
_LOOSEST_TOLERANCE = 1e-10  # multipliers are only as exact as its root
_EXACT = 1e6  # a weight over a deviation; its error in a covariance is 1 / _EXACT**2
_BETTER = 1e-8  # the part of its cost that a second start must gain
_PERTURBATION = 0.01  # of the typical residual
_MOST_IN_TURN = 64  # pieces; setting up each takes a pass over the whole graph


def _require_supported(graph: Graph, problem: Problem, options: Options) -> None:
    if options.method != "levenberg-marquardt":
        refuse_constraints(graph, f"method={options.method!r}")
    if options.linear_solver not in ("auto", "cholesky", "qr"):
        refuse_constraints(graph, f"linear_solver={options.linear_solver!r}")
    if has_hypotheses(problem):
        refuse_constraints(graph, "A solve with mixtures or switches")
    for batch in problem.batches:
        if any(family.bounds for family, _ in batch.variables):
            refuse_finite_differences(batch.form.residual)


def _suits_newton(problem: Problem, options: Options) -> bool:
    """A fit with only bounds is better off with the safeguards of Levenberg-Marquardt."""
    return options.linear_solver != "qr" and any(batch.form.constraint for batch in problem.batches)


class _Failure(NamedTuple):
    pieces: Mask
    reason: str


class _ConstrainedSearch:
    """Newton's method is tried on a single piece, and the augmented Lagrangian where that fails.
    Many pieces are solved together, and then those that are not yet solved without the rest.

    Masks of pieces have a last entry for the factors whose variables are all fixed.
    """

    def __init__(
        self,
        pieces: Pieces,
        guess: Floats,
        options: Options,
        clock: Stopwatch,
        earlier: Solution | None = None,
    ) -> None:
        self._is_warm = earlier is not None
        self._pieces = pieces
        self._options = options
        self._clock = clock
        self._guess = guess
        self._values = guess.copy()
        self._descent = Descent(LevenbergMarquardt, 0.0, clock.began, options.callback)
        self._analysis = options.earlier
        self._multipliers = {
            batch: earlier_multipliers(batch, earlier)
            for batch in pieces.problem.batches
            if batch.form.constraint
        }
        self._weights = {batch: np.zeros_like(own) for batch, own in self._multipliers.items()}
        self._is_solved = np.zeros(pieces.count + 1, np.bool_)
        self._is_solved[NONE] = NONE not in pieces.of_factors
        self._has_started = np.ones_like(self._is_solved)
        self._may_be_saddle = np.zeros_like(self._is_solved)
        self._is_infeasible = np.zeros_like(self._is_solved)
        self._failures: list[_Failure] = []
        self._start = "guess"
        self._cost: float | None = None  # if one solve has found that of the whole

    def _tolerance(self, unknown_count: float) -> float:
        if self._options.tolerance is not None:
            return self._options.tolerance
        return min(self._options.tolerance_for(unknown_count), _LOOSEST_TOLERANCE)

    def _keep(
        self, parts: dict[Batch, Mask], multipliers: Floats, is_active: Mask, deviations: Floats
    ) -> None:
        """The arrays are by row."""
        weights = is_active * _EXACT * scaling.reciprocals(deviations)
        end = 0
        for batch, is_in in parts.items():
            size = batch.form.residual.size
            rows = slice(end, end + size * int(np.count_nonzero(is_in)))
            end = rows.stop
            if batch.form.constraint:
                self._multipliers[batch][is_in] = multipliers[rows].reshape(-1, size)
                self._weights[batch][is_in] = weights[rows].reshape(-1, size)

    def _multipliers_by_row(self, parts: dict[Batch, Mask]) -> Floats:
        return np.concatenate(
            [
                self._multipliers[batch][is_in].ravel()
                if batch.form.constraint
                else np.zeros(np.count_nonzero(is_in) * batch.form.residual.size)
                for batch, is_in in parts.items()
            ]
        )

    def _solved_pieces(self, method: AugmentedLagrangian, parts: dict[Batch, Mask]) -> Mask:
        """Those that meet the optimality conditions by their own measure."""
        pieces = self._pieces
        solver = method.solver
        count = pieces.count + 1
        of_batches = dict(zip(pieces.problem.batches, pieces.of_batches, strict=True))
        of_factors = [of_batches[batch][is_in] % count for batch, is_in in parts.items()]
        sizes = [batch.form.residual.size for batch in parts]
        of_rows = np.concatenate(list(map(np.repeat, of_factors, sizes)))
        solver.linearize()
        costs = np.bincount(np.concatenate(of_factors), solver.penalty.costs, count)
        step = solver.solve(0.0)
        excess = -solver.gradient() * step.vector / 2 - solver.rounding_costs()
        decreases = np.append(pieces.sum_variables(solver.state.sum_by_variable(excess)), 0.0)
        tolerances = [*map(self._tolerance, pieces.counts.unknowns.tolist()), 0.0]
        is_unmet = np.bincount(of_rows, method.is_unmet(of_rows), count) > 0
        return np.asarray(~is_unmet & (decreases <= costs * tolerances))

    def _ends_by_newton(
        self, problem: Problem, parts: dict[Batch, Mask], chosen: Mask, limit: int
    ) -> bool:
        """Not if it gives up, or cannot start."""
        descent = self._descent
        is_first = not descent.history
        warm = self._multipliers_by_row(parts) if self._is_warm else None
        attempt = try_newton(
            problem, self._values, warm, descent, limit, self._options, self._clock
        )
        self._analysis = attempt.analysis if is_first else self._analysis
        if not attempt.converged and (descent.may_go_on(limit) or not np.isfinite(attempt.cost)):
            return False
        self._keep(parts, attempt.multipliers, attempt.is_active, attempt.deviations)
        self._is_solved |= chosen & attempt.converged
        self._may_be_saddle[chosen] = not attempt.is_convex
        if not attempt.converged:
            outcome = STOPPED if descent.was_stopped else out_of_iterations(limit)
            self._failures.append(_Failure(chosen, outcome.reason))
        elif problem.batches == self._pieces.problem.batches:
            self._cost = attempt.cost
        return True

    def _part(self, chosen: Mask) -> tuple[Problem, dict[Batch, Mask]]:
        """The problem of some pieces, and which factors of each batch are in it."""
        pieces = self._pieces
        masks = zip(pieces.problem.batches, (chosen[own] for own in pieces.of_batches), strict=True)
        parts = {batch: is_in for batch, is_in in masks if is_in.any()}
        batches = [
            batch if is_in.all() else batch.take(np.flatnonzero(is_in))
            for batch, is_in in parts.items()
        ]
        return replace(pieces.problem, batches=batches), parts

    def _solve(self, chosen: Mask, start: Floats) -> list[Mask]:
        """Returns the sets of pieces that are left to solve."""
        pieces = self._pieces
        options = self._options
        problem, parts = self._part(chosen)
        descent = self._descent
        unknown_count = pieces.unknown_counts[chosen[:-1]].max(initial=0)
        descent.criterion = Criterion(self._tolerance(unknown_count))
        limit = options.max_iterations
        last = len(descent.history) + _ITERATIONS if limit is None else limit
        is_suited = _suits_newton(problem, options) and np.count_nonzero(chosen[:-1]) == 1
        if is_suited and self._ends_by_newton(problem, parts, chosen, last):
            return []
        self._clock.start("analyze")
        analysis = analyze_problem(problem, options.threads, self._analysis, options.ordering)
        if not descent.history:
            self._analysis = analysis
        self._clock.start("compile")
        name = options.linear_solver
        solver = BoundedSolver(problem, analysis, self._values, self._clock, None, name)
        self._values = solver.values
        method = AugmentedLagrangian(solver)
        outcome = method.run(descent, last)
        penalty = method.penalty
        is_active = (penalty.multipliers != 0) | penalty.is_two_sided
        self._keep(parts, penalty.multipliers, is_active, method.deviations)
        is_alone = np.count_nonzero(chosen) == 1
        solved = chosen & (outcome.converged if is_alone else self._solved_pieces(method, parts))
        self._is_solved |= solved
        self._may_be_saddle |= solved & penalty.multipliers.any()
        if not (left := chosen & ~solved).any():
            return []
        if is_alone or descent.was_stopped or len(descent.history) == limit:
            self._failures.append(_Failure(left, self._explained(outcome, method, limit).reason))
            self._is_infeasible[left] = outcome == INFEASIBLE
            return []
        if not outcome.converged:  # what the others did to these pieces is no start for them
            self._values = pieces.where(left[:-1], start, self._values)
        if solved.any():
            return [left]
        is_early = left.cumsum() <= np.count_nonzero(left) // 2
        return [left & ~is_early, left & is_early]

    def _explained(
        self, outcome: Outcome, method: AugmentedLagrangian, limit: int | None
    ) -> Outcome:
        if outcome == INFEASIBLE:
            return Outcome(False, f"{outcome.reason}, as these conflict: {name_conflict(method)}")
        if outcome.converged:  # as a whole, and nothing is left for its pieces
            return STOPPED if self._descent.was_stopped else out_of_iterations(limit or 0)
        return outcome

    def _solve_all(self, chosen: Mask) -> None:
        """Pieces take no turns under a limit on the iterations, which the first might use up."""
        start = self._values.copy()
        count = np.count_nonzero(chosen[:-1])
        takes_turns = 1 < count <= _MOST_IN_TURN and self._options.max_iterations is None
        waiting = [chosen] if chosen.any() else []
        if takes_turns and _suits_newton(self._pieces.problem, self._options):
            waiting = [np.arange(len(chosen)) == piece for piece in np.flatnonzero(chosen)[::-1]]
        while waiting and not self._descent.was_stopped:
            waiting += self._solve(waiting.pop(), start)

    def _costs(self) -> Floats:
        """Of each piece's measurements."""
        pieces = self._pieces
        evaluator = Evaluator(without_constraints(pieces.problem), self._values, 1)
        evaluator.cost()
        parts = zip(pieces.problem.batches, pieces.of_batches, strict=True)
        owners = [own for batch, own in parts if not batch.form.constraint]
        of_factors = np.concatenate([np.empty(0, np.int32), *owners]) % (pieces.count + 1)
        return np.bincount(of_factors, evaluator.costs, pieces.count + 1).astype(np.float64)

    def _solve_again(self, chosen: Mask, start: Floats) -> bool:
        """Each piece keeps the better of its two results. Returns whether any gained."""
        pieces = self._pieces
        chosen = chosen & np.append(~unable_to_start(pieces, start), False)
        values = self._values
        costs = self._costs()
        was_solved = self._is_solved
        earlier = [
            {batch: rows.copy() for batch, rows in table.items()}
            for table in (self._multipliers, self._weights)
        ]
        self._values = pieces.where(chosen[:-1], start, values)
        self._is_solved = was_solved & ~chosen
        self._is_warm = False
        try:
            self._solve_all(chosen)
        finally:  # also after Ctrl-C
            is_lower = self._costs() < (1 - _BETTER) * costs
            is_better = chosen & self._is_solved & (is_lower | ~was_solved)
            self._values = pieces.where(is_better[:-1], self._values, values)
            self._is_solved = was_solved | is_better
            self._cost = None
            of_batches = dict(zip(pieces.problem.batches, pieces.of_batches, strict=True))
            for table, before in zip((self._multipliers, self._weights), earlier, strict=True):
                for batch, rows in before.items():
                    np.copyto(table[batch], rows, where=~is_better[of_batches[batch], np.newaxis])
        return bool(is_better.any())

    def _break_symmetry(self) -> None:
        """No step leaves a plane of symmetry, such as a line through an obstacle's centre. So a
        start in it can end at a saddle, or find no feasible values."""
        pieces = self._pieces
        is_in_doubt = np.where(self._is_solved, self._may_be_saddle, self._is_infeasible)
        is_in_doubt[NONE] = False
        if not is_in_doubt.any():
            return
        problem, parts = self._part(is_in_doubt)
        squares = 2 * self._costs()[:-1] / pieces.unknown_counts
        deviations = _PERTURBATION * np.sqrt(np.where(squares, squares, 1.0))[pieces.of_variables]
        multipliers = self._multipliers_by_row(parts)
        options = self._options._replace(earlier=self._analysis)
        if found := perturb(problem, self._values, multipliers, deviations, options, self._clock):
            is_saddle = np.append(pieces.sum_variables(found.is_concave) > 0, False)
            if (chosen := is_in_doubt & (is_saddle | ~self._is_solved)).any():
                self._solve_again(chosen, found.values)

    def _may_go_on(self) -> bool:
        limit = self._options.max_iterations
        return not self._descent.was_stopped if limit is None else self._descent.may_go_on(limit)

    def _leave_out_unstarted(self) -> None:
        """If no piece can start, the first descent raises the error."""
        pieces = self._pieces
        if pieces.count > 1 and not (failed := unable_to_start(pieces, self._guess)).all():
            self._has_started[:-1] = ~failed
            if failed.any():
                reason = start_failure(pieces, failed, self._guess)
                self._failures.append(_Failure(~self._has_started, reason))

    def run(self, relaxation: Floats | None) -> Solution:
        """The guess may have been chosen to pass an obstacle on one side, so `relaxation` is only
        a second start."""
        self._leave_out_unstarted()
        try:
            with np.errstate(all="ignore"):  # a step that overflows simply fails
                self._solve_all(self._has_started & ~self._is_solved)
                is_unlimited = self._options.max_iterations is None and self._may_go_on()
                if relaxation is not None and is_unlimited:
                    has_gained = self._solve_again(self._has_started, relaxation)
                    self._start = "relaxation" if has_gained else "guess"
                if self._may_go_on():
                    self._break_symmetry()
        except KeyboardInterrupt:
            raise Interrupted(self._solution(INTERRUPTED.reason)) from None
        return self._solution(self._reason())

    def _reason(self) -> str:
        """The first failure of a piece that could not start, and of one that could."""
        if self._is_solved.all():
            return OPTIMAL.reason
        is_left = ~self._is_solved
        reasons = [
            next((each.reason for each in self._failures if own[each.pieces].any()), STOPPED.reason)
            for own in (~self._has_started, is_left & self._has_started)
            if own.any()
        ]
        if (count := self._pieces.count) > 1 and (left := np.count_nonzero(is_left[:-1])):
            reasons.append(f"{left:,} of {count:,} independent pieces did not converge")
        return "; ".join(reasons)

    def _solution(self, reason: str) -> Solution:
        problem = self._pieces.problem
        of_variables = self._pieces.of_variables
        flags = problem.flags | (of_variables != NONE) * np.uint8(HAS_VALUE)
        measured = without_constraints(replace(problem, values=self._guess, flags=flags))
        is_converged = self._is_solved[of_variables] | (of_variables == NONE)
        cost = float(self._costs()[self._has_started].sum()) if self._cost is None else self._cost
        self._clock.start("")
        return Solution(
            cost=cost,
            converged=bool(self._is_solved.all()),
            reason=reason,
            history=self._descent.history,
            times=dict(self._clock.seconds),
            start=self._start,
            problem=measured,
            threads=self._options.threads,
            analysis=self._analysis,
            values=self._values,
            guess=self._guess,
            linear_solver="qr" if self._options.linear_solver == "qr" else "cholesky",
            constraints=Constraints(self._multipliers, self._weights, is_converged),
        )


def solve_constrained(graph: Graph, options: Options, earlier: Solution | None) -> Solution:
    """The graph already has the values of `earlier`."""
    problem = Problem.of(graph, takes_constraints=True)
    _require_supported(graph, problem, options)
    return solve_constrained_problem(problem, options, earlier)


def solve_constrained_problem(
    problem: Problem, options: Options, earlier: Solution | None = None
) -> Solution:
    """The problem and the options must be of the kinds that `solve_constrained` takes."""
    clock = Stopwatch("initialize")
    given = problem.values
    problem = replace(problem, values=within_bounds(problem, given))
    is_complete = bool((problem.flags & HAS_VALUE).all())
    needs_chains = options.initialize and (earlier is None or not is_complete)
    chains = chains_of(problem, between_factors_of(problem)) if needs_chains else None
    guess = complete(problem, chains)
    guess = guess if guess is problem.values else within_bounds(problem, guess)
    pieces = Pieces(problem)
    if earlier is None or not np.array_equal(guess, given):  # a solution's values are finite
        guess = off_singular_bounds(pieces, guess)
    relaxation = relaxed_start(problem, guess, options) if chains and earlier is None else None
    has_only_bounds = not any(batch.form.constraint for batch in problem.batches)
    if has_only_bounds and relaxation is None and are_all_small(pieces, options):
        return solve_within_bounds(pieces, guess, options, clock)
    return _ConstrainedSearch(pieces, guess, options, clock, earlier).run(relaxation)
