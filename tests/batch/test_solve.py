"""The solvers against SciPy and dense algebra, and what they do when things go wrong."""

from typing import get_args

import numpy as np
import pytest
from scipy.optimize import least_squares

import factree as ft
from factree import choices
from factree.batch.solver_choice import LINEAR_SOLVERS
from factree.nonlinear.linear_solver import Conditioning, LinearSolver, Step
from factree.nonlinear.state import HostState
from tests.support.oracles import GROUPS, UNIT, Loop, finite_differences

METHODS = ["levenberg-marquardt", "gauss-newton", "dog-leg"]
s, v = ft.Variables("s", ft.Scalar), ft.Variables("v", ft.Vec2)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("linear_solver", ["auto", "qr"])
def test_the_optimum_is_scipys(group, method, linear_solver):
    loop = Loop(group)
    loop.graph.fix(loop.x[0])
    start = loop.graph[loop.all]
    reference = least_squares(loop.around(start), np.zeros(8 * group.dim), ftol=1e-14, xtol=1e-14)
    solution = ft.solve(loop.graph, method=method, linear_solver=linear_solver)
    assert solution.converged
    assert solution.cost == pytest.approx(reference.cost, rel=1e-9)
    np.testing.assert_allclose(loop.residuals(solution[loop.all]), reference.fun, atol=1e-5)
    assert np.array_equal(loop.graph[loop.all].params, start.params)
    assert np.array_equal(solution[loop.x[0]].params, start.params[0])


@pytest.mark.parametrize(
    ("group", "count"), [*((group, 9) for group in GROUPS), (ft.SE3, 40), (ft.SE2, 90)]
)
def test_covariances_are_blocks_of_the_dense_inverse(group, count):
    loop = Loop(group, count)
    dim = group.dim
    loop.graph.fix(loop.x[0])
    solution = ft.solve(loop.graph)
    size = (count - 1) * dim
    jacobian = finite_differences(loop.around(solution[loop.all]), [np.zeros(size)], [size])
    inverse = np.linalg.inv(jacobian.T @ jacobian).reshape(count - 1, dim, count - 1, dim)
    blocks = solution.covariance(loop.all)
    assert not blocks[0].any()
    np.testing.assert_allclose(blocks[1:], np.einsum("iaib->iab", inverse), atol=1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_a_free_gauge_is_solved_but_has_no_covariance(seed):
    loop = Loop(ft.SE3 if seed % 2 else ft.SE2, 30, seed)
    free = ft.solve(loop.graph)
    with pytest.raises(ft.UnderconstrainedError, match=r"x\[.*graph\.fix"):
        free.covariance(loop.x[3])
    loop.graph.fix(loop.x[0])
    assert free.converged
    assert free.cost == pytest.approx(ft.solve(loop.graph).cost, rel=1e-9)


def test_gauss_newton_names_an_undetermined_variable():
    graph = ft.Graph()
    graph.set(v[4], [1, 0])
    graph.add(ft.range(v[4], [0, 0], 2.0, noise=UNIT))
    assert ft.solve(graph)[v[4]].tolist() == [2, 0]
    with pytest.raises(ft.UnderconstrainedError, match=r"v\[4\]"):
        ft.solve(graph, method="gauss-newton")


@pytest.mark.parametrize("method", METHODS)
def test_held_components_keep_their_world_coordinates(method):
    loop = Loop(ft.SE2)
    loop.graph.fix(loop.x[0])
    loop.graph.fix(loop.x[3], components=[1])
    loop.graph.fix(loop.x[5])
    loop.graph.free(loop.x[5], components=[0, 1])
    start = loop.graph[loop.all].params
    free = np.ones((9, 3), bool)
    free[0] = free[3, 1] = free[5, 2] = False

    def residuals(numbers):
        poses = start.copy()
        poses[free] = numbers
        return loop.residuals(ft.SE2(poses))

    solution = ft.solve(loop.graph, method=method)
    reference = least_squares(residuals, start[free], ftol=1e-14, jac="3-point")
    assert solution.cost == pytest.approx(reference.cost, rel=1e-9)
    assert np.array_equal(solution[loop.all].params[~free], start[~free])
    turn = np.eye(3)
    turn[:2, :2] = solution[loop.x[3]].rotation.to_matrix()
    world = turn @ solution.covariance(loop.x[3]) @ turn.T
    expected = np.linalg.inv(reference.jac.T @ reference.jac)[6:8, 6:8]
    np.testing.assert_allclose(world[np.ix_([0, 2], [0, 2])], expected, atol=1e-8)
    np.testing.assert_allclose(world[1], 0, atol=1e-15)


def test_holding_height_roll_and_pitch_in_space():
    loop = Loop(ft.SE3)
    loop.graph.fix(loop.all, components=[2, 3, 4])
    loop.graph.fix(loop.x[0])
    before = loop.graph[loop.all]
    solution = ft.solve(loop.graph)
    after = solution[loop.all]
    assert solution.cost < solution.initial_cost
    assert np.array_equal(after.translation[:, 2], before.translation[:, 2])
    np.testing.assert_allclose(after.rotation.to_rpy()[:, :2], before.rotation.to_rpy()[:, :2])


@pytest.mark.parametrize(("loss", "name"), [(ft.Huber, "huber"), (ft.Cauchy, "cauchy")])
def test_robust_fits_are_scipys(loss, name):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 2, 60)
    y = 2 * np.exp(-t) + rng.normal(0, 0.05, 60) + 3 * (np.arange(60) < 8)

    @ft.factor
    def decay(model: ft.Vec2, t: ft.Scalar, y: ft.Scalar):
        return model[0] * np.exp(-model[1] * t) - y

    graph = ft.Graph()
    graph.set(v[0], [1, 0.5])
    graph.add(decay(v[0], t, y, noise=ft.Noise.sigma(0.05), loss=loss(1.3)))
    solution = ft.solve(graph)
    reference = least_squares(
        lambda m: decay.function(m, t, y) / 0.05,
        [1, 0.5],
        loss=name,
        f_scale=1.3,
        ftol=1e-15,
        xtol=1e-15,
    )
    assert solution.cost == pytest.approx(reference.cost, rel=1e-10)
    np.testing.assert_allclose(solution[v[0]], reference.x, rtol=1e-5)


