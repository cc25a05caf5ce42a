"""Gradients through a solve, against finite differences of whole solves."""

import numpy as np
import pytest

import factree as ft

COUNT = 5
A = np.array([0, 1, 2, 3, 0, 1, 4])
B = np.array([1, 2, 3, 4, 2, 4, 0])
# Long steps may cross a kink, and short ones show the solves' own error. One of these must agree.
STEPS = (3e-3, 1e-3, 1e-2, 3e-4, 3e-5)
SOLVES_ERROR = 1e-7  # in a difference: a solve ends about 1e-9 from the minimum
slow = pytest.mark.slow


def is_manifold(value):
    return isinstance(value, ft.Manifold)


def moved(value, step):
    return value.retract(step) if is_manifold(value) else value + step


def offset(origin, value):
    return origin.local(value) if is_manifold(origin) else value - origin


def solved(graph):
    return ft.solve(graph, tolerance=0.0, initialize=False)


def difference(function, step):
    """Of fourth order, at zero."""
    near, far = (function(k * step) - function(-k * step) for k in (1, 2))
    return (8 * near - far) / (12 * step)


def check(build, parameters, keys, slopes, derivatives, rng):
    """`derivatives` takes the gradient and what `build` returns after the graph."""
    graph, *handles = build(**parameters)
    solution = solved(graph)
    found = derivatives(solution.gradient({keys: slopes}), *handles)
    for name, derivative in found.items():
        direction = rng.normal(size=np.shape(derivative))
        direction = np.triu(direction) if name == "root" and direction.ndim == 3 else direction

        def loss(size, name=name, direction=direction):
            changed = parameters | {name: moved(parameters[name], size * direction)}
            return np.sum(slopes * offset(solution[keys], solved(build(**changed)[0])[keys]))

        scale = np.linalg.norm(derivative)
        assert scale > 1e-6, name
        errors = (np.sum(derivative * direction) - difference(loss, step) for step in STEPS)
        assert any(abs(error) < max(1e-6 * scale, SOLVES_ERROR) for error in errors), name


def random_values(kind, rng, count, size=1.0):
    if isinstance(kind, type):
        return kind.exp(size * rng.normal(size=(count, kind.dim)))
    shape = () if kind is ft.Scalar else getattr(kind, "shape", (kind.dim,))
    return size * rng.normal(size=(count, *shape))


def tangent_like(values, rng):
    return rng.normal(size=np.shape(offset(values, values)))


def noisy_loop(kind, rng, a=A, b=B):
    truth = random_values(kind, rng, COUNT)
    exact = truth[a].inverse() @ truth[b] if is_manifold(truth) else truth[b] - truth[a]
    return truth, moved(exact, 0.2 * tangent_like(exact, rng))


