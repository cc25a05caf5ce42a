"""Checks the times that variables are given, and turns them into a window's stamps."""

import math

import numpy as np
from numpy.typing import ArrayLike

from factree.core.variables import Keys
from factree.errors import (
    InvalidValueError,
    ShapeError,
)
from factree.geometry import checks
from factree.incremental.engine import Engine

_STAMP_RESOLUTION = 0.01  # of the lag
_FINE_STAMP = 1e-3  # seconds; fine enough for any lag


def stamps_of(engine: Engine, keys: Keys, time: ArrayLike | None, permanent: bool) -> list[float]:
    """One for each variable."""
    settings = engine.settings
    count = keys.ids.size if keys.label is None else 1
    if permanent:
        return [math.inf] * count
    if settings.lag_seconds is None:
        return [engine.memory.step] * count
    if time is None:
        raise InvalidValueError(f"With lag_seconds, {keys} needs time=, or permanent=True.")
    coarsest = max(_STAMP_RESOLUTION * settings.lag_seconds, _FINE_STAMP)
    if isinstance(time, float) and math.ulp(time) <= coarsest:
        return [time] * count
    times = checks.as_array(time, f"The time of {keys}")
    if times.shape not in ((), keys.ids.shape):
        raise ShapeError(f"{keys} has shape {keys.ids.shape}, but its times have {times.shape}.")
    checks.require(np.isfinite(times), f"The time of {keys}", "is NaN or infinite")
    kind = np.asarray(time).dtype
    spacing = np.spacing(abs(times).astype(kind if kind.kind == "f" else np.float64))
    if spacing.max(initial=0) > coarsest:
        raise InvalidValueError(
            f"The time of {keys}, {times.flat[spacing.argmax()]:.6g} as {kind}, is exact "
            f"only to {spacing.max():.3g} s: too coarse for a lag of {settings.lag_seconds} s. "
            "Give seconds as float64, or count them from the start of the run."
        )
    stamps: list[float] = np.broadcast_to(times, keys.ids.shape).ravel().tolist()
    return stamps
