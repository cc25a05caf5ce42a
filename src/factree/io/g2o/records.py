"""The records of g2o files: one table that both the reader and the writer follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factree.core.factor import FactorKind
from factree.core.mixture import MOST_HYPOTHESES
from factree.factors import g2o, g2o_cameras, landmarks, motion
from factree.factors import hdl_graph_slam as hdl
from factree.geometry.cameras import PinholeCamera, StereoCamera
from factree.geometry.direction import Unit3
from factree.geometry.planar import SE2
from factree.geometry.plane import Plane
from factree.geometry.rotation import SO3
from factree.geometry.spaces import SCALAR, Space, Vec, space_of
from factree.geometry.spatial import SE3, Sim3
from factree.io.g2o.information import triangle_count
from factree.io.text.tagged import ONLY_IDS, Part, Syntax, Table
from factree.runtime.arrays import Floats

# The roles of vertices, which name their families. Where two have one id, FIX means the first.
ROLES = "pose", "point", "plane", "switch", "offset", "drive", "intrinsics"
POSE, POINT, PLANE, SWITCH, OFFSET, DRIVE, INTRINSICS = ROLES
CALIBRATIONS = OFFSET, DRIVE, INTRINSICS

OFFSET_TAG = "PARAMS_SE3OFFSET"
FIX_TAG = "FIX"
BEARING_RANGE_TAG = "BR"
LENS_TAG = "PARAMS_CAMERAPARAMETERS"
VIEW_TAG = "VERTEX_SE3:EXPMAP"
LENS_EDGE_TAG = "EDGE_PROJECT_XYZ2UV:EXPMAP"
CAMERA_TAG = "VERTEX_CAM"
CAMERA_EDGE_TAG = "EDGE_PROJECT_P2MC"
OLD_POINT_TAG = "VERTEX_XYZ"
VIEW_EDGE_TAG = "EDGE_SE3:EXPMAP"
SIMILARITY_TAG = "VERTEX_SIM3:EXPMAP"
RANGE_TAG = "EDGE_RANGE"  # PyFactorGraph's, and no record of g2o files

IDENTITY_OFFSET = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0)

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


XY = _plain(Vec(2))
XYZ = _plain(Vec(3))
XYTHETA = _plain(space_of(SE2))
NUMBER = _plain(SCALAR)
XYZ_XYZW = Encoding(space_of(SE3), 7, SE3.from_xyz_xyzw)
SIM3_LOG = Encoding(
    space_of(Sim3),
    7,
    lambda numbers: Sim3.exp(numbers[:, SIM3_ORDER]),
    lambda stored: Sim3(stored).log()[:, SIM3_ORDER],
)


_FOUR_NUMBERS = _plain(Vec(4))
_PLANE = Encoding(space_of(Plane), 4, Plane.from_coefficients)
_COLOURED_PLANE = Encoding(_PLANE.space, 7, lambda numbers: _PLANE.read(numbers[:, :4]))
_WXYZ = Encoding(space_of(SO3), 4, SO3.from_wxyz, lambda stored: SO3(stored).to_wxyz())
_TWO_DIRECTIONS = Encoding(
    Vec(6), 6, lambda numbers: Unit3.from_vector(numbers.reshape(-1, 2, 3)).vector.reshape(-1, 6)
)
_POINTS_WITH_NORMALS = Encoding(Vec(6), 12, lambda numbers: numbers[:, [0, 1, 2, 6, 7, 8]])


class Vertex(NamedTuple):
    role: str
    encoding: Encoding
    extra: tuple[float, ...] = ()  # the defaults of numbers that follow, which are only carried


# The first for each type is the one that is written, unless a vertex was read with another.
VERTICES = {
    "VERTEX_SE2": Vertex(POSE, XYTHETA),
    "VERTEX_SE3:QUAT": Vertex(POSE, XYZ_XYZW),
    SIMILARITY_TAG: Vertex(POSE, SIM3_LOG, (1.0, 1.0, 0.0, 0.0)),  # a camera's intrinsics
    "VERTEX_XY": Vertex(POINT, XY),
    "VERTEX_TRACKXYZ": Vertex(POINT, XYZ),
    VIEW_TAG: Vertex(POSE, XYZ_XYZW),
    CAMERA_TAG: Vertex(POSE, XYZ_XYZW, (300.0, 300.0, 320.0, 320.0, 0.1)),  # and a baseline
    OLD_POINT_TAG: Vertex(POINT, XYZ),
    "VERTEX_SWITCH": Vertex(SWITCH, NUMBER),
    "VERTEX_PLANE": Vertex(PLANE, _PLANE, (0.2, 0.2, 0.2)),  # a colour
    "VERTEX_ODOM_DIFFERENTIAL": Vertex(DRIVE, XYZ),
    "VERTEX_INTRINSICS": Vertex(INTRINSICS, _plain(space_of(PinholeCamera)), (0.1,)),  # a baseline
}

PARAMETER_WIDTHS = {OFFSET_TAG: 7, "PARAMS_SE2OFFSET": 3, "PARAMS_CAMERACALIB": 11, LENS_TAG: 4}


class Lookup(NamedTuple):
    """Data that an edge takes from the record which one of its ids names."""

    tag: str
    id_column: int
    read: Callable[[Floats], tuple[Any, ...]] | None  # None for an offset that g2o ignores


_OFFSET_3D = Lookup(OFFSET_TAG, -1, lambda numbers: (XYZ_XYZW.read(numbers),))
_OFFSET_2D = Lookup("PARAMS_SE2OFFSET", -1, lambda numbers: (XYTHETA.read(numbers),))
_MOUNTED_CAMERA = Lookup(
    "PARAMS_CAMERACALIB",
    -1,
    lambda numbers: (XYZ_XYZW.read(numbers[:, :7]), PinholeCamera(numbers[:, 7:])),
)
_LENS = Lookup(LENS_TAG, -1, lambda numbers: (StereoCamera(numbers[:, [0, 0, 1, 2, 3]]),))
_OWN_CAMERA = Lookup(CAMERA_TAG, 1, lambda numbers: (StereoCamera(numbers[:, 7:]),))
_SIMILARITY_CAMERA = Lookup(SIMILARITY_TAG, 1, lambda numbers: (PinholeCamera(numbers[:, 7:]),))


class Edge(NamedTuple):
    """Ids of vertices and of parameters, the measurement, and the information's upper triangle.

    The kind takes the variables, the measurement, and then what the lookups give.
    """

    kind: FactorKind
    variables: tuple[tuple[str, Space], ...]
    encoding: Encoding
    lookups: tuple[Lookup, ...] = ()
    error_size: int = 0  # if it is not the measurement's
    pose_tag: str = ""  # that g2o needs its poses to have, if that is not the usual one
    isotropic_kind: FactorKind | None = None  # serves better if the first two errors weigh alike

    @property
    def size(self) -> int:
        return self.error_size or self.encoding.space.dim

    @property
    def parameter_count(self) -> int:
        return sum(lookup.tag in PARAMETER_WIDTHS for lookup in self.lookups)

    @property
    def number_count(self) -> int:
        return self.encoding.width + triangle_count(self.size)


_POSE_2D, _POSE_3D, _SIMILARITY = ((POSE, e.space) for e in (XYTHETA, XYZ_XYZW, SIM3_LOG))
_POINT_2D = (POINT, XY.space)
_POINT_3D = (POINT, XYZ.space)
_SENSOR_2D = (OFFSET, XYTHETA.space)
_SENSOR_3D = (OFFSET, XYZ_XYZW.space)
_ONE_PLANE = ((PLANE, _PLANE.space),)
_POSES_2D = (_POSE_2D,) * 2
_POSES_3D = (_POSE_3D,) * 2
_PLANES = _ONE_PLANE * 2
_SIGHTING_2D = (_POSE_2D, _POINT_2D)
_SIGHTING_3D = (_POSE_3D, _POINT_3D)
_PIXEL = _POINT_3D, _POSE_3D

_PLANAR_EDGES = {
    "EDGE_SE2": Edge(g2o.edge_se2, _POSES_2D, XYTHETA),
    "EDGE_SE2_XY": Edge(g2o.point_2d, _SIGHTING_2D, XY),
    "EDGE_PRIOR_SE2": Edge(g2o.prior_se2, (_POSE_2D,), XYTHETA),
    "EDGE_PRIOR_SE2_XY": Edge(landmarks.position, (_POSE_2D,), XY),
    "EDGE_PRIOR_XY": Edge(motion.prior, (_POINT_2D,), XY),
    "EDGE_POINTXY": Edge(motion.between, (_POINT_2D, _POINT_2D), XY),
    "EDGE_BEARING_SE2_XY": Edge(landmarks.bearing_2d, _SIGHTING_2D, NUMBER),
    "EDGE_SE2_TWOPOINTSXY": Edge(g2o.two_points_2d, (*_SIGHTING_2D, _POINT_2D), _FOUR_NUMBERS),
    "EDGE_SE2_OFFSET": Edge(
        g2o.offset_edge, _POSES_2D, XYTHETA, (_OFFSET_2D._replace(id_column=-2), _OFFSET_2D)
    ),
    "EDGE_SE2_POINTXY_OFFSET": Edge(
        g2o.point_2d, _SIGHTING_2D, XY, (_OFFSET_2D._replace(read=None),)
    ),
    "EDGE_SE2_CALIB": Edge(g2o.calibration_edge, (*_POSES_2D, _SENSOR_2D), XYTHETA),
    "EDGE_SE2_XY_CALIB": Edge(g2o.calibration_point_2d, (*_SIGHTING_2D, _SENSOR_2D), XY),
    "EDGE_SE2_ODOM_DIFFERENTIAL_CALIB": Edge(
        g2o.differential_drive, (*_POSES_2D, (DRIVE, XYZ.space)), XYZ
    ),
}

_SPATIAL_EDGES = {
    "EDGE_SE3:QUAT": Edge(g2o.edge_se3, _POSES_3D, XYZ_XYZW),
    "EDGE_SE3_TRACKXYZ": Edge(g2o.point_3d, _SIGHTING_3D, XYZ, (_OFFSET_3D,)),
    "EDGE_SE3_PRIOR": Edge(g2o.prior_se3, (_POSE_3D,), XYZ_XYZW, (_OFFSET_3D,)),
    "EDGE_SE3_XYZ_PRIOR": Edge(
        landmarks.position, (_POSE_3D,), XYZ, (_OFFSET_3D._replace(read=None),)
    ),
    "EDGE_POINTXYZ": Edge(motion.between, (_POINT_3D, _POINT_3D), XYZ),
    "EDGE_POINTXYZ_PRIOR": Edge(motion.prior, (_POINT_3D,), XYZ),
    "EDGE_SE3_OFFSET": Edge(
        g2o.offset_edge, _POSES_3D, XYZ_XYZW, (_OFFSET_3D._replace(id_column=-2), _OFFSET_3D)
    ),
    "EDGE_SE3_CALIB": Edge(g2o.calibration_edge, (*_POSES_3D, _SENSOR_3D), XYZ_XYZW),
    "EDGE_V_V_GICP": Edge(g2o.point_match, _POSES_3D, _POINTS_WITH_NORMALS, error_size=3),
    "EDGE_SIM3:EXPMAP": Edge(motion.between, (_SIMILARITY, _SIMILARITY), SIM3_LOG),
    "EDGE_PLANE": Edge(hdl.plane_difference, _PLANES, _FOUR_NUMBERS),
    "EDGE_SE3_PLANE_CALIB": Edge(
        hdl.calibration_plane_angles,
        (_POSE_3D, *_ONE_PLANE, _SENSOR_3D),
        _COLOURED_PLANE,
        isotropic_kind=hdl.calibration_plane_tilt,
    ),
}

_CAMERA_EDGES = {
    LENS_EDGE_TAG: Edge(g2o_cameras.pinhole_pixel, _PIXEL, XY, (_LENS,), pose_tag=VIEW_TAG),
    "EDGE_PROJECT_XYZ2UVU:EXPMAP": Edge(
        g2o_cameras.stereo_pixel, _PIXEL, XYZ, (_LENS,), pose_tag=VIEW_TAG
    ),
    VIEW_EDGE_TAG: Edge(g2o.edge_se3_expmap, _POSES_3D, XYZ_XYZW, pose_tag=VIEW_TAG),
    CAMERA_EDGE_TAG: Edge(
        g2o_cameras.pinhole_pixel, _PIXEL, XY, (_OWN_CAMERA,), pose_tag=CAMERA_TAG
    ),
    "EDGE_PROJECT_P2SC": Edge(
        g2o_cameras.stereo_pixel, _PIXEL, XYZ, (_OWN_CAMERA,), pose_tag=CAMERA_TAG
    ),
    "EDGE_PROJECT_P2MC_INTRINSICS": Edge(
        g2o_cameras.calibration_pixel,
        (*_PIXEL, (INTRINSICS, space_of(PinholeCamera))),
        XY,
        pose_tag=CAMERA_TAG,
    ),
    "EDGE_CAM": Edge(g2o.edge_se3, _POSES_3D, XYZ_XYZW, pose_tag=CAMERA_TAG),
    "EDGE_SCALE": Edge(landmarks.range, _POSES_3D, NUMBER, pose_tag=CAMERA_TAG),
    "EDGE_PROJECT_DEPTH": Edge(g2o_cameras.pixel_and_depth, _SIGHTING_3D, XYZ, (_MOUNTED_CAMERA,)),
    "EDGE_PROJECT_DISPARITY": Edge(
        g2o_cameras.pixel_and_inverse_depth, _SIGHTING_3D, XYZ, (_MOUNTED_CAMERA,)
    ),
    "EDGE_PROJECT_SIM3_XYZ:EXPMAP": Edge(
        g2o_cameras.pinhole_pixel, (_POINT_3D, _SIMILARITY), XY, (_SIMILARITY_CAMERA,)
    ),
}

HDL_EDGES = {
    "EDGE_SE3_PRIORXY": Edge(hdl.horizontal_position, (_POSE_3D,), XY),
    "EDGE_SE3_PRIORXYZ": Edge(landmarks.position, (_POSE_3D,), XYZ),
    "EDGE_SE3_PRIORVEC": Edge(hdl.direction_prior, (_POSE_3D,), _TWO_DIRECTIONS, error_size=3),
    "EDGE_SE3_PRIORQUAT": Edge(hdl.quaternion_prior, (_POSE_3D,), _WXYZ),
    "EDGE_SE3_PLANE": Edge(
        hdl.plane_angles, (_POSE_3D, *_ONE_PLANE), _PLANE, isotropic_kind=hdl.plane_tilt
    ),
    "EDGE_PLANE_PRIOR_NORMAL": Edge(hdl.plane_normal_prior, _ONE_PLANE, XYZ),
    "EDGE_PLANE_PRIOR_DISTANCE": Edge(hdl.plane_distance_prior, _ONE_PLANE, NUMBER),
    "EDGE_PLANE_IDENTITY": Edge(hdl.plane_identity, _PLANES, _FOUR_NUMBERS),
    "EDGE_PLANE_PARALLEL": Edge(hdl.parallel_planes, _PLANES, XYZ),
    **dict.fromkeys(
        ["EDGE_PLANE_PAERPENDICULAR", "EDGE_PLANE_PERPENDICULAR"],  # its spelling, and some forks'
        Edge(hdl.perpendicular_planes, _PLANES, XYZ, error_size=1),
    ),
}

EDGES = {
    **_PLANAR_EDGES,
    **_SPATIAL_EDGES,
    **_CAMERA_EDGES,
    **HDL_EDGES,
    "EDGE_SWITCH_PRIOR": Edge(motion.prior, ((SWITCH, SCALAR),), NUMBER),
}

# Records that wrap an edge, each with that edge's tag. Vertigo's have a switch's id, or the share
# of the information that the null hypothesis has, between the ids and the measurement.
MIXTURES = {f"{tag}_MIXTURE": tag for tag in ("EDGE_SE2", "EDGE_SE2_XY", "EDGE_SE3:QUAT")}
SWITCHABLES = {"EDGE_SE2_SWITCHABLE": "EDGE_SE2", "EDGE_SE3_SWITCHABLE": "EDGE_SE3:QUAT"}
MAXMIXES = {"EDGE_SE2_MAXMIX": "EDGE_SE2", "EDGE_SE3_MAXMIX": "EDGE_SE3:QUAT"}

BEARING_RANGE_VARIABLES = _SIGHTING_2D


def with_no_offset(edges: Table, others: list[Table]) -> list[Table]:
    """Give edges that name no sensor offset a new identity one. Returns them and its record."""
    taken = {int(i) for table in others if table.tag in PARAMETER_WIDTHS for i in table.ids[:, 0]}
    label = np.array([[min(set(range(len(taken) + 1)) - taken)]], np.uint64)
    return [
        edges._replace(ids=np.hstack([edges.ids, label.repeat(len(edges.ids), 0)])),
        Table(OFFSET_TAG, np.zeros(1, np.int64), label, np.array([IDENTITY_OFFSET])),
    ]


def _mixture_syntax(tag: str) -> Syntax:
    part = Part(tag, 2, EDGES[tag].number_count)
    return Syntax(3, tuple(part.size * k for k in range(1, MOST_HYPOTHESES + 1)), part)


SYNTAXES = {
    FIX_TAG: Syntax(ONLY_IDS),
    **{tag: Syntax(1, (width,)) for tag, width in PARAMETER_WIDTHS.items()},
    BEARING_RANGE_TAG: Syntax(2, (4,)),
    **{tag: Syntax(1, (v.encoding.width + len(v.extra),)) for tag, v in VERTICES.items()},
    **{
        tag: Syntax(
            len(edge.variables) + edge.parameter_count,
            (edge.number_count, edge.encoding.width),
        )
        for tag, edge in EDGES.items()
    },
    **{tag: _mixture_syntax(plain) for tag, plain in MIXTURES.items()},
    **{tag: Syntax(3, (EDGES[plain].number_count,)) for tag, plain in SWITCHABLES.items()},
    **{tag: Syntax(2, (1 + EDGES[plain].number_count,)) for tag, plain in MAXMIXES.items()},
}
