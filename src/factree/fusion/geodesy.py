"""Local frames on the WGS 84 ellipsoid. Geodetic coordinates are degrees, degrees and metres."""

from typing import NamedTuple

import numpy as np

from factree.fusion.extra import optional
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats, Mask

EARTH_RADIUS = 6.371e6


def is_geodetic(places: Floats) -> Mask:
    valid: Mask = (abs(places[..., 0]) <= 90) & (abs(places[..., 1]) <= 360)
    return valid


def cut_at_antimeridian(line: Floats) -> list[Floats]:
    """Rows begin with a longitude. Uncut, a map would draw each crossing right around the Earth."""
    pieces = np.split(line, np.flatnonzero(abs(np.diff(line[:, 0])) > 180) + 1)
    for k in range(len(pieces) - 1):
        last = pieces[k][-1]
        edge = np.copysign(180, last[0])
        step = pieces[k + 1][0] - last
        step[0] += 2 * edge
        crossing = last + step * ((edge - last[0]) / step[0] if step[0] else 0)
        pieces[k] = np.vstack([pieces[k], [edge, *crossing[1:]]])
        pieces[k + 1] = np.vstack([[-edge, *crossing[1:]], pieces[k + 1]])
    return pieces


class LocalFrame(NamedTuple):
    """East, north and up at a place."""

    latitude: float
    longitude: float
    altitude: float

    def from_geodetic(self, places: Floats) -> Floats:
        return np.stack(optional("pymap3d").geodetic2enu(*places.T, *self), axis=-1)

    def to_geodetic(self, positions: Floats) -> Floats:
        return np.stack(optional("pymap3d").enu2geodetic(*positions.T, *self), axis=-1)

    def in_earth(self) -> SE3:
        """Its pose in the Earth-centred, Earth-fixed frame."""
        maps = optional("pymap3d")
        axes = np.array(maps.enu2uvw(*np.eye(3), self.latitude, self.longitude))
        return SE3.from_parts(translation=maps.geodetic2ecef(*self), rotation=SO3.from_matrix(axes))
