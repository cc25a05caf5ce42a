"""What a batch's Jacobians add to vectors of unknowns, and to each variable's block of H or S.

A block is kept as its diagonal, in a vector of unknowns, and a row for its lower triangle.
"""

from collections.abc import Mapping

import cupy
import numpy as np

from factree.backends.cuda.launch import Array, Launch, Port, kernel_of
from factree.backends.cuda.layout import Factors, Layout
from factree.backends.cuda.programs import gradient_program, product_program, reduced_blocks_program
from factree.core.problem import Family

Slots = tuple[int, ...]


class UnrolledSums:
    """By traced programs, with a thread for each factor."""

    def __init__(self, layout: Layout, factors: Factors) -> None:
        self._layout = layout
        self._factors = factors
        self._shape = factors.shape

    def _port(self, vector: Array, slot: int) -> Port:
        return self._layout.port(vector, self._factors, slot)

    def _add(self, launch: Launch, kernel: object, ports: list[Port]) -> None:
        launch.add(kernel, [self._factors.jacobian_port, *ports], self._factors.count)

    def add_gradient(self, launch: Launch, gradient: Array, diagonal: Array, lower: Array) -> None:
        """J' r, the diagonal of J' J, and the point's lower triangle."""
        shape = self._shape
        ports = [self._port(v, slot) for slot in shape.slots("all") for v in (gradient, diagonal)]
        ports += [Port(lower, self._factors.rows[slot]) for slot in shape.slots("point")]
        self._add(launch, kernel_of(gradient_program, shape), ports)

    def add_product(
        self, launch: Launch, x: Array, sources: Slots, total: Array, targets: Slots
    ) -> None:
        """J' J x, with the columns of `sources` and the rows of `targets`."""
        ports = [self._port(x, slot) for slot in sources]
        ports += [self._port(total, slot) for slot in targets]
        self._add(launch, kernel_of(product_program, self._shape, sources, targets), ports)

    def add_blocks(
        self, launch: Launch, inverses: Array, diagonal: Array, lowers: Mapping[Family, Array]
    ) -> None:
        """The kept variables' blocks of S, given -V^-1."""
        factors = self._factors
        shape = self._shape
        ports = [Port(inverses, factors.rows[slot]) for slot in shape.slots("point")]
        for slot in shape.slots("kept"):
            lower = Port(lowers[factors.families[slot]], factors.rows[slot])
            ports += [self._port(diagonal, slot), lower]
        if shape.slots("kept"):
            self._add(launch, kernel_of(reduced_blocks_program, shape), ports)


class LoopedSums:
    """The same by array operations, for factors that are too wide to unroll."""

    def __init__(self, layout: Layout, factors: Factors) -> None:
        self._factors = factors
        self._shape = factors.shape
        self._unknowns = layout.unknowns(factors)
        self._matrices = factors.jacobians[:, :-1]
        self._residuals = factors.jacobians[:, -1]

    def _mask(self, slots: Slots) -> Array:
        chosen = np.isin(self._shape.slots("all"), slots).repeat(self._shape.dims)
        return cupy.asarray(chosen[:, np.newaxis])

    def _spread(self, change: Array, total: Array, mask: Array | float) -> None:
        cupy.add.at(total, self._unknowns, (self._matrices * change[:, None]).sum(axis=0) * mask)

    def _multiply(self, x: Array, sources: Array, total: Array, targets: Array) -> None:
        self._spread((self._matrices * (x[self._unknowns] * sources)).sum(axis=1), total, targets)

    def _sum_diagonal(self, diagonal: Array, columns: slice) -> None:
        own = self._matrices[:, columns]
        cupy.add.at(diagonal, self._unknowns[columns], (own * own).sum(axis=0))

    def _sum_lower(self, lower: Array, slot: int) -> None:
        own = self._matrices[:, self._shape.columns(slot)]
        rows, columns = map(cupy.asarray, np.tril_indices(own.shape[1], -1))
        if len(rows):
            products = (own[:, rows] * own[:, columns]).sum(axis=0)
            cupy.add.at(lower, self._factors.rows[slot], products.T)

    def add_gradient(self, launch: Launch, gradient: Array, diagonal: Array, lower: Array) -> None:
        launch.call(self._spread, self._residuals, gradient, 1.0)
        launch.call(self._sum_diagonal, diagonal, slice(None))
        for slot in self._shape.slots("point"):
            launch.call(self._sum_lower, lower, slot)

    def add_product(
        self, launch: Launch, x: Array, sources: Slots, total: Array, targets: Slots
    ) -> None:
        launch.call(self._multiply, x, self._mask(sources), total, self._mask(targets))

    def add_blocks(
        self, launch: Launch, inverses: Array, diagonal: Array, lowers: Mapping[Family, Array]
    ) -> None:
        """Those of U stand in for those of S, since they only precondition."""
        for slot in self._shape.slots("kept"):
            launch.call(self._sum_diagonal, diagonal, self._shape.columns(slot))
            launch.call(self._sum_lower, lowers[self._factors.families[slot]], slot)


def sums_of(layout: Layout, factors: Factors) -> UnrolledSums | LoopedSums:
    return (LoopedSums if factors.batch.form.is_wide else UnrolledSums)(layout, factors)
