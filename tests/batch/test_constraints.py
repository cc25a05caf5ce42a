"""Constraints and bounds, against published optima, SciPy and dense linear algebra."""

import pickle

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import least_squares, lsq_linear, minimize

import factree as ft
from factree.batch import constrained
from tests.support.published_optima import PUBLISHED, least_by_ipopt

INF = np.inf
ONE = ft.Noise.sigma(1.0)
x = ft.Variables("x", ft.Vec3)
s = ft.Variables("s", ft.Scalar)


def in_other_units(function):
    @ft.factor
    def scaled(v, unit: ft.Scalar, origin: ft.Scalar, gain: ft.Scalar):
        return np.ravel(function((v - origin) / unit)) * gain

    return scaled


@pytest.mark.parametrize(
    "number",
    [n if n in (14, 15, 65) else pytest.param(n, marks=pytest.mark.slow) for n in PUBLISHED],
)
def test_published_optima_in_any_units(number):
    problem = PUBLISHED[number]
    v = ft.Variables("v", ft.Vec(len(problem.start)))[0]
    fit = in_other_units(problem.fit)
    relations = {"==": problem.zero, ">=": problem.positive}
    kinds = {relation: in_other_units(own) for relation, own in relations.items() if own}
    for unit, origin, gain, sigma in [(1, 0, 1, 1), (1e-6, 0, 1e-7, 1e4), (1e3, 5e6, 1e6, 1e-5)]:
        graph = ft.Graph()
        graph.set(v, origin + unit * np.array(problem.start, float))
        graph.add(fit(v, unit, origin, 1.0, noise=ft.Noise.sigma(sigma)))
        for relation, kind in kinds.items():
            graph.add(kind(v, unit, origin, gain, constraint=relation))
        graph.bound(v, *(origin + unit * np.array(side) for side in (problem.lower, problem.upper)))
        solution = ft.solve(graph)
        assert solution.converged, (unit, solution.reason)
        assert solution.violation < 1e-8 * gain
        least = pytest.approx(problem.local or problem.least, rel=problem.precision, abs=1e-12)
        assert 2 * solution.cost * sigma**2 == least


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("number", PUBLISHED)
def test_ipopt_confirms_the_published_optima(number):
    pytest.importorskip("casadi")
    problem = PUBLISHED[number]
    if number == 57:  # or IPOPT ends on a plateau
        problem = problem._replace(upper=[INF, 2])
    least = pytest.approx(problem.local or problem.least, rel=problem.precision, abs=1e-11)
    assert least_by_ipopt(problem) == least


@pytest.fixture(params=["interior point", "augmented Lagrangian"])
def each_method(request, monkeypatch):
    if request.param == "interior point":
        monkeypatch.delattr(constrained, "AugmentedLagrangian")
    else:
        monkeypatch.setattr(constrained, "_suits_newton", lambda *_: False)


@ft.factor
def plane(point: ft.Vec3, normal: ft.Vec3, offset: ft.Scalar):
    return point @ normal - offset


@ft.factor
def ball(point: ft.Vec3, centre: ft.Vec3, radius: ft.Scalar):
    return (point - centre) @ (point - centre) - radius**2


@pytest.mark.usefixtures("each_method")
@pytest.mark.parametrize("seed", range(12))
def test_random_convex_problems_agree_with_slsqp_and_meet_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    rows, targets = rng.normal(size=(6, 3)), 5 * rng.normal(size=6)
    normals, offsets = rng.normal(size=(5, 3)), rng.uniform(0.1, 1, 5)
    level = rng.normal(size=3)
    graph = ft.Graph()
    graph.set(x[0], 10 * rng.normal(size=3))
    graph.add(plane(x[0], rows, targets, noise=ONE))
    walls = graph.add(plane(x[0], normals, offsets, constraint="<="))
    twice = graph.add(plane(x[0], [level, -3 * level], 0.0, constraint="=="))
    inside = graph.add(ball(x[0], np.zeros(3), 0.8, constraint="<="))
    solution = ft.solve(graph)
    oracle = minimize(
        lambda p: np.sum((rows @ p - targets) ** 2) / 2,
        np.zeros(3),
        method="SLSQP",
        tol=1e-12,
        constraints=[
            {"type": "ineq", "fun": lambda p: np.append(offsets - normals @ p, 0.64 - p @ p)},
            {"type": "eq", "fun": lambda p: level @ p},
        ],
    )
    point = solution[x[0]]
    assert solution.converged
    assert point == pytest.approx(oracle.x, abs=1e-5)
    pushes = solution.multipliers(walls)[:, 0]
    gradient = rows.T @ (rows @ point - targets) + pushes @ normals
    gradient += solution.multipliers(twice)[:, 0] @ [level, -3 * level]
    gradient += solution.multipliers(inside) * 2 * point
    assert gradient == pytest.approx(0, abs=1e-4)
    assert (pushes >= 0).all()
    assert pushes * solution.residuals(walls)[:, 0] == pytest.approx(0, abs=1e-7)
    assert not solution.costs(walls).any()


