"""Camera models, projections, triangulation and the gauge."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft
from factree.geometry.cameras import MODELS, bal_motion, bal_pose, bal_project
from tests.support.oracles import UNIT, assert_derivatives_match
from tests.support.scenes import CAMERA, POINT, POSE, pinhole_scene

TYPICAL = {"f": 510, "fx": 500, "fy": 520, "cx": 320, "cy": 240, "omega": 0.7, "baseline": 0.5}
TYPICAL |= {"alpha": 0.6, "beta": 1.1, "k": -0.03, "w": 640, "h": 480}


def some_camera(kind, rng):
    return kind([TYPICAL.get(name, rng.normal(0, 0.02)) for name in kind.names])


@pytest.mark.parametrize("model", MODELS)
def test_each_model_projects_as_colmap_does(model):
    pycolmap = pytest.importorskip("pycolmap")
    rng = np.random.default_rng(0)
    camera = some_camera(ft.Camera.named(model), rng)
    points = np.vstack([rng.uniform([-2, -2, 2], [2, 2, 5], (50, 3)), [0, 0, 3], [1, 1, -2]])
    theirs = pycolmap.Camera(model=model, width=640, height=480, params=camera.params)
    assert ",".join(camera.names) == theirs.params_info.replace(" ", "")
    np.testing.assert_allclose(camera.project(points), theirs.img_from_cam(points), atol=1e-9)


@pytest.mark.parametrize("kind", [*MODELS.values(), ft.StereoCamera])
def test_unproject_undoes_project(kind):
    rng = np.random.default_rng(1)
    camera = some_camera(kind, rng)
    points = rng.uniform([-1, -1, 2], [1, 1, 5], (20, 3))
    expected = points if kind is ft.StereoCamera else points / camera.depth(points)[:, np.newaxis]
    np.testing.assert_allclose(camera.unproject(camera.project(points)), expected, atol=1e-9)


@pytest.mark.parametrize("point", [[0.4, -0.7, 3], [0, 0, 3]])
@pytest.mark.parametrize(
    "model",
    [
        "FULL_OPENCV",
        "THIN_PRISM_FISHEYE",
        "FOV",
        "RAD_TAN_THIN_PRISM_FISHEYE",
        "DIVISION",
        "EUCM",
        "EQUIRECTANGULAR",
    ],
)
def test_derivatives_also_on_the_axis(model, point):
    rng = np.random.default_rng(2)
    kind = ft.Camera.named(model)
    pose = ft.SE3.exp(rng.normal(0, 0.5, 6))
    values = [pose, some_camera(kind, rng), pose @ np.array(point, float), np.array([300.0, 200])]
    assert_derivatives_match(ft.projection, values, 3)


def test_panoramas_see_all_round_and_across_their_seam(tmp_path):
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    camera = ft.EquirectangularCamera([640, 320])
    lens = ft.Variables("camera", ft.EquirectangularCamera)[0]
    poses = ft.SE3.exp(rng.normal(0, 0.5, (4, 6)))
    points = rng.normal(0, 4, (30, 3))
    points[0] = poses[1] @ np.array([1e-3, 0.5, -4])
    views, ids = np.divmod(np.arange(120), 30)
    pixels = camera.project(poses[views].inverse() @ points[ids])
    pixels[30, 0] += 0.5 - 640
    assert 0 < pixels[30, 0] < 0.5
    graph.set(POSE[0:4], poses)
    graph.set(lens, camera)
    seen = graph.add(ft.projection(POSE[views], lens, POINT[ids], pixels, noise=UNIT))
    ft.triangulate(graph)
    np.testing.assert_allclose(graph[POINT[1:30]], points[1:], atol=1e-9)
    graph.set(POINT[0], points[0])
    assert not ft.behind_camera(graph, seen).any()

    ft.write(tmp_path / "model", graph, format="colmap-text")
    assert "EQUIRECTANGULAR 640 320" in (tmp_path / "model" / "cameras.txt").read_text()
    solution = ft.solve(ft.read(tmp_path / "model"))
    assert solution.converged
    assert solution.cost < solution.initial_cost == pytest.approx(0.5**2 / 2)
    assert solution[lens].params.tolist() == [640, 320]
    with pytest.raises(ft.FormatError, match="cannot hold the model of EQUIRECTANGULAR"):
        ft.write(tmp_path / "scene.bal", graph)


def test_bal_model_follows_its_formula_behind_the_camera_too():
    rng = np.random.default_rng(3)
    cameras = rng.normal([0] * 6 + [500, 0, 0], [1] * 7 + [0.01, 0.001], (30, 9))
    points = rng.normal(0, 3, (30, 3))
    seen = Rotation.from_rotvec(cameras[:, :3]).apply(points) + cameras[:, 3:6]
    plane = -seen[:, :2] / seen[:, 2:]
    square = (plane**2).sum(axis=1)
    scale = cameras[:, 6] * (1 + cameras[:, 7] * square + cameras[:, 8] * square**2)
    np.testing.assert_allclose(bal_project(cameras, points), scale[:, None] * plane, rtol=1e-9)
    np.testing.assert_allclose(bal_pose(cameras).inverse() @ points, seen * [1, -1, -1], atol=1e-12)
    again = np.hstack([bal_motion(bal_pose(cameras)), cameras[:, 6:]])
    np.testing.assert_allclose(bal_project(again, points), scale[:, None] * plane, rtol=1e-7)


@pytest.mark.parametrize("linear_solver", ["auto", "cholesky"])
@pytest.mark.parametrize("depth", [0.0, -3.0])
def test_a_start_that_is_not_in_front_is_refused_and_can_be_removed(depth, linear_solver):
    graph, seen, _ = pinhole_scene()
    graph.set(POSE[0], ft.SE3.identity())
    graph.set(POINT[3], [0.1, 0.2, depth])
    with pytest.raises(ft.NumericalError, match=r"point\[3\].*not in front of the camera"):
        ft.solve(graph, linear_solver=linear_solver)
    behind = ft.behind_camera(graph, seen)
    assert set(graph.keys_of(seen[behind])[2].ids) == {3}
    graph.remove(seen[behind])
    assert ft.solve(graph, linear_solver=linear_solver, max_iterations=2).cost < np.inf


def test_a_point_never_goes_behind_to_lower_the_cost():
    """These two rays diverge: they meet only behind the cameras."""
    graph = ft.Graph()
    graph.set(POINT[0], [0.5, 0, 4])
    poses = ft.SE3.from_xyz_xyzw([[0, 0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 0, 0, 1]])
    camera = ft.PinholeCamera([500, 500, 0, 0])
    seen = graph.add(ft.projection(poses, camera, POINT[0], [[-50, 0], [50, 0]], noise=UNIT))
    solution = ft.solve(graph)
    assert not ft.behind_camera(graph, seen, solution).any()
    assert solution.cost == pytest.approx(2500, rel=1e-3)


def test_zero_depth_in_the_bal_model_names_the_observation():
    graph = ft.simulate_bundle(4, 30).graph
    camera = graph.variables["camera"]
    point = graph.variables["point"]
    graph.set(camera[0:4], [0, 0, 0, 0, 0, 0, 500, 0, 0])
    graph.set(point[7], [1, 1, 0])
    with pytest.raises(ft.NumericalError, match=r"bal_projection factor \d+ on .*point\[7\]"):
        ft.solve(graph)


def test_a_stereo_camera_needs_its_own_factor():
    with pytest.raises(ft.ShapeError, match="stereo_projection"):
        ft.projection(POSE[0], ft.StereoCamera([1, 1, 0, 0, 1]), POINT[0], [0, 0], noise=UNIT)


def test_triangulation_finds_exact_points_and_places_lone_ones():
    graph, _, truth = pinhole_scene(noise=0, perturbation=0, set_points=False)
    graph.add(ft.projection(POSE[1], CAMERA[0], POINT[999], [300, 200], noise=UNIT))
    ft.triangulate(graph)
    np.testing.assert_allclose(graph[POINT[0 : len(truth)]], truth, atol=1e-7)
    lone = graph[POSE[1]].inverse() @ graph[POINT[999]]
    np.testing.assert_allclose(graph[CAMERA[0]].project(lone), [300, 200], atol=1e-6)
    assert 4 < np.linalg.norm(lone) < 9


def test_triangulation_in_the_bal_model_replaces_the_points_asked_for():
    graph, _, points = ft.simulate_bundle(5, 40, pixel_sigma=0, start_error=0)
    keys = graph.keys("point")
    graph.set(keys, np.zeros(3))
    ft.triangulate(graph, keys[:30])
    np.testing.assert_allclose(graph[keys[:30]], points[:30], atol=1e-6)
    assert not graph[keys[30:]].any()


@pytest.mark.parametrize("is_bal", [False, True])
def test_fixing_the_gauge_keeps_the_cost_and_gives_covariances(is_bal):
    graph = ft.simulate_bundle(6, 150).graph if is_bal else pinhole_scene()[0]
    free = ft.solve(graph, tolerance=1e-12)
    with pytest.raises(ft.UnderconstrainedError, match="3 translations, 3 rotations, 1 scale"):
        free.covariance(graph.keys("point"))
    anchor, _ = ft.fix_gauge(graph)
    held = ft.solve(graph, tolerance=1e-12)
    assert held.cost == pytest.approx(free.cost, rel=1e-9)
    assert not held.covariance(anchor)[:6].any()
    assert (np.linalg.eigvalsh(held.covariance(graph.keys("point"))) > 0).all()


def test_calibration_errors_are_as_large_as_their_standard_deviations():
    scores = []
    for seed in range(12):
        graph, _, truth = pinhole_scene(seed=seed)
        graph.set(POINT[0 : len(truth)], truth)
        graph.fix(POINT[0 : len(truth)])
        solution = ft.solve(graph)
        error = solution[CAMERA[0]].params - [500, 520, 320, 240, -0.1, 0.02, 0, 0]
        scores.append(error @ np.linalg.solve(solution.covariance(CAMERA[0]), error))
    assert 5 < np.mean(scores) < 11  # chi-square with 8 degrees of freedom
