"""Whether the smoother is right: many random runs, and very long ones with no absolute sensor."""

from collections import Counter

import numpy as np

import factree as ft
from benchmarks.common import print_table
from examples.visual_inertial import IMU, b, v, x
from tests.differential.live_runs import KINDS, draw

GRADES = ["right", "another minimum", "covariance off", "estimate off", "raised an error"]


def _grade(kind, seed):
    try:
        score = draw(kind, seed)
        if score.is_right:
            return "right"
        print(kind, seed, score, flush=True)
        if draw(kind, seed, from_estimate=True).is_right:
            return "another minimum"
    except ft.FactreeError as error:
        print(kind, seed, error, flush=True)
        return "raised an error"
    return "covariance off" if score.error <= 0.5 else "estimate off"


def run_draws(count=1000):
    rows = []
    for kind in KINDS:
        grades = Counter(_grade(kind, seed) for seed in range(count))
        rows.append([kind, *(grades[grade] for grade in GRADES)])
    print_table("Random runs of the smoother", ["scenario", *GRADES], rows)


def _odometry(count):
    """Returns the distance from dead reckoning, and a variance beside the propagated one."""
    pose = ft.Variables("pose", ft.SE2)
    sigmas = np.array([0.01, 0.01, 0.01])
    noise = ft.Noise.sigma(sigmas)
    reckoned = ft.SE2.identity()
    covariance = np.zeros((3, 3))
    smoother = ft.Smoother(lag_steps=10)
    smoother.set(pose[0], reckoned)
    smoother.fix(pose[0])
    for k, turn in enumerate(np.random.default_rng(0).normal(0, 0.003, count).tolist(), 1):
        step = ft.SE2.from_xytheta([1, 0, turn])
        cos = np.cos(turn)
        sin = np.sin(turn)
        transition = np.array([[cos, sin, sin], [-sin, cos, cos], [0, 0, 1]])
        covariance = transition @ covariance @ transition.T + np.diag(sigmas**2)
        reckoned = reckoned @ step
        smoother.set(pose[k], smoother[pose[k - 1]] @ step)
        smoother.add(ft.between(pose[k - 1], pose[k], step, noise=noise))
        smoother.update()
    distance = np.linalg.norm(smoother[pose[k]].translation - reckoned.translation)
    return distance, smoother.covariance(pose[k])[1, 1], covariance[1, 1]


def _resting_imu(seconds):
    """At rest the variance along x is a polynomial in time."""
    start_sigma = 1e-3
    times = np.arange(100 * seconds + 1) / 100
    motions = IMU.preintegrate(
        times,
        accelerometer=np.tile([0, 0, 9.81], (len(times), 1)),
        gyroscope=np.zeros((len(times), 3)),
        keyframes=times[::10],
    )
    smoother = ft.Smoother(lag_steps=20)
    state = ft.SE3.identity(), np.zeros(3), np.zeros(6)
    for family, value in zip((x, v, b), state, strict=True):
        smoother.set(family[0], value)
        smoother.add(ft.prior(family[0], value, noise=ft.Noise.sigma(start_sigma)))
    for k in range(1, len(motions) + 1):
        before = [smoother[family[k - 1]] for family in (x, v, b)]
        for family, value in zip(
            (x, v, b), (*motions[k - 1].predict(*before), before[2]), strict=True
        ):
            smoother.set(family[k], value)
        smoother.add(motions[k - 1].factors(x[k - 1], v[k - 1], x[k], v[k], b[k - 1]))
        smoother.add(motions[k - 1].bias_walk(b[k - 1], b[k]))
        smoother.update()
    t = float(seconds)
    tilt = start_sigma**2 * (t**4 / 4 + t**6 / 36)
    tilt += IMU.gyroscope_noise_density**2 * t**5 / 20 + IMU.gyroscope_random_walk**2 * t**7 / 252
    right = start_sigma**2 * (1 + t**2 + t**4 / 4) + 9.81**2 * tilt
    right += IMU.accelerometer_noise_density**2 * t**3 / 3
    right += IMU.accelerometer_random_walk**2 * t**5 / 20
    return np.linalg.norm(smoother[x[k]].translation), smoother.covariance(x[k])[0, 0], right


def run_dead_reckoning():
    jobs = {"a million steps of odometry": _odometry(10**6), "an hour of IMU": _resting_imu(3600)}
    rows = [
        [name, f"{distance:.1g}", f"{found**0.5:.6g}", f"{right**0.5:.6g}"]
        for name, (distance, found, right) in jobs.items()
    ]
    header = ["run", "metres from dead reckoning", "sigma, m", "propagated sigma, m"]
    print_table("With no absolute sensor", header, rows)
