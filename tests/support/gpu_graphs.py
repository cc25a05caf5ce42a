"""Graphs for the tests on a GPU and for those on its stand-in."""

import numpy as np
import pytest

import factree as ft
from tests.support.oracles import UNIT

X, V = ft.Variables("x", ft.SE2), ft.Variables("v", ft.Vec2)


def solve_on_both(graph, rel=1e-6, **options):
    on_cpu = ft.solve(graph)
    on_gpu = ft.solve(graph, device="cuda", **options)
    assert on_gpu.converged
    assert on_gpu.cost == pytest.approx(on_cpu.cost, rel=rel, abs=1e-12)
    costs = sum(on_gpu.costs(handle).sum() for handle in on_gpu.factors)
    assert costs == pytest.approx(on_gpu.cost, rel=1e-9, abs=1e-12)
    return on_cpu, on_gpu


@ft.factor
def distance(pose: ft.SE2, beacon: ft.Vec2, measured: ft.Scalar):
    return np.hypot(*(pose.translation - beacon)) - measured


@ft.factor
def sighting(pose: ft.SE2, landmark: ft.Vec2, seen: ft.Vec2):
    return pose.inverse() @ landmark - seen


def _loop(count, rng):
    graph = ft.Graph()
    ids = np.arange(count)
    truth = ft.SE2.exp(np.outer(ids, [1, 0, 2 * np.pi / count]))
    following = np.roll(ids, -1)
    steps = (truth.inverse() @ truth[following]).retract(rng.normal(0, 0.02, (count, 3)))
    graph.set(X[ids], truth.retract(rng.normal(0, 0.03, (count, 3))))
    graph.add(ft.between(X[ids], X[following], steps, noise=ft.Noise.sigma(0.02)))
    return graph, truth


def ranged_loop(loss=None, count=70):
    rng = np.random.default_rng(0)
    graph, truth = _loop(count, rng)
    beacons = rng.uniform(-30, 30, (count, 2))
    ranges = np.hypot(*(truth.translation - beacons).T) + rng.normal(0, 0.1, count)
    ranges[::9] += 5
    noise = ft.Noise.sigma(rng.uniform(0.1, 0.2, (count, 1)))
    graph.add(distance(X[0:count], beacons, ranges, noise=noise, loss=loss))
    return graph


def mapped_loop(poses=8, landmarks=40):
    """Most of its variables are points, and the first pose sees enough of them to fill a warp."""
    rng = np.random.default_rng(0)
    graph, truth = _loop(poses, rng)
    places = rng.uniform(-5, 5, (landmarks, 2))
    seen = np.tile(np.arange(landmarks), 2)
    observers = np.append(np.zeros(landmarks, int), rng.integers(1, poses, landmarks))
    readings = truth[observers].inverse() @ places[seen] + rng.normal(0, 0.1, (len(seen), 2))
    graph.set(V[0:landmarks], places + rng.normal(0, 0.1, places.shape))
    graph.add(sighting(X[observers], V[seen], readings, noise=ft.Noise.sigma(0.1)))
    graph.add(ft.prior(X[1], truth[1], noise=ft.Noise.sigma(0.1)))
    return graph


def with_dense_factors():
    """Relative and absolute marginal priors, and linear factors on points."""
    rng = np.random.default_rng(1)
    graph = ft.marginalize(mapped_loop(), [X[1], X[4]])
    blocks = rng.normal(size=(3, 4, 2))
    targets = rng.normal(size=(3, 4))
    graph.add(ft.linear_factor({V[[7, 2, 5]]: blocks}, targets, noise=UNIT))
    return graph


@ft.factor
def _ripples(pose: ft.SE2, landmark: ft.Vec2, wanted: ft.Vec(130)):
    x, y = pose.inverse() @ landmark
    return np.linspace(0, 1, 130) * x + np.linspace(1, -1, 130) * y - wanted


def with_a_wide_factor():
    graph = mapped_loop()
    wanted = np.random.default_rng(1).normal(size=(3, 130))
    graph.add(_ripples(X[[5, 2, 5]], V[0:3], wanted, noise=ft.Noise.sigma(5.0)))
    return graph


@ft.factor
def _midpoint(a: ft.SE2, b: ft.SE2, wanted: ft.Vec2):
    return (a.translation + b.translation) / 2 - wanted


def with_a_variable_twice():
    graph = mapped_loop()
    graph.add(_midpoint(X[[2, 3]], X[[2, 1]], [1, 1], noise=ft.Noise.sigma(0.05)))
    return graph


def _closures():
    """Each is true but the last."""
    graph, truth = _loop(30, np.random.default_rng(0))
    graph.fix(X[0])
    a, b = np.array([[2, 5, 7], [12, 20, 25]])
    steps = truth[a].inverse() @ truth[[12, 20, 8]]
    return graph, ft.between(X[a], X[b], steps, noise=ft.Noise.sigma(0.1))


def with_a_mixture():
    graph, closures = _closures()
    graph.add(ft.max_mixture(closures, null_weight=1e-3))
    return graph


def with_switches():
    (graph, closures) = _closures()
    switches = ft.Variables("switch", ft.Scalar)[0:3]
    graph.add(ft.switchable(closures, switches))
    graph.add(ft.prior(switches, 1.0, noise=ft.Noise.sigma(0.2)))
    return graph


def inertial_run(count=12):
    """A device at rest, with noisy fixes."""
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    times = np.arange(100 * count) / 100
    x, v, b = map(ft.Variables, "xvb", (ft.SE3, ft.Vec3, ft.Vec(6)))
    imu = ft.Imu(
        accelerometer_noise_density=0.01,
        gyroscope_noise_density=1e-3,
        accelerometer_random_walk=1e-3,
        gyroscope_random_walk=1e-4,
        gravity=[0, 0, -9.81],
    )
    motions = imu.preintegrate(
        times,
        accelerometer=rng.normal([0, 0, 9.81], 0.1, (len(times), 3)),
        gyroscope=rng.normal(0, 0.01, (len(times), 3)),
        keyframes=times[::100],
    )
    i = np.arange(count - 1)
    j = np.arange(1, count)
    noise = ft.Noise.sigma(0.1)
    for first, value in (x[0], ft.SE3.identity()), (v[0], np.zeros(3)), (b[0], np.zeros(6)):
        graph.add(ft.prior(first, value, noise=noise))
    graph.add(motions.factors(x[i], v[i], x[j], v[j], b[i]))
    graph.add(motions.bias_walk(b[i], b[j]))
    graph.add(ft.position(x[j], rng.normal(0, 0.1, (count - 1, 3)), noise=noise))
    return graph


@ft.factor
def _looked_up(point: ft.Vec2, first: ft.Grid, second: ft.Grid, level: ft.Scalar):
    return first(point) - level, np.interp(second(point), [0, 50, 120], [-1, 0.5, 2])


def with_grids():
    rows, columns = np.indices((9, 12))
    first = ft.Grid((rows + 0.1 * columns**2).astype(np.float32))
    second = ft.Grid((10 * columns + rows).astype(np.uint8), order=1)
    points = ft.Variables("point", ft.Vec2)[0:40]
    graph = ft.Graph()
    graph.set(points, [4.0, 4.0])
    graph.add(_looked_up(points, first, second, np.linspace(3, 7, 40), noise=ft.Noise.sigma(0.1)))
    graph.add(ft.prior(points, [4.0, 3.5], noise=ft.Noise.sigma(1.0)))
    return graph
