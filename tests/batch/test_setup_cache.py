"""A tiny problem's set-up serves later ones, and must leave no trace in their results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import factree as ft
from factree.batch import setup_cache

x = ft.Variables("x", ft.SE2)
mark = ft.Variables("mark", ft.Vec2)


def triangle(seed, first=0):
    rng = np.random.default_rng(seed)
    graph = ft.Graph()
    ids = first + np.arange(3)
    noise = ft.Noise.sigma(rng.uniform(0.1, 0.3, 3))
    graph.add(ft.prior(x[first], rng.normal(size=3), noise=noise))
    steps = ft.SE2.from_xytheta(rng.normal([2, 0, 2.1], 0.1, (3, 3)))
    graph.add(ft.between(x[ids], x[np.roll(ids, -1)], steps, noise=noise, loss=ft.Huber(1 + seed)))
    graph.add(ft.bearing_range(x[ids[:2]], mark[0], [0.5, 0.5], 1.1, noise=ft.Noise.sigma(0.3)))
    if seed % 3:
        graph.set(x[ids], rng.normal(size=(3, 3)))
    if seed % 5 == 1:
        graph.fix(x[first + 1], [0])
        graph.set(x[first + 1], [1.0, 0.0, 2.0])
    return graph


def outcome(solution):
    costs = [step.cost for step in solution.history]
    return solution.values.tolist(), costs, solution.start, solution.initial_cost


def test_results_keep_their_bits_and_stay_as_they_were(monkeypatch):
    graphs = [triangle(seed) for seed in range(40)]
    kept = [ft.solve(graph) for graph in graphs]
    assert kept[2].analysis is kept[4].analysis
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(ft.solve, graphs))
    monkeypatch.setattr(setup_cache.SetupCache, "pattern_of", lambda *_: None)
    for graph, early, late in zip(graphs, kept, threaded, strict=True):
        assert outcome(ft.solve(graph)) == outcome(early) == outcome(late)


def test_factors_too_wide_to_unroll_get_their_new_numbers():
    @ft.factor
    def near(value: ft.Vec(20), measured: ft.Vec(20)):
        return value - measured

    v = ft.Variables("v", ft.Vec(20))[0:3]
    noise = ft.Noise.sigma(1.0)
    for given, traced in np.random.default_rng(0).normal(size=(3, 2, 3, 20)):
        graph = ft.Graph()
        graph.add(ft.linear_factor({v: np.eye(20)}, given, noise=noise))
        graph.add(near(v, traced, noise=noise))
        np.testing.assert_allclose(ft.solve(graph)[v], (given + traced) / 2, atol=1e-12)


def test_a_callback_may_solve_a_problem_of_the_same_pattern():
    expected = outcome(ft.solve(triangle(2)))
    assert outcome(ft.solve(triangle(2), callback=lambda _: not ft.solve(triangle(4)))) == expected


def test_errors_name_this_graph_and_its_numbers():
    @ft.factor
    def root(value: float, measured: float):
        return np.sqrt(value) - measured

    def solve(label, start):
        graph = ft.Graph()
        s = ft.Variables("s", ft.Scalar)
        graph.set(s[label], start)
        graph.add(root(s[label], 2.0, noise=ft.Noise.sigma(1.0)))
        return ft.solve(graph)[s[label]]

    assert solve(1, 1.0) == solve(2, 1.0) == pytest.approx(4)
    with pytest.raises(ft.NumericalError, match=r"on s\[2\].*value = \[-3.0\]"):
        solve(2, -3.0)
    assert solve(2, 9.0) == pytest.approx(4)
