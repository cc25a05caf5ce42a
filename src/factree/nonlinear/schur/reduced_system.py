"""The two ways to solve the system that is left on the kept variables: S x = -g."""

from typing import NamedTuple, Protocol

import numpy as np

from factree.linear.analysis import find_cliques
from factree.linear.cholesky import Cholesky, Symbolic, analyze
from factree.linear.conjugate_gradients import BlockJacobi, ConjugateGradients
from factree.linear.plan import lay_out
from factree.linear.records import Records, add_product, dot
from factree.linear.schur.complement import Complement
from factree.linear.schur.panels import PanelLoader
from factree.linear.schur.tracks import Tracks
from factree.nonlinear.schur.partition import Partition
from factree.nonlinear.sparse_solver import count_doubtful
from factree.nonlinear.state import EPSILON
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.graph import Lists, indices
from factree.symbolic.tree import CliqueTree, one_clique

_LEAST_PIVOT = 8 * EPSILON
_DAMPED_EIGENVALUE = 1e-13  # of S with a unit diagonal: little more than the least damping
_MOST_SCHUR_ITERATIONS = 2000


def most_iterations(unknown_count: int, has_points: bool) -> int:
    """Of conjugate gradients, for one step."""
    return _MOST_SCHUR_ITERATIONS if has_points else 2 * unknown_count + 100


class Reduction(Protocol):
    records: Records
    """Where U belongs."""

    def prepare(self, shifts: Floats, diagonal: Floats) -> None:
        """For S + diag(shifts), given U's diagonal. An infinite shift holds its unknown."""

    def solve(self, gradient: Floats) -> Floats | ConjugateGradients:
        """x, or the iteration that will find it."""

    def count_doubtful(self, diagonal: Floats) -> int | None:
        """The free pivots that may be rounding error, if there are pivots."""


class Elimination(NamedTuple):
    """Everything about a Schur solve that does not depend on the numbers."""

    partition: Partition
    tracks: Tracks
    targets: Indices
    symbolic: Symbolic | None  # None if S is not formed


def reduced_cliques(partition: Partition, groups: Indices) -> CliqueTree:
    """The cliques of S, where each row of `groups` lists kept variables that points join."""
    own = partition.kept.factors
    ends = own.start[-1] + groups.shape[1] * np.arange(1, len(groups) + 1, dtype=np.int32)
    factors = Lists(np.append(own.start, ends), np.append(own.items, groups.ravel()))
    cliques = find_cliques(factors, partition.sizes)
    # The groups have no records, so they are taken out of the cliques' lists of factors.
    is_own = cliques.factors.items[: cliques.factors.start[-1]] < len(own.start) - 1
    starts = np.append(0, is_own.cumsum())[cliques.factors.start].astype(np.int32)
    return cliques._replace(factors=Lists(starts, cliques.factors.items[: len(is_own)][is_own]))


def dense_cliques(partition: Partition) -> CliqueTree:
    """One clique of all the kept variables, in their order."""
    factors = np.arange(len(partition.kept.factors.start) - 1, dtype=np.int32)
    return one_clique(len(partition.sizes), factors)


def cycles(partition: Partition, cliques: CliqueTree) -> int:
    """Roughly what a factorisation takes."""
    layout, _ = lay_out(cliques, partition.kept.factors, partition.sizes, partition.kept.shapes)
    return int(layout.plan.fronts["work"].sum())


def factored(
    partition: Partition, cliques: CliqueTree, threads: int, found: tuple[Tracks, Indices] | None
) -> Elimination:
    """`found` are the partition's tracks in its own order, if they are known."""
    symbolic = analyze(
        cliques, partition.kept.factors, partition.sizes, partition.kept.shapes, threads
    )
    if found is None or (np.diff(cliques.order) < 0).any():
        found = partition.tracks(cliques.order)
    return Elimination(partition, *found, symbolic)


class FactoredReduction:
    """Forms S in the fronts of a Cholesky factorisation: one front if it is dense."""

    def __init__(self, complement: Complement, symbolic: Symbolic) -> None:
        self._cholesky = Cholesky(symbolic)
        self._loader = PanelLoader(complement, self._cholesky)
        self.records = self._cholesky.records

    def prepare(self, shifts: Floats, diagonal: Floats) -> None:
        pivoting = self._cholesky.pivoting
        pivoting.shifts[:] = shifts
        pivoting.floors[:] = _LEAST_PIVOT * diagonal
        self._loader.load()
        self._cholesky.factorize_records(preloaded=True)

    def solve(self, gradient: Floats) -> Floats:
        self._cholesky.replace_gradient(gradient)
        return self._cholesky.solve()

    def count_doubtful(self, diagonal: Floats) -> int:
        """A free direction that hardly moves its last unknown leaves no small pivot, so a step of
        inverse iteration looks for one too."""
        pull = np.sqrt(diagonal) * np.random.default_rng(0).normal(size=len(diagonal))
        vector = self.solve(-pull)
        is_singular = dot(pull, vector) < _DAMPED_EIGENVALUE * dot(diagonal * vector, vector)
        held_count = int(np.count_nonzero(self._cholesky.pivoting.shifts == np.inf))
        return max(count_doubtful(self._cholesky.pivots(), diagonal) - held_count, int(is_singular))


class IterativeReduction:
    """Conjugate gradients, which need only products with S."""

    def __init__(self, complement: Complement, partition: Partition) -> None:
        self._complement = complement
        self._firsts = complement.points.tracks.first_unknown
        self._has_points = partition.has_points
        factors, shapes = partition.kept
        unknowns = np.append(self._firsts[:-1], np.int32(NONE)).take(factors.items)
        self.records = Records(np.empty(shapes.total_size), shapes, Lists(factors.start, unknowns))
        self._local = indices(int(shapes.slot_sizes.sum()))

    def prepare(self, shifts: Floats, diagonal: Floats) -> None:
        complement = self._complement
        self._shifts = np.where(shifts < np.inf, shifts, 0.0)
        blocks = complement.block_starts(), complement.diagonal_blocks()
        self._precondition = BlockJacobi(self.records, self._firsts, *blocks, shifts)

    def _multiply(self, x: Floats) -> Floats:
        product = self._shifts * x
        add_product(self.records, x, product, self._local)
        return product + self._complement.spread(x) if self._has_points else product

    def solve(self, gradient: Floats) -> ConjugateGradients:
        most = most_iterations(len(gradient), self._has_points)
        return ConjugateGradients(self._multiply, self._precondition, gradient, most)

    def count_doubtful(self, diagonal: Floats) -> None:
        return None
