"""Factors on grids beside Ceres, a simulator beside SciPy, and the compilation of wide factors."""

import functools
import operator
import statistics
import timeit

import numpy as np
from scipy import ndimage
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import factree as ft
from benchmarks.common import SCRATCH, THREADS, print_table, report_of
from benchmarks.peers import ceres

POINT_COUNT = 300_000
MOTION = ft.SE2.from_xytheta([2.5, -1.5, 0.004])
TIMES = np.linspace(0.5, 12, 24)


def median_seconds(call, repeats):
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))


@ft.factor
def lookup(motion: ft.SE2, point: ft.Vec2, value: ft.Scalar, grid: ft.Grid):
    return grid(motion @ point) - value


def images(random):
    texture = ndimage.gaussian_filter(random.normal(size=(540, 640)), 4)
    picture = (255 * (texture - texture.min()) / np.ptp(texture)).round()
    pixels = np.indices((500, 600)).reshape(2, -1).T + 20.0
    seen = ndimage.map_coordinates(picture, (MOTION @ pixels).T)
    return picture, pixels, random.normal(seen, 2.0)


def scan(random):
    """Of a map of round posts, in cells."""
    posts = 100 * np.indices((10, 10)).reshape(2, -1).T + random.integers(40, 60, (100, 2))
    is_free = np.ones((1000, 1000), bool)
    is_free[*posts.T] = False
    angles = random.uniform(0, 2 * np.pi, POINT_COUNT)
    surface = random.choice(posts, POINT_COUNT) + 20 * np.c_[np.cos(angles), np.sin(angles)]
    points = random.normal(MOTION.inverse() @ surface, 0.3)
    return ndimage.distance_transform_edt(is_free) - 20, points, np.zeros(POINT_COUNT)


def beside_ceres(make, driver, repeats):
    samples, points, values = make(np.random.default_rng(0))
    grid = ft.Grid(samples.astype(np.float32))
    motion = ft.Variables("motion", ft.SE2)[0]
    graph = ft.Graph()
    graph.set(motion, ft.SE2.identity())
    graph.add(lookup(motion, points, values, grid, noise=ft.Noise.sigma(1.0)))

    def solve():
        graph.analysis = None  # Ceres sets up again too
        return ft.solve(graph, threads=THREADS)

    def cost(found):
        return f"{(lookup.function(found, points, values, grid) ** 2).sum() / 2:.2f}"

    ours = median_seconds(solve, repeats)
    row = [make.__name__, f"{ours:.3f}", cost(solve()[motion])]
    if driver is None:
        return [*row, "", "", ""]
    path = SCRATCH / "grid.bin"
    path.write_bytes(grid.values.tobytes() + np.column_stack([points, values]).tobytes())
    reports = [
        report_of(driver, path, *samples.shape, len(points), solver, repeats, THREADS)
        for solver in ("dense_qr", "dense_normal_cholesky")
    ]
    best = min(reports, key=lambda report: statistics.median(report["solve"]))
    theirs = statistics.median(best["solve"])
    found = ft.SE2.from_xytheta(best["motion"])
    return [*row, f"{theirs:.3f}", cost(found), f"{theirs / ours:.1f}x"]


def prey(rates, starts):
    a, b, c, d = rates.T

    def change(_, state):
        hares, lynxes = state.reshape(2, -1)
        return np.append(hares * (a - b * lynxes), lynxes * (d * hares - c))

    return solve_ivp(change, (0, 12), starts.T.ravel(), t_eval=TIMES, rtol=1e-7).y[: len(starts)]


@ft.factor(traced=False)
def simulated(rates: ft.Vec(4), start: ft.Vec2, counted: ft.Vec(len(TIMES))):
    return prey(rates, start) - counted


def beside_scipy(repeats):
    starts = np.array([[12_000.0, 1500.0], [6000.0, 3500.0]])
    counted = np.random.default_rng(0).normal(prey(np.array([1.1, 4e-4, 0.9, 1e-4]), starts), 300)
    guess = [1.0, 3e-4, 1.0, 1.2e-4]
    graph = ft.Graph()
    rates = ft.Variables("rates", ft.Vec(4))[0]
    graph.set(rates, guess)
    graph.add(simulated(rates, starts, counted, noise=ft.Noise.sigma(300.0)))
    solvers = {"factree": functools.partial(ft.solve, graph)}
    for method in ("trf", "lm"):
        solvers[f"least_squares, {method}"] = functools.partial(
            least_squares,
            lambda own: (prey(own, starts) - counted).ravel() / 300,
            guess,
            method=method,
            x_scale="jac",
        )
    for name, solve in solvers.items():
        yield name, f"{median_seconds(solve, repeats):.3f}", f"{solve().cost:.5f}"


def first_solve(count):
    """Seconds to trace, compile and solve a factor on so many poses."""
    target = np.random.default_rng().normal(0, 0.1)  # a new constant, so that no cache has the code

    @ft.factor
    def loop(*poses):
        return functools.reduce(operator.matmul, poses).log() - target

    poses = ft.Variables("x", ft.SE3)[0:count]
    guess = ft.SE3.exp(np.random.default_rng(0).normal(0, 0.1, (count, 6)))
    noise = ft.Noise.sigma(1.0)
    graph = ft.Graph()
    graph.add(ft.prior(poses, guess, noise=noise))
    ft.solve(graph)
    began = timeit.default_timer()
    graph.add(loop(*poses, noise=noise))
    assert ft.solve(graph, threads=THREADS).converged
    return timeit.default_timer() - began


def run(repeats):
    driver = ceres.build(SCRATCH, "ceres_grid")
    print_table(
        f"Grids, with {POINT_COUNT:,} residuals",
        ["problem", "factree, s", "cost", "Ceres, s", "cost", "speed-up"],
        (beside_ceres(make, driver, repeats) for make in (images, scan)),
    )
    print_table("A differential equation", ["solver", "s", "cost"], beside_scipy(repeats))
    print_table(
        "A factor that composes SE3 poses",
        ["poses", "first solve, s"],
        ((str(count), f"{first_solve(count):.1f}") for count in (10, 20, 50, 100)),
    )
