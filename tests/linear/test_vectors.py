"""Passes over long arrays give NumPy's results, and the same bits on any count of threads."""

import numpy as np
import pytest

import factree as ft
from factree.linear import cholesky, vectors
from factree.runtime import thread_pool


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(vectors, "_SLICE", 100)


def test_passes_give_numpys_results():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(8, 1001))
    rows = rng.integers(-1, 1001, 777, np.int32)
    np.testing.assert_array_equal(vectors.copy(np.empty(1001), matrix[0], 3), matrix[0])
    np.testing.assert_array_equal(vectors.take(matrix.T, rows, 3), matrix.T[rows])
    np.testing.assert_allclose(vectors.sum_of_rows(matrix, 3), matrix.sum(axis=0), atol=1e-14)
    assert vectors.dot(matrix[0], matrix[1], 3) == pytest.approx(matrix[0] @ matrix[1])


def test_the_count_of_threads_changes_no_bit():
    graph = ft.simulate_bundle(40, 3000).graph
    one, three = (ft.solve(graph, linear_solver="iterative-schur", threads=n) for n in (1, 3))
    assert one.values.tobytes() == three.values.tobytes()


def test_a_factorisation_is_read_in_parts_as_it_is_whole(monkeypatch):
    graph = ft.simulate_pose_graph(3000).graph
    whole = ft.solve(graph, method="dog-leg")
    monkeypatch.setattr(cholesky, "_UNKNOWNS_AT_ONCE", 1)
    monkeypatch.setattr(cholesky, "_FRONTS_AT_ONCE", 50)
    one, many = (ft.solve(graph, method="dog-leg", threads=count) for count in (1, 7))
    assert one.values.tobytes() == many.values.tobytes() == whole.values.tobytes()
    decreases = [[step.predicted_decrease for step in found.history] for found in (many, whole)]
    assert decreases[0] == pytest.approx(decreases[1], rel=1e-12)


def test_helpers_keep_the_callers_errstate_and_hand_back_errors():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        thread_pool.map_items(lambda size: 1 / np.arange(-1.0, size), [0] * 20 + [100_000], 3)


def test_an_interrupted_copy_is_whole(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(thread_pool, "map_items", interrupt)
    target = np.zeros(1000)
    with pytest.raises(KeyboardInterrupt):
        vectors.copy(target, np.ones(1000), 2)
    assert target.all()
