"""The checks on what an IMU measured, and on its bias."""

from typing import Any

import numpy as np

from factree.errors import InvalidValueError, ShapeError
from factree.geometry import checks
from factree.runtime.arrays import Floats


def checked_readings(values: Any, sensor: str, count: int, first_index: int = 0) -> Floats:
    readings = checks.as_array(values, f"`{sensor}`")
    if readings.shape != (count, 3) and (count, readings.shape) != (1, (3,)):
        raise ShapeError(
            f"For {count:,} times, `{sensor}` must have shape ({count}, 3), not {readings.shape}."
        )
    readings = readings.reshape(count, 3)
    if not np.isfinite(readings).all():
        row = int(np.isfinite(readings).all(axis=1).argmin())
        raise InvalidValueError(
            f"The {sensor}'s sample {first_index + row} is {readings[row].tolist()}: NaN and "
            "infinity are not measurements."
        )
    return readings


def checked_biases(bias: Any, count: int) -> Floats:
    """One for all intervals, or one for each."""
    if bias is None:
        return np.zeros((1, 6))
    biases = checks.as_array(bias, "The bias")
    if biases.shape not in ((6,), (count, 6)):
        raise ShapeError(
            f"The bias must have shape (6,) or ({count}, 6), not {biases.shape}: the "
            "accelerometer's, then the gyroscope's."
        )
    checks.require(bool(np.isfinite(biases).all()), "The bias", "holds NaN or infinity")
    return biases.reshape(-1, 6)
