"""The records of g2o files: one table that both the reader and the writer follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factree.factors import g2o, landmarks, motion
from factree.factors.projection import projection
from factree.geometry.planar import SE2
from factree.geometry.spaces import SCALAR, Space, Vec, space_of
from factree.geometry.spatial import SE3, Sim3
from factree.io.tagged import ONLY_IDS, Part, Syntax, Table
from factree.linear.front import Floats
from factree.model.factor import FactorKind
from factree.model.mixture import MOST_HYPOTHESES
from factree.model.noise import upper_triangle

POSE, POINT, SWITCH = "pose", "point", "switch"
OFFSET_TAG, FIX_TAG, BEARING_RANGE_TAG = "PARAMS_SE3OFFSET", "FIX", "BR"
LENS_TAG, VIEW_TAG, LENS_EDGE_TAG = (
    "PARAMS_CAMERAPARAMETERS",
    "VERTEX_SE3:EXPMAP",
    "EDGE_PROJECT_XYZ2UV:EXPMAP",
)
CAMERA_TAG, CAMERA_EDGE_TAG, OLD_POINT_TAG = "VERTEX_CAM", "EDGE_PROJECT_P2MC", "VERTEX_XYZ"

# g2o's Sim(3) tangent has rotation first. Swapping the two is its own inverse.
SIM3_ORDER = [3, 4, 5, 0, 1, 2, 6]


class Encoding(NamedTuple):
    """How a value is written as numbers."""

    space: Space
    width: int
    read: Callable[[Floats], Any]
    write: Callable[[Floats], Floats] = lambda stored: stored


def _plain(space: Space) -> Encoding:
    return Encoding(space, space.size, space.from_rows)


XY, XYZ, XYTHETA = _plain(Vec(2)), _plain(Vec(3)), _plain(space_of(SE2))
NUMBER = _plain(SCALAR)
XYZ_XYZW = Encoding(space_of(SE3), 7, SE3.from_xyz_xyzw)
SIM3_LOG = Encoding(
    space_of(Sim3),
    7,
    lambda numbers: Sim3.exp(numbers[:, SIM3_ORDER]),
    lambda stored: Sim3(stored).log()[:, SIM3_ORDER],
)


class Vertex(NamedTuple):
    role: str
    encoding: Encoding
    extra: tuple[float, ...] = ()  # the defaults of numbers that follow, which are only carried


class Edge(NamedTuple):
    """Ids, then the id of a sensor offset, the measurement, the information's upper triangle."""

    kind: FactorKind
    variables: tuple[tuple[str, Space], ...]
    encoding: Encoding
    has_offset: bool = False

    @property
    def size(self) -> int:
        return self.encoding.space.dim

    @property
    def number_count(self) -> int:
        return self.encoding.width + triangle_count(self.size)


VERTICES = {
    "VERTEX_SE2": Vertex(POSE, XYTHETA),
    "VERTEX_SE3:QUAT": Vertex(POSE, XYZ_XYZW),
    "VERTEX_SIM3:EXPMAP": Vertex(POSE, SIM3_LOG, (1.0, 1.0, 0.0, 0.0)),  # a camera's intrinsics
    "VERTEX_XY": Vertex(POINT, XY),
    "VERTEX_TRACKXYZ": Vertex(POINT, XYZ),
    VIEW_TAG: Vertex(POSE, XYZ_XYZW),
    CAMERA_TAG: Vertex(POSE, XYZ_XYZW),
    OLD_POINT_TAG: Vertex(POINT, XYZ),
    "VERTEX_SWITCH": Vertex(SWITCH, NUMBER),
}

_POSE_2D, _POSE_3D, _SIMILARITY = ((POSE, e.space) for e in (XYTHETA, XYZ_XYZW, SIM3_LOG))
_POINT_2D, _POINT_3D = (POINT, XY.space), (POINT, XYZ.space)

