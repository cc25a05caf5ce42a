"""A second start for a hard graph: solve it outward from its anchors, a layer of poses at a time.

Each new layer begins from neighbours that are already right, so a loop closes while its error is
still small. Layers go by distance in the graph, which makes fewer and shorter loops than time does.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from factree.core.between_factors import between_factors_of
from factree.core.hypotheses import with_batches
from factree.core.odometry import trajectory_ranks
from factree.core.problem import Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.errors import MissingValueError, NumericalError
from factree.geometry.poses import RIGID_GROUPS, translation_size
from factree.initialize.guesses import (
    NO_ROOTS,
    Chains,
    apply_guesses,
    chains_of,
    complete,
    reckoned_family,
)
from factree.initialize.start import (
    EASY_ITERATIONS,
    SAME_MINIMUM,
    SMALL_ERROR,
    TRIAL_ITERATIONS,
    Start,
)
from factree.nonlinear.minimizer import Descent
from factree.nonlinear.sparse_solver import SparseSolver, analyze_problem
from factree.nonlinear.strategies import LevenbergMarquardt
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.forest import Forest, grow_forest

# A stage costs a few iterations, so the largest graphs get fewer, thicker layers.
_MOST_STAGES = 200
_FEWEST_STAGES = 8
_MOST_FACTOR_VISITS = 10_000_000
_STAGE_ITERATIONS = 4
_STAGE_TOLERANCE = 1e-2
_REPORTS = 8  # for all the stages, so that they leave most of a caller's max_iterations
# Dead reckoning drifts fast until biases are known, so its stretches begin short and grow slowly.
_FIRST_STRETCH = 4
_STRETCH_GROWTH = 1.15
_QUICK_GROWTH = 2.0  # to check a descent that had no trouble
_STRETCH_ITERATIONS = 100


class _Stopped(Exception):
    """By the callback, or for want of iterations."""


def _factor_stages(problem: Problem, pose_stages: Indices) -> list[Indices]:
    """A factor joins with its last pose; one without poses joins when its variables have."""
    stages = [pose_stages[batch.members()].max(axis=0) for batch in problem.batches]
    first_use = np.full(len(pose_stages), pose_stages.max(), np.int32)
    for batch, stage in zip(problem.batches, stages, strict=True):
        for members in batch.members():
            np.minimum.at(first_use, members[stage >= 0], stage[stage >= 0])
    return [
        np.where(stage >= 0, stage, first_use[batch.members()].max(axis=0))
        for batch, stage in zip(problem.batches, stages, strict=True)
    ]


def _part_up_to(problem: Problem, stages: list[Indices], stage: int) -> Problem:
    parts = (
        b.take(np.flatnonzero(s <= stage)) for b, s in zip(problem.batches, stages, strict=True)
    )
    return with_batches(problem, parts)


def _improved(whole: SparseSolver, part: Problem, values: Floats, iterations: int) -> Floats:
    """The stages borrow the memory of the whole problem's factorisation."""
    analysis = analyze_problem(part, whole.analysis.threads)
    solver = SparseSolver(part, analysis, values, Stopwatch(""), whole.cholesky.memory)
    Descent(LevenbergMarquardt, _STAGE_TOLERANCE).run(solver, iterations)
    return solver.values


def _stages(count: int, report: Callable[[], bool]) -> Iterator[int]:
    """The numbers of the stages, until a report says to stop."""
    for stage in range(count):
        yield stage
        if (stage + 1) % math.ceil(count / _REPORTS) == 0 and report():
            raise _Stopped


def _by_layers(
    whole: SparseSolver, chain: Chains, start: Floats, report: Callable[[], bool]
) -> Floats:
    """Values for the whole problem, from layers of poses."""
    problem = whole.problem
    values = start.copy()
    anchors = chain.anchors()
    forest = grow_forest(chain.a, chain.b, anchors.copy(), NO_ROOTS)
    visits = _MOST_FACTOR_VISITS // sum(batch.count for batch in problem.batches)
    stage_count = min(_MOST_STAGES, max(visits, _FEWEST_STAGES))
    thickness = math.ceil(forest.depths.max(initial=1) / stage_count)
    layers = np.maximum(forest.depths - 1, 0) // thickness
    pose_stages = np.full(len(anchors), -1, np.int32)
    pose_stages[chain.a] = pose_stages[chain.b] = 0
    pose_stages[forest.variables] = layers
    stages = _factor_stages(problem, pose_stages)
    is_known = anchors | (pose_stages >= 0)
    # The roots stay fixed, since the priors that anchor them may join only later.
    flags = problem.flags | (anchors & ~problem.pinned()) * np.uint8(FIXED)
    for stage in _stages(int(layers.max(initial=0)) + 1, report):
        chain.follow(Forest(*(column[layers == stage] for column in forest)), values)
        part = _part_up_to(replace(problem, flags=flags), stages, stage)
        apply_guesses(part, values, is_known)
        is_known |= part.structure.numbers != NONE
        values = _improved(whole, part, values, _STAGE_ITERATIONS)
    return values


