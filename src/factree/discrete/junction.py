"""Junction trees: the cliques of the variables that a query leaves free, and their messages."""

import itertools
import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.discrete.factor_assignment import reassign
from factree.discrete.storage import Tables
from factree.errors import LimitError
from factree.runtime.arrays import NONE, Indices
from factree.runtime.kernel import kernel
from factree.symbolic.graph import Lists, adjacency, indices
from factree.symbolic.min_fill import Ordering, minimum_fill
from factree.symbolic.minimum_degree import minimum_degree
from factree.symbolic.tree import CliqueTree, clique_tree, elimination_tree, one_clique

# In place of an observed state; a pruned variable's factors are left out.
FREE = -1
PRUNED = -2

Purpose: TypeAlias = Literal["marginals", "joint", "choice"]

_BIT = 64  # the fixed-point scale of log2 of a size, since minimum degree takes integer weights
# Below these, a step of planning would take longer than the inference that it could shorten.
_NOT_WORTH_ORDERING = 20_000  # multiplications
_WORTH_REASSIGNING = 50_000  # entries in all cliques
_WORTH_A_SECOND_ORDER = 1e6  # entries in all cliques


class Layout(NamedTuple):
    """A clique's message is a table over its separator, whose last variable varies fastest."""

    cliques: CliqueTree
    sizes: Indices  # by position; 1 for a variable that is not free
    upward: Indices  # the cliques, with children first
    message_start: NDArray[np.int64]
    work_before: NDArray[np.float64]  # the entries of the cliques before each in `upward`
    source: Indices  # by position: the child with the smallest separator that holds it, or NONE


class JunctionTree(NamedTuple):
    layout: Layout
    most_axes: int
    most_operands: int
    most_entries: int
    most_states: int
    most_below: int  # the entries in the messages from one clique's children

    @property
    def bytes_needed(self) -> int:
        """Counts the largest clique too. It is never stored, but its size bounds the time."""
        return 8 * max(self.layout.message_start.item(-1) + self.most_below, self.most_entries)


@kernel
def _keep_free(
    scopes: Lists, sizes: Indices, states: Indices, items: Indices, free_sizes: Indices
) -> float:
    """Returns how many assignments the free variables have."""
    assignments = 1.0
    for variable in range(len(sizes)):
        free_sizes[variable] = sizes[variable] if states[variable] == FREE else 1
        assignments *= free_sizes[variable]
    for factor in range(len(scopes.start) - 1):
        is_pruned = False
        for slot in range(scopes.start[factor], scopes.start[factor + 1]):
            is_pruned |= states[scopes.items[slot]] == PRUNED
        for slot in range(scopes.start[factor], scopes.start[factor + 1]):
            is_left_out = is_pruned or free_sizes[scopes.items[slot]] == 1
            items[slot] = NONE if is_left_out else scopes.items[slot]
    return assignments


def _one_clique(scopes: Lists, count: int) -> CliqueTree:
    starts = scopes.start.tolist()
    items = scopes.items.tolist()
    factors = [
        factor
        for factor, (start, end) in enumerate(itertools.pairwise(starts))
        if items[start:end].count(NONE) < end - start
    ]
    return one_clique(count, np.array(factors, np.int32))


@kernel
def _lay_out(layout: Layout) -> tuple[int, int, int, int, int]:
    cliques, sizes, upward, message_start, work_before, source = layout
    separators = cliques.separators
    most_axes = most_operands = most_entries = most_states = most_below = 1
    message_start[0] = work_before[0] = 0
    for clique in range(len(cliques.parent)):
        entries = 1
        for at in range(separators.start[clique], separators.start[clique + 1]):
            entries *= sizes[separators.items[at]]
        message_start[clique + 1] = message_start[clique] + entries
    for step in range(len(upward)):
        clique = upward[step]
        below = 0
        first = cliques.first_frontal[clique]
        end = cliques.first_frontal[clique + 1]
        entries = message_start[clique + 1] - message_start[clique]
        axes = end - first + separators.start[clique + 1] - separators.start[clique]
        for position in range(first, end):
            entries = entries * sizes[position]
            source[position] = NONE
            most_states = max(most_states, sizes[position])
        work_before[step + 1] = work_before[step] + entries
        operands = cliques.factors.start[clique + 1] - cliques.factors.start[clique] + axes + 2
        child = cliques.first_child[clique]
        while child != NONE:
            length = message_start[child + 1] - message_start[child]
            for at in range(separators.start[child], separators.start[child + 1]):
                position = separators.items[at]
                if first <= position < end:
                    best = source[position]
                    if best == NONE or length < message_start[best + 1] - message_start[best]:
                        source[position] = child
            operands = operands + 2
            below = below + length
            child = cliques.next_sibling[child]
        most_axes = max(most_axes, axes)
        most_operands = max(most_operands, operands)
        most_entries = max(most_entries, entries)
        most_below = max(most_below, below)
    return most_axes, most_operands, most_entries, most_states, most_below


