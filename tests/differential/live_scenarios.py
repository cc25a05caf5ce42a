"""Random runs for a smoother, with their ground truth, in any unit and about any origin."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import factree as ft

sigma = ft.Noise.sigma
FOCAL_LENGTH = 500.0
BASELINE = 0.12


class New(NamedTuple):
    key: ft.Keys
    truth: Any
    guess: Callable  # from the smoother, as a front end would make it


class Measurement(NamedTuple):
    draw: Callable  # makes the factor, with new noise each time
    keys: tuple
    is_redundant: bool = False


class Step(NamedTuple):
    new: list[New]
    measurements: list[Measurement]


class World:
    """Lengths are in `unit`s, and a step is one long."""

    def __init__(self, rng, length):
        self.rng = rng
        self.length = length
        self.unit = 10 ** rng.uniform(-4, 4)
        self.origin = rng.normal(size=3) * self.unit * rng.choice([0, 10 ** rng.uniform(0, 6.7)])
        start = rng.integers(length)
        self.outage = range(start, start + rng.choice([0, length // 3, length]))

    def decades(self, low, high):
        return 10 ** self.rng.uniform(low, high)

    def noise(self, sigmas):
        return self.rng.normal(0, sigmas)


class Track:
    """A winding path of poses, with odometry, and position fixes if it has a receiver."""

    def __init__(self, world, group, *, forward=0):
        rng = world.rng
        self.world = world
        self.x = ft.Variables("x", group)
        self.size = size = 2 if group is ft.SE2 else 3
        angles = group.dim - size
        self.sigmas = np.repeat(
            [world.unit * world.decades(-6, -1), world.decades(-6, -2)], [size, angles]
        )
        self.fix_sigma = rng.choice([0, world.unit * world.decades(-2, 3)])
        self.start_sigmas = np.repeat(
            [world.unit * world.decades(-3, 3), world.decades(-4, -1)], [size, angles]
        )
        turn = group.exp(np.r_[np.zeros(size), rng.normal(size=angles)])
        self.poses = [group.exp(np.r_[world.origin[:size], np.zeros(angles)]) @ turn]
        for _ in range(world.length):
            twist = np.r_[np.eye(size)[forward] * world.unit, rng.normal(0, 0.05, angles)]
            self.poses.append(self.poses[-1] @ group.exp(twist))

    def _motion(self, a, b):
        motion = self.poses[a].inverse() @ self.poses[b]
        return motion.retract(self.world.noise(self.sigmas))

    def between(self, a, b):
        return ft.between(self.x[a], self.x[b], self._motion(a, b), noise=sigma(self.sigmas))

    def _fix(self, k):
        measured = self.poses[k].translation + self.world.noise([self.fix_sigma] * self.size)
        return ft.position(self.x[k], measured, noise=sigma(self.fix_sigma))

    def step(self, k):
        x = self.x
        if k == 0:
            start = self.poses[0].retract(self.world.noise(self.start_sigmas))
            prior = ft.prior(x[0], start, noise=sigma(self.start_sigmas))
            return Step(
                [New(x[0], self.poses[0], lambda _: start)], [Measurement(lambda: prior, (x[0],))]
            )
        motion = self._motion(k - 1, k)
        new = New(x[k], self.poses[k], lambda smoother: smoother[x[k - 1]] @ motion)
        measurements = [Measurement(functools.partial(self.between, k - 1, k), (x[k - 1], x[k]))]
        if self.fix_sigma and k not in self.world.outage and k % 2:
            measurements.append(Measurement(functools.partial(self._fix, k), (x[k],), True))
        return Step([new], measurements)


def odometry(world, group):
    track = Track(world, group)
    for k in range(world.length):
        step = track.step(k)
        if k > 1 and world.rng.random() < 0.3:
            closure = functools.partial(track.between, k - 2, k)
            step.measurements.append(Measurement(closure, (track.x[k - 2], track.x[k]), True))
        yield step


def _with_landmarks(world, track, place, sight, guess_error, count):
    """`place` draws a point in a pose's frame. `sight` makes a factor from where one is in it."""
    rng = world.rng
    point = ft.Variables("point", ft.Vec(track.size))
    tracked = {}  # the place and the last step of each
    labels = iter(range(10**6))
    for k in range(world.length):
        step = track.step(k)
        pose = track.poses[k]
        tracked = {label: entry for label, entry in tracked.items() if entry[1] >= k}
        while len(tracked) < count:
            label = next(labels)
            relative = place() * world.unit
            tracked[label] = pose @ relative, k + rng.integers(3, 10)
            seen = guess_error(relative)
            guess = functools.partial(lambda live, k, seen: live[track.x[k]] @ seen, k=k, seen=seen)
            step.new.append(New(point[label], pose @ relative, guess))
        for label, (truth, _) in tracked.items():
            keys = track.x[k], point[label]
            draw = functools.partial(sight, *keys, pose.inverse() @ truth)
            step.measurements.append(Measurement(draw, keys))
        yield step


