"""Inertial and navigation factors in graphs and smoothers, and the examples on real sensors."""

import pickle

import numpy as np
import pytest
from scipy.stats import chi2

import factree as ft
from examples import kitti, plaza, victoria_park, visual_inertial
from examples.kitti import b, v, x
from tests.imu.test_preintegration import BIAS, IMU, MOUNTED, readings
from tests.support import consistency, euroc
from tests.support.places import DATA

needs_data = pytest.mark.skipif(not DATA.exists(), reason=f"needs {DATA}; set FACTREE_DATA")
EXACT = ft.Noise.sigma(1e-3)
ANTENNA = np.array([0.3, -0.5, 1.0])


def chain(imu, run, step, order=slice(None), **options):
    """A graph of IMU factors with no values, and the samples that are its keyframes."""
    at = np.arange(0, len(run.times), step)
    motions = imu.preintegrate(run.times, **readings(run), keyframes=run.times[at], **options)
    graph = ft.Graph()
    i = np.arange(len(motions))[order]
    motions = motions[order]
    graph.add(motions.factors(x[i], v[i], x[i + 1], v[i + 1], b[i]))
    graph.add(motions.bias_walk(b[i], b[i + 1]))
    return graph, at


def test_states_without_values_are_dead_reckoned_in_any_order():
    run = ft.simulate_imu(MOUNTED, 20, bias=BIAS, noisy=False)
    graph, at = chain(MOUNTED, run, 20, np.random.default_rng(0).permutation(200), bias=BIAS)
    with pytest.raises(ft.MissingValueError, match=r"x\[0..200\]"):
        ft.solve(graph)
    graph.set(x[0], run.poses[0])
    graph.set(v[0], run.velocities[0])
    start = ft.solve(graph, max_iterations=0)
    assert start.cost < 1e-9
    assert abs(start[x[0:201]].local(run.poses[at])).max() < 0.01
    assert np.allclose(start[b[200]], BIAS)


def test_velocities_are_guessed_from_poses_and_biases_from_their_neighbours():
    run = ft.simulate_imu(IMU, 5, bias=BIAS / 10, noisy=False)
    graph, at = chain(IMU, run, 20)
    graph.set(x[0:51], run.poses[at])
    graph.set(b[0], BIAS / 10)
    start = ft.solve(graph, max_iterations=0)
    assert np.allclose(start[v[0:51]], run.velocities[at], atol=1e-4)
    assert np.allclose(start[b[0:51]], BIAS / 10)


def test_a_large_unknown_bias_and_heading_are_found_from_fixes():
    """Dead reckoning is then kilometres off, and a descent from it alone fails."""
    bias = np.array([0.1, -0.1, 0.1, 0.08, -0.04, 0.08])
    run = ft.simulate_imu(IMU, 400, bias=bias)
    graph, at = chain(IMU, run, 100)
    graph.set(x[0], run.poses[0].retract([0, 0, 0, 0, 0, 1.0]))
    graph.set(v[0], [0, 0, 0])
    graph.add(ft.prior(b[0], np.zeros(6), noise=ft.Noise.sigma(0.1)))
    fixes = run.poses[at] @ ANTENNA + np.random.default_rng(0).normal(0, 0.02, (len(at), 3))
    graph.add(ft.position_fix(x[0 : len(at)], fixes, ANTENNA, noise=ft.Noise.sigma(0.02)))
    solution = ft.solve(graph)
    assert (solution.converged, solution.start) == (True, "growth")
    assert abs(solution[x[0 : len(at)]].local(run.poses[at])).max() < 0.06
    assert np.allclose(solution[b[100]], run.biases[at[100]], atol=[0.03] * 3 + [5e-4] * 3)


def test_gravity_and_a_constant_bias_can_be_estimated():
    run = ft.simulate_imu(MOUNTED, 10, bias=BIAS, noisy=False)
    g = ft.Variables("g", ft.Vec3)
    motions = MOUNTED.preintegrate(run.times, **readings(run), keyframes=run.times[::20])
    graph = ft.Graph()
    graph.set(x[0:101], run.poses[::20])
    graph.fix(x[0:101])
    graph.set(g[0], [0, 0, 0])
    graph.add(motions.factors(x[0:100], v[0:100], x[1:101], v[1:101], b[0], gravity=g[0]))
    solution = ft.solve(graph)
    assert np.allclose(solution[g[0]], MOUNTED.gravity, atol=2e-3)
    assert np.allclose(solution[b[0]], BIAS, atol=2e-3)


def test_navigation_factors_vanish_on_a_differentiated_path():
    mounting = MOUNTED.mounting
    rate = np.array([0.3, -0.2, 0.5])
    velocity = np.array([1, 2, 0.5])
    pose = ft.SE3.exp([1, 2, 3, 0.4, -0.7, 1.1])
    twist = np.concatenate([pose.rotation.inverse() @ velocity, rate])
    before, after = (pose.retract(time * twist) @ mounting for time in (-1e-5, 1e-5))
    in_world = (after.translation - before.translation) / 2e-5
    in_sensor = before.local(after) / 2e-5
    arm = mounting.translation
    for factors in (
        ft.velocity_fix(pose, v[0], in_world, arm, rate, noise=EXACT),
        ft.sensor_velocity(pose, v[0], in_sensor[:3], mounting, rate, noise=EXACT),
        ft.body_velocity(pose, v[0], twist[:3], noise=EXACT),
    ):
        graph = ft.Graph()
        graph.set(v[0], [0, 0, 0])
        graph.add(factors)
        assert np.allclose(ft.solve(graph)[v[0]], velocity)


