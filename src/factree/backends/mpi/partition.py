"""Divides a rank's part into its own points and the kept variables, which all number alike."""

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.machines import RankProcesses
from factree.backends.mpi.part import Part, ids_of
from factree.backends.mpi.routes import all_distinct
from factree.nonlinear.schur.cost_model import points_of
from factree.nonlinear.schur.partition import Partition, distinct_rows, joined, kept_system
from factree.runtime.arrays import Indices
from factree.symbolic.graph import indices


class SharedPartition(Partition):
    """A variable that has factors on several ranks is kept, whatever it stands for.

    `places` has, for each number of this rank's records, where it is added in those of `kept`.
    """

    def __init__(self, part: Part, threads: int) -> None:
        self._part = part
        self.processes = RankProcesses(part.ranks, threads)
        shared = np.flatnonzero(part.moves & (part.users > 1)).astype(np.int32)
        super().__init__(part.problem, points_of(part.problem, shared))
        self._merge_records()

    def _number_kept(self, is_kept: NDArray[np.bool_]) -> tuple[Indices, Indices]:
        part = self._part
        numbers = indices(len(is_kept))
        sizes = indices(0)
        for name, kind in part.kinds.items():
            family = part.problem.families.get(name)
            own = part.problem.structure.numbers[family.variables if family else slice(0)]
            rows = np.flatnonzero(np.append(is_kept, False)[own])
            ids = all_distinct(part.ranks, ids_of(family)[rows])
            assert ids is not None
            numbers[own[rows]] = len(sizes) + ids.searchsorted(ids_of(family)[rows])
            sizes = np.append(sizes, np.full(len(ids), kind.dim, np.int32))
        return numbers, sizes

    def _distinct(self, tables: list[Indices]) -> tuple[Indices, Indices]:
        table = np.concatenate(tables)
        return distinct_rows(list(table.T), len(table), len(self.sizes))

    def _merge_records(self) -> None:
        """Records on the same variables become one, whichever ranks and factors they are from."""
        runs = [run for run in self._record_runs() if run[0]]
        offered: dict[tuple[int, ...], list[Indices]] = {}
        for some in self._part.ranks.gather([(s, self._distinct([t])[1]) for s, t in runs]):
            for sizes, table in some:
                offered.setdefault(sizes, []).append(table)
        merged = {sizes: self._distinct(tables)[1] for sizes, tables in offered.items()}
        self.kept = kept_system(list(merged.items()))
        targets = dict(zip(merged, self.kept.shapes.runs, strict=True))
        places = []
        for sizes, table in runs:
            rows = self._distinct([table, merged[sizes]])[0][: len(table)]
            target = targets[sizes]
            firsts = target["first_record"] + target["record_size"] * rows
            places.append(firsts[:, np.newaxis] + np.arange(target["record_size"]))
        self.places = joined(places)
