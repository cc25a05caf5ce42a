import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import factree as ft
from tests.support.discrete_oracles import (
    marginal,
    parity_table,
    random_evidence,
    random_graph,
    sprinkler,
)
from tests.support.oracles import data_file


def max_marginal(joint, variable):
    best = joint.max(tuple(set(range(joint.ndim)) - {variable}))
    return best / best.sum()


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("schedule", "damping"), [("auto", 0), ("sequential", 0.3), ("parallel", 0)]
)
def test_trees_match_enumeration(maximize, schedule, damping):
    options = {"maximize": maximize, "schedule": schedule, "damping": damping, "tolerance": 1e-14}
    for seed in range(100):
        rng = np.random.default_rng(seed)
        graph, joint = random_graph(rng, tree=True)
        evidence, joint = random_evidence(rng, joint)
        if seed % 3 == 0:  # makes the messages around one variable go by logarithms
            extreme = 10.0 ** (-150 * (np.arange(joint.shape[0]) % 2))
            graph.add_factors([[0, 0]], extreme)
            graph.add_factor([0], 1 / extreme**2)
            graph.add_factor([graph.add_variable("far")], [1, 1e-290])
        if not joint.any():
            with pytest.raises(ft.ImpossibleEvidenceError):
                graph.propagate(evidence, **options)
            continue
        beliefs = graph.propagate(evidence, **options)
        assert (beliefs.converged, beliefs.exact) == (True, schedule == "auto")
        for v in range(joint.ndim):
            expected = max_marginal(joint, v) if maximize else marginal(joint, [v])
            assert_allclose(beliefs.marginals[v], expected, atol=1e-8)


def flooding(graph, evidence, iterations, damping, maximize):
    """Textbook parallel updates, from the tables of one variable onwards."""
    factors = graph.factors()
    reduce = np.max if maximize else np.sum
    sent = {}
    for f, (scope, table) in enumerate(factors):
        for name, size in zip(scope, table.shape, strict=True):
            sent[f, name] = table / table.sum() if table.ndim == 1 else np.full(size, 1 / size)

    def belief(name, without=None):
        size = len(graph.states(name))
        start = np.eye(size)[evidence[name]] if name in evidence else np.ones(size)
        product = np.prod(
            [start] + [m for (f, v), m in sent.items() if v == name and f != without], 0
        )
        return product / product.sum()

    for _ in range(iterations):
        new = {}
        for f, name in sent:
            scope, table = factors[f]
            parts = [np.ones_like(sent[f, v]) if v == name else belief(v, f) for v in scope]
            for part in np.meshgrid(*parts, indexing="ij"):
                table = table * part
            message = reduce(table, tuple(k for k, v in enumerate(scope) if v != name))
            new[f, name] = damping * sent[f, name] + (1 - damping) * message / message.sum()
        sent = new
    return sent, belief


@pytest.mark.parametrize(
    ("size", "maximize", "damping"), list(itertools.product((2, 3), (0, 1), (0, 0.4)))
)
def test_loopy_messages_match_the_textbook(size, maximize, damping):
    rng = np.random.default_rng(0)
    graph = ft.discrete.FactorGraph()
    evidence = {"x[0,1]": 1}
    x = graph.add_variables("x", (3, 3), size)
    graph.add_factors([x], rng.random((3, 3, size)))
    graph.add_factors([x[:-1], x[1:]], 0.3 + rng.random((2, 3, size, size)))
    graph.add_factors([x[:, :-1], x[:, 1:]], 0.3 + rng.random((size, size)))
    options = {"maximize": maximize, "damping": damping}
    beliefs = graph.propagate(evidence, schedule="parallel", max_iterations=2, **options)
    assert (beliefs.converged, beliefs.exact, beliefs.iterations) == (False, False, 2)
    sent, belief = flooding(graph, evidence, 2, **options)
    for (factor, name), message in sent.items():
        assert_allclose(beliefs.messages.to_variable(factor, name), message)
        assert_allclose(beliefs.messages.to_factor(name, factor), belief(name, factor))
        assert_allclose(beliefs.marginals[name], belief(name))
    settled = [graph.propagate(evidence, schedule=s, **options) for s in ("auto", "parallel")]
    assert all(each.converged and not each.exact for each in settled)
    assert_allclose(settled[0].marginals["x"], settled[1].marginals["x"], atol=1e-6)


def test_observing_a_variable_cuts_its_loop():
    net = sprinkler()
    assert not net.propagate({"wet": "yes"}).exact
    evidence = {"wet": "yes", "cloudy": "no"}
    beliefs = net.propagate(evidence)
    assert beliefs.exact
    assert_allclose(beliefs.marginals["rain"], net.infer(evidence).marginals["rain"])


@pytest.mark.parametrize("bits", [3, 5000])
def test_a_parity_factor_of_any_degree_follows_the_tanh_rule(bits):
    ones = np.random.default_rng(0).random(bits) / bits
    graph = ft.discrete.FactorGraph()
    graph.add_parity(graph.add_variables("bit", bits), odd=True)
    evidence = {"bit": np.column_stack([1 - ones, ones])}
    others_even = (1 + np.prod(1 - 2 * ones) / (1 - 2 * ones)) / 2
    expected = ones * others_even / (ones * others_even + (1 - ones) * (1 - others_even))
    for result in (graph.propagate(evidence), graph.infer(evidence)):
        assert_allclose(result.marginals["bit"][:, 1], expected, rtol=1e-9)
    if bits == 3:
        assert_allclose(graph.factors()[0][1], parity_table(3, 1))


def test_a_parity_factor_over_many_unknown_bits():
    graph = ft.discrete.FactorGraph()
    graph.add_parity(graph.add_variables("bit", 5000))
    assert_allclose(graph.propagate().marginals["bit"], 0.5)


@pytest.mark.parametrize("name", ["MACKAY_504_1008", "WIMAX_288_576"])
@pytest.mark.parametrize("maximize", [False, True])
def test_ldpc_codes_decode(name, maximize):
    code = ft.discrete.read(data_file(f"discrete/ldpc/{name}.alist"))
    sigma = 0.7
    received = np.random.default_rng(0).normal(1, sigma, len(code.variables))
    odds = 2 * received / sigma**2
    assert (received < 0).mean() > 0.05
    evidence = {"bit": expit(np.column_stack([odds, -odds]))}
    for options in ({}, {"tolerance": 0, "max_iterations": 60}):
        beliefs = code.propagate(evidence, maximize=maximize, **options)
        assert beliefs.converged
        assert (beliefs.marginals["bit"][:, 0] > 0.99).all()
