"""One rank's graph as a part of the whole: which of its variables the other ranks have too.

The whole is the union of the parts. A family's name and an id mean one variable on every rank.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.hashes import factor_hashes, row_hashes
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import Namesakes
from factree.core.problem import Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Ids
from factree.errors import InvalidValueError, MissingValueError, VariableTypeError
from factree.runtime.arrays import NONE, Floats


class Kind(NamedTuple):
    """What a rank tells the others of a family."""

    space: str
    size: int
    dim: int
    has_held: bool
    id_range: tuple[int, int] | None


class _Copies(NamedTuple):
    """The variables of a family that other ranks have too."""

    variables: NDArray[np.intp]  # in the problem's numbering
    numbers: NDArray[np.intp]  # for each, the places of its values
    namesakes: Namesakes


def ids_of(family: Family | None) -> Ids:
    return np.empty(0, np.uint64) if family is None else family.table.ids[: family.count]


def _kind_of(family: Family) -> Kind:
    ids = ids_of(family)
    space = family.space
    id_range = (int(ids.min()), int(ids.max())) if len(ids) else None
    return Kind(space.name, space.size, space.dim, family.held is not None, id_range)


def _all_kinds(ranks: Ranks, problem: Problem) -> dict[str, list[Kind]]:
    """By the name of each family that any rank has."""
    found: dict[str, list[Kind]] = {}
    for rank, kinds in enumerate(
        ranks.gather({n: _kind_of(f) for n, f in problem.families.items()})
    ):
        for name, kind in kinds.items():
            found.setdefault(name, []).append(kind)
            if kind[:3] != found[name][0][:3]:
                raise VariableTypeError(
                    f"The family {name} is {kind.space} on rank {rank}, and "
                    f"{found[name][0].space} on an earlier one."
                )
    return dict(sorted(found.items()))


def _find_copies(ranks: Ranks, family: Family | None, kinds: list[Kind]) -> _Copies:
    ids = ids_of(family)
    size = kinds[0].size
    ranges = sorted(kind.id_range for kind in kinds if kind.id_range)
    rows = np.empty(0, np.intp)
    if any(earlier[1] >= later[0] for earlier, later in itertools.pairwise(ranges)):
        rows = np.flatnonzero(Namesakes(ranks, ids).reduce(np.add, np.ones(len(ids), int)) > 1)
    variable = family.variables.start if family else 0
    number = family.numbers.start if family else 0
    numbers = number + size * rows[:, np.newaxis] + np.arange(size)
    return _Copies(variable + rows, numbers, Namesakes(ranks, ids[rows]))


def _with_own_arrays(problem: Problem, kinds: dict[str, list[Kind]]) -> Problem:
    """One that may be written to. Holding a component on any rank changes the family's axes."""
    families = dict(problem.families)
    for name, family in problem.families.items():
        if any(kind.has_held for kind in kinds[name]):
            none = np.zeros((family.count, family.space.dim), np.bool_)
            families[name] = replace(
                family, held=none if family.held is None else none | family.held
            )
    batches = [
        replace(batch, families=tuple(f and families[f.table.family.name] for f in batch.families))
        for batch in problem.batches
    ]
    return Problem(families, batches, problem.values.copy(), problem.flags.copy())


