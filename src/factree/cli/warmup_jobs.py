"""Fills the cache with every kernel, and with the traced code that small, ordinary jobs reach."""

import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import factree as ft
from factree.factors import g2o
from factree.incremental.replay import Replay, moments
from factree.runtime import ahead, cache


def warm_up() -> str:
    """Returns where the kernels are kept."""
    if not cache.is_writable():
        raise ft.FactreeError("No cache folder is writable. Set FACTREE_CACHE_DIR to one that is.")
    # Helpers start with the longest kernel, and with those that the jobs below need last.
    ahead.expect(
        ["incremental.transaction.*", "nonlinear.piecewise.*", "discrete.*", "incremental.*", "*"]
    )
    for dimensions, edge in ((2, g2o.edge_se2), (3, g2o.edge_se3)):
        truth = ft.simulate_pose_graph(6, dimensions=dimensions).truth
        group = type(truth)
        steps = truth[:-1].inverse() @ truth[1:]
        x = ft.Variables("pose", group)
        for kind in (edge, ft.between):
            for information in (np.eye(group.dim), np.eye(group.dim) + 0.1):
                graph = ft.Graph()
                graph.add(kind(x[0:5], x[1:6], steps, noise=ft.Noise.information(information)))
                graph.add(
                    kind(
                        x[0],
                        x[5],
                        truth[5] @ group.exp([0.5] * group.dim),
                        noise=ft.Noise.information(information),
                    )
                )
                graph.fix(x[0])
                solution = ft.solve(graph)
                solution.covariance(x[1])
                ft.certify(graph, solution, staircase=False)
    _compile_bundle_kernels()
    _compile_inertial_kernels()
    _compile_rare_kernels()
    _compile_step_control()
    ahead.load_all(["*"])
    return f"The kernels are compiled, in {cache.folder()}."


def _compile_inertial_kernels() -> None:
    imu = ft.Imu(
        accelerometer_noise_density=1e-2,
        gyroscope_noise_density=1e-3,
        accelerometer_random_walk=1e-3,
        gyroscope_random_walk=1e-4,
        gravity=[0, 0, -9.81],
    )
    run = ft.simulate_imu(imu, 1.0)
    graph = ft.Graph()
    motions = imu.preintegrate(
        run.times,
        accelerometer=run.accelerometer,
        gyroscope=run.gyroscope,
        keyframes=run.times[::50],
    )
    x, v, b = ft.Variables("x", ft.SE3), ft.Variables("v", ft.Vec3), ft.Variables("b", ft.Vec(6))
    graph.add(motions.factors(x[0:4], v[0:4], x[1:5], v[1:5], b[0:4]))
    graph.add(motions.bias_walk(b[0:4], b[1:5]))
    for keys, value in ((x[0], run.poses[0]), (v[0], run.velocities[0]), (b[0], run.biases[0])):
        graph.add(ft.prior(keys, value, noise=ft.Noise.sigma(0.1)))
    ft.solve(graph)


def _compile_step_control() -> None:
    """A smoother's beacon, from a guess so poor that the first step must be shortened."""
    x = ft.Variables("x", ft.SE2)
    beacon = ft.Variables("beacon", ft.Vec2)[0]
    noise = ft.Noise.sigma(0.1)
    smoother = ft.Smoother(lag_steps=3, method="dog-leg")
    smoother.set(beacon, [9.0, 0.1], permanent=True)
    for k in range(6):
        smoother.set(x[k], [k, 0, 3])
        smoother.add(ft.prior(x[k], [k, 0, 0], noise=noise))
        smoother.add(ft.range(x[k], beacon, np.hypot(k - 2, 5), noise=noise))
        smoother.update()
    pickle.loads(pickle.dumps(smoother))


def _compile_bundle_kernels() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ft.write(Path(folder, "scene.bal"), ft.simulate_bundle(4, 40).graph)
        graph = ft.read(Path(folder, "scene.bal"))
    for linear_solver in ("dense-schur", "sparse-schur", "iterative-schur"):
        ft.solve(graph, linear_solver=linear_solver, max_iterations=3)
    ft.behind_camera(graph, graph.factors[0])


def _compile_rare_kernels() -> None:
    """Those of the dog-leg, a factor too wide to unroll, QR, files, rejection, the smoother."""
    size = 20

    @ft.factor
    def saturating(value: NDArray[Any]) -> Any:
        return np.arctan(value)

    v = ft.Variables("v", ft.Vec(size))
    graph = ft.Graph()
    graph.set(v[0], np.full(size, 3.0))
    graph.add(saturating(v[0], noise=ft.Noise.sigma(1.0)))
    ft.solve(graph, method="dog-leg")
    ft.solve(graph, linear_solver="qr").joint_covariance(v[0])
    with tempfile.TemporaryDirectory() as folder:
        ft.write(Path(folder, "graph.g2o"), ft.simulate_pose_graph(100).graph)
        graph = ft.read(Path(folder, "graph.g2o"))
    ft.solve(graph, robust=True)
    player = Replay(ft.Smoother(lag_steps=10))
    for moment in moments(graph):
        player.play(moment)
    player.smoother.covariance(moment.pose.keys)
