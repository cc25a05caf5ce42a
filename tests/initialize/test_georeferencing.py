"""From any frame and unit, a model reaches the optimum that it reaches from the right place."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft
from factree.geometry.cameras import bal_motion

POSE = ft.Variables("pose", ft.SE3)
POINT = ft.Variables("point", ft.Vec3)
BAL_CAMERA = ft.Variables("camera", ft.Vec(9))
UTM = np.array([5e5, 5e6, 100.0])
UP = np.array([0.0, 0.0, 1.0])
LENS = ft.PinholeCamera([900, 900, 0, 0])
sigma = ft.Noise.sigma

_rng = np.random.default_rng(1)
POSES = ft.SE3.from_parts(
    translation=np.c_[np.arange(9) % 3 * 15, np.arange(9) // 3 * 15, _rng.uniform(35, 45, 9)],
    rotation=ft.SO3.from_rpy(_rng.normal([np.pi, 0, 0], 0.05, (9, 3))),
)
POINTS = _rng.uniform([0, 0, 0], [30, 30, 8], (60, 3))
SEER, SEEN = np.nonzero(_rng.random((9, 60)) < 0.8)
PIXELS = LENS.project(POSES[SEER].inverse() @ POINTS[SEEN]) + _rng.normal(0, 0.5, (len(SEEN), 2))
FIXES = POSES.translation + UTM
IS_CONTROL = SEEN < 4


@ft.factor
def gravity(pose: ft.SE3, up: ft.Vec3):
    return pose.rotation @ up - UP


@ft.factor
def horizontal_fix(pose: ft.SE3, fix: ft.Vec2):
    return pose.translation[:2] - fix


@ft.factor
def own_projection(pose: ft.SE3, point: ft.Vec3, pixel: ft.Vec2):
    return LENS.project(pose.inverse() @ point) - pixel


@ft.factor
def bal_centre(camera: ft.Vec(9), fix: ft.Vec3):
    return -(ft.SO3.exp(camera[:3]).inverse() @ camera[3:6]) - fix


def control_points(graph):
    known = POINTS[SEEN[IS_CONTROL]] + UTM
    seers = POSE[SEER[IS_CONTROL]]
    graph.add(ft.projection(seers, LENS, known, PIXELS[IS_CONTROL], noise=sigma(0.5)))


def control_points_and_fixes(graph):
    control_points(graph)
    graph.add(ft.position(POSE[0:9], FIXES, noise=sigma(3.0)))


def own_control_points_and_fixes(graph):
    known = POINTS[SEEN[IS_CONTROL]] + UTM
    graph.add(own_projection(POSE[SEER[IS_CONTROL]], known, PIXELS[IS_CONTROL], noise=sigma(0.5)))
    graph.add(ft.position(POSE[[0, 8]], FIXES[[0, 8]], noise=sigma(3.0)))


def fixed_control_points(graph):
    graph.set(POINT[0:4], POINTS[:4] + UTM)
    graph.fix(POINT[0:4])


def two_fixes_and_gravity(graph):
    graph.add(ft.position(POSE[[0, 8]], FIXES[[0, 8]], noise=sigma(0.3)))
    graph.add(gravity(POSE[0:9], POSES.rotation.inverse() @ UP, noise=sigma(0.01)))


def horizontal_fixes_and_one_point(graph):
    graph.add(horizontal_fix(POSE[0:9], FIXES[:, :2], noise=sigma(0.3)))
    graph.add(ft.prior(POINT[0], POINTS[0] + UTM, noise=sigma(0.1)))


def linear_factors_and_gravity(graph):
    for point in (0, 1):
        graph.add(
            ft.linear_factor({POINT[point]: np.eye(3)}, POINTS[point] + UTM, noise=sigma(0.1))
        )
    graph.add(gravity(POSE[0:9], POSES.rotation.inverse() @ UP, noise=sigma(0.01)))


def in_frame(scale, rotation, shift):
    poses = ft.SE3.from_parts(
        translation=scale * (rotation @ POSES.translation) + shift,
        rotation=rotation @ POSES.rotation,
    )
    return poses, scale * (rotation @ POINTS) + shift


def frames(count):
    """The right one, then random ones."""
    yield in_frame(1, ft.SO3.identity(), UTM)
    for seed in range(count):
        turn = ft.SO3.from_scipy(Rotation.random(random_state=seed))
        yield in_frame((0.003, 0.2, 40)[seed % 3], turn, 10.0 * seed)


@pytest.mark.parametrize(
    "add_absolute_factors",
    [
        control_points,
        control_points_and_fixes,
        own_control_points_and_fixes,
        fixed_control_points,
        two_fixes_and_gravity,
        horizontal_fixes_and_one_point,
        linear_factors_and_gravity,
    ],
)
def test_every_frame_leads_to_the_same_optimum(add_absolute_factors):
    solutions = []
    for poses, points in frames(6):
        graph = ft.Graph()
        graph.set(POSE[0:9], poses)
        graph.set(POINT[0:60], points)
        graph.add(ft.projection(POSE[SEER], LENS, POINT[SEEN], PIXELS, noise=sigma(0.5)))
        add_absolute_factors(graph)
        solutions.append(ft.solve(graph, initialize=bool(solutions)))
    for solution in solutions[1:]:
        assert solution.converged
        assert solution.iterations <= 2 * solutions[0].iterations + 5
        assert solution.cost == pytest.approx(solutions[0].cost, rel=1e-6)
        np.testing.assert_allclose(solution[POSE[0:9]].translation, FIXES, atol=0.5, rtol=0)


def bal_model(poses, points, fixes):
    graph = ft.Graph()
    graph.set(BAL_CAMERA[0:9], np.c_[bal_motion(poses), np.tile([900.0, 0, 0], (9, 1))])
    graph.fix(BAL_CAMERA[0:9], [6, 7, 8])
    graph.set(POINT[0:60], points)
    pixels = PIXELS * [1, -1]
    graph.add(ft.bal_projection(BAL_CAMERA[SEER], POINT[SEEN], pixels, noise=sigma(0.5)))
    return graph, graph.add(bal_centre(BAL_CAMERA[0:9], fixes, noise=sigma(0.1)))


def test_bal_cameras_reach_the_same_optimum_at_map_coordinates_as_at_the_origin():
    near = ft.solve(bal_model(POSES, POINTS, FIXES - UTM)[0])
    for poses, points in frames(3):
        graph, fixes = bal_model(poses, points, FIXES)
        far = ft.solve(graph)
        assert far.converged
        assert far.iterations <= 2 * near.iterations + 5
        assert far.cost == pytest.approx(near.cost, rel=1e-6)
        assert sum(far.costs(each).sum() for each in far.factors) == pytest.approx(far.cost)
        assert abs(far.residuals(fixes)).max() < 0.3
        np.testing.assert_allclose(far[POINT[0:60]] - UTM, near[POINT[0:60]], atol=1e-3)
