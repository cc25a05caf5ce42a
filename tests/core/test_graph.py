"""Building and editing a graph."""

import copy

import numpy as np
import pytest

import factree as ft
from tests.support.oracles import UNIT

x, p, s = ft.Variables("x", ft.SE2), ft.Variables("p", ft.Vec2), ft.Variables("s", ft.Scalar)
STEP = ft.SE2.from_xytheta([1, 0, 0])


def test_ids_are_labels_of_64_bits():
    ids = [2**64 - 1, 0, 2**53 + 1, 2**53, 7]
    graph = ft.Graph()
    graph.set(s[ids], np.arange(5))
    assert graph[s[ids]].tolist() == [0, 1, 2, 3, 4]
    assert graph[s[2**53 + 1]] == 2
    assert graph.keys(s).ids.tolist() == sorted(ids)
    assert s[2:5].ids.tolist() == [2, 3, 4]
    assert s[2**64 - 2 : 2**64].ids.tolist() == [2**64 - 2, 2**64 - 1]
    assert ft.Variables("s", ft.Scalar)[7] in graph
    assert s[8] not in graph
    assert repr(s[[0, 1, 2, 9]]) == "s[0..2, 9]"


@pytest.mark.parametrize(
    "ids",
    [
        -1,
        [3, -1],
        2**64,
        1.5,
        [1.0],
        "a",
        True,
        np.array([True]),
        slice(2, None),
        slice(0, -1),
        slice(0, 2**62),
    ],
)
def test_what_is_no_id_is_refused(ids):
    with pytest.raises(ft.FactreeError):
        s[ids]


def test_factors_added_singly_give_the_bits_of_those_added_in_bulk():
    """With the graph copied, read and extended in bulk while some have yet to be stored."""
    rng = np.random.default_rng(0)
    ids = np.arange(1500)
    steps = rng.normal(0, 0.1, (1500, 3))
    sigmas = np.where(ids < 700, 1.0, 2.0)
    bulk = ft.Graph()
    singly = ft.Graph()
    for graph in (bulk, singly):
        graph.set(x[0:1501], STEP)
        graph.fix(x[0])

    def factors(k):
        noise = ft.Noise.sigma(sigmas[k, None])
        measured = ft.SE2.from_xytheta(steps[k])
        return ft.between(x[ids[k]], x[ids[k] + 1], measured, noise=noise, loss=ft.Huber(2.0))

    everything = bulk.add(factors(slice(None)))
    for k in range(1400):
        last = singly.add(factors(k))
        if k % 600 == 10:
            assert singly.keys_of(last) == (x[k], x[k + 1])
        if k == 900:
            singly = copy.deepcopy(singly)
    singly.add(factors(slice(1400, None)))
    ours, theirs = (ft.solve(graph, initialize=False, max_iterations=0) for graph in (singly, bulk))
    assert ours.cost == theirs.cost
    assert np.array_equal(ours.residuals(singly.factors[0]), theirs.residuals(everything))


def test_single_calls_between_bulk_ones_and_copies_keep_every_number():
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    values = {}
    measured = []
    for step in range(3000):
        label = int(rng.integers(1500))
        values[label] = rng.normal(size=2).tolist()
        measured.append([1.0, 2.0] if step < 2000 else values[label])
        if step % 1700 == 1699:
            earlier = graph
            graph = copy.deepcopy(graph)
            earlier.set(p[label], [9.0, 9.0])
            graph.set(p[[label]], [values[label]])
            graph.add(ft.prior(p[[label]], [measured[-1]], noise=UNIT))
        else:
            graph.set(p[label], values[label])
            assert graph.add(ft.prior(p[label], measured[-1], noise=UNIT)).rows == step
    np.testing.assert_array_equal(graph[p[list(values)]], list(values.values()))
    (handle,) = graph.factors
    np.testing.assert_array_equal(*handle.measurements.values(), measured)


def test_random_edits_match_weighted_means():
    """Priors on scalars, added singly and in bulk, removed, replaced and fixed."""
    rng = np.random.default_rng(0)
    graph = ft.Graph()
    graph.set(s[0:6], 0.0)
    live = []
    fixed = set()
    for _ in range(120):
        action = rng.choice(["one", "many", "remove", "replace", "fix", "free"])
        ids = rng.integers(6, size=4 if action == "many" else 1)
        means = rng.normal(size=len(ids))
        sigmas = rng.choice([0.5, 2.0], (len(ids), 1))
        factors = ft.prior(s[ids], means, noise=ft.Noise.sigma(sigmas))
        if action in ("one", "many"):
            live += zip(graph.add(factors), ids, means, sigmas[:, 0], strict=True)
        elif action in ("fix", "free"):
            getattr(graph, action)(s[ids])
            (fixed.add if action == "fix" else fixed.discard)(ids[0])
        elif live:
            handle, *_ = live.pop(rng.integers(len(live)))
            if action == "remove":
                graph.remove(handle)
            else:
                graph.replace(handle, factors)
                live.append((handle, ids[0], means[0], sigmas[0, 0]))
        solution = ft.solve(graph)
        sums = np.zeros((6, 2))
        for _, label, mean, sigma in live:
            sums[label] += (label not in fixed) * np.array([mean, 1]) / sigma**2
        expected = sums[:, 0] / np.maximum(sums[:, 1], 1e-300)
        np.testing.assert_allclose(solution[s[0:6]], expected, atol=1e-12)
        assert graph.factor_count == len(live)
        for handle, label, mean, _ in live[-2:]:
            assert solution.residuals(handle) == pytest.approx([expected[label] - mean])
            assert graph.keys_of(handle) == (s[int(label)],)


