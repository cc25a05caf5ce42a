"""The order of the variables along a trajectory, and the factors that join successive ones.

The order follows the factors that are declared to be odometry, and elsewhere the ids.
"""

import itertools

import numpy as np

from factree.core.hypotheses import plain_batches
from factree.core.problem import Batch, Family, Problem
from factree.runtime.arrays import Indices, Mask

_FAMILY_GAP = 100  # keeps a cluster of loop closures from reaching into the next family


def _declared_steps(batches: list[Batch], family: Family) -> list[Indices]:
    """Arrays of shape (2, factors): the rows of an earlier and of a later variable."""
    return [
        np.stack(pair)
        for batch in batches
        for pair in itertools.pairwise(rows for own, rows in batch.variables if own is family)
    ]


def _along_chains(by_id: Indices, earlier: Indices, later: Indices) -> Indices:
    """Reorder rows so that each chain of steps lies together, from its first variable on."""
    from scipy.sparse import csgraph, csr_array

    count = len(by_id)
    steps = csr_array((np.ones(len(earlier)), (earlier, later)), shape=(count, count))
    _, chains = csgraph.connected_components(steps, directed=False)
    # A chain starts where no step arrives, or at its lowest id if it is a ring.
    candidates = by_id[np.argsort(np.isin(by_id, later), kind="stable")]
    starts = candidates[np.unique(chains[candidates], return_index=True)[1]]
    depths = csgraph.dijkstra(steps, False, starts, unweighted=True, min_only=True)
    return np.lexsort([depths, np.argsort(by_id)[starts][chains]]).astype(np.int32)


def trajectory_ranks(problem: Problem) -> Indices:
    """Each variable's position along its trajectory. Different families are far apart."""
    declared = [b for b in plain_batches(problem.batches) if b.form.residual.kind.is_odometry]
    ranks = np.empty(len(problem.flags), np.int32)
    for index, family in enumerate(problem.families.values()):
        order = family.table.ids[: family.count].argsort(kind="stable").astype(np.int32)
        if steps := _declared_steps(declared, family):
            order = _along_chains(order, *np.hstack(steps))
        first = family.variables.start + _FAMILY_GAP * index
        ranks[family.variables][order] = first + np.arange(family.count)
    return ranks


def steps_of(batch: Batch, ranks: Indices) -> tuple[Mask, Indices]:
    """Which factors are odometry, and for each the rank at which its step begins."""
    by_family: dict[Family, list[Indices]] = {}
    for (family, _), members in zip(batch.variables, batch.members(), strict=True):
        by_family.setdefault(family, []).append(ranks[members])
    repeated = [np.sort(own, axis=0) for own in by_family.values() if len(own) > 1]
    if not repeated:
        return np.zeros(batch.count, np.bool_), np.zeros(batch.count, np.int32)
    is_step = np.all([(np.diff(own, axis=0) == 1).all(axis=0) for own in repeated], axis=0)
    # Counted back from the second variable, so that the branches of a fork are different steps.
    return is_step | batch.form.residual.kind.is_odometry, repeated[0][1] - 1
