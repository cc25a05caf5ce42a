"""Takes a problem apart into its connected pieces."""

import copy
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from factree.core.bounds import Bounds
from factree.core.problem import Family, Problem
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import NONE, Indices, Mask
from factree.runtime.kernel import kernel
from factree.symbolic.graph import Lists, counts_to_ends, indices, prepend


@kernel
def _sort(pieces: Indices, lists: Lists) -> None:
    for item in range(len(pieces)):
        if pieces[item] != NONE:
            lists.start[pieces[item]] += 1
    counts_to_ends(lists.start)
    for item in range(len(pieces) - 1, -1, -1):
        if pieces[item] != NONE:
            prepend(lists, pieces[item], item)


@kernel
def _concatenate(lists: Lists, chosen: NDArray[np.intp], items: Indices) -> bool:
    """Returns whether the items are 0, 1, 2 and so on."""
    count = 0
    is_identity = True
    for index in range(len(chosen)):
        for at in range(lists.start[chosen[index]], lists.start[chosen[index] + 1]):
            items[count] = lists.items[at]
            is_identity &= lists.items[at] == count
            count += 1
    return is_identity


class ByPiece:
    """The factors of a batch or the variables of a family, sorted by their piece."""

    def __init__(self, pieces: Indices, piece_count: int) -> None:
        self._lists = Lists(np.zeros(piece_count + 1, np.int32), indices(len(pieces)))
        _sort(pieces, self._lists)
        self.counts = np.diff(self._lists.start)

    def rows(self, chosen: NDArray[np.intp]) -> tuple[Indices, bool]:
        """Those of some pieces, piece after piece, and whether that is all of them in order."""
        rows = indices(int(self.counts[chosen].sum()))
        is_identity = _concatenate(self._lists, chosen, rows)
        return rows, is_identity and len(rows) == len(self._lists.items)


class Partition:
    def __init__(self, pieces: Pieces) -> None:
        self.problem = problem = pieces.problem
        self.factors = [ByPiece(own, pieces.count) for own in pieces.of_batches]
        self._has_factors = np.array([own.counts > 0 for own in self.factors])
        self.variables = {
            family: ByPiece(own, pieces.count)
            for family in problem.families.values()
            if (own := pieces.of_variables[family.variables]).max(initial=NONE) != NONE
        }
        self.unknown_counts = pieces.unknown_counts

    def problem_of(self, chosen: NDArray[np.intp]) -> Problem:
        """All the variables, and the factors of some pieces, piece after piece."""
        batches = []
        for index in np.flatnonzero(self._has_factors[:, chosen].any(axis=1)).tolist():
            batch = self.problem.batches[index]
            rows, is_whole = self.factors[index].rows(chosen)
            batches.append(batch if is_whole else batch.take(rows.astype(np.intp)))
        return replace(self.problem, batches=batches)

    def by_shape(self, is_chosen: Mask) -> list[NDArray[np.intp]]:
        """Pieces have one shape if they have as many variables of each family, and factors of the
        same batches."""
        traits = [own.counts for own in self.variables.values()]
        traits += list(self._has_factors)
        if not len(chosen := np.flatnonzero(is_chosen)):
            return []
        shapes = np.zeros(len(chosen), np.intp)
        for trait in traits:
            if trait.min() < trait.max():
                _, shapes = np.unique(
                    shapes * (trait.max() + 1) + trait[chosen], return_inverse=True
                )
        ends = np.bincount(shapes).cumsum()
        return np.split(chosen[shapes.argsort(kind="stable")], ends[:-1])


def _some_of(family: Family, rows: Indices, first_variable: int, first_number: int) -> Family:
    table = copy.copy(family.table)
    table.ids = table.ids[rows]
    held = None if family.held is None or not family.held[rows].any() else family.held[rows]
    return Family(
        table,
        family.space,
        slice(first_variable, first_variable + len(rows)),
        slice(first_number, first_number + len(rows) * family.space.size),
        held,
        family.bounds and Bounds(family.bounds.lower[rows], family.bounds.upper[rows]),
    )


def compact(problem: Problem) -> tuple[Problem, dict[str, Indices]]:
    """The problem without the variables that are in no factor, and the rows that each family kept.

    Its families can name their variables, but not look them up.
    """
    kept: dict[str, Indices] = {}
    families: dict[str, Family] = {}
    values = []
    flags = []
    variable = number = 0
    for name, family in problem.families.items():
        if used := [r for batch in problem.batches for f, r in batch.variables if f is family]:
            rows = kept[name] = np.unique(np.concatenate(used))
            own = families[name] = _some_of(family, rows, variable, number)
            values.append(family.rows_in(problem.values).take(rows, axis=0).ravel())
            flags.append(problem.flags[family.variables][rows])
            variable = own.variables.stop
            number = own.numbers.stop
    batches = []
    for batch in problem.batches:
        names = [family.table.family.name if family else None for family in batch.families]
        arguments = [
            kept[name].searchsorted(column).astype(np.int32) if name else column
            for name, column in zip(names, batch.columns.arguments, strict=True)
        ]
        columns = replace(batch.columns, arguments=arguments)
        own_families = tuple(families[name] if name else None for name in names)
        batches.append(replace(batch, families=own_families, columns=columns))
    return Problem(families, batches, np.concatenate(values), np.concatenate(flags)), kept
