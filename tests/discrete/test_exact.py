import json
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import factree as ft
from factree.discrete import enumeration, exact, junction, model
from factree.symbolic.graph import Lists, adjacency
from factree.symbolic.min_fill import minimum_fill
from tests.support.discrete_oracles import (
    marginal,
    random_evidence,
    random_graph,
    random_net,
    random_table,
    sprinkler,
)
from tests.support.oracles import data_file


@pytest.fixture(params=["small", "large"])
def either_scale(request, monkeypatch):
    """Sends small models, which can be enumerated, down the paths of large ones too."""
    if request.param == "large":
        monkeypatch.setattr(exact, "_ENTRIES_PER_CALL", 8)
        monkeypatch.setattr(enumeration, "MOST_VARIABLES", -1)
        monkeypatch.setattr(junction, "_NOT_WORTH_ORDERING", 0)
        monkeypatch.setattr(junction, "_WORTH_REASSIGNING", 0)


def cases(make, count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        built, joint = make(rng, int(rng.integers(1, 10)))
        evidence, joint = random_evidence(rng, joint)
        if joint.any():
            yield rng, built, evidence, joint
            continue
        for query in (built.infer, built.most_probable, lambda e, m=built: m.joint("v0", e)):
            with pytest.raises(ft.ImpossibleEvidenceError, match="impossible"):
                query(evidence)


@pytest.mark.usefixtures("either_scale")
@pytest.mark.parametrize("make", [random_net, random_graph])
def test_marginals_and_joints_match_enumeration(make):
    for rng, built, evidence, joint in cases(make, 200):
        some = rng.permutation(joint.ndim)[: rng.integers(4)].tolist()
        for asked in (None, some):
            posterior = built.infer(evidence, variables=asked)
            numbers = range(joint.ndim) if asked is None else asked
            assert list(posterior.marginals) == [f"v{v}" for v in numbers]
            assert posterior.log_evidence == pytest.approx(math.log(joint.sum()), abs=1e-10)
            for v in numbers:
                assert_allclose(posterior.marginals[f"v{v}"], marginal(joint, [v]), atol=1e-12)
        assert_allclose(built.joint(some, evidence), marginal(joint, some), atol=1e-12)
        conditional = built.conditional(some[:1], some[1:], evidence)
        given = marginal(joint, some[1:]).reshape(conditional.shape[:-1] + (1,) * bool(some))
        assert_allclose(conditional * given, marginal(joint, some[1:] + some[:1]), atol=1e-12)


@pytest.mark.usefixtures("either_scale")
@pytest.mark.parametrize("make", [random_net, random_graph])
def test_best_states_match_enumeration(make):
    for rng, built, evidence, joint in cases(make, 200):
        for asked in (None, rng.permutation(joint.ndim)[: rng.integers(4)].tolist()):
            table = joint if asked is None else marginal(joint, asked) * joint.sum()
            states, log_probability = built.most_probable(evidence, variables=asked)
            assert table[tuple(map(int, states.values()))] == pytest.approx(table.max())
            assert log_probability == pytest.approx(math.log(table.max()), abs=1e-10)


@pytest.mark.usefixtures("either_scale")
@pytest.mark.parametrize("make", [random_net, random_graph])
def test_samples_follow_the_posterior(make):
    for _, built, evidence, joint in cases(make, 25):
        counts = np.zeros(joint.shape)
        np.add.at(counts, tuple(built.sample(20_000, evidence, seed=1).values()), 1)
        assert not counts[joint == 0].any()
        assert_allclose(counts / 20_000, joint / joint.sum(), atol=0.015)


def test_mutual_information_matches_its_definition():
    for seed in range(20):
        net, joint = random_net(np.random.default_rng(seed), 6, zeros=0)
        p = marginal(joint, [1, 4, 5])
        ratio = p * p.sum((0, 1)) / p.sum(0) / p.sum(1, keepdims=True)
        expected = (p * np.log(ratio)).sum()
        assert net.mutual_information("v1", "v4", "v5") == pytest.approx(expected, abs=1e-12)


@pytest.mark.usefixtures("either_scale")
def test_weights_beyond_the_range_of_doubles():
    """Factors that favour one state by 1e600 cancel later ones, in every kind of query."""
    for rng, graph, evidence, joint in cases(random_graph, 60):
        variable = int(rng.integers(joint.ndim))
        extreme = 10.0 ** (200 * rng.choice([-1, 1], joint.shape[variable]))
        for table in (extreme, extreme, 1 / extreme, 1 / extreme):
            graph.add_factor([variable], table)
        posterior = graph.infer(evidence)
        assert posterior.log_evidence == pytest.approx(math.log(joint.sum()), abs=1e-9)
        for v in range(joint.ndim):
            assert_allclose(posterior.marginals[v], marginal(joint, [v]), atol=1e-10)
        assert_allclose(graph.joint([0], evidence), marginal(joint, [0]), atol=1e-10)
        best = graph.most_probable(evidence)
        assert joint[tuple(map(int, best.states.values()))] == pytest.approx(joint.max())


@pytest.mark.parametrize("features", [400, 10_000])
def test_naive_bayes_does_not_underflow(features):
    net = ft.discrete.BayesNet()
    table = np.array([[0.99, 0.01], [0.01, 0.99]])
    net.add("class", 2, [0.3, 0.7])
    for feature in range(features + 1):
        net.add(f"f{feature}", 2, table, "class")
    seen = np.arange(features) > features // 2  # all that favours one class comes first
    evidence = {f"f{feature}": int(state) for feature, state in enumerate(seen)}
    logs = np.log([0.3, 0.7]) + np.log(table)[:, seen.astype(int)].sum(axis=1)
    posterior = net.infer(evidence)
    assert posterior.log_evidence == pytest.approx(logsumexp(logs), rel=1e-11)
    for marginals in (posterior.marginals, net.propagate(evidence).marginals):
        assert_allclose(marginals["class"], softmax(logs), rtol=1e-7)
        assert_allclose(marginals[f"f{features}"], softmax(logs) @ table, rtol=1e-7)


def test_a_long_chain_matches_forward_backward_and_viterbi():
    steps = 100_000
    move = np.array([[0.9, 0.1], [0.3, 0.7]])
    seen = np.random.default_rng(0).random((steps, 2))
    chain = ft.discrete.FactorGraph()
    x = chain.add_variables("x", steps)
    chain.add_factors([x[:-1], x[1:]], move)
    (m00, m01), (m10, m11) = move.tolist()
    forward = []
    backward = [(1, 1)]
    log_total = 0.0
    (a, b) = (1, 1)
    best = (0, 0)
    for s0, s1 in seen.tolist():
        log_total += math.log(total := a * s0 + b * s1)
        forward.append((a := a * s0 / total, b := b * s1 / total))
        a, b = a * m00 + b * m10, a * m01 + b * m11
        u, v = last = best[0] + math.log(s0), best[1] + math.log(s1)
        best = [max(u + math.log(p), v + math.log(q)) for p, q in ((m00, m10), (m01, m11))]
    for s0, s1 in seen[:0:-1].tolist():
        a, b = backward[-1][0] * s0, backward[-1][1] * s1
        backward.append(((m00 * a + m01 * b) / (a + b), (m10 * a + m11 * b) / (a + b)))
    expected = np.multiply(forward, backward[::-1])
    posterior = chain.infer({"x": seen})
    assert posterior.log_evidence == pytest.approx(log_total, rel=1e-11)
    for marginals in (posterior.marginals, chain.propagate({"x": seen}).marginals):
        assert_allclose(marginals["x"], expected / expected.sum(axis=1, keepdims=True), atol=1e-10)
    assert chain.most_probable({"x": seen}).log_probability == pytest.approx(max(last), rel=1e-11)


@pytest.mark.parametrize("extreme", [1, 1e200])
def test_variables_with_many_states_match_enumeration(extreme):
    sizes = np.array([37, 2, 18, 3, 41])
    for seed in range(12):
        rng = np.random.default_rng(seed)
        graph = ft.discrete.FactorGraph()
        operands = []
        for variable, size in enumerate(sizes):
            graph.add_variable(f"v{variable}", size)
            operands += [np.ones(size), [variable]]
        for _ in range(5):
            scope = rng.permutation(5)[: rng.integers(1, 4)].tolist()
            operands += [random_table(sizes[scope], rng, 0.1), scope]
            graph.add_factor(scope, operands[-2])
        scales = extreme ** rng.choice([-1.0, 1.0], sizes[0])
        for table in (scales, scales, 1 / scales, 1 / scales):
            graph.add_factor([0], table)
        joint = np.einsum(*operands, range(5))
        posterior = graph.infer()
        assert posterior.log_evidence == pytest.approx(math.log(joint.sum()), abs=1e-9)
        for v in range(5):
            assert_allclose(posterior.marginals[v], marginal(joint, [v]), atol=1e-10)
        assert_allclose(graph.joint([4, 1]), marginal(joint, [4, 1]), atol=1e-10)
        best = tuple(map(int, graph.most_probable().states.values()))
        assert joint[best] == pytest.approx(joint.max())


def reference(kind):
    return json.loads(data_file("discrete/reference.json").read_text())[kind]


def test_the_reference_networks():
    for entry in reference("networks").values():
        net = ft.discrete.read(data_file(f"discrete/{entry['file']}"))
        assert {name: list(net.states(name)) for name in entry["states"]} == entry["states"]
        for case in entry["cases"]:
            posterior = net.infer(case["evidence"])
            assert posterior.log_evidence == pytest.approx(case["log_p_evidence"], abs=1e-6)
            for name, expected in case["marginals"].items():
                assert_allclose(posterior.marginals[name], expected, atol=1e-8)


def test_the_uai_competition_models():
    known = reference("uai")
    published_count = 0
    for path in sorted(data_file("discrete/uai").glob("*.uai")):
        graph = ft.discrete.read(path)
        evidence = ft.discrete.read_evidence(f"{path}.evid")
        posterior = graph.infer(evidence)
        entry = known.get(path.stem, {})
        if entry.get("log10_z") is not None:
            assert posterior.log_evidence == pytest.approx(
                entry["log10_z"] * math.log(10), abs=1e-6
            )
        if entry:
            best = graph.most_probable(evidence).log_probability
            assert best == pytest.approx(entry["log10_mpe"] * math.log(10), abs=1e-6)
        if (published := path.with_suffix(".uai.MAR")).exists():
            theirs = ft.discrete.read_result(published).marginals
            for ours, expected in zip(posterior.marginals.values(), theirs, strict=True):
                assert_allclose(ours, expected, atol=1e-6)
            published_count += 1
    assert published_count


def grid(side):
    graph = ft.discrete.FactorGraph()
    x = graph.add_variables("x", (side, side))
    graph.add_factors([x[:-1], x[1:]], [[2, 1], [1, 2]])
    graph.add_factors([x[:, :-1], x[:, 1:]], [[2, 1], [1, 2]])
    return graph


def test_large_cliques_are_refused_with_the_size_and_the_cure():
    with pytest.raises(ft.LimitError, match=r"needs about 10\^\d+ bytes.*propagate"):
        grid(70).infer()
    assert grid(70).memory_needed() is None
    small = grid(10)
    with pytest.raises(ft.LimitError, match=r"needs [\d.]+ KiB.*limit is 1 KiB.*propagate"):
        small.infer(memory_limit=1024)
    assert_allclose(small.infer(memory_limit=small.memory_needed()).marginals["x"], 0.5)


def test_a_query_leaves_out_what_it_does_not_need():
    net = ft.discrete.BayesNet()
    for a in range(60):
        net.add(f"cause{a}", 2, [0.9, 0.1])
        for b in range(a):
            net.add_noisy_or(f"sign{a},{b}", 2, {f"cause{a}": 0.5, f"cause{b}": 0.5})
    with pytest.raises(ft.LimitError):
        net.infer()
    posterior = net.infer({"sign1,0": 1}, variables="cause0")
    assert posterior.marginals["cause0"][1] == pytest.approx(0.0525 / 0.0975)
    with pytest.raises(ft.UnknownVariableError, match="not among"):
        posterior.marginals["cause1"]


def test_trees_are_reused_until_the_model_changes(monkeypatch):
    monkeypatch.setattr(enumeration, "MOST_VARIABLES", -1)
    built = []
    build = model.junction_tree
    monkeypatch.setattr(model, "junction_tree", lambda *args: built.append(1) or build(*args))
    net = sprinkler()
    answers = [net.infer({"wet": state}).marginals["rain"][1] for state in ("yes", "no", "yes")]
    assert answers == pytest.approx([0.7079, 0.1187, 0.7079], abs=1e-4)
    assert len(built) == 1
    net.add("slippery", 2, [[1, 0], [0.3, 0.7]], "wet")
    copy = pickle.loads(pickle.dumps(net))
    assert_allclose(copy.infer({"wet": "yes"}).marginals["slippery"], [0.3, 0.7])


def test_minimum_fill_counts_its_cliques_and_keeps_groups():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        edges = rng.integers(30, size=(rng.integers(90), 2), dtype=np.int32)
        sizes, groups = rng.integers([[2], [0]], [[4], [2]], (2, 30), dtype=np.int32)
        scopes = Lists(np.arange(0, edges.size + 1, 2, dtype=np.int32), edges.ravel())
        order, entries = minimum_fill(adjacency(scopes, 30), sizes, groups)
        joined = np.eye(30, dtype=bool)
        total = 0
        joined[tuple(edges.T)] = joined[tuple(edges.T[::-1])] = True
        for variable in order:
            clique = np.flatnonzero(joined[variable])
            total += math.prod(sizes[clique].tolist())
            joined[np.ix_(clique, clique)] = True
            joined[:, variable] = False
        assert (sorted(order), list(groups[order])) == (list(range(30)), sorted(groups))
        assert entries == pytest.approx(total)


def test_an_empty_model():
    for empty in (ft.discrete.BayesNet(), ft.discrete.FactorGraph()):
        assert (dict(empty.infer().marginals), empty.most_probable()) == ({}, ({}, 0))
        assert (empty.sample(3), len(empty.propagate().marginals)) == ({}, 0)
