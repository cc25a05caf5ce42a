"""Runs a problem's kernels: its cost, its records, and steps of its variables."""

import functools
from collections.abc import Callable

import numpy as np

from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.problem import Batch, Problem
from factree.core.residual import trace_step
from factree.errors import NumericalError
from factree.geometry.spaces import Space
from factree.linear.records import (
    Records,
    RecordShapes,
    record_shapes,
    run_records,
    square_jacobians,
    total_cost,
)
from factree.runtime import thread_pool
from factree.runtime.arrays import NONE, Floats, Indices

_JACOBIAN_CHUNK = 1 << 17  # numbers, so that a wide batch's Jacobians stay in the cache


def shapes_of(problem: Problem, *, jacobians: bool = False) -> RecordShapes:
    runs = [(batch.count, batch.form.residual.dims) for batch in problem.batches]
    return record_shapes(runs, 1, [b.form.residual.size for b in problem.batches if jacobians])


def _view_of(port: Port, rows: slice) -> Port:
    """Never a copy, since a set-up that is used again gets new numbers in the same arrays."""
    array, index = port
    if index is not None:
        return Port(array, index[rows])
    return port if len(array) == 1 else Port(array[rows])


class Evaluator:
    """The cost, and the records, at whatever the array `values` holds when they are asked for."""

    def __init__(self, problem: Problem, values: Floats, threads: int) -> None:
        self._problem = problem
        self._values = values
        self._threads = threads
        self._costs = np.empty((sum(batch.count for batch in problem.batches), 1))
        self._cost_launch = Launch()
        self._record_launch = Launch()
        self._wide: list[list[Callable[[], None]]] = []  # in turns that share scratch
        self._parts: list[tuple[Batch, list[Port], Floats]] = []
        first = 0
        for batch in problem.batches:
            self._parts.append(
                (batch, batch.ports(values), self._costs[first : first + batch.count])
            )
            first += batch.count
        for batch, ports, costs in self._parts:
            self._cost_launch.add(batch.kernel("cost"), [*ports, Port(costs)], batch.count)

    @property
    def costs(self) -> Floats:
        """Each factor's part of the last cost, batch after batch."""
        return self._costs[:, 0]

    def write_to(self, records: Records) -> None:
        """Say where `linearize` puts the records, and by their shapes, of which form they are."""
        self._record_launch = Launch()
        self._wide = []
        for run, (batch, ports, costs) in enumerate(self._parts):
            own = run_records(records.shapes, records.values, run)
            is_jacobian = records.shapes.runs[run]["height"] > 0
            if batch.form.is_wide and not is_jacobian:
                self._plan_wide(batch, ports, own, costs)
            else:
                code = batch.kernel("jacobian" if is_jacobian else "hessian")
                self._record_launch.add(code, [*ports, Port(own), Port(costs)], batch.count)

    def _plan_wide(self, batch: Batch, ports: list[Port], records: Floats, costs: Floats) -> None:
        height = batch.form.residual.size
        width = sum(batch.form.residual.dims) + 1
        chunk = min(batch.count, max(_JACOBIAN_CHUNK // (height * width), 8))
        if batch.form.residual.calls_python:  # whose calls cost more than the cache saves
            chunk = batch.count
        firsts = range(0, batch.count, chunk)
        for thread in range(min(self._threads, len(firsts))):
            jacobians = np.empty((chunk, height * width))
            turns: list[Callable[[], None]] = []
            for first in firsts[thread :: self._threads]:
                rows = slice(first, first + chunk)
                own = [*(_view_of(p, rows) for p in ports), Port(jacobians), Port(costs[rows])]
                launch = Launch().add(batch.kernel("jacobian"), own, len(costs[rows]))
                arguments = jacobians, height, width, records[rows]
                turns += launch.run, functools.partial(square_jacobians, *arguments)
            self._wide.append(turns)

    def cost(self) -> float:
        self._cost_launch.run(self._threads)
        return total_cost(self._costs)

    def linearize(self) -> float:
        """Fill the records. The cost returned is NaN if a derivative is not finite."""
        self._record_launch.run(self._threads)
        if self._wide:
            thread_pool.map_items(
                lambda turns: [turn() for turn in turns], self._wide, self._threads
            )
        return total_cost(self._costs)

    def linearized_costs(self) -> Floats:
        """Each factor's cost, or NaN if a derivative is not finite."""
        shapes = shapes_of(self._problem, jacobians=True)
        self.write_to(Records(np.empty(shapes.total_size), shapes, self._problem.structure.factors))
        self.linearize()
        return self.costs

    def blame(self) -> NumericalError:
        """`explain_failure` for values that have not been evaluated here."""
        self.linearized_costs()
        return self.explain_failure()

    def explain_failure(self) -> NumericalError:
        """Name the factor that made the last cost NaN or infinite."""
        worst = int(np.nan_to_num(self._costs, nan=np.inf, posinf=np.inf).argmax())
        for batch, ports, _ in self._parts:
            if worst >= batch.count:
                worst -= batch.count
                continue
            arguments = ports if batch.form.residual.has_function else ports[1:]
            inputs = ", ".join(
                f"{name} = {array[worst % len(array) if index is None else index[worst]].tolist()}"
                for name, (array, index) in zip(batch.form.residual.names, arguments, strict=False)
            )
            residual = batch.evaluate(self._values, "residual")[worst]
            fault = "has a cost or derivative that is not finite, with the residual"
            fault = fault if np.isfinite(residual).all() else "has the residual"
            return NumericalError(
                f"{batch.describe(worst)} {fault} {residual.tolist()} at the start: {inputs}."
            )
        raise AssertionError("the costs are those of the batches")


@functools.cache
def step_kernel(space: Space, shift: bool) -> Compiled:
    tape = Tape()
    moved = trace_step(space, tape.inputs(0, space.size), tape.inputs(1, space.dim), shift)
    return compile_program(Program(2, [moved], frozenset({1}), in_place=True))


def stepper(problem: Problem, first_unknown: Indices, values: Floats, step: Floats) -> Launch:
    """What moves `values` by `step`, for the variables that have unknowns."""
    launch = Launch()
    for family in problem.families.values():
        unknowns = first_unknown[family.variables]
        rows = (unknowns != NONE).nonzero()[0].astype(np.int32)
        if len(rows):
            own = Port(family.rows_in(values))
            ports = own, Port(step, unknowns), own
            launch.add(step_kernel(family.space, family.in_world_axes), ports, rows)
    return launch
