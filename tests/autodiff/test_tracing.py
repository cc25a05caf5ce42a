"""Users' own factors and types."""

import decimal
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import factree as ft
from factree.autodiff import bulk
from tests.support.oracles import UNIT, assert_derivatives_match

s, v = ft.Variables("s", ft.Scalar), ft.Variables("v", ft.Vec3)
MATRIX = np.arange(6.0).reshape(2, 3)


def _in_place(x):
    total = x * 2
    total += x[::-1]
    total[0] = x[1] ** 2
    return total


FUNCTIONS = {
    "operators": lambda x: [
        x[0] / x[1] - 3 / x[2],
        -(x[0] ** 3),
        x[1] ** -2,
        x[1] ** 1.5,
        2 ** x[0],
        x[0] ** x[1],
    ],
    "sums of conditions": lambda x: (
        ((x > 0.1).astype(float) + (x > 0.4).astype(int)) * x,
        (1 * ((x[0] > 0) * (x[1] > 0)) + (x[2] > 0) + True) * x[0],
        np.array([x[0] > 0], dtype=float) + np.array([x[1] > 0], dtype=float),
        np.array([x[0] > 0, 2.0]) + np.array([x[1] > 0, x[0]]),
        np.where(x > 0.4, x > 0.1, x < 0.2) * x,
        np.diff(1 * (x > 0.4)),
        ((x > 0.1) + 1 + (x > 0.4)) * x,
        np.add(x > 0.1, x > 0.4, dtype=float) * x,
        (np.sum(x > 0.1), (x > 0.4).mean(), sum(x > 0.1), np.count_nonzero(x > 0.1)),
        (np.sum([x[0] > 0, x[1] > 0]), np.array([x[0] > 0, x[1] > 0]).sum()),
        np.cumsum(x > 0.1) * x,
    ),
    "trigonometry": lambda x: (
        np.sin(x),
        np.cos(-x),
        np.tan(x),
        np.arcsin(x),
        np.arccos(x),
        np.arctan(x),
    ),
    "exponentials": lambda x: (
        np.exp(x),
        np.expm1(x),
        np.log(x),
        np.log1p(x),
        np.log10(x),
        np.sqrt(x),
    ),
    "hyperbolic": lambda x: (
        np.sinh(x),
        np.cosh(x),
        np.tanh(x),
        np.hypot(x[0], x[1]),
        np.arctan2(x[0], -x[1]),
    ),
    "products": lambda x: (
        MATRIX @ x,
        x @ MATRIX.T,
        x @ x,
        np.dot(x, x),
        np.cross(x, [1, 2, 3]),
        np.outer(x, x)[0],
    ),
    "reductions": lambda x: (
        x.sum(),
        np.sum(x * x),
        np.mean(x),
        np.prod(x),
        np.linalg.norm(x),
        x.max(),
        np.cumsum(x),
    ),
    "building": lambda x: (
        np.concatenate([x[:2], [1.0]]),
        np.stack([x[0], x[2]]),
        np.sin(np.array([x[0], x[1]])),
        np.hstack([x, x[0]]),
    ),
    "branches": lambda x: (
        ft.where(x > 0.4, x * x, -x),
        np.where((x[0] < 0.5) & ~(x[1] == 0), x[0], x[1]),
        ft.where(x[0] > 0.9, x, np.ones(3)),
        np.maximum(x, 0.4),
        np.clip(x, 0.35, 0.6),
        abs(x - 0.4),
        np.sign(x - 0.4),
        (x[0] > 0) * x[1],
        x % 0.4,
        1 % x[0] + 1 // x[0] + round(x[2]),
    ),
    "scalar helpers": lambda x: (
        ft.sqrt(x[0]),
        ft.sin(x[1]),
        ft.atan2(x[0], 2.0),
        ft.exp(x),
        ft.wrap_angle(9 * x),
    ),
    "geometry": lambda x: (
        ft.SO3.from_rpy(x) @ x,
        ft.SO3.exp(x).to_matrix() @ x,
        ft.SE2.from_xytheta(x).inverse().log(),
        ft.SO3.exp(x).to_rpy(),
        ft.Unit3.from_vector(x).vector,
        ft.SO2.from_angle(x[0]) @ [1, 2],
    ),
    "rarer ufuncs": lambda x: (
        np.arcsinh(x - 0.5),
        np.arccosh(x + 1),
        np.arctanh(x),
        np.cbrt(x - 0.4),
        np.logaddexp(900 * x, 270.0),
        np.fmod(-x, 0.4),
        np.fmax(x, np.nan),
    ),
    "functions": lambda x: (
        np.sinc(x - 0.5),
        np.sinc(x[0]),
        np.polyval([1, 2, 3], x[0]),
        np.polyval(x, [2.0, 3.0]),
        np.sort(-x),
        np.median(x),
        np.select([x < 0.4, x < 0.6], [x, x * x], 1.0),
        np.nan_to_num(ft.where(x < 0.4, np.nan, x)),
        np.linspace(x[0], x[1], 4),
        np.zeros_like(x[0]) + np.ones_like(x) * x.std(),
        [np.linalg.norm(x - 0.4, order) for order in (1, 3, np.inf)],
        np.outer(x, x).sum(axis=(0, 1)),
        np.einsum("i,j->j", x, x),
        (8 * x).round(),
        np.divide(1, x, out=np.zeros_like(x), where=x > 0.4),
        np.any(x > 0.6) * x,
    ),
    "lists": lambda x: (
        np.maximum(np.array([x[0], x[1]]), 0.4),
        ft.where(np.asarray([x[0], x[1]], dtype=float) > 0.4, x[1:], 0),
        np.clip(np.array([x[0], 1]), 0.35, 0.6),
        np.sign([x[0], -x[1]]),
        np.max([x[0], x[2]]),
        np.linalg.inv(np.array([[2, x[0]], [x[1], 2]]))[0],
        np.linalg.solve(np.diag([x[0], 2]), [1, x[1]]),
        np.linalg.norm(np.array([x[0] - 0.3, x[1] - 0.5])),
        np.concatenate([[x[0]], [1, x[1]]]),
        np.vstack([x, x]).max(axis=0),
        np.block([[np.eye(3), x[:, None]]])[1],
        np.add.reduce(x),
    ),
    "in place": _in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_code_is_traced_and_differentiated(name):
    assert_derivatives_match(ft.factor(FUNCTIONS[name]), [np.array([0.3, 0.5, 0.7])], 1)


def evaluate(kind, *columns):
    graph = ft.Graph()
    graph.set(s[0 : len(columns[0])], columns[0])
    graph.fix(s[0 : len(columns[0])])
    handle = graph.add(kind(s[0 : len(columns[0])], *columns[1:], noise=UNIT))
    return ft.solve(graph).residuals(handle)


def test_vector_trigonometry_is_accurate_to_rounding():
    @ft.factor
    def functions(y: ft.Scalar, x: ft.Scalar):
        return np.sin(y), np.cos(y), np.arctan2(y, x)

    rng = np.random.default_rng(0)
    y, x = rng.normal(size=(2, 20_000)) * 10 ** rng.uniform(-8, 6, (2, 20_000))
    y[:9] = [0, 0, 0, 1, -1, -0.0, np.pi, np.pi / 2, 1]
    x[:9] = [0, 1, -1, 0, 0, -1, 1, 1, 1]
    expected = np.column_stack([np.sin(y), np.cos(y), np.arctan2(y, x)])
    np.testing.assert_allclose(evaluate(functions, y, x), expected, rtol=1e-15, atol=1e-22)


def test_the_vector_exponential_is_accurate_to_rounding():
    edges = [0, 1e-300, 709.78, 709.79, -708.4, -745.1, -745.2, 1e308, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.random.default_rng(0).uniform(-750, 712, 5000), edges])
    # NumPy's own can be off by as much, with AVX-512.
    expected = [float(decimal.Decimal(min(value, 1e3)).exp()) for value in x.tolist()]
    found = bulk.evaluate(lambda x: [np.exp(x)], [x])[:, 0]
    np.testing.assert_allclose(found, expected, rtol=2.3e-16, atol=5e-324)


