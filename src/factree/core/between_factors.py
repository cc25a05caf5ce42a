"""Finds the factors that measure one pose relative to another."""

from typing import NamedTuple

import numpy as np

from factree.autodiff.derivatives import substitute
from factree.autodiff.expr import Expr
from factree.core.problem import Batch, Problem
from factree.core.residual import Residual
from factree.errors import VariableTypeError
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space
from factree.runtime.arrays import Indices


def _vanishes_when_consistent(residual: Residual, slot: int, group: type[LieGroup]) -> bool:
    """Whether the residual is zero at b = a @ measured, for two unremarkable poses."""
    a, measured = (group.exp(np.sin(np.arange(group.dim) + phase)) for phase in (1.0, 2.5))
    first, second = residual.variable_slots
    numbers = {
        node.index: float(number)
        for port, value in ((first, a), (second, a @ measured), (slot, measured))
        for node, number in zip(residual.inputs[port], value.components, strict=True)
    }
    pairs = zip(residual.inputs[-1], residual.constants, strict=False)
    numbers |= {node.index: constant for node, constant in pairs}
    values = substitute(residual.terms, numbers)
    return all(not isinstance(value, Expr) and abs(value) < 1e-9 for value in values)


def _measurement_slot(residual: Residual) -> int | None:
    slots = residual.variable_slots
    declared = residual.kind.relative_pose
    space = residual.spaces[slots[0]]
    if len(slots) != 2 or residual.spaces[slots[1]] != space:
        return None
    if declared is not None:
        slot = residual.names.index(declared)
        if slot not in slots and residual.spaces[slot] != space:
            raise VariableTypeError(
                f"{residual.name} declares `{declared}` a relative pose, so it must be {space}."
            )
        return None if slot in slots else slot
    group = space.manifold
    if not (group and issubclass(group, LieGroup)) or residual.signature.spaces != (space,) * 3:
        return None
    slot = 3 - sum(slots)
    is_complete = residual.size >= space.dim
    return slot if is_complete and _vanishes_when_consistent(residual, slot, group) else None


class BetweenFactors(NamedTuple):
    """A batch whose factors say that b is near a @ measured, or a + measured."""

    batch_index: int  # in `Problem.batches`
    batch: Batch
    space: Space
    slot: int  # of the measurement
    a: Indices  # in the problem's numbering of variables
    b: Indices


def is_between(residual: Residual) -> bool:
    """Whether it measures one pose relative to another."""
    return residual.derived(_measurement_slot) is not None


def between_factors_of(problem: Problem) -> list[BetweenFactors]:
    found = []
    for index, batch in enumerate(problem.batches):
        slot = batch.form.residual.derived(_measurement_slot)
        if slot is not None:
            a, b = batch.members()
            found.append(BetweenFactors(index, batch, batch.variables[0][0].space, slot, a, b))
    return found
