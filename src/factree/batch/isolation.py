"""Lets a piece that cannot start fail alone, in a solve that does not take the pieces apart."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.batch.unstarted import start_error, start_failure, unable_to_start
from factree.core.problem import Problem
from factree.core.table import FIXED
from factree.errors import NumericalError
from factree.initialize.guesses import complete, completed, with_values
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator


def _less_rejected(problem: Problem, solution: Solution) -> Problem:
    rejected = {batch.group: batch.rows_in_group for batch in solution.rejected_batches}
    kept = [
        batch.take(np.flatnonzero(~np.isin(batch.rows_in_group, rejected.get(batch.group, []))))
        for batch in problem.batches
    ]
    return replace(problem, batches=[batch for batch in kept if batch.count])


def _has_rejected_nan(solution: Solution) -> bool:
    rejected = replace(solution.problem, batches=list(solution.rejected_batches))
    return not np.isfinite(Evaluator(rejected, solution.values, 1).cost())


def solve_isolating_failures(
    problem: Problem, options: Options, solve: Callable[[Problem, Options], Solution]
) -> Solution:
    """A robust solve rejects a factor that is not finite. But a piece that has no others has not
    been solved by that."""
    try:
        solution = solve(problem, options)
    except NumericalError:
        guess = completed(problem).values if options.initialize else complete(problem, None)
        pieces = Pieces(with_values(problem, guess))
        failed = unable_to_start(pieces, guess)
        if failed.all() or not failed.any():
            raise
    else:
        if not (solution.rejected_batches and _has_rejected_nan(solution)):
            return solution
        guess = solution.guess
        pieces = Pieces(with_values(problem, guess))
        costs = Evaluator(pieces.problem, solution.values, 1).linearized_costs()
        failed = pieces.sum_factors(np.isfinite(costs)) == 0
        if not (failed := failed & unable_to_start(pieces, guess)).any():
            return solution
        if failed.all():
            raise start_error(pieces.problem, guess)
    has_started = np.append(~failed, True)[pieces.of_variables]
    rest = pieces.subproblem(~failed, with_constants=True)
    solution = solve(replace(rest, flags=rest.flags | ~has_started * np.uint8(FIXED)), options)
    reason = start_failure(pieces, failed, guess)
    return replace(
        solution,
        converged=False,
        reason=f"{reason}; of the rest, {solution.reason}",
        problem=_less_rejected(pieces.problem, solution),
        converged_variables=solution.is_converged_by_variable & has_started,
    )
