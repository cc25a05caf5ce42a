"""A batch solve in three parts: find a guess, set up a search from it, and run that."""

import functools
from typing import TypeAlias

import numpy as np

from factree.batch import setup_cache
from factree.batch.local_origin import solve_near_cameras
from factree.batch.options import Options
from factree.batch.piecewise import PiecewiseSolve, is_separable
from factree.batch.search import Search, Setup, SparseSearch, choose_search
from factree.batch.solution import Solution
from factree.batch.verdict import criterion_for, find_optimum
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.errors import Interrupted
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import INTERRUPTED, Descent, Outcome
from factree.nonlinear.point_detection import has_many_points
from factree.nonlinear.strategies import METHODS, GaussNewton
from factree.nonlinear.timing import Stopwatch


def _require_determined(solver: LinearSolver, threads: int) -> None:
    from factree.marginals.diagnosis import require_determined

    require_determined(solver.state.problem, solver.values, threads)


def run(search: Search, setup: Setup, options: Options) -> Solution:
    problem = setup.problem
    clock = setup.clock
    method = METHODS[options.method]
    if method is GaussNewton:
        diagnose = functools.partial(_require_determined, threads=options.threads)
        method = functools.partial(GaussNewton, if_singular=diagnose)
    descent = Descent(method, criterion_for(search.pieces, options), clock.began, options.callback)
    descent.limit_counts_starts = options.max_iterations is not None

    def solution(outcome: Outcome, cost: float) -> Solution:
        clock.start("")
        return Solution(
            cost=cost,
            converged=outcome.converged,
            reason=outcome.reason,
            history=descent.history,
            times=dict(clock.seconds),
            start=search.start,
            problem=problem,
            threads=options.threads,
            analysis=search.analysis,
            values=search.solver.values,
            guess=setup.guess,
            linear_solver=search.solver.name,
        )

    try:
        with np.errstate(all="ignore"):  # a step that overflows simply fails
            outcome = find_optimum(search, descent, options)
    except KeyboardInterrupt:
        # Helper threads may still be writing to the solver's arrays, so cost the values afresh.
        cost = Evaluator(problem, search.solver.values, 1).cost()
        raise Interrupted(solution(INTERRUPTED, cost)) from None
    return solution(outcome, descent.cost)


SetUps: TypeAlias = setup_cache.SetupCache[SparseSearch]
_tiny_set_ups = SetUps(most_variables=32, most_numbers=20_000)


def _solve_in_place(problem: Problem, options: Options, set_ups: SetUps | None) -> Solution:
    clock = Stopwatch("initialize")
    cache = set_ups or _tiny_set_ups
    pattern = cache.pattern_of(problem, options)
    search: Search | None = cache.take(pattern)
    if isinstance(search, SparseSearch):
        clock.start("analyze")
        setup_cache.refill(search.sparse.problem, problem)
        is_complete = all(map(HAS_VALUE.__and__, problem.flags.tobytes()))
        guess = problem.values if is_complete else Setup.of(problem, options, clock).guess
        clock.start("compile")
        search.sparse.begin_anew(guess, clock)
        search.starts.begin_anew()
    elif is_separable(pieces := Pieces(problem), options):
        solve = functools.partial(_solve_piece, set_ups=set_ups or SetUps())
        return PiecewiseSolve(pieces, Setup.of(problem, options, clock), options, solve).run()
    elif pattern is None:
        setup = Setup.of(problem, options, clock)
        return run(choose_search(setup, options, pieces), setup, options)
    else:
        setup = Setup.of(detached := setup_cache.detached_copy(problem), options, clock)
        if has_many_points(detached):  # then the choice of solver depends on the numbers
            pattern = None
        search = choose_search(setup, options, Pieces(detached))
        guess = setup.guess.copy()
    solution = run(search, Setup(problem, [], guess, clock), options)
    if pattern and isinstance(search, SparseSearch) and search.is_as_set_up:
        cache.put(pattern, search)
    return solution


def _solve_piece(problem: Problem, options: Options, set_ups: SetUps) -> Solution:
    """Pieces that differ only in their numbers and names share a set-up."""
    if options.method == "gauss-newton":  # whose error must name the free variables
        return solve_batch(problem, options)
    solve = functools.partial(_solve_in_place, set_ups=set_ups)
    return solve_near_cameras(setup_cache.without_names(problem), options, solve)


def solve_batch(problem: Problem, options: Options, set_ups: SetUps | None = None) -> Solution:
    """Mixtures and switchable factors are solved as ordinary ones; `robust` alternates.

    A caller with many problems that differ only in their numbers keeps their `set_ups`.
    """
    return solve_near_cameras(problem, options, functools.partial(_solve_in_place, set_ups=set_ups))
