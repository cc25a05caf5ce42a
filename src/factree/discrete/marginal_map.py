"""The best states of some variables, with others summed out, in any order of elimination.

A junction tree must sum before it maximises, and summing a noisy-MAX's chain first joins all its
causes. Here a message is instead a set of tables over its summed variables: one for each choice of
the eliminated states that could still prove best. A table that another exceeds everywhere is
dropped (Mauá and de Campos, 2012). The problem is NP-hard even for one noisy-OR, so the work has a
limit, but few choices survive unless many observed effects share their causes.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.junction import FREE, PRUNED
from factree.discrete.storage import Product, as_table
from factree.errors import ImpossibleEvidenceError, LimitError
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import kernel
from factree.runtime.spans import tail

STEPS_PER_FACTOR = 200_000  # Python's overhead for one factor, in comparisons
_MOST_STEPS = 1 << 32  # comparisons of entries; some seconds
_STEPS_PER_ENTRY = 128  # what forming and sorting an entry costs, in comparisons
_BYTES_PER_ENTRY = 64  # with the temporaries
_ROUNDING = 1e-12  # in logarithms, so that equal choices are not all kept


class _Origin(NamedTuple):
    """Row k of a message was made from row `rows[k]` of an earlier one."""

    rows: NDArray[Any]
    choices: "_Choices"


class _Choices(NamedTuple):
    """What is needed to trace a row back. It outlives the message's weights."""

    variables: list[int]  # the maximised ones that the message is over
    states: Indices  # a column for each of them
    origins: tuple[_Origin, ...]


class _Message(NamedTuple):
    choices: _Choices
    summed: list[int]  # ascending
    logs: Floats  # a table over `summed` for each row of the choices
    ends: frozenset[int]  # the flags that come after their chain's links in this message


@kernel
def _mark_undominated(
    groups: NDArray[np.int64], logs: Floats, kept: NDArray[np.int64], most_steps: int
) -> tuple[int, int]:
    """List the rows that no earlier one of their group matches everywhere. Their count; steps."""
    width = len(logs) // len(groups)
    count = 0
    first_of_group = 0
    steps = 0
    for row in range(len(groups)):
        if row and groups[row] != groups[row - 1]:
            first_of_group = count
        own = tail(logs, row * width)
        rival = count
        entry = 0
        while rival > first_of_group and entry < width:
            rival = rival - 1
            entry = 0
            other = tail(logs, kept[rival] * width)
            while entry < width and other[entry] + _ROUNDING >= own[entry]:
                entry += 1
            steps += entry + 4
        if entry < width:
            kept[count] = row
            count += 1
        if steps > most_steps:
            break
    return count, steps


class _Search:
    def __init__(self, sizes: Indices, chain_of: Indices, memory_limit: float, steps: int) -> None:
        self._sizes: list[int] = sizes.tolist()
        self._chain_of = chain_of
        self._memory_left = memory_limit
        self._steps_left = steps
        self.log_scale = 0.0

    def _spend(self, steps: int, entries: int = 0) -> None:
        self._steps_left -= steps + _STEPS_PER_ENTRY * entries
        if self._steps_left < 0 or _BYTES_PER_ENTRY * entries > self._memory_left:
            raise LimitError("Too many choices of states could be the best.")

    def _codes(self, choices: _Choices, variables: list[int]) -> NDArray[np.int64]:
        """A number for each row, which is the same where these variables' states are."""
        if math.prod(self._sizes[variable] for variable in variables) >= 1 << 63:
            self._spend(_MOST_STEPS + 1)
        codes = np.zeros(len(choices.states), np.int64)
        for variable in variables:
            codes *= self._sizes[variable]
            codes += choices.states[:, choices.variables.index(variable)]
        return codes

    def _spread(self, message: _Message, rows: NDArray[Any], summed: list[int]) -> Floats:
        shape = [self._sizes[v] if v in message.summed else 1 for v in summed]
        return np.take(message.logs, rows, axis=0).reshape(len(rows), *shape)

    def prune(self, message: _Message) -> _Message:
        choices = message.choices
        compared = message.logs.copy()
        if (largest := compared.max(initial=-math.inf)) == -math.inf:
            raise ImpossibleEvidenceError
        self.log_scale += largest
        last_flags = {self._chain_of[variable]: variable for variable in message.summed}
        for axis, variable in enumerate(message.summed, 1):
            if variable in message.ends and variable == last_flags[self._chain_of[variable]]:
                # The rest of the chain weighs a set flag at least as much as an unset one. So a
                # choice is no worse if it has more weight in all, and more with the flag set.
                by_flag = compared.swapaxes(0, axis)
                by_flag[0] = np.logaddexp(by_flag[0], by_flag[1])
        compared = compared.reshape(len(compared), -1)
        is_possible = compared > -math.inf
        groups = self._codes(choices, choices.variables)
        possible_counts = is_possible.sum(axis=1)
        order = np.lexsort((-compared.sum(axis=1, where=is_possible), -possible_counts, groups))
        order = order[possible_counts[order] > 0]
        kept = np.empty_like(order)
        count, steps = _mark_undominated(groups[order], compared[order], kept, self._steps_left)
        self._spend(steps)
        rows = order[kept[:count]]
        origins = tuple(_Origin(own.rows[rows], own.choices) for own in choices.origins)
        self._memory_left -= count * 8 * (len(origins) + len(choices.variables))
        kept_choices = _Choices(choices.variables, choices.states[rows], origins)
        return message._replace(choices=kept_choices, logs=message.logs[rows] - largest)

    def multiply(self, left: _Message, right: _Message) -> _Message:
        """Every pair of rows that agree on their shared states."""
        shared = [v for v in right.choices.variables if v in left.choices.variables]
        left_codes, right_codes = (self._codes(side.choices, shared) for side in (left, right))
        order = right_codes.argsort()
        firsts = right_codes[order].searchsorted(left_codes)
        counts = right_codes[order].searchsorted(left_codes, "right") - firsts
        new = [k for k, variable in enumerate(right.choices.variables) if variable not in shared]
        variables = left.choices.variables + [right.choices.variables[k] for k in new]
        summed = sorted({*left.summed, *right.summed})
        total = int(counts.sum())
        self._spend(0, total * (math.prod(self._sizes[v] for v in summed) + len(variables)))
        left_rows = np.arange(len(counts)).repeat(counts)
        right_rows = order[np.arange(total) + (firsts + counts - counts.cumsum())[left_rows]]
        states = np.hstack(
            [left.choices.states[left_rows], right.choices.states[right_rows][:, new]]
        )
        origins = _Origin(left_rows, left.choices), _Origin(right_rows, right.choices)
        logs = self._spread(left, left_rows, summed) + self._spread(right, right_rows, summed)
        product = _Message(
            _Choices(variables, states, origins), summed, logs, left.ends | right.ends
        )
        has_rivals = total > math.prod(self._sizes[variable] for variable in variables)
        return self.prune(product) if has_rivals else product

    def eliminate(self, message: _Message, variable: int) -> _Message:
        choices, summed, logs, ends = message
        if variable in summed:
            logs = np.logaddexp.reduce(logs, axis=1 + summed.index(variable))
            summed = [other for other in summed if other != variable]
        columns = [k for k, other in enumerate(choices.variables) if other != variable]
        remaining = _Choices(
            [choices.variables[k] for k in columns],
            choices.states[:, columns],
            (_Origin(np.arange(len(logs)), choices),),
        )
        return self.prune(_Message(remaining, summed, logs, ends - {variable}))