def _by_stretches(
    whole: SparseSolver, leader: Family, growth: float, report: Callable[[], bool]
) -> Floats:
    """Values for a graph that follows from dead reckoning, by ever longer stretches of a family.

    What a stretch teaches of biases and the like keeps the reckoning of the next one close.
    """
    problem = whole.problem
    ranks = trajectory_ranks(problem)[leader.variables]
    ranks -= ranks.min()
    stretches = np.log(np.maximum(ranks / _FIRST_STRETCH, 1)) / np.log(growth)
    variable_stages = np.full(len(problem.flags), -1, np.int32)
    variable_stages[leader.variables] = np.ceil(stretches)
    stages = _factor_stages(problem, variable_stages)
    values = problem.values
    flags = problem.flags.copy()
    used = np.unique(variable_stages[leader.variables]).tolist()
    for k in _stages(len(used), report):
        part = _part_up_to(replace(problem, values=values, flags=flags.copy()), stages, used[k])
        if part.batches:
            values = complete(part, chains_of(part, between_factors_of(part)))
            values = _improved(whole, part, values, _STRETCH_ITERATIONS)
            flags[part.structure.numbers != NONE] |= HAS_VALUE
    return values


class IncrementalStart(Start):
    """Its values are descended from before they compete, since they are no minimum yet."""

    name = "growth"
    _leader: Family | None = None  # that dead reckoning guesses, if there are no relative poses
    _reckoned: Floats | None = None  # its guess, if it is of poses

    def instead_of_guess(self) -> None:
        solver = self.context.solver
        self._leader = leader = None if self.context.chains else reckoned_family(solver.problem)
        self._reckoned = None
        if leader and leader.space.manifold in RIGID_GROUPS:
            self._reckoned = leader.rows_in(solver.values).copy()

    def _has_turned_far(self, leader: Family) -> bool:
        """From such a guess, a descent can end with a wrong bias that hides a whole turn."""
        if self._reckoned is None:
            return False
        space = leader.space
        now = leader.rows_in(self.context.solver.values)
        steps = space.from_rows(self._reckoned).local(space.from_rows(now))
        turns = steps.reshape(len(now), -1)[:, translation_size(space.manifold) :]
        return bool(np.square(turns).sum(axis=1).max() > SMALL_ERROR**2)

    def instead_of_result(self, descent: Descent, report: Callable[[], bool]) -> Floats | None:
        context = self.context
        whole = context.solver
        leader = self._leader
        is_hard = len(descent.history) > EASY_ITERATIONS
        if leader:
            is_in_doubt = is_hard or self._has_turned_far(leader)
        else:
            is_twisted = not context.guess_is_close and context.has_large_rotation_error()
            is_in_doubt = bool(context.chains) and (is_hard or is_twisted)
        if not is_in_doubt:
            return None
        growth = _STRETCH_GROWTH if is_hard else _QUICK_GROWTH
        whole.forget_factor()
        try:
            values = _by_stretches(whole, leader, growth, report) if leader else whole.values
            for chain in context.chains:
                values = _by_layers(whole, chain, values, report)
            memory = whole.cholesky.memory
            rival = SparseSolver(whole.problem, whole.analysis, values, Stopwatch(""), memory)
            trial = Descent(descent.method, descent.criterion, callback=lambda _: report())
            trial.run(rival, TRIAL_ITERATIONS)
        except (NumericalError, MissingValueError, _Stopped):  # such a start simply loses
            return None
        is_same = abs(trial.cost - descent.cost) <= SAME_MINIMUM * descent.cost
        return None if is_same else rival.values