@pytest.mark.parametrize(
    ("kind", "loss", "is_full", "held"),
    [
        (ft.Scalar, ft.Cauchy, False, None),
        (ft.Vec2, ft.GemanMcClure, True, [1]),
        (ft.Mat(2, 2), ft.Tukey, False, None),
        (ft.SO2, ft.Cauchy, False, None),
        (ft.SE2, ft.Cauchy, True, None),
        (ft.SE2, ft.Cauchy, True, [0]),
        (ft.SO3, ft.Cauchy, False, None),
        pytest.param(ft.SE3, ft.Cauchy, True, None, marks=slow),
        pytest.param(ft.SE3, ft.Huber, False, [2, 3, 4], marks=slow),
        pytest.param(ft.Sim3, ft.Cauchy, False, None, marks=slow),
    ],
)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=slow) for seed in (2, 3))])
def test_every_derivative_of_a_graph_with_large_residuals(kind, loss, is_full, held, seed):
    rng = np.random.default_rng(seed)
    x = ft.Variables(f"x{getattr(kind, '__name__', kind.dim)}", kind)
    a = np.append(np.arange(COUNT), rng.integers(COUNT, size=2))  # a ring and two chords
    b = (a + np.append(np.ones(COUNT, int), rng.integers(2, COUNT, 2))) % COUNT
    truth, measured = noisy_loop(kind, rng, a, b)
    root = rng.uniform(1, 2, (len(A), kind.dim))
    if is_full:
        root = root[..., None] * np.triu(np.eye(kind.dim) + 0.2)

    def build(measured, root, scale, anchor, partly):
        graph = ft.Graph()
        graph.set(x[:COUNT], truth)
        graph.set(x[0], anchor)
        graph.fix(x[0])
        if held:
            graph.set(x[3], partly)
            graph.fix(x[3], held)
        noise = ft.Noise.sqrt_information(root) if is_full else ft.Noise.sigma(1 / root)
        return graph, graph.add(ft.between(x[a], x[b], measured, noise=noise, loss=loss(scale)))

    def derivatives(gradient, edges):
        return {
            "measured": gradient.data(edges, "measured"),
            "root": gradient.sqrt_information(edges),
            "scale": gradient.loss_scale(edges),
            "anchor": gradient.fixed(x[0]),
        } | ({"partly": gradient.fixed(x[3])} if held else {})

    scale = np.full(len(A), {ft.Huber: 0.2, ft.Tukey: 3.0}.get(loss, 0.7))
    parameters = dict(measured=measured, root=root, scale=scale, anchor=truth[0], partly=truth[3])  # noqa: C408
    parameters["partly"] = solved(build(**parameters)[0])[x[3]]
    check(build, parameters, x[:COUNT], tangent_like(truth, rng), derivatives, rng)


@pytest.mark.parametrize(
    "middle",
    [
        ft.Unit3([0.0, 0.6, 0.8]),
        ft.Plane.from_coefficients([1.0, -2.0, 0.5, 3.0]),
        ft.SimpleRadialCamera([500.0, 320.0, 240.0, 0.1]),
    ],
    ids=lambda middle: type(middle).__name__,
)
def test_manifolds_that_are_no_groups(middle):
    rng = np.random.default_rng(7)
    kind = type(middle)
    v = ft.Variables(kind.__name__, kind)

    def build(measured, root):
        graph = ft.Graph()
        graph.set(v[0], middle)
        noise = ft.Noise.sigma(1 / root)
        return graph, graph.add(ft.prior(v[[0] * 4], measured, noise=noise, loss=ft.Cauchy(2.0)))

    def derivatives(gradient, priors):
        return {
            "measured": gradient.data(priors, "measured"),
            "root": gradient.sqrt_information(priors),
        }

    parameters = {
        "measured": middle.retract(0.3 * rng.normal(size=(4, kind.dim))),
        "root": rng.uniform(1, 2, (4, kind.dim)),
    }
    check(build, parameters, v[0], rng.normal(size=kind.dim), derivatives, rng)


@ft.factor
def aligned(direction: ft.Unit3, turn: ft.Mat(2, 3), target: ft.Vec2):
    return turn @ ft.Vec3.wrap(direction.components) - target


def test_a_direction_and_a_matrix_of_data():
    rng = np.random.default_rng(2)
    d = ft.Variables("d", ft.Unit3)

    def build(turn):
        graph = ft.Graph()
        graph.set(d[0], ft.Unit3([0.0, 0.6, 0.8]))
        return graph, graph.add(aligned(d[0], turn, [0.3, 2.0], noise=ft.Noise.sigma(1.0)))

    def derivatives(gradient, handle):
        return {"turn": gradient.data(handle, "turn")}

    turn = np.eye(2, 3) + 0.3 * rng.normal(size=(4, 2, 3))
    check(build, {"turn": turn}, d[0], rng.normal(size=2), derivatives, rng)


@ft.factor
def terrain(point: ft.Vec2, heights: ft.Grid, gain: ft.Grid, height: ft.Scalar):
    return gain(point[0]) * heights(point) - height


