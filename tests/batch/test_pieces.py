"""Independent problems in one graph, against SciPy and against a solve of each alone."""

import numpy as np
import pytest
from scipy.optimize import least_squares, lsq_linear

import factree as ft

p = ft.Variables("p", ft.Vec2)
s = ft.Variables("s", ft.Scalar)
x = ft.Variables("x", ft.SE2)
TIMES = np.linspace(0, 3, 12)
COUNT = 40
UNIT = ft.Noise.sigma(1.0)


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
    graph.add(decay(p[ids], TIMES[np.newaxis], seen, noise=UNIT))
    return graph, sizes, seen


def test_each_piece_reaches_its_own_optimum():
    graph, sizes, seen = fits()
    graph.set(p[99], [1.0, 0.0])
    graph.fix(p[99])
    graph.add(decay(p[99], 1.0, 3e4, noise=UNIT))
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


def graph_of(add_piece, pieces):
    graph = ft.Graph()
    for piece in pieces:
        add_piece(graph, piece, np.random.default_rng(piece))
    return graph


@ft.factor
def wave(parameters: ft.Vec2, time: ft.Scalar, seen: ft.Scalar):
    return parameters[0] * np.sin(parameters[1] * time) - seen


def add_wave(graph, k, rng):
    """It has many minima, so only the same steps lead to the same one."""
    times = rng.uniform(0, 3, rng.integers(4, 150))
    graph.set(p[k], rng.uniform(0.2, 6, 2))
    graph.add(wave(p[k], times, np.sin(2 * times) + 0.1 * rng.normal(size=len(times)), noise=UNIT))


def add_sightings(graph, k, rng):
    """Two poses and a point, far from the origin, with a loss and one component held."""
    poses = ft.SE2([3e5, -7e6, 0.3]) @ ft.SE2.exp(rng.normal(size=(2, 3)))
    point = poses[0] @ np.array([4.0, 1.0])
    keys = x[[2 * k + 1, 2 * k]]
    graph.set(keys, poses.retract(0.02 * rng.normal(size=(2, 3))))
    graph.set(p[k], point + rng.normal(size=2))
    graph.add(ft.prior(keys, poses, noise=ft.Noise.sigma(0.1)))
    graph.add(ft.between(keys[0], keys[1], poses[0].inverse() @ poses[1], noise=UNIT))
    ranges = np.linalg.norm(poses.translation - point, axis=1) + 0.1 * rng.normal(size=2)
    graph.add(ft.range(keys, p[k], ranges, noise=ft.Noise.sigma(0.1), loss=ft.Cauchy(2.0)))
    if k % 3:
        graph.add(ft.prior(p[k], point, noise=UNIT))
    if k % 2:
        graph.fix(keys[1], [1])


def add_ring(graph, k, rng):
    """A pose graph that is small or large, with a good guess, none, or a wound-up one."""
    count = 40 if k % 4 == 0 else 6
    ids = 100 * k + np.arange(count)
    turns = 2 * np.pi * np.arange(count) / count
    truth = ft.SE2(np.column_stack([9 * np.sin(turns), -9 * np.cos(turns), turns]))
    measured = truth.inverse() @ truth[np.roll(np.arange(count), -1)]
    measured = measured.retract(0.01 * rng.normal(size=(count, 3)))
    graph.add(ft.between(x[ids], x[np.roll(ids, -1)], measured, noise=ft.Noise.sigma(0.01)))
    if k % 5:
        graph.set(x[ids], truth if k % 3 else ft.SE2.exp(rng.normal(size=(count, 3))))
    graph.fix(x[ids[0]])


@pytest.mark.parametrize(
    ("add_piece", "count"), [(add_wave, 60), (add_sightings, 20), (add_ring, 45), (add_wave, 3)]
)
def test_each_piece_ends_as_it_would_alone(add_piece, count):
    graph = graph_of(add_piece, range(count))
    together = ft.solve(graph, threads=1)
    assert together.converged
    assert (ft.solve(graph, threads=3).values == together.values).all()
    costs = []
    for piece in range(count):
        own = graph_of(add_piece, [piece])
        alone = ft.solve(own)
        costs.append(alone.cost)
        for keys in map(own.keys, own.variables):
            found, expected = (getattr(v, "params", v) for v in (together[keys], alone[keys]))
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    assert together.cost == pytest.approx(sum(costs), rel=1e-7)
    assert together.history[-1].cost == pytest.approx(together.cost)


