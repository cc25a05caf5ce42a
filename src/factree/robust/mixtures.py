"""Solves a graph with mixtures or switches, by alternation.

Each fit is an ordinary solve of the active factors, so hypotheses that have lost cause no fill.
"""

import functools
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core import hypotheses
from factree.core.group import Handle
from factree.core.problem import Problem
from factree.errors import Interrupted
from factree.factors.uncertain import is_uncertain
from factree.initialize.guesses import complete, completed, with_values
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import Iteration, Outcome, out_of_iterations
from factree.robust.alternation import alternate
from factree.robust.rejection import solve_by_rejection
from factree.robust.start import Solver, Starts

# While the assignment still changes, a more exact fit would be wasted.
_ROUGH_ITERATIONS = 3
_ROUGH_TOLERANCE = 1e-3


class _Solve:
    """The history is of the whole graph's cost, and runs on through all the fits."""

    def __init__(self, problem: Problem, options: Options, solve: Solver) -> None:
        self._began = time.perf_counter()
        self._problem = problem
        self._options = options
        self._solve = solve
        self._guess = completed(problem).values if options.initialize else complete(problem, None)
        self._values = self._guess
        self._flags = with_values(problem, self._guess).flags
        self._starts = Starts(with_values(problem, self._guess), options.threads, solve)
        if not np.isfinite(self._starts.cost(self._guess)):
            raise Evaluator(problem, self._guess, 1).blame()
        self._start = "guess"
        self._history: list[Iteration] = []
        self._times: defaultdict[str, float] = defaultdict(float)
        self._linear_solver = "cholesky"
        self._outcome = Outcome(False, "")
        self._was_stopped = False
        self._limit = options.iterations_for(int(problem.structure.sizes.sum()))
        self._sets_switches = options.initialize
        self._is_switched = hypotheses.are_switched(problem)
        self._has_been_on = np.zeros_like(self._is_switched)

    def _assign(self) -> hypotheses.Assignment:
        if self._sets_switches:
            self._values = self._starts.with_best_switches(self._values)
        self._sets_switches = True
        winners, is_active = hypotheses.winners_at(self._problem, self._values)
        # A switchable factor that has been on stays active, so that the alternation cannot cycle.
        self._has_been_on |= is_active & self._is_switched
        return hypotheses.keeping_connected(self._problem, winners, is_active | self._has_been_on)

    def _early_end(self) -> Outcome | None:
        if self._was_stopped:
            return Outcome(False, "the callback stopped it")
        return out_of_iterations(self._limit) if len(self._history) >= self._limit else None

    def _fit(self, assignment: hypotheses.Assignment, is_rough: bool) -> bool:
        if early_end := self._early_end():
            self._outcome = early_end
            return False
        whole = replace(self._problem, values=self._values, flags=self._flags)
        active = hypotheses.active_factors(whole, assignment)
        inactive_cost = self._starts.cost(self._values) - Evaluator(active, self._values, 1).cost()

        def record(step: Iteration) -> bool:
            step = step._replace(
                number=len(self._history) + 1,
                cost=step.cost + inactive_cost,
                seconds=time.perf_counter() - self._began,
            )
            self._history.append(step)
            self._was_stopped = bool(self._options.callback and self._options.callback(step))
            return self._was_stopped

        left = self._limit - len(self._history)
        options = self._options._replace(initialize=False, callback=record, max_iterations=left)
        if is_rough:
            left = min(left, _ROUGH_ITERATIONS)
            options = options._replace(max_iterations=left, tolerance=_ROUGH_TOLERANCE)
        try:
            solution = self._solve(active, options)
        except Interrupted as interrupt:
            self._values = interrupt.solution.values
            raise
        self._values = solution.values
        self._linear_solver = solution.linear_solver
        for phase, seconds in solution.times.items():
            self._times[phase] += seconds
        self._outcome = Outcome(solution.converged, solution.reason)
        if not solution.converged:
            self._outcome = self._early_end() or self._outcome
        return True

    def run(self) -> Outcome:
        if self._options.initialize and (better := self._starts.better_than_guess()) is not None:
            self._values = better
            self._start = "rejection"
        alternate(self._assign, self._fit, begins_roughly=True)
        return self._outcome

    def solution(self, outcome: Outcome) -> Solution:
        times = self._times
        times["initialize"] += time.perf_counter() - self._began - sum(times.values())
        return Solution(
            cost=self._starts.cost(self._values),
            converged=outcome.converged,
            reason=outcome.reason,
            history=self._history,
            times=dict(times),
            start=self._start,
            problem=self._problem,
            threads=self._options.threads,
            values=self._values,
            guess=self._guess,
            linear_solver=self._linear_solver,
        )


def solve_by_alternation(problem: Problem, options: Options, solve: Solver) -> Solution:
    """`solve` makes each fit. Uncertain edges are judged first, with all other factors trusted."""
    if not any(map(is_uncertain, problem.batches)):
        return solve_without_rejection(problem, options, solve)
    trusted = [Handle(b.group, b.rows_in_group) for b in problem.batches if not is_uncertain(b)]
    fit = functools.partial(solve_without_rejection, solve=solve)
    return solve_by_rejection(problem, options, None, trusted, fit)


def solve_without_rejection(problem: Problem, options: Options, solve: Solver) -> Solution:
    if not hypotheses.has_hypotheses(problem):
        return solve(problem, options)
    state = _Solve(problem, options, solve)
    try:
        return state.solution(state.run())
    except KeyboardInterrupt:
        raise Interrupted(state.solution(Outcome(False, "it was interrupted"))) from None
