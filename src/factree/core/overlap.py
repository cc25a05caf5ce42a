"""The variables that two graphs share, and whether they can really be the same ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from factree.core.anchors import is_pose
from factree.core.bounds import Bounds, changed_bounds
from factree.core.relative_pose import measurement_slot
from factree.core.table import FIXED, HAS_VALUE, VariableTable
from factree.core.variables import Keys
from factree.errors import InvalidValueError
from factree.runtime.arrays import NONE, Indices, Mask

if TYPE_CHECKING:
    from factree.core.graph import Graph


def fixed_components(table: VariableTable, rows: Any) -> Mask:
    """Which components of some variables are fixed."""
    whole = np.repeat(table.flags[rows, np.newaxis] & FIXED != 0, table.family.space.dim, axis=1)
    return whole if table.held is None else whole | table.held[rows]


def common_bounds(table: VariableTable, rows: Indices, source: VariableTable, own: Any) -> Bounds:
    """Those of both. An error names a variable for which they leave no room."""
    assert source.bounds is not None
    ours = table.bounds or Bounds.none(*table.values.shape)
    lower = np.maximum(ours.lower[rows], source.bounds.lower[own])
    upper = np.minimum(ours.upper[rows], source.bounds.upper[own])
    return changed_bounds(Keys(table.family, table.ids[rows]), Bounds(lower, upper), lower, upper)


class Overlap:
    """The variables that two tables share, by their rows in each."""

    def __init__(self, ours: VariableTable, theirs: VariableTable) -> None:
        self.ours = ours
        self.theirs = theirs
        rows = ours.find(theirs.ids[: theirs.count])
        self.their_rows = np.flatnonzero(rows != NONE)
        self.our_rows = rows[self.their_rows]
        self.keys = Keys(ours.family, ours.ids[self.our_rows])
        has_values = ours.flags[self.our_rows] & theirs.flags[self.their_rows] & HAS_VALUE != 0
        are_equal = np.isclose(
            ours.values[self.our_rows], theirs.values[self.their_rows], rtol=1e-12, atol=0
        ).all(axis=1)
        self.agree = has_values & are_equal
        self.differ = has_values & ~are_equal

    def check(self) -> None:
        pinned = fixed_components(self.ours, self.our_rows).any(axis=1)
        pinned &= fixed_components(self.theirs, self.their_rows).any(axis=1)
        if (pinned & self.differ).any():
            raise InvalidValueError(
                f"{self.keys[pinned & self.differ]} is fixed in both graphs, at different values. "
                "Free it in one, or if they mean different variables, pass offset=."
            )
        if self.ours.bounds and self.theirs.bounds:
            common_bounds(self.ours, self.our_rows, self.theirs, self.their_rows)


def overlaps_of(graph: "Graph", other: "Graph") -> list[Overlap]:
    return [
        Overlap(graph.tables[name], table)
        for name, table in other.tables.items()
        if graph.variables.get(name) is table.family
    ]


def _steps(graph: "Graph", poses: Keys) -> Iterator[tuple[int, bytes]]:
    """The id and the measurement of each relative pose that leads to one from the id before."""
    for handle in graph.factors:
        form, families, _ = handle.group.key
        slot = measurement_slot(form.residual)
        if slot is not None and poses.family in families:
            a, b = graph.keys_of(handle)
            is_step = (b.ids - a.ids == 1) & np.isin(b.ids, poses.ids)
            column = handle.group.arrays().arguments[slot]
            numbers = np.broadcast_to(column, (handle.group.count, column.shape[1]))
            measured = map(np.ndarray.tobytes, numbers[handle.rows[is_step]])
            yield from zip(b.ids[is_step].tolist(), measured, strict=True)


def colliding_pose(graph: "Graph", other: "Graph") -> Keys | None:
    """One through which each has a path of its own, as when two robots both count from zero.

    Graphs may repeat each other's odometry, or give a second odometer for the same values.
    """
    for overlap in overlaps_of(graph, other):
        poses = overlap.keys
        if not (len(poses) and is_pose(poses.family)):
            continue
        known = set(_steps(graph, poses))
        rivals = {label for label, _ in set(_steps(other, poses)) - known}
        rivals &= {label for label, _ in known}
        rivals -= set(poses[overlap.agree].labels())
        differing = rivals & set(poses[overlap.differ].labels())
        if differing or 2 * len(rivals) > min(overlap.ours.count, overlap.theirs.count):
            return poses.family[min(differing or rivals)]
    return None
