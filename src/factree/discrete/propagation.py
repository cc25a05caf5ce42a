"""Belief propagation: the order of the updates, and when to stop."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from factree.discrete.domain import Domain
from factree.discrete.ising import Pairs, update_pairs
from factree.discrete.messages import IMPOSSIBLE, TOO_MANY_TRADE_OFFS, Network, update_factors
from factree.discrete.noisy_messages import noisy_factors
from factree.discrete.results import Beliefs, Marginals, Messages
from factree.discrete.storage import Product, Tables, starts_of
from factree.errors import ImpossibleEvidenceError, LimitError
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.forest import grow_forest

Schedule: TypeAlias = Literal["auto", "sequential", "parallel"]

_PLAIN_RANGE = 250  # the most that a variable's messages may lower a logarithm, for ising.py


class Settings(NamedTuple):
    maximize: bool
    schedule: Schedule
    damping: float
    max_iterations: int
    tolerance: float


def _network(product: Product, states: Indices) -> Network:
    """With uniform messages."""
    tables = product.tables
    slot_sizes = tables.sizes[tables.scopes.items]
    state_starts = starts_of(tables.sizes)
    slot_starts = starts_of(slot_sizes)
    widest = int(np.diff(slot_starts[tables.scopes.start]).max(initial=0))
    uniform = (1 / slot_sizes).repeat(slot_sizes)
    return Network(
        tables._replace(values=product.scaled),
        product.logs,
        noisy_factors(product.noisy),
        math.log(product.scaled.min(initial=1, where=product.scaled > 0)),
        states,
        state_starts,
        slot_starts,
        np.log(uniform),
        uniform,
        np.empty(state_starts[-1]),
        np.empty(state_starts[-1], np.int32),
        np.empty(widest),
        np.empty(widest),
        np.empty(widest),
        np.empty(widest, np.int64),
    )


def _update(
    net: Network, factors: Indices, maximize: bool, damping: float = 0.0, sequential: bool = True
) -> float:
    change = update_factors(net, factors, maximize, damping, sequential)
    if change == IMPOSSIBLE:
        raise ImpossibleEvidenceError
    if change == TOO_MANY_TRADE_OFFS:
        raise LimitError(
            "Max-product messages through a noisy-OR or noisy-MAX would have to compare too many "
            "sets of causes that are nearly equally good. Use most_probable, or sum-product."
        )
    return change


def _log_beliefs(net: Network) -> Floats:
    """With each variable's largest at 0."""
    _update(net, np.zeros(0, np.int32), False)
    logs = np.where(net.zeros > 0, -np.inf, net.totals)
    largest = np.maximum.reduceat(logs, net.state_starts[:-1])
    if (largest == -np.inf).any():
        raise ImpossibleEvidenceError
    return np.asarray(logs - largest.repeat(net.tables.sizes))


def _tree_order(tables: Tables, states: Indices, factors: Indices) -> Indices | None:
    """The factors from the leaves to the roots and back; None if the free variables form a loop."""
    count = len(states)
    arities = np.diff(tables.scopes.start)
    is_edge = (states[tables.scopes.items] < 0) & (arities > 1).repeat(arities)
    if (edges := np.count_nonzero(is_edge)) > count + len(factors):
        return None
    owners = np.arange(count, count + len(arities), dtype=np.int32).repeat(arities)
    reached = np.zeros(count + len(arities), np.bool_)
    roots = np.arange(count, dtype=np.int32)
    forest = grow_forest(tables.scopes.items[is_edge], owners[is_edge], reached, roots)
    if np.count_nonzero(forest.parents != NONE) < edges:
        return None
    downward = forest.variables[forest.variables >= count] - np.int32(count)
    return np.concatenate([downward[::-1], downward, factors[~reached[count + factors]]])


def _as_pairs(net: Network, factors: Indices) -> Pairs | None:
    sizes, scopes, offsets, values = net.tables
    first = scopes.start[factors]
    offsets = offsets[factors]
    is_pairwise = (scopes.start[factors + 1] - first == 2).all() and (offsets >= 0).all()
    if not (len(factors) and is_pairwise and (sizes == 2).all()):
        return None
    ends = np.column_stack([scopes.items[first], scopes.items[first + 1]]).ravel()
    least = min(values[offsets + entry].min() for entry in range(4))
    if least == 0 or (np.bincount(ends).max() + 1) * math.log(2 / least) > _PLAIN_RANGE:
        return None
    return Pairs(ends, offsets, values, np.full(4 * len(factors), 0.5), np.exp(_log_beliefs(net)))


def _iterate(changes: Iterator[float], settings: Settings) -> tuple[int, float]:
    iterations = 0
    change = math.inf
    while iterations < settings.max_iterations and change >= settings.tolerance:
        iterations = iterations + 1
        change = next(changes)
    return iterations, change


def _loopy(net: Network, factors: Indices, settings: Settings) -> tuple[int, float]:
    options = settings.maximize, settings.damping, settings.schedule != "parallel"
    pairs = _as_pairs(net, factors)
    if pairs is None:
        return _iterate(iter(lambda: _update(net, factors, *options), None), settings)

    def changes() -> Iterator[float]:
        beliefs = pairs.priors.copy()
        updated = np.empty_like(pairs.priors)
        while True:
            yield update_pairs(pairs, beliefs, updated, *options)
            beliefs, updated = updated, beliefs

    outcome = _iterate(changes(), settings)
    places = (net.slot_starts[net.tables.scopes.start[factors], np.newaxis] + np.arange(4)).ravel()
    net.logs[places] = np.log(pairs.messages)
    return outcome


def propagate(domain: Domain, product: Product, states: Indices, settings: Settings) -> Beliefs:
    net = _network(product, states)
    tables = product.tables
    arities = np.diff(tables.scopes.start)
    if not tables.values[tables.offsets[arities == 0]].all():
        raise ImpossibleEvidenceError
    # What a factor of one variable sends never changes.
    _update(net, np.flatnonzero(arities == 1).astype(np.int32), settings.maximize, sequential=False)
    factors = np.flatnonzero(arities > 1).astype(np.int32)
    sweeps = _tree_order(tables, states, factors) if settings.schedule == "auto" else None
    if sweeps is None:
        iterations, change = _loopy(net, factors, settings)
    else:
        _update(net, sweeps, settings.maximize)
        iterations = 2
        change = 0.0
    weights = np.exp(_log_beliefs(net))
    weights /= np.add.reduceat(weights, net.state_starts[:-1]).repeat(tables.sizes)
    return Beliefs(
        Marginals(domain, net.state_starts, weights),
        converged=change <= settings.tolerance,
        exact=sweeps is not None,
        iterations=iterations,
        change=change,
        messages=Messages(domain, tables.scopes, net.slot_starts, net.logs, states),
    )
