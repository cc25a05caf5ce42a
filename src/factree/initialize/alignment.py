"""A start for a map whose guess is right in itself, but lies elsewhere than its anchors say.

Each connected piece is moved as a whole by the similarity that best fits the places to what
anchors measure of them (Umeyama, 1991). A linear step cannot turn or scale a map that far.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Launch, Port
from factree.core.problem import Batch, Problem
from factree.geometry.rotation import SO3
from factree.initialize.similarity import Role, Scene, Similarity, layouts_of, whitened_at
from factree.linear.records import dot
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.point_detection import has_many_points
from factree.runtime.arrays import NONE, Floats, Indices

# A guess is left as it is if its anchors are within two deviations, or miss by little in all.
_CLOSE_MEAN_SQUARE = 4.0
_CLOSE_SUM_OF_SQUARES = 1000.0
_CLOSE_PART = 0.03  # of the anchors' spread, where that is less than their deviation
_DIFFERENCE = 1e-5  # in radians, and as a part of a position's size
_MOST_REFITS = 50
_LEAST_IMPROVEMENT = 2.0  # of the typical miss, for a motion to be worth its evaluation


class _Targets(NamedTuple):
    """What each anchor says of the first place in it. It may leave some directions open."""

    pieces: Indices
    has_loss: NDArray[np.bool_]
    sources: Floats  # the places' positions
    positions: Floats  # the nearest that the anchors agree with
    projectors: Floats  # onto the directions that they measure
    weights: Floats  # one over the variance of a position
    turns: Floats  # the rotation matrices that the anchors ask for
    turn_weights: Floats


def _solve(slopes: Floats, right: Floats, scale: Floats) -> Floats:
    """Least squares, with no step along a direction whose slopes are rounding beside `scale`."""
    ridge = 1e-10 * scale[:, np.newaxis, np.newaxis] * np.eye(3) + 1e-300 * np.eye(3)
    return np.asarray(np.linalg.solve(slopes.mT @ slopes + ridge, slopes.mT @ right), np.float64)


def _squares(matrices: Floats) -> Floats:
    squares: Floats = (matrices * matrices).sum(axis=(1, 2))
    return squares


def _linearize(
    scene: Scene, batch: Batch, arguments: list[Floats], axes: range
) -> tuple[Floats, Floats]:
    """The residuals as columns, and their slopes by some motions about each factor's place."""
    centres = scene.positions(batch, arguments)
    residuals = whitened_at(batch, arguments)
    slopes = np.zeros((*residuals.shape, 3))
    for axis in axes:
        if not (scene.is_planar and axis in (2, 3, 4)):
            steps = np.zeros((batch.count, 7))
            steps[:, axis] = _DIFFERENCE * (1 + abs(centres).max(axis=1) * (axis < 3))
            moved = scene.move_arguments(batch, arguments, Similarity.of_steps(steps, centres))
            slopes[..., axis % 3] = (whitened_at(batch, moved) - residuals) / steps[:, [axis]]
    is_sound = np.isfinite(slopes).all(axis=(1, 2), keepdims=True)
    return np.where(is_sound, residuals[..., np.newaxis], 0.0), np.where(is_sound, slopes, 0.0)


def _targets_of(scene: Scene, batch: Batch, values: Floats, pieces: Indices) -> _Targets:
    arguments = scene.arguments(batch, values)
    sources = positions = scene.positions(batch, arguments)
    for _ in range(2):  # far from the target, differences are inexact
        residuals, slopes = _linearize(scene, batch, arguments, range(3))
        steps = np.zeros((batch.count, 7))
        steps[:, :3] = -_solve(slopes, residuals, _squares(slopes))[..., 0]
        arguments = scene.move_arguments(batch, arguments, Similarity.of_steps(steps, positions))
        positions = positions + steps[:, :3]
    stiffness = _squares(slopes)
    projectors = _solve(slopes, slopes, stiffness)
    weights = stiffness / np.maximum(projectors.trace(axis1=1, axis2=2), 1.0)
    # What a translation could do as well, as for an antenna on a lever arm, measures no rotation.
    residuals, by_turn = _linearize(scene, batch, arguments, range(3, 6))
    only_by_turn = by_turn - slopes @ _solve(slopes, by_turn, stiffness)
    turns = SO3.exp(-_solve(only_by_turn, residuals, _squares(by_turn))[..., 0]).to_matrix()
    has_loss = np.full(batch.count, batch.form.loss is not None)
    turn_weights = _squares(only_by_turn) / (1 if scene.is_planar else 3)
    found = _Targets(pieces, has_loss, sources, positions, projectors, weights, turns, turn_weights)
    return _Targets(*(column[(pieces != NONE) & (weights > 0)] for column in found))


