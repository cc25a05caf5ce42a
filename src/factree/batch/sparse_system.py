"""The linearised problem, solved by sparse Cholesky factorisation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.batch.system import Step
from factree.batch.timing import Stopwatch
from factree.elimination.graph import NONE
from factree.elimination.tree import CliqueTree
from factree.errors import NumericalError, UnderconstrainedError
from factree.linear import records
from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, Symbolic, analyze
from factree.linear.front import Floats
from factree.model.linearization import Evaluator, shapes_of, stepper
from factree.model.problem import Family, Problem, Structure

EPSILON = float(np.finfo(np.float64).eps)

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


class SparseSystem:
    """A `System`. An unknown that the factors leave free keeps its value."""

    def __init__(
        self,
        problem: Problem,
        analysis: Analysis,
        values: Floats,
        clock: Stopwatch,
        memory: Floats | None = None,
    ) -> None:
        self.problem, self.analysis, self._clock = problem, analysis, clock
        self.values, self._trial, self._before_step = values.copy(), values.copy(), values.copy()
        self._is_on_trial = False
        self.cholesky = Cholesky(analysis.symbolic, memory)
        layout = analysis.symbolic.layout
        self.first_unknown = layout.first_unknown.take(analysis.structure.numbers)
        self._evaluator = Evaluator(problem, self._trial, analysis.threads)
        self._evaluator.write_to(self.cholesky.records)
        self._step, self._scale, self._holds = np.zeros((3, layout.unknown_count))
        self._stepper = stepper(
            problem, self.first_unknown, self._before_step, self._step, self._trial
        )
        self._held_count = self._hold_components()
        self._reciprocals = self._diagonal = np.empty(0)
        self._diagonal_is_current = False

    def _hold_components(self) -> int:
        count = 0
        for family in self.problem.families.values():
            if family.held is not None:
                firsts = self.first_unknown[family.variables]
                rows, components = np.nonzero(family.held & (firsts != NONE)[:, np.newaxis])
                self._holds[firsts[rows] + components] = np.inf
                count += len(rows)
        return count

    def restart(self, values: Floats) -> None:
        self.values[:] = self._trial[:] = values
        self._scale[:], self._diagonal, self._is_on_trial = 0, np.empty(0), False

    def cost_at(self, values: Floats) -> float:
        self._trial[:] = values
        cost = self._evaluator.cost()
        self.revert()
        return cost

    def cost(self) -> float:
        self._clock.start("evaluate")
        return self._evaluator.cost()

    def linearize(self) -> float:
        self._clock.start("evaluate")
        self._diagonal_is_current = False
        return self._evaluator.linearize()

    def explain_failure(self) -> NumericalError:
        return self._evaluator.explain_failure()

    def diagonal(self) -> Floats:
        if not self._diagonal_is_current:
            self._diagonal, self._diagonal_is_current = np.empty_like(self._step), True
            records.sum_rows(self.cholesky.records, True, self._diagonal)
            np.multiply(self._diagonal, _LEAST_PIVOT, out=self.cholesky.pivoting.floors)
        return self._diagonal

    def scale(self) -> Floats:
        if not self._is_on_trial:
            np.maximum(self._scale, self.diagonal(), out=self._scale)
        return np.where(self._scale > 0, self._scale, 1.0)

    def factorize(self, damping: float) -> float:
        """Returns g' (H + damping D)^-1 g."""
        self._clock.start("factorize")
        if len(self._diagonal) == 0:
            self.diagonal()
        shifts = self.cholesky.pivoting.shifts
        shifts[:] = self._holds + damping * self.scale() if damping else self._holds
        self.cholesky.factorize()
        self._reciprocals, square = self.cholesky.pivots()
        if not self.is_determined() and not self._diagonal_is_current:
            self.diagonal()  # the floors of an earlier linearisation may be too high
            return self.factorize(damping)
        return square

    def is_determined(self) -> bool:
        return bool(np.count_nonzero(self._reciprocals) + self._held_count == len(self._step))

    def solve(self, damping: float) -> Step:
        square = self.factorize(damping)
        self._clock.start("substitute")
        vector = self.cholesky.solve()
        if damping:
            square += damping * self.dot(vector * self.scale(), vector)
        return Step(vector, square / 2, damping == 0)

    def solve_again(self, worthwhile: float) -> Step | None:
        self._clock.start("substitute")
        reduced = self.cholesky.replace_gradient(self.gradient())
        decrease = self.dot(reduced, reduced) / 2
        return Step(self.cholesky.solve(), decrease, True) if decrease <= worthwhile else None

    def gradient(self) -> Floats:
        gradient = np.empty_like(self._step)
        records.sum_rows(self.cholesky.records, False, gradient)
        if self._held_count:
            gradient[self._holds > 0] = 0
        return gradient

    def curvature(self, vector: Floats) -> float:
        widest = max(sum(batch.form.residual.dims) for batch in self.problem.batches)
        return records.curvature(self.cholesky.records, vector, np.empty(widest))

    def dot(self, left: Floats, right: Floats) -> float:
        return records.dot(left, right)

    def is_leap(self, vector: Floats) -> bool:
        leaps = 0
        for family in self.problem.families.values():
            if family.space.manifold is None:
                unknowns, values = self._moving(family)
                leaps += int(np.count_nonzero(abs(vector[unknowns]) > abs(values)))
        return 10 * leaps > len(vector)

    def _moving(self, family: Family) -> tuple[NDArray[np.intp], Floats]:
        """The unknowns and the values of those of a family's variables that have unknowns."""
        firsts = self.first_unknown[family.variables]
        unknowns = firsts[firsts != NONE, np.newaxis] + np.arange(family.space.dim)
        return unknowns, family.rows_in(self.values)[firsts != NONE]

    def rounding_cost(self) -> float:
        total = 0.0
        for family in self.problem.families.values():
            unknowns, sizes = self._moving(family)
            if family.space.manifold is not None:
                sizes = abs(sizes).max(axis=1, keepdims=True, initial=1.0)
            total += float((self._diagonal[unknowns] * sizes * sizes).sum())
        return 100 * EPSILON**2 * total

    def name_unknowns(self, chosen: NDArray[np.bool_]) -> str:
        """The variables that have any of the chosen unknowns."""
        mask = np.zeros(len(self.first_unknown), np.bool_)
        for family in self.problem.families.values():
            firsts = self.first_unknown[family.variables]
            own = chosen.take(firsts[:, np.newaxis] + np.arange(family.space.dim), mode="clip")
            mask[family.variables] = own.any(axis=1) & (firsts != NONE)
        return self.problem.name_variables(mask)

    def undetermined(self, chosen: NDArray[np.bool_]) -> UnderconstrainedError:
        return UnderconstrainedError(
            f"The factors do not determine {self.name_unknowns(chosen)}: it can move, alone or "
            "with others, at no cost. If nothing anchors that part of the graph, call graph.fix "
            "or add a prior; otherwise add measurements of it."
        )

    def require_determined(self) -> None:
        if not self.is_determined():
            raise self.undetermined((self._reciprocals == 0) & (self._holds == 0))

    def retract(self, vector: Floats) -> None:
        self._clock.start("evaluate")
        self._step[:], self._before_step[:], self._is_on_trial = vector, self._trial, True
        self._stepper.run(self.analysis.threads)

    def accept(self) -> None:
        self.values[:], self._is_on_trial = self._trial, False

    def revert(self) -> None:
        self._trial[:], self._is_on_trial = self.values, False
