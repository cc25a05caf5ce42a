"""The two ways to solve S x = -g on the GPU."""

import cupy
import cupyx
import numpy as np

from factree.backends.cuda.complement import Complement, DiagonalBlocks
from factree.backends.cuda.launch import Array, Launch, dot
from factree.linear.conjugate_gradients import ConjugateGradients
from factree.nonlinear.schur.reduced_system import most_iterations


class IterativeReduction:
    """Conjugate gradients, preconditioned by the diagonal blocks of S."""

    def __init__(self, complement: Complement) -> None:
        self._complement = complement
        layout = complement.layout
        self._diagonal, self._residual, self._solved = cupy.empty((3, layout.kept_size))
        self._blocks = {
            family: DiagonalBlocks(layout, family, self._diagonal, complement.shifts)
            for family in layout.kept_families
        }
        self._summation = Launch()
        self._preconditioner = Launch()
        for blocks in self._blocks.values():
            blocks.add_product(self._preconditioner, self._residual, self._solved)
        lowers = {family: blocks.lower for family, blocks in self._blocks.items()}
        inverses = None if complement.points is None else complement.points.inverses
        for sums in complement.sums:
            sums.add_blocks(self._summation, inverses, self._diagonal, lowers)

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

    def solve(self, gradient: Array) -> ConjugateGradients:
        complement = self._complement
        size = len(gradient)
        shifts = cupy.where(complement.layout.held[:size], 0.0, complement.shifts[:size])
        self._invert_blocks()
        most = most_iterations(size, complement.points is not None)
        return ConjugateGradients(
            lambda x: complement.multiply(x) + shifts * x,
            self._precondition,
            gradient,
            most,
            dot,
        )


class DenseReduction:
    """Forms S by one matrix product with a dense W, and factorises it with cuSOLVER."""

    def __init__(self, complement: Complement) -> None:
        self._complement = complement
        layout = complement.layout
        self._rows = cupy.empty((layout.kept_size, layout.size))  # [U W]

    def _form(self) -> Array:
        complement = self._complement
        size, width = self._rows.shape
        self._rows.fill(0)
        for factors in complement.layout.factors:
            unknowns = complement.layout.unknowns(factors)
            for own in map(factors.shape.columns, factors.shape.slots("kept")):
                products = sum(row[own, None] * row[:-1] for row in factors.jacobians)
                cupy.add.at(self._rows.ravel(), unknowns[own, None] * width + unknowns, products)
        matrix = self._rows[:, :size]
        couplings = self._rows[:, size:]
        if complement.points is None:
            return matrix
        count = len(complement.points.inverses)
        by_point = couplings.reshape(size, count, -1)
        inverses = complement.points.inverses.reshape(count, by_point.shape[2], -1)
        scaled = sum(by_point[:, :, k, None] * inverses[:, k] for k in range(by_point.shape[2]))
        return matrix + cupy.reshape(scaled, couplings.shape) @ couplings.T

    def solve(self, gradient: Array) -> Array:
        from cupyx.scipy.linalg import solve_triangular

        size = len(gradient)
        matrix = self._form()
        held = self._complement.layout.held[:size]
        everyone = cupy.arange(size)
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
