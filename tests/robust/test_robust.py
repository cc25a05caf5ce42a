"""Robust solves, against the clean graphs that the false factors were added to."""

import json
import pickle
import re
from typing import get_args

import numpy as np
import pytest

import factree as ft
from factree.batch.options import Options
from factree.choices import Robust
from factree.core.problem import Problem
from factree.factors.g2o import point_2d
from factree.linear.columns import COLUMNS, solve_columns, zero_columns
from factree.robust.candidates import Candidates
from factree.robust.estimate import Estimate
from factree.robust.policies import POLICIES
from factree.robust.simulation import Simulation
from tests.cli.test_command import run
from tests.support.false_closures import KINDS, Spoiler, map_error, places
from tests.support.oracles import data_file

x = ft.Variables("x", ft.SE2)
SIGMAS = np.array([0.05, 0.05, 0.005])
NOISE = ft.Noise.sigma(SIGMAS)
LAP = 40
COUNT = 160


def measure(truth, a, b, rng, sigmas=SIGMAS):
    noise = type(truth).exp(rng.normal(size=(len(a), truth.dim)) * sigmas)
    return truth[a].inverse() @ truth[b] @ noise


def laps(seed=0, false=30, sigmas=SIGMAS, breaks=()):
    """Four laps of a ring, each closed on the last. Returns the graph, handles, and the truth."""
    rng = np.random.default_rng(seed)
    graph = ft.Graph()
    angles = 2 * np.pi * np.arange(COUNT) / LAP
    truth = ft.SE2.from_xytheta(np.c_[10 * np.sin(angles), 10 - 10 * np.cos(angles), angles])
    graph.set(x[0], truth[0])
    graph.fix(x[0])
    handles = []
    for a, gap in ((np.setdiff1d(np.arange(COUNT - 1), breaks), 1), (np.arange(COUNT - LAP), LAP)):
        measured = measure(truth, a, a + gap, rng, sigmas)
        handles.append(graph.add(ft.between(x[a], x[a + gap], measured, noise=NOISE)))
    a = rng.integers(0, COUNT, false)
    b = (a + rng.integers(5, LAP - 5, false) + LAP * rng.integers(0, 3, false)) % COUNT
    wrong = ft.SE2.exp(rng.normal(size=(false, 3)) * 0.2)
    return graph, (*handles, graph.add(ft.between(x[a], x[b], wrong, noise=NOISE))), truth


def assert_as_if_clean(graph, solution, false):
    """Exactly `false` were rejected, and the rest were solved as they are without them."""
    assert solution.converged
    assert solution.is_rejected(false).all()
    assert sum(map(len, solution.rejected)) == len(false)
    graph.remove(false)
    clean = ft.solve(graph)
    assert solution.cost == pytest.approx(clean.cost, rel=1e-6, abs=1e-12)
    return clean


@pytest.mark.parametrize("seed", range(4))
def test_as_many_false_closures_as_true_ones_change_nothing(seed):
    graph, (_, _, false), _ = laps(seed, false=COUNT - LAP)
    count = graph.factor_count
    solution = ft.solve(graph, robust=True)
    assert (graph.factor_count, solution.robust) == (count, "consensus")
    clean = assert_as_if_clean(graph, solution, false)
    every = x[0:COUNT]
    np.testing.assert_allclose(solution[every].translation, clean[every].translation, atol=1e-4)
    np.testing.assert_allclose(solution.covariance(every), clean.covariance(every), atol=1e-5)
    assert solution.chi_square().degrees_of_freedom == clean.chi_square().degrees_of_freedom


@pytest.mark.parametrize("method", POLICIES)
def test_each_method_rejects_a_few_false_closures(method):
    graph, (odometry, true, false), truth = laps(false=6, sigmas=SIGMAS / 2)
    solution = ft.solve(graph, robust=method)
    assert solution.is_rejected(false).all()
    assert not solution.is_rejected(odometry).any()
    assert solution.is_rejected(true).mean() < (0.3 if method == "rrr" else 0.001)
    assert map_error(solution[x[0:COUNT]].translation, truth.translation) < 0.005


