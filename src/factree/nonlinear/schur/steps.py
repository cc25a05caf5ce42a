"""How the solvers that eliminate points find a step, on the CPU, on ranks and on a GPU alike."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence

from factree.autodiff import expr
from factree.autodiff.expr import Tape, Term
from factree.autodiff.program import Program
from factree.core.residual import dot
from factree.linear.conjugate_gradients import ConjugateGradients
from factree.nonlinear.linear_solver import TIGHTEST_FORCING, Conditioning, LinearSolver, Step
from factree.runtime.arrays import Floats

# Regularisation, as parts of H's diagonal. It hides the rounding of S, and so settles a free gauge.
_DOUBLE_REGULARIZATION = 1e-14
_SINGLE_REGULARIZATION = 1e-8
# S loses the digits by which a point's block is ill-conditioned, so only such a point gets more.
_WEAK_POINT_REGULARIZATION = 1e-9
_SINGULAR_POINT = 1e-14  # a determinant that is rounding error

# Conjugate gradients on H itself stall for long, so slow progress is no sign that they are done.
_LOOSEST_FORCING_WITHOUT_POINTS = 1e-6


def _factorize(
    diagonal: Sequence[Term], lower: Sequence[Term]
) -> tuple[list[list[Term]], list[Term], list[Term]]:
    """L D L', as the rows of L below its diagonal, D, and 1 / D with 0 for a useless pivot."""
    entries = iter(lower)
    scaled: list[list[Term]] = []  # L D, below its diagonal
    rows: list[list[Term]] = []
    pivots: list[Term] = []
    reciprocals: list[Term] = []
    for i, entry in enumerate(diagonal):
        own: list[Term] = []
        row: list[Term] = []
        for j in range(i):
            own.append(expr.sub(next(entries), dot(row, scaled[j])))
            row.append(expr.mul(own[j], reciprocals[j]))
        pivot = expr.sub(entry, dot(row, own))
        pivots.append(pivot)
        reciprocals.append(expr.where(expr.apply("lt", 0.0, pivot), expr.div(1.0, pivot), 0.0))
        scaled.append(own)
        rows.append(row)
    return rows, pivots, reciprocals


def inverse_program(size: int) -> Program:
    """Ports: a block's diagonal, lower triangle and shifts; minus its inverse; its determinant.

    The determinant is that of the block without its finite shifts, scaled to a unit diagonal.
    """
    tape = Tape()
    diagonal = tape.inputs(0, size)
    shifts = tape.inputs(2, size)
    lower = tape.inputs(1, size * (size - 1) // 2)
    is_free = [shift < math.inf for shift in shifts]
    undamped = [
        expr.where(free, entry, math.inf) for free, entry in zip(is_free, diagonal, strict=True)
    ]
    ratios = [
        expr.where(free, expr.where(expr.apply("lt", 0.0, pivot), expr.div(pivot, entry), 0.0), 1.0)
        for free, pivot, entry in zip(
            is_free, _factorize(undamped, lower)[1], diagonal, strict=True
        )
    ]
    determinant = functools.reduce(expr.mul, ratios)
    is_weak = expr.apply("lt", determinant, _WEAK_POINT_REGULARIZATION)
    boost = expr.where(is_weak, 1 + _WEAK_POINT_REGULARIZATION, 1.0)
    damped = [entry * boost + shift for entry, shift in zip(diagonal, shifts, strict=True)]
    rows, _, reciprocals = _factorize(damped, lower)
    inverse_rows: list[list[Term]] = []  # L^-1
    for i, row in enumerate(rows):
        above = [expr.neg(dot(row, [known[j] for known in inverse_rows])) for j in range(i)]
        inverse_rows.append([*above, 1.0, *[0.0] * (size - i - 1)])
    columns = list(zip(*inverse_rows, strict=True))

    def entry(i: int, j: int) -> Term:
        return expr.neg(
            dot(list(map(expr.mul, columns[max(i, j)], reciprocals)), columns[min(i, j)])
        )

    return Program(3, [[entry(i, j) for i in range(size) for j in range(size)], [determinant]])


class SchurSolver(LinearSolver):
    """Eliminates the points, solves the reduced system S, and substitutes back.

    It always regularises a little, so what the factors leave free stays near its value.
    """

    def __init__(self, name: str, *, has_points: bool, is_single: bool = False) -> None:
        self.name = name
        self._loosest_forcing = math.inf if has_points else _LOOSEST_FORCING_WITHOUT_POINTS
        self.regularization = _SINGLE_REGULARIZATION if is_single else _DOUBLE_REGULARIZATION
        self._forcing = TIGHTEST_FORCING
        self._conditioning: Conditioning | None = None
        self._iteration: ConjugateGradients | None = None

    @abstractmethod
    def solve_reduced(self, damping: float) -> Floats | ConjugateGradients:
        """The step of the kept variables, or the iteration that will find it."""

    @abstractmethod
    def substitute_back(self, reduced: Floats) -> tuple[Floats, float]:
        """The whole step and the model's decrease, given the kept variables' step.

        The decrease holds for a truncated solve too, whose residual is orthogonal to its step.
        """

    @abstractmethod
    def count_points_under(self, determinant: float) -> float:
        """Of their blocks at the last solve, as `inverse_program` gives it."""

    def count_doubtful_pivots(self) -> int | None:
        """Of S at the last solve; None if the solver shows none."""
        return None

    def _whole_step(self, reduced: Floats, is_full: bool) -> Step:
        vector, decrease = self.substitute_back(reduced)
        return Step(vector, max(decrease, 0.0) if math.isfinite(decrease) else math.inf, is_full)

    def solve(self, damping: float, forcing: float = TIGHTEST_FORCING) -> Step:
        is_full = damping <= self.regularization
        reduced = self.solve_reduced(max(damping, self.regularization))
        if isinstance(reduced, ConjugateGradients):
            self._iteration = reduced
            self._forcing = min(forcing, self._loosest_forcing)
            reduced = reduced.run(self._forcing)
        if is_full:
            self._conditioning = self._find_conditioning()
        return self._whole_step(reduced, is_full)

    def refine(self, step: Step, negligible: float) -> Step:
        if self._iteration is None:
            return step
        return self._whole_step(self._iteration.refine(negligible, self._forcing), step.is_full)

    def _find_conditioning(self) -> Conditioning:
        has_weak_points = self.count_points_under(_WEAK_POINT_REGULARIZATION) > 0
        has_free_point = has_weak_points and self.count_points_under(_SINGULAR_POINT) > 0
        is_unmeasured = (self.diagonal() == 0) & ~self.state.held  # which leaves no small pivot
        has_free = self.state.processes.total(bool(is_unmeasured.any())) > 0 or has_free_point
        return Conditioning(has_free, self.count_doubtful_pivots(), has_weak_points)

    def conditioning(self) -> Conditioning:
        """That of the last undamped solve: a descent that converges has made one near its end."""
        if self._conditioning is None:  # it ended at a cost of zero
            self.linearize()
            self.solve(0.0)
        assert self._conditioning is not None
        return self._conditioning
