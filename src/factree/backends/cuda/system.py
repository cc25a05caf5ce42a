"""The linear solvers of the GPU, where H stays from the first iteration to the last."""

import math

import cupy

from factree.backends.cuda.choice import choose_solver
from factree.backends.cuda.complement import Complement
from factree.backends.cuda.launch import Array, dot
from factree.backends.cuda.layout import Layout
from factree.backends.cuda.reduction import DenseReduction, IterativeReduction
from factree.backends.cuda.state import DeviceState
from factree.core.problem import Problem
from factree.nonlinear.schur.steps import SchurSolver
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


class CudaSolver(SchurSolver):
    """Its vectors are CuPy arrays."""

    state: DeviceState

    def __init__(self, name: str, problem: Problem, values: Floats, clock: Stopwatch) -> None:
        clock.start("analyze")
        name, points = choose_solver(problem, name)
        super().__init__(name, has_points=points is not None)
        self._layout = Layout(problem, points)
        clock.start("compile")
        self.state = DeviceState(problem, self._layout, values, clock)
        self._complement = Complement(self._layout)
        reduction = DenseReduction if name == "dense-schur" else IterativeReduction
        self._reduction = reduction(self._complement)

    def linearize(self) -> float:
        self.state.clock.start("evaluate")
        cost = self.state.evaluator.linearize()
        self._complement.sum_factors()
        return cost

    def gradient(self) -> Array:
        return self._complement.gradient.copy()

    def diagonal(self) -> Array:
        return self._complement.diagonal

    def curvature(self, vector: Array) -> float:
        return self._complement.curvature(vector)

    def dot(self, left: Array, right: Array) -> float:
        return dot(left, right)

    def solve_reduced(self, damping: float) -> Array:
        self.state.clock.start("factorize")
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
