"""All marginal covariances, and solving by QR, beside GTSAM."""

import importlib.util
import json
import statistics
import sys
from pathlib import Path

from benchmarks.common import SCRATCH, THREADS, print_table, report_of
from benchmarks.peers.runner import Gtsam, timed
from tests.support.places import DATA
from tests.support.pose_file import PoseFile

FILES = ["pose2/city10000.g2o.gz", "pose3/sphere2500.g2o.gz"]
JOBS = {
    "covariances": "all marginal covariances",
    "qr": "solving by QR",
    "qr_step": "the same, an iteration",
}


def _factree(path):
    import factree as ft

    graph = ft.read(path)
    solution, solving = timed(lambda: ft.solve(graph, linear_solver="qr", threads=THREADS))
    _, inverting = timed(ft.solve(graph, threads=THREADS).covariance, graph.keys("pose"))
    return {"covariances": inverting, "qr": solving, "qr_step": solving / solution.iterations}


def _gtsam(path):
    import gtsam

    with Path(path).open() as stream:
        graph, values = Gtsam(stream.readline().startswith("VERTEX_SE2"), THREADS).read(path)
    parameters = gtsam.GaussNewtonParams()
    parameters.setLinearSolverType("MULTIFRONTAL_QR")
    optimizer, setting_up = timed(gtsam.GaussNewtonOptimizer, graph, values, parameters)
    solved, solving = timed(optimizer.optimize)

    def covariances():
        marginals = gtsam.Marginals(graph, solved)
        return [marginals.marginalCovariance(key) for key in range(solved.size())]

    solving += setting_up
    return {
        "covariances": timed(covariances)[1],
        "qr": solving,
        "qr_step": solving / optimizer.iterations(),
    }


def run(repeats):
    if not all((DATA / file).exists() for file in FILES):
        print(f"\nSkipped the covariances: the graphs are not in {DATA}. Set FACTREE_DATA.")
        return
    rows = []
    path = SCRATCH / "graph.g2o"
    for file in FILES:
        graph = PoseFile.read(DATA / file)
        command = (sys.executable, "-m", "benchmarks.uncertainty")
        graph.write(path)
        ours = report_of(*command, "factree", path, repeats)
        theirs = None
        if importlib.util.find_spec("gtsam"):
            graph.write(path, 0.5)
            theirs = report_of(*command, "gtsam", path, min(repeats, 3))
        for job, title in JOBS.items():
            peer = (
                [f"{theirs[job]:.0f}", f"{theirs[job] / ours[job]:.0f}x"]
                if theirs
                else ["not installed", "-"]
            )
            rows.append([file.split("/")[1].split(".")[0], title, f"{ours[job]:.1f}", *peer])
    print_table(
        "Covariances and QR: milliseconds", ["graph", "job", "factree", "GTSAM", "ratio"], rows
    )


if __name__ == "__main__":
    solver, path, repeats = sys.argv[1:]
    runs = [{"factree": _factree, "gtsam": _gtsam}[solver](path) for _ in range(int(repeats) + 1)]
    print(json.dumps({job: 1e3 * statistics.median(run[job] for run in runs[1:]) for job in JOBS}))
