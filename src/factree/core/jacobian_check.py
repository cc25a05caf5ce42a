"""Compares the Jacobians that users give with finite differences."""

import numpy as np

from factree.core.graph import Graph, read_values, require_graph
from factree.core.problem import Batch, Problem
from factree.core.untraced import UntracedResidual
from factree.errors import InvalidValueError, NumericalError
from factree.runtime.arrays import Floats


def _arguments(problem: Problem, batch: Batch) -> list[Floats]:
    columns = []
    for family, column in zip(batch.families, batch.columns.arguments, strict=True):
        numbers = column
        if family is not None:
            rows = column[:, 0]
            values = family.rows_in(problem.values)
            read_values(
                family.keys(rows), rows, values, problem.flags[family.variables]
            )  # or raise
            numbers = values[rows]
        columns.append(np.broadcast_to(numbers, (batch.count, numbers.shape[1])))
    return columns


def _check(problem: Problem, batch: Batch, residual: UntracedResidual, tolerance: float) -> None:
    columns = _arguments(problem, batch)
    weights = residual.weights(batch.columns.noise, batch.form.diagonal_noise)
    weights = np.broadcast_to(weights, (batch.count, residual.size))
    given = residual.given_jacobians(columns)
    _, found, uncertainties = residual.differences(columns, weights)
    errors = weights[..., np.newaxis] * abs(given - found)
    sizes = (weights[..., np.newaxis] * abs(found)).max(axis=1)
    # A column of zeros has no scale of its own, and what is given for it may be rounding.
    rounding = 1e-12 * sizes.max(axis=1, keepdims=True)
    is_wrong = ~(errors.max(axis=1) <= tolerance * sizes + uncertainties + rounding)
    faults = []
    for slot, block in residual.blocks.items():
        if len(places := np.argwhere(is_wrong[:, block])):
            row, column = places[0].tolist()
            component = errors[row, :, block.start + column].argmax()
            entry = row, component, block.start + column
            faults.append(
                f"The Jacobian by `{residual.names[slot]}` is wrong in "
                f"{is_wrong[:, block].any(axis=1).sum():,} of {batch.count:,} factors. In "
                f"{batch.describe(row)}, entry [{component}, {column}] is {given[entry]:.8g}, but "
                f"finite differences give {found[entry]:.8g}."
            )
    if faults:
        raise NumericalError("\n".join(faults))


def check_jacobians(graph: Graph, *, tolerance: float = 1e-5) -> None:
    """Compare each `jacobian=` in a graph with finite differences, at the graph's values.

    It raises `NumericalError`, which names the wrong blocks, if a column is off by more than
    `tolerance` of its size and the error of the differences.
    """
    if not 0 < tolerance < 1:
        raise InvalidValueError(f"The tolerance must be between 0 and 1, not {tolerance}.")
    problem = Problem.of(require_graph(graph))
    checked = [
        (batch, residual)
        for batch in problem.batches
        if isinstance(residual := batch.form.residual, UntracedResidual)
        and residual.functions.jacobian
    ]
    if not checked:
        raise InvalidValueError("The graph has no factor with jacobian=, so nothing was checked.")
    for batch, residual in checked:
        _check(problem, batch, residual, tolerance)
