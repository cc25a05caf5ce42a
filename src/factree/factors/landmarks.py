"""Measurements of where something is: position, range and bearing."""

from typing import Any

import numpy as np

from factree.autodiff.scalars import atan2, cos, sin, stack
from factree.core.annotations import own_space
from factree.core.factor import FactorKind, Factors, factor
from factree.errors import VariableTypeError
from factree.geometry.direction import Unit3
from factree.geometry.planar import SE2, wrap_angle
from factree.geometry.spaces import Vector
from factree.geometry.spatial import SE3, Sim3

Place = SE2 | SE3 | Sim3 | Vector


def _location(place: Place) -> Vector:
    return place if isinstance(place, np.ndarray) else place.translation


def _offset(origin: Place, target: Place) -> Vector:
    start = _location(origin)
    end = _location(target)
    if start.shape != end.shape:
        raise VariableTypeError(
            f"A place of {start.shape[-1]} dimensions is measured against one of {end.shape[-1]}."
        )
    offset: Vector = end - start
    return offset


@factor
def position(pose: Place, measured: Vector) -> Vector:
    """Where a pose or point is, in the world's frame."""
    return _offset(measured, pose)


@factor
def range(a: Place, b: Place, measured: float) -> Any:
    """The distance between two poses or points."""
    return np.linalg.norm(_offset(a, b)) - measured


@factor
def bearing_2d(pose: SE2, target: Place, measured: float) -> Any:
    x, y = _offset(pose, target)
    return wrap_angle(atan2(y, x) - pose.angle - measured)


@factor
def bearing_3d(pose: SE3, target: Place, measured: Unit3) -> Vector:
    seen = pose.rotation.inverse() @ _offset(pose, target)
    return measured.local(Unit3.of(seen))  # `local` needs no unit length


@factor(
    guess={
        "target": lambda pose, angle, distance: pose @ (distance * stack([cos(angle), sin(angle)]))
    }
)
def bearing_range_2d(pose: SE2, target: Place, bearing: float, distance: float) -> Any:
    return bearing_2d.function(pose, target, bearing), range.function(pose, target, distance)


@factor(guess={"target": lambda pose, direction, distance: pose @ (distance * direction.vector)})
def bearing_range_3d(pose: SE3, target: Place, bearing: Unit3, distance: float) -> Any:
    return bearing_3d.function(pose, target, bearing), range.function(pose, target, distance)


def _for_pose(pose: Any, planar: FactorKind, spatial: FactorKind) -> FactorKind:
    space = own_space(pose)
    return spatial if space is not None and space.manifold is SE3 else planar


def bearing(pose: Any, target: Any, measured: Any, **noise_and_loss: Any) -> Factors:
    """The direction of a point or pose in a pose's frame: an angle for SE2, a Unit3 for SE3."""
    return _for_pose(pose, bearing_2d, bearing_3d)(pose, target, measured, **noise_and_loss)


def bearing_range(
    pose: Any, target: Any, bearing: Any, distance: Any, **noise_and_loss: Any
) -> Factors:
    """`bearing` and `range` in one residual, in that order."""
    kind = _for_pose(pose, bearing_range_2d, bearing_range_3d)
    return kind(pose, target, bearing, distance, **noise_and_loss)
