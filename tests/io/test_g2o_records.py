"""Each record of g2o, RTAB-Map and hdl_graph_slam, and that g2o loads whole what is written.

g2opy is the oracle for the records that it has. The others are worked out here with SciPy.
"""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft
from tests.io.test_files import SIX, assert_g2o_loads, cost, g2o_cost, g2o_graph, read, records  # noqa: F401
from tests.support.oracles import UNIT, data_file

# ruff: noqa: F811 - `read` is a fixture

ONE = "3"
TWO = "4 1 5"
THREE = "4 1 0.5 5 -1 6"
FOUR = "4 1 0 0.5 5 -1 0 6 1 7"
TURN = "0.1 0.7 -0.1 0.7"
PLANAR = """\
PARAMS_SE2OFFSET 3 0.5 -0.25 0.3
PARAMS_SE2OFFSET 1 -0.1 0.2 -1
VERTEX_SE2 0 0.5 1 0.25
VERTEX_SE2 1 2 -1 2.5
VERTEX_XY 2 1.5 2.5
VERTEX_XY 3 -1 3
"""
SPATIAL = f"""\
PARAMS_SE3OFFSET 4 0.1 0 0.2 0 0.6 0 0.8
PARAMS_SE3OFFSET 5 0 -0.3 0.1 {TURN}
PARAMS_CAMERACALIB 0 0.1 0.2 0 0 0 0.6 0.8 500 520 320 240
VERTEX_SE3:QUAT 0 0.5 -1 0.25 0.28 0 0 0.96
VERTEX_SE3:QUAT 1 1 2 3 0.5 0.5 0.5 -0.5
VERTEX_TRACKXYZ 2 1 -2 6
VERTEX_TRACKXYZ 3 0 1 5
"""
SENSOR = "VERTEX_SE2 4 0.3 0.1 -0.4\n"
VIEWS = """\
PARAMS_CAMERAPARAMETERS 0 500 320 240 0.5
VERTEX_SE3:EXPMAP 0 0.5 -1 0.25 0.28 0 0 0.96
VERTEX_SE3:EXPMAP 1 1 0 -0.5 0 0.28 0 0.96
VERTEX_TRACKXYZ 2 1 1 6
"""
CAMERAS = """\
VERTEX_CAM 0 0.5 -1 0.25 0.28 0 0 0.96 500 520 320 240 0.5
VERTEX_CAM 1 1 0 -0.5 0 0 0 1 400 410 300 200 0.25
VERTEX_TRACKXYZ 2 2 1 4.5
"""
IN_G2OPY = [
    f"{PLANAR}EDGE_POINTXY 2 3 1 2 {TWO}",
    f"{PLANAR}EDGE_PRIOR_XY 2 1 2 {TWO}",
    f"{PLANAR}EDGE_BEARING_SE2_XY 1 2 3 {ONE}",
    f"{PLANAR}EDGE_SE2_TWOPOINTSXY 1 3 2 1 2 3 4 {FOUR}",
    f"{PLANAR}EDGE_SE2_OFFSET 0 1 3 1 1 2 -3 {THREE}\nEDGE_SE2_OFFSET 1 0 1 1 1 2 0 {THREE}",
    f"{PLANAR}EDGE_SE2_POINTXY_OFFSET 1 2 3 1 2 {TWO}",
    f"{PLANAR}{SENSOR}EDGE_SE2_CALIB 0 1 4 1 2 -3 {THREE}",
    f"{PLANAR}{SENSOR}EDGE_SE2_XY_CALIB 1 2 4 1 2 {TWO}",
    f"{PLANAR}VERTEX_ODOM_DIFFERENTIAL 4 1.1 0.9 0.5\n"
    f"EDGE_SE2_ODOM_DIFFERENTIAL_CALIB 0 1 4 1 2 0.75 {THREE}",
    f"{SPATIAL}EDGE_SE3_XYZ_PRIOR 1 4 1 2 4 {THREE}",
    f"{SPATIAL}EDGE_POINTXYZ 2 3 1 2 4 {THREE}",
    f"{SPATIAL}EDGE_POINTXYZ_PRIOR 2 1 2 4 {THREE}",
    f"{SPATIAL}EDGE_SE3_OFFSET 0 1 4 5 1 2 3 {TURN} {SIX}",
    f"{SPATIAL}EDGE_PROJECT_DEPTH 0 2 0 300 200 5 {THREE}",
    f"{SPATIAL}EDGE_PROJECT_DISPARITY 0 2 0 300 200 0.25 {THREE}",
    f"{VIEWS}EDGE_PROJECT_XYZ2UVU:EXPMAP 2 0 0 300 200 250 {THREE}\n"
    f"EDGE_PROJECT_XYZ2UV:EXPMAP 2 1 0 300 200 {TWO}",
    f"{VIEWS}EDGE_SE3:EXPMAP 0 1 1 2 3 {TURN} {SIX}",
    f"{CAMERAS}EDGE_CAM 0 1 1 2 3 {TURN} {SIX}",
    f"{CAMERAS}EDGE_SCALE 0 1 2 {ONE}",
]


