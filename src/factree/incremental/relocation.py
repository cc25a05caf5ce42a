"""Moves a whole map by one rigid motion, when an update finds that it lies somewhere else.

A long linear step shifts points along straight lines and poses along arcs, which bends the map.
Landmarks can then settle on the wrong side of their observers.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.problem import Problem
from factree.core.table import FIXED
from factree.geometry.rotation import SO3
from factree.incremental import snapshot
from factree.incremental.kinds import LiveFamily
from factree.incremental.staging import Staging, estimates
from factree.incremental.store import Store
from factree.initialize.alignment import Alignment
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import Similarity
from factree.initialize.similarity_fit import best_rotation
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.runtime.arrays import NONE, Floats, Indices

_NO_TURN = np.array([[0.0, 0.0, 0.0, 1.0]])
_RECENT_POSES = 20
_LEAST_SIGMAS = 10.0
_LEAST_TURN = 0.1  # radians


class Jump(NamedTuple):
    """Of one pose, or of some points. Values have a row for each."""

    family: LiveFamily
    slots: list[int]
    before: Floats
    after: Floats

    def motions(self) -> list[Similarity]:
        """The shift alone, and with the turn."""
        size = self.family.translation_size
        places = np.zeros((2, len(self.slots), 3))
        places[..., :size] = self.before[:, :size], self.after[:, :size]
        centres = places.mean(axis=1, keepdims=True)
        if self.family.is_pose:
            before, after = (
                self.family.space.from_rows(own[0]) for own in (self.before, self.after)
            )
            turn = (after.rotation @ before.rotation.inverse()).log()
        else:
            arms, targets = places - centres
            turn = best_rotation(
                (targets.T @ arms)[np.newaxis], "yaw" if size == 2 else "any"
            ).log()[0]
        turn = SO3.exp(np.r_[0, 0, turn][-3:]).params[np.newaxis]
        return [Similarity(own, np.ones(1), *centres) for own in (_NO_TURN, turn)]


def _recent_poses(family: LiveFamily) -> list[int]:
    return list(itertools.islice(reversed(family.slots.values()), _RECENT_POSES))


def _extent(store: Store, family: LiveFamily, slots: list[int]) -> float:
    places = snapshot.block_columns(store, slots, 0, family.translation_size)
    return float(np.ptp(places, axis=0).max())


def common_jump(store: Store) -> Jump | None:
    """That of the newest pose in an update's first pass, if it is longer than the recent path and
    the oldest pose went along."""
    for family in store.families.values():
        if family.is_pose and family.slots:
            recent = _recent_poses(family)
            ends = [recent[0], next(iter(family.slots.values()))]
            before = snapshot.block_columns(store, ends, 0, family.space.size)
            after = estimates(store, family, ends)
            newest, oldest = (after - before)[:, : family.translation_size]
            information = snapshot.block_columns(store, ends, family.information, len(newest))
            is_common = abs(newest).max() > 2 * abs(oldest - newest).max()
            is_long = newest @ newest * information[0].min() > _LEAST_SIGMAS**2
            if is_common and is_long and abs(newest).max() > _extent(store, family, recent):
                return Jump(family, ends[:1], before[:1], after[:1])
    return None


def fixed_jump(store: Store, fixed: dict[LiveFamily, list[int]]) -> Jump | None:
    """That of a pose, or else of points, which were set and fixed over a usual step away."""
    poses = next(
        (family for family in store.families.values() if family.is_pose and family.slots), None
    )
    if poses is None:
        return None
    recent = _recent_poses(poses)
    usual_step = _extent(store, poses, recent) / len(recent)
    for family in sorted(fixed, key=lambda family: not family.is_pose):
        size = family.translation_size
        if size != poses.translation_size or (family.space.manifold and not family.is_pose):
            continue
        slots = fixed[family][:1] if family.is_pose else fixed[family]
        before = estimates(store, family, slots)
        after = snapshot.block_columns(store, slots, family.guess, family.space.size)
        jump = Jump(family, slots, before, after)
        turn = np.linalg.norm(SO3(jump.motions()[1].rotation).log())
        if abs(after - before)[:, :size].max() > usual_step or (
            family.is_pose and turn > _LEAST_TURN
        ):
            return jump
    return None


def _candidates(problem: Problem, jump: Jump, slots: Indices, staging: Staging) -> Iterator[Floats]:
    """What the user has just set stays. New variables may have been guessed in either frame."""
    is_jumper = np.isin(slots, jump.slots)
    is_placed = jump.slots[0] in staging.placed
    flags = np.where(is_jumper, problem.flags & ~np.uint8(FIXED), problem.flags)
    pieces = Pieces(replace(problem, flags=flags)).of_variables
    moves = np.isin(pieces, pieces[is_jumper]) & ~problem.pinned() & ~np.isin(slots, staging.placed)
    choices = [moves]
    if is_placed and staging.created:
        choices.append(moves & ~np.isin(slots, list(staging.created)))
    unbroken = problem.values.copy()  # where the factors are finite
    for slot, before in zip(jump.slots, jump.before, strict=True):
        first = problem.first_numbers[slots == slot].item()
        unbroken[first : first + len(before)] = before
    gauge = Gauge(problem, unbroken if is_placed else problem.values)
    for motion, chosen in itertools.product(jump.motions(), choices):
        yield gauge.moved(problem.values, motion, np.where(chosen & (pieces != NONE), 0, NONE))
    if (aligned := Alignment(Pieces(problem))(problem.values)) is not None:
        yield aligned


def relocate(staging: Staging, jump: Jump) -> None:
    """Place the variables as the pose moved, or as fixes say, if that lowers the cost."""
    store = staging.store
    graph, slots = snapshot.graph_as_staged(staging)
    problem = Problem.of(graph)
    best = problem.values
    with np.errstate(all="ignore"):
        least = np.nan_to_num(Evaluator(problem, best, 1).cost(), nan=np.inf, posinf=np.inf)
        for values in _candidates(problem, jump, slots, staging):
            if (cost := Evaluator(problem, values, 1).cost()) < least:
                least = cost
                best = values
    for name, family in problem.families.items():
        rows = family.rows_in(best)
        for row in np.flatnonzero((rows != family.rows_in(problem.values)).any(axis=1)):
            staging.place(store.families[name], int(slots[family.variables][row]), rows[row])
