"""Methods that alternate a weighted fit with new weights from its residuals."""

from collections.abc import Callable

import numpy as np

from factree.robust.estimate import Estimate
from factree.runtime.arrays import Floats, Mask

_NEGLIGIBLE_WEIGHT = 1e-4  # a lighter factor would only fill the factorisation
_SETTLED = 1e-3
_MOST_FITS = 200
_SHARPENING = 1.4
_NULL_WEIGHT = 0.01
_NULL_SCALE = 1e-11


def _fit(estimate: Estimate, weights: Floats, *, hurried: bool = True) -> Floats:
    """Returns the whitened squares after it."""
    candidates = estimate.candidates
    weights = np.where(candidates.mask, weights, 1.0)
    is_light = weights < _NEGLIGIBLE_WEIGHT * weights.max(where=candidates.mask, initial=0)
    # A variable that is far from its place has only light factors, and they must bring it there.
    is_light &= ~candidates.outvoted(~is_light, by_all=True)
    estimate.fit(np.where(is_light, 0.0, weights), hurried=hurried)
    return estimate.squares()


def _until_settled(estimate: Estimate, weigh: Callable[[Floats], Floats]) -> Floats:
    squares = estimate.squares()
    for _ in range(_MOST_FITS):
        squares = _fit(estimate, weights := weigh(squares), hurried=False)
        if abs(weigh(squares) - weights)[estimate.candidates.mask].max() < _SETTLED:
            break
    return squares


def _worst(estimate: Estimate, ratios: Floats) -> float:
    return float(ratios.max(where=estimate.candidates.mask & np.isfinite(ratios), initial=0))


def _truncated(ratios: Floats, sharpness: float) -> Floats:
    return np.clip(np.sqrt(sharpness * (sharpness + 1) / ratios) - sharpness, 0, 1)


def graduated_truncation(estimate: Estimate) -> Mask:
    """Graduated non-convexity toward truncated least squares (Yang et al., 2020)."""
    candidates = estimate.candidates
    limits = estimate.candidates.limits()
    ratios = estimate.squares() / limits
    sharpness = 1 / max(2 * _worst(estimate, ratios) - 1, 1)
    for _ in range(_MOST_FITS):
        weights = _truncated(ratios, sharpness)
        ratios = _fit(estimate, weights) / limits
        sharpness *= _SHARPENING
        # Far from the optimum all weights are tiny, which does not mean that they have settled.
        unsettled = abs((ratios < 1) - weights)[candidates.mask].max()
        if unsettled <= _SETTLED * weights[candidates.mask].max():
            break
    return ratios < 1


def graduated_geman_mcclure(estimate: Estimate) -> Mask:
    """Graduated non-convexity toward the Geman-McClure loss (Yang et al., 2020)."""
    limits = estimate.candidates.limits()
    ratios = estimate.squares() / limits
    width = 2 * _worst(estimate, ratios)
    while width > 1:
        ratios = _fit(estimate, (width / (width + ratios)) ** 2) / limits
        width /= _SHARPENING
    return _until_settled(estimate, lambda squares: (1 + squares / limits) ** -2) < limits


def switch_constraints(estimate: Estimate) -> Mask:
    """Switchable constraints (Sünderhauf and Protzel, 2012), with a prior of 1 ± 1 on each switch.

    A switch appears in one factor and its prior, so it is set to its optimum and is no unknown.
    """
    squares = _until_settled(estimate, lambda squares: (1 + squares) ** -2)
    return squares < estimate.candidates.limits()


def mix_with_null(estimate: Estimate) -> Mask:
    """Max-mixtures (Olson and Agarwal, 2012) of each candidate with a null hypothesis."""
    ties = -2 * np.log(_NULL_WEIGHT) - estimate.candidates.sizes * np.log(_NULL_SCALE)
    kept: Mask = _until_settled(estimate, lambda squares: 1.0 * (squares < ties)) < ties
    return kept
