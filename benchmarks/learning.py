"""Forward and backward passes through batches of pose graphs, beside Theseus."""

import importlib.util
import json
import os
import statistics
import sys
import time
from typing import Any, NamedTuple

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table, report_of, time_limit
from factree.core.problem import Problem

POSE_COUNTS = (64, 512, 2048)
BATCH_SIZES = (1, 16, 128)
PASSES = ("forward", "backward")
# Theseus is stopped after so many times factree's time, but not before so many seconds.
MOST_RATIO = 15
LEAST_LIMIT = 3.0
SIGMAS = np.array([0.05] * 3 + [0.01] * 3)


class Task(NamedTuple):
    """One map in space, whose measurements have other noise in each problem of the batch."""

    a: Any
    b: Any
    measured: ft.SE3
    truth: ft.SE3
    guess: ft.SE3


def _task(count, batch_size):
    graph, truth = ft.simulate_pose_graph(count, dimensions=3)
    a, b = Problem.of(graph).batches[0].members()
    noise = np.random.default_rng(1).normal(0, SIGMAS, (batch_size, len(a), 6))
    return Task(
        a, b, (truth[a].inverse() @ truth[b]).retract(noise), truth, graph[graph.keys("pose")]
    )


def _factree(task, torch):
    """Returns a function from the weights to the positions."""
    from factree.torch import layer

    x = ft.Variables("x", ft.SE3)[: len(task.truth)]
    graph = ft.Graph()
    graph.set(x, task.guess)
    graph.fix(x[0])
    edges = graph.add(ft.between(x[task.a], x[task.b], task.measured[0], noise=ft.Noise.sigma(1)))
    solve = layer(graph, [(edges, "measured"), (edges, "sqrt_information")], x)
    measured = torch.tensor(task.measured.params)
    return lambda weights: solve(measured, weights.expand(len(task.a), 6))[..., :3]


def _theseus(task, torch):
    """Vectorised Gauss-Newton on CHOLMOD, with the implicit backward mode."""
    import theseus as th

    def tensor_of(poses):
        return torch.tensor(poses.to_matrix()[..., :3, :])

    batch_size = len(task.measured)
    guess = tensor_of(task.guess).expand(batch_size, -1, -1, -1)
    measured = tensor_of(task.measured)
    poses = [th.SE3(tensor=guess[:, k].clone(), name=f"x{k}") for k in range(guess.shape[1])]
    weight = th.DiagonalCostWeight(th.Variable(torch.ones(1, 6, dtype=torch.float64), name="w"))
    objective = th.Objective(dtype=torch.float64)
    for k, (a, b) in enumerate(zip(task.a, task.b, strict=True)):
        objective.add(th.Between(poses[a], poses[b], th.SE3(tensor=measured[:, k]), weight))
    anchoring = th.ScaleCostWeight(torch.tensor(1e3, dtype=torch.float64))
    objective.add(th.Difference(poses[0], th.SE3(tensor=guess[:1, 0].clone()), anchoring))
    optimizer = th.GaussNewton(
        objective, linear_solver_cls=th.CholmodSparseSolver, rel_err_tolerance=1e-6, vectorize=True
    )
    layer = th.TheseusLayer(optimizer)
    start = {pose.name: guess[:, k] for k, pose in enumerate(poses)}

    def positions(weights):
        options = {"backward_mode": "implicit"}
        solved, _ = layer.forward({**start, "w": weights[None]}, optimizer_kwargs=options)
        return torch.stack([solved[pose.name] for pose in poses], dim=1)[..., 3]

    return positions


def _measure(library, count, batch_size, repeats, cpu_time, limit):
    """Making the layer is not timed. The loss is the positions' mean squared error."""
    import torch

    threads = 1 if cpu_time else THREADS
    torch.set_num_threads(threads)
    os.environ["FACTREE_THREADS"] = str(threads)
    clock = time.thread_time if cpu_time else time.perf_counter
    task = _task(count, batch_size)
    positions = library(task, torch)
    truth = torch.tensor(task.truth.translation)
    runs = []
    while len(runs) <= repeats and (len(runs) < 2 or np.sum(runs) < LEAST_LIMIT):
        weights = torch.tensor(1 / SIGMAS, requires_grad=True)
        with time_limit(limit, {}, cpu_time):
            began = clock()
            loss = (positions(weights) - truth).square().mean()
            forward = clock() - began
        report = {"forward": forward, "loss": loss.item()}
        with time_limit(max(limit - forward, 1e-3), report, cpu_time):
            began = clock()
            loss.backward()
            runs.append((forward, clock() - began))
    forward, backward = map(statistics.median, zip(*runs[1:], strict=True))
    return report | {"forward": forward, "backward": backward}


def _row(count, batch_size, repeats, cpu_time):
    def measured(library, limit):
        command = sys.executable, "-m", "benchmarks.learning", library
        return report_of(*command, count, batch_size, repeats, int(cpu_time), limit)

    def cells(report):
        return [f"{1e3 * report[p]:,.1f}" if p in report else "stopped" for p in PASSES]

    ours = measured("factree", 3600)
    total = ours["forward"] + ours["backward"]
    row = [f"{count:,}", batch_size, *cells(ours)]
    limit = max(MOST_RATIO * total, LEAST_LIMIT)
    if not importlib.util.find_spec("theseus") or (theirs := measured("theseus", limit)) is None:
        return [*row, "no result", "-", "-", "-"]
    if "backward" in theirs:
        ratio = f"{(theirs['forward'] + theirs['backward']) / total:.0f}"
    else:
        ratio = f"over {limit / total:.0f}"
    difference = f"{abs(theirs['loss'] / ours['loss'] - 1):.0e}" if theirs else "-"
    return [*row, *cells(theirs), ratio, difference]


def run(repeats, cpu_time):
    """With `cpu_time`, each library has one thread, which suits a busy machine."""
    if not importlib.util.find_spec("torch"):
        print("\nSkipped the layers: PyTorch is not installed.")
        return
    header = ["poses", "batch", *PASSES, *(f"Theseus {name}" for name in PASSES)]
    header += "speed-up", "losses differ by"
    rows = (_row(count, size, repeats, cpu_time) for count in POSE_COUNTS for size in BATCH_SIZES)
    print_table("A solve as a layer: milliseconds", header, rows)


if __name__ == "__main__":
    name, *counts, limit = sys.argv[1:]
    library = {"factree": _factree, "theseus": _theseus}[name]
    print(json.dumps(_measure(library, *map(int, counts), float(limit))))
