"""Judges residuals against those that noise alone would leave: a parametric bootstrap.

Each column of a simulation gives every factor in the fit random whitened noise e, and solves the
linearised problem for the step x that this causes. Over the columns, e - J x then has the
covariance of a factor's residual after the fit, and e - J x for a factor outside the fit has that
of its innovation. A Mahalanobis distance by either is the cost of having that factor in the fit,
twice. Exact covariances would take a walk up the elimination tree for each factor.

Column 0 holds the real residuals in place of noise, so it comes out as what one more step would
leave of them, and the fit need not have converged.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.launch import Launch, Port
from factree.core.problem import Batch
from factree.linear import tiles
from factree.linear.columns import COLUMNS, add_multiple, row_product, solve_columns, zero_columns
from factree.linear.front import TILE_SIZE
from factree.nonlinear.sparse_solver import SparseSolver
from factree.robust.candidates import Candidates
from factree.runtime.arrays import NONE, Floats, Indices, Mask
from factree.runtime.kernel import inline, kernel, subroutine
from factree.runtime.spans import wide

# What the fit leaves free gets a prior this much weaker than a factor: just above rounding error.
_WEAK_PRIOR = 1e-13
_LEAST_VARIANCE = 1e-12

UNCHECKED = 1e-9
"""A distance or variance this small belongs to a factor that nothing else measures."""


class _Rows(NamedTuple):
    """The factors of one batch, linearised."""

    size: int
    width: int
    jacobians: Floats  # [J r] by rows
    unknowns: Indices  # of each column of each J
    signs: NDArray[np.int64]  # of each row's noise, a bit for each column
    in_fit: Mask


class Statistics(NamedTuple):
    distances: Floats  # squared
    log_variances: Floats  # the logarithm of the residual's variance, as a mean over its axes


@subroutine
def _draw(rows: _Rows, factor: int, work: Floats) -> None:
    """Noise for a factor in the fit. Another's is left out, as its covariance is known."""
    height = 1.0 if rows.in_fit[factor] else 0.0
    for row in range(rows.size):
        signs = rows.signs[factor * rows.size + row]
        for column in range(COLUMNS):
            work[row * COLUMNS + column] = height if (signs >> column) & 1 else -height
        work[row * COLUMNS] = rows.jacobians[(factor * rows.size + row + 1) * (rows.width + 1) - 1]


@inline
def _slope(rows: _Rows, factor: int, row: int, k: int) -> float:
    slope: float = rows.jacobians[(factor * rows.size + row) * (rows.width + 1) + k]
    return slope


@kernel
def _add_gradients(rows: _Rows, x: Floats, work: Floats) -> None:
    for factor in range(len(rows.in_fit)):
        if rows.in_fit[factor]:
            _draw(rows, factor, work)
            for k in range(rows.width):
                for part in range(0, COLUMNS, TILE_SIZE):
                    at = wide(rows.unknowns[factor * rows.width + k]) * COLUMNS + part
                    total = tiles.load_tile(x, at)
                    for row in range(rows.size):
                        slope = _slope(rows, factor, row, k)
                        total = add_multiple(total, work, row * COLUMNS + part, slope)
                    tiles.store_tile(total, x, at)


@subroutine
def _residuals(rows: _Rows, factor: int, x: Floats, work: Floats) -> None:
    _draw(rows, factor, work)
    for row in range(rows.size):
        for part in range(0, COLUMNS, TILE_SIZE):
            total = tiles.load_tile(work, row * COLUMNS + part)
            for k in range(rows.width):
                at = wide(rows.unknowns[factor * rows.width + k]) * COLUMNS + part
                total = add_multiple(total, x, at, -_slope(rows, factor, row, k))
            tiles.store_tile(total, work, row * COLUMNS + part)


@subroutine
def _judge(samples: Floats, at: int, size: int, floor: float, root: Floats) -> tuple[float, float]:
    """By a Cholesky factor of the samples' covariance plus `floor`. Column 0 is used up."""
    real = size * size
    distance = 0.0
    volume = 0.0
    for i in range(size):
        root[real + i] = samples[at + i * COLUMNS]
        samples[at + i * COLUMNS] = 0.0
        for j in range(i + 1):
            entry = row_product(samples, at + i * COLUMNS, at + j * COLUMNS) / (COLUMNS - 1)
            for k in range(j):
                entry -= root[i * size + k] * root[j * size + k]
            if j < i:
                root[i * size + j] = entry / root[j * size + j]
                root[real + i] -= root[i * size + j] * root[real + j]
            else:
                root[i * size + i] = math.sqrt(max(entry, 0.0) + floor)
        root[real + i] /= root[i * size + i]
        distance += root[real + i] ** 2
        volume += math.log(root[i * size + i])
    return distance, 2 * volume / size


@kernel
def _judge_each(
    rows: _Rows, wanted: Mask, x: Floats, work: Floats, root: Floats, out: Statistics
) -> None:
    for factor in range(len(wanted)):
        if wanted[factor]:
            _residuals(rows, factor, x, work)
            floor = _LEAST_VARIANCE if rows.in_fit[factor] else 1.0
            out.distances[factor], out.log_variances[factor] = _judge(
                work, 0, rows.size, floor, root
            )


@kernel
def _judge_sums(sums: Floats, size: int, root: Floats, out: Statistics) -> None:
    for index in range(len(out.distances)):
        verdict = _judge(sums, index * size * COLUMNS, size, _LEAST_VARIANCE, root)
        out.distances[index], out.log_variances[index] = verdict