def test_a_solution_outlives_changes_to_its_graph_and_inputs():
    graph = ft.Graph()
    means = np.array([1.0, 3.0])
    factors = ft.prior(s[[0, 0]], means, noise=ft.Noise.sigma(2.0))
    means[:] = np.nan
    handle = graph.add(factors)
    solution = ft.solve(graph)
    graph.replace(handle, ft.prior(s[[0, 0]], [5.0, 5.0], noise=UNIT))
    graph.remove(handle[0])
    late = graph.add(ft.prior(s[1], 0.0, noise=UNIT))
    assert solution.residuals(handle).tolist() == [[1], [-1]]
    assert solution.residuals(handle, whitened=True).tolist() == [[0.5], [-0.5]]
    assert solution.costs(handle).sum() == solution.cost == 0.25
    assert solution.covariance(s[0]).item() == pytest.approx(2)
    with pytest.raises(ft.HandleError):
        solution.residuals(late)
    with pytest.raises(ft.UnknownVariableError, match=r"s\[1\]"):
        solution[s[1]]


def test_each_way_of_giving_noise_weighs_alike():
    rng = np.random.default_rng(1)
    roots = rng.normal(size=(4, 2, 2))
    errors = rng.normal(size=(4, 2))
    information = roots.swapaxes(-1, -2) @ roots
    sigmas = rng.uniform(1, 2, (4, 2))
    singular = np.array([[1.0, 2], [2, 4 - 1e-7]])
    for noise, weights in [
        (ft.Noise.information(information), information),
        (ft.Noise.covariance(np.linalg.inv(information)), information),
        (ft.Noise.sqrt_information(roots), information),
        (ft.Noise.covariance(np.diag([4.0, 9.0])), np.diag([1 / 4, 1 / 9])),
        (ft.Noise.information(singular), singular),
        (ft.Noise.sigma(sigmas), np.eye(2) / sigmas[:, None] ** 2),
        (ft.Noise.sigma(sigmas[:, :1]), np.eye(2) / sigmas[:, :1, None] ** 2),
    ]:
        graph = ft.Graph()
        graph.set(p[0], [0, 0])
        graph.fix(p[0])
        handle = graph.add(ft.prior(p[0], errors, noise=noise))
        expected = np.einsum("...i,...ij,...j", errors, weights, errors) / 2
        np.testing.assert_allclose(ft.solve(graph).costs(handle), expected, atol=1e-6)