def test_bounds_agree_with_scipy_and_are_never_crossed():
    @ft.factor
    def decay(p: ft.Vec3, time: ft.Scalar, seen: ft.Scalar):
        return p[0] * np.exp(-p[1] * time) + p[2] + 0 * np.sqrt(p[1] - 1.999) - seen

    times = np.linspace(0, 3, 30)
    seen = 4 * np.exp(-1.5 * times) + 1
    lower, upper = [0, 2, -INF], [4.1, 9, INF]
    graph = ft.Graph()
    graph.set(x[0], [50, -7, 0])
    graph.bound(x[0], lower=lower)
    graph.bound(x[0], upper=upper)
    graph.add(decay(x[0], times, seen, noise=ONE))
    solution = ft.solve(graph)
    oracle = least_squares(
        lambda p: p[0] * np.exp(-p[1] * times) + p[2] - seen, [1, 3, 0], bounds=(lower, upper)
    )
    assert solution.converged
    assert solution[x[0]] == pytest.approx(oracle.x, abs=1e-5)
    assert solution[x[0]][1] == 2
    assert graph[x[0]].tolist() == [50, -7, 0]


def test_many_bounds_along_a_chain():
    count = 200
    targets = 3 * np.sin(np.arange(count) / 9)
    ids = np.arange(count)
    graph = ft.Graph()
    graph.bound(s[ids], -1.0, np.linspace(0, 2, count))
    graph.add(ft.prior(s[ids], targets, noise=ONE))
    graph.add(ft.between(s[ids[:-1]], s[ids[1:]], 0.0, noise=ft.Noise.sigma(0.1)))
    matrix = np.vstack([np.eye(count), 10 * np.diff(np.eye(count), axis=0)])
    sides = np.append(targets, np.zeros(count - 1))
    oracle = lsq_linear(matrix, sides, (-1, np.linspace(0, 2, count)), "bvls")
    assert ft.solve(graph)[s[ids]] == pytest.approx(oracle.x, abs=1e-8)


@pytest.mark.usefixtures("each_method")
def test_an_equality_between_poses():
    pose = ft.Variables("pose", ft.SE2)
    gap = ft.SE2.exp([1.0, 0.5, 2.0])
    marks = [ft.SE2.exp([0.0, 0.0, 0.3]), ft.SE2.exp([3.0, 1.0, 1.5])]
    graph = ft.Graph()
    for k, mark in enumerate(marks):
        graph.add(ft.prior(pose[k], mark, noise=ONE))
    graph.add(ft.between(pose[0], pose[1], gap, constraint="=="))
    solution = ft.solve(graph)

    def residuals(tangent):
        first = ft.SE2.exp(tangent)
        return np.append(
            (marks[0].inverse() @ first).log(), (marks[1].inverse() @ first @ gap).log()
        )

    assert solution.converged
    assert solution.violation < 1e-9
    assert solution.cost == pytest.approx(least_squares(residuals, np.zeros(3), ftol=1e-14).cost)


