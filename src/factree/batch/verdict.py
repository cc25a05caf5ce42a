"""What stands between the end of a descent and the verdict "converged".

A descent judges a problem as a whole, and only as far as its linear solver can see. Each check
here looks for one way in which that misleads, and descends further where it does.
"""

import numpy as np
from numpy.typing import NDArray

from factree.batch.options import Options
from factree.batch.search import Search
from factree.core.problem import Problem
from factree.linear.schur.processes import ALONE
from factree.nonlinear.components import Pieces
from factree.nonlinear.convergence import Criterion
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import EXHAUSTED, Descent, Outcome, out_of_iterations
from factree.nonlinear.sparse_system import SparseSystem, analyze_problem
from factree.nonlinear.system import WholeSystem
from factree.nonlinear.timing import Stopwatch

NOT_UNIQUE = "the optimum is not unique, and ft.diagnose says why"

# Residuals up to which QR checks a solve: if its pivots give cause, and if it has none to show.
_MOST_CHECKED_FOR_CAUSE = 200_000
_MOST_CHECKED_BLIND = 10_000
_CHECK_ITERATIONS = 20


def criterion_for(pieces: Pieces, options: Options) -> Criterion:
    """Of all the pieces as one."""
    counts = pieces.totals
    return Criterion.of(options.tolerance_for(counts.unknowns), counts, options.tolerance)


def _descend_aside(
    search: Search, descent: Descent, system: WholeSystem, criterion: Criterion, limit: int
) -> Outcome:
    """On another system, and perhaps a part of the cost, with the one history and callback."""
    side = descent.aside(criterion, left_out=descent.cost - system.cost())
    outcome = side.run(system, limit)
    descent.cost = side.cost + side.left_out
    descent.was_stopped = side.was_stopped
    return outcome


def _without_held_gauge(search: Search, descent: Descent, outcome: Outcome, limit: int) -> Outcome:
    from factree.batch.gauge import HeldGauge

    values = search.values()
    if (gauge := HeldGauge.of(search.pieces, values)) is None:
        return outcome
    system = search.system_for(gauge.released(), values)
    released = _descend_aside(search, descent, system, descent.criterion, limit)
    if (restored := gauge.restored(search.take_over(system))) is None:
        released = Outcome(False, "the coordinate that holds the scale has the wrong sign")
    else:
        search.system.restart(restored)
    descent.cost = search.system.cost()
    return released


def _unsettled(search: Search, descent: Descent, options: Options) -> NDArray[np.bool_]:
    """The pieces whose own undamped steps are not negligible."""
    pieces = search.pieces
    system = search.system
    system.linearize()
    step = system.refine(system.solve(0.0), descent.criterion.most(descent.cost))
    decreases = -pieces.sum_variables(system.sum_by_variable(system.gradient() * step.vector)) / 2
    evaluator = Evaluator(pieces.problem, system.values, options.threads)
    evaluator.cost()
    costs = evaluator.costs
    tolerances = [options.tolerance_for(count) for count in pieces.counts.unknowns.tolist()]
    criterion = Criterion.of(np.array(tolerances), pieces.counts, options.tolerance)
    is_settled = criterion.is_negligible(
        decreases,
        pieces.sum_factors(costs),
        lambda least: pieces.sum_factors(costs >= np.append(least, 0.0)[pieces.of_factors]),
    )
    rounding = pieces.sum_variables(system.sum_by_variable(system.rounding_costs()))
    if system.conditioning().doubtful_count is None:  # its step is as exact as the whole needed
        is_settled &= criterion.tolerance >= descent.criterion.tolerance
        rounding = np.where(pieces.sum_factors(costs) <= rounding, np.inf, 0.0)
    return np.asarray(~(is_settled | (decreases <= rounding)))


