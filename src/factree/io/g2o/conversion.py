"""Finds the g2o record that stands for factors which were not read as that record."""

from typing import NamedTuple

import numpy as np

from factree.core.problem import Batch, Problem
from factree.core.table import HAS_VALUE
from factree.errors import FormatError
from factree.factors import g2o, hdl_graph_slam, landmarks, motion, uncertain
from factree.geometry.planar import SE2, wrap_angle
from factree.io.g2o import records
from factree.io.g2o.information import for_quaternion_error
from factree.io.g2o.records import EDGES, Edge
from factree.runtime.arrays import Floats

# Built-in factors, with the kinds that stand for them. On poses, those agree to first order.
_NEAREST_KINDS = {
    motion.between: (g2o.edge_se2, g2o.edge_se3),
    motion.odometry: (g2o.edge_se2, g2o.edge_se3),
    uncertain.uncertain_edge: (g2o.edge_se3,),
    motion.prior: (g2o.prior_se2, g2o.prior_se3),
    landmarks.position: (motion.prior,),
}

# The records that the numbers of a factor fill, with no other record but a sensor offset.
_TARGETS = {
    tag: edge
    for tag, edge in EDGES.items()
    if not edge.pose_tag
    and [lookup.tag for lookup in edge.lookups] in ([], [records.OFFSET_TAG])
    and (edge.encoding.width == edge.encoding.space.size or edge.encoding is records.SIM3_LOG)
}

_NEAR = 0.5  # of a bearing in radians, and of a range's own length
_NEAR_SIGMAS = 3  # for a range that is short beside its noise


class Converted(NamedTuple):
    """Each array has a row for every factor, or one for all."""

    tag: str
    measured: Floats
    information: Floats
    offsets: Floats | None = None  # None for a record that has none


def _has_variables(batch: Batch, edge: Edge) -> bool:
    spaces = [space for _, space in edge.variables]
    are_first = batch.form.residual.variable_slots == list(range(len(spaces)))
    return are_first and [family.space for family, _ in batch.variables] == spaces


def _data(batch: Batch) -> list[Floats]:
    return batch.columns.arguments[len(batch.variables) :]


def position_3d(measured: Floats, information: Floats) -> Converted:
    """g2o's prior on a pose's position. One in the plane gives the height no weight."""
    missing = 3 - measured.shape[1]
    return Converted(
        "EDGE_SE3_XYZ_PRIOR",
        np.pad(measured, [(0, 0), (0, missing)]),
        np.pad(information, [(0, 0), (0, missing), (0, missing)]),
        np.array([records.IDENTITY_OFFSET]),
    )


def _as_point_measurement(batch: Batch, problem: Problem) -> Converted:
    """A bearing and a range as a point in the pose's frame, by linearising them.

    That is done at the graph's values if those are near the measurement, so that a solution keeps
    its cost and stays the optimum; otherwise at the measurement.
    """
    measured = np.hstack([np.broadcast_to(column, (batch.count, 1)) for column in _data(batch)])
    if (is_empty := measured[:, 1] <= 0).any():
        raise FormatError(f"The {batch.describe(int(is_empty.argmax()))} needs a positive range.")
    poses, points = (family.rows_in(problem.values)[rows] for family, rows in batch.variables)
    x, y = (SE2(poses).inverse() @ points).T
    error = np.column_stack(
        [wrap_angle(np.arctan2(y, x) - measured[:, 0]), np.hypot(x, y) - measured[:, 1]]
    )
    information = batch.information()
    is_near = abs(error[:, 1]) < _NEAR * measured[:, 1]
    is_near |= error[:, 1] ** 2 * information[:, 1, 1] < _NEAR_SIGMAS**2
    is_near &= (abs(error[:, 0]) < _NEAR) & (np.hypot(x, y) > 0)
    is_near &= (problem.flags[batch.members()] & HAS_VALUE != 0).all(axis=0)
    error[~is_near] = 0
    bearing, distance = (measured + error).T
    along = np.column_stack([np.cos(bearing), np.sin(bearing)])
    across = np.column_stack([-np.sin(bearing), np.cos(bearing)])
    jacobian = np.stack([across / distance[:, np.newaxis], along], axis=1)
    point = measured[:, 1:] * along - (distance * error[:, 0])[:, np.newaxis] * across
    return Converted("EDGE_SE2_XY", point, jacobian.swapaxes(-1, -2) @ information @ jacobian)


def is_bearing_and_range(batch: Batch) -> bool:
    is_kind = batch.form.residual.kind is landmarks.bearing_range_2d
    return is_kind and _has_variables(batch, EDGES["EDGE_SE2_XY"])


def converted(batch: Batch, problem: Problem, dialect: str = "g2o") -> Converted | None:
    """None if g2o has no such record."""
    kind = batch.form.residual.kind
    data = _data(batch)
    if is_bearing_and_range(batch):
        return _as_point_measurement(batch, problem)
    if kind is hdl_graph_slam.horizontal_position:
        return position_3d(data[0], batch.information())
    kinds = kind, *_NEAREST_KINDS.get(kind, ())
    matches = (t for t, e in _TARGETS.items() if e.kind in kinds and _has_variables(batch, e))
    if (tag := next(matches, None)) is None:
        return None
    edge = EDGES[tag]
    information = batch.information()
    if edge.encoding is records.SIM3_LOG:
        information = information[:, records.SIM3_ORDER][..., records.SIM3_ORDER]
    means_logarithm = dialect == "gtsam" and kind is motion.between
    if edge.encoding is records.XYZ_XYZW and kind is not edge.kind and not means_logarithm:
        information = for_quaternion_error(information)
    offsets = data[1] if len(data) > 1 else np.array([records.IDENTITY_OFFSET])
    return Converted(
        tag, edge.encoding.write(data[0]), information, offsets if edge.lookups else None
    )