@kernel
def _add_residuals(
    rows: _Rows, terms: tuple[Indices, Indices, Floats], x: Floats, work: Floats, sums: Floats
) -> None:
    factors, targets, weights = terms
    height = len(weights) // (len(factors) * rows.size)
    for index in range(len(factors)):
        _residuals(rows, wide(factors[index]), x, work)
        for k in range(height):
            for part in range(0, COLUMNS, TILE_SIZE):
                at = (wide(targets[index]) * height + k) * COLUMNS + part
                total = tiles.load_tile(sums, at)
                for row in range(rows.size):
                    weight = weights[(index * rows.size + row) * height + k]
                    total = add_multiple(total, work, row * COLUMNS + part, weight)
                tiles.store_tile(total, sums, at)


class Simulation:
    """The noise is the same in every run, so a result can be repeated."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        random = np.random.default_rng(0)
        self._rows = []
        for batch, _ in candidates.batches():
            size = batch.form.residual.size
            width = sum(batch.form.residual.dims)
            jacobians = np.empty((batch.count, size * (width + 1)))
            unknowns = np.empty((batch.count, width), np.int32)
            signs = random.integers(-(2**63), 2**63, (batch.count, size))
            self._rows.append(_Rows(size, width, jacobians, unknowns, signs, np.empty(0, np.bool_)))
        # After the unknowns come rows for variables outside the fit, then one for fixed ones.
        self._spare = max(rows.width for rows in self._rows)
        most = int(candidates.problem.structure.sizes.sum())
        self._prior_signs = random.integers(-(2**63), 2**63, (most, 1))
        self._x = zero_columns(most + self._spare + 1)
        self._x[most:-1, 1:] = random.normal(size=(self._spare, COLUMNS - 1)) / _WEAK_PRIOR**0.5
        tallest = max(rows.size for rows in self._rows)
        self._work = zero_columns(tallest)
        self._root = np.empty(max(tallest, self._spare) * (max(tallest, self._spare) + 1))

    def _linearize(self, batch: Batch, rows: _Rows, system: SparseSolver) -> None:
        outputs = Port(rows.jacobians), Port(np.empty((batch.count, 1)))
        ports = [*batch.ports(system.values), *outputs]
        Launch().add(batch.kernel("jacobian"), ports, batch.count).run(system.threads)
        last = len(self._x) - 1
        first = 0
        can_move = self._candidates.problem.structure.numbers != NONE
        for members, dim in zip(batch.members(), batch.form.residual.dims, strict=True):
            starts = system.first_unknown[members]
            starts = np.where(starts == NONE, last - self._spare + first, starts)
            own = rows.unknowns[:, first : first + dim]
            np.add(starts[:, np.newaxis], np.arange(dim, dtype=np.int32), out=own)
            own[~can_move[members]] = last
            first += dim

    def run(self, system: SparseSolver, in_fit: Mask) -> Statistics:
        """`system` holds the factors that are in the fit. Only candidates get a verdict."""
        count = system.unknown_count
        x = self._x
        system.linearize()
        system.factorize(_WEAK_PRIOR)
        x[:count] = 0
        prior = np.column_stack([np.sqrt(_WEAK_PRIOR * system.scale()), np.zeros(count)])
        unknowns = np.arange(count, dtype=np.int32)[:, np.newaxis]
        everywhere = np.ones(count, np.bool_)
        _add_gradients(_Rows(1, 1, prior, unknowns, self._prior_signs, everywhere), x, self._work)
        for run, (batch, own) in enumerate(self._candidates.batches()):
            rows = self._rows[run] = self._rows[run]._replace(in_fit=in_fit[own].copy())
            self._linearize(batch, rows, system)
            _add_gradients(rows, x, self._work)
        x[-1] = 0
        solve_columns(system.cholesky, x)
        statistics = Statistics(*np.zeros((2, len(in_fit))))
        for rows, own in zip(self._rows, self._candidates.slices, strict=True):
            out = Statistics(statistics.distances[own], statistics.log_variances[own])
            _judge_each(rows, self._candidates.mask[own], x, self._work, self._root, out)
        return statistics

    def jacobians(self, run: int, factors: Indices) -> Floats:
        rows = self._rows[run]
        return rows.jacobians[factors].reshape(-1, rows.size, rows.width + 1)[..., :-1]

    def add_residuals(
        self, run: int, factors: Indices, weights: Floats, sums: Floats, targets: Indices
    ) -> None:
        """sums[target] += weight' residuals, for some factors of a batch."""
        if len(factors):
            terms = factors, targets, np.ascontiguousarray(weights)
            _add_residuals(self._rows[run], terms, self._x, self._work, sums)

    def samples(self, factors: NDArray[np.intp]) -> Floats:
        """Their residuals in each column, padded with zeros to shape (count, size, COLUMNS)."""
        height = int(self._candidates.sizes[factors].max())
        samples = zero_columns(len(factors) * height).reshape(-1, height, COLUMNS)
        for run, (batch, own) in enumerate(self._candidates.batches()):
            places = np.flatnonzero((own.start <= factors) & (factors < own.stop)).astype(np.int32)
            weights = np.tile(np.eye(batch.form.residual.size, height), (len(places), 1, 1))
            rows = (factors[places] - own.start).astype(np.int32)
            self.add_residuals(run, rows, weights, samples, places)
        return samples

    def judge(self, sums: Floats) -> Statistics:
        """Of sums of residuals in the fit, with shape (count, size, COLUMNS)."""
        out = Statistics(*np.empty((2, len(sums))))
        _judge_sums(sums, sums.shape[1], self._root, out)
        return out
