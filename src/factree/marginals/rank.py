"""The null space of a problem's Jacobian, from a rank-revealing QR factorisation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Family, Problem
from factree.linear.records import run_records
from factree.marginals.far_origin import linearize_exactly
from factree.nonlinear.null_space import ROUNDED_COLUMN, factorize_carefully, free_direction
from factree.nonlinear.sparse_solver import Analysis, SparseSolver
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats

ZERO_EIGENVALUE = 1e-14
"""Of a Gram matrix with a unit diagonal: anything smaller is rounding."""
_ZERO_ROW = 1e-13  # of the longest row of its factor
_MOST_NULL_VECTORS = 40  # each takes a back substitution, and as much memory as a step


def column_blocks(batch: Batch, jacobian: Floats) -> Iterator[tuple[Family, NDArray[Any], Floats]]:
    """For each variable argument: its family, each factor's row in that, and its columns."""
    first = 0
    for family, rows in batch.variables:
        yield family, rows, jacobian[..., first : first + family.space.dim]
        first += family.space.dim


class RankAnalysis:
    def __init__(self, problem: Problem, values: Floats, analysis: Analysis) -> None:
        self.problem = problem
        self.system = system = SparseSolver(problem, analysis, values, Stopwatch(""), None, "qr")
        linearize_exactly(system, values)
        self.is_estimated = system.first_unknown != NONE
        """For each variable, whether it is free and has a factor."""
        records = system.cholesky.records
        self.jacobians = [
            run_records(records.shapes, records.values, index).reshape(
                batch.count, batch.form.residual.size, -1
            )[..., :-1]
            for index, batch in enumerate(problem.batches)
        ]
        """For each batch, a view of the system's own Jacobian."""

    def free_unknowns(self) -> NDArray[np.intp]:
        """Factorise, and return the unknowns that have no pivot: one for each free direction."""
        factorize_carefully(self.system)
        return self.system.free_unknowns()

    def null_vectors(self, unknowns: NDArray[np.intp]) -> Floats:
        """For each of the first few free unknowns, the null vector that is zero at all others."""
        vectors = []
        for unknown in unknowns[:_MOST_NULL_VECTORS].tolist():
            unit = np.zeros(self.system.unknown_count)
            unit[unknown] = 1
            vectors.append(free_direction(self.system, unit))
        return np.array(vectors)

    def normalize_rows(self) -> None:
        """Give every measurement the same weight, so that only the geometry decides the rank."""
        for jacobian in self.jacobians:
            lengths = np.linalg.norm(jacobian, axis=2, keepdims=True)
            is_real = lengths > _ZERO_ROW * lengths.max(axis=1, keepdims=True)
            jacobian *= is_real / np.where(is_real, lengths, 1.0)

    def single_variable_null_spaces(self, family: Family) -> tuple[NDArray[Any], Floats]:
        """The directions of each variable that no factor measures, even with all others held.

        Returns their count for each variable, and steps of shape (directions, variables, dim).
        """
        dim = family.space.dim
        blocks = np.zeros((family.count, dim, dim))
        for batch, jacobian in zip(self.problem.batches, self.jacobians, strict=True):
            for own, rows, columns in column_blocks(batch, jacobian):
                if own is family:
                    np.add.at(blocks, rows, columns.swapaxes(-1, -2) @ columns)
        diagonal = blocks.diagonal(axis1=1, axis2=2)
        is_measured = diagonal > ROUNDED_COLUMN * diagonal.max(axis=1, keepdims=True)
        scale = 1 / np.sqrt(np.where(is_measured, diagonal, 1.0))
        held = np.zeros((family.count, dim), np.bool_) if family.held is None else family.held
        weights = (scale * (is_measured & ~held))[..., np.newaxis]
        eigenvalues, axes = np.linalg.eigh(
            blocks * weights * weights.swapaxes(-1, -2) + held[..., np.newaxis] * np.eye(dim)
        )
        is_free = (eigenvalues < ZERO_EIGENVALUE) & self.is_estimated[family.variables, np.newaxis]
        steps = scale[..., np.newaxis] * axes
        steps *= is_free[:, np.newaxis] / np.linalg.norm(steps, axis=1, keepdims=True)
        counts = is_free.sum(axis=1)
        return counts, steps[..., : counts.max(initial=0)].transpose(2, 0, 1)
