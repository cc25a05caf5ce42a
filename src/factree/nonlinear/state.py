"""The values that a minimiser moves, and their cost. Ceres calls this part the evaluator."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem
from factree.geometry.poses import translation_size
from factree.linear import vectors
from factree.linear.schur.processes import ALONE, Processes
from factree.nonlinear.evaluator import Evaluator, stepper
from factree.nonlinear.point_detection import has_many_points
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.kernel import kernel

EPSILON = float(np.finfo(np.float64).eps)
VALUE_ROUNDING = 100 * EPSILON**2  # of H's diagonal times the square of a value
# In any ordinary step a few unknowns cross zero, and H's diagonal drifts.
ORDINARY_SHARE = 0.1
STEADY_RATIO = 0.3
STALE_RATIO = 1e6  # of a scale to the diagonal; damping then all but holds that unknown


class Costs(Protocol):
    """Of the trial values."""

    @property
    def costs(self) -> Floats:
        """Each factor's part of the last `cost`."""

    def cost(self) -> float: ...


@kernel
def _count_long_steps(firsts: Indices, size: int, step: Floats, numbers: Floats) -> tuple[int, int]:
    long_count = count = 0
    for row in range(len(firsts)):
        for k in range(size if firsts[row] != NONE else 0):
            long_count += abs(step[firsts[row] + k]) > abs(numbers[row * size + k])
            count += 1
    return long_count, count


def _is_steady(before: Floats, after: Floats) -> NDArray[np.bool_]:
    """Which entries of H's diagonal a step has left much as they were."""
    return (after >= STEADY_RATIO * before) & (before >= STEADY_RATIO * after)


def _set_scale(scale: Floats, diagonal: Floats) -> None:
    scale[:] = diagonal
    scale[diagonal <= 0] = 1.0


