"""Trajectories under constraints, warm starts and saved files, against SLSQP on the controls."""

from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize

import factree as ft
from factree.batch import constrained

SAVED = Path(__file__).parents[1] / "saved"
COUNT = 12
s = ft.Variables("s", ft.Vec3)
u = ft.Variables("u", ft.Vec2)
k = np.arange(COUNT)
GOAL = np.array([6.0, 0.0, 0.0])
CENTRE = np.array([3.0, 0.2])


def motion(heading, control):
    return np.array([control[0] * np.cos(heading), control[0] * np.sin(heading), control[1]])


@ft.factor
def unicycle(before: ft.Vec3, control: ft.Vec2, after: ft.Vec3, unit: ft.Scalar):
    return (after - before) / unit - motion(before[2] / unit, control)


@ft.factor
def clearance(state: ft.Vec3, centre: ft.Vec2, radius: ft.Scalar):
    return np.sum((state[:2] - centre) ** 2) - radius**2


def plan(turn=0.3, unit=1.0, origin=0.0, sigma=1.0):
    """The graph, and the handle of its obstacle, whose first factor is on a fixed state."""
    shift = np.array([origin, -origin, 0.0])
    graph = ft.Graph()
    graph.set(s[0 : COUNT + 1], shift + unit * np.linspace(np.zeros(3), GOAL, COUNT + 1))
    graph.set(u[k], [0.5, 0.0])
    graph.fix(s[[0, COUNT]])
    graph.bound(u[k], [0, -turn], [np.inf, turn])
    graph.add(ft.prior(u[k], [0.0, 0.0], noise=ft.Noise.sigma(sigma)))
    graph.add(unicycle(s[k], u[k], s[k + 1], unit, constraint="=="))
    return graph, graph.add(clearance(s[k], shift[:2] + unit * CENTRE, unit, constraint=">="))


def by_shooting(turn=0.3, first=(0, 0, 0)):
    def states(controls):
        found = [np.array(first, float)]
        for control in controls.reshape(-1, 2):
            found.append(found[-1] + motion(found[-1][2], control))
        return np.array(found)

    return minimize(
        lambda controls: controls @ controls / 2,
        np.column_stack([np.full(COUNT, 0.55), np.repeat([-0.2, 0.2, -0.2], [3, 6, 3])]).ravel(),
        jac=lambda controls: controls,
        method="SLSQP",
        tol=1e-13,
        bounds=[(0, None), (-turn, turn)] * COUNT,
        constraints=[
            {"type": "eq", "fun": lambda c: states(c)[-1] - GOAL},
            {"type": "ineq", "fun": lambda c: ((states(c)[1:-1, :2] - CENTRE) ** 2).sum(1) - 1},
        ],
    )


@pytest.fixture
def _no_fallback(monkeypatch):
    monkeypatch.delattr(constrained, "AugmentedLagrangian")


@pytest.mark.usefixtures("_no_fallback")
def test_a_plan_is_optimal_in_any_units():
    oracle = by_shooting(0.25)
    for unit, origin, sigma in [(1, 0, 1), (1e-5, 0, 1e5), (1e3, 0, 1e-4), (1, 5e6, 1)]:
        graph, _ = plan(0.25, unit, origin, sigma)
        solution = ft.solve(graph)
        assert solution.converged, solution.reason
        assert solution.cost * sigma**2 == pytest.approx(oracle.fun, rel=1e-7)
        assert solution[u[k]].ravel() == pytest.approx(oracle.x, abs=1e-5)
        assert abs(solution[u[k]][:, 1]).max() == 0.25


@pytest.mark.usefixtures("_no_fallback")
def test_a_warm_start_follows_changed_values_and_bounds_in_fewer_steps():
    graph, _ = plan()
    first = ft.solve(graph)
    kept = first.values.copy()
    assert ft.solve(graph, start=first).iterations == 1
    graph.set(s[0], [0.05, 0.02, 0.01])
    graph.bound(u[k], [0, -0.28], [np.inf, 0.28])
    warm = ft.solve(graph, start=first)
    assert warm.converged
    assert warm.violation < 1e-9
    assert warm.cost == pytest.approx(by_shooting(0.28, (0.05, 0.02, 0.01)).fun, rel=1e-8)
    assert warm.iterations < ft.solve(graph).iterations / 2
    assert np.array_equal(first.values, kept)
    assert graph[u[0]].tolist() == [0.5, 0]


