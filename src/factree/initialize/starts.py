"""Decides where the descent of a pose graph starts, and whether its result deserves another try."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from factree.core.problem import Family
from factree.errors import MissingValueError, NumericalError
from factree.initialize.alignment import Alignment
from factree.initialize.chordal import TRANSLATION_SIZES, Relaxation, Turns, dimension
from factree.initialize.guesses import Chains, apply_guesses, reckoned_family
from factree.initialize.incremental import grow, reckon
from factree.initialize.tree_integration import swing
from factree.nonlinear.chi_square import redundancy
from factree.nonlinear.minimizer import Descent, Outcome
from factree.nonlinear.sparse_system import SparseSystem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats, Mask

# Wrong minima come from loops that wind the wrong number of times. In radians: a guess whose
# rotations are all within the first needs no help; a result with one past the second is suspect.
_SMALL_TURN = 0.2
_SUSPECT_TURNS = {2: 0.5, 3: 1.5}  # by dimension: in space, noise adds up over three axes
_EASY_ITERATIONS = 15
_FIRST_TRY_ITERATIONS = 50


def _pose_chains(chains: Sequence[Chains]) -> list[Chains]:
    return [chain for chain in chains if chain.space.manifold in TRANSLATION_SIZES]


def _turns_of(chains: Sequence[Chains], values: Floats) -> list[Turns]:
    return [Turns(link, values) for chain in _pose_chains(chains) for link in chain.links]


def _are_small(turns: list[Turns]) -> bool:
    return not any(largest() >= _SMALL_TURN for largest in turns)


def guess_is_close(chains: Sequence[Chains], values: Floats) -> bool:
    """Whether the rotations agree so well with the relative poses that no other start is needed."""
    return _are_small(_turns_of(chains, values))


class Starts:
    """`name` says which start gave the values that the system holds."""

    def __init__(
        self, system: SparseSystem, chains: Sequence[Chains], align: Alignment | None
    ) -> None:
        self._align = align if align and align.is_possible else None
        self._system = system
        self.name = "guess"
        self._chains = _pose_chains(chains)
        self._turns = _turns_of(chains, system.trial)
        self._relaxations: list[Relaxation] | None = None  # kept only for a set-up that is reused

    def begin_anew(self) -> None:
        """For new numbers in the same arrays."""
        self.name = "guess"
        self._relaxations = self._relaxations or []
        for chain in self._chains:
            vars(chain).pop("measured", None)

    @functools.cached_property
    def _placed(self) -> Mask | None:
        """The variables that a start for the poses settles, or None if that is all of them."""
        placed = self._system.problem.pinned()
        for chain in self._chains:
            placed[chain.a] = placed[chain.b] = True
        return None if placed.all() else placed

    def _with_landmarks(self, values: Floats) -> Floats:
        if self._placed is not None:  # they move with the poses that saw them
            apply_guesses(self._system.problem, values, self._placed.copy())
        return values

    def _relaxed(self) -> Floats:
        system = self._system
        relaxations = self._relaxations or [Relaxation(system, chain) for chain in self._chains]
        if self._relaxations is not None:
            self._relaxations = relaxations
        for relax in relaxations:
            relax()
        values = system.trial.copy()
        system.revert()
        return self._with_landmarks(values)

    def _swung(self) -> Floats:
        system = self._system
        system.linearize()
        step = system.solve(0.0).vector
        values = system.values.copy()
        system.clock.start("initialize")
        for chain in self._chains:
            swing(system, step, chain, values)
        return self._with_landmarks(values)

    def _take_first(self, starts: Iterator[tuple[str, Floats]], cost_to_beat: float) -> bool:
        """The first that costs less, once it is aligned with the anchors."""
        for name, values in starts:
            self._system.forget_factor()
            if self._align and (aligned := self._align(values)) is not None:
                values = aligned
            if self._system.cost_at(values) < cost_to_beat:
                self._system.restart(values)
                self.name = name
                return True
        return False

    def _has_suspect_turn(self) -> bool:
        return any(
            largest() > _SUSPECT_TURNS[dimension(largest.link.space)]
            for largest in self._turns
            if largest.link.batch.form.loss is None
        )

    def _regrown(self, descent: Descent, reckoned: Family | None) -> Floats:
        system = self._system
        values = system.values
        memory = system.cholesky.memory
        with contextlib.suppress(NumericalError, MissingValueError):  # such a start simply loses
            if reckoned:
                values = reckon(system, reckoned)
            for chain in self._chains:
                values = grow(system, chain, values)
            rival = SparseSystem(system.problem, system.analysis, values, Stopwatch(""), memory)
            Descent(descent.method, descent.criterion).run(rival, _FIRST_TRY_ITERATIONS)
            values = rival.values
        return values

    def _first_starts(self, cost: float) -> Iterator[tuple[str, Floats]]:
        """In the place of a guess whose rotations are far off."""
        yield "relaxation", self._relaxed()
        if math.isfinite(cost):
            yield self.name, self._swung()

    def _second_starts(
        self, descent: Descent, was_close: bool, reckoned: Family | None
    ) -> Iterator[tuple[str, Floats]]:
        """Those that the result of a first descent gives cause to try."""
        # A guess can be close to a wrong minimum, for example if another solver left it there.
        # A relaxation is cheap, so any cost above the expected one gets it, significant or not.
        if (
            was_close
            and self._turns
            and 2 * descent.cost > max(redundancy(self._system.problem), 1)
        ):
            yield "relaxation", self._relaxed()
        is_hard = len(descent.history) > _EASY_ITERATIONS
        if is_hard or (not was_close and self._has_suspect_turn()):
            yield "growth", self._regrown(descent, reckoned)

    def descend(
        self, descent: Descent, max_iterations: int, run: Callable[[Descent, int], Outcome]
    ) -> Outcome:
        """`run` descends from the system's values, and leaves the result in it."""
        system = self._system
        clock = self._system.clock
        clock.start("initialize")
        if self._align and (aligned := self._align(system.values)) is not None:
            system.restart(aligned)
            self.name = "alignment"
        reckoned = None if self._turns else reckoned_family(system.problem)
        if not self._turns and not reckoned:
            return run(descent, max_iterations)
        if not (is_close := _are_small(self._turns)):
            cost = system.cost_at(system.values)
            self._take_first(self._first_starts(cost), cost)
        first_try = _EASY_ITERATIONS + 1 if reckoned else _FIRST_TRY_ITERATIONS
        outcome = run(descent, min(max_iterations, first_try))
        if descent.was_stopped or len(descent.history) == max_iterations:
            return outcome

        clock.start("initialize")
        starts = self._second_starts(descent, is_close, reckoned)
        moved = self._take_first(starts, descent.cost * (1 - 1e-4))
        unfinished = not outcome.converged and len(descent.history) == first_try
        return run(descent, max_iterations) if moved or unfinished else outcome