def test_the_values_of_grids():
    rng = np.random.default_rng(4)
    q = ft.Variables("q", ft.Vec2)
    places = np.array([[10.7, -2.2], [11.2, -1.3], [10.2, -2.8]])

    def build(heights, gain, height):
        graph = ft.Graph()
        graph.set(q[:3], places)
        graph.add(ft.prior(q[:3], places, noise=ft.Noise.sigma(0.1)))
        grids = ft.Grid(heights, [10, -3], 0.5), ft.Grid(gain, 9.0, 1.0, order=1)
        return graph, graph.add(terrain(q[:3], *grids, height, noise=ft.Noise.sigma(1.0)))

    parameters = {"heights": rng.normal(size=(4, 5)), "gain": rng.uniform(1, 2, 4)}
    parameters["height"] = rng.normal(size=3)

    def derivatives(gradient, handle):
        return {name: gradient.data(handle, name) for name in parameters}

    check(build, parameters, q[:3], rng.normal(size=(3, 2)), derivatives, rng)


@ft.factor
def bent(value: ft.Vec(18), target: ft.Vec(18)):
    return value + 0.3 * np.sin(np.roll(value, 1)) - target


def test_a_factor_too_wide_to_unroll():
    rng = np.random.default_rng(5)
    w = ft.Variables("w", ft.Vec(18))

    def build(target):
        graph = ft.Graph()
        graph.set(w[0], np.zeros(18))
        factors = bent(w[0], target, noise=ft.Noise.sigma(1.0))
        assert factors.form.is_wide
        graph.add(ft.prior(w[0], np.zeros(18), noise=ft.Noise.sigma(1.0)))
        return graph, graph.add(factors)

    def derivatives(gradient, handle):
        return {"target": gradient.data(handle, "target")}

    check(build, {"target": rng.normal(size=18)}, w[0], rng.normal(size=18), derivatives, rng)


@ft.factor
def drive(a: ft.SE2, control: ft.Vec2, b: ft.SE2, slip: ft.Scalar):
    return (a @ ft.SE2.exp([control[0], slip, control[1]])).local(b)


@ft.factor
def outside(pose: ft.SE2, centre: ft.Vec2, radius: ft.Scalar):
    return np.sum((pose.translation - centre) ** 2) - radius**2


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=slow)])
def test_active_constraints_and_bounds(count):
    rng = np.random.default_rng(6)
    pose = ft.Variables("pose", ft.SE2)
    u = ft.Variables("u", ft.Vec2)
    k = np.arange(count)

    def build(slip, centre, goal, root, start):
        graph = ft.Graph()
        graph.set(pose[: count + 1], np.outer(np.arange(count + 1), [1.0, 0, 0]))
        graph.set(pose[0], start)
        graph.fix(pose[0])
        graph.set(u[k], [1.0, 0.0])
        graph.bound(u[1], upper=[0.7, np.inf])
        return (
            graph,
            graph.add(drive(pose[k], u[k], pose[k + 1], slip, constraint="==")),
            graph.add(outside(pose[k + 1], centre, 0.8, constraint=">=")),
            graph.add(ft.prior(pose[count], goal, noise=ft.Noise.sigma(0.3))),
            graph.add(ft.prior(u[k], [1.0, 0.0], noise=ft.Noise.sigma(1 / root))),
        )

    def derivatives(gradient, dynamics, obstacle, arrival, effort):
        return {
            "slip": gradient.data(dynamics, "slip"),
            "centre": gradient.data(obstacle, "centre").sum(axis=0),
            "goal": gradient.data(arrival, "measured"),
            "root": gradient.sqrt_information(effort),
            "start": gradient.fixed(pose[0]),
        }

    parameters = {
        "slip": np.zeros(count),
        "centre": np.array([3.0, -0.4]),
        "goal": ft.SE2([count, 0.2, 0.1]),
        "root": np.full((count, 2), 2.0),
        "start": ft.SE2([0.0, 0.0, 0.05]),
    }
    graph, _, obstacle, *_ = build(**parameters)
    solution = solved(graph)
    assert 0 < np.count_nonzero(solution.multipliers(obstacle)) < count
    assert solution[u[1]][0] == 0.7
    check(build, parameters, pose[1:6], rng.normal(size=(5, 3)), derivatives, rng)


