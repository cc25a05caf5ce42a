"""The constraints' second derivatives, weighted by their multipliers.

A measurement's residual is small at the optimum, so Gauss-Newton can leave its curvature out. A
multiplier is not small.
"""

import numpy as np

from factree.autodiff import expr
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.problem import Problem
from factree.core.residual import Residual, dot
from factree.linear.records import Records, add_product, run_records
from factree.runtime.arrays import Floats
from factree.symbolic.graph import indices

_MOST_UNKNOWNS = 64  # of one constraint; the code grows with their square


def _compile(original: Residual, shifts: tuple[bool, ...]) -> Compiled | None:
    """The record of the Hessian of y'c, with y in the noise's port, or None if c is linear."""
    residual = original.fresh()
    multipliers = residual.tape.inputs(len(residual.spaces), residual.size)
    gradient = [dot(multipliers, column) for column in zip(*residual.jacobian(shifts), strict=True)]
    hessian = residual.jacobian(shifts, gradient)  # on a group, only its symmetric part counts
    record = [
        expr.mul(0.5, expr.add(hessian[row][column], hessian[column][row]))
        for row in range(len(hessian))
        for column in range(row + 1)
    ]
    if not any(isinstance(entry, expr.Expr) for entry in record):
        return None
    record += [0.0] * (len(hessian) + 1)
    ports = len(residual.spaces) + 3
    return compile_program(Program(ports, [record], frozenset(residual.variable_slots)))


class Curvature:
    def __init__(
        self, problem: Problem, values: Floats, rows: list[slice], records: Records
    ) -> None:
        """`rows` are those of each batch among the multipliers. Only some `records` get written."""
        self.records = records
        self.is_zero = True
        self._multipliers = np.zeros(rows[-1].stop)
        self._launch = Launch()
        self._local = indices(int(records.shapes.slot_sizes.sum()))
        for run, (batch, own) in enumerate(zip(problem.batches, rows, strict=True)):
            residual = batch.form.residual
            is_traced = residual.has_function and not residual.calls_python
            if batch.form.constraint and is_traced and sum(residual.dims) <= _MOST_UNKNOWNS:
                shifts = tuple(family.in_world_axes for family, _ in batch.variables)
                if code := residual.derived(_compile, shifts):
                    ports = batch.ports(values)
                    multipliers = self._multipliers[own].reshape(batch.count, -1)
                    ports[len(residual.spaces)] = Port(multipliers)
                    target = run_records(records.shapes, records.values, run)
                    self._launch.add(code, [*ports, Port(target)], batch.count)
                    self.is_zero = False

    def evaluate(self, multipliers: Floats, threads: int) -> None:
        self._multipliers[:] = multipliers
        self._launch.run(threads)

    def times(self, step: Floats) -> Floats:
        product = np.zeros(len(step))
        add_product(self.records, step, product, self._local)
        return product
