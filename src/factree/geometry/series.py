"""Functions of an angle that are 0/0 at zero. Each takes the angle's square.

Near zero they are Taylor series in the square, so that values and derivatives are exact there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from factree.autodiff.scalars import atan2, cos, polynomial, sin, sqrt, where

_NEAR_ZERO = 0.01


def _piecewise(series: Sequence[float], closed: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(square: Any) -> Any:
        near = square < _NEAR_ZERO
        if type(near) is bool:
            return polynomial(square, series) if near else closed(sqrt(square))
        return where(near, polynomial(square, series), closed(sqrt(where(near, 1.0, square))))

    return function


def _factorial_series(first: int, scale: float = 1.0) -> list[float]:
    return [(-1) ** k * scale ** (2 * k + first) / math.factorial(2 * k + first) for k in range(6)]


# All use the half angle, so that a traced expression has one sine and one cosine.
half_cosine = _piecewise(_factorial_series(0, 0.5), lambda t: cos(t / 2))
"""cos(t / 2)"""

half_sinc = _piecewise(_factorial_series(1, 0.5), lambda t: sin(t / 2) / t)
"""sin(t / 2) / t"""

sine_remainder = _piecewise(
    _factorial_series(3), lambda t: (t - 2 * sin(t / 2) * cos(t / 2)) / (t * t * t)
)
"""(t - sin t) / t^3"""


def sinc(square: Any) -> Any:
    """sin(t) / t"""
    return 2 * half_sinc(square) * half_cosine(square)


def cosine_remainder(square: Any) -> Any:
    """(1 - cos t) / t^2"""
    half = half_sinc(square)
    return 2 * half * half


def cotangent_remainder(square: Any, half_cotangent: Any) -> Any:
    """(1 - c) / t^2, given c = (t/2) cot(t/2)."""
    near = square < _NEAR_ZERO
    series = polynomial(square, [1 / 12, 1 / 720, 1 / 30240, 1 / 1209600, 1 / 47900160])
    return where(near, series, (1 - half_cotangent) / where(near, 1.0, square))


def angle_over_sine(sine_square: Any, cosine: Any) -> Any:
    """t / s for the angle t of the point (cosine, s), which need not be on the unit circle."""
    near = (sine_square < 1e-4 * cosine * cosine) & (cosine > 0)
    sine = sqrt(where(near | (sine_square == 0), 1.0, sine_square))
    reciprocal = 1 / where(near, cosine, 1.0)
    series = polynomial(sine_square * reciprocal * reciprocal, [1, -1 / 3, 1 / 5, -1 / 7, 1 / 9])
    return where(near, series * reciprocal, atan2(sine, cosine) / sine)
