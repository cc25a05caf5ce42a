"""Reads the arguments of a batch of factors by the names of their parameters."""

from typing import Any

from factree.core.problem import Batch
from factree.runtime.arrays import Floats


def named_arguments(batch: Batch, values: Floats) -> dict[str, Any]:
    """Each is an array or a group element with a row for every factor."""
    residual = batch.form.residual
    found = {}
    for name, space, port in zip(
        residual.names, residual.spaces, batch.ports(values), strict=False
    ):
        array, rows = port
        numbers = array.repeat(batch.count // len(array), 0) if rows is None else array[rows]
        found[name] = space.from_rows(numbers)
    return found