def test_a_group_of_false_closures_that_agree_is_rejected():
    graph, _, truth = laps(false=0)
    a = np.arange(10, 25)
    slipped = truth[a + 7].inverse() @ truth[a + 7 + LAP]  # the ring looks the same everywhere
    false = graph.add(ft.between(x[a], x[a + LAP + 7], slipped, noise=NOISE))
    assert_as_if_clean(graph, ft.solve(graph, robust=True), false)


@pytest.mark.parametrize("scale", [0.0, 0.02, 1.0, 5.0])
def test_the_real_noise_need_not_be_the_stated_one(scale):
    graph, (_, _, false), _ = laps(sigmas=scale * SIGMAS)
    solution = ft.solve(graph, robust=True)
    assert ("understated" in solution.reason) == (scale > 1)
    assert_as_if_clean(graph, solution, false)


def test_a_factor_within_its_noise_is_kept_among_far_better_ones():
    graph, _, truth = laps(false=0, sigmas=SIGMAS / 1000)
    measured = truth[3].inverse() @ truth[90] @ ft.SE2.exp(0.9 * SIGMAS)
    graph.add(ft.between(x[3], x[90], measured, noise=NOISE))
    assert ft.solve(graph, robust=True).rejected == []


def test_exact_closures_do_not_tighten_the_limit_for_other_sensors():
    rng = np.random.default_rng(0)
    (graph, _, truth) = laps(false=0, sigmas=SIGMAS / 1000)
    fixes = truth.translation + rng.normal(size=(COUNT, 2))
    graph.add(ft.position(x[0:COUNT], fixes, noise=ft.Noise.sigma(1.0)))
    assert ft.solve(graph, robust=True).rejected == []


def test_a_landmark_with_a_very_poor_guess_keeps_its_sightings():
    graph, _, truth = laps(false=0)
    tree = ft.Variables("tree", ft.Vec2)
    places = np.array([[0.0, 10], [3, 9]])
    graph.set(tree[0:2], places + np.array([[0, 0], [1e4, 0]]))
    for k in range(2):
        seen = truth.inverse() @ places[k]
        graph.add(point_2d(x[0:COUNT], tree[k], seen, noise=ft.Noise.sigma(0.1)))
    assert ft.solve(graph, robust="gnc-tls", trusted=graph.factors[:1]).rejected == []


def test_closures_that_are_all_false_are_all_rejected():
    graph, (_, true, false), _ = laps(false=60)
    graph.remove(true)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), false)


def test_a_crowd_of_closures_that_match_only_by_chance_is_kept_out():
    rng = np.random.default_rng(0)
    graph = ft.simulate_pose_graph(6000, seed=1).graph
    a, b = rng.integers(0, 3000, (2, 2000)) + np.array([[0], [3000]])  # where the map is loose
    pose = graph.variables["pose"]
    wrong = ft.SE2.exp(rng.normal(size=(2000, 3)) * 0.3)
    false = graph.add(ft.between(pose[a], pose[b], wrong, noise=NOISE))
    solution = ft.solve(graph, robust=True)
    assert solution.is_rejected(false).sum() >= 1998  # the clean map could accept a few
    assert solution.is_rejected(graph.factors[0]).sum() < 5


def test_sessions_without_odometry_between_them_are_joined():
    graph, (_, _, false), _ = laps(breaks=[LAP - 1, 2 * LAP - 1, 3 * LAP - 1])
    assert_as_if_clean(graph, ft.solve(graph, robust=True), false)


