"""A search for the optimum of one problem, with one back end and linear solver."""

from typing import NamedTuple

from factree.batch.options import Options
from factree.batch.solver_choice import schur_system, uses_schur
from factree.core.between_factors import links_of
from factree.core.problem import Problem
from factree.initialize.alignment import Alignment
from factree.initialize.guesses import Chains, chains_of, complete
from factree.initialize.starts import Starts
from factree.nonlinear.components import Pieces
from factree.nonlinear.minimizer import Descent, Outcome
from factree.nonlinear.sparse_system import Analysis, SparseSystem, analyze_problem
from factree.nonlinear.system import WholeSystem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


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
    """One descent, from the values that a system holds, or from those aligned with the anchors."""

    analysis: Analysis | None = None
    start = "guess"

    def __init__(
        self, linear_solver: str, system: WholeSystem, pieces: Pieces, options: Options
    ) -> None:
        self.linear_solver = linear_solver
        self.system = system
        self.pieces = pieces
        self.options = options

    def values(self) -> Floats:
        """The accepted ones, right for every variable that this process has."""
        return self.system.values

    def descend(self, descent: Descent, max_iterations: int) -> Outcome:
        self.system.clock.start("initialize")
        align = Alignment(self.pieces) if self.options.initialize else None
        if align and align.is_possible and (aligned := align(self.values())) is not None:
            self.system.restart(aligned)
            self.start = "alignment"
        return descent.run(self.system, max_iterations)

    def system_for(self, problem: Problem, values: Floats) -> WholeSystem:
        """For a problem on the same variables, such as a part of this one."""
        options = self.options._replace(ordering="auto", earlier=None, initialize=False)
        return choose_search(Beginning(problem, [], values, self.system.clock), options).system

    def take_over(self, system: WholeSystem) -> Floats:
        """The values of a system that `system_for` made."""
        return system.values


class SparseSearch(Search):
    """Descents on the whole graph's factorisation, from as many starts as it takes."""

    def __init__(self, beginning: Beginning, options: Options) -> None:
        problem, chains, guess, clock = beginning
        analysis = analyze_problem(problem, options.threads, options.earlier, options.ordering)
        self.analysis = analysis
        pieces = Pieces(problem)
        clock.start("compile")
        self.sparse = SparseSystem(problem, analysis, guess, clock, None, options.linear_solver)
        name = "qr" if options.linear_solver == "qr" else "cholesky"
        super().__init__(name, self.sparse, pieces, options._replace(callback=None, earlier=None))
        self._first_factor = self.sparse.cholesky
        self.starts = Starts(self.sparse, chains, Alignment(pieces) if options.initialize else None)

    @property
    def is_as_set_up(self) -> bool:
        return self.sparse.cholesky is self._first_factor

    def descend(self, descent: Descent, max_iterations: int) -> Outcome:
        try:
            return self.starts.descend(descent, max_iterations, self._run)
        finally:
            self.start = self.starts.name

    def _run(self, descent: Descent, max_iterations: int) -> Outcome:
        """From the values of `sparse`, which is left with the result."""
        return descent.run(self.sparse, max_iterations)


def choose_search(beginning: Beginning, options: Options) -> Search:
    problem, chains, guess, clock = beginning
    if not uses_schur(problem, options.linear_solver, options.ordering, chains, guess):
        return SparseSearch(beginning, options)
    pieces = Pieces(problem)
    name, system = schur_system(problem, options.linear_solver, guess, options.threads, clock)
    return Search(name, system, pieces, options)
