"""A batch solve from beginning to end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from factree.batch.choice import schur_system, uses_schur
from factree.batch.guesses import chains_of, complete
from factree.batch.methods import METHODS
from factree.batch.solution import Solution
from factree.batch.sparse_system import SparseSystem, analyze_problem
from factree.batch.starts import Starts, guess_is_close
from factree.batch.system import PlacedSystem
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent, Iteration, Outcome
from factree.errors import Interrupted
from factree.linear.front import Floats
from factree.model.graph import Graph
from factree.model.linearization import Evaluator
from factree.model.links import links_of
from factree.model.ordering import OrderingLike
from factree.model.problem import Problem

if TYPE_CHECKING:
    from factree.batch.schur_system import SchurSystem


def default_tolerance(unknown_count: int) -> float:
    """The cost grows with the problem while an iteration of a small one is nearly free, so small
    problems are solved to rounding and large ones to a small part of a standard deviation."""
    return min(1e-6, max(1e-14, 1e-6 * (unknown_count / 3000) ** 3))


def solve_batch(
    graph: Graph,
    method: str,
    linear_solver: str,
    ordering: OrderingLike,
    initialize: bool,
    max_iterations: int | None,
    tolerance: float | None,
    callback: Callable[[Iteration], object] | None,
    threads: int,
    place: Callable[[Problem, Floats, Stopwatch], PlacedSystem] | None = None,
) -> Solution:
    """`place` makes the system for a descent elsewhere. Its starts are still found here."""
    clock = Stopwatch("initialize")
    problem = Problem.of(graph)
    chains = chains_of(problem, links_of(problem)) if initialize else None
    guess = complete(problem, chains)
    clock.start("analyze")
    system: SparseSystem | SchurSystem | PlacedSystem
    if place is not None and (not chains or guess_is_close(chains, guess)):
        system, analysis, starts = place(problem, guess, clock), None, None
        linear_solver = system.linear_solver
    elif place is None and uses_schur(problem, linear_solver, ordering, chains or [], guess):
        linear_solver, system = schur_system(problem, linear_solver, guess, threads, clock)
        analysis = starts = None
    else:
        analysis = graph.analysis = analyze_problem(problem, threads, graph.analysis, ordering)
        clock.start("compile")
        own_solver = linear_solver if place is None else "auto"
        system = local = SparseSystem(problem, analysis, guess, clock, None, own_solver)
        starts = Starts(system, chains or [], clock)
        linear_solver = "qr" if linear_solver == "qr" else "cholesky"
    unknown_count = system.unknown_count
    if tolerance is None:
        tolerance = default_tolerance(unknown_count)
    if max_iterations is None:
        max_iterations = 2000 if unknown_count < 1000 else 200
    descent = Descent(METHODS[method], tolerance, clock.began, callback)

    def run_elsewhere(limit: int) -> Outcome:
        nonlocal system, linear_solver
        assert place is not None
        system = local  # frees the last one's memory first
        system = placed = place(problem, local.values.copy(), clock)
        linear_solver, outcome = placed.linear_solver, descent.run(placed, limit)
        local.restart(placed.values)
        return outcome

    def solution(outcome: Outcome, cost: float) -> Solution:
        clock.start("")
        times = dict(clock.seconds)
        return Solution(
            cost,
            *outcome,
            descent.history,
            times,
            starts.name if starts else "guess",
            problem,
            threads,
            analysis,
            system.values,
            guess,
            linear_solver,
        )

    try:
        with np.errstate(all="ignore"):  # a step that overflows simply fails
            if starts is None:
                outcome = descent.run(system, max_iterations)
            else:
                outcome = starts.descend(descent, max_iterations, run_elsewhere if place else None)
    except KeyboardInterrupt:
        # Helper threads may still be writing to the system's arrays, so cost the values afresh.
        cost = Evaluator(problem, system.values, 1).cost()
        raise Interrupted(solution(Outcome(False, "it was interrupted"), cost)) from None
    if outcome.converged and not system.is_determined():
        outcome = Outcome(
            True, f"{outcome.reason}; the optimum is not unique, and ft.diagnose says why"
        )
    return solution(outcome, descent.cost)
