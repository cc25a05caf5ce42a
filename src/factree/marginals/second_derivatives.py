"""Second derivatives of factors' costs, from their traces.

Everything follows from one expression: the slope of a factor's cost along a given step of its
variables. Its derivative by the variables is the Hessian times that step.
"""

import numpy as np

from factree.autodiff.derivatives import Gradient, gradients
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.loss import Loss
from factree.core.problem import Batch
from factree.core.residual import Form, Residual, dot, step_slopes
from factree.errors import NumericalError
from factree.runtime.arrays import Floats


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


def _compile(
    residual: Residual,
    diagonal_noise: bool,
    loss: type[Loss] | None,
    shifts: tuple[bool, ...],
    port: int | None,
    width: int,
) -> Compiled:
    """It reads a factor's ports and a step, and differentiates by `port` or by the variables."""
    residual = residual.fresh()
    ((cost,),) = Form(residual, diagonal_noise, loss).outputs("cost", ())
    step_port = len(residual.spaces) + 3
    step = residual.tape.inputs(step_port, sum(residual.dims))
    seeds = _variable_seeds(residual, shifts)
    along_step = {
        index: {0: dot(list(slopes.values()), [step[k] for k in slopes])}
        for index, slopes in seeds.items()
    }
    slope = gradients([cost], along_step)[0].get(0, 0.0)
    if port is None:
        rows = gradients([slope, cost], seeds)
    else:
        rows = gradients([slope], _port_seeds(residual, port, width))
    outputs = [[row.get(k, 0.0) for row in rows for k in range(width)]]
    return compile_program(Program(step_port + 1, outputs, frozenset(residual.variable_slots)))


def _launch(
    batch: Batch, values: Floats, steps: Floats, port: int | None, width: int
) -> tuple[Launch, Floats]:
    """With its output. By the variables, the cost's gradient follows in each row."""
    form = batch.form
    shifts = tuple(family.in_world_axes for family, _ in batch.variables)
    code = form.residual.derived(_compile, form.diagonal_noise, form.loss, shifts, port, width)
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
    batch: Batch, values: Floats, steps: Floats, port: int | None, width: int
) -> Floats:
    """For each factor, the derivative by a port, or by the variables, of its slope along a step."""
    launch, output = _launch(batch, values, steps, port, width)
    launch.run()
    return output[:, :width]


def write_newton_records(batch: Batch, values: Floats, records: Floats, threads: int) -> None:
    """Records as in `linear/records.py`, with the true Hessian in the place of J' J.

    On a manifold one factor's matrix is not symmetric, but at a stationary point their sum is.
    """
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
    require_finite(batch, records)
