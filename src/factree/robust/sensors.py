"""Groups candidates by the sensor that made them, and tells a noisy sensor from a false one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import between_factors_of
from factree.core.problem import Batch
from factree.geometry.poses import RIGID_GROUPS, translation_size
from factree.robust.candidates import Candidates, chi_square_limit
from factree.robust.estimate import Estimate
from factree.runtime.arrays import Floats, Mask

FEWEST_FOR_A_MEDIAN = 10
# Where other factors determine the map, fewer candidates than this may simply all be false.
FEWEST_TO_DOUBT_NOISE = 30
SAME_SCALE = 1.4  # a smaller ratio changes few verdicts

PLAUSIBLE_SCALE = 100  # noise is often understated by this much, so no further proof is asked
_LEAST_AGREEMENT = 0.4  # of loop closures, some of which agree by chance at any scale
_MOST_TURN = 0.1  # radians; closures that are noisier are guesses, and no measurements
_LEAST_CONTRAST = 4.0  # as a ratio of squares, between noise and what is none


class Sensor(NamedTuple):
    """The candidates of one kind, which share a scale of their noise."""

    name: str
    factors: NDArray[np.intp]
    size: int  # of a residual


def sensors_of(candidates: Candidates) -> Iterator[Sensor]:
    """Loop closures are one, of whatever kinds, as a kind of them may well be all false."""
    members: dict[tuple[str, object], list[NDArray[np.intp]]] = {}
    for batch, own in candidates.batches():
        residual = batch.form.residual
        is_closure = candidates.is_closure[own]
        closures = "loop closures", (residual.size, batch.families[residual.variable_slots[0]])
        others = f"{residual.name} factors", (residual, batch.families)
        for key, chosen in ((closures, is_closure), (others, candidates.mask[own] & ~is_closure)):
            members.setdefault(key, []).append(np.flatnonzero(chosen) + own.start)
    for (name, _), parts in members.items():
        if len(factors := np.concatenate(parts)):
            yield Sensor(name, factors, int(candidates.sizes[factors[0]]))


def _rows_of_others(candidates: Candidates, sensor: Sensor, inliers: Mask) -> int:
    return int(candidates.sizes[inliers].sum() - sensor.size * inliers[sensor.factors].sum())


def absorbed_count(candidates: Candidates, sensor: Sensor, inliers: Mask) -> int:
    """How many of its factors the unknowns that nothing else measures can meet exactly."""
    unknowns = int(candidates.problem.structure.sizes.sum())
    return max(
        0, math.ceil((unknowns - _rows_of_others(candidates, sensor, inliers)) / sensor.size)
    )


def _turn_information(estimate: Estimate, sensor: Sensor) -> float:
    """The usual whitened square that a turn of a closure's end by a radian would give."""
    squares = []
    for link in between_factors_of(estimate.candidates.problem):
        own = estimate.candidates.slices[link.batch_index]
        first_turn = translation_size(link.space.manifold)
        factors = sensor.factors[(own.start <= sensor.factors) & (sensor.factors < own.stop)]
        if link.space.manifold in RIGID_GROUPS and len(factors):
            slopes = estimate.simulation.jacobians(
                link.batch_index, (factors - own.start).astype(np.int32)
            )
            weighted = np.square(slopes[..., link.space.dim + first_turn :]).sum(1).max(1)
            squares.append(weighted / estimate.candidates.weights[factors])
    return float(np.median(np.concatenate(squares))) if squares else math.inf


def _shuffled(batch: Batch) -> Batch:
    """Each factor with the variables of another."""
    others = batch.take(np.random.default_rng(0).permutation(batch.count))
    slots = batch.form.residual.variable_slots
    columns = batch.columns.with_arguments(slots, (others.columns.arguments[k] for k in slots))
    return replace(batch, columns=columns)


def _follows_the_map(estimate: Estimate, sensor: Sensor) -> bool:
    """Whether the residuals look like noise about what the map predicts.

    They do not if they are nearly as small with each measurement on another factor's variables (a
    permutation test), or if they are nearly all the same.
    """
    is_member = np.zeros(len(estimate.candidates.mask), np.bool_)
    is_member[sensor.factors] = True
    batches = estimate.candidates.part(is_member).batches
    residuals = np.vstack([batch.evaluate(estimate.values, "residual") for batch in batches])
    shuffled = np.vstack([_shuffled(b).evaluate(estimate.values, "residual") for b in batches])
    typical, by_chance, scatter = (
        np.nanmedian(np.square(rows).sum(axis=1))
        for rows in (residuals, shuffled, residuals - np.nanmedian(residuals, axis=0))
    )
    return bool(typical < min(by_chance / _LEAST_CONTRAST, scatter * _LEAST_CONTRAST))


def is_noise(
    estimate: Estimate, sensor: Sensor, inliers: Mask, squares: Floats, scale: float
) -> bool:
    """Whether to believe a scale. Factors that are all false look like far noisier true ones."""
    candidates = estimate.candidates
    if estimate.is_trajectory and candidates.is_closure[sensor.factors[0]]:
        agreement = (squares < scale * chi_square_limit(sensor.size)).mean()
        most = max(PLAUSIBLE_SCALE, _MOST_TURN**2 * _turn_information(estimate, sensor))
        return bool(agreement > _LEAST_AGREEMENT and scale < most)
    absorbed_rows = sensor.size * absorbed_count(candidates, sensor, inliers)
    others_make_the_map = _rows_of_others(candidates, sensor, inliers) > absorbed_rows
    return scale < PLAUSIBLE_SCALE or not others_make_the_map or _follows_the_map(estimate, sensor)