def test_odometry_is_trusted_unless_told_otherwise():
    graph, (odometry, true, _), _ = laps(false=0)
    slip = odometry[70]
    graph.replace(slip, ft.between(x[70], x[71], ft.SE2.from_xytheta([4, 1, 0.3]), noise=NOISE))
    assert not ft.solve(graph, robust=True).is_rejected(odometry).any()
    assert not ft.solve(graph, robust=True, trusted=[slip, true[3]]).is_rejected(slip)
    assert_as_if_clean(graph, ft.solve(graph, robust=True, trusted=[]), slip)


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_false_closure_between_successive_poses_is_not_taken_for_odometry(comes_first):
    graph, (odometry, _, _), truth = laps(false=0)
    claims = [truth[50].inverse() @ truth[51], ft.SE2.from_xytheta([0, 1, 1])]
    graph.remove(odometry[50])
    order = [1, 0] if comes_first else [0, 1]
    handles = {k: graph.add(ft.between(x[50], x[51], claims[k], noise=NOISE)) for k in order}
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handles[1])


def test_false_position_fixes_are_rejected():
    rng = np.random.default_rng(1)
    (graph, _, truth) = laps(false=0)
    graph.free(x[0])
    fixes = truth.translation + rng.normal(size=(COUNT, 2)) * 0.3
    jumps = np.flatnonzero(rng.random(COUNT) < 0.3)
    fixes[jumps] += 4 + 20 * rng.random((len(jumps), 2))
    handle = graph.add(ft.position(x[0:COUNT], fixes, noise=ft.Noise.sigma(0.3)))
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handle[jumps])


