"""Decides where a descent starts, and whether its result deserves another try.

The starts are tried in order until one lowers the cost: first in the place of the guess, and again
in the place of the first descent's result.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from factree.geometry.poses import RIGID_GROUPS
from factree.initialize.alignment import Alignment
from factree.initialize.chordal import ChordalStart, RotationError, dimension
from factree.initialize.guesses import Chains, reckoned_family
from factree.initialize.incremental import IncrementalStart
from factree.initialize.start import (
    EASY_ITERATIONS,
    SAME_MINIMUM,
    SMALL_ERROR,
    TRIAL_ITERATIONS,
    Start,
    StartContext,
)
from factree.initialize.tree_integration import TreeIntegrationStart
from factree.nonlinear.components import Pieces
from factree.nonlinear.minimizer import STOPPED, Descent, Outcome
from factree.nonlinear.sparse_solver import SparseSolver
from factree.runtime.arrays import Floats, Mask

STARTS: list[type[Start]] = [ChordalStart, TreeIntegrationStart, IncrementalStart]

# Wrong minima come from loops that wind the wrong number of times, so a result with a rotation
# that is off by more radians than this is in doubt.
_LARGE_ERRORS = {2: 0.5, 3: 1.5}  # by dimension: in space, noise adds up over three axes


def pose_chains(chains: Sequence[Chains]) -> list[Chains]:
    return [chain for chain in chains if chain.space.manifold in RIGID_GROUPS]


def _rotation_errors(chains: Sequence[Chains], values: Floats) -> list[RotationError]:
    return [RotationError(link, values) for chain in pose_chains(chains) for link in chain.links]


def _are_small(errors: list[RotationError]) -> bool:
    return not any(error.largest() >= SMALL_ERROR for error in errors)


def _has_large(errors: list[RotationError]) -> bool:
    """Under a loss a large error is expected, so such factors do not count."""
    return any(
        error.largest() > _LARGE_ERRORS[dimension(error.link.space)]
        for error in errors
        if error.link.batch.form.loss is None
    )


def _relaxation_joins_maps(chains: Sequence[Chains]) -> bool:
    """Not if it lacks their group, or a loss may silence the closures between unrelated frames."""
    return all(
        chain.space.manifold is None
        or (
            chain.space.manifold in RIGID_GROUPS
            and not any(link.batch.form.loss for link in chain.links)
        )
        for chain in chains
    )


def guess_is_close(chains: Sequence[Chains], values: Floats) -> bool:
    """Whether the rotations agree so well with the relative poses that no other start is needed."""
    return _are_small(_rotation_errors(chains, values))


def may_need_start(pieces: Pieces, chains: Sequence[Chains], values: Floats) -> Mask:
    """The small pieces for which a start could do better than a descent from these values."""
    may_need = np.zeros(pieces.count + 1, np.bool_)
    if (align := Alignment(pieces)).is_possible:
        with np.errstate(all="ignore"):
            sizes = pieces.sum_variables(np.ones(len(pieces.of_variables)))
            may_need[:-1] = align.may_move(values) & (sizes > 1)
    for error in _rotation_errors(chains, values):
        owners = pieces.of_batches[error.link.batch_index]
        angles = error.angles()
        could_wind = np.bincount(owners + 1, angles)[owners + 1] > np.pi
        may_need[owners[(angles >= SMALL_ERROR) | could_wind]] = True
    if family := reckoned_family(pieces.problem):
        may_need[pieces.of_variables[family.variables]] = True
    return may_need[:-1]


class Starts:
    """`name` says which start gave the values that the solver holds."""

    def __init__(
        self, solver: SparseSolver, chains: Sequence[Chains], align: Alignment | None
    ) -> None:
        self.name = "guess"
        self._solver = solver
        self._align = align if align and align.is_possible else None
        self._may_join_maps = not _relaxation_joins_maps(chains)
        self._errors = _rotation_errors(chains, solver.state.trial)
        has_large_error = functools.partial(_has_large, self._errors)
        self._context = StartContext(solver, pose_chains(chains), has_large_error)
        self._starts = [start(self._context) for start in STARTS]

    def begin_anew(self) -> None:
        """For new numbers in the same arrays."""
        self.name = "guess"
        self._context.is_reused = True
        for chain in self._context.chains:
            vars(chain).pop("measured", None)

    def _take_first(
        self, propose: Callable[[Start], Floats | None], cost_to_beat: Callable[[], float]
    ) -> bool:
        """Go to the first start that costs less, once it is aligned with the anchors."""
        solver = self._solver
        for start in self._starts:
            if (values := propose(start)) is None:
                continue
            solver.forget_factor()
            if self._align and (aligned := self._align(values)) is not None:
                values = aligned
            if solver.state.cost_at(values) < cost_to_beat():
                solver.restart(values)
                self.name = start.name or self.name
                return True
        return False

    def _join_maps(self) -> None:
        from factree.initialize.frames import in_one_frame

        solver = self._solver
        joined = in_one_frame(solver.problem, solver.values)
        if joined is not None and solver.state.cost_at(joined) < solver.state.cost_at(
            solver.values
        ):
            solver.restart(joined)
            self.name = "alignment"

    def _improve_result(self, descent: Descent, limit: int) -> bool:
        """Each report of a start is an entry in the history, and so is the move to a start."""

        def must_stop() -> bool:
            return descent.was_stopped or descent.iterations_left(limit) <= 1

        def report() -> bool:
            descent.record_start(accepted=False)
            return must_stop()

        def propose(start: Start) -> Floats | None:
            if must_stop():
                return None
            values = start.instead_of_result(descent, report)
            return None if descent.was_stopped else values

        self._solver.state.clock.start("initialize")
        if not self._take_first(propose, lambda: descent.cost * (1 - SAME_MINIMUM)):
            return False
        descent.cost = self._solver.state.cost()
        descent.record_start(accepted=True)
        return True

    def descend(
        self, descent: Descent, limit: int, run: Callable[[Descent, int], Outcome]
    ) -> Outcome:
        """`run` descends from the solver's values, and leaves the result in it."""
        solver = self._solver
        solver.state.clock.start("initialize")
        if self._may_join_maps:
            self._join_maps()
        if self._align and (aligned := self._align(solver.values)) is not None:
            solver.restart(aligned)
            self.name = "alignment"
        self._context.guess_is_close = _are_small(self._errors)
        guess_cost = functools.partial(solver.state.cost_at, solver.values)
        self._take_first(lambda start: start.instead_of_guess(), guess_cost)

        if self._errors:
            first_limit = min(limit, TRIAL_ITERATIONS)
        elif reckoned_family(solver.problem):
            first_limit = min(limit, EASY_ITERATIONS + 1)
        else:
            first_limit = limit
        outcome = run(descent, first_limit)
        if descent.was_stopped or descent.iterations_left(limit) == 0:
            return outcome

        is_unfinished = not outcome.converged and descent.iterations_left(first_limit) == 0
        has_moved = self._improve_result(descent, limit)
        if descent.was_stopped:
            return STOPPED
        return run(descent, limit) if has_moved or is_unfinished else outcome