def test_a_loss_that_constraints_decide_alone():
    graph = ft.Graph()
    graph.set(s[0], 1.0)
    measured = graph.add(ft.prior(s[0], 1.0, noise=UNIT))
    root = graph.add(squared(s[0], 4.0, constraint="=="))
    gradient = ft.solve(graph).gradient({s[0]: 1.0})
    assert gradient.data(root, "target") == pytest.approx(0.25, rel=1e-8)
    assert gradient.data(measured, "measured") == pytest.approx(0, abs=1e-9)
    with pytest.raises(ft.InvalidValueError, match="no noise"):
        gradient.sqrt_information(root)


p = ft.Variables("p", ft.SE2)
s = ft.Variables("s", ft.Scalar)
UNIT = ft.Noise.sigma(1.0)


def planar_loop(unit=1.0, origin=0.0, *, is_anchored=True):
    truth, measured = noisy_loop(ft.SE2, np.random.default_rng(3))
    units = np.array([unit, unit, 1.0])
    graph = ft.Graph()
    graph.set(p[:COUNT], truth.params * units + [origin, -origin, 0])
    if is_anchored:
        graph.fix(p[0])
    noise = ft.Noise.sigma(0.1 * units)
    return graph, graph.add(ft.between(p[A], p[B], measured.params * units, noise=noise))


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0.0), (1e5, 0.0), (1.0, 5e6)])
def test_units_origins_and_the_tolerance_do_not_matter(unit, origin):
    slopes = np.array([1.0, -2.0, 0.5])
    units = np.array([unit, unit, 1.0])
    graph, edges = planar_loop()
    expected = solved(graph).gradient({p[3]: slopes}).data(edges, "measured")
    graph, edges = planar_loop(unit, origin)
    found = ft.solve(graph, tolerance=1e-4).gradient({p[3]: slopes / units}).data(edges, "measured")
    np.testing.assert_allclose(found * units, expected, atol=1e-6)


def test_a_gauge_is_fine_only_if_the_loss_ignores_it():
    graph, edges = planar_loop(is_anchored=False)
    solution = ft.solve(graph)
    heading = {p[[3, 1]]: [[0, 0, 1], [0, 0, -1]]}
    anchored, same_edges = planar_loop()
    expected = ft.solve(anchored).gradient(heading).data(same_edges, "measured")
    found = solution.gradient(heading).data(edges, "measured")
    np.testing.assert_allclose(found, expected, atol=1e-7)
    with pytest.raises(ft.UnderconstrainedError, match=r"p\[3\] that the factors leave free"):
        solution.gradient({p[3]: [0, 0, 1]})


def test_a_free_piece_does_not_disturb_another():
    graph, edges = planar_loop(is_anchored=False)
    priors = graph.add(ft.prior(s[[0, 0]], [1.0, 3.0], noise=ft.Noise.sigma([[1.0], [0.5]])))
    gradient = ft.solve(graph).gradient({s[0]: 1.0})
    np.testing.assert_allclose(gradient.data(priors, "measured"), [0.2, 0.8])
    assert gradient.data(priors[1], "measured") == pytest.approx(0.8)
    assert not gradient.data(edges, "measured").any()


def test_a_costly_piece_does_not_blur_the_gradient_of_another():
    graph, edges = planar_loop()
    expected = solved(graph).gradient({p[3]: [1, 1, 1]}).data(edges, "measured")
    graph.add(ft.prior(s[[0, 0]], [-1e7, 1e7], noise=UNIT))
    gradient = ft.solve(graph, tolerance=1e-3).gradient({p[3]: [1, 1, 1], s[0]: 1.0})
    np.testing.assert_allclose(gradient.data(edges, "measured"), expected, atol=1e-7)