EDGES = {
    "EDGE_SE2": Edge(g2o.edge_se2, (_POSE_2D, _POSE_2D), XYTHETA),
    "EDGE_SE2_XY": Edge(g2o.point_2d, (_POSE_2D, _POINT_2D), XY),
    "EDGE_PRIOR_SE2": Edge(g2o.prior_se2, (_POSE_2D,), XYTHETA),
    "EDGE_PRIOR_SE2_XY": Edge(landmarks.position, (_POSE_2D,), XY),
    "EDGE_PRIOR_XY": Edge(motion.prior, (_POINT_2D,), XY),
    "EDGE_SE3:QUAT": Edge(g2o.edge_se3, (_POSE_3D, _POSE_3D), XYZ_XYZW),
    "EDGE_SE3_TRACKXYZ": Edge(g2o.point_3d, (_POSE_3D, _POINT_3D), XYZ, has_offset=True),
    "EDGE_SE3_PRIOR": Edge(g2o.prior_se3, (_POSE_3D,), XYZ_XYZW, has_offset=True),
    "EDGE_SE3_PRIORXYZ": Edge(landmarks.position, (_POSE_3D,), XYZ),
    "EDGE_SIM3:EXPMAP": Edge(motion.between, (_SIMILARITY, _SIMILARITY), SIM3_LOG),
    "EDGE_SWITCH_PRIOR": Edge(motion.prior, ((SWITCH, SCALAR),), NUMBER),
}

# Records that wrap an edge, each with that edge's tag. Vertigo's have a switch's id, or the share
# of the information that the null hypothesis has, between the ids and the measurement.
MIXTURES = {f"{tag}_MIXTURE": tag for tag in ("EDGE_SE2", "EDGE_SE2_XY", "EDGE_SE3:QUAT")}
SWITCHABLES = {"EDGE_SE2_SWITCHABLE": "EDGE_SE2", "EDGE_SE3_SWITCHABLE": "EDGE_SE3:QUAT"}
MAXMIXES = {"EDGE_SE2_MAXMIX": "EDGE_SE2", "EDGE_SE3_MAXMIX": "EDGE_SE3:QUAT"}

PROJECTION = Edge(projection, (_POINT_3D, _POSE_3D), XY)
BEARING_RANGE_VARIABLES = _POSE_2D, _POINT_2D


def triangle_count(size: int) -> int:
    return size * (size + 1) // 2


def from_triangles(triangles: Floats, size: int, *, symmetric: bool = True) -> Floats:
    """Matrices from their upper triangles by rows."""
    rows, columns = upper_triangle(size)
    matrices = np.zeros((len(triangles), size, size))
    matrices[:, rows, columns] = triangles
    if symmetric:
        matrices[:, columns, rows] = triangles
    return matrices


def to_triangles(matrices: Floats) -> Floats:
    rows, columns = upper_triangle(matrices.shape[-1])
    return matrices[:, rows, columns]


def for_quaternion_error(information: Floats) -> Floats:
    """Information on translation and angles, as that on g2o's error, which has half-angles."""
    scale = np.array([1.0, 1.0, 1.0, 2.0, 2.0, 2.0])
    scaled: Floats = information * np.outer(scale, scale)
    return scaled


def _mixture_syntax(tag: str) -> Syntax:
    part = Part(tag, 2, EDGES[tag].number_count)
    return Syntax(3, tuple(part.size * k for k in range(1, MOST_HYPOTHESES + 1)), part)


SYNTAXES = {
    FIX_TAG: Syntax(ONLY_IDS),
    OFFSET_TAG: Syntax(1, (7,)),
    BEARING_RANGE_TAG: Syntax(2, (4,)),
    **{tag: Syntax(1, (v.encoding.width + len(v.extra),)) for tag, v in VERTICES.items()},
    **{
        tag: Syntax(
            len(edge.variables) + edge.has_offset,
            (edge.number_count, edge.encoding.width),
        )
        for tag, edge in EDGES.items()
    },
    **{tag: _mixture_syntax(plain) for tag, plain in MIXTURES.items()},
    **{tag: Syntax(3, (EDGES[plain].number_count,)) for tag, plain in SWITCHABLES.items()},
    **{tag: Syntax(2, (1 + EDGES[plain].number_count,)) for tag, plain in MAXMIXES.items()},
    LENS_TAG: Syntax(1, (4,)),
    CAMERA_TAG: Syntax(1, (12,)),
    LENS_EDGE_TAG: Syntax(3, (5, 2)),
    CAMERA_EDGE_TAG: Syntax(2, (5, 2)),
}


class Source(NamedTuple):
    """What a graph keeps of its file besides its variables and factors."""

    dialect: str  # "g2o" or "gtsam": what its g2o records mean
    offsets: dict[int, tuple[float, ...]]
    vertex_extras: Table | None
    baselines: tuple[tuple[int, float], ...] = ()  # with the id of each one's camera
    point_tag: str = "VERTEX_TRACKXYZ"  # beside cameras; g2o once called it VERTEX_XYZ
    inverts_views: bool = True  # whether VIEW_TAG holds the inverse of a pose, as g2opy has it
    format: str = "g2o"

    def extras(self) -> list[str]:
        return ["The stereo baselines are not carried."] * any(b for _, b in self.baselines)
