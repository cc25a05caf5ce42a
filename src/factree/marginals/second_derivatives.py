"""Second derivatives of factors' costs, from their traces.

Mixed ones come from the slope of a factor's cost along a given step of its variables. That slope's
derivative by the variables is the Hessian times the step, which serves for wide factors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.derivatives import Gradient, gradients
from factree.autodiff.expr import LOADS, Term, add, walk
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.problem import Batch
from factree.core.residual import Form, Residual, dot, step_slopes
from factree.errors import NumericalError
from factree.runtime.arrays import Floats

T = TypeVar("T")


def _variable_seeds(residual: Residual, shifts: tuple[bool, ...]) -> dict[int, Gradient]:
    """The derivative of each stored component of the variables by the factor's unknowns."""
    seeds = {}
    first = 0
    for slot, shift in zip(residual.variable_slots, shifts, strict=True):
        space = residual.spaces[slot]
        slopes = step_slopes(residual.tape, space, residual.inputs[slot], shift)
        for component, gradient in zip(residual.inputs[slot], slopes, strict=True):
            seeds[component.index] = {first + k: slope for k, slope in gradient.items()}
        first += space.dim
    return seeds


def _port_seeds(residual: Residual, port: int, width: int) -> dict[int, Gradient]:
    """The same for an argument's tangent, or for the plain numbers of a later port."""
    if port >= len(residual.spaces):
        return {node.index: {k: 1.0} for k, node in enumerate(residual.tape.inputs(port, width))}
    inputs = residual.inputs[port]
    slopes = step_slopes(residual.tape, residual.spaces[port], inputs, shift=False)
    return {node.index: slope for node, slope in zip(inputs, slopes, strict=True)}


def _cost(form: Form) -> Term:
    """That of a constraint is its part of the Lagrangian, as `active_set.py` lays it out."""
    ((cost,),) = form.outputs("cost", ())
    residual = form.residual
    if not form.constraint:
        return cost
    multipliers = residual.tape.inputs(len(residual.spaces) + 1, residual.size)
    return add(cost, dot(multipliers, residual.terms))


class _Slope(NamedTuple):
    """Of a factor's cost, along a step that kernels read after the factor's own ports."""

    residual: Residual  # a fresh one
    cost: Term
    slope: Term
    seeds: dict[int, Gradient]

    @classmethod
    def of(cls, given: Residual, form: Form, shifts: tuple[bool, ...]) -> "_Slope":
        residual = given.fresh()
        cost = _cost(form._replace(residual=residual))
        step = residual.tape.inputs(len(residual.spaces) + 3, sum(residual.dims))
        seeds = _variable_seeds(residual, shifts)
        along_step = {
            index: {0: dot(list(slopes.values()), [step[k] for k in slopes])}
            for index, slopes in seeds.items()
        }
        slope = gradients([cost], along_step)[0].get(0, 0.0)
        if form.constraint:
            both = residual.tape.inputs(len(residual.spaces) + 1, 2 * residual.size)
            slope = add(slope, dot(both[residual.size :], residual.terms))
        return cls(residual, cost, slope, seeds)

    def compile(self, output: list[Term]) -> Compiled:
        indexed = frozenset(self.residual.variable_slots)
        return compile_program(Program(len(self.residual.spaces) + 4, [output], indexed))


def _compile_mixed(residual: Residual, port: int | None, width: int, *form: Any) -> Compiled:
    """By `port`, or by the variables."""
    own = _Slope.of(residual, *form)
    if port is None:
        rows = gradients([own.slope, own.cost], own.seeds)
    else:
        rows = gradients([own.slope], _port_seeds(own.residual, port, width))
    return own.compile([row.get(k, 0.0) for row in rows for k in range(width)])


def _compile_by_samples(residual: Residual, *form: Any) -> tuple[Compiled, int]:
    """With the count of samples. It writes their addresses, then the derivatives by them."""
    own = _Slope.of(residual, *form)
    loads = [node for node in walk([own.slope]) if node.op in LOADS]
    (row,) = gradients([own.slope], {node.index: {k: 1.0} for k, node in enumerate(loads)})
    slopes = [row.get(k, 0.0) for k in range(len(loads))]
    return own.compile([*(node.operands[0] for node in loads), *slopes]), len(loads)


