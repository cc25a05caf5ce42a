"""The messages of a noisy-MAX factor, in logarithms and in time linear in its causes.

For one level of the child, some causes are summed up by two weights: that all of them stay below
it, and that the highest is exactly at it. Sum-product adds these over a cause's states. Max-product
cannot yet know which pair is best, but the other causes weigh its two parts linearly, so it keeps
the pairs on the convex hull. As for parity, those before each cause meet those after it.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.discrete.noisy_max import NoisyMax
from factree.discrete.semiring import add_logs, plus
from factree.runtime.arrays import Floats
from factree.runtime.kernel import inline, subroutine
from factree.runtime.spans import tail

MOST_VERTICES = 256  # of one hull
_LEAST_GAIN = 1e-13  # relative; what is less may be rounding

_PAIR = np.dtype([(name, np.float64) for name in ("below", "at", "x", "y")], align=True)
_FACTOR = np.dtype([(name, np.int64) for name in ("start", "causes", "rows", "levels")])
_Pairs: TypeAlias = Annotated[NDArray[Any], _PAIR]


class NoisyFactors(NamedTuple):
    factors: Annotated[NDArray[Any], _FACTOR]  # by number
    chances: Floats  # from a factor's start: by level, then by row, the logarithms of a pair
    pairs: _Pairs  # the rest are for one factor
    pair_starts: NDArray[np.int64]  # of the pairs that sum up the leak and the first k causes


def noisy_factors(noisy: Mapping[int, NoisyMax]) -> NoisyFactors:
    factors = np.empty(max(noisy, default=-1) + 1, _FACTOR)
    parts = [np.zeros(0)]
    start = 0
    for number, own in noisy.items():
        factors[number] = start, len(own.cause_sizes), len(own.effects), len(own.levels)
        parts.append(np.transpose(own.chances()).ravel())
        start += len(parts[-1])
    with np.errstate(divide="ignore"):
        chances = np.log(np.concatenate(parts))
    rows = max((len(own.effects) for own in noisy.values()), default=0)
    # Pages of this that no hull reaches are never touched.
    pairs = np.empty(2 * (rows + bool(rows)) * MOST_VERTICES, _PAIR)
    return NoisyFactors(factors, chances, pairs, np.empty(rows + 1, np.int64))


@subroutine
def _highest(below: float, at: float, other_below: float, other_at: float) -> tuple[float, float]:
    return below + other_below, add_logs(at + add_logs(other_below, other_at), below + other_at)


@inline
def _swap(first: Any, second: Any) -> None:
    first.below, second.below = second.below, first.below
    first.at, second.at = second.at, first.at
    first.x, second.x = second.x, first.x
    first.y, second.y = second.y, first.y


@inline
def _keep_hull(pairs: _Pairs, count: int) -> int:
    """Move to the front the upper right hull of (below + at, at), by gift wrapping. Its size."""
    widest = 0
    most_x = -math.inf
    most_y = -math.inf
    for k in range(count):
        pairs[k].x = add_logs(pairs[k].below, pairs[k].at)
        if pairs[k].x > most_x:
            widest = k
            most_x = pairs[k].x
        most_y = max(most_y, pairs[k].at)
    _swap(pairs[0], pairs[widest])
    if most_y == -math.inf:
        return 1
    for k in range(count):
        pairs[k].x = math.exp(pairs[k].x - most_x)
        pairs[k].y = math.exp(pairs[k].at - most_y)
    for size in range(1, count):
        vertex = pairs[size - 1]
        best = 0
        least_loss = math.inf
        for k in range(size, count):
            gain = pairs[k].y - vertex.y
            if gain > _LEAST_GAIN * vertex.y and (vertex.x - pairs[k].x) / gain < least_loss:
                best = k
                least_loss = (vertex.x - pairs[k].x) / gain
        if best == 0:
            return size
        _swap(pairs[size], pairs[best])
    return count


@subroutine
def _add_cause(
    pairs: _Pairs, count: int, chances: Floats, weights: Floats, size: int, maximize: bool
) -> int:
    """Put after these `count` pairs those with one more cause. Returns how many there are."""
    following = tail(pairs, count)
    made = 0
    for state in range(size):
        for k in range(count):
            below, at = _highest(
                pairs[k].below, pairs[k].at, chances[2 * state], chances[2 * state + 1]
            )
            below = below + weights[state]
            at = at + weights[state]
            if made and not maximize:
                below = add_logs(below, following[0].below)
                at = add_logs(at, following[0].at)
                made = 0
            following[made].below = below
            following[made].at = at
            made += 1
    return _keep_hull(following, made) if maximize else 1


@inline
def _weight_of_state(
    before: NDArray[Any], count: int, own: Floats, after: NDArray[Any], others: int, maximize: bool
) -> float:
    total = -math.inf
    for k in range(count):
        below, at = _highest(before[k].below, before[k].at, own[0], own[1])
        at_most = add_logs(below, at)
        for other in range(others):
            weight = add_logs(at_most + after[other].at, at + after[other].below)
            total = plus(total, weight, True, maximize)
    return total


@subroutine
def through_noisy_max(
    noisy: NoisyFactors,
    number: int,
    slot_starts: NDArray[np.int64],
    incoming: Floats,
    outgoing: Floats,
    maximize: bool,
) -> bool:
    """Add the factor's messages to `outgoing`. False if a hull passes MOST_VERTICES."""
    factor = noisy.factors[number]
    pairs = noisy.pairs
    starts = noisy.pair_starts
    leak_row = factor.rows - 1
    has_child = factor.causes < len(slot_starts) - 1
    for level in range(factor.levels):
        chances = tail(noisy.chances, factor.start + 2 * level * factor.rows)
        pairs[0].below = chances[2 * leak_row]
        pairs[0].at = chances[2 * leak_row + 1]
        starts[0] = 0
        starts[1] = 1
        for cause in range(factor.causes):
            row = slot_starts[cause] - slot_starts[0]
            count = _add_cause(
                tail(pairs, starts[cause]),
                starts[cause + 1] - starts[cause],
                tail(chances, 2 * row),
                tail(incoming, row),
                slot_starts[cause + 1] - slot_starts[cause],
                maximize,
            )
            if count > MOST_VERTICES:
                return False
            starts[cause + 2] = starts[cause + 1] + count
        after = tail(pairs, starts[factor.causes + 1])
        count = 1
        after[0].below = 0.0
        after[0].at = -math.inf
        if has_child:  # whose states come where the leak's row does
            child = leak_row + level
            after[0].below = incoming[child]
            for k in range(starts[factor.causes], starts[factor.causes + 1]):
                outgoing[child] = plus(outgoing[child], pairs[k].at, True, maximize)
        for cause in range(factor.causes - 1, -1, -1):
            row = slot_starts[cause] - slot_starts[0]
            size = slot_starts[cause + 1] - slot_starts[cause]
            before = tail(pairs, starts[cause])
            known = starts[cause + 1] - starts[cause]
            for state in range(row, row + size):
                own = tail(chances, 2 * state)
                weight = _weight_of_state(before, known, own, after, count, maximize)
                outgoing[state] = plus(outgoing[state], weight, True, maximize)
            own = tail(chances, 2 * row)
            weights = tail(incoming, row)
            made = _add_cause(after, count, own, weights, size, maximize)
            if made > MOST_VERTICES:
                return False
            after = tail(after, count)
            count = made
    return True
