"""What ties a graph's maps to the world, and which of those ties only choose a frame.

A map's only anchor, on its first pose, says where its own frame is. When maps are composed, such
anchors are *provisional*: each holds until factors join its map to one that is anchored too.
"""

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from factree.core.group import Handle
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys, Variables
from factree.geometry.planar import SE2
from factree.geometry.spaces import Vec
from factree.geometry.spatial import SE3, Sim3
from factree.runtime.arrays import Indices
from factree.symbolic.forest import connected_parts
from factree.symbolic.graph import Lists

if TYPE_CHECKING:
    from factree.core.graph import Graph


def is_pose(family: Variables) -> bool:
    return family.space.manifold in (SE2, SE3, Sim3)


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
                self._is_anchored[own] |= table.held[: table.count].any(axis=1)
        self._priors: list[tuple[Handle, Indices]] = []
        pairs = [np.empty((0, 2), np.int32)]
        for group in graph.groups.values():
            handle = Handle(group, group.live_rows())
            placed = [keys for keys in graph.keys_of(handle) if keys.family in self._first]
            if not placed:
                continue
            first, *others = map(self._numbers, placed)
            pairs += [np.column_stack([first, other]) for other in others]
            if all(np.array_equal(first, other) for other in others):
                self._priors.append((handle, first))
                self._is_anchored[first] = True
                form = group.key.form
                if form.residual.size >= placed[0].family.space.dim and not form.constraint:
                    self._is_determined[first] = True
        items = np.concatenate(pairs).ravel()
        starts = np.arange(0, len(items) + 1, 2, dtype=np.int32)
        self._maps = connected_parts(Lists(starts, items), ends[-1])
        self._anchor_counts = np.bincount(self._maps, self._is_anchored)

    def _numbers(self, keys: Keys) -> Indices:
        rows = self._graph.tables[keys.family.name].find(keys.ids.ravel())
        return rows + np.int32(self._first[keys.family])

    def holds(self, pose: Keys) -> bool:
        return pose in self._graph and bool(self._is_anchored[self._numbers(pose)].all())

    def _first_poses(self) -> list[tuple[Keys, int]]:
        """Of each anchored map of several poses: its lowest pose, with a value if any has one."""
        found = []
        for table in (table for table in self._tables if is_pose(table.family)):
            rows = np.lexsort([table.ids[: table.count], ~table.flags[: table.count] & HAS_VALUE])
            numbers = rows + self._first[table.family]
            maps, firsts, sizes = np.unique(
                self._maps[numbers], return_index=True, return_counts=True
            )
            for first in firsts[(sizes > 1) & (self._anchor_counts[maps] > 0)]:
                found.append((table.family[table.ids[rows[first]]], int(numbers[first])))
        return found

    def places_a_map(self) -> bool:
        """Unlike a file of closures, whose fixed poses have no values."""
        return bool(self._first_poses()) and (
            any(len(numbers) for _, numbers in self._priors)
            or any(
                (table.flags[: table.count] == FIXED | HAS_VALUE).any() for table in self._tables
            )
        )

    def lone(self) -> list[Keys]:
        """The first poses that are the only anchors of their maps."""
        return [
            pose
            for pose, number in self._first_poses()
            if self._is_determined[number] and self._anchor_counts[self._maps[number]] == 1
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
            if priors:
                logging.getLogger("factree").warning(note)
            if priors or table.flags[table.find(pose.ids.ravel())] & HAS_VALUE:
                graph.notes.append(note)
        return kept[::-1]
