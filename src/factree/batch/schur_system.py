"""The linearised problem, solved by eliminating the points first."""

import functools
import math
from dataclasses import replace

import numpy as np

from factree.batch.accumulation import Accumulator, PointBlocks, spans_of
from factree.batch.moving_values import EPSILON, MovingValues
from factree.batch.partition import Partition
from factree.batch.reduction import Elimination, FactoredReduction, IterativeReduction, Reduction
from factree.batch.system import Pace, Step
from factree.batch.timing import Stopwatch
from factree.errors import NumericalError
from factree.jit import host
from factree.linear import records, vectors
from factree.linear.front import Floats
from factree.linear.schur import Complement, Points
from factree.model.linearization import Evaluator
from factree.model.residual import dot
from factree.trace import expr
from factree.trace.expr import Tape, Term
from factree.trace.launch import Compiled, Launch, Port, compile_program
from factree.trace.program import Program

# Conjugate gradients on more couplings than this wait for memory, so those are stored in single
# precision. The gradient is not, and so the optimum is the same.
_MOST_DOUBLE_COUPLINGS = 1 << 23

# Parts of H's diagonal. The least damping hides the rounding of S, and so settles a free gauge.
LEAST_DAMPING, _LEAST_SINGLE_DAMPING = 1e-9, 1e-8

# Bold steps throw distant points across their cameras, and so into other minima.
CAUTIOUS = Pace(first_damping=1e-4, easing=1 / 3, presses_on=False)

# For conjugate gradients. Without points they are cheap and stall for long, so they go further.
_FORCING, _TIGHTEST_FORCING, _PLAIN_FORCING = 0.1, 1e-4, 1e-6


class Forcing:
    """How exactly conjugate gradients find each step."""

    def __init__(self, has_points: bool) -> None:
        self._has_points, self._for_full_step = has_points, _FORCING / 2

    def next(self, is_full: bool) -> float:
        """Each undamped step is more exact than the last, or a long chain would crawl."""
        if not self._has_points:
            return _PLAIN_FORCING
        if not is_full:
            return _FORCING
        self._for_full_step = max(self._for_full_step / 4, _TIGHTEST_FORCING)
        return self._for_full_step


