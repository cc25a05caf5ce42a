"""Updates the messages from factors to variables, one factor at a time.

A message to a factor is its variable's belief less what that factor sent. Beliefs are sums of
logarithms with the zeros counted apart, so that nothing underflows and a zero can be taken out.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.noisy_messages import NoisyFactors, through_noisy_max
from factree.discrete.semiring import TINY, one, plus, times, zero
from factree.discrete.storage import NOISY_MAX, ODD, Tables
from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, window

# In place of a change.
IMPOSSIBLE = -1.0
TOO_MANY_TRADE_OFFS = -2.0

_LOG_TINY = math.log(TINY)
_LOWEST_LOG = -1e8  # on a loop a logarithm can double each iteration, and swamp the sums


class Network(NamedTuple):
    """A slot is one variable of one factor, as listed in `tables.scopes.items`."""

    tables: Tables  # scaled
    log_values: Floats
    noisy: NoisyFactors
    least_log: float  # of the scaled values that are not zero
    states: Indices
    state_starts: NDArray[np.int64]
    slot_starts: NDArray[np.int64]
    logs: Floats  # by slot and state
    probabilities: Floats  # the same messages as probabilities
    totals: Floats  # by variable and state
    zeros: Indices
    incoming: Floats  # the rest are for one factor
    outgoing: Floats
    partial: Floats
    digits: NDArray[np.int64]


@inline
def _count_in(net: Network, place: int, log: float, sign: int) -> None:
    if log == -math.inf:
        net.zeros[place] += sign
    else:
        net.totals[place] += sign * log


@subroutine
def _sum_beliefs(net: Network) -> None:
    for variable in range(len(net.states)):
        first = net.state_starts[variable]
        observed = net.states[variable]
        for state in range(net.tables.sizes[variable]):
            net.totals[first + state] = 0
            net.zeros[first + state] = observed >= 0 and state != observed
    for slot in range(len(net.tables.scopes.items)):
        shift = net.state_starts[net.tables.scopes.items[slot]] - net.slot_starts[slot]
        for at in range(net.slot_starts[slot], net.slot_starts[slot + 1]):
            _count_in(net, at + shift, net.logs[at], 1)


@inline
def _gather(net: Network, first: int, end: int) -> float:
    """Fill `incoming` with logarithms up to 0. Returns the least sum of finite ones, or NaN."""
    origin = net.slot_starts[first]
    least = 0.0
    for slot in range(first, end):
        begin = net.slot_starts[slot]
        stop = net.slot_starts[slot + 1]
        shift = net.state_starts[net.tables.scopes.items[slot]] - begin
        high = -math.inf
        low = math.inf
        for at in range(begin, stop):
            is_zero = net.logs[at] == -math.inf
            log = -math.inf
            if net.zeros[at + shift] == is_zero:
                log = net.totals[at + shift] - (0.0 if is_zero else net.logs[at])
                high = max(high, log)
                low = min(low, log)
            net.incoming[at - origin] = log
        if high == -math.inf:
            return math.nan
        for at in range(begin - origin, stop - origin):
            net.incoming[at] -= high
        least += low - high
    return least


@inline
def _through_table(
    net: Network, first: int, end: int, table: Floats, in_logs: bool, maximize: bool
) -> None:
    """Row by row. `digits` holds the places of the row's states, and `partial` their products."""
    origin = net.slot_starts[first]
    outer = end - first - 1
    last = net.slot_starts[end - 1] - origin
    size = net.slot_starts[end] - net.slot_starts[end - 1]
    for k in range(outer):
        net.digits[k] = net.slot_starts[first + k] - origin
    axis = 0
    while axis >= 0:
        before = one(in_logs)
        after = zero(in_logs)
        for k in range(outer):
            net.partial[k] = before
            before = times(before, net.incoming[net.digits[k]], in_logs)
        for state in range(size):
            weight = table[state]
            at = last + state
            after = plus(after, times(weight, net.incoming[at], in_logs), in_logs, maximize)
            net.outgoing[at] = plus(
                net.outgoing[at], times(weight, before, in_logs), in_logs, maximize
            )
        for k in range(outer - 1, -1, -1):
            at = net.digits[k]
            others = times(net.partial[k], after, in_logs)
            net.outgoing[at] = plus(net.outgoing[at], others, in_logs, maximize)
            after = times(after, net.incoming[at], in_logs)
        table = tail(table, size)
        axis = outer - 1
        while axis >= 0:
            net.digits[axis] += 1
            if net.digits[axis] < net.slot_starts[first + axis + 1] - origin:
                break
            net.digits[axis] = net.slot_starts[first + axis] - origin
            axis -= 1


