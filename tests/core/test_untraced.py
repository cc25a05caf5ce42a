"""Factors that call Python, against their traced twins and SciPy."""

import pickle

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import factree as ft
from factree.autodiff.differences import differences

UNIT = ft.Noise.sigma(1.0)
POSE = ft.Variables("x", ft.SE3)
POINT = ft.Variables("p", ft.Vec3)
NUMBER = ft.Variables("k", ft.Scalar)


def sighting(pose: ft.SE3, point: ft.Vec3, measured: ft.Vec3):
    return pose.inverse() @ point - measured


def sighting_slopes(pose, point, measured):
    seen = pose.inverse() @ point
    by_translation = np.broadcast_to(-np.eye(3), (len(seen), 3, 3))
    by_rotation = np.cross(np.eye(3), seen[:, np.newaxis])
    return np.concatenate([by_translation, by_rotation], 2), pose.rotation.to_matrix().swapaxes(
        -1, -2
    )


TRACED = ft.factor(sighting)
DIFFERENCED = ft.factor(traced=False)(sighting)
GIVEN = ft.factor(traced=False, jacobian=sighting_slopes)(sighting)


def scene(kind, *, origin=0.0, unit=1.0):
    """With full noise, a loss, and a pose that is fixed in part, so that it moves in world axes."""
    random = np.random.default_rng(2)
    poses = ft.SE3.exp(random.normal(size=(4, 6)) * [unit, unit, unit, 1, 1, 1])
    poses = ft.SE3.exp([origin, -origin, 0, 0, 0, 0]) @ poses
    points = 3 * unit * random.normal(size=(12, 3)) + [origin, -origin, 0]
    i, j = np.divmod(np.arange(48), 12)
    measured = poses[i].inverse() @ points[j] + 0.02 * unit * random.normal(size=(48, 3))
    noise = ft.Noise.covariance(1e-4 * unit**2 * np.array([[4, 1, 0], [1, 3, 1], [0, 1, 2]]))
    graph = ft.Graph()
    graph.set(POSE[0:4], poses)
    graph.set(POINT[0:12], points + 0.2 * unit * random.normal(size=(12, 3)))
    graph.add(kind(POSE[i], POINT[j], measured, noise=noise, loss=ft.Huber(1.5)))
    graph.add(ft.prior(POSE[0], poses[0], noise=ft.Noise.sigma([0.1 * unit] * 3 + [0.1] * 3)))
    graph.fix(POSE[1], [2, 4])
    return graph


@pytest.mark.parametrize("kind", [DIFFERENCED, GIVEN])
@pytest.mark.parametrize(
    ("place", "solver"),
    [
        ({}, "qr"),
        ({"origin": 5e6}, "auto"),
        ({"unit": 1e-7}, "auto"),
        ({"unit": 1e7}, "dense-schur"),
    ],
)
def test_it_solves_as_its_traced_twin_does(kind, place, solver):
    graph = scene(kind, **place)
    found = ft.solve(graph, linear_solver=solver)
    wanted = ft.solve(scene(TRACED, **place), linear_solver=solver)
    unit = place.get("unit", 1.0)
    assert found.cost == pytest.approx(wanted.cost, rel=1e-6)
    np.testing.assert_allclose(found[POINT[0:12]], wanted[POINT[0:12]], 0, 1e-3 * unit)
    covariances = wanted.covariance(POINT[0:12])
    assert abs(found.covariance(POINT[0:12]) - covariances).max() < 1e-4 * covariances.max()
    if kind is GIVEN:
        ft.check_jacobians(graph)


