"""Solving and certifying beside GTSAM's staircase and Shonan averaging; a gradient's cost."""

import importlib.util
import json
import statistics
import sys

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table, report_of, time_limit
from benchmarks.peers.runner import timed
from factree.certificate.objective import edges_of
from factree.core.problem import Problem
from tests.support.places import DATA

FILES = ["pose2/intel", "pose3/parking-garage", "pose3/sphere2500", "pose2/city10000"]
TIME_LIMIT = 15  # seconds, for GTSAM


def _rotations_of(path):
    """A graph of the file's rotations alone, with the same chordal weights and the same start."""
    whole = ft.read(path)
    problem = Problem.of(whole)
    edges = edges_of(problem)
    size = edges.dimension
    poses = edges.space.from_rows(problem.values.reshape(-1, edges.space.size))
    group = type(poses.rotation)
    x = ft.Variables("pose", group)
    graph = ft.Graph()
    graph.set(x[: len(poses)], poses.rotation)
    graph.fix(x[0])
    turns = group.from_matrix(edges.transforms[:, :size, :size].swapaxes(-1, -2))
    noise = ft.Noise.sigma((size - 1) ** -0.5 / edges.roots[:, : group.dim])
    graph.add(ft.between(x[edges.a], x[edges.b], turns, noise=noise))
    return graph


def _factree(graph):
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


def _edges_and_matrices(problem):
    edges = edges_of(problem)
    values = problem.values.reshape(-1, edges.space.size)
    return edges, edges.space.from_rows(values).to_matrix()


def _turn(gtsam, matrix):
    return gtsam.Rot3(matrix) if len(matrix) == 3 else gtsam.Rot2.fromCosSin(*matrix[:, 0])


def _staircase(graph):
    """It is given factree's solution as its start, free of charge."""
    import gtsam
    from gtsam.symbol_shorthand import R, T

    edges, poses = _edges_and_matrices(ft.solve(graph).applied_to(Problem.of(graph)))
    size = edges.dimension
    turning = getattr(gtsam, f"FrobeniusBetweenFactorRot{size}")
    moving = getattr(gtsam, f"RelativeTranslationFactor{size}")
    factors = gtsam.NonlinearFactorGraph()
    for a, b, transform, roots in zip(edges.a, edges.b, edges.transforms, edges.roots, strict=True):
        turn = _turn(gtsam, transform[:size, :size].T)
        noise = gtsam.noiseModel.Isotropic.Sigma(size * size, 1 / roots[0])
        factors.add(turning(R(a), R(b), turn, noise))
        factors.add(moving(R(a), T(a), T(b), transform[size, :size], roots[size] ** 2))
    start = gtsam.Values()
    for k, pose in enumerate(poses):
        start.insert(R(k), np.asfortranarray(pose[:size, :size].T))
        start.insert(T(k), np.asfortranarray(pose[np.newaxis, :size, size]))
    parameters = gtsam.RiemannianStaircaseParams()
    parameters.pMin = size
    with time_limit(TIME_LIMIT, {"over": TIME_LIMIT}):
        result, seconds = timed(
            lambda: gtsam.RiemannianStaircaseOptimizer(factors, start, parameters).optimize()
        )
    objective = 2 * result.getCostPerLevel()[-1]
    return {"certify": seconds, "objective": objective, "certified": result.certified}


def _shonan(graph):
    """From the file's start. Its default linear solver is the quickest of its three here."""
    import gtsam

    edges, rotations = _edges_and_matrices(Problem.of(graph))
    size = edges.dimension
    pose = getattr(gtsam, f"Pose{size}")
    factors = [
        getattr(gtsam, f"BetweenFactorPose{size}")(
            a,
            b,
            pose(_turn(gtsam, transform.T), np.zeros(size)),
            gtsam.noiseModel.Diagonal.Sigmas(np.full(3 * size - 3, 1 / roots[0])),
        )
        for a, b, transform, roots in zip(*edges[:4], strict=True)
    ]
    start = gtsam.Values()
    for k, rotation in enumerate(rotations):
        start.insert(k, _turn(gtsam, rotation))
    parameters = getattr(gtsam, f"ShonanAveragingParameters{size}")(
        gtsam.LevenbergMarquardtParams.CeresDefaults()
    )
    averaging = getattr(gtsam, f"ShonanAveraging{size}")
    (found, least), seconds = timed(lambda: averaging(factors, parameters).run(start, size, 10))
    blocks = np.array([getattr(found, f"atRot{size}")(k).matrix().T for k in range(len(rotations))])
    is_certified = least > parameters.getOptimalityThreshold()
    return {"certify": seconds, "objective": edges.objective(blocks), "certified": is_certified}


SOLVERS = {"factree": _factree, "staircase": _staircase, "shonan": _shonan}
READERS = {"poses": ft.read, "rotations": _rotations_of}


def _objective(report):
    return f"{report['objective']:.5g}" + ("" if report["certified"] else ", not certified")


def _row(file, kind, peer, repeats):
    command = (sys.executable, "-m", "benchmarks.certificates", DATA / f"{file}.g2o.gz", kind)
    ours = report_of(*command, "factree", repeats)
    row = [file.split("/")[1], kind]
    row += (f"{1e3 * ours[job]:.1f}" for job in ("solve", "gradient", "certify"))
    row.append(_objective(ours))
    if not importlib.util.find_spec("gtsam"):
        return [*row, "not installed", "-", "-"]
    total = ours["solve"] + ours["certify"]
    match report_of(*command, peer, 0):
        case {"over": limit}:
            return [*row, f"over {1e3 * limit:,.0f}", "-", f"over {limit / total:.0f}"]
        case {"certify": seconds} as theirs:
            return [*row, f"{1e3 * seconds:,.0f}", _objective(theirs), f"{seconds / total:.0f}"]
    return [*row, "failed", "-", "-"]


def run(repeats):
    if not DATA.exists():
        print(f"\nSkipped the certificates: the graphs are not in {DATA}. Set FACTREE_DATA.")
        return
    peers = {"poses": "staircase", "rotations": "shonan"}
    rows = (_row(file, kind, peer, repeats) for kind, peer in peers.items() for file in FILES)
    header = ["graph", "of", "solve", "gradient", "certify", "objective"]
    header += "GTSAM", "its objective", "speed-up"
    print_table("Gradients and certificates: milliseconds", header, rows)


if __name__ == "__main__":
    path, kind, solver, repeats = sys.argv[1:]
    runs = [SOLVERS[solver](READERS[kind](path)) for _ in range(int(repeats) + 1)]
    runs = runs[1:] or runs
    print(json.dumps({job: statistics.median(run[job] for run in runs) for job in runs[0]}))
