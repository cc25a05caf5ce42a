"""A solve as a layer: on plain arrays, and in PyTorch and JAX where they are installed."""

import importlib
import sys

import numpy as np
import pytest

import factree as ft
from factree.core.problem import Problem
from factree.learning.layer import ArrayLayer

A = np.array([0, 1, 2, 0])
B = np.array([1, 2, 3, 3])


def loop(group=ft.SE2, *, is_full=False):
    """What makes a layer, and arguments for it of which the first is a batch of two."""
    rng = np.random.default_rng(0)
    x = ft.Variables(group.__name__, group)
    truth = group.exp(0.5 * rng.normal(size=(4, group.dim)))
    measured = (truth[A].inverse() @ truth[B]).retract(0.1 * rng.normal(size=(2, 4, group.dim)))
    roots = rng.uniform(1, 2, (4, group.dim))
    if is_full:
        roots = roots[..., None] * np.triu(np.eye(group.dim) + 0.2)
    noise = ft.Noise.sqrt_information(roots) if is_full else ft.Noise.sigma(1.0)
    graph = ft.Graph()
    graph.set(x[:4], truth)
    graph.fix(x[0])
    edges = graph.add(ft.between(x[A], x[B], group.identity(), noise=noise, loss=ft.Cauchy(1.0)))
    inputs = [(edges, "measured"), (edges, "sqrt_information"), (edges[1:], "loss_scale"), x[0]]
    return (graph, inputs, x[1:4]), [measured.params, roots, np.full(3, 2.0), truth[0].params]


def check_against_differences(layer, arrays, rng):
    output, states = layer.forward(*arrays)
    slopes = rng.normal(size=output.shape)
    for place, derivative in enumerate(layer.backward(states, slopes, *arrays)):
        step = 1e-5 * rng.normal(size=derivative.shape) * (arrays[place] != 0)
        after, before = (
            layer.forward(*arrays[:place], arrays[place] + sign * step, *arrays[place + 1 :])[0]
            for sign in (1, -1)
        )
        expected = np.sum(slopes * (after - before)) / 2
        assert np.sum(derivative * step) == pytest.approx(expected, rel=1e-6, abs=1e-14)


@pytest.mark.parametrize(("group", "is_full"), [(ft.SE2, True), (ft.SO3, False)])
def test_arrays_against_finite_differences(group, is_full):
    definition, arrays = loop(group, is_full=is_full)
    arrays[0] *= 1.2  # so that the quaternions are not of unit length
    layer = ArrayLayer(*definition, initialize=True)
    arrays = list(map(np.broadcast_to, arrays, layer.full_shapes([a.shape for a in arrays])))
    check_against_differences(layer, arrays, np.random.default_rng(1))


def test_the_output_is_the_solution_of_the_graph_with_those_numbers():
    (graph, inputs, output), (measured, roots, _, anchor) = loop()
    layer = ArrayLayer(graph, inputs, output, initialize=True)
    found, _ = layer.forward(measured[1], roots, [2.0, 3.0, 4.0], anchor + 0.1)
    x = output.family
    graph.set(x[0], anchor + 0.1)
    options = {"noise": ft.Noise.sigma(1 / roots), "loss": ft.Cauchy([1.0, 2.0, 3.0, 4.0])}
    graph.replace(inputs[0][0], ft.between(x[A], x[B], measured[1], **options))
    np.testing.assert_allclose(found, ft.solve(graph)[output].params, atol=1e-6)


@ft.factor
def sighting(pose: ft.SE2, point: ft.Vec2, seen: ft.Vec2):
    return pose.inverse() @ point - seen


