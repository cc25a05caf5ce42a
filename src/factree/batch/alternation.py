"""Solves a graph that has mixtures or switches in rounds, each on the factors that count then.

A round is an ordinary solve. What has lost is left out, so false loop closures cause no fill.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core import hypotheses
from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch, Problem
from factree.core.spanning_tree import Backbone
from factree.core.switch import is_switched
from factree.core.table import FIXED
from factree.errors import Interrupted
from factree.initialize.guesses import complete, completed, with_values
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import Iteration, Outcome
from factree.runtime.arrays import Floats

Solver: TypeAlias = Callable[[Problem, Options], Solution]

_ROUND_ITERATIONS = 3
_ROUND_TOLERANCE = 1e-3
_MOST_STARTS = 16


class _Rounds:
    """`values` are the best so far. The history is of the whole graph's cost, over all rounds."""

    def __init__(self, problem: Problem, options: Options, solve: Solver) -> None:
        self.problem = problem
        self.options = options
        self._solve = solve
        self.values = problem.values
        self.start = "guess"
        self.history: list[Iteration] = []
        self.times: defaultdict[str, float] = defaultdict(float)
        self.linear_solver = "cholesky"
        self.was_stopped = False
        self.began = time.perf_counter()
        self._limit = options.iterations_for(int(problem.structure.sizes.sum()))
        self._flags = with_values(problem, problem.values).flags
        self._mixtures = [Mixtures(batch) for batch in problem.batches if is_mixture(batch)]
        self._is_on: dict[Batch, NDArray[np.bool_]] = {}

    def cost(self, values: Floats) -> float:
        return Evaluator(self.problem, values, 1).cost()

    def _at(self, problem: Problem, values: Floats) -> Problem:
        return replace(problem, values=values, flags=problem.flags | self._flags)

    def _aside(self, problem: Problem, values: Floats, options: Options) -> Floats:
        """A solve that only prepares a round, so the caller's options are not meant for it."""
        options = options._replace(threads=self.options.threads)
        return self._solve(self._at(problem, values), options).values

    def _with_best_switches(self, values: Floats) -> Floats:
        problem = self.problem
        is_switch = np.zeros(len(self.problem.flags), np.bool_)
        for batch in filter(is_switched, problem.batches):
            is_switch[batch.members()[-1]] = True
        if not is_switch.any():
            return values
        own = (b.take(np.flatnonzero(is_switch[b.members()].any(axis=0))) for b in problem.batches)
        flags = problem.flags | ~is_switch * np.uint8(FIXED)
        held = replace(hypotheses.with_batches(problem, own), flags=flags)
        return self._aside(held, values, Options(initialize=False))

    def _counting(self, values: Floats) -> tuple[Problem, bytes]:
        """The factors that count at these values, and a mark of which they are."""
        problem = hypotheses.decided(self.problem, values)
        strong = [batch for batch in problem.batches if not is_switched(batch)]
        faint = []
        for batch in filter(is_switched, problem.batches):
            family, rows = batch.variables[-1]
            # One that has been on stays in, so that the rounds cannot go in circles.
            is_on = family.rows_in(values)[rows, 0] ** 2 > hypotheses.NEGLIGIBLE_SHARE
            is_on = self._is_on[batch] = is_on | self._is_on.get(batch, False)
            strong.append(batch.take(np.flatnonzero(is_on)))
            faint.append(batch.take(np.flatnonzero(~is_on)))
        marks = [*self._is_on.values(), *(own.winners(values) for own in self._mixtures)]
        batches = strong + hypotheses.needed(problem, strong, faint)
        return hypotheses.with_batches(problem, batches), b"".join(own.tobytes() for own in marks)

    def _round(self, problem: Problem, values: Floats, *, is_last: bool) -> Solution:
        left_out = self.cost(values) - Evaluator(problem, values, 1).cost()

        def record(step: Iteration) -> bool:
            number = len(self.history) + 1
            seconds = time.perf_counter() - self.began
            step = step._replace(number=number, cost=step.cost + left_out, seconds=seconds)
            self.history.append(step)
            self.was_stopped = bool(self.options.callback and self.options.callback(step))
            return self.was_stopped

        left = self._limit - len(self.history)
        options = self.options._replace(initialize=False, callback=record, max_iterations=left)
        if not is_last:
            options = options._replace(
                max_iterations=min(left, _ROUND_ITERATIONS), tolerance=_ROUND_TOLERANCE
            )
        solution = self._solve(self._at(problem, values), options)
        for phase, seconds in solution.times.items():
            self.times[phase] += seconds
        self.linear_solver = solution.linear_solver
        return solution

    def descend(self, *, set_switches: bool) -> Outcome:
        """From `values`, until a converged round leaves the same factors counting."""
        self._is_on = {}
        before = None
        outcome = None
        while True:
            if set_switches:
                self.values = self._with_best_switches(self.values)
            problem, mark = self._counting(self.values)
            is_settled = mark == before
            before = mark
            set_switches = True
            if is_settled and outcome is not None:
                return outcome
            if self.was_stopped:
                return Outcome(False, "the callback stopped it")
            if len(self.history) >= self._limit:
                return Outcome(False, f"it reached max_iterations={self._limit}")
            try:
                solution = self._round(problem, self.values, is_last=is_settled)
            except Interrupted as interrupt:
                self.values = interrupt.solution.values
                raise
            self.values = solution.values
            outcome = None
            is_cut = self.was_stopped or len(self.history) >= self._limit
            if is_settled and (solution.converged or not is_cut):
                outcome = Outcome(solution.converged, solution.reason)

    def _start_from(self, bridges: list[Batch]) -> Floats:
        """Values that no false factor has bent, unless it is one of the bridges."""
        sure = hypotheses.with_batches(
            self.problem, hypotheses.sure_batches(self.problem) + bridges
        )
        return self._with_best_switches(self._aside(sure, self.values, Options()))

    def _best_start(self, backbone: Backbone) -> Floats:
        """A false bridge holds two parts of the map askew for good, so others are tried too."""
        tries = max((len(mixtures) - 1 for mixtures in self._mixtures), default=1)
        bridges = backbone.chosen().tolist()
        best = self._start_from(backbone.bridges())
        if len(bridges) * tries > _MOST_STARTS:
            return best
        choices = [backbone.replacements(bridge, tries) for bridge in bridges]
        if math.prod(map(len, choices)) <= _MOST_STARTS:  # then all of them, not one by one
            choices = [[sum(own, ()) for own in itertools.product(*choices)]]
        kept: tuple[int, ...] = ()
        for choice in choices:
            for shunned in [kept + own for own in choice[1:]]:
                if self._beats(rival := self._start_from(backbone.bridges(shunned)), best):
                    best = rival
                    kept = shunned
        return best

    def choose_start(self) -> None:
        problem = with_values(self.problem, self._best_start(Backbone(self.problem)))
        best = self._with_best_switches(self.options.agree(problem, self.options.threads))
        if self._beats(best, self._with_best_switches(self.values)):
            self.values = best
            self.start = "rejection"

    def _beats(self, values: Floats, others: Floats) -> bool:
        return self.cost(values) < self.cost(others) * (1 - 1e-3)


def solve_in_rounds(problem: Problem, options: Options, solve: Solver) -> Solution:
    """`solve` takes the problem of each round."""
    rounds = _Rounds(problem, options, solve)
    guess = rounds.values = (
        completed(problem).values if options.initialize else complete(problem, None)
    )
    if not np.isfinite(rounds.cost(guess)):
        raise Evaluator(problem, guess, 1).blame()

    def solution(outcome: Outcome) -> Solution:
        rounds.times["initialize"] += (
            time.perf_counter() - rounds.began - sum(rounds.times.values())
        )
        return Solution(
            cost=rounds.cost(rounds.values),
            converged=outcome.converged,
            reason=outcome.reason,
            history=rounds.history,
            times=dict(rounds.times),
            start=rounds.start,
            problem=problem,
            threads=options.threads,
            values=rounds.values,
            guess=guess,
            linear_solver=rounds.linear_solver,
        )

    try:
        if options.initialize:
            rounds.choose_start()
        return solution(rounds.descend(set_switches=options.initialize))
    except KeyboardInterrupt:
        raise Interrupted(solution(Outcome(False, "it was interrupted"))) from None
