"""Plain solves of the mixture files, beside those of the clean graphs. No peer reads them."""

import statistics
import time

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table
from tests.support.false_closures import CLEAN
from tests.support.places import DATA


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
