"""Bayes nets beside pyAgrum, an Ising grid beside PGMax, long models, and start-up."""

import gzip
import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np

import factree as ft
from benchmarks.common import SCRATCH, THREADS, print_table, report_of
from benchmarks.start_up import _timed
from tests.support.places import DATA

SECONDS_EACH = 0.25  # a job is repeated only while it has taken less than this


def median_seconds(job, repeats, prepare=lambda: None):
    """The first run is a warm-up, unless it alone takes too long."""
    times = []
    while len(times) <= repeats and sum(times) < SECONDS_EACH:
        prepared = prepare()
        began = time.perf_counter()
        result = job(prepared)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:] or times), result


def _as_agrum(gum, net):
    """For a file that pyAgrum's own reader rejects."""
    peer = gum.BayesNet()
    for name in net.variables:
        peer.add(gum.LabelizedVariable(name, name, list(net.states(name))))
    for name in net.variables:
        for parent in reversed(net.parents(name)):
            peer.addArc(parent, name)
        peer.cpt(name).fillWith(net.table(name).ravel().tolist())
    return peer


def _agrum_times(gum, path, evidence, repeats):
    """Reading, the better engine at its better count of threads, and its marginals."""
    try:
        reading, peer = median_seconds(lambda _: gum.loadBN(str(path)), repeats)
    except gum.GumException:
        reading = None
        peer = _as_agrum(gum, ft.discrete.read(path))

    def infer(kind, threads):
        engine = kind(peer)
        engine.setNumberOfThreads(threads)
        engine.setEvidence(evidence)
        engine.makeInference()
        return engine, [engine.posterior(node) for node in peer.nodes()]

    seconds, (engine, _) = min(
        (
            median_seconds(lambda _, kind=kind, threads=threads: infer(kind, threads), repeats)
            for kind in (gum.LazyPropagation, gum.ShaferShenoyInference)
            for threads in (1, THREADS)
        ),
        key=lambda outcome: outcome[0],
    )
    return reading, seconds, {name: engine.posterior(name).toarray() for name in peer.names()}


def _compare(gum, name, entry, evidence, repeats):
    source = DATA / "discrete" / entry["file"]
    path = SCRATCH / f"{name}.bif"
    content = source.read_bytes()
    path.write_bytes(gzip.decompress(content) if source.suffix == ".gz" else content)
    reading, _ = median_seconds(lambda _: ft.discrete.read(path), repeats)
    ours, marginals = median_seconds(
        lambda net: dict(net.infer(evidence).marginals), repeats, lambda: ft.discrete.read(path)
    )
    if gum is None:
        return None, [
            name,
            f"{1e3 * ours:.3g}",
            "not installed",
            "",
            f"{1e3 * reading:.3g}",
            "",
            "",
        ]
    their_reading, theirs, expected = _agrum_times(gum, path, evidence, repeats)
    gap = max(abs(marginals[key] - expected[key]).max() for key in marginals)
    times = [f"{1e3 * t:.4g}" if t else "fails" for t in (ours, theirs, reading, their_reading)]
    return theirs / ours, [name, *times[:2], f"{theirs / ours:.1f}x", *times[2:], f"{gap:.0e}"]


def run(repeats):
    if not (reference := DATA / "discrete" / "reference.json").exists():
        return print(f"Skipped the Bayes nets: {reference} is missing.")
    try:
        import pyagrum as gum
    except ImportError:
        gum = None
    networks = json.loads(reference.read_text())["networks"]
    ft.discrete.read(DATA / "discrete" / networks["link"]["file"]).infer()  # loads the kernels
    ratios, rows = zip(
        *(
            _compare(gum, name, entry, entry["cases"][0]["evidence"], repeats)
            for name, entry in networks.items()
        ),
        strict=True,
    )
    header = ["network", "factree", "pyAgrum", "gain", "read", "pyAgrum's read", "largest gap"]
    print_table("All marginals, in milliseconds", header, rows)
    if gum is not None:
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x"
        )
    return None