@pytest.mark.parametrize(
    ("function", "slope", "x", "sigma"),
    [
        (np.log, lambda x: 1 / x, 1e-12, 0.01),
        (np.log, lambda x: 1 / x, 1e15, 0.01),
        (lambda x: np.exp(x) - 1, np.exp, 1e-14, 0.01),  # near zero, but of scale one
        (lambda x: np.exp(x) - 1, np.exp, 1e-7, 1.0),
        (lambda x: np.exp(1e9 * x), lambda x: 1e9, 0.0, 0.01),
        (lambda x: np.exp(1e-9 * x), lambda x: 1e-9, 0.0, 0.01),
        (lambda x: np.sin(50 * (x - 1.7e9) + 1), lambda x: 50 * np.cos(1), 1.7e9, 0.01),
        (lambda x: 1e-9 * np.sin(1e6 * x), lambda x: 1e-3 * np.cos(1), 1e-6, 1.0),
        (lambda x: np.clip(x, 1, 2), lambda x: 0, 0.0, 1.0),  # flat, not lost in rounding
        (lambda x: x - np.clip(x, -1, 1) + 3, lambda x: 0, 0.0, 1.0),  # and so is a dead zone
        (lambda x: 0.3 * x - 5.1e8, lambda x: 0.3, 1.7e9, 0.01),
        (lambda x: np.where(x < 0, np.nan, 3 * x), lambda x: 3, 0.0, 1.0),
    ],
)
def test_steps_find_the_scale(function, slope, x, sigma):
    def moved(_rows, _directions, steps):
        with np.errstate(all="ignore"):
            return function(x + steps)[:, np.newaxis]

    found = differences(moved, np.array([[x]]), np.array([[1 / sigma]]))
    assert found.slopes.item() == pytest.approx(slope(x), rel=1e-5, abs=0)


@pytest.mark.parametrize("hertz", [0.01, 1, 10, 50, 64, 250, 1000, 4096, 8000, 8192, 20_000])
@pytest.mark.parametrize("now", [4e5 + 0.3, 1.7e9 + 0.3])
def test_steps_do_not_span_periods_at_a_timestamp(hertz, now):
    rate = 2 * np.pi * hertz
    phases = np.linspace(0, 2 * np.pi, 201)[:, np.newaxis] + 1e-3

    def moved(rows, _directions, steps):
        return np.sin(rate * (now + steps - now)[:, np.newaxis] + phases[rows])

    found = differences(moved, np.full_like(phases, now), np.full_like(phases, 100))
    np.testing.assert_allclose(found.slopes[..., 0] / rate, np.cos(phases), atol=1e-2)


@pytest.mark.parametrize(
    ("start", "gain", "answer"),
    [
        (0, 1, 1e11),
        (0, 1, 1e20),
        (0, 1e-15, 1e15),
        (1, 1, 1e15),
        (1, 1e-12, 1e12),
        (3e5, 1e-19, 1e19),
    ],
)
def test_it_leaves_a_start_where_steps_are_lost_in_rounding(start, gain, answer):
    @ft.factor(traced=False)
    def scaled(number: ft.Scalar, target: ft.Scalar):
        return gain * number - target

    graph = ft.Graph()
    graph.set(NUMBER[0], start)
    graph.add(scaled(NUMBER[0], gain * answer, noise=ft.Noise.sigma(gain * answer / 100)))
    solution = ft.solve(graph)
    assert solution[NUMBER[0]] == pytest.approx(answer)
    assert solution.covariance(NUMBER[0]).item() == pytest.approx((answer / 100) ** 2, rel=1e-4)


@pytest.mark.parametrize("start", [0, 1])
def test_it_leaves_a_start_where_steps_are_lost_in_single_precision(start):
    times = np.linspace(0, 1, 20)

    @ft.factor(traced=False)
    def pressure(rate: ft.Scalar, time: ft.Scalar, measured: ft.Scalar):
        return (101_325 + rate * time).astype(np.float32) - measured

    graph = ft.Graph()
    graph.set(NUMBER[0], start)
    graph.add(pressure(NUMBER[0], times, 101_325 + 300.1 * times, noise=UNIT))
    solution = ft.solve(graph)
    assert solution[NUMBER[0]] == pytest.approx(300.1, abs=0.02)
    assert solution.covariance(NUMBER[0]).item() == pytest.approx(1 / (times @ times), rel=0.01)


