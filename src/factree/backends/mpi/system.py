"""The Schur solver of one rank. Whatever steers the trust-region loop is summed over all."""

import math

import numpy as np

from factree.backends.mpi.part import Part
from factree.backends.mpi.partition import SharedPartition
from factree.errors import NumericalError
from factree.linear import records
from factree.nonlinear.schur.cost_model import eliminate
from factree.nonlinear.schur.partition import Partition
from factree.nonlinear.schur.system import HostSchurSolver
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats


class SharedSolver(HostSchurSolver):
    """Its vectors hold all the kept unknowns, alike on every rank, and then this rank's points."""

    def __init__(
        self, part: Part, linear_solver: str, values: Floats, threads: int, clock: Stopwatch
    ) -> None:
        partition = SharedPartition(part, threads)
        self._ranks = part.ranks
        self.part = part
        name, elimination = eliminate(partition, linear_solver, threads)
        super().__init__(name, elimination, values, threads, clock)
        self._places = partition.places
        self._own_cost = 0.0

    def _records_to_fill(self, partition: Partition) -> records.Records:
        shapes = partition.shapes
        return records.Records(np.empty(shapes.total_size), shapes, partition.factors)

    def _fill_records(self) -> float:
        self._own_cost = super()._fill_records()
        merged = self._reduction.records.values
        merged[:] = np.bincount(self._places, self._own_records.values, len(merged))
        self._ranks.add_up(merged)
        return self._ranks.total(self._own_cost)

    def explain_failure(self) -> NumericalError:
        costs = self._ranks.gather(math.inf if math.isnan(self._own_cost) else self._own_cost)
        worst = costs.index(max(costs))
        message = str(super().explain_failure()) if worst == self._ranks.rank else ""
        return NumericalError(f"On rank {worst}: {self._ranks.from_rank(worst, message)}")

    def dot(self, left: Floats, right: Floats) -> float:
        first = self._kept if self._ranks.rank else 0
        return self._ranks.total(super().dot(left[first:], right[first:]))
