"""A user's point cloud, which a report draws under the map."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factree.errors import ShapeError
from factree.geometry import checks
from factree.plot.layers import Layer
from factree.plot.style import GREY
from factree.runtime.arrays import Floats

_MOST_DRAWN = 200_000  # which take 5 MB of the page


class Cloud(NamedTuple):
    xyz: Floats
    """The points that are drawn."""
    total: int

    @classmethod
    def of(cls, points: ArrayLike) -> "Cloud":
        xyz = checks.as_array(points, "The cloud")
        if xyz.ndim < 2 or xyz.shape[-1] not in (2, 3):
            raise ShapeError(f"The cloud must have shape (..., 2) or (..., 3), not {xyz.shape}.")
        xyz = xyz.reshape(-1, xyz.shape[-1])
        rows = np.flatnonzero(np.isfinite(xyz).all(axis=1))
        # In random order, so that the part that is drawn while the map moves is spread evenly.
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _MOST_DRAWN), replace=False)
        return cls(np.pad(xyz[rows], [(0, 0), (0, 3 - xyz.shape[1])]), len(xyz))

    def layer(self) -> Layer:
        """Its pairs are rows of `xyz`, and no variables."""
        count = len(self.xyz)
        label = f"cloud ({count:,}{f' of {self.total:,}' * (count < self.total)})"
        return Layer("cloud", label, GREY, np.arange(count)[:, np.newaxis].repeat(2, axis=1))
