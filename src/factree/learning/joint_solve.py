"""The forward and backward passes through some problems of a batch, as the pieces of one.

Between the passes, each problem keeps a row of numbers, its state: the values, the multipliers and
weights of its constraints, and whether the minimum is known to be unique.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from factree.batch.constrained import solve_constrained_problem
from factree.batch.constrained_start import within_bounds
from factree.batch.constraints import Constraints, without_constraints
from factree.batch.options import Options
from factree.batch.piecewise import are_all_small
from factree.batch.solution import Solution, is_known_unique
from factree.batch.solver import SetUps, solve_batch
from factree.core.charts import stored_slopes
from factree.core.copies import Copies
from factree.core.grid import Grid
from factree.core.problem import Batch, Problem
from factree.core.variables import Keys
from factree.errors import NumericalError
from factree.learning.inputs import Input, slot_of
from factree.marginals.adjoint import exact_minimum
from factree.marginals.gradient import Gradient, active_problem, tangent_shape
from factree.nonlinear.components import Pieces
from factree.nonlinear.sparse_solver import analyze_problem
from factree.runtime.arrays import Floats


def _constraint_batches(problem: Problem) -> list[Batch]:
    return [batch for batch in problem.batches if batch.form.constraint]


def is_constrained(problem: Problem) -> bool:
    has_bounds = any(family.bounds for family in problem.families.values())
    return has_bounds or bool(_constraint_batches(problem))


def state_size(problem: Problem) -> int:
    constraints = replace(problem, batches=_constraint_batches(problem))
    return len(problem.values) + 2 * constraints.residual_count + 1


def _constraint_numbers(solution: Solution) -> list[Floats]:
    if not (constraints := solution.constraints):
        return []
    return [
        np.hstack([multipliers, constraints.weights[batch]]).reshape(1, -1)
        for batch, multipliers in constraints.multipliers.items()
    ]


def _restored_constraints(problem: Problem, numbers: Floats) -> Constraints:
    """The inverse of `_constraint_numbers`."""
    constraints = Constraints({}, {}, np.ones(len(problem.flags), np.bool_))
    for batch in _constraint_batches(problem):
        own, numbers = np.split(numbers, [2 * batch.count * batch.form.residual.size])
        halves = np.hsplit(own.reshape(batch.count, -1), 2)
        constraints.multipliers[batch], constraints.weights[batch] = halves
    return constraints


def _in_copies(copies: Copies, given: Input) -> Input:
    if isinstance(given, Grid):
        return given
    return copies.keys(given) if isinstance(given, Keys) else (copies.handle(given[0]), given[1])


class JointSolve:
    """Arrays have a first axis for the problems. With constraints or an input grid there is one.

    The problem's constraints must come last, as in a gradient, so that one analysis serves both.
    """

    def __init__(
        self, problem: Problem, inputs: Sequence[Input], output: Keys, options: Options, count: int
    ) -> None:
        self._set_ups = SetUps()
        self._has_new_grids = any(isinstance(given, Grid) for given in inputs)
        self._is_constrained = is_constrained(problem)
        self._value_count = len(problem.values)
        self._copies = copies = Copies(problem, count)
        self._problem = problem = copies.problem
        self._slots = [slot_of(problem, _in_copies(copies, given)) for given in inputs]
        self._original_output = output
        self._output = copies.keys(output)
        self._family, self._rows = problem.locate(self._output)
        self._analysis = analyze_problem(problem, options.threads)
        self._options = options._replace(earlier=self._analysis)
        # Only small pieces gain from one solve. It would have to take larger ones apart again.
        self._takes_turns = count > 1 and not are_all_small(Pieces(problem), options)

    def _filled(self, arrays: Sequence[Floats]) -> Problem:
        problem = self._problem
        for slot, array in zip(self._slots, arrays, strict=True):
            problem = slot.filled(problem, array)
        return problem

    def _outputs(self, values: Floats) -> Floats:
        return self._family.rows_in(values).take(self._rows, axis=0)

    def _solve(self, problem: Problem) -> Solution:
        if self._is_constrained:
            solution = solve_constrained_problem(problem, self._options)
        else:
            set_ups = SetUps() if self._has_new_grids else self._set_ups  # each keeps its grids
            solution = solve_batch(problem, self._options, set_ups)
        if not solution.converged:
            raise NumericalError(f"The solve did not converge: {solution.reason}.")
        return solution

    def forward(self, *arrays: Floats) -> list[Floats]:
        """The outputs and the states."""
        problem = self._filled(arrays)
        if self._takes_turns:
            solutions = list(map(self._solve, self._copies.each(problem)))
            values = self._copies.joined(np.stack([solution.values for solution in solutions]))
            solutions[0][self._original_output]  # raises if it has no value
        else:
            solutions = [solution := self._solve(problem)]
            values = solution.values
            problem = active_problem(solution)
            solution[self._output]  # raises if it has no value
        is_unique = all(map(is_known_unique, solutions))
        analysis = analyze_problem(problem, self._options.threads, self._analysis)
        values = within_bounds(problem, exact_minimum(problem, analysis, values, is_unique))
        rows = self._copies.split(values)
        states = [rows, *_constraint_numbers(solutions[0]), np.full(len(rows), is_unique)]
        return [self._outputs(values), np.column_stack(states)]

    def backward(self, states: Floats, by_output: Floats, *arrays: Floats) -> list[Floats]:
        """The derivatives by the arrays."""
        solution = self._solution(self._filled(arrays), states)
        space = self._family.space
        slopes: Floats = by_output.reshape(-1, 1, space.size)
        if space.manifold:
            slopes = slopes @ stored_slopes(space, self._outputs(solution.values))
        slopes = slopes.reshape(self._output.ids.shape + tangent_shape(space))
        gradient = Gradient(solution, {self._output: slopes}, is_unique=bool(states[:, -1].all()))
        pairs = zip(self._slots, arrays, strict=True)
        return [slot.derivative(gradient, array) for slot, array in pairs]

    def _solution(self, problem: Problem, states: Floats) -> Solution:
        """All that a gradient needs of the one that `forward` found."""
        values = self._copies.joined(states[:, : self._value_count])
        constraints = None
        if self._is_constrained:
            constraints = _restored_constraints(problem, states[0, self._value_count : -1])
            problem = without_constraints(problem)
        return Solution(
            cost=np.nan,
            converged=True,
            reason="",
            history=(),
            times={},
            start="",
            problem=problem,
            threads=self._options.threads,
            analysis=self._analysis,
            values=values,
            guess=values,
            linear_solver="cholesky",
            constraints=constraints,
        )
