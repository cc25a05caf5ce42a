"""The exponential as plain arithmetic and a power of two, so that it runs in vector lanes."""

import math
from typing import Any

from factree.autodiff.expr import Term, apply, where
from factree.autodiff.scalars import polynomial

_SERIES = [1 / math.factorial(k) for k in range(2, 14)]
_LOG_TWO_REMAINDER = 2.3190468138462996e-17  # the part of log(2) that a double cannot hold

_op: Any = apply


def exponential(x: Any) -> Term:
    x = where(x > 710, 710.0, where(x < -746, -746.0, x))  # past these it is infinite, or zero
    doublings = _op("rint", x * (1 / math.log(2)))
    rest = _op("fma", doublings, -math.log(2), x) - doublings * _LOG_TWO_REMAINDER
    near_one = 1 + (rest + rest * rest * polynomial(rest, _SERIES))
    half = _op("rint", doublings * 0.5)  # in two parts, each of which a double's exponent holds
    scaled: Term = near_one * _op("two_to", half) * _op("two_to", doublings - half)
    return scaled