@pytest.mark.usefixtures("each_method")
@pytest.mark.parametrize("is_bounded", [False, True])
def test_covariance_and_chi_square_are_those_on_the_active_constraints(is_bounded):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(9, 3))
    graph = ft.Graph()
    graph.set(x[0], np.zeros(3))
    graph.add(plane(x[0], rows, rows @ [1, 2, 3], noise=ft.Noise.sigma(0.01)))
    graph.add(plane(x[0], [[1e5, 1e5, 1e5], [2, 2, 2]], [6e5, 12], constraint="=="))
    graph.add(plane(x[0], [1, 0, 0], 50.0, constraint="<="))
    graph.bound(x[0], upper=[9, 9, 2.99 if is_bounded else 9])
    solution = ft.solve(graph)
    free = null_space([[1, 1, 1], [0, 0, is_bounded]])
    expected = 1e-4 * free @ np.linalg.inv(free.T @ rows.T @ rows @ free) @ free.T
    assert solution.covariance(x[0]) == pytest.approx(expected, rel=1e-6, abs=1e-14)
    fit = solution.chi_square()
    assert fit.degrees_of_freedom == 9 - free.shape[1]
    assert fit.statistic == pytest.approx(2 * solution.cost)
    assert pickle.loads(pickle.dumps(solution)).violation == solution.violation


@pytest.mark.usefixtures("each_method")
def test_a_loss_and_a_curved_constraint_on_a_pose():
    @ft.factor
    def on_sphere(pose: ft.SE3, radius: ft.Scalar):
        return pose.translation @ pose.translation - radius**2

    rng = np.random.default_rng(2)
    centre = ft.SE3.exp([0.3, -0.2, 0.5, 0.4, 0.1, -0.3])
    marks = centre @ ft.SE3.exp(rng.normal(size=(8, 6)) * np.repeat([0.1, 0.6], [6, 2])[:, None])
    pose = ft.Variables("pose", ft.SE3)[0]
    graph = ft.Graph()
    graph.set(pose, centre)
    graph.add(ft.prior(pose, marks, noise=ONE, loss=ft.Cauchy(1.0)))
    graph.add(on_sphere(pose, 1.0, constraint="=="))
    solution = ft.solve(graph)
    oracle = minimize(
        lambda t: np.log1p(((marks.inverse() @ ft.SE3.exp(t)).log() ** 2).sum(axis=1)).sum() / 2,
        centre.log(),
        method="SLSQP",
        tol=1e-13,
        constraints={"type": "eq", "fun": lambda t: np.sum(ft.SE3.exp(t).translation ** 2) - 1},
    )
    assert solution.converged
    assert solution.cost == pytest.approx(oracle.fun, rel=1e-8)


def test_a_constraint_that_starts_at_nan_is_named_and_fails_alone():
    @ft.factor
    def root(number: ft.Scalar):
        return np.sqrt(number) - 1

    graph = ft.Graph()
    graph.set(s[0], -1.0)
    graph.add(root(s[0], constraint="=="))
    for limit in (None, 0):
        with pytest.raises(ft.NumericalError, match=r"root factor 0 on s\[0\]"):
            ft.solve(graph, max_iterations=limit)
    graph.set(s[1], 9.0)
    priors = graph.add(ft.prior(s[0:2], 3.0, noise=ONE))
    graph.add(root(s[1], constraint="<="))
    solution = ft.solve(graph)
    assert not solution.converged
    assert "the start is not finite, for s[0]: root factor 0 on s[0]" in solution.reason
    assert solution.is_converged(s[0:2]).tolist() == [False, True]
    assert solution[s[0:2]] == pytest.approx([-1, 1])
    assert solution.cost == pytest.approx(2)
    assert solution.costs(priors) == pytest.approx([8, 2])
    assert solution.violation < 1e-9
    assert solution.covariance(s[1]) == pytest.approx(0, abs=1e-10)
    assert solution.chi_square().statistic == pytest.approx(4)


@pytest.mark.parametrize("count", [1, 20])
def test_a_start_moves_off_a_bound_that_is_the_edge_of_a_domain(count):
    @ft.factor
    def logarithm(number: ft.Scalar, measured: ft.Scalar):
        return np.log(number) - measured

    graph = ft.Graph()
    graph.set(s[0:count], -1.0)
    graph.bound(s[0:count], lower=0)
    graph.add(logarithm(s[0:count], -3.0, noise=ONE))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution[s[0:count]] == pytest.approx(np.exp(-3))