def test_false_sightings_are_rejected_even_if_they_come_first():
    rng = np.random.default_rng(2)
    (graph, (_, true, _), truth) = laps(false=0)
    graph.remove(true)
    tree = ft.Variables("tree", ft.Vec2)
    trees = 1.2 * truth[:LAP:4].translation - [0, 2]
    poses = np.arange(COUNT).repeat(2)
    seen = (poses // 4 + np.tile([0, 1], COUNT)) % len(trees)
    offsets = truth[poses].inverse() @ trees[seen] + rng.normal(size=(len(seen), 2)) * 0.05
    wrong = np.union1d([0, 9], rng.choice(len(seen), 30))
    seen[wrong] = (seen[wrong] + rng.integers(2, 8, len(wrong))) % len(trees)

    @ft.factor(guess={"point": lambda pose, offset: pose @ offset})
    def sighting(pose: ft.SE2, point: ft.Vec2, offset: ft.Vec2):
        return pose.inverse() @ point - offset

    handle = graph.add(sighting(x[poses], tree[seen], offsets, noise=ft.Noise.sigma(0.05)))
    solution = ft.solve(graph, robust=True)
    assert solution.robust == "consensus"  # since graduation loses some trees
    assert np.flatnonzero(solution.is_rejected(handle)).tolist() == wrong.tolist()
    np.testing.assert_allclose(solution[tree[0 : len(trees)]], trees, atol=0.5)


def test_a_curve_is_fitted_through_half_of_its_points():
    @ft.factor
    def decay(p: ft.Vec2, time: ft.Scalar, level: ft.Scalar):
        return p[0] * ft.exp(-p[1] * time) - level

    rng = np.random.default_rng(3)
    p = ft.Variables("p", ft.Vec2)
    graph = ft.Graph()
    times = np.linspace(0, 4, 200)
    levels = 5 * np.exp(-0.7 * times) + rng.normal(size=200) * 0.01
    levels[::2] += rng.choice([-1, 1], 100) * rng.uniform(0.3, 9, 100)
    graph.set(p[0], [1.0, 0.1])
    handle = graph.add(decay(p[0], times, levels, noise=ft.Noise.sigma(0.01)))
    solution = ft.solve(graph, robust=True)
    assert solution.robust == "gnc-tls"
    assert_as_if_clean(graph, solution, handle[::2])


def test_false_matches_are_taken_out_of_a_bundle():
    rng = np.random.default_rng(4)
    graph = ft.simulate_bundle(12, 400).graph
    clean = ft.solve(graph)
    cameras = rng.integers(0, 12, 40)
    points = rng.choice(400, 40, replace=False)
    views = graph.keys_of(graph.factors[0])
    keys = [own.family[cameras] for own in views[:-1]]
    pixels = rng.normal(size=(40, 2)) * 300
    noise = ft.Noise.sigma(1.0)
    false = graph.add(ft.bal_projection(*keys, views[-1].family[points], pixels, noise=noise))
    solution = ft.solve(graph, robust=True)
    assert solution.is_rejected(false).mean() > 0.9  # a point seen twice cannot outvote one
    assert solution.cost == pytest.approx(clean.cost, rel=0.03)


def test_losses_and_null_hypotheses_do_not_hide_false_factors():
    graph, _, _ = laps(false=0)
    wrong = ft.SE2.identity()
    lossy = graph.add(ft.between(x[3], x[20], wrong, noise=NOISE, loss=ft.GemanMcClure(1)))
    mixed = ft.max_mixture(ft.between(x[5], x[100], wrong, noise=NOISE), null_weight=0.01)
    mixed = graph.add(mixed)
    solution = ft.solve(graph, robust=True)
    assert [len(handle) for handle in solution.rejected] == [1, 1]
    assert solution.is_rejected(lossy)
    assert solution.is_rejected(mixed)


def test_a_solution_keeps_its_rejections_and_their_residuals(tmp_path):
    graph, (_, true, false), _ = laps(false=5)
    solution = ft.solve(graph, robust=True, threads=2)
    a, b = graph.keys_of(false)
    assert (np.linalg.norm(solution.residuals(false, whitened=True), axis=1) > 50).all()
    assert solution.costs(graph.factors[0]).sum() > solution.cost + 5 * 50**2 / 2
    assert "5 factors rejected" in repr(solution)
    assert np.array_equal(solution.values, ft.solve(graph, robust=True, threads=1).values)
    ft.save(tmp_path / "s.ft", solution)
    for twin in (ft.load(tmp_path / "s.ft"), pickle.loads(pickle.dumps(solution))):
        (rejected,) = twin.rejected
        assert (twin.robust, len(twin.factors[0])) == ("consensus", COUNT - 1 + len(true))
        np.testing.assert_array_equal(twin.residuals(rejected), solution.residuals(false))
        np.testing.assert_allclose(twin.covariance(a), solution.covariance(a), atol=1e-12)
        np.testing.assert_allclose(twin.covariance(b), solution.covariance(b), atol=1e-12)


def test_a_plain_solve_says_when_it_fails_the_chi_square_check():
    for scale, false in ((1, 0), (1.5, 0), (1, 2)):
        solution = ft.solve(laps(false=false, sigmas=scale * SIGMAS)[0])
        assert (solution.rejected, solution.robust) == ([], None)
        fails = solution.chi_square().verdict == "too large"
        assert ("robust=True" in solution.reason) == fails == ((scale, false) != (1, 0))
        assert "more iterations" not in solution.reason
    assert "more iterations" in ft.solve(laps(false=2)[0], max_iterations=0).reason


def test_every_policy_can_be_asked_for_by_name():
    assert set(get_args(Robust)) == set(POLICIES)


def test_bad_options_are_refused():
    graph = laps()[0]
    other = laps()[1][0]
    for options, message in [
        ({"robust": "ransac"}, "one of consensus"),
        ({"trusted": []}, "Only a robust solve"),
        ({"robust": True, "trusted": [other]}, "another graph"),
        ({"robust": True, "trusted": "odometry"}, "what Graph.add returned"),
        ({"robust": True, "device": "cuda"}, "runs on the CPU"),
    ]:
        with pytest.raises(ft.FactreeError, match=message):
            ft.solve(graph, **options)
    assert ft.solve(ft.Graph(), robust=True).cost == 0


def simulated(graph, in_fit):
    candidates = Candidates(Problem.of(graph), None)
    estimate = Estimate(candidates, Options())
    system = estimate.sparse_solver(candidates.part(in_fit))
    estimate.descend(system)
    return system, Simulation(candidates).run(system, in_fit)


def test_simulated_distances_are_what_a_factor_costs():
    graph, (_, true, _), _ = laps(false=0)
    in_fit = np.ones(graph.factor_count, np.bool_)
    in_fit[true.rows[::7]] = False
    _, verdicts = simulated(graph, in_fit)
    inside = verdicts.distances[true.rows][in_fit[true.rows]]
    assert inside.mean() == pytest.approx(3, rel=0.25)
    outside = true[::7]
    a, b = graph.keys_of(outside)
    errors = ft.solve(graph, max_iterations=0)
    graph.remove(outside)
    rest = ft.solve(graph)
    seen = (
        errors.problem.batches[0].columns.arguments[2][outside.rows],
        rest[a].inverse() @ rest[b],
    )
    gaps = (ft.SE2(seen[0]).inverse() @ seen[1]).log()[..., np.newaxis]
    exact = gaps.swapaxes(-1, -2) @ np.linalg.solve(
        rest.relative_covariance(a, b) + np.diag(SIGMAS**2), gaps
    )
    np.testing.assert_allclose(verdicts.distances[outside.rows], exact.ravel(), rtol=0.35)


def test_many_columns_are_solved_as_one_is():
    graph = laps(false=20)[0]
    graph.fix(x[9], [1])
    system, _ = simulated(graph, np.ones(graph.factor_count, np.bool_))
    sides = np.random.default_rng(0).normal(size=(system.unknown_count, COLUMNS))
    solved = zero_columns(len(sides))
    solved[:] = sides
    solve_columns(system.cholesky, solved)
    for column in (0, 17, COLUMNS - 1):
        system.cholesky.replace_gradient(sides[:, column])
        np.testing.assert_allclose(solved[:, column], -system.cholesky.solve(), atol=1e-12)


def test_a_real_drive_with_biased_odometry_keeps_its_map():
    graph = ft.read(data_file("landmarks/victoria_park.txt.gz"))
    plain = ft.solve(graph)
    solution = ft.solve(graph, robust=True)
    assert map_error(places(solution, graph), places(plain, graph)) < 0.005


def test_the_command_lists_what_it_rejects_and_writes_the_rest(tmp_path):
    path = data_file("outliers/grid1000_30pct.g2o.gz")
    output = tmp_path / "clean.g2o"
    labels = data_file("outliers/grid1000_30pct_labels.xml").read_text()
    labels = re.findall(r"<outlier_lc_indices>(\d+)", labels)
    report = json.loads(run("solve", path, "--robust", "--json", "-o", output).stdout)
    assert [entry["line"] for entry in report["rejected"]] == list(map(int, labels))
    cleaned = ft.read(output)
    assert cleaned.factor_count == 1501 - len(labels)
    assert ft.solve(cleaned, max_iterations=0).cost == pytest.approx(report["cost"])


@pytest.mark.parametrize("name", ["pose2/intel.g2o.gz", "pose2/manhattanOlson3500.g2o.gz"])
def test_standard_maps_survive_every_kind_of_false_closure(name):
    spoiler = Spoiler(data_file(name))
    for kind in KINDS:
        graph = ft.read(data_file(name))
        false = [graph.add(factors) for factors in spoiler.false_closures(kind, 1.0, seed=1)]
        solution = ft.solve(graph, robust=True)
        assert all(solution.is_rejected(handle).all() for handle in false)
        assert sum(map(len, solution.rejected)) - sum(map(len, false)) <= 0.01 * spoiler.true_count
        assert map_error(places(solution, graph), spoiler.places) < 0.005


def test_a_robust_solution_is_saved_though_the_graph_had_no_values(tmp_path):
    y = ft.Variables("y", ft.SE3)
    graph = ft.Graph()
    noise = ft.Noise.sigma(0.1)
    graph.add(ft.prior(y[0], ft.SE3.identity(), noise=noise))
    graph.add(ft.between(y[0:9], y[1:10], ft.SE3.exp([1, 0, 0, 0, 0, 0.1]), noise=noise))
    graph.add(ft.between(y[2], y[8], ft.SE3.exp([0, 30, 0, 0, 0, 2]), noise=noise))
    solution = ft.solve(graph, robust=True)
    ft.save(tmp_path / "solution.ft", solution)
    loaded = ft.load(tmp_path / "solution.ft")
    assert [len(handle) for handle in loaded.rejected] == [1]
    assert np.array_equal(loaded[y[0:10]].params, solution[y[0:10]].params)
