"""Normalised estimation errors of simulated inertial runs. Each job scores a run's last state."""

import collections
import functools

import numpy as np

import factree as ft
from examples.visual_inertial import IMU, START_SIGMAS, b, fly, state_error, v, x

ANTENNA = np.array([0.3, -0.5, 1.0])
FIX_SIGMA = 0.05
WHEEL_SIGMA = 0.05
STEP = 40  # samples between states
OUTAGE = 0.3  # of the run, twice: three minutes in ten


class Flight:
    """`aid` is "fixes", "outages" or "wheels"."""

    def __init__(self, seconds, seed, aid):
        self.aid = aid
        self.fix_sigma = FIX_SIGMA
        random = np.random.default_rng([seed, 1])
        error = random.normal(0, START_SIGMAS)
        run = ft.simulate_imu(IMU, seconds, bias=error[9:], seed=seed)
        self.truth = run.poses[-1], run.velocities[-1], run.biases[-1]
        self._states = run.poses[::STEP], run.velocities[::STEP], run.biases[::STEP]
        self.guess = run.poses[0].retract(error[:6]), run.velocities[0] + error[6:9], np.zeros(6)
        sigmas = np.split(START_SIGMAS, [6, 9])
        self.priors = [
            ft.prior(family[0], value, noise=ft.Noise.sigma(sigma))
            for family, value, sigma in zip((x, v, b), self.guess, sigmas, strict=True)
        ]
        self.motions = IMU.preintegrate(
            run.times,
            accelerometer=run.accelerometer,
            gyroscope=run.gyroscope,
            keyframes=run.times[::STEP],
        )
        poses = run.poses[STEP::STEP]
        self.fixes = random.normal(poses @ ANTENNA, FIX_SIGMA)
        speeds = poses.rotation.inverse() @ run.velocities[STEP::STEP]
        self.speeds = random.normal(speeds, WHEEL_SIGMA)

    def measurements(self, i):
        motion = self.motions[i]
        yield motion.factors(x[i], v[i], x[i + 1], v[i + 1], b[i])
        yield motion.bias_walk(b[i], b[i + 1])
        if self.aid == "wheels":
            noise = ft.Noise.sigma(WHEEL_SIGMA)
            yield ft.body_velocity(x[i + 1], v[i + 1], self.speeds[i], noise=noise)
            return
        phase = i / len(self.motions) % 0.5
        has_fix = (self.aid == "fixes") | (phase < 0.1) | (phase >= 0.1 + OUTAGE)
        if np.any(has_fix):
            i = i[has_fix] if np.ndim(i) else i
            yield ft.position_fix(
                x[i + 1], self.fixes[i], ANTENNA, noise=ft.Noise.sigma(self.fix_sigma)
            )

    def graph(self):
        graph = ft.Graph()
        for factors in (*self.priors, *self.measurements(np.arange(len(self.motions)))):
            graph.add(factors)
        return graph

    def set_truth(self, graph):
        for family, values in zip((x, v, b), self._states, strict=True):
            graph.set(family[: len(values)], values)


def batch(seconds, seed, aid):
    flight = Flight(seconds, seed, aid)
    return state_error(ft.solve(flight.graph()), len(flight.motions), flight.truth)[1]


def fixed_lag(seconds, seed, aid):
    return fly_with_lag(Flight(seconds, seed, aid), 10)


def fly_with_lag(flight, lag):
    smoother = ft.Smoother(lag_steps=lag)
    state = flight.guess
    new = flight.priors
    for k in range(len(flight.motions) + 1):
        if k:
            pose, velocity, bias = (smoother[family[k - 1]] for family in (x, v, b))
            state = *flight.motions[k - 1].predict(pose, velocity, bias), bias
            new = flight.measurements(k - 1)
        for family, value in zip((x, v, b), state, strict=True):
            smoother.set(family[k], value)
        for factors in new:
            smoother.add(factors)
        smoother.update()
    return state_error(smoother, len(flight.motions), flight.truth)[1]


def visual_fixed_lag(seconds, seed):
    (last,) = collections.deque(fly(seconds, seed, 2.0, point_count=100, samples_a_frame=100), 1)
    return state_error(*last)[1]


JOBS = {
    "IMU and GNSS, batch": functools.partial(batch, aid="fixes"),
    "IMU and GNSS with two outages, batch": functools.partial(batch, aid="outages"),
    "IMU and GNSS with two outages, lag of 2 s": functools.partial(fixed_lag, aid="outages"),
    "IMU and wheels, lag of 2 s": functools.partial(fixed_lag, aid="wheels"),
    "IMU and stereo camera at 2 Hz, lag of 2 s": visual_fixed_lag,
}
