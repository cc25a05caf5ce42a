"""Tells a pivot that is small because a measurement is weak from one that nothing measures.

No threshold can, since an hour of inertial navigation leaves a true pivot at 1e-25 of its diagonal
entry. But new factors never take a measurement away. So while each new variable is determined
given the old ones, the count of free directions cannot grow, and every pivot is believed.
"""

from collections import Counter

import numpy as np

from factree.core.problem import Problem
from factree.incremental import layout, rank, snapshot
from factree.incremental.store import AT, Store
from factree.runtime.arrays import NONE

_MOST_DENSE_UNKNOWNS = 60


def are_determined_by_new_factors(store: Store, factors: list[int]) -> bool:
    """The variables whose rank the last pass tested, given all others. False if it cannot tell.

    Each is determined alone, or waits. The few poses, velocities and so on are tested together;
    the many points need only have no factor between them.
    """
    tree, work = store.views()
    tested = work.rank_tested[: store.counters[AT.rank_tested]]
    tested = tested[store.variables["clique"][tested] != NONE]
    numbers = store.variables["family"][tested].tolist()
    families = list(store.families.values())
    joint = set()
    unknowns = 0
    for number, count in reversed(Counter(numbers).most_common()):
        unknowns += count * families[number].space.dim
        if unknowns <= _MOST_DENSE_UNKNOWNS:
            joint.add(number)
    is_joint = np.array([number in joint for number in numbers], np.bool_)
    apart = set(tested[~is_joint].tolist())
    usable = factors
    if apart:
        groups = list(store.groups.values())
        counts = [
            len(apart.intersection(groups[number].members[row].tolist()))
            for _, number, row, _ in store.factors_at(factors).values()
        ]
        if max(counts, default=0) > 1:
            return False
        usable = [slot for slot, count in zip(factors, counts, strict=True) if count == 0]
    return rank.count_unmeasured(tree, work, tested[is_joint], np.array(usable, np.int32)) == 0


def count_free_directions(store: Store, *, may_refuse: bool) -> int:
    """Of the whole graph, beyond those of variables that wait alone. It is slow.

    Raises if a part has no anchor at all, which is more likely a mistake than a wait.
    """
    from factree.marginals.diagnosis import diagnose, refusal

    problem = Problem.of(snapshot.graph_as_linearized(store))
    findings = [f for f in diagnose(problem, problem.values, 1) if f.cause != "bad scaling"]
    if may_refuse and (adrift := [f for f in findings if f.is_adrift]):
        raise refusal(adrift)
    held = 0
    for family in store.families.values():
        slots = [s for s in family.slots.values() if store.variables["clique"][s] != NONE]
        holds = snapshot.block_columns(store, slots, family.holds, family.space.dim)
        held += int(np.count_nonzero(holds == layout.UNMEASURED))
    return max(sum(finding.count for finding in findings) - held, 0)
