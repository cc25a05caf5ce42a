"""Sine, cosine and arctangent as plain arithmetic, so that they run in vector lanes.

Each reduces its argument until a Taylor series is exact to rounding.
"""

import math
import operator
from typing import Any

from factree.autodiff.expr import Expr, Term, apply, build, where
from factree.autodiff.scalars import polynomial

_HALF_PI_REMAINDER = math.cos(math.pi / 2)  # the part of pi/2 that a double cannot hold
_LARGEST_ANGLE = 1e15  # beyond it, neighbouring doubles are more than 0.1 rad apart

_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(1, 12)]


def _op(name: str, *operands: Term) -> Any:
    return apply(name, *operands)


def _sine_or_cosine(angle: Any, *, cosine: bool) -> Term:
    quarters = _op("rint", angle * (2 / math.pi))
    rest = _op("fma", quarters, -math.pi / 2, angle) - quarters * _HALF_PI_REMAINDER
    rest = where(abs(angle) < _LARGEST_ANGLE, rest, math.nan)
    square = rest * rest
    near_sine = rest + rest * square * polynomial(square, _SINE)
    near_cosine = polynomial(square, _COSINE)
    quadrant = quarters % 4
    odd = abs(quadrant - 2) == 1
    if cosine:
        value: Any = where(odd, near_sine, near_cosine)
        return where(abs(quadrant - 1.5) < 1, -value, value)
    value = where(odd, near_cosine, near_sine)
    return where(quadrant >= 2, -value, value)


def _arctangent(y: Any, x: Any) -> Term:
    steep = abs(y) > abs(x)
    low: Any = where(steep, abs(x), abs(y))
    high: Any = where(steep, abs(y), abs(x))
    past_first = low > high * math.tan(math.pi / 16)
    past_second = low > high * math.tan(3 * math.pi / 16)
    centre = where(past_second, math.pi / 4, where(past_first, math.pi / 8, 0.0))
    slope = where(past_second, 1.0, where(past_first, math.tan(math.pi / 8), 0.0))
    rest: Any = where(low + high == 0, 0.0, (low - slope * high) / (high + slope * low))
    square = rest * rest
    angle = centre + (rest + rest * square * polynomial(square, _ARCTANGENT))
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(_op("copysign", 1.0, x) < 0, math.pi - angle, angle)
    return apply("copysign", angle, y)


def expand(node: Expr, operands: list[Term]) -> Term:
    """A rewrite rule that replaces the three functions."""
    if node.op in ("sin", "cos"):
        return _sine_or_cosine(operands[0], cosine=node.op == "cos")
    if node.op == "atan2":
        return _arctangent(*operands)
    is_unchanged = all(map(operator.is_, operands, node.operands))
    return node if is_unchanged else build(node.op, *operands)
