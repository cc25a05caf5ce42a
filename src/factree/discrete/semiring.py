"""Arithmetic on weights, held plainly or as logarithms, and summed or maximised.

Plain weights are fast. Logarithms take over wherever a product would underflow.
"""

import math

from factree.runtime.kernel import inline, subroutine

TINY = 1e-250  # leaves room to rescale a message, and to divide by one


@inline
def zero(in_logs: bool) -> float:
    return -math.inf if in_logs else 0.0


@inline
def one(in_logs: bool) -> float:
    return 0.0 if in_logs else 1.0


@inline
def times(a: float, b: float, in_logs: bool) -> float:
    return a + b if in_logs else a * b


@inline
def divide(a: float, b: float, in_logs: bool) -> float:
    """Zero stays zero, even over zero."""
    if a == zero(in_logs):
        return a
    return a - b if in_logs else a / b


@subroutine
def add_logs(a: float, b: float) -> float:
    high = max(a, b)
    low = min(a, b)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


@inline
def plus(a: float, b: float, in_logs: bool, maximize: bool) -> float:
    if maximize:
        return max(a, b)
    return add_logs(a, b) if in_logs else a + b
