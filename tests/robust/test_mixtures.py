"""Max-mixtures and switchable factors, against SciPy's densities, enumeration and clean maps."""

import gzip
import itertools
import pickle

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import factree as ft
from factree.cli.survey import survey
from factree.incremental.replay import Replay, moments
from tests.support.false_closures import CLEAN
from tests.support.oracles import data_file

X, S = ft.Variables("pose", ft.SE2), ft.Variables("switch", ft.Scalar)
P = ft.Variables("p", ft.Vec2)
NOISE = ft.Noise.sigma([0.05, 0.05, 0.02])
UNIT = "1 0 0 1 0 1"


@ft.factor
def easting(point: ft.Vec2, measured: ft.Scalar):
    return point[0] - measured


def circle(count=24):
    """Two laps with noisy odometry and no values, and closures of which every third is false."""
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    step = ft.SE2.from_xytheta([1.0, 0.0, 2 * np.pi / count])
    steps = step @ ft.SE2.exp(rng.normal(0, 0.01, (2 * count - 1, 3)))
    graph.add(ft.between(X[: 2 * count - 1], X[1 : 2 * count], steps, noise=NOISE))
    graph.set(X[0], ft.SE2.identity())
    graph.fix(X[0])
    first = np.arange(count)
    is_false = first % 3 == 2
    second = count + (first + is_false * count // 2) % count
    return graph, ft.between(X[first], X[second], ft.SE2.identity(), noise=NOISE), is_false


def clean_circle():
    graph, closures, is_false = circle()
    graph.add(closures.take(np.flatnonzero(~is_false)))
    return ft.solve(graph)[X[:48]].translation


def test_the_winner_and_the_cost_follow_the_densities():
    rng = np.random.default_rng(1)
    graph = ft.Graph()
    count = 200
    points = rng.normal(size=(2 * count, 2))
    means = rng.normal(size=(3, count, 2))
    roots = rng.normal(size=(count, 2, 2))
    weights = rng.uniform(0.1, 1, (count, 4))
    covariances = roots @ roots.swapaxes(-1, -2) + 0.1 * np.eye(2)
    flat = np.array([[1.0, 2], [2, 4]])
    own = P[:count]
    other = P[count : 2 * count]
    graph.set(P[: 2 * count], points)
    handle = graph.add(
        ft.max_mixture(
            ft.prior(own, means[0], noise=ft.Noise.covariance(covariances)),
            ft.between(own, other, means[1], noise=ft.Noise.sigma([0.5, 2])),
            easting(other, 0.3, noise=ft.Noise.sigma(1.5)),
            ft.prior(own, means[2], noise=ft.Noise.information(flat)),
            weights=weights,
        )
    )
    a, b = points[:count], points[count:]
    errors = [a - means[0], b - a - means[1], b[:, :1] - 0.3, (a - means[2]) @ [[1], [2]] / 5**0.5]
    spreads = [covariances, *([c] * count for c in (np.diag([0.25, 4]), 2.25, 0.2))]
    logs, peaks = (
        np.log(weights)
        + np.transpose(
            [
                [multivariate_normal.logpdf(scale * e, cov=c) for e, c in zip(*pair, strict=True)]
                for pair in zip(errors, spreads, strict=True)
            ]
        )
        for scale in (1, 0)
    )
    solution = ft.solve(graph, max_iterations=0, initialize=False)
    assert set(solution.winners(handle)) == {0, 1, 2, 3}
    assert np.array_equal(solution.winners(handle), logs.argmax(axis=1))
    assert solution.costs(handle) == pytest.approx(peaks.max(axis=1) - logs.max(axis=1))


@pytest.mark.parametrize("true_one", [0, 1, 2])
def test_ambiguous_odometry_is_settled_by_the_loop(true_one):
    steps = np.roll([[1.0, 0, 0], [1, 1, 1.5], [-1, 0.5, -2]], true_one, axis=0)

    def hypotheses(k):
        return [ft.between(X[k], X[k + 1], ft.SE2.from_xytheta(s), noise=NOISE) for s in steps]

    def with_steps(*chosen):
        graph = ft.Graph()
        graph.add(ft.prior(X[0], ft.SE2.identity(), noise=NOISE))
        graph.add(ft.between(X[0], X[3], ft.SE2.from_xytheta([3.02, 0, 0.01]), noise=NOISE))
        return graph, [graph.add(factors) for factors in chosen]

    graph, handles = with_steps(*(ft.max_mixture(*hypotheses(k)) for k in range(3)))
    choices = itertools.product(*map(hypotheses, range(3)))
    best = min((ft.solve(with_steps(*c)[0]) for c in choices), key=lambda s: s.cost)
    solution = ft.solve(graph)
    assert [solution.winners(handle) for handle in handles] == [true_one] * 3
    assert solution.cost == pytest.approx(best.cost)
    assert solution.covariance(X[2]) == pytest.approx(best.covariance(X[2]), abs=1e-9)
    assert solution.chi_square().degrees_of_freedom == best.chi_square().degrees_of_freedom


def test_null_hypotheses_take_the_false_closures():
    graph, closures, is_false = circle()
    handle = graph.add(ft.max_mixture(closures, null_weight=0.01))
    seen = []
    solution = ft.solve(graph, callback=seen.append)
    assert solution.converged
    assert seen == list(solution.history)
    assert seen[-1].cost == pytest.approx(solution.cost)
    assert np.array_equal(solution.winners(handle), is_false)
    assert solution[X[:48]].translation == pytest.approx(clean_circle(), abs=1e-6)
    assert not ft.solve(graph, callback=lambda _: True).converged
    assert ft.diagnose(graph) == []


@pytest.mark.parametrize("has_switches", [False, True])
def test_the_price_of_turning_a_factor_off_is_no_chi_square(has_switches):
    (graph, closures, is_false) = circle()
    clean = circle()[0]
    clean.add(closures.take(np.flatnonzero(~is_false)))
    if has_switches:
        graph.add(ft.switchable(closures, S[100:124]))
        graph.add(ft.prior(S[100:124], 1.0, noise=ft.Noise.sigma(0.2)))
    else:
        graph.add(ft.max_mixture(closures, null_weight=0.01))
    found = survey(graph, 1, True)
    expected = survey(clean, 1, True)
    assert found["turned_off"] == is_false.sum()
    for name in "statistic", "degrees_of_freedom":
        assert found["chi_square"][name] == pytest.approx(expected["chi_square"][name], rel=0.01)
    assert found["worst_factors"][0]["chi_square"] == pytest.approx(
        expected["worst_factors"][0]["chi_square"], rel=0.05
    )


def test_switches_reach_the_optimum_of_the_loss_that_they_equal():
    graph, closures, is_false = circle()
    handle = graph.add(ft.switchable(closures, S[100:124]))
    graph.add(ft.prior(S[100:124], 1.0, noise=ft.Noise.sigma(0.5)))
    solution = ft.solve(graph)
    (twin, *_) = circle()
    assert np.array_equal(solution[S[100:124]] < 0.5, is_false)
    a, b, _ = graph.keys_of(handle)
    twin.add(ft.between(a, b, ft.SE2.identity(), noise=NOISE, loss=ft.GemanMcClure(2)))
    twin.set(X[:48], solution[X[:48]])
    assert solution.cost == pytest.approx(ft.solve(twin, initialize=False).cost)


@pytest.mark.parametrize("kind", ["null", "multimodal", "switch"])
def test_the_smoother_agrees_and_all_survives_saving_and_writing(kind, tmp_path):
    graph, closures, is_false = circle()
    if kind == "switch":
        graph.add(ft.switchable(closures, S[100:124]))
        graph.add(ft.prior(S[100:124], 1.0, noise=ft.Noise.sigma(0.2)))
    else:
        decoys = [ft.between(X[:24], X[30], ft.SE2.from_xytheta([0, 30, 1]), noise=NOISE)]
        graph.add(ft.max_mixture(closures, *decoys * (kind != "null"), null_weight=0.01))
    solution = ft.solve(graph)
    replay = Replay(smoother := ft.Smoother())
    for moment in moments(graph):
        replay.play(moment)
    smoother.update()
    assert smoother[X[:48]].translation == pytest.approx(solution[X[:48]].translation, abs=0.02)
    ft.save(tmp_path / "smoother", smoother)
    for twin in (ft.load(tmp_path / "smoother"), pickle.loads(pickle.dumps(smoother))):
        assert twin.cost == smoother.cost
        if kind != "switch":
            handles = [own for own in twin.factors if "mixture" in own.name]
            assert sum(np.count_nonzero(twin.winners(own)) for own in handles) == is_false.sum()
    ft.save(tmp_path / "graph", graph)
    assert ft.solve(ft.load(tmp_path / "graph")).cost == solution.cost
    ft.write(tmp_path / "graph.g2o", graph, solution)
    assert ft.solve(ft.read(tmp_path / "graph.g2o")).cost == pytest.approx(solution.cost, rel=1e-3)


def test_a_users_factor_in_a_mixture_is_loaded_by_name(tmp_path):
    graph = ft.Graph()
    noise = ft.Noise.sigma(1.0)
    graph.add(ft.prior(P[0], [4.0, 0], noise=noise))
    graph.add(ft.max_mixture(*(easting(P[0], value, noise=noise) for value in (-5.0, 5.0))))
    ft.save(tmp_path / "graph", graph)
    assert ft.solve(ft.load(tmp_path / "graph", factors=[easting]))[P[0]] == pytest.approx([4.5, 0])
    with pytest.raises(ft.FormatError, match="easting"):
        ft.load(tmp_path / "graph")
    with pytest.raises(ft.FormatError, match="no record"):
        ft.write(tmp_path / "graph.g2o", graph)


def test_bad_arguments_are_refused():
    one, two = (ft.prior(P[:n], [0.0, 0], noise=ft.Noise.sigma(1)) for n in (2, 3))
    robust = ft.prior(P[0], [0.0, 0], noise=ft.Noise.sigma(1), loss=ft.Huber(1))
    for message, call in {
        "two components": lambda: ft.max_mixture(one),
        "batch shape": lambda: ft.max_mixture(one, two),
        "positive": lambda: ft.max_mixture(one, one, weights=[1, 0]),
        "must have shape": lambda: ft.max_mixture(one, one, weights=[1, 1, 1]),
        "no loss": lambda: ft.max_mixture(robust, robust),
        "at most 32": lambda: ft.max_mixture(*[one] * 33),
        "null_scale": lambda: ft.max_mixture(one, null_weight=0.1, null_scale=2),
        "not list": lambda: ft.max_mixture([one, one]),
        "plain factors": lambda: ft.max_mixture(ft.switchable(one, S[0]), one),
        "Scalar": lambda: ft.switchable(one, P[:2]),
    }.items():
        with pytest.raises(ft.FactreeError, match=message):
            call()


BIG = 2**64 - 1
RECORDS = f"""\
VERTEX_SE2 0 0.0 0.0 0.0
VERTEX_SE2 {BIG} 1.0 0.0 0.0
VERTEX_SWITCH 7 0.5
EDGE_SWITCH_PRIOR 7 1.0 4.0
EDGE_SE2_SWITCHABLE 0 {BIG} 7 4.0 0.0 0.0 {UNIT}
EDGE_SE2_MAXMIX 0 {BIG} 0.01 3.7 0.0 0.0 {UNIT}
EDGE_SE2_MAXMIX 0 {BIG} 0.01 3.6 0.0 0.0 {UNIT}
EDGE_SE2_MIXTURE 0 {BIG} 2 EDGE_SE2 1 0 {BIG} 9 0 0 {UNIT} EDGE_SE2 0.5 {BIG} 0 -1 0 0 {UNIT}
FIX 0
"""


def test_records_mean_what_their_authors_mean_and_are_written_back(tmp_path):
    (path := tmp_path / "a.g2o").write_text(RECORDS)
    graph = ft.read(path)
    solution = ft.solve(graph, initialize=False, max_iterations=0)
    prior, switchable, maxmix, mixture = graph.factors
    assert solution.costs(prior) == [0.5]
    assert solution.costs(switchable) == [1.125]
    # Vertigo's null wins where exp(-0.01 e^2) 0.01^1.5 > exp(-e^2), which is from e = 2.64 on.
    assert solution.winners(maxmix).tolist() == [1, 0]
    assert solution.costs(mixture) == pytest.approx(np.log(2))
    ft.write(path, graph)
    assert path.read_text().replace(".0 ", " ").replace(".0\n", "\n") == (
        RECORDS.replace(".0 ", " ").replace(".0\n", "\n")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"EDGE_SE2_MIXTURE 0 1 2 EDGE_SE2 1 0 1 1 0 0 {UNIT}", "announces 2 components"),
        (f"EDGE_SE2_MIXTURE 0 1 2 EDGE_SE2 1 0 1 1 0 0 {UNIT} EDGE_SE2 1", "needs 29 .* cut short"),
        (f"EDGE_SE2_MIXTURE 0 1 1 EDGE_SE3:QUAT 1 0 1 1 0 0 {UNIT}", "value 4 .* be EDGE_SE2"),
        (f"EDGE_SE2_MIXTURE 0 1 1 EDGE_SE2 1 0 1.5 1 0 0 {UNIT}", "value 7 .* an id"),
        (f"EDGE_SE2_MIXTURE 0 1 1 EDGE_SE2 0 0 1 1 0 0 {UNIT}", "must be positive"),
        ("EDGE_SE2_MIXTURE 0 1 0", "1 to 32 components"),
        (f"EDGE_SE2_MAXMIX 0 1 2 1 0 0 {UNIT}", "between"),
        ("EDGE2 0 1 1 0 2 1 0 0\nEDGE2 1 1 2 0 1 1 0 0\nEDGE2 2 1 3 0 1 1 0 0", "n times"),
    ],
)
def test_bad_records_are_refused_with_their_line(text, message, tmp_path):
    (path := tmp_path / "a.g2o").write_text(f"# one\n{text}\n")
    with pytest.raises(ft.FormatError, match=f"a.g2o:2: .*{message}"):
        ft.read(path)


