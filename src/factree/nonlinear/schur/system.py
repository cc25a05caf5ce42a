"""The linear solvers that eliminate the points first, on the CPU."""

import functools
from dataclasses import replace

import numpy as np

from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.errors import NumericalError
from factree.linear import records, vectors
from factree.linear.conjugate_gradients import ConjugateGradients
from factree.linear.schur.complement import Complement, Points
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.schur.accumulation import Accumulator, PointBlocks, spans_of
from factree.nonlinear.schur.partition import Partition
from factree.nonlinear.schur.reduced_system import (
    Elimination,
    FactoredReduction,
    IterativeReduction,
    Reduction,
)
from factree.nonlinear.schur.steps import SchurSolver, inverse_program
from factree.nonlinear.state import HostState
from factree.nonlinear.timing import Stopwatch
from factree.runtime import host
from factree.runtime.arrays import Floats

# Conjugate gradients on more couplings than this wait for memory, so those are stored in single
# precision. The gradient is not, and so the optimum is the same.
_MOST_DOUBLE_COUPLINGS = 1 << 23


@functools.cache
def _inverse_kernel(size: int) -> Compiled:
    return compile_program(inverse_program(size))


class HostSchurSolver(SchurSolver):
    """Its unknowns are the kept variables', then the points'."""

    state: HostState

    def __init__(
        self, name: str, elimination: Elimination, values: Floats, threads: int, clock: Stopwatch
    ) -> None:
        clock.start("compile")
        partition, tracks, targets, symbolic = elimination
        problem = partition.problem
        size = partition.point_size
        count = partition.point_count
        coupling_count = size * int(tracks.columns[-1]) + host.LANES  # rows are read whole
        processes = partition.processes
        is_single = symbolic is None and processes.total(coupling_count) > _MOST_DOUBLE_COUPLINGS
        needed = coupling_count * (4 if is_single else 8) + 8 * partition.shapes.total_size
        host.require_memory(needed, "Solving this graph", processes.memory_bytes())
        firsts = tracks.first_unknown if symbolic is None else symbolic.layout.first_unknown
        firsts = partition.first_unknowns(firsts[:-1])
        self._kept = kept = int(tracks.first_unknown[-1])
        super().__init__(name, has_points=partition.has_points, is_single=is_single)
        unknown_count = kept + size * count
        self.state = HostState(problem, values, firsts, unknown_count, threads, clock, processes)
        held = self.state.held
        held[:kept] = processes.add_up(held[:kept].astype(np.float64))
        self._held = np.flatnonzero(held)
        self._gradient, self._diagonal, self._shifts = np.zeros((3, self.unknown_count))
        gradient, diagonal, shifts = (
            vector[kept:].reshape(count, size)
            for vector in (self._gradient, self._diagonal, self._shifts)
        )
        self._blocks = PointBlocks(gradient, diagonal, np.zeros((count, size * (size - 1) // 2)))
        inverses = np.empty((count, size * size))
        couplings = np.empty(coupling_count, np.float32 if is_single else np.float64)
        couplings[-host.LANES :] = 0
        points = Points(tracks, spans_of(partition, tracks.start), couplings, inverses.ravel())
        ports = Port(diagonal), Port(self._blocks.lower), Port(shifts), Port(inverses)
        self._determinants = np.ones((count, 1))
        self._inverter = Launch().add(
            _inverse_kernel(size), [*ports, Port(self._determinants)], count
        )
        self._complement = Complement(points, threads, processes)
        self._reduction: Reduction = (
            IterativeReduction(self._complement, partition)
            if symbolic is None
            else FactoredReduction(self._complement, symbolic)
        )
        self._accumulator = Accumulator(
            partition, targets, points, self._blocks, self.state.trial, threads
        )
        self._others = partition.others
        self._other_evaluator = Evaluator(
            replace(problem, batches=self._others), self.state.trial, threads
        )
        self._own_records = self._records_to_fill(partition)
        self._other_evaluator.write_to(self._own_records)

    def _records_to_fill(self, partition: Partition) -> records.Records:
        return self._reduction.records

    def _fill_records(self) -> float:
        cost = self._accumulator.linearize(self._own_records.values)
        return cost + (self._other_evaluator.linearize() if self._others else 0.0)

    def linearize(self) -> float:
        self.state.clock.start("evaluate")
        own = self._reduction.records
        cost = self._fill_records()
        records.sum_rows(own, False, self._gradient[: self._kept], 0)
        records.sum_rows(own, True, self._diagonal[: self._kept], 0)
        self._gradient[self._held] = 0
        return cost

    def _blame(self, trial: Floats) -> NumericalError:
        candidates = replace(
            self.state.problem, batches=self._others + self._accumulator.costliest()
        )
        return Evaluator(candidates, trial, 1).blame()

    def diagonal(self) -> Floats:
        return self._diagonal

    def dot(self, left: Floats, right: Floats) -> float:
        return vectors.dot(left, right, self.state.threads)

    def gradient(self) -> Floats:
        return self._gradient.copy()

    def solve_reduced(self, damping: float) -> Floats | ConjugateGradients:
        self.state.clock.start("factorize")
        kept = self._kept
        shifts = self._shifts
        gradient = self._gradient
        damp = functools.partial(np.multiply, damping)
        vectors.in_slices(damp, self.scale(), shifts, threads=self.state.threads)
        shifts[self._held] = np.inf
        self._inverter.run(self.state.threads)
        if not kept:
            return np.empty(0)
        self._reduction.prepare(shifts[:kept], self._diagonal[:kept])
        self.state.clock.start("substitute")
        reduced = gradient[:kept] + self._complement.spread(gradient=gradient[kept:])
        return self._reduction.solve(reduced)

    def substitute_back(self, reduced: Floats) -> tuple[Floats, float]:
        kept = self._kept
        gradient = self._gradient
        vector = np.zeros(self.unknown_count)
        vector[:kept] = reduced
        self._complement.substitute_back(reduced, gradient[kept:], vector[kept:])
        self._shifts[self._held] = 0
        pull = np.empty(self.unknown_count)
        vectors.in_slices(np.multiply, self._shifts, vector, pull, threads=self.state.threads)
        return vector, (self.dot(pull, vector) - self.dot(gradient, vector)) / 2

    def curvature(self, vector: Floats) -> float:
        total = records.curvature(self._reduction.records, vector[: self._kept])
        return total + self.state.processes.total(self._curvature_of_points(vector))

    def _curvature_of_points(self, vector: Floats) -> float:
        kept = self._kept
        blocks = self._blocks
        if kept == len(vector):
            return 0.0
        steps = vector[kept:].reshape(blocks.diagonal.shape)
        rows, columns = np.tril_indices(len(steps.T), -1)
        total = 2 * records.dot(self._complement.collect(vector[:kept]), vector[kept:])
        total += 2 * float((blocks.lower * steps[:, rows] * steps[:, columns]).sum())
        return total + float((blocks.diagonal * steps * steps).sum())

    def count_points_under(self, determinant: float) -> float:
        return self.state.processes.total(int(np.count_nonzero(self._determinants < determinant)))

    def count_doubtful_pivots(self) -> int | None:
        if not self._kept:
            return 0
        return self._reduction.count_doubtful(self._diagonal[: self._kept])
