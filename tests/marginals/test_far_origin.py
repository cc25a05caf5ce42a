"""A free rotation must be found at map coordinates as it is at the origin."""

import numpy as np
import pytest

import factree as ft

COUNT = 12


def ring(group, distance, has_fix):
    rng = np.random.default_rng(0)
    x = ft.Variables("x", group)[:COUNT]
    following = np.roll(np.arange(COUNT), -1)
    poses = group.exp(rng.normal(size=(COUNT, group.dim)))
    noise = 0.05 * rng.normal(size=(COUNT, group.dim))
    measured = (poses.inverse() @ poses[following]).retract(noise)
    poses = group.exp(np.where(np.arange(group.dim) < 2, distance, 0.0)) @ poses
    graph = ft.Graph()
    graph.set(x, poses)
    edges = graph.add(ft.between(x, x[following], measured, noise=ft.Noise.sigma(0.1)))
    if has_fix:
        graph.add(ft.position(x[0], poses[0].translation, noise=ft.Noise.sigma(1.0)))
    return graph, x, edges


@pytest.mark.parametrize("has_fix", [False, True])
@pytest.mark.parametrize("group", [ft.SE2, pytest.param(ft.SE3, marks=pytest.mark.slow)])
def test_a_gauge_far_from_the_origin(group, has_fix):
    derivatives = []
    for distance in (0.0, 5e6):
        graph, x, edges = ring(group, distance, has_fix)
        solution = ft.solve(graph)
        assert solution.chi_square().degrees_of_freedom == group.dim
        assert not solution.is_determined(x[5])
        (finding,) = ft.diagnose(graph, solution)
        assert finding.count == group.dim - has_fix * group.point_size
        slopes = np.arange(1.0, group.dim + 1)
        with pytest.raises(ft.UnderconstrainedError):
            solution.gradient({x[5]: slopes})
        back = solution[x[5]].inverse() @ solution[x[2]]
        gradient = solution.gradient({x[5]: slopes, x[2]: -slopes @ back.adjoint()})
        derivatives.append(gradient.data(edges, "measured"))
    np.testing.assert_allclose(*derivatives, atol=1e-6)
