"""Switchable factors (Sünderhauf and Protzel, 2012): a variable scales the residual."""

import functools
from typing import Any

import numpy as np

from factree.autodiff.expr import Term, mul
from factree.core.columns import Columns
from factree.core.factor import Factors, flatten_columns
from factree.core.problem import Batch
from factree.core.residual import Residual
from factree.core.variables import Keys
from factree.core.wrapping import WrappingKind, arguments_of, inner_batch, require_plain
from factree.errors import VariableTypeError
from factree.geometry.spaces import SCALAR


class SwitchKind(WrappingKind):
    """Its arguments are those of the plain factor, then the switch."""

    def __init__(self, plain: Residual) -> None:
        def switchable(*arguments: Any) -> list[Term]:
            return [mul(arguments[-1], term) for term in plain.called_on(arguments[:-1])]

        super().__init__(switchable, [plain], [*arguments_of(plain), ("switch", SCALAR, True)])

    def __reduce__(self) -> Any:
        return switch_kind, self.wrapped


@functools.cache
def switch_kind(plain: Residual) -> SwitchKind:
    return SwitchKind(plain)


def switchable(factors: Factors, switches: Keys) -> Factors:
    """The factors with each residual multiplied by its switch, a variable of type `ft.Scalar`.

    Add `ft.prior(switches, 1.0, noise=...)` too: it is the price of switching a factor off.
    """
    require_plain(factors, "switchable")
    if not isinstance(switches, Keys) or switches.family.space != SCALAR:
        raise VariableTypeError(f"Switches must be variables of type Scalar, not {switches!r:.60}.")
    shape, (_, ids) = flatten_columns(
        [np.empty((*factors.shape, 1), np.bool_), switches.ids[..., np.newaxis]],
        ["the factors", "the switches"],
    )
    columns = factors.broadcast_to(shape).columns
    return Factors(
        factors.form._replace(residual=switch_kind(factors.form.residual).residual),
        (*factors.families, switches.family),
        shape,
        Columns([*columns.arguments, ids], columns.noise, columns.loss_scale),
    )


def without_switches(batch: Batch) -> Batch | None:
    """The plain factors of a switchable batch, row for row; None for any other batch."""
    kind = batch.form.residual.kind
    count = len(batch.families)
    if not isinstance(kind, SwitchKind):
        return None
    form = batch.form._replace(residual=kind.wrapped[0])
    return inner_batch(batch, form, range(count - 1), batch.columns.noise)
