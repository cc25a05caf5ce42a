"""Adds false loop closures to a clean pose graph, and scores what a robust solve makes of them."""

import numpy as np

import factree as ft
from factree.core.between_factors import between_factors_of
from factree.core.noise import root_matrices
from factree.core.problem import Problem
from factree.core.rebuild import factors_from

LEAST_DISTANCE = 50  # squared; the clean graph could accept anything nearer
LOCAL_SPAN = 20
GROUP_SIZE = 10
KINDS = ("random", "local", "grouped", "consistent")


def places(solution, graph):
    return solution[graph.keys("pose")].translation


def map_error(found, wanted):
    """RMS distance after the best rigid alignment, as a part of the bounding box's diagonal."""
    size = np.linalg.norm(np.ptp(wanted, axis=0))
    found = found - found.mean(axis=0)
    wanted = wanted - wanted.mean(axis=0)
    left, _, right = np.linalg.svd(found.T @ wanted)
    left[:, -1] *= np.linalg.det(left @ right)
    return np.sqrt(((found @ left @ right - wanted) ** 2).sum(axis=1).mean()) / size


class Spoiler:
    """False closures claim that two poses nearly coincide, with the noise of a true closure.

    As in Vertigo's generator, they join any two poses or near ones, and a group repeats one
    measurement along both paths. A consistent group is harder: its members agree with each other,
    as they do in a corridor that looks like another.
    """

    def __init__(self, path):
        self.path = path
        self.graph = ft.read(path)
        self.solution = ft.solve(self.graph)
        self.places = places(self.solution, self.graph)
        self.keys = self.graph.keys("pose")
        self.poses = self.solution[self.keys]
        (link,) = between_factors_of(Problem.of(self.graph))
        ids = link.batch.families[0].table.ids
        a, b = (self.keys.ids.searchsorted(ids[ends]) for ends in (link.a, link.b))
        self._closures = factors_from(link.batch).take(np.flatnonzero(abs(a - b) > 1))
        self.true_count = len(self._closures)

    def _draw(self, kind, groups, size, rng):
        group = type(self.poses)
        count = len(self.keys.ids)
        a = rng.integers(0, count - size, groups)
        b = a + rng.integers(2, LOCAL_SPAN + 1, groups)
        if kind != "local":
            b = rng.integers(0, count - size, groups)
        a, b = (ends[:, np.newaxis] + np.arange(size) for ends in np.sort([a, b], axis=0))
        a, b = (ends[(b[:, 0] - a[:, 0] > 1) & (b[:, -1] < count)] for ends in (a, b))
        sigmas = np.where(np.arange(group.dim) < group.point_size, 0.3, np.radians(10))
        measured = group.exp((rng.normal(size=(len(a), 1, group.dim)) * sigmas).repeat(size, 1))
        if kind == "consistent":
            poses = self.poses
            measured = (
                poses[a].inverse()
                @ poses[a[:, :1]]
                @ measured
                @ poses[b[:, :1]].inverse()
                @ poses[b]
            )
        factors = self._closures.take(rng.integers(0, self.true_count, a.size))
        factors.columns.arguments[:3] = (
            self.keys.ids[a].reshape(-1, 1),
            self.keys.ids[b].reshape(-1, 1),
            measured.params.reshape(a.size, -1).copy(),
        )
        return factors

    def _distances(self, factors):
        """Squared Mahalanobis distances from the clean graph, by its exact covariances."""
        group = type(self.poses)
        function = factors.form.residual.kind.function
        a, b = (self.keys.family[column[:, 0]] for column in factors.columns.arguments[:2])
        measured = factors.form.residual.spaces[2].from_rows(factors.columns.arguments[2])
        seen = self.solution[a].inverse() @ self.solution[b]

        def residual(step):
            parts = function(group.identity(), seen @ group.exp(step), measured)
            return np.hstack([parts[0], np.stack(parts[1], -1)]) if group.dim == 6 else parts

        error = residual(np.zeros(group.dim))
        slopes = np.stack(
            [(residual(s) - residual(-s)) / 2e-6 for s in 1e-6 * np.eye(group.dim)], 2
        )
        roots = root_matrices(
            factors.columns.noise, group.dim, is_diagonal=factors.form.diagonal_noise
        )
        slopes = roots @ slopes
        error = roots @ error[..., np.newaxis]
        spread = np.eye(group.dim) + slopes @ self.solution.relative_covariance(
            a, b
        ) @ slopes.swapaxes(-1, -2)
        return (error.swapaxes(-1, -2) @ np.linalg.solve(spread, error)).ravel()

    def false_closures(self, kind, share, seed):
        rng = np.random.default_rng(seed)
        size = 1 if kind in ("random", "local") else GROUP_SIZE
        missing = max(round(share * self.true_count / size), 1)
        found = []
        for _ in range(200):
            factors = self._draw(kind, missing + 10, size, rng)
            far = self._distances(factors).reshape(-1, size).min(axis=1) > LEAST_DISTANCE
            kept = np.flatnonzero(far)[:missing]
            found.append(factors.take((size * kept[:, np.newaxis] + np.arange(size)).ravel()))
            if not (missing := missing - len(kept)):
                return found
        raise ValueError(f"{self.path.name} could accept nearly any {kind} closure")


# Files with false hypotheses, and the graphs that they were made from.
CLEAN = {
    "manhattanOlson3500_maxmix_1000_random.g2o.gz": "pose2/manhattanOlson3500.g2o.gz",
    "sphere2500_maxmix_1000_grouped.g2o.gz": "pose3/sphere2500.g2o.gz",
    "manhattan3500_multimodal.g2o.gz": "pose2/manhattanOlson3500.g2o.gz",
    "city10000_ambiguous_odometry.txt.gz": "pose2/city10000.g2o.gz",
}
