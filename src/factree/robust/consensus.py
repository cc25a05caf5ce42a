"""Grows a set of factors that agree, outward from odometry.

A candidate is admitted when the fit so far predicts it within its uncertainty. Those with the
sharpest predictions go first, since a false one is least likely to match those by chance, and each
sharpens the predictions of the rest. A factor or cluster that later ones contradict is expelled.
So false closures seldom enter a factorisation, which stays as sparse as the clean graph's.

Stated noise is often far from the real scatter, so the gate follows the scatter that is observed.
"""

import functools
import math

import numpy as np

from factree.robust.candidates import Candidates
from factree.robust.estimate import Estimate
from factree.robust.evidence import SAFE_RISK, Evidence
from factree.runtime.arrays import Floats, Mask

# A gate is the largest score that is admitted. It begins a little above the observed scatter, and
# widens in steps toward the stated noise.
_FIRST_GATE = 1.5  # times the scatter
_LEAST_GATE = 1e-3  # exact data has no scatter
_WIDENING = 3.0
_SLIGHT_SCATTER = 2.0  # the widest gate; more scatter than this is for scale.py to find
# An inlier is expelled only well beyond the gate, so that borderline ones do not come and go.
_EXPULSION = 4.0  # times the gate
_HYSTERESIS = 1.5  # times the widest gate, if that is less
_MOST_EXPULSIONS = 3  # of one factor, which ensures an end
# One fit admits only the least risky candidates, since it sharpens the predictions of the rest.
_SHARE_ADMITTED = 0.4
_RISK_STEP = 0.7  # a doubling of the variance; after a leap, false clusters enter a sparse map
_RUN_CHANCE = 0.1  # generous, since a needless second consensus costs only time
# These bound the time that is spent on factors that contradict each other.
_MOST_CONTESTED = 200
_MOST_RETRIAL_FITS = 30
_LARGEST_CLUSTER_RETRIED = 100
_MOST_RIVAL_CLUSTERS = 30  # each false one causes fill
_MOST_FAILED_ALIGNMENTS = 3


def _first_fit(candidates: Candidates, seeds: Mask) -> Mask:
    """The trusted factors, odometry, the seeds, and the first factor on each other variable."""
    chosen = ~candidates.mask | candidates.odometry | seeds
    reached = candidates.problem.pinned()
    for batch, own in candidates.batches():
        for members in batch.members():
            reached[members[chosen[own]]] = True
    for batch, own in candidates.batches():
        for members in batch.members():
            waiting = np.flatnonzero(~reached[members])
            chosen[own][waiting[np.unique(members[waiting], return_index=True)[1]]] = True
            reached[members] = True
    return chosen


class _Consensus:
    def __init__(self, estimate: Estimate, seeds: Mask) -> None:
        self._estimate = estimate
        self._candidates = estimate.candidates
        self.evidence = Evidence(estimate)
        self.evidence.fit(_first_fit(self._candidates, seeds))
        self._first_scatter = self.evidence.scatter_outside()
        self._expulsions = np.zeros(len(self._candidates.mask), np.int8)
        self._risk_bound = 0.0  # on the risk of what is admitted
        self._unbent = estimate.values  # the values before the last admission

    def _scatter(self) -> float:
        return self.evidence.scatter() or self._first_scatter

    def _stated_gate(self) -> float:
        """1, or as much more as the noise seems to be understated."""
        return min(max(1.0, self._scatter()), _SLIGHT_SCATTER)

    def _gates(self, gate: float) -> Floats:
        """Each factor's gate. Only loop closures get a tighter one than their stated noise."""
        return np.where(self.evidence.is_closure, gate, max(gate, self._stated_gate()))

    def _expel(self, limits: Floats) -> bool:
        """Remove inliers beyond their limits, and return whether there were any.

        Only the worst go at once, since they make their true neighbours look bad too.
        """
        evidence = self.evidence
        own, slips = (np.where(s > limits, s, 0.0) for s in (evidence.scores, evidence.slips))
        excesses = np.where(
            evidence.in_fit, np.maximum(own, slips / evidence.cluster_sizes**0.5), 0
        )
        if excesses.max() == 0:
            return False
        expelled = excesses >= excesses.max() / 3
        self._expulsions += expelled
        self._estimate.values = self._unbent
        evidence.fit(evidence.in_fit & ~expelled)
        return True

    def _admit(self, gates: Floats) -> bool:
        """Add the least risky candidates within their gates, and return whether there were any."""
        evidence = self.evidence
        if not (waiting := evidence.matches(gates) & (self._expulsions < _MOST_EXPULSIONS)).any():
            return False
        risks, _ = evidence.risks(waiting)
        new = waiting & (np.where(self._expulsions > 0, evidence.log_variances, risks) <= SAFE_RISK)
        if (fresh := waiting & (self._expulsions == 0)).any():
            share = float(np.quantile(risks[fresh], _SHARE_ADMITTED))
            reach = max(self._risk_bound, risks[fresh].min()) + _RISK_STEP
            self._risk_bound = max(self._risk_bound, min(share, reach))
            new |= fresh & (risks <= min(share, self._risk_bound))
        # Two that contradicted each other were both expelled, and only the likelier may return.
        if len(contested := np.flatnonzero(waiting & ~fresh & ~new)):
            ranks = risks[contested] + 3 * evidence.scores[contested] / gates[contested]
            likeliest = contested[ranks.argsort(kind="stable")[:_MOST_CONTESTED]]
            new[evidence.independent(likeliest)] = True
        self._unbent = self._estimate.values
        evidence.fit(evidence.in_fit | new)
        return True

    def _settle(self, fixed_gate: float | None = None, fits: float = math.inf) -> float | None:
        """Expel and admit until neither is due. Returns the last gate; None if fits ran out."""
        while (fits := fits - 1) >= 0:
            widest = self._stated_gate()
            gate = fixed_gate or min(max(_FIRST_GATE * self._scatter(), _LEAST_GATE), widest)
            gates = self._gates(gate)
            limits = np.maximum(gates, np.minimum(_EXPULSION * gates, _HYSTERESIS * widest))
            if not self._expel(limits) and not self._admit(gates):
                return gate
        return None

    def _likeliest(self, rivals: Mask) -> Mask:
        """Those in the least risky clusters."""
        risks, labels = self.evidence.risks(rivals)
        ranked = labels[rivals][risks[rivals].argsort(kind="stable")]
        best = ranked[np.sort(np.unique(ranked, return_index=True)[1])[:_MOST_RIVAL_CLUSTERS]]
        return rivals & (np.isin(labels, best) | (labels < 0))

    def _try_without_weak_inliers(self, gate: float) -> bool:
        """Leave out the inliers that little else checks, and admit the candidates that then match.

        Such an inlier may be false, and have shut out true ones only because it came first. The
        new set stands if it has more checked clusters. Returns whether it does.
        """
        evidence = self.evidence
        values = self._estimate.values
        before = evidence.in_fit
        count = evidence.checked_clusters()
        weak = before & self._candidates.mask & (evidence.cluster_sizes <= _LARGEST_CLUSTER_RETRIED)
        weak &= evidence.is_weak | self._candidates.outvoted(before)
        if before.all() or not weak.any() or (weak == before).all():
            return False
        evidence.fit(before & ~weak)
        if (rivals := self._likeliest(evidence.matches(self._gates(gate)) & ~before)).any():
            self._unbent = self._estimate.values
            self._expulsions[:] = 0
            evidence.fit(before | rivals)
            if self._settle(gate, _MOST_RETRIAL_FITS) and evidence.checked_clusters() > count + 0.5:
                return True
        self._estimate.values = values
        evidence.fit(before)
        return False

    def grow(self) -> Mask:
        gate = self._settle()
        assert gate is not None
        while self._try_without_weak_inliers(gate):
            pass
        observed = self.evidence.far_beyond_the_fit(self._stated_gate())
        while (widest := min(observed, self._stated_gate())) > 1.1 * gate:
            np.minimum(self._expulsions, 1, out=self._expulsions)
            self._settle(gate := min(_WIDENING * gate, widest))
        return self.evidence.in_fit | self._candidates.are_met(self._estimate.values)