def test_a_large_batch_comes_whole():
    counts = set()

    @ft.factor(traced=False)
    def line(point: ft.Vec3, place: ft.Scalar):
        counts.add(len(place))
        return point - place[:, np.newaxis]

    graph = ft.Graph()
    graph.set(POINT[0], [1, 2, 3])
    graph.add(line(POINT[0], np.linspace(1, 3, 20_000), noise=ft.Noise.sigma([1, 1, 1])))
    np.testing.assert_allclose(ft.solve(graph)[POINT[0]], 2)
    assert min(counts) == 20_000
    assert 7 * 20_000 in counts


TIMES = np.linspace(0.5, 8, 12)


def populations(rates, starts):
    """Lotka and Volterra's, for all rows as one system."""
    a, b, c, d = rates.T

    def change(_, state):
        prey, predators = state.reshape(2, -1)
        return np.append(prey * (a - b * predators), predators * (d * prey - c))

    path = solve_ivp(change, (0, 8), starts.T.ravel(), t_eval=TIMES, rtol=1e-8, atol=1e-8).y
    return path.reshape(2, len(rates), -1)[0]


def test_a_differential_equation_fits_as_with_scipy():
    calls = []

    @ft.factor(traced=False)
    def simulated(rates: ft.Vec(4), start: ft.Vec2, counted: ft.Vec(12)):
        calls.append(len(rates))
        return populations(rates, start) - counted

    truth = np.array([1.1, 4e-4, 0.9, 1e-4])
    starts = np.array([[1e4, 2e3], [6e3, 3e3]])
    counted = populations(np.tile(truth, (2, 1)), starts)
    counted += np.random.default_rng(3).normal(0, 100, counted.shape)
    guess = truth * [1.1, 0.9, 1.05, 1.1]
    rates = ft.Variables("rates", ft.Vec(4))[0]
    graph = ft.Graph()
    graph.set(rates, guess)
    graph.add(simulated(rates, starts, counted, noise=ft.Noise.sigma(np.full(12, 100.0))))
    assert not calls
    solution = ft.solve(graph)
    wanted = least_squares(
        lambda p: (populations(np.tile(p * truth, (2, 1)), starts) - counted).ravel() / 100,
        np.ones(4),
    )
    assert solution.cost == pytest.approx(wanted.cost, rel=1e-5)
    np.testing.assert_allclose(solution[rates], wanted.x * truth, rtol=1e-4)
    covariance = np.linalg.inv(wanted.jac.T @ wanted.jac) * np.outer(truth, truth)
    np.testing.assert_allclose(solution.covariance(rates), covariance, rtol=1e-2)
    assert 2 * 9 in calls  # both factors, and both sides of four directions


def test_the_check_names_the_wrong_block():
    def transposed(pose, point, measured):
        by_pose, by_point = sighting_slopes(pose, point, measured)
        return by_pose, by_point.swapaxes(-1, -2)

    with pytest.raises(
        ft.NumericalError, match=r"by `point` is wrong in 48 of 48.*x\[0\]"
    ) as caught:
        ft.check_jacobians(scene(ft.factor(traced=False, jacobian=transposed)(sighting)))
    assert "`pose`" not in str(caught.value)
    with pytest.raises(ft.InvalidValueError, match="nothing was checked"):
        ft.check_jacobians(scene(DIFFERENCED))


@ft.factor(traced=False)
def fragile(number: ft.Scalar, target: ft.Scalar):
    if (number > 100).any():
        raise ZeroDivisionError("the simulator broke")
    number **= 3  # its arguments are its own
    return number - target


def cube_root(target):
    graph = ft.Graph()
    graph.set(NUMBER[0], 1.5)
    graph.add(fragile(NUMBER[0], target, noise=UNIT))
    return graph


def test_an_exception_reaches_the_caller_and_changes_nothing():
    graph = cube_root(1e9)
    with pytest.raises(ZeroDivisionError, match="the simulator broke") as caught:
        ft.solve(graph)
    assert caught.traceback[-1].name == "fragile"
    assert graph[NUMBER[0]] == 1.5
    assert ft.solve(pickle.loads(pickle.dumps(cube_root(8.0))))[NUMBER[0]] == pytest.approx(2)


