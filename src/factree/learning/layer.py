"""Checks the arguments of a layer, and solves their batch in parts."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from factree.batch.options import Options
from factree.core.graph import Graph, require_graph
from factree.core.grid import Grid
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Problem
from factree.core.variables import Keys, require_keys
from factree.errors import (
    FactreeError,
    ShapeError,
    VariableTypeError,
)
from factree.learning.inputs import Input, require_distinct, slot_of, stored_shape
from factree.learning.joint_solve import JointSolve, is_constrained, state_size
from factree.marginals.gradient import require_differentiable
from factree.runtime import host
from factree.runtime.arrays import Floats

# Up to here, more problems in one solve share Python's overhead; beyond, they leave the cache.
_VARIABLES_AT_ONCE = 4096
_KEPT_ANALYSES = 4


class ArrayLayer:
    """The solution of a graph, as it is now, in which some numbers are replaced by arrays.

    Arrays may have leading batch axes, which broadcast.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Input], output: Keys, initialize: bool
    ) -> None:
        problem = Problem.of(require_graph(graph), takes_constraints=True)
        batches = sorted(problem.batches, key=lambda batch: bool(batch.form.constraint))
        problem = replace(problem, batches=batches)
        require_differentiable(problem)
        if has_hypotheses(problem):
            raise VariableTypeError("A layer takes no switchable factors. Use a robust loss.")
        if not isinstance(inputs, list | tuple):
            raise VariableTypeError(f"inputs must be a list, not {type(inputs).__name__}.")
        self._slots = [slot_of(problem, given) for given in inputs]
        require_distinct(inputs)
        family, _ = problem.locate(require_keys(output))
        options = Options(initialize=initialize, threads=host.thread_count())
        self._joint_solve = functools.lru_cache(_KEPT_ANALYSES)(
            functools.partial(JointSolve, problem, tuple(inputs), output, options)
        )
        self._most_at_once = max(_VARIABLES_AT_ONCE // len(problem.flags), 1)
        # The solver of constraints would let a problem's path depend on the rest of its batch.
        if is_constrained(problem) or any(isinstance(given, Grid) for given in inputs):
            self._most_at_once = 1
        self.output_shape = output.ids.shape + stored_shape(family.space)
        self.state_size = state_size(problem)
        """The count of numbers that `backward` needs for each problem."""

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
        """Applies a method of `JointSolve` to a batch. `shapes` are of one problem's results."""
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
        return self._in_parts(JointSolve.forward, batch, arrays, shapes)

    def backward(self, states: ArrayLike, slopes: ArrayLike, *arguments: ArrayLike) -> list[Floats]:
        """The derivatives by the arguments, given those by the output."""
        arrays = [np.asarray(array, np.float64) for array in (states, slopes, *arguments)]
        shapes = [slot.shape for slot in self._slots]
        return self._in_parts(JointSolve.backward, arrays[0].shape[:-1], arrays, shapes)
