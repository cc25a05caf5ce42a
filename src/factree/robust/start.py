"""A start for a graph with mixtures or switches, from the hypotheses that agree."""

from collections.abc import Iterator

import numpy as np

from factree.batch.options import Options
from factree.core.group import Handle
from factree.core.hypotheses import sure_batches, with_batches
from factree.core.mixture import Mixtures, is_mixture
from factree.core.odometry import ranks_by_id, steps_of
from factree.core.problem import Batch, Problem
from factree.core.switch import without_switches
from factree.robust.candidates import Candidates
from factree.robust.estimate import Estimate
from factree.robust.scale import at_estimated_scales
from factree.robust.solver import best_method
from factree.runtime.arrays import Floats


def _hypotheses(problem: Problem) -> Iterator[Batch]:
    """All but null ones. A consensus grows from odometry, so of a step only the winner."""
    ranks = ranks_by_id(problem)
    for batch in problem.batches:
        if is_mixture(batch):
            mixtures = Mixtures(batch)
            winners = mixtures.winners(problem.values)
            for k, component in enumerate(mixtures.components):
                has_lost = steps_of(component, ranks)[0] & (winners != k)
                yield component.take(np.flatnonzero(~(mixtures.is_null[:, k] | has_lost)))
        elif plain := without_switches(batch):
            yield plain


def agreed_values(problem: Problem, threads: int) -> Floats:
    """Each hypothesis is a candidate by itself. The problem's variables must have values."""
    sure = sure_batches(problem)
    plain = with_batches(problem, [*sure, *_hypotheses(problem)])
    if len(plain.batches) == len(sure):
        return problem.values
    candidates = Candidates(plain, [Handle(batch.group, batch.rows_in_group) for batch in sure])
    estimate = Estimate(candidates, Options(threads=threads))
    with np.errstate(all="ignore"):  # a factor that overflows is simply rejected
        estimate.fit(at_estimated_scales(estimate, lambda estimate: best_method(estimate)[1]))
    return estimate.values