def test_it_may_take_a_grid_and_return_nan():
    @ft.factor(traced=False)
    def level(number: ft.Scalar, table: ft.Grid):
        return np.where(number < 0, np.nan, table(number))

    graph = ft.Graph()
    graph.set(NUMBER[0], 4.0)
    graph.add(level(NUMBER[0], ft.Grid(np.arange(9.0) - 2.5), noise=UNIT))
    assert ft.solve(graph)[NUMBER[0]] == pytest.approx(2.5)
    graph.set(NUMBER[0], -1.0)
    with pytest.raises(ft.NumericalError, match=r"level factor 0 on k\[0\].*number = \[-1"):
        ft.solve(graph)


def test_misuse_is_named(tmp_path):
    with pytest.raises(ft.ShapeError, match=r"with 1 rows.*not \(2, 1\)") as caught:
        ft.factor(traced=False)(lambda k: [k, k])(NUMBER[0], noise=UNIT)
    assert "length of its residual" in caught.value.__notes__[0]
    with pytest.raises(ft.VariableTypeError, match="needs traced=False"):
        ft.factor(jacobian=sighting_slopes)
    for slopes, message in [
        (lambda *a: sighting_slopes(*a)[0], "one array for each variable: pose, point"),
        (lambda *a: sighting_slopes(*a)[::-1], r"by `pose` must have shape \(48, 3, 6\)"),
    ]:
        with pytest.raises(ft.ShapeError, match=message):
            ft.solve(scene(ft.factor(traced=False, jacobian=slopes)(sighting)))
    with pytest.raises(ft.FactreeError, match="fragile has traced=False"):
        ft.switchable(fragile(NUMBER[0], 1.0, noise=UNIT), NUMBER[1])
    with pytest.raises(ft.FormatError, match="fragile has traced=False"):
        ft.save(tmp_path / "graph.npz", cube_root(8.0))


def test_a_fixed_lag_smoother_ends_as_with_its_traced_twin():
    def run(kind):
        random = np.random.default_rng(4)
        points = 3 * random.normal(size=(5, 3))
        poses = ft.SE3.exp(np.outer(range(12), [0.3, 0.1, 0, 0.02, 0, 0.1]))
        smoother = ft.Smoother(lag_steps=4)
        smoother.set(POINT[0:5], points + 0.1, permanent=True)
        smoother.add(ft.prior(POSE[0], poses[0], noise=UNIT))
        for k in range(12):
            seen = random.normal(poses[k].inverse() @ points, 0.02)
            smoother.set(POSE[k], poses[max(k - 1, 0)])
            smoother.add(kind(POSE[k], POINT[0:5], seen, noise=ft.Noise.sigma(0.02)))
            smoother.update()
        return smoother[POSE[11]].params, smoother.covariance(POSE[11]), smoother.cost

    wanted = run(TRACED)
    for kind in (DIFFERENCED, GIVEN):
        for ours, theirs in zip(run(kind), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_at_any_call_leaves_the_smoother_as_it_was(failure):
    calls_left = np.inf

    @ft.factor(traced=False)
    def cube(number: ft.Scalar, target: ft.Scalar):
        nonlocal calls_left
        calls_left -= 1
        is_lasting = failure is ZeroDivisionError and calls_left < 0 and (target > 20).any()
        if calls_left == 0 or is_lasting:
            raise failure
        return number**3 - target

    def started():
        smoother = ft.Smoother()
        smoother.set(NUMBER[0], 1.9)
        smoother.add(cube(NUMBER[0], [7.0, 9.0], noise=UNIT))
        smoother.update()
        return smoother

    def update(smoother, target):
        smoother.add(cube(NUMBER[0], target, noise=UNIT))
        smoother.update()
        return smoother[NUMBER[0]], smoother.covariance(NUMBER[0]).item(), smoother.cost

    wanted = update(started(), 8.1)
    for count in range(1, 5):
        smoother = started()
        calls_left = count
        with pytest.raises(failure) as caught:
            update(smoother, 300.0)
        calls_left = np.inf
        assert caught.traceback[-1].name == "cube"
        assert smoother.factor_count == 2
        assert update(smoother, 8.1) == pytest.approx(wanted, rel=1e-12)