def last_tag(text):
    return text.splitlines()[-1].split()[0] if "\n" in str(text) else ""


def assert_survives(graph, tmp_path, **options):
    """Saving and loading, then writing and reading. Returns the notes of the writing."""
    ft.save(tmp_path / "saved.ft", graph)
    loaded = ft.load(tmp_path / "saved.ft")
    notes = ft.write(tmp_path / "out.g2o", loaded)
    again = ft.read(tmp_path / "out.g2o", **options)
    assert (again.variable_count, again.factor_count) == (graph.variable_count, graph.factor_count)
    assert cost(loaded) == cost(graph) == pytest.approx(cost(again), rel=1e-12)
    return notes


@pytest.mark.parametrize("text", IN_G2OPY, ids=last_tag)
def test_a_record_has_g2opys_cost_and_is_written_back(read, tmp_path, text):
    graph = read(text, dialect="g2opy")
    assert cost(graph) == pytest.approx(g2o_cost(tmp_path / "graph.g2o"), rel=1e-9)
    assert assert_survives(graph, tmp_path, dialect="g2opy") == []
    assert_g2o_loads(tmp_path / "out.g2o", graph, cost(graph))
    assert records(text)[-1] in records((tmp_path / "out.g2o").read_text())


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("EDGE_PROJECT_P2SC 2 1 379 280 362", [1, 2, -2]),
        ("VERTEX_INTRINSICS 3 100 200 5 6 0.1\nEDGE_PROJECT_P2MC_INTRINSICS 2 1 3 22 42", [3, 4]),
        (
            f"VERTEX_SIM3:EXPMAP 0 0 0 0 0 0 0 {np.log(3)} 100 200 5 6\n"
            "VERTEX_TRACKXYZ 1 1 1 5\nEDGE_PROJECT_SIM3_XYZ:EXPMAP 1 0 22 42",
            [3, 4],
        ),
        (
            "VERTEX_CAM 0 0 0 0 0 0 0 1\nVERTEX_TRACKXYZ 1 1 2 5\n"
            "EDGE_PROJECT_P2SC 1 0 380 440 370",
            [0, 0, 4],
        ),
    ],
)
def test_pixels_whose_intrinsics_are_in_a_vertex(read, tmp_path, line, error):
    graph = read(line if "TRACKXYZ" in line else CAMERAS + line)
    assert cost(graph) == pytest.approx(np.dot(error, error) / 2)
    assert_survives(graph, tmp_path)


def test_a_camera_without_intrinsics_has_g2os(read):
    graph = read("VERTEX_CAM 0 0 0 0 0 0 0 1\nVERTEX_TRACKXYZ 1 1 2 5\nEDGE_PROJECT_P2MC 1 0 0 0")
    assert graph[graph.keys("camera")].params.tolist() == [[300, 300, 320, 320]]
    assert "g2o's default" in graph.notes[0]
    with pytest.raises(ft.FormatError, match=":4: VERTEX_CAM needs 13 values like the others"):
        read(CAMERAS + "VERTEX_CAM 5 0 0 0 0 0 0 1")


