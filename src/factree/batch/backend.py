"""A batch solve that descends on a device, such as a GPU. Its starts are still found here."""

from collections.abc import Callable
from typing import TypeAlias

from factree.batch.options import Options
from factree.batch.search import Search, Setup, SparseSearch
from factree.batch.solution import Solution
from factree.batch.solver import run
from factree.batch.solver_choice import sparse_solver
from factree.core.problem import Problem
from factree.initialize.starts import guess_is_close, pose_chains
from factree.nonlinear.components import Pieces
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import Descent, Outcome
from factree.nonlinear.point_detection import has_many_points
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

MakeSolver: TypeAlias = Callable[[Problem, Floats, Stopwatch], LinearSolver]


class _DeviceSearch(Search):
    def __init__(self, setup: Setup, options: Options, make_solver: MakeSolver) -> None:
        self._make_solver = make_solver
        pieces = Pieces(setup.problem)
        super().__init__(make_solver(setup.problem, setup.guess, setup.clock), pieces, options)

    def solver_for(self, problem: Problem, values: Floats) -> LinearSolver:
        return self._make_solver(problem, values, self.solver.state.clock)


class _DeviceSearchWithStarts(SparseSearch):
    def __init__(self, setup: Setup, options: Options, make_solver: MakeSolver) -> None:
        self._make_solver = make_solver
        sparse = sparse_solver(setup.request(options)._replace(name="auto"))
        super().__init__(sparse, setup.chains, options)

    def solver_for(self, problem: Problem, values: Floats) -> LinearSolver:
        return self._make_solver(problem, values, self.solver.state.clock)

    def _run(self, descent: Descent, limit: int) -> Outcome:
        self.solver = sparse = self.sparse  # frees the last one's memory first
        self.solver = self.solver_for(sparse.problem, sparse.values.copy())
        outcome = descent.run(self.solver, limit)
        sparse.restart(self.solver.values)
        return outcome

    def descend(self, descent: Descent, limit: int) -> Outcome:
        outcome = super().descend(descent, limit)
        if descent.was_stopped:  # perhaps at the move to another start
            self.solver.restart(self.sparse.values)
        return outcome


def solve_on_device(problem: Problem, options: Options, make_solver: MakeSolver) -> Solution:
    """`make_solver` makes a linear solver on the device, for a descent from some values."""
    setup = Setup.of(problem, options, Stopwatch("initialize"))
    avoids_factorization = options.linear_solver != "auto" or has_many_points(problem)
    needs_starts = bool(pose_chains(setup.chains)) and not (
        avoids_factorization and guess_is_close(setup.chains, setup.guess)
    )
    search = _DeviceSearchWithStarts if needs_starts else _DeviceSearch
    return run(search(setup, options, make_solver), setup, options)
