"""Recognises a problem that is mostly points, as bundle adjustment is."""

import numpy as np

from factree.core.problem import Family, Problem
from factree.runtime.arrays import NONE

LARGEST_POINT = 4


def _moving_counts(problem: Problem) -> dict[Family, int]:
    """For each family, its variables that have unknowns."""
    numbers = problem.structure.numbers
    return {
        f: int(np.count_nonzero(numbers[f.variables] != NONE)) for f in problem.families.values()
    }


def point_families(problem: Problem) -> list[Family]:
    """The commonest family and those like it, with that one first, if they are points.

    They are if they hold most of the variables, are small, and few factors join two of them.
    """
    counts = _moving_counts(problem)
    families = sorted(counts, key=lambda family: -counts[family])
    if not families or (size := families[0].space.dim) > LARGEST_POINT:
        return []
    least = counts[families[0]] / 8
    points = [family for family in families if family.space.dim == size and counts[family] > least]
    joins = 0
    for batch in problem.batches:
        own = sum(family in points for family, _ in batch.variables)
        joins += batch.count * (own if batch.form.is_wide else max(own - 1, 0))
    count = sum(counts[family] for family in points)
    return points if count >= 2 * (sum(counts.values()) - count) and 4 * joins < count else []


def has_many_points(problem: Problem) -> bool:
    """Then a front for each would cost several times what the Schur solvers take."""
    return len(problem.families) > 1 and bool(point_families(problem))
