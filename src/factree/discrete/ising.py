"""The updates of messages.py for pairs of binary variables, with no logarithms.

It serves positive tables whose products cannot underflow, as in Ising models and image denoising.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import tail


class Pairs(NamedTuple):
    ends: Indices  # two variables a factor
    offsets: NDArray[np.int64]
    values: Floats
    messages: Floats  # a factor's messages to its first variable and to its second
    priors: Floats  # two weights a variable


@inline
def _send(
    message: Floats, belief: Floats, new0: float, new1: float, damping: float, sequential: bool
) -> float:
    old0 = message[0]
    old1 = message[1]
    scale = (1 - damping) / (new0 + new1)
    new0 = scale * new0 + damping * old0
    new1 = scale * new1 + damping * old1
    message[0] = new0
    message[1] = new1
    if sequential:
        belief[0] *= new0 / old0
        belief[1] *= new1 / old1
    else:
        belief[0] *= new0
        belief[1] *= new1
    change: float = abs(new0 - old0)
    return change


@kernel
def update_pairs(
    pairs: Pairs, beliefs: Floats, updated: Floats, maximize: bool, damping: float, sequential: bool
) -> float:
    """One iteration, which leaves the new beliefs in `updated`. Returns the largest change."""
    for at in range(len(beliefs)):
        updated[at] = beliefs[at] if sequential else pairs.priors[at]
    known = updated if sequential else beliefs
    largest = 0.0
    for pair in range(len(pairs.offsets)):
        a = 2 * pairs.ends[2 * pair]
        b = 2 * pairs.ends[2 * pair + 1]
        table = tail(pairs.values, pairs.offsets[pair])
        to_a = tail(pairs.messages, 4 * pair)
        to_b = tail(to_a, 2)
        # Up to scale, dividing by one entry of a message is multiplying by the other.
        a0 = known[a] * to_a[1]
        a1 = known[a + 1] * to_a[0]
        b0 = known[b] * to_b[1]
        b1 = known[b + 1] * to_b[0]
        t00 = table[0]
        t01 = table[1]
        t10 = table[2]
        t11 = table[3]
        if maximize:
            new_a0 = max(t00 * b0, t01 * b1)
            new_a1 = max(t10 * b0, t11 * b1)
            new_b0 = max(t00 * a0, t10 * a1)
            new_b1 = max(t01 * a0, t11 * a1)
        else:
            new_a0 = t00 * b0 + t01 * b1
            new_a1 = t10 * b0 + t11 * b1
            new_b0 = t00 * a0 + t10 * a1
            new_b1 = t01 * a0 + t11 * a1
        change = max(
            _send(to_a, tail(updated, a), new_a0, new_a1, damping, sequential),
            _send(to_b, tail(updated, b), new_b0, new_b1, damping, sequential),
        )
        largest = max(largest, change)
    return largest / (1 - damping)
