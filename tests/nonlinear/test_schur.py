"""The Schur solvers and conjugate gradients, against dense algebra and the sparse Cholesky path."""

import numpy as np
import pytest

import factree as ft
from factree.autodiff.launch import Launch, Port
from factree.batch.solver_choice import schur_system
from factree.core.problem import Problem
from factree.nonlinear.schur import system as module
from factree.nonlinear.timing import Stopwatch
from tests.support.oracles import UNIT, data_file
from tests.support.scenes import CAMERA, POINT, POSE, pinhole_scene

SCHUR_SOLVERS = ("dense-schur", "sparse-schur", "iterative-schur", "conjugate-gradients")


def mixed_graph(seed):
    """Own factors, a rig, priors, odometry, losses, and values fixed in whole and in part."""
    graph, _, points = pinhole_scene(seed)
    rng = np.random.default_rng(seed)
    offset = ft.Variables("rig", ft.SE3)
    bias = ft.Variables("bias", ft.Scalar)
    poses = graph[POSE[0:6]]
    some = rng.integers(0, 60, 25)
    graph.set(offset[0], ft.SE3.exp([0.2, 0, 0, 0, 0.05, 0]))
    graph.set(bias[0], 0.0)
    images = rng.integers(0, 6, 25)
    pixels = graph[CAMERA[0]].project((poses[images] @ graph[offset[0]]).inverse() @ points[some])
    graph.add(
        ft.rig_projection(
            POSE[images], offset[0], CAMERA[0], POINT[some], pixels, noise=ft.Noise.sigma(5.0)
        )
    )
    depths = (poses[images].inverse() @ points[some])[:, 2]
    graph.add(
        depth(
            POINT[some],
            bias[0],
            POSE[images],
            depths,
            noise=ft.Noise.sigma(0.1),
            loss=ft.Huber(1.0),
        )
    )
    graph.add(
        ft.between(
            POSE[0:5], POSE[1:6], poses[:-1].inverse() @ poses[1:], noise=ft.Noise.sigma(0.1)
        )
    )
    graph.add(
        ft.prior(POINT[5:9], points[5:9], noise=ft.Noise.covariance(0.01 * (np.eye(3) + 0.3)))
    )
    graph.add(ft.between(POINT[10], POINT[11], points[11] - points[10], noise=UNIT))
    graph.add(
        ft.linear_factor(
            {POINT[12]: np.eye(3), POINT[13]: -np.eye(3)}, points[12] - points[13], noise=UNIT
        )
    )
    graph.fix(POSE[0])
    graph.fix(POSE[1], [0, 2])
    graph.fix(POINT[[1, 20]])
    graph.fix(POINT[2], [1])
    graph.fix(CAMERA[0], [2, 3])
    return graph


@ft.factor
def depth(point: ft.Vec3, bias: ft.Scalar, pose: ft.SE3, measured: ft.Scalar):
    return (pose.inverse() @ point)[2] + bias - measured


def dense_system(system):
    """H and g in the system's numbering, from each factor's Jacobian."""
    size = system.unknown_count
    total = np.zeros((size + 2, size + 2))  # the last but one collects what is fixed
    for batch in system.state.problem.batches:
        dims = batch.form.residual.dims
        height = batch.form.residual.size
        rows = np.empty((batch.count, height * (sum(dims) + 1)))
        ports = [*batch.ports(system.values), Port(rows), Port(np.empty((batch.count, 1)))]
        Launch().add(batch.kernel("jacobian"), ports, batch.count).run()
        for firsts, row in zip(
            system.state.first_unknown[np.column_stack(batch.members())], rows, strict=True
        ):
            own = [
                size if f < 0 else f + k
                for f, dim in zip(firsts, dims, strict=True)
                for k in range(dim)
            ]
            jacobian = row.reshape(height, -1)
            np.add.at(total, np.ix_([*own, -1], [*own, -1]), jacobian.T @ jacobian)
    return total[:size, :size], total[:size, -1]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", SCHUR_SOLVERS)
def test_a_step_is_that_of_the_dense_normal_equations(name, seed):
    problem = Problem.of(mixed_graph(seed))
    _, system = schur_system(problem, name, problem.values, 2, Stopwatch(""))
    assert system.linearize() == pytest.approx(system.state.cost(), rel=1e-12)
    (hessian, gradient) = dense_system(system)
    free = ~system.state.held
    expected = np.zeros(len(gradient))
    damped = hessian + 1e-3 * np.diag(np.diag(hessian))
    expected[free] = -np.linalg.solve(damped[np.ix_(free, free)], gradient[free])
    step = system.solve(1e-3, forcing=1e-18)
    curvature = expected @ hessian @ expected
    np.testing.assert_allclose(step.vector, expected, atol=1e-6 * abs(expected).max())
    assert step.decrease == pytest.approx(-gradient @ expected - curvature / 2, rel=1e-8)
    assert system.curvature(expected) == pytest.approx(curvature, rel=1e-9)


