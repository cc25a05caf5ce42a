"""The linear solvers that factorise the whole of H, by sparse Cholesky or QR."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.ordering import OrderingLike, resolve
from factree.core.problem import Problem, Structure
from factree.errors import NumericalError
from factree.linear import vectors
from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, Pivots, Symbolic, analyze
from factree.nonlinear.evaluator import shapes_of
from factree.nonlinear.linear_solver import TIGHTEST_FORCING, Conditioning, LinearSolver, Step
from factree.nonlinear.state import HostState
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats
from factree.symbolic.tree import CliqueTree

# Normal equations lose the digits by which a pivot is smaller than its diagonal entry, and more.
_DOUBTFUL_PIVOT = 1e-10
_SMALL_PROBLEM = 1000  # unknowns; QR then costs too little to wait for


_NO_PIVOTS = Pivots(np.empty(0), 0.0, 0, 0.0)


def count_doubtful(pivots: Pivots, diagonal: Floats) -> int:
    """The pivots that may be rounding error, with those that were held."""
    squares = pivots.reciprocals**2
    return int(np.count_nonzero((squares * diagonal * _DOUBTFUL_PIVOT > 1) | (squares == 0)))


class Analysis(NamedTuple):
    """What a later solve can use again if only numbers have changed."""

    structure: Structure
    threads: int
    cliques: CliqueTree
    symbolic: Symbolic
    method: str | None  # of the ordering, unless that had constraints


def analyze_problem(
    problem: Problem, threads: int, earlier: Analysis | None = None, ordering: OrderingLike = "auto"
) -> Analysis:
    structure = problem.structure
    shapes = shapes_of(problem)
    method, groups = resolve(ordering, problem, structure.numbers != NONE)
    if (
        earlier is not None
        and groups is None
        and (earlier.threads, earlier.method) == (threads, method)
        and earlier.symbolic.shapes.matches(shapes)
        and earlier.structure.matches(structure)
    ):
        return earlier
    cliques = find_cliques(structure.factors, structure.sizes, method, groups)
    symbolic = analyze(cliques, structure.factors, structure.sizes, shapes, threads)
    return Analysis(structure, threads, cliques, symbolic, method if groups is None else None)


class SparseSolver(LinearSolver):
    """An unknown that the factors leave free keeps its value.

    With `linear_solver` "auto" it goes over from Cholesky to QR when a pivot is in doubt: at once
    if the problem is small, and otherwise before it would trust that pivot to declare convergence.
    """

    state: HostState
    state_type: type[HostState] = HostState

    def __init__(
        self,
        problem: Problem,
        analysis: Analysis,
        values: Floats,
        clock: Stopwatch,
        memory: Floats | None = None,
        linear_solver: str = "cholesky",
    ) -> None:
        self.name = "qr" if linear_solver == "qr" else "cholesky"
        self.problem = problem
        self.threads = analysis.threads
        self.first_unknown = analysis.symbolic.layout.first_unknown.take(analysis.structure.numbers)
        count = problem.unknown_count
        self.state = self.state_type(
            problem, values, self.first_unknown, count, self.threads, clock
        )
        self.analysis = analysis
        self._may_switch = linear_solver == "auto"
        self._held = np.flatnonzero(self.state.held)
        self._cost = 0.0
        self.pivots = _NO_PIVOTS
        self._diagonal = np.empty(0)
        self._diagonal_is_current = self._was_undamped = False
        if linear_solver == "qr":
            self.use_qr(memory)
        else:
            self.cholesky = Cholesky(analysis.symbolic, memory)
            self.state.evaluator.write_to(self.cholesky.records)

    def begin_anew(self, values: Floats, clock: Stopwatch) -> None:
        """Forget the last solve, whose solution keeps the array of accepted values."""
        self.state.accepted = np.empty(len(values))
        self.state.clock = clock
        self.pivots = _NO_PIVOTS
        self._diagonal = _NO_PIVOTS.reciprocals
        self.restart(values)

    def restart(self, values: Floats) -> None:
        super().restart(values)
        self._was_undamped = False

    def forget_factor(self) -> None:
        """After its memory was lent out. Cholesky's conditioning needs only the pivots, a copy."""
        self._was_undamped = self._was_undamped and not self.uses_qr

    def use_qr(self, memory: Floats | None) -> None:
        """From the next `linearize` on."""
        from factree.linear.qr import QR

        shapes = shapes_of(self.problem, jacobians=True)
        self.cholesky = QR(self.analysis.symbolic._replace(shapes=shapes), memory)
        self.state.evaluator.write_to(self.cholesky.records)
        self._may_switch = False
        self._diagonal = np.empty(0)

    @property
    def uses_qr(self) -> bool:
        return type(self.cholesky) is not Cholesky

    def linearize(self) -> float:
        self.state.clock.start("evaluate")
        self._diagonal_is_current = False
        self._cost = self.state.evaluator.linearize()
        return self._cost

    def diagonal(self) -> Floats:
        if not self._diagonal_is_current:
            self._diagonal = self.cholesky.diagonal()
            self._diagonal_is_current = True
            np.multiply(
                self._diagonal, self.cholesky.LEAST_PIVOT, out=self.cholesky.pivoting.floors
            )
        return self._diagonal

    def factorize(self, damping: float) -> float:
        """Returns g' (H + damping D)^-1 g."""
        self.state.clock.start("factorize")
        if len(self._diagonal) == 0:
            self.diagonal()
        shifts = self.cholesky.pivoting.shifts
        if damping:
            np.multiply(damping, self.scale(), out=shifts)
        elif np.count_nonzero(shifts):  # zeros that were never written take no memory
            shifts[...] = 0.0
        if len(self._held):
            shifts[self._held] = np.inf
        self.pivots = _NO_PIVOTS  # to free their memory
        self.cholesky.factorize()
        self.pivots = self.cholesky.pivots()
        if not self.is_determined() and not self._diagonal_is_current:
            self.diagonal()  # the floors of an earlier linearisation may be too high
            return self.factorize(damping)
        return self.pivots.square

    def factorize_with(self, floors: Floats) -> None:
        """Undamped, with these least pivots."""
        self.cholesky.pivoting.floors[:] = floors
        self.cholesky.pivoting.shifts[:] = np.where(self.state.held, np.inf, 0.0)
        self.cholesky.factorize()
        self.pivots = self.cholesky.pivots()

    def free_unknowns(self) -> NDArray[np.intp]:
        """Those that the last factorisation had to hold: one for each free direction."""
        return np.flatnonzero((self.pivots.reciprocals == 0) & ~self.state.held)

    def is_determined(self) -> bool:
        """Whether the last factorisation, if there was one, held only what the graph holds."""
        return self.pivots.held_count <= len(self._held)

    def _is_in_doubt(self) -> bool:
        is_doubtful = self.pivots.worst * _DOUBTFUL_PIVOT > self.cholesky.LEAST_PIVOT
        return is_doubtful or not self.is_determined()

    def _should_switch(self) -> bool:
        return self._may_switch and self._is_in_doubt()

    def solve(self, damping: float, forcing: float = TIGHTEST_FORCING) -> Step:
        square = self.factorize(damping)
        is_due = self.unknown_count < _SMALL_PROBLEM or square < 1e-4 * self._cost
        if is_due and self._should_switch():
            self.use_qr(self.cholesky.memory)
            self.linearize()
            square = self.factorize(damping)
        self.state.clock.start("substitute")
        vector = self.cholesky.solve()
        self._was_undamped = damping == 0
        if damping:
            square += damping * self.dot(vector * self.scale(), vector)
        return Step(vector, square / 2, damping == 0)

    def solve_again(self, most_decrease: float) -> Step | None:
        if not self.is_determined():  # what had no slope before the step may have one now
            return None
        self.state.clock.start("substitute")
        reduced = self.cholesky.replace_gradient(self.gradient())
        decrease = self.dot(reduced, reduced) / 2
        del reduced
        if not decrease <= most_decrease or self._should_switch():
            return None
        return Step(self.cholesky.solve(), decrease, True)

    def gradient(self) -> Floats:
        gradient = self.cholesky.gradient()
        if len(self._held):
            gradient[self._held] = 0
        return gradient

    def diagonals(self) -> tuple[Floats, Floats]:
        return self._diagonal, self.cholesky.diagonal()

    def conditioning(self) -> Conditioning:
        if not self._was_undamped:
            self.linearize()
            self.solve(0.0)
        if self.uses_qr:
            from factree.nonlinear.null_space import hidden_free_unknowns

            return Conditioning(not self.is_determined() or len(hidden_free_unknowns(self)) > 0)
        if not self._is_in_doubt():
            return Conditioning(False)
        doubtful_count = count_doubtful(self.pivots, self._diagonal) - len(self._held)
        return Conditioning(not self.is_determined(), doubtful_count)

    def curvature(self, vector: Floats) -> float:
        return self.cholesky.curvature(vector)

    def dot(self, left: Floats, right: Floats) -> float:
        return vectors.dot(left, right, self.threads)

    def _blame(self, trial: Floats) -> NumericalError:
        return self.state.evaluator.explain_failure()
