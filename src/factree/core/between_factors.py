"""Finds the factors that measure one pose relative to another."""

from typing import NamedTuple

from factree.core.problem import Batch, Problem
from factree.core.relative_pose import measurement_slot
from factree.geometry.spaces import Space
from factree.runtime.arrays import Indices


class BetweenFactors(NamedTuple):
    """A batch whose factors say that b is near a @ measured, or a + measured."""

    batch_index: int  # in `Problem.batches`
    batch: Batch
    space: Space
    slot: int  # of the measurement
    a: Indices  # in the problem's numbering of variables
    b: Indices


def between_factors_of(problem: Problem) -> list[BetweenFactors]:
    found = []
    for index, batch in enumerate(problem.batches):
        slot = measurement_slot(batch.form.residual)
        if slot is not None:
            a, b = batch.members()
            found.append(BetweenFactors(index, batch, batch.variables[0][0].space, slot, a, b))
    return found
