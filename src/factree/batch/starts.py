"""Decides where the descent of a pose graph starts, and whether its result deserves another try."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from factree.batch.growth import grow
from factree.batch.guesses import Chains, apply_guesses
from factree.batch.relaxation import TRANSLATION_SIZES, dimension, largest_turn, relax
from factree.batch.sparse_system import SparseSystem
from factree.batch.swing import swing
from factree.batch.timing import Stopwatch
from factree.batch.trust_region import Descent, Outcome
from factree.errors import NumericalError
from factree.linear.front import Floats

# Wrong minima come from loops that wind the wrong number of times. In radians: a guess whose
# rotations are all within the first needs no help; a result with one past the second is suspect.
_SMALL_TURN = 0.2
_SUSPECT_TURNS = {2: 0.5, 3: 1.5}  # by dimension: in space, noise adds up over three axes
_EASY_ITERATIONS, _FIRST_TRY_ITERATIONS = 15, 50


def _pose_chains(chains: Sequence[Chains]) -> list[Chains]:
    return [chain for chain in chains if chain.space.manifold in TRANSLATION_SIZES]


def guess_is_close(chains: Sequence[Chains], values: Floats) -> bool:
    """Whether the rotations agree so well with the relative poses that no other start is needed."""
    links = [link for chain in _pose_chains(chains) for link in chain.links]
    return not links or largest_turn(links, values) < _SMALL_TURN


class Starts:
    """`name` says which start gave the values that the system holds."""

    def __init__(self, system: SparseSystem, chains: Sequence[Chains], clock: Stopwatch) -> None:
        self._system, self._clock, self.name = system, clock, "guess"
        self._chains = _pose_chains(chains)
        self._links = [link for chain in self._chains for link in chain.links]

    def _with_poses_from(self, place: Callable[[Chains, Floats], None]) -> Floats:
        problem = self._system.problem
        values, placed = self._system.values.copy(), problem.pinned()
        for chain in self._chains:
            place(chain, values)
            placed[chain.a] = placed[chain.b] = True
        if not placed.all():  # landmarks move with the poses that saw them
            apply_guesses(problem, values, placed)
        return values

    def _relaxed(self) -> Floats:
        return self._with_poses_from(functools.partial(relax, self._system))

    def _swung(self) -> Floats:
        system = self._system
        system.linearize()
        step = system.solve(0.0).vector
        self._clock.start("initialize")
        return self._with_poses_from(functools.partial(swing, system, step))

    def _offer(self, name: str, values: Floats, cost_to_beat: float) -> bool:
        wins = self._system.cost_at(values) < cost_to_beat
        if wins:
            self._system.restart(values)
            self.name = name
        return wins

    def _exceeds_its_noise(self, cost: float) -> bool:
        system = self._system
        rows = sum(batch.count * batch.form.residual.size for batch in system.problem.batches)
        return 2 * cost > max(rows - system.unknown_count, 1)

    def _has_suspect_turn(self) -> bool:
        return any(
            largest_turn([link], self._system.values) > _SUSPECT_TURNS[dimension(link.space)]
            for link in self._links
            if link.batch.form.loss is None
        )

    def _regrown(self, descent: Descent) -> Floats:
        system = self._system
        values, memory = system.values, system.cholesky.memory
        with contextlib.suppress(NumericalError):  # a start that is not finite simply loses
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
        system, clock = self._system, self._clock
        run = run or functools.partial(descent.run, system)
        if not self._links:
            return run(max_iterations)
        clock.start("initialize")
        is_close = guess_is_close(self._chains, system.values)
        if not is_close:
            cost = system.cost_at(system.values)
            if not self._offer("relaxation", self._relaxed(), cost) and math.isfinite(cost):
                self._offer("guess", self._swung(), cost)
        outcome = run(min(max_iterations, _FIRST_TRY_ITERATIONS))
        if descent.was_stopped or len(descent.history) == max_iterations:
            return outcome

        clock.start("initialize")
        clear_gain, moved = descent.cost * (1 - 1e-4), False
        # A guess can be close to a wrong minimum, for example if another solver left it there.
        if is_close and self._exceeds_its_noise(descent.cost):
            moved = self._offer("relaxation", self._relaxed(), clear_gain)
        is_hard = len(descent.history) > _EASY_ITERATIONS
        if not moved and (is_hard or (not is_close and self._has_suspect_turn())):
            moved = self._offer("growth", self._regrown(descent), clear_gain)
        unfinished = not outcome.converged and len(descent.history) == _FIRST_TRY_ITERATIONS
        return run(max_iterations) if moved or unfinished else outcome
