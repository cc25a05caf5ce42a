"""Policies that give each candidate a weight by its residual, and alternate that with fits."""

import itertools
from collections.abc import Callable

import numpy as np

from factree.core.hypotheses import Assignment
from factree.core.mixture import NULL_SCALE, NULL_WEIGHT
from factree.robust.alternation import SETTLED, alternate
from factree.robust.estimate import Estimate
from factree.runtime.arrays import Floats, Mask

_NEGLIGIBLE_WEIGHT = 1e-4  # a lighter factor would only fill the factorisation
_MOST_FITS = 200
_GRADUATION = 1.4  # of the control parameter at each fit, as in Yang et al.


def _reweight(
    estimate: Estimate,
    weigh: Callable[[Floats], Floats],
    has_graduated: Callable[[], bool] | None = None,
) -> None:
    """`weigh` turns squares into weights, once for each fit."""
    candidates = estimate.candidates
    fit_counts = itertools.count(1)

    def assign() -> Assignment:
        weights = np.where(candidates.mask, weigh(estimate.squares()), 1.0)
        is_light = weights < _NEGLIGIBLE_WEIGHT * weights.max(where=candidates.mask, initial=0)
        # A variable that is far from its place has only light factors, which must bring it there.
        is_light &= ~candidates.outvoted(~is_light, by_all=True)
        return Assignment(np.where(is_light, 0.0, weights))

    def fit(assignment: Assignment, is_rough: bool) -> bool:
        estimate.fit(assignment.weights, is_rough=is_rough)
        return next(fit_counts) < _MOST_FITS

    is_graduated = has_graduated is not None
    alternate(assign, fit, begins_roughly=is_graduated, may_settle=has_graduated or (lambda: True))


def _worst_ratio(estimate: Estimate, limits: Floats) -> float:
    ratios = estimate.squares() / limits
    return float(ratios.max(where=estimate.candidates.mask & np.isfinite(ratios), initial=0))


def graduated_truncation(estimate: Estimate) -> Mask:
    """Graduated non-convexity toward truncated least squares (Yang et al., 2020)."""
    limits = estimate.candidates.limits()
    mask = estimate.candidates.mask
    sharpness = 1 / max(2 * _worst_ratio(estimate, limits) - 1, 1)
    is_binary = False

    def weigh(squares: Floats) -> Floats:
        nonlocal sharpness, is_binary
        weights = np.clip(np.sqrt(sharpness * (sharpness + 1) * limits / squares) - sharpness, 0, 1)
        sharpness *= _GRADUATION
        # Far from the optimum all weights are tiny, which does not mean that they have settled.
        errors = abs(weights - (squares < limits))[mask]
        is_binary = errors.max() <= SETTLED * weights[mask].max()
        return weights

    _reweight(estimate, weigh, lambda: is_binary)
    return estimate.squares() < limits


def graduated_geman_mcclure(estimate: Estimate) -> Mask:
    """Graduated non-convexity toward the Geman-McClure loss (Yang et al., 2020)."""
    limits = estimate.candidates.limits()
    width = 2 * _worst_ratio(estimate, limits) * _GRADUATION

    def weigh(squares: Floats) -> Floats:
        nonlocal width
        width = max(width / _GRADUATION, 1.0)
        return (1 + squares / (width * limits)) ** -2

    _reweight(estimate, weigh, lambda: width == 1)
    return estimate.squares() < limits


def switch_constraints(estimate: Estimate) -> Mask:
    """Switchable constraints (Sünderhauf and Protzel, 2012), with a prior of 1 ± 1 on each switch.

    A switch appears in one factor and its prior, so it is set to its optimum and is no unknown.
    """
    _reweight(estimate, lambda squares: (1 + squares) ** -2)
    return estimate.squares() < estimate.candidates.limits()


def mix_with_null(estimate: Estimate) -> Mask:
    """Max-mixtures (Olson and Agarwal, 2012) of each candidate with a null hypothesis."""
    ties: Floats = -2 * np.log(NULL_WEIGHT) - estimate.candidates.sizes * np.log(NULL_SCALE)
    _reweight(estimate, lambda squares: np.where(squares < ties, 1.0, 0.0))
    return estimate.squares() < ties
