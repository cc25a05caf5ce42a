"""Products with H = [U W; W' V] and with S = U - W V^-1 W', from the stored Jacobians."""

from functools import cached_property

import cupy

from factree.backends.cuda.launch import Array, Launch, Port, dot, kernel_of
from factree.backends.cuda.layout import Layout
from factree.backends.cuda.programs import Part, block_product_program
from factree.backends.cuda.sums import sums_of
from factree.core.problem import Family
from factree.nonlinear.schur.steps import inverse_program


class DiagonalBlocks:
    """A symmetric block for each variable of a family, and minus its inverse after shifts."""

    def __init__(self, layout: Layout, family: Family, diagonal: Array, shifts: Array) -> None:
        self._layout = layout
        self._family = family
        size = family.space.dim
        self.lower = cupy.empty((family.count, size * (size - 1) // 2))
        self.inverses = cupy.empty((family.count, size * size))
        own_diagonal = layout.rows_in(diagonal, family)
        own_shifts = layout.rows_in(shifts, family)
        ports = [Port(own_diagonal), Port(self.lower), Port(own_shifts), Port(self.inverses)]
        self.determinants = cupy.ones((family.count, 1))
        ports.append(Port(self.determinants))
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
        self.sums = [sums_of(layout, factors) for factors in layout.factors]
        self._collect = self._product("kept", "point")
        self._spread = self._product("all", "kept")
        self.points = None
        self._move_points = Launch()
        self._summation = Launch()
        if layout.points is not None:
            self.points = DiagonalBlocks(layout, layout.points, self.diagonal, self.shifts)
            self.points.add_product(self._move_points, self._total, self._x)
        lower = None if self.points is None else self.points.lower
        for sums in self.sums:
            sums.add_gradient(self._summation, self.gradient, self.diagonal, lower)

    def _product(self, columns: Part, rows: Part) -> Launch:
        """What adds a block of H, times `_x`, to `_total`."""
        launch = Launch()
        for factors, sums in zip(self.layout.factors, self.sums, strict=True):
            sources = factors.shape.slots(columns)
            targets = factors.shape.slots(rows)
            if sources and targets:
                sums.add_product(launch, self._x, sources, self._total, targets)
        return launch

    @cached_property
    def _whole_product(self) -> Launch:
        return self._product("all", "all")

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
        self._x[: self.layout.kept_size] = kept
        self._total[:] = gradient
        self._collect.run()
        self._move_points.run()

    def reduced_gradient(self) -> Array:
        self._x[: self.layout.kept_size] = 0.0
        self._total[:] = self.gradient
        self._move_points.run()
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
        self._x[:] = vector
        self._total[:] = 0.0
        self._whole_product.run()
        return dot(vector, self._total)
