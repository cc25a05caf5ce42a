"""Conjugate gradients, with a block Jacobi preconditioner, on a system of records."""

from collections.abc import Callable

import numpy as np

from factree.linear.records import Records, dot, record_entry
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import LANE_BITS, LANES
from factree.runtime.kernel import inline, kernel

_LEAST_PIVOT = 1e-14  # of its diagonal entry
_LEAST_ITERATIONS = 3
_LEAST_EIGENVALUE = 1e-6  # that the preconditioned H is taken to have


@inline
def _entry(size: int, row: int, column: int) -> int:
    """A block is stored in strips of LANES rows, each column after column."""
    return ((row >> LANE_BITS) * size + column) * LANES + (row & (LANES - 1))


@kernel
def _add_diagonal_blocks(records: Records, block_of: Indices, blocks: Floats) -> None:
    """`block_of` has, at each variable's first unknown, the start of its block."""
    shapes = records.shapes
    for index in range(len(shapes.runs)):
        run = shapes.runs[index]
        first_slot = records.unknowns.start[run.first_factor]
        for factor in range(run.count):
            record = run.first_record + factor * run.record_size
            column = 0
            for slot in range(run.arity):
                first = records.unknowns.items[first_slot + factor * run.arity + slot]
                size = shapes.slot_sizes[run.first_slot + slot]
                for i in range(size if first != NONE else 0):
                    at = record + record_entry(column + i, column)
                    for j in range(i + 1):
                        blocks[block_of[first] + _entry(size, i, j)] += records.values[at + j]
                column += size


@kernel
def _factorize_blocks(firsts: Indices, starts: Indices, shifts: Floats, blocks: Floats) -> None:
    """In place, with reciprocals on the diagonal. A useless pivot gives a column of zeros."""
    for variable in range(len(firsts) - 1):
        size = firsts[variable + 1] - firsts[variable]
        at = starts[variable]
        for j in range(size):
            root = 0.0
            for i in range(j, size):
                value = entry = blocks[at + _entry(size, i, j)]
                for k in range(j):
                    value -= blocks[at + _entry(size, i, k)] * blocks[at + _entry(size, j, k)]
                if i == j:
                    value += shifts[firsts[variable] + j]
                    root = 1 / np.sqrt(value) if value > _LEAST_PIVOT * abs(entry) else 0.0
                blocks[at + _entry(size, i, j)] = root if i == j else value * root


@kernel
def _solve_blocks(firsts: Indices, starts: Indices, blocks: Floats, x: Floats) -> None:
    for variable in range(len(firsts) - 1):
        first = firsts[variable]
        at = starts[variable]
        size = firsts[variable + 1] - first
        for i in range(size):
            value = x[first + i]
            for k in range(i):
                value -= blocks[at + _entry(size, i, k)] * x[first + k]
            x[first + i] = value * blocks[at + _entry(size, i, i)]
        for i in range(size - 1, -1, -1):
            value = x[first + i]
            for k in range(i + 1, size):
                value -= blocks[at + _entry(size, k, i)] * x[first + k]
            x[first + i] = value * blocks[at + _entry(size, i, i)]


class BlockJacobi:
    """The inverse of the diagonal blocks of H + B + diag(shifts), for H in records and B given.

    An unknown whose shift is infinite gets zeros, so conjugate gradients never move it.
    """

    def __init__(
        self, records: Records, firsts: Indices, starts: Indices, blocks: Floats, shifts: Floats
    ) -> None:
        block_of = np.zeros(len(shifts), np.int32)
        block_of[firsts[:-1]] = starts[:-1]
        _add_diagonal_blocks(records, block_of, blocks)
        _factorize_blocks(firsts, starts, shifts, blocks)
        self._factor = firsts, starts, blocks

    def __call__(self, vector: Floats) -> Floats:
        solved = vector.copy()
        _solve_blocks(*self._factor, solved)
        return solved


class ConjugateGradients:
    """Lowers g' x + x' H x / 2 from x = 0, in runs of which each goes on where the last stopped."""

    def __init__(
        self,
        multiply: Callable[[Floats], Floats],
        precondition: Callable[[Floats], Floats],
        gradient: Floats,
        most_iterations: int,
        dot: Callable[[Floats, Floats], float] = dot,
    ) -> None:
        self._multiply = multiply
        self._precondition = precondition
        self._dot = dot
        self._most_iterations = most_iterations
        self.x = np.zeros_like(gradient)
        self._residual = -gradient
        self._direction = precondition(self._residual)
        self._square = dot(self._residual, self._direction)
        self._count = 0
        self._gained = self._last_gain = 0.0

    def _iterate(self) -> bool:
        """False if there is no more to do, or if rounding makes H look indefinite."""
        if not self._square > 0 or self._count == self._most_iterations:
            return False
        product = self._multiply(self._direction)
        curvature = self._dot(self._direction, product)
        if not curvature > 0:
            self._square = 0.0
            return False
        length = self._square / curvature
        self.x += length * self._direction
        self._count += 1
        self._last_gain = length * self._square / 2
        self._gained += self._last_gain
        self._residual -= length * product
        preconditioned = self._precondition(self._residual)
        earlier = self._square
        self._square = self._dot(self._residual, preconditioned)
        self._direction = preconditioned + (self._square / earlier) * self._direction
        return True

    def _has_slowed(self, forcing: float) -> bool:
        """Whether the last iteration gained under `forcing` times the mean gain of all
        (Nash and Sofer, 1990)."""
        is_slow = self._count * self._last_gain < forcing * self._gained
        return is_slow and self._count >= _LEAST_ITERATIONS

    def run(self, forcing: float) -> Floats:
        while not self._has_slowed(forcing) and self._iterate():
            pass
        return self.x

    def refine(self, negligible: float, forcing: float) -> Floats:
        """Go on until what is left to gain is negligible, or else as `run` once more is found.

        Slow progress proves nothing, since the iteration stalls before it finds a soft direction.
        What is left is at most the preconditioned residual's square over the least eigenvalue.
        """
        earlier = self._gained
        while self._square / 2 > _LEAST_EIGENVALUE * negligible and self._iterate():
            if self._gained > earlier + negligible and self._has_slowed(forcing):
                break
        return self.x
