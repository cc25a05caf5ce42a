"""Covariances, marginalisation of nonlinear graphs, and the diagnosis of singular ones."""

import numpy as np
import pytest

import factree as ft
from factree.factors import g2o
from tests.support.oracles import GROUPS, UNIT, Loop, finite_differences

x = ft.Variables("x", ft.SE2)
point = ft.Variables("point", ft.Vec2)
s = ft.Variables("s", ft.Scalar)
STEP = ft.SE2.from_xytheta([1, 0, 0.3])


def close(actual, expected, tolerance=1e-8):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def anchored(group, count=20, seed=0):
    loop = Loop(group, count, seed)
    loop.graph.fix(loop.x[0])
    return loop


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_joint_and_relative_covariances_are_the_dense_ones(group, solver):
    loop = anchored(group)
    dim = group.dim
    solution = ft.solve(loop.graph, linear_solver=solver)
    poses = solution[loop.all]
    covariance = np.zeros((20 * dim,) * 2)
    jacobian = finite_differences(loop.around(poses), [np.zeros(19 * dim)], [19 * dim])
    covariance[dim:, dim:] = np.linalg.inv(jacobian.T @ jacobian)

    def block(*ids):
        columns = (np.array(ids)[:, None] * dim + np.arange(dim)).ravel()
        return covariance[np.ix_(columns, columns)]

    close(solution.joint_covariance(loop.x[[17, 0, 3]], loop.x[17]), block(17, 0, 3, 17))
    close(solution.covariance(loop.x[5]), block(5))
    expected = [block(k, 11)[:dim, dim:] for k in (0, 3, 11)]
    close(solution.cross_covariance(loop.x[[0, 3, 11]], loop.x[11]), np.array(expected))
    for a, found in zip(
        (0, 3), solution.relative_covariance(loop.x[[0, 3]], loop.x[11]), strict=True
    ):
        origin = poses[a].inverse() @ poses[11]
        slopes = finite_differences(
            lambda p, q, o=origin: o.local(p.inverse() @ q), [poses[a], poses[11]], [dim] * 2
        )
        close(found, slopes @ block(a, 11) @ slopes.T)


def test_the_world_frame_and_a_point_seen_from_a_pose():
    loop = anchored(ft.SE3)
    landmark = ft.Variables("landmark", ft.Vec3)
    noise = ft.Noise.sigma([1, 2, 3])
    loop.graph.add(g2o.point_3d(loop.x[4], landmark[0], [1, 2, 3], ft.SE3.identity(), noise=noise))
    solution = ft.solve(loop.graph)
    pose = loop.x[4]
    turn = np.kron(np.eye(2), solution[pose].rotation.to_matrix())
    world = turn @ solution.covariance(pose) @ turn.T
    close(solution.covariance(pose, frame="world"), world)
    close(solution.joint_covariance(landmark[0], pose, frame="world")[3:, 3:], world)
    joint = solution.joint_covariance(landmark[0], pose, frame="world")
    close(solution.cross_covariance(landmark[0], pose, frame="world"), joint[:3, 3:])
    close(solution.cross_covariance(pose, landmark[0], frame="world"), joint[3:, :3])
    with pytest.raises(ft.ShapeError, match="one variable"):
        solution.cross_covariance(pose, loop.all)
    close(solution.relative_covariance(pose, landmark[0]), np.diag([1, 4, 9]))
    turn = np.kron(np.eye(2), solution[loop.x[0]].rotation.to_matrix())
    close(solution.relative_covariance(loop.x[0], pose, frame="world"), turn.T @ world @ turn)
    with pytest.raises(ft.InvalidValueError, match="frame"):
        solution.covariance(pose, frame="map")


def test_covariances_and_a_marginal_prior_match_monte_carlo_scatter():
    graph, truth = ft.simulate_pose_graph(
        30, dimensions=3, rotation_sigma=0.003, translation_sigma=0.01
    )
    pose = graph.variables["pose"]
    (a, b) = graph.keys_of(graph.factors[0])
    rng = np.random.default_rng(0)
    exact = truth[a.ids].inverse() @ truth[b.ids]
    sigmas = np.repeat([0.01, 0.003], 3)
    chosen = [29, 12]
    graph.remove(graph.factors[0])
    graph.set(pose[0:30], truth)
    handle = graph.add(ft.between(a, b, exact, noise=ft.Noise.sigma(sigmas)))
    errors = []
    covariance = ft.solve(graph).joint_covariance(pose[chosen])
    close(
        ft.solve(ft.thin(graph, pose[[0, *chosen]])).joint_covariance(pose[chosen]),
        covariance,
        1e-12,
    )
    for _ in range(1500):
        measured = exact.retract(rng.normal(0, sigmas, (len(a), 6)))
        graph.replace(handle, ft.between(a, b, measured, noise=ft.Noise.sigma(sigmas)))
        errors.append(truth[chosen].local(ft.solve(graph, tolerance=1e-4)[pose[chosen]]).ravel())
    close(
        np.cov(np.linalg.solve(np.linalg.cholesky(covariance), np.transpose(errors))),
        np.eye(12),
        0.12,
    )


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("gone", [[3], [0, 1, 7], list(range(2, 19))])
def test_a_marginal_prior_is_consistent_with_its_point(group, gone):
    loop = anchored(group)
    loop.graph.fix(loop.x[[7, 9]], components=[0])
    kept = loop.x[[k for k in range(20) if k not in gone]]
    step = ft.linearize(loop.graph).solve()
    reduced = ft.marginalize(loop.graph, loop.x[gone])
    assert reduced.keys(loop.x) == kept
    close(ft.linearize(reduced).solve()[kept], step[kept])
    solution = ft.solve(loop.graph)
    again = ft.solve(ft.marginalize(loop.graph, loop.x[gone], solution))
    assert again.cost == pytest.approx(solution.cost)
    close(again[kept].local(solution[kept]), 0, 1e-6)
    close(again.joint_covariance(kept), solution.joint_covariance(kept), 1e-7)


