"""The fewest hypotheses of relative poses that join what the certain factors leave apart."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import between_factors_of
from factree.core.hypotheses import (
    certain_batches,
    factor_slices,
    parts_of,
    with_batches,
    wrapped_hypotheses,
)
from factree.core.odometry import trajectory_ranks
from factree.core.problem import Batch, Problem
from factree.runtime.arrays import Floats, Indices


def _ranked_hypotheses(problem: Problem) -> Iterator[tuple[Batch, Floats]]:
    """All but null ones, with keys that sort them by factor, and then the likelier first."""
    first = 0
    for hypotheses in wrapped_hypotheses(problem):
        factors = first + np.arange(hypotheses.batch.count)
        first += len(factors)
        keys = factors[:, np.newaxis] + hypotheses.offsets / (1 + hypotheses.offsets)
        for number, component in enumerate(hypotheses.components):
            if len(rows := np.flatnonzero(~hypotheses.is_null[:, number])):
                yield component.take(rows), keys[rows, number]


def kruskal(a: Indices, b: Indices, order: NDArray[np.intp]) -> NDArray[np.intp]:
    """The edges a-b that close no cycle, when they are taken in the given order."""
    parents = list(range(max(a.max(initial=0), b.max(initial=0)) + 1))
    chosen = []

    def root_of(vertex: int) -> int:
        while parents[vertex] != vertex:
            parents[vertex] = parents[parents[vertex]]
            vertex = parents[vertex]
        return vertex

    for edge, left, right in zip(order.tolist(), a[order].tolist(), b[order].tolist(), strict=True):
        if (left := root_of(left)) != (right := root_of(right)):
            parents[right] = left
            chosen.append(edge)
    return np.array(chosen, np.intp)


class SpanningTree:
    """A spanning tree of the components that certain relative poses form.

    Its edges are hypotheses. Those between poses that are close along the trajectory are
    preferred, as they are likely odometry.
    """

    def __init__(self, problem: Problem) -> None:
        hypotheses = list(_ranked_hypotheses(problem))
        self._links = links = between_factors_of(
            with_batches(problem, (batch for batch, _ in hypotheses))
        )
        linked = {link.batch_index for link in links}
        self._problem = problem
        self._others = [batch for k, (batch, _) in enumerate(hypotheses) if k not in linked]
        certain = between_factors_of(with_batches(problem, certain_batches(problem)))
        parts = parts_of(problem, (link.batch for link in certain))
        empty = np.empty(0, np.int32)
        a = np.concatenate([empty, *(link.a for link in links)])
        b = np.concatenate([empty, *(link.b for link in links)])
        keys = np.concatenate([empty, *(hypotheses[link.batch_index][1] for link in links)])
        ranks = trajectory_ranks(problem)
        order = np.lexsort([keys, abs(ranks[a] - ranks[b])])
        self._ends = parts[a], parts[b]
        self._order = order[np.not_equal(*self._ends)[order]]

    def edges(self, avoided: Sequence[int] = ()) -> NDArray[np.intp]:
        """The numbers of the tree's edges. Avoided ones are taken only where there is no other."""
        is_avoided = np.isin(self._order, avoided)
        return kruskal(*self._ends, self._order[np.argsort(is_avoided, kind="stable")])

    def replacements(self, edge: int, count: int) -> list[tuple[int, ...]]:
        """What to avoid to have the edge itself, then up to `count` others in its place."""
        found: list[tuple[int, ...]] = [()]
        for _ in range(count):
            avoided = (*found[-1], edge)
            others = np.setdiff1d(self.edges(avoided), self.edges(found[-1]))
            if len(others) == 0 or others[0] in avoided:
                break
            found.append(avoided)
            edge = int(others[0])
        return found

    def batches(self, avoided: Sequence[int] = ()) -> list[Batch]:
        """The certain factors, and the tree's edges."""
        edges = np.sort(self.edges(avoided))
        candidates = with_batches(self._problem, (link.batch for link in self._links))
        return certain_batches(self._problem) + [
            batch.take(edges[(own.start <= edges) & (edges < own.stop)] - own.start)
            for batch, own in zip(candidates.batches, factor_slices(candidates), strict=True)
        ]

    def trusted(self) -> Problem:
        """Plain factors to derive values from: `batches`, and the hypotheses of other kinds."""
        return with_batches(self._problem, self.batches() + self._others)
