"""Waiting that users feel: the first run, the whole command, and compiling one's own factor."""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.common import SCRATCH, print_table
from tests.support.places import DATA, ENVIRONMENT, ROOT


def _timed(cache, *arguments):
    began = time.perf_counter()
    environment = {**ENVIRONMENT, "FACTREE_CACHE_DIR": cache}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, check=True)
    return time.perf_counter() - began, done.stdout


def _own_factor_times():
    """For SE2 and SE3: the seconds that compiling adds, and the time against ft.between's."""
    import factree as ft

    @ft.factor
    def own(a, b, measured):
        return (measured.inverse() @ a.inverse() @ b).log()

    def solve_time(kind):
        graph = ft.Graph()
        graph.set(x[0:10_000], simulated[x[0:10_000]])
        graph.fix(x[0])
        began = time.perf_counter()
        factors = kind(a, b, measured, noise=ft.Noise.information(information))
        tracing = time.perf_counter() - began
        graph.add(factors)
        began = time.perf_counter()
        ft.solve(graph)
        return time.perf_counter() - began, tracing

    results = []
    for dimensions in (2, 3):
        simulated, truth = ft.simulate_pose_graph(10_000, dimensions=dimensions)
        x = simulated.variables["pose"]
        (a, b) = simulated.keys_of(simulated.factors[0])
        errors = truth.exp(np.random.default_rng(0).normal(0, 0.01, (len(a), truth.dim)))
        measured = truth[a.ids].inverse() @ truth[b.ids] @ errors
        information = 1e4 * np.eye(truth.dim) + 1
        solve_time(ft.between)
        first = sum(solve_time(own))
        pairs = [(solve_time(own)[0], solve_time(ft.between)[0]) for _ in range(21)]
        mine, built_in = map(statistics.median, zip(*pairs, strict=True))
        results.append((first - mine, mine / built_in))
    return results


def _first_run(*command):
    with tempfile.TemporaryDirectory() as cache:
        return f"{_timed(cache, 'factree', *command)[0]:.1f} s"


def run(repeats):
    streets = ROOT / "examples" / "streets.g2o"
    graph = DATA / "pose3" / "parking-garage.g2o.gz"
    if not graph.exists():
        graph = streets
    solve = "solve", graph, "-o", SCRATCH / "solved.g2o"
    rows = [
        [f"`factree solve {graph.name} -o ...`, empty cache", _first_run(*solve)],
        ["`factree replay streets.g2o`, empty cache", _first_run("replay", streets)],
    ]
    with tempfile.TemporaryDirectory() as cache:
        rows.append(["`factree warmup`", f"{_timed(cache, 'factree', 'warmup')[0]:.1f} s"])
        for label, command in (
            ("that `solve` again", solve),
            ("that `replay` again", ("replay", streets)),
            ("`factree --help`", ("--help",)),
        ):
            times = [_timed(cache, "factree", *command)[0] for _ in range(repeats)]
            rows.append([label, f"{statistics.median(times):.2f} s"])
        own_factors = json.loads(_timed(cache, "benchmarks.start_up")[1])
    for group, (seconds, ratio) in zip(("SE2", "SE3"), own_factors, strict=True):
        rows.append([f"compiling one's own {group} between factor", f"{seconds:.2f} s"])
        rows.append(["solving with it, against `ft.between`", f"{ratio:.2f}x"])
    print_table("Start-up and compilation", ["job", "time"], rows)


if __name__ == "__main__":
    print(json.dumps(_own_factor_times()))
