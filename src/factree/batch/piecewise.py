"""The first descent of a graph that is many small independent problems."""

import numpy as np

from factree.batch.options import Options
from factree.batch.search import Search
from factree.batch.solver_choice import Request, sparse_solver
from factree.core.between_factors import between_factors_of
from factree.linear.schur.processes import ALONE
from factree.nonlinear.minimizer import CONVERGED, STOPPED, Descent, Outcome
from factree.nonlinear.piecewise import PiecewiseDescent
from factree.nonlinear.sparse_solver import SparseSolver
from factree.nonlinear.state import HostState

# Fewer or larger pieces gain more from the safeguards of the general minimiser.
_FEWEST_PIECES = 16
_MOST_UNKNOWNS = 32
_MOST_ITERATIONS = 300


def has_many_small_pieces(search: Search, options: Options) -> bool:
    """Not if they have relative poses, for which other starts are tried."""
    pieces = search.pieces
    return (
        pieces.count >= _FEWEST_PIECES
        and pieces.processes is ALONE
        and isinstance(search.solver.state, HostState)
        and options.method == "levenberg-marquardt"
        and options.linear_solver in ("auto", "cholesky")
        and pieces.counts.unknowns.max() <= _MOST_UNKNOWNS
        and not between_factors_of(pieces.problem)
    )


def descend_piecewise(search: Search, descent: Descent, options: Options, limit: int) -> Outcome:
    """Each time half the pieces have finished, the rest go on without them. Whether each piece has
    converged is left to the checks that follow."""
    pieces = search.pieces
    search.descend(descent, 0)  # which aligns the start, and refuses one that is not finite
    stepper = PiecewiseDescent(pieces, options.criterion_by_piece(pieces.counts).tolerance)
    solver = search.solver
    count = pieces.count
    last = min(limit, _MOST_ITERATIONS)
    try:
        while count and descent.iterations_left(last) > 0:
            if count < pieces.count or not isinstance(solver, SparseSolver):
                clock = solver.state.clock
                clock.start("analyze")
                problem = pieces.subproblem(stepper.is_moving)
                request = Request("cholesky", problem, solver.values, options.threads, clock)
                solver = sparse_solver(request)
            stepper.go_on_with(solver)
            constant = descent.cost - stepper.costs.sum()  # of factors on fixed variables
            half = count // 2
            while count > half and descent.iterations_left(last) > 0:
                decrease, accepted = stepper.iterate()
                cost = float(constant + stepper.costs.sum())
                descent.record_step(cost, decrease, accepted=accepted)
                if descent.was_stopped:
                    return STOPPED
                count = int(np.count_nonzero(stepper.is_moving))
    finally:
        search.solver.restart(solver.values)
        descent.cost = search.solver.state.cost()
    return CONVERGED
