"""Adjoints, interpolation and splines."""

import itertools

import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.linalg import expm, logm

import factree as ft
from tests.support.euroc import Euroc
from tests.support.oracles import GROUPS, assert_derivatives_match, data_file, matrix_exp


def elements(group, count, seed=0):
    return group.exp(np.random.default_rng(seed).normal(0, 0.5, (count, group.dim)))


@pytest.mark.parametrize("group", GROUPS)
def test_the_adjoint_conjugates(group):
    batch = elements(group, 70)
    tangent = np.random.default_rng(1).normal(size=group.dim)
    matrix = batch[3].to_matrix()
    expected = matrix @ matrix_exp(group, tangent) @ np.linalg.inv(matrix)
    for adjoint in (batch.adjoint()[3], batch[:5].adjoint()[3], batch[3].adjoint()):
        np.testing.assert_allclose(matrix_exp(group, adjoint @ tangent), expected, atol=1e-12)


@pytest.mark.parametrize("group", GROUPS)
def test_interpolation_follows_the_matrix_logarithm(group):
    a, b = elements(group, 2)
    fractions = np.array([-0.5, 0, 0.3, 1, 1.2])
    step = logm(np.linalg.solve(a.to_matrix(), b.to_matrix())).real
    expected = [a.to_matrix() @ expm(fraction * step) for fraction in fractions]
    np.testing.assert_allclose(ft.interpolate(a, b, fractions).to_matrix(), expected, atol=1e-12)
    linear = ft.Spline([a, b], start=7, spacing=2, order=2)
    np.testing.assert_allclose(linear(7 + 2 * fractions).to_matrix(), expected, atol=1e-12)


def test_interpolation_of_numbers_vectors_and_directions():
    assert ft.interpolate(1, 3, 0.25) == 1.5
    assert ft.interpolate([0, 0], [2, 4], [0, 0.5, 1]).tolist() == [[0, 0], [1, 2], [2, 4]]
    ends = map(ft.Unit3.from_vector, ([1, 0, 0], [0, 1, 0]))
    np.testing.assert_allclose(ft.interpolate(*ends, 1 / 3).vector, [0.75**0.5, 0.5, 0], atol=1e-15)


@pytest.mark.parametrize("order", [2, 3, 4, 6, 10])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_plain_splines_match_scipy(order, shape):
    rng = np.random.default_rng(order)
    controls = rng.normal(size=(14, *shape))
    knots = 1e3 + 0.02 * np.arange(1 - order, 15)
    times = rng.uniform(knots[order - 1] - 0.01, knots[14] + 0.01, 50)
    spline = ft.Spline(controls, start=1e3, spacing=0.02, order=order)
    oracle = BSpline(knots, controls, order - 1)
    for derivative, method in enumerate((spline, spline.velocity, spline.acceleration)):
        expected = oracle(times, derivative)
        np.testing.assert_allclose(method(times), expected, atol=1e-8 * 50**derivative)
        np.testing.assert_allclose(method(times[0]), expected[0], atol=1e-8 * 50**derivative)


@pytest.mark.parametrize("group", GROUPS)
def test_group_splines_match_matrix_products_and_their_differences(group):
    controls = elements(group, 7)
    spline = ft.Spline(controls, start=-3, spacing=0.5)
    matrices = controls.to_matrix()
    times = np.array([-3.1, -2.8, -2.3, -1.2, -0.9])
    weights = BSpline(-3 + 0.5 * np.arange(-3, 8), np.tri(7), 3)(times)
    steps = [logm(np.linalg.solve(a, b)).real for a, b in itertools.pairwise(matrices)]
    expected = [
        np.linalg.multi_dot([matrices[0], *map(expm, row[1:, None, None] * steps)])
        for row in weights
    ]
    np.testing.assert_allclose(spline(times).to_matrix(), expected, atol=1e-11)
    before = times - 1e-5
    after = times + 1e-5
    velocity = spline(before).local(spline(after)) / 2e-5
    acceleration = (spline.velocity(after) - spline.velocity(before)) / 2e-5
    np.testing.assert_allclose(spline.velocity(times), velocity, atol=1e-7)
    np.testing.assert_allclose(spline.acceleration(times), acceleration, atol=1e-6)


@pytest.mark.parametrize("group", [ft.SE2, pytest.param(ft.SE3, marks=pytest.mark.slow)])
def test_in_a_factor_the_time_chooses_the_segment(group):
    known = ft.Spline(np.arange(6.0) ** 2, spacing=0.5)

    @ft.factor
    def sample(time, *controls):
        spline = ft.Spline(controls, spacing=0.5, order=3)
        between = ft.interpolate(*controls[:2], time)
        moved = between.adjoint() @ spline.velocity(time)
        return spline(time).log(), moved, spline.acceleration(time), known(time)

    for time in (-0.1, 0.2, 0.7, 1.1):
        assert_derivatives_match(sample, [time, *elements(group, 4)], 5)
    assert_derivatives_match(sample, [0.2, *[group.identity()] * 4], 5)