@pytest.mark.parametrize("count", [1, 3, 70])
@pytest.mark.parametrize("start", [-1.0, 0.0])
def test_a_symmetric_start_ends_at_a_minimum(start, count):
    """One is the farthest point of the sphere, and at the other the constraint has no slope."""
    target = np.array([start / -2, 0, 0])
    graph = ft.Graph()
    graph.set(x[0:count], [start, 0, 0])
    graph.add(ft.prior(x[0:count], target, noise=ONE))
    sphere = graph.add(ball(x[0:count], np.zeros(3), 1.0, constraint="=="))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost == pytest.approx(count * (1 - target[0]) ** 2 / 2)
    assert solution.multipliers(sphere) == pytest.approx(-(1 - target[0]) / 2, rel=1e-4)


def test_a_covariance_on_constraints_in_mixed_units():
    units = np.array([1e3, 1, 1e-7])
    graph = ft.Graph()
    graph.add(ft.prior(x[0], units, noise=ft.Noise.sigma(units)))
    graph.add(plane(x[0], 1 / units, 1.0, constraint="=="))
    covariance = ft.solve(graph).covariance(x[0]) / np.outer(units, units)
    assert covariance == pytest.approx(np.eye(3) - 1 / 3)


def test_a_conflict_names_each_kind_of_constraint():
    graph = ft.Graph()
    graph.set(s[0:21], 0.0)
    graph.fix(s[0])
    graph.add(ft.between(s[0:20], s[1:21], 1.0, constraint="=="))
    graph.add(ft.prior(s[20], 10.0, constraint="<="))
    assert "prior factor 0 on s[20] (<= 0)" in ft.solve(graph).reason


def test_an_infeasible_piece_is_named_and_fails_alone():
    ids = np.arange(6)
    graph = ft.Graph()
    graph.add(ft.prior(x[ids], [3.0, 0, 0], noise=ONE))
    graph.add(ball(x[ids], np.zeros(3), 1.0, constraint="<="))
    graph.add(plane(x[2], [0, 1, 0], 2.0, constraint=">="))
    solution = ft.solve(graph)
    assert not solution.converged
    assert "ball factor 2 on x[2] (<= 0); plane factor 0 on x[2] (>= 0)" in solution.reason
    assert solution.violation > 0.1
    assert solution.is_converged(x[ids]).tolist() == (ids != 2).tolist()
    assert solution[x[ids[ids != 2]]] == pytest.approx(np.tile([1, 0, 0], (5, 1)), abs=1e-7)


def test_conflicts_with_bounds_and_fixed_values_are_named():
    graph = ft.Graph()
    graph.set(s[0], 0.0)
    graph.add(ft.prior(s[0], 2.0, constraint="=="))
    assert ft.solve(graph)[s[0]] == pytest.approx(2, abs=1e-9)
    graph.bound(s[0], upper=1.0)
    assert "prior factor 0 on s[0] (== 0); the bounds of s[0]" in ft.solve(graph).reason
    graph.fix(s[0])
    assert "on s[0] (== 0); one of them has no slope" in ft.solve(graph).reason
    graph.set(s[0], 2.0)
    with pytest.raises(ft.InvalidValueError, match=r"s\[0\] is fixed outside its bounds"):
        ft.solve(graph)
    graph.bound(s[0], upper=INF)
    assert ft.solve(graph).converged


def test_grids_and_untraced_functions_are_constraints_too():
    @ft.factor
    def height(point: ft.Vec3, field: ft.Grid):
        return point[2] - field(point[:2])

    @ft.factor(traced=False)
    def paraboloid(point: ft.Vec3):
        return point[:, 2] - (point[:, :2] ** 2).sum(axis=1)

    squares = np.linspace(-2, 2, 41) ** 2
    field = ft.Grid(squares[:, np.newaxis] + squares, origin=[-2, -2], spacing=0.1)
    for above in height(x[0], field, constraint=">="), paraboloid(x[0], constraint=">="):
        graph = ft.Graph()
        graph.set(x[0], [0.3, 0.2, 0])
        graph.add(ft.prior(x[0], [3.0, 0, 0], noise=ONE))
        graph.add(above)
        assert ft.solve(graph)[x[0]] == pytest.approx([1, 0, 1], abs=1e-4)
    graph.bound(x[0], lower=0)
    with pytest.raises(ft.InvalidValueError, match="Finite differences of paraboloid"):
        ft.solve(graph)


