"""The linearised problem, kept on the GPU from the first iteration to the last."""

import math

import cupy
import numpy as np

from factree.backends.cuda.choice import choose_solver
from factree.backends.cuda.complement import Complement
from factree.backends.cuda.evaluation import DeviceEvaluator
from factree.backends.cuda.launch import Array, Launch, Port, dot, kernel_of
from factree.backends.cuda.layout import Layout
from factree.backends.cuda.programs import step_program
from factree.backends.cuda.reduction import DenseReduction, IterativeReduction
from factree.core.problem import Problem
from factree.errors import NumericalError
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.schur.steps import SchurSteps
from factree.nonlinear.state import (
    are_many,
    count_unsteady,
    rounding_costs,
    with_depth_advice,
)
from factree.nonlinear.system import CAUTIOUS, Pace
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


class CudaSystem(SchurSteps):
    """A `PlacedSystem` whose vectors are CuPy arrays."""

    def __init__(
        self, linear_solver: str, problem: Problem, values: Floats, clock: Stopwatch
    ) -> None:
        clock.start("analyze")
        linear_solver, points = choose_solver(problem, linear_solver)
        self._problem = problem
        self.clock = clock
        self._layout = layout = Layout(problem, points)
        self.unknown_count = sum(int(m.sum()) * f.space.dim for f, m in layout.moves.items())
        self.linear_solver = linear_solver
        self.pace = CAUTIOUS if points else Pace()
        super().__init__(has_points=points is not None)
        self._is_on_trial = False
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
            trial = family.rows_in(self._trial)
            step = self._layout.rows_in(self._step, family)
            arrays = trial, step, moves.astype(np.float64)[:, np.newaxis], trial
            kernel = kernel_of(step_program, family.space, family.shifts)
            self._stepper.add(kernel, [Port(array) for array in arrays], family.count)

    @property
    def values(self) -> Floats:
        values: Floats = self._values.get()
        return values

    def cost(self) -> float:
        self.clock.start("evaluate")
        return self._evaluator.cost()

    def count_costs_over(self, least: float) -> float:
        return self._evaluator.count_costs_over(least)

    def linearize(self) -> float:
        self.clock.start("evaluate")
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

    def solve_reduced(self, damping: float) -> Array:
        self.clock.start("factorize")
        complement = self._complement
        complement.shifts[:] = cupy.where(self._layout.held, math.inf, self.scale() * damping)
        if complement.points is not None:
            complement.points.invert()
        gradient = complement.reduced_gradient()
        return self._reduction.solve(gradient) if len(gradient) else gradient

    def substitute_back(self, reduced: Array) -> tuple[Array, float]:
        complement = self._complement
        vector = complement.substitute_back(reduced)
        shifts = cupy.where(self._layout.held, 0.0, complement.shifts)
        return vector, dot(shifts * vector - complement.gradient, vector) / 2

    def count_points_under(self, determinant: float) -> float:
        points = self._complement.points
        return 0 if points is None else int((points.determinants < determinant).sum())

    def curvature(self, vector: Array) -> float:
        return self._complement.curvature(vector)

    def dot(self, left: Array, right: Array) -> float:
        return dot(left, right)

    def is_leap(self, vector: Array) -> bool:
        layout = self._layout
        diagonal = self._complement.diagonal
        after = cupy.where(diagonal > 0, diagonal, 1.0)
        leaps = {}
        changes = {}
        for name, family in self._problem.families.items():
            if family in layout.moves and family.space.manifold is None:
                moves = layout.moves[family]
                steps, *diagonals = (
                    layout.rows_in(own, family)[moves] for own in (vector, self._scale, after)
                )
                is_longer = abs(steps) > abs(family.rows_in(self._values)[moves])
                leaps[name] = int(is_longer.sum()), steps.size
                changes[name] = count_unsteady(*diagonals)
        return are_many(leaps) and are_many(changes)

    def rounding_costs(self) -> Array:
        layout = self._layout
        costs = cupy.zeros(self._layout.size)
        for family, moves in layout.moves.items():
            diagonal = layout.rows_in(self._complement.diagonal, family)
            own = rounding_costs(family, family.rows_in(self._values), diagonal)
            layout.rows_in(costs, family)[:] = cupy.where(moves[:, np.newaxis], own, 0.0)
        return costs

    def rounding_cost(self) -> float:
        return float(self.rounding_costs().sum())

    def sum_by_variable(self, vector: Array) -> Floats:
        sums = np.zeros(len(self._problem.flags))
        for family in self._layout.families:
            sums[family.variables] = self._layout.rows_in(vector, family).sum(axis=1).get()
        return sums

    def restart(self, values: Floats) -> None:
        self._values[:] = cupy.asarray(values)
        self.revert()

    def retract(self, vector: Array) -> None:
        self.clock.start("evaluate")
        self._step[:] = vector
        self._is_on_trial = True
        self._stepper.run()

    def accept(self) -> None:
        self._values[:] = self._trial
        self._is_on_trial = False

    def revert(self) -> None:
        self._trial[:] = self._values
        self._is_on_trial = False