def test_nan_on_the_branch_not_taken_does_not_leak():
    kind = ft.factor(lambda x: ft.where(x > 0, np.sqrt(x), x))
    with np.errstate(invalid="ignore"):
        assert_derivatives_match(kind, [-2.0], 1)


def test_any_number_of_variables_and_the_looped_form():
    @ft.factor
    def spread(weight: ft.Scalar, *points: ft.Vec3):
        centre = sum(points) / len(points)
        return [weight * np.sin(point - centre) for point in points]

    for count in (2, 12):
        points = list(np.random.default_rng(count).normal(size=(count, 3)))
        assert_derivatives_match(spread, [1.5, *points], count + 1)
    assert spread(s[0], *v[0:12], noise=UNIT).form.is_wide


def test_threads_share_many_wide_factors():
    @ft.factor
    def fit(state: ft.Vec(20), scale: ft.Scalar, target: ft.Vec(20)):
        return scale * state - target

    rng = np.random.default_rng(0)
    graph = ft.Graph()
    states = ft.Variables("state", ft.Vec(20))[0:2000]
    scales = rng.uniform(1, 2, 2000)
    targets = rng.normal(size=(2000, 20))
    graph.set(states, np.zeros(20))
    graph.add(factors := fit(states, scales, targets, noise=UNIT))
    assert factors.form.is_wide
    found = ft.solve(graph, threads=3, linear_solver="cholesky")[states]
    np.testing.assert_allclose(found, targets / scales[:, np.newaxis], atol=1e-9)


def test_one_function_serves_variables_and_data_in_any_place():
    @ft.factor
    def line(slope: ft.Scalar, x: ft.Scalar, y: ft.Scalar = 6.0):
        return slope * x - y

    for arguments, named, expected in [
        ((s[0], [1, 2, 3], [2, 4, 6]), {}, 2),
        ((1.5,), {"x": s[0]}, 4),
    ]:
        graph = ft.Graph()
        graph.set(s[0], 0.0)
        graph.add(line(*arguments, **named, noise=UNIT))
        assert ft.solve(graph)[s[0]] == pytest.approx(expected)


