"""Users' time stamps, as seconds from the first of them, and what can be wrong with them."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.errors import InvalidValueError, ShapeError, VariableTypeError
from factree.geometry.checks import require_unmasked
from factree.runtime.arrays import Floats

SLACK = 1e-6  # seconds by which a keyframe may miss the samples: doubles round Unix time by less
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SHORTEST_PERIOD = 1e-6
_LONGEST_PERIOD = 1.0
PERIODS_IN_A_GAP = 5.5
_STEPS_FOR_A_MEDIAN = 500


def ticks_per_second(unit: str) -> int:
    if not isinstance(unit, str) or unit not in _PER_SECOND:
        raise InvalidValueError(f"time_unit must be one of {', '.join(_PER_SECOND)}, not {unit!r}.")
    return _PER_SECOND[unit]


def as_stamps(times: Any, what: str) -> NDArray[Any]:
    """Finite stamps along one axis. Integers stay integers, since doubles would round them."""
    require_unmasked(times, f"The array of the times of {what}s")
    stamps = np.atleast_1d(times)
    if stamps.dtype.kind not in "iuf":
        raise VariableTypeError(f"The times of {what}s must be numbers, not {stamps.dtype}.")
    if stamps.ndim != 1:
        raise ShapeError(f"The times of {what}s must have shape (n,), not {stamps.shape}.")
    if stamps.dtype.kind == "f" and not (finite := np.isfinite(stamps)).all():
        raise InvalidValueError(f"The time of {what} {finite.argmin()} is NaN or infinite.")
    return stamps


def out_of_order(what: str, index: int, stamp: Any, before: Any) -> InvalidValueError:
    fault = "repeats the time" if stamp == before else f"goes back from {before}, the time"
    return InvalidValueError(
        f"The time of {what} {index}, {stamp}, {fault} of {what} {index - 1}. Times must rise."
    )


def _require_fine_enough(stamps: NDArray[Any], what: str) -> None:
    """Before the order is checked, since stamps that were rounded together repeat."""
    if stamps.dtype.kind == "f" and stamps.itemsize < 8 and len(stamps) > 1:
        worst = abs(stamps).argmax()
        grain = float(np.spacing(abs(stamps[worst])))
        step = float(np.ptp(stamps)) / len(stamps)
        if grain > 0.01 * step:
            raise InvalidValueError(
                f"The time of {what} {worst}, {stamps[worst]}, is a {stamps.dtype}, which has "
                f"rounded it to steps of {grain:.2g}. Read the times as int64 or float64."
            )


def rising_stamps(times: Any, what: str, first_index: int = 0) -> NDArray[Any]:
    stamps = as_stamps(times, what)
    _require_fine_enough(stamps, what)
    if not (rises := stamps[1:] > stamps[:-1]).all():
        at = int(rises.argmin())
        raise out_of_order(what, first_index + at + 1, stamps[at + 1], stamps[at])
    return stamps


class Clock:
    """Subtracts the origin before it rounds, so that large stamps keep all their digits."""

    def __init__(self, first: float, unit: str, max_gap: float | None) -> None:
        if max_gap is not None and not (isinstance(max_gap, Real) and max_gap > 0):
            raise InvalidValueError(f"max_gap must be a positive time in seconds, not {max_gap!r}.")
        self.unit = unit
        self._per_second = ticks_per_second(unit)
        self.max_gap = max_gap
        self._origin = math.floor(first)
        self._float_origin = float(self._origin)
        self._rounding = self._origin - int(self._float_origin)

    def second(self, stamp: float) -> float:
        if isinstance(stamp, int):
            return (stamp - self._origin) / self._per_second
        return (stamp - self._float_origin - self._rounding) / self._per_second

    def seconds(self, stamps: NDArray[Any]) -> Floats:
        seconds: Floats
        if stamps.dtype.kind == "f" or abs(self._origin) >= 2**63:
            seconds = stamps.astype(np.float64) - self._float_origin - self._rounding
        else:
            seconds = (stamps.astype(np.int64) - self._origin).astype(np.float64)
        seconds /= self._per_second
        return seconds

    def stamp(self, second: float) -> str:
        """For messages."""
        ticks = second * self._per_second
        if self.unit == "s":
            return f"{self._origin + ticks:.6f} s"
        return f"{self._origin + round(ticks)} {self.unit}"

    def gap_limit(self, seconds: Floats, first_index: int = 0) -> float:
        """The longest step to bridge. It refuses stamps whose usual step is no IMU's."""
        stride = max(1, len(seconds) // _STEPS_FOR_A_MEDIAN)
        steps = seconds[1::stride] - seconds[:-1:stride]
        middle = np.argpartition(steps, (len(steps) - 1) // 2)[(len(steps) - 1) // 2]
        period = float(steps[middle])
        is_allowed = self.max_gap is not None and period <= self.max_gap < math.inf
        if period < _SHORTEST_PERIOD or (period >= _LONGEST_PERIOD and not is_allowed):
            ticks = period * self._per_second
            sample = first_index + int(middle) * stride + 1
            likely = next((u for u, count in _PER_SECOND.items() if ticks < count / 4), "ns")
            cure = f' If the times are in {likely}, pass time_unit="{likely}".'
            raise InvalidValueError(
                f"Sample {sample} comes {period:.6g} s after sample {sample - 1}, which is the "
                f"usual step here and no IMU's.{cure * (likely != self.unit)}"
            )
        return PERIODS_IN_A_GAP * period if self.max_gap is None else float(self.max_gap)

    def gap(self, seconds: Floats, before: int, limit: float, first_index: int = 0) -> Exception:
        length = seconds[before + 1] - seconds[before]
        sample = first_index + before + 1
        return InvalidValueError(
            f"There is a gap of {length:.6g} s before sample {sample}, at "
            f"{self.stamp(seconds[before + 1])}; the longest that is bridged is {limit:.3g} s. "
            "Leave that interval out, or pass a larger max_gap to interpolate across it."
        )

    def outside(self, what: str, second: float, seconds: Any) -> Exception:
        return InvalidValueError(
            f"{what}, at {self.stamp(second)}, is outside the samples, which go from "
            f"{self.stamp(seconds[0])} to {self.stamp(seconds[-1])}."
        )