def landmarks(world):
    sigmas = np.array([world.decades(-4, -1.5), world.unit * world.decades(-4, -0.5)])

    def sight(pose, point, seen):
        measured = world.rng.normal([np.arctan2(seen[1], seen[0]), np.hypot(*seen)], sigmas)
        return ft.bearing_range(pose, point, *measured, noise=sigma(sigmas))

    def place():
        return np.array(
            [world.rng.uniform(-5, 15), world.rng.choice([-1, 1]) * world.rng.uniform(6, 12)]
        )

    def guess_error(seen):
        return seen + world.noise([sigmas[1] + 10 * world.unit * sigmas[0]] * 2)

    return _with_landmarks(world, Track(world, ft.SE2), place, sight, guess_error, 3)


def ranges(world):
    """A beacon waits until it has been ranged from two places."""
    range_sigma = world.unit * world.decades(-4, -1.3)

    def sight(pose, point, seen):
        measured = np.hypot(*seen) + world.noise(range_sigma)
        return ft.range(pose, point, measured, noise=sigma(range_sigma))

    def place():
        return np.array(
            [world.rng.uniform(0, 6), world.rng.choice([-1, 1]) * world.rng.uniform(6, 12)]
        )

    def guess_error(seen):
        return seen + world.noise([world.unit] * 2)

    return _with_landmarks(world, Track(world, ft.SE2), place, sight, guess_error, 3)


def camera(world, is_stereo, count=8):
    """Distant points have disparities near the noise, and a monocular guess has a wrong depth."""
    rng = world.rng
    pixel_sigma = world.decades(-1.5, 0)
    model = (
        ft.StereoCamera([FOCAL_LENGTH, FOCAL_LENGTH, 320, 240, BASELINE * world.unit])
        if is_stereo
        else ft.PinholeCamera([FOCAL_LENGTH, FOCAL_LENGTH, 320, 240])
    )
    projection = ft.stereo_projection if is_stereo else ft.projection

    def pixel(seen):
        return model.project(seen) + world.noise([pixel_sigma] * (2 + is_stereo))

    def sight(pose, point, seen):
        return projection(pose, model, point, pixel(seen), noise=sigma(pixel_sigma))

    def place():
        direction = np.r_[rng.choice([-1, 1], 2) * rng.uniform(0.15, 0.5, 2), 1]
        return direction * rng.uniform(18, 50)

    def guess_error(seen):
        return model.unproject(pixel(seen)) if is_stereo else seen * 30 * world.unit / seen[2]

    track = Track(world, ft.SE3, forward=2)
    return _with_landmarks(world, track, place, sight, guess_error, count)


