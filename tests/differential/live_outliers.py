"""Random runs of a robust smoother with gross errors, scored by a solve of the true factors.

A false measurement is a true one that is off by at least 30 times its real noise, on a track whose
odometry is about as precise. So it can be told from a true one when it comes.
"""

import pickle
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import factree as ft
from tests.differential.live_scenarios import Track, World, sigma

KINDS = ["planar closures", "spatial closures", "fixes", "sightings"]
_EDITS = ["remove", "replace", "save", "refine"]


class Score(NamedTuple):
    false_count: int
    false_kept: int
    true_count: int
    true_rejected: int
    error: float  # of the newest pose from the oracle's, in its standard deviations

    @property
    def is_right(self):
        return (
            not self.false_kept
            and self.true_rejected <= 1 + self.true_count / 25
            and self.error < 1
        )


class Run:
    """`misstated` is the real noise of the sensor that fails over the noise that it states.

    Where that is overstated, so is the odometry's, as in most files.
    """

    def __init__(self, kind, rng, smoother, misstated):
        self.kind = kind
        self.rng = rng
        self.smoother = smoother
        self.misstated = misstated
        self.world = world = World(rng, length=int(rng.integers(60, 120)))
        self.track = track = Track(world, ft.SE3 if kind == "spatial closures" else ft.SE2)
        track.fix_sigma = 0
        track.sigmas[: track.size] = world.unit * world.decades(-4, -3)
        track.sigmas[track.size :] = world.decades(-4.5, -4)
        self.real_sigmas = track.sigmas.copy()
        self.real_sigma = world.unit * world.decades(-3, -2.5)
        self.point = ft.Variables("point", ft.Vec2)
        self.points = {}
        self.truth = ft.Graph()
        self.candidates = {}  # by handle: how to draw it again, and its handle in `truth` if true

    def _gross(self, size):
        """In real sigmas. It is at least three stated ones, since any within one is kept."""
        direction = self.rng.normal(size=size)
        length = 10 ** self.rng.uniform(1.5, 3.5) * max(1, 0.1 / self.misstated)
        return length * direction / np.linalg.norm(direction)

    def _closure(self, a, b, is_false):
        track = self.track
        error = self.rng.normal(size=len(track.sigmas))
        error += 10 * self._gross(len(error)) if is_false else 0
        motion = (track.poses[a].inverse() @ track.poses[b]).retract(error * self.real_sigmas)
        noise = sigma(self.real_sigmas / self.misstated)
        return ft.between(track.x[a], track.x[b], motion, noise=noise)

    def _error(self, is_false):
        return self.real_sigma * (self.rng.normal(size=2) + is_false * self._gross(2))

    def _fix(self, k, is_false):
        measured = self.track.poses[k].translation + self._error(is_false)
        return ft.position(self.track.x[k], measured, noise=sigma(self.real_sigma / self.misstated))

    def _sighting(self, k, label, is_false):
        seen = self.track.poses[k].inverse() @ self.points[label] + self._error(is_false)
        reach = np.hypot(*seen)
        noise = sigma(np.array([1 / reach, 1]) * self.real_sigma / self.misstated)
        keys = self.track.x[k], self.point[label]
        return ft.bearing_range(*keys, np.arctan2(seen[1], seen[0]), reach, noise=noise)

    def _measurements(self, k):
        """Functions that draw them, and whether each may be false."""
        if self.kind == "fixes":
            yield (lambda is_false: self._fix(k, is_false)), k > 3
        elif self.kind == "sightings":
            self.points[k] = self.track.poses[k] @ (self.rng.uniform(4, 8, 2) * self.world.unit)
            self.truth.set(self.point[k], self.points[k])
            self.smoother.set(self.point[k])
            for j in range(max(k - 3, 0), k + 1):
                self.smoother.keep(self.point[j])
                yield (lambda is_false, j=j: self._sighting(k, j, is_false)), j < k - 1 and k > 5
        elif k > 3:
            a = k - int(self.rng.integers(2, 5))
            yield (lambda is_false: self._closure(a, k, is_false)), k > 8

    def _draw(self, draw, may_be_false):
        is_false = may_be_false and self.rng.random() < 0.15
        factor = draw(is_false)
        return factor, (draw, may_be_false, None if is_false else self.truth.add(factor))

    def advance(self, k):
        step = self.track.step(k)
        (new,) = step.new
        self.truth.set(new.key, new.truth)
        self.smoother.set(new.key, new.guess(self.smoother))
        for measurement in step.measurements:
            factor = measurement.draw()
            factor.columns.noise = factor.columns.noise * min(self.misstated, 1)
            self.truth.add(factor := replace(factor))
            self.smoother.add(factor)
        self.newest = []
        for draw, may_be_false in self._measurements(k):
            factor, entry = self._draw(draw, may_be_false)
            self.candidates[handle := self.smoother.add(factor)] = entry
            self.newest += [handle] * bool(may_be_false)

    def edit(self, edit):
        """Of a factor of the last step, whether it was kept or rejected."""
        if edit == "save":
            self.smoother = pickle.loads(pickle.dumps(self.smoother))
        elif edit == "refine":
            self.smoother.update()
        elif self.newest:
            handle = self.newest[-1]
            draw, may_be_false, true_handle = self.candidates.pop(handle)
            if true_handle is not None:
                self.truth.remove(true_handle)
            if edit == "remove":
                self.smoother.remove(handle)
            else:
                factor, self.candidates[handle] = self._draw(draw, may_be_false)
                self.smoother.replace(handle, factor)

    def score(self):
        """Of the factors that are still in the window, and the newest pose."""
        verdicts = []
        for handle, (_, _, true_handle) in self.candidates.items():
            try:
                verdicts.append((true_handle is None, self.smoother.is_rejected(handle)))
            except ft.HandleError:
                assert self.smoother.engine.window
        is_false, is_rejected = np.array(verdicts).T
        pose = self.track.x[self.world.length - 1]
        solution = ft.solve(self.truth, linear_solver="qr", initialize=False)
        error = solution[pose].local(self.smoother[pose])
        deviations = max(self.misstated, 1) * np.sqrt(solution.covariance(pose).diagonal())
        return Score(
            is_false.sum(),
            (is_false & ~is_rejected).sum(),
            (~is_false).sum(),
            (~is_false & is_rejected).sum(),
            np.max(abs(error) / deviations),
        )


def draw(kind, seed, misstated=1.0):
    rng = np.random.default_rng([KINDS.index(kind), seed])
    smoother = ft.Smoother(robust=True, lag_steps=rng.choice([None, rng.integers(5, 40)]))
    run = Run(kind, rng, smoother, misstated)
    for k in range(run.world.length):
        run.advance(k)
        run.smoother.update()
        if k < run.world.length - 1 and rng.random() < 0.1:
            run.edit(rng.choice(_EDITS))
    return run.score()
