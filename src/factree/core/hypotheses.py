"""What mixtures and switchable factors have in common: plain factors that may not hold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch, Problem
from factree.core.switch import without_switches
from factree.core.wrapping import is_wrapped
from factree.runtime.arrays import Floats, Indices
from factree.symbolic.forest import connected_parts

# A factor left with this share of its information or less moves nothing, yet it would fill the
# factorisation as much as any other.
NEGLIGIBLE_SHARE = 1.001e-6


def has_doubts(problem: Problem) -> bool:
    return any(map(is_wrapped, problem.batches))


def with_batches(problem: Problem, batches: Iterable[Batch]) -> Problem:
    return replace(problem, batches=[batch for batch in batches if batch.count])


def sure_batches(problem: Problem) -> list[Batch]:
    return [batch for batch in problem.batches if not is_wrapped(batch)]


def plain_batches(batches: Iterable[Batch]) -> list[Batch]:
    """With all components in place of mixtures, and without switches."""
    found: list[Batch] = []
    for batch in batches:
        if is_mixture(batch):
            found += Mixtures(batch).components
        else:
            found.append(without_switches(batch) or batch)
    return found


def parts_of(problem: Problem, batches: Iterable[Batch]) -> Indices:
    """The connected part that each variable is in, if there were only these factors."""
    return connected_parts(with_batches(problem, batches).incidence(), len(problem.flags))


def needed(problem: Problem, strong: Sequence[Batch], faint: Sequence[Batch]) -> list[Batch]:
    """Those of the faint factors that cause no fill, or join what the strong ones leave apart."""
    if not any(batch.count for batch in faint):
        return []
    parts = parts_of(problem, strong)
    found = []
    for batch in faint:
        own = parts[batch.members()[: -1 if is_wrapped(batch) else None]]  # not the switch
        found.append(batch.take(np.flatnonzero((own != own[0]).any(axis=0) | (len(own) == 1))))
    return found


def decided(problem: Problem, values: Floats) -> Problem:
    """The problem with the winners at `values` in place of its mixtures, less negligible ones."""
    strong = [batch for batch in problem.batches if not is_mixture(batch)]
    faint = []
    if len(strong) == len(problem.batches):
        return problem
    for mixtures in map(Mixtures, filter(is_mixture, problem.batches)):
        winners = mixtures.winners(values)
        is_faint = mixtures.shares <= NEGLIGIBLE_SHARE
        for k, component in enumerate(mixtures.components):
            strong.append(component.take(np.flatnonzero((winners == k) & ~is_faint[:, k])))
            faint.append(component.take(np.flatnonzero((winners == k) & is_faint[:, k])))
    return with_batches(problem, strong + needed(problem, strong, faint))