def inertial(world, aid):
    """`aid` is "fixes", "wheels" or None."""
    rng = world.rng
    unit = world.unit
    quality = world.decades(-1.5, 0.5)
    densities = quality * np.array([2e-3, 1.7e-4, 3e-3, 2e-5])

    def sensor(unit):
        return ft.Imu(
            accelerometer_noise_density=densities[0] * unit,
            gyroscope_noise_density=densities[1],
            accelerometer_random_walk=densities[2] * unit,
            gyroscope_random_walk=densities[3],
            gravity=[0, 0, -9.81 * unit],
        )

    units = np.repeat([unit, 1], 3)
    bias_sigmas = np.repeat([0.02, 1e-3], 3)
    every = rng.choice([2, 10, 50])
    run = ft.simulate_imu(
        sensor(1),
        world.length * every / 200,
        bias=world.noise(bias_sigmas),
        seed=rng.integers(1 << 30),
    )
    motions = sensor(unit).preintegrate(
        run.times,
        accelerometer=run.accelerometer * unit,
        gyroscope=run.gyroscope,
        keyframes=run.times[::every],
    )
    poses = run.poses[::every]
    poses = ft.SE3.from_parts(
        translation=poses.translation * unit + world.origin, rotation=poses.rotation
    )
    velocities = run.velocities[::every] * unit
    biases = run.biases[::every] * units
    x, v, b = ft.Variables("x", ft.SE3), ft.Variables("v", ft.Vec3), ft.Variables("b", ft.Vec(6))
    aid_sigma = unit * (world.decades(-2, 1.5) if aid == "fixes" else world.decades(-2, -1))

    def measure(k):
        error = world.noise([aid_sigma] * 3)
        if aid == "fixes":
            return ft.position(x[k], poses[k].translation + error, noise=sigma(aid_sigma))
        speed = poses[k].rotation.inverse() @ velocities[k]
        return ft.body_velocity(x[k], v[k], speed + error, noise=sigma(aid_sigma))

    def start(key, truth, sigmas):
        error = world.noise(sigmas)
        guess = truth.retract(error) if key.family is x else truth + error
        prior = ft.prior(key, guess, noise=sigma(sigmas))
        return New(key, truth, lambda _: guess), Measurement(lambda: prior, (key,))

    def predicted(smoother, k, part):
        before = [smoother[family[k - 1]] for family in (x, v, b)]
        return (*motions[k - 1].predict(*before), before[2])[part]

    first = [
        start(x[0], poses[0], np.repeat([unit * world.decades(-3, 2), 0.02], 3)),
        start(v[0], velocities[0], np.full(3, 0.1 * unit)),
        start(b[0], biases[0], bias_sigmas * units),
    ]
    yield Step(*map(list, zip(*first, strict=True)))
    for k in range(1, world.length):
        states = (x[k], poses[k]), (v[k], velocities[k]), (b[k], biases[k])
        new = [
            New(*state, functools.partial(predicted, k=k, part=part))
            for part, state in enumerate(states)
        ]
        keys = x[k - 1], v[k - 1], x[k], v[k], b[k - 1]
        measurements = [
            Measurement(functools.partial(motions[k - 1].factors, *keys), keys),
            Measurement(
                functools.partial(motions[k - 1].bias_walk, b[k - 1], b[k]), (b[k - 1], b[k])
            ),
        ]
        if aid and k not in world.outage:
            measurements.append(Measurement(functools.partial(measure, k), (x[k], v[k]), True))
        yield Step(new, measurements)


SCENARIOS = {
    "planar odometry": functools.partial(odometry, group=ft.SE2),
    "spatial odometry": functools.partial(odometry, group=ft.SE3),
    "landmarks": landmarks,
    "ranges": ranges,
    "monocular": functools.partial(camera, is_stereo=False),
    "stereo": functools.partial(camera, is_stereo=True),
    "IMU and fixes": functools.partial(inertial, aid="fixes"),
    "IMU and wheels": functools.partial(inertial, aid="wheels"),
    "IMU alone": functools.partial(inertial, aid=None),
    "many stereo points": functools.partial(camera, is_stereo=True, count=60),
    "many monocular points": functools.partial(camera, is_stereo=False, count=60),
}
