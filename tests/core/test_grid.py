"""Grids, against SciPy and a convolution with Keys's kernel."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import least_squares

import factree as ft
from factree.autodiff import launch
from factree.core.problem import Problem

UNIT = ft.Noise.sigma(1.0)


def convolved(values, cells):
    """Cubic convolution (Keys, 1981) as a sum over all samples, straight on at the border."""
    widths = [(1, 1)] * cells.shape[1] + [(0, 0)]
    result = np.pad(values.astype(float), widths, "reflect", reflect_type="odd")[np.newaxis]
    for u in cells.T:
        count = result.shape[1] - 2
        s = abs(np.clip(u, 0, count - 1)[:, np.newaxis] - np.arange(-1, count + 1))
        near = 1.5 * s**3 - 2.5 * s**2 + 1
        weights = np.where(s < 1, near, np.where(s < 2, -0.5 * s**3 + 2.5 * s**2 - 4 * s + 2, 0))
        result = np.einsum("nk,nk...->n...", weights, result)
    return result


def linear(values, cells):
    shape = np.array(values.shape[:-1])
    interpolator = RegularGridInterpolator([np.arange(n) for n in shape], values.astype(float))
    return interpolator(np.clip(cells, 0, shape - 1))


@ft.factor
def sample(point, field: ft.Grid):
    return field(point)


def kernel_results(grid, points):
    """Values and slopes, by the code that solvers run."""
    x = ft.Variables("x", ft.Vec(points.shape[1]))[np.arange(len(points))]
    graph = ft.Graph()
    graph.set(x, np.nan_to_num(points))
    graph.add(sample(x, grid, noise=UNIT))
    problem = Problem.of(graph)
    (batch,) = problem.batches
    rows = np.empty((len(points), batch.form.residual.size, points.shape[1] + 1))
    outputs = launch.Port(rows.reshape(len(rows), -1)), launch.Port(np.empty((len(rows), 1)))
    ports = [*batch.ports(points.ravel()), *outputs]
    launch.Launch().add(batch.kernel("jacobian"), ports, batch.count).run()
    return rows[..., -1], rows[..., :-1]


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((2, 1), 3, np.float64),
        ((7, 3), 1, np.uint16),
        ((6, 9, 1), 3, np.uint8),
        ((5, 2, 2), 3, np.float32),
        ((4, 5, 1), 1, np.int32),
        ((4, 3, 5, 1), 3, np.float32),
        ((3, 4, 2, 2), 1, np.float64),
    ],
)
def test_values_and_slopes_inside_and_outside(shape, order, dtype):
    random = np.random.default_rng(1)
    axes = len(shape) - 1
    values = np.asfortranarray(random.uniform(0, 255, shape).astype(dtype))
    origin = np.array([5e5, -3.0, 1e-6])[:axes]
    spacing = np.array([0.25, -40.0, 1e-7])[:axes]
    grid = ft.Grid(values, origin, spacing, order=order, channels=True)
    points = origin + spacing * random.uniform(-1.5, np.add(shape[:-1], 0.5), (203, axes))
    cells = (points - origin) / spacing
    oracle = convolved if order == 3 else linear
    plain = points if axes > 1 else points[:, 0]
    found, slopes = kernel_results(grid, points)
    np.testing.assert_allclose(grid(plain), oracle(values, cells), atol=1e-10)
    np.testing.assert_allclose(found, oracle(values, cells), atol=1e-10)
    for axis, step in enumerate(1e-6 * np.eye(axes)):
        wanted = (oracle(values, cells + step) - oracle(values, cells - step)) / 2e-6
        np.testing.assert_allclose(slopes[..., axis] * spacing[axis], wanted, atol=1e-5)
    is_inside = ((cells >= 0) & (cells <= np.subtract(shape[:-1], 1))).all(axis=1)
    assert (grid.contains(plain) == is_inside).all()
    assert grid.values.dtype == (np.float64 if dtype is np.int32 else dtype)


def test_points_that_are_not_finite_read_nothing_outside():
    grid = ft.Grid(np.arange(12.0).reshape(3, 4))
    points = np.array([[np.inf, -np.inf], [-1e300, 1e300], [2, 3], [0, 0], [np.nan, 1]])
    np.testing.assert_array_equal(grid(points), [8, 3, 11, 0, np.nan])
    np.testing.assert_array_equal(kernel_results(grid, points)[0][:, 0], [8, 3, 11, 0, np.nan])
    assert grid([1, 2]) == 6


def test_new_contents_and_sizes_compile_nothing(monkeypatch):
    points = np.array([[1.0, 1.0]])
    kernel_results(ft.Grid(np.zeros((3, 3))), points)
    monkeypatch.setattr(launch.native, "address_of", None)
    assert kernel_results(ft.Grid(np.full((40, 7), 2.0), [1, 0], 0.5), points)[0] == 2


def pulled_to(level):
    """x = level is the optimum."""
    x = ft.Variables("x", ft.Scalar)
    graph = ft.Graph()
    graph.set(x[0], 4.5)
    graph.add(sample(x[0], ft.Grid(np.arange(10.0) - level), noise=UNIT))
    return graph, x


def test_a_grid_lives_as_long_as_its_factors():
    graph, x = pulled_to(3.0)
    grid = weakref.ref(next(iter(graph.groups)).form.residual.spaces[1].grid)
    twin = pickle.loads(pickle.dumps(graph))
    gc.collect()
    assert graph.factor_count == 1
    assert grid() is not None
    del graph
    other, _ = pulled_to(6.0)  # a kind remembers its last call
    gc.collect()
    assert grid() is None
    assert ft.solve(twin)[x[0]] == pytest.approx(3.0)
    assert ft.solve(other)[x[0]] == pytest.approx(6.0)


def test_single_factors_keep_their_own_grids_and_can_be_switched():
    x = ft.Variables("x", ft.Scalar)
    switch = ft.Variables("s", ft.Scalar)
    values = np.arange(10.0)
    grids = [ft.Grid(values - level) for level in (2.0, 7.0)]
    values[:] = 0  # they have their own copy
    graph = ft.Graph()
    graph.set(x[0:5], 4.5)
    for k in range(4):
        graph.add(sample(x[k], grids[k // 2], noise=UNIT))
    graph.set(switch[0], 1.0)
    graph.add(ft.switchable(sample(x[4], grids[0], noise=UNIT), switch[0]))
    graph.add(ft.prior(switch[0], 1.0, noise=ft.Noise.sigma(0.01)))
    np.testing.assert_allclose(ft.solve(graph)[x[0:5]], [2, 2, 7, 7, 2], atol=1e-5)


@ft.factor
def photometric(motion: ft.SE2, pixel: ft.Vec2, intensity: ft.Scalar, image: ft.Grid):
    moved = motion @ pixel
    return ft.where(image.contains(moved), image(moved) - intensity, 0.0)


def moved_by(parameters, points):
    x, y, angle = parameters
    return points @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + [x, y]


def test_images_align_as_with_scipy():
    def scene(points):
        a, b = np.moveaxis(points, -1, 0)
        return 128 + 60 * np.sin(a / 4) * np.cos(b / 5) + 50 * np.sin((a + 2 * b) / 9)

    truth = [1.2, -0.7, 0.02]
    pixels = np.moveaxis(np.indices((40, 50)), 0, -1)
    image = scene(pixels).round().astype(np.uint8)
    inner = pixels[5:-5, 5:-5].reshape(-1, 2)
    seen = scene(moved_by(truth, inner)).round()
    motion = ft.Variables("motion", ft.SE2)[0]
    graph = ft.Graph()
    graph.set(motion, ft.SE2.identity())
    graph.add(photometric(motion, inner, seen, ft.Grid(image), noise=UNIT))
    solution = ft.solve(graph)
    wanted = least_squares(
        lambda p: convolved(image[..., np.newaxis], moved_by(p, inner))[:, 0] - seen, truth
    )
    assert solution.cost == pytest.approx(wanted.cost, rel=1e-6)
    np.testing.assert_allclose(solution[motion].translation, truth[:2], atol=0.01)


@ft.factor
def on_surface(pose: ft.SE2, point: ft.Vec2, field: ft.Grid):
    return field(pose @ point)


@pytest.mark.parametrize("is_live", [False, True])
def test_scans_match_a_distance_field_far_from_the_origin(is_live):
    centre = np.array([4e5, 5e6])
    posts = np.array([[-2.0, 0.5], [1.5, 2.0], [1.0, -2.0]])
    nodes = 0.05 * np.moveaxis(np.indices((161, 161)), 0, -1) - 4
    distance = np.linalg.norm(nodes[..., np.newaxis, :] - posts, axis=-1).min(axis=-1) - 0.6
    field = ft.Grid(distance.astype(np.float32), centre - 4, 0.05)
    angles = np.linspace(0, 6, 20)[:, np.newaxis, np.newaxis]
    surface = (posts + 0.6 * np.concatenate([np.cos(angles), np.sin(angles)], -1)).reshape(-1, 2)
    truth = ft.SE2.exp([[0.1 * k, -0.05 * k, 0.3 * k] for k in range(6)])
    x = ft.Variables("x", ft.SE2)
    target = ft.Smoother(lag_steps=3) if is_live else ft.Graph()
    for k in range(6):
        guess = ft.SE2.exp([*centre, 0.0]) @ truth[k] @ ft.SE2.exp([0.1, -0.08, 0.03])
        target.set(x[k], guess)
        scan = truth[k].inverse() @ surface
        target.add(on_surface(x[k], scan, field, noise=ft.Noise.sigma(0.01)))
        if is_live:
            target.update()
    found = (target if is_live else ft.solve(target))[x[3:6]]
    np.testing.assert_allclose(found.translation - centre, truth[3:].translation, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.zeros((4, 4, 3)), {"origin": [0, 0]}, "channels=True"),
        (np.zeros((1, 4)), {}, "at least 2 samples"),
        (np.zeros((2, 2, 2, 2)), {}, "1 to 3 axes"),
        (np.zeros((2, 0)), {"channels": True}, "shape"),
        ([[0, 1], [np.nan, 2]], {}, r"NaN or infinity at \[1, 0\]"),
        (np.ma.masked_equal([0.0, 1.0], 1), {}, "masked"),
        ([0, 1], {"spacing": 0}, "must not be zero"),
        ([0, 1], {"origin": np.inf}, "must be finite"),
        ([0, 1], {"order": 2}, "1 .linear. or 3"),
    ],
)
def test_bad_grids_are_refused(values, options, message):
    with pytest.raises(ft.FactreeError, match=message):
        ft.Grid(values, **options)


def test_grids_are_saved_once_and_a_changed_function_is_noticed(tmp_path):
    def make(offset):
        @ft.factor
        def level(point: ft.Vec2, field: ft.Grid):
            return field(point + offset) - 40

        return level

    level = make(0.0)
    ramps = np.moveaxis(np.indices((30, 20), np.uint8) * 4, 0, -1)
    grid = ft.Grid(ramps, [7, -2], [0.5, -3], order=1, channels=True)
    x = ft.Variables("x", ft.Vec2)
    graph = ft.Graph()
    graph.set(x[0:2], [9.0, -9.0])
    graph.add(level(x[0], grid, noise=UNIT))
    graph.add(ft.max_mixture(level(x[1], grid, noise=UNIT), null_weight=0.1))
    path = tmp_path / "graph.npz"
    ft.save(path, graph)
    with np.load(path) as arrays:
        assert [arrays[name].dtype for name in arrays if "grid" in name] == [np.uint8]
    loaded = ft.load(path, factors=[level])
    np.testing.assert_allclose(ft.solve(loaded)[x[0]], [12, -32])
    assert ft.solve(loaded).cost == ft.solve(graph).cost
    with pytest.raises(ft.FormatError, match="not the one that was saved"):
        ft.load(path, factors=[make(0.1)])


def test_misuse_is_named():
    grid = ft.Grid(np.zeros((3, 3)))
    x = ft.Variables("x", ft.Vec3)
    with pytest.raises(ft.ShapeError, match="has 2 coordinates"):
        sample(x[0], grid, noise=UNIT)
    with pytest.raises(ft.VariableTypeError, match=r"`field` of sample must be one ft\.Grid"):
        sample(x[0], [grid, grid], noise=UNIT)
    with pytest.raises(ft.TraceError, match="must be an argument"):
        ft.factor(lambda point: grid(point[:2]))(x[0], noise=UNIT)


@pytest.mark.parametrize(("origin", "spacing"), [(0, 0.1), (0.7, -0.1), (1.7e9, 0.1), (-5e6, 0.3)])
@pytest.mark.parametrize("order", [1, 3])
def test_a_solve_leaves_the_last_node_despite_rounding(origin, spacing, order):
    @ft.factor
    def level(place: ft.Scalar, table: ft.Grid):
        return table(place) - 1.5

    place = ft.Variables("place", ft.Scalar)[0]
    for last in range(3, 9):
        table = ft.Grid(np.arange(last + 1.0), origin, spacing, order=order)
        node = origin + spacing * last
        assert table.contains([origin, node]).all()
        assert not table.contains([origin - 1e-4 * spacing, node + 1e-4 * spacing]).any()
        graph = ft.Graph()
        graph.set(place, node)
        graph.add(level(place, table, noise=UNIT))
        assert ft.solve(graph)[place] - origin == pytest.approx(1.5 * spacing, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((9, 2), 3, np.float32),
        ((7, 9, 3), 1, np.uint8),
        ((7, 9, 2), 3, float),
        ((4, 5, 6, 1), 1, float),
    ],
)
def test_many_points_get_the_values_that_each_would_alone(shape, order, dtype):
    rng = np.random.default_rng(0)
    grid = ft.Grid(rng.uniform(0, 255, shape).astype(dtype), -1.0, 0.7, order=order, channels=True)
    points = rng.uniform(-3, 7, (2, 40, len(shape) - 1)).squeeze()
    points.flat[:4] = np.inf, -1e300, -1.0, np.nan
    expected = [[grid(point) for point in row] for row in points]
    np.testing.assert_allclose(grid(points), expected, rtol=0, atol=1e-11)
