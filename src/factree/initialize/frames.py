"""Brings maps whose frames are unrelated into one, by the closures between them.

Each such closure proposes a motion of one map onto the other. Its support is how nearly that motion
meets the other closures between the two. A spanning tree of the best supported places the maps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import BetweenFactors, between_factors_of
from factree.core.hypotheses import factor_slices, parts_of
from factree.core.odometry import steps_of, trajectory_ranks
from factree.core.problem import Batch, Problem
from factree.core.spanning_tree import kruskal
from factree.core.table import HAS_VALUE
from factree.geometry.manifold import LieGroup
from factree.initialize.gauge import evaluate_at
from factree.initialize.guesses import apply_guesses
from factree.runtime.arrays import NONE, Floats, Indices, Mask
from factree.symbolic.forest import grow_forest

Places = NDArray[np.intp]

_MOST_COMPARISONS = 200_000
_FEWEST_NEIGHBOURS = 16


def _agreement(whitened: Floats) -> Floats:
    """From one down to zero. It falls slowly, since each map has drifted by far more than noise."""
    found: Floats = np.nan_to_num(1 / np.sqrt(1 + np.square(whitened).mean(axis=1) / 9))
    return found


class Frames:
    """The maps are what the `rigid` factors join. Arrays are by closure between two maps.

    Only poses of one group are aligned: that of the first such closure.
    """

    def __init__(self, problem: Problem, rigid: list[Batch], values: Floats) -> None:
        self._problem = problem
        self._values = values
        self.maps = maps = parts_of(problem, rigid)
        """The map that each variable is in."""
        is_map = np.bincount(maps)[maps] > 1
        self.is_in_map: Mask = is_map
        self._links: list[BetweenFactors] = []
        factors = [np.empty(0, np.intp)]
        for link in between_factors_of(problem):
            rows = np.flatnonzero((maps[link.a] != maps[link.b]) & is_map[link.a] & is_map[link.b])
            is_group = issubclass(link.space.manifold or object, LieGroup)
            if len(rows) and is_group and link.space == (self._links or [link])[0].space:
                own = link.batch.take(rows)
                self._links.append(link._replace(batch=own, a=link.a[rows], b=link.b[rows]))
                factors.append(rows + factor_slices(problem)[link.batch_index].start)
        self.factors = np.concatenate(factors)
        """Their numbers among all the problem's factors."""
        if self._links:
            self._space = self._links[0].space
            self._compare()

    def _poses(self, variables: Indices) -> Any:
        numbers = self._problem.first_numbers[variables, np.newaxis] + np.arange(self._space.size)
        return self._space.from_rows(self._values[numbers])

    def _compare(self) -> None:
        links = self._links
        self._a = a = np.concatenate([link.a for link in links])
        self._b = b = np.concatenate([link.b for link in links])
        rows = [
            np.broadcast_to(link.batch.columns.arguments[link.slot], (len(link.a), link.space.size))
            for link in links
        ]
        self._motions = self._poses(a) @ self._space.from_rows(np.concatenate(rows))
        self._motions = self._motions @ self._poses(b).inverse()  # of b's map, into a's frame
        ends = np.sort([self.maps[a], self.maps[b]], axis=0)
        self.pairs: Places = np.unique(ends, axis=1, return_inverse=True)[1].ravel()
        """Equal for closures between the same two maps."""
        # Each is compared with its neighbours along the path, between which the drift is least.
        ranks = trajectory_ranks(self._problem)
        along = ranks[np.where(self.maps[a] == ends[0], a, b)]
        order = np.lexsort((along, self.pairs))
        sizes = np.bincount(self.pairs)
        reach = min(max(_MOST_COMPARISONS // len(a), _FEWEST_NEIGHBOURS), sizes.max())
        first = (sizes.cumsum() - sizes)[self.pairs[order]]
        end = first + sizes[self.pairs[order]]
        window = np.maximum(np.minimum(np.arange(len(a)) - reach // 2, end - reach), first)
        places = window[:, np.newaxis] + np.arange(reach)
        own, steps = np.nonzero(places < end[:, np.newaxis])
        proposals = order[own]
        agreements = self._agreements(proposals, order[places[own, steps]])
        # The caller's guess has a vote too, in case its frames are related after all.
        as_given = np.concatenate(
            [_agreement(k.batch.evaluate(self._values, "whitened")) for k in links]
        )
        flags = self._problem.flags
        self.support = np.bincount(proposals, agreements) + as_given * (
            flags[a] & flags[b] & HAS_VALUE
        )

    def _agreements(self, proposals: Places, tested: Places) -> Floats:
        found = np.empty(len(tested))
        first = 0
        for link in self._links:
            own = np.flatnonzero((first <= tested) & (tested < first + len(link.a)))
            rows = tested[own] - first
            motions = self._motions[proposals[own]]
            moves_b = self.maps[link.b[rows]] == self.maps[self._b[proposals[own]]]
            arguments = [
                np.where(moves[:, np.newaxis], (motions @ poses).params, poses.params)
                for moves, poses in (
                    (~moves_b, self._poses(link.a[rows])),
                    (moves_b, self._poses(link.b[rows])),
                )
            ]
            found[own] = _agreement(evaluate_at(link.batch.take(rows), arguments))
            first += len(link.a)
        return found

    def bridges(self, is_anchored: Mask, priorities: NDArray[Any]) -> Places:
        """The closures of a spanning tree. The maps of anchored variables count as one."""
        nodes = np.where(np.isin(self.maps, self.maps[is_anchored]), 0, self.maps + 1)
        return kruskal(nodes[self._a], nodes[self._b], np.lexsort([-self.support, -priorities]))

    def aligned(self, bridges: Places, is_anchored: Mask) -> Floats:
        """The values with each map's poses moved, so that the bridges are met exactly."""
        maps = self.maps
        count = maps.max() + 1
        is_placed = np.isin(np.arange(count), maps[is_anchored])
        roots = np.arange(count, dtype=np.int32)
        forest = grow_forest(maps[self._a[bridges]], maps[self._b[bridges]], is_placed, roots)
        identity = type(self._motions).identity()
        motions = np.tile(identity.params, (count, 1))
        for child, parent, arc, _ in zip(*forest, strict=True):
            if parent != NONE:
                motion = self._motions[bridges[arc >> 1]]
                motion = motion.inverse() if arc & 1 else motion
                motions[child] = (self._space.from_rows(motions[parent]) @ motion).params
        values = self._values.copy()
        for family in self._problem.families.values():
            if family.space == self._space:
                own = maps[family.variables]
                moves = np.isin(own, forest.variables[forest.parents != NONE])
                poses = self._space.from_rows(family.rows_in(values)[moves])
                moved = self._space.from_rows(motions[own[moves]]) @ poses
                family.rows_in(values)[moves] = moved.normalized().params
        return values


def in_one_frame(problem: Problem, values: Floats) -> Floats | None:
    """Each trajectory moved as it is, with its landmarks. None if there is none to move."""
    ranks = trajectory_ranks(problem)
    odometry = [batch.take(np.flatnonzero(steps_of(batch, ranks)[0])) for batch in problem.batches]
    frames = Frames(problem, odometry, values)
    if not len(frames.factors):
        return None
    is_anchored = problem.pinned()
    for batch in problem.batches:
        is_anchored[batch.members()[0]] |= len(batch.variables) == 1
    bridges = frames.bridges(is_anchored, np.zeros(len(frames.factors)))
    if not len(bridges):
        return None
    aligned = frames.aligned(bridges, is_anchored)
    apply_guesses(problem, aligned, problem.pinned() | frames.is_in_map)
    return aligned
