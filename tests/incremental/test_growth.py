"""Variables that ever more factors share stay exact, though updates do not revisit them all."""

import pickle

import numpy as np
import pytest

import factree as ft
from tests.support.driving import SOLVERS, close, point, s

sigma = ft.Noise.sigma


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("lag", [None, 3])
def test_factors_that_pile_up_on_one_variable_can_each_be_removed(lag, solver):
    measured = np.random.default_rng(0).normal(5, 1, (400, 2))
    smoother = ft.Smoother(lag_steps=lag, linear_solver=solver)
    smoother.set(point[0], [0, 0], permanent=True)
    handles = []
    for k, row in enumerate(measured):
        smoother.set(s[k], 0.0)
        smoother.add(ft.prior(s[k], 1.0, noise=sigma(1.0)))
        handles.append(smoother.add(ft.prior(point[0], row, noise=sigma(1.0))))
        smoother.update()
    cliques = smoother.engine.store.cliques
    assert max(cliques["factor_count"][cliques["frontal_count"] > 0]) < 100
    smoother = pickle.loads(pickle.dumps(smoother))
    close(smoother[point[0]], measured.mean(axis=0))
    for handle in handles[:100]:
        smoother.remove(handle)
    smoother.update()
    close(smoother[point[0]], measured[100:].mean(axis=0))
    close(smoother.covariance(point[0]), np.eye(2) / 300)


def test_piled_up_factors_are_linearised_again_and_marginalised():
    rng = np.random.default_rng(0)
    smoother = ft.Smoother()
    graph = ft.Graph()
    for each in (smoother, graph):
        each.set(point[0:2], [[0, 0], [3, 1]])
        each.add(ft.prior(point[0:2], [[0, 0], [3, 1]], noise=sigma([[0.1], [5]])))
    for distance in rng.normal(4, 0.3, 300):
        for each in (smoother, graph):
            each.add(ft.range(point[0], point[1], distance, noise=sigma(0.3)))
        smoother.update()
    for each in (smoother, graph):
        each.add(ft.prior(point[1], [-1, 4], noise=sigma(0.2)))
    smoother.update()
    solution = ft.solve(graph)
    close(smoother[point[0:2]], solution[point[0:2]], 0.01)
    smoother.marginalize(point[0])
    smoother.update()
    assert smoother.factor_count == 2
    close(smoother.covariance(point[1]), solution.covariance(point[1]), 1e-3)


@ft.factor
def biased_step(before: ft.Scalar, after: ft.Scalar, bias: ft.Vec2, measured: ft.Scalar):
    return after - before + bias[0] - measured


def test_old_states_follow_a_shared_bias():
    rng = np.random.default_rng(0)
    smoother = ft.Smoother()
    smoother.set(point[0], [0, 0])
    smoother.add(ft.prior(point[0], [0, 0], noise=sigma(1.0)))
    for k in range(3000):
        smoother.set(s[k], k)
        smoother.add(ft.prior(s[k], rng.normal(k, 1), noise=sigma(1.0)))
        if k:
            smoother.add(
                biased_step(s[k - 1], s[k], point[0], rng.normal(1.1, 0.1), noise=sigma(0.1))
            )
        smoother.update()
    solution = ft.solve(smoother.graph())
    errors = smoother[s[0:3000]] - solution[s[0:3000]]
    assert abs(errors / np.sqrt(solution.covariance(s[0:3000])[:, 0, 0])).max() < 0.2
