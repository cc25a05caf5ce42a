"""A robust inertial solve with mixtures and switches, and the file that it was once saved to."""

from pathlib import Path

import numpy as np
import pytest

import factree as ft

KEPT = Path(__file__).parents[1] / "saved" / "robust-fusion-1.ft"
JUMPS = [3, 8, 9, 15]
x, v, b = ft.Variables("x", ft.SE3), ft.Variables("v", ft.Vec3), ft.Variables("b", ft.Vec(6))


def fusion():
    imu = ft.Imu(
        accelerometer_noise_density=2e-3,
        gyroscope_noise_density=1.7e-4,
        accelerometer_random_walk=3e-3,
        gyroscope_random_walk=2e-5,
        gravity=[0, 0, -9.81],
    )
    run = ft.simulate_imu(imu, 10.0)
    graph = ft.Graph()
    i = np.arange(20)
    poses = run.poses[::100]
    noise = ft.Noise.sigma(0.05)
    antenna = [0.0, 0.0, 0.5]
    motions = imu.preintegrate(
        run.times,
        accelerometer=run.accelerometer,
        gyroscope=run.gyroscope,
        keyframes=run.times[::100],
    )
    graph.set(x[0], poses[0])
    graph.set(v[0], run.velocities[0])
    graph.add(motions.factors(x[i], v[i], x[i + 1], v[i + 1], b[i]))
    graph.add(motions.bias_walk(b[i], b[i + 1]))
    graph.add(ft.prior(b[0], np.zeros(6), noise=ft.Noise.sigma(0.1)))
    places = poses @ antenna + np.random.default_rng(0).normal(0, 0.05, (21, 3))
    places[JUMPS] += [3, -2, 1]
    fixes = graph.add(ft.position_fix(x[0:21], places, antenna, noise=noise))
    seen = poses[2].inverse() @ poses[18]
    switch = ft.Variables("switch", ft.Scalar)[0]
    graph.add(ft.max_mixture(*(ft.between(x[2], x[k], seen, noise=noise) for k in (12, 18))))
    graph.add(ft.switchable(ft.between(x[2], x[18], seen, noise=noise), switch))
    graph.add(ft.prior(switch, 1.0, noise=ft.Noise.sigma(1.0)))
    return graph, fixes, poses


def test_jumps_of_the_receiver_are_rejected():
    graph, fixes, poses = fusion()
    solution = ft.solve(graph, robust=True)
    assert [handle.rows.tolist() for handle in solution.rejected] == [JUMPS]
    assert solution.is_rejected(fixes).sum() == len(JUMPS)
    np.testing.assert_allclose(solution[x[0:21]].translation, poses.translation, atol=0.15)


def test_the_kept_file_opens_whole():
    solution = ft.load(KEPT)
    (rejected,) = solution.rejected
    assert (rejected.name, len(rejected), solution.robust) == ("position_fix", 4, "consensus")
    np.testing.assert_allclose(solution.residuals(rejected), [[-3, 2, -1]] * 4, atol=0.25)
    assert [len(handle) for handle in solution.factors] == [20, 20, 1, 17, 1, 1, 1]
    assert solution.winners(solution.factors[4]).tolist() == [1]
    total = sum(solution.costs(handle).sum() for handle in solution.factors)
    assert total == pytest.approx(solution.cost)
