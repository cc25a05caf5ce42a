"""Recognises a problem that is mostly points, as bundle adjustment is."""

import numpy as np

from factree.core.problem import Problem
from factree.runtime.arrays import NONE

_LARGEST_POINT = 4


def has_many_points(problem: Problem) -> bool:
    """Whether most variables are of one small size, and few factors join two of those.

    Then a front and a record for each would cost several times what the Schur solvers take.
    """
    if len(problem.families) < 2:
        return False
    numbers = problem.structure.numbers
    counts = {f: np.count_nonzero(numbers[f.variables] != NONE) for f in problem.families.values()}
    commonest = max(counts, key=lambda family: counts[family])
    size = commonest.space.dim
    least = counts[commonest] / 8
    points = {family for family in counts if family.space.dim == size and counts[family] > least}
    joins = 0
    for batch in problem.batches:
        own = sum(family in points for family, _ in batch.variables)
        joins += batch.count * (own if batch.form.is_wide else max(own - 1, 0))
    count = sum(counts[family] for family in points)
    return bool(
        size <= _LARGEST_POINT and count >= 2 * (sum(counts.values()) - count) and 4 * joins < count
    )
