"""A problem's unknowns and factors, as they lie on the GPU."""

import cupy
import numpy as np

from factree.backends.cuda.launch import Array, Port
from factree.backends.cuda.programs import Shape
from factree.core.problem import Batch, Family, Problem
from factree.core.table import FIXED
from factree.errors import DeviceError
from factree.runtime.arrays import Floats

_LARGEST_VARIABLE = 24  # the inverse of its block is unrolled


def _require_supported(batch: Batch) -> None:
    residual = batch.form.residual
    if residual.calls_python:
        fault = "is not a traced function"
    elif max(residual.dims) > _LARGEST_VARIABLE:
        fault = f"has a variable of over {_LARGEST_VARIABLE} components"
    else:
        return
    raise DeviceError(f'{batch.describe(0)} {fault}, so it cannot run on a GPU. Use device="cpu".')


class Factors:
    """A batch and its Jacobians, stored so that neighbouring threads read neighbouring numbers.

    It is sorted by a kept variable, such as the camera, so that a warp mostly adds to one place.
    """

    def __init__(self, batch: Batch, points: Family | None) -> None:
        _require_supported(batch)
        self.batch = batch
        self.count = batch.count
        self.families = [family for family, _ in batch.variables]
        point_slot = self.families.index(points) if points in self.families else None
        residual = batch.form.residual
        self.shape = Shape(residual.size, residual.dims, point_slot)
        self.rows = [cupy.asarray(np.ascontiguousarray(rows)) for _, rows in batch.variables]
        kept = self.shape.slots("kept")
        leader = max(kept, key=lambda slot: self.families[slot].count, default=0)
        self._order = cupy.argsort(self.rows[leader])
        self.rows = [rows[self._order] for rows in self.rows]
        self.jacobians = cupy.empty((residual.size, sum(residual.dims) + 1, batch.count))
        self.jacobian_port = Port(self.jacobians.reshape(-1, batch.count).T)

    def upload(self, column: Floats) -> Array:
        """Data with a row for each factor, or one for all."""
        data = cupy.asarray(column)
        return data if len(data) == 1 else data.take(self._order, axis=0)


class Layout:
    """Every variable of a family in use has unknowns, so that one index finds its value and step.

    Those of the points come last. Those of fixed and unused variables are `held`.
    """

    def __init__(self, problem: Problem, points: Family | None) -> None:
        self.points = points
        self.factors = [Factors(batch, points) for batch in problem.batches]
        used = dict.fromkeys(family for own in self.factors for family in own.families)
        self.kept_families = [family for family in used if family is not points]
        self.families = self.kept_families + ([points] if points else [])
        self.first_unknown: dict[Family, int] = {}
        self.size = 0
        for family in self.families:
            self.first_unknown[family] = self.size
            self.size += family.count * family.space.dim
        self.kept_size = self.first_unknown[points] if points else self.size
        self.moves = {family: self._moves(problem, family) for family in self.families}
        self.held = cupy.empty(self.size, np.bool_)
        for family, moves in self.moves.items():
            held = self.rows_in(self.held, family)
            held[:] = ~moves[:, np.newaxis]
            if family.held is not None:
                held |= cupy.asarray(family.held)

    def _moves(self, problem: Problem, family: Family) -> Array:
        has_factor = cupy.zeros(family.count, np.bool_)
        for factors in self.factors:
            for own, rows in zip(factors.families, factors.rows, strict=True):
                if own is family:
                    has_factor[rows] = True
        return has_factor & cupy.asarray(problem.flags[family.variables] & FIXED == 0)

    def rows_in(self, vector: Array, family: Family) -> Array:
        """A view of a vector of unknowns, with a row for each of a family's variables."""
        first = self.first_unknown[family]
        dim = family.space.dim
        return vector[first : first + family.count * dim].reshape(family.count, dim)

    def unknowns(self, factors: Factors) -> Array:
        """The unknown of each column of J, with shape (columns, factors)."""
        parts = []
        for family, rows in zip(factors.families, factors.rows, strict=True):
            first = self.first_unknown[family]
            dim = family.space.dim
            parts.append(cupy.arange(first, first + dim)[:, None] + rows.astype(np.int64) * dim)
        return cupy.concatenate(parts)

    def port(self, vector: Array, factors: Factors, slot: int) -> Port:
        """Each factor's part of a vector of unknowns, for one of its variables."""
        return Port(self.rows_in(vector, factors.families[slot]), factors.rows[slot])