def test_the_neighbours_of_a_piece_change_no_bit_of_it():
    first = ft.solve(graph_of(add_wave, range(30)))
    second = ft.solve(graph_of(add_wave, range(50, 9, -1)))
    assert (first[p[10:30]] == second[p[10:30]]).all()


@pytest.mark.parametrize(("add_piece", "count"), [(add_wave, 20), (add_ring, 3)])
def test_the_callback_gets_the_history_and_changes_nothing(add_piece, count):
    graph = graph_of(add_piece, range(count))
    seen = []
    watched = ft.solve(graph, callback=seen.append)
    plain = ft.solve(graph)
    assert seen == list(watched.history)
    assert (watched.values == plain.values).all()
    assert [step.cost for step in seen] == pytest.approx([step.cost for step in plain.history])
    assert ft.solve(graph, max_iterations=2).iterations == 2

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(ft.Interrupted) as stop:
        ft.solve(graph, callback=interrupt)
    partial = stop.value.solution
    assert not partial.converged
    assert partial.cost == pytest.approx(sum(partial.costs(h).sum() for h in graph.factors))


@ft.factor
def root(value: ft.Scalar, measured: ft.Scalar):
    return np.sqrt(value) - measured


@pytest.mark.parametrize("count", [4, 30])
def test_a_piece_that_starts_at_nan_fails_alone(count, tmp_path):
    ids = 10 + np.arange(count)
    graph = ft.Graph()
    graph.set(s[ids], np.where(ids == 12, -1.0, 1.0))
    graph.add(root(s[ids], ids / 5, noise=UNIT))
    solution = ft.solve(graph)
    ft.save(tmp_path / "solution.ft", solution)
    for each in (solution, ft.load(tmp_path / "solution.ft", factors=[root])):
        assert not each.converged
        assert "for s[12]: root factor 2 on s[12] has the residual [nan]" in each.reason
        assert f"1 of {count} independent pieces" in each.reason
        assert (each.is_converged(s[ids]) == (ids != 12)).all()
        assert each[s[ids]] == pytest.approx(np.where(ids == 12, -1, (ids / 5) ** 2))
        assert each.cost == pytest.approx(0)
        assert each.covariance(s[10]) == pytest.approx(16)
    graph.set(s[ids], -1.0)
    with pytest.raises(ft.NumericalError, match=r"root factor 0 on s\[10\]"):
        ft.solve(graph)


@pytest.mark.parametrize("kind", ["robust", "trusted", "mixture"])
def test_a_piece_that_starts_at_nan_fails_alone_among_outliers(kind):
    measured = np.tile([9.0, 1.5, 2.1, 2.5, 1.7, 2.2], (3, 1))
    graph = ft.Graph()
    graph.set(s[0:3], [4.0, -1.0, 3.0])
    factors = root(s[np.arange(3)[:, np.newaxis]], measured, noise=ft.Noise.sigma(0.4))
    roots = graph.add(ft.max_mixture(factors, null_weight=0.01) if kind == "mixture" else factors)
    trusted = roots[:, 2] if kind == "trusted" else None
    solution = ft.solve(graph, robust=kind != "mixture", trusted=trusted)
    assert not solution.converged
    assert "the start is not finite, for s[1]" in solution.reason
    assert solution.is_converged(s[0:3]).tolist() == [True, False, True]
    assert solution[s[0:3]] == pytest.approx([4, -1, 4], abs=1e-3)
    assert np.isfinite(solution.costs(roots)[[0, 2]]).all()
    assert solution.covariance(s[0]) == pytest.approx(16 * 0.4**2 / 5, rel=1e-3)
    graph.set(s[0:3], -1.0)
    with pytest.raises(ft.NumericalError):
        ft.solve(graph, robust=kind != "mixture", trusted=trusted)


@pytest.mark.parametrize("count", [3, 20])
def test_a_singular_piece_is_named(count):
    graph = graph_of(add_wave, range(count))
    graph.set(p[77], [1.0, 1.0])
    graph.add(wave(p[77], 0.5, [0.1, 0.3], noise=UNIT))
    solution = ft.solve(graph)
    assert "the optimum is not unique, and ft.diagnose says why, for p[77]" in solution.reason
    assert wave.function(solution[p[77]], 0.5, 0.2) == pytest.approx(0, abs=1e-8)
    strict = ft.solve(graph, method="gauss-newton")
    assert not strict.is_converged(p[77])
    assert "p[77]" in strict.reason
    assert strict.is_converged(p[0:count]).any()


