"""The plain factors that a solution believes, by which its fit is judged and drawn."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from factree.core.hypotheses import has_hypotheses, hypotheses_of, switch_priors, with_batches
from factree.core.problem import Batch, Problem
from factree.runtime.arrays import Floats, Mask

_HALF_OFF = 0.5**2  # the share of its information that a switch at one half leaves a factor


def _named_as(batch: Batch, plain: Batch) -> Batch:
    """The plain factors in a batch, under its name and with the lines of its file."""
    columns = replace(plain.columns, line=batch.columns.line, kept=batch.columns.kept)
    return replace(plain, group=batch.group, columns=columns)


def unwrapped(batch: Batch, values: Floats) -> Iterator[tuple[Batch, Mask]]:
    """Each factor's best hypothesis that is not null, and whether it is turned off."""
    hypotheses = hypotheses_of(batch)
    if hypotheses.components[0] is batch:
        yield batch, np.zeros(batch.count, np.bool_)
        return
    costs = hypotheses.costs(values)
    best = np.where(hypotheses.is_null, np.inf, costs).argmin(axis=1)
    is_off = costs.argmin(axis=1) != best
    if hypotheses.has_switches:
        is_off = hypotheses.shares(values)[:, 0] < _HALF_OFF
    for number, component in enumerate(hypotheses.components):
        rows = np.flatnonzero(best == number)
        yield _named_as(batch, component).take(rows), is_off[rows]


def measurements(problem: Problem, values: Floats) -> tuple[Problem, int]:
    """The plain factors that are turned on, and the count of those that are off.

    What a null hypothesis or a switch's prior adds to the cost is no residual, so it is left out.
    """
    if not has_hypotheses(problem):
        return problem, 0
    priors = switch_priors(problem)
    parts = [part for b in problem.batches if b not in priors for part in unwrapped(b, values)]
    turned_on = (plain.take(np.flatnonzero(~is_off)) for plain, is_off in parts)
    return with_batches(problem, turned_on), sum(int(is_off.sum()) for _, is_off in parts)