def inverse_program(size: int) -> Program:
    """Ports: a point's diagonal, lower triangle and shifts; minus the inverse, by L D L'."""
    tape = Tape()
    lower = iter(tape.inputs(1, size * (size - 1) // 2))
    scaled: list[list[Term]] = []  # L D, below its diagonal
    inverse_rows: list[list[Term]] = []  # L^-1
    reciprocals: list[Term] = []
    for i in range(size):
        own: list[Term] = []
        unit: list[Term] = []
        for j in range(i):
            own.append(expr.sub(next(lower), dot(unit, scaled[j])))
            unit.append(expr.mul(own[j], reciprocals[j]))
        diagonal = tape.input(0, i)
        pivot = expr.sub(diagonal + tape.input(2, i), dot(unit, own))
        reciprocals.append(expr.where(pivot > 8 * EPSILON * diagonal, expr.div(1.0, pivot), 0.0))
        above = [expr.neg(dot(unit, [row[j] for row in inverse_rows])) for j in range(i)]
        inverse_rows.append([*above, 1.0, *[0.0] * (size - i - 1)])
        scaled.append(own)
    columns = list(zip(*inverse_rows, strict=True))

    def entry(i: int, j: int) -> Term:
        return expr.neg(
            dot(list(map(expr.mul, columns[max(i, j)], reciprocals)), columns[min(i, j)])
        )

    return Program(3, [[entry(i, j) for i in range(size) for j in range(size)]])


@functools.cache
def _inverse_kernel(size: int) -> Compiled:
    return compile_program(inverse_program(size))


def _set_scale(scale: Floats, diagonal: Floats) -> None:
    scale[:] = diagonal
    scale[diagonal <= 0] = 1.0


class SchurSystem(MovingValues):
    """A `System` whose unknowns are the kept variables', then the points'.

    It always damps a little, so what the factors leave free stays near its value.
    """

    def __init__(
        self, elimination: Elimination, values: Floats, threads: int, clock: Stopwatch
    ) -> None:
        partition, tracks, targets, symbolic = elimination
        problem, size, count = partition.problem, partition.point_size, partition.point_count
        coupling_count = size * int(tracks.columns[-1]) + host.LANES  # rows are read whole
        self.processes = processes = partition.processes
        is_single = symbolic is None and processes.total(coupling_count) > _MOST_DOUBLE_COUPLINGS
        needed = coupling_count * (4 if is_single else 8) + 8 * partition.shapes.total_size
        host.require_memory(needed, "Solving this graph", processes.memory_bytes())
        firsts = tracks.first_unknown if symbolic is None else symbolic.layout.first_unknown
        firsts = partition.first_unknowns(firsts[:-1])
        self._kept = kept = int(tracks.first_unknown[-1])
        super().__init__(problem, values, firsts, threads, clock, kept + size * count)
        self.pace = CAUTIOUS if partition.has_points else Pace()
        self.least_damping = _LEAST_SINGLE_DAMPING if is_single else LEAST_DAMPING
        self.held[:kept] = processes.add_up(self.held[:kept].astype(np.float64))
        self._held, self._forcing = np.flatnonzero(self.held), Forcing(partition.has_points)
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
        self._inverter = Launch().add(_inverse_kernel(size), ports, count)
        self._complement = Complement(points, threads, processes)
        self._reduction: Reduction = (
            IterativeReduction(self._complement, partition)
            if symbolic is None
            else FactoredReduction(self._complement, symbolic)
        )
        self._accumulator = Accumulator(
            partition, targets, points, self._blocks, self.trial, threads
        )
        self._others = partition.others
        self._other_evaluator = Evaluator(
            replace(problem, batches=self._others), self.trial, threads
        )
        self._own_records = self._records_to_fill(partition)
        self._other_evaluator.write_to(self._own_records)

    def _records_to_fill(self, partition: Partition) -> records.Records:
        return self._reduction.records

    def _fill_records(self) -> float:
        cost = self._accumulator.linearize(self._own_records.values)
        return cost + (self._other_evaluator.linearize() if self._others else 0.0)

    def linearize(self) -> float:
        self.clock.start("evaluate")
        own, cost = self._reduction.records, self._fill_records()
        records.sum_rows(own, False, self._gradient[: self._kept], 0)
        records.sum_rows(own, True, self._diagonal[: self._kept], 0)
        self._gradient[self._held] = 0
        return cost

    def _failure(self) -> NumericalError:
        suspects = replace(self.problem, batches=self._others + self._accumulator.costliest())
        return Evaluator(suspects, self.trial, 1).blame()

    def diagonal(self) -> Floats:
        return self._diagonal

    def scale(self) -> Floats:
        """Not the largest seen: a point that recedes would be damped ever more, and would crawl."""
        if not self.is_on_trial:
            vectors.in_slices(_set_scale, self._scale, self._diagonal, threads=self.threads)
        return self._scale

    def gradient(self) -> Floats:
        return self._gradient.copy()

    def solve(self, damping: float) -> Step:
        self.clock.start("factorize")
        kept, shifts, gradient = self._kept, self._shifts, self._gradient
        is_full = damping <= self.least_damping
        damp = functools.partial(np.multiply, max(damping, self.least_damping))
        vectors.in_slices(damp, self.scale(), shifts, threads=self.threads)
        shifts[self._held] = np.inf
        self._inverter.run(self.threads)
        vector = np.zeros(self.unknown_count)
        if kept:
            self._reduction.prepare(shifts[:kept], self._diagonal[:kept])
            self.clock.start("substitute")
            reduced = gradient[:kept] + self._complement.spread(gradient=gradient[kept:])
            vector[:kept] = self._reduction.solve(reduced, self._forcing.next(is_full))
        self._complement.substitute_back(vector[:kept], gradient[kept:], vector[kept:])
        shifts[self._held] = 0
        vectors.in_slices(np.multiply, shifts, vector, shifts, threads=self.threads)
        # This holds for a truncated solve too, whose residual is orthogonal to its step.
        decrease = (self.dot(shifts, vector) - self.dot(gradient, vector)) / 2
        return Step(vector, max(decrease, 0.0) if math.isfinite(decrease) else math.inf, is_full)

    def solve_again(self, worthwhile: float) -> Step | None:
        """The last solve's W is gone, and S cannot be used without it."""
        return None

    def curvature(self, vector: Floats) -> float:
        total = records.curvature(self._reduction.records, vector[: self._kept])
        return total + self.processes.total(self._curvature_of_points(vector))

    def _curvature_of_points(self, vector: Floats) -> float:
        kept, blocks = self._kept, self._blocks
        if kept == len(vector):
            return 0.0
        steps = vector[kept:].reshape(blocks.diagonal.shape)
        rows, columns = np.tril_indices(len(steps.T), -1)
        total = 2 * records.dot(self._complement.collect(vector[:kept]), vector[kept:])
        total += 2 * float((blocks.lower * steps[:, rows] * steps[:, columns]).sum())
        return total + float((blocks.diagonal * steps * steps).sum())

    def is_determined(self) -> bool:
        return True

    def require_determined(self) -> None:
        """The least damping determines every unknown."""