def _in_words(log2_bytes: float) -> str:
    if log2_bytes >= 60:
        return f"about 10^{log2_bytes * math.log10(2):.0f} bytes"
    unit = max(int(log2_bytes // 10), 0)
    name = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")[unit]
    return f"{2 ** (log2_bytes - 10 * unit):.4g} {name}"


def too_large(log2_bytes: float, memory_limit: float) -> LimitError:
    return LimitError(
        f"Exact inference needs {_in_words(log2_bytes)} for its cliques, and the memory limit is "
        f"{_in_words(math.log2(memory_limit))}. For an approximate answer use loopy belief "
        "propagation: model.propagate(...), or --method loopy. Or raise memory_limit "
        "(--memory-limit), or ask about fewer variables."
    )


def _log2_bytes_by_degree(graph: Lists, sizes: Indices, groups: Indices | None) -> float:
    """An estimate by minimum degree, for the error on a graph that minimum fill gave up on."""
    bits = np.maximum(np.rint(_BIT * np.log2(sizes)), 1).astype(np.int32)
    tree = elimination_tree(graph, bits, minimum_degree(graph, bits, groups))
    return float(np.logaddexp2.reduce((tree.size + tree.separator_size) / _BIT)) + 3


def _keep_root(cliques: CliqueTree) -> CliqueTree:
    """Make the last clique eliminate nothing, so that its message is its whole table."""
    first, end = cliques.first_frontal[-2:]
    items = np.concatenate([cliques.separators.items, np.arange(first, end, dtype=np.int32)])
    cliques.first_frontal[-1] = first
    cliques.separators.start[-1] = len(items)
    return cliques._replace(separators=Lists(cliques.separators.start, items))


def _order(graph: Lists, sizes: Indices, groups: Indices | None, named: int) -> Ordering | None:
    """The better of the greedy order and one that eliminates the chains' hidden variables first.

    The latter gives the cliques that the factors would have as full tables. The greedy order can
    be worse than that where many chains run through a few variables.
    """
    greedy = minimum_fill(graph, sizes, groups)
    if named == len(sizes) or (greedy and greedy.entries < _WORTH_A_SECOND_ORDER):
        return greedy
    hidden_first = np.zeros_like(sizes) if groups is None else 2 * groups
    hidden_first[:named] += 1
    found = filter(None, (greedy, minimum_fill(graph, sizes, hidden_first)))
    return min(found, key=lambda ordering: ordering.entries, default=None)


def _triangulate(
    scopes: Lists,
    sizes: Indices,
    named: int,
    last: Indices | None,
    purpose: Purpose,
    memory_limit: float,
) -> CliqueTree:
    count = len(sizes)
    linked = scopes
    groups = None
    keeps_root = purpose == "joint" and last is not None and len(last) > 0
    if last is not None:
        groups = np.zeros(count, np.int32)
        groups[last] = 1
        if keeps_root:
            items = np.concatenate([scopes.items, last])
            linked = Lists(np.append(scopes.start, np.int32(len(items))), items)
    graph = adjacency(linked, count)
    ordering = _order(graph, sizes, groups, named)
    if ordering is None:
        raise too_large(_log2_bytes_by_degree(graph, sizes, groups), memory_limit)
    tree = elimination_tree(graph, sizes, ordering.order)
    if last is not None:
        first_of_last = count - len(last)
        tree.joins_parent[tree.parent >= first_of_last] = False
        tree.joins_parent[first_of_last:-1] = keeps_root
    cliques = clique_tree(scopes, graph, tree)
    return _keep_root(cliques) if keeps_root else cliques


def junction_tree(
    tables: Tables,
    states: Indices,
    named: int,
    last: Indices | None,
    purpose: Purpose,
    memory_limit: float,
) -> JunctionTree:
    """The tree in which the variables `last`, which are free and have several states, come last.

    For a "joint" they are the last clique. For a "choice" each has a clique of its own.
    Variables from `named` on are hidden ones, of chains.
    """
    count = len(tables.sizes)
    scopes = Lists(tables.scopes.start, indices(len(tables.scopes.items)))
    sizes = indices(count)
    assignments = _keep_free(tables.scopes, tables.sizes, states, scopes.items, sizes)
    work = (assignments + count) * (count + len(tables.offsets))
    if last is None and count and work < _NOT_WORTH_ORDERING and 8 * assignments <= memory_limit:
        cliques = _one_clique(scopes, count)
    else:
        cliques = _triangulate(scopes, sizes, named, last, purpose, memory_limit)
        sizes = sizes[cliques.order]
    ends = len(cliques.first_frontal)
    upward = np.arange(ends - 1, dtype=np.int32)
    message_start = np.empty(ends, np.int64)
    layout = Layout(cliques, sizes, upward, message_start, np.empty(ends), indices(count))
    extremes = _lay_out(layout)
    if layout.work_before.item(-1) > _WORTH_REASSIGNING:
        cliques, upward = reassign(cliques, scopes, np.diff(layout.work_before))
        layout = layout._replace(cliques=cliques, upward=upward)
        extremes = _lay_out(layout)
    return JunctionTree(layout, *extremes)
