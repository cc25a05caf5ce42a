"""Plain solves of the mixture files, beside those of the clean graphs. No peer reads them."""

import statistics
import time

import numpy as np

import factree as ft
from benchmarks.common import DATA, THREADS, print_table

CLEAN = {
    "manhattanOlson3500_maxmix_1000_random.g2o.gz": "pose2/manhattanOlson3500.g2o.gz",
    "sphere2500_maxmix_1000_grouped.g2o.gz": "pose3/sphere2500.g2o.gz",
    "manhattan3500_multimodal.g2o.gz": "pose2/manhattanOlson3500.g2o.gz",
    "city10000_ambiguous_odometry.txt.gz": "pose2/city10000.g2o.gz",
}


def timed(path, repeats):
    seconds = []
    for _ in range(repeats + 1):
        graph = ft.read(path)
        began = time.perf_counter()
        solution = ft.solve(graph, threads=THREADS)
        seconds.append(time.perf_counter() - began)
    return graph, solution, f"{1e3 * statistics.median(seconds[1:]):.0f} ms"


def row(name, repeats):
    graph, solution, seconds = timed(DATA / "outliers" / name, repeats)
    _, clean, clean_seconds = timed(DATA / CLEAN[name], repeats)
    found, wanted = (own[graph.keys("pose")].translation for own in (solution, clean))
    error = np.sqrt(np.square(found - wanted).sum(axis=1).mean())
    winners = " / ".join(f"{count:,}" for count in np.bincount(solution.winners(graph.factors[1])))
    share = error / np.linalg.norm(np.ptp(wanted, axis=0))
    return name.partition(".")[0], winners, f"{share:.3%}", seconds, clean_seconds


def run(repeats):
    header = "file", "wins by component", "error", "solve", "the clean graph's"
    print_table("Mixtures", header, (row(name, repeats) for name in CLEAN))
