"""Noisy-OR and noisy-MAX variables: against enumeration when narrow, closed forms when wide."""

import itertools
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import factree as ft
from factree.discrete import marginal_map, model
from factree.discrete.noisy_max import NoisyMax
from tests.support.discrete_oracles import marginal, random_evidence, random_table


@pytest.fixture
def without_tables(monkeypatch):
    """Narrow ones, which can be enumerated, take the paths of wide ones."""
    monkeypatch.setattr(NoisyMax, "compact", lambda own: own if own.cause_sizes else own.table())


def distributions(shape, rng, zeros):
    table = random_table(shape, rng, zeros)
    table[..., 0] += table.sum(axis=-1) == 0
    return table / table.sum(axis=-1, keepdims=True)


def noisy_table(effects, leak):
    """From the definition: the child is at most a level only if every cause's effect is."""
    at_most = np.cumsum(leak)
    for rows in effects:
        at_most = at_most[..., np.newaxis, :] * np.cumsum(rows, axis=1)
    table = np.diff(at_most, prepend=0)
    return table * (table > 1e-14)


def random_noisy_net(rng, count=8, *, tree=False, zeros=0.2):
    net = ft.discrete.BayesNet()
    sizes = rng.choice([1, 2, 2, 2, 2, 3, 3, 5], count)
    operands = []
    component = np.arange(count)
    for child in range(count):
        parents = rng.permutation(child)[: rng.integers(6)]
        if tree:
            parents = parents[np.unique(component[parents], return_index=True)[1]]
            component[np.isin(component, component[parents])] = child
        names = [f"v{parent}" for parent in parents]
        size = sizes[child]
        if rng.random() < 0.7:
            effects = [distributions((sizes[parent], size), rng, zeros) for parent in parents]
            leak = distributions(size, rng, zeros)
            net.add_noisy_max(f"v{child}", size, dict(zip(names, effects, strict=True)), leak)
            table = noisy_table(effects, leak)
        else:
            table = distributions(sizes[[*parents, child]], rng, zeros)
            net.add(f"v{child}", size, table, names)
        assert_allclose(net.table(child), table, atol=1e-13)
        operands += [table, [*parents.tolist(), child]]
    return net, np.einsum(*operands, range(count))


def cases(count, **options):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        net, joint = random_noisy_net(rng, **options)
        evidence, joint = random_evidence(rng, joint)
        if joint.any():
            yield rng, net, evidence, joint
            continue
        for query in (net.infer, net.most_probable):
            with pytest.raises(ft.ImpossibleEvidenceError, match="probability is zero"):
                query(evidence)


@pytest.mark.usefixtures("without_tables")
def test_sums_match_enumeration():
    for rng, net, evidence, joint in cases(100):
        some = rng.permutation(8)[:2].tolist()
        for posterior in (
            net.infer(evidence),
            net.infer(evidence, variables=some),
            net.to_factor_graph(evidence).infer(),
        ):
            assert posterior.log_evidence == pytest.approx(math.log(joint.sum()), abs=1e-10)
            for name, found in posterior.marginals.items():
                assert_allclose(found, marginal(joint, [int(name[1:])]), atol=1e-12)
        assert_allclose(net.joint(some, evidence), marginal(joint, some), atol=1e-12)


@pytest.mark.usefixtures("without_tables")
@pytest.mark.parametrize("by_search", [False, True])
def test_best_states_match_enumeration(by_search, monkeypatch):
    if by_search:
        monkeypatch.setattr(model, "STEPS_PER_FACTOR", 0)
        monkeypatch.setattr(marginal_map, "_STEPS_PER_ENTRY", -1000)  # so that it never gives up
    for rng, net, evidence, joint in cases(80):
        for asked in (None, rng.permutation(8)[: rng.integers(7)].tolist()):
            table = joint if asked is None else marginal(joint, asked) * joint.sum()
            states, log_probability = net.most_probable(evidence, variables=asked)
            assert table[tuple(map(int, states.values()))] == pytest.approx(table.max())
            assert log_probability == pytest.approx(math.log(table.max()), abs=1e-10)
        best = net.to_factor_graph(evidence).most_probable()
        assert best.log_probability == pytest.approx(math.log(joint.max()), abs=1e-10)


