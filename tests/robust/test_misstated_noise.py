"""Robust solves where one sensor misstates its noise, or the guess lies in a frame of its own."""

import numpy as np
import pytest

import factree as ft
from tests.robust.test_robust import assert_as_if_clean, measure, x

STEP_SIGMAS = np.array([0.05, 0.05, 0.003])
FIX_COUNT = 300


def drive(seed, odometry_times=1.0, count=FIX_COUNT):
    """Odometry that states so many times its noise. Returns the graph, true fixes and the path."""
    rng = np.random.default_rng(seed)
    headings = 2 + rng.normal(0, 0.05, count).cumsum()
    places = 5 * np.c_[np.cos(headings), np.sin(headings)].cumsum(axis=0) + [7e5, 9e6]
    truth = ft.SE2.from_xytheta(np.c_[places, headings])
    a = np.arange(count - 1)
    noise = ft.Noise.sigma(odometry_times * STEP_SIGMAS)
    graph = ft.Graph()
    graph.add(ft.between(x[a], x[a + 1], measure(truth, a, a + 1, rng, STEP_SIGMAS), noise=noise))
    return graph, places + rng.normal(0, 1.5, places.shape), truth


def add_fixes(graph, fixes, times=1.0):
    return graph.add(ft.position(x[0 : len(fixes)], fixes, noise=ft.Noise.sigma(1.5 * times)))


@pytest.mark.parametrize("count", [1, 5, 42])
def test_fixes_at_the_origin_do_not_discredit_the_others_under_loose_odometry(count):
    graph, fixes, _ = drive(0, odometry_times=10)
    false = np.random.default_rng(0).choice(FIX_COUNT, count, replace=False)
    fixes[false] = 0
    handle = add_fixes(graph, fixes)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handle[false])


@pytest.mark.parametrize("first", [5, 130])
@pytest.mark.parametrize(("odometry_times", "fix_times"), [(1, 10), (3, 1), (10, 1), (1, 0.2)])
def test_a_burst_of_false_fixes_is_rejected_whole(odometry_times, fix_times, first):
    graph, fixes, _ = drive(1, odometry_times)
    fixes[first : first + 42] += [150, 80]
    handle = add_fixes(graph, fixes, fix_times)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handle[first : first + 42])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 3])
def test_bursts_are_rejected_where_dead_reckoning_drifts_further_than_they_jump(seed):
    rng = np.random.default_rng(seed)
    graph, fixes, _ = drive(rng, odometry_times=10, count=5000)
    false = np.unique(rng.choice(4950, 5)[:, np.newaxis] + np.arange(40))
    fixes[false] += [150, 80]
    handle = add_fixes(graph, fixes)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handle[false])


@pytest.mark.parametrize("is_anchored", [False, True])
@pytest.mark.parametrize("kind", ["stuck", "anywhere", "noisy"])
def test_a_sensor_that_is_all_false_is_told_from_a_noisy_one(kind, is_anchored):
    graph, fixes, truth = drive(0)
    if is_anchored:
        graph.set(x[0], truth[0])
        graph.fix(x[0])
    rng = np.random.default_rng(0)
    readings = {
        "stuck": fixes - truth.translation + fixes.mean(axis=0),
        "anywhere": rng.uniform(fixes.min(axis=0), fixes.max(axis=0), fixes.shape),
        "noisy": fixes + rng.normal(0, 30, fixes.shape),
    }
    handle = add_fixes(graph, readings[kind])
    solution = ft.solve(graph, robust=True)
    count = solution.is_rejected(handle).sum()
    assert count == 0 if kind == "noisy" else count > 0.95 * FIX_COUNT
    assert (f"{count} of the 300 position factors were rejected" in solution.reason) == (count > 0)


