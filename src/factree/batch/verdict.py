"""The checks that a descent must pass before a solve says "converged".

A descent judges a problem as a whole, and only as far as its linear solver can see. Each check
here looks for one way in which that misleads, and descends further where it does.
"""

import numpy as np
from numpy.typing import NDArray

from factree.batch.options import Options
from factree.batch.search import Search
from factree.batch.solver_choice import Request, sparse_solver
from factree.core.problem import Problem
from factree.linear.schur.processes import ALONE
from factree.nonlinear.components import Pieces
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import (
    BLOCKED,
    CONVERGED,
    CONVERGED_BY_TRIAL,
    Descent,
    Outcome,
    out_of_iterations,
)
from factree.nonlinear.sparse_solver import SparseSolver, analyze_problem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

NOT_UNIQUE = "the optimum is not unique, and ft.diagnose says why"

# QR checks a solve up to so many residuals: if pivots are in doubt, and if there are none to see.
_MOST_CHECKED_IN_DOUBT = 200_000
_MOST_CHECKED_WITHOUT_PIVOTS = 10_000
_CHECK_ITERATIONS = 20


def criterion_for(pieces: Pieces, options: Options) -> Criterion:
    """The test of convergence for the whole problem."""
    counts = pieces.totals
    return Criterion.of(options.tolerance_for(counts.unknowns), counts, options.tolerance)


def _continue_with(
    descent: Descent, solver: LinearSolver, criterion: Criterion, limit: int
) -> Outcome:
    """With another solver, perhaps for a part of the cost, but the same history and callback."""
    other = descent.for_subproblem(criterion, left_out=descent.cost - solver.state.cost())
    outcome = other.run(solver, limit)
    descent.cost = other.cost + other.left_out
    descent.was_stopped = other.was_stopped
    return outcome


def _retry_with_fresh_scale(
    solver: LinearSolver, descent: Descent, outcome: Outcome, limit: int
) -> Outcome:
    """Damping by the slopes of a wild start can stall a descent that a new one would not."""
    before = np.inf
    while outcome == CONVERGED_BY_TRIAL and not solver.state.has_many_points:
        negligible = descent.criterion.sufficient().most(descent.cost)
        if before - descent.cost <= negligible or not descent.may_go_on(limit):
            break
        solver.linearize()
        if not solver.state.is_stale(solver.scale(), solver.diagonal(), negligible):
            break
        before = descent.cost
        solver.restart(solver.state.accepted)
        outcome = descent.run(solver, limit)
    return outcome


def _retry_with_free_gauge(
    search: Search, descent: Descent, outcome: Outcome, limit: int
) -> Outcome:
    """A gauge that is held in one coordinate can stall a descent that a free one would not."""
    from factree.batch.gauge import HeldGauge

    values = search.values()
    if (gauge := HeldGauge.of(search.pieces, values)) is None:
        return outcome
    solver = search.solver_for(gauge.released(), values)
    released = _continue_with(descent, solver, descent.criterion, limit)
    if (restored := gauge.restored(search.take_over(solver))) is None:
        released = Outcome(False, "the coordinate that holds the scale has the wrong sign")
    else:
        search.solver.restart(restored)
    descent.cost = search.solver.state.cost()
    return released


def _unconverged_pieces(search: Search, whole: Criterion, options: Options) -> NDArray[np.bool_]:
    """The pieces whose own undamped steps are not negligible."""
    pieces = search.pieces
    solver = search.solver
    cost = solver.linearize()
    step = solver.refine(solver.solve(0.0), whole.most(cost))
    decreases = (
        -pieces.sum_variables(solver.state.sum_by_variable(solver.gradient() * step.vector)) / 2
    )
    evaluator = Evaluator(pieces.problem, solver.values, options.threads)
    evaluator.cost()
    costs = evaluator.costs
    criterion = options.criterion_by_piece(pieces.counts)
    is_converged = criterion.is_negligible(
        decreases,
        pieces.sum_factors(costs),
        lambda least: pieces.sum_factors(costs >= np.append(least, 0.0)[pieces.of_factors]),
    )
    rounding = pieces.sum_variables(
        solver.state.sum_by_variable(solver.state.rounding_costs(solver.diagonal()))
    )
    if solver.conditioning().doubtful_count is None:  # its step is as exact as the whole needed
        is_converged &= criterion.tolerance >= whole.tolerance
        rounding = np.where(pieces.sum_factors(costs) <= rounding, np.inf, 0.0)
    return np.asarray(~(is_converged | (decreases <= rounding)))


def converged_variables(problem: Problem, values: Floats, threads: int) -> NDArray[np.bool_]:
    """After a solve that did not converge as a whole, the variables whose own pieces did."""
    pieces = Pieces(problem)
    is_converged = np.zeros(pieces.count, np.bool_)
    if pieces.count > 1:
        options = Options(threads=threads)
        solver = sparse_solver(Request("auto", problem, values, threads, Stopwatch("")))
        with np.errstate(all="ignore"):
            search = Search(solver, pieces, options)
            is_converged = ~_unconverged_pieces(search, criterion_for(pieces, options), options)
    return np.append(is_converged, True)[pieces.of_variables]