def _first_message(
    scope: list[int], table: Floats, is_maximized: NDArray[np.bool_], chain_of: Indices
) -> _Message:
    chosen = [variable for variable in scope if is_maximized[variable]]
    summed = sorted(set(scope) - set(chosen))
    with np.errstate(divide="ignore"):
        logs = np.log(table).transpose([scope.index(variable) for variable in chosen + summed])
    rows = math.prod(shape := logs.shape[: len(chosen)])
    states = np.indices(shape, np.int32).reshape(len(chosen), rows).T
    ends = frozenset(variable for variable in scope[-1:] if chain_of[variable] != NONE)
    logs = logs.reshape(rows, *logs.shape[len(chosen) :])
    return _Message(_Choices(chosen, states, ()), summed, logs, ends)


def _trace_back(root: _Choices, states: Indices) -> None:
    pending = [(root, 0)]
    while pending:
        choices, row = pending.pop()
        states[choices.variables] = choices.states[row]
        pending += [(origin.choices, origin.rows[row]) for origin in choices.origins]


def _free_factors(product: Product, states: Indices) -> Iterator[tuple[list[int], Floats]]:
    """Sliced at the observed states, and with one of ones for a variable that has no other."""
    has_factor = states != FREE
    for scope, weights in product.factors():
        own = states[scope].tolist()
        if PRUNED not in own:
            has_factor[scope] = True
            place = tuple(slice(None) if state == FREE else state for state in own)
            free = [variable for variable in scope if states[variable] == FREE]
            yield free, as_table(weights, "A factor")[(*place, ...)]
    for variable in np.flatnonzero(~has_factor).tolist():
        yield [variable], np.ones(product.tables.sizes[variable])


def best_states(
    product: Product,
    states: Indices,
    *,
    is_maximized: NDArray[np.bool_],
    chain_of: Indices,
    position: Indices,
    memory_limit: float,
    most_steps: float,
) -> tuple[Indices, float]:
    """The states, and the logarithm of their weight, for a product whose chains are of flags.

    `chain_of` numbers each flag's chain, and `position` is each variable's turn to be eliminated.
    """
    steps = int(min(most_steps, _MOST_STEPS))
    search = _Search(product.tables.sizes, chain_of, memory_limit, steps)
    buckets: list[list[_Message]] = [[] for _ in states]
    best = np.maximum(states, 0)

    def deliver(message: _Message) -> None:
        if variables := message.choices.variables + message.summed:
            buckets[position[variables].min()].append(message)
        else:
            _trace_back(search.prune(message).choices, best)

    for scope, table in _free_factors(product, states):
        deliver(_first_message(scope, table, is_maximized, chain_of))
    for variable, bucket in zip(position.argsort().tolist(), buckets, strict=True):
        if bucket:
            bucket.sort(key=lambda message: message.logs.size)
            deliver(search.eliminate(functools.reduce(search.multiply, bucket), variable))
            bucket.clear()
    return best, search.log_scale
