"""What reaches a factor: values from outside its function, matrices, and masked arrays."""

import collections
import copy
import dataclasses
import functools
import pickle
import types
from typing import NamedTuple

import numpy as np
import pytest
from numpy.typing import NDArray

import factree as ft
from factree.autodiff.derivatives import substitute
from factree.core import tracing
from tests.support.oracles import UNIT

s, p, x = ft.Variables("s", ft.Scalar), ft.Variables("p", ft.Vec2), ft.Variables("x", ft.SE2)
TARGET = 0.0


def target():
    return TARGET


@ft.factor
def pull(value: ft.Scalar):
    return value - TARGET


def set_target(value):
    globals()["TARGET"] = value


@dataclasses.dataclass(slots=True)
class Slotted:
    goal: float = 0.0


class Sensor:
    gain = 0.0

    def __init__(self):
        self.parts = [{"goal": np.zeros(2)}]

    @property
    def goal(self):
        return self.parts[0]["goal"][1]

    def __call__(self):
        return self.gain

    def residual(self, value):
        return value - self.goal


class Row(NamedTuple):
    goals: list


class Built:
    def __init__(self):
        self.goal = TARGET


def ways_to_reach_a_value():
    """Each is a residual, and what sets the value at which it vanishes."""
    closed = 0.0
    sensor = Sensor()
    slotted = Slotted()
    row = Row([0.0])
    module = types.ModuleType("settings")
    space = types.SimpleNamespace(goal=0.0)
    array = np.zeros(3)
    large = np.zeros(200_000)
    queue = collections.deque([0.0])
    table = {}
    view = array[1:]
    get = table.get
    cached = functools.lru_cache(0)(target)
    partial = functools.partial(np.take, array, 1)
    name = "goal"

    def set_closed(value):
        nonlocal closed
        closed = value

    def setter(owner, key):
        if isinstance(key, str) and not isinstance(owner, dict):
            return functools.partial(setattr, owner, key)
        return functools.partial(owner.__setitem__, key)

    return {
        "global": (lambda v: v - TARGET, set_target),
        "helper": (lambda v: v - target(), set_target),
        "nested": (lambda v: [v - (lambda: TARGET)() for _ in "a"], set_target),
        "factor": (lambda v: pull.function(v), set_target),
        "decorated": (lambda v: v - cached(), set_target),
        "constructor": (lambda v: v - Built().goal, set_target),
        "closure": (lambda v: v - closed, set_closed),
        "module": (lambda v: v - module.goal, setter(module, "goal")),
        "namespace": (lambda v: v - space.goal, setter(space, "goal")),
        "slot": (lambda v: v - slotted.goal, setter(slotted, "goal")),
        "by name": (lambda v: v - getattr(slotted, name), setter(slotted, "goal")),
        "class": (lambda v: v - sensor(), setter(Sensor, "gain")),
        "method": (sensor.residual, setter(sensor.parts[0]["goal"], 1)),
        "tuple": (lambda v: v - row.goals[0], setter(row.goals, 0)),
        "view": (lambda v: v - view[0], setter(array, 1)),
        "partial": (lambda v: v - partial(), setter(array, 1)),
        "large": (lambda v: v - large[7], setter(large, 7)),
        "deque": (lambda v: v - queue[0], setter(queue, 0)),
        "dict": (lambda v: v - get("goal"), setter(table, "goal")),
        "pose": (
            lambda v: v - space.pose.translation[0],
            lambda value: setattr(space, "pose", ft.SE2.from_xytheta([value, 0, 0])),
        ),
    }


@pytest.mark.parametrize("way", ways_to_reach_a_value())
def test_each_call_uses_the_values_that_it_sees(way):
    function, change = ways_to_reach_a_value()[way]
    kind = ft.factor(function)
    graph = ft.Graph()
    goals = [1.0, 1.0, 2.0, 3.0, 1.0]
    graph.set(s[0:5], 0.0)
    for k, goal in enumerate(goals):
        change(goal)
        graph.add(kind(s[k] if k != 3 else s[[k]], noise=UNIT))
    change(9.0)
    np.testing.assert_allclose(ft.solve(graph)[s[0:5]], goals)


@pytest.mark.parametrize(
    "way", [w for w in ways_to_reach_a_value() if w not in ("by name", "large", "deque")]
)
def test_unchanged_values_are_traced_once(way, monkeypatch):
    function, change = ways_to_reach_a_value()[way]
    kind = ft.factor(function)
    change(4.0)
    first = kind(s[0], noise=UNIT)
    monkeypatch.delattr(tracing, "result_on")
    assert kind(s[1], noise=UNIT).form == kind(s[2:4], noise=UNIT).form == first.form


