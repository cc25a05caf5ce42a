"""Counts the gauge freedom, and lets a solve release a fixed gauge and restore it afterward."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factree.core.problem import Family, Problem
from factree.core.table import FIXED
from factree.geometry.cameras import bal_pose
from factree.geometry.spatial import SE3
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
    numbers: Floats

    @property
    def pose(self) -> SE3:
        return bal_pose(self.numbers) if self.layout.is_bal else SE3(self.numbers[: SE3.size])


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
                if own is family:
                    is_used[rows] = True
        for row in np.flatnonzero(is_used & pinned[family.variables])[: most + 1].tolist():
            layout = gauge.layouts[family]
            components = tuple(range(family.space.dim))
            if family.held is not None and not problem.flags[family.variables][row] & FIXED:
                held = layout.moving_components(family.held)[row]
                components = tuple(np.flatnonzero(held).tolist())
            own_id = int(family.table.ids[row])
            numbers = family.rows_in(values)[row].copy()
            if components:
                found.append(_Pinned(name, own_id, layout, components, numbers))
    distinct = {
        (pin.family, pin.id): pin for some in pieces.processes.gather(found) for pin in some
    }
    return sorted(distinct.values(), key=lambda pin: -len(pin.components))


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
    held = sum(len(pin.components) for pin in _pinned_variables(gauge, pieces, values, symmetries))
    return max(symmetries - int(pieces.processes.total(measured)) - held, 0)


class HeldGauge:
    """One fixed pose in space, and perhaps one coordinate for the scale, that hold nothing more.

    Holding them cannot change the optimum, but the whole map must then turn about them, along a
    curved valley in which damped steps make little progress.
    """

    def __init__(self, gauge: Gauge, pieces: Pieces, pins: list[_Pinned]) -> None:
        self._gauge = gauge
        self._pieces = pieces
        self._pinned = pins

    @classmethod
    def of(cls, pieces: Pieces, values: Floats) -> "HeldGauge | None":
        if pieces.count != 1 or not pieces.processes.total(int(pieces.problem.pinned().any())):
            return None
        gauge = Gauge(pieces.problem, values, pieces.processes)
        pins = _pinned_variables(gauge, pieces, values, 2)
        symmetries = gauge.symmetries
        counts = [len(pin.components) for pin in pins]
        if pieces.processes.total(len(gauge.absolute)) or not symmetries[:SCALE].all():
            return None
        if counts not in ([6], [6, 1]) or pins[0].components != tuple(range(6)):
            return None
        if len(pins) == 2:
            scale_holder = pins[1]
            axis = scale_holder.components[0] - 3 * scale_holder.layout.is_bal
            if not (symmetries[SCALE] and scale_holder.layout.has_position and 0 <= axis < 3):
                return None
        return cls(gauge, pieces, pins)

    def _own(self, problem: Problem) -> list[tuple[_Pinned, Family, int]]:
        """The pinned variables that this process has, each with its family and row."""
        return [
            (pin, family, row)
            for pin in self._pinned
            if (family := problem.families.get(pin.family))
            for row in np.flatnonzero(family.table.ids[: family.count] == pin.id).tolist()
        ]

    def released(self) -> Problem:
        problem = self._pieces.problem
        families = {
            family: replace(family, held=None if family.held is None else family.held.copy())
            for family in problem.families.values()
        }
        flags = problem.flags.copy()
        for pin, family, row in self._own(problem):
            if (held := families[family].held) is not None:
                held[row, pin.components] = False
            flags[family.variables][row] &= ~np.uint8(FIXED)
        return replace(problem.with_families(families), flags=flags)

    def restored(self, values: Floats) -> Floats | None:
        """Values of the released problem, moved so that what is held has its old value again."""
        gauge = self._gauge
        pieces = self._pieces
        own = self._own(self._pieces.problem)
        anchor, *scale_holders = self._pinned
        drifted, *drifted_scale_holders = _pinned_variables(gauge, pieces, values, 2)
        target = anchor.pose.translation
        centre = drifted.pose.translation
        turn = (anchor.pose.rotation @ drifted.pose.rotation.inverse()).params

        def motion(scale: float) -> Similarity:
            return Similarity(*(np.array([part]) for part in (turn, scale, centre, target)))

        scale = 1.0
        for scale_holder, now in zip(scale_holders, drifted_scale_holders, strict=True):
            (axis,) = scale_holder.components  # a number that is affine in the scale
            at_zero, at_one = (
                now.layout.moved(now.numbers[np.newaxis], Role.POSITION, motion(size))[0, axis]
                for size in (0.0, 1.0)
            )
            scale = (scale_holder.numbers[axis] - at_zero) / (at_one - at_zero)
        if not 0 < scale < np.inf:
            return None
        has_factor = pieces.of_variables != NONE
        for _, family, row in own:
            has_factor[family.variables][row] = True
        restored = gauge.moved(values, motion(scale), np.where(has_factor, 0, NONE))
        for pin, family, row in own:  # exactly, without the motion's rounding
            pose = slice(SE3.dim if pin.layout.is_bal else SE3.size)
            numbers = pose if pin is anchor else pin.components[0]
            family.rows_in(restored)[row, numbers] = pin.numbers[numbers]
        return restored
