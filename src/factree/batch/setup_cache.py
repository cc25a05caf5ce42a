"""Setting up a tiny problem takes several times as long as solving it, so set-ups are kept.

One is built on a copy of the problem, whose numbers can be overwritten, and serves every later
problem that differs only in its numbers. The pieces of one problem share set-ups in the same way.
"""

import copy
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from factree.batch.options import Options
from factree.core.factor import FactorKind
from factree.core.group import FactorGroup
from factree.core.problem import Problem

T = TypeVar("T")

_MOST_KEPT = 32


def without_names(problem: Problem) -> Problem:
    """With ids that keep only their order, and factors that are numbered from 0."""
    families = {}
    for family in problem.families.values():
        table = copy.copy(family.table)
        table.ids = table.ids[: family.count].argsort().argsort().astype(np.uint64)
        families[family] = replace(family, table=table)
    batches = [replace(batch, group_rows=None) for batch in problem.batches]
    return replace(problem, batches=batches).with_families(families)


def detached_copy(problem: Problem) -> Problem:
    """A copy that keeps no graph alive."""
    families = {f: replace(f, table=copy.copy(f.table)) for f in problem.families.values()}
    batches = [
        replace(
            batch,
            columns=(columns := batch.columns.map(lambda column: column.copy())),
            group=FactorGroup(batch.group.key, columns, 0),
            families=tuple(family and families[family] for family in batch.families),
        )
        for batch in problem.batches
    ]
    named = dict(zip(problem.families, families.values(), strict=True))
    return Problem(named, batches, problem.values.copy(), problem.flags)


def refill(detached: Problem, problem: Problem) -> None:
    """Give a detached copy the numbers of a problem of its pattern."""
    detached.values[...] = problem.values
    for mine, theirs in zip(detached.batches, problem.batches, strict=True):
        for target, column in zip(mine.columns, theirs.columns, strict=True):
            target[...] = column


class SetupCache(Generic[T]):
    """A few at most. What is taken is gone until it is put back, so threads never share."""

    def __init__(self, most_variables: float = math.inf, most_numbers: float = math.inf) -> None:
        self._most_variables = most_variables
        self._most_numbers = most_numbers
        self._kept: dict[Hashable, T] = {}

    def pattern_of(self, problem: Problem, options: Options) -> Hashable:
        """All that a set-up depends on, or None if it is not worth keeping."""
        if len(problem.flags) > self._most_variables or not isinstance(options.ordering, str):
            return None
        parts: list[object] = [options.linear_solver, options.ordering, options.initialize]
        parts += options.threads, problem.flags.tobytes()
        for family in problem.families.values():
            ids = family.table.ids[: family.count]
            held = family.held
            parts += family.table.family, ids.tobytes(), held is not None and held.tobytes()
        room = self._most_numbers
        for batch in problem.batches:
            key = batch.group.key
            rows = batch.group_rows
            # How a factor that wraps others takes part in a start may depend on its numbers.
            if type(key.form.residual.kind) is not FactorKind:
                return None
            parts += key, batch.form, batch.count, rows is not None and rows.tobytes()
            for column in batch.columns:
                if (room := room - column.size) < 0:
                    return None
                parts.append(column.tobytes() if column.itemsize == 4 else column.shape)
        return tuple(parts)

    def take(self, pattern: Hashable) -> T | None:
        return self._kept.pop(pattern, None)

    def put(self, pattern: Hashable, item: T) -> None:
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[pattern] = item
