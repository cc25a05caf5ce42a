"""The part of a `System` that does not depend on how its steps are found."""

import functools
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem
from factree.errors import NumericalError
from factree.factors.projection import DEPTHS, bal_projection, depths
from factree.geometry.planar import SE2
from factree.geometry.spatial import SE3, Sim3
from factree.linear import vectors
from factree.linear.schur.processes import ALONE, Processes
from factree.nonlinear.evaluator import Evaluator, stepper
from factree.nonlinear.point_detection import has_many_points
from factree.nonlinear.system import CAUTIOUS, Pace
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import kernel
from factree.runtime.spans import spans

EPSILON = float(np.finfo(np.float64).eps)
_MOST_LEAPS = 0.1  # the part of a family's unknowns that may leap in an ordinary step
_STEADY_RATIO = 0.3
_POSITION_SIZES: dict[type, int] = {SE2: 2, SE3: 3, Sim3: 3}


@kernel
def _count_leaps(firsts: Indices, size: int, vector: Floats, numbers: Floats) -> tuple[int, int]:
    """The unknowns that change by more than their own size, and all of them."""
    firsts, vector, numbers = spans((firsts, vector, numbers))
    leaps = count = 0
    for row in range(len(firsts)):
        for k in range(size if firsts[row] != NONE else 0):
            leaps += abs(vector[firsts[row] + k]) > abs(numbers[row * size + k])
            count += 1
    return leaps, count


def count_unsteady(before: Floats, after: Floats) -> tuple[int, int]:
    """The entries of H's diagonal that do not stay about the same, and all. Also on a GPU."""
    is_steady = (after >= _STEADY_RATIO * before) & (before >= _STEADY_RATIO * after)
    return int((~is_steady).sum()), before.size


def are_many(counts: dict[str, tuple[int, int]], processes: Processes = ALONE) -> bool:
    """Whether, for some family, the first count is more than a small part of the second."""
    excess: defaultdict[str, float] = defaultdict(float)
    for own in processes.gather(counts):
        for name, (some, count) in own.items():
            excess[name] += some - _MOST_LEAPS * count
    return max(excess.values(), default=0) > 0


def rounding_costs(family: Family, rows: Floats, diagonal: Floats) -> Floats:
    """For the unknowns of some of a family's variables. Also on a GPU."""
    costs: Floats = 100 * EPSILON**2 * diagonal
    if family.space.manifold is None:
        return costs * rows * rows
    # A pose far from the origin has a coarse position, but its rotation is as fine as ever.
    lengths = slice(_POSITION_SIZES.get(family.space.manifold))
    costs[:, lengths] *= abs(rows).max(axis=1, keepdims=True).clip(1.0, None) ** 2
    return costs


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

    processes: Processes = ALONE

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
        self.problem = problem
        self.first_unknown = first_unknown
        self.threads = threads
        self.clock = clock
        self.unknown_count = unknown_count or int(problem.structure.sizes.sum())
        self.values, self.trial, self._before_step = (
            vectors.copy(np.empty(len(values)), values, threads) for _ in range(3)
        )
        self.pace = CAUTIOUS if self.processes.total(has_many_points(problem)) else Pace()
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

    def owners(self) -> NDArray[np.intp]:
        """The variable of each unknown, or NONE where only other processes have it."""
        owners = np.full(self.unknown_count, NONE, np.intp)
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            owners[unknowns] = rows[:, np.newaxis] + family.variables.start
        return owners

    def diagonal(self) -> Floats:
        """Of H at the last linearisation."""
        raise NotImplementedError

    def scale(self) -> Floats:
        if not self.is_on_trial:
            np.maximum(self._scale, self.diagonal(), out=self._scale)
        return np.where(self._scale > 0, self._scale, 1.0)

    def restart(self, values: Floats) -> None:
        self.values[:] = self.trial[:] = values
        self._scale[:] = 0
        self.is_on_trial = False

    def cost_at(self, values: Floats) -> float:
        self.trial[:] = values
        cost = self.evaluator.cost()
        self.revert()
        return cost

    def cost(self) -> float:
        self.clock.start("evaluate")
        return self.processes.total(self.evaluator.cost())

    def count_costs_over(self, least: float) -> float:
        self.evaluator.cost()
        return self.processes.total(int(np.count_nonzero(self.evaluator.costs >= least)))

    def explain_failure(self) -> NumericalError:
        return with_depth_advice(self._failure(), self.problem, self.trial)

    def _failure(self) -> NumericalError:
        return self.evaluator.explain_failure()

    def dot(self, left: Floats, right: Floats) -> float:
        return vectors.dot(left, right, self.threads)

    @functools.cached_property
    def _plain_families(self) -> dict[str, Family]:
        return {name: f for name, f in self.problem.families.items() if f.space.manifold is None}

    def diagonals(self) -> tuple[Floats, Floats]:
        """Of H where the step on trial began, and at the last linearisation."""
        raise NotImplementedError

    def is_leap(self, vector: Floats) -> bool:
        leaps = {
            name: _count_leaps(
                self.first_unknown[f.variables], f.space.dim, vector, f.rows_in(self.values)
            )
            for name, f in self._plain_families.items()
        }
        if not are_many(leaps, self.processes):
            return False
        before, after = self.diagonals()
        unknowns = {name: self.unknowns_of(f)[0] for name, f in self._plain_families.items()}
        changes = {name: count_unsteady(before[own], after[own]) for name, own in unknowns.items()}
        return are_many(changes, self.processes)

    def rounding_costs(self) -> Floats:
        costs = np.zeros(self.unknown_count)
        diagonal = self.diagonal()
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            own = family.rows_in(self.values)[rows]
            costs[unknowns] = rounding_costs(family, own, diagonal[unknowns])
        return costs

    def rounding_cost(self) -> float:
        return self.processes.total(float(self.rounding_costs().sum()))

    def sum_by_variable(self, vector: Floats) -> Floats:
        sums = np.bincount(self.owners() + 1, vector, len(self.problem.flags) + 1)
        return np.asarray(sums[1:], np.float64)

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
