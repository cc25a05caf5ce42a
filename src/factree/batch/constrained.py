"""A batch solve with constraints or bounds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from factree.batch.constraints import Constraints
from factree.batch.newton import try_newton
from factree.batch.options import Options
from factree.batch.piecewise import are_all_small, solve_within_bounds
from factree.batch.solution import Solution
from factree.batch.solver import solve_batch
from factree.batch.warm_start import earlier_multipliers
from factree.core.between_factors import between_factors_of
from factree.core.graph import Graph, refuse_constraints
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Batch, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.untraced import refuse_finite_differences
from factree.errors import Interrupted, InvalidValueError
from factree.initialize.guesses import chains_of, complete, with_values
from factree.initialize.starts import guess_is_close, pose_chains
from factree.nonlinear import scaling
from factree.nonlinear.active_set_newton import may_go_on
from factree.nonlinear.augmented_lagrangian import INFEASIBLE, OPTIMAL, AugmentedLagrangian
from factree.nonlinear.bounded_solver import BoundedSolver
from factree.nonlinear.components import Pieces
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import STOPPED, Descent, Outcome, out_of_iterations
from factree.nonlinear.sparse_solver import analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Mask

_ITERATIONS = 2000
_LOOSEST_TOLERANCE = 1e-10  # multipliers are only as exact as its root
_EXACT = 1e6  # a weight over a deviation; its error in a covariance is 1 / _EXACT**2
_CONFLICTING = 1e-3  # of the largest violation
_MOST_NAMED = 5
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


def _within_bounds(problem: Problem, values: Floats) -> Floats:
    moved = values.copy()
    for family in problem.families.values():
        if family.bounds is not None:
            own = family.rows_in(moved)
            flags = problem.flags[family.variables, np.newaxis]
            is_held = (flags & FIXED != 0) | (False if family.held is None else family.held)
            inside = family.bounds.clip(own)
            if (is_stuck := (is_held & (flags & HAS_VALUE != 0) & (inside != own)).any(1)).any():
                raise InvalidValueError(
                    f"{family.keys(is_stuck)} is fixed outside its bounds. Free it, or move it."
                )
            own[:] = inside
    return moved


def _measurements(problem: Problem) -> Problem:
    return replace(problem, batches=[b for b in problem.batches if not b.form.constraint])


def _suits_newton(problem: Problem, options: Options) -> bool:
    """A fit with only bounds is better off with the safeguards of Levenberg-Marquardt."""
    return options.linear_solver != "qr" and any(batch.form.constraint for batch in problem.batches)


def _conflict(method: AugmentedLagrangian) -> str:
    """The constraints that stay violated, and the bounds that their variables push against."""
    solver = method.solver
    problem = solver.problem
    penalty = method.penalty
    sizes = method.errors() / method.deviations * method.is_unmet()
    is_conflicting = sizes > _CONFLICTING * sizes.max()
    found = [
        (batch, row)
        for batch, rows in zip(problem.batches, penalty.rows, strict=True)
        for row in np.flatnonzero(is_conflicting[rows].reshape(batch.count, -1).any(axis=1))
    ]
    names = [
        f"{batch.describe(int(row))} ({batch.form.constraint} 0)"
        for batch, row in found[:_MOST_NAMED]
    ]
    if len(found) > _MOST_NAMED:
        names.append(f"{len(found) - _MOST_NAMED:,} more")
    push = penalty.gradient(penalty.shifted * is_conflicting)
    room = solver.state.room()
    is_pushed = ((room.lower == 0) & (push > 0)) | ((room.upper == 0) & (push < 0))
    if is_pushed.any():
        variables = solver.state.sum_by_variable(is_pushed.astype(np.float64)) > 0
        names.append(f"the bounds of {problem.name_variables(variables)}")
    if (is_conflicting & (penalty.row_squares(np.ones(solver.unknown_count)) == 0)).any():
        names.append("one of them has no slope here, so free its variables or start elsewhere")
    return "; ".join(names)


class _ConstrainedSearch:
    """Newton's method is tried on a single piece, and the augmented Lagrangian where that fails.
    Many pieces are solved together, and then those that are not yet solved without the rest."""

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
        # The last entry is for the factors whose variables are all fixed, whose piece is NONE.
        self._is_solved = np.zeros(self._pieces.count + 1, np.bool_)
        self._failures: list[Outcome] = []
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

    def _warm_multipliers(self, parts: dict[Batch, Mask]) -> Floats | None:
        """By row."""
        if not self._is_warm:
            return None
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
        warm = self._warm_multipliers(parts)
        attempt = try_newton(
            problem, self._values, warm, descent, limit, self._options, self._clock
        )
        self._analysis = attempt.analysis if is_first else self._analysis
        if not attempt.converged and (may_go_on(descent, limit) or not np.isfinite(attempt.cost)):
            return False
        self._keep(parts, attempt.multipliers, attempt.is_active, attempt.deviations)
        self._is_solved |= chosen & attempt.converged
        if not attempt.converged:
            self._failures.append(STOPPED if descent.was_stopped else out_of_iterations(limit))
        elif problem.batches == self._pieces.problem.batches:
            self._cost = attempt.cost
        return True

    def _solve(self, chosen: Mask) -> list[Mask]:
        """Returns the sets of pieces that are left to solve."""
        pieces = self._pieces
        options = self._options
        masks = zip(pieces.problem.batches, (chosen[own] for own in pieces.of_batches), strict=True)
        parts = {batch: is_in for batch, is_in in masks if is_in.any()}
        batches = [
            batch if is_in.all() else batch.take(np.flatnonzero(is_in))
            for batch, is_in in parts.items()
        ]
        problem = replace(pieces.problem, batches=batches)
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
        if not (left := chosen & ~solved).any():
            return []
        if is_alone or descent.was_stopped or len(descent.history) == limit:
            self._failures.append(self._explained(outcome, method, limit))
            return []
        if not outcome.converged:  # what the others did to these pieces is no start for them
            is_left = left[pieces.of_variables]
            for family in problem.families.values():
                rows = is_left[family.variables]
                family.rows_in(self._values)[rows] = family.rows_in(self._guess)[rows]
        if solved.any():
            return [left]
        is_early = left.cumsum() <= np.count_nonzero(left) // 2
        return [left & ~is_early, left & is_early]

    def _explained(
        self, outcome: Outcome, method: AugmentedLagrangian, limit: int | None
    ) -> Outcome:
        if outcome == INFEASIBLE:
            return Outcome(False, f"{outcome.reason}, as these conflict: {_conflict(method)}")
        if outcome.converged:  # as a whole, and nothing is left for its pieces
            return STOPPED if self._descent.was_stopped else out_of_iterations(limit or 0)
        return outcome

    def _first_sets(self) -> list[Mask]:
        """Pieces take no turns under a limit on the iterations, which the first might use up."""
        count = self._pieces.count
        takes_turns = 1 < count <= _MOST_IN_TURN and self._options.max_iterations is None
        if takes_turns and _suits_newton(self._pieces.problem, self._options):
            return list(np.eye(count + 1, dtype=np.bool_)[~self._is_solved][::-1])
        return [] if self._is_solved.all() else [~self._is_solved]

    def run(self) -> Solution:
        self._is_solved[NONE] = NONE not in self._pieces.of_factors
        waiting = self._first_sets()
        try:
            with np.errstate(all="ignore"):  # a step that overflows simply fails
                while waiting and not self._descent.was_stopped:
                    waiting += self._solve(waiting.pop())
        except KeyboardInterrupt:
            raise Interrupted(self._solution("it was interrupted")) from None
        if self._is_solved.all():
            return self._solution(OPTIMAL.reason)
        reason = (self._failures or [STOPPED])[0].reason
        if (count := self._pieces.count) > 1 and (left := count - self._is_solved[:-1].sum()):
            reason += f"; {left:,} of {count:,} independent pieces did not converge"
        return self._solution(reason)

    def _solution(self, reason: str) -> Solution:
        problem = self._pieces.problem
        of_variables = self._pieces.of_variables
        flags = problem.flags | (of_variables != NONE) * np.uint8(HAS_VALUE)
        measured = _measurements(replace(problem, values=self._guess, flags=flags))
        is_converged = self._is_solved[of_variables] | (of_variables == NONE)
        self._clock.start("")
        return Solution(
            cost=Evaluator(measured, self._values, 1).cost() if self._cost is None else self._cost,
            converged=bool(self._is_solved.all()),
            reason=reason,
            history=self._descent.history,
            times=dict(self._clock.seconds),
            start="guess",
            problem=measured,
            threads=self._options.threads,
            analysis=self._analysis,
            values=self._values,
            guess=self._guess,
            linear_solver="qr" if self._options.linear_solver == "qr" else "cholesky",
            constraints=Constraints(self._multipliers, self._weights, is_converged),
        )


def _relaxed_start(problem: Problem, guess: Floats, options: Options) -> Floats | None:
    """For a pose graph whose guess is poor: the optimum of the measurements that have no bounds."""
    batches = [
        batch
        for batch in _measurements(problem).batches
        if all(family.bounds is None for family, _ in batch.variables)
    ]
    relaxed = replace(with_values(problem, guess), batches=batches)
    chains = chains_of(relaxed, between_factors_of(relaxed))
    if not pose_chains(chains) or guess_is_close(chains, guess):
        return None
    return solve_batch(relaxed, Options(threads=options.threads)).values


def _unable_to_start(pieces: Pieces, guess: Floats) -> Mask:
    return ~np.isfinite(pieces.sum_factors(Evaluator(pieces.problem, guess, 1).linearized_costs()))


def _without(
    failed: Mask, pieces: Pieces, guess: Floats, solve: Callable[[Pieces], Solution]
) -> Solution:
    """Pieces that cannot start keep their values, and the solution leaves their factors out."""
    problem = pieces.problem
    is_kept = np.append(~failed, True)
    parts = zip(problem.batches, pieces.of_batches, strict=True)
    kept = [batch.take(np.flatnonzero(is_kept[own])) for batch, own in parts]
    rest = replace(with_values(problem, guess), batches=[batch for batch in kept if batch.count])
    solution = solve(Pieces(rest))
    assert solution.constraints is not None
    has_started = is_kept[pieces.of_variables]
    cause = str(Evaluator(pieces.subproblem(failed), guess, 1).blame()).rstrip(".")
    reason = f"the start is not finite, for {problem.name_variables(~has_started)}: {cause}"
    is_converged = solution.constraints.is_converged & has_started
    return replace(
        solution,
        converged=False,
        reason=reason if solution.converged else f"{reason}; of the rest, {solution.reason}",
        constraints=replace(solution.constraints, is_converged=is_converged),
    )


def solve_constrained(graph: Graph, options: Options, earlier: Solution | None) -> Solution:
    """The graph already has the values of `earlier`."""
    problem = Problem.of(graph, takes_constraints=True)
    _require_supported(graph, problem, options)
    clock = Stopwatch("initialize")
    problem = replace(problem, values=_within_bounds(problem, problem.values))
    chains = chains_of(problem, between_factors_of(problem)) if options.initialize else None
    guess = complete(problem, chains)
    guess = guess if guess is problem.values else _within_bounds(problem, guess)
    pieces = Pieces(problem)
    start = _relaxed_start(problem, guess, options) if chains and earlier is None else None
    has_only_bounds = not any(batch.form.constraint for batch in problem.batches)
    if has_only_bounds and start is None and are_all_small(pieces, options):
        return solve_within_bounds(pieces, guess, options, clock)
    if pieces.count > 1 and (failed := _unable_to_start(pieces, guess)).any() and not failed.all():
        return _without(
            failed, pieces, guess, lambda rest: _search(rest, guess, start, options, clock, earlier)
        )
    return _search(pieces, guess, start, options, clock, earlier)


def _search(
    pieces: Pieces,
    guess: Floats,
    start: Floats | None,
    options: Options,
    clock: Stopwatch,
    earlier: Solution | None,
) -> Solution:
    solution = _ConstrainedSearch(pieces, guess, options, clock, earlier).run()
    if start is None or options.max_iterations is not None or solution.reason == STOPPED.reason:
        return solution
    # The guess may have been chosen to pass an obstacle on one side, so both starts are tried.
    second = _ConstrainedSearch(pieces, start, options, clock).run()
    if second.converged and (second.cost < solution.cost or not solution.converged):
        return replace(second, start="relaxation", guess=guess)
    return solution
