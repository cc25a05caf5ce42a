"""Predicts what each way of solving the reduced system costs, and analyses it for the cheapest.

Costs are nanoseconds of one iteration on one core. They depend on nothing but the problem, so the
choice is the same on any processor, and on any count of threads or processes.
"""

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Problem
from factree.errors import LimitError
from factree.linear.schur.tracks import Tracks, commonest_size, covisible_pairs, thin_out
from factree.nonlinear.schur import reduced_system
from factree.nonlinear.schur.partition import Partition
from factree.nonlinear.schur.reduced_system import Elimination
from factree.runtime import host
from factree.runtime.arrays import NONE, Indices

_PER_PRODUCT = 1.2  # one column of an edge, added to one strip of S
# Forming S visits the edges out of order.
_PER_EDGE = 25.0
_PER_MISS = 100.0
_CACHED_COUPLINGS = 1 << 21
_PER_FLOP = 0.02
_PER_CYCLE = 0.3
_PER_COUPLING = 0.44  # in one product with S
_PER_CALL = 40_000.0
_PRODUCTS = 30  # that conjugate gradients take for a step, on the whole
_LEAST_FLOPS_PER_ENTRY = 1000  # of a sparse S that is large enough to matter
_SAMPLE_STRIDE = 16


def points_of(problem: Problem, shared: Indices | None = None) -> NDArray[np.bool_]:
    """The variables to eliminate: of the commonest size, and no two in one factor.

    The `shared` variables are kept, and so are those of a factor that is too wide to unroll.
    """
    factors, sizes, numbers = problem.structure
    is_kept = np.zeros(len(sizes) + 1, np.bool_)
    if shared is not None:
        is_kept[numbers[shared]] = True
    for batch in problem.batches:
        for members in batch.members() if batch.form.is_wide else ():
            is_kept[numbers[members]] = True
    size = commonest_size(sizes[~is_kept[:NONE]])
    chosen: NDArray[np.bool_] = (sizes == size) & ~is_kept[:NONE]
    if any(batch.form.residual.dims.count(size) > 1 for batch in problem.batches):
        thin_out(factors, chosen)
    return chosen


def _dense_bytes(partition: Partition) -> int:
    return 4 * int(partition.sizes.sum()) ** 2


def _dense(partition: Partition, threads: int, found: tuple[Tracks, Indices] | None) -> Elimination:
    if _dense_bytes(partition) > partition.processes.memory_bytes() // 2:
        raise LimitError(
            f"A dense system of {partition.sizes.sum():,} unknowns needs "
            f"{_dense_bytes(partition) / 2**30:,.1f} GiB. Choose another linear_solver."
        )
    return reduced_system.factored(
        partition, reduced_system.dense_cliques(partition), threads, found
    )


def _blocks(partition: Partition, tracks: Tracks, most: int, stride: int = 1) -> Indices | None:
    return partition.processes.all_pairs(covisible_pairs(tracks, most, stride), most)


def _may_be_sparse(partition: Partition, tracks: Tracks, most: int) -> bool:
    """Whether a sample of S's columns leaves hope of at most so many blocks."""
    is_small = len(partition.sizes) < 32 * _SAMPLE_STRIDE
    return (
        is_small or _blocks(partition, tracks, most // _SAMPLE_STRIDE, _SAMPLE_STRIDE) is not None
    )


def _sparse(partition: Partition, threads: int) -> Elimination:
    found = partition.tracks()
    most = min(len(partition.sizes) ** 2 // 2, partition.processes.memory_bytes() // 1000)
    if (blocks := _blocks(partition, found[0], most)) is None:
        raise LimitError(f"Points join over {most:,} pairs of variables. Use iterative-schur.")
    cliques = reduced_system.reduced_cliques(partition, blocks)
    return reduced_system.factored(partition, cliques, threads, found)


def _cheapest(partition: Partition, threads: int) -> tuple[str, Elimination]:
    found = tracks, _ = partition.tracks()
    lengths = np.diff(tracks.start).astype(np.float64)
    last = int(tracks.columns[-1])
    counts = [len(tracks.variables), last, last * partition.point_size, (lengths * lengths).sum()]
    edges, columns, couplings, squares = partition.processes.add_up(np.array(counts)).tolist()
    pairs = (squares + edges) / 2
    size = max(columns / max(edges, 1), 1)
    forming = _PER_PRODUCT * pairs * size * np.ceil(size / host.MOST_LANES) + _PER_EDGE * edges
    forming += _PER_MISS * edges * max(1 - _CACHED_COUPLINGS / max(couplings, 1), 0)
    iterative = _PRODUCTS * (_PER_COUPLING * couplings + _PER_CALL)
    dense = forming + _PER_FLOP * float(partition.sizes.sum()) ** 3 / 3
    dense = dense if _dense_bytes(partition) < partition.processes.memory_bytes() // 4 else np.inf
    # A sparse S is looked into only if it could save much, and only while it could still win.
    room = min(dense, iterative) - forming
    most = min(room / (_PER_FLOP * _LEAST_FLOPS_PER_ENTRY * size**2), len(partition.sizes) ** 2 / 4)
    if (
        room > max(forming / 2, 10 * _PER_CALL)
        and _may_be_sparse(partition, tracks, int(most))
        and (blocks := _blocks(partition, tracks, int(most))) is not None
    ):
        cliques = reduced_system.reduced_cliques(partition, blocks)
        if _PER_CYCLE * reduced_system.cycles(partition, cliques) < room:
            return "sparse-schur", reduced_system.factored(partition, cliques, threads, found)
    if dense <= iterative:
        return "dense-schur", _dense(partition, threads, found)
    return "iterative-schur", Elimination(partition, *found, None)


def eliminate_points(problem: Problem, name: str, threads: int) -> tuple[str, Elimination]:
    """The analysis for a named solver, or for the cheapest if `name` is "auto"."""
    if name == "conjugate-gradients":
        partition = Partition(problem, np.zeros(len(problem.structure.sizes), np.bool_), threads)
    else:
        partition = Partition(problem, points_of(problem), threads)
    return eliminate(partition, name, threads)


def eliminate(partition: Partition, name: str, threads: int) -> tuple[str, Elimination]:
    if len(partition.sizes) == 0 or name in ("iterative-schur", "conjugate-gradients"):
        elimination = Elimination(partition, *partition.tracks(), None)
        return "dense-schur" if name == "auto" else name, elimination
    if name == "auto":
        return _cheapest(partition, threads)
    if name == "dense-schur":
        return name, _dense(partition, threads, None)
    return name, _sparse(partition, threads)
