"""The passes over a junction tree: collect to the roots, then distribute or choose states.

Only messages are stored. Collecting is variable elimination. Distributing replaces each message by
the posterior of its separator divided by it, as in Hugin's scheme (Jensen et al., 1990).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.contraction import Job, Workspace, contract, start_operand
from factree.discrete.junction import FREE, PRUNED, Layout
from factree.discrete.semiring import TINY, divide, one, times, zero
from factree.discrete.storage import Tables
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import tail, wide


class Sweep(NamedTuple):
    tables: Tables
    states: Indices  # observed, FREE or PRUNED
    layout: Layout
    work: Workspace
    axis_of: Indices  # by position, in the current clique
    store: Floats  # the messages, the posteriors of one clique's children, then the marginals
    scales: Floats  # what each message was divided by
    in_logs: bool


@subroutine
def _set_axes(layout: Layout, work: Workspace, axis_of: Indices, clique: int, skip: int) -> int:
    """Take the clique's frontals, less the first `skip`, and then its separator."""
    cliques = layout.cliques
    first = cliques.first_frontal[clique] + skip
    separators = cliques.separators
    frontals = max(cliques.first_frontal[clique + 1] - first, 0)
    axes = frontals + separators.start[clique + 1] - separators.start[clique]
    for axis in range(axes):
        at = separators.start[clique] + axis - frontals
        position = first + axis if axis < frontals else separators.items[at]
        axis_of[position] = axis
        work.extents[axis] = layout.sizes[position]
    return wide(axes)


@subroutine
def _add_separator(sweep: Sweep, axes: int, operand: int, clique: int, base: int) -> int:
    separators = sweep.layout.cliques.separators
    stride = 1
    start_operand(sweep.work, axes, operand, base, False)
    for at in range(separators.start[clique + 1] - 1, separators.start[clique] - 1, -1):
        sweep.work.strides[operand * axes + sweep.axis_of[separators.items[at]]] = stride
        stride *= sweep.layout.sizes[separators.items[at]]
    return operand + 1


@subroutine
def _add_inputs(sweep: Sweep, axes: int, clique: int) -> int:
    """The clique's factors, sliced at the evidence, and its children's messages."""
    cliques = sweep.layout.cliques
    tables = sweep.tables
    operand = 0
    for at in range(cliques.factors.start[clique], cliques.factors.start[clique + 1]):
        factor = cliques.factors.items[at]
        stride = 1
        start_operand(sweep.work, axes, operand, tables.offsets[factor], True)
        for slot in range(tables.scopes.start[factor + 1] - 1, tables.scopes.start[factor] - 1, -1):
            variable = tables.scopes.items[slot]
            if sweep.states[variable] != FREE:
                sweep.work.operands[operand].base += stride * sweep.states[variable]
            elif tables.sizes[variable] > 1:
                axis = sweep.axis_of[cliques.position[variable]]
                sweep.work.strides[operand * axes + axis] = stride
            stride *= tables.sizes[variable]
        operand += 1
    child = cliques.first_child[clique]
    while child != NONE:
        operand = _add_separator(sweep, axes, operand, child, sweep.layout.message_start[child])
        child = cliques.next_sibling[child]
    return operand


@subroutine
def _clear(store: Floats, start: int, length: int, in_logs: bool) -> None:
    for at in range(start, start + length):
        store[at] = zero(in_logs)


@inline
def _log_of_constants(sweep: Sweep) -> float:
    """Of the factors with no free variable left. NaN if one may have underflowed."""
    tables = sweep.tables
    total = 0.0
    for factor in range(len(tables.offsets)):
        entry = 0
        is_constant = True
        for slot in range(tables.scopes.start[factor], tables.scopes.start[factor + 1]):
            size = tables.sizes[tables.scopes.items[slot]]
            state = sweep.states[tables.scopes.items[slot]]
            is_constant &= state != PRUNED and (state != FREE or size == 1)
            entry = entry * size + max(state, 0)
        if is_constant:
            weight = tables.values[tables.offsets[factor] + entry]
            if not sweep.in_logs:
                weight = math.nan if 0 < weight < TINY else math.log(weight)
            total += weight
    return total


