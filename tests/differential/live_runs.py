"""Drives a smoother through a random run with random edits, and scores it against an oracle.

Linear runs are solved again in 100-digit arithmetic. The others are solved in batch by QR, from
the ground truth.
"""

import decimal
import math
import pickle
from collections import Counter
from typing import NamedTuple

import numpy as np

import factree as ft
from tests.differential.live_scenarios import SCENARIOS, World, sigma

KINDS = ["linear", *SCENARIOS]
_EDITS = ["set", "remove", "replace", "fix", "marginalize", "save"]
_REACH = 3  # steps: newer variables than this are still needed


class Score(NamedTuple):
    """The worst of the variables that are compared."""

    error: float  # in the oracle's standard deviations
    least_ratio: float  # of a standard deviation to the oracle's
    greatest_ratio: float
    is_marginalized: bool

    @property
    def is_right(self):
        """A marginal prior keeps its linearisation, so the run can only be close to the batch."""
        if self.is_marginalized:
            return self.error <= 1 and self.least_ratio >= 0.9
        return self.error <= 0.5 and 0.95 <= self.least_ratio <= self.greatest_ratio <= 1.05


def _score(errors, deviations, found, right, is_marginalized):
    is_free = deviations > 0
    ratios = found[is_free] / right[is_free]
    error = np.max(abs(errors[is_free]) / deviations[is_free], initial=0)
    return Score(error, ratios.min(initial=1), ratios.max(initial=1), is_marginalized)


def _exact_solution(count, rows, held):
    """Means and standard deviations, from rows of (coefficients by unknown, target, sigma)."""
    with decimal.localcontext(prec=100):
        exact = decimal.Decimal
        system = np.full((count, 2 * count + 1), exact(0))
        for coefficients, target, deviation in rows:
            for i, a in coefficients.items():
                weight = a / exact(deviation) ** 2
                system[i, -1] += weight * exact(target)
                for j, b in coefficients.items():
                    system[i, j] += weight * b
        system[range(count), range(count, 2 * count)] = exact(1)
        for i, value in held.items():
            system[i] = exact(0)
            system[i, [i, -1]] = exact(1), exact(value)
        for i in range(count):
            system[i] /= system[i, i]
            for j in np.flatnonzero(system[:, i]):
                if j != i:
                    system[j] -= system[j, i] * system[i]
        return system[:, -1].astype(float), np.sqrt(system.diagonal(count).astype(float))


def _linear(world, smoother):
    rng = world.rng
    p = ft.Variables("p", ft.Scalar)
    truth = world.origin[0] + world.unit * rng.normal(size=world.length).cumsum()
    rows = {}
    optional = []
    held = {}

    def measure(a, b):
        deviation = world.unit * world.decades(-6, 3)
        target = truth[b] - (0 if a is None else truth[a]) + world.noise(deviation)
        if a is None:
            return ft.prior(p[b], target, noise=sigma(deviation)), ({b: 1}, target, deviation)
        return ft.between(p[a], p[b], target, noise=sigma(deviation)), (
            {a: -1, b: 1},
            target,
            deviation,
        )

    def add(a, b):
        factor, row = measure(a, b)
        handle = smoother.add(factor)
        rows[handle] = row
        return handle, a, b

    for k in range(world.length):
        present = smoother.keys(p).ids.tolist()
        smoother.set(p[k], truth[k] + world.noise(10 * world.unit))
        add(k - 1 if k else None, k)
        if k and rng.random() < 0.5:
            optional.append(add(rng.choice([None, *present]), k))
        optional = [entry for entry in optional if {*entry[1:]} <= {None, k, *present}]
        edit = rng.choice(_EDITS) if k and rng.random() < 0.4 else None
        chosen = rng.choice(present) if k else None
        if edit == "set" and chosen not in held:
            smoother.set(p[chosen], truth[chosen] + world.noise(10 * world.unit))
        elif edit == "fix":
            held[chosen] = truth[chosen]
            smoother.set(p[chosen], truth[chosen])
            smoother.fix(p[chosen])
        elif edit == "marginalize":
            smoother.marginalize(p[chosen])
        elif edit == "remove" and optional:
            handle = optional.pop(rng.integers(len(optional)))[0]
            smoother.remove(handle)
            del rows[handle]
        elif edit == "replace" and optional:
            handle, a, b = optional[rng.integers(len(optional))]
            factor, rows[handle] = measure(a, b)
            smoother.replace(handle, factor)
        smoother.update()
        if edit == "save":
            smoother = pickle.loads(pickle.dumps(smoother))
    means, deviations = _exact_solution(world.length, rows.values(), held)
    keys = smoother.keys(p)
    found = np.sqrt(smoother.covariance(keys)[:, 0, 0])
    right = deviations[keys.ids]
    return _score(smoother[keys] - means[keys.ids], right, found, right, False)


