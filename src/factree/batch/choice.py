"""Chooses the linear solver by its predicted cost.

Costs are nanoseconds of one iteration on one core. They depend on nothing but the problem, so the
choice is the same on any count of threads.
"""

from typing import TYPE_CHECKING

import numpy as np

from factree.elimination.graph import NONE
from factree.errors import LimitError
from factree.jit import host
from factree.model.problem import Problem

if TYPE_CHECKING:
    from factree.batch.partition import Partition
    from factree.batch.reduction import Elimination
    from factree.linear.tracks import Tracks

SCHUR_SOLVERS = ("dense-schur", "sparse-schur", "iterative-schur", "conjugate-gradients")

_LARGEST_POINT = 4
_PER_PRODUCT = 0.7  # one column of an edge, added to one strip of S
_PER_EDGE = 25.0
_PER_FLOP = 0.018
_PER_CYCLE = 0.3
_PER_COUPLING = 0.25  # in one product with S
_PER_CALL = 40_000.0
_PRODUCTS = 40  # that conjugate gradients take for a step, on the whole
_PER_PAIR = 300.0  # to find and order one block of a sparse S, for each of some ten iterations


def has_many_points(problem: Problem) -> bool:
    """Whether most variables are of one small type, and few factors join two of those.

    Then a front and a record for each would cost several times what the Schur solvers take.
    """
    if len(problem.families) < 2 or any(batch.form.is_wide for batch in problem.batches):
        return False
    numbers = problem.structure.numbers
    counts = {f: np.count_nonzero(numbers[f.variables] != NONE) for f in problem.families.values()}
    commonest = max(counts, key=lambda family: counts[family])
    small = {f for f in counts if f.space.dim == commonest.space.dim and 8 * counts[f] > counts[commonest]}
    count = sum(counts[family] for family in small)
    joins = sum(b.count for b in problem.batches if sum(f in small for f, _ in b.variables) > 1)
    others = sum(counts.values()) - count
    return bool(commonest.space.dim <= _LARGEST_POINT and count >= 2 * others > 0 and 4 * joins < count)


def _dense_bytes(partition: "Partition") -> int:
    return 4 * int(partition.sizes.sum()) ** 2


def _dense(partition: "Partition", threads: int, tracks: tuple["Tracks", np.ndarray] | None = None) -> "Elimination":
    from factree.batch import reduction

    if _dense_bytes(partition) > host.memory_bytes() // 2:
        raise LimitError(
            f"A dense system of {partition.sizes.sum():,} unknowns needs "
            f"{_dense_bytes(partition) / 2**30:,.1f} GiB. Choose another linear_solver."
        )
    return reduction.factored(partition, reduction.dense_cliques(partition), threads, tracks)


def _cheapest(partition: "Partition", threads: int) -> "tuple[str, Elimination]":
    from factree.batch import reduction
    from factree.linear.tracks import covisible_pairs

    found = tracks, _ = partition.tracks()
    edges, columns = len(tracks.variables), int(tracks.columns[-1])
    lengths, size = np.diff(tracks.start).astype(np.float64), columns / max(edges, 1)
    pairs = float((lengths * lengths).sum() + edges) / 2
    forming = _PER_PRODUCT * pairs * size * np.ceil(size / host.LANES) + _PER_EDGE * edges
    iterative = _PRODUCTS * (_PER_COUPLING * columns * partition.point_size + _PER_CALL)
    dense = forming + _PER_FLOP * float(partition.sizes.sum()) ** 3 / 3
    dense = dense if _dense_bytes(partition) < host.memory_bytes() // 4 else np.inf
    # A sparse S is looked into only if it could save much, and only while it could still win.
    room = min(dense, iterative) - forming
    most = int(min(room / (_PER_PAIR + _PER_FLOP * size**2 * 4000), len(partition.sizes) ** 2 / 6))
    if room > forming and (blocks := covisible_pairs(tracks, most)) is not None:
        cliques = reduction.reduced_cliques(partition, blocks)
        if _PER_CYCLE * reduction.cycles(partition, cliques) < room:
            return "sparse-schur", reduction.factored(partition, cliques, threads, found)
    if dense <= iterative:
        return "dense-schur", _dense(partition, threads, found)
    return "iterative-schur", reduction.Elimination(partition, *found, None)


def eliminate_points(problem: Problem, name: str, threads: int) -> "tuple[str, Elimination]":
    """The analysis for one of SCHUR_SOLVERS, or for the cheapest if `name` is "auto"."""
    # Imported here, so that a pose graph does not wait for them.
    from factree.batch import reduction
    from factree.batch.partition import Partition
    from factree.linear.tracks import covisible_pairs, independent_set

    factors, sizes, _ = problem.structure
    if name == "conjugate-gradients":
        partition = Partition(problem, np.zeros(len(sizes), np.bool_))
    else:
        partition = Partition(problem, independent_set(factors, sizes))
    if len(partition.sizes) == 0 or name in ("iterative-schur", "conjugate-gradients"):
        elimination = reduction.Elimination(partition, *partition.tracks(), None)
        return "dense-schur" if name == "auto" else name, elimination
    if name == "auto":
        return _cheapest(partition, threads)
    if name == "dense-schur":
        return name, _dense(partition, threads)
    found = partition.tracks()
    most = min(len(partition.sizes) ** 2 // 2, host.memory_bytes() // 1000)
    if (blocks := covisible_pairs(found[0], most)) is None:
        raise LimitError(f"Points join over {most:,} pairs of variables. Use iterative-schur.")
    return name, reduction.factored(partition, reduction.reduced_cliques(partition, blocks), threads, found)
