"""The fewest doubtful relative poses that join what the sure ones leave apart."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from factree.core.between_factors import links_of
from factree.core.hypotheses import parts_of, sure_batches, with_batches
from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch, Problem
from factree.core.switch import without_switches
from factree.runtime.arrays import Floats, Indices


def _hypotheses(problem: Problem) -> Iterator[tuple[Batch, Floats]]:
    """The plain factors in doubt, less null hypotheses, with keys that sort them: by their own
    factor, and within it by how unlikely they are."""
    first = 0
    for batch in problem.batches:
        places = first + np.arange(batch.count)
        first = first + batch.count
        if is_mixture(batch):
            mixtures = Mixtures(batch)
            keys = places[:, np.newaxis] + mixtures.offsets / (1 + mixtures.offsets)
            for k, component in enumerate(mixtures.components):
                if len(rows := np.flatnonzero(~mixtures.is_null[:, k])):
                    yield component.take(rows), keys[rows, k]
        elif plain := without_switches(batch):
            yield plain, places.astype(np.float64)


def _spanning(a: Indices, b: Indices, order: NDArray[np.intp]) -> NDArray[np.intp]:
    """Kruskal's choice of the edges a-b, taken in the given order."""
    leaders = list(range(max(a.max(initial=0), b.max(initial=0)) + 1))
    chosen = []

    def leader_of(part: int) -> int:
        while leaders[part] != part:
            leaders[part] = leaders[leaders[part]]
            part = leaders[part]
        return part

    for edge, left, right in zip(order.tolist(), a[order].tolist(), b[order].tolist(), strict=True):
        if (left := leader_of(left)) != (right := leader_of(right)):
            leaders[right] = left
            chosen.append(edge)
    return np.array(chosen, np.intp)


class Backbone:
    """Steps between close ids are trusted most, since they are odometry."""

    def __init__(self, problem: Problem) -> None:
        hypotheses = list(_hypotheses(problem))
        self._links = links = links_of(with_batches(problem, (batch for batch, _ in hypotheses)))
        linked = {link.run for link in links}
        self._problem = problem
        self._others = [batch for run, (batch, _) in enumerate(hypotheses) if run not in linked]
        sure = links_of(with_batches(problem, sure_batches(problem)))
        parts = parts_of(problem, (link.batch for link in sure))
        empty = np.empty(0, np.int32)
        a = np.concatenate([empty, *(link.a for link in links)])
        b = np.concatenate([empty, *(link.b for link in links)])
        keys = np.concatenate([empty, *(hypotheses[link.run][1] for link in links)])
        ids = np.concatenate([f.table.ids[: f.count] for f in problem.families.values()])
        order = np.lexsort([keys, np.maximum(ids[a], ids[b]) - np.minimum(ids[a], ids[b])])
        self._ends = parts[a], parts[b]
        self._order = order[np.not_equal(*self._ends)[order]]

    def chosen(self, shunned: Sequence[int] = ()) -> NDArray[np.intp]:
        """The numbers of the bridges. Shunned ones are taken only where there is no other."""
        is_shunned = np.isin(self._order, shunned)
        return _spanning(*self._ends, self._order[np.argsort(is_shunned, kind="stable")])

    def replacements(self, bridge: int, count: int) -> list[tuple[int, ...]]:
        """What to shun to have the bridge itself, then up to `count` others in its place."""
        found: list[tuple[int, ...]] = [()]
        for _ in range(count):
            shunned = (*found[-1], bridge)
            others = np.setdiff1d(self.chosen(shunned), self.chosen(found[-1]))
            if len(others) == 0 or others[0] in shunned:
                break
            found.append(shunned)
            bridge = int(others[0])
        return found

    def bridges(self, shunned: Sequence[int] = ()) -> list[Batch]:
        chosen = np.sort(self.chosen(shunned))
        first = 0
        found = []
        for link in self._links:
            own = chosen[(chosen >= first) & (chosen < first + link.batch.count)]
            found.append(link.batch.take(own - first))
            first += link.batch.count
        return found

    def trusted(self) -> Problem:
        """Plain factors to derive values from: the sure, the bridges, and those of other kinds."""
        batches = [*sure_batches(self._problem), *self.bridges(), *self._others]
        return with_batches(self._problem, batches)
