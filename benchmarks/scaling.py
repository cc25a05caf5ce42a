"""Simulated graphs of a hundred thousand and a million poses, from file to optimum."""

import json
import sys

from benchmarks.common import SCRATCH, print_table, report_of
from benchmarks.peers.runner import megabytes, timed


def _measure(path):
    import factree as ft

    ft.solve(ft.simulate_pose_graph(100).graph)
    graph, reading = timed(ft.read, path)
    solution, solving = timed(ft.solve, graph)
    iterating = sum(solution.times[phase] for phase in ("evaluate", "factorize", "substitute"))
    return [
        f"{graph.factor_count:,}",
        f"{reading:.2f}",
        f"{solving:.2f}",
        f"{solution.iterations}{'' if solution.converged else ', not converged'}",
        f"{1e3 * iterating / solution.iterations:.1f}",
        f"{megabytes('VmHWM:') / 1024:.2f}",
    ]


def run():
    import factree as ft

    rows = []
    path = SCRATCH / "simulated.g2o"
    for dimensions in (2, 3):
        for poses in (100_000, 1_000_000):
            _, writing = timed(
                ft.write, path, ft.simulate_pose_graph(poses, dimensions=dimensions).graph
            )
            cells = report_of(sys.executable, "-m", "benchmarks.scaling", path)
            rows.append([f"{poses:,} SE{dimensions}", *cells, f"{writing:.2f}"])
    path.unlink()
    header = [
        "poses",
        "edges",
        "read s",
        "solve s",
        "iterations",
        "ms an iteration",
        "peak GiB",
        "write s",
    ]
    print_table("Scaling", header, rows)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