def test_a_warm_start_that_misleads_still_ends_at_an_optimum():
    graph, obstacle = plan()
    blocked = ft.solve(graph)
    graph.remove(obstacle[4:9])
    free = ft.solve(graph, start=blocked)
    assert free.converged
    assert free.cost == pytest.approx(COUNT * 0.5**2 / 2)
    again = ft.solve(plan()[0], start=free)
    assert again.converged
    assert again.violation < 1e-9
    assert again.cost == pytest.approx(blocked.cost, rel=1e-3)  # another state may touch


def test_earlier_solves_leave_no_trace():
    before = ft.solve(plan()[0])
    blocked, _ = plan()
    blocked.set(s[0], [*CENTRE, 0.0])
    assert "clearance factor 0 on s[0]" in ft.solve(blocked).reason
    ft.solve(plan(turn=0.25)[0], max_iterations=3)
    assert np.array_equal(ft.solve(plan()[0]).values, before.values)


def test_start_gives_free_variables_their_values_without_constraints_too():
    graph = ft.Graph()
    graph.add(ft.prior(s[0:3], [1.0, 2.0, 3.0], noise=ft.Noise.sigma(1.0)))
    first = ft.solve(graph)
    graph.set(s[0:4], [7.0, 7.0, 7.0])
    graph.fix(s[0])
    graph.fix(s[1], components=[1])
    started = ft.solve(graph, start=first, max_iterations=0)
    assert started[s[0:4]].tolist() == [[7, 7, 7], [1, 7, 3], [1, 2, 3], [7, 7, 7]]
    with pytest.raises(ft.VariableTypeError, match=r"ft\.Solution"):
        ft.solve(graph, start=graph)
    for name, error in [("s", ft.VariableTypeError), ("other", ft.UnknownVariableError)]:
        other = ft.Graph()
        other.set(ft.Variables(name, ft.Scalar)[0], 0.0)
        with pytest.raises(error, match="start"):
            ft.solve(other, start=first)


def test_an_interrupted_plan_keeps_its_last_values():
    def interrupt(iteration):
        if iteration.number == 3:
            raise KeyboardInterrupt

    with pytest.raises(ft.Interrupted) as caught:
        ft.solve(plan()[0], callback=interrupt)
    assert caught.value.solution.cost == ft.solve(plan()[0], max_iterations=3).cost


def test_constraints_and_bounds_are_saved(tmp_path):
    graph, obstacle = plan(0.25)
    graph.remove(obstacle[1])
    solution = ft.solve(graph)
    ft.save(tmp_path / "graph.ft", graph)
    ft.save(tmp_path / "solution.ft", solution)
    loaded = ft.load(tmp_path / "graph.ft", factors=[unicycle, clearance])
    assert np.array_equal(ft.solve(loaded).values, solution.values)
    again = ft.load(tmp_path / "solution.ft", factors=[unicycle, clearance])
    assert (again.cost, again.violation) == (solution.cost, solution.violation)
    assert again.is_converged(u[k]).all()
    for mine, theirs in zip(again.factors[1:], solution.factors[1:], strict=True):
        assert np.array_equal(again.multipliers(mine), solution.multipliers(theirs))
    assert np.array_equal(again.covariance(u[k]), solution.covariance(u[k]))
    assert ft.solve(loaded, start=again).iterations == 1


def test_a_saved_plan_keeps_opening():
    """It is never written again."""
    solution = ft.load(SAVED / "constrained-solution-2.ft", factors=[unicycle, clearance])
    assert solution.cost == pytest.approx(by_shooting(0.25).fun)
    assert solution.multipliers(solution.factors[-1]).min() < 0
    is_at_bound = abs(solution[u[k]][:, 1]) == 0.25
    assert np.array_equal(solution.covariance(u[k])[:, 1, 1] == 0, is_at_bound)


def test_damaged_constraints_are_refused(tmp_path):
    ft.save(path := tmp_path / "plan.npz", ft.solve(plan()[0]))
    arrays = dict(np.load(path))
    header = np.frombuffer(arrays["header"].tobytes().replace(b'">="', b'"<>"'), np.uint8)
    for name, damaged in [
        ("header", header),
        ("family1.lower", arrays["family1.upper"] + 1),
        ("family1.upper", arrays["family1.upper"][1:]),
        ("constraints0.multipliers", np.zeros(3)),
        ("is_converged", np.zeros(1)),
    ]:
        np.savez(path, **arrays | {name: damaged})
        with pytest.raises(ft.FormatError):
            ft.load(path, factors=[unicycle, clearance])
