"""Turns absolute factors into pairs of points: a position in the map, and where it belongs."""

from typing import NamedTuple

import numpy as np

from factree.core.problem import Batch
from factree.core.table import FIXED
from factree.factors.arguments import named_arguments
from factree.factors.projection import DEPTHS
from factree.geometry.rotation import SO3
from factree.geometry.triangulation import meeting_points
from factree.initialize.gauge import Gauge, evaluate_at
from factree.initialize.similarity import (
    GENERATOR_COUNT,
    OUT_OF_PLANE,
    ROTATION,
    TRANSLATION,
    Similarity,
)
from factree.initialize.similarity_fit import Correspondences
from factree.initialize.triangulation import rays_of
from factree.linear.schur.processes import Processes
from factree.runtime.arrays import Floats, Indices

_DIFFERENCE = 1e-5  # in radians, and as a part of a position's size
_SAME_SLOPES = 1e-2  # well above the rounding of differences, a long way from the target


class Anchors(NamedTuple):
    """Absolute factors of one kind, with the connected piece that each one anchors."""

    batch: Batch
    pieces: Indices

    def moved(self, gauge: Gauge, arguments: list[Floats], motion: Similarity) -> list[Floats]:
        """The factors' arguments after a motion, which fixed variables do not follow."""
        is_fixed = gauge.problem.flags[self.batch.members()] & FIXED != 0
        moved = gauge.move_arguments(self.batch, arguments, motion)
        return list(map(np.where, is_fixed[..., np.newaxis], arguments, moved))


def _solve(slopes: Floats, right: Floats, scale: Floats) -> Floats:
    """Least squares, with no step along a direction whose slopes are rounding beside `scale`."""
    ridge = 1e-10 * scale[:, np.newaxis, np.newaxis] * np.eye(3) + 1e-300 * np.eye(3)
    return np.asarray(
        np.linalg.solve(slopes.swapaxes(-1, -2) @ slopes + ridge, slopes.swapaxes(-1, -2) @ right),
        np.float64,
    )


def _squares(matrices: Floats) -> Floats:
    squares: Floats = (matrices * matrices).sum(axis=(1, 2))
    return squares


def _linearize(
    gauge: Gauge, anchors: Anchors, arguments: list[Floats], generators: slice
) -> tuple[Floats, Floats]:
    """The residuals as columns, and their slopes by three generators about each factor's pose."""
    batch = anchors.batch
    centres = gauge.positions(batch, arguments)
    residuals = evaluate_at(batch, arguments)
    slopes = np.zeros((*residuals.shape, 3))
    for column, generator in enumerate(range(GENERATOR_COUNT)[generators]):
        if not (gauge.is_planar and generator in OUT_OF_PLANE):
            steps = np.zeros((batch.count, GENERATOR_COUNT))
            steps[:, generator] = _DIFFERENCE
            steps[:, TRANSLATION] *= 1 + abs(centres).max(axis=1, keepdims=True)
            moved = anchors.moved(gauge, arguments, Similarity.of_steps(steps, centres))
            slopes[..., column] = (evaluate_at(batch, moved) - residuals) / steps[:, [generator]]
    is_finite = np.isfinite(slopes).all(axis=(1, 2), keepdims=True)
    return np.where(is_finite, residuals[..., np.newaxis], 0.0), np.where(is_finite, slopes, 0.0)


