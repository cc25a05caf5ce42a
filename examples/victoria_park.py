"""Victoria Park: a truck maps trees that all look alike, telling them apart by covariance gating.

The live run decides which tree each sighting is, and a batch solve then starts afresh from those
decisions. The file's own tree numbers are used only to score the results.
Usage: python examples/victoria_park.py DATA [POSES]
"""

import gzip
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import factree as ft

# Gating needs noise that is true to the data, and the file's is not: it claims too much for the
# heading and too little for the trees. These follow the residuals. One wrong match at the end of
# a long loop spoils the map, so the result is sensitive to them.
ODOMETRY_NOISE = ft.Noise.sigma([0.02, 0.01, 0.005])
SIGHTING_NOISE = ft.Noise.sigma(0.35)
GATE = 13.8  # 99.9% of chi-square(2)
SEARCH_RADIUS = 15.0  # m

x = ft.Variables("x", ft.SE2)
tree = ft.Variables("tree", ft.Vec2)
steering = ft.Variables("steering", ft.Vec2)


def steered(step, error):
    """The truck turns more than it reports: by so much a metre, and by a part of the turn."""
    return ft.SE2.from_xytheta([step.x, step.y, step.angle + error @ [step.x, step.angle]])


@ft.factor(guess={"b": lambda a, error, step: a @ steered(step, error)})
def odometry(a: ft.SE2, b: ft.SE2, error: ft.Vec2, step: ft.SE2):
    return ft.between.function(a, b, steered(step, error))


@ft.factor(guess={"place": lambda pose, seen: pose @ seen})
def sighting(pose: ft.SE2, place: ft.Vec2, seen: ft.Vec2):
    return pose.inverse() @ place - seen


class Drive(NamedTuple):
    steps: ft.SE2
    poses: np.ndarray  # for each sighting: where it was made,
    seen: np.ndarray  # the tree's place from there,
    numbers: np.ndarray  # and the file's number for it


def load(data, most_poses):
    steps = []
    sightings = []
    with gzip.open(Path(data, "landmarks", "victoria_park.txt.gz"), "rt") as file:
        for tag, _, target, *values in map(str.split, file):
            if tag == "ODOMETRY":
                steps.append(values[:3])
            elif len(steps) < most_poses:
                sightings.append([len(steps), target, *values[:2]])
    table = np.array(sightings, float)
    poses, numbers = table[:, :2].T.astype(int)
    return Drive(
        ft.SE2.from_xytheta(np.array(steps[: poses[-1]], float)), poses, table[:, 2:], numbers
    )


def anchored(estimator):
    estimator.set(x[0], ft.SE2.identity())
    estimator.fix(x[0])
    estimator.set(steering[0], [0, 0])
    estimator.add(ft.prior(steering[0], [0, 0], noise=ft.Noise.sigma([0.005, 0.05])))
    return estimator


def live(drive):
    """Each sighting goes to the likeliest tree within the gate, or founds a new one."""
    smoother = anchored(ft.Smoother())
    labels = []
    places = np.empty((0, 2))
    steps = list(drive.steps)
    last = 0
    noise = SIGHTING_NOISE
    for k, seen in zip(drive.poses.tolist(), drive.seen, strict=True):
        for j in range(last, k):
            smoother.set(x[j + 1], smoother[x[j]] @ steered(steps[j], smoother[steering[0]]))
            smoother.add(odometry(x[j], x[j + 1], steering[0], steps[j], noise=ODOMETRY_NOISE))
        smoother.update()
        last = k
        place = smoother[x[k]] @ seen
        near = np.flatnonzero(np.linalg.norm(places - place, axis=1) < SEARCH_RADIUS)
        distances = smoother.mahalanobis(sighting(x[k], tree[near], seen, noise=noise))
        if distances.min(initial=np.inf) < GATE:
            label = int(near[distances.argmin()])
            places[label] = place
        else:
            label = len(places)
            places = np.vstack([places, place])
            smoother.set(tree[label], place)
        smoother.add(sighting(x[k], tree[label], seen, noise=noise))
        labels.append(label)
    smoother.update()
    return smoother, np.array(labels)


def batch(drive, labels):
    graph = anchored(ft.Graph())
    count = len(drive.steps)
    graph.add(
        odometry(x[0:count], x[1 : count + 1], steering[0], drive.steps, noise=ODOMETRY_NOISE)
    )
    graph.add(sighting(x[drive.poses], tree[labels], drive.seen, noise=SIGHTING_NOISE))
    return ft.solve(graph)


def agreement(labels, numbers):
    """The share of sightings whose two trees are each the other's most frequent partner."""
    counts = np.zeros((labels.max() + 1, numbers.max() + 1))
    np.add.at(counts, (labels, numbers), 1)
    return np.mean(
        (counts.argmax(axis=1)[labels] == numbers) & (counts.argmax(axis=0)[numbers] == labels)
    )


def main(data, most_poses=np.inf):
    drive = load(data, float(most_poses))
    smoother, labels = live(drive)
    results = {"agreement": agreement(labels, drive.numbers)}
    print(f"{labels.max() + 1} trees found; the file has {len(set(drive.numbers))}")
    print(f"{results['agreement']:.1%} of {len(labels):,} sightings are matched as in the file")
    path = x[0 : len(drive.steps) + 1]
    reference = batch(drive, drive.numbers)[path].translation
    for name, estimate in (("live", smoother), ("batch", batch(drive, labels))):
        results[name] = np.sqrt(np.square(estimate[path].translation - reference).sum(1).mean())
        print(f"{name}: {results[name]:.2f} m RMS from the path that the file's matches give")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
