"""Normalised estimation errors of simulated inertial runs. Each job scores a run's last state."""

import numpy as np
from scipy.stats import chi2

import factree as ft
from benchmarks.common import print_table
from examples.visual_inertial import IMU, START_SIGMAS, b, fly, state_error, v, x

ANTENNA, FIX_SIGMA, STEP = np.array([0.3, -0.5, 1.0]), 0.05, 40


def _gnss(seconds, seed):
    """The truth, the first state's guess, its priors, the motions, and the fixes."""
    random = np.random.default_rng([seed, 1])
    error = random.normal(0, START_SIGMAS)
    run = ft.simulate_imu(IMU, seconds, bias=error[9:], seed=seed)
    guess = run.poses[0].retract(error[:6]), run.velocities[0] + error[6:9], np.zeros(6)
    sigmas = np.split(START_SIGMAS, [6, 9])
    priors = [
        ft.prior(family[0], value, noise=ft.Noise.sigma(sigma))
        for family, value, sigma in zip((x, v, b), guess, sigmas, strict=True)
    ]
    motions = IMU.preintegrate(
        run.times,
        accelerometer=run.accelerometer,
        gyroscope=run.gyroscope,
        keyframes=run.times[::STEP],
    )
    fixes = run.poses[STEP::STEP] @ ANTENNA + random.normal(0, FIX_SIGMA, (len(motions), 3))
    return (run.poses[-1], run.velocities[-1], run.biases[-1]), guess, priors, motions, fixes


def _measurements(motions, fixes, i):
    return (
        motions[i].factors(x[i], v[i], x[i + 1], v[i + 1], b[i]),
        motions[i].bias_walk(b[i], b[i + 1]),
        ft.position_fix(x[i + 1], fixes[i], ANTENNA, noise=ft.Noise.sigma(FIX_SIGMA)),
    )


def gnss_batch(seconds, seed):
    truth, _, priors, motions, fixes = _gnss(seconds, seed)
    graph = ft.Graph()
    for factors in (*priors, *_measurements(motions, fixes, np.arange(len(motions)))):
        graph.add(factors)
    return state_error(ft.solve(graph), len(motions), truth)[1]


def gnss_fixed_lag(seconds, seed):
    truth, state, new, motions, fixes = _gnss(seconds, seed)
    smoother = ft.Smoother(lag_steps=10)
    for k in range(len(motions) + 1):
        if k:
            pose, velocity, bias = (smoother[family[k - 1]] for family in (x, v, b))
            state = *motions[k - 1].predict(pose, velocity, bias), bias
            new = _measurements(motions, fixes, k - 1)
        for family, value in zip((x, v, b), state, strict=True):
            smoother.set(family[k], value)
        for factors in new:
            smoother.add(factors)
        smoother.update()
    return state_error(smoother, len(motions), truth)[1]


def visual_fixed_lag(seconds, seed):
    *_, last = fly(seconds, seed)
    return state_error(*last)[1]


JOBS = {
    "IMU and GNSS, batch": gnss_batch,
    "IMU and GNSS, lag of 2 s": gnss_fixed_lag,
    "IMU and stereo camera, lag of 1 s": visual_fixed_lag,
}


def run(runs=100, seconds=30.0):
    low, high = np.divide(chi2.interval(0.95, 15 * runs), runs)
    rows = [
        [name, f"{np.mean([job(seconds, seed) for seed in range(runs)]):.1f}"]
        for name, job in JOBS.items()
    ]
    title = f"Mean normalised squared error after {seconds:g} s, of {runs} runs"
    print_table(f"{title}: 95% lie in {low:.1f} to {high:.1f}", ["job", "15 states"], rows)