@pytest.mark.parametrize("variables_at_once", [25, 4096])
def test_each_problem_of_a_batch_is_as_if_alone(monkeypatch, variables_at_once):
    """With large ids, removed factors, a partly fixed variable, and variables with no guess."""
    monkeypatch.setattr("factree.learning.layer._VARIABLES_AT_ONCE", variables_at_once)
    rng = np.random.default_rng(2)
    x = ft.Variables("x", ft.SE2)[2**62 - 7 * np.arange(4)]
    points = ft.Variables("point", ft.Vec2)[:2]
    graph = ft.Graph()
    graph.set(points, [[1.0, 2.0], [3.0, -1.0]])
    graph.fix(points[1], [0])
    graph.fix(x[0])
    steps = np.outer(B - A, [1.0, 0, 0])
    edges = graph.add(ft.between(x[A], x[B], steps, noise=ft.Noise.sigma(0.5)))
    seen = [[0.0, 2.0], [9.0, 9.0], [1.0, -1.0], [-2.0, 2.0]]
    sights = graph.add(
        sighting(x[[1, 1, 2, 3]], points[[0, 1, 1, 0]], seen, noise=ft.Noise.sigma(1))
    )
    graph.remove(sights[1])
    layer = ArrayLayer(graph, [x[0], (edges[::-1], "measured"), (sights[2], "seen")], points, True)
    arrays = [
        m + 0.1 * rng.normal(size=(2, 8, *np.shape(m))) for m in ([0, 0, 0], steps[::-1], seen[2])
    ]
    slopes = rng.normal(size=(2, 8, 2, 2))
    output, states = layer.forward(*arrays)
    together = [output, *layer.backward(states, slopes, *arrays)]
    for index in np.ndindex(2, 8):
        own = [array[index] for array in arrays]
        output, states = layer.forward(*own)
        alone = [output, *layer.backward(states, slopes[index], *own)]
        for found, expected in zip(together, alone, strict=True):
            np.testing.assert_allclose(found[index], expected, atol=1e-7)


@pytest.mark.slow
def test_no_problem_is_led_to_another_minimum_by_the_rest_of_its_batch():
    rng = np.random.default_rng(0)
    simulated, truth = ft.simulate_pose_graph(60, seed=1)
    a, b = Problem.of(simulated).batches[0].members()
    sigmas = np.where(rng.random((32, len(a), 1)) < 0.05, 1.1, 0.1)
    measured = (truth[a].inverse() @ truth[b]).retract(sigmas * rng.normal(size=(32, len(a), 3)))
    x = ft.Variables("x", ft.SE2)[:60]

    def build(own):
        graph = ft.Graph()
        graph.set(x, truth)
        graph.fix(x[0])
        options = {"noise": ft.Noise.sigma(0.1), "loss": ft.Cauchy(1.0)}
        return graph, graph.add(ft.between(x[a], x[b], own, **options))

    graph, edges = build(measured[0])
    layer = ArrayLayer(graph, [(edges, "measured")], x, initialize=True)
    layer.forward(measured.params[::-1])  # whose set-ups the next call uses
    for found, own in zip(layer.forward(measured.params)[0], measured, strict=True):
        expected = ft.solve(build(own)[0])[x].translation
        np.testing.assert_allclose(found[:, :2], expected, atol=1e-2)


@ft.factor
def outside(point: ft.Vec2, radius: ft.Scalar):
    return point @ point - radius**2


@pytest.mark.parametrize("relation", [">=", "==", None])
def test_constraints_and_bounds(relation):
    """The nearest point outside a circle is on it, unless the bound is in the way."""
    rng = np.random.default_rng(0)
    p = ft.Variables("p", ft.Vec2)[:3]
    targets = np.array([[0.3, 0.4], [1.5, -0.2], [0.1, 0.7]]) + 0.01 * rng.normal(size=(2, 3, 2))
    graph = ft.Graph()
    graph.set(p, [0.6, 0.6])
    graph.bound(p, upper=[np.inf, 0.9 if relation else 0.5])
    circles = [graph.add(outside(p, 5.0, constraint=relation))] if relation else []
    priors = graph.add(ft.prior(p, [0.0, 0.0], noise=ft.Noise.sigma(0.1)))
    inputs = [(priors, "measured"), *((handle, "radius") for handle in circles)]
    layer = ArrayLayer(graph, inputs, p, initialize=True)
    arrays = [targets, np.ones((2, 3))][: len(inputs)]
    expected = np.minimum(targets, [np.inf, 0.5])
    if relation:
        lengths = np.linalg.norm(targets, axis=-1, keepdims=True)
        expected = targets / (lengths if relation == "==" else np.minimum(lengths, 1))
        expected[:, 2] = np.sqrt(1 - 0.81), 0.9
        with pytest.raises(ft.InvalidValueError, match="no noise"):
            ArrayLayer(graph, [(circles[0], "sqrt_information")], p, initialize=True)
    np.testing.assert_allclose(layer.forward(*arrays)[0], expected, atol=1e-10)
    check_against_differences(layer, arrays, rng)


