"""One view of plain, mixed and switchable factors: each has hypotheses, which are plain factors.

An `Assignment` gives each factor one of its hypotheses and a weight. The factors with any weight
are active, and they alone enter a fit. Arrays for a whole problem go batch after batch.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.mixture import Mixtures, is_mixture, without_null
from factree.core.problem import Batch, Problem
from factree.core.switch import without_switches
from factree.core.wrapping import is_wrapped
from factree.runtime.arrays import Floats, Indices, Mask
from factree.symbolic.forest import connected_parts

# A factor left with this share of its information or less moves nothing, yet it would fill the
# factorisation as much as any other.
_NEGLIGIBLE_SHARE = 1.001e-6


class Hypotheses:
    """Those of a batch of plain factors, each of which is its own only hypothesis.

    The arrays of this class and its subclasses have a row for each factor, and a column for each
    hypothesis.
    """

    has_switches = False
    """Whether each factor's last variable is a switch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.components = [batch]
        """A batch of plain factors for each hypothesis, row for row."""
        self.is_null = np.zeros((batch.count, 1), np.bool_)
        """Which hypotheses only say that the others are false."""
        self.offsets: Floats = np.zeros((batch.count, 1))
        """What choosing a hypothesis costs besides its residual."""

    def only(self) -> Batch | None:
        """The plain factors, if there is just one hypothesis that is not null."""
        return self.components[0]

    def as_fitted(self) -> list[Batch]:
        """Each hypothesis as a fit takes it, which is with its switch."""
        return [self.batch]

    def costs(self, _values: Floats) -> Floats:
        """The hypothesis of least cost wins."""
        return self.offsets

    def shares(self, _values: Floats) -> Floats:
        """The part of a factor's full information that each hypothesis has."""
        return np.ones_like(self.offsets)


class _Switched(Hypotheses):
    has_switches = True

    def __init__(self, batch: Batch, plain: Batch) -> None:
        super().__init__(batch)
        self.components = [plain]

    def shares(self, values: Floats) -> Floats:
        switches, rows = self.batch.variables[-1]
        return switches.rows_in(values)[rows] ** 2


class _Mixed(Hypotheses):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._mixtures = Mixtures(batch)
        self.components = self._mixtures.components
        self.is_null = self._mixtures.is_null
        self.offsets = self._mixtures.offsets

    def only(self) -> Batch | None:
        return without_null(self.batch)

    def as_fitted(self) -> list[Batch]:
        return self.components

    def costs(self, values: Floats) -> Floats:
        return self._mixtures.misfits(values) + self.offsets

    def shares(self, _values: Floats) -> Floats:
        return self._mixtures.shares


def hypotheses_of(batch: Batch) -> Hypotheses:
    if is_mixture(batch):
        return _Mixed(batch)
    plain = without_switches(batch)
    return Hypotheses(batch) if plain is None else _Switched(batch, plain)


def has_hypotheses(problem: Problem) -> bool:
    """Whether it has mixtures or switchable factors."""
    return any(map(is_wrapped, problem.batches))


def wrapped_hypotheses(problem: Problem) -> list[Hypotheses]:
    """Those of each batch of mixtures or switchable factors."""
    return [hypotheses_of(batch) for batch in problem.batches if is_wrapped(batch)]


def certain_batches(problem: Problem) -> list[Batch]:
    """All the other batches."""
    return [batch for batch in problem.batches if not is_wrapped(batch)]


def plain_batches(batches: Iterable[Batch]) -> list[Batch]:
    """With all hypotheses in place of mixtures, and without switches."""
    return [
        plain
        for batch in batches
        for plain in (hypotheses_of(batch).components if is_wrapped(batch) else [batch])
    ]


def switch_priors(problem: Problem) -> list[Batch]:
    """The batches on switches alone. They price the switching off, and measure nothing."""
    switched = (own.batch for own in wrapped_hypotheses(problem) if own.has_switches)
    switches = {batch.variables[-1][0] for batch in switched}
    return [b for b in problem.batches if all(family in switches for family, _ in b.variables)]


def with_batches(problem: Problem, batches: Iterable[Batch]) -> Problem:
    return replace(problem, batches=[batch for batch in batches if batch.count])


def parts_of(problem: Problem, batches: Iterable[Batch]) -> Indices:
    """The connected component that each variable is in, if there were only these factors."""
    return connected_parts(with_batches(problem, batches).incidence(), len(problem.flags))


def factor_slices(problem: Problem) -> list[slice]:
    """Where each batch's factors are in an array for the whole problem."""
    ends = itertools.accumulate((batch.count for batch in problem.batches), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


class Assignment(NamedTuple):
    weights: Floats | Mask
    """On each factor's information."""
    hypotheses: NDArray[np.intp] | None = None
    """The number of each factor's hypothesis. None leaves the factors as they are."""


def _assigned(problem: Problem, assignment: Assignment) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
    """Batches of the hypotheses that have any weight, and their factors' places in the problem."""
    weights, hypotheses = assignment
    for batch, own in zip(problem.batches, factor_slices(problem), strict=True):
        choices = [batch] if hypotheses is None else hypotheses_of(batch).as_fitted()
        for number, choice in enumerate(choices):
            is_chosen = weights[own] != 0
            if hypotheses is not None:
                is_chosen &= hypotheses[own] == number
            if len(rows := np.flatnonzero(is_chosen)):
                yield choice if len(rows) == batch.count else choice.take(rows), own.start + rows


def active_factors(problem: Problem, assignment: Assignment) -> Problem:
    """The problem with each factor's hypothesis at its weight, less those that have none."""
    batches = []
    for batch, factors in _assigned(problem, assignment):
        if assignment.weights.dtype != np.bool_:
            batch = replace(batch, weights=batch.weights * assignment.weights[factors, np.newaxis])
        batches.append(batch)
    return replace(problem, batches=batches)


def winners_at(problem: Problem, values: Floats) -> tuple[NDArray[np.intp], Mask]:
    """Each factor's likeliest hypothesis, and whether that has more than a negligible share."""
    winners = []
    shares = []
    for hypotheses in map(hypotheses_of, problem.batches):
        winners.append(own := hypotheses.costs(values).argmin(axis=1))
        shares.append(hypotheses.shares(values)[np.arange(len(own)), own])
    return np.concatenate(winners), np.concatenate(shares) > _NEGLIGIBLE_SHARE


def are_switched(problem: Problem) -> Mask:
    batches = problem.batches
    return np.repeat([hypotheses_of(b).has_switches for b in batches], [b.count for b in batches])


def keeping_connected(problem: Problem, winners: NDArray[np.intp], is_active: Mask) -> Assignment:
    """Also activates the factors that join what the others leave apart, or that cause no fill."""
    is_active = is_active.copy()
    if not is_active.all():
        parts = parts_of(problem, active_factors(problem, Assignment(is_active, winners)).batches)
        for batch, factors in _assigned(problem, Assignment(~is_active, winners)):
            own = parts[hypotheses_of(batch).components[0].members()]
            is_active[factors] = (own != own[0]).any(axis=0) | (len(own) == 1)
    return Assignment(is_active, winners)


def decided(problem: Problem, values: Floats) -> Problem:
    """The problem with the winners at `values` in place of its mixtures, less negligible ones."""
    if not any(map(is_mixture, problem.batches)):
        return problem
    winners, is_active = winners_at(problem, values)
    is_active |= are_switched(problem)
    return active_factors(problem, keeping_connected(problem, winners, is_active))