POSE = ft.SE2.identity()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ft.interpolate(POSE, ft.SO2.identity(), 0.5), "one type"),
        (lambda: ft.interpolate(POSE, POSE, [0, np.nan]), "index 1 is not finite"),
        (lambda: ft.interpolate(ft.SE2.identity(3), POSE, [0, 1]), "do not match"),
        (lambda: ft.interpolate([0, 1], [2, 3], [0, 1]), "one vector or 2 numbers"),
        (lambda: ft.Spline([POSE] * 3), "at least 4 controls"),
        (lambda: ft.Spline(POSE), "at least 4 controls"),
        (lambda: ft.Spline([0, 1, np.inf, 3]), "index 2 is not finite"),
        (lambda: ft.Spline([POSE] * 4, spacing=0), "positive"),
        (lambda: ft.Spline([POSE] * 4, order=1), "order"),
        (lambda: ft.Spline([POSE] * 4)(np.nan), "not finite"),
        (lambda: ft.Spline(ft.Unit3.from_vector(np.ones((4, 3)))), "Unit3"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ft.FactreeError, match=words):
        call()


SPACING = 0.1


@ft.factor
def _pose(time: ft.Scalar, measured: ft.SE3, *controls: ft.SE3):
    return measured.local(ft.Spline(controls, spacing=SPACING)(time))


@ft.factor
def _inertial(mounting, offset, bias, time: ft.Scalar, measured: ft.Vec(6), *controls):
    spline = ft.Spline(controls, spacing=SPACING)
    into_imu = mounting.inverse().adjoint()
    linear, angular = np.split(into_imu @ spline.velocity(time + offset), 2)
    gravity = (spline(time + offset) @ mounting).rotation.inverse() @ [0, 0, -9.81]
    force = (into_imu @ spline.acceleration(time + offset))[:3] + np.cross(angular, linear)
    return np.concatenate([force - gravity, angular]) + bias - measured


def _calibrate(stamps, poses, imu_stamps, readings):
    control = ft.Variables("control", ft.SE3)
    mounting = ft.Variables("mounting", ft.SE3)[0]
    offset = ft.Variables("offset", ft.Scalar)[0]
    bias = ft.Variables("bias", ft.Vec(6))[0]
    graph = ft.Graph()
    first = (stamps // SPACING).astype(int)
    ids = np.arange(first[-1] + 4)
    graph.set(control[ids], poses[np.searchsorted(stamps[:-1], (ids - 1) * SPACING)])
    graph.set(mounting, ft.SE3.identity())
    graph.set(offset, 0.0)
    graph.set(bias, np.zeros(6))
    window = [control[first + k] for k in range(4)]
    graph.add(_pose(stamps - first * SPACING, poses, *window, noise=ft.Noise.sigma(1e-3)))
    inside = (imu_stamps > 0.3) & (imu_stamps < stamps[-1] - 0.3)
    first = (imu_stamps[inside] // SPACING).astype(int) - 1
    data = imu_stamps[inside] - first * SPACING, readings[inside]
    window = [control[first + k] for k in range(6)]
    noise = ft.Noise.sigma([1.0] * 3 + [0.05] * 3)
    graph.add(_inertial(mounting, offset, bias, *data, *window, noise=noise))
    solution = ft.solve(graph)
    assert solution.converged
    return solution[mounting], solution[offset]


@pytest.mark.slow
def test_an_imus_mounting_and_clock_offset_are_recovered_from_a_real_flight():
    data_file("imu/euroc_V1_02")
    flight = Euroc.load()
    epoch = flight.true_stamps[0]
    mounting = ft.SE3.exp([0.1, -0.2, 0.05, 0.3, -0.4, 0.6])
    stamps = (flight.true_stamps - epoch) / 1e9
    imu_stamps = (flight.stamps - epoch) / 1e9
    readings = np.hstack([flight.accelerometer, flight.gyroscope])
    altered = flight.poses @ mounting.inverse()
    found, offset = _calibrate(stamps, altered, imu_stamps - 0.037, readings)
    miss = mounting.local(found)
    assert np.linalg.norm(miss[:3]) < 0.005
    assert np.linalg.norm(miss[3:]) < np.radians(0.2)
    assert offset == pytest.approx(0.037, abs=2.5e-3)  # half a sample
    # What is left is there without the alteration too.
    _, own_offset = _calibrate(stamps, flight.poses, imu_stamps, readings)
    assert offset - own_offset == pytest.approx(0.037, abs=1e-4)