@pytest.mark.parametrize("sign", [1, -1])
def test_relative_views_tell_their_own_meaning(read, sign):
    first = ft.SE3.exp([1, 2, 3, 0.3, 0.2, 0.1])
    step = ft.SE3.exp([1, 0, 2, 0.5, -0.4, 0.2])
    poses = [first, first @ step, step]
    a, b, measured = (words((p if sign > 0 else p.inverse()).params) for p in poses)
    graph = read(
        f"VERTEX_SE3:EXPMAP 0 {a}\nVERTEX_SE3:EXPMAP 1 {b}\nEDGE_SE3:EXPMAP 0 1 {measured}"
    )
    assert cost(graph) < 1e-20
    np.testing.assert_allclose(graph[graph.variables["pose"][0]].params, first.params)


def test_an_old_bundle_is_written_for_g2opy_unless_it_is_to_stay(tmp_path):
    path = data_file("dialects/g2o_ba_expmap.g2o")
    ft.write(tmp_path / "new.g2o", graph := ft.read(path))
    theirs = g2o_graph(tmp_path / "new.g2o")
    assert (len(theirs.vertices()), len(theirs.edges())) == (328, 652)
    assert theirs.active_chi2() / 2 == pytest.approx(cost(graph), rel=1e-9)
    (note,) = ft.write(tmp_path / "old.g2o", ft.read(path, dialect="g2o"))
    assert "VERTEX_XYZ" in note
    assert cost(ft.read(tmp_path / "old.g2o")) == pytest.approx(cost(graph))


def words(numbers):
    return " ".join(map(str, np.ravel(numbers)))


PLANES = SPATIAL + "VERTEX_PLANE 6 0.6 0 -0.8 2 0.1 0.5 0.9\nVERTEX_PLANE 7 -0.48 0.6 0.64 -1\n"
FIRST = np.array([0.6, 0, -0.8, 2])
SECOND = np.array([-0.48, 0.6, 0.64, -1])
ROTATION = Rotation.from_quat([0.28, 0, 0, 0.96])
PLACE = np.array([0.5, -1, 0.25])
OTHER_ROTATION = Rotation.from_quat([0.5, 0.5, 0.5, -0.5])
OTHER_PLACE = np.array([1, 2, 3])


def plane_error(rotation, place, plane, measured):
    normal = rotation.inv().apply(plane[:3])
    measured = measured / np.linalg.norm(measured[:3])

    def angles(vector):
        return np.arctan2(vector[1], vector[0]), np.arctan2(vector[2], np.hypot(*vector[:2]))

    frame = Rotation.from_euler("ZY", np.multiply(angles(normal), [1, -1]))
    return [*angles(frame.inv().apply(measured[:3])), measured[3] - plane[3] - plane[:3] @ place]


SEEN = np.array([1, -1, -2, 3.0])
SENSOR_POSE = ROTATION * OTHER_ROTATION, ROTATION.apply(OTHER_PLACE) + PLACE
ELSEWHERE = [
    ("EDGE_SE3_PRIORXY 0 1 2", TWO, PLACE[:2] - [1, 2]),
    ("EDGE_SE3_PRIORXYZ 0 1 2 3", THREE, PLACE - [1, 2, 3]),
    ("EDGE_POINTXYZ_PRIOR 0 1 2 3", THREE, PLACE - [1, 2, 3]),
    ("EDGE_SE3_PRIORVEC 0 0 0 -2 3 0 4", THREE, ROTATION.inv().apply([0, 0, -1]) - [0.6, 0, 0.8]),
    ("EDGE_SE3_PRIORQUAT 0 -0.8 0 -0.6 0", THREE, [0.28, -0.6, 0]),
    ("EDGE_SE3_PRIORQUAT 1 0.28 0.96 0 0", THREE, [0.5 - 0.96, 0.5, 0.5]),
    (f"EDGE_SE3_PLANE 0 6 {words(SEEN)}", THREE, plane_error(ROTATION, PLACE, FIRST, SEEN)),
    (
        f"EDGE_SE3_PLANE 0 7 {words(SEEN)}",
        "4 0 0 4 0 9",
        plane_error(ROTATION, PLACE, SECOND, SEEN),
    ),
    (f"EDGE_SE3_PLANE_CALIB 0 6 1 {words(SEEN)}", THREE, plane_error(*SENSOR_POSE, FIRST, SEEN)),
    (
        f"EDGE_SE3_PLANE_CALIB 0 6 1 {words(SEEN)} 0 1 0",
        "4 0 0 4 0 9",
        plane_error(*SENSOR_POSE, FIRST, SEEN),
    ),
    ("EDGE_PLANE 6 7 1 -1 -2 3", FOUR, SECOND - FIRST - SEEN),
    ("EDGE_PLANE_IDENTITY 6 7 1 -1 -2 3", FOUR, -SECOND - FIRST - SEEN),
    ("EDGE_PLANE_PARALLEL 6 7 1 -1 -2", THREE, (-SECOND - FIRST - SEEN)[:3]),
    ("EDGE_PLANE_PAERPENDICULAR 6 7 0 0 0", ONE, [FIRST[:3] @ SECOND[:3]]),
    ("EDGE_PLANE_PRIOR_NORMAL 6 0 0 1", THREE, -FIRST[:3] - [0, 0, 1]),
    ("EDGE_PLANE_PRIOR_DISTANCE 6 0.5", ONE, [2.5]),
    (
        "EDGE_V_V_GICP 0 1 1 2 3 0 0.6 0.8 4 5 6 0 0 1",
        THREE,
        ROTATION.inv().apply(OTHER_ROTATION.apply([4, 5, 6]) + OTHER_PLACE - PLACE) - [1, 2, 3],
    ),
]


