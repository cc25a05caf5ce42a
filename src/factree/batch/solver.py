"""A batch solve in three parts: find a guess, set up a search from it, and run that."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from factree.batch import reuse
from factree.batch.choice import has_many_points, schur_system, uses_schur
from factree.batch.guesses import Chains, chains_of, complete
from factree.batch.methods import METHODS
from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.batch.sparse_system import Analysis, SparseSystem, analyze_problem
from factree.batch.starts import Starts
from factree.batch.system import WholeSystem
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent, Outcome
from factree.errors import Interrupted
from factree.linear.front import Floats
from factree.model.doubts import has_doubts
from factree.model.linearization import Evaluator
from factree.model.links import links_of
from factree.model.problem import Problem
from factree.model.table import HAS_VALUE


class Beginning(NamedTuple):
    problem: Problem
    chains: list[Chains]  # none if no other start is to be tried
    guess: Floats
    clock: Stopwatch


def begin(problem: Problem, options: Options, clock: Stopwatch) -> Beginning:
    chains = chains_of(problem, links_of(problem)) if options.initialize else None
    guess = complete(problem, chains)
    clock.start("analyze")
    return Beginning(problem, chains or [], guess, clock)


class Search:
    """One descent, from the values that a system holds."""

    analysis: Analysis | None = None

    def __init__(self, linear_solver: str, system: WholeSystem) -> None:
        self.linear_solver, self.system = linear_solver, system

    @property
    def start(self) -> str:
        return "guess"

    def descend(self, descent: Descent, max_iterations: int) -> Outcome:
        return descent.run(self.system, max_iterations)


class SparseSearch(Search):
    """Descents on the whole graph's factorisation, from as many starts as it takes."""

    def __init__(self, beginning: Beginning, options: Options) -> None:
        problem, chains, guess, clock = beginning
        analysis = analyze_problem(problem, options.threads, options.earlier, options.ordering)
        self.analysis = analysis
        clock.start("compile")
        self.sparse = SparseSystem(problem, analysis, guess, clock, None, options.linear_solver)
        super().__init__("qr" if options.linear_solver == "qr" else "cholesky", self.sparse)
        self._first_factor = self.sparse.cholesky
        self.starts = Starts(self.sparse, chains)

    @property
    def start(self) -> str:
        return self.starts.name

    @property
    def is_as_set_up(self) -> bool:
        return self.sparse.cholesky is self._first_factor

    def descend(self, descent: Descent, max_iterations: int) -> Outcome:
        return self.starts.descend(descent, max_iterations)


def choose_search(beginning: Beginning, options: Options) -> Search:
    problem, chains, guess, clock = beginning
    if uses_schur(problem, options.linear_solver, options.ordering, chains, guess):
        return Search(*schur_system(problem, options.linear_solver, guess, options.threads, clock))
    return SparseSearch(beginning, options)


def run(search: Search, beginning: Beginning, options: Options) -> Solution:
    (problem, _, guess, clock), size = beginning, search.system.unknown_count
    method, tolerance = METHODS[options.method], options.tolerance_for(size)
    descent = Descent(method, tolerance, clock.began, options.callback)

    def solution(outcome: Outcome, cost: float) -> Solution:
        clock.start("")
        return Solution(
            cost,
            *outcome,
            descent.history,
            dict(clock.seconds),
            search.start,
            problem,
            options.threads,
            search.analysis,
            search.system.values,
            guess,
            search.linear_solver,
        )

    try:
        with np.errstate(all="ignore"):  # a step that overflows simply fails
            outcome = search.descend(descent, options.iterations_for(size))
    except KeyboardInterrupt:
        # Helper threads may still be writing to the system's arrays, so cost the values afresh.
        cost = Evaluator(problem, search.system.values, 1).cost()
        raise Interrupted(solution(Outcome(False, "it was interrupted"), cost)) from None
    if outcome.converged and not search.system.is_determined():
        outcome = Outcome(
            True, f"{outcome.reason}; the optimum is not unique, and ft.diagnose says why"
        )
    return solution(outcome, descent.cost)


_shelf: reuse.Shelf[SparseSearch] = reuse.Shelf()


def _solve_tiny(
    problem: Problem, pattern: Hashable, options: Options, clock: Stopwatch
) -> Solution:
    search: Search | None = _shelf.take(pattern)
    if isinstance(search, SparseSearch):
        clock.start("analyze")
        reuse.refill(search.sparse.problem, problem)
        is_complete = all(map(HAS_VALUE.__and__, problem.flags.tobytes()))
        guess = problem.values if is_complete else begin(problem, options, clock).guess
        clock.start("compile")
        search.sparse.begin_anew(guess, clock)
        search.starts.begin_anew()
    else:
        beginning = begin(twin := reuse.twin_of(problem), options, clock)
        if has_many_points(twin):  # then the choice of solver depends on the numbers
            pattern = None
        search, guess = choose_search(beginning, options), beginning.guess.copy()
    solution = run(search, Beginning(problem, [], guess, clock), options)
    if pattern and isinstance(search, SparseSearch) and search.is_as_set_up:
        _shelf.put(pattern, search)
    return solution


def _solve_whole(problem: Problem, options: Options) -> Solution:
    clock = Stopwatch("initialize")
    if pattern := reuse.pattern_of(problem, options):
        return _solve_tiny(problem, pattern, options, clock)
    beginning = begin(problem, options, clock)
    return run(choose_search(beginning, options), beginning, options)


def solve_batch(
    problem: Problem,
    options: Options,
    solve: Callable[[Problem, Options], Solution] = _solve_whole,
) -> Solution:
    """By one call of `solve`, or with mixtures or switches by several."""
    if not has_doubts(problem):
        return solve(problem, options)
    from factree.batch.rounds import solve_in_rounds

    return solve_in_rounds(problem, options, solve)
