"""Active constraints as terms y c + (w c)^2 / 2 of an augmented Lagrangian.

The squares make the Hessian positive definite, so that Cholesky serves in the place of an
indefinite factorisation. The method of multipliers then removes their effect.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from factree.core.problem import Batch, Problem
from factree.nonlinear.penalty import Penalty
from factree.nonlinear.sparse_solver import SparseSolver
from factree.runtime.arrays import Floats

# Of the weights that covariances use, whose squares would leave Cholesky too few digits.
_SOFTENING = 3e-4


def with_multipliers(active: Problem, multipliers: Mapping[Batch, Floats]) -> Problem:
    """A constraint has no loss, so that column takes y, and then room for the adjoint's y."""
    by_group = {batch.group: own for batch, own in multipliers.items()}
    batches = []
    for batch in active.batches:
        if batch.form.constraint:
            own = by_group[batch.group]
            noise = _SOFTENING * batch.columns.noise
            columns = replace(batch.columns, noise=noise, loss_scale=np.hstack([own, 0 * own]))
            batch = replace(batch, columns=columns)
        batches.append(batch)
    return replace(active, batches=batches)


class ActiveSet:
    """The constraints of a system from `with_multipliers`, whose multipliers it changes."""

    def __init__(self, system: SparseSolver, batches: list[Batch]) -> None:
        self._batches = batches
        self._rows = Penalty(
            replace(system.problem, batches=batches),
            system.state.trial,
            system.first_unknown,
            system.unknown_count,
            system.threads,
        )

    def _add(self, half: int, weighted: Floats) -> None:
        for batch, rows in zip(self._batches, self._rows.rows, strict=True):
            multipliers = np.hsplit(batch.columns.loss_scale, 2)[half]
            multipliers += batch.columns.noise * weighted[rows].reshape(batch.count, -1)

    def update_multipliers(self) -> None:
        """After a step. The other methods are about the values at the last call."""
        self._rows.linearize()
        self._add(0, self._rows.residuals)

    def violations(self, step: Floats) -> Floats:
        """w C step"""
        return self._rows.change(step)

    def update_adjoint_multipliers(self, violations: Floats) -> Floats:
        """Returns what that adds to the right-hand side."""
        self._add(1, violations)
        return self._rows.gradient(violations)
