"""The factor R = L' as compressed sparse rows."""

import numpy as np
from numpy.typing import NDArray

from factree.linear.cholesky import Cholesky
from factree.linear.front import row_start, strips
from factree.linear.plan import Plan, front_of
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import kernel
from factree.symbolic.graph import indices


@kernel
def _copy_rows(
    plan: Plan,
    storage: Floats,
    starts: NDArray[np.int64],
    unknowns: Indices,
    entries: Floats,
    sides: Floats,
) -> None:
    for current in range(len(plan.fronts)):
        front = front_of(plan.fronts[current])
        first_row = plan.fronts[current].first_row
        below = strips(front.pivot_count) * LANES
        for pivot in range(front.pivot_count):
            at = starts[front.first_pivot + pivot]
            for row in range(pivot, front.pivot_count):
                value = storage[row_start(front, row, 0) + pivot * LANES]
                unknowns[at] = front.first_pivot + row
                entries[at] = 1 / value if row == pivot and value else value
                at += 1
            for row in range(front.row_count - 1):
                unknowns[at] = plan.row_unknowns[first_row + row]
                entries[at] = storage[row_start(front, below + row, 0) + pivot * LANES]
                at += 1
            sides[front.first_pivot + pivot] = storage[
                row_start(front, below + front.row_count - 1, 0) + pivot * LANES
            ]


def export_rows(factor: Cholesky) -> tuple[NDArray[np.int64], Indices, Floats, Floats]:
    """Where each row starts, the entries' columns and values, and L^-1 g. Whole blocks are kept."""
    plan = factor.symbolic.layout.plan
    count = factor.symbolic.layout.unknown_count
    pivots, firsts, rows = (
        plan.fronts[name].astype(np.int64) for name in ("pivot_count", "first_pivot", "row_count")
    )
    within = np.arange(pivots.sum()) - (pivots.cumsum() - pivots).repeat(pivots)
    starts = np.zeros(count + 1, np.int64)
    starts[firsts.repeat(pivots) + within + 1] = (pivots + rows - 1).repeat(pivots) - within
    starts = starts.cumsum()
    unknowns = indices(int(starts[-1]))
    entries = np.empty(starts[-1])
    sides = np.zeros(count)
    _copy_rows(plan, factor.storage, starts, unknowns, entries, sides)
    return starts, unknowns, entries, sides
