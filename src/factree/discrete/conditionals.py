"""The checks on a conditional table, which building a net and reading one share."""

import math

import numpy as np
from numpy.typing import NDArray

from factree.discrete.domain import Domain, repeated
from factree.discrete.storage import table_entries
from factree.errors import InvalidValueError
from factree.runtime.arrays import Floats

ROW_TOLERANCE = 1e-5  # a row whose sum is this near 1 is rescaled with no note


def parent_sizes(domain: Domain, name: str, parents: list[int]) -> tuple[int, ...]:
    if len(set(parents)) < len(parents):
        raise InvalidValueError(
            f"{name!r} has the parent {domain.names[repeated(parents)]!r} twice."
        )
    return tuple([len(domain.states[parent]) for parent in parents])


def table_shape(domain: Domain, name: str, size: int, parents: list[int]) -> tuple[int, ...]:
    shape = (*parent_sizes(domain, name, parents), size)
    table_entries(shape, repr(name))
    return shape


def wrong_sums(sums: Floats, tolerance: float) -> NDArray[np.bool_]:
    return np.asarray((abs(sums - 1) > tolerance) | (sums == 0) | (sums == math.inf))


def row_name(domain: Domain, name: str, parents: list[int], row: int) -> str:
    place = np.unravel_index(row, [len(domain.states[parent]) for parent in parents])
    given = [
        f"{domain.names[parent]}={domain.states[parent][state]}"
        for parent, state in zip(parents, place, strict=True)
    ]
    return f"P({name} | {', '.join(given)})" if given else f"P({name})"


def wrong_sum_message(row: str, total: float) -> str:
    cure = " To rescale such rows, pass normalize=True (--normalize)."
    return f"{row} sums to {total:.7g}, not 1.{cure if 0 < total < math.inf else ''}"


def effect_name(domain: Domain, name: str, causes: list[int], row: int) -> str:
    """Of a row of a noisy-MAX's effects."""
    for cause in causes:
        if row < len(states := domain.states[cause]):
            return f"P({name} | only {domain.names[cause]}={states[row]})"
        row -= len(states)
    return f"The leak of {name}"