def test_only_the_pieces_of_the_loss_need_a_gradient():
    graph, edges = planar_loop()
    graph.set(s[[0, 1]], [0.0, 2.0])
    priors = graph.add(ft.prior(s[[0, 1, 1]], [0.0, 1.0, 3.0], noise=UNIT))
    graph.add(squared(s[0], 4.0, noise=UNIT))  # which leaves s[0] at a maximum
    solution = ft.solve(graph, max_iterations=1)
    gradient = solution.gradient({s[[0, 1]]: [0.0, 1.0]})
    np.testing.assert_allclose(gradient.data(priors, "measured"), [0, 0.5, 0.5])
    assert not gradient.sqrt_information(edges).any()
    with pytest.raises(ft.NumericalError, match=r"converged solution at p\[1\]"):
        solution.gradient({s[1]: 1.0, p[1]: [1, 0, 0]})


def test_a_rejected_factor_has_no_influence():
    graph = ft.Graph()
    priors = graph.add(ft.prior(s[[0] * 5], [0.1, -0.1, 0.2, 0.0, 90.0], noise=UNIT))
    gradient = ft.solve(graph, robust=True, trusted=priors[:2]).gradient({s[0]: 1.0})
    np.testing.assert_allclose(gradient.data(priors, "measured"), [0.25] * 4 + [0])


def test_a_graph_whose_variables_are_all_fixed():
    graph = ft.Graph()
    graph.set(s[0], 2.0)
    graph.fix(s[0])
    prior = graph.add(ft.prior(s[0], 1.0, noise=UNIT))
    gradient = ft.solve(graph).gradient({s[0]: 3.0})
    assert gradient.fixed(s[0]) == 3
    assert gradient.data(prior, "measured") == 0


@ft.factor
def squared(value: ft.Scalar, target: ft.Scalar):
    return value * value - target


@ft.factor(traced=False)
def untraced(value: ft.Scalar, target: ft.Scalar):
    return value - target


def test_a_maximum_and_an_unfinished_solve_are_refused():
    graph = ft.Graph()
    graph.set(s[0], 0.0)
    graph.add(squared(s[0], 4.0, noise=UNIT))
    graph.add(ft.prior(s[0], 0.0, noise=UNIT))
    with pytest.raises(ft.NumericalError, match=r"no strict minimum.*s\[0\]"):
        solved(graph).gradient({s[0]: 1.0})
    with pytest.raises(ft.NumericalError, match="converged"):
        ft.solve(planar_loop()[0], max_iterations=1).gradient({p[1]: [1, 0, 0]})


def test_what_has_no_second_derivatives_is_refused_by_name():
    hypotheses = [ft.prior(s[0], mean, noise=UNIT) for mean in (0.0, 5.0)]
    for factors, words in [
        (ft.linear_factor({s[0]: 1.0}, 1.0, noise=UNIT), "linear factor 0 .* not traced"),
        (ft.max_mixture(*hypotheses), "a mixture"),
        (untraced(s[0], 4.0, noise=UNIT), "untraced factor 0 .* not traced"),
    ]:
        graph = ft.Graph()
        graph.set(s[0], 0.0)
        graph.add(factors)
        with pytest.raises(ft.VariableTypeError, match=words):
            ft.solve(graph).gradient({s[0]: 1.0})


def test_bad_requests():
    graph, edges = planar_loop()
    graph.set(s[0], 1.0)
    solution = ft.solve(graph)
    gradient = solution.gradient({p[1]: [1, 0, 0]})
    for error, words, call in [
        (ft.ShapeError, r"\(2, 3\)", lambda: solution.gradient({p[1:3]: [1, 0, 0]})),
        (ft.InvalidValueError, "NaN", lambda: solution.gradient({p[1]: [np.nan, 0, 0]})),
        (ft.VariableTypeError, "dict", lambda: solution.gradient([1, 0, 0])),
        (ft.UnderconstrainedError, "no factor", lambda: solution.gradient({s[0]: 1.0})),
        (ft.InvalidValueError, "it has measured", lambda: gradient.data(edges, "a")),
        (ft.InvalidValueError, "no robust loss", lambda: gradient.loss_scale(edges)),
        (ft.InvalidValueError, "not fixed", lambda: gradient.fixed(p[1])),
        (ft.HandleError, "not all", lambda: gradient.sqrt_information(planar_loop()[1])),
    ]:
        with pytest.raises(error, match=words):
            call()
