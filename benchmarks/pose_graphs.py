"""Real pose graphs, side by side with Ceres, g2o and GTSAM."""

import importlib.util
import statistics
import sys

import numpy as np

from benchmarks.common import SCRATCH, THREADS, print_table, report_of
from benchmarks.peers import ceres
from tests.support.places import DATA
from tests.support.pose_file import PoseFile

HEADLINE = [
    "pose2/intel.g2o.gz",
    "pose2/M3500.g2o.gz",
    "pose2/city10000.g2o.gz",
    "pose2/kitti_00.g2o.gz",
    "pose3/sphere2500.g2o.gz",
    "pose3/parking-garage.g2o.gz",
]
OTHERS = [
    "pose2/FR079.g2o",
    "pose2/MIT.g2o",
    "pose2/intel_carlone.g2o",
    "pose2/kitti_05.g2o.gz",
    "pose2/manhattanOlson3500.g2o.gz",
    "pose3/smallGrid3D.g2o",
]
NOISY = ["pose2/M3500a.g2o.gz", "pose2/M3500c.g2o.gz", "pose3/sphere_bignoise_vertex3.g2o.gz"]
PEERS = ["Ceres", "g2o", "GTSAM"]

# GTSAM's error is the logarithm, so its optimum is slightly off when scored in g2o's error.
_SAME_MAP = 1.01


def _set_ups():
    """For each solver, the commands of its set-ups; none if it is not installed."""
    python = [sys.executable, "-m", "benchmarks.peers.runner"]
    driver = ceres.build(SCRATCH)
    return {
        "factree": [[*python, "factree"]],
        "Ceres": [[driver]] if driver else [],
        "g2o": [[*python, "g2o"]] if importlib.util.find_spec("g2opy") else [],
        "GTSAM": [[*python, "gtsam-gn"], [*python, "gtsam-lm"]]
        if importlib.util.find_spec("gtsam")
        else [],
    }


def _measure(file, set_ups, repeats):
    """Each solver's report: that of its fastest set-up among those that find the best map."""
    graph = PoseFile.read(DATA / file)
    poses = SCRATCH / "poses.bin"
    reports = {}
    for solver, commands in set_ups.items():
        path = SCRATCH / "graph.g2o"
        graph.write(path, 0.5 if solver == "GTSAM" else 1.0)  # GTSAM's angles are twice g2o's
        for command in commands:
            if report := report_of(*command, path, poses, repeats, THREADS):
                report["cost"] = graph.cost(np.fromfile(poses).reshape(graph.poses.shape))
                report["ms"] = 1e3 * statistics.median(report["solve"])
                reports.setdefault(solver, []).append(report)
    best = min(report["cost"] for found in reports.values() for report in found)
    for found in reports.values():
        for report in found:
            report["missed"] = not report["cost"] <= _SAME_MAP * best
    return {s: min(found, key=lambda r: (r["missed"], r["ms"])) for s, found in reports.items()}


def _speed_up(reports):
    times = [reports[p]["ms"] for p in PEERS if p in reports and not reports[p]["missed"]]
    return min(times) / reports["factree"]["ms"] if times else None


def _time_cell(report):
    missed = f", stops at {report['cost']:.4g}" if report["missed"] else ""
    return f"{report['ms']:.1f} ({report['iterations']}){missed}"


def run(files, repeats):
    if missing := [file for file in files if not (DATA / file).exists()]:
        print(f"\nSkipped the pose graphs: {missing[0]} is not in {DATA}. Set FACTREE_DATA.")
        return
    set_ups = _set_ups()
    results = {f.split("/")[1].split(".")[0]: _measure(f, set_ups, repeats) for f in files}

    def cells(reports, cell, solvers=set_ups):
        return [
            cell(reports[s]) if s in reports else "failed" if set_ups[s] else "not installed"
            for s in solvers
        ]

    ratios = {name: _speed_up(reports) for name, reports in results.items()}
    rows = [
        [
            name,
            f"{reports['factree']['cost']:.7g}",
            *cells(reports, _time_cell),
            f"{ratios[name]:.1f}x" if ratios[name] else "-",
        ]
        for name, reports in results.items()
    ]
    print_table(
        "Solving: milliseconds (iterations)",
        ["graph", "our cost", *set_ups, "against the fastest"],
        rows,
    )
    if found := [ratio for ratio in ratios.values() if ratio]:
        print(f"\nGeometric mean of {len(found)}: {statistics.geometric_mean(found):.2f}x")
    readers = ["factree", "g2o", "GTSAM"]
    rows = [
        [
            name,
            *cells(reports, lambda r: f"{1e3 * statistics.median(r['read']):.1f}", readers),
            *cells(reports, lambda r: f"{r['megabytes']:.1f}"),
        ]
        for name, reports in results.items()
    ]
    header = ["graph", *(f"{s} read" for s in readers), *(f"{s} MiB" for s in set_ups)]
    print_table("Reading in milliseconds, and peak memory beyond the imports", header, rows)
