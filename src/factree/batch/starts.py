"""Decides where the descent of a pose graph starts, and whether its result deserves another try."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from factree.batch.fit import redundancy
from factree.batch.growth import grow, reckon
from factree.batch.guesses import Chains, Mask, apply_guesses, reckoned_family
from factree.batch.relaxation import TRANSLATION_SIZES, Relaxation, Turns, dimension
from factree.batch.sparse_system import SparseSystem
from factree.batch.swing import swing
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent, Outcome
from factree.errors import MissingValueError, NumericalError
from factree.linear.front import Floats
from factree.model.problem import Family

# Wrong minima come from loops that wind the wrong number of times. In radians: a guess whose
# rotations are all within the first needs no help; a result with one past the second is suspect.
_SMALL_TURN = 0.2
_SUSPECT_TURNS = {2: 0.5, 3: 1.5}  # by dimension: in space, noise adds up over three axes
_EASY_ITERATIONS, _FIRST_TRY_ITERATIONS = 15, 50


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

    def __init__(self, system: SparseSystem, chains: Sequence[Chains]) -> None:
        self._system, self.name, self._chains = system, "guess", _pose_chains(chains)
        self._turns = _turns_of(chains, system.trial)
        self._relaxations: list[Relaxation] | None = None  # kept only for a set-up that is reused

    def begin_anew(self) -> None:
        """For new numbers in the same arrays."""
        self.name, self._relaxations = "guess", self._relaxations or []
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
        step, values = system.solve(0.0).vector, system.values.copy()
        system.clock.start("initialize")
        for chain in self._chains:
            swing(system, step, chain, values)
        return self._with_landmarks(values)

    def _offer(self, name: str, values: Floats, cost_to_beat: float) -> bool:
        wins = self._system.cost_at(values) < cost_to_beat
        if wins:
            self._system.restart(values)
            self.name = name
        return wins

    def _has_suspect_turn(self) -> bool:
        return any(
            largest() > _SUSPECT_TURNS[dimension(largest.link.space)]
            for largest in self._turns
            if largest.link.batch.form.loss is None
        )

    def _regrown(self, descent: Descent, reckoned: Family | None) -> Floats:
        system = self._system
        values, memory = system.values, system.cholesky.memory
        with contextlib.suppress(NumericalError, MissingValueError):  # such a start simply loses
            if reckoned:
                values = reckon(system, reckoned)
            for chain in self._chains:
                values = grow(system, chain, values)
            rival = SparseSystem(system.problem, system.analysis, values, Stopwatch(""), memory)
            Descent(descent.method, descent.tolerance).run(rival, _FIRST_TRY_ITERATIONS)
            values = rival.values
        return values

    def descend(
        self, descent: Descent, max_iterations: int, run: Callable[[int], Outcome] | None = None
    ) -> Outcome:
        """`run` descends from the system's values in its stead, and leaves the result in it."""
        system, clock = self._system, self._system.clock
        run = run or functools.partial(descent.run, system)
        reckoned = None if self._turns else reckoned_family(system.problem)
        if not self._turns and not reckoned:
            return run(max_iterations)
        clock.start("initialize")
        is_close = _are_small(self._turns)
        if not is_close:
            cost = system.cost_at(system.values)
            if not self._offer("relaxation", self._relaxed(), cost) and math.isfinite(cost):
                self._offer("guess", self._swung(), cost)
        first_try = _EASY_ITERATIONS + 1 if reckoned else _FIRST_TRY_ITERATIONS
        outcome = run(min(max_iterations, first_try))
        if descent.was_stopped or len(descent.history) == max_iterations:
            return outcome

        clock.start("initialize")
        clear_gain, moved = descent.cost * (1 - 1e-4), False
        # A guess can be close to a wrong minimum, for example if another solver left it there.
        # A relaxation is cheap, so any cost above the expected one gets it, significant or not.
        if is_close and self._turns and 2 * descent.cost > max(redundancy(system.problem), 1):
            moved = self._offer("relaxation", self._relaxed(), clear_gain)
        is_hard = len(descent.history) > _EASY_ITERATIONS
        if not moved and (is_hard or (not is_close and self._has_suspect_turn())):
            moved = self._offer("growth", self._regrown(descent, reckoned), clear_gain)
        unfinished = not outcome.converged and len(descent.history) == first_try
        return run(max_iterations) if moved or unfinished else outcome
