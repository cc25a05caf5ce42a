"""Covariances between any unknowns, from forward substitutions along paths to the root."""

import threading

import numpy as np
from numpy.typing import NDArray

from factree.linear.cholesky import Cholesky
from factree.linear.front import substitute_forward
from factree.linear.plan import Plan, front_of
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import require_memory
from factree.runtime.kernel import kernel
from factree.symbolic.graph import indices


@kernel
def _climb(plan: Plan, homes: Indices, is_met: NDArray[np.bool_], path: Indices) -> int:
    count = 0
    for index in range(len(homes)):
        front = homes[index]
        while front != NONE and not is_met[front]:
            is_met[front] = True
            path[count] = front
            count = count + 1
            front = plan.fronts[front].parent
    for index in range(count):
        is_met[path[index]] = False
    return count


@kernel
def _solve_on_path(
    plan: Plan,
    storage: Floats,
    path: Indices,
    sides: tuple[Indices, Floats],
    y: Floats,
    work: Floats,
    out: Floats,
) -> None:
    """Each row of `out` becomes L^-1 of a sparse vector, on the path's pivots. `y` is left zero."""
    unknowns, values = sides
    at = 0
    for side in range(len(values) // len(unknowns)):
        for k in range(len(unknowns)):
            y[unknowns[k]] += values[side * len(unknowns) + k]
        for index in range(len(path)):
            entry = plan.fronts[path[index]]
            substitute_forward(
                storage, front_of(entry), plan.row_unknowns, entry.first_row, y, work
            )
            for unknown in range(entry.first_pivot, entry.first_pivot + entry.pivot_count):
                out[at] = y[unknown]
                y[unknown] = 0.0
                at = at + 1


class PathSolver:
    def __init__(self, factor: Cholesky) -> None:
        layout = factor.symbolic.layout
        self._plan = layout.plan
        self._storage = factor.storage
        self._first_pivots = np.ascontiguousarray(layout.plan.fronts["first_pivot"])
        self._is_met = np.zeros(len(self._first_pivots), np.bool_)
        self._path = indices(len(self._first_pivots))
        self._y = np.zeros(layout.unknown_count + 2)
        self._work = np.empty(layout.tallest)
        self._lock = threading.Lock()

    def covariance(self, unknowns: Indices, combinations: Floats) -> Floats:
        """C S C', where S is the block of H^-1 on `unknowns`, and C has a column for each."""
        if len(unknowns) == 0:
            return np.zeros((len(combinations),) * 2)
        homes = (self._first_pivots.searchsorted(unknowns, "right") - 1).astype(np.int32)
        with self._lock:
            path = np.sort(self._path[: _climb(self._plan, homes, self._is_met, self._path)])
            pivot_count = int(self._plan.fronts["pivot_count"][path].sum())
            require_memory(8 * len(combinations) * pivot_count, "This joint covariance")
            solved = np.empty((len(combinations), pivot_count))
            sides = unknowns, np.ascontiguousarray(combinations)
            _solve_on_path(self._plan, self._storage, path, sides, self._y, self._work, solved)
        return solved @ solved.T
