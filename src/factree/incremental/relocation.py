"""Moves a whole map by one rigid motion, when an update finds that it lies somewhere else.

A long linear step shifts points along straight lines and poses along arcs, which bends the map.
Landmarks can then settle on the wrong side of their observers.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.problem import Problem
from factree.core.table import FIXED
from factree.incremental import snapshot
from factree.incremental.store import LiveFamily, Store
from factree.initialize.alignment import Alignment
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import Similarity
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.runtime.arrays import NONE, Floats

_NO_TURN = np.array([[0.0, 0.0, 0.0, 1.0]])
_RECENT_POSES = 20


class Jump(NamedTuple):
    """Of one pose."""

    family: LiveFamily
    slot: int
    before: Floats
    after: Floats

    def motions(self) -> list[Similarity]:
        """Its shift alone, and with its turn."""
        before, after = map(self.family.space.from_rows, (self.before, self.after))
        turn = (after.rotation @ before.rotation.inverse()).params
        if len(turn) == 1:
            turn = np.array([0, 0, np.sin(turn[0] / 2), np.cos(turn[0] / 2)])
        places = np.zeros((2, 1, 3))
        places[:, 0, : before.point_size] = before.translation, after.translation
        return [Similarity(own, np.ones(1), *places) for own in (_NO_TURN, turn[np.newaxis])]


def common_jump(store: Store) -> Jump | None:
    """That of the newest pose in an update's first pass, if it is longer than the recent path and
    the oldest pose went along."""
    for family in store.families.values():
        if family.is_pose and family.slots:
            recent = list(itertools.islice(reversed(family.slots.values()), _RECENT_POSES))
            slots = [*recent, next(iter(family.slots.values()))]
            before = snapshot.block_columns(store, slots, 0, family.space.size)
            after = snapshot.block_columns(store, slots, family.estimate, family.space.size)
            shifts = (after - before)[:, : family.translation_size]
            length = abs(shifts[0]).max()
            extent = np.ptp(before[:-1, : family.translation_size], axis=0).max()
            if length > max(extent, 2 * abs(shifts[-1] - shifts[0]).max()):
                return Jump(family, slots[0], before[0], after[0])
    return None


def _candidates(problem: Problem, pose: int, jump: Jump, stays: Floats) -> Iterator[Floats]:
    flags = problem.flags.copy()
    flags[pose] &= ~np.uint8(FIXED)
    pieces = Pieces(replace(problem, flags=flags)).of_variables
    moves = (pieces == pieces[pose]) & (pieces != NONE) & ~problem.pinned() & ~stays
    gauge = Gauge(problem, problem.values)
    for motion in jump.motions():
        yield gauge.moved(problem.values, motion, np.where(moves, 0, NONE))
    if (aligned := Alignment(Pieces(problem))(problem.values)) is not None:
        yield aligned


def relocated_values(
    store: Store, jump: Jump, placed: Container[int]
) -> list[tuple[LiveFamily, int, Floats]]:
    """The estimates, moved as the pose was or as fixes say; none if that costs no less.

    Variables that the user has just placed stay.
    """
    graph, slots = snapshot.graph_and_slots(store)
    problem = Problem.of(graph)
    stays = np.array([slot in placed for slot in slots.tolist()])
    best = problem.values
    with np.errstate(all="ignore"):
        least = np.nan_to_num(Evaluator(problem, best, 1).cost(), nan=np.inf, posinf=np.inf)
        for values in _candidates(problem, slots.tolist().index(jump.slot), jump, stays):
            if (cost := Evaluator(problem, values, 1).cost()) < least:
                least = cost
                best = values
    found = []
    for name, family in problem.families.items():
        rows = family.rows_in(best)
        for row in np.flatnonzero((rows != family.rows_in(problem.values)).any(axis=1)):
            found.append((store.families[name], int(slots[family.variables][row]), rows[row]))
    return found
