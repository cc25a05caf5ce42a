"""Whitened Jacobians, kept as dense blocks: the numbers of a linear graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Problem
from factree.gaussian.index import VariableIndex
from factree.linear.records import Records, run_records
from factree.nonlinear.evaluator import Evaluator, shapes_of
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.graph import Lists

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Blocks(NamedTuple):
    """Factors of one shape. Each one's residual is its matrix times [steps; 1]."""

    members: Indices  # (factors, arity), in the problem's numbering
    sizes: tuple[int, ...]
    matrices: Floats

    def take(self, chosen: NDArray[Any]) -> "Blocks":
        return Blocks(self.members[chosen], self.sizes, self.matrices[chosen])


def _without_fixed_columns(problem: Problem, batch: Batch, matrices: Floats) -> Iterator[Blocks]:
    members = np.array(batch.members()).T
    dims = batch.form.residual.dims
    firsts = list(itertools.accumulate(dims[:-1], initial=0))
    is_free = np.ones((batch.count, sum(dims) + 1), np.bool_)  # the last column is the residual
    is_free[:, :-1] = (problem.structure.numbers[members] != NONE).repeat(dims, axis=1)
    for first, (family, rows) in zip(firsts, batch.variables, strict=True):
        if family.held is not None:
            is_free[:, first : first + family.space.dim] &= ~family.held[rows]
    changes = (is_free[1:] != is_free[:-1]).any(axis=1).nonzero()[0] + 1
    for begin, end in itertools.pairwise([0, *changes.tolist(), batch.count]):
        sizes = np.add.reduceat(is_free[begin, :-1], firsts, dtype=np.intp)
        kept = matrices[begin:end].compress(is_free[begin], axis=2)
        yield Blocks(members[begin:end, sizes > 0], tuple(filter(None, sizes.tolist())), kept)


def linearize(problem: Problem, threads: int) -> list[Blocks]:
    """At the problem's values, in the order of its factors."""
    shapes = shapes_of(problem, jacobians=True)
    evaluator = Evaluator(problem, problem.values, threads)
    records = Records(np.empty(shapes.total_size), shapes, problem.structure.factors)
    evaluator.write_to(records)
    if not np.isfinite(evaluator.linearize()):
        raise evaluator.explain_failure()
    runs: list[Blocks] = []
    for run, batch in enumerate(problem.batches):
        matrices = run_records(shapes, records.values, run).reshape(
            batch.count, batch.form.residual.size, -1
        )
        runs += _without_fixed_columns(problem, batch, matrices)
    return runs


def incidence(runs: Sequence[Blocks], index: VariableIndex) -> Lists:
    arities = np.array([len(run.sizes) for run in runs], np.int32).repeat(
        [len(run.members) for run in runs]
    )
    members = np.concatenate([np.empty(0, np.int32), *(run.members.ravel() for run in runs)])
    return Lists(np.concatenate([[0], arities.cumsum()]).astype(np.int32), index.places[members])


def columns_of(run: Blocks, index: VariableIndex) -> NDArray[np.intp]:
    """For each factor, the column of each of its unknowns."""
    return index.columns(index.places[run.members.ravel()]).reshape(
        len(run.members), sum(run.sizes)
    )


def stacked(runs: Sequence[Blocks], index: VariableIndex) -> "tuple[csr_array[np.float64], Floats]":
    """A and b, such that the residual is A steps - b."""
    from scipy.sparse import csr_array

    entries = [np.empty(0)]
    columns = [np.empty(0, np.intp)]
    widths = [np.zeros(1, np.intp)]
    targets = [np.empty(0)]
    for run in runs:
        count, height, _ = run.matrices.shape
        entries.append(run.matrices[..., :-1].ravel())
        columns.append(columns_of(run, index).repeat(height, axis=0).ravel())
        widths.append(np.full(count * height, sum(run.sizes)))
        targets.append(-run.matrices[..., -1].ravel())
    starts = np.concatenate(widths).cumsum()
    parts = np.concatenate(entries), np.concatenate(columns), starts
    matrix = csr_array(parts, shape=(len(starts) - 1, int(index.starts[-1])))
    matrix.sum_duplicates()
    return matrix, np.concatenate(targets)
