"""Many small problems in one graph, against SciPy on each alone."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import factree as ft

p = ft.Variables("p", ft.Vec2)
TIMES = np.linspace(0, 3, 12)
COUNT = 40


@ft.factor
def decay(parameters: ft.Vec2, time: ft.Scalar, seen: ft.Scalar):
    return parameters[0] * np.exp(-parameters[1] * time) - seen


def fits():
    """Their sizes span twelve orders of magnitude, and every tenth starts far off."""
    rng = np.random.default_rng(0)
    sizes = np.logspace(-6, 6, COUNT)[:, np.newaxis]
    seen = sizes * (np.exp(-TIMES) + 0.01 * rng.normal(size=(COUNT, len(TIMES))))
    starts = np.column_stack([1.2 * sizes, np.where(np.arange(COUNT) % 10, 0.9, 6.0)])
    graph = ft.Graph()
    graph.set(p[0:COUNT], starts)
    ids = np.arange(COUNT)[:, np.newaxis]
    graph.add(decay(p[ids], TIMES[np.newaxis], seen, noise=ft.Noise.sigma(1.0)))
    return graph, sizes, seen


def test_each_piece_reaches_its_own_optimum():
    graph, sizes, seen = fits()
    graph.set(p[99], [1.0, 0.0])
    graph.fix(p[99])
    graph.add(decay(p[99], 1.0, 3e4, noise=ft.Noise.sigma(1.0)))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution.cost == pytest.approx(sum(solution.costs(h).sum() for h in graph.factors))
    assert solution.history[-1].cost == pytest.approx(solution.cost)
    for found, size, own in zip(solution[p[0:COUNT]], sizes[:, 0], seen / sizes, strict=True):
        oracle = least_squares(
            lambda q, own=own: q[0] * np.exp(-q[1] * TIMES) - own, [1, 1], ftol=1e-14, gtol=1e-14
        )
        assert found / [size, 1] == pytest.approx(oracle.x, abs=1e-6)


def test_hard_pieces_do_not_hold_the_easy_ones_back():
    graph, _, _ = fits()
    solution = ft.solve(graph, max_iterations=7)
    assert not solution.converged
    assert solution.iterations == 7
    assert solution.is_converged(p[0:COUNT]).tolist() == (np.arange(COUNT) % 10 != 0).tolist()


def test_a_callback_stops_all_the_pieces():
    graph, _, _ = fits()
    solution = ft.solve(graph, callback=lambda iteration: iteration.number == 2)
    assert not solution.converged
    assert solution.iterations == 2
    assert solution.cost == pytest.approx(solution.costs(graph.factors[0]).sum())
    assert solution.cost < solution.initial_cost
