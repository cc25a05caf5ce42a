"""The simulated bundle adjustment problem."""

import numpy as np
import pytest

import factree as ft


def test_the_simulation_is_as_hard_as_it_says():
    graph, cameras, points = ft.simulate_bundle(100, 8000)
    observers, seen = (keys.ids.astype(int) for keys in graph.keys_of(graph.factors[0]))
    lengths = np.bincount(seen)
    sees = np.zeros((100, 8000))
    sees[observers, seen] = 1
    assert sees.sum() == len(seen)
    assert (lengths.min(), round(lengths.mean())) == (2, 5)
    assert lengths.max() > 40
    assert np.count_nonzero(sees @ sees.T, axis=1).min() > 11
    assert ft.solve(graph, max_iterations=0).cost / len(seen) == pytest.approx(100, rel=0.1)
    graph.set(graph.keys("camera"), cameras)
    graph.set(graph.keys("point"), points)
    assert ft.solve(graph, max_iterations=0).cost / len(seen) == pytest.approx(1, rel=0.03)
    assert not ft.behind_camera(graph, graph.factors[0]).any()


def test_a_simulation_past_the_limit_is_refused():
    with pytest.raises(ft.LimitError):
        ft.simulate_bundle(10, 10**12)
    with pytest.raises(ft.InvalidValueError, match="cameras"):
        ft.simulate_bundle(1)
