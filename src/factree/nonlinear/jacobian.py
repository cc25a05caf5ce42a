"""The residuals and the Jacobian of a problem, with a row for each component of each factor."""

import itertools

import numpy as np

from factree.core.problem import Problem
from factree.linear import sparse_rows
from factree.linear.records import Records
from factree.nonlinear.evaluator import Evaluator, shapes_of
from factree.runtime.arrays import NONE, Floats, Indices, Mask
from factree.symbolic.graph import Lists

_SIGNS = {"<=": 1.0, ">=": -1.0}


class Jacobian(Evaluator):
    """A measurement's rows are whitened, and a constraint's are in its own units."""

    def __init__(
        self, problem: Problem, values: Floats, first_unknown: Indices, count: int, threads: int
    ) -> None:
        """`count` is that of the unknowns."""
        super().__init__(problem, values, threads)
        self._unknown_count = count
        structure = problem.structure
        firsts = np.append(first_unknown[structure.numbers != NONE], np.int32(NONE))
        unknowns = Lists(structure.factors.start, firsts.take(structure.factors.items))
        shapes = shapes_of(problem, jacobians=True)
        self.dense = Records(np.empty(shapes.total_size), shapes, unknowns)
        super().write_to(self.dense)
        forms = [batch.form for batch in problem.batches]
        heights = [batch.count * batch.form.residual.size for batch in problem.batches]
        ends = itertools.accumulate(heights, initial=0)
        self.rows = list(itertools.starmap(slice, itertools.pairwise(ends)))
        """Those of each batch."""
        self.is_constraint: Mask = np.repeat([bool(form.constraint) for form in forms], heights)
        self.signs = np.repeat([_SIGNS.get(form.constraint or "", 0.0) for form in forms], heights)
        """Of the side of zero that an inequality forbids, and so of its multiplier."""
        self.residuals = np.zeros(sum(heights))
        self.sparse = sparse_rows.SparseRows.empty(sum(heights), shapes.total_size)

    def evaluate(self) -> bool:
        """Returns whether all is finite."""
        total = super().linearize()
        sparse_rows.compress(self.dense, self.sparse, self.residuals)
        return total < np.inf

    def times(self, step: Floats, *, squared: bool = False) -> Floats:
        product = np.empty(len(self.residuals))
        sparse_rows.multiply(self.sparse, step, product, squared)
        return product

    def transposed_times(self, numbers: Floats, *, squared: bool = False) -> Floats:
        product = np.empty(self._unknown_count)
        sparse_rows.multiply_transposed(self.sparse, numbers, product, squared)
        return product

    def column_squares(self, row_weights: Floats) -> Floats:
        """The diagonal of J' diag(row_weights) J."""
        return self.transposed_times(row_weights, squared=True)

    def row_squares(self, column_weights: Floats) -> Floats:
        """The diagonal of J diag(column_weights) J'."""
        return self.times(column_weights, squared=True)

    def measured_diagonal(self) -> Floats:
        """H's diagonal without the constraints, whose weights say nothing about the unknowns."""
        return self.column_squares(np.where(self.is_constraint, 0.0, 1.0))
