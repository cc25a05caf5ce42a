"""A solve as a differentiable function of arrays, which `factree.torch` and `factree.jax` wrap."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from factree.batch.options import Options
from factree.batch.solution import Solution, is_known_unique
from factree.batch.solver import SetUps, solve_batch
from factree.core.charts import stored_slopes, tangent_slopes
from factree.core.copies import Copies
from factree.core.graph import Graph, require_graph
from factree.core.grid import GridSpace
from factree.core.group import Handle
from factree.core.hypotheses import has_hypotheses
from factree.core.noise import upper_triangle
from factree.core.problem import Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys, require_keys
from factree.errors import (
    FactreeError,
    HandleError,
    InvalidValueError,
    NumericalError,
    ShapeError,
    VariableTypeError,
)
from factree.geometry import checks
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import SCALAR, Space, Vec
from factree.marginals.adjoint import exact_minimum
from factree.marginals.gradient import Gradient, data_slot, require_differentiable, tangent_shape
from factree.nonlinear.sparse_solver import analyze_problem
from factree.runtime import host
from factree.runtime.arrays import Floats

Input: TypeAlias = Keys | tuple[Handle, str]
"""Fixed variables, or factors and the name of their data, "sqrt_information" or "loss_scale"."""

# Up to here, more problems in one solve share Python's overhead; beyond, they leave the cache.
_VARIABLES_AT_ONCE = 4096
_KEPT_ANALYSES = 4


def _stored_shape(space: Space) -> tuple[int, ...]:
    return (space.size,) if space.manifold else tangent_shape(space)


def _require_input_type(space: Space, what: str) -> None:
    is_group = issubclass(space.manifold or object, LieGroup)
    if isinstance(space, GridSpace) or not (is_group or space.size == space.dim):
        raise VariableTypeError(f"{what} is a {space}, which cannot be the input of a layer.")


def _checked_rows(space: Space, numbers: Floats, what: str) -> Floats:
    """A quaternion may have any length but zero, so that it can be learned freely."""
    rows = numbers.reshape(-1, space.size)
    if space.manifold is None:
        return rows
    value = space.from_rows(rows)
    with np.errstate(all="ignore"):
        return space.to_rows(value.normalized() if isinstance(value, LieGroup) else value, what)


def _by_stored_numbers(space: Space, numbers: Floats, by_tangent: Floats) -> Floats:
    if space.manifold is None:
        return by_tangent.reshape(numbers.shape)
    slopes = tangent_slopes(space, numbers.reshape(-1, space.size))
    return (by_tangent.reshape(-1, 1, space.dim) @ slopes).reshape(numbers.shape)


class _Slot(Protocol):
    """Where one input goes."""

    name: str
    shape: tuple[int, ...]

    def check(self, numbers: Floats) -> None: ...

    def filled(self, problem: Problem, numbers: Floats) -> Problem: ...

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats: ...


class _FixedValues:
    def __init__(self, problem: Problem, keys: Keys) -> None:
        self._keys = keys
        self._family, self._rows = family, rows = problem.locate(keys)
        self.name = f"The input for {keys}"
        self.shape = keys.ids.shape + _stored_shape(family.space)
        _require_input_type(family.space, str(keys))
        if not (problem.flags[family.variables][rows] & FIXED).all():
            raise InvalidValueError(f"{keys} must be fixed as a whole to be an input.")

    def check(self, numbers: Floats) -> None:
        checks.require(np.isfinite(numbers), self.name, "is NaN or infinite")

    def filled(self, problem: Problem, numbers: Floats) -> Problem:
        family = self._family
        values = problem.values.copy()
        flags = problem.flags.copy()
        family.rows_in(values)[self._rows] = _checked_rows(family.space, numbers, self.name)
        flags[family.variables][self._rows] |= HAS_VALUE
        return replace(problem, values=values, flags=flags)

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats:
        return _by_stored_numbers(self._family.space, numbers, gradient.fixed(self._keys))


class _FactorColumn:
    def __init__(self, problem: Problem, handle: Handle, field: str) -> None:
        self._handle = handle
        self._field = field
        self.name = f"The input for `{field}` of {handle.name}"
        rows = handle.rows.ravel()
        found = [k for k, batch in enumerate(problem.batches) if batch.group is handle.group]
        if not found or not np.isin(rows, problem.batches[found[0]].rows_in_group).all():
            raise HandleError(f"These {handle.name} factors are not all in the graph.")
        self._index = found[0]
        batch = problem.batches[self._index]
        self._rows = batch.rows_in_group.searchsorted(rows)
        residual = batch.form.residual
        if field == "sqrt_information":
            self._port = len(residual.spaces)
            own = (residual.size,) * (1 if batch.form.diagonal_noise else 2)
            self._space: Space = Vec(batch.columns.noise.shape[1])
        elif field == "loss_scale":
            if batch.form.loss is None:
                raise InvalidValueError(f"These {handle.name} factors have no robust loss.")
            self._port = len(residual.spaces) + 1
            own = ()
            self._space = SCALAR
        else:
            self._port = data_slot(handle, field)
            self._space = residual.spaces[self._port]
            own = _stored_shape(self._space)
            _require_input_type(self._space, f"`{field}` of {handle.name}")
        self._is_triangle = field == "sqrt_information" and not batch.form.diagonal_noise
        self.shape = handle.rows.shape + own

    def check(self, numbers: Floats) -> None:
        checks.require(np.isfinite(numbers), self.name, "is NaN or infinite")
        if self._is_triangle:
            checks.require(np.tril(numbers, -1) == 0, self.name, "is not upper triangular")
        if self._field == "loss_scale":
            checks.require(numbers > 0, self.name, "must be positive")

    def filled(self, problem: Problem, numbers: Floats) -> Problem:
        if self._is_triangle:
            numbers = numbers[(..., *upper_triangle(numbers.shape[-1]))]
        batches = list(problem.batches)
        batch = batches[self._index]
        stored = list(batch.columns)
        column = np.broadcast_to(stored[self._port], (batch.count, self._space.size)).copy()
        column[self._rows] = _checked_rows(self._space, numbers, self.name)
        stored[self._port] = column
        columns = batch.columns.from_stored(stored, len(batch.families))
        batches[self._index] = replace(batch, columns=columns)
        return replace(problem, batches=batches)

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats:
        if self._field == "sqrt_information":
            return gradient.sqrt_information(self._handle)
        if self._field == "loss_scale":
            return gradient.loss_scale(self._handle)
        return _by_stored_numbers(self._space, numbers, gradient.data(self._handle, self._field))


def _slot_of(problem: Problem, given: object) -> _Slot:
    match given:
        case Keys():
            return _FixedValues(problem, given)
        case (Handle() as handle, str() as field):
            return _FactorColumn(problem, handle, field)
    raise VariableTypeError(
        f"An input is some fixed variables, or a pair of a handle and a name, not {given!r:.60}."
    )


def _require_distinct(inputs: Sequence[Any]) -> None:
    """Otherwise a number that another overwrites would still get a derivative."""
    seen: set[Any] = set()
    for given in inputs:
        is_keys = isinstance(given, Keys)
        owner = given.family if is_keys else (given[0].group, given[1])
        labels = (given.ids if is_keys else given[0].rows).ravel().tolist()
        count = len(seen)
        seen.update((owner, label) for label in labels)
        if len(seen) < count + len(labels):
            raise InvalidValueError(f"The input {given} names some numbers a second time.")


class _JointSolve:
    """Some problems of a batch, as the pieces of one. Arrays have a first axis for them."""

    def __init__(
        self, problem: Problem, inputs: Sequence[Input], output: Keys, options: Options, count: int
    ) -> None:
        self._set_ups = SetUps()
        self._copies = copies = Copies(problem, count)
        self._problem = problem = copies.problem
        self._slots = [
            _FixedValues(problem, copies.keys(given))
            if isinstance(given, Keys)
            else _FactorColumn(problem, copies.handle(given[0]), given[1])
            for given in inputs
        ]
        self._output = copies.keys(output)
        self._family, self._rows = problem.locate(self._output)
        self._analysis = analyze_problem(problem, options.threads)
        self._options = options._replace(earlier=self._analysis)

    def _filled(self, arrays: Sequence[Floats]) -> Problem:
        problem = self._problem
        for slot, array in zip(self._slots, arrays, strict=True):
            problem = slot.filled(problem, array)
        return problem

    def _outputs(self, values: Floats) -> Floats:
        return self._family.rows_in(values).take(self._rows, axis=0)

    def forward(self, *arrays: Floats) -> list[Floats]:
        problem = self._filled(arrays)
        solution = solve_batch(problem, self._options, self._set_ups)
        if not solution.converged:
            raise NumericalError(f"The solve did not converge: {solution.reason}.")
        solution[self._output]  # raises if it has no value
        is_unique = is_known_unique(solution)
        values = exact_minimum(problem, self._analysis, solution.values, is_unique)
        rows = self._copies.split(values)
        return [self._outputs(values), np.column_stack([rows, np.full(len(rows), is_unique)])]

    def backward(self, states: Floats, by_output: Floats, *arrays: Floats) -> list[Floats]:
        values = self._copies.joined(states[:, :-1])
        space = self._family.space
        slopes: Floats = by_output.reshape(-1, 1, space.size)
        if space.manifold:
            slopes = slopes @ stored_slopes(space, self._outputs(values))
        slopes = slopes.reshape(self._output.ids.shape + tangent_shape(space))
        solution = self._solution(self._filled(arrays), values)
        gradient = Gradient(solution, {self._output: slopes}, is_unique=bool(states[:, -1].all()))
        pairs = zip(self._slots, arrays, strict=True)
        return [slot.derivative(gradient, array) for slot, array in pairs]

    def _solution(self, problem: Problem, values: Floats) -> Solution:
        """All that a gradient needs of the one that `forward` found."""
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
        )


class ArrayLayer:
    """The solution of a graph, as it is now, in which some numbers are replaced by arrays.

    Arrays may have leading batch axes, which broadcast.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Input], output: Keys, initialize: bool
    ) -> None:
        problem = Problem.of(require_graph(graph))
        require_differentiable(problem)
        if has_hypotheses(problem):
            raise VariableTypeError("A layer takes no switchable factors. Use a robust loss.")
        if not isinstance(inputs, list | tuple):
            raise VariableTypeError(f"inputs must be a list, not {type(inputs).__name__}.")
        self._slots = [_slot_of(problem, given) for given in inputs]
        _require_distinct(inputs)
        family, _ = problem.locate(require_keys(output))
        options = Options(initialize=initialize, threads=host.thread_count())
        self._joint_solve = functools.lru_cache(_KEPT_ANALYSES)(
            functools.partial(_JointSolve, problem, tuple(inputs), output, options)
        )
        self._most_at_once = max(_VARIABLES_AT_ONCE // len(problem.flags), 1)
        self.output_shape = output.ids.shape + _stored_shape(family.space)
        self.state_size = len(problem.values) + 1
        """A problem's values, and whether they are known to be its only minimum."""

    def batch_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """Of arguments with these shapes."""
        if len(shapes) != len(self._slots):
            raise ShapeError(f"This layer takes {len(self._slots)} inputs, not {len(shapes)}.")
        batches = []
        for slot, shape in zip(self._slots, map(tuple, shapes), strict=True):
            split = max(len(shape) - len(slot.shape), 0)
            if shape[split:] != slot.shape:
                raise ShapeError(f"{slot.name} must end in the shape {slot.shape}, not {shape}.")
            batches.append(shape[:split])
        try:
            return np.broadcast_shapes(*batches)
        except ValueError:
            raise ShapeError(f"The batch shapes of the inputs, {batches}, do not match.") from None

    def full_shapes(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """What arguments must be broadcast to for `forward` and `backward`."""
        batch = self.batch_shape(shapes)
        return [batch + slot.shape for slot in self._slots]

    def _in_parts(
        self,
        method: Callable[..., list[Floats]],
        batch: tuple[int, ...],
        arrays: Sequence[Floats],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[Floats]:
        """Applies a method of `_JointSolve` to a batch. `shapes` are of one problem's results."""
        count = math.prod(batch)
        arrays = [array.reshape(count, *array.shape[len(batch) :]) for array in arrays]
        results = [np.empty((count, *shape)) for shape in shapes]

        def run(first: int, end: int) -> None:
            try:
                found = method(self._joint_solve(end - first), *(a[first:end] for a in arrays))
            except FactreeError as error:
                if end - first == 1:
                    if batch:
                        index = list(map(int, np.unravel_index(first, batch)))
                        error.add_note(f"This is problem {index} of the batch.")
                    raise
            else:
                for result, part in zip(results, found, strict=True):
                    result[first:end] = part.reshape(result[first:end].shape)
                return
            for alone in range(first, end):  # each may succeed, or else has the graph's own names
                run(alone, alone + 1)

        for first in range(0, count, self._most_at_once):
            run(first, min(first + self._most_at_once, count))
        return [result.reshape(batch + result.shape[1:]) for result in results]

    def forward(self, *arguments: ArrayLike) -> list[Floats]:
        """The output, and the states that `backward` needs."""
        arrays = [np.asarray(argument, np.float64) for argument in arguments]
        batch = self.batch_shape([array.shape for array in arrays])
        for slot, array in zip(self._slots, arrays, strict=True):
            slot.check(array)
        shapes = self.output_shape, (self.state_size,)
        return self._in_parts(_JointSolve.forward, batch, arrays, shapes)

    def backward(self, states: ArrayLike, slopes: ArrayLike, *arguments: ArrayLike) -> list[Floats]:
        """The derivatives by the arguments, given those by the output."""
        arrays = [np.asarray(array, np.float64) for array in (states, slopes, *arguments)]
        shapes = [slot.shape for slot in self._slots]
        return self._in_parts(_JointSolve.backward, arrays[0].shape[:-1], arrays, shapes)