@ft.factor
def height(place: ft.Scalar, seen: ft.Scalar, profile: ft.Grid):
    return profile(place) - seen


def test_a_grid_as_input():
    rng = np.random.default_rng(0)
    s = ft.Variables("s", ft.Scalar)[:3]
    profiles = np.cumsum(rng.uniform(0.8, 1.2, (2, 9)), axis=1)

    def build(grid):
        graph = ft.Graph()
        graph.set(s, [2.0, 3.0, 4.0])
        first = graph.add(height(s, [3.3, 4.6, 6.2], grid, noise=ft.Noise.sigma(0.5)))
        graph.add(height(s[0], 3.8, grid, noise=ft.Noise.sigma(1.0), loss=ft.Cauchy(1.0)))
        return graph, first

    grid = ft.Grid(np.arange(9.0), origin=1.0, spacing=0.5)
    graph, first = build(grid)
    layer = ArrayLayer(graph, [grid, (first, "seen")], s, initialize=True)
    arrays = [profiles, np.tile([3.3, 4.6, 6.2], (2, 1))]
    for found, own in zip(layer.forward(*arrays)[0], profiles, strict=True):
        expected = ft.solve(build(ft.Grid(own, origin=1.0, spacing=0.5))[0])[s]
        np.testing.assert_allclose(found, expected, atol=1e-6)
    check_against_differences(layer, arrays, rng)
    coarse = ft.Grid(np.arange(9, dtype=np.uint8))
    for error, words, own_graph, wrong in [
        (ft.VariableTypeError, "list the ft.Grid", graph, [(first, "profile")]),
        (ft.InvalidValueError, "second time", graph, [grid, grid]),
        (ft.InvalidValueError, "No factor", graph, [coarse]),
        (ft.VariableTypeError, "float64", build(coarse)[0], [coarse]),
    ]:
        with pytest.raises(error, match=words):
            ArrayLayer(own_graph, wrong, s, initialize=True)


def test_a_grid_in_a_constraint_is_that_of_each_problem():
    s = ft.Variables("s", ft.Scalar)[0]
    ramp = np.arange(9.0)
    grid = ft.Grid(ramp)
    graph = ft.Graph()
    graph.add(ft.prior(s, 0.5, noise=ft.Noise.sigma(1.0)))
    graph.add(height(s, 3.0, grid, constraint=">="))
    found, _ = ArrayLayer(graph, [grid], s, initialize=True).forward([0.5 * ramp, 10 * ramp])
    np.testing.assert_allclose(found, [6.0, 0.5])
    assert ft.solve(graph)[s] == pytest.approx(3.0)


def test_a_quaternion_of_length_zero_is_named():
    definition, (measured, *others) = loop(ft.SO3)
    with pytest.raises(ft.InvalidValueError, match="`measured` of between has a quaternion of"):
        ArrayLayer(*definition, initialize=True).forward(0 * measured[0], *others)


@ft.factor
def squared(value: ft.Scalar, target: ft.Scalar):
    return [value * value - target, value]


