"""Realizing, reversing, recovering (Latif, Cadena and Neira, 2013): chi-square tests on clusters
of loop closures, first each with odometry alone, then together."""

import numpy as np

from factree.errors import InvalidValueError
from factree.robust.candidates import chi_square_limit
from factree.robust.clusters import Clusters
from factree.robust.estimate import Estimate
from factree.runtime.arrays import Floats, Mask

_REACH = 10
_CHANCE = 0.05


class _Tests:
    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        self._candidates = estimate.candidates
        clusters = Clusters(self._candidates, _REACH)
        if not clusters.is_closure.any():
            raise InvalidValueError(
                "rrr tests loop closures between poses, and none is in doubt. Use robust=True."
            )
        self._base, self._limits = ~clusters.is_closure, self._candidates.limits(_CHANCE)
        self.labels, sizes = clusters.among(clusters.is_closure)
        self.clustered = sizes > 1
        estimate.fit(self._base)
        self._start = estimate.values
        self._base_cost = estimate.cost

    def _fit(self, closures: Mask) -> tuple[Floats, bool]:
        """The whitened squares, and whether the graph as a whole passes."""
        estimate = self._estimate
        estimate.values = self._start
        estimate.fit(self._base | closures)
        limit = chi_square_limit(max(int(self._candidates.sizes[closures].sum()), 1), _CHANCE)
        passes = 2 * (estimate.cost - self._base_cost) < limit * estimate.scale
        return estimate.squares(), bool(passes)

    def _whole_clusters(self, closures: Mask) -> Mask:
        return np.isin(self.labels, self.labels[closures])

    def alone(self, cluster: Mask) -> Mask:
        """The members that agree with odometry and with each other, if they are most of it."""
        members = cluster
        while 2 * members.sum() > cluster.sum():
            squares, passes = self._fit(members)
            if passes:
                return members & (squares < self._limits)
            members = members & (squares < squares[members].max() / 2)
        return np.zeros_like(cluster)

    def promising(self, clusters: Mask) -> Mask:
        """Those with a member that fits when all of them pull at once."""
        squares, _ = self._fit(clusters)
        return clusters & self._whole_clusters(clusters & (squares < self._limits))

    def together(self, good: Mask, candidates: Mask) -> Mask:
        """The candidates that are left when the worst clusters have gone until the rest agree."""
        while candidates.any():
            squares, passes = self._fit(good | candidates)
            labels = self.labels[candidates]
            sizes = self._candidates.sizes[candidates]
            own = squares[candidates]
            if passes and own.sum() < chi_square_limit(int(sizes.sum()), _CHANCE):
                self._start = self._estimate.values
                break
            freedoms = np.maximum(np.bincount(labels, sizes), 1).astype(np.intp)
            faults = (np.bincount(labels, own) / chi_square_limit(freedoms, _CHANCE))[labels]
            candidates = candidates.copy()
            candidates[candidates] = faults < faults.max() / 2
        return candidates

    def fitting(self, good: Mask) -> Mask:
        """Lone closures have no cluster to be tested with, so the agreed map decides on them."""
        while True:
            squares, _ = self._fit(good)
            if not (new := ~good & ~self._base & ~self.clustered & (squares < self._limits)).any():
                return self._base | good
            good = good | new
            self._start = self._estimate.values


def check_clusters(estimate: Estimate) -> Mask:
    """Which factors to keep."""
    tests = _Tests(estimate)
    sound, good, refused = np.zeros((3, len(tests.labels)), np.bool_)
    for label in np.unique(tests.labels[tests.clustered]):
        sound |= tests.alone(tests.labels == label)
    while (candidates := tests.promising(sound & ~good & ~refused)).any():
        agreed = tests.together(good, candidates)
        good |= agreed
        refused = (refused & ~agreed.any()) | (candidates & ~agreed)
    return tests.fitting(good)
