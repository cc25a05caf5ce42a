"""Parity and noisy-MAX factors as chains of small tables, which exact inference needs.

The links of a chain are joined by hidden variables, which are numbered after the model's own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.junction import FREE, PRUNED
from factree.discrete.noisy_max import FLAG_ENTRIES, NoisyMax
from factree.discrete.storage import EVEN, ODD, Batch, Product, Tables, starts_of
from factree.runtime.arrays import NONE, Floats, Indices

_XOR = np.array([1.0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1])  # c = a ^ b; then a = 0; then a = 1


class _Chain(NamedTuple):
    """The hidden variables of one noisy-MAX."""

    hidden: slice
    child: int  # NONE if the factor has absorbed its state
    is_lowest: NDArray[np.bool_]  # for each of the factor's levels
    state_if_lowest: int  # of every hidden variable, since no cause can then have had an effect


class Chains(NamedTuple):
    product: Product  # of tables only
    noisy: list[_Chain]

    def chain_of(self) -> Indices:
        """For each variable, which noisy-MAX hides it, or NONE."""
        numbers = np.full(len(self.product.tables.sizes), NONE, np.int32)
        for number, chain in enumerate(self.noisy):
            numbers[chain.hidden] = number
        return numbers

    def with_hidden(self, states: Indices) -> Indices:
        """These states, and then what they leave of the hidden variables."""
        if len(states) == len(self.product.tables.sizes):
            return states
        extended = np.full(len(self.product.tables.sizes), FREE, np.int32)
        extended[: len(states)] = states
        for chain in self.noisy:
            state = 0 if chain.child == NONE else states[chain.child]
            if state == PRUNED:
                extended[chain.hidden] = PRUNED
            elif state != FREE and chain.is_lowest[state]:
                extended[chain.hidden] = chain.state_if_lowest
        return extended


def _parity_links(tables: Tables, first_hidden: int) -> tuple[list[Batch], int]:
    """Each hidden variable is a running sum. Also returns their count."""
    lengths = np.diff(tables.scopes.start)
    is_parity = np.isin(tables.offsets, (EVEN, ODD))
    bits = tables.scopes.items[is_parity.repeat(lengths)]
    bit_starts = starts_of(lengths[is_parity])
    checks = np.arange(len(bit_starts) - 1)
    before = first_hidden + np.arange(len(bits)) + checks.repeat(lengths[is_parity])
    first = first_hidden + bit_starts[:-1] + checks
    last = first_hidden + bit_starts[1:] + checks
    links = np.column_stack([before, bits, before + 1]).astype(np.int32)
    ends = np.concatenate([first, last]).astype(np.int32)[:, np.newaxis]
    end_offsets = np.concatenate([0 * checks, 2 * (tables.offsets[is_parity] == ODD)])
    batches = [
        Batch(links, np.zeros(len(links), np.int64), _XOR[:8].reshape(1, 8)),
        Batch(ends, end_offsets, _XOR[8:].reshape(2, 2)),
    ]
    return batches, len(bits) + len(checks)


def _batch(scopes: list[Indices | int], tables: Floats) -> Batch:
    """A factor for each table along the first axis."""
    rows = np.empty((len(tables), len(scopes)), np.int32)
    for axis, variables in enumerate(scopes):
        rows[:, axis] = variables
    flat = tables.reshape(len(tables), -1)
    return Batch(rows, flat.shape[1] * np.arange(len(flat)), flat)


def _links(
    noisy: NoisyMax, causes: Indices, hidden: Indices, shared: list[int], steps: Floats
) -> Iterator[Batch]:
    """`steps` has a table for each row of effects, over `shared` and two hidden variables."""
    order = causes.argsort()  # so that chains through the same causes run side by side
    sizes = np.array(noisy.cause_sizes)[order]
    first_rows = noisy.first_rows[order]
    for size in np.unique(sizes):
        places = np.flatnonzero(sizes == size)
        tables = steps[first_rows[places, np.newaxis] + np.arange(size)]
        yield _batch([causes[order[places]], *shared, hidden[places], hidden[places + 1]], tables)


def _running_maximum(
    noisy: NoisyMax, causes: Indices, child: list[int], hidden: Indices
) -> Iterator[Batch]:
    """Each hidden variable is the highest level so far."""
    effects = noisy.effects
    count = noisy.effects.shape[1]
    steps = np.triu(effects[:, np.newaxis].repeat(count, axis=1), 1)
    steps[:, range(count), range(count)] = effects.cumsum(axis=1)
    yield _batch([hidden[0]], effects[-1:])
    yield from _links(noisy, causes, hidden, [], steps)
    yield _batch([*child, hidden[-1]], np.eye(count)[np.newaxis, noisy.levels])


def _running_flag(
    noisy: NoisyMax, causes: Indices, child: list[int], hidden: Indices
) -> Iterator[Batch]:
    """Each hidden variable says whether the child's level has been reached. None may pass it."""
    below, at = noisy.chances()
    steps = np.stack([below, at, np.zeros_like(at), below + at], axis=-1)
    yield _batch([*child, hidden[0]], steps[-1:, :, :2])
    yield from _links(noisy, causes, hidden, child, steps)
    yield _batch([hidden[-1]], np.array([[0.0, 1.0]]))


def decompose(product: Product, *, by_flags: bool) -> Chains:
    """Running maxima give smaller cliques if levels are few. `marginal_map.py` needs flags."""
    tables = product.tables
    if tables.offsets.min(initial=0) >= 0:
        return Chains(product, [])
    sizes = tables.sizes.tolist()
    batches = list[Batch]()
    chains = []
    for factor, noisy in product.noisy.items():
        scope = tables.scopes.items[slice(*tables.scopes.start[factor : factor + 2])]
        causes = scope[: len(noisy.cause_sizes)]
        child = scope[len(noisy.cause_sizes) :].tolist()
        hidden = slice(len(sizes), len(sizes) + len(causes) + 1)
        level_count = noisy.effects.shape[1]
        has_flags = by_flags or level_count > FLAG_ENTRIES
        sizes += [2 if has_flags else level_count] * (len(causes) + 1)
        link = _running_flag if has_flags else _running_maximum
        batches += link(noisy, causes, child, np.arange(hidden.start, hidden.stop, dtype=np.int32))
        chains.append(
            _Chain(hidden, child[0] if child else NONE, noisy.levels == 0, int(has_flags))
        )
    parity, count = _parity_links(tables, len(sizes))
    all_sizes = np.array(sizes + [2] * count, np.int32)
    linked = product.only_tables().times(batches + parity, all_sizes, rescale=False)
    return Chains(linked, chains)
