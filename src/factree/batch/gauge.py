"""What holds a map's frame and scale, and how to solve without that and then restore it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.geometry.cameras import bal_pose
from factree.geometry.rotation import SO3
from factree.initialize.camera_gauge import is_unanchored
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import GENERATOR_COUNT, SCALE, Layout, Role, Similarity
from factree.linear.schur.processes import ALONE
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import NONE, Floats


class _Pinned(NamedTuple):
    """A variable that moves with the world, has a factor, and is fixed in whole or in part."""

    family: str
    id: int
    layout: Layout
    components: tuple[int, ...]
    row: Floats


def _pinned_variables(gauge: Gauge, pieces: Pieces, values: Floats, most: int) -> list[_Pinned]:
    """The pinned variables of all processes, or only some if there are over `most`."""
    problem = gauge.problem
    found = []
    pinned = problem.pinned()
    for name, family in problem.families.items():
        if gauge.role(family) is Role.INVARIANT or not pinned[family.variables].any():
            continue
        is_used = np.zeros(family.count, np.bool_)
        for batch in problem.batches:
            for own, rows in batch.variables:
                is_used[rows if own is family else []] = True
        for row in np.flatnonzero(is_used & pinned[family.variables])[: most + 1].tolist():
            layout = gauge.layouts[family]
            components = tuple(range(family.space.dim))
            if family.held is not None and not problem.flags[family.variables][row] & FIXED:
                held = layout.moving_components(family.held)[row]
                components = tuple(np.flatnonzero(held).tolist())
            own_id = int(family.table.ids[row])
            numbers = family.rows_in(values)[row].copy()
            found += [_Pinned(name, own_id, layout, components, numbers)] * bool(components)
    distinct = {
        (hold.family, hold.id): hold for some in pieces.processes.gather(found) for hold in some
    }
    return sorted(distinct.values(), key=lambda hold: -len(hold.components))


def free_motion_count(pieces: Pieces, get_values: Callable[[], Floats]) -> int:
    """A lower bound on the dimension of the gauge freedom.

    It counts the symmetries of the relative factors, less one for each number that is fixed or that
    an absolute factor measures.
    """
    if pieces.processes is ALONE and is_unanchored(pieces.problem):
        return GENERATOR_COUNT  # perhaps without the scale, but checking would slow a small solve
    values = get_values()
    gauge = Gauge(pieces.problem, values, pieces.processes)
    symmetries = int(gauge.symmetries.sum())
    measured = sum(batch.count * batch.form.residual.size for batch in gauge.absolute)
    held = sum(
        len(hold.components) for hold in _pinned_variables(gauge, pieces, values, symmetries)
    )
    return max(symmetries - int(pieces.processes.total(measured)) - held, 0)


def _pose(hold: _Pinned) -> tuple[Floats, SO3]:
    row = bal_pose(hold.row).params if hold.layout.is_bal else hold.row
    return row[:3], SO3.of(tuple(row[3:7]))


class HeldGauge:
    """One fixed pose in space, and perhaps one coordinate for the scale, that hold nothing more.

    Holding them cannot change the optimum, but the whole map must then turn about them, along a
    curved valley in which damped steps make little progress.
    """

    def __init__(self, gauge: Gauge, pieces: Pieces, holds: list[_Pinned]) -> None:
        self._gauge = gauge
        self._pieces = pieces
        self._pinned = holds

    @classmethod
    def of(cls, pieces: Pieces, values: Floats) -> "HeldGauge | None":
        if pieces.count != 1 or not pieces.processes.total(int(pieces.problem.pinned().any())):
            return None
        gauge = Gauge(pieces.problem, values, pieces.processes)
        holds = _pinned_variables(gauge, pieces, values, 2)
        symmetries = gauge.symmetries
        counts = [len(hold.components) for hold in holds]
        if pieces.processes.total(len(gauge.absolute)) or not symmetries[:SCALE].all():
            return None
        if counts not in ([6], [6, 1]) or holds[0].components != tuple(range(6)):
            return None
        if len(holds) == 2:
            scale_holder = holds[1]
            axis = scale_holder.components[0] - 3 * scale_holder.layout.is_bal
            if not (symmetries[SCALE] and scale_holder.layout.has_position and 0 <= axis < 3):
                return None
        return cls(gauge, pieces, holds)

    def _own(self, problem: Problem) -> list[tuple[_Pinned, Family, int]]:
        """The holds of which this process has a copy, with its family and row."""
        return [
            (hold, family, row)
            for hold in self._pinned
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
        gauge = self._gauge
        pieces = self._pieces
        own = self._own(self._pieces.problem)
        anchor, *scale_holders = self._pinned
        drifted, *drifted_scale_holders = _pinned_variables(gauge, pieces, values, 2)
        target, wanted = _pose(anchor)
        centre, found = _pose(drifted)
        turn = (wanted @ found.inverse()).params

        def motion(scale: float) -> Similarity:
            return Similarity(*(np.array([part]) for part in (turn, scale, centre, target)))

        scale = 1.0
        for scale_holder, now in zip(scale_holders, drifted_scale_holders, strict=True):
            (axis,) = scale_holder.components  # a number that is affine in the scale
            at_zero, at_one = (
                now.layout.moved(now.row[np.newaxis], Role.POSITION, motion(size))[0, axis]
                for size in (0.0, 1.0)
            )
            scale = (scale_holder.row[axis] - at_zero) / (at_one - at_zero)
        if not 0 < scale < np.inf:
            return None
        has_factor = pieces.of_variables != NONE
        for _, family, row in own:
            has_factor[family.variables][row] = True
        restored = gauge.moved(values, motion(scale), np.where(has_factor, 0, NONE))
        for hold, family, row in own:  # exactly, without the motion's rounding
            pose = slice(6 if hold.layout.is_bal else 7)
            numbers = pose if hold is anchor else hold.components[0]
            family.rows_in(restored)[row, numbers] = hold.row[numbers]
        return restored