class _Fit:
    """Fits a motion for each piece. `trust` is what each anchor under a loss still counts for."""

    def __init__(self, targets: _Targets) -> None:
        self.pieces, self._own = np.unique(targets.pieces, return_inverse=True)
        self._targets = targets
        self._trust = np.ones(len(self._own))
        self._mapped = targets.sources
        counts = np.bincount(self._own)
        arms = targets.positions - (self._sum(targets.positions) / counts[:, np.newaxis])[self._own]
        spreads = np.sqrt(self._sum(targets.weights * (arms * arms).sum(axis=1)) / counts)
        self._least_lengths = np.where(spreads > 0, np.minimum(_CLOSE_PART * spreads, 1), 1)[
            self._own
        ]

    def _sum(self, rows: NDArray[Any]) -> Floats:
        columns = rows.reshape(len(rows), -1).T
        sums = np.stack([np.bincount(self._own, column) for column in columns], axis=-1)
        return np.asarray(sums, np.float64).reshape(-1, *rows.shape[1:])

    def _misses(self) -> Floats:
        targets = self._targets
        return (targets.projectors @ (self._mapped - targets.positions)[..., np.newaxis])[..., 0]

    def _lengths(self) -> Floats:
        """In standard deviations, and at least that of a close miss."""
        squares = self._targets.weights * (self._misses() ** 2).sum(axis=1)
        return np.asarray(np.maximum(np.sqrt(squares), self._least_lengths), np.float64)

    def typical_misses(self) -> Floats:
        """Geometric means, which gross outliers hardly raise."""
        return np.exp(self._sum(np.log(self._lengths())) / np.bincount(self._own))

    def _best(self, freedom: str) -> Similarity:
        targets = self._targets
        own = self._own
        weights = (self._trust * targets.weights)[:, np.newaxis]
        wanted = self._mapped - self._misses()
        centre, target = (
            self._sum(weights * points) / self._sum(weights) for points in (targets.sources, wanted)
        )
        arms = targets.sources - centre[own]
        wanted_arms = wanted - target[own]
        products = self._sum((weights * wanted_arms)[..., np.newaxis] * arms[:, np.newaxis])
        pulls = (self._trust * targets.turn_weights / 2)[:, np.newaxis, np.newaxis] * targets.turns
        rotation = _best_rotation(products + self._sum(pulls), freedom)
        scale = np.ones(len(centre))
        if freedom.endswith("and scale"):
            spread = self._sum(weights * arms * arms).sum(axis=1)
            agreement = (rotation.to_matrix() * products).sum(axis=(1, 2))
            np.divide(agreement, spread, out=scale, where=(agreement > 0) & (spread > 0))
        return Similarity(rotation.params, scale, centre, target)

    def refit(self, freedom: str) -> Similarity:
        """Reweighted by Geman and McClure's function, whose width shrinks with the typical miss."""
        for _ in range(_MOST_REFITS):
            motion = self._best(freedom)
            before = self._mapped
            self._mapped = motion.take(self._own).apply(self._targets.sources)
            widths = 3 * self.typical_misses()[self._own]
            trust = 1 / (1 + (self._lengths() / widths) ** 2) ** 2
            self._trust = np.where(self._targets.has_loss, trust, 1.0)
            moves = self._targets.weights * ((self._mapped - before) ** 2).sum(axis=1)
            if (moves < (0.01 * widths) ** 2).all():
                break
        return motion


def _best_rotation(products: Floats, freedom: str) -> SO3:
    """The R that has the largest trace of R' products, and of several such the least."""
    if freedom.startswith("rotation"):
        size = abs(products).max(axis=(1, 2), keepdims=True)
        left, _, right = np.linalg.svd(products + (1e-12 * size + 1e-300) * np.eye(3))
        left[..., 2] *= np.linalg.det(left @ right)[:, np.newaxis]
        return SO3.from_matrix(left @ right)
    vectors = np.zeros((len(products), 3))
    if freedom.startswith("yaw"):
        sine = products[:, 1, 0] - products[:, 0, 1]
        cosine = products[:, 0, 0] + products[:, 1, 1]
        vectors[:, 2] = np.arctan2(sine, cosine)
    return SO3.exp(vectors)


