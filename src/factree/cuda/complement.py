"""Products with H = [U W; W' V] and with S = U - W V^-1 W', from the stored Jacobians."""

from collections.abc import Callable
from functools import cached_property

import cupy

from factree.batch.schur_system import inverse_program
from factree.cuda.launch import Array, Launch, Port, dot, kernel_of
from factree.cuda.layout import Layout
from factree.cuda.programs import Shape, block_product_program, gradient_program, product_program
from factree.model.problem import Family

Slots = Callable[[Shape], tuple[int, ...]]


def _all_slots(shape: Shape) -> tuple[int, ...]:
    return tuple(range(len(shape.dims)))


def _kept_slots(shape: Shape) -> tuple[int, ...]:
    return shape.kept_slots


def _point_slots(shape: Shape) -> tuple[int, ...]:
    return () if shape.point_slot is None else (shape.point_slot,)


class DiagonalBlocks:
    """A symmetric block for each variable of a family, and minus its inverse after shifts."""

    def __init__(self, layout: Layout, family: Family, diagonal: Array, shifts: Array) -> None:
        self._layout, self._family, size = layout, family, family.space.dim
        self.lower = cupy.empty((family.count, size * (size - 1) // 2))
        self.inverses = cupy.empty((family.count, size * size))
        own_diagonal, own_shifts = layout.rows_in(diagonal, family), layout.rows_in(shifts, family)
        ports = [Port(own_diagonal), Port(self.lower), Port(own_shifts), Port(self.inverses)]
        self.invert = Launch().add(kernel_of(inverse_program, size), ports, family.count).run

    def add_product(self, launch: Launch, vector: Array, product: Array) -> None:
        """Let `launch` set the family's part of `product` to `inverses` times that of `vector`."""
        family = self._family
        ports = [Port(self._layout.rows_in(array, family)) for array in (vector, product)]
        kernel = kernel_of(block_product_program, family.space.dim)
        launch.add(kernel, [Port(self.inverses), *ports], family.count)


class Complement:
    """Without points, S is H. `shifts` are added to H's diagonal; an infinite one holds."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        vectors = cupy.zeros((5, layout.size))
        self.gradient, self.diagonal, self.shifts, self._x, self._total = vectors
        self._follow = self._product(_kept_slots, _point_slots)
        self.points = None
        if layout.points is not None:
            self.points = DiagonalBlocks(layout, layout.points, self.diagonal, self.shifts)
            self.points.add_product(self._follow, self._total, self._x)
        self._spread = self._product(_all_slots, _kept_slots)
        self._summation = Launch()
        for factors in layout.factors:
            shape, ports = factors.shape, [factors.jacobian_port]
            for slot in _all_slots(shape):
                ports += [layout.port(v, factors, slot) for v in (self.gradient, self.diagonal)]
            if self.points is not None and shape.point_slot is not None:
                ports.append(Port(self.points.lower, factors.rows[shape.point_slot]))
            self._summation.add(kernel_of(gradient_program, shape), ports, factors.count)

    def _product(self, sources_of: Slots, targets_of: Slots) -> Launch:
        """What adds some blocks of H, times `_x`, to `_total`."""
        layout, launch = self.layout, Launch()
        for factors in layout.factors:
            sources, targets = sources_of(factors.shape), targets_of(factors.shape)
            if sources and targets:
                ports = [factors.jacobian_port]
                ports += [layout.port(self._x, factors, slot) for slot in sources]
                ports += [layout.port(self._total, factors, slot) for slot in targets]
                kernel = kernel_of(product_program, factors.shape, sources, targets)
                launch.add(kernel, ports, factors.count)
        return launch

    @cached_property
    def _whole_product(self) -> Launch:
        return self._product(_all_slots, _all_slots)

    def sum_factors(self) -> None:
        """Set the gradient, H's diagonal and V from the Jacobians."""
        self.gradient.fill(0)
        self.diagonal.fill(0)
        if self.points is not None:
            self.points.lower.fill(0)
        self._summation.run()
        cupy.copyto(self.gradient, 0.0, where=self.layout.held)

    def _eliminate(self, kept: Array | float, gradient: Array | float) -> None:
        """Set `_x` to `kept`, and the points' steps that are best for it."""
        self._x[: self.layout.kept_size], self._total[:] = kept, gradient
        self._follow.run()

    def reduced_gradient(self) -> Array:
        self._eliminate(0.0, self.gradient)
        self._spread.run()
        return self._total[: self.layout.kept_size].copy()

    def multiply(self, kept: Array) -> Array:
        """S times a vector, without the kept variables' shifts. The next call overwrites it."""
        self._eliminate(kept, 0.0)
        self._spread.run()
        return self._total[: self.layout.kept_size]

    def substitute_back(self, kept: Array) -> Array:
        """The whole step, given that of the kept variables."""
        self._eliminate(kept, self.gradient)
        return self._x.copy()

    def curvature(self, vector: Array) -> float:
        self._x[:], self._total[:] = vector, 0.0
        self._whole_product.run()
        return dot(vector, self._total)