def test_a_pose_graph_with_a_poor_guess_reaches_its_optimum():
    pose = ft.Variables("pose", ft.SE2)
    ids = np.arange(40)
    step = ft.SE2.exp([1.0, 0, 2 * np.pi / 40])
    graph = ft.Graph()
    graph.set(pose[ids], ft.SE2.exp(np.random.default_rng(0).normal(size=(40, 3)) * 3))
    graph.add(ft.between(pose[ids], pose[(ids + 1) % 40], step, noise=ft.Noise.sigma(0.1)))
    graph.add(ft.prior(pose[0], ft.SE2.identity(), constraint="=="))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost < 1e-12
    assert solution.covariance(pose[0]) == pytest.approx(0, abs=1e-12)


def test_a_solve_that_is_cut_short_has_not_converged():
    graph = ft.Graph()
    graph.add(ft.prior(x[0], [3.0, 1, 0], noise=ONE))
    graph.add(ball(x[0], np.zeros(3), 1.0, constraint="=="))
    for options in ({"max_iterations": 0}, {"max_iterations": 2}, {"callback": lambda _: True}):
        solution = ft.solve(graph, **options)
        assert not solution.converged
        assert not solution.is_converged(x[0])
        assert solution.iterations <= 2


def test_is_converged_tells_unconstrained_pieces_apart():
    graph = ft.Graph()
    graph.set(x[[0, 1]], [[1.0, 0, 0], [1e6, 0, 0]])
    graph.add(ball(x[[0, 1]], np.zeros(3), 1.0, noise=ONE))
    assert ft.solve(graph, max_iterations=2).is_converged(x[[0, 1]]).tolist() == [True, False]
    assert ft.solve(graph).is_converged(x[[0, 1]]).all()


def test_bad_bounds_and_constraints_are_refused_and_change_nothing():
    graph = ft.Graph()
    for lower, upper in [(2, 1), (np.nan, 1), (INF, None), (None, None)]:
        with pytest.raises(ft.InvalidValueError, match=r"x\[0\]"):
            graph.bound(x[0], lower, upper)
    with pytest.raises(ft.ShapeError, match="lower bound"):
        graph.bound(x[0], [1, 2])
    with pytest.raises(ft.VariableTypeError, match="scalars and vectors"):
        graph.bound(ft.Variables("pose", ft.SE2)[0], 0)
    assert not graph.variables
    with pytest.raises(ft.InvalidValueError, match="must be"):
        ft.prior(s[0], 1.0, constraint="<")
    with pytest.raises(ft.NoiseError, match="exact"):
        ft.prior(s[0], 1.0, constraint="==", noise=ONE)


@pytest.mark.parametrize("is_bound", [False, True])
def test_what_takes_no_constraints_refuses_them(is_bound, tmp_path):
    graph = ft.Graph()
    graph.add(ft.prior(s[0], 1.0, noise=ONE))
    constraint = ft.prior(s[0], 0.0, constraint="<=")
    graph.bound(s[0], upper=0.0) if is_bound else graph.add(constraint)
    for call in (
        lambda: ft.solve(graph, robust=True),
        lambda: ft.solve(graph, device="cuda"),
        lambda: ft.solve(graph, method="dog-leg"),
        lambda: ft.solve(graph, linear_solver="dense-schur"),
        lambda: ft.write(tmp_path / "graph.g2o", graph),
        lambda: ft.marginalize(graph, s[0]),
        lambda: ft.Smoother().add(constraint),
        lambda: ft.Smoother(robust=True).add(graph),
    ):
        with pytest.raises(ft.InvalidValueError, match="constraints"):
            call()
    assert not list(tmp_path.iterdir())
