"""Bundle adjustment, side by side with Ceres on BAL problems and with pycolmap on its models."""

import bz2
import gzip
import importlib.util
import statistics
import sys

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import SCRATCH, THREADS, print_table, report_of
from benchmarks.peers import ceres
from tests.support.colmap_cost import colmap_cost
from tests.support.places import DATA

REAL = {
    "ladybug-49": "bal/ladybug-49-7776-pre.txt.bz2",
    "trafalgar-21": "bal/trafalgar-21-11315-pre.txt.gz",
    "trafalgar-39": "bal/trafalgar-39-18060-pre.txt.gz",
}
MODELS = ["crane_mast_text", "test_colmap_binary"]
SCHUR_SOLVERS = ["DENSE_SCHUR", "SPARSE_SCHUR", "ITERATIVE_SCHUR"]

# Cameras: points, and Ceres's solvers. One factorisation for 1,800 outlasts its iterative solve.
SIMULATED = {350: (240_000, SCHUR_SOLVERS), 1800: (1_000_000, ["ITERATIVE_SCHUR"])}

_RUNNER = [sys.executable, "-m", "benchmarks.peers.bundle_runner"]
_SAME_COST = 1.0001


def bal_cost(path, values):
    """One evaluator for both solvers, which shares no code with either."""
    camera_count, _, count = np.loadtxt(path, int, max_rows=1)
    rows = np.loadtxt(path, skiprows=1, max_rows=count)
    total = 0.0
    cameras, points = np.split(values, [9 * camera_count])
    cameras = cameras.reshape(-1, 9)
    points = points.reshape(-1, 3)
    turns = Rotation.from_rotvec(cameras[:, :3]).as_matrix()
    for part in np.array_split(rows, count // 100_000 + 1):
        own, seen = part[:, :2].astype(int).T
        moved = np.einsum("nij,nj->ni", turns[own], points[seen]) + cameras[own, 3:6]
        plane = -moved[:, :2] / moved[:, 2:]
        (focal, k1, k2) = cameras[own, 6:].T
        square = (plane**2).sum(axis=1)
        scale = focal * (1 + square * (k1 + square * k2))
        total += ((scale[:, np.newaxis] * plane - part[:, 2:]) ** 2).sum() / 2
    return total


def _timed(report):
    report["ms"] = 1e3 * statistics.median(report["solve"])
    report["read_ms"] = 1e3 * statistics.median(report["read"])
    return report


def measure(command, path, solver, repeats):
    values = SCRATCH / "values.bin"
    report = report_of(*command, path, solver, values, repeats, THREADS)
    return report and _timed(
        {"solver": solver, **report, "cost": bal_cost(path, np.fromfile(values))}
    )


def _compare(path, solvers, repeats):
    """Our report, and that of Ceres's fastest solver among those that reach its best cost."""
    driver = ceres.build(SCRATCH, "ceres_bundle")
    theirs = [measure([driver], path, solver, repeats) for solver in solvers if driver]
    theirs = [report for report in theirs if report]
    least = min((report["cost"] for report in theirs), default=0)
    best = min(theirs, key=lambda r: (r["cost"] > _SAME_COST * least, r["ms"]), default=None)
    return measure([*_RUNNER, "factree"], path, "auto", max(repeats, 3)), best


def _print(title, peer, results):
    def cells(report):
        if report is None:
            return ["not installed, or failed", "-", "-", "-"]
        time = f"{report['ms']:,.1f} ({report['iterations']}, {report['solver']})"
        return [
            time,
            f"{report['cost']:.8g}",
            f"{report['megabytes']:,.0f}",
            f"{report['read_ms']:,.1f}",
        ]

    ratios = {name: b["ms"] / a["ms"] for name, (a, b) in results.items() if a and b}
    rows = [
        [name, *cells(ours), *cells(theirs), f"{ratios[name]:.1f}x" if name in ratios else "-"]
        for name, (ours, theirs) in results.items()
    ]
    columns = [
        c for solver in ("factree", peer) for c in (f"{solver} ms", "cost", "MiB", "read ms")
    ]
    print_table(title, ["problem", *columns, "speed-up"], rows)
    if len(ratios) > 1:
        print(
            f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.1f}x"
        )


def _lacks(files, what):
    if missing := [file for file in files if not (DATA / file).exists()]:
        print(f"\nSkipped {what}: {missing[0]} is not in {DATA}. Set FACTREE_DATA.")
    return bool(missing)


def run_real(repeats):
    if _lacks(REAL.values(), "the BAL problems"):
        return
    path = SCRATCH / "problem.bal"
    results = {}
    for name, file in REAL.items():
        path.write_bytes(
            (bz2 if file.endswith(".bz2") else gzip).decompress((DATA / file).read_bytes())
        )
        results[name] = _compare(path, SCHUR_SOLVERS, repeats)
    _print("BAL problems", "Ceres", results)


def run_simulated(cameras):
    """Ceres runs once, since that takes it up to a minute."""
    import factree

    (points, solvers) = SIMULATED[cameras]
    path = SCRATCH / "problem.bal"
    factree.write(path, graph := factree.simulate_bundle(cameras, points).graph)
    name = f"{cameras:,} cameras, {graph.factor_count:,} observations"
    _print("A simulated problem", "Ceres", {name: _compare(path, solvers, 0)})


def run_colmap(repeats):
    if _lacks([f"colmap/{name}" for name in MODELS], "the COLMAP models"):
        return
    if not importlib.util.find_spec("pycolmap"):
        print("\nSkipped the COLMAP models: pycolmap, which scores them, is not installed.")
        return
    import pycolmap

    def report(solver, name):
        arguments = DATA / "colmap" / name, "auto", SCRATCH / f"{solver}-{name}", repeats, THREADS
        found = report_of(*_RUNNER, solver, *arguments)
        return found and _timed(
            found | {"cost": colmap_cost(pycolmap.Reconstruction(arguments[2]))}
        )

    results = {name: (report("factree", name), report("pycolmap", name)) for name in MODELS}
    _print("COLMAP models", "pycolmap", results)