def _by_translating(gauge: Gauge, anchors: Anchors, values: Floats) -> tuple[Correspondences, bool]:
    """Translate each factor's variables until it is satisfied, by Gauss-Newton steps.

    Also returns whether the factors are linear in the translation, so that the targets are exact.
    """
    batch = anchors.batch
    arguments = gauge.arguments(batch, values)
    sources = targets = gauge.positions(batch, arguments)
    slopes = np.zeros(())
    for _ in range(2):  # far from the target, differences are inexact
        earlier_slopes = slopes
        residuals, slopes = _linearize(gauge, anchors, arguments, TRANSLATION)
        steps = np.zeros((batch.count, GENERATOR_COUNT))
        steps[:, TRANSLATION] = -_solve(slopes, residuals, _squares(slopes))[..., 0]
        arguments = anchors.moved(gauge, arguments, Similarity.of_steps(steps, targets))
        targets = targets + steps[:, TRANSLATION]
    stiffness = _squares(slopes)
    projectors = _solve(slopes, slopes, stiffness)
    # What a translation could do as well, as for an antenna on a lever arm, measures no rotation.
    residuals, by_turn = _linearize(gauge, anchors, arguments, ROTATION)
    only_by_turn = by_turn - slopes @ _solve(slopes, by_turn, stiffness)
    pairs = Correspondences(
        pieces=anchors.pieces,
        has_loss=np.full(batch.count, batch.form.loss is not None),
        sources=sources,
        targets=targets,
        projectors=projectors,
        weights=stiffness / np.maximum(projectors.trace(axis1=1, axis2=2), 1.0),
        rotations=SO3.exp(-_solve(only_by_turn, residuals, _squares(by_turn))[..., 0]).to_matrix(),
        rotation_weights=_squares(only_by_turn) / (1 if gauge.is_planar else 3),
    )
    return pairs, bool((_squares(slopes - earlier_slopes) <= _SAME_SLOPES**2 * stiffness).all())


def _control_points(
    anchors: list[Anchors], values: Floats, processes: Processes
) -> list[Correspondences]:
    """Triangulate in the map each known point that built-in projections see."""
    sightings = []
    for batch, pieces in anchors:
        if batch.form.residual.kind in DEPTHS and batch.families[0] is not None:
            rays = rays_of(batch, values)
            keys = np.column_stack([pieces, named_arguments(batch, values)["point"]])
            has_loss = np.full(batch.count, batch.form.loss is not None)
            sightings.append((keys, has_loss, rays.origins, rays.directions))
    if not (sightings := [each for some in processes.gather(sightings) for each in some]):
        return []
    keys, has_loss, origins, directions = map(np.concatenate, zip(*sightings, strict=True))
    keys, firsts, points = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    count = len(keys)
    identities = np.tile(np.eye(3), (count, 1, 1))
    pairs = Correspondences(
        pieces=keys[:, 0].astype(np.int32),
        has_loss=has_loss[firsts],
        sources=meeting_points(points.ravel(), count, origins, directions),
        targets=keys[:, 1:],
        projectors=identities,
        weights=np.ones(count),  # the true weights depend on the scale, and refinement uses them
        rotations=identities,
        rotation_weights=np.zeros(count),
    )
    return [pairs.take(np.isfinite(pairs.sources).all(axis=1))]


def find_correspondences(
    gauge: Gauge, anchors: list[Anchors], values: Floats, processes: Processes
) -> tuple[Correspondences | None, bool]:
    """Those of all processes, and whether they say all that the factors do.

    They do not if a factor is nonlinear, like a projection, or measures no whole position.
    """
    own = [_by_translating(gauge, each, values) for each in anchors]
    found = [each for some in processes.gather(own) for each in some]
    if not found:
        return None, True
    found += [(pairs, True) for pairs in _control_points(anchors, values, processes)]
    pairs = Correspondences.join([pairs for pairs, _ in found])
    is_exact = np.concatenate([np.full(len(some.pieces), is_linear) for some, is_linear in found])
    ranks = pairs.projectors.trace(axis1=1, axis2=2).round()
    is_complete = bool((is_exact & (ranks == (2 if gauge.is_planar else 3))).all())
    # Far from its solution a nonlinear factor gives a wild target, so it is a piece's last resort.
    is_usable = pairs.weights > 0
    is_usable &= is_exact | ~np.isin(pairs.pieces, pairs.pieces[is_exact & is_usable])
    return pairs.take(is_usable) if is_usable.any() else None, is_complete
