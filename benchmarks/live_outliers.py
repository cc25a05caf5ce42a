"""The false loop closures of `outliers`, fed to a robust smoother a pose at a time."""

import re
import statistics
import time
from typing import NamedTuple

import numpy as np

import factree as ft
from benchmarks import outliers
from benchmarks.common import print_table
from factree.incremental.replay import Replay, moments
from tests.differential import live_outliers
from tests.support.false_closures import KINDS, Spoiler, places
from tests.support.places import DATA


class Run(NamedTuple):
    last: outliers.Result  # after the last pose
    refined: outliers.Result  # after an empty update, whose time it includes
    longest_update: float


def _score(case, player, seconds):
    kept = {handle.group: np.ones(len(handle), np.bool_) for handle in case.graph.factors}
    for batch in player.rejected():
        kept[batch.group][batch.rows_in_group] = False
    found = places(player.smoother, case.graph)
    return outliers.score(case, np.concatenate(list(kept.values())), found, seconds)


def _play(graph, *, robust):
    script = moments(graph)
    player = Replay(ft.Smoother(robust=robust))
    seconds = []
    for moment in script:
        began = time.perf_counter()
        player.play(moment)
        seconds.append(time.perf_counter() - began)
    return player, seconds


def replayed(case):
    player, seconds = _play(case.graph, robust=True)
    last = _score(case, player, sum(seconds))
    began = time.perf_counter()
    player.smoother.update()
    refined = _score(case, player, sum(seconds) + time.perf_counter() - began)
    return Run(last, refined, max(seconds))


def _row(name, seeds):
    spoiler = Spoiler(DATA / outliers.MAPS[name])
    replayed(outliers.spoiled(spoiler, "random", 0.1, seed=0))  # loads the code
    clean = []
    runs = []
    for seed in range(seeds):
        clean.append(sum(_play(spoiler.graph, robust=False)[1]))
        draws = ((kind, share) for kind in KINDS for share in outliers.SHARES)
        runs += [replayed(outliers.spoiled(spoiler, *draw, seed)) for draw in draws]
    ratios = [run.last.seconds / statistics.median(clean) for run in runs]
    return [
        name,
        outliers.cell([run.last for run in runs]),
        outliers.cell([run.refined for run in runs]),
        f"{statistics.median(clean):.2f}",
        f"{statistics.median(ratios):.1f} / {max(ratios):.1f} / {sum(r <= 3 for r in ratios)}",
        f"{max(run.longest_update for run in runs):.2f}",
    ]


def run(only="", seeds=1):
    """`only` is a pattern for the names of the rows to run."""
    rows = [_row(name, seeds) for name in outliers.MAPS if re.search(only, name)]
    if re.search(only, "bicocca_25b"):
        last, refined, longest = [replayed(outliers.bicocca()) for _ in range(2)][-1]
        cells = outliers.cell([last]), outliers.cell([refined])
        rows.append(["bicocca_25b", *cells, "-", "-", f"{longest:.2f}"])
    header = ["graph", "at the last pose", "after an empty update", "clean replay, s"]
    header += ["time over that: median / worst / runs within 3", "longest update, s"]
    print_table("Robust replay: precision % / recall % / error % / time", header, rows)


def run_draws(seeds):
    scales = {"as stated": 1, "overstated 33 times": 0.03, "understated 5 times": 5}
    rows = [
        [
            kind,
            *(
                str(sum(live_outliers.draw(kind, seed, scale).is_right for seed in range(seeds)))
                for scale in scales.values()
            ),
        ]
        for kind in live_outliers.KINDS
    ]
    print_table(f"Right among {seeds} robust runs, by their noise", ["scenario", *scales], rows)
