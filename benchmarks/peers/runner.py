"""Times one Python solver in a process of its own, as the Ceres driver does for Ceres.

Usage: python -m benchmarks.peers.runner SOLVER GRAPH POSES_OUT REPEATS THREADS
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


class Factree:
    def __init__(self, _is_planar, threads):
        import factree

        self.ft = factree
        self.threads = threads

    def read(self, path):
        return self.ft.read(path)

    def solve(self, graph):
        solution = self.ft.solve(graph, threads=self.threads)
        return solution.iterations, lambda: solution[graph.keys("pose")].params


class G2o:
    """Gauss-Newton on the fixed-size block solver, until the cost gains under a millionth.

    Its Python interface has no stopping rule, and each call repeats the analysis. So the warm-up
    finds the count of iterations, and the timed runs make that many in one call.
    """

    def __init__(self, is_planar, _threads):
        import g2opy

        self.counts = {}
        self.g2o = g2opy
        self.group = "SE2" if is_planar else "SE3"

    def read(self, path):
        g2o = self.g2o
        optimizer = self.g2o.SparseOptimizer()
        linear = getattr(g2o, f"LinearSolverEigen{self.group}")()
        blocks = getattr(g2o, f"BlockSolver{self.group}")(linear)
        optimizer.set_algorithm(g2o.OptimizationAlgorithmGaussNewton(blocks))
        optimizer.load(str(path))
        optimizer.vertex(0).set_fixed(True)
        self.path = path
        return optimizer

    def solve(self, optimizer):
        optimizer.initialize_optimization()
        if iterations := self.counts.get(self.path):
            optimizer.optimize(iterations)
        else:
            iterations = self.counts[self.path] = self.count_iterations(optimizer)
        return iterations, lambda: [
            self.pose(optimizer.vertex(k)) for k in range(len(optimizer.vertices()))
        ]

    def count_iterations(self, optimizer):
        previous = np.inf
        for iterations in range(1, 101):
            optimizer.optimize(1)
            optimizer.compute_active_errors()
            cost = optimizer.active_chi2()
            if abs(previous - cost) < 1e-6 * cost:
                return iterations
            previous = cost
        return iterations

    def pose(self, vertex):
        estimate = vertex.estimate()
        if self.group == "SE2":
            return estimate.to_vector()
        turn = estimate.orientation()
        return [*estimate.position(), turn.x(), turn.y(), turn.z(), turn.w()]


class Gtsam:
    """Gauss-Newton with the default multifrontal Cholesky and COLAMD."""

    def __init__(self, is_planar, _threads):
        import gtsam

        self.gtsam = gtsam
        self.is_planar = is_planar

    def read(self, path):
        gtsam = self.gtsam
        graph, values = gtsam.readG2o(str(path), not self.is_planar)
        if self.is_planar:
            graph.addPriorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3))
        else:
            graph.addPriorPose3(0, values.atPose3(0), gtsam.noiseModel.Isotropic.Sigma(6, 1e-3))
        return graph, values

    def optimizer(self, graph, values):
        return self.gtsam.GaussNewtonOptimizer(graph, values)

    def solve(self, problem):
        optimizer = self.optimizer(*problem)
        values = optimizer.optimize()
        return optimizer.iterations(), lambda: [self.pose(values, k) for k in range(values.size())]

    def pose(self, values, key):
        if self.is_planar:
            pose = values.atPose2(key)
            return pose.x(), pose.y(), pose.theta()
        pose = values.atPose3(key)
        return [*pose.translation(), *pose.rotation().toQuaternion().coeffs()]


class GtsamDamped(Gtsam):
    def optimizer(self, graph, values):
        return self.gtsam.LevenbergMarquardtOptimizer(graph, values)


SOLVERS = {"factree": Factree, "g2o": G2o, "gtsam-gn": Gtsam, "gtsam-lm": GtsamDamped}

_TINY = {
    True: "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 0 1\nEDGE_SE2 0 1 1 0 0 2 1 0 2 0 1\n",
    False: "VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1\nVERTEX_SE3:QUAT 1 1 0 0 0 0 0.6 0.8\n"
    "EDGE_SE3:QUAT 0 1 1 0 0 0 0 0 1 2 1 0 0 0 0 2 0 0 0 0 1 0 0 0 1 0 0 1 0 1\n",
}


def megabytes(field):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(field) + 1]) / 1024


def timed(function, *args):
    began = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - began


def main(name, graph, poses_out, repeats, threads):
    with Path(graph).open() as stream:
        is_planar = stream.readline().startswith("VERTEX_SE2")
    solver = SOLVERS[name](is_planar, int(threads))
    with tempfile.NamedTemporaryFile("w", suffix=".g2o") as tiny:  # loads the solver's code
        print(_TINY[is_planar], end="", file=tiny, flush=True)
        solver.solve(solver.read(tiny.name))
    baseline = megabytes("VmRSS:")
    report = {"read": [], "solve": []}
    for repeat in range(int(repeats) + 1):
        problem = poses = None
        problem, reading = timed(solver.read, graph)
        (report["iterations"], poses), solving = timed(solver.solve, problem)
        if repeat == 0:
            report["megabytes"] = megabytes("VmHWM:") - baseline
        else:
            report["read"].append(reading)
            report["solve"].append(solving)
    np.array(poses(), float).tofile(poses_out)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
