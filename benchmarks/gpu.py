"""The same solves on a GPU and on this machine's cores."""

import statistics
import time

from benchmarks.bundles import MODELS, REAL
from benchmarks.common import print_table
from tests.support.places import DATA

FILES = [
    *REAL.values(),
    *(f"colmap/{name}" for name in MODELS),
    "pose2/intel.g2o.gz",
    "pose3/sphere2500.g2o.gz",
]
SIMULATED = {1778: (1_000_000, 5.0), 13_682: (4_456_117, 6.5)}  # cameras: points, track length
_NEAR = 1.001


def _gpu_name():
    import factree
    from factree.backends.cuda.device import require_gpu

    try:
        require_gpu()
    except factree.DeviceError as error:
        print(f"\nSkipped the GPU: {error}")
        return None
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()


def _timed(graph, repeats, **options):
    """The seconds and the solution of the median run, after a warm-up."""
    import factree

    factree.solve(graph, max_iterations=1, **options)
    runs = []
    for _ in range(repeats):
        graph.analysis, began = None, time.perf_counter()
        solution = factree.solve(graph, **options)
        runs.append((time.perf_counter() - began, solution))
    return sorted(runs, key=lambda run: run[0])[len(runs) // 2]


def run_files(repeats):
    import factree

    if not (name := _gpu_name()):
        return
    rows = []
    for file in (file for file in FILES if (DATA / file).exists()):
        graph = factree.read(DATA / file)
        row = [file]
        for device in ("cuda", "cpu"):
            seconds, found = _timed(graph, repeats, device=device)
            row += [f"{1e3 * seconds:,.0f} ({found.iterations}, {found.linear_solver})"]
            row += [f"{found.cost:.8g}"]
        rows.append(row)
    print_table(f"Files on {name}", ["file", "GPU ms", "cost", "CPU ms", "cost"], rows)


def _product_against_copy(graph):
    """Milliseconds of a product with S, and of a copy that moves as many bytes as it must read."""
    import cupy
    from cupyx.profiler import benchmark

    from factree.backends.cuda.choice import point_family
    from factree.backends.cuda.complement import Complement
    from factree.backends.cuda.layout import Layout
    from factree.core.problem import Problem

    problem = Problem.of(graph)
    layout = Layout(problem, point_family(problem))
    (factors,) = layout.factors
    factors.jacobians.fill(1.0)
    complement = Complement(layout)
    x = cupy.ones(layout.kept_size)
    source = cupy.ones(factors.jacobians[:, :-1].size)  # J is read twice; a copy reads and writes
    jobs = (lambda: complement.multiply(x)), source.copy
    return [1e3 * statistics.median(benchmark(job, n_repeat=20).gpu_times[0]) for job in jobs]


def run_simulated(cameras, repeats, thread_counts):
    """The CPU runs once for each count of threads."""
    import factree

    if not (name := _gpu_name()):
        return
    points, track_length = SIMULATED[cameras]
    graph = factree.simulate_bundle(cameras, points, track_length=track_length).graph
    runs = {"GPU": _timed(graph, repeats, device="cuda")}
    runs |= {f"CPU, {count} threads": _timed(graph, 1, threads=count) for count in thread_counts}
    near = _NEAR * min(found.cost for _, found in runs.values())
    rows = [
        [
            place,
            f"{seconds:.3f}",
            next((f"{step.seconds:.3f}" for step in found.history if step.cost <= near), "-"),
            found.iterations,
            f"{1e3 * (seconds - found.history[0].seconds) / max(found.iterations - 1, 1):,.1f}",
            f"{found.cost:.9g}",
        ]
        for place, (seconds, found) in runs.items()
    ]
    header = ["", "s in all", "s to 0.1%", "iterations", "ms an iteration", "cost"]
    print_table(f"{cameras:,} cameras, {graph.factor_count:,} observations, {name}", header, rows)
    print("\nGPU seconds:", {phase: round(t, 3) for phase, t in runs["GPU"][1].times.items()})
    product, copy = _product_against_copy(graph)
    print(f"A product with S: {product:.2f} ms, {product / copy:.2f}x the floor of {copy:.2f} ms")