class Part:
    """`problem` is the rank's, with what it leaves unsaid of a variable taken from the others."""

    def __init__(self, ranks: Ranks, problem: Problem) -> None:
        self.ranks = ranks
        kinds = _all_kinds(ranks, problem)
        self.kinds = {name: some[0] for name, some in kinds.items()}
        self.problem = problem = _with_own_arrays(problem, kinds)
        self._copies = [_find_copies(ranks, problem.families.get(n), kinds[n]) for n in kinds]
        for name, copies in zip(kinds, self._copies, strict=True):
            self._reconcile(name, copies)
        self.moves = problem.structure.numbers != NONE
        """By variable: whether it is free and has a factor here."""
        self.users = self.moves.astype(np.int32)
        """By variable: on how many ranks it moves."""
        self.is_owner = np.ones(len(self.moves), np.bool_)
        """True on one rank for each variable, and on one where it moves if there is any."""
        for variables, _, namesakes in self._copies:
            claims = ranks.rank + ranks.size * ~self.moves[variables]
            self.is_owner[variables] = namesakes.reduce(np.minimum, claims) == claims
            self.users[variables] = namesakes.reduce(np.add, self.users[variables])
        if (unset := (self.users > 1) & (problem.flags & HAS_VALUE == 0)).any():
            raise MissingValueError(
                f"{problem.name_variables(unset)} has factors on several ranks, and an initial "
                "value on none. Call graph.set."
            )
        if ranks.size > 1:
            self._refuse_repeated_factors()

    def _reconcile(self, name: str, copies: _Copies) -> None:
        """The ranks that set or fix a variable must agree, and the others follow them."""
        problem = self.problem
        variables, numbers, namesakes = copies
        family = problem.families.get(name)
        size = numbers.shape[1]
        flags = problem.flags[variables]
        rows = variables - (family.variables.start if family else 0)
        said = np.zeros((len(rows), size + 1 + self.kinds[name].dim))
        said[:, :size] = problem.values[numbers]
        said[:, size] = flags & FIXED
        if family is not None and family.held is not None:
            said[:, size + 1 :] = family.held[rows]
        is_unset = flags & HAS_VALUE == 0
        said[is_unset, :size] = np.nan
        said[is_unset & ~said[:, size:].any(axis=1)] = np.nan
        least = namesakes.reduce(np.fmin, said)
        most = namesakes.reduce(np.fmax, said)
        if family is None:
            return
        if (differs := (least < most)[:, :size].any(axis=1)).any():
            raise InvalidValueError(
                f"{family.keys(rows[differs])} has different values on different ranks. An id "
                "means the same variable on all of them: give it one value, or each its own id."
            )
        if (differs := (least < most).any(axis=1)).any():
            raise InvalidValueError(
                f"{family.keys(rows[differs])} is fixed differently on different ranks. Fix it on "
                "every rank that sets it."
            )
        has_value = ~np.isnan(most[:, 0])
        most = np.nan_to_num(most)
        problem.values[numbers] = most[:, :size]
        problem.flags[variables] = HAS_VALUE * has_value + FIXED * (most[:, size] > 0)
        if family.held is not None:
            family.held[rows] = most[:, size + 1 :]

    def _refuse_repeated_factors(self) -> None:
        """A program that runs alike on all ranks easily adds a prior, or everything, on each."""
        problem = self.problem
        candidates = []
        is_common = (self.users == self.ranks.size) | (problem.flags & FIXED != 0)
        for batch in problem.batches:
            marks = [is_common[family.variables].take(rows) for family, rows in batch.variables]
            if len(chosen := np.flatnonzero(np.logical_and.reduce(marks))):
                candidates.append(batch.take(chosen))
        hashes = [factor_hashes(batch) for batch in candidates]
        distinct = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))
        counts = Namesakes(self.ranks, distinct).reduce(np.add, np.ones(len(distinct), int))
        for batch, own in zip(candidates, hashes, strict=True):
            if (repeated := np.isin(own, distinct[counts == self.ranks.size])).any():
                raise InvalidValueError(
                    f"The {batch.describe(int(repeated.argmax()))} is on every rank, and would "
                    f"count {self.ranks.size} times. Add each factor on one rank."
                )

    def share_values(self, values: Floats) -> None:
        """Give each copy of a variable its owner's value."""
        for variables, numbers, namesakes in self._copies:
            said = np.where(self.is_owner[variables, np.newaxis], values[numbers], np.nan)
            values[numbers] = namesakes.reduce(np.fmax, said)

    def fingerprint(self) -> str:
        """Of the whole's factors and of what is fixed, however it is split."""
        problem = self.problem
        total = sum(int(factor_hashes(batch).sum()) for batch in problem.batches)
        is_pinned = problem.pinned() & self.is_owner
        for name, family in problem.families.items():
            rows = np.flatnonzero(is_pinned[family.variables])
            held = np.ones((len(rows), family.space.dim))
            if family.held is not None:
                held *= family.held[rows] | (
                    problem.flags[family.variables][rows, None] & FIXED > 0
                )
            columns = ids_of(family)[rows, np.newaxis], held, family.rows_in(problem.values)[rows]
            total += int(row_hashes(name, columns, len(rows)).sum())
        return f"{sum(self.ranks.gather(total)) % 2**64:016x}"