def test_the_derivatives_of_a_marginal_prior_away_from_its_point():
    loop = anchored(ft.SE3, 8)
    landmark = ft.Variables("landmark", ft.Vec3)
    loop.graph.add(g2o.point_3d(loop.x[3], landmark[0], [1, 2, 3], ft.SE3.identity(), noise=UNIT))
    for gone in (loop.x[3], loop.x[[0, 3]]):
        reduced = ft.marginalize(loop.graph, gone)
        poses = reduced.keys(loop.x)
        reduced.free(poses)
        start = reduced[poses]
        size = 6 * len(poses) + 3

        def linear_at(step, graph=reduced, poses=poses, start=start):
            graph.set(
                poses,
                start.retract(0.2 * np.sin(np.arange(len(step) - 3)).reshape(-1, 6)).retract(
                    step[:-3].reshape(-1, 6)
                ),
            )
            graph.set(landmark[0], step[-3:])
            return ft.linearize(graph).jacobian()

        expected = finite_differences(lambda step: -linear_at(step)[1], [np.zeros(size)], [size])
        close(linear_at(np.zeros(size))[0].toarray(), expected, 1e-6)


def test_a_thinned_graph_follows_a_later_loop_closure():
    graph = ft.Graph()
    graph.set(x[0], ft.SE2.identity())
    graph.add(ft.between(x[0:40], x[1:41], STEP, noise=ft.Noise.sigma(0.01)))
    graph.add(ft.bearing_range(x[[11, 13]], point[0], [1.0, 1.3], 3.0, noise=UNIT))
    graph.fix(x[0])
    solution = ft.solve(graph)
    keyframes = x[0:41:10]
    thinned = ft.thin(graph, keyframes, solution)
    assert (thinned.variable_count, thinned.factor_count) == (6, 4)
    motion = ft.SE2.from_xytheta([50, -20, 2.5])
    thinned.set(x[0], motion)
    moved = ft.solve(thinned)
    close(moved[keyframes].local(motion @ solution[keyframes]), 0, 1e-6)
    close(moved[point[0]], motion @ solution[point[0]], 1e-6)


def test_an_undetermined_variable_can_be_marginalised():
    graph = chain()
    graph.set(point[0], [5, 5])
    graph.add(ft.range(x[3], point[0], 2.0, noise=UNIT))
    close(
        ft.solve(ft.marginalize(graph, point)).covariance(x[4]), ft.solve(chain()).covariance(x[4])
    )


@pytest.mark.parametrize("count", [3, 1200])
def test_the_default_solves_what_normal_equations_lose(count):
    """Stiff links of sigma 1e-9 on a weak prior: the information's condition is over 1e18."""
    graph = ft.Graph()
    graph.set(s[0:count], 0.0)
    graph.add(ft.between(s[0 : count - 1], s[1:count], 0.0, noise=ft.Noise.sigma(1e-9)))
    graph.add(ft.prior(s[[0, count - 1]], [1.0, 3.0], noise=UNIT))
    solution = ft.solve(graph)
    close(solution[s[0:count]], 2, 1e-4)
    close(solution.covariance(s[0:count]), 0.5, 1e-4)
    assert abs(ft.solve(graph, linear_solver="cholesky")[s[1]] - 2) > 0.1


def chain(first=0, graph=None, fixed=True):
    graph = graph or ft.Graph()
    graph.set(x[first], ft.SE2.identity())
    graph.add(ft.between(x[first : first + 9], x[first + 1 : first + 10], STEP, noise=UNIT))
    if fixed:
        graph.fix(x[first])
    return graph


def with_factors(graph, *factors):
    graph.set(point[0], [3.0, 4.0])
    for each in factors:
        graph.add(each)
    return graph


