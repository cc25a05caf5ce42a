"""Places the boxes of a directed acyclic graph in rows, with arcs pointing down (Sugiyama, 1981).

The report does this itself because Graphviz is a program that pip cannot install.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.structure import Arcs, children_of, parents_first
from factree.runtime.arrays import Floats

_GAP = 18.0
_ROW_GAP = 40.0
_BEND_WIDTH = -8.0
_SWEEPS = 12


class Arrangement(NamedTuple):
    corners: Floats
    """The top left of each box."""
    routes: list[list[tuple[float, float, float]]]
    """For each arc, from its parent on: x, and the y at which it enters and leaves each row."""


def _row_numbers(parents: Arcs, names: Sequence[str]) -> list[int]:
    """Each node goes below its parents, and then as far down as shortens its arcs."""
    order = parents_first(parents, names)
    children = children_of(parents)
    rows = [0] * len(parents)
    for node in order:
        rows[node] = 1 + max((rows[parent] for parent in parents[node]), default=-1)
    for node in reversed(order):
        if len(children[node]) > len(parents[node]):
            rows[node] = min(rows[child] for child in children[node]) - 1
    return rows


def _packed(wishes: Floats, widths: Floats) -> Floats:
    """The centres nearest to those wished for, in the same order, at which no boxes meet."""
    least = (widths + _GAP).cumsum() - widths / 2
    # Isotonic regression by pooling adjacent violators, which SciPy has only from 1.12.
    totals: list[float] = []
    counts: list[int] = []
    for total in wishes - least:
        count = 1
        while totals and totals[-1] / counts[-1] > total / count:
            total += totals.pop()
            count += counts.pop()
        totals.append(total)
        counts.append(count)
    return np.asarray(np.repeat(np.divide(totals, counts), counts) + least)


def arrange(parents: Arcs, names: Sequence[str], sizes: Floats) -> Arrangement:
    """`sizes` has each box's width and height."""
    row_of = _row_numbers(parents, names)
    chains = []
    for child, own in enumerate(parents):
        for parent in own:  # an arc has a bend, which is a node, in each row that it passes
            passed = range(row_of[parent] + 1, row_of[child])
            chains.append([parent, *range(len(row_of), len(row_of) + len(passed)), child])
            row_of += passed
    depth = np.array(row_of)
    count = len(parents)
    widths = np.append(sizes[:, 0], np.full(len(depth) - count, _BEND_WIDTH))
    segments = np.array([pair for chain in chains for pair in itertools.pairwise(chain)], np.intp)
    segments = segments.reshape(-1, 2)
    rows = [np.flatnonzero(depth == row) for row in range(depth.max() + 1)]
    below = [segments[depth[segments[:, 0]] == row] for row in range(len(rows))]
    x = np.zeros(len(depth))

    def settle(row: int, pulls: NDArray[np.intp]) -> None:
        """Move a row's nodes toward the mean of those that `pulls` pairs them with."""
        nodes = rows[row]
        own = nodes.searchsorted(pulls[:, 0])
        weights = np.bincount(own, minlength=len(nodes)) + 1e-3
        wishes = (np.bincount(own, x[pulls[:, 1]], len(nodes)) + 1e-3 * x[nodes]) / weights
        order = np.argsort(wishes, kind="stable")
        x[nodes[order]] = _packed(wishes[order], widths[nodes[order]])

    for sweep in range(_SWEEPS):
        for row in range(len(rows))[:: -1 if sweep % 2 else 1]:
            pulls = [below[row - 1][:, ::-1], below[row]]  # the last row has nothing below it
            settle(row, np.concatenate(pulls) if sweep >= _SWEEPS - 4 else pulls[sweep % 2])

    heights = np.zeros(len(rows))
    np.maximum.at(heights, depth[:count], sizes[:, 1])
    runs = np.array([abs(np.diff(x[own])).max(initial=0) for own in below])
    gaps = np.clip(runs / 12, _ROW_GAP, 40 * _ROW_GAP)  # long arcs need room to slope
    tops = ((heights + gaps).cumsum() - heights - gaps)[depth]
    bottoms = tops + heights[depth]
    routes = [[(x[node], tops[node], bottoms[node]) for node in chain] for chain in chains]
    for chain, route in zip(chains, routes, strict=True):
        route[0] = x[chain[0]], tops[chain[0]] + sizes[chain[0], 1], bottoms[chain[0]]
    return Arrangement(np.column_stack([x[:count] - sizes[:, 0] / 2, tops[:count]]), routes)
