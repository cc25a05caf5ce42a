"""Solving and certifying beside GTSAM's Riemannian staircase, and the cost of a gradient."""

import importlib.util
import json
import statistics
import sys

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table, report_of
from benchmarks.peers.runner import timed
from factree.certificate.objective import edges_of
from factree.core.problem import Problem
from tests.support.places import DATA

FILES = ["pose2/intel", "pose3/parking-garage", "pose3/sphere2500", "pose2/city10000"]


def _factree(path):
    graph = ft.read(path)
    keys = graph.keys("pose")
    slopes = {keys: np.ones((len(keys), keys.family.space.dim))}
    solution, solving = timed(lambda: ft.solve(graph, threads=THREADS))
    proof, certifying = timed(ft.certify, graph, solution)
    _, backward = timed(lambda: solution.gradient(slopes).sqrt_information(graph.factors[0]))
    return {
        "solve": solving,
        "certify": certifying,
        "gradient": backward,
        "objective": proof.objective,
        "certified": proof.is_global,
    }


def _gtsam(path):
    """On the same objective. It is given factree's solution as its start, free of charge."""
    import gtsam
    from gtsam.symbol_shorthand import R, T

    graph = ft.read(path)
    problem = ft.solve(graph).applied_to(Problem.of(graph))
    space, edges = edges_of(problem)
    size = edges.dimension
    turning = getattr(gtsam, f"FrobeniusBetweenFactorRot{size}")
    moving = getattr(gtsam, f"RelativeTranslationFactor{size}")
    factors = gtsam.NonlinearFactorGraph()
    for a, b, transform, roots in zip(edges.a, edges.b, edges.transforms, edges.roots, strict=True):
        matrix = transform[:size, :size].T
        turn = gtsam.Rot3(matrix) if size == 3 else gtsam.Rot2.fromCosSin(*matrix[:, 0])
        noise = gtsam.noiseModel.Isotropic.Sigma(size * size, 1 / roots[0])
        factors.add(turning(R(a), R(b), turn, noise))
        factors.add(moving(R(a), T(a), T(b), transform[size, :size], roots[size] ** 2))
    start = gtsam.Values()
    for k, pose in enumerate(space.from_rows(problem.values.reshape(-1, space.size)).to_matrix()):
        start.insert(R(k), np.asfortranarray(pose[:size, :size].T))
        start.insert(T(k), np.asfortranarray(pose[np.newaxis, :size, size]))
    parameters = gtsam.RiemannianStaircaseParams()
    parameters.pMin = size
    result, seconds = timed(
        lambda: gtsam.RiemannianStaircaseOptimizer(factors, start, parameters).optimize()
    )
    objective = 2 * result.getCostPerLevel()[-1]
    return {"certify": seconds, "objective": objective, "certified": result.certified}


def run(repeats):
    if not DATA.exists():
        print(f"\nSkipped the certificates: the graphs are not in {DATA}. Set FACTREE_DATA.")
        return
    command = (sys.executable, "-m", "benchmarks.certificates")
    rows = []
    for file in FILES:
        path = DATA / f"{file}.g2o.gz"
        ours = report_of(*command, "factree", path, repeats)
        theirs = importlib.util.find_spec("gtsam") and report_of(*command, "gtsam", path, 0)
        row = [file.split("/")[1], *(f"{1e3 * ours[job]:.1f}" for job in ("solve", "gradient"))]
        for report in (ours, theirs):
            if report:
                flag = "" if report["certified"] else ", not certified"
                row += f"{1e3 * report['certify']:.1f}", f"{report['objective']:.5g}{flag}"
            else:
                row += "no result", "-"
        rows.append(row)
    header = ["graph", "solve", "gradient", "certify", "objective", "GTSAM", "its objective"]
    print_table("Gradients and certificates: milliseconds", header, rows)


if __name__ == "__main__":
    solver, path, repeats = sys.argv[1:]
    runs = [{"factree": _factree, "gtsam": _gtsam}[solver](path) for _ in range(int(repeats) + 1)]
    runs = runs[1:] or runs
    print(json.dumps({job: statistics.median(run[job] for run in runs) for job in runs[0]}))
