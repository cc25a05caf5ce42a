"""Points from the rays that see them.

`points` gives the index of each ray's point. Directions have unit length, or are NaN to be ignored.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats

_LEAST_SPREAD = 1e-8  # about the square of the angle between a point's rays


def meeting_points(points: NDArray[Any], count: int, origins: Floats, directions: Floats) -> Floats:
    """For each of `count` points, the position with the least squared distance to its rays.

    It is NaN where there are under two rays, or they are parallel, or they meet behind an origin.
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
    positions = np.full((count, 3), np.nan)
    positions[meets] = np.linalg.solve(normals[meets], sides[meets])[..., 0]
    depths = ((positions[points] - origins) * directions).sum(axis=1)
    positions[points[~(depths > 1e-9 * abs(origins).max(initial=0))]] = np.nan
    return positions


def intersect_rays(
    points: NDArray[Any], count: int, origins: Floats, directions: Floats, distances: Floats
) -> Floats:
    """`meeting_points`, but a point whose rays do not meet goes along the first of them.

    It goes as far as `distances` says, or where that is NaN to the others' median depth.
    """
    positions = meeting_points(points, count, origins, directions)
    depths = ((positions[points] - origins) * directions).sum(axis=1)
    typical = np.nanmedian(depths) if np.isfinite(depths).any() else 1.0
    rays = np.flatnonzero(np.isfinite(directions).all(axis=1) & np.isnan(depths))
    rays = rays[np.unique(points[rays], return_index=True)[1]]
    depths = np.nan_to_num(distances[rays], nan=typical)
    positions[points[rays]] = origins[rays] + depths[:, np.newaxis] * directions[rays]
    return positions