def test_ever_changing_values_become_data():
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    steps = ft.SE2.exp(rng.integers(-1, 2, (40, 3)) * rng.choice([1, 0.7], (40, 3)))

    @ft.factor(guess={"pose": lambda: ft.SE2.identity()})
    def near(pose: ft.SE2):
        return goal.local(pose)

    for k, goal in enumerate(steps):  # noqa: B007
        graph.add(near(x[k], noise=UNIT))
        graph.add(near(x[k], noise=UNIT))
    assert len(graph.factors) == 5
    np.testing.assert_allclose(ft.solve(graph)[x[0:40]].params, steps.params, atol=1e-7)


def test_a_relative_pose_is_recognised_whatever_its_constants():
    @ft.factor
    def weighted(a: ft.SE2, b: ft.SE2, measured: ft.SE2):
        return weight * measured.local(a.inverse() @ b)

    for weight in range(2, 8):  # noqa: B007
        factors = weighted(x[0], x[1], ft.SE2.from_xytheta([2, 0, 0]), noise=UNIT)
    graph = ft.Graph()
    graph.add(factors)
    np.testing.assert_allclose(ft.solve(graph)[x[1]].translation, [2, 0])


def test_copies_mixtures_and_smoothers_keep_the_values_of_the_call(tmp_path):
    made = []
    graph = ft.Graph()
    smoother = ft.Smoother()
    for k in range(8):
        set_target(k + 0.5)
        made.append(pull(s[k], noise=UNIT))
    set_target(-7.0)
    for holder in (graph, smoother):
        holder.set(s[0:8], 0.0)
        holder.add(ft.max_mixture(made[0], null_weight=0.01))
        for factors in made[1:]:
            holder.add(factors)
    smoother.update()
    for found in (ft.solve(pickle.loads(pickle.dumps(graph))), ft.solve(copy.deepcopy(graph))):
        np.testing.assert_allclose(found[s[0:8]], np.arange(8) + 0.5)
    np.testing.assert_allclose(smoother[s[0:8]], np.arange(8) + 0.5)
    with pytest.raises(ft.FormatError, match=r"pull reads values from outside.*arguments"):
        ft.save(tmp_path / "graph.ft", graph)
    graph = ft.Graph()
    graph.set(s[7], 0.0)
    graph.add(made[7])
    ft.save(tmp_path / "graph.ft", graph)
    assert ft.solve(ft.load(tmp_path / "graph.ft", factors=[pull]))[s[7]] == pytest.approx(7.5)


def test_a_type_of_ones_own_is_followed_into_built_in_factors():
    class Scaled(ft.Manifold):
        size = dim = 1

        def local(self, other):
            return TARGET * (other.params - self.params)

    for gain in (2.0, 3.0):
        set_target(gain)
        residual = ft.prior(ft.Variables("y", Scaled)[0], [0.0], noise=UNIT).form.residual
        (value,), (measured,) = residual.inputs
        assert substitute(residual.terms, {value.index: 1.0, measured.index: 0.0}) == [gain]


def test_a_loss_whose_outside_values_change_is_refused():
    class Tempered(ft.Loss):
        @staticmethod
        def rho(square, scale):
            return np.log1p(TARGET * square) / TARGET

    for value in (2.0, 2):
        set_target(value)
        Tempered(1.0)
    set_target(3.0)
    with pytest.raises(ft.TraceError, match=r"Tempered\.rho.*scale"):
        Tempered(1.0)


@pytest.mark.parametrize("annotation", [ft.Mat(3, 2), ft.Mat])
def test_matrices_are_data_for_one_factor_or_for_each(annotation, tmp_path):
    @ft.factor
    def linear(point: ft.Vec2, design: annotation, measured: ft.Vec3):
        return design @ point - measured

    rng = np.random.default_rng(0)
    graph = ft.Graph()
    designs = rng.normal(size=(5, 3, 2))
    measured = rng.normal(size=(5, 3))
    graph.set(p[0:3], [0, 0])
    graph.add(linear(p[0], designs, measured, noise=UNIT))
    graph.add(linear(p[1], designs[0], measured[:1], noise=UNIT))
    for design, row in zip(designs, measured, strict=True):
        graph.add(linear(p[2], design, row, noise=UNIT))
    ft.save(tmp_path / "graph.ft", graph)
    together = np.linalg.lstsq(designs.reshape(-1, 2), measured.ravel(), rcond=None)[0]
    expected = together, np.linalg.lstsq(designs[0], measured[0], rcond=None)[0], together
    found = ft.solve(ft.load(tmp_path / "graph.ft", factors=[linear]))[p[0:3]]
    np.testing.assert_allclose(found, expected)
    with pytest.raises(ft.ShapeError, match="design"):
        linear(p[0], designs[0].ravel(), measured[0], noise=UNIT)


