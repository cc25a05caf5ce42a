"""Points from the rays that see them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats

_LEAST_SPREAD = 1e-8  # about the square of the angle between a point's rays


def intersect_rays(
    points: NDArray[Any], count: int, origins: Floats, directions: Floats, distances: Floats
) -> Floats:
    """For each of `count` points, the place with the least squared distance to its rays.

    `points` says whose each ray is. Directions have unit length, or are NaN to be left out.
    Where the rays are parallel, or meet behind an origin, the point goes along its first: as far
    as `distances` says, unless that is NaN. A point with no ray is NaN.
    """
    usable = np.isfinite(directions).all(axis=1)
    points = points[usable]
    origins = origins[usable]
    directions = directions[usable]

    def total(terms: Floats) -> Floats:
        sums = np.zeros((count, *terms.shape[1:]))
        np.add.at(sums, points, terms)
        return sums

    across = np.eye(3) - directions[:, :, np.newaxis] * directions[:, np.newaxis]
    normals = total(across)
    sides = total(across @ origins[..., np.newaxis])
    meets = np.linalg.det(normals) > _LEAST_SPREAD * np.bincount(points, minlength=count) ** 3.0
    places = np.full((count, 3), np.nan)
    places[meets] = np.linalg.solve(normals[meets], sides[meets])[..., 0]
    reaches = ((places[points] - origins) * directions).sum(axis=1)
    meets[points[~(reaches > 1e-9 * abs(origins).max(initial=0))]] = False

    typical = np.median(reaches[meets[points]]) if meets.any() else 1.0
    owners, firsts = np.unique(points, return_index=True)
    owners, firsts = owners[~meets[owners]], firsts[~meets[owners]]
    reaches = np.nan_to_num(distances[usable][firsts], nan=typical)
    places[owners] = origins[firsts] + reaches[:, np.newaxis] * directions[firsts]
    return places
