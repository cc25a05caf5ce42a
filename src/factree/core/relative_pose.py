"""Recognises a residual that measures one pose relative to another."""

import numpy as np

from factree.autodiff.derivatives import substitute
from factree.autodiff.expr import Expr
from factree.core.residual import Residual
from factree.errors import VariableTypeError
from factree.geometry.manifold import LieGroup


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


def measurement_slot(residual: Residual) -> int | None:
    """Of the argument that measures one pose relative to another, if it has one."""
    return residual.derived(_measurement_slot)


def is_between(residual: Residual) -> bool:
    return measurement_slot(residual) is not None