def test_lists_of_hypotheses_may_be_ambiguous_or_doubtful(tmp_path):
    (path := tmp_path / "a.txt").write_text(
        "EDGE2 0 1 1 0 1 1 0 0\nEDGE2 1 1 2 0 2 5 5 1 1 0 0\n"
        "EDGE2 0 1 2 0 1 2 0 0\nEDGE2 0 1 2 1 1 40 0 0\n"
    )
    graph = ft.read(path)
    solution = ft.solve(graph)
    assert solution[X[2]].to_xytheta() == pytest.approx([2, 0, 0], abs=1e-6)
    assert [solution.winners(h).tolist() for h in graph.factors[1:]] == [[1], [1]]


@pytest.mark.parametrize(("name", "clean"), CLEAN.items())
def test_real_files_give_the_clean_map(name, clean, tmp_path):
    path = data_file(f"outliers/{name}")
    if "ambiguous" in name:  # the file has the true hypothesis first, which must not matter
        lines = map(str.split, gzip.decompress(path.read_bytes()).decode().splitlines())
        path = tmp_path / "swapped.txt"
        path.write_text("\n".join(" ".join(w[:6] + w[9:] + w[6:9]) for w in lines))
    graphs = ft.read(path), ft.read(data_file(clean))
    found, wanted = (ft.solve(graph)[graph.keys("pose")].translation for graph in graphs)
    error = np.sqrt(np.square(found - wanted).sum(axis=1).mean())
    assert error < 1e-3 * np.linalg.norm(np.ptp(wanted, axis=0))
