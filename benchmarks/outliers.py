"""Every way of rejecting false loop closures, and GTSAM's graduated non-convexity."""

import functools
import multiprocessing
import re
import statistics
import time
from typing import NamedTuple

import numpy as np

import factree as ft
from benchmarks.common import SCRATCH, THREADS, print_table
from factree.robust.candidates import chi_square_limit
from tests.support.false_closures import KINDS, Spoiler, map_error, places
from tests.support.places import DATA

MAPS = {
    "manhattan": "pose2/manhattanOlson3500.g2o.gz",
    "intel": "pose2/intel.g2o.gz",
    "sphere": "pose3/sphere2500.g2o.gz",
    "city": "pose2/city10000.g2o.gz",
}
SPOILED_FILES = {
    "manhattanOlson3500_maxmix_1000_random": "manhattan",
    "sphere2500_maxmix_1000_grouped": "sphere",
    "sphere2500_2500_false": "sphere",
}
OTHER_METHODS = ("gnc-tls", "gnc-gm", "switchable", "max-mixture", "rrr")
SHARES = (0.1, 1.0)
SEEDS = 5
MOST_SECONDS = 5.0


class Case(NamedTuple):
    graph: ft.Graph
    is_false: np.ndarray | None  # by factor, as `graph.factors` lists them
    places: np.ndarray


class Result(NamedTuple):
    precision: float
    recall: float
    error: float
    seconds: float


def pairs_of(graph):
    """Of each factor, or of the first component of a mixture."""
    ends = [[keys.ids for keys in graph.keys_of(handle)[:2]] for handle in graph.factors]
    return np.hstack(ends).T.astype(np.int64)


def score(case, kept, found, seconds):
    precision = recall = np.nan
    if case.is_false is not None:
        is_true = ~case.is_false & (abs(np.diff(pairs_of(case.graph))[:, 0]) > 1)
        right = (kept & is_true).sum()
        precision = right / max(right + (kept & case.is_false).sum(), 1)
        recall = right / is_true.sum()
    return Result(precision, recall, map_error(found, case.places), seconds)


def solved(case, method):
    began = time.perf_counter()
    solution = ft.solve(case.graph, robust=method, threads=THREADS)
    seconds = time.perf_counter() - began
    kept = ~np.concatenate([solution.is_rejected(handle) for handle in case.graph.factors])
    return score(case, kept, places(solution, case.graph), seconds)


def solved_in_time(case, method):
    """None if it takes too long. One dense factorisation can, so it runs in a child."""
    context = multiprocessing.get_context("fork")
    answers, ask = context.Pipe(duplex=False)
    child = context.Process(target=lambda: ask.send(solved(case, method)))
    child.start()
    result = answers.recv() if answers.poll(MOST_SECONDS) else None
    child.kill()
    child.join()
    return result


def spoiled(spoiler, kind, share, seed):
    graph = ft.read(spoiler.path)
    count = graph.factor_count
    for factors in spoiler.false_closures(kind, share, seed):
        graph.add(factors)
    return Case(graph, np.arange(graph.factor_count) >= count, spoiler.places)


def spoiled_file(path, spoiler):
    graph = ft.read(path)
    true = set(map(tuple, pairs_of(spoiler.graph).tolist()))
    is_false = np.array([tuple(pair) not in true for pair in pairs_of(graph).tolist()])
    return Case(graph, is_false, spoiler.places)


def grid():
    path = DATA / "outliers" / "grid1000_30pct.g2o.gz"
    labels = (DATA / "outliers" / "grid1000_30pct_labels.xml").read_text()
    lines = re.findall(r"<outlier_lc_indices>(\d+)", labels)
    clean = ft.read(path)
    is_false = np.isin(np.arange(clean.factor_count) + 1, np.array(lines, int))
    clean.remove(clean.factors[0][is_false])
    return Case(ft.read(path), is_false, places(ft.solve(clean), clean))


def bicocca():
    """Its closures have no labels, and its error is from the surveyed path."""
    folder = DATA / "outliers" / "bicocca_25b_timestamps"
    times = np.loadtxt(folder / "B25b_timestamps.txt")
    truth = np.loadtxt(folder / "Bicocca_2009-02-25b-GT-extended.csv.gz", delimiter=",")
    path = np.column_stack([np.interp(times, truth[:, 0], truth[:, k]) for k in (1, 2)])
    return Case(ft.read(DATA / "outliers" / "bicocca_25b.g2o.gz"), None, path)


def cell(results):
    """The worst precision, recall and error of the runs that ended, and their median time."""
    ended = [result for result in results if result]
    if not ended:
        return "too slow"
    precision, recall, error, seconds = zip(*ended, strict=True)
    parts = (
        [] if np.isnan(precision[0]) else [f"{100 * min(own):.1f}" for own in (precision, recall)]
    )
    text = " / ".join([*parts, f"{100 * max(error):.2f}", f"{statistics.median(seconds):.2f} s"])
    if len(results) == 1:
        return text
    passed = sum(result.error < 0.005 and result.recall >= 0.99 for result in ended)
    slow = f", {len(results) - len(ended)} too slow" * (len(ended) < len(results))
    return f"**{passed} of {len(results)}**{slow}: {text}"


