"""Robust solves with misstated noise or few closures, and what other calls make of them."""

import json
import pickle

import numpy as np
import pytest

import factree as ft
from factree.core.problem import Problem
from factree.core.rebuild import factors_from
from factree.robust.candidates import chi_square_limit
from factree.robust.policies import POLICIES
from tests.cli.test_command import run
from tests.robust.test_robust import COUNT, LAP, NOISE, SIGMAS, assert_as_if_clean, laps, x
from tests.support.oracles import data_file

p = ft.Variables("p", ft.Vec2)


@ft.factor
def decay(p: ft.Vec2, time: ft.Scalar, level: ft.Scalar):
    return p[0] * ft.exp(-p[1] * time) - level


@pytest.mark.parametrize("method", [method for method in POLICIES if method != "rrr"])
@pytest.mark.parametrize("false_count", [0, 40])
@pytest.mark.parametrize("stated_sigma", [0.05, 0.01, 0.0005, 1e-7, 1.0])
def test_each_method_finds_the_noise_of_a_curve(method, false_count, stated_sigma):
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    times = np.linspace(0, 4, 200)
    levels = 2.5 * np.exp(-0.7 * times) + rng.normal(0, 0.05, 200)
    false = np.sort(rng.choice(200, false_count, replace=False))
    levels[false] += rng.choice([-1, 1], false_count) * rng.uniform(1.5, 3, false_count)
    graph.set(p[0], [1.0, 1.0])
    handle = graph.add(decay(p[0], times, levels, noise=ft.Noise.sigma(stated_sigma)))
    solution = ft.solve(graph, robust=method)
    assert np.flatnonzero(solution.is_rejected(handle)).tolist() == false.tolist()
    np.testing.assert_allclose(solution[p[0]], [2.5, 0.7], atol=0.03)
    verdict = {0.05: "consistent", 1.0: "too small"}.get(stated_sigma, "too large")
    assert solution.chi_square().verdict == verdict


@pytest.mark.parametrize("method", ["consensus", "gnc-tls", "gnc-gm", "max-mixture", "rrr"])
def test_each_method_finds_the_noise_of_a_map(method):
    graph, (_, _, false), _ = laps(false=6, sigmas=5 * SIGMAS)
    assert_as_if_clean(graph, ft.solve(graph, robust=method), false)


@pytest.mark.parametrize("understatement", [1, 10])
def test_scans_are_registered_from_far_off_by_a_minority_of_true_matches(understatement):
    @ft.factor
    def match(pose: ft.SE3, source: ft.Vec3, target: ft.Vec3):
        return pose @ source - target

    rng = np.random.default_rng(1)
    graph = ft.Graph()
    pose = ft.Variables("pose", ft.SE3)
    sources = rng.uniform(-1, 1, (200, 3))
    targets = ft.SE3.exp([1, -1, 0.5, 0.6, -0.4, 0.7]) @ sources + rng.normal(0, 0.01, (200, 3))
    targets[:140] = rng.uniform(-2, 2, (140, 3))
    graph.set(pose[0], ft.SE3.identity())
    noise = ft.Noise.sigma(0.01 / understatement)
    handle = graph.add(match(pose[0], sources, targets, noise=noise))
    assert_as_if_clean(graph, ft.solve(graph, robust=True), handle[:140])


def test_a_sensor_that_overrates_itself_does_not_discredit_the_closures():
    rng = np.random.default_rng(1)
    (graph, _, truth) = laps(seed=1, false=0)
    graph.free(x[0])
    fixes = truth.translation + rng.normal(size=(COUNT, 2)) * 0.3
    jumps = np.flatnonzero(rng.random(COUNT) < 0.3)
    fixes[jumps] += 4 + 20 * rng.random((len(jumps), 2))
    handle = graph.add(ft.position(x[0:COUNT], fixes, noise=ft.Noise.sigma(0.003)))
    solution = ft.solve(graph, robust=True)
    assert solution.is_rejected(handle[jumps]).all()
    assert sum(map(len, solution.rejected)) == len(jumps)


def test_a_stray_claim_of_another_kind_about_one_step_is_not_odometry():
    graph, _, _ = laps(false=0)
    noise = ft.Noise.covariance(np.diag(SIGMAS**2) + 1e-6)
    false = graph.add(ft.between(x[51], x[50], ft.SE2.from_xytheta([0, 1, 1]), noise=noise))
    assert not ft.solve(graph, robust=True, trusted=[false]).is_rejected(false)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), false)


def spoiled_mit(count, seed):
    graph = ft.read(data_file("pose2/MIT.g2o"))
    pose = graph.variables["pose"]
    ends = np.random.default_rng(seed).choice(808, (2, count), False)
    noise = ft.Noise.sigma([0.7, 0.7, 0.1])
    false = ft.between(pose[ends[0]], pose[ends[1]], ft.SE2.identity(), noise=noise)
    return graph, graph.add(false)


@pytest.mark.parametrize(
    ("count", "seed"), [(2, 14), (5, 0), (5, 199), (5, 236), (20, 26), (20, 97), (20, 1006)]
)
def test_false_closures_that_fit_a_sparse_map_yield_to_the_true_ones(count, seed):
    graph, false = spoiled_mit(count, seed)
    assert_as_if_clean(graph, ft.solve(graph, robust=True), false)