@pytest.mark.parametrize(("line", "weights", "error"), ELSEWHERE, ids=[e[0] for e in ELSEWHERE])
def test_a_record_that_g2opy_lacks_has_its_writers_cost(read, tmp_path, line, weights, error):
    upper = np.zeros((len(error),) * 2)
    upper[np.triu_indices(len(error))] = weights.split()
    graph = read(f"{PLANES}{line} {weights}")
    assert cost(graph) == pytest.approx(error @ (upper + np.triu(upper, 1).T) @ error / 2, rel=1e-9)
    notes = assert_survives(graph, tmp_path)
    written = (tmp_path / "out.g2o").read_text()
    assert "2.0 0.1 0.5 0.9\n" in written
    is_hdls = any(part in line for part in ("PLANE_P", "IDENTITY", "PLANE 0", "VEC", "QUAT"))
    assert ["hdl_graph_slam" in note for note in notes] == [True] * is_hdls


@pytest.mark.parametrize(
    ("text", "twin"),
    [
        (f"EDGE_SE3 0 1 1 2 3 {TURN} {SIX}", f"EDGE_SE3:QUAT 0 1 1 2 3 {TURN} {SIX}"),
        (f"EDGE_SE3 0 1 1 2 3 0.1 0.2 0.3 {SIX}", f"EDGE3 0 1 1 2 3 0.1 0.2 0.3 {SIX}"),
        (
            "VERTEX_SE3 8 1 2 3 0.1 0.2 0.3\nEDGE_SE3 0 8 1 2 3 0 0 0",
            "VERTEX3 8 1 2 3 0.1 0.2 0.3\nEDGE3 0 8 1 2 3 0 0 0",
        ),
        (
            f"VERTEX_SE3:QUAT 8 0.1 0 0.2 0 0.6 0 0.8\nEDGE_SE3_CALIB 0 1 8 1 2 3 {TURN} {SIX}",
            f"EDGE_SE3_OFFSET 0 1 4 4 1 2 3 {TURN} {SIX}",
        ),
        (
            "EDGE_V_V_GICP 0 1 1 2 3 0 0 1 4 5 6 1 0 0",
            "EDGE_V_V_GICP 0 1 1 2 3 0 0 1 4 5 6 1 0 0 0.01 0 0 0.01 0 1",
        ),
        (
            "PARAMS_STEREOCAMERACALIB 9 0.1 0.2 0 0 0 0.6 0.8 500 520 320 240 0.3\n"
            "EDGE_PROJECT_DEPTH 0 2 9 300 200 5",
            "EDGE_PROJECT_DEPTH 0 2 0 300 200 5",
        ),
        (
            f"EDGE_SE3_LOTSOF_XYZ 1 3 || 1 1 2 3 {THREE}",
            f"EDGE_SE3_LOTSOF_XYZ 2 1 3 3 1 2 3 6 {THREE}",
        ),
    ],
)
def test_other_forms_of_a_record(read, tmp_path, text, twin):
    graph = read(SPATIAL + text)
    assert cost(graph) == pytest.approx(cost(read(SPATIAL + twin)))
    assert_survives(graph, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        f"{PLANAR}EDGE_SE2_LOTSOFXY 3 1 3 2 4 1 2 3 4 10 4 1 0 0 5 0 0 6 -1 7",
        f"{SPATIAL}EDGE_SE3_LOTSOF_XYZ 2 1 3 3 1 2 3 6 {THREE}",
    ],
)
def test_a_list_of_points_has_g2opys_cost(read, tmp_path, text):
    graph = read(text)
    assert cost(graph) == pytest.approx(g2o_cost(tmp_path / "graph.g2o"))
    ft.write(tmp_path / "out.g2o", graph)
    assert_g2o_loads(tmp_path / "out.g2o", graph, cost(graph))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"EDGE_SE2_LOTSOFXY 1 3 2 || 2 1 2 3 4 {FOUR}", "ties its points to each other"),
        ("EDGE_SE2_LOTSOFXY 1 3 2 || 2 1 2 3", "cut short"),
        ("EDGE_SE2_LOTSOFXY", "cut short"),
        (f"EDGE_SE2_OFFSET 0 1 3 2 1 2 3 {THREE}", "no PARAMS_SE2OFFSET record has the id 2"),
        (f"EDGE_SE3_PROJECT_XYZ:EXPMAP 0 1 2 3 {TWO}", "does not save its camera's intrinsics"),
        ("VERTEX_PLANE 9 0 0 0 1", "no normal"),
    ],
)
def test_a_record_that_cannot_be_used_is_named_with_its_line(read, line, complaint):
    with pytest.raises(ft.FormatError, match=f"graph.g2o:7: .*{complaint}"):
        read(PLANAR + line)