class Run:
    """The smoother, and all that the oracle needs."""

    def __init__(self, world, smoother):
        self.rng = world.rng
        self.unit = world.unit
        self.smoother = smoother
        self.truth = {}
        self.factors = {}  # each with its measurement, by handle
        self.fixed = []
        self.last_estimates = {}
        self.is_marginalized = False

    def advance(self, step):
        for new in step.new:
            self.truth[new.key] = new.truth
            self.smoother.set(new.key, new.guess(self.smoother))
        for measurement in step.measurements:
            factor = measurement.draw()
            self.factors[self.smoother.add(factor)] = factor, measurement
            for key in measurement.keys:
                if key.family.name == "point":
                    self.smoother.keep(key)

    def edit(self, edit, k):
        smoother = self.smoother
        poses = smoother.keys("x")
        pose = poses[self.rng.integers(len(poses))]
        redundant = [
            handle
            for handle, (_, measurement) in self.factors.items()
            if measurement.is_redundant and all(key in smoother for key in measurement.keys)
        ]
        handle = redundant[self.rng.integers(len(redundant))] if redundant else None
        if edit == "set" and pose not in self.fixed:
            nudge = self.rng.normal(0, 0.02, pose.family.type.dim)
            nudge[: len(smoother[pose].translation)] *= self.unit
            smoother.set(pose, smoother[pose].retract(nudge))
        elif edit == "fix":
            self.fixed.append(pose)
            smoother.set(pose, self.truth[pose])
            smoother.fix(pose)
        elif edit == "marginalize" and pose.ids < k - _REACH:
            smoother.marginalize(pose)
        elif edit == "remove" and handle:
            smoother.remove(handle)
            del self.factors[handle]
        elif edit == "replace" and handle:
            measurement = self.factors[handle][1]
            self.factors[handle] = measurement.draw(), measurement
            smoother.replace(handle, self.factors[handle][0])

    def graph(self):
        """At the truth, without the points that one sighting leaves undetermined."""
        graph = ft.Graph()
        sightings = Counter(key for _, each in self.factors.values() for key in each.keys)
        lone = {
            key for key, count in sightings.items() if count == 1 and key.family.name == "point"
        }
        for key, truth in self.truth.items():
            if key not in lone:
                graph.set(key, truth)
        for factor, measurement in self.factors.values():
            if lone.isdisjoint(measurement.keys):
                graph.add(factor)
        for key in self.fixed:
            graph.fix(key)
        return graph

    def score(self, from_estimate=False):
        """Of all but the points, whose depths are far from Gaussian. They show in the poses."""
        smoother = self.smoother
        graph = self.graph()
        for key in self.last_estimates if from_estimate else ():
            if key.ids in graph.keys(key.family).ids:
                graph.set(key, self.last_estimates[key])
        solution = ft.solve(
            graph, linear_solver="qr", initialize=False, tolerance=1e-12, max_iterations=5000
        )
        parts = []
        for name in smoother.variables.keys() - {"point"}:
            keys = smoother.keys(name)
            right = solution[keys]
            found = smoother[keys]
            errors = right.local(found) if name == "x" else found - right
            for key, error in zip(keys, errors, strict=True):
                found, right = (each.joint_covariance(key) for each in (smoother, solution))
                parts.append([error, np.sqrt(right.diagonal()), *map(_principal, (found, right))])
        return _score(*np.concatenate(parts, axis=1), self.is_marginalized)


def _principal(covariance):
    """Standard deviations along the principal axes of lengths and of angles. Along fixed axes, a
    thin ellipse's would change severalfold with a turn that is far under its own uncertainty."""
    half = 2 if len(covariance) == 3 else 3  # a velocity splits too, which does no harm
    blocks = covariance[:half, :half], covariance[half:, half:]
    return np.sqrt(np.concatenate([np.linalg.eigvalsh(block) for block in blocks]))


def drive(scenario, world, smoother):
    run = Run(world, smoother)
    rate = world.rng.choice([0, 0.2])
    for k, step in enumerate(scenario(world)):
        run.advance(step)
        edit = world.rng.choice(_EDITS) if k and world.rng.random() < rate else None
        if edit:
            run.edit(edit, k)
        run.is_marginalized |= bool(run.smoother.update().marginalized)
        run.last_estimates |= {key: run.smoother[key] for key in run.truth if key in run.smoother}
        if edit == "save":
            run.smoother = pickle.loads(pickle.dumps(run.smoother))
    return run


def draw(kind, seed, from_estimate=False):
    """With `from_estimate` the oracle starts at the smoother's values, to find the same minimum."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    world = World(rng, length=math.floor(10 ** rng.uniform(0.8, 1.6)))
    smoother = ft.Smoother(lag_steps=rng.choice([None, rng.integers(_REACH, 12)]))
    if kind == "linear":
        return _linear(world, smoother)
    return drive(SCENARIOS[kind], world, smoother).score(from_estimate)