def hinged():
    graph = chain(20, chain(), fixed=False)
    return with_factors(graph, g2o.point_2d(x[[9, 20]], point[0], [1, 1], noise=UNIT))


def badly_scaled():
    graph = ft.Graph()
    graph.add(ft.between(s[0], s[1], 1.0, noise=ft.Noise.sigma(1e-14)))
    graph.add(ft.prior(s[0], 0.0, noise=UNIT))
    return graph


def floating(group):
    return Loop(group, 25).graph


SINGULAR = [
    (
        lambda: chain(fixed=False),
        "gauge freedom",
        3,
        r"x\[0\.\.9\] can move together \(2 translations, 1 rotation\).*graph\.fix\(x\[0\]\)",
    ),
    (lambda: floating(ft.SE3), "gauge freedom", 6, "3 translations, 3 rotations"),
    (lambda: floating(ft.Sim3), "gauge freedom", 7, "3 rotations, 1 scale"),
    (lambda: floating(ft.SO3), "gauge freedom", 3, r"\(3 rotations\)"),
    (
        lambda: with_factors(
            chain(fixed=False),
            ft.position(x[4], [7, 7], noise=UNIT),
            ft.bearing_range(x[2], point[0], 1, 1, noise=UNIT),
        ),
        "gauge freedom",
        1,
        r"x\[0\.\.9\] and point\[0\] can move together \(1 rotation\)",
    ),
    (lambda: chain(20, chain(), fixed=False), "disconnected piece", 3, r"x\[20\.\.29\].*joins"),
    (
        lambda: with_factors(chain(), ft.range(x[0], point[0], 5.0, noise=UNIT)),
        "under-observed",
        1,
        r"point\[0\] can move alone, along \[-?0\.8, -?0\.6\]",
    ),
    (hinged, "under-observed", 1, r"^x\[20\.\.29\] can move together in 1 direction"),
    (badly_scaled, "bad scaling", 1, r"s\[0\.\.1\].*rounding"),
]


@pytest.mark.parametrize(("make", "cause", "count", "words"), SINGULAR)
def test_a_singular_graph_is_diagnosed(make, cause, count, words):
    graph = make()
    solution = ft.solve(graph)
    assert "not unique" in solution.reason
    (finding,) = ft.diagnose(graph, solution)
    with pytest.raises(ft.UnderconstrainedError, match=words) as caught:
        solution.covariance(finding.variables[0])
    assert (finding.cause, finding.count, [finding]) == (cause, count, caught.value.findings)
    linear = ft.linearize(graph, solution)
    directions = np.hstack([finding.directions(key) for key in linear.index])
    matrix = linear.jacobian()[0]
    assert np.linalg.matrix_rank(directions) == count
    close(matrix @ directions.T / abs(matrix).max() / abs(directions).max(), 0, 1e-10)


def test_several_faults_at_once_and_none():
    graph = with_factors(chain(fixed=False), ft.range(x[5], point[0], 5.0, noise=UNIT))
    graph.set(s[7], 0.0)
    assert [(f.cause, f.count, f.variables[-1]) for f in ft.diagnose(graph)] == [
        ("under-observed", 1, point[[0]]),
        ("gauge freedom", 3, point[[0]]),
        ("under-observed", 1, s[[7]]),
    ]
    assert ft.diagnose(chain()) == []


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_long_free_trajectory_never_gets_huge_numbers(dimensions):
    graph, _ = ft.simulate_pose_graph(5000, dimensions=dimensions, window=None)
    cost = ft.solve(graph).cost
    pose = graph.variables["pose"]
    graph.free(pose[0])
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost == pytest.approx(cost, rel=1e-5)
    with pytest.raises(
        ft.UnderconstrainedError, match=rf"pose\[0\.\.4999\].*{dimensions} translations"
    ):
        solution.covariance(pose[1])


def test_singular_information_is_no_faint_measurement():
    for seed in range(10):
        direction = np.random.default_rng(seed).normal(size=2)
        graph = ft.Graph()
        graph.add(
            ft.prior(point[0], [0, 0], noise=ft.Noise.information(np.outer(direction, direction)))
        )
        with pytest.raises(ft.UnderconstrainedError, match="can move alone"):
            ft.solve(graph).covariance(point[0])


@pytest.mark.parametrize(
    ("stated", "verdict"), [(1, "consistent"), (0.5, "too large"), (2, "too small")]
)
def test_the_chi_square_check(stated, verdict):
    from scipy.stats import chi2

    readings = np.random.default_rng(0).normal(size=200)
    graph = ft.Graph()
    graph.add(ft.prior(s[0], readings, noise=ft.Noise.sigma(stated)))
    statistic = 200 * readings.var() / stated**2
    assert ft.solve(graph).chi_square() == pytest.approx(
        (statistic, 199, chi2.sf(statistic, 199), verdict)
    )
