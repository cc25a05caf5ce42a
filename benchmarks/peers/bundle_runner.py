"""Times one Python bundle adjuster in a process of its own, as the Ceres driver does for Ceres.

Usage: python -m benchmarks.peers.bundle_runner ADJUSTER PROBLEM SOLVER OUT REPEATS THREADS
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.peers.runner import megabytes, timed


class Factree:
    def __init__(self, solver, threads):
        import factree

        self.ft = factree
        self.options = {"linear_solver": solver, "threads": threads}
        self.read = factree.read
        factree.solve(factree.simulate_bundle(3, 20).graph)  # loads the solver's code

    def solve(self, graph):
        solution = self.ft.solve(graph, **self.options)
        return {"iterations": solution.iterations, "solver": solution.linear_solver}, solution

    def write(self, path, graph, solution):
        if path.suffix == ".bin":
            np.append(*(solution[graph.keys(name)] for name in ("camera", "point"))).tofile(path)
        else:
            self.ft.write(path, graph, solution, format="colmap-binary")


class Pycolmap:
    """Its default parameters are free, as ours are. It stops at our tolerance, not at its own of 0.

    Reading includes the building of Ceres's problem.
    """

    def __init__(self, _solver, threads):
        import pycolmap

        self.colmap = pycolmap
        self.options = pycolmap.BundleAdjustmentOptions(print_summary=False)
        self.options.ceres.min_num_residuals_for_cpu_multi_threading = 0
        self.options.ceres.solver_options.num_threads = threads
        self.options.ceres.solver_options.function_tolerance = 1e-6

    def read(self, path):
        model = self.colmap.Reconstruction(path)
        config = self.colmap.BundleAdjustmentConfig()
        for image in model.reg_image_ids():
            config.add_image(image)
        config.fix_gauge(self.colmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        return model, self.colmap.create_default_bundle_adjuster(self.options, config, model)

    def solve(self, problem):
        summary = problem[1].solve().ceres_summary
        steps = summary.num_successful_steps + summary.num_unsuccessful_steps
        return {"iterations": steps, "solver": summary.linear_solver_type_used.name}, None

    def write(self, path, problem, _solution):
        path.mkdir(exist_ok=True)
        problem[0].write_binary(path)


def main(name, path, solver, out, repeats, threads):
    adjuster = {"factree": Factree, "pycolmap": Pycolmap}[name](solver, int(threads))
    baseline = megabytes("VmRSS:")
    report = {"read": [], "solve": []}
    for repeat in range(int(repeats) + 1):
        problem = solution = None
        problem, reading = timed(adjuster.read, path)
        (facts, solution), solving = timed(adjuster.solve, problem)
        if repeat == 0:
            report |= facts | {"megabytes": megabytes("VmHWM:") - baseline}
        else:
            report["read"].append(reading)
            report["solve"].append(solving)
    adjuster.write(Path(out), problem, solution)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