def test_a_sensors_offset_is_estimated_and_is_no_anchor(read):
    rng = np.random.default_rng(0)
    offset = ft.SE2.from_xytheta([0.3, -0.2, 0.4])
    poses = ft.SE2.exp(rng.normal(size=(5, 3)))
    lines = ["VERTEX_SE2 0 0 0 0"]
    for k, step in enumerate(poses[:-1].inverse() @ poses[1:], 1):
        lines.append(f"EDGE_SE2 {k} {k + 1} {words(step.to_xytheta())}")
        seen = offset.inverse() @ step @ offset
        lines.append(f"EDGE_SE2_CALIB {k} {k + 1} 0 {words(seen.to_xytheta())}")
    graph = read("\n".join(lines))
    assert graph.notes[-1].startswith("Fixed pose[1]:")
    found = ft.solve(graph)[graph.variables["offset"][0]]
    np.testing.assert_allclose(found.to_xytheta(), offset.to_xytheta(), atol=1e-8)


def test_a_level_floor_gives_the_tilt_its_own_sigma(read):
    rng = np.random.default_rng(0)
    lines = ["VERTEX_PLANE 9 0 0 1 0\nFIX 9"]
    for k, tilt in enumerate([0, 1e-9, 1e-3]):
        lines.append(f"VERTEX_SE3:QUAT {k} 0 0 1 {tilt} 0 0 1")
        lines.append(
            f"EDGE_SE3_PRIOR {k} 0 0 0 1 0 0 0 1 1 0 0 0 0 0 1 0 0 0 0 0 0 0 0 0 0 0 0 0 1"
        )
        for side in rng.normal(0, 0.01, 2) * [[1], [-1]]:
            lines.append(f"EDGE_SE3_PLANE {k} 9 {words(side)} 1 1 5000 0 0 5000 0 50")
    graph = read("\n".join(["PARAMS_SE3OFFSET 0 0 0 0 0 0 0 1", *lines]))
    solution = ft.solve(graph)
    assert solution.converged
    variances = np.diagonal(solution.covariance(graph.keys("pose")), axis1=1, axis2=2)
    np.testing.assert_allclose(variances[:, 2:5], [[0.01, 1e-4, 1e-4]] * 3, rtol=0.01)


def test_a_planar_prior_may_be_on_a_point(read):
    assert cost(read(f"{PLANAR}EDGE_PRIOR_SE2_XY 2 1.5 1.5 {TWO}")) == pytest.approx(2.5)


def test_points_alone_are_anchored(read):
    graph = read("EDGE_POINTXY 4 2 1 0\nEDGE_POINTXY 2 7 0 1")
    np.testing.assert_allclose(ft.solve(graph)[graph.keys("point")], [[0, 0], [-1, 0], [0, 1]])