def ring(seed, odometry_times):
    rng = np.random.default_rng(seed)
    angles = np.arange(400) * 2 * np.pi / 100
    truth = ft.SE2.from_xytheta(np.c_[20 * np.sin(angles), -20 * np.cos(angles), angles])
    sigmas = np.array([0.03, 0.03, 0.004])
    graph = ft.Graph()
    graph.set(x[0], truth[0])
    graph.fix(x[0])

    def add(a, b, times=1.0, seen=None):
        measured = measure(truth, a, b if seen is None else seen, rng, sigmas)
        return graph.add(ft.between(x[a], x[b], measured, noise=ft.Noise.sigma(times * sigmas)))

    add(np.arange(399), np.arange(1, 400), odometry_times)
    return graph, add, rng


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("odometry_times", [0.1, 0.02])
def test_true_closures_are_kept_when_only_the_odometry_is_understated(odometry_times, seed):
    graph, add, rng = ring(seed, odometry_times)
    a = rng.choice(300, 66, replace=False)
    add(a[6:], a[6:] + 100)
    false = add(a[:6], a[:6] + rng.integers(30, 70, 6), seen=a[:6])
    solution = ft.solve(graph, robust=True)
    assert "fail the chi-square check" in solution.reason
    assert_as_if_clean(graph, solution, false)


def test_a_lone_group_of_false_closures_is_not_blamed_on_the_odometry():
    graph, add, _ = ring(0, 1.0)
    a = np.arange(50, 70)
    false = add(a, a + 110, seen=a + 100)
    solution = ft.solve(graph, robust=True)
    assert "20 of the 20 loop closures were rejected" in solution.reason
    assert_as_if_clean(graph, solution, false)


@ft.factor
def cooling(b: ft.Vec3, time: ft.Scalar, level: ft.Scalar):
    return b[0] * ft.exp(-b[1] * time) + b[2] - level


@pytest.mark.parametrize(
    ("count", "errors", "sigma", "seed"),
    [
        (40, [-1e4] * 8, 0.2, 0),
        (40, [-1e4] * 8, 1.0, 11),
        (20, [], 4.0, 19),
        (20, [], 2.0, 19),
        (20, [200, -200] * 3, 20.0, 0),
    ],
)
def test_a_few_points_that_agree_by_chance_do_not_set_the_noise(count, errors, sigma, seed):
    times = np.linspace(0, 5000, count)
    levels = 3e4 * np.exp(-1e-3 * times) + 1e4 + np.random.default_rng(seed).normal(0, 20, count)
    false = count // 2 + np.arange(len(errors))
    levels[false] += errors
    b = ft.Variables("b", ft.Vec3)
    graph = ft.Graph()
    graph.set(b[0], [2e4, 2e-3, 5e3])
    handle = graph.add(cooling(b[0], times, levels, noise=ft.Noise.sigma(sigma)))
    rejected = ft.solve(graph, robust=True).is_rejected(handle)
    assert np.flatnonzero(rejected).tolist() == false.tolist()


@pytest.mark.parametrize("is_at_origin", [False, True])
def test_false_fixes_are_rejected_from_a_reconstruction_in_its_own_frame(is_at_origin):
    rng = np.random.default_rng(0)
    places = np.c_[np.arange(12) % 4 * 12, np.arange(12) // 4 * 12, np.full(12, -40.0)]
    poses = ft.SE3.from_parts(translation=places, rotation=ft.SO3.exp(rng.normal(0, 0.05, (12, 3))))
    points = rng.uniform(0, [40, 30, 8], (100, 3))
    i, j = np.nonzero(rng.random((12, 100)) < 0.7)
    camera = ft.PinholeCamera([900, 900, 500, 500])
    pixels = camera.project(poses[i].inverse() @ points[j]) + rng.normal(0, 0.5, (len(i), 2))
    pose = ft.Variables("pose", ft.SE3)
    point = ft.Variables("point", ft.Vec3)
    graph = ft.Graph()
    graph.set(pose[0:12], poses)
    graph.set(point[0:100], points)
    graph.add(ft.projection(pose[i], camera, point[j], pixels, noise=ft.Noise.sigma(0.5)))
    truth = ft.SO3.exp([1, -2, 0.5]) @ (3 * places) + [5e5, 5e6, 100]
    fixes = truth + rng.normal(0, 0.3, truth.shape)
    fixes[[2, 7]] = 0 if is_at_origin else fixes[[2, 7]] + [40, -50, 30]
    handle = graph.add(ft.position(pose[0:12], fixes, noise=ft.Noise.sigma(0.3)))
    solution = ft.solve(graph, robust=True)
    assert np.flatnonzero(solution.is_rejected(handle)).tolist() == [2, 7]
    assert abs(solution[pose[0:12]].translation - truth).max() < 1
