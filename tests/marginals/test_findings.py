"""Covariances beside what is undetermined, and what is said of a fit that fails its check."""

import csv
import re

import numpy as np
import pytest

import factree as ft
from tests.cli.test_command import run
from tests.imu.test_preintegration import IMU, NOISE
from tests.support.oracles import UNIT
from tests.support.scenes import CAMERA, POINT, POSE, pinhole_scene

x = ft.Variables("x", ft.SE2)
sigma = ft.Noise.sigma


def add_point_seen_once(graph):
    graph.set(POINT[60], graph[POSE[2]] @ np.array([0, 0, 8.0]))
    graph.add(ft.projection(POSE[2], CAMERA[0], POINT[60], [320, 240], noise=UNIT))


def test_a_point_seen_once_changes_no_other_covariance():
    graph, _, _ = pinhole_scene()
    graph.fix(POSE[0:2])
    expected = ft.solve(graph).joint_covariance(POSE[2:6], CAMERA[0], POINT[0:60])
    add_point_seen_once(graph)
    solution = ft.solve(graph)
    found = solution.joint_covariance(POSE[2:6], CAMERA[0], POINT[0:60])
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(found / scale, expected / scale, atol=1e-3)
    np.testing.assert_allclose(solution.covariance(POSE[2]), found[:6, :6], rtol=1e-6, atol=1e-12)
    assert solution.is_determined(POINT[0:61]).tolist() == [True] * 60 + [False]
    for ask in (solution.covariance, solution.joint_covariance):
        with pytest.raises(ft.UnderconstrainedError, match=r"point\[60\] can move alone"):
            ask(POINT[59:61])


def road(odometry_error=1.0, fix_error=1.0, has_fixes=True):
    """The errors are in stated deviations, one for all factors or one for each."""
    graph = ft.Graph()
    rng = np.random.default_rng(0)
    truth = ft.SE2.exp(np.outer(np.arange(200), [1, 0, 0.01]))
    errors = odometry_error * rng.normal(0, 0.01, (199, 3))
    graph.set(x[0:200], truth)
    steps = (truth[:-1].inverse() @ truth[1:]).retract(errors)
    graph.add(ft.between(x[0:199], x[1:200], steps, noise=sigma(0.01)))
    if has_fixes:
        fixes = truth.translation + fix_error * rng.normal(0, 0.5, (200, 2))
        graph.add(ft.position(x[0:200], fixes, noise=sigma(0.5)))
    return graph


def test_a_relative_covariance_needs_no_anchor_but_a_connection():
    graph = road(has_fixes=False)
    graph.add(ft.between(x[500], x[501], ft.SE2.identity(), noise=UNIT))
    floating = ft.solve(graph)
    assert not floating.is_determined(x[0:200]).any()
    graph.fix(x[10])
    expected = ft.solve(graph).covariance(x[150])
    np.testing.assert_allclose(floating.relative_covariance(x[10], x[150]), expected, rtol=1e-6)
    with pytest.raises(ft.UnderconstrainedError):
        floating.relative_covariance(x[10], x[500])


def test_the_command_writes_the_covariances_that_exist_and_names_the_rest(tmp_path):
    graph = ft.simulate_bundle(5, 60).graph
    cameras = graph.keys("camera")
    points = graph.keys("point").family
    graph.set(points[60], graph[points[0]])
    graph.add(ft.bal_projection(cameras[0], points[60], [5.0, 5.0], noise=UNIT))
    ft.write(tmp_path / "scene.bal", graph)
    done = run("solve", tmp_path / "scene.bal", "--covariances", tmp_path / "c.csv")
    assert done.returncode == 0, done.stderr
    assert "no row for point[60]" in done.stderr
    assert len(list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))) == 65


@pytest.mark.parametrize("seed", [7, 35, 79])
def test_a_free_gauge_is_counted_exactly_once(seed):
    """In these scenes one of its directions leaves no tiny pivot, at some scaling of the rows."""
    graph, _, _ = pinhole_scene(seed, views=12, count=200)
    assert [(found.cause, found.count) for found in ft.diagnose(graph)] == [("gauge freedom", 7)]
    ft.fix_gauge(graph)
    assert ft.diagnose(graph) == []


def test_a_failed_check_names_the_kind_and_whether_few_or_all_misfit():
    assert "chi-square" not in ft.solve(road()).reason
    noisy = ft.solve(road(fix_error=5)).reason
    ratio = re.search(r"the 200 position factors misfit as a whole, \D+([\d.]+) times", noisy)[1]
    assert float(ratio) == pytest.approx(5, rel=0.15)
    assert "robust" not in noisy
    errors = np.ones((200, 1))
    errors[[20, 90, 160]] = 40
    few = ft.solve(road(fix_error=errors)).reason
    assert "3 of the 200 position factors stand out" in few
    assert "robust=True" in few
    assert "between" not in noisy + few


@pytest.mark.parametrize(
    ("gravity", "force_unit", "rate_unit", "words"),
    [
        (9.81, 1, 1, "wrong sign"),
        (-9.81, 9.81, 1, "units of g"),
        (-9.81, 1, np.pi / 180, "degrees per second"),
    ],
)
def test_a_failed_check_names_a_mistake_in_an_imus_data(gravity, force_unit, rate_unit, words):
    truth = ft.simulate_imu(IMU, 8)
    i = np.arange(16)
    at = np.linspace(0, len(truth.times) - 1, 17).astype(int)
    motions = ft.Imu(**NOISE, gravity=[0, 0, gravity]).preintegrate(
        truth.times,
        accelerometer=truth.accelerometer / force_unit,
        gyroscope=truth.gyroscope / rate_unit,
        keyframes=truth.times[at],
    )
    v = ft.Variables("v", ft.Vec3)
    b = ft.Variables("b", ft.Vec(6))
    graph = ft.Graph()
    graph.set(POSE[0:17], truth.poses[at])
    graph.add(motions.factors(POSE[i], v[i], POSE[i + 1], v[i + 1], b[0]))
    graph.add(ft.prior(b[0], np.zeros(6), noise=sigma(0.01)))
    graph.add(ft.prior(POSE[0:17], truth.poses[at], noise=sigma(0.02)))
    reason = ft.solve(graph).reason
    said = [guess for guess in ("wrong sign", "units of g", "degrees per") if guess in reason]
    assert len(said) == 1
    assert words in reason


@pytest.mark.parametrize(
    ("options", "mood", "opening"),
    [
        ({}, "good", "Converged"),
        ({"fix_error": 5}, "bad", "The residuals fail the chi-square check: the 200 position"),
        ({"has_fixes": False}, "bad", "The optimum is not unique: x[0..199] can move together"),
        ({"fix_error": 0.1, "odometry_error": 0.1}, "caveat", "Converged"),
    ],
)
def test_the_report_leads_with_a_failure(tmp_path, options, mood, opening):
    pytest.importorskip("matplotlib")
    ft.plot.report(tmp_path / "report.html", road(**options))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    found = re.search(r'<p id="outcome" class="(\w+)">([^<]*)', page)
    assert found[1] == mood
    assert found[2].startswith(opening)