def test_sensor_data_is_passed_over_with_a_note(read, tmp_path):
    scan = "ROBOTLASER1 0 -1.57 3.14 0.017 81.9 0.1 0 3 1.5 inf 2 0 0 0 0 1.1e9 host 1.1e9\n"
    graph = read(f"{PLANAR}{scan * 2}vertex_tag door 1 2 3\nEDGE_POINTXY 2 3 1 2 {TWO}")
    assert graph.factor_count == 1
    assert [note.partition(",")[0] for note in graph.notes[:2]] == [
        "Passed over 2 ROBOTLASER1 records",
        "Passed over 1 VERTEX_TAG records",
    ]
    assert "The ROBOTLASER1 records are not carried." in assert_survives(graph, tmp_path)


@pytest.mark.parametrize("line", [f"EDGE_SE3_PRIORXY 0 1 2 {TWO}", "EDGE_POINTXYZ_PRIOR 1 1 2 4"])
def test_a_position_is_written_as_g2os_own_prior(read, tmp_path, line):
    graph = read(SPATIAL + line)
    assert ft.write(tmp_path / "out.g2o", graph) == []
    assert_g2o_loads(tmp_path / "out.g2o", graph, cost(graph))


@pytest.mark.parametrize("first_id", [0, 2**31 - 5])
@pytest.mark.parametrize("group", [ft.SE2, ft.SE3])
def test_g2o_loads_whole_a_graph_built_in_python(group, first_id, tmp_path):
    rng = np.random.default_rng(0)
    size = group.point_size
    graph = ft.Graph()
    ids = first_id + np.arange(3)
    point = ft.Variables("tree", ft.Vec(size))[ids]
    pose = ft.Variables("x", group)[ids]
    graph.set(point, rng.normal(size=(3, size)))
    graph.set(pose, group.exp(rng.normal(size=(3, group.dim))))
    graph.fix(point[1])
    noise = ft.Noise.sigma(rng.uniform(1, 2, size))
    places = rng.normal(size=(3, size))
    graph.add(ft.position(pose, places, noise=noise))
    graph.add(ft.position(point, places, noise=noise))
    graph.add(ft.between(point[[0, 1, 2]], point[[1, 2, 0]], places, noise=noise))
    if group is ft.SE2:
        graph.add(ft.bearing(pose, point, [0.1, 0.2, 0.3], noise=UNIT))
    (note,) = ft.write(tmp_path / "out.g2o", graph)
    assert "one set of ids, so each tree" in note
    assert_g2o_loads(tmp_path / "out.g2o", graph, cost(graph))
    again = ft.read(tmp_path / "out.g2o")
    assert again.is_fixed(again.keys("point")).tolist() == [False, True, False]
    assert again.keys("pose").ids.tolist() == ids.tolist()


def test_a_file_without_vertices_gets_them(read, tmp_path):
    graph = read(
        "ODOMETRY 0 1 1 0 0.25 4 1 0 5 0 9\nLANDMARK 1 1 3 4 2 0 2\nLANDMARK 0 1 3 5 2 0 2"
    )
    ft.write(tmp_path / "out.g2o", graph)
    assert_g2o_loads(tmp_path / "out.g2o", graph, ft.solve(graph).initial_cost)
    graph.add(ft.bearing(graph.keys("pose")[0], graph.variables["point"][5], 0.5, noise=UNIT))
    assert "will not load the edges" in ft.write(tmp_path / "out.g2o", graph)[0]


def test_bearings_and_ranges_keep_their_optimum(tmp_path):
    graph = ft.read(data_file("landmarks/bearing_range_example.graph"))
    solution = ft.solve(graph)
    poses = graph.keys("pose")
    sigmas = np.sqrt(np.trace(solution.covariance(poses)[:, :2, :2], axis1=1, axis2=2))
    for start, share in ((solution, 1e-3), (None, 0.2)):
        assert "first order" in ft.write(tmp_path / "out.g2o", graph, start)[-1]
        found = ft.solve(ft.read(tmp_path / "out.g2o"))
        shifts = np.linalg.norm(found[poses].translation - solution[poses].translation, axis=1)
        assert (shifts <= share * sigmas).all()
