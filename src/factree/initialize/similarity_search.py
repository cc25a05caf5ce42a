"""Minimises the cost of the absolute factors over the gauge, for each connected piece.

This is Levenberg's method in the seven parameters of a similarity. It serves factors that have no
closed form: projections of control points, gravity, ranges, and fixes of some coordinates.
"""

import numpy as np

from factree.initialize.correspondences import Anchors
from factree.initialize.gauge import Gauge, evaluate_at
from factree.initialize.similarity import GENERATOR_COUNT, ROTATION, TRANSLATION, Similarity
from factree.initialize.similarity_fit import LEAST_IMPROVEMENT
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import Floats, Mask

_SAMPLE = 100  # factors of a kind for each piece, which are plenty for seven parameters
_DIFFERENCE = 1e-4  # in radians, and as a part of a piece's radius
_MOST_ITERATIONS = 40
_LEAST_DAMPING = 1e-12  # of the largest curvature; any less would follow rounding errors
_TRIALS = np.vstack([_DIFFERENCE * np.eye(GENERATOR_COUNT), np.zeros(GENERATOR_COUNT)])


class _Objective:
    """The cost of several similarities for each piece. Their rows go by start, then by piece."""

    def __init__(
        self, gauge: Gauge, pieces: Pieces, anchors: list[Anchors], values: Floats, start_count: int
    ) -> None:
        self._gauge = gauge
        self._add_up = pieces.processes.add_up
        self._copies = []
        copy_count = len(_TRIALS) * start_count
        located = []
        for batch, owners in anchors:
            stride = -(-batch.count // (_SAMPLE * len(np.unique(owners))))
            sample = np.tile(np.arange(0, batch.count, stride), (copy_count, 1))
            rows = owners[sample] + pieces.count * np.arange(copy_count, dtype=np.int32)[:, None]
            copies = Anchors(batch.take(sample.ravel()), rows.ravel())
            self._copies.append((copies, gauge.arguments(copies.batch, values), stride))
            located.append((owners, gauge.positions(batch, gauge.arguments(batch, values))))

        def mean(columns: list[Floats]) -> Floats:
            sums = np.zeros((pieces.count, 4))
            for (owners, _), column in zip(located, columns, strict=True):
                np.add.at(sums, owners, np.column_stack([column, np.ones(len(column))]))
            self._add_up(sums)
            return sums[:, :3] / np.maximum(sums[:, 3:], 1)

        centres = mean([positions for _, positions in located])
        variances = mean([(positions - centres[owners]) ** 2 for owners, positions in located])
        radii = np.sqrt(variances.sum(axis=1))
        self.centres = np.tile(centres, (start_count, 1))
        self._radii = np.tile(np.where(radii > 1e-9 * abs(centres).max(1), radii, 1), start_count)

    def stepped(self, motion: Similarity, steps: Floats) -> Similarity:
        """Translations are in radii, so that all parameters move a piece about equally far."""
        steps = steps * self._gauge.symmetries
        steps[:, TRANSLATION] *= (np.resize(self._radii, len(steps)) * motion.scale)[:, np.newaxis]
        return motion.followed_by(steps)

    def linearize(self, motion: Similarity) -> tuple[Floats, Floats]:
        """The costs, infinite if a factor has none, and the products [J r]' [J r] of the others."""
        count = len(motion.scale)
        repeated = motion.take(np.tile(np.arange(count), len(_TRIALS)))
        trials = self.stepped(repeated, _TRIALS.repeat(count, axis=0))
        costs = np.zeros(count)
        products = np.zeros((count, len(_TRIALS), len(_TRIALS)))
        for anchors, arguments, stride in self._copies:
            batch = anchors.batch
            moved = anchors.moved(self._gauge, arguments, trials.take(anchors.pieces))
            size = batch.count // len(_TRIALS)
            owners = anchors.pieces[:size]
            columns = evaluate_at(batch, moved).reshape(len(_TRIALS), size, -1)
            columns[:-1] = (columns[:-1] - columns[-1]) / _DIFFERENCE
            weights = evaluate_at(batch, moved, "weight") if batch.form.loss else batch.weights
            columns *= np.sqrt(stride * weights[-size:])
            blocks = np.where(np.isfinite(columns).all(axis=0), columns, 0.0).transpose(1, 2, 0)
            np.add.at(products, owners, blocks.swapaxes(-1, -2) @ blocks)
            np.add.at(costs, owners, stride * evaluate_at(batch, moved, "cost")[-size:, 0])
        costs[np.isnan(costs)] = np.inf
        return self._add_up(costs), self._add_up(products)


def best_similarities(
    gauge: Gauge, pieces: Pieces, anchors: list[Anchors], values: Floats
) -> tuple[Similarity, Mask]:
    """One for each piece, and whether it is a clear improvement.

    A turn has local minima, so the search also starts from a half turn about each free axis.
    """
    half_turns = np.pi * np.eye(GENERATOR_COUNT)[ROTATION][gauge.symmetries[ROTATION]]
    starts = np.vstack([np.zeros(GENERATOR_COUNT), half_turns])
    objective = _Objective(gauge, pieces, anchors, values, len(starts))
    motion = Similarity.of_steps(starts.repeat(pieces.count, axis=0), objective.centres)
    costs, products = objective.linearize(motion)
    unmoved_costs = costs[: pieces.count]
    damping = np.full(len(costs), 1e-6)
    for _ in range(_MOST_ITERATIONS):
        hessians = products[:, :-1, :-1]
        gradients = products[:, :-1, -1]
        ridges = damping * hessians.max(axis=(1, 2)) + 1e-300
        damped = hessians + ridges[:, np.newaxis, np.newaxis] * np.eye(GENERATOR_COUNT)
        steps = -np.linalg.solve(damped, gradients[..., np.newaxis])[..., 0]
        decreases = -(steps * gradients).sum(axis=1)
        if (decreases <= 1e-2 + 1e-6 * products[:, -1, -1]).all():
            break
        # The linear model says nothing of a turn past a radian, or a scale past e.
        steps /= np.maximum(abs(steps[:, ROTATION.start :]).max(axis=1, keepdims=True), 1)
        trial = objective.stepped(motion, steps)
        trial_costs, trial_products = objective.linearize(trial)
        is_accepted = trial_costs <= costs
        for old, new in zip((*motion, products), (*trial, trial_products), strict=True):
            if old is not new:
                old[is_accepted] = new[is_accepted]
        costs = np.minimum(costs, trial_costs)
        damping = np.maximum(damping * np.where(is_accepted, 0.1, 30), _LEAST_DAMPING)
    # Of starts that fit equally well, as under a free roll, the unturned one wins.
    handicaps = (np.arange(len(starts)) > 0)[:, np.newaxis]
    winners = (costs.reshape(len(starts), -1) + handicaps).argmin(axis=0)
    rows = winners * pieces.count + np.arange(pieces.count)
    return motion.take(rows), LEAST_IMPROVEMENT * costs[rows] < unmoved_costs
