"""Common mistakes in the data of built-in factors, looked for once a fit has failed."""

from collections.abc import Callable, Iterator

import numpy as np

from factree.core.factor import FactorKind
from factree.core.problem import Batch
from factree.factors.arguments import named_arguments
from factree.factors.inertial import DURATION, ROTATION, ROTATION_JACOBIAN, VELOCITY, inertial
from factree.geometry.rotation import SO3
from factree.runtime.arrays import Floats

_FAST_TURN = 2.0  # rad/s. Few bodies keep that up, and it is only 2 degrees a second misread.
_MOST_LOOKED_AT = 1000


def _turn_rates(motions: Floats) -> Floats:
    """Mean angular rates. The bias Jacobian shrinks as sinc(angle / 2), which reveals a wrap."""
    durations = motions[:, DURATION]
    angles = np.linalg.norm(SO3.of(tuple(motions[:, ROTATION].T)).log(), axis=1)
    slopes = np.linalg.svd(motions[:, ROTATION_JACOBIAN].reshape(-1, 3, 3), compute_uv=False)
    has_wrapped = slopes[:, -1] < durations * 2 / np.pi
    rates: Floats = np.where(has_wrapped, 2 * np.pi - angles, angles) / durations
    return np.where(has_wrapped, np.maximum(rates, 1 / np.maximum(slopes[:, -1], 1e-9)), rates)


def _imu_mistakes(batch: Batch, guess: Floats) -> Iterator[str]:
    """Wrong units and signs. Accelerations cancel over time, so the usual reading is gravity."""
    batch = batch.take(np.arange(min(batch.count, _MOST_LOOKED_AT)))
    given = named_arguments(batch, guess)
    motions = given["motion"]
    gravity = given["gravity"]
    forces = motions[:, VELOCITY] / motions[:, [DURATION]]
    felt, stated = (float(np.median(np.linalg.norm(own, axis=1))) for own in (forces, gravity))
    if (rate := float(np.quantile(_turn_rates(motions), 0.75))) > _FAST_TURN:
        yield (
            f"the gyroscope often reads {rate:.2g} rad/s or more: "
            "are its readings in degrees per second?"
        )
        return  # so fast a turn scrambles the forces
    if 0.5 < felt < 2 and stated > 5:
        yield (
            f"the accelerometer reads {felt:.2g} where gravity is {stated:.3g}: "
            "are its readings in units of g, not m/s^2?"
        )
    elif stated and not 0.5 < felt / stated < 2:
        yield f"the accelerometer reads {felt:.3g} where gravity is {stated:.3g}: check their units"
    # Dead reckoning drifts, so the attitudes are best at the start.
    early = slice(max(batch.count // 10, 1))
    in_world = given["pose"][early].rotation @ forces[early]
    if (in_world * gravity[early]).sum(axis=1).mean() > 0.5 * felt * stated:
        yield (
            "at the starting attitudes the accelerometer reads along gravity, not against it: "
            "has gravity the wrong sign?"
        )


MISTAKES: dict[FactorKind, Callable[[Batch, Floats], Iterator[str]]] = {inertial: _imu_mistakes}
"""For a batch and the starting values, each gives a sentence on what its data suggest."""
