"""The scales by which constraints are weighted and judged, so that their units do not matter.

A constraint's deviation is how far the measurements would let it vary.
"""

import numpy as np

from factree.nonlinear.bounded_state import BoundedState
from factree.runtime.arrays import Floats, Mask

_FEASIBILITY = 1e-9
_EXACT_FIT = 1e-12  # of the first cost
_PASSES = 4


def _typical(table: Floats, default: float) -> Floats:
    """The median of each column's positive entries. The others must be zero."""
    counts = (table > 0).sum(axis=0)
    middles = np.sort(table, axis=0)[-1 - (counts >> 1), np.arange(len(counts))]
    return np.where(counts, middles, default)


def reciprocals(numbers: Floats, numerators: Mask | float = 1.0) -> Floats:
    """Zero where a number is."""
    return np.asarray(numerators / np.where(numbers, numbers, np.inf))


def unknown_scales(state: BoundedState, measured: Floats) -> Floats:
    """H's diagonal `measured`, completed. Unknowns that nothing measures inherit it through their
    constraints, and share it in their family, since one alone may have a slope of nearly zero."""
    jacobian = state.evaluator
    scales = measured.copy()
    tables = [unknowns for unknowns in state.family_unknowns if not scales[unknowns].all()]
    for passes_left in reversed(range(_PASSES)):
        if not tables:
            break
        variances = jacobian.row_squares(reciprocals(scales, state.moves))
        inherited = jacobian.column_squares(reciprocals(variances, jacobian.is_constraint))
        for unknowns in tables:
            is_open = (own := scales[unknowns]) == 0
            shared = _typical(inherited[unknowns] * is_open, 0.0 if passes_left else 1.0)
            scales[unknowns] = own + is_open * shared
        tables = [unknowns for unknowns in tables if not scales[unknowns].all()]
    return scales


def row_deviations(state: BoundedState, scales: Floats) -> Floats:
    """A row that has no slope gets that of its kind."""
    jacobian = state.evaluator
    deviations = np.sqrt(jacobian.row_squares(state.moves / scales))
    for batch, rows in zip(state.problem.batches, jacobian.rows, strict=True):
        if not (own := deviations[rows].reshape(batch.count, -1)).all():
            np.copyto(own, _typical(own, 1.0), where=own == 0)
    return deviations


def row_roundings(state: BoundedState) -> Floats:
    """The error in each row that rounding the values can cause."""
    roundings = state.rounding_costs(np.ones(state.unknown_count))
    return np.sqrt(state.evaluator.row_squares(roundings))


def negligible_errors(deviations: Floats, squares: Floats | float, first_cost: float) -> Floats:
    """Both in a constraint's own units, and beside the measurements' sum of `squares`."""
    size = np.sqrt(np.maximum(squares, _EXACT_FIT * first_cost))
    return np.asarray(_FEASIBILITY * np.minimum(size * deviations, 1.0))
