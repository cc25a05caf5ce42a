"""Alternates between assigning weights and hypotheses, and fitting the values to them.

Mixtures, switches and the reweighting policies all run this loop. It is expectation-maximisation
where the assignment is the likeliest one, and iteratively reweighted least squares in general.
"""

from collections.abc import Callable

import numpy as np

from factree.core.hypotheses import Assignment

SETTLED = 1e-3
"""A change of a weight that moves no value by a noticeable part of its deviation."""


def _are_alike(one: Assignment, other: Assignment) -> bool:
    if np.any(one.hypotheses != other.hypotheses):
        return False
    return bool(abs(np.subtract(one.weights, other.weights, dtype=float)).max() < SETTLED)


def alternate(
    assign: Callable[[], Assignment],
    fit: Callable[[Assignment, bool], bool],
    *,
    begins_roughly: bool,
    may_settle: Callable[[], bool] = lambda: True,
) -> None:
    """Runs until an exact fit leaves the assignment as it was, or until `fit` returns False.

    `fit` is also told whether a few iterations will do. If `begins_roughly`, they will for as long
    as the assignment changes. `may_settle` is False while a schedule has further steps to take.
    """
    previous = None
    was_rough = True
    while True:
        assignment = assign()
        is_settled = previous is not None and may_settle() and _are_alike(assignment, previous)
        if is_settled and not was_rough:
            return
        was_rough = begins_roughly and not is_settled
        if not fit(assignment, was_rough):
            return
        previous = assignment
