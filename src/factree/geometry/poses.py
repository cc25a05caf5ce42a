"""Which built-in types are poses, and where their rotations begin."""

from typing import Any

from factree.geometry.planar import SE2, SO2
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3, Sim3

RIGID_GROUPS = SO2, SE2, SO3, SE3

_TRANSLATION_SIZES: dict[Any, int] = {SE2: 2, SE3: 3, Sim3: 3}


def translation_size(manifold: type | None) -> int:
    """How many of a value's numbers, and of a step's, are a translation. They come first."""
    return _TRANSLATION_SIZES.get(manifold, 0)