def test_a_matrix_can_be_estimated():
    @ft.factor
    def mapped(matrix: ft.Mat(2, 3), source: ft.Vec3, image: ft.Vec2):
        return matrix @ source - image

    rng = np.random.default_rng(0)
    m = ft.Variables("m", ft.Mat(2, 3))
    truth = rng.normal(size=(2, 3))
    sources = rng.normal(size=(9, 3))
    graph = ft.Graph()
    smoother = ft.Smoother()
    for holder in (graph, smoother):
        holder.set(m[0], np.zeros((2, 3)))
        holder.add(mapped(m[0], sources, sources @ truth.T, noise=UNIT))
    smoother.update()
    solution = ft.solve(graph)
    np.testing.assert_allclose([solution[m[0]], smoother[m[0]]], [truth, truth])
    expected = np.kron(np.eye(2), np.linalg.inv(sources.T @ sources))
    np.testing.assert_allclose(solution.covariance(m[0]), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("ids", "shape"),
    [(0, (2, 2)), (0, (3, 2)), ([0, 1], (2, 2)), ([0, 1, 2], (3, 2)), ([0], (1, 3, 2))],
)
def test_an_array_that_may_be_a_matrix_is_refused(ids, shape):
    @ft.factor
    def linear(point: ft.Vec2, design: np.ndarray, measured: NDArray[np.float64]):
        return design @ point - measured

    with pytest.raises(ft.ShapeError, match=rf"`design`.*ft\.Mat\({shape[-2]}, 2\).*ft\.Vec\(2\)"):
        linear(p[ids], np.ones(shape), np.ones(shape[-2]), noise=UNIT)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 40])
def test_an_array_with_a_row_for_each_variable_is_taken(count):
    @ft.factor
    def offset(point: ft.Vec2, measured: np.ndarray):
        return point - measured

    assert len(offset(p[0:count], np.ones((count, 2)), noise=UNIT)) == count
    assert len(ft.position(x[0], np.ones((count, 2)), noise=UNIT)) == count


def doors():
    """Each takes three rows of three numbers."""
    imu = ft.Imu(
        accelerometer_noise_density=1,
        gyroscope_noise_density=1,
        accelerometer_random_walk=1,
        gyroscope_random_walk=1,
        gravity=[0, 0, -9.81],
    )
    v = ft.Variables("v", ft.Vec3)
    still = np.zeros((3, 3))
    times = [0, 0.01, 0.02]
    return {
        "data": lambda a: ft.prior(v[0], a, noise=UNIT),
        "one row": lambda a: [ft.prior(v[0], row, noise=UNIT) for row in a],
        "one number": lambda a: [ft.prior(s[0], number, noise=UNIT) for number in a[1]],
        "list of rows": lambda a: ft.prior(v[0], list(a), noise=UNIT),
        "nested lists": lambda a: ft.prior(v[0], [list(a)], noise=UNIT),
        "values": lambda a: ft.Graph().set(v[0:3], a),
        "live values": lambda a: ft.Smoother().set(v[0], a[1]),
        "poses": ft.SE2.from_xytheta,
        "points": lambda a: ft.SE3.identity() @ a,
        "sigma": ft.Noise.sigma,
        "matrix": ft.Noise.sqrt_information,
        "scale": lambda a: ft.Huber(a[1]),
        "linear": lambda a: ft.linear_factor({v[0]: a}, [0, 0, 0], noise=UNIT),
        "ids": lambda a: v[a.astype(int)],
        "index": lambda a: v[0:3][a[1] > 0],
        "handle": lambda a: ft.Graph().add(ft.prior(v[0], still, noise=UNIT))[a[1] > 0],
        "readings": lambda a: imu.stream(0).push(times, accelerometer=a, gyroscope=still),
        "one reading": lambda a: imu.stream(0).push(0.0, accelerometer=still[0], gyroscope=a[1]),
        "times": lambda a: imu.stream(0).push(a[1], accelerometer=still, gyroscope=still),
    }


@pytest.mark.parametrize("door", doors())
def test_masked_entries_are_refused(door):
    numbers = np.ma.array(np.arange(1.0, 10).reshape(3, 3), mask=False)
    doors()[door](numbers)
    numbers[1, 2] = np.ma.masked
    with pytest.raises(ft.InvalidValueError, match=r"masked entry at index (1, )?[02]"):
        doors()[door](numbers)
