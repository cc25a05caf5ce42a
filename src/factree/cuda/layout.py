"""A problem's unknowns and factors, as they lie on the GPU."""

from typing import Any

import cupy
import numpy as np

from factree.cuda.launch import Array, Port, kernel_of
from factree.cuda.programs import Shape, factor_program
from factree.errors import DeviceError
from factree.linear.front import Floats
from factree.model.problem import Batch, Family, Problem
from factree.model.residual import Output
from factree.model.table import FIXED

_LARGEST_POINT = 4
_LARGEST_VARIABLE = 24  # the inverse of its block is unrolled


def _require_supported(batch: Batch) -> None:
    residual = batch.form.residual
    if not residual.is_traced:
        fault = "is given as a matrix, not as a function"
    elif max(residual.dims) > _LARGEST_VARIABLE:
        fault = f"has a variable of over {_LARGEST_VARIABLE} components"
    else:
        return
    raise DeviceError(f'{batch.describe(0)} {fault}, so it cannot run on a GPU. Use device="cpu".')


def point_family(problem: Problem) -> Family | None:
    """The family to eliminate first: most of the variables, small, and never two in a factor."""
    used = [[family for family, _ in batch.variables] for batch in problem.batches]
    families = [f for f in problem.families.values() if any(f in own for own in used)]
    if not families:
        return None
    commonest = max(families, key=lambda family: family.count)
    is_apart = all(own.count(commonest) <= 1 for own in used)
    is_most = 2 * commonest.count >= sum(family.count for family in families)
    return commonest if is_apart and is_most and commonest.space.dim <= _LARGEST_POINT else None


class Factors:
    """A batch and its Jacobians, stored so that neighbouring threads read neighbouring numbers.

    It is sorted by a kept variable, such as the camera, so that a warp mostly adds to one place.
    """

    def __init__(self, batch: Batch, points: Family | None) -> None:
        _require_supported(batch)
        self._batch, self.count = batch, batch.count
        self.families = [family for family, _ in batch.variables]
        point_slot = self.families.index(points) if points in self.families else None
        residual = batch.form.residual
        self.shape = Shape(residual.size, residual.dims, point_slot)
        self.rows = [cupy.asarray(np.ascontiguousarray(rows)) for _, rows in batch.variables]
        leader = max(self.shape.kept_slots, key=lambda slot: self.families[slot].count, default=0)
        self._order = cupy.argsort(self.rows[leader])
        self.rows = [rows[self._order] for rows in self.rows]
        self.jacobians = cupy.empty((residual.size, sum(residual.dims) + 1, batch.count))

    @property
    def jacobian_port(self) -> Port:
        return Port(self.jacobians.reshape(-1, self.count).T)

    def input_ports(self, host_values: Floats, values: Array) -> list[Port]:
        """Uploads the data that `kernel` reads beside `values`."""
        variables, ports = zip(self.families, self.rows, strict=True), []
        for array, index in self._batch.ports(host_values):
            if index is None:
                data = cupy.asarray(array)
                ports.append(Port(data if len(data) == 1 else data.take(self._order, axis=0)))
            else:
                family, rows = next(variables)
                ports.append(Port(family.rows_in(values), rows))
        return ports

    def kernel(self, output: Output) -> Any:
        shifts = tuple(family.shifts for family in self.families)
        return kernel_of(factor_program, self._batch.form, output, shifts)  # type: ignore[arg-type]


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
        first, dim = self.first_unknown[family], family.space.dim
        return vector[first : first + family.count * dim].reshape(family.count, dim)

    def port(self, vector: Array, factors: Factors, slot: int) -> Port:
        """Each factor's part of a vector of unknowns, for one of its variables."""
        return Port(self.rows_in(vector, factors.families[slot]), factors.rows[slot])
