"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, as a sum of squares.

A constraint c with the multiplier y and the weight w adds the residual w c + y / w. That of an
inequality counts only on the forbidden side of zero, where the row is called active.
"""

import numpy as np

from factree.core.bounds import Bounds
from factree.core.problem import Problem
from factree.linear.records import Records, run_records, square_jacobians
from factree.nonlinear.jacobian import Jacobian
from factree.runtime.arrays import Floats, Indices, Mask


class Penalty(Jacobian):
    """Its vectors have an entry for each row of each factor; a measurement's weight is one."""

    def __init__(
        self, problem: Problem, values: Floats, first_unknown: Indices, count: int, threads: int
    ) -> None:
        super().__init__(problem, values, first_unknown, count, threads)
        self.limits = Bounds(
            np.where(self.signs > 0, 0.0, -np.inf), np.where(self.signs < 0, 0.0, np.inf)
        )
        """The range in which a row is active, which is also that of its multiplier."""
        self.weights = np.ones(len(self.signs))
        self.multipliers = np.zeros(len(self.signs))
        self.shifted = np.zeros(len(self.signs))
        """w c + y / w"""
        self.is_two_sided: Mask = self.signs == 0

    def write_to(self, records: Records) -> None:
        """Records wait for `record`, which knows the rows that a step makes active."""

    def cost(self) -> float:
        if not self.evaluate():
            return np.nan
        self.shifted = self.weights * self.residuals + self.multipliers / self.weights
        halves = self.limits.clip(self.shifted) ** 2 / 2
        for (batch, _, costs), rows in zip(self._parts, self.rows, strict=True):
            if batch.form.constraint:
                costs[:, 0] = halves[rows].reshape(batch.count, -1).sum(axis=1)
        return float(self.costs.sum())

    def linearize(self) -> float:
        return self.cost()

    def is_active(self, shifted: Floats) -> Mask:
        return (shifted > self.limits.lower) & (shifted < self.limits.upper)

    def record(self, records: Records, shares: Floats) -> None:
        """Write the records, with a share of each row's weight."""
        roots = self.weights * np.sqrt(shares)
        for run, (batch, rows) in enumerate(zip(self._problem.batches, self.rows, strict=True)):
            own = run_records(self.dense.shapes, self.dense.values, run)
            scaled = own.reshape(rows.stop - rows.start, -1) * roots[rows, np.newaxis]
            jacobians = scaled.reshape(own.shape)
            target = run_records(records.shapes, records.values, run)
            if records.shapes.runs[run]["height"]:
                target[:] = jacobians
            else:
                residual = batch.form.residual
                square_jacobians(jacobians, residual.size, sum(residual.dims) + 1, target)

    def change(self, step: Floats) -> Floats:
        """Of `shifted` by a step, to first order."""
        return self.weights * self.times(step)

    def after(self, step: Floats) -> Floats:
        return self.shifted + self.change(step)

    def multipliers_after(self, step: Floats) -> Floats:
        return self.weights * self.limits.clip(self.after(step)) * self.is_constraint

    def gradient(self, shifted: Floats) -> Floats:
        """Of half the sum of squares of rows that have these values."""
        return self.transposed_times(self.weights * shifted)
