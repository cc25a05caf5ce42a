"""Exact answers about a product of tables, by passes over its junction tree."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.discrete.contraction import workspace
from factree.discrete.junction import JunctionTree, too_large
from factree.discrete.storage import Product
from factree.discrete.sweeps import Sweep, choose_states, run_cliques
from factree.errors import ImpossibleEvidenceError
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.graph import indices

_ENTRIES_PER_CALL = 1 << 26  # Ctrl-C is seen only between kernels
_ENTRIES_FOR_A_THREAD = 1 << 22
DRAWS_PER_CALL = 1 << 21
_NO_TARGETS = np.zeros(0, np.int64)


class Elimination:
    """One query's messages, collected to the roots. `log_total` is the sum or maximum found."""

    def __init__(
        self,
        product: Product,
        states: Indices,
        tree: JunctionTree,
        memory_limit: float,
        marginal_entries: int,
        maximized: NDArray[np.bool_],
    ) -> None:
        layout = tree.layout
        sizes = product.tables.sizes
        if tree.bytes_needed > memory_limit:
            raise too_large(math.log2(tree.bytes_needed), memory_limit)
        self._marginals_at = layout.message_start.item(-1) + tree.most_below
        work = workspace(tree.most_axes, tree.most_operands, tree.most_entries, tree.most_states)
        store = np.empty(self._marginals_at + marginal_entries)
        storage = work, indices(len(sizes)), store, np.empty(len(layout.cliques.parent))
        self._ranges = _ranges(layout.work_before)
        for in_logs in (False, True):
            tables = product.tables._replace(values=product.logs if in_logs else product.scaled)
            self._sweep = Sweep(tables, states, layout, *storage, in_logs)
            self.log_total: float = 0.0 if in_logs else product.log_scale
            for begin, end in self._ranges:
                self.log_total += self._run(begin, end, True, maximized, _NO_TARGETS)
                if self.log_total == -math.inf:
                    raise ImpossibleEvidenceError
                if math.isnan(self.log_total):
                    break
            else:
                return

    def _run(self, begin: int, end: int, *task: Any) -> float:
        """One clique can take minutes, so a large one runs on a thread while this sees Ctrl-C."""
        sweep = self._sweep
        work_before = self._sweep.layout.work_before
        if work_before.item(end) - work_before.item(begin) < _ENTRIES_FOR_A_THREAD:
            return run_cliques(sweep, begin, end, *task)
        from concurrent.futures import ThreadPoolExecutor

        run_cliques(sweep, 0, 0, True, *task[1:])  # compiling must be open to Ctrl-C too
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(run_cliques, sweep, begin, end, *task).result()
            except BaseException:
                sweep.work.stop[0] = 1
                raise

    def _plain(self, weights: Floats) -> Floats:
        return np.exp(weights) if self._sweep.in_logs else weights

    def marginals(self, starts: NDArray[np.int64], wanted: list[int] | None) -> Floats:
        """Variable v's probabilities from `starts[v]` on. Those not wanted are left undefined."""
        sweep = self._sweep
        targets = starts[:-1] + self._marginals_at
        if wanted is not None or len(targets) < len(sweep.states):
            some = np.arange(len(targets)) if wanted is None else wanted
            targets = np.full(len(sweep.states), NONE, np.int64)
            targets[some] = starts[some] + self._marginals_at
            sweep.store[self._marginals_at :] = 0
        needed = np.zeros(len(sweep.scales), np.bool_)
        for begin, end in reversed(self._ranges):
            self._run(begin, end, False, needed, targets)
        weights = self._plain(sweep.store[self._marginals_at :])
        # They sum to 1 already but for rounding, which would keep a certain state from being 1.
        totals = np.maximum(np.add.reduceat(weights, starts[:-1]), 0.5)
        return np.asarray(weights / totals.repeat(sweep.tables.sizes[: len(totals)]))

    def joint(self, variables: list[int]) -> Floats:
        """The normalised table that a "joint" tree keeps, with its axes in the order given."""
        if not variables:
            return np.ones(())
        layout = self._sweep.layout
        table = self._plain(self._sweep.store[layout.message_start[-2] : layout.message_start[-1]])
        table = table / table.sum()
        positions = layout.cliques.position[variables]
        ranks = positions.argsort().argsort()
        return np.transpose(table.reshape(layout.sizes[np.sort(positions)]), ranks)

    def choose(self, chosen: NDArray[np.bool_], uniforms: Floats) -> Indices:
        """In a "choice" tree, a state for each uniform: a draw, or the best if it is negative."""
        choices = np.maximum(self._sweep.states, 0)[:, np.newaxis].repeat(uniforms.shape[1], 1)
        step = max(DRAWS_PER_CALL // max(len(choices), 1), 1)
        for first in range(0, uniforms.shape[1] if choices.size else 0, step):
            draws = slice(first, first + step)
            found = choices[:, draws].copy()
            choose_states(self._sweep, chosen, uniforms[:, draws].copy(), found)
            choices[:, draws] = found
        return choices


def _ranges(work_before: Floats) -> list[tuple[int, int]]:
    count = len(work_before) - 1
    if work_before[-1] < _ENTRIES_PER_CALL:
        return [(0, count)]
    cuts = (np.flatnonzero(np.diff(work_before[:-1] // _ENTRIES_PER_CALL)) + 1).tolist()
    return list(itertools.pairwise([0, *cuts, count]))
