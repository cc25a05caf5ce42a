"""A graph, solution or smoother as the pictures see it: values, and factors kept or rejected."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.batch.guesses import completed
from factree.batch.solution import Solution
from factree.errors import HandleError, MissingValueError, VariableTypeError
from factree.linear.front import Floats
from factree.model.doubts import with_batches
from factree.model.graph import Graph
from factree.model.group import Handle, as_handles
from factree.model.mixture import Mixtures, is_mixture
from factree.model.problem import Batch, Problem
from factree.model.switch import without_switches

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
        kept, rejected = [], []
        for is_kept, batches in ((True, self.problem.batches), (False, self.rejected)):
            for batch in batches:
                for plain, is_off in _unwrapped(batch, self.problem.values):
                    is_off = (is_off & self.is_solved) | (not is_kept)
                    kept.append(plain.take(np.flatnonzero(~is_off)) if is_off.any() else plain)
                    rejected += [plain.take(np.flatnonzero(is_off))] * bool(is_off.any())
        return Subject(with_batches(self.problem, kept), rejected, self.is_solved)


def _named_as(batch: Batch, plain: Batch) -> Batch:
    """The plain factors in a batch, under its name and with the lines of its file."""
    columns = [*plain.columns, *batch.columns[len(batch.families) + 2 :]]
    return replace(plain, group=batch.group, columns=columns)


def _unwrapped(batch: Batch, values: Floats) -> Iterator[tuple[Batch, NDArray[np.bool_]]]:
    """Each factor's best hypothesis that is not null, and whether it is turned off."""
    if is_mixture(batch):
        mixtures = Mixtures(batch)
        costs = mixtures.misfits(values) + mixtures.offsets
        best = np.where(mixtures.is_null, np.inf, costs).argmin(axis=1)
        for number, component in enumerate(mixtures.components):
            rows = np.flatnonzero(best == number)
            yield _named_as(batch, component).take(rows), costs[rows].argmin(axis=1) != number
    elif plain := without_switches(batch):
        switches, own = batch.variables[-1]
        yield _named_as(batch, plain), abs(switches.rows_in(values)[own, 0]) < 0.5
    else:
        yield batch, np.zeros(batch.count, np.bool_)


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
        key, columns = group.key, [column.view(group.count) for column in group.columns]
        families = tuple(problem.families.get(own.name) if own else None for own in key.families)
        batch = Batch(group, key.form, families, columns, group.count).take(rows)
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
