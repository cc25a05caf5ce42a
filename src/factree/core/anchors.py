"""What ties a graph's maps to the world, and which of those ties only choose a frame.

If a map's only anchor is a fixed pose or a prior at the origin, it is taken for a choice of gauge.
When maps are composed, such anchors are *provisional*: each holds until factors join its map to one
that is anchored too. A prior anywhere else is a measurement, and stays.
"""

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from factree.autodiff.expr import walk
from factree.core.group import Handle
from factree.core.residual import Residual
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys, Variables
from factree.geometry.planar import SE2
from factree.geometry.spaces import Vec
from factree.geometry.spatial import SE3, Sim3
from factree.runtime.arrays import Indices, Mask
from factree.symbolic.forest import connected_parts
from factree.symbolic.graph import Lists

if TYPE_CHECKING:
    from factree.core.graph import Graph


_POSES = SE2, SE3, Sim3
_HORIZONTAL = slice(2)  # of the stored numbers and of the tangent, for every pose and point


def is_pose(family: Variables) -> bool:
    return family.space.manifold in _POSES


def warn(graph: "Graph", note: str) -> None:
    """For a guess about frames or ids, on which the result depends."""
    if note not in graph.notes:
        logging.getLogger("factree").warning(note)
        graph.notes.append(note)


def _places(residual: Residual) -> bool:
    """Unlike gravity, a compass or a height, which leave a map free to move."""
    if residual.calls_python or not residual.has_function:
        return True
    read = {node.index for node in walk(residual.terms)}
    return any(
        node.index in read
        for slot in residual.variable_slots
        for node in residual.inputs[slot][_HORIZONTAL]
    )


def _is_origin(pose: SE2 | SE3 | Sim3) -> bool:
    return bool(np.allclose(pose.translation, 0))


def _states_origin(prior: Handle) -> bool:
    if not prior.group.key.form.residual.has_function:
        return False
    poses = [value for value in prior.measurements.values() if isinstance(value, _POSES)]
    return bool(poses) and all(map(_is_origin, poses))


class Anchors:
    """Its arrays have an entry for each pose and point, family after family."""

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph
        self._tables = [
            table
            for table in graph.tables.values()
            if is_pose(table.family) or table.family.space in (Vec(2), Vec(3))
        ]
        ends = list(itertools.accumulate((table.count for table in self._tables), initial=0))
        self._first = {t.family: first for t, first in zip(self._tables, ends, strict=False)}
        self._is_anchored = np.zeros(ends[-1], np.bool_)
        self._is_determined = np.zeros(ends[-1], np.bool_)  # by its anchor alone
        for table, own in zip(self._tables, map(slice, ends, ends[1:]), strict=True):
            is_fixed = table.flags[: table.count] & FIXED != 0
            self._is_anchored[own] = self._is_determined[own] = is_fixed
            if table.held is not None:
                self._is_anchored[own] |= table.held[: table.count, _HORIZONTAL].any(axis=1)
        self._priors: list[tuple[Handle, Indices]] = []
        pairs = [np.empty((0, 2), np.int32)]
        for group in graph.groups.values():
            handle = Handle(group, group.live_rows())
            placed = [keys for keys in graph.keys_of(handle) if keys.family in self._first]
            if not placed:
                continue
            first, *others = map(self._numbers, placed)
            pairs += [np.column_stack([first, other]) for other in others]
            form = group.key.form
            is_unary = all(np.array_equal(first, other) for other in others)
            if is_unary and form.residual.derived(_places):
                self._priors.append((handle, first))
                self._is_anchored[first] = True
                if form.residual.size >= placed[0].family.space.dim and not form.constraint:
                    self._is_determined[first] = True
        items = np.concatenate(pairs).ravel()
        starts = np.arange(0, len(items) + 1, 2, dtype=np.int32)
        self._maps = connected_parts(Lists(starts, items), ends[-1])
        self._anchor_counts = np.bincount(self._maps, self._is_anchored)
        self._is_pose = np.repeat([is_pose(t.family) for t in self._tables], np.diff(ends)) > 0

    def _numbers(self, keys: Keys) -> Indices:
        rows = self._graph.tables[keys.family.name].find(keys.ids.ravel())
        return rows + np.int32(self._first[keys.family])

    def holds(self, pose: Keys) -> bool:
        return pose in self._graph and bool(self._is_anchored[self._numbers(pose)].all())

    def _pose_counts(self, chosen: Mask) -> Indices:
        """For each pose and point, the number of chosen poses in its map."""
        return np.bincount(self._maps, chosen & self._is_pose).astype(np.int32)[self._maps]

    def _in_anchored_maps(self) -> Mask:
        """Of several poses."""
        return (self._pose_counts(self._is_pose) > 1) & (self._anchor_counts[self._maps] > 0)

    def places_a_map(self) -> bool:
        """Unlike a file of closures, whose fixed poses have no values."""
        return bool(self._in_anchored_maps().any()) and (
            any(len(numbers) for _, numbers in self._priors)
            or any(
                (table.flags[: table.count] == FIXED | HAS_VALUE).any() for table in self._tables
            )
        )

    def has_anchors_besides(self, poses: set[Keys]) -> bool:
        return bool(self._is_anchored.sum() > sum(map(self.holds, poses)))

    def sole_poses(self) -> list[Keys]:
        """Those that are their maps' only anchored poses, in full, but not declared true. By id."""
        is_sole = self._is_determined & self._is_pose & self._in_anchored_maps()
        is_sole &= self._pose_counts(self._is_anchored) == 1
        found = []
        for table in self._tables:
            rows = np.flatnonzero(is_sole[self._first[table.family] :][: table.count])
            found += [table.family[label] for label in np.sort(table.ids[rows])]
        declared = set(self._graph.declared_anchors)
        return [pose for pose in found if pose not in declared]

    def gauges(self, trusts_priors: bool) -> list[Keys]:
        """The anchors that are taken only to choose the frames of their maps."""
        return [
            pose
            for pose in self.sole_poses()
            if self._anchor_counts[self._maps[self._numbers(pose)]] == 1
            and (not trusts_priors or all(map(_states_origin, self.priors_on(pose))))
        ]

    def priors_on(self, pose: Keys) -> list[Handle]:
        number = self._numbers(pose)
        return [own for handle, numbers in self._priors if len(own := handle[numbers == number])]

    def release_needless(self, provisional: Sequence[Keys]) -> list[Keys]:
        """Returns those that still hold. Where a map has only such anchors, the first does."""
        graph = self._graph
        kept = []
        for pose in reversed([pose for pose in provisional if self.holds(pose)]):
            own = self._maps[self._numbers(pose)]
            if self._anchor_counts[own] == 1:
                kept.append(pose)
                continue
            self._anchor_counts[own] -= 1
            table = graph.tables[pose.family.name]
            table.hold(table.find(pose.ids.ravel()), None, False)
            for handle in (priors := self.priors_on(pose)):
                graph.remove(handle)
            note = (
                f"{'Removed the prior on' if priors else 'Freed'} {pose}: it only chose the frame "
                "of a map that is now joined to another. To keep it, pass same_frame=True "
                "(--same-frame)."
            )
            has_value = table.flags[table.find(pose.ids.ravel())] & HAS_VALUE
            if priors or (has_value and not _is_origin(graph[pose])):
                warn(graph, note)
            elif has_value:
                graph.notes.append(note)
        return kept[::-1]
