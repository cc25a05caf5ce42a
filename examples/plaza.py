"""Plaza1: a mower maps four radio beacons from ranges and odometry alone, in batch and live.

The radios read about 7% long, so their scale is estimated too.
Usage: python examples/plaza.py DATA
"""

import gzip
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io

import factree as ft

RANGE_NOISE = ft.Noise.sigma(0.55)
RANGE_LOSS = ft.Huber(2.0)
ODOMETRY_SIGMAS = np.array([0.02, 0.01, 0.002])  # after a second
LEAST_SPREAD = 1.5  # m, across the path: from a line, a beacon looks like its mirror image

x = ft.Variables("x", ft.SE2)
beacon = ft.Variables("beacon", ft.Vec2)
scale = ft.Variables("scale", ft.Scalar)


@ft.factor
def radio(pose: ft.SE2, place: ft.Vec2, scale: ft.Scalar, measured: ft.Scalar):
    return scale * np.linalg.norm(place - pose.translation) - measured


class Run(NamedTuple):
    """There is a pose for each range."""

    reckoned: ft.SE2
    steps: ft.SE2
    step_sigmas: np.ndarray
    beacons: np.ndarray
    ranges: np.ndarray
    true_path: np.ndarray


def load(data):
    with gzip.open(Path(data, "landmarks", "Plaza1_.mat.gz")) as file:
        tables = scipy.io.loadmat(file)
    times, _, beacons, ranges = tables["TD"][tables["TD"][:, 0].argsort()].T  # the log jumps back
    clock, distances, turns = tables["DR"].T
    headings = turns.cumsum()
    along = distances * np.exp(1j * (headings - turns / 2))
    path = along.real.cumsum(), along.imag.cumsum(), headings
    reckoned = ft.SE2.from_xytheta(np.transpose([np.interp(times, clock, c) for c in path]))
    sigmas = ODOMETRY_SIGMAS * np.sqrt(np.maximum(np.diff(times), 0.01))[:, np.newaxis]
    truth = np.transpose([np.interp(times, *tables["GT"][:, [0, k]].T) for k in (1, 2)])
    steps = reckoned[:-1].inverse() @ reckoned[1:]
    return Run(reckoned, steps, sigmas, beacons.astype(int), ranges, truth)


def locate(places, ranges):
    """A beacon by linear least squares, or None if the places are too close to a line."""
    offsets = places - places.mean(axis=0)
    if np.linalg.eigvalsh(offsets.T @ offsets / len(offsets))[0] < LEAST_SPREAD**2:
        return None
    squares = np.square(places).sum(axis=1) - np.square(ranges)
    return np.linalg.lstsq(2 * offsets, squares - squares.mean())[0]


def anchor(estimator, run):
    """A graph and a smoother take the same calls."""
    estimator.set(x[0], run.reckoned[0])
    estimator.fix(x[0])
    estimator.set(scale[0], 1.0)
    estimator.add(ft.prior(scale[0], 1.0, noise=ft.Noise.sigma(0.1)))


def ranges_at(run, rows):
    seen = beacon[run.beacons[rows]]
    return radio(x[rows], seen, scale[0], run.ranges[rows], noise=RANGE_NOISE, loss=RANGE_LOSS)


def batch(run):
    graph = ft.Graph()
    rows = np.arange(len(run.ranges))
    anchor(graph, run)
    graph.add(
        ft.between(x[rows[:-1]], x[rows[1:]], run.steps, noise=ft.Noise.sigma(run.step_sigmas))
    )
    graph.add(ranges_at(run, rows))
    for label in np.unique(run.beacons):
        heard = run.beacons == label
        graph.set(beacon[label], locate(run.reckoned.translation[heard], run.ranges[heard]))
    return ft.solve(graph)


def live(run):
    """A beacon's ranges wait until they tell it from its mirror image."""
    smoother = ft.Smoother()
    waiting = {}
    anchor(smoother, run)
    steps = zip(run.steps, run.step_sigmas, run.beacons[1:].tolist(), strict=True)
    for k, (step, sigmas, label) in enumerate(steps, 1):
        smoother.set(x[k], smoother[x[k - 1]] @ step)
        smoother.add(ft.between(x[k - 1], x[k], step, noise=ft.Noise.sigma(sigmas)))
        if beacon[label] in smoother:
            smoother.add(ranges_at(run, k))
        else:
            (rows := waiting.setdefault(label, [])).append(k)
            place = locate(smoother[x[rows]].translation, run.ranges[rows])
            if place is not None:
                smoother.set(beacon[label], place)
                smoother.add(ranges_at(run, rows))
        smoother.update()
    return smoother


def error(run, poses):
    """RMS, after the best rigid alignment with the true path."""
    ours, true = (path @ [1, 1j] for path in (poses.translation, run.true_path))
    ours = ours - ours.mean()
    true = true - true.mean()
    turn = np.vdot(ours, true)
    return np.sqrt(np.square(abs(ours * turn / abs(turn) - true)).mean())


def main(data):
    run = load(data)
    print(f"odometry alone: {error(run, run.reckoned):.2f} m RMS from the true path")
    errors = {}
    for name, estimate in (("batch", batch(run)), ("live", live(run))):
        errors[name] = error(run, estimate[x[0 : len(run.ranges)]])
        print(f"{name}: {errors[name]:.2f} m, with ranges {estimate[scale[0]]:.3f} times too long")
    return errors


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
