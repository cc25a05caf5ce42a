"""A local search on the truncated cost, for maps with so few closures that a false one can fit.

Such a closure bends the map, and the true ones that it shuts out cost more than it saves. A move
leaves out uncorroborated closures, or forces in one that they shut out. The others are then
admitted and expelled one at a time, and the move stands if the cost has fallen.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from factree.robust.corroboration import FAR_MISS, SLIGHT_MISS, misses
from factree.robust.estimate import Estimate
from factree.runtime.arrays import Floats, Mask

_MOST_WORK = 1_000_000  # the factors in all fits together
_MOST_RIVALS_EACH = 5  # among more, some false ones would lower the cost by chance
_DOUBTFUL_RATIO = 0.5  # of the limit; in a vague map, linearised distances err by as much
_HOPELESS_RATIO = 10.0  # of the limit, which no error of linearisation explains
_LEAST_GAIN = 1.0  # fits are stopped early, so their costs differ by less for no reason


class _Move(NamedTuple):
    chosen: Mask
    settled: list[int]  # closures that stay in or out, whatever the fit says
    start: Floats


def _toggling(chosen: Mask, closure: int, start: Floats) -> _Move:
    chosen = chosen.copy()
    chosen[closure] = not chosen[closure]
    return _Move(chosen, [closure], start)


class _Search:
    def __init__(self, estimate: Estimate, inliers: Mask) -> None:
        self._estimate = estimate
        self._candidates = estimate.candidates
        self._limits = self._candidates.limits() * estimate.scale
        self._fits_left = min(_MOST_WORK // len(self._limits), estimate.most_exchange_fits)
        # Where noise is overstated, closures were rejected by a tighter limit than this one.
        closures = self._candidates.is_closure
        ratios = estimate.leave_one_out(inliers).distances / self._limits
        worst_kept = ratios.max(where=closures & inliers, initial=0)
        self._closures = closures & ~((worst_kept < ratios) & (ratios < 1))

    def _cost(self, chosen: Mask) -> float:
        self._estimate.leave_one_out(chosen)
        return 2 * self._estimate.cost + float(self._limits[~chosen].sum())

    def _ratios(self, chosen: Mask) -> Floats:
        return self._estimate.leave_one_out(chosen).distances / self._limits

    def _moves(self, inliers: Mask) -> Iterator[_Move]:
        """The likeliest first. There are none if every closure is corroborated."""
        missed = misses(self._estimate, inliers)
        if not (unchecked := missed > FAR_MISS).any():
            return
        ratios = self._ratios(inliers)
        bent = self._estimate.values
        rivals = self._closures & ~inliers & (self._ratios(inliers & ~unchecked) < 1)
        if rivals.sum() > (most_rivals := _MOST_RIVALS_EACH * unchecked.sum()):
            return
        toggled = self._closures & inliers & (ratios > _DOUBTFUL_RATIO)
        if rivals.any():
            yield _Move(inliers & ~unchecked, [], bent)
            toggled |= unchecked | rivals
        elif toggled.any():
            # An unchecked one may itself cost more than its limit, since its distance was sampled.
            # Leaving out another gains only if that admits one, which leaving all out would show.
            freed = self._ratios(inliers & ~unchecked & ~toggled)
            toggled &= unchecked | (self._closures & ~inliers & (freed < _HOPELESS_RATIO)).any()
        ranked = np.argsort(ratios, kind="stable")
        worst_kept_first = ranked[(toggled & inliers)[ranked]][::-1]
        for closure in (*worst_kept_first, *ranked[(toggled & ~inliers)[ranked]]):
            yield _toggling(inliers, closure, bent)
        # Several false closures may bend the map together, so that none of them yields alone.
        self._estimate.values = bent
        checked = inliers & (missed <= SLIGHT_MISS)
        ratios = self._ratios(checked)
        unbent = self._estimate.values
        rivals = np.flatnonzero(self._closures & ~inliers & (ratios < 1 / _DOUBTFUL_RATIO))
        if len(rivals) <= most_rivals:
            for closure in rivals[ratios[rivals].argsort(kind="stable")]:
                yield _toggling(checked, closure, unbent)

    def _completed(self, move: _Move) -> Mask:
        chosen = move.chosen
        is_open = self._closures.copy()
        is_open[move.settled] = False
        while self._fits_left > 0:
            self._fits_left -= 1
            distances, log_variances = self._estimate.leave_one_out(chosen)
            ratios = distances / self._limits
            if (misfits := is_open & chosen & (ratios > 1)).any():
                worst = np.where(misfits, ratios, 0).argmax()
                chosen[worst] = is_open[worst] = False
            elif (matches := is_open & ~chosen & (ratios < 1)).any():
                # Twice the negative logarithm of the density that the fit gives each measurement.
                surprise = distances / self._estimate.scale + self._candidates.sizes * log_variances
                chosen[np.where(matches, surprise, np.inf).argmin()] = True
            else:
                break
        return chosen

    def improvement(self, inliers: Mask) -> Mask | None:
        """The first choice found that costs less. The values are then its own, or as they were."""
        estimate = self._estimate
        cost = self._cost(inliers)
        values = estimate.values
        for move in self._moves(inliers):
            estimate.values = move.start
            if self._fits_left <= 0:
                break
            if self._cost(chosen := self._completed(move)) < cost - _LEAST_GAIN:
                return chosen
        estimate.values = values
        return None


def exchange_closures(estimate: Estimate, inliers: Mask) -> Mask:
    """Which factors to keep, starting from those kept so far."""
    if estimate.is_trajectory and not inliers[estimate.candidates.is_closure].all():
        search = _Search(estimate, inliers)
        while (better := search.improvement(inliers)) is not None:
            inliers = better
    return inliers
