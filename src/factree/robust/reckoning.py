"""Where rejection starts: from odometry, which false closures cannot have bent."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.between_factors import between_factors_of
from factree.core.loss import Cauchy
from factree.initialize.alignment import Alignment
from factree.initialize.frames import Frames
from factree.initialize.guesses import NO_ROOTS, apply_guesses, chains_of
from factree.nonlinear.components import Pieces
from factree.robust.candidates import Candidates
from factree.runtime.arrays import Floats, Mask
from factree.symbolic.forest import grow_forest


def on_anchors(candidates: Candidates, values: Floats, factors: Mask | None = None) -> Floats:
    """Each piece that the factors join, moved as a whole onto most of its anchors, such as fixes.

    In a frame of its own, it would miss the true anchors by as much as the false ones.
    """
    batches = [
        replace(batch, form=batch.form._replace(loss=Cauchy))
        if candidates.mask[own].any()
        else batch
        for batch, own in candidates.batches()
    ]
    problem = replace(candidates.problem, batches=batches)
    aligned = Alignment(Pieces(problem if factors is None else candidates.part(factors, problem)))
    found = aligned(values)
    return values if found is None else found


class Seed(NamedTuple):
    values: Floats
    bridges: Mask
    """Closures that join separate trajectories, and that the values meet."""
    priors: Mask
    """The factors on one variable that hold them in place."""


class Reckoning:
    """Each trajectory follows its odometry. Closures between trajectories then relate them."""

    def __init__(self, candidates: Candidates, guess: Floats) -> None:
        self._candidates = candidates
        self._values = values = guess.copy()
        odometry = candidates.part(candidates.odometry)
        self._placed = placed = odometry.pinned()
        for chain in chains_of(odometry, between_factors_of(odometry)):
            forest = grow_forest(chain.a, chain.b, chain.anchors(), NO_ROOTS)
            chain.follow(forest, values)
            placed[chain.a] = placed[chain.b] = True
        self._frames = Frames(candidates.problem, odometry.batches, values)

    def _prior_variables(self, priors: Mask) -> Iterator[tuple[slice, Mask, np.ndarray]]:
        for batch, own in self._candidates.batches():
            if priors[own].any():
                yield own, priors[own], batch.members()[0]

    def _seed(self, priors: Mask, priorities: Floats | None = None) -> Seed:
        candidates = self._candidates
        frames = self._frames
        bridges = np.zeros_like(priors)
        values = self._values.copy()
        placed = self._placed.copy()
        joining = None
        if len(frames.factors):
            is_anchored = candidates.problem.pinned()
            for _, rows, members in self._prior_variables(priors):
                is_anchored[members[rows]] = True
            is_trusted = ~candidates.mask[frames.factors]
            ranks = 4.0 * is_trusted + (0 if priorities is None else priorities)
            tree = frames.bridges(is_anchored, ranks)
            bridges[frames.factors[tree]] = True
            values = frames.aligned(tree, is_anchored)
            joining = priors | ~candidates.are_priors
            joining[frames.factors] = bridges[frames.factors] | is_trusted
        apply_guesses(candidates.problem, values, placed)  # landmarks move with their poses
        return Seed(on_anchors(candidates, values, joining), bridges, priors)

    def first(self) -> Seed:
        return self._seed(self._candidates.are_priors)

    def rival(self, inliers: Mask, tried: Mask) -> Seed | None:
        """For two maps between which most closures were rejected: from the best of those.

        Each map may have a prior in its own frame, so only one map keeps its priors.
        """
        frames = self._frames
        if not len(frames.factors):
            return None
        is_kept = inliers[frames.factors]
        rejected = np.bincount(frames.pairs, ~is_kept)
        is_doubted = rejected > np.maximum(np.bincount(frames.pairs, is_kept), 1)
        is_open = is_doubted[frames.pairs] & ~is_kept & ~tried[frames.factors]
        if not is_open.any():
            return None
        priorities = is_kept.astype(np.float64)
        priorities[best := np.where(is_open, frames.support, -1).argmax()] = 2
        tried[frames.factors[best]] = True
        priors = self._candidates.are_priors.copy()
        votes = np.zeros(len(frames.maps))
        votes[frames.maps[self._candidates.problem.pinned()]] = np.inf
        for _, rows, members in self._prior_variables(priors):
            np.add.at(votes, frames.maps[members[rows]], 1)
        for own, _, members in self._prior_variables(priors):
            is_elsewhere = votes[frames.maps[members]] < np.inf
            is_elsewhere &= frames.maps[members] != votes.argmax()
            priors[own] &= ~(is_elsewhere & self._placed[members] & self._candidates.mask[own])
        return self._seed(priors, priorities)
