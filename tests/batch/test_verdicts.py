"""A solve that says "converged" is at the optimum, and one that is at the optimum says so."""

import numpy as np
import pytest

import factree as ft
from tests.differential.batch_scenarios import KINDS, LINEAR_SOLVERS, decay, scenario_of
from tests.support.oracles import UNIT, data_file
from tests.support.scenes import CAMERA, POINT, POSE, displaced_survey, pinhole_scene

sigma = ft.Noise.sigma


@pytest.mark.parametrize("seed", range(2, 8))
@pytest.mark.parametrize("kind", KINDS)
def test_every_linear_solver_reaches_the_optimum_of_the_oracle(kind, seed):
    scenario = scenario_of(kind, seed)
    for solver in LINEAR_SOLVERS:
        verdict = scenario.judge(solver)
        assert verdict.grade == "right", (solver, verdict, scenario.traits)


@ft.factor
def falling(curve: ft.Vec3, time: ft.Scalar, seen: ft.Scalar):
    return curve[0] * np.exp(-curve[1] * time) + curve[2] - seen


@pytest.mark.parametrize(("count", "is_bounded"), [(1, False), (1, True), (16, False)])
def test_the_slopes_of_a_wild_start_do_not_stall_a_fit(count, is_bounded):
    curves = ft.Variables("curve", ft.Vec3)
    ids = np.arange(count)
    times = np.linspace(0, 4, 15)[np.newaxis]
    graph = ft.Graph()
    graph.set(curves[ids], [1, -20, 0.5])
    if is_bounded:
        graph.bound(curves[ids], lower=-100)
    graph.add(falling(curves[ids[:, np.newaxis]], times, 5 - np.exp(0.3 * times), noise=sigma(0.1)))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution[curves[ids]] == pytest.approx(np.tile([-1, -0.3, 5], (count, 1)))


def test_a_parameter_that_has_no_slope_at_the_start_is_fitted_too():
    curve = ft.Variables("curve", ft.Vec3)[0]
    times = np.linspace(0, 4, 15)
    graph = ft.Graph()
    graph.set(curve, np.zeros(3))
    graph.add(falling(curve, times, 4 * np.exp(-2 * times) + 0.3, noise=sigma(0.1)))
    assert ft.solve(graph)[curve] == pytest.approx([4, 2, 0.3])


@pytest.mark.parametrize(
    ("shift", "turn", "scale"), [(1e3, 0, 1), (5e6, 0, 1), (30, 3.1, 0.01), (5e6, 1.5, 100)]
)
def test_a_reconstruction_is_georeferenced_from_any_frame(shift, turn, scale):
    in_place = ft.solve(displaced_survey(), linear_solver="qr", initialize=False)
    graph = displaced_survey(shift, turn, scale)
    for solver in LINEAR_SOLVERS:
        solution = ft.solve(graph, linear_solver=solver)
        assert (solution.converged, solution.start) == (True, "alignment")
        assert solution.cost == pytest.approx(in_place.cost, rel=1e-6)
        np.testing.assert_allclose(solution[POINT[0:60]], in_place[POINT[0:60]], atol=0.01)


def test_fixes_that_are_vaguer_than_the_scene_is_large_still_place_it():
    in_place = ft.solve(displaced_survey(fix_sigma=10))
    solution = ft.solve(displaced_survey(0, np.pi, 3, fix_sigma=10))
    assert (solution.converged, solution.start) == (True, "alignment")
    np.testing.assert_allclose(solution[POINT[0:60]], in_place[POINT[0:60]], atol=0.05)


def test_holding_the_gauge_of_a_real_model_leaves_its_optimum():
    graph = ft.read(data_file("colmap/gazebo_binary"))
    anchor, _ = ft.fix_gauge(graph)
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost == pytest.approx(13963.1, abs=0.05)
    np.testing.assert_array_equal(solution[anchor].params, graph[anchor].params)


def test_two_poses_with_a_free_roll_converge():
    costs = []
    for seed in range(30):
        graph = ft.Graph()
        rng = np.random.default_rng(seed)
        for k in range(2):
            graph.add(ft.position(POSE[k], rng.normal([2 * k, 0, 0], 0.1), noise=sigma(0.1)))
            guess = ft.SE3.exp([2 * k, 0, 0, 0, 0, 0]) @ ft.SE3.exp(rng.normal(0, 0.1, 6))
            graph.set(POSE[k], guess)
        step = ft.SE3.exp([2, 0, 0, 0, 0, 0])
        graph.add(ft.between(POSE[0], POSE[1], step, noise=sigma([0.2] * 3 + [0.1] * 3)))
        solution = ft.solve(graph)
        assert solution.converged
        assert "not unique" in solution.reason
        assert "NaN" not in solution.reason
        costs.append(solution.cost)
    assert costs[0] == pytest.approx(0.15755962, abs=1e-8)  # by GTSAM


