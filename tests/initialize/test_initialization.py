import numpy as np
import pytest

import factree as ft
from factree.batch.backend import solve_on_device
from factree.batch.options import Options
from factree.batch.solver_choice import schur_system
from factree.core.problem import Problem
from factree.initialize import starts
from factree.initialize.start import Start
from tests.support.oracles import GROUPS, UNIT, data_file
from tests.support.pose_file import PoseFile

x = ft.Variables("x", ft.SE2)
point = ft.Variables("point", ft.Vec2)

LOWEST_KNOWN = {
    "pose2/intel.g2o.gz": 22.50235,
    "pose2/intel_carlone.g2o": 107.9152,
    "pose2/MIT.g2o": 20.58163,
    "pose2/FR079.g2o": 18.79923,
    "pose2/M3500.g2o.gz": 68.95648,
    "pose2/M3500a.g2o.gz": 456.06,
    "pose2/M3500c.g2o.gz": 1387.94,
    "pose2/city10000.g2o.gz": 255.9926,
    "pose2/kitti_00.g2o.gz": 49.16101,
    "pose3/sphere2500.g2o.gz": 363.5748,
    "pose3/sphere_bignoise_vertex3.g2o.gz": 371931.4,
    "pose3/parking-garage.g2o.gz": 0.6193453,
}


@pytest.mark.parametrize("name", LOWEST_KNOWN)
def test_defaults_reach_the_lowest_cost_of_any_peer(name):
    graph = ft.read(data_file(name))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost <= 1.001 * LOWEST_KNOWN[name]
    scored = PoseFile.read(data_file(name)).cost(solution[graph.keys("pose")].params)
    assert solution.cost == pytest.approx(scored, rel=1e-6)


def test_victoria_park_fits_its_noise():
    graph = ft.read(data_file("landmarks/victoria_park.txt.gz"))
    assert 2 * ft.solve(graph).cost < 2 * (3640 - 151)  # its degrees of freedom


@ft.factor
def own_between(a: ft.SE2, b: ft.SE2, z: ft.SE2):
    return ((a @ z).inverse() @ b).to_xytheta()


@ft.factor(relative_pose="z")
def scaled_between(scale: ft.Scalar, a: ft.SE2, b: ft.SE2, z: ft.SE2):
    return scale * (z.inverse() @ a.inverse() @ b).log()


def ring(kind, count, windings):
    """A ring whose guess turns `windings` times on its way round; the truth turns once."""
    angles = 2 * np.pi * np.arange(count) / count
    truth = ft.SE2.from_xytheta(np.column_stack([np.sin(angles), 1 - np.cos(angles), angles]))
    graph = ft.Graph()
    following = (np.arange(count) + 1) % count
    graph.set(x[0:count], truth.params * [1, 1, windings])
    graph.fix(x[0])
    graph.add(
        kind(
            x[0:count],
            x[following],
            truth.inverse() @ truth[following],
            noise=ft.Noise.sigma([0.1, 0.1, 0.02]),
        )
    )
    return graph, truth


@pytest.mark.parametrize(
    "kind", [ft.between, own_between, lambda *args, noise: scaled_between(1.0, *args, noise=noise)]
)
@pytest.mark.parametrize("count", [12, 100])
def test_a_wrongly_wound_guess_is_cured(kind, count):
    graph, truth = ring(kind, count, 0)
    assert ft.solve(graph, initialize=False).cost > 100
    np.testing.assert_allclose(ft.solve(graph)[x[0:count]].local(truth), 0, atol=1e-8)


def test_a_factor_that_only_looks_relative_is_not_taken_for_one():
    @ft.factor
    def midway(a: ft.SE2, b: ft.SE2, z: ft.SE2):
        return z.local(a) + z.local(b)

    graph = ft.Graph()
    graph.set(x[0], ft.SE2.identity())
    graph.add(midway(x[0], x[1], ft.SE2.identity(), noise=UNIT))
    with pytest.raises(ft.MissingValueError, match=r"x\[1\]"):
        ft.solve(graph)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("anchor", ["prior", "fixed", "unset", "none"])
