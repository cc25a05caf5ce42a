"""Numbers a problem's factors in one sequence, and says which of them may be false."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import between_factors_of
from factree.core.group import Handle
from factree.core.hypotheses import (
    Assignment,
    active_factors,
    certain_batches,
    factor_slices,
    hypotheses_of,
    switch_priors,
)
from factree.core.odometry import steps_of, trajectory_ranks
from factree.core.problem import Batch, Problem
from factree.factors.uncertain import is_uncertain
from factree.runtime.arrays import Floats, Mask

SIGNIFICANCE = 1e-4
"""The chance that a true factor, with the noise that it states, is rejected."""
_PRUNING_DISTANCE = 0.075  # in metres: the default of Open3D's C++ solver
_PRUNING_SHARE = 0.075  # of the points' distance, for scans of small objects
_STRAY_SHARE = 0.1  # of the steps; a second odometer, even one with gaps, measures more


def chi_square_limit(freedom: NDArray[np.intp] | int, chance: float = SIGNIFICANCE) -> Floats:
    """What a chi-square variable exceeds with that chance."""
    from scipy.special import chdtri

    return np.asarray(chdtri(freedom, chance), np.float64)


def _plain(batch: Batch) -> Batch:
    """Without its loss, switch or null hypothesis, which would hide that a factor is false."""
    plain = hypotheses_of(batch).only() or batch
    if plain.form.loss is None:
        return plain
    return replace(plain, form=plain.form._replace(loss=None))


def _judged_batches(whole: Problem) -> list[Batch]:
    """The plain batches. With uncertain edges, their noise is lowered together if need be.

    Those may state only a count of correspondences, or the identity. No factor within its stated
    sigma is rejected, so that must not reach past the distance at which Open3D prunes.
    """
    plain = [_plain(batch) for batch in whole.batches]
    edges = [own for own, batch in zip(plain, whole.batches, strict=True) if is_uncertain(batch)]
    if not edges:
        return plain
    weights = np.concatenate([own.information().diagonal(0, 1, 2) for own in edges]).mean(axis=0)
    # A point weighs 1 in translation, and in rotation as the square of its distance.
    square = min(weights[0] * _PRUNING_DISTANCE**2, weights[3:].mean() * _PRUNING_SHARE**2)
    if not 0 < square < (size := edges[0].form.residual.size):
        return plain
    gain = np.sqrt(size / square)
    return [replace(b, columns=replace(b.columns, noise=gain * b.columns.noise)) for b in plain]


def _stray_steps(candidates: "Candidates") -> Iterator[NDArray[np.intp]]:
    """Relative poses that repeat steps of a far commoner kind of factor, so are no odometry."""
    kinds = []
    for link in between_factors_of(candidates.problem):
        own = candidates.slices[link.batch_index]
        rows = np.flatnonzero(candidates.odometry[own])
        ranks = candidates.ranks[link.a[rows]], candidates.ranks[link.b[rows]]
        kinds.append((rows + own.start, np.minimum(*ranks)))
    for (factors, starts), (_, commoner) in itertools.permutations(kinds, 2):
        if len(starts) < _STRAY_SHARE * len(commoner):
            yield factors[np.isin(starts, commoner)]


class Candidates:
    """Masks and other arrays here have an entry for each factor, batch after batch."""

    def __init__(self, whole: Problem, trusted: Sequence[Handle] | None) -> None:
        self.whole = whole
        self.problem = replace(whole, batches=_judged_batches(whole))
        counts = [batch.count for batch in whole.batches]
        self.slices = factor_slices(whole)
        self.ranks = trajectory_ranks(whole)
        self.are_priors = np.array(
            [len(b.variables) == 1 for b in self.problem.batches], np.bool_
        ).repeat(counts)
        self._sizes = np.array([b.form.residual.size for b in self.problem.batches], np.intp)
        self._counts = np.array(counts, np.intp)
        self.sizes = self._sizes.repeat(self._counts)
        self.weights = np.ones(len(self.sizes))
        """On the information of the plain factors."""
        self.odometry = np.zeros(len(self.sizes), np.bool_)
        """One factor of each kind between successive variables."""
        self.mask = np.ones(len(self.sizes), np.bool_)
        """Which factors are candidates for rejection. The others are trusted."""
        plain = certain_batches(self.problem)
        priors = switch_priors(whole)
        for (batch, own), original in zip(self.batches(), whole.batches, strict=True):
            is_step, starts = steps_of(batch, self.ranks)
            steps = np.flatnonzero(is_step)
            _, firsts, repeats = np.unique(starts[steps], return_index=True, return_counts=True)
            self.odometry[own][steps[firsts]] = True
            if trusted is None and not is_uncertain(original):
                # Of two claims about one step, either may be a false closure.
                self.mask[own][steps[firsts[repeats == 1]]] = False
            for handle in trusted or ():
                if handle.group is original.group:
                    self.mask[own] &= ~np.isin(original.rows_in_group, handle.rows)
            if original in priors or batch not in plain or not batch.form.residual.has_function:
                self.mask[own] = False
        for factors in _stray_steps(self):
            self.odometry[factors] = False
            self.mask[factors] |= trusted is None
        self.is_closure = np.zeros(len(self.sizes), np.bool_)
        """A candidate relative pose between variables that do not follow each other."""
        for link in between_factors_of(self.problem):
            own = self.slices[link.batch_index]
            gaps = abs(self.ranks[link.a] - self.ranks[link.b])
            self.is_closure[own] = self.mask[own] & (gaps > 1)

    def reweight(self, weights: Floats) -> None:
        batches = [
            batch
            if np.array_equal(weights[own], self.weights[own])
            else replace(batch, weights=weights[own, np.newaxis].copy())
            for batch, own in self.batches()
        ]
        self.problem = replace(self.problem, batches=batches)
        self.weights = weights

    def batches(self) -> Iterator[tuple[Batch, slice]]:
        """Each plain batch, and where its factors are."""
        return zip(self.problem.batches, self.slices, strict=True)

    def limits(self, chance: float = SIGNIFICANCE) -> Floats:
        """The whitened square that each factor exceeds with that chance, if it is true."""
        return chi_square_limit(self._sizes, chance).repeat(self._counts)

    def squares(self, values: Floats) -> Floats:
        """Each factor's whitened square, infinite where it has none."""
        costs = np.concatenate([b.evaluate(values, "cost")[:, 0] for b in self.problem.batches])
        return np.where(np.isnan(costs), np.inf, 2 * costs)

    def stated_squares(self, values: Floats) -> Floats:
        """The same by the noise that each factor states, whatever its weight."""
        return self.squares(values) / self.weights

    def are_met(self, values: Floats) -> Mask:
        """Which factors are within their stated sigma. No such factor is ever rejected."""
        return self.stated_squares(values) < self.sizes

    def outvoted(self, inliers: Mask, *, by_all: bool = False) -> Mask:
        """The factors on a variable with only candidates, most or all of which are outliers."""
        votes = np.zeros(len(self.ranks))
        outvoted = np.zeros(len(inliers), np.bool_)
        weights = np.where(
            self.mask & ~self.odometry, np.where(inliers, np.inf if by_all else 1.0, -1.0), np.inf
        )
        for batch, own in self.batches():
            for members in batch.members():
                votes += np.bincount(members, weights[own], len(votes))
        for batch, own in self.batches():
            outvoted[own] = (votes[batch.members()] < 0).any(axis=0)
        return outvoted

    def part(self, weights: Floats | Mask, of: Problem | None = None) -> Problem:
        """The plain factors, or those of a problem like `whole`, that have any weight."""
        return active_factors(of or self.problem, Assignment(weights))