def drive_with_zero_fixes(count, zero_count):
    """In UTM coordinates. A receiver without a fix gives (0, 0)."""
    x = ft.Variables("x", ft.SE2)
    graph = ft.Graph()
    rng = np.random.default_rng(1)
    headings = 2 + rng.normal(0, 0.05, count).cumsum()
    places = np.c_[np.cos(headings), np.sin(headings)].cumsum(axis=0) + np.array([5e5, 5e6])
    truth = ft.SE2.from_xytheta(np.c_[places, headings])
    sigmas = [0.05, 0.05, 0.005]
    steps = (truth[:-1].inverse() @ truth[1:]).retract(rng.normal(0, sigmas, (count - 1, 3)))
    graph.add(ft.between(x[0 : count - 1], x[1:count], steps, noise=sigma(sigmas)))
    fixes = rng.normal(places[::5], 1.0)
    fixes[rng.choice(len(fixes), zero_count, replace=False)] = 0
    graph.add(ft.position(x[0:count:5], fixes, noise=sigma(1.0), loss=ft.Huber(1.3)))
    return graph, x[0:count], truth


def test_a_few_fixes_at_zero_do_not_draw_the_start_there():
    graph, poses, truth = drive_with_zero_fixes(3000, 3)
    solution = ft.solve(graph)
    assert solution.converged
    assert abs(solution[poses].translation - truth.translation).max() < 2


def test_the_constant_cost_of_many_outliers_does_not_loosen_the_tolerance():
    graph, poses, truth = drive_with_zero_fixes(10_000, 200)
    graph.set(poses, ft.SE2.from_parts(translation=truth.translation + 5, rotation=truth.rotation))
    solution = ft.solve(graph)
    tight = ft.solve(graph, tolerance=1e-14)
    assert solution.converged
    assert abs(solution[poses].translation - tight[poses].translation).max() < 0.02


@pytest.mark.parametrize("solver", ["auto", "dense-schur", "conjugate-gradients"])
def test_unrelated_variables_do_not_change_a_result(solver):
    model = ft.Variables("model", ft.Vec2)
    other = ft.Variables("other", ft.Scalar)
    graph = ft.Graph()
    rng = np.random.default_rng(0)
    times = np.linspace(0, 4, 40)
    graph.set(model[0], [1.0, 2.0])
    graph.add(decay(model[0], times, rng.normal(3 * np.exp(-times / 2), 0.3), noise=UNIT))
    alone = ft.solve(graph)[model[0]]
    for _ in range(2):
        graph.add(ft.prior(other[0:5000], rng.normal(0, 100, 5000), noise=UNIT))
    np.testing.assert_allclose(ft.solve(graph, linear_solver=solver)[model[0]], alone, rtol=1e-6)


@pytest.mark.parametrize("solver", LINEAR_SOLVERS)
def test_every_linear_solver_says_whether_the_optimum_is_unique(solver):
    graph = ft.simulate_bundle(6, 100).graph
    assert "not unique" in ft.solve(graph, linear_solver=solver).reason
    ft.fix_gauge(graph)
    assert "not unique" not in ft.solve(graph, linear_solver=solver).reason


def test_a_free_roll_that_leaves_no_small_pivot_is_reported():
    scenario = scenario_of("survey", 13)
    assert scenario.traits["frame"] == "two fixes"
    assert scenario.judge("sparse-schur").grade == "right"


def test_a_second_start_that_loses_leaves_no_false_free_direction():
    verdict = scenario_of("drive", 36).judge("qr")
    assert verdict.iterations > 15
    assert verdict.grade == "right"


def test_precise_rotations_far_from_the_origin_are_not_taken_for_rounding():
    scenario = scenario_of("drive", 241)
    assert (scenario.traits["origin"], scenario.traits["spread of sigma"]) == (5e6, 5)
    assert scenario.judge("auto").grade == "right"


@pytest.mark.parametrize("solver", LINEAR_SOLVERS)
@pytest.mark.parametrize("has_factor", [False, True], ids=["no factor", "zero Jacobian"])
def test_a_variable_that_nothing_measures_is_not_unique(solver, has_factor):
    model = ft.Variables("model", ft.Vec2)
    graph = ft.Graph()
    graph.set(model[0:2], [1.0, 2.0])
    graph.add(ft.prior(model[0], [3.0, 4.0], noise=UNIT))
    if has_factor:
        graph.add(ft.linear_factor({model[1]: np.zeros((1, 2))}, [1.0], noise=UNIT))
    assert "not unique" in ft.solve(graph, linear_solver=solver).reason
    graph.fix(model[1])
    assert "not unique" not in ft.solve(graph, linear_solver=solver).reason


@pytest.mark.parametrize("solver", ["auto", "cholesky"])
@pytest.mark.parametrize("far", [(1e3, 0, 1e4), (1e5, 1e5, 1e6), (5e5, 0, 5e6)])
def test_a_descent_that_ends_with_points_on_its_cameras_has_not_converged(far, solver):
    """Control points far ahead shrink the model to a point, which can then go nowhere."""
    graph, _, points = pinhole_scene(count=20)
    graph.fix(CAMERA[0])
    poses = graph[POSE[0:6]]
    images = np.arange(6).repeat(4)
    control = np.tile(points[:4], (6, 1))
    pixels = graph[CAMERA[0]].project(poses[images].inverse() @ control)
    graph.add(ft.position(POSE[0:6], poses.translation + far, noise=sigma(3.0)))
    graph.add(ft.projection(POSE[images], CAMERA[0], control + far, pixels, noise=sigma(0.5)))
    solution = ft.solve(graph, linear_solver=solver, initialize=False)
    assert solution.converged == (solution.cost < 1e4)
