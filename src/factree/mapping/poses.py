"""Takes a user's poses in any of their forms."""

from typing import Any

from factree.errors import FactreeError
from factree.geometry.manifold import Manifold
from factree.geometry.spatial import SE3
from factree.io.trajectory import Trajectory, in_space


def as_poses(given: Any, name: str) -> SE3:
    """From a trajectory, group values or 4 x 4 matrices. Scales are left out."""
    if isinstance(given, Trajectory):
        given = given.poses
    first = given[0] if isinstance(given, list | tuple) and given else given
    try:
        return in_space(given if isinstance(first, Manifold) else SE3.from_matrix(given))
    except FactreeError as error:
        raise type(error)(f"In `{name}`, which takes poses or their matrices: {error}") from None
