"""Copies of a problem as the independent pieces of a larger one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.columns import Columns
from factree.core.group import Handle
from factree.core.problem import Batch, Family, Problem
from factree.core.table import VariableTable
from factree.core.variables import Keys
from factree.runtime.arrays import Floats


def _with_numbers_of(batch: Batch, repeated: Batch, copy: int) -> Batch:
    rows = slice(copy * batch.count, (copy + 1) * batch.count)
    own = repeated.columns.map(lambda column: column if len(column) == 1 else column[rows])
    slots = batch.form.residual.variable_slots
    members = [batch.columns.arguments[slot] for slot in slots]
    return replace(batch, form=repeated.form, columns=own.with_arguments(slots, members))


class Copies:
    """Each family and each batch has the rows of one copy after those of another.

    Several copies have ids of their own, in the same order. A single one is the problem itself.
    """

    def __init__(self, original: Problem, count: int) -> None:
        self._original = self.problem = original
        self._count = count
        if count > 1:
            families = {name: self._family(family) for name, family in original.families.items()}
            flags = [
                np.tile(original.flags[f.variables], count) for f in original.families.values()
            ]
            self.problem = Problem(
                families,
                [self._batch(batch, families) for batch in original.batches],
                self.joined(np.tile(original.values, (count, 1))),
                np.concatenate(flags),
            )

    def _numbered(self, numbers: NDArray[Any], stride: int) -> NDArray[Any]:
        """With a new first axis, along which they rise by the stride."""
        offsets = np.arange(self._count, dtype=numbers.dtype) * stride
        return np.asarray(np.add.outer(offsets, numbers))

    def _family(self, family: Family) -> Family:
        count = self._count
        table = VariableTable(family.table.family)
        ranks = family.table.ids[: family.count].argsort().argsort().astype(np.uint64)
        table.include(self._numbered(ranks, family.count + 1).ravel())
        return replace(
            family,
            table=table,
            variables=slice(count * family.variables.start, count * family.variables.stop),
            numbers=slice(count * family.numbers.start, count * family.numbers.stop),
            held=None if family.held is None else np.tile(family.held, (count, 1)),
        )

    def _batch(self, batch: Batch, families: dict[str, Family]) -> Batch:
        def repeated(column: NDArray[Any]) -> NDArray[Any]:
            return column if len(column) == 1 else np.tile(column, (self._count, 1))

        columns = batch.columns
        own = Columns(columns.arguments, columns.noise, columns.loss_scale).map(repeated)
        members = [self._numbered(rows, f.count).reshape(-1, 1) for f, rows in batch.variables]
        return replace(
            batch,
            families=tuple(f and families[f.table.family.name] for f in batch.families),
            columns=own.with_arguments(batch.form.residual.variable_slots, members),
            count=self._count * batch.count,
            group_rows=self.handle(Handle(batch.group, batch.rows_in_group)).rows.ravel(),
            weights=repeated(batch.weights),
        )

    def keys(self, keys: Keys) -> Keys:
        """Some of the original's variables in each copy, along a new first axis."""
        family, rows = self._original.locate(keys)
        ids = self.problem.families[keys.family.name].table.ids
        places = self._numbered(rows.reshape(keys.ids.shape), family.count)
        return Keys(keys.family, ids[places])

    def handle(self, handle: Handle) -> Handle:
        """The same for factors."""
        (batch,) = (own for own in self._original.batches if own.group is handle.group)
        return Handle(handle.group, self._numbered(handle.rows, int(batch.rows_in_group[-1]) + 1))

    def each(self, joint: Problem) -> Iterator[Problem]:
        """The original with each copy's numbers. `joint` is `problem` with numbers of its own."""
        original = self._original
        families = joint.families.values()
        flags = np.hstack([joint.flags[f.variables].reshape(self._count, -1) for f in families])
        for copy, values in enumerate(self.split(joint.values)):
            pairs = zip(original.batches, joint.batches, strict=True)
            batches = [_with_numbers_of(batch, repeated, copy) for batch, repeated in pairs]
            yield Problem(original.families, batches, values, flags[copy])

    def split(self, values: Floats) -> Floats:
        """A row of values for each copy, laid out as the original's."""
        families = self.problem.families.values()
        return np.hstack([values[family.numbers].reshape(self._count, -1) for family in families])

    def joined(self, rows: Floats) -> Floats:
        """The inverse of `split`."""
        families = self._original.families.values()
        return np.concatenate([rows[:, family.numbers].ravel() for family in families])
