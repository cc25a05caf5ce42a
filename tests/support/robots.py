"""Several robots' maps of one world, each in a frame of its own."""

from typing import NamedTuple

import numpy as np

import factree as ft

STRIDE = 10_000


class Fleet(NamedTuple):
    poses: ft.Variables
    ids: np.ndarray  # (robots, steps)
    truth: object
    maps: list[ft.Graph]
    true_closures: object
    false_closures: object
    whole: ft.Graph  # the true factors, started from the truth


def fleet(
    seed,
    group=ft.SE2,
    *,
    anchor=None,
    robots=3,
    steps=120,
    closures=20,
    false=0,
    cluster=0,
    far=0.0,
    unit=1.0,
    loss=None,
):
    """Robot 0's frame is the world's, unless each map has a prior at its own "origin".

    `cluster` false closures agree with each other.
    """
    random = np.random.default_rng(seed)
    size = group.point_size
    scales = np.where(np.arange(group.dim) < size, unit, 1.0)
    sigmas = np.where(np.arange(group.dim) < size, 0.03 * unit, 0.005)
    noise = ft.Noise.sigma(sigmas)
    x = ft.Variables("pose", group)
    ids = STRIDE * np.arange(robots)[:, np.newaxis] + np.arange(steps)

    def anywhere(count, reach):
        tangents = random.normal(size=(count, group.dim)) * 2
        tangents[:, :size] = 0
        tangents[:, 6:] *= 0.1
        shifts = np.zeros((count, group.dim))
        shifts[:, :size] = random.normal(size=(count, size)) * reach
        return group.exp(shifts) @ group.exp(tangents)

    def measure(relative):
        return relative.retract(random.normal(size=(len(relative), group.dim)) * sigmas)

    def path(start, moves):
        poses = [start]
        for move in moves:
            poses.append(poses[-1] @ move)
        return np.array([pose.params for pose in poses])

    moves = random.normal(size=(robots, steps - 1, group.dim)) * 0.2 + np.eye(group.dim)[0]
    moves[..., 6:] = 0
    starts = anywhere(robots, 5 * unit)
    truth = group(np.vstack([path(starts[r], group.exp(moves[r] * scales)) for r in range(robots)]))
    flat = ids.ravel()
    whole = ft.Graph()
    whole.set(x[flat], truth)
    whole.fix(x[0])

    def between(a, b, measured=None, **options):
        measured = measure(truth[a].inverse() @ truth[b]) if measured is None else measured
        return ft.between(x[flat[a]], x[flat[b]], measured, noise=noise, **options), measured

    maps = []
    for robot, frame in enumerate(anywhere(robots, far + 20 * unit)):
        own = robot * steps + np.arange(steps)
        odometry, measured = between(own[:-1], own[1:])
        start = frame @ truth[own[0]] if robot else truth[0]
        if anchor == "origin":
            start = group.identity()
        graph = ft.Graph()
        graph.set(x[flat[own]], group(path(start, measured)))
        graph.add(odometry)
        whole.add(odometry)
        if anchor == "fixed":
            graph.fix(x[flat[own[0]]])
        elif anchor in ("prior", "origin"):
            graph.add(ft.prior(x[flat[own[0]]], start, noise=noise))
        maps.append(graph)

    def ends(count):
        first = np.arange(count) % (robots - 1)
        both = steps * np.array([first, first + 1]) + random.integers(1, steps - 1, (2, count))
        return np.where(random.random(count) < 0.5, both, both[::-1])

    true_closures, _ = between(*ends(closures), loss=loss)
    whole.add(true_closures)
    a, b = ends(false)
    run = 10 + np.arange(cluster)
    mistaken = truth[run].inverse() @ anywhere(1, 5 * unit)[0] @ truth[steps + run]
    wrong = group(np.vstack([anywhere(false, 10 * unit).params, measure(mistaken).params]))
    false_closures, _ = between(np.append(a, run), np.append(b, steps + run), wrong, loss=loss)
    return Fleet(x, ids, truth, maps, true_closures, false_closures, whole)
