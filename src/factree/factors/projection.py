"""Where a camera sees a point. A pose takes points from the camera's or rig's frame to the world's.

A point that is not in front of its camera has no pixel, so a step that would move it there fails.
BAL's model alone has no such test.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.factor import FactorKind, factor
from factree.core.problem import Batch, Family, Problem
from factree.core.residual import Residual
from factree.core.table import HAS_VALUE
from factree.errors import MissingValueError, ShapeError
from factree.geometry.cameras import Camera, StereoCamera, bal_project, bal_seen
from factree.geometry.spaces import Vec, Vec2, Vec3
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats

BalCamera = Vec(9)


def _in_frame(pose: SE3, point: Vec3) -> Any:
    return pose.rotation.inverse() @ (point - pose.translation)


def _pixel_error(camera: Camera, seen: Vec3, pixel: Any) -> Any:
    predicted = camera.project(seen)
    if predicted.shape[-1] != np.shape(pixel)[-1]:
        raise ShapeError("A StereoCamera, and no other, is used with ft.stereo_projection.")
    return camera.difference(predicted, pixel)


@factor
def projection(pose: SE3, camera: Camera, point: Vec3, pixel: Vec2) -> Any:
    """The predicted pixel less the measured one."""
    return _pixel_error(camera, _in_frame(pose, point), pixel)


@factor
def rig_projection(pose: SE3, offset: SE3, camera: Camera, point: Vec3, pixel: Vec2) -> Any:
    """`projection` for a camera at pose @ offset."""
    return _pixel_error(camera, _in_frame(offset, _in_frame(pose, point)), pixel)


@factor(guess={"point": lambda pose, camera, pixel: pose @ camera.unproject(pixel)})
def stereo_projection(pose: SE3, camera: StereoCamera, point: Vec3, pixel: Vec3) -> Any:
    """`projection` for a rectified pair, whose pixel is left u, right u, and v."""
    return _pixel_error(camera, _in_frame(pose, point), pixel)


@factor
def bal_projection(camera: BalCamera, point: Vec3, pixel: Vec2) -> Any:  # type: ignore[valid-type]
    """BAL's residual. The camera is a rotation vector, a translation, f, k1 and k2."""
    return bal_project(camera, point) - pixel


def _depth(pose: SE3, camera: Camera, point: Vec3, _pixel: Any) -> Any:
    return camera.depth(_in_frame(pose, point))


def _rig_depth(pose: SE3, offset: SE3, camera: Camera, point: Vec3, pixel: Vec2) -> Any:
    return _depth(offset, camera, _in_frame(pose, point), pixel)


DEPTHS: dict[FactorKind, Callable[..., Any]] = {
    projection: _depth,
    stereo_projection: _depth,
    rig_projection: _rig_depth,
    bal_projection: lambda camera, point, _pixel: bal_seen(camera, point)[2],
}
"""The built-in projections, each with the depth of its point."""
POINT_SLOT = -2  # the last two parameters of each are the point and the pixel


def projections(problem: Problem) -> list[Batch]:
    return [batch for batch in problem.batches if batch.form.residual.kind in DEPTHS]


def require_values(problem: Problem, batch: Batch, but: Family | None = None) -> None:
    """Raise unless all the batch's variables have values, leaving aside those of one family."""
    for family, rows in batch.variables:
        unset = problem.flags[family.variables][rows] & HAS_VALUE == 0
        if family is not but and unset.any():
            missing = family.keys(np.unique(rows[unset]))
            raise MissingValueError(f"{missing} has no value. Call graph.set.")


def _depth_kernel(residual: Residual) -> Compiled:
    tape = Tape()
    spaces = residual.spaces
    arguments = (space.wrap(tape.inputs(port, space.size)) for port, space in enumerate(spaces))
    depth = DEPTHS[residual.kind](*arguments)
    return compile_program(Program(len(spaces), [[depth]], frozenset(residual.variable_slots)))


def depths(batch: Batch, values: Floats) -> Floats:
    """How far in front of its camera the point of each built-in projection is."""
    residual = batch.form.residual
    result = np.empty((batch.count, 1))
    ports = [*batch.ports(values)[: len(residual.spaces)], Port(result)]
    Launch().add(residual.derived(_depth_kernel), ports, batch.count).run()
    return result[:, 0]
