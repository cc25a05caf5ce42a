"""The linearised problem, solved by sparse Cholesky factorisation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.batch.moving_values import EPSILON, MovingValues
from factree.batch.system import Step
from factree.batch.timing import Stopwatch
from factree.elimination.tree import CliqueTree
from factree.errors import UnderconstrainedError
from factree.linear import records
from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, Symbolic, analyze
from factree.linear.front import Floats
from factree.model.linearization import shapes_of
from factree.model.problem import Problem, Structure

# A pivot that is this small a part of its diagonal entry is rounding error.
_LEAST_PIVOT = 8 * EPSILON


class Analysis(NamedTuple):
    """What a later solve can use again if only numbers have changed."""

    structure: Structure
    threads: int
    cliques: CliqueTree
    symbolic: Symbolic


def analyze_problem(problem: Problem, threads: int, earlier: Analysis | None = None) -> Analysis:
    structure, shapes = problem.structure, shapes_of(problem)
    if (
        earlier is not None
        and earlier.threads == threads
        and earlier.symbolic.shapes.matches(shapes)
        and earlier.structure.matches(structure)
    ):
        return earlier
    cliques = find_cliques(structure.factors, structure.sizes)
    symbolic = analyze(cliques, structure.factors, structure.sizes, shapes, threads)
    return Analysis(structure, threads, cliques, symbolic)


class SparseSystem(MovingValues):
    """A `System`. An unknown that the factors leave free keeps its value."""

    def __init__(
        self,
        problem: Problem,
        analysis: Analysis,
        values: Floats,
        clock: Stopwatch,
        memory: Floats | None = None,
    ) -> None:
        first_unknown = analysis.symbolic.layout.first_unknown.take(analysis.structure.numbers)
        super().__init__(problem, values, first_unknown, analysis.threads, clock)
        self.analysis, self.cholesky = analysis, Cholesky(analysis.symbolic, memory)
        self.evaluator.write_to(self.cholesky.records)
        self._held = np.flatnonzero(self.held)
        self._reciprocals = self._diagonal = np.empty(0)
        self._diagonal_is_current = False

    def linearize(self) -> float:
        self.clock.start("evaluate")
        self._diagonal_is_current = False
        return self.evaluator.linearize()

    def diagonal(self) -> Floats:
        if not self._diagonal_is_current:
            self._diagonal, self._diagonal_is_current = np.empty(self.unknown_count), True
            records.sum_rows(self.cholesky.records, True, self._diagonal)
            np.multiply(self._diagonal, _LEAST_PIVOT, out=self.cholesky.pivoting.floors)
        return self._diagonal

    def factorize(self, damping: float) -> float:
        """Returns g' (H + damping D)^-1 g."""
        self.clock.start("factorize")
        if len(self._diagonal) == 0:
            self.diagonal()
        shifts = self.cholesky.pivoting.shifts
        shifts[:] = damping * self.scale() if damping else 0.0
        shifts[self._held] = np.inf
        self.cholesky.factorize()
        self._reciprocals, square = self.cholesky.pivots()
        if not self.is_determined() and not self._diagonal_is_current:
            self.diagonal()  # the floors of an earlier linearisation may be too high
            return self.factorize(damping)
        return square

    def is_determined(self) -> bool:
        return bool(np.count_nonzero(self._reciprocals) + len(self._held) == self.unknown_count)

    def solve(self, damping: float) -> Step:
        square = self.factorize(damping)
        self.clock.start("substitute")
        vector = self.cholesky.solve()
        if damping:
            square += damping * self.dot(vector * self.scale(), vector)
        return Step(vector, square / 2, damping == 0)

    def solve_again(self, worthwhile: float) -> Step | None:
        self.clock.start("substitute")
        reduced = self.cholesky.replace_gradient(self.gradient())
        decrease = self.dot(reduced, reduced) / 2
        return Step(self.cholesky.solve(), decrease, True) if decrease <= worthwhile else None

    def gradient(self) -> Floats:
        gradient = np.empty(self.unknown_count)
        records.sum_rows(self.cholesky.records, False, gradient)
        gradient[self._held] = 0
        return gradient

    def curvature(self, vector: Floats) -> float:
        widest = max(sum(batch.form.residual.dims) for batch in self.problem.batches)
        return records.curvature(self.cholesky.records, vector, np.empty(widest))

    def undetermined(self, chosen: NDArray[np.bool_]) -> UnderconstrainedError:
        mask = np.zeros(len(self.first_unknown), np.bool_)
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            mask[family.variables][rows] = chosen[unknowns].any(axis=1)
        return UnderconstrainedError(
            f"The factors do not determine {self.problem.name_variables(mask)}: it can move, alone "
            "or with others, at no cost. If nothing anchors that part of the graph, call graph.fix "
            "or add a prior; otherwise add measurements of it."
        )

    def require_determined(self) -> None:
        if not self.is_determined():
            raise self.undetermined((self._reciprocals == 0) & ~self.held)