def _converge_pieces(
    search: Search, descent: Descent, outcome: Outcome, options: Options
) -> Outcome:
    """A large or costly piece hides what the others have left to gain, so those go on without it.

    If a descent finishes none of its pieces, its verdict is taken to hold for the costlier half.
    """
    pieces = search.pieces
    earlier = None
    while not descent.was_stopped:
        chosen = _unconverged_pieces(search, descent.criterion, options)
        if earlier is not None:
            chosen &= earlier
            if (chosen == earlier).all():
                evaluator = Evaluator(pieces.problem, search.solver.values, options.threads)
                evaluator.cost()
                costs = pieces.sum_factors(evaluator.costs)
                chosen &= costs < np.sort(costs[chosen])[np.count_nonzero(chosen) // 2]
        if not chosen.any():
            break
        largest = pieces.counts.unknowns[chosen].max()
        limit = options.iterations_for(largest)
        if descent.iterations_left(limit) <= 0:
            return out_of_iterations(limit)
        counts = pieces.counts.total(chosen)
        criterion = Criterion.of(options.tolerance_for(largest), counts, options.tolerance)
        solver = search.solver_for(pieces.subproblem(chosen), search.values())
        outcome = _continue_with(descent, solver, criterion, limit)
        search.solver.restart(search.take_over(solver))
        descent.cost = search.solver.state.cost()
        if not outcome.converged:
            break
        earlier = chosen
    return outcome


def _check_by_qr(
    search: Search, descent: Descent, outcome: Outcome, limit: int
) -> tuple[Outcome, bool]:
    """Normal equations cannot tell a free direction from one that is lost in their rounding."""
    problem = search.pieces.problem
    analysis = analyze_problem(problem, search.options.threads, search.analysis)
    solver = SparseSolver(problem, analysis, search.values(), search.solver.state.clock, None, "qr")
    criterion = descent.criterion
    check = Descent(descent.method, criterion.sufficient())
    if check.run(solver, _CHECK_ITERATIONS) == BLOCKED and outcome != CONVERGED:
        return BLOCKED, True
    gain = descent.cost - check.cost
    if gain > max(
        10 * check.criterion.most(descent.cost), solver.rounding_cost(), descent.zero_cost
    ):
        if search.options.linear_solver != "auto":
            lost = f"{search.solver.name} loses part of this problem in rounding"
            return Outcome(False, f'{lost}, and linear_solver="qr" does not'), True
        solver.restart(search.values())
        outcome = _continue_with(descent, solver, criterion, limit)
        search.solver.restart(solver.values)
    return outcome, not solver.conditioning().has_free_direction


def _check_rank(
    search: Search, descent: Descent, outcome: Outcome, limit: int
) -> tuple[Outcome, bool]:
    """The outcome, and whether the optimum is unique."""
    has_free_direction, doubtful_count, has_weak_points = search.solver.conditioning()
    if doubtful_count == 0 and not has_weak_points:
        return outcome, not has_free_direction
    from factree.batch.gauge import free_motion_count

    pieces = search.pieces
    motion_count = free_motion_count(pieces, search.values)
    is_in_doubt = (doubtful_count or 0) > motion_count
    lacks_pivots = doubtful_count is None or has_weak_points
    most = _MOST_CHECKED_WITHOUT_PIVOTS if lacks_pivots else 0
    most = _MOST_CHECKED_IN_DOUBT if is_in_doubt else most
    if pieces.processes is ALONE and 0 < pieces.totals.residuals <= most:
        return _check_by_qr(search, descent, outcome, limit)
    return outcome, not (has_free_direction or motion_count or is_in_doubt)


def find_optimum(search: Search, descent: Descent, options: Options) -> Outcome:
    """Leaves the values in the search's solver, and their cost in the descent."""
    pieces = search.pieces
    limit = options.iterations_for(pieces.totals.unknowns)
    outcome = search.descend(descent, limit)
    outcome = _retry_with_fresh_scale(search.solver, descent, outcome, limit)
    is_in_doubt = outcome == CONVERGED_BY_TRIAL or not outcome.converged
    if is_in_doubt and descent.may_go_on(limit):
        outcome = _retry_with_free_gauge(search, descent, outcome, limit)
    if pieces.count > 1 and (outcome.converged or descent.iterations_left(limit) == 0 < limit):
        outcome = _converge_pieces(search, descent, outcome, options)
    if not outcome.converged:
        return outcome
    outcome, is_unique = _check_rank(search, descent, outcome, limit)
    if (is_unique and not pieces.has_unused_variable()) or not outcome.converged:
        return outcome
    return Outcome(True, f"{outcome.reason}; {NOT_UNIQUE}")
