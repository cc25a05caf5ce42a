"""The two ways to solve S x = -g on the GPU."""

import itertools

import cupy
import cupyx
import numpy as np

from factree.batch.reduction import most_iterations
from factree.cuda.complement import Complement, DiagonalBlocks
from factree.cuda.launch import Array, Launch, Port, dot, kernel_of
from factree.cuda.layout import Factors, Layout
from factree.cuda.programs import reduced_blocks_program
from factree.linear.conjugate_gradients import minimize

# Forming S should take only milliseconds. Without points, conjugate gradients need so many
# iterations that a large dense matrix is still preferred.
_MOST_DENSE_PRODUCTS = 2e11
_MOST_DENSE_COUPLINGS = 1 << 27
_MOST_DENSE_UNKNOWNS = 20_000


def suits_dense(layout: Layout) -> bool:
    kept, couplings = layout.kept_size, layout.kept_size * (layout.size - layout.kept_size)
    return (
        kept <= _MOST_DENSE_UNKNOWNS
        and couplings <= _MOST_DENSE_COUPLINGS
        and kept * couplings <= _MOST_DENSE_PRODUCTS
    )


class IterativeReduction:
    """Conjugate gradients, preconditioned by the diagonal blocks of S."""

    def __init__(self, complement: Complement) -> None:
        self._complement, layout = complement, complement.layout
        self._diagonal, self._residual, self._solved = cupy.empty((3, layout.kept_size))
        self._blocks = {
            family: DiagonalBlocks(layout, family, self._diagonal, complement.shifts)
            for family in layout.kept_families
        }
        self._summation, self._preconditioner = Launch(), Launch()
        for blocks in self._blocks.values():
            blocks.add_product(self._preconditioner, self._residual, self._solved)
        for factors in layout.factors:
            shape, ports = factors.shape, [factors.jacobian_port]
            if complement.points is not None and shape.point_slot is not None:
                ports.append(Port(complement.points.inverses, factors.rows[shape.point_slot]))
            for slot in shape.kept_slots:
                lower = Port(self._blocks[factors.families[slot]].lower, factors.rows[slot])
                ports += [layout.port(self._diagonal, factors, slot), lower]
            if shape.kept_slots:
                self._summation.add(kernel_of(reduced_blocks_program, shape), ports, factors.count)

    def _invert_blocks(self) -> None:
        self._diagonal.fill(0)
        for blocks in self._blocks.values():
            blocks.lower.fill(0)
        self._summation.run()
        for blocks in self._blocks.values():
            blocks.invert()

    def _precondition(self, residual: Array) -> Array:
        self._residual[:] = residual
        self._preconditioner.run()
        return -self._solved

    def solve(self, gradient: Array, forcing: float) -> Array:
        complement, size = self._complement, len(gradient)
        shifts = cupy.where(complement.layout.held[:size], 0.0, complement.shifts[:size])
        self._invert_blocks()
        most = most_iterations(size, complement.points is not None)
        return minimize(
            lambda x: complement.multiply(x) + shifts * x,
            self._precondition,
            gradient,
            forcing,
            most,
            dot,
        )


class DenseReduction:
    """Forms S by one matrix product with a dense W, and factorises it with cuSOLVER."""

    def __init__(self, complement: Complement) -> None:
        self._complement, layout = complement, complement.layout
        self._rows = cupy.empty((layout.kept_size, layout.size))  # [U W]

    def _unknowns(self, factors: Factors, slot: int) -> Array:
        """With shape (dim, factors)."""
        family = factors.families[slot]
        first, dim = self._complement.layout.first_unknown[family], family.space.dim
        return cupy.arange(first, first + dim)[:, None] + factors.rows[slot].astype(np.int64) * dim

    def _add(self, factors: Factors) -> None:
        shape, width = factors.shape, self._rows.shape[1]
        starts = [0, *itertools.accumulate(shape.dims)]
        columns = cupy.concatenate([self._unknowns(factors, s) for s in range(len(shape.dims))])
        for slot in shape.kept_slots:
            own = slice(starts[slot], starts[slot + 1])
            products = sum(row[own, None] * row[:-1] for row in factors.jacobians)
            cupy.add.at(self._rows.ravel(), columns[own, None] * width + columns, products)

    def _form(self) -> Array:
        complement, size = self._complement, len(self._rows)
        self._rows.fill(0)
        for factors in complement.layout.factors:
            self._add(factors)
        matrix, couplings = self._rows[:, :size], self._rows[:, size:]
        if complement.points is None:
            return matrix
        count = len(complement.points.inverses)
        by_point = couplings.reshape(size, count, -1)
        inverses = complement.points.inverses.reshape(count, by_point.shape[2], -1)
        scaled = sum(by_point[:, :, k, None] * inverses[:, k] for k in range(by_point.shape[2]))
        return matrix + cupy.reshape(scaled, couplings.shape) @ couplings.T

    def solve(self, gradient: Array, forcing: float) -> Array:
        from cupyx.scipy.linalg import solve_triangular

        size, matrix = len(gradient), self._form()
        held, everyone = self._complement.layout.held[:size], cupy.arange(size)
        matrix = cupy.where(held[:, None] | held, 0.0, matrix)
        matrix[everyone, everyone] += cupy.where(held, 1.0, self._complement.shifts[:size])
        downhill = cupy.where(held, 0.0, -gradient)
        try:
            with cupyx.errstate(linalg="raise"):
                root = cupy.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:  # rounding made it indefinite
            return cupy.linalg.solve(matrix, downhill)
        half = solve_triangular(root, downhill, lower=True)
        return solve_triangular(root, half, lower=True, trans="T")
