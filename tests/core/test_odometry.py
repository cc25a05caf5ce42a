import numpy as np
import pytest

import factree as ft
from factree.core.odometry import trajectory_ranks
from factree.core.problem import Problem

x = ft.Variables("x", ft.SE2)
NOISE = ft.Noise.sigma([0.02, 0.02, 0.005])
COUNT = 120


@ft.factor(odometry=True, guess={"b": lambda a, step: a @ ft.SE2.exp(step)})
def wheels(a: ft.SE2, b: ft.SE2, step: ft.Vec3):
    return (a.inverse() @ b).log() - step


def laps(ids, kind):
    """Three laps with loop closures, of which the first five are false."""
    rng = np.random.default_rng(0)
    angles = np.arange(COUNT) * 2 * np.pi / 40
    truth = ft.SE2.from_xytheta(np.c_[6 * np.sin(angles), -6 * np.cos(angles), angles])

    def measure(a, b):
        return (truth[a].inverse() @ truth[b]).retract(rng.normal(0, 0.005, (len(a), 3)))

    graph = ft.Graph()
    steps = measure(np.arange(COUNT - 1), np.arange(1, COUNT))
    steps = steps.log() if kind is wheels else steps
    graph.add(kind(x[ids[:-1]], x[ids[1:]], steps, noise=NOISE))
    a = np.arange(0, 80, 2)
    b = a + 40
    measured = measure(a, b)
    b[:5] = [17, 93, 59, 111, 27]
    closures = graph.add(ft.between(x[ids[a]], x[ids[b]], measured, noise=NOISE))
    graph.add(ft.prior(x[ids[0]], truth[0], noise=NOISE))
    return graph, closures


@pytest.mark.parametrize("kind", [ft.odometry, wheels])
def test_declared_odometry_makes_the_ids_mere_labels(kind):
    ids = np.random.default_rng(1).permutation(COUNT)
    ids[ids.argsort()[:2]] = ids[[0, 17]]
    ids[[0, 17]] = 0, 1  # so that a false closure joins successive ids
    graph, closures = laps(ids, kind)
    solution = ft.solve(graph, robust=True)
    assert np.flatnonzero(solution.is_rejected(closures)).tolist() == [0, 1, 2, 3, 4]
    in_order = ft.solve(laps(np.arange(COUNT), kind)[0], robust=True)
    assert solution.robust == in_order.robust == "consensus"
    assert solution.cost == pytest.approx(in_order.cost, rel=1e-4)


def test_chains_and_rings_are_ordered_along_their_odometry_and_the_rest_by_id():
    graph = ft.Graph()
    graph.set(x[0:9], ft.SE2.identity())
    graph.add(ft.odometry(x[[8, 3, 5, 7, 1]], x[[0, 8, 1, 5, 7]], ft.SE2.identity(), noise=NOISE))
    assert trajectory_ranks(Problem.of(graph)).argsort().tolist() == [1, 5, 7, 2, 3, 8, 0, 4, 6]


def test_odometry_is_saved_and_written_like_between(tmp_path):
    graph, _ = laps(np.arange(COUNT), ft.odometry)
    plain, _ = laps(np.arange(COUNT), ft.between)
    ft.save(tmp_path / "graph.npz", graph)
    assert ft.solve(ft.load(tmp_path / "graph.npz")).cost == pytest.approx(ft.solve(plain).cost)
    for name, each in (("a.g2o", graph), ("b.g2o", plain)):
        ft.write(tmp_path / name, each, ft.solve(plain))
    assert (tmp_path / "a.g2o").read_text() == (tmp_path / "b.g2o").read_text()


def test_odometry_needs_two_variables_of_one_family():
    with pytest.raises(ft.VariableTypeError, match="two variables of one family"):
        ft.odometry(x[0], ft.Variables("y", ft.SE2)[1], ft.SE2.identity(), noise=NOISE)