@pytest.mark.parametrize(
    "build", [lambda: mixed_graph(2), lambda: ft.simulate_bundle(30, 900).graph]
)
def test_all_linear_solvers_reach_the_same_residuals(build):
    graph = build()
    reference = ft.solve(graph, linear_solver="cholesky", tolerance=1e-14)
    for name in ("auto", "qr", *SCHUR_SOLVERS):
        solution = ft.solve(graph, linear_solver=name, tolerance=1e-14)
        assert solution.converged
        for handle in graph.factors:
            np.testing.assert_allclose(
                solution.residuals(handle), reference.residuals(handle), atol=1e-4
            )


@pytest.mark.parametrize("method", ["gauss-newton", "dog-leg"])
def test_the_other_methods_work_with_a_free_gauge(method):
    graph = ft.simulate_bundle(8, 400).graph
    assert ft.solve(graph, method=method).cost == pytest.approx(ft.solve(graph).cost, rel=1e-6)


@pytest.mark.parametrize("name", SCHUR_SOLVERS)
def test_they_solve_a_pose_graph(name):
    graph = ft.simulate_pose_graph(120).graph
    solution = ft.solve(graph, linear_solver=name)
    assert solution.converged
    assert solution.cost == pytest.approx(ft.solve(graph).cost, rel=1e-7)


@pytest.mark.parametrize("name", SCHUR_SOLVERS[:3])
def test_the_count_of_threads_changes_no_bit(name):
    graph = ft.simulate_bundle(40, 3000).graph
    one, three = (ft.solve(graph, linear_solver=name, threads=count) for count in (1, 3))
    assert one.values.tobytes() == three.values.tobytes()


def test_single_precision_couplings_reach_the_same_optimum(monkeypatch):
    graph = ft.simulate_bundle(20, 800).graph
    expected = ft.solve(graph, tolerance=1e-12).cost
    monkeypatch.setattr(module, "_MOST_DOUBLE_COUPLINGS", 0)
    solution = ft.solve(graph, linear_solver="iterative-schur", tolerance=1e-12)
    assert solution.cost == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("fixed", ["camera", "point"])
@pytest.mark.parametrize("name", ["auto", "dense-schur", "iterative-schur"])
def test_either_side_may_be_fixed(name, fixed):
    graph = ft.simulate_bundle(5, 100).graph
    graph.fix(graph.keys(fixed))
    expected = ft.solve(graph, linear_solver="cholesky").cost
    assert ft.solve(graph, linear_solver=name).cost == pytest.approx(expected, rel=1e-8)


def test_a_point_seen_once_and_an_idle_camera_do_no_harm():
    graph, cameras, _ = ft.simulate_bundle(5, 100)
    expected = ft.solve(graph).cost
    camera = graph.variables["camera"]
    point = graph.variables["point"]
    graph.set(camera[77], cameras[0])
    graph.set(point[500], [1, 2, 3])
    graph.add(ft.bal_projection(camera[0], point[500], [10, 20], noise=UNIT))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost == pytest.approx(expected, rel=1e-7)
    assert np.array_equal(solution[camera[77]], cameras[0])
    assert np.linalg.norm(solution[point[500]] - [1, 2, 3]) < 20


def chain_of_cameras(count):
    """Each point is seen by three neighbours, so the reduced system is banded."""
    graph = ft.simulate_bundle(count, 1, start_error=0).graph
    seen = np.arange(20 * count).repeat(3)
    rng = np.random.default_rng(0)
    point = graph.variables["point"]
    observers = (seen // 20 + np.arange(len(seen)) % 3) % count
    graph.set(point[0 : 20 * count], rng.normal(0, 3, (20 * count, 3)))
    graph.add(
        ft.bal_projection(graph.variables["camera"][observers], point[seen], [0, 0], noise=UNIT)
    )
    return graph


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: ft.simulate_pose_graph(50).graph, "cholesky"),
        (lambda: ft.simulate_bundle(10).graph, "dense-schur"),
        (lambda: chain_of_cameras(400), "sparse-schur"),
        (lambda: ft.simulate_bundle(600, 6000).graph, "iterative-schur"),
    ],
)
def test_the_choice_follows_the_structure(build, expected):
    assert ft.solve(build(), max_iterations=0).linear_solver == expected


def test_an_ordering_does_not_go_with_a_schur_solver():
    graph = ft.simulate_bundle(3, 20).graph
    with pytest.raises(ft.InvalidValueError, match="takes no ordering"):
        ft.solve(graph, linear_solver="dense-schur", ordering="amd")
    assert ft.solve(graph, ordering="amd", max_iterations=0).linear_solver == "cholesky"


@pytest.mark.parametrize(
    ("name", "ceres_cost"),
    [
        ("ladybug-49-7776-pre.txt.bz2", 13344.32),
        ("trafalgar-21-11315-pre.txt.gz", 30378.65),
        ("trafalgar-39-18060-pre.txt.gz", 60438.94),
    ],
)
def test_real_problems_reach_the_cost_that_ceres_does(name, ceres_cost):
    solution = ft.solve(ft.read(data_file(f"bal/{name}")))
    assert solution.converged
    assert solution.cost == pytest.approx(ceres_cost, rel=1e-4)