def test_the_problem_of_a_batch_that_fails_is_named():
    s = ft.Variables("s", ft.Scalar)
    graph = ft.Graph()
    graph.set(s[7], 0.0)
    factor = graph.add(squared(s[7], 0.0, noise=ft.Noise.sigma(1.0)))
    layer = ArrayLayer(graph, [(factor, "target")], s[7], initialize=True)
    with pytest.raises(ft.NumericalError, match=r"(?s)upward at s\[7\].*problem \[1, 0\]"):
        layer.forward([[-1.0, -2.0], [4.0, -1.0]])
    assert layer.forward(np.empty(0))[0].shape == (0,)


def test_bad_inputs():
    (graph, inputs, output), (measured, roots, scales, anchor) = loop(is_full=True)
    layer = ArrayLayer(graph, inputs, output, initialize=True)
    for error, words, arguments in [
        (ft.ShapeError, "4 inputs", [measured[0]]),
        (ft.ShapeError, "must end in", [measured[0, :3], roots, scales, anchor]),
        (ft.InvalidValueError, "NaN", [np.nan * measured[0], roots, scales, anchor]),
        (ft.InvalidValueError, "triangular", [measured[0], roots.swapaxes(-1, -2), scales, anchor]),
        (ft.InvalidValueError, "positive", [measured[0], roots, -scales, anchor]),
    ]:
        with pytest.raises(error, match=words):
            layer.forward(*arguments)
    for error, words, wrong in [
        (ft.InvalidValueError, "fixed", [output]),
        (ft.InvalidValueError, "second time", inputs[:1] * 2),
        (ft.VariableTypeError, "a pair", [inputs[0][0]]),
        (ft.HandleError, "not all in", loop()[0][1]),
    ]:
        with pytest.raises(error, match=words):
            ArrayLayer(graph, wrong, output, initialize=True)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_missing_library_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"factree.{name}", raising=False)
    with pytest.raises(ft.MissingPackageError, match=f"pip install {name}"):
        importlib.import_module(f"factree.{name}")


@pytest.mark.parametrize("group", [ft.SE2, ft.SE3])
def test_torch(group):
    torch = pytest.importorskip("torch")
    from factree.torch import layer

    definition, arrays = loop(group)
    solve = layer(*definition)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    assert torch.autograd.gradcheck(solve, tensors, atol=1e-7, rtol=1e-5)
    single = tensors[0].detach().float().requires_grad_()
    solve(single, *arrays[1:]).sum().backward()
    (expected,) = torch.autograd.grad(solve(*tensors).sum(), tensors[0])
    np.testing.assert_allclose(single.grad, expected, atol=1e-5)


def test_torch_transforms_and_second_derivatives():
    torch = pytest.importorskip("torch")
    from factree.torch import layer

    definition, (measured, *others) = loop()
    solve = layer(*definition)

    def of_measured(own):
        return solve(own, *others)

    batch = torch.tensor(measured, requires_grad=True)
    expected = [torch.autograd.functional.jacobian(of_measured, own) for own in batch]
    found = torch.func.vmap(torch.func.jacrev(of_measured))(batch.detach())
    np.testing.assert_allclose(found, torch.stack(expected), atol=1e-8)
    (slopes,) = torch.autograd.grad(of_measured(batch).sum(), batch, create_graph=True)
    with pytest.raises(ft.InvalidValueError, match="only first derivatives"):
        (slopes.square().sum() + batch.sum()).backward()
    with pytest.raises(ft.VariableTypeError, match="complex"):
        of_measured(batch + 1j)


def test_jax():
    jax = pytest.importorskip("jax")
    from jax.test_util import check_grads

    from factree.jax import layer

    definition, arrays = loop(ft.SE3)
    solve = layer(*definition)

    def slopes():
        return jax.jit(jax.vmap(jax.grad(lambda own: solve(own, *arrays[1:]).sum())))(arrays[0])

    with jax.enable_x64():
        check_grads(solve, tuple(arrays), order=1, modes=["rev"])
        expected = np.array(slopes())
    np.testing.assert_allclose(slopes(), expected, atol=1e-5)
