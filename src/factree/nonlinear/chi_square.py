"""Whether the residuals of a solution are as large as their noise says."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from factree.core.hypotheses import has_hypotheses
from factree.core.noise import root_matrices
from factree.core.problem import Batch, Problem
from factree.runtime.arrays import NONE, Floats

# The same, as a chance and on a normal curve.
_SIGNIFICANCE = 1e-3
_DEVIATIONS = 3.09
FAILED_CHECK = "the residuals fail the chi-square check"


class ChiSquare(NamedTuple):
    statistic: float
    """The sum of whitened squares, before any loss."""
    degrees_of_freedom: int
    p_value: float
    """The chance of a statistic this large, if the noise is as stated."""
    verdict: Literal["consistent", "too large", "too small", "no redundancy"]


class Misfit(NamedTuple):
    chi_square: float
    batch: Batch
    row: int


def worst_factors(batches: Sequence[Batch], values: Floats, count: int) -> list[Misfit]:
    """Those of the largest whitened squares. One that is NaN counts as infinite."""
    found = []
    for batch in batches:
        with np.errstate(over="ignore"):
            squares = (batch.evaluate(values, "whitened") ** 2).sum(axis=1)
        squares[np.isnan(squares)] = np.inf
        for row in np.argsort(-squares, kind="stable")[:count].tolist():
            found.append(Misfit(float(squares[row]), batch, row))
    return sorted(found, key=lambda misfit: -misfit.chi_square)[:count]


def measurement_count(batch: Batch) -> int:
    """A singular information matrix measures fewer numbers than the residual has."""
    size = batch.form.residual.size
    noise = batch.columns.noise
    if not batch.form.residual.has_function:
        return batch.count * size
    if batch.form.diagonal_noise:
        ranks = np.count_nonzero(noise, axis=1)
    else:
        ranks = np.linalg.matrix_rank(root_matrices(noise, size, is_diagonal=False))
    return int(np.broadcast_to(ranks, batch.count).sum())


def redundancy(problem: Problem) -> int:
    """The degrees of freedom, if no noise is singular and no direction is free."""
    return problem.residual_count - problem.unknown_count


def upper_quantile(freedom: float, deviations: float) -> float:
    """Of chi-square, by Wilson and Hilferty's approximation, which spares a solve SciPy."""
    spread = 2 / (9 * freedom)
    return float(freedom * (1 - spread + deviations * spread**0.5) ** 3)


def exceeds_noise(problem: Problem, cost: float, freedom: int | None = None) -> bool:
    """Whether the check would say "too large", from the cost alone."""
    if 2 * cost <= _DEVIATIONS**2 or has_hypotheses(problem):  # whose cost is no sum of squares
        return False
    if (freedom := redundancy(problem) if freedom is None else freedom) <= 0:
        return False
    return 2 * cost > upper_quantile(freedom, _DEVIATIONS)


def unknown_count(problem: Problem) -> int:
    """Without the components that are held."""
    count = problem.unknown_count
    for family in problem.families.values():
        if family.held is not None:
            count -= int(family.held[problem.structure.numbers[family.variables] != NONE].sum())
    return count


def chi_square(problem: Problem, values: Floats, free_directions: int) -> ChiSquare:
    from scipy.special import chdtr, chdtrc

    statistic = sum(
        float((batch.evaluate(values, "whitened") ** 2).sum()) for batch in problem.batches
    )
    unknowns = unknown_count(problem) - free_directions
    freedom = sum(map(measurement_count, problem.batches)) - unknowns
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
