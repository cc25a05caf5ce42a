"""Kinds of factor that are made of other kinds, and the plain batches inside theirs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from factree.core.annotations import Parameter
from factree.core.columns import Columns
from factree.core.factor import FactorKind, Factors, GroupKey, require_factors
from factree.core.group import FactorGroup
from factree.core.problem import Batch
from factree.core.residual import Form, Residual
from factree.errors import VariableTypeError
from factree.geometry.spaces import Space
from factree.runtime.arrays import Floats


class WrappingKind(FactorKind):
    """It is traced like any other, so whatever takes factors takes these."""

    def __init__(
        self,
        function: Callable[..., Any],
        wrapped: Sequence[Residual],
        arguments: Sequence[tuple[str, Space, bool]],
    ) -> None:
        """`arguments` are each one's name and type, and whether it is a variable."""
        names, spaces, is_variable = zip(*arguments, strict=True)
        super().__init__(function, [Parameter(name, (), None) for name in names], None, {})
        self.wrapped = tuple(wrapped)
        self.name = f"{self.name}({', '.join(dict.fromkeys(r.name for r in wrapped))})"
        self.residual = self.residual_for(list(names), spaces, is_variable)


def arguments_of(residual: Residual) -> list[tuple[str, Space, bool]]:
    return [
        (residual.names[slot], space, slot in residual.variable_slots)
        for slot, space in enumerate(residual.spaces)
    ]


def require_plain(given: object, maker: str) -> Factors:
    factors = require_factors(given, maker)
    residual = factors.form.residual
    if isinstance(residual.kind, WrappingKind):
        raise VariableTypeError(f"{maker} takes plain factors, not {residual.name}.")
    if not residual.has_function:
        raise VariableTypeError(f"{maker} takes no linear factors. Write them with @ft.factor.")
    return factors


def inner_batch(batch: Batch, form: Form, slots: Sequence[int], noise: Floats) -> Batch:
    """Plain factors from some of a batch's columns, row for row. They belong to no graph."""
    families = tuple(batch.families[slot] for slot in slots)
    key = GroupKey(form, tuple(f.table.family if f else None for f in families), None)
    columns = Columns(
        [batch.columns.arguments[slot] for slot in slots], noise, batch.columns.loss_scale
    )
    return replace(
        batch, group=FactorGroup(key, columns, 0), form=form, families=families, columns=columns
    )


def is_wrapped(batch: Batch) -> bool:
    return isinstance(batch.form.residual.kind, WrappingKind)
