"""The linearised problem, kept on the GPU from the first iteration to the last."""

import math

import cupy
import numpy as np

from factree.batch.moving_values import EPSILON, with_depth_advice
from factree.batch.schur_system import CAUTIOUS, LEAST_DAMPING, Forcing
from factree.batch.system import Pace, Step
from factree.batch.timing import Stopwatch
from factree.cuda.choice import choose_solver
from factree.cuda.complement import Complement
from factree.cuda.evaluation import DeviceEvaluator
from factree.cuda.launch import Array, Launch, Port, dot, kernel_of
from factree.cuda.layout import Layout
from factree.cuda.programs import step_program
from factree.cuda.reduction import DenseReduction, IterativeReduction
from factree.errors import NumericalError
from factree.linear.front import Floats
from factree.model.linearization import Evaluator
from factree.model.problem import Problem

# A long trajectory bends so easily that more would keep it from its optimum.
_LEAST_DIRECT_DAMPING = 1e-14


class CudaSystem:
    """A `PlacedSystem` whose vectors are CuPy arrays. Like `SchurSystem`, it always damps a bit."""

    def __init__(
        self, linear_solver: str, problem: Problem, values: Floats, clock: Stopwatch
    ) -> None:
        clock.start("analyze")
        linear_solver, points = choose_solver(problem, linear_solver)
        self._problem, self._clock = problem, clock
        self._layout = layout = Layout(problem, points)
        self.unknown_count = sum(int(m.sum()) * f.space.dim for f, m in layout.moves.items())
        self.linear_solver, self.pace = linear_solver, CAUTIOUS if points else Pace()
        self._forcing, self._is_on_trial = Forcing(points is not None), False
        is_direct = points is None and linear_solver == "dense-schur"
        self._least_damping = _LEAST_DIRECT_DAMPING if is_direct else LEAST_DAMPING
        self._values = cupy.asarray(values)
        self._trial = self._values.copy()
        self._step, self._scale = cupy.ones((2, layout.size))
        self._evaluator = DeviceEvaluator(layout, values, self._trial)

        clock.start("compile")
        self._plan_steps()
        self._complement = Complement(layout)
        reduction = DenseReduction if linear_solver == "dense-schur" else IterativeReduction
        self._reduction = reduction(self._complement)

    def _plan_steps(self) -> None:
        self._stepper = Launch()
        for family, moves in self._layout.moves.items():
            trial, step = family.rows_in(self._trial), self._layout.rows_in(self._step, family)
            arrays = trial, step, moves.astype(np.float64)[:, np.newaxis], trial
            kernel = kernel_of(step_program, family.space, family.shifts)
            self._stepper.add(kernel, [Port(array) for array in arrays], family.count)

    @property
    def values(self) -> Floats:
        values: Floats = self._values.get()
        return values

    def cost(self) -> float:
        self._clock.start("evaluate")
        return self._evaluator.cost()

    def linearize(self) -> float:
        self._clock.start("evaluate")
        cost = self._evaluator.linearize()
        self._complement.sum_factors()
        return cost

    def explain_failure(self) -> NumericalError:
        trial = self._trial.get()
        return with_depth_advice(Evaluator(self._problem, trial, 1).blame(), self._problem, trial)

    def scale(self) -> Array:
        if not self._is_on_trial:
            diagonal = self._complement.diagonal
            self._scale = cupy.where(diagonal > 0, diagonal, 1.0)
        return self._scale

    def gradient(self) -> Array:
        return self._complement.gradient.copy()

    def solve(self, damping: float) -> Step:
        self._clock.start("factorize")
        complement, is_full = self._complement, damping <= self._least_damping
        shifts = self.scale() * max(damping, self._least_damping)
        complement.shifts[:] = cupy.where(self._layout.held, math.inf, shifts)
        if complement.points is not None:
            complement.points.invert()
        kept = complement.reduced_gradient()
        if len(kept):
            kept = self._reduction.solve(kept, self._forcing.next(is_full))
        vector = complement.substitute_back(kept)
        decrease = dot(shifts * vector - complement.gradient, vector) / 2
        return Step(vector, max(decrease, 0.0) if math.isfinite(decrease) else math.inf, is_full)

    def solve_again(self, worthwhile: float) -> Step | None:
        """The last solve's Jacobians are gone."""
        return None

    def curvature(self, vector: Array) -> float:
        return self._complement.curvature(vector)

    def dot(self, left: Array, right: Array) -> float:
        return dot(left, right)

    def is_leap(self, vector: Array) -> bool:
        layout = self._layout
        leaps = sum(
            int((abs(layout.rows_in(vector, family)) > abs(family.rows_in(self._values))).sum())
            for family in layout.families
            if family.space.manifold is None
        )
        return 10 * leaps > self.unknown_count

    def rounding_cost(self) -> float:
        total = 0.0
        for family, moves in self._layout.moves.items():
            sizes = family.rows_in(self._values)[moves]
            if family.space.manifold is not None:
                sizes = cupy.maximum(abs(sizes).max(axis=1, keepdims=True), 1.0)
            scale = self._layout.rows_in(self._complement.diagonal, family)[moves]
            total += float((scale * sizes * sizes).sum())
        return 100 * EPSILON**2 * total

    def is_determined(self) -> bool:
        return True

    def require_determined(self) -> None:
        """The least damping determines every unknown."""

    def retract(self, vector: Array) -> None:
        self._clock.start("evaluate")
        self._step[:], self._is_on_trial = vector, True
        self._stepper.run()

    def accept(self) -> None:
        self._values[:], self._is_on_trial = self._trial, False

    def revert(self) -> None:
        self._trial[:], self._is_on_trial = self._values, False