def run_loopy(repeats):
    """PGMax needs an old JAX, so FACTREE_PGMAX_PYTHON may name an interpreter of its own."""
    side = 100
    coupling = 0.3
    fields = np.random.default_rng(0).normal(0, 0.5, (side, side, 2))
    np.save(SCRATCH / "fields.npy", fields)

    def build():
        grid = ft.discrete.FactorGraph()
        table = np.exp(coupling * np.array([[1, -1], [-1, 1]]))
        x = grid.add_variables("x", (side, side))
        grid.add_factors([x], np.exp(fields))
        grid.add_factors([x[:-1], x[1:]], table)
        grid.add_factors([x[:, :-1], x[:, 1:]], table)
        return grid

    def propagate(grid):
        beliefs = grid.propagate(schedule="parallel", damping=0.5, max_iterations=100, tolerance=0)
        assert beliefs.iterations == 100
        return beliefs.marginals["x"]

    propagate(build())
    ours, marginals = median_seconds(propagate, repeats, build)
    rows = [["factree", f"{1e3 * ours:.1f}", "", ""]]
    python = os.environ.get("FACTREE_PGMAX_PYTHON", sys.executable)
    peer = report_of(python, "-m", "benchmarks.peers.pgmax_grid", SCRATCH / "fields.npy", coupling)
    if peer is None:
        rows.append(["PGMax", "not installed", "", ""])
    else:
        gap = abs(np.array(peer["marginals"]) - marginals).max()
        theirs = peer["seconds"]
        rows.append(["PGMax", f"{1e3 * theirs:.0f}", f"{theirs / ours:.0f}x", f"{gap:.0e}"])
    print_table("A 100 x 100 Ising grid", ["solver", "ms", "gain", "largest gap"], rows)


def _star_or_chain(count, is_chain):
    graph = ft.discrete.FactorGraph()
    x = graph.add_variables("x", count + 1)
    graph.add_factors([x[:-1] if is_chain else x[0], x[1:]], [[0.9, 0.1], [0.2, 0.8]])
    graph.add_factors([x[1:]], np.random.default_rng(0).random((count, 2)))
    return graph


def _many_states(steps, states):
    rng = np.random.default_rng(0)
    graph = ft.discrete.FactorGraph()
    x = graph.add_variables("x", steps, states)
    graph.add_factors([x[:-1], x[1:]], rng.dirichlet(np.ones(states), states))
    graph.add_factors([x], rng.random((steps, states)))
    return graph


def _noisy_or(count):
    rng = np.random.default_rng(0)
    net = ft.discrete.BayesNet()
    for cause, prior in enumerate(rng.random(count) / 50):
        net.add(f"cause{cause}", 2, [1 - prior, prior])
    net.add_noisy_or("sign", 2, dict(zip(net.variables, rng.random(count), strict=True)), 0.001)
    return net.to_factor_graph({"sign": 1})


def run_scaling(repeats):
    models = {
        "star of 1,000": lambda: _star_or_chain(10**3, False),
        "star of 10,000": lambda: _star_or_chain(10**4, False),
        "chain of 10,000": lambda: _star_or_chain(10**4, True),
        "chain of 100,000": lambda: _star_or_chain(10**5, True),
        "chain of 100, with 2,000 states": lambda: _many_states(100, 2000),
        "noisy-OR of 1,000 causes": lambda: _noisy_or(10**3),
        "noisy-OR of 10,000 causes": lambda: _noisy_or(10**4),
    }
    queries = ["infer", "propagate", "most_probable"]
    rows = []
    for name, build in models.items():
        rows.append([name])
        for job in (getattr(ft.discrete.Model, query) for query in queries):
            job(_noisy_or(100))
            rows[-1].append(f"{1e3 * median_seconds(job, repeats, build)[0]:.4g}")
    print_table("Long models, in milliseconds", ["model", *queries], rows)
    if (alarm := DATA / "discrete" / "bif" / "alarm.bif").exists():
        with tempfile.TemporaryDirectory() as cache:
            times = [_timed(cache, "factree", "infer", alarm)[0] for _ in range(6)]
        rows = [
            ["empty cache", f"{times[0]:.1f}"],
            ["again", f"{statistics.median(times[1:]):.2f}"],
        ]
        print_table("`factree infer alarm.bif`", ["run", "seconds"], rows)