@pytest.mark.usefixtures("without_tables")
def test_samples_follow_the_posterior():
    for _, net, evidence, joint in cases(20):
        counts = np.zeros(joint.shape)
        np.add.at(counts, tuple(net.sample(20_000, evidence, seed=1).values()), 1)
        assert not counts[joint == 0].any()
        assert_allclose(counts / 20_000, joint / joint.sum(), atol=0.015)


@pytest.mark.usefixtures("without_tables")
@pytest.mark.parametrize("maximize", [False, True])
def test_messages_are_exact_on_trees(maximize):
    for _, net, evidence, joint in cases(100, tree=True):
        for beliefs in (
            net.propagate(evidence, maximize=maximize),
            net.to_factor_graph(evidence).propagate(maximize=maximize),
        ):
            assert beliefs.exact
            for name, found in beliefs.marginals.items():
                others = tuple(v for v in range(8) if v != int(name[1:]))
                expected = joint.max(others) if maximize else joint.sum(others)
                assert_allclose(found, expected / expected.sum(), atol=1e-11)


@pytest.mark.usefixtures("without_tables")
@pytest.mark.parametrize("maximize", [False, True])
def test_messages_around_loops_are_those_of_the_tables(maximize):
    for _, net, evidence, _ in cases(30, zeros=0):
        parts = net.states, net.parents, net.table
        tabled = ft.discrete.BayesNet.from_tables(
            *({name: part(name) for name in net.variables} for part in parts)
        )
        options = {"maximize": maximize, "max_iterations": 5, "damping": 0.3}
        found, expected = (own.propagate(evidence, **options).marginals for own in (net, tabled))
        for name in net.variables:
            assert_allclose(found[name], expected[name], atol=1e-10)


def diagnosis(priors, chances, leak):
    """A row of chances for each sign. One of zero is no arc."""
    net = ft.discrete.BayesNet()
    for cause, prior in enumerate(priors):
        net.add(f"d{cause}", 2, [1 - prior, prior])
    for sign, own in enumerate(chances):
        net.add_noisy_or(f"s{sign}", 2, {f"d{k}": c for k, c in enumerate(own) if c}, leak)
    return net


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    priors = rng.uniform(1e-4, 2e-3, 1000)
    chances = rng.uniform(0.05, 0.95, 1000)
    return diagnosis(priors, [chances], 1e-4), priors, chances


def test_the_posteriors_of_a_thousand_causes(wide):
    net, priors, chances = wide
    stays_off = (1 - 1e-4) * np.prod(1 - priors * chances)
    off_if_present = stays_off * (1 - chances) / (1 - priors * chances)
    present = priors * (1 - off_if_present) / (1 - stays_off)
    causes = net.variables[:-1]
    seen = {"s0": 1}
    assert net.infer(seen).log_evidence == pytest.approx(math.log(1 - stays_off))
    for result in (net.infer(seen), net.propagate(seen), net.to_factor_graph(seen).infer()):
        assert_allclose(result.marginals[causes][:, 1], present, rtol=1e-9)
    assert_allclose(net.conditional("s0", "d7")[1, 0], off_if_present[7])
    assert net.mutual_information("d0", "d999") < 1e-12 < net.mutual_information("d0", "d999", "s0")
    assert net.sample(2000, seed=0)["s0"].mean() == pytest.approx(1 - stays_off, abs=0.04)
    drawn = net.sample(500, seen, seed=0)
    assert sum(drawn[name].mean() for name in causes) == pytest.approx(present.sum(), abs=0.1)
    assert pickle.loads(pickle.dumps(net)).memory_needed(seen) < 100_000
    assert net.parameter_count == 1000 + 2**1000