def test_a_piece_that_runs_into_nan_does_not_converge():
    @ft.factor
    def cliff(value: ft.Scalar, goal: ft.Scalar):
        return ft.where(value > 0, value - goal, np.nan)

    graph = ft.Graph()
    graph.set(s[0:20], 1.0)
    graph.add(cliff(s[0:20], np.where(np.arange(20) == 7, -5.0, 5.0), noise=UNIT))
    solution = ft.solve(graph)
    assert "makes a residual NaN, for s[7]" in solution.reason
    assert np.flatnonzero(~solution.is_converged(s[0:20])).tolist() == [7]


def test_untraced_factors_are_called_only_for_unfinished_pieces():
    rows = []

    @ft.factor(traced=False, jacobian=lambda value, goal: 3 * value.reshape(-1, 1, 1) ** 2)
    def cube(value: ft.Scalar, goal: ft.Scalar):
        rows.append(len(value))
        if (value < 0).any():
            raise ZeroDivisionError("negative")
        return value**3 - goal

    graph = ft.Graph()
    graph.set(s[0:50], np.where(np.arange(50) == 3, 1e4, 2.001))
    graph.add(cube(s[0:50], 8.0, noise=UNIT))
    assert ft.solve(graph)[s[0:50]] == pytest.approx(2)
    assert set(rows[-15:]) == {1}
    graph.set(s[9], -1.0)
    with pytest.raises(ZeroDivisionError):
        ft.solve(graph)


@pytest.mark.parametrize("height", [3, 8])
def test_bounded_linear_pieces_agree_with_scipy(height):
    """With three rows for five unknowns, only the cost is unique."""

    @ft.factor
    def row(unknowns: ft.Vec(5), weights: ft.Vec(5), seen: ft.Scalar):
        return weights @ unknowns - seen

    rng = np.random.default_rng(height)
    units = np.logspace(-5, 5, 5)
    matrices = rng.normal(size=(100, height, 5))
    seen = 2 * rng.normal(size=(100, height))
    lower = np.where(rng.random((100, 5)) < 0.8, rng.uniform(-1, 0.5, (100, 5)), -np.inf)
    upper = np.where(rng.random((100, 5)) < 0.8, 0.6, np.inf)
    v = ft.Variables("v", ft.Vec(5))[0:100]
    graph = ft.Graph()
    graph.set(v, 3 * rng.normal(size=(100, 5)) * units)
    graph.bound(v, lower * units, upper * units)
    rows = graph.add(row(v.family[v.ids[:, np.newaxis]], matrices / units, seen, noise=UNIT))
    solution = ft.solve(graph)
    assert solution.converged
    found = solution[v]
    assert ((lower * units <= found) & (found <= upper * units)).all()
    for k, cost in enumerate(solution.costs(rows).sum(axis=1)):
        oracle = lsq_linear(matrices[k], seen[k], (lower[k], upper[k]), "bvls", tol=1e-14)
        assert cost == pytest.approx(oracle.cost, rel=1e-9, abs=1e-16)
        if height > 5:
            is_on_bound = (found[k] == lower[k] * units) | (found[k] == upper[k] * units)
            assert (is_on_bound == (oracle.active_mask != 0)).all()
            assert ((solution.covariance(v[k]).diagonal() == 0) == is_on_bound).all()


def test_no_piece_is_evaluated_outside_its_bounds():
    @ft.factor(traced=False, jacobian=lambda value, goal: np.exp(value).reshape(-1, 1, 1))
    def growth(value: ft.Scalar, goal: ft.Scalar):
        assert ((value >= 0.1) & (value <= 1.3)).all()
        return np.exp(value) - goal

    goals = np.linspace(0.5, 5, 20)
    graph = ft.Graph()
    graph.set(s[0:20], np.linspace(3, -3, 20))
    graph.bound(s[0:20], 0.1, 1.3)
    graph.add(growth(s[0:20], goals, noise=UNIT))
    solution = ft.solve(graph)
    assert solution.converged
    assert solution[s[0:20]] == pytest.approx(np.log(goals).clip(0.1, 1.3))