def test_poses_with_no_guess_across_two_families(group, anchor):
    rng = np.random.default_rng(0)
    truth = group.exp(rng.normal(size=(20, group.dim)))
    if anchor in ("unset", "none"):
        truth = truth[0].inverse() @ truth
    families = [ft.Variables(name, group) for name in "ab"]
    graph = ft.Graph()
    keys = [families[k // 10][k] for k in range(20)]
    for k in range(1, 20):
        a, b = rng.permutation([k, rng.integers(k)]) if k > 1 else (0, 1)
        graph.add(ft.between(keys[a], keys[b], truth[a].inverse() @ truth[b], noise=UNIT))
    if anchor == "prior":
        graph.add(ft.prior(keys[7], truth[7], noise=UNIT))
    elif anchor != "none":
        graph.fix(keys[0])
    if anchor == "fixed":
        graph.set(keys[0], truth[0])
    solution = ft.solve(graph)
    np.testing.assert_allclose(
        group.stack([solution[key] for key in keys]).local(truth), 0, atol=1e-8
    )
    with pytest.raises(ft.MissingValueError):
        ft.solve(graph, initialize=False)


def test_landmarks_with_no_guess():
    graph, truth = ring(ft.between, 12, 0)
    graph.add(ft.bearing_range(x[3], point[0], np.pi / 2, 1.0, noise=UNIT))
    np.testing.assert_allclose(ft.solve(graph)[point[0]], truth[3] @ [0, 1], atol=1e-8)
    graph.add(ft.range(x[3], point[1], 1.0, noise=UNIT))
    with pytest.raises(ft.MissingValueError, match=r"point\[1\] has no initial value"):
        ft.solve(graph)


def test_a_fixed_variable_is_not_given_a_derived_value():
    graph, _ = ring(ft.between, 12, 1)
    graph.add(ft.between(x[3], x[50], ft.SE2.identity(), noise=UNIT))
    graph.fix(x[50])
    with pytest.raises(ft.MissingValueError, match=r"x\[50\] is fixed but has no value"):
        ft.solve(graph)


def test_false_closures_under_a_loss_do_not_bend_the_start():
    graph, _ = ft.simulate_pose_graph(400, window=None)
    pose = graph.variables["pose"]
    clean = ft.solve(graph)
    a, b = np.random.default_rng(0).integers(400, size=(2, 40))
    far = ft.SE2.from_xytheta([30, 30, 2])
    graph.add(ft.between(pose[a], pose[b], far, noise=ft.Noise.sigma(0.02), loss=ft.DCS(1.0)))
    np.testing.assert_allclose(ft.solve(graph)[pose[0:400]].local(clean[pose[0:400]]), 0, atol=1e-2)


@pytest.mark.parametrize(
    ("dimensions", "count", "sigma"),
    [(2, 40_000, 0.07), (3, 5000, 0.15), (3, 30_000, 0.05)],
    ids=["grown in 2D", "grown in 3D", "swung"],
)
def test_a_trajectory_too_long_for_the_relaxation(dimensions, count, sigma):
    graph, truth = ft.simulate_pose_graph(
        count, dimensions=dimensions, rotation_sigma=sigma, window=30
    )
    solution = ft.solve(graph)
    freedom = truth.dim * (graph.factor_count - count + 1)
    assert solution.converged
    assert 2 * solution.cost == pytest.approx(freedom, abs=4 * np.sqrt(2 * freedom))


def test_a_descent_elsewhere_gets_the_same_second_start():
    """A Schur system stands in for a GPU's. The first start alone ends 60% too high."""

    def make_solver(problem, values, clock):
        return schur_system(problem, "sparse-schur", values, 1, clock)[1]

    graph = ft.read(data_file("pose2/M3500c.g2o.gz"))
    solution = solve_on_device(Problem.of(graph), Options(), make_solver)
    assert solution.linear_solver == "sparse-schur"
    assert solution.cost == pytest.approx(ft.solve(graph).cost, rel=1e-3)


def test_the_work_of_a_second_start_shows_in_the_history_and_the_callback():
    graph = ft.read(data_file("pose2/M3500c.g2o.gz"))
    seen = []
    solution = ft.solve(graph, callback=seen.append)
    assert solution.start == "growth"
    assert seen == list(solution.history)
    costs = [entry.cost for entry in seen]
    assert costs == sorted(costs, reverse=True)
    *reports, move = [entry for entry in seen if entry.predicted_decrease == 0]
    assert not any(entry.accepted for entry in reports)
    assert move.accepted
    assert move.cost < 0.9 * reports[-1].cost

    for entry in (reports[0], reports[-1], move):
        stopped = ft.solve(graph, callback=lambda step, last=entry: step.number == last.number)
        assert (stopped.converged, stopped.iterations) == (False, entry.number)
        assert stopped.cost == entry.cost
        limited = ft.solve(graph, max_iterations=entry.number)
        assert limited.iterations <= entry.number
        assert limited.cost == pytest.approx(limited.history[-1].cost, rel=1e-12)


def test_a_start_is_added_by_one_entry_of_the_list(monkeypatch):
    graph, _ = ring(ft.between, 100, 0)
    best = ft.solve(graph)

    class KnownStart(Start):
        name = "known"

        def instead_of_guess(self):
            return best.values.copy()

    monkeypatch.setattr(starts, "STARTS", [KnownStart, *starts.STARTS])
    solution = ft.solve(graph)
    assert solution.start == "known"
    assert solution.cost <= best.cost