def _near_long_runs(is_outlier: Mask) -> Mask:
    """The surroundings of where more outliers follow each other than would at random."""
    is_near = np.zeros_like(is_outlier)
    share = is_outlier.mean()
    if 2 * share > 1:
        return ~is_near
    firsts, ends = np.flatnonzero(np.diff(is_outlier, prepend=False, append=False)).reshape(-1, 2).T
    is_long = len(is_outlier) * share ** (ends - firsts) < _RUN_CHANCE
    for first, end in zip(firsts[is_long], ends[is_long], strict=True):
        is_near[max(2 * first - end, 0) : 2 * end - first] = True
    return is_near


def _grow_from(estimate: Estimate, bridges: Mask, priors: Mask) -> Mask:
    """The inliers, from a first fit with the bridges and the priors, such as GNSS fixes.

    False priors can bend a stretch of the map for good, which shows as a run of outliers. Then a
    second consensus grows from the half of them that the start meets best, less those near runs.
    """
    candidates = estimate.candidates
    start = estimate.values
    sensors = [
        own.start + candidates.ranks[batch.members()[0]].argsort()
        for batch, own in candidates.batches()
        if len(batch.variables) == 1
    ]
    sensors = [own[priors[own]] for own in sensors if priors[own].any()]
    inliers = _Consensus(estimate, bridges | priors).grow()
    may_be_bent = [_near_long_runs(~inliers[factors]) for factors in sensors]
    if not any(map(np.any, may_be_bent)):
        return inliers
    squares = candidates.squares(start)
    seeds = bridges.copy()
    for factors, is_near_run in zip(sensors, may_be_bent, strict=True):
        is_close = squares[factors] <= np.median(squares[factors])
        is_safe = is_close & ~is_near_run
        seeds[factors] = is_safe if 2 * is_safe.sum() > is_close.sum() else is_close
    rival = estimate.try_rival(start, lambda own: _Consensus(own, seeds).grow())
    return inliers if rival is None else rival


def grow_consensus(estimate: Estimate) -> Mask:
    """The inliers. Between separate trajectories, a few other alignments are tried if need be."""
    inliers = _grow_from(estimate, estimate.bridges, estimate.candidates.are_priors)
    tried = estimate.bridges.copy()
    failures = 0
    while failures < _MOST_FAILED_ALIGNMENTS and estimate.reckoning:
        if (seed := estimate.reckoning.rival(inliers, tried)) is None:
            break
        grow = functools.partial(_grow_from, bridges=seed.bridges, priors=seed.priors)
        rival = estimate.try_rival(seed.values, grow)
        failures += rival is None
        inliers = inliers if rival is None else rival
    return inliers
