"""The connected pieces of a problem. A fixed variable joins nothing, and is in none."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Family, Problem
from factree.core.table import FIXED
from factree.linear.schur.processes import ALONE
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel


@inline
def _root(parents: Indices, variable: int) -> int:
    while parents[variable] != variable:
        parents[variable] = parents[parents[variable]]
        variable = parents[variable]
    return variable


@kernel
def _join(
    rows: Indices, first: int, flags: NDArray[np.uint8], leaders: Indices, parents: Indices
) -> None:
    """Union-find. Joins one variable of each factor to the factor's leader, or makes it that."""
    for factor in range(len(rows)):
        variable = first + rows[factor]
        if flags[variable] & FIXED:
            continue
        if parents[variable] == NONE:
            parents[variable] = variable
        if leaders[factor] == NONE:
            leaders[factor] = variable
        else:
            own = _root(parents, variable)
            other = _root(parents, leaders[factor])
            parents[max(own, other)] = min(own, other)


@kernel
def _number_roots(parents: Indices) -> int:
    """Replace each parent, which precedes its child, by the number of the piece."""
    count = 0
    for variable in range(len(parents)):
        if parents[variable] == variable:
            parents[variable] = count
            count += 1
        elif parents[variable] != NONE:
            parents[variable] = parents[parents[variable]]
    return count


@kernel
def _raise_to(of_variables: Indices, rows: Indices, of_factors: Indices) -> None:
    for factor in range(len(rows)):
        of_factors[factor] = max(of_factors[factor], of_variables[rows[factor]])


def connect(flags: NDArray[np.uint8], runs: list[list[tuple[int, Indices]]]) -> tuple[Indices, int]:
    """Each variable's piece or NONE, and their count. A run of factors has, for each of their
    arguments, a first variable and each factor's offset from that."""
    parents = np.full(len(flags), NONE, np.int32)
    for run in runs:
        leaders = np.full(len(run[0][1]), NONE, np.int32)
        for first, rows in run:
            _join(np.ascontiguousarray(rows), first, flags, leaders, parents)
    return parents, _number_roots(parents)


class Counts(NamedTuple):
    """Numbers, or arrays by piece."""

    unknowns: Any
    residuals: Any
    factors: Any

    def total(self, chosen: NDArray[np.bool_]) -> "Counts":
        return Counts(*(float(counts[chosen].sum()) for counts in self))


class Pieces:
    """Sums by piece are over all the processes, which number the pieces alike."""

    processes = ALONE

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        runs = [[(f.variables.start, r) for f, r in self._unfixed(b)] for b in problem.batches]
        self.of_variables, self.count = connect(problem.flags, list(filter(None, runs)))
        self.is_owner: NDArray[np.bool_] | bool = True
        """For each variable, whether this is the one process that counts it."""

    def _unfixed(self, batch: Batch) -> list[tuple[Family, Indices]]:
        """The batch's variables, without a family that is fixed as a whole."""
        flags = self.problem.flags
        return [
            (family, np.ascontiguousarray(rows))
            for family, rows in batch.variables
            if not flags[family.variables.start] & FIXED
            or not (flags[family.variables] & FIXED).all()
        ]

    @cached_property
    def of_batches(self) -> list[Indices]:
        """The piece of each factor, or NONE if all its variables are fixed."""
        found = []
        for batch in self.problem.batches:
            found.append(np.full(batch.count, NONE, np.int32))
            for family, rows in self._unfixed(batch):
                _raise_to(self.of_variables[family.variables], rows, found[-1])
        return found

    @cached_property
    def of_factors(self) -> Indices:
        return np.concatenate([np.empty(0, np.int32), *self.of_batches])

    def _sum(self, pieces: Indices, numbers: NDArray[Any] | None) -> Floats:
        sums = np.bincount(pieces + 1, numbers, self.count + 1)[1:]
        return self.processes.add_up(sums.astype(np.float64))

    def sum_variables(self, numbers: NDArray[Any]) -> Floats:
        return self._sum(self.of_variables, numbers * self.is_owner)

    def sum_factors(self, numbers: NDArray[Any] | None = None) -> Floats:
        return self._sum(self.of_factors, numbers)

    @cached_property
    def unknown_counts(self) -> Floats:
        families = self.problem.families.values()
        dims = np.repeat([f.space.dim for f in families], [f.count for f in families])
        return self.sum_variables(dims)

    @cached_property
    def counts(self) -> Counts:
        batches = self.problem.batches
        sizes = np.repeat([b.form.residual.size for b in batches], [b.count for b in batches])
        return Counts(self.unknown_counts, self.sum_factors(sizes), self.sum_factors())

    @cached_property
    def totals(self) -> Counts:
        """Of the whole problem, with any factors that are in no piece."""
        problem = self.problem
        moves = (self.of_variables != NONE) & self.is_owner
        unknowns = sum(
            family.space.dim * int(np.count_nonzero(moves[family.variables]))
            for family in problem.families.values()
        )
        factors = sum(batch.count for batch in problem.batches)
        return Counts(*map(self.processes.total, (unknowns, problem.residual_count, factors)))

    def has_unused_variable(self) -> bool:
        """Whether a variable that is not fixed is in no factor."""
        fixed_count = np.count_nonzero(self.problem.flags & FIXED)
        return bool(np.count_nonzero(self.of_variables == NONE) > fixed_count)

    def name_variables(self, chosen: NDArray[np.bool_]) -> str:
        """Those of some pieces."""
        return self.problem.name_variables(np.append(chosen, False)[self.of_variables])

    def where(self, chosen: NDArray[np.bool_], values: Floats, others: Floats) -> Floats:
        """`values` for the variables of some pieces, and `others` for the rest."""
        families = self.problem.families.values()
        sizes = np.repeat([f.space.size for f in families], [f.count for f in families])
        return np.where(np.append(chosen, False)[self.of_variables].repeat(sizes), values, others)

    def subproblem(self, chosen: NDArray[np.bool_], *, with_constants: bool = False) -> Problem:
        """The factors of some pieces, and perhaps those whose variables are all fixed."""
        is_chosen = np.append(chosen, with_constants)
        parts = (
            batch.take(np.flatnonzero(is_chosen[pieces]))
            for batch, pieces in zip(self.problem.batches, self.of_batches, strict=True)
        )
        return replace(self.problem, batches=[part for part in parts if part.count])