class State(ABC):
    """Accepted values and trial values, with the unknowns numbered as a linear solver chose.

    A subclass says where the arrays are kept, and sets `evaluator` and `held`.
    """

    xp: Any = np
    """The module of the arrays: NumPy or CuPy."""
    evaluator: Costs
    held: NDArray[np.bool_]
    """The unknowns that must not move, such as the fixed components of a variable."""

    def __init__(
        self,
        problem: Problem,
        values: Floats,
        first_unknown: Indices,
        unknown_count: int,
        clock: Stopwatch,
        processes: Processes = ALONE,
    ) -> None:
        """`first_unknown` is by variable of the problem, and NONE for those that do not move."""
        self.problem = problem
        self.first_unknown = first_unknown
        self.unknown_count = unknown_count
        self.clock = clock
        self.processes = processes
        self.has_many_points = processes.total(has_many_points(problem)) > 0
        self.accepted: Floats = self.xp.empty(len(values))
        self.trial: Floats = self.xp.empty(len(values))
        self._step: Floats = self.xp.zeros(unknown_count)
        self.restart(values)

    @functools.cached_property
    def _scale(self) -> Floats:
        """Most solves never damp a step, and so need none."""
        scale: Floats = self.xp.ones(self.unknown_count)
        return scale

    @abstractmethod
    def to_host(self, array: Floats) -> Floats: ...

    @abstractmethod
    def _copy(self, target: Floats, source: Floats) -> None: ...

    @abstractmethod
    def _elementwise(self, function: Callable[..., None], *arrays: Floats) -> None: ...

    @abstractmethod
    def _apply_step(self) -> None:
        """Move the trial values by `_step`."""

    @abstractmethod
    def _count_long_steps(self, family: Family) -> tuple[int, int]:
        """A family's unknowns whose `_step` is larger than their accepted value, and all."""

    def restart(self, values: Floats) -> None:
        """Make these the accepted and the trial values."""
        self._copy(self.accepted, self.xp.asarray(values))
        self._largest_diagonal: Floats | float = 0.0
        self._scale_is_current = False
        self.revert()

    def retract(self, step: Floats) -> None:
        """Move the trial values by a step."""
        self.clock.start("evaluate")
        self._is_on_trial = True
        self._copy(self._step, step)
        self._apply_step()

    def accept(self) -> None:
        self._is_on_trial = self._scale_is_current = False
        self._copy(self.accepted, self.trial)

    def revert(self) -> None:
        self._is_on_trial = False
        self._copy(self.trial, self.accepted)

    def cost(self) -> float:
        """At the trial values."""
        self.clock.start("evaluate")
        return self.processes.total(self.evaluator.cost())

    def count_costs_over(self, least: float) -> float:
        """How many factors cost at least so much at the trial values."""
        self.evaluator.cost()
        return self.processes.total(int((self.evaluator.costs >= least).sum()))

    def unknowns_of(self, family: Family) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """A row of unknowns for each of a family's variables that move, and those variables."""
        firsts = self.first_unknown[family.variables]
        rows = np.flatnonzero(firsts != NONE)
        unknowns = self.xp.asarray(firsts[rows, np.newaxis]) + self.xp.arange(family.space.dim)
        return unknowns, self.xp.asarray(rows)

    def owners(self) -> NDArray[np.intp]:
        """The variable of each unknown."""
        owners: NDArray[np.intp] = self.xp.empty(self.unknown_count, np.intp)
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            owners[unknowns] = rows[:, np.newaxis] + family.variables.start
        return owners

    def sum_by_variable(self, vector: Floats) -> Floats:
        """For each variable of the problem, the sum of its entries of a vector of unknowns."""
        sums = self.xp.zeros(len(self.problem.flags))
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            sums[family.variables][rows] = vector[unknowns].sum(axis=1)
        return self.to_host(sums)

    def scale(self, find_diagonal: Callable[[], Floats]) -> Floats:
        """The metric of the trust region, which stays as it is while a step is on trial.

        It is the largest that H's diagonal has been (Moré, 1978). With many points it is the
        present diagonal, since a point that recedes would be damped ever more, and would crawl.
        """
        if not (self._is_on_trial or self._scale_is_current):
            self._scale_is_current = True
            diagonal = find_diagonal()
            if not self.has_many_points:
                diagonal = self.xp.maximum(diagonal, self._largest_diagonal)
                self._largest_diagonal = diagonal
            self._elementwise(_set_scale, self._scale, diagonal)
        return self._scale

    def is_stale(self, scale: Floats, diagonal: Floats, negligible: float) -> bool:
        """Whether H's diagonal has fallen far below a scale, for an unknown that still matters.
        One whose whole value is worth a negligible cost has evaporated, and is best left damped."""
        matters = self.rounding_costs(diagonal) > VALUE_ROUNDING * negligible
        return self.processes.total(int((matters & (STALE_RATIO * diagonal < scale)).any())) > 0

    def rounding_costs(self, diagonal: Floats) -> Floats:
        """For each unknown, the cost that rounding the values to doubles can cause."""
        costs: Floats = self.xp.zeros(self.unknown_count)
        for family in self.problem.families.values():
            unknowns, rows = self.unknowns_of(family)
            sizes = abs(family.rows_in(self.accepted)[rows])
            own = VALUE_ROUNDING * diagonal[unknowns]
            if family.space.manifold is None:
                own *= sizes * sizes
            else:  # far from the origin a position is coarse, but a rotation is as fine as ever
                translation = slice(translation_size(family.space.manifold) or None)
                own[:, translation] *= sizes.max(axis=1, keepdims=True).clip(1.0, None) ** 2
            costs[unknowns] = own
        return costs

    @functools.cached_property
    def _vector_families(self) -> dict[str, Family]:
        return {name: f for name, f in self.problem.families.items() if f.space.manifold is None}

    def _is_common(self, count: Callable[[Family], tuple[int, int]]) -> bool:
        """Whether, for some family of vectors, one count is over an ordinary share of another."""
        own = {name: count(family) for name, family in self._vector_families.items()}
        excess: defaultdict[str, float] = defaultdict(float)
        for of_process in self.processes.gather(own):
            for name, (part, whole) in of_process.items():
                excess[name] += part - ORDINARY_SHARE * whole
        return max(excess.values(), default=0) > 0

    def risks_evaporation(self, find_diagonals: Callable[[], tuple[Floats, Floats]]) -> bool:
        """Whether the step on trial changes parameters by more than their own size, and with that
        how much they matter, as H's diagonals before and after it show.

        Such a step often lands on a plateau, where a parameter no longer has any effect. That is
        the parameter evaporation of Transtrum, Machta and Sethna (2011).
        """
        if not self._is_common(self._count_long_steps):
            return False
        is_unsteady = ~_is_steady(*find_diagonals())

        def count_unsteady(family: Family) -> tuple[int, int]:
            unknowns, _ = self.unknowns_of(family)
            return int(is_unsteady[unknowns].sum()), unknowns.size

        return self._is_common(count_unsteady)


class HostState(State):
    """In this process's memory."""

    evaluator: Evaluator

    def __init__(
        self,
        problem: Problem,
        values: Floats,
        first_unknown: Indices,
        unknown_count: int,
        threads: int,
        clock: Stopwatch,
        processes: Processes = ALONE,
    ) -> None:
        self.threads = threads
        super().__init__(problem, values, first_unknown, unknown_count, clock, processes)
        self.evaluator = self._new_evaluator()
        self._stepper = stepper(problem, first_unknown, self.trial, self._step)
        self.held = np.zeros(unknown_count, np.bool_)
        for family in problem.families.values():
            if family.held is not None:
                unknowns, rows = self.unknowns_of(family)
                self.held[unknowns] = family.held[rows]

    def _new_evaluator(self) -> Evaluator:
        return Evaluator(self.problem, self.trial, self.threads)

    def to_host(self, array: Floats) -> Floats:
        return array

    def _copy(self, target: Floats, source: Floats) -> None:
        vectors.copy(target, source, self.threads)

    def _elementwise(self, function: Callable[..., None], *arrays: Floats) -> None:
        vectors.in_slices(function, *arrays, threads=self.threads)

    def _apply_step(self) -> None:
        self._stepper.run(self.threads)

    def _count_long_steps(self, family: Family) -> tuple[int, int]:
        firsts = self.first_unknown[family.variables]
        rows = family.rows_in(self.accepted)
        return _count_long_steps(firsts, family.space.dim, self._step, rows)

    def cost_at(self, values: Floats) -> float:
        self.trial[:] = values
        cost = self.evaluator.cost()
        self.revert()
        return cost