def _compile_record(
    given: Residual, with_hessian: bool, form: Form, shifts: tuple[bool, ...]
) -> Compiled:
    """Without the Hessian, only the record's last row."""
    residual = given.fresh()
    seeds = _variable_seeds(residual, shifts)
    (gradient,) = gradients([_cost(form._replace(residual=residual))], seeds)
    slopes = [gradient.get(k, 0.0) for k in range(sum(residual.dims))]
    rows = gradients(slopes, seeds) if with_hessian else []
    lower = [row.get(k, 0.0) for index, row in enumerate(rows) for k in range(index + 1)]
    indexed = frozenset(residual.variable_slots)
    return compile_program(Program(len(residual.spaces) + 3, [[*lower, *slopes, 0.0]], indexed))


def _code(make: Callable[..., T], batch: Batch, *options: Any) -> T:
    """Kept with the factor's kind, so that a new grid in each step of training derives nothing."""
    form = batch.form
    residual = form.residual
    shifts = tuple(family.in_world_axes for family, _ in batch.variables)
    key = residual.code_key, make, options, form.diagonal_noise, form.loss, form.constraint, shifts
    if key not in residual.kind.kernels:
        residual.kind.kernels[key] = make(residual, *options, form, shifts)
    code: T = residual.kind.kernels[key]
    return code


def _launch(
    batch: Batch, values: Floats, steps: Floats, port: int | None, width: int
) -> tuple[Launch, Floats]:
    """With its output. By the variables, the cost's gradient follows in each row."""
    code = _code(_compile_mixed, batch, port, width)
    output = np.empty((batch.count, 2 * width if port is None else width))
    ports = [*batch.ports(values), Port(steps), Port(output)]
    return Launch().add(code, ports, batch.count), output


def require_finite(batch: Batch, derivatives: Floats) -> None:
    if not (is_finite := np.isfinite(derivatives)).all():
        factor = batch.describe(int(is_finite.all(axis=1).argmin()))
        raise NumericalError(
            f"The gradient does not exist: {factor} has no second derivative at the solution."
        )


def mixed_derivatives(
    batch: Batch, values: Floats, steps: Floats, port: int | None, width: int, threads: int
) -> Floats:
    """For each factor, the derivative by a port, or by the variables, of its slope along a step."""
    launch, output = _launch(batch, values, steps, port, width)
    launch.run(threads)
    require_finite(batch, output)
    return output[:, :width]


def sample_derivatives(
    batch: Batch, values: Floats, steps: Floats
) -> tuple[NDArray[np.int64], Floats]:
    """The address of each grid sample that each factor reads, and the same derivative by it."""
    code, count = _code(_compile_by_samples, batch)
    output = np.empty((batch.count, 2 * count))
    Launch().add(code, [*batch.ports(values), Port(steps), Port(output)], batch.count).run()
    require_finite(batch, output)
    return output[:, :count].astype(np.int64), output[:, count:]


def _write_by_products(batch: Batch, values: Floats, records: Floats, threads: int) -> None:
    width = sum(batch.form.residual.dims)
    step = np.zeros((1, width))
    launch, output = _launch(batch, values, step, None, width)
    first = 0
    for row, unit in enumerate(np.eye(width)):
        step[0] = unit
        launch.run(threads)
        records[:, first : first + row + 1] = output[:, : row + 1]
        first += row + 1
    records[:, first:-1] = output[:, width:]
    records[:, -1] = 0.0


def write_gradients(batch: Batch, values: Floats, records: Floats, threads: int) -> None:
    """Only the last row of each record."""
    code = _code(_compile_record, batch, False)
    last_rows = records[:, -sum(batch.form.residual.dims) - 1 :]
    Launch().add(code, [*batch.ports(values), Port(last_rows)], batch.count).run(threads)


def write_newton_records(batch: Batch, values: Floats, records: Floats, threads: int) -> None:
    """Records as in `linear/records.py`, with the true Hessian in the place of J' J.

    On a manifold one factor's matrix is not symmetric, but at a stationary point their sum is.
    """
    if batch.form.is_wide:
        _write_by_products(batch, values, records, threads)
    else:
        code = _code(_compile_record, batch, True)
        Launch().add(code, [*batch.ports(values), Port(records)], batch.count).run(threads)
