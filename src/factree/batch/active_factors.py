"""Which mixtures and switchable factors hold at some values, as the plain factors in them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from factree.core.hypotheses import has_doubts, with_batches
from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch, Problem
from factree.core.switch import is_switched, without_switches
from factree.runtime.arrays import Floats


def _named_as(batch: Batch, plain: Batch) -> Batch:
    """The plain factors in a batch, under its name and with the lines of its file."""
    columns = [*plain.columns, *batch.columns[len(batch.families) + 2 :]]
    return replace(plain, group=batch.group, columns=columns)


def unwrapped(batch: Batch, values: Floats) -> Iterator[tuple[Batch, NDArray[np.bool_]]]:
    """Each factor's best hypothesis that is not null, and whether it is turned off."""
    if is_mixture(batch):
        mixtures = Mixtures(batch)
        costs = mixtures.misfits(values) + mixtures.offsets
        best = np.where(mixtures.is_null, np.inf, costs).argmin(axis=1)
        for number, component in enumerate(mixtures.components):
            rows = np.flatnonzero(best == number)
            yield _named_as(batch, component).take(rows), costs[rows].argmin(axis=1) != number
    elif plain := without_switches(batch):
        switches, own = batch.variables[-1]
        yield _named_as(batch, plain), abs(switches.rows_in(values)[own, 0]) < 0.5
    else:
        yield batch, np.zeros(batch.count, np.bool_)


def is_on_switches(problem: Problem, batch: Batch) -> bool:
    """Such factors are the price of switching others off, and measure nothing."""
    switches = {own.variables[-1][0] for own in problem.batches if is_switched(own)}
    return all(family in switches for family, _ in batch.variables)


def measurements(problem: Problem, values: Floats) -> tuple[Problem, int]:
    """The plain factors that hold, by which a fit is judged, and the count of those that do not.

    What a null hypothesis or a switch adds to the cost is a price, and no residual.
    """
    if not has_doubts(problem):
        return problem, 0
    own = (batch for batch in problem.batches if not is_on_switches(problem, batch))
    parts = [part for batch in own for part in unwrapped(batch, values)]
    holding = (plain.take(np.flatnonzero(~is_off)) for plain, is_off in parts)
    return with_batches(problem, holding), sum(int(is_off.sum()) for _, is_off in parts)