def test_functions_that_differ_only_in_a_captured_number_get_their_own_code():
    def shifted(amount):
        return ft.factor(lambda x: x - amount)

    assert [evaluate(shifted(k), [0.0]).item() for k in (1.0, 2.0)] == [-1, -2]


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, functools.lru_cache(0)])
def test_an_attribute_of_a_helper_function_is_read_anew(wrap):
    helper = wrap(lambda: helper.target)
    pull = ft.factor(lambda x: x - helper())
    for target in (1.0, 2.0, 3.0):
        helper.target = target
        assert evaluate(pull, [0.0]).item() == -target


@pytest.mark.parametrize("part", ["__code__", "__defaults__", "__kwdefaults__"])
def test_a_helper_that_is_reloaded_in_place_is_read_anew(part):
    def helper(first=1.0, *, second=1.0):
        return first * second

    def edited(first=2.0, *, second=2.0):
        return first + second

    pull = ft.factor(lambda x: x - helper())
    assert evaluate(pull, [0.0]).item() == -1
    setattr(helper, part, getattr(edited, part))
    assert evaluate(pull, [0.0]).item() == -2


class Positive(ft.Manifold):
    size = dim = 1

    def retract(self, delta):
        return Positive(self.params * np.exp(delta))


def test_a_type_defined_by_its_retraction():
    @ft.factor
    def root(value: Positive, target: ft.Scalar):
        return np.sqrt(value.params[0]) - target

    assert_derivatives_match(root, [Positive([3.0]), 1.0], 1)
    p = ft.Variables("p", Positive)
    graph = ft.Graph()
    graph.set(p[0:2], Positive([[100.0], [1e-3]]))
    graph.add(root(p[0:2], [0.01, 7.0], noise=UNIT))
    np.testing.assert_allclose(ft.solve(graph)[p[0:2]].params, [[1e-4], [49]])


def test_a_retraction_without_a_derivative_at_zero_is_named():
    class Careless(ft.Manifold):
        size = dim = 2

        def retract(self, delta):
            length = np.sqrt(delta @ delta)
            return Careless(self.params + np.sin(length) / length * delta)

    c = ft.Variables("c", Careless)
    graph = ft.Graph()
    graph.set(c[0], [1.0, 2.0])
    graph.add(ft.factor(lambda value: value.params)(c[0], noise=UNIT))
    with pytest.raises(ft.TraceError, match=r"Careless\.retract.*ft\.where"):
        ft.solve(graph)


def test_numpy_is_unchanged_for_other_threads_and_after_a_failed_trace():
    original = np.array
    seen = []

    def failing(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: np.array).result())
        return math.sin(x[0])

    with pytest.raises(ft.TraceError):
        ft.factor(failing)(v[0], noise=UNIT)
    assert seen[0] is original is np.array
    assert type(np) is type(math)


def _into_floats(x):
    result = np.zeros(1)
    result[0] = x[0]
    return result


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[0] if x[0] > 0 else x[1], r"ft\.where"),
        (lambda x: max(x[0], x[1]), r"ft\.where"),
        (lambda x: math.sin(x[0]), r"np\.sin"),
        (lambda x: MATRIX[int(x[0])], r"ft\.Grid"),
        (lambda x: float(x[0]), "traced=False"),
        (_into_floats, r"np\.array"),
        (lambda x: ft.SO3.exp(x), r"\.log\(\)"),
        (lambda x: None, "must return numbers"),
        (lambda x: [], "empty"),
        (lambda x: np.spacing(x), "spacing"),
        (lambda x: np.linalg.svd(np.outer(x, x)), r"np\.linalg\.svd.*cholesky"),
        (lambda x: x[np.argmax(x)], r"np\.argmax.*np\.max"),
        (lambda x: x[x.argmin()], r"np\.argmin.*np\.min"),
        (lambda x: MATRIX[np.floor(x[0])], r"ft\.Grid"),
        (lambda x: x[x > 0], r"ft\.where"),
        (lambda x: abs(x[0] + 1j * x[1]), "real"),
        (lambda x: np.unique(x), r"np\.unique.*ft\.where"),
        (lambda x: np.linspace(x[0], x[1], retstep=True), r"np\.linspace.*retstep"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, words):
    with pytest.raises(ft.TraceError, match=words):
        ft.factor(function)(v[0], noise=UNIT)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0) + (x > 1),
        lambda x: np.max(x > 0) + abs(x[0] > 1),
        lambda x: np.where(x > 2, x > 0, x < 0) + (x > 1),
        lambda x, array=np.array: array([x[0] > 0, x[1] > 0]).sum(),  # as if imported by name
        lambda x: np.diff(x > 0),
    ],
)
def test_arithmetic_on_conditions_that_depends_on_a_dtype_is_refused(function):
    @ft.factor
    def ambiguous(point: ft.Vec3):
        return function(point)

    with pytest.raises(ft.TraceError, match="conditions may mean"):
        ambiguous(ft.Variables("point", ft.Vec3)[0], noise=ft.Noise.sigma(1.0))
