"""The uncertainty of a pose as other libraries state it."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.planar import SE2
from factree.geometry.spatial import SE3

Convention: TypeAlias = Literal[
    "factree", "ros", "gtsam", "g2o-vertex", "g2o-edge", "ceres-parameter", "ceres-edge"
]


class _Tangent(NamedTuple):
    on_world_axes: tuple[type, ...] = ()  # for these types; otherwise on the body's
    rotation_scale: float = 1.0  # in space: a quaternion holds half the angle
    rotation_is_first: bool = False  # in space


_TANGENTS = {
    "factree": _Tangent(),
    "ros": _Tangent(on_world_axes=(SE2, SE3)),
    "gtsam": _Tangent(rotation_is_first=True),
    "g2o-vertex": _Tangent(on_world_axes=(SE2,), rotation_scale=0.5),
    "g2o-edge": _Tangent(rotation_scale=0.5),
    "ceres-parameter": _Tangent(on_world_axes=(SE2, SE3), rotation_scale=0.5),
    # Its error is the measured rotation less the estimated one, so the sign is reversed.
    "ceres-edge": _Tangent(on_world_axes=(SE2, SE3), rotation_scale=-1.0),
}


def _from_ours(pose: SE2 | SE3, convention: str) -> NDArray[Any]:
    """The matrices that take a step of `retract` to the same step in a convention."""
    if convention not in _TANGENTS:
        names = ", ".join(_TANGENTS)
        raise InvalidValueError(f"A convention is one of {names}, not {convention!r}.")
    tangent = _TANGENTS[convention]
    size = pose.point_size
    axes = pose.rotation.to_matrix() if isinstance(pose, tangent.on_world_axes) else np.eye(size)
    change = np.zeros((*pose.shape, pose.dim, pose.dim))
    change[..., :size, :size] = axes
    change[..., size:, size:] = 1 if size == 2 else tangent.rotation_scale * axes
    return np.roll(change, 3, axis=-2) if tangent.rotation_is_first else change


def _converted(
    matrix: ArrayLike, pose: SE2 | SE3, source: str, target: str, is_information: bool
) -> NDArray[np.float64]:
    if not isinstance(pose, SE2 | SE3):
        raise VariableTypeError(f"pose must be an ft.SE2 or ft.SE3, not {pose!r:.60}.")
    numbers = checks.shaped(matrix, (pose.dim, pose.dim), f"The matrix of an {type(pose).__name__}")
    checks.require(np.isfinite(numbers), "The matrix", "is NaN or infinite")
    try:
        np.broadcast_shapes(numbers.shape[:-2], pose.shape)
    except ValueError:
        raise ShapeError(
            f"The matrices have batch shape {numbers.shape[:-2]}, and the poses {pose.shape}."
        ) from None
    old = _from_ours(pose, source)
    new = _from_ours(pose, target)
    change = (
        (old @ np.linalg.inv(new)).swapaxes(-1, -2) if is_information else new @ np.linalg.inv(old)
    )
    result = change @ numbers @ change.swapaxes(-1, -2)
    return np.asarray((result + result.swapaxes(-1, -2)) / 2)


def convert_covariance(
    covariance: ArrayLike,
    pose: SE2 | SE3,
    *,
    source: Convention = "factree",
    target: Convention = "factree",
) -> NDArray[np.float64]:
    """Restate covariances of shape (..., dim, dim) in another library's convention.

    `pose` is what they are the uncertainty of: the estimate, or the measurement of an edge.
    """
    return _converted(covariance, pose, source, target, is_information=False)


def convert_information(
    information: ArrayLike,
    pose: SE2 | SE3,
    *,
    source: Convention = "factree",
    target: Convention = "factree",
) -> NDArray[np.float64]:
    """`convert_covariance` for information matrices, which may be singular."""
    return _converted(information, pose, source, target, is_information=True)