def one_variable(function, start):
    graph = ft.Graph()
    family = v if np.ndim(start) else s
    graph.set(family[0], start)
    graph.add(ft.factor(function)(family[0], noise=UNIT))
    return graph


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("linear_solver", ["cholesky", "qr"])
@pytest.mark.parametrize(
    ("function", "start", "optimum"),
    [
        (lambda p: (10 * (p[1] - p[0] ** 2), 1 - p[0]), [-1.2, 1], [1, 1]),
        (lambda x: np.arctan(x - 1), 30.0, 1),
        (lambda x: np.log(x), 50.0, 1),  # the first step makes it NaN
        (lambda p: (p[0] - 1e6, p[1] - 2e-6, p[0] * p[1] - 2), [1, 1], [1e6, 2e-6]),
    ],
)
def test_hard_starts(method, linear_solver, function, start, optimum):
    graph = one_variable(function, start)
    solution = ft.solve(graph, method=method, linear_solver=linear_solver)
    costs = [step.cost for step in solution.history]
    assert solution.converged
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == solution.cost
    np.testing.assert_allclose(solution[graph.keys(*graph.variables)][0], optimum, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_a_wall_of_nan_is_not_convergence(method):
    solution = ft.solve(one_variable(lambda x: ft.where(x >= 1, x, np.nan), 1.0), method=method)
    assert not solution.converged
    assert solution[s[0]] == pytest.approx(1)
    assert "NaN" in solution.reason


def test_nan_at_the_start_names_the_factor_and_its_inputs():
    @ft.factor
    def root(value: ft.Scalar, offset: ft.Scalar):
        return np.sqrt(value - offset)

    graph = ft.Graph()
    graph.set(s[[5, 9]], [3.0, 1.0])
    handle = graph.add(root(s[[5, 9]], [0.0, 2.0], noise=UNIT))
    graph.add(ft.between(s[5], s[9], 0.0, noise=UNIT))
    with pytest.raises(
        ft.NumericalError, match=r"root factor 1 on s\[9\].*value = \[1\.0\], offset = \[2\.0\]"
    ):
        ft.solve(graph)
    graph.replace(handle[1], root(s[9], 1.0, noise=UNIT))
    with pytest.raises(ft.NumericalError, match=r"s\[9\].*derivative"):
        ft.solve(graph)


def test_a_callback_ctrl_c_and_the_limit_stop_it():
    graph = one_variable(lambda x: np.exp(x) - 1, 20.0)
    stopped = ft.solve(graph, callback=lambda step: step.number == 3)
    limited = ft.solve(graph, max_iterations=3)
    assert (stopped.converged, stopped.iterations, limited.converged, limited.iterations) == (
        False,
        3,
        False,
        3,
    )
    assert "callback" in stopped.reason
    assert "max_iterations=3" in limited.reason

    def interrupt(step):
        if step.number == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        ft.solve(graph, callback=interrupt)
    assert caught.value.solution[s[0]] == stopped[s[0]] == pytest.approx(17, abs=1e-6)
    assert caught.value.solution.cost == pytest.approx(stopped.cost)
    assert ft.solve(graph, max_iterations=0)[s[0]] == 20


@pytest.mark.parametrize(
    "option",
    [
        {"method": "newton"},
        {"linear_solver": "lu"},
        {"ordering": "best"},
        {"max_iterations": -1},
        {"tolerance": np.nan},
        {"threads": 0},
        {"callback": 3},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(ft.InvalidValueError, match=next(iter(option))):
        ft.solve(ft.Graph(), **option)


def test_the_analysis_is_reused_until_the_structure_changes():
    loop = Loop(ft.SE2)
    loop.graph.fix(loop.x[0])
    first = ft.solve(loop.graph)
    loop.graph.set(loop.all, loop.truth)
    loop.graph.replace(
        loop.graph.factors[0][0], ft.between(loop.x[0], loop.x[1], loop.measured[1], noise=UNIT)
    )
    assert ft.solve(loop.graph).analysis is first.analysis
    loop.graph.fix(loop.x[4])
    assert ft.solve(loop.graph).analysis is not first.analysis
    assert {"analyze", "factorize", "evaluate"} <= set(first.times)


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("linear_solver", ["auto", "qr"])
def test_threads_change_no_bit_and_errors_fit_the_covariance(dimensions, linear_solver):
    graph, truth = ft.simulate_pose_graph(
        4000, dimensions=dimensions, window=None, rotation_sigma=0.002
    )
    solutions = [
        ft.solve(graph, threads=count, linear_solver=linear_solver) for count in (1, 2, 2, 5)
    ]
    poses = graph.keys("pose")
    assert all(np.array_equal(other.values, solutions[0].values) for other in solutions)
    freedom = truth.dim * (graph.factor_count - 3999)
    assert 2 * solutions[0].cost == pytest.approx(freedom, abs=4 * np.sqrt(2 * freedom))
    errors = solutions[0][poses].local(truth)[1:, :, None]
    covariances = solutions[0].covariance(poses)[1:]
    assert (
        0.2
        < (errors.swapaxes(-1, -2) @ np.linalg.solve(covariances, errors)).mean() / truth.dim
        < 3
    )


def test_the_public_names_of_linear_solvers_are_those_of_the_table():
    assert get_args(choices.LinearSolver) == ("auto", *LINEAR_SOLVERS)


class Secant(LinearSolver):
    """For one scalar unknown and one factor, by differences."""

    name = "secant"

    def __init__(self, request):
        self.state = HostState(
            request.problem, request.values, np.zeros(1, np.int32), 1, 1, request.clock
        )

    def linearize(self):
        (batch,) = self.state.problem.batches
        here, near = (batch.evaluate(self.state.trial + h, "whitened")[0] for h in (0, 1e-7))
        self.residual, self.slope = here, (near - here) / 1e-7
        return self.state.cost()

    def gradient(self):
        return self.slope * self.residual

    def diagonal(self):
        return self.slope**2

    def curvature(self, vector):
        return self.dot(self.diagonal() * vector, vector)

    def dot(self, left, right):
        return float(left @ right)

    def solve(self, damping, forcing=0.0):
        vector = -self.gradient() / (self.diagonal() + damping * self.scale())
        decrease = -self.dot(self.gradient(), vector) - self.curvature(vector) / 2
        return Step(vector, decrease, damping == 0)

    def conditioning(self):
        return Conditioning(False)


@pytest.mark.parametrize("method", METHODS)
def test_a_linear_solver_is_added_by_one_line_of_the_table(method, monkeypatch):
    monkeypatch.setitem(LINEAR_SOLVERS, "secant", Secant)
    graph = one_variable(lambda x: np.arctan(x - 1), 30.0)
    solution = ft.solve(graph, method=method, linear_solver="secant")
    assert (solution.converged, solution.linear_solver) == (True, "secant")
    assert solution[s[0]] == pytest.approx(1)