def test_the_best_explanation_among_a_thousand_causes(wide):
    """The causes are so rare that one explains the sign better than any two."""
    net, priors, chances = wide
    weights = priors / (1 - priors) * (1 - (1 - 1e-4) * (1 - chances))
    states, log_probability = net.most_probable({"s0": 1})
    assert [name for name in states if states[name] == "1"] == [f"d{weights.argmax()}", "s0"]
    assert log_probability == pytest.approx(np.log1p(-priors).sum() + math.log(weights.max()))
    beliefs = net.propagate({"s0": 1}, maximize=True).marginals[net.variables[:-1]]
    assert np.flatnonzero(beliefs.argmax(axis=1)).tolist() == [weights.argmax()]


def test_the_best_count_of_equal_causes():
    counts = np.arange(201)
    logs = counts * np.log(0.48) + (200 - counts) * np.log(0.52) + np.log1p(-0.999 * 0.98**counts)
    states, log_probability = diagnosis([0.48] * 200, [[0.02] * 200], 1e-3).most_probable({"s0": 1})
    assert sum(map(int, states.values())) - 1 == logs.argmax() > 5
    assert log_probability == pytest.approx(logs.max())


def test_absent_signs_cost_nothing():
    """Against inclusion and exclusion over the present ones (Heckerman's Quickscore)."""
    rng = np.random.default_rng(0)
    priors = rng.uniform(0, 0.05, 200)
    chances = rng.random((63, 200)) * (rng.random((63, 200)) < 0.3)
    expected = 0
    for are_off in itertools.product([0, 1], repeat=3):
        off = np.array([*are_off, *[1] * 60], bool)
        weights = 1 - priors + priors * np.prod(1 - chances[off], axis=0)
        expected += (-1) ** sum(are_off) * 0.99 ** off.sum() * weights.prod()
    evidence = {f"s{sign}": int(sign < 3) for sign in range(63)}
    found = diagnosis(priors, chances, 0.01).infer(evidence).log_evidence
    assert found == pytest.approx(math.log(expected), abs=1e-8)


def test_many_signs_of_few_causes_cost_what_their_tables_would():
    rng = np.random.default_rng(0)
    chances = rng.random((80, 12)) * (rng.random((80, 12)) < 0.7)
    net = diagnosis([0.1] * 12, chances, 0.01)
    evidence = {f"s{sign}": 1 for sign in range(80)}
    present = np.indices([2] * 12).reshape(12, -1)
    logs = np.log1p(-0.99 * np.exp(np.log1p(-chances) @ present)).sum(axis=0)
    logs += np.log(np.where(present, 0.1, 0.9)).sum(axis=0)
    assert net.infer(evidence, memory_limit=1e8).log_evidence == pytest.approx(
        np.logaddexp.reduce(logs)
    )
    assert net.most_probable(evidence).log_probability == pytest.approx(logs.max())


def test_what_cannot_be_done_is_refused(wide, tmp_path, monkeypatch):
    net = wide[0]
    for job in (
        lambda: net.table("s0"),
        net.factors,
        lambda: ft.discrete.write(tmp_path / "n.bif", net),
    ):
        with pytest.raises(ft.LimitError, match=r"is a noisy-OR.*1,001 variables"):
            job()
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(marginal_map, "_MOST_STEPS", 10_000)
    with pytest.raises(ft.LimitError, match="maximize=True"):
        net.most_probable({"s0": 1})


@pytest.mark.parametrize(
    ("causes", "leak", "error", "words"),
    [
        ({"d0": [[1, 0], [0, 1]]}, None, ft.ShapeError, r"'d0' needs shape \(2, 3\)"),
        ({"d1": [[1, 0, 0], [0.5, 0, 0]]}, None, ft.InvalidValueError, r"only d1=1\) sums to 0.5"),
        ({}, [1, 1, 0], ft.InvalidValueError, "leak of x sums to 2"),
        ({"d0": np.eye(3)[:2], 0: np.eye(3)[:2]}, None, ft.InvalidValueError, "'d0' twice"),
    ],
)
def test_misuse_is_named_and_changes_nothing(causes, leak, error, words):
    net = diagnosis([0.5, 0.5], [], 0)
    with pytest.raises(error, match=words):
        net.add_noisy_max("x", 3, causes, leak)
    assert net.variables == ("d0", "d1")