def test_a_lever_arm_can_be_estimated_in_the_plane():
    arm = ft.Variables("arm", ft.Vec2)
    poses = ft.SE2.from_xytheta([[1, 2, np.pi / 2], [0, 0, np.pi]])
    graph = ft.Graph()
    graph.set(arm[0], [0, 0])
    graph.add(ft.position_fix(poses, [[0, 5], [-3, -1]], arm[0], noise=EXACT))
    assert np.allclose(ft.solve(graph)[arm[0]], [3, 1])
    with pytest.raises(ft.ShapeError, match="`measured` has 3 components, not 2"):
        ft.position_fix(x[0], [1, 2], ANTENNA, noise=EXACT)


def test_inertial_graphs_and_smoothers_are_saved_whole(tmp_path):
    run = ft.simulate_imu(IMU, 2)
    graph, _ = chain(IMU, run, 40)
    for keys, value in ((x[0], run.poses[0]), (v[0], run.velocities[0]), (b[0], np.zeros(6))):
        graph.add(ft.prior(keys, value, noise=EXACT))
    graph.add(ft.position_fix(x[10], run.poses[-1] @ ANTENNA, ANTENNA, noise=EXACT))
    ft.save(tmp_path / "graph.ft", graph)
    for copy in (ft.load(tmp_path / "graph.ft"), pickle.loads(pickle.dumps(graph))):
        assert ft.solve(copy).cost == ft.solve(graph).cost > 0

    *_, (smoother, k, _) = visual_inertial.fly(1.5)
    ft.save(tmp_path / "smoother.ft", smoother)
    restored = ft.load(tmp_path / "smoother.ft", factors=[visual_inertial.view])
    assert np.array_equal(restored.covariance(v[k]), smoother.covariance(v[k]))


@pytest.mark.parametrize("job", consistency.JOBS)
def test_errors_are_as_large_as_the_covariance_says(job):
    runs = 30
    low, high = chi2.interval(0.999, 15 * runs)
    assert low < sum(consistency.JOBS[job](3.0, seed) for seed in range(runs)) < high


@needs_data
def test_euroc_is_predicted_as_well_as_by_gtsam():
    flight = euroc.Euroc.load()
    ours = flight.errors(*euroc.predict_ours(flight))
    assert (ours < [0.04, 0.003, 0.07]).all()
    pytest.importorskip("gtsam")
    from tests.support import gtsam_inertial

    assert (ours < 1.02 * flight.errors(*gtsam_inertial.predict(flight))).all()


@needs_data
def test_euroc_at_rest_gives_the_true_tilt_and_gyroscope_bias():
    flight = euroc.Euroc.load()
    rest = flight.imu.at_rest(flight.stamps[:600], **readings(flight, slice(600)), time_unit="ns")
    up, true_up = (r.inverse() @ [0, 0, 1] for r in (rest.rotation, flight.poses[0].rotation))
    assert np.linalg.norm(up - true_up) < 0.02
    assert np.allclose(rest.bias[3:], flight.biases[0, 3:], atol=2e-3)


@needs_data
def test_the_kitti_example(tmp_path):
    errors = kitti.main(DATA, tmp_path / "drive.tum")
    assert errors["batch"] < 0.75
    assert errors["live"] < 3.5
    drive = kitti.load(DATA)
    assert np.array_equal(np.loadtxt(tmp_path / "drive.tum")[:, 0], drive.fix_times)
    with pytest.raises(ft.InvalidValueError, match=r"gap of 1\.9196 s before sample 1,"):
        drive.imu.preintegrate(drive.times, **readings(drive), keyframes=drive.times[[0, 99]])


@needs_data
def test_kitti_converges_across_long_outages(monkeypatch):
    monkeypatch.setattr(kitti, "USE_EVERY", 45)
    solution = ft.solve(kitti.graph_of(kitti.load(DATA)))
    assert solution.converged
    assert solution.cost < 4000


@needs_data
def test_the_plaza_example():
    assert max(plaza.main(DATA).values()) < 0.3


@needs_data
def test_the_victoria_park_example():
    results = victoria_park.main(DATA, 1900)
    assert results["agreement"] > 0.95
    assert max(results["live"], results["batch"]) < 0.5


def test_the_visual_inertial_example():
    drift, mean_square = visual_inertial.main(5)
    assert drift < 0.05
    assert 5 < mean_square < 30


@pytest.mark.parametrize("seed", [0, 13])
def test_a_batch_solve_from_no_guess_bridges_long_outages(seed):
    """A quick descent from dead reckoning ends at ten times the least cost."""
    flight = consistency.Flight(600.0, seed, "outages")
    graph = flight.graph()
    found = ft.solve(graph)
    flight.set_truth(graph)
    assert found.cost == pytest.approx(ft.solve(graph, initialize=False).cost, rel=1e-4)
