"""Lower bounds on the chordal objective trace(X' M X), by Lagrangian duality.

Take any symmetric Lambda with a diagonal block for each rotation. If M - Lambda is positive
semidefinite, no poses have an objective below trace(Lambda), since their rotations are orthogonal.
The multipliers of a stationary point have the point's own objective as their trace.
"""

import math

import numpy as np
import scipy.sparse

from factree.certificate.objective import Edges
from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, analyze
from factree.linear.records import record_shapes, run_records
from factree.runtime.arrays import Floats
from factree.symbolic.graph import Lists

_GAP_RATIO = 1.05  # how closely the least gap that can be proved is bracketed
_INVERSE_ITERATIONS = 8


def _write_lower(records: Floats, matrices: Floats) -> None:
    rows, columns = np.tril_indices(matrices.shape[-1])
    records[:, : len(rows)] = matrices[:, rows, columns]
    records[:, len(rows) :] = 0.0


class Dual:
    """The matrix M - Lambda of a connected graph, with the first translation held at the origin."""

    def __init__(self, edges: Edges, count: int, threads: int) -> None:
        self._edges = edges
        edge_count, height = edges.roots.shape
        items = np.concatenate([np.column_stack([edges.a, edges.b]).ravel(), np.arange(count)])
        starts = np.append(np.arange(0, 2 * edge_count, 2), 2 * edge_count + np.arange(count + 1))
        factors = Lists(starts.astype(np.int32), items.astype(np.int32))
        sizes = np.full(count, height, np.int32)
        shapes = record_shapes([(edge_count, (height, height)), (count, (height,))])
        symbolic = analyze(find_cliques(factors, sizes), factors, sizes, shapes, threads)
        self._cholesky = cholesky = Cholesky(symbolic)
        self._unknowns = symbolic.layout.first_unknown[:count, np.newaxis] + np.arange(height)
        self._rotations = self._unknowns[:, : edges.dimension]
        self._held = self._unknowns[0, edges.dimension :]
        ones = np.ones(2 * edge_count)
        self._sum_ends = scipy.sparse.csc_array(
            (ones, factors.items[: len(ones)], np.arange(len(ones) + 1)), (count, len(ones))
        )

        identities = np.broadcast_to(np.eye(height), edges.transforms.shape)
        jacobians = np.concatenate([-edges.transforms, identities], axis=2)
        jacobians *= edges.roots[..., np.newaxis]
        self._transposes = np.ascontiguousarray(jacobians.mT)
        _write_lower(run_records(shapes, cholesky.records.values, 0), self._transposes @ jacobians)
        self._multiplier_records = run_records(shapes, cholesky.records.values, 1)
        self._multiplier_records[:] = 0.0
        # A shift in proportion to the diagonal stays above the rounding of very strong edges.
        self._scale = cholesky.diagonal()[self._rotations]
        self.total_weight = float(self._scale.sum())
        self._widest_gap = 0.0
        self.trace = 0.0
        """Of Lambda."""

    def _times(self, blocks: Floats) -> Floats:
        """M X"""
        pulls = (self._transposes @ self._edges.residuals(blocks)).reshape(-1, blocks[0].size)
        product: Floats = self._sum_ends @ pulls
        return product.reshape(blocks.shape)

    def _with_best_translations(self, blocks: Floats) -> Floats:
        """Lambda's trace is off by the translations' gradient times their length, which is long."""
        cholesky = self._cholesky
        cholesky.pivoting.shifts[self._rotations] = cholesky.pivoting.shifts[self._held] = np.inf
        cholesky.factorize()
        moved = blocks.copy()
        gradient = np.empty(self._unknowns.size)
        for column, entries in enumerate(self._times(blocks).transpose(2, 0, 1)):
            gradient[self._unknowns] = entries
            cholesky.replace_gradient(gradient)
            moved[..., column] += cholesky.solve()[self._unknowns]
        return moved

    def set_multipliers(self, blocks: Floats) -> None:
        """Those that come nearest to making these blocks stationary."""
        count, height, _ = blocks.shape
        size = self._edges.dimension
        if height > size:
            blocks = self._with_best_translations(blocks)
        products = self._times(blocks)[:, :size] @ blocks[:, :size].mT
        multipliers = np.zeros((count, height, height))
        multipliers[:, :size, :size] = (products + products.mT) / 2
        _write_lower(self._multiplier_records, -multipliers)
        self.trace = float(np.einsum("nii", multipliers).sum())
        dominance = abs(multipliers).sum(axis=2)[:, :size] / self._scale
        self._widest_gap = 2 * float(dominance.max()) * self.total_weight

    def proves(self, gap: float) -> bool:
        """Whether `trace - gap` is a lower bound: whether Lambda, lowered by so much, passes."""
        shifts = self._cholesky.pivoting.shifts
        shifts[self._rotations] = self._scale * (gap / self.total_weight)
        shifts[self._held] = np.inf
        self._cholesky.factorize()
        return self._cholesky.pivots().held_count == len(self._held)

    def least_gap(self, too_small: float) -> float:
        """By bisection, which leaves the matrix factorised for it. Infinite if none is proved."""
        enough = max(self._widest_gap, too_small)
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
