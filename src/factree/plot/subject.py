"""A graph, solution or smoother as the pictures see it: values, and factors kept or rejected."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from factree.batch.measurements import unwrapped
from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.core.group import Handle, as_handles
from factree.core.hypotheses import with_batches
from factree.core.problem import Batch, Problem
from factree.errors import HandleError, MissingValueError, VariableTypeError
from factree.initialize.guesses import completed

if TYPE_CHECKING:
    from factree.incremental.smoother import Smoother

Drawable: TypeAlias = "Graph | Solution | Smoother"


class Subject(NamedTuple):
    problem: Problem
    """With the values to draw, and without the rejected factors."""
    rejected: list[Batch]
    is_solved: bool

    @classmethod
    def of(cls, item: Drawable, rejected: Handle | Sequence[Handle] = ()) -> "Subject":
        handles = as_handles(rejected)
        if isinstance(item, Solution):
            problem = replace(item.problem, values=item.values, flags=item.flags)
            handles += item.rejected
        else:
            problem = Problem.of(_as_graph(item))
            with contextlib.suppress(MissingValueError):  # those that have values are drawn
                problem = completed(problem)
        aside = batches_of(problem, handles)
        kept = problem.batches
        for other in aside:
            kept = [_without(batch, other) for batch in kept]
        return cls(with_batches(problem, kept), aside, not isinstance(item, Graph))

    def decided(self) -> "Subject":
        """With plain factors in place of mixtures and switchable ones.

        Those that a null hypothesis explains or a switch turns off are rejected, but only once
        solved: a poor start would reject true ones.
        """
        kept = []
        rejected = []
        for is_kept, batches in ((True, self.problem.batches), (False, self.rejected)):
            for batch in batches:
                for plain, is_off in unwrapped(batch, self.problem.values):
                    is_off = (is_off & self.is_solved) | (not is_kept)
                    kept.append(plain.take(np.flatnonzero(~is_off)) if is_off.any() else plain)
                    rejected += [plain.take(np.flatnonzero(is_off))] * bool(is_off.any())
        return Subject(with_batches(self.problem, kept), rejected, self.is_solved)


def _as_graph(item: object) -> Graph:
    if isinstance(item, Graph):
        return item
    from factree.incremental.smoother import Smoother

    if not isinstance(item, Smoother):
        raise VariableTypeError(
            f"Expected an ft.Graph, ft.Solution or ft.Smoother, not {type(item).__name__}."
        )
    return item.graph()


def batches_of(problem: Problem, handles: Sequence[Handle]) -> list[Batch]:
    """The factors that handles name, by kind, even if they were removed or left out of a solve."""
    batches = []
    for group in dict.fromkeys(handle.group for handle in handles if handle.rows.size):
        rows = np.unique(np.concatenate([h.rows.ravel() for h in handles if h.group is group]))
        key = group.key
        families = tuple(problem.families.get(own.name) if own else None for own in key.families)
        batch = Batch(group, key.form, families, group.arrays(), group.count).take(rows)
        if [own and own.table.family for own in families] != list(key.families) or any(
            own.max() >= family.count for family, own in batch.variables
        ):
            raise HandleError(f"These {name_of(batch)} factors are on another graph's variables.")
        batches.append(batch)
    return batches


def _without(batch: Batch, other: Batch) -> Batch:
    if batch.group is not other.group:
        return batch
    return batch.take(np.flatnonzero(~np.isin(batch.rows_in_group, other.rows_in_group)))


def name_of(batch: Batch) -> str:
    return Handle(batch.group, np.arange(0)).name
