"""Finds the kept loop closures that decide the map, though nothing else corroborates them."""

import math

import numpy as np

from factree.linear.columns import COLUMNS
from factree.robust.clusters import Clusters
from factree.robust.estimate import Estimate
from factree.robust.simulation import UNCHECKED
from factree.runtime.arrays import Floats, Mask

# In limits. A corroborated closure is met within about one by the map without it.
SLIGHT_MISS = 2.0
FAR_MISS = 4.0


def misses(estimate: Estimate, inliers: Mask) -> Floats:
    """Each kept closure's whitened square in the map without it, over its limit.

    It is infinite if that map says nothing of the closure, and may be 0 if it is under slight.
    """
    candidates = estimate.candidates
    found = np.zeros(len(inliers))
    if not (estimate.is_trajectory and (closures := inliers & candidates.is_closure).any()):
        return found
    distances, log_variances = estimate.leave_one_out(inliers)
    limits = candidates.limits() * estimate.scale
    is_bridge = closures & (log_variances < math.log(UNCHECKED))
    # With a residual r of covariance C, the miss is inverse(C) r. No eigenvalue of C is over 1, so
    # the miss's square is at most the distance over det(C).
    may_miss = distances > SLIGHT_MISS * limits * np.exp(log_variances * candidates.sizes)
    if len(factors := np.flatnonzero(closures & may_miss & ~is_bridge)):
        samples = estimate.simulation.samples(factors)
        residuals = samples[..., :1]
        noise = samples[..., 1:]
        covariances = noise @ noise.swapaxes(-1, -2) / (COLUMNS - 1) + UNCHECKED * np.eye(
            samples.shape[1]
        )
        squares = np.square(np.linalg.solve(covariances, residuals)).sum(axis=(1, 2))
        found[factors] = squares / limits[factors]
    found[is_bridge] = np.inf
    return found


def uncorroborated(estimate: Estimate, inliers: Mask) -> Mask:
    """Closures that were kept only because the map without them is too vague to contradict them.

    One that has neighbours must be missed by far, since among thousands some are by chance.
    """
    ratios = misses(estimate, inliers)
    if not (missed := ratios > SLIGHT_MISS).any():
        return missed
    _, cluster_sizes = Clusters(estimate.candidates).among(inliers)
    found: Mask = (ratios > FAR_MISS) | (missed & (cluster_sizes == 1))
    return found