@pytest.mark.parametrize(("count", "seed"), [(5, 77), (10, 238), (20, 60)])
def test_a_false_closure_that_costs_less_than_the_truth_is_named(count, seed):
    graph, false = spoiled_mit(count, seed)
    solution = ft.solve(graph, robust=True)
    (kept,) = false.rows[~solution.is_rejected(false)]
    assert any(own.group is false.group and kept in own.rows for own in solution.uncorroborated)
    graph.remove(false)
    assert 2 * solution.cost < 2 * ft.solve(graph).cost + chi_square_limit(3)


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_factors_does_not_decide_a_closure_near_its_limit(seed):
    clean = ft.simulate_pose_graph(200, seed=1).graph
    pose = clean.variables["pose"]
    noise = ft.Noise.sigma([0.05, 0.05, 0.01])
    # The first raises twice the cost by 32, where the limit is 21.
    false = ft.between(pose[[10, 20]], pose[[150, 190]], ft.SE2.identity(), noise=noise)
    factors = [*factors_from(Problem.of(clean).batches[0]).singles(), *false.singles()]
    graph = ft.Graph()
    for place in np.random.default_rng(seed).permutation(len(factors)):
        graph.add(factors[place])
    assert ft.solve(graph, robust=True).cost == pytest.approx(ft.solve(clean).cost, rel=1e-6)


def ring_with_a_tail():
    """Many closures hold the laps. One alone says where a long and vague last stretch ends."""
    graph, (_, _, false), _ = laps(false=3)
    tail = np.arange(COUNT - 1, COUNT + 59)
    step = ft.SE2.from_xytheta([1, 0, 0])
    graph.add(ft.between(x[tail], x[tail + 1], step, noise=ft.Noise.sigma([0.05, 0.05, 0.05])))
    claim = ft.SE2.from_xytheta([59, 8, 0.2])
    return graph, false, graph.add(ft.between(x[tail[0]], x[tail[-1] + 1], claim, noise=NOISE))


def test_a_closure_that_alone_decides_part_of_the_map_is_named(tmp_path):
    assert ft.solve(laps()[0], robust=True).uncorroborated == []
    graph, false, lone = ring_with_a_tail()
    solution = ft.solve(graph, robust=True)
    assert solution.is_rejected(false).all()
    assert [own.rows.tolist() for own in solution.uncorroborated] == [lone.rows.ravel().tolist()]
    assert "1 closures uncorroborated" in repr(solution)
    assert ft.solve(graph, robust=True, trusted=[lone]).uncorroborated == []
    ft.save(tmp_path / "s.ft", solution)
    for twin in (ft.load(tmp_path / "s.ft"), pickle.loads(pickle.dumps(solution))):
        (named,) = twin.uncorroborated
        np.testing.assert_array_equal(twin.residuals(named)[0], solution.residuals(lone))


def test_the_command_names_uncorroborated_closures(tmp_path):
    graph = ring_with_a_tail()[0]
    path = tmp_path / "tail.g2o"
    ft.write(path, graph, ft.solve(graph, max_iterations=0))
    (entry,) = json.loads(run("solve", path, "--robust", "--json").stdout)["uncorroborated"]
    assert entry["ids"] == [COUNT - 1, COUNT + 59]
    line = path.read_text().splitlines()[entry["line"] - 1]
    assert line.startswith(f"EDGE_SE2 {COUNT - 1} {COUNT + 59} ")
    text = run("solve", path, "--robust").stdout
    assert f":{entry['line']}" in text.partition("nothing corroborates")[2]


@pytest.mark.parametrize("edit", ["none", "removed", "copied"])
def test_calls_that_take_a_robust_solution_leave_out_what_it_rejected(tmp_path, edit):
    graph, (_, _, false), _ = laps()
    solution = ft.solve(graph, robust=True)
    clean = laps(false=0)[0]
    keyframes = x[0:COUNT:7]
    if edit == "removed":
        graph.remove(false)
    elif edit == "copied":
        graph = pickle.loads(pickle.dumps(graph))
    count = graph.factor_count
    right = ft.solve(clean)

    notes = ft.write(tmp_path / "a.g2o", graph, solution)
    assert any("rejected" in note for note in notes) == (edit != "removed")
    written = ft.read(tmp_path / "a.g2o")
    assert written.factor_count == clean.factor_count
    assert ft.solve(written).cost == pytest.approx(right.cost)

    others = x[np.flatnonzero(np.arange(COUNT) % 7)]
    for reduced in (ft.thin(graph, keyframes, solution), ft.marginalize(graph, others, solution)):
        again = ft.solve(reduced)
        for part in (lambda s: s[keyframes].translation, lambda s: s.covariance(keyframes)):
            np.testing.assert_allclose(part(again), part(right), atol=1e-4)
    found, wanted = (ft.linearize(own, solution).information() for own in (graph, clean))
    np.testing.assert_allclose(found[0].toarray(), wanted[0].toarray())
    assert graph.factor_count == count


def test_diagnosis_shows_what_only_rejected_factors_held():
    graph, _, _ = laps(false=0)
    graph.set(x[COUNT], ft.SE2.identity())
    graph.add(
        ft.position(x[COUNT], [0, 0], noise=ft.Noise.sigma(0.01)),
    )
    held = graph.factors[-1]
    graph.add(ft.between(x[LAP], x[COUNT], ft.SE2.from_xytheta([50, 0, 0]), noise=NOISE))
    solution = ft.solve(graph, robust=True, trusted=held)
    assert ft.diagnose(graph) == []
    (finding,) = ft.diagnose(graph, solution)
    assert f"x[{COUNT}]" in str(finding)
