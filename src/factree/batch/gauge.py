"""What holds a map's frame and scale, and how to solve without that and then restore it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.geometry.cameras import bal_pose
from factree.geometry.rotation import SO3
from factree.initialize.similarity import Layout, Role, Scene, Similarity
from factree.initialize.triangulation import is_unanchored
from factree.linear.schur.processes import ALONE
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import NONE, Floats


class _Hold(NamedTuple):
    """A variable that moves with the world, has a factor, and is fixed in whole or in part."""

    family: str
    id: int
    layout: Layout
    components: tuple[int, ...]
    row: Floats


def _holds(scene: Scene, pieces: Pieces, values: Floats, most: int) -> list[_Hold]:
    """Those of all processes, or some if there are over `most`."""
    problem = scene.problem
    found = []
    pinned = problem.pinned()
    for name, family in problem.families.items():
        if scene.role(family) is Role.STILL or not pinned[family.variables].any():
            continue
        is_used = np.zeros(family.count, np.bool_)
        for batch in problem.batches:
            for own, rows in batch.variables:
                is_used[rows if own is family else []] = True
        for row in np.flatnonzero(is_used & pinned[family.variables])[: most + 1].tolist():
            layout = scene.layouts[family]
            components = tuple(range(family.space.dim))
            if family.held is not None and not problem.flags[family.variables][row] & FIXED:
                held = family.held[row, :6] if layout.is_bal else family.held[row]  # not its lens
                components = tuple(np.flatnonzero(held).tolist())
            own_id = int(family.table.ids[row])
            numbers = family.rows_in(values)[row].copy()
            found += [_Hold(name, own_id, layout, components, numbers)] * bool(components)
    distinct = {hold[:2]: hold for some in pieces.processes.gather(found) for hold in some}
    return sorted(distinct.values(), key=lambda hold: -len(hold.components))


def free_motion_count(pieces: Pieces, get_values: Callable[[], Floats]) -> int:
    """At least so many motions of the whole map cost nothing: those that change no tie, less one
    for each number that is held or that an anchor measures."""
    if pieces.processes is ALONE and is_unanchored(pieces.problem):
        return 7  # or without the scale, but a look would slow a small solve
    values = get_values()
    scene = Scene(pieces.problem, values, pieces.processes)
    symmetries = int(scene.symmetries.sum())
    measured = sum(batch.count * batch.form.residual.size for batch in scene.anchors)
    held = sum(len(hold.components) for hold in _holds(scene, pieces, values, symmetries))
    return max(symmetries - int(pieces.processes.total(measured)) - held, 0)


def _pose(hold: _Hold) -> tuple[Floats, SO3]:
    row = bal_pose(hold.row).params if hold.layout.is_bal else hold.row
    return row[:3], SO3.of(tuple(row[3:7]))


class HeldGauge:
    """One fixed pose in space, and perhaps one coordinate for the scale, that hold nothing more.

    Holding them cannot change the optimum, but it makes the whole map swing about them, along a
    curved valley that damping all but closes.
    """

    def __init__(self, scene: Scene, pieces: Pieces, holds: list[_Hold]) -> None:
        self._scene = scene
        self._pieces = pieces
        self._holds = holds

    @classmethod
    def of(cls, pieces: Pieces, values: Floats) -> "HeldGauge | None":
        if pieces.count != 1 or not pieces.processes.total(int(pieces.problem.pinned().any())):
            return None
        scene = Scene(pieces.problem, values, pieces.processes)
        holds = _holds(scene, pieces, values, 2)
        symmetries = scene.symmetries
        counts = [len(hold.components) for hold in holds]
        if pieces.processes.total(len(scene.anchors)) or not symmetries[:6].all():
            return None
        if counts not in ([6], [6, 1]) or holds[0].components != tuple(range(6)):
            return None
        if len(holds) == 2:
            ruler = holds[1]
            axis = ruler.components[0] - 3 * ruler.layout.is_bal
            if not (symmetries[6] and ruler.layout.has_position and 0 <= axis < 3):
                return None
        return cls(scene, pieces, holds)

    def _own(self, problem: Problem) -> list[tuple[_Hold, Family, int]]:
        """The holds of which this process has a copy, with its family and row."""
        return [
            (hold, family, row)
            for hold in self._holds
            if (family := problem.families.get(hold.family))
            for row in np.flatnonzero(family.table.ids[: family.count] == hold.id).tolist()
        ]

    def released(self) -> Problem:
        problem = self._pieces.problem
        families = {
            family: replace(family, held=None if family.held is None else family.held.copy())
            for family in problem.families.values()
        }
        flags = problem.flags.copy()
        for hold, family, row in self._own(problem):
            if (held := families[family].held) is not None:
                held[row, hold.components] = False
            flags[family.variables][row] &= ~np.uint8(FIXED)
        batches = [
            replace(batch, families=tuple(f and families[f] for f in batch.families))
            for batch in problem.batches
        ]
        named = dict(zip(problem.families, families.values(), strict=True))
        return Problem(named, batches, problem.values, flags)

    def restored(self, values: Floats) -> Floats | None:
        """Values of the released problem, moved so that what is held has its old value again."""
        scene = self._scene
        pieces = self._pieces
        own = self._own(self._pieces.problem)
        anchor, *rulers = self._holds
        drifted, *drifted_rulers = _holds(scene, pieces, values, 2)
        target, wanted = _pose(anchor)
        centre, found = _pose(drifted)
        turn = (wanted @ found.inverse()).params

        def motion(scale: float) -> Similarity:
            return Similarity(*(np.array([part]) for part in (turn, scale, centre, target)))

        scale = 1.0
        for ruler, now in zip(rulers, drifted_rulers, strict=True):
            (axis,) = ruler.components  # a number that is affine in the scale
            at_zero, at_one = (
                now.layout.moved(now.row[np.newaxis], Role.PLACE, motion(size))[0, axis]
                for size in (0.0, 1.0)
            )
            scale = (ruler.row[axis] - at_zero) / (at_one - at_zero)
        if not 0 < scale < np.inf:
            return None
        has_factor = pieces.of_variables != NONE
        for _, family, row in own:
            has_factor[family.variables][row] = True
        restored = scene.moved(values, motion(scale), np.where(has_factor, 0, NONE))
        for hold, family, row in own:  # exactly, without the motion's rounding
            pose = slice(6 if hold.layout.is_bal else 7)
            numbers = pose if hold is anchor else hold.components[0]
            family.rows_in(restored)[row, numbers] = hold.row[numbers]
        return restored
