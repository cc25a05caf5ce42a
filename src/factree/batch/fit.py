"""Whether the residuals of a solution are as large as their noise says."""

from typing import Literal, NamedTuple

import numpy as np

from factree.elimination.graph import NONE
from factree.linear.front import Floats
from factree.model.noise import root_matrices
from factree.model.problem import Batch, Problem

_SIGNIFICANCE = 1e-3


class ChiSquare(NamedTuple):
    statistic: float
    """The sum of whitened squares, before any loss."""
    degrees_of_freedom: int
    p_value: float
    """The chance of a statistic this large, if the noise is as stated."""
    verdict: Literal["consistent", "too large", "too small", "no redundancy"]


def _measurement_count(batch: Batch) -> int:
    """A singular information matrix measures fewer numbers than the residual has."""
    size, noise = batch.form.residual.size, batch.columns[len(batch.families)]
    if not batch.form.residual.is_traced:
        return batch.count * size
    if batch.form.diagonal_noise:
        ranks = np.count_nonzero(noise, axis=1)
    else:
        ranks = np.linalg.matrix_rank(root_matrices(noise, size, is_diagonal=False))
    return int(np.broadcast_to(ranks, batch.count).sum())


def chi_square(problem: Problem, values: Floats, free_directions: int) -> ChiSquare:
    from scipy.special import chdtr, chdtrc

    statistic = sum(
        float((batch.evaluate(values, "whitened") ** 2).sum()) for batch in problem.batches
    )
    unknowns = int(problem.structure.sizes.sum()) - free_directions
    for family in problem.families.values():
        if family.held is not None:
            unknowns -= int(family.held[problem.structure.numbers[family.variables] != NONE].sum())
    freedom = sum(map(_measurement_count, problem.batches)) - unknowns
    if freedom <= 0:
        return ChiSquare(statistic, freedom, 1.0, "no redundancy")
    above = float(chdtrc(freedom, statistic))
    if above < _SIGNIFICANCE:
        return ChiSquare(statistic, freedom, above, "too large")
    return ChiSquare(
        statistic,
        freedom,
        above,
        "too small" if chdtr(freedom, statistic) < _SIGNIFICANCE else "consistent",
    )
