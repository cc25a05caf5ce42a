"""A search for the optimum of one problem: its linear solver, and its starts."""

from typing import NamedTuple

from factree.batch.options import Options
from factree.batch.solver_choice import Request, choose_solver
from factree.core.between_factors import between_factors_of
from factree.core.problem import Problem
from factree.initialize.alignment import Alignment
from factree.initialize.guesses import Chains, chains_of, complete
from factree.initialize.starts import Starts
from factree.nonlinear.components import Pieces
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import Descent, Outcome
from factree.nonlinear.sparse_solver import Analysis, SparseSolver
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


class Setup(NamedTuple):
    problem: Problem
    chains: list[Chains]  # none if no other start is to be tried
    guess: Floats
    clock: Stopwatch

    @classmethod
    def of(cls, problem: Problem, options: Options, clock: Stopwatch) -> "Setup":
        chains = chains_of(problem, between_factors_of(problem)) if options.initialize else None
        guess = complete(problem, chains)
        clock.start("analyze")
        return cls(problem, chains or [], guess, clock)

    def request(self, options: Options) -> Request:
        return Request(
            options.linear_solver,
            self.problem,
            self.guess,
            options.threads,
            self.clock,
            options.ordering,
            options.earlier,
        )


class Search:
    """One descent, from the values that a solver holds, or from those aligned with the anchors."""

    analysis: Analysis | None = None
    start = "guess"

    def __init__(self, solver: LinearSolver, pieces: Pieces, options: Options) -> None:
        self.solver = solver
        self.pieces = pieces
        self.options = options

    def values(self) -> Floats:
        """The accepted ones, right for every variable that this process has."""
        return self.solver.values

    def descend(self, descent: Descent, limit: int) -> Outcome:
        self.solver.state.clock.start("initialize")
        align = Alignment(self.pieces) if self.options.initialize else None
        if align and align.is_possible and (aligned := align(self.values())) is not None:
            self.solver.restart(aligned)
            self.start = "alignment"
        return descent.run(self.solver, limit)

    def solver_for(self, problem: Problem, values: Floats) -> LinearSolver:
        """For a problem on the same variables, such as a part of this one."""
        options = self.options
        clock = self.solver.state.clock
        clock.start("analyze")
        request = Request(options.linear_solver, problem, values, options.threads, clock)
        return choose_solver(request, [])

    def take_over(self, solver: LinearSolver) -> Floats:
        """The values of a solver that `solver_for` made."""
        return solver.values


class SparseSearch(Search):
    """Descents on the whole graph's factorisation, from as many starts as it takes."""

    def __init__(
        self,
        solver: SparseSolver,
        chains: list[Chains],
        options: Options,
        pieces: Pieces | None = None,
    ) -> None:
        pieces = pieces or Pieces(solver.problem)
        super().__init__(solver, pieces, options._replace(callback=None, earlier=None))
        self.sparse = solver
        self.analysis = solver.analysis
        self._began_with_qr = solver.uses_qr
        self.starts = Starts(solver, chains, Alignment(pieces) if options.initialize else None)

    @property
    def is_as_set_up(self) -> bool:
        return self.sparse.uses_qr == self._began_with_qr

    def descend(self, descent: Descent, limit: int) -> Outcome:
        try:
            return self.starts.descend(descent, limit, self._run)
        finally:
            self.start = self.starts.name

    def _run(self, descent: Descent, limit: int) -> Outcome:
        """From the values of `sparse`, which is left with the result."""
        return descent.run(self.sparse, limit)


def choose_search(setup: Setup, options: Options, pieces: Pieces) -> Search:
    solver = choose_solver(setup.request(options), setup.chains)
    if isinstance(solver, SparseSolver):
        return SparseSearch(solver, setup.chains, options, pieces)
    return Search(solver, pieces, options)
