"""The interface of a start: a way to find values that may be better to descend from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from factree.initialize.guesses import Chains, apply_guesses
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_solver import SparseSolver
from factree.runtime.arrays import Floats, Mask

EASY_ITERATIONS = 15  # a descent that takes more has probably crawled toward a wrong minimum
TRIAL_ITERATIONS = 50  # by when the cost shows which minimum a descent is heading for
SMALL_ERROR = 0.2  # radians; a guess whose rotations are all within it needs no help
SAME_MINIMUM = 1e-4  # costs that differ by a smaller part belong to one minimum


@dataclass
class StartContext:
    """What the starts know of the problem. A start may overwrite the solver's factorisation."""

    solver: SparseSolver
    chains: list[Chains]
    """The poses that relative measurements join, by group."""
    has_large_rotation_error: Callable[[], bool]
    """At the solver's values."""
    guess_is_close: bool = True
    """Whether the rotations of the guess agreed with those measurements."""
    is_reused: bool = False
    """Whether the set-up serves many solves, so that a start should keep its own."""

    @functools.cached_property
    def _known_from_poses(self) -> Mask:
        known = self.solver.problem.pinned()
        for chain in self.chains:
            known[chain.a] = known[chain.b] = True
        return known

    def with_landmarks(self, values: Floats) -> Floats:
        """Move the other variables with the poses that saw them."""
        if not self._known_from_poses.all():
            apply_guesses(self.solver.problem, values, self._known_from_poses.copy())
        return values


class Start:
    """Each method gives values for the whole problem, or None if it sees no cause to try."""

    name: str | None = None
    """For `Solution.start`. None for a start that only improves on the values that it finds."""

    def __init__(self, context: StartContext) -> None:
        self.context = context

    def instead_of_guess(self) -> Floats | None:
        """Before the first iteration."""
        return None

    def instead_of_result(self, descent: Descent, report: Callable[[], bool]) -> Floats | None:
        """After a first descent. Long work calls `report` now and then, which adds an entry to
        the history, and gives up if that returns True."""
        return None
