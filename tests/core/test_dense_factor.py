from dataclasses import replace

import numpy as np

import factree as ft
from factree.core.problem import Problem


def test_every_output_of_a_linear_factor_has_its_own_width():
    x = ft.Variables("x", ft.Vec3)
    values = np.arange(12.0).reshape(4, 3)
    graph = ft.Graph()
    graph.set(x[0:4], values)
    graph.add(ft.linear_factor({x[0:4]: np.eye(3)}, np.ones(3), noise=ft.Noise.sigma(0.5)))
    problem = Problem.of(graph)
    weights = np.array([[1.0], [0.5], [0.0], [3.0]])
    batch = replace(problem.batches[0], weights=weights)
    whitened = (values - 1) / 0.5
    costs = weights * np.square(whitened).sum(axis=1, keepdims=True) / 2
    for output, expected in (("weight", weights), ("whitened", whitened), ("cost", costs)):
        np.testing.assert_allclose(batch.evaluate(problem.values, output), expected)