def _settle_pieces(search: Search, descent: Descent, outcome: Outcome, options: Options) -> Outcome:
    """A large or costly piece hides what the others have left to gain, so those go on without it.

    Where a descent settles none of its pieces, the costlier half have at least had its verdict.
    """
    pieces = search.pieces
    earlier = None
    while not descent.was_stopped:
        chosen = _unsettled(search, descent, options)
        if earlier is not None:
            chosen &= earlier
            if (chosen == earlier).all():
                evaluator = Evaluator(pieces.problem, search.system.values, options.threads)
                evaluator.cost()
                costs = pieces.sum_factors(evaluator.costs)
                chosen &= costs < np.sort(costs[chosen])[np.count_nonzero(chosen) // 2]
        if not chosen.any():
            break
        largest = pieces.counts.unknowns[chosen].max()
        limit = options.iterations_for(largest)
        if len(descent.history) >= limit:
            return out_of_iterations(limit)
        counts = pieces.counts.total(chosen)
        criterion = Criterion.of(options.tolerance_for(largest), counts, options.tolerance)
        system = search.system_for(pieces.subproblem(chosen), search.values())
        outcome = _descend_aside(search, descent, system, criterion, limit)
        search.system.restart(search.take_over(system))
        descent.cost = search.system.cost()
        if not outcome.converged:
            break
        earlier = chosen
    return outcome


def _by_qr(problem: Problem, search: Search, clock: Stopwatch) -> SparseSystem:
    analysis = analyze_problem(problem, search.options.threads, search.analysis)
    return SparseSystem(problem, analysis, search.values(), clock, None, "qr")


def _check_by_qr(
    search: Search, descent: Descent, outcome: Outcome, limit: int
) -> tuple[Outcome, bool]:
    """Normal equations cannot tell a free direction from one that is lost in their rounding."""
    problem = search.pieces.problem
    clock = search.system.clock
    system = _by_qr(problem, search, clock)
    criterion = descent.criterion
    check = Descent(descent.method, criterion.sufficient())
    check.run(system, _CHECK_ITERATIONS)
    gain = descent.cost - check.cost
    if gain > max(10 * check.criterion.most(descent.cost), system.rounding_cost()):
        if search.options.linear_solver != "auto":
            lost = f"{search.linear_solver} loses part of this problem in rounding"
            return Outcome(False, f'{lost}, and linear_solver="qr" does not'), True
        system.restart(search.values())
        outcome = _descend_aside(search, descent, system, criterion, limit)
        search.system.restart(system.values)
    return outcome, not system.conditioning().has_free_direction


def _examine(
    search: Search, descent: Descent, outcome: Outcome, limit: int
) -> tuple[Outcome, bool]:
    """The outcome, and whether the optimum is unique."""
    has_free_direction, doubtful_count, has_weak_points = search.system.conditioning()
    if doubtful_count == 0 and not has_weak_points:
        return outcome, not has_free_direction
    from factree.batch.gauge import free_motion_count

    pieces = search.pieces
    motion_count = free_motion_count(pieces, search.values)
    has_cause = (doubtful_count or 0) > motion_count
    is_blind = doubtful_count is None or has_weak_points
    most = _MOST_CHECKED_FOR_CAUSE if has_cause else _MOST_CHECKED_BLIND if is_blind else 0
    if pieces.processes is ALONE and 0 < pieces.totals.residuals <= most:
        return _check_by_qr(search, descent, outcome, limit)
    return outcome, not (has_free_direction or motion_count or has_cause)


def find_optimum(search: Search, descent: Descent, options: Options) -> Outcome:
    """Leaves the values in the search's system, and their cost in the descent."""
    pieces = search.pieces
    limit = options.iterations_for(pieces.totals.unknowns)
    outcome = search.descend(descent, limit)
    is_in_doubt = outcome == EXHAUSTED or not outcome.converged
    if is_in_doubt and len(descent.history) < limit and not descent.was_stopped:
        outcome = _without_held_gauge(search, descent, outcome, limit)
    if pieces.count > 1 and (outcome.converged or len(descent.history) == limit > 0):
        outcome = _settle_pieces(search, descent, outcome, options)
    if not outcome.converged:
        return outcome
    outcome, is_unique = _examine(search, descent, outcome, limit)
    if is_unique or not outcome.converged:
        return outcome
    return Outcome(True, f"{outcome.reason}; {NOT_UNIQUE}")
