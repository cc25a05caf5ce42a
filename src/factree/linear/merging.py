"""Merges small cliques where one larger front is quicker than two.

Sizes and cycles are those of the widest vectors, so that every processor gets the same cliques.
"""

import numpy as np

from factree.runtime.arrays import NONE, Indices
from factree.runtime.host import MOST_LANES
from factree.runtime.kernel import inline, kernel
from factree.symbolic.tree import EliminationTree

_FRONT_OVERHEAD = 400
_PIVOT_LATENCY = 40
_PER_PANEL_ENTRY = 2  # it is written to fresh memory, and read again by each substitution
_LEAST_FRUGAL = 1 << 18  # variables: from here on it saves a sixth of the factor, and costs no time


@inline
def _strips(rows: int) -> int:
    return (rows + MOST_LANES - 1) // MOST_LANES


@inline
def _panel_size(pivot_count: int, row_count: int) -> int:
    full = pivot_count // MOST_LANES
    others = _strips(pivot_count) + _strips(row_count) - full
    return MOST_LANES * (((full * (full + 1)) >> 1) * MOST_LANES + others * pivot_count)


@inline
def front_work(pivot_count: int, row_count: int) -> int:
    """Roughly the cycles that a front takes, from assembly to back-substitution."""
    pivot_strips = _strips(pivot_count)
    row_strips = _strips(row_count)
    update_tiles = (row_strips * (row_strips + 1)) >> 1
    panel_tiles = pivot_strips * row_strips + ((pivot_strips * (pivot_strips + 1)) >> 1)
    products = pivot_count * (update_tiles + (panel_tiles >> 1))
    arithmetic = MOST_LANES * (products + 8 * update_tiles) + _PIVOT_LATENCY * pivot_count
    return _FRONT_OVERHEAD + arithmetic + _PER_PANEL_ENTRY * _panel_size(pivot_count, row_count)


@kernel
def merge_in_place(
    tree: EliminationTree, least_rows: int, is_frugal: bool, top: Indices, pivots: Indices
) -> None:
    """Cliques whose separator is under `least_rows` are left alone. `pivots` starts at zero.

    If it `is_frugal`, no merge makes the factor larger.
    """
    for k in range(len(top) - 1, -1, -1):
        top[k] = top[tree.parent[k]] if tree.joins_parent[k] else k
        pivots[top[k]] += tree.size[k]
    for k in range(len(top)):
        if top[k] == k and tree.parent[k] != NONE and tree.separator_size[k] >= least_rows:
            above = top[tree.parent[k]]
            rows = tree.separator_size[k] + 1
            rows_above = tree.separator_size[above] + 1
            room = _panel_size(pivots[k], rows) + _panel_size(pivots[above], rows_above)
            if is_frugal and _panel_size(pivots[k] + pivots[above], rows_above) > room:
                continue
            apart = front_work(pivots[k], rows) + front_work(pivots[above], rows_above)
            if front_work(pivots[k] + pivots[above], rows_above) < apart:
                tree.joins_parent[k] = True
                pivots[above] += pivots[k]


def merge_cliques(tree: EliminationTree) -> EliminationTree:
    """`tree` with more variables joined to their parents' cliques."""
    merged = tree._replace(joins_parent=tree.joins_parent.copy())
    top, pivots = np.zeros((2, len(tree.order)), np.int32)
    merge_in_place(merged, 0, len(top) >= _LEAST_FRUGAL, top, pivots)
    return merged
