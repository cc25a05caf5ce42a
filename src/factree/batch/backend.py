"""A batch solve that descends elsewhere, as on a GPU. Its starts are still found here."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from factree.batch.options import Options
from factree.batch.search import Beginning, Search, SparseSearch, begin
from factree.batch.solution import Solution
from factree.batch.solver import run, solve_batch
from factree.batch.solver_choice import uses_schur
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.initialize.chordal import TRANSLATION_SIZES
from factree.initialize.starts import guess_is_close
from factree.nonlinear.components import Pieces
from factree.nonlinear.minimizer import Descent, Outcome
from factree.nonlinear.system import PlacedSystem, WholeSystem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

Place: TypeAlias = Callable[[Problem, Floats, Stopwatch], PlacedSystem]
"""Makes the system for a descent from some values."""


class _PlacedSearch(Search):
    def __init__(self, beginning: Beginning, options: Options, place: Place) -> None:
        problem, _, guess, clock = beginning
        self._place = place
        pieces = Pieces(problem)
        system = place(problem, guess, clock)
        super().__init__(system.linear_solver, system, pieces, options)

    def system_for(self, problem: Problem, values: Floats) -> WholeSystem:
        return self._place(problem, values, self.system.clock)


class _PlacedPoseSearch(SparseSearch):
    def __init__(self, beginning: Beginning, options: Options, place: Place) -> None:
        super().__init__(beginning, options._replace(linear_solver="auto"))
        self._place = place
        self.options = options

    def system_for(self, problem: Problem, values: Floats) -> WholeSystem:
        return self._place(problem, values, self.system.clock)

    def _run(self, descent: Descent, max_iterations: int) -> Outcome:
        self.system = sparse = self.sparse  # frees the last one's memory first
        self.system = placed = self._place(sparse.problem, sparse.values.copy(), sparse.clock)
        self.linear_solver, outcome = placed.linear_solver, descent.run(placed, max_iterations)
        sparse.restart(placed.values)
        return outcome


def solve_placed(graph: Graph, options: Options, place: Place) -> Solution:
    return solve_batch(Problem.of(graph), options, functools.partial(_solve_whole, place=place))


def _solve_whole(problem: Problem, options: Options, place: Place) -> Solution:
    _, chains, guess, _ = beginning = begin(problem, options, Stopwatch("initialize"))
    has_poses = any(chain.space.manifold in TRANSLATION_SIZES for chain in chains)
    if has_poses and not (
        uses_schur(problem, options.linear_solver, "auto", chains, guess)
        and guess_is_close(chains, guess)
    ):
        return run(_PlacedPoseSearch(beginning, options, place), beginning, options)
    return run(_PlacedSearch(beginning, options, place), beginning, options)