@inline
def _collect(sweep: Sweep, begin: int, end: int, maximized: NDArray[np.bool_]) -> float:
    layout = sweep.layout
    store = sweep.store
    in_logs = sweep.in_logs
    log_total = _log_of_constants(sweep) if begin == 0 else 0.0
    for step in range(begin, end):
        clique = layout.upward[step]
        start = layout.message_start[clique]
        length = layout.message_start[clique + 1] - start
        axes = _set_axes(layout, sweep.work, sweep.axis_of, clique, 0)
        inputs = _add_inputs(sweep, axes, clique)
        _add_separator(sweep, axes, inputs, clique, start)
        _clear(store, start, length, in_logs)
        first = layout.cliques.first_frontal[clique]
        maximize = len(maximized) > 0 and maximized[layout.cliques.order[first]]
        job = Job(axes, inputs, inputs + 1, in_logs, maximize)
        if contract(sweep.work, job, sweep.tables.values, store):
            return math.nan
        scale = zero(in_logs)
        for at in range(start, start + length):
            scale = max(scale, store[at])
        if scale == zero(in_logs):
            return -math.inf
        inverse = divide(one(in_logs), scale, in_logs)
        for at in range(start, start + length):
            store[at] = times(store[at], inverse, in_logs)
        sweep.scales[clique] = scale
        log_total += scale if in_logs else math.log(scale)
    return log_total


@subroutine
def _add_marginals(
    sweep: Sweep, axes: int, operand: int, clique: int, source: int, targets: NDArray[np.int64]
) -> int:
    """As outputs, the wanted frontals of `clique` that are best read from `source`."""
    layout = sweep.layout
    for position in range(
        layout.cliques.first_frontal[clique], layout.cliques.first_frontal[clique + 1]
    ):
        target = targets[layout.cliques.order[position]]
        if target != NONE and layout.source[position] == source and layout.sizes[position] > 1:
            start_operand(sweep.work, axes, operand, target, False)
            sweep.work.strides[operand * axes + sweep.axis_of[position]] = 1
            operand += 1
    return operand


@inline
def _pass_to_child(
    sweep: Sweep, clique: int, child: int, posterior: int, targets: NDArray[np.int64]
) -> None:
    layout = sweep.layout
    store = sweep.store
    in_logs = sweep.in_logs
    axes = _set_axes(layout, sweep.work, sweep.axis_of, child, len(layout.sizes))
    _add_separator(sweep, axes, 0, child, posterior)
    operands = _add_marginals(sweep, axes, 1, clique, child, targets)
    if operands > 1:
        contract(sweep.work, Job(axes, 1, operands, in_logs, False), sweep.tables.values, store)
    message = tail(store, layout.message_start[child])
    scale = sweep.scales[child]
    for at in range(layout.message_start[child + 1] - layout.message_start[child]):
        message[at] = divide(store[posterior + at], times(message[at], scale, in_logs), in_logs)


@inline
def _distribute(
    sweep: Sweep, begin: int, end: int, targets: NDArray[np.int64], needed: NDArray[np.bool_]
) -> None:
    layout = sweep.layout
    store = sweep.store
    in_logs = sweep.in_logs
    cliques = sweep.layout.cliques
    starts = layout.message_start
    for step in range(end - 1, begin - 1, -1):
        clique = layout.upward[step]
        if not needed[clique]:
            continue
        if cliques.parent[clique] == NONE:
            store[starts[clique]] = divide(one(in_logs), sweep.scales[clique], in_logs)
        axes = _set_axes(layout, sweep.work, sweep.axis_of, clique, 0)
        inputs = _add_separator(
            sweep, axes, _add_inputs(sweep, axes, clique), clique, starts[clique]
        )
        operands = _add_marginals(sweep, axes, inputs, clique, NONE, targets)
        for is_summed in (False, True):
            posterior = starts[len(cliques.parent)]
            child = cliques.first_child[clique]
            while child != NONE:
                if is_summed:
                    _pass_to_child(sweep, clique, child, posterior, targets)
                else:
                    operands = _add_separator(sweep, axes, operands, child, posterior)
                    _clear(store, posterior, starts[child + 1] - starts[child], in_logs)
                posterior += starts[child + 1] - starts[child]
                child = cliques.next_sibling[child]
            if not is_summed:
                job = Job(axes, inputs, operands, in_logs, False)
                contract(sweep.work, job, sweep.tables.values, store)


