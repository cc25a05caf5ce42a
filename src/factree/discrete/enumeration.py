"""The marginals of a tiny model, by summing over its assignments before a tree could be planned."""

import math

import numpy as np
from numpy.typing import NDArray

from factree.discrete.junction import FREE
from factree.discrete.semiring import TINY
from factree.discrete.storage import Product, Tables
from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.memory import stack_words, words_at

MOST_VARIABLES = 16
_MOST_STEPS = 20_000  # which take about as long as planning


@inline
def _weight(tables: Tables, scaled: Floats, assignment: NDArray[np.int64]) -> float:
    """NaN if it may have underflowed."""
    scopes = tables.scopes
    weight = 1.0
    for factor in range(len(tables.offsets)):
        place = 0
        for slot in range(scopes.start[factor], scopes.start[factor + 1]):
            variable = scopes.items[slot]
            place = place * tables.sizes[variable] + assignment[variable]
        entry = scaled[tables.offsets[factor] + place]
        if entry == 0:
            return 0.0
        weight *= entry
    return weight if weight >= TINY else math.nan


@inline
def _advance(sizes: Indices, states: Indices, assignment: NDArray[np.int64]) -> bool:
    """To the next assignment of the free variables, if there is one."""
    for variable in range(len(sizes)):
        if states[variable] == FREE:
            assignment[variable] += 1
            if assignment[variable] < sizes[variable]:
                return True
            assignment[variable] = 0
    return False


@kernel
def _enumerate(
    tables: Tables,
    scaled: Floats,
    states: Indices,
    starts: NDArray[np.int64],
    most_steps: int,
    marginals: Floats,
) -> float:
    """Returns the total weight, or NaN. `marginals` starts at zero."""
    count = len(states)
    assignment = words_at(stack_words(count), count)
    steps = float(count + len(tables.offsets) + len(tables.scopes.items))
    for variable in range(count):
        assignment[variable] = max(states[variable], 0)
        steps *= tables.sizes[variable] if states[variable] == FREE else 1
    if steps > most_steps:
        return math.nan
    for factor in range(len(tables.offsets)):
        if tables.offsets[factor] < 0:
            return math.nan
    total = 0.0
    is_left = True
    while is_left:
        weight = _weight(tables, scaled, assignment)
        total += weight
        for variable in range(count):
            marginals[starts[variable] + assignment[variable]] += weight
        is_left = _advance(tables.sizes, states, assignment)
    for entry in range(len(marginals)):
        marginals[entry] /= total
    return total


def enumerated(
    product: Product, states: Indices, starts: NDArray[np.int64]
) -> tuple[Floats, float] | None:
    """The marginals and the logarithm of the total weight, for at most MOST_VARIABLES.

    None if there are too many assignments, if a factor has no table, or if the weights are zero or
    need logarithms.
    """
    marginals = np.zeros(starts.item(-1))
    total = _enumerate(product.tables, product.scaled, states, starts, _MOST_STEPS, marginals)
    return (marginals, math.log(total) + product.log_scale) if total > 0 else None