@inline
def _xor(
    a0: float, a1: float, b0: float, b1: float, in_logs: bool, maximize: bool
) -> tuple[float, float]:
    return (
        plus(times(a0, b0, in_logs), times(a1, b1, in_logs), in_logs, maximize),
        plus(times(a0, b1, in_logs), times(a1, b0, in_logs), in_logs, maximize),
    )


@inline
def _through_parity(net: Network, bits: int, is_odd: bool, in_logs: bool, maximize: bool) -> None:
    """The weights of an even and an odd sum before each bit, combined with those after it."""
    incoming = net.incoming
    outgoing = net.outgoing
    for is_forward in (True, False):
        even = one(in_logs)
        odd = zero(in_logs)
        if is_forward and is_odd:
            even, odd = odd, even
        for step in range(bits):
            at = 2 * (step if is_forward else bits - 1 - step)
            if is_forward:
                outgoing[at] = even
                outgoing[at + 1] = odd
            else:
                both = _xor(outgoing[at], outgoing[at + 1], even, odd, in_logs, maximize)
                outgoing[at], outgoing[at + 1] = both
            even, odd = _xor(even, odd, incoming[at], incoming[at + 1], in_logs, maximize)
            if not in_logs and even + odd > 1e20:  # an unsure bit doubles both
                even = even * 1e-20
                odd = odd * 1e-20


@inline
def _send(
    net: Network, slot: int, message: Floats, in_logs: bool, damping: float, sequential: bool
) -> float:
    begin = net.slot_starts[slot]
    size = net.slot_starts[slot + 1] - net.slot_starts[slot]
    place = net.state_starts[net.tables.scopes.items[slot]]
    total = zero(in_logs)
    change = 0.0
    for state in range(size):
        total = plus(total, message[state], in_logs, False)
    if total == zero(in_logs):
        return IMPOSSIBLE
    for state in range(size):
        weight = message[state]
        old = net.probabilities[begin + state]
        share = math.exp(weight - total) if in_logs else weight / total
        change = max(change, abs(share - old))
        log = -math.inf
        if weight != zero(in_logs):  # a zero is certain, so it is not damped
            share += damping * (old - share)
            log = max(weight - total, _LOWEST_LOG) if in_logs and share < TINY else math.log(share)
        if sequential:
            _count_in(net, place + state, net.logs[begin + state], -1)
            _count_in(net, place + state, log, 1)
        net.logs[begin + state] = log
        net.probabilities[begin + state] = share
    return change


@kernel
def update_factors(
    net: Network, factors: Indices, maximize: bool, damping: float, sequential: bool
) -> float:
    """Returns the largest change before damping. If `sequential`, factors see earlier updates."""
    _sum_beliefs(net)
    largest = 0.0
    for step in range(len(factors)):
        first = net.tables.scopes.start[factors[step]]
        end = net.tables.scopes.start[factors[step] + 1]
        offset = net.tables.offsets[factors[step]]
        origin = net.slot_starts[first]
        least = _gather(net, first, end)
        if math.isnan(least):
            return IMPOSSIBLE
        in_logs = least + net.least_log < _LOG_TINY or offset == NOISY_MAX
        for at in range(net.slot_starts[end] - origin):
            net.outgoing[at] = zero(in_logs)
            if not in_logs and net.incoming[at] != 0:
                net.incoming[at] = math.exp(net.incoming[at])
            elif not in_logs:
                net.incoming[at] = 1
        if offset == NOISY_MAX:
            slots = window(net.slot_starts, first, end - first + 1)
            if not through_noisy_max(
                net.noisy, factors[step], slots, net.incoming, net.outgoing, maximize
            ):
                return TOO_MANY_TRADE_OFFS
        elif offset < 0:
            _through_parity(net, end - first, offset == ODD, in_logs, maximize)
        else:
            table = tail(net.log_values if in_logs else net.tables.values, offset)
            _through_table(net, first, end, table, in_logs, maximize)
        for slot in range(first, end):
            message = tail(net.outgoing, net.slot_starts[slot] - origin)
            change = _send(net, slot, message, in_logs, damping, sequential)
            if change == IMPOSSIBLE:
                return IMPOSSIBLE
            largest = max(largest, change)
    return largest
