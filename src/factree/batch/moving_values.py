"""The part of a `System` that does not depend on how its steps are found."""

import functools

import numpy as np
from numpy.typing import NDArray

from factree.batch.system import Pace
from factree.batch.timing import Stopwatch
from factree.elimination.graph import NONE, Indices
from factree.errors import NumericalError
from factree.factors.inertial import inertial
from factree.factors.projection import DEPTHS, bal_projection, depths
from factree.jit.kernel import kernel
from factree.jit.spans import spans
from factree.linear import vectors
from factree.linear.front import Floats
from factree.model.linearization import Evaluator, stepper
from factree.model.problem import Family, Problem

EPSILON = float(np.finfo(np.float64).eps)
MOST_LEAPS = 0.1  # the part of the unknowns that an ordinary step may change by their own size


@kernel
def _count_leaps(firsts: Indices, size: int, vector: Floats, numbers: Floats) -> int:
    firsts, vector, numbers = spans((firsts, vector, numbers))
    count = 0
    for row in range(len(firsts)):
        for k in range(size if firsts[row] != NONE else 0):
            count += abs(vector[firsts[row] + k]) > abs(numbers[row * size + k])
    return count


def with_depth_advice(error: NumericalError, problem: Problem, values: Floats) -> NumericalError:
    """The error, with a word on the points that are behind their cameras if there are any."""
    tested = (DEPTHS.keys() - {bal_projection}).__contains__
    batches = (batch for batch in problem.batches if tested(batch.form.residual.kind))
    if behind := sum(np.count_nonzero(depths(batch, values) <= 0) for batch in batches):
        return NumericalError(
            f"{error} In {behind:,} observations the point is not in front of the camera, and "
            "so has no pixel. ft.behind_camera finds them, for graph.remove."
        )
    return error


class MovingValues:
    """Accepted and trial values, for a numbering of the unknowns that a subclass chooses."""

    pace = Pace()

    def __init__(
        self,
        problem: Problem,
        values: Floats,
        first_unknown: Indices,
        threads: int,
        clock: Stopwatch,
        unknown_count: int | None = None,
    ) -> None:
        """`first_unknown` is by variable of the problem, and NONE for those that do not move."""
        self.problem, self.first_unknown = problem, first_unknown
        self.threads, self.clock = threads, clock
        self.unknown_count = unknown_count or int(problem.structure.sizes.sum())
        self.values, self.trial, self._before_step = (
            vectors.copy(np.empty(len(values)), values, threads) for _ in range(3)
        )
        self.is_on_trial = False
        self.evaluator = Evaluator(problem, self.trial, threads)
        self._step, self._scale = np.zeros((2, self.unknown_count))
        self._stepper = stepper(problem, first_unknown, self._before_step, self._step, self.trial)
        self.held = np.zeros(self.unknown_count, np.bool_)
        for family in problem.families.values():
            if family.held is not None:
                unknowns, rows = self.unknowns_of(family)
                self.held[unknowns] = family.held[rows]

    def unknowns_of(self, family: Family) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """A row of unknowns for each of a family's variables that move, and those variables."""
        firsts = self.first_unknown[family.variables]
        rows = np.flatnonzero(firsts != NONE)
        return firsts[rows, np.newaxis] + np.arange(family.space.dim), rows

    def diagonal(self) -> Floats:
        """Of H at the last linearisation."""
        raise NotImplementedError

    def scale(self) -> Floats:
        if not self.is_on_trial:
            np.maximum(self._scale, self.diagonal(), out=self._scale)
        return np.where(self._scale > 0, self._scale, 1.0)

    def restart(self, values: Floats) -> None:
        self.values[:] = self.trial[:] = values
        self._scale[:], self.is_on_trial = 0, False

    def cost_at(self, values: Floats) -> float:
        self.trial[:] = values
        cost = self.evaluator.cost()
        self.revert()
        return cost

    def cost(self) -> float:
        self.clock.start("evaluate")
        return self.evaluator.cost()

    def explain_failure(self) -> NumericalError:
        return with_depth_advice(self._failure(), self.problem, self.trial)

    def _failure(self) -> NumericalError:
        return self.evaluator.explain_failure()

    def dot(self, left: Floats, right: Floats) -> float:
        return vectors.dot(left, right, self.threads)

    def is_leap(self, vector: Floats) -> bool:
        return self._leaps(vector) > MOST_LEAPS * len(vector)

    @functools.cached_property
    def _plain_families(self) -> list[Family]:
        """Velocities and IMU biases are left out: they flip as a rule, and have no plateaus."""
        problem = self.problem
        states = {
            f for b in problem.batches if b.form.residual.kind is inertial for f, _ in b.variables
        }
        return [f for f in problem.families.values() if not (f.space.manifold or f in states)]

    def _leaps(self, vector: Floats) -> int:
        leaps = 0
        for family in self._plain_families:
            firsts, numbers = self.first_unknown[family.variables], family.rows_in(self.values)
            leaps += _count_leaps(firsts, family.space.dim, vector, numbers)
        return leaps

    def rounding_cost(self) -> float:
        total, scale = 0.0, self.diagonal()
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            sizes = family.rows_in(self.values)[rows]
            if family.space.manifold is not None:
                sizes = abs(sizes).max(axis=1, keepdims=True, initial=1.0)
            total += float((scale[unknowns] * sizes * sizes).sum())
        return 100 * EPSILON**2 * total

    def retract(self, vector: Floats) -> None:
        self.clock.start("evaluate")
        self.is_on_trial = True
        vectors.copy(self._step, vector, self.threads)
        vectors.copy(self._before_step, self.trial, self.threads)
        self._stepper.run(self.threads)

    def accept(self) -> None:
        self.is_on_trial = False
        vectors.copy(self.values, self.trial, self.threads)

    def revert(self) -> None:
        self.is_on_trial = False
        vectors.copy(self.trial, self.values, self.threads)
