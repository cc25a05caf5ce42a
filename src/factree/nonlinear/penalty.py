"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, as a sum of squares.

A constraint c with the multiplier y and the weight w adds the residual w c + y / w. That of an
inequality counts only on the forbidden side of zero, where the row is called active.
"""

import numpy as np
from scipy.sparse import csr_array

from factree.core.bounds import Bounds
from factree.core.problem import Problem
from factree.linear.records import Records, run_records, square_jacobians
from factree.nonlinear.evaluator import Evaluator, shapes_of
from factree.runtime.arrays import NONE, Floats, Indices, Mask


def _jacobian_pattern(
    problem: Problem, first_unknown: Indices, unknown_count: int, entries: Floats
) -> csr_array:
    """The matrix [J r 0] whose entries are the kernels' output. Fixed variables go last."""
    columns = []
    widths = []
    for batch in problem.batches:
        blocks = []
        for family, rows in batch.variables:
            firsts = first_unknown[family.variables][rows, np.newaxis]
            unknowns = firsts + np.arange(family.space.dim)
            blocks.append(np.where(firsts == NONE, unknown_count + 1, unknowns))
        own = np.hstack([*blocks, np.full((batch.count, 1), unknown_count)])
        columns.append(own.repeat(batch.form.residual.size, axis=0).ravel())
        widths.append(np.full(batch.count * batch.form.residual.size, own.shape[1]))
    starts = np.concatenate([[0], *widths]).cumsum()
    shape = len(starts) - 1, unknown_count + 2
    matrix = csr_array((entries, np.concatenate(columns), starts), shape)
    matrix.data = entries  # never a copy
    return matrix


class Penalty(Evaluator):
    """Its vectors have an entry for each row of each factor; a measurement's weight is one."""

    def __init__(
        self, problem: Problem, values: Floats, first_unknown: Indices, count: int, threads: int
    ) -> None:
        """`count` is that of the unknowns."""
        super().__init__(problem, values, threads)
        shapes = shapes_of(problem, jacobians=True)
        self._jacobians = Records(np.empty(shapes.total_size), shapes, problem.structure.factors)
        super().write_to(self._jacobians)
        self._matrix = _jacobian_pattern(problem, first_unknown, count, self._jacobians.values)
        self._transpose = self._matrix.T
        self._transpose.data = self._matrix.data
        self._widths = np.diff(self._matrix.indptr)
        self._residual_places = self._matrix.indptr[1:] - 1
        batches = problem.batches
        heights = [batch.count * batch.form.residual.size for batch in batches]
        ends = np.cumsum(heights).tolist()
        self.rows = [slice(end - height, end) for end, height in zip(ends, heights, strict=True)]
        """Those of each batch."""
        relations = np.repeat([batch.form.constraint or "" for batch in batches], heights)
        self.is_constraint: Mask = relations != ""
        self.limits = Bounds(
            np.where(relations == "<=", 0.0, -np.inf), np.where(relations == ">=", 0.0, np.inf)
        )
        """The range in which a row is active, which is also that of its multiplier."""
        self.weights = np.ones(len(relations))
        self.multipliers = np.zeros(len(relations))
        self.residuals = np.zeros(len(relations))
        self.shifted = np.zeros(len(relations))
        """w c + y / w"""
        self.is_two_sided: Mask = ~self.limits.is_finite()

    def write_to(self, records: Records) -> None:
        """Records wait for `record`, which knows the rows that a step makes active."""

    def cost(self) -> float:
        if not np.isfinite(super().linearize()):
            return np.nan
        self.residuals = self._matrix.data[self._residual_places]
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
        entries = self._matrix.data * (self.weights * np.sqrt(shares)).repeat(self._widths)
        for run, batch in enumerate(self._problem.batches):
            jacobians = run_records(self._jacobians.shapes, entries, run)
            target = run_records(records.shapes, records.values, run)
            if records.shapes.runs[run]["height"]:
                target[:] = jacobians
            else:
                residual = batch.form.residual
                square_jacobians(jacobians, residual.size, sum(residual.dims) + 1, target)

    def change(self, step: Floats) -> Floats:
        """Of `shifted` by a step, to first order."""
        return np.asarray(self.weights * (self._matrix @ np.concatenate([step, [0.0, 0.0]])))

    def after(self, step: Floats) -> Floats:
        return self.shifted + self.change(step)

    def multipliers_after(self, step: Floats) -> Floats:
        return self.weights * self.limits.clip(self.after(step)) * self.is_constraint

    def gradient(self, shifted: Floats) -> Floats:
        """Of half the sum of squares of rows that have these values."""
        return np.asarray(self._transpose @ (self.weights * shifted))[:-2]

    def column_squares(self, row_weights: Floats) -> Floats:
        """The diagonal of J' diag(row_weights) J."""
        squares = self._matrix.data**2 * row_weights.repeat(self._widths)
        sums = np.bincount(self._matrix.indices, squares, self._matrix.shape[1])
        return np.asarray(sums[:-2], np.float64)

    def row_squares(self, column_weights: Floats) -> Floats:
        """The diagonal of J diag(column_weights) J'."""
        weights = np.concatenate([column_weights, [0.0, 0.0]])[self._matrix.indices]
        return np.asarray(np.add.reduceat(self._matrix.data**2 * weights, self._matrix.indptr[:-1]))
