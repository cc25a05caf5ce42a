"""The sparse factorisation against dense NumPy, on random graphs with mixed block sizes."""

import numpy as np
import pytest

from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, analyze
from factree.linear.records import curvature, record_shapes, run_records, sum_rows
from factree.symbolic.graph import Lists


class RandomSystem:
    """Runs of random factors, some with fixed (-1) or repeated variables, and their dense sum."""

    def __init__(self, seed, count, reach, sides=1, threads=2, choices=(1, 2, 3, 6, 11)):
        rng = np.random.default_rng(seed)
        sizes = rng.choice(choices, count).astype(np.int32)
        lists = [[v] for v in range(count)]
        for _ in range(2 * count):
            near = rng.integers(count) + rng.integers(
                -reach, reach + 1, rng.choice([2, 2, 2, 3, 5])
            )
            lists.append(list(near % count))
        runs = {}
        for variables in lists:
            shape = tuple(int(sizes[v]) for v in variables)
            kept = [-1 if len(variables) > 1 and rng.random() < 0.05 else v for v in variables]
            runs.setdefault(shape, []).append(kept)
        lists = [variables for members in runs.values() for variables in members]
        start = np.cumsum([0, *map(len, lists)]).astype(np.int32)
        factors = Lists(start, np.concatenate(lists).astype(np.int32))
        shapes = record_shapes([(len(members), shape) for shape, members in runs.items()], sides)
        symbolic = analyze(find_cliques(factors, sizes), factors, sizes, shapes, threads)
        self.cholesky = Cholesky(symbolic)
        self.cholesky.memory[:] = np.nan
        self.first = symbolic.layout.first_unknown
        self.sizes = sizes
        n = sizes.sum()
        total = np.zeros((n + sides + 1, n + sides + 1))
        for run, (shape, members) in enumerate(runs.items()):
            records = run_records(shapes, self.cholesky.records.values, run)
            for record, variables in zip(records, members, strict=True):
                jacobian = rng.normal(size=(sum(shape) + 2, sum(shape) + sides))
                block = jacobian.T @ jacobian
                record[:] = block[np.tril_indices(len(block))]
                spans = [
                    np.full(size, -1) if v < 0 else self.first[v] + np.arange(size)
                    for v, size in zip(variables, shape, strict=True)
                ]
                where = np.concatenate([*spans, n + np.arange(sides)])
                np.add.at(total, np.ix_(where, where), block)
        self.hessian = total[:n, :n]
        self.gradients = total[n:-1, :n]
        self.rng = rng


CASES = [(1, 1), (2, 1), (7, 3), (40, 2), (60, 60), (300, 4), (250, 250)]


@pytest.mark.parametrize(("count", "reach"), CASES)
@pytest.mark.parametrize("choices", [(1, 2, 3, 6, 11), (2,), (3,), (6,)])
@pytest.mark.parametrize("sides", [1, 3])
def test_solution_matches_dense(count, reach, choices, sides):
    system = RandomSystem(count, count, reach, sides, choices=choices)
    system.cholesky.factorize()
    for side, gradient in enumerate(system.gradients):
        expected = -np.linalg.solve(system.hessian, gradient)
        np.testing.assert_allclose(system.cholesky.solve(side), expected, atol=1e-10)
    diagonal = np.diag(np.linalg.cholesky(system.hessian))
    np.testing.assert_allclose(1 / system.cholesky.pivots()[0], diagonal, rtol=1e-10)


@pytest.mark.parametrize(("count", "reach"), CASES)
def test_damping_holding_and_a_new_gradient(count, reach):
    system = RandomSystem(count + 1, count, reach)
    n = len(system.hessian)
    damping = system.rng.random(n)
    free = system.rng.random(n) > 0.2
    system.cholesky.pivoting.shifts[:] = np.where(free, damping, np.inf)
    system.cholesky.factorize()
    gradient = system.rng.normal(size=n)
    system.cholesky.replace_gradient(gradient)
    expected = np.zeros(n)
    reduced = (system.hessian + np.diag(damping))[np.ix_(free, free)]
    expected[free] = -np.linalg.solve(reduced, gradient[free])
    np.testing.assert_allclose(system.cholesky.solve(), expected, atol=1e-10)


def test_sums_over_records():
    system = RandomSystem(5, 40, 20)
    records = system.cholesky.records
    n = len(system.hessian)
    gradient = np.empty(n)
    x = system.rng.normal(size=n)
    sum_rows(records, False, gradient, 0)
    np.testing.assert_allclose(gradient, system.gradients[0])
    assert curvature(records, x) == pytest.approx(x @ system.hessian @ x)


@pytest.mark.parametrize(("count", "reach"), [(300, 4), (250, 250), (1500, 12)])
def test_threads_do_not_change_a_bit(count, reach):
    steps = []
    for threads in (1, 2, 5):
        cholesky = RandomSystem(3, count, reach, threads=threads, choices=(1, 2, 3)).cholesky
        for _ in range(3):
            cholesky.factorize()
            steps.append(cholesky.solve())
    assert np.isfinite(steps[0]).all()
    assert all(np.array_equal(step, steps[0]) for step in steps)
