"""Finds the directions that a QR factorisation's problem leaves free, and what they move."""

from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from factree.nonlinear.components import Pieces
from factree.nonlinear.state import EPSILON
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.linear.qr import QR
    from factree.nonlinear.sparse_solver import SparseSolver

ROUNDED_COLUMN = 1e-27
"""Of a variable's largest diagonal entry: a derivative that is only rounding."""

# Of H with a unit diagonal: a pivot that may hide a free direction, and an eigenvalue that is one.
_SMALL_PIVOT = 1e-12
_ROUNDED_EIGENVALUE = 1e-28
_MOST_SEARCHES = 20
_MARGIN = 30.0  # over the bound on rounding error
_DRAWS = 2


def hidden_free_unknowns(system: "SparseSolver") -> NDArray[np.intp]:
    """For each piece that has a free direction with no tiny pivot, the unknown that it moves most.

    Without column pivoting, a direction that hardly moves its last unknown leaves a pivot far
    above rounding. A step of inverse iteration finds it (Foster and Davis, 2013).
    """
    factor = system.cholesky
    diagonal = system.cholesky.diagonal()
    if not (system.pivots.reciprocals**2 * diagonal * _SMALL_PIVOT > 1).any():
        return np.empty(0, np.intp)
    pull = np.sqrt(diagonal) * np.random.default_rng(0).normal(size=len(diagonal))
    factor.replace_gradient(-pull)
    vector = factor.solve()
    pieces = Pieces(system.problem).of_variables[system.state.owners()]
    sizes = diagonal * vector * vector
    is_free = np.bincount(pieces, pull * vector) < _ROUNDED_EIGENVALUE * np.bincount(pieces, sizes)
    order = np.lexsort((-sizes, pieces))
    largest: NDArray[np.intp] = order[np.unique(pieces[order], return_index=True)[1]]
    return largest[is_free]


def _measured_diagonal(system: "SparseSolver", diagonal: Floats) -> Floats:
    """Without any constraints, whose great weights would make a small unit look like rounding."""
    if not any(batch.form.constraint for batch in system.problem.batches):
        return diagonal
    from factree.nonlinear.jacobian import Jacobian

    count = system.unknown_count
    jacobian = Jacobian(system.problem, system.state.trial, system.first_unknown, count, 1)
    jacobian.evaluate()
    return jacobian.measured_diagonal()


def factorize_carefully(system: "SparseSolver") -> None:
    """Factorise the records as they are, so that one unknown is held for each free direction."""
    diagonal = system.cholesky.diagonal()
    floors = diagonal * system.cholesky.LEAST_PIVOT
    measured = _measured_diagonal(system, diagonal)
    for family in system.problem.families.values():
        unknowns, _ = system.state.unknowns_of(family)
        least = ROUNDED_COLUMN * measured[unknowns].max(axis=1, keepdims=True)
        least_of_all = ROUNDED_COLUMN * diagonal[unknowns].max(axis=1, keepdims=True)
        least = np.where(measured[unknowns] > least, least, least_of_all)
        floors[unknowns] = np.maximum(floors[unknowns], least)
    system.factorize_with(floors)
    for _ in range(_MOST_SEARCHES if system.uses_qr else 0):
        if not len(hidden := hidden_free_unknowns(system)):
            break
        floors[hidden] = 2 * diagonal[hidden]  # which no pivot reaches
        system.factorize_with(floors)


def free_direction(system: "SparseSolver", held_steps: Floats) -> Floats:
    """The one that moves the unknowns that QR had to hold by the given steps."""
    factor = cast("QR", system.cholesky)
    vector = held_steps
    for _ in range(2):  # the second wins back what the normal equations lose
        factor.replace_gradient(factor.times(vector))
        vector = vector + factor.solve()
    return vector


class FreeDirections:
    """Random ones, which move whatever any does."""

    def __init__(self, system: "SparseSolver") -> None:
        free = system.free_unknowns()
        diagonal = system.cholesky.diagonal()
        rng = np.random.default_rng(0)
        self.vectors = np.zeros((_DRAWS if len(free) else 0, len(diagonal)))
        self._errors = np.zeros(len(self.vectors))
        for number, vector in enumerate(self.vectors):
            deviations = 1 / np.sqrt(np.where(diagonal[free] > 0, diagonal[free], 1.0))
            vector[free] = rng.uniform(1, 2, len(free)) * deviations
            vector[:] = free_direction(system, vector)
            rounding = EPSILON * np.sqrt(diagonal @ (vector * vector))
            self._errors[number] = np.sqrt(system.cholesky.curvature(vector)) + rounding

    def move(self, steps: Floats, variances: Floats) -> NDArray[np.bool_]:
        """Whether they move some quantities, given a row of those quantities' steps for each.

        A direction that changes the residuals by e moves what is determined by at most e of its
        standard deviations.
        """
        bounds = _MARGIN * np.multiply.outer(self._errors, np.sqrt(abs(variances)))
        return np.asarray((abs(steps) > bounds).any(axis=0))
