"""Values that stay within their bounds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.bounds import Bounds
from factree.core.problem import Problem
from factree.nonlinear.penalty import Penalty
from factree.nonlinear.state import HostState
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import kernel


class Sides(NamedTuple):
    """The finite bounds, one by one."""

    unknowns: NDArray[np.intp]
    places: NDArray[np.intp]  # in the values
    signs: Floats  # 1 for an upper bound, and -1 for a lower one
    limits: Floats


@kernel
def _stop_at_bounds(sides: Sides, before: Floats, step: Floats, moved: Floats) -> None:
    """A step to a bound ends exactly on it, whatever the rounding."""
    for side in range(len(sides.limits)):
        place = sides.places[side]
        limit = sides.limits[side]
        sign = sides.signs[side]
        reaches = sign * step[sides.unknowns[side]] >= sign * (limit - before[place])
        if reaches or sign * moved[place] > sign * limit:
            moved[place] = limit


class BoundedState(HostState):
    evaluator: Penalty

    def __init__(
        self,
        problem: Problem,
        values: Floats,
        first_unknown: Indices,
        unknown_count: int,
        threads: int,
        clock: Stopwatch,
    ) -> None:
        super().__init__(problem, values, first_unknown, unknown_count, threads, clock)
        self.family_unknowns = [self.unknowns_of(f)[0] for f in problem.families.values()]
        self._places = np.zeros(unknown_count, np.intp)  # in the values, of a vector's unknowns
        self._is_bounded = np.zeros(unknown_count, np.bool_)
        for family in problem.families.values():
            if family.bounds is not None:
                unknowns, rows = self.unknowns_of(family)
                places = np.arange(family.numbers.start, family.numbers.stop)
                self._places[unknowns] = places.reshape(family.count, -1)[rows]
                self._is_bounded[unknowns] = True
        self._bounds = self._bounds_in(problem)
        self.held |= self._bounds.lower == self._bounds.upper
        self.moves = ~self.held
        limits = np.column_stack(self._bounds)
        bounded, is_upper = np.nonzero(np.isfinite(limits) & self.moves[:, np.newaxis])
        self.sides = Sides(
            bounded.copy(), self._places[bounded], 2.0 * is_upper - 1, limits[bounded, is_upper]
        )

    def _bounds_in(self, problem: Problem) -> Bounds:
        of_values = Bounds.none(len(problem.values) + 1)
        for family in problem.families.values():
            if family.bounds is not None:
                of_values.lower[family.numbers] = family.bounds.lower.ravel()
                of_values.upper[family.numbers] = family.bounds.upper.ravel()
        places = np.where(self._is_bounded, self._places, len(problem.values))
        return Bounds(of_values.lower[places], of_values.upper[places])

    def read_bounds(self, problem: Problem) -> None:
        """Those of a problem in which the same ones are finite, and the same ones equal."""
        self._bounds = bounds = self._bounds_in(problem)
        sides = self.sides
        upper = bounds.upper[sides.unknowns]
        sides.limits[:] = np.where(sides.signs > 0, upper, bounds.lower[sides.unknowns])

    def _new_evaluator(self) -> Penalty:
        count = self.unknown_count
        return Penalty(self.problem, self.trial, self.first_unknown, count, self.threads)

    def room(self) -> Bounds:
        """The bounds on a step from the trial values."""
        values = self.trial[self._places]
        return Bounds(self._bounds.lower - values, self._bounds.upper - values)

    def _apply_step(self) -> None:
        before = self.trial.copy()
        super()._apply_step()
        _stop_at_bounds(self.sides, before, self._step, self.trial)