BAD_CALLS = [
    (
        lambda g: g.set(x[5:7], ft.SE2.from_xytheta([[0, 0, 0], [0, np.nan, 0]])),
        ft.InvalidValueError,
        r"x\[6\]",
    ),
    (lambda g: g.set(x[5:7], ft.SE2.identity(3)), ft.ShapeError, r"x\[5\.\.6\]"),
    (lambda g: g.set(x[5], ft.SE3.identity()), ft.VariableTypeError, "must be SE2, not SE3"),
    (lambda g: g.set(p[5], [1, 2, 3]), ft.ShapeError, "value of p"),
    (lambda g: g.set(x[5:8], np.eye(3)), ft.VariableTypeError, "from_matrix"),
    (
        lambda g: g.set(ft.Variables("q", ft.SE3)[0], np.ones(7)),
        ft.VariableTypeError,
        "from_xyz_xyzw",
    ),
    (
        lambda g: g.set(ft.Variables("q", ft.SO3)[0], ft.SO3([1, 1, 1, 1])),
        ft.InvalidValueError,
        "quaternion",
    ),
    (lambda g: g.set(ft.Variables("x", ft.Vec2)[9], [0, 0]), ft.VariableTypeError, "x is SE2"),
    (lambda g: g.set(x, STEP), ft.VariableTypeError, r"x\[ids\]"),
    (lambda g: g.fix(x[9], components=[3]), ft.InvalidValueError, "0 to 2"),
    (
        lambda g: g.add(ft.between(x[8], p[0], STEP, noise=UNIT)),
        ft.VariableTypeError,
        r"`b` of between must be SE2, but p\[0\]",
    ),
    (lambda g: g.add(ft.between(x[8], x[9], STEP)), ft.NoiseError, "needs noise="),
    (lambda g: g.add(ft.between(x[8], x[9], noise=UNIT)), ft.VariableTypeError, "measured"),
    (
        lambda g: g.add(ft.between(x[0:2], x[1:4], STEP, noise=UNIT)),
        ft.ShapeError,
        "`b` of between",
    ),
    (
        lambda g: g.add(ft.prior(s[0:3], np.ones((3, 1)), noise=UNIT)),
        ft.ShapeError,
        "`measured` of prior",
    ),
    (
        lambda g: g.add(ft.prior(p[0:5], [0, 0], noise=ft.Noise.sigma(np.ones(5)))),
        ft.ShapeError,
        r"\(n, 1\)",
    ),
    (
        lambda g: g.add(ft.prior(p[4:6], [[0, 0], [0, np.inf]], noise=UNIT)),
        ft.InvalidValueError,
        r"prior.*index 1 \(on p\[5\]\)",
    ),
    (lambda g: g.add(ft.position(x[8], [1, 2, 3], noise=UNIT)), ft.VariableTypeError, "dimensions"),
    (
        lambda g: g.add(ft.factor(lambda a, b: a - b)(s[0], 1.0, noise=UNIT)),
        ft.VariableTypeError,
        "Annotate",
    ),
    (
        lambda g: g.add(ft.prior(ft.Variables("x", ft.Scalar)[9], 0.0, noise=UNIT)),
        ft.VariableTypeError,
        "x is SE2",
    ),
    (
        lambda g: g.remove(ft.Graph().add(ft.between(x[0], x[1], STEP, noise=UNIT))),
        ft.HandleError,
        "another graph",
    ),
    (
        lambda g: g.replace(g.factors[0], ft.prior(x[9], STEP, noise=UNIT)),
        ft.VariableTypeError,
        "differ",
    ),
    (lambda g: g[x[9]], ft.UnknownVariableError, r"x\[9\]"),
    (lambda _: ft.Noise.sigma([1, 0]), ft.NoiseError, "index 1"),
    (lambda _: ft.Noise.sigma(np.nan), ft.InvalidValueError, "NaN"),
    (
        lambda _: ft.Noise.covariance([np.eye(2), [[1, 2], [2, 1]]]),
        ft.NoiseError,
        "index 1 is not positive definite",
    ),
    (lambda _: ft.Noise.covariance([[1, 0.5], [0, 1]]), ft.NoiseError, "symmetric"),
    (lambda _: ft.Noise.information(np.diag([1e8, -1])), ft.NoiseError, "indefinite"),
    (lambda _: ft.Noise.information([1, 2]), ft.ShapeError, "m, m"),
    (lambda _: ft.Huber(0), ft.InvalidValueError, "positive"),
]


@pytest.mark.parametrize(("call", "error", "words"), BAD_CALLS)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, error, words):
    graph = ft.Graph()
    graph.set(x[0:2], ft.SE2.identity())
    graph.fix(x[0])
    graph.add(ft.between(x[0], x[1], STEP, noise=UNIT))
    with pytest.raises(error, match=words):
        call(graph)
    assert (graph.variable_count, graph.factor_count, list(graph.variables)) == (2, 1, ["x"])
    assert ft.solve(graph)[x[1]].x == pytest.approx(1)


@pytest.mark.parametrize("collect", [set, iter, np.array])
def test_components_to_fix_may_be_any_iterable(collect):
    graph = ft.Graph()
    v = ft.Variables("v", ft.Vec3)[0]
    graph.set(v, np.zeros(3))
    graph.fix(v, collect([0, 2]))
    graph.add(ft.prior(v, np.ones(3), noise=ft.Noise.sigma(1.0)))
    np.testing.assert_allclose(ft.solve(graph)[v], [0, 1, 0])


def test_removing_twice_is_an_error_and_copies_are_independent():
    graph = ft.Graph()
    handle = graph.add(ft.prior(s[0:3], [1, 2, 3], noise=UNIT))
    twin = copy.deepcopy(graph)
    graph.remove(handle[1])
    with pytest.raises(ft.HandleError, match="already"):
        graph.remove(handle)
    twin.add(ft.prior(s[0], 3.0, noise=UNIT))
    assert graph.factor_count == 2
    assert ft.solve(twin)[s[0:3]].tolist() == pytest.approx([2, 2, 3])


def test_empty_batches_and_an_empty_graph():
    graph = ft.Graph()
    assert ft.solve(graph).cost == 0
    empty = graph.add(ft.prior(p[[]], np.empty((0, 2)), noise=UNIT))
    graph.add(ft.prior(p[0], [1, 2], noise=UNIT))
    graph.remove(empty)
    solution = ft.solve(graph)
    assert solution.residuals(empty).shape == (0, 2)
    assert solution[p[0]].tolist() == [1, 2]
