"""Which variables follow each other by id, as the poses of a trajectory do."""

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Problem
from factree.runtime.arrays import Indices

_FAMILY_GAP = 100  # more than the reach of a cluster of loop closures


def ranks_by_id(problem: Problem) -> Indices:
    """A numbering of the variables in which each family goes by id, far from the other families."""
    ranks = np.empty(len(problem.flags), np.int32)
    for index, family in enumerate(problem.families.values()):
        own = ranks[family.variables]
        own[family.table.ids[: family.count].argsort(kind="stable")] = np.arange(family.count)
        own += family.variables.start + _FAMILY_GAP * index
    return ranks


def steps_of(batch: Batch, ranks: Indices) -> tuple[NDArray[np.bool_], Indices]:
    """Which factors join successive variables of a family, and the rank of the first of those."""
    by_family: dict[object, list[Indices]] = {}
    for (family, _), members in zip(batch.variables, batch.members(), strict=True):
        by_family.setdefault(family, []).append(ranks[members])
    repeated = [np.sort(own, axis=0) for own in by_family.values() if len(own) > 1]
    if not repeated:
        return np.zeros(batch.count, np.bool_), np.zeros(batch.count, np.int32)
    is_step = np.all([(np.diff(own, axis=0) == 1).all(axis=0) for own in repeated], axis=0)
    return is_step, repeated[0][0]