def row(name, cases, fewer):
    solved(cases[0], True)  # compiles for these kinds of factor
    own = cell([solved(case, True) for case in cases])
    return [name, own, *(cell([solved_in_time(c, m) for c in fewer]) for m in OTHER_METHODS)]


def run(only=""):
    """`only` is a pattern for the names of the rows to run."""
    spoiler = functools.cache(lambda name: Spoiler(DATA / MAPS[name]))
    draws = [(kind, share) for kind in KINDS for share in SHARES]
    rows = []
    for name in filter(lambda name: re.search(only, name), MAPS):
        cases = [spoiled(spoiler(name), *draw, seed) for seed in range(SEEDS) for draw in draws]
        rows.append(row(name, cases, cases[: len(draws)]))
    files = {
        name: lambda name=name, clean=clean: spoiled_file(
            DATA / "outliers" / f"{name}.g2o.gz", spoiler(clean)
        )
        for name, clean in SPOILED_FILES.items()
    }
    for name, make in (files | {"grid1000_30pct": grid, "bicocca_25b": bicocca}).items():
        if re.search(only, name):
            rows.append(row(name, [case := make()], [case]))
    title = "Precision % / recall % / error % / time"
    print_table(title, ["graph", "`robust=True`", *OTHER_METHODS], rows)


def sparse_map_outcome(path, clean, count, seed):
    graph = ft.read(path)
    pose = graph.variables["pose"]
    keys = graph.keys("pose")
    a, b = np.random.default_rng(seed).choice(keys.ids, (2, count), replace=False)
    noise = ft.Noise.sigma([0.7, 0.7, 0.1])
    false = graph.add(ft.between(pose[a], pose[b], ft.SE2.identity(), noise=noise))
    solution = ft.solve(graph, robust=True, threads=THREADS)
    if abs(places(solution, graph) - places(clean, graph)).max() < 5:
        return "within 5 m"
    spared = count - sum(map(len, solution.rejected))
    if 2 * (solution.cost - clean.cost) > spared * chi_square_limit(3):
        return "the truth costs less"
    is_named = any(handle.group is false.group for handle in solution.uncorroborated)
    return "fits better, named" if is_named else "fits better, not named"


def run_on_sparse_map():
    path = DATA / "pose2" / "MIT.g2o"
    rows = []
    clean = ft.solve(ft.read(path))
    header = ["within 5 m", "fits better, named", "fits better, not named", "the truth costs less"]
    for count in (2, 5, 10, 20):
        outcomes = [sparse_map_outcome(path, clean, count, seed) for seed in range(1000, 1100)]
        rows.append([str(count), *(str(outcomes.count(outcome)) for outcome in header)])
    print_table("MIT with random false closures, 100 runs each", ["false closures", *header], rows)


def gtsam_gnc(path, case):
    import gtsam

    graph, guess = gtsam.readG2o(str(path), False)
    pairs = np.array([graph.at(index).keys() for index in range(graph.size())], np.int64)
    assert np.array_equal(pairs, pairs_of(case.graph))
    graph.addPriorPose2(0, guess.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3))
    settings = gtsam.GncLMParams()
    odometry = np.flatnonzero(abs(pairs[:, 0] - pairs[:, 1]) == 1)
    settings.setKnownInliers([*odometry.tolist(), len(pairs)])
    began = time.perf_counter()
    optimizer = gtsam.GncLMOptimizer(graph, guess, settings)
    values = optimizer.optimize()
    seconds = time.perf_counter() - began
    found = gtsam.utilities.extractPose2(values)[:, :2]
    return score(case, optimizer.getWeights()[:-1] > 0.5, found, seconds)


def run_beside_gtsam():
    spoiler = Spoiler(DATA / MAPS["manhattan"])
    path = SCRATCH / "spoiled.g2o"
    ft.write(path, spoiled(spoiler, "random", 1000 / spoiler.true_count, seed=0).graph)
    case = spoiled_file(path, spoiler)
    results = {"GTSAM `GncLMOptimizer`": gtsam_gnc(path, case)}
    for method in (True, "gnc-tls"):
        results[f"`robust={method!r}`"] = [solved(case, method) for _ in range(2)][-1]
    slowest = results["GTSAM `GncLMOptimizer`"].seconds
    rows = [[name, cell([own]), f"{slowest / own.seconds:.0f}"] for name, own in results.items()]
    header = ["solver", "precision % / recall % / error % / time", "times as fast"]
    print_table("Manhattan with 1,000 random false closures", header, rows)
