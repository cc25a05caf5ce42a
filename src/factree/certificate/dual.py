"""Lower bounds on the chordal objective trace(X' M X), by Lagrangian duality.

Take any symmetric Lambda with a diagonal block for each rotation. If M - Lambda is positive
semidefinite, no poses have an objective below trace(Lambda), since their rotations are orthogonal.
The multipliers of a stationary point have the point's own objective as their trace.
"""

import functools
import math
from typing import Any

import numpy as np

from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.certificate.objective import Edges, residual_column
from factree.geometry.matrices import dot
from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, analyze
from factree.linear.records import record_shapes, run_records
from factree.runtime.arrays import Floats
from factree.symbolic.graph import Lists

_GAP_RATIO = 1.05  # how closely the least gap that can be proved is bracketed
_GAP_GROWTH = 100.0
_WIDEST_GAP = 1e8  # of the sum of the weights
_INVERSE_ITERATIONS = 8


@functools.cache
def _edge_kernel(size: int, height: int, rank: int) -> Compiled:
    """Ports: both blocks, T' and the roots; an edge's record of M - Lambda, and its trace."""
    tape = Tape()
    a, b = (tape.inputs(port, height * rank) for port in (0, 1))
    data = tape.inputs(2, height * height), tape.inputs(3, height), size
    units = np.eye(2 * height).tolist()
    slopes = [residual_column(unit[:height], unit[height:], *data) for unit in units]
    residuals = [residual_column(a[k::rank], b[k::rank], *data) for k in range(rank)]
    gradients = [[dot(slope, residual) for residual in residuals] for slope in slopes]
    rows = [block[first : first + rank] for block in (a, b) for first in range(0, len(a), rank)]

    def multiplier(i: int, j: int) -> Any:
        if i // height != j // height or max(i % height, j % height) >= size:
            return 0.0
        return (dot(gradients[i], rows[j]) + dot(gradients[j], rows[i])) / 2

    width = 2 * height
    record = [
        dot(slopes[i], slopes[j]) - multiplier(i, j) for i in range(width) for j in range(i + 1)
    ]
    trace = sum(multiplier(i, i) for i in range(width))
    return compile_program(Program(4, [record + [0.0] * (width + 1), [trace]], frozenset({0, 1})))


class Dual:
    """The matrix M - Lambda of a connected graph, with the first translation held at the origin."""

    def __init__(self, edges: Edges, count: int, threads: int) -> None:
        self._edges = edges
        edge_count, height = edges.roots.shape
        ends = np.column_stack([edges.a, edges.b]).ravel()
        factors = Lists(np.arange(0, len(ends) + 1, 2, dtype=np.int32), ends)
        sizes = np.full(count, height, np.int32)
        shapes = record_shapes([(edge_count, (height, height))])
        symbolic = analyze(find_cliques(factors, sizes), factors, sizes, shapes, threads)
        self._cholesky = cholesky = Cholesky(symbolic)
        self._unknowns = symbolic.layout.first_unknown[:count, np.newaxis] + np.arange(height)
        self._rotations = self._unknowns[:, : edges.dimension]
        self._held = self._unknowns[0, edges.dimension :]
        self._records = run_records(shapes, cholesky.records.values, 0)
        self._threads = threads
        self.trace = 0.0
        """Of Lambda."""
        self.set_multipliers(np.zeros((count, height, edges.dimension)))
        # A shift in proportion to the diagonal stays above the rounding of very strong edges.
        self._scale = cholesky.diagonal()[self._rotations]
        self.total_weight = float(self._scale.sum())

    def set_multipliers(self, blocks: Floats) -> None:
        """Those that come nearest to making these blocks stationary."""
        edges = self._edges
        count, height, rank = blocks.shape
        rows = np.ascontiguousarray(blocks).reshape(count, -1)
        traces = np.empty((len(edges.a), 1))
        ports = [Port(rows, edges.a), Port(rows, edges.b)]
        ports += Port(edges.transforms.reshape(len(traces), -1)), Port(edges.roots)
        ports += Port(self._records), Port(traces)
        code = _edge_kernel(edges.dimension, height, rank)
        Launch().add(code, ports, len(traces)).run(self._threads)
        self.trace = float(traces.sum())

    def with_best_translations(self, blocks: Floats) -> Floats:
        """Lambda's trace is off by the translations' gradient times their length, which is long."""
        edges = self._edges
        if blocks.shape[1] == edges.dimension:
            return blocks
        cholesky = self._cholesky
        cholesky.pivoting.shifts[self._rotations] = cholesky.pivoting.shifts[self._held] = np.inf
        cholesky.factorize()
        moved = blocks.copy()
        places = self._unknowns[:, -1]
        for column, pulls in enumerate(edges.residuals(blocks)[:, -1].T * edges.roots[:, -1]):
            at_a, at_b = (
                np.bincount(places[end], pulls, self._unknowns.size) for end in (edges.a, edges.b)
            )
            cholesky.replace_gradient(np.subtract(at_b, at_a, dtype=np.float64))
            moved[:, -1, column] += cholesky.solve()[places]
        return moved

    def proves(self, gap: float) -> bool:
        """Whether `trace - gap` is a lower bound: whether Lambda, lowered by so much, passes."""
        shifts = self._cholesky.pivoting.shifts
        shifts[self._rotations] = self._scale * (gap / self.total_weight)
        shifts[self._held] = np.inf
        self._cholesky.factorize()
        return self._cholesky.pivots().held_count == len(self._held)

    def least_gap(self, too_small: float) -> float:
        """By bisection, which leaves the matrix factorised for it. Infinite if none is proved."""
        enough = _GAP_GROWTH * too_small
        while not self.proves(enough):
            if not 0 < enough < _WIDEST_GAP * self.total_weight:
                return math.inf
            too_small = enough
            enough *= _GAP_GROWTH
        while enough > _GAP_RATIO * too_small:
            middle = math.sqrt(enough * too_small)
            if self.proves(middle):
                enough = middle
            else:
                too_small = middle
        return enough if self.proves(enough) else math.inf

    def least_eigenvector(self) -> Floats:
        """A row for each pose, by inverse iteration with the factor that `least_gap` left."""
        vector = np.random.default_rng(0).normal(size=self._unknowns.size)
        for _ in range(_INVERSE_ITERATIONS):
            pull = np.zeros(len(vector))
            pull[self._rotations] = self._scale * vector[self._rotations]
            self._cholesky.replace_gradient(pull)
            vector = self._cholesky.solve()
            vector /= abs(vector[self._rotations]).max()
        return vector.take(self._unknowns)