def _motions(fit: _Fit, is_planar: bool) -> Iterator[Similarity]:
    """Ever freer ones, since the ties may measure gravity or the scale."""
    freer = ("yaw and scale",) if is_planar else ("rotation", "rotation and scale")
    best = fit.typical_misses()
    for freedom in ("translation", "yaw", *freer):
        motion = fit.refit(freedom)
        misses = fit.typical_misses()
        if (_LEAST_IMPROVEMENT * misses < best).any():
            best = np.minimum(best, misses)
            yield motion


def _lone_batches(problem: Problem) -> tuple[list[Batch], int]:
    """Those with one pose or point, which may be anchors, and the count of those with several."""
    layouts = layouts_of(problem)
    counts = [
        sum(f in layouts and layouts[f].has_position and f.count > 1 for f, _ in batch.variables)
        for batch in problem.batches
    ]
    lone = [batch for batch, count in zip(problem.batches, counts, strict=True) if count == 1]
    return lone, sum(count > 1 for count in counts)


class Alignment:
    """Call it for values that cost less than the given ones, or None."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        lone, tie_count = _lone_batches(pieces.problem)
        total = pieces.processes.total
        self._row_count = total(sum(batch.count * batch.form.residual.size for batch in lone))
        self._row_count *= total(tie_count) > 0
        # Images give no scale, so a descent can shrink a turned scene to nothing. Vague anchors
        # would not show that in their residuals.
        self._may_collapse = (
            self._row_count > 0
            and total(sum(batch.count for batch in lone)) > 1
            and total(has_many_points(pieces.problem)) > 0
        )
        self._values = np.empty(len(pieces.problem.values) if self._row_count else 0)
        self._launch = Launch()
        self._residuals = []
        for batch in lone if self._row_count else ():
            residuals = np.empty((batch.count, batch.form.residual.size))
            ports = [*batch.ports(self._values), Port(residuals)]
            self._launch.add(batch.kernel("whitened"), ports, batch.count)
            self._residuals.append(residuals.ravel())

    @property
    def is_possible(self) -> bool:
        return self._row_count > 0

    def _is_needed(self) -> bool:
        self._launch.run()
        squares = self._pieces.processes.total(sum(dot(own, own) for own in self._residuals))
        return squares > max(_CLOSE_MEAN_SQUARE * self._row_count, _CLOSE_SUM_OF_SQUARES)

    def _costs(self, values: Floats) -> Floats:
        evaluator = Evaluator(self._pieces.problem, values, 1)
        evaluator.cost()
        return np.nan_to_num(self._pieces.sum_factors(evaluator.costs), nan=np.inf, posinf=np.inf)

    def _fit(self, scene: Scene) -> _Fit | None:
        pieces = self._pieces
        problem = self._pieces.problem
        holds = np.zeros(len(problem.flags))
        for family in problem.families.values():
            if family.held is not None and scene.role(family) is not Role.STILL:
                holds[family.variables] = family.held.any(axis=1)
        may_move = np.append(pieces.sum_variables(holds) == 0, False)
        found = [
            _targets_of(scene, batch, self._values, np.where(may_move[own], own, NONE))
            for batch, own in zip(problem.batches, pieces.of_batches, strict=True)
            if batch in scene.anchors
        ]
        found = [targets for some in pieces.processes.gather(found) for targets in some]
        if not any(len(targets.pieces) for targets in found):
            return None
        return _Fit(_Targets(*map(np.concatenate, zip(*found, strict=True))))

    def __call__(self, values: Floats) -> Floats | None:
        if not self.is_possible:
            return None
        self._values[:], pieces = values, self._pieces
        if not (self._may_collapse or self._is_needed()):
            return None
        scene = Scene(pieces.problem, values, pieces.processes)
        is_planar = scene.is_planar  # which all processes find together
        if (fit := self._fit(scene)) is None:
            return None
        places = np.full(pieces.count + 1, NONE)
        places[fit.pieces] = np.arange(len(fit.pieces))
        motion_rows = places[pieces.of_variables]
        best = None
        least = None
        for motion in _motions(fit, is_planar):
            least = self._costs(values) if least is None else least
            moved = scene.moved(values, motion, motion_rows)
            costs = self._costs(moved)
            if (wins := costs < least).any():
                best = values.copy() if best is None else best
                is_winner = np.append(wins, False)[pieces.of_variables]
                for family in pieces.problem.families.values():
                    rows = is_winner[family.variables]
                    family.rows_in(best)[rows] = family.rows_in(moved)[rows]
                least = np.minimum(least, costs)
        return best
