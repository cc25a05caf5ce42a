"""Finds the factors' costs and Jacobians on the GPU."""

from typing import Any

import cupy

from factree.backends.cuda.launch import Array, Launch, Port, kernel_of
from factree.backends.cuda.layout import Factors, Layout
from factree.backends.cuda.programs import factor_program, indexed_coordinates_program
from factree.core.dense_factor import DenseResidual
from factree.core.grid import Grid, GridSpace
from factree.runtime.arrays import Floats


class _DenseFactors:
    """Linear factors and marginal priors: traced coordinates of each variable, times a matrix."""

    def __init__(self, factors: Factors, is_relative: bool, values: Array, costs: Array) -> None:
        self._factors = factors
        self._costs = costs
        batch = factors.batch
        origins, matrices = map(factors.upload, batch.columns.arguments[len(factors.families) :])
        self._weights = factors.upload(batch.weights)[:, 0]
        self._matrices = matrices.reshape(len(matrices), factors.shape.height, -1).transpose(
            1, 2, 0
        )
        self._slopes: list[
            Array
        ] = []  # by slot: (coordinate, [by it, by the frame, value], factor)
        self._find_slopes = Launch()
        first = 0
        leader = factors.families[0]
        for slot, (family, rows) in enumerate(zip(factors.families, factors.rows, strict=True)):
            space = family.space
            frame = (leader.space, leader.in_world_axes) if is_relative and slot else None
            slopes = cupy.empty(
                (space.dim, space.dim + (frame[0].dim if frame else 0) + 1, len(rows))
            )
            ports = [Port(family.rows_in(values), rows), Port(origins[:, first:])]
            ports += (
                Port(leader.rows_in(values), factors.rows[0]),
                Port(slopes.reshape(-1, len(rows)).T),
            )
            kernel = kernel_of(indexed_coordinates_program, space, family.in_world_axes, frame)
            self._find_slopes.add(kernel, ports, factors.count)
            self._slopes.append(slopes)
            first += space.size

    def evaluate(self) -> Array:
        """Returns the residuals."""
        self._find_slopes.run()
        coordinates = cupy.concatenate([slopes[:, -1] for slopes in self._slopes])
        residuals = (self._matrices[:, :-1] * coordinates).sum(axis=1) + self._matrices[:, -1]
        self._costs[:, 0] = self._weights * (residuals * residuals).sum(axis=0) / 2
        return residuals

    def linearize(self) -> None:
        jacobians = self._factors.jacobians
        shape = self._factors.shape
        jacobians[:, -1] = self.evaluate()
        for slot, slopes in enumerate(self._slopes):
            own = shape.columns(slot)
            dim = shape.dims[slot]
            chained = (self._matrices[:, own, None] * slopes[:, :-1]).sum(axis=1)
            jacobians[:, own] = chained[:, :dim]
            jacobians[:, : chained.shape[1] - dim] += chained[:, dim:]
        jacobians *= cupy.sqrt(self._weights)


def _input_ports(
    factors: Factors, host_values: Floats, values: Array, samples: dict[Grid, Array]
) -> list[Port]:
    """`samples` holds the grids that are on the GPU, and must last as long as the ports."""
    variables = zip(factors.families, factors.rows, strict=True)
    ports = []
    for array, index in factors.batch.ports(host_values):
        if index is None:
            ports.append(Port(factors.upload(array)))
        else:
            family, rows = next(variables)
            ports.append(Port(family.rows_in(values), rows))
    for slot, space in enumerate(factors.batch.form.residual.spaces):
        if isinstance(space, GridSpace):
            if space.grid not in samples:
                samples[space.grid] = cupy.asarray(space.grid.values)
            description = space.grid.description.copy()
            description[0, 0] = samples[space.grid].data.ptr
            ports[slot] = Port(factors.upload(description))
    return ports


class DeviceEvaluator:
    """At whatever the array `values` holds when it is asked."""

    def __init__(self, layout: Layout, host_values: Floats, values: Array) -> None:
        self._costs = cupy.empty((sum(factors.count for factors in layout.factors), 1))
        self._samples: dict[Grid, Array] = {}
        self._evaluator = Launch()
        self._linearizer = Launch()
        first = 0
        for factors in layout.factors:
            costs = self._costs[first : first + factors.count]
            form: Any = factors.batch.form
            first += factors.count
            if isinstance(form.residual, DenseResidual):
                dense = _DenseFactors(factors, form.residual.is_relative, values, costs)
                self._evaluator.call(dense.evaluate)
                self._linearizer.call(dense.linearize)
                continue
            ports = _input_ports(factors, host_values, values, self._samples)
            shifts = tuple(family.in_world_axes for family in factors.families)
            kernel = kernel_of(factor_program, form, "cost", shifts)
            self._evaluator.add(kernel, [*ports, Port(costs)], factors.count)
            kernel = kernel_of(factor_program, form, "jacobian", shifts)
            self._linearizer.add(
                kernel, [*ports, factors.jacobian_port, Port(costs)], factors.count
            )

    @property
    def costs(self) -> Array:
        return self._costs[:, 0]

    def cost(self) -> float:
        self._evaluator.run()
        return float(self._costs.sum())

    def linearize(self) -> float:
        """Fills the factors' Jacobians, and returns the cost."""
        self._linearizer.run()
        return float(self._costs.sum())
