"""What one fit says of every candidate: its distance, and how sharply it is predicted."""

import math

import numpy as np
from numpy.typing import NDArray

from factree.linear.columns import COLUMNS
from factree.robust.clusters import Clusters
from factree.robust.estimate import Estimate
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Indices, Mask

# The risk of admitting a candidate is the logarithm of its prediction's variance, in units of its
# own noise, less that of the count of closures in its cluster.
SAFE_RISK = 2.3  # ten times the noise; a false factor hardly meets so sharp a prediction
_BLIND_RISK = 12.0  # all vaguer predictions are equally worthless, so support ranks them
MOST_SUPPORT = 30  # a larger cluster is no likelier to be true

_WEAK_CHECK = -3.0  # the logarithm of the share of a factor's error that would show in the fit
_FEWEST_FOR_SCATTER = 5
CROWD = 20  # so many lone matches, with as many near misses, are there by chance
_OTHER_SENSOR = 0.05  # the share of the fit at which noisier closures are a population of their own
_SAME_ERRORS = 0.85  # the canonical correlation at which two residuals test the same thing


class Evidence:
    """Scores are squared distances, in units of the limit that the estimated noise gives."""

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        self._candidates = estimate.candidates
        self._simulation, self._clusters = estimate.simulation, Clusters(self._candidates)
        self._limits = self._candidates.limits() * estimate.scale
        self._typical = self._candidates.limits(0.7) * estimate.scale
        self.is_closure = self._candidates.is_closure

    def fit(self, chosen: Mask) -> None:
        estimate = self._estimate
        self.in_fit = chosen
        self._distances, self.log_variances = estimate.leave_one_out(chosen)
        slips, self.cluster_sizes = self._clusters.test_slips(
            self._simulation, estimate.values, chosen
        )
        self.scores = self._distances / self._limits
        self.slips = slips.distances / self._limits
        self.is_weak = (
            np.where(self.cluster_sizes > 1, slips.log_variances, self.log_variances) < _WEAK_CHECK
        )
        """Whether the rest of the fit would hardly notice an error of a factor or its cluster."""
        self._is_checked = chosen & (self._distances > UNCHECKED)

    def _populations(self) -> list[Mask]:
        """The checked closures, and the other checked candidates. Either can move the map."""
        both = self._is_checked & self.is_closure, self._is_checked & ~self.is_closure
        return [own for own in both if own.sum() >= _FEWEST_FOR_SCATTER]

    def scatter(self) -> float | None:
        """The real variance over the stated one, by the smaller residuals in the fit."""
        ratios = (self._distances[own] / self._typical[own] for own in self._populations())
        return max((float(np.quantile(own, 0.3)) for own in ratios), default=None)

    def scatter_outside(self) -> float:
        """By the best tenth of the candidates outside the fit, which are likely to be true."""
        outside = ~self.in_fit & (self._distances > UNCHECKED)
        limits = self._candidates.limits(0.8) * self._estimate.scale
        ratios = self._distances[outside] / limits[outside]
        return float(np.quantile(ratios, 0.1)) if len(ratios) else 1.0

    def far_beyond_the_fit(self, stated_gate: float) -> float:
        """A score that no true closure should reach, going by those in the fit.

        There is none if many lie between it and the stated gate, as another sensor's would.
        """
        populations = (self.scores[own] for own in self._populations())
        reaches = (float(np.quantile(own, 0.99)) * (8 + 2000 / len(own)) for own in populations)
        far = max(reaches, default=math.inf)
        between = self.is_closure & (far < self.scores) & (self.scores < stated_gate)
        between &= self.log_variances < SAFE_RISK
        return far if between.sum() < _OTHER_SENSOR * self._is_checked.sum() else math.inf

    def checked_clusters(self) -> float:
        """The count of clusters and lone factors in the fit whose errors would show."""
        return float((1 / self.cluster_sizes[self.in_fit & ~self.is_weak]).sum())

    def matches(self, gates: Floats) -> Mask:
        """Those outside the fit and within the gate, less any crowd that is there by chance.

        Lone closures are taken in the order of their predictions' variance. The crowd begins where
        as many of them just miss the gate as meet it, as they would if they were spread at random.
        """
        near = ~self.in_fit & (self.scores < 2 * gates)
        is_lone = self.is_closure & (self._clusters.among(self.in_fit | near)[1] <= 2)
        order = np.flatnonzero(near & is_lone & (self.log_variances > SAFE_RISK))
        order = order[self.log_variances[order].argsort(kind="stable")]
        found: Mask = near & (self.scores < gates)
        excess = np.append(0, np.where(found[order], 1, -1).cumsum())
        if len(falls := np.flatnonzero(np.maximum.accumulate(excess) - excess >= CROWD / 2)):
            crowd = order[excess[: falls[0]].argmax() :]
            found[crowd] &= found[crowd].sum() < CROWD
        return found

    def risks(self, waiting: Mask) -> tuple[Floats, Indices]:
        """Of admitting each factor, and its cluster if all that are waiting were admitted."""
        labels, support = self._clusters.among(self.in_fit | waiting)
        blindness = np.minimum(self.log_variances, _BLIND_RISK)
        return blindness - np.log(np.minimum(support, MOST_SUPPORT)), labels

    def independent(self, factors: NDArray[np.intp]) -> NDArray[np.intp]:
        """In order, those whose residual is not decided by the same errors as an earlier one's."""
        samples = self._simulation.samples(factors)
        _, lengths, axes = np.linalg.svd(samples[..., 1:], full_matrices=False)
        axes *= lengths[..., np.newaxis] > math.sqrt(COLUMNS)  # the rest is below its own noise
        chosen = [0]
        for place in range(1, len(factors)):
            overlaps = np.linalg.norm(axes[chosen] @ axes[place].T, 2, axis=(1, 2))
            if overlaps.max() < _SAME_ERRORS:
                chosen.append(place)
        return factors[chosen]