@inline
def _mark_needed(sweep: Sweep, targets: NDArray[np.int64], needed: NDArray[np.bool_]) -> None:
    """Start each wanted marginal, and mark the cliques between those still open and the roots."""
    cliques = sweep.layout.cliques
    for step in range(len(needed)):
        clique = sweep.layout.upward[step]
        for position in range(cliques.first_frontal[clique], cliques.first_frontal[clique + 1]):
            variable = cliques.order[position]
            if targets[variable] != NONE:
                _clear(sweep.store, targets[variable], sweep.tables.sizes[variable], sweep.in_logs)
                if sweep.layout.sizes[position] > 1:
                    needed[clique] = True
                else:
                    known = targets[variable] + max(sweep.states[variable], 0)
                    sweep.store[known] = one(sweep.in_logs)
        if needed[clique] and cliques.parent[clique] != NONE:
            needed[cliques.parent[clique]] = True


@kernel
def run_cliques(
    sweep: Sweep,
    begin: int,
    end: int,
    collects: bool,
    flags: NDArray[np.bool_],
    targets: NDArray[np.int64],
) -> float:
    """Collect or distribute over a range of `upward`. One kernel, so that `contract` compiles once.

    Collecting maximises the variables in `flags`, if any. It returns the logarithm of what it took
    out of the messages, or NaN on underflow. Distributing uses `flags`, all false at first, for the
    cliques that it needs, and sums each variable's marginal at `store[targets[variable]]`.
    """
    if collects:
        return _collect(sweep, begin, end, flags)
    if end == len(flags):
        _mark_needed(sweep, targets, flags)
    _distribute(sweep, begin, end, targets, flags)
    return 0.0


@inline
def _pick(weights: Floats, size: int, in_logs: bool, uniform: float) -> int:
    """A state in proportion to its weight, or the heaviest if `uniform` is negative."""
    best = 0
    for state in range(size):
        best = state if weights[state] > weights[best] else best
    if uniform < 0:
        return best
    top = weights[best]
    total = 0.0
    for state in range(size):
        total += math.exp(weights[state] - top) if in_logs else weights[state] / top
        weights[state] = total
    for state in range(size):
        if weights[state] > uniform * total:
            return state
    return best


@kernel
def choose_states(
    sweep: Sweep, chosen: NDArray[np.bool_], uniforms: Floats, choices: Indices
) -> None:
    """After collecting, set the `chosen` variables from the roots down, a row of choices each."""
    layout = sweep.layout
    work = sweep.work
    cliques = sweep.layout.cliques
    count = len(choices) // len(chosen)
    for step in range(len(cliques.parent) - 1, -1, -1):
        clique = layout.upward[step]
        variable = cliques.order[cliques.first_frontal[clique]]
        if not chosen[variable]:
            continue
        axes = _set_axes(layout, work, sweep.axis_of, clique, 0)
        inputs = _add_inputs(sweep, axes, clique)
        size = work.extents[0]
        for draw in range(count):
            for state in range(size):
                work.products[state] = one(sweep.in_logs)
            for k in range(inputs):
                base = work.operands[k].base
                for axis in range(1, axes):
                    above = cliques.separators.items[cliques.separators.start[clique] + axis - 1]
                    state = choices[cliques.order[above] * count + draw]
                    base += state * work.strides[k * axes + axis]
                table = sweep.tables.values if work.operands[k].is_factor else sweep.store
                for state in range(size):
                    weight = table[base + state * work.strides[k * axes]]
                    work.products[state] = times(work.products[state], weight, sweep.in_logs)
            at = variable * count + draw
            choices[at] = _pick(work.products, size, sweep.in_logs, uniforms[at])
