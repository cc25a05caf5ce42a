"""Finds the gauge: the similarities of the world that leave a problem's relative factors unchanged.

No factor is known by name. The role of a family is found by moving its variables, and seeing which
residuals stay as they are.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Family, Problem
from factree.core.residual import Evaluation
from factree.initialize.similarity import (
    GENERATOR_COUNT,
    OUT_OF_PLANE,
    ROTATION,
    TRANSLATION,
    YAW,
    Layout,
    Role,
    Similarity,
    layouts_of,
)
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import NONE, Floats

_SAMPLE = 8  # factors of a batch are enough, since they share their function
_UNCHANGED = 1e-6  # of the change that moving one argument alone makes
_MOST_UNDECIDED = 6  # families of one batch, since every assignment of roles is tried

# Trial steps, so small that no point passes behind its camera.
_TRANSLATION = np.array([[0.031, 0.057, 0.043, 0, 0, 0, 0]])
_GENERATORS = 0.05 * np.eye(GENERATOR_COUNT)


def _sample(batch: Batch) -> Batch:
    return batch.take(np.arange(0, batch.count, -(-batch.count // _SAMPLE)))


def with_own_variables(batch: Batch, arguments: list[Floats]) -> tuple[Batch, Floats]:
    """A batch and values in which each factor has its own row of each variable argument."""
    own = iter(arguments)
    first = 0
    families = list(batch.families)
    for slot, family in enumerate(batch.families):
        if family is not None:
            end = first + next(own).size
            families[slot] = replace(family, numbers=slice(first, end))
            first = end
    own_rows = np.arange(batch.count, dtype=np.int32)[:, np.newaxis]
    slots = batch.form.residual.variable_slots
    columns = batch.columns.with_arguments(slots, [own_rows] * len(slots))
    values = np.concatenate([rows.ravel() for rows in arguments])
    return replace(batch, families=tuple(families), columns=columns), values


def evaluate_at(batch: Batch, arguments: list[Floats], output: Evaluation = "whitened") -> Floats:
    """Evaluate each factor at values of its own: a row of each variable argument."""
    separate, values = with_own_variables(batch, arguments)
    return separate.evaluate(values, output)


def _name(family: Family) -> str:
    return family.table.family.name


class Gauge:
    """The role of each family, and the batches sorted into `absolute` and `relative` ones.

    A relative factor stays the same when all its variables are translated together. An absolute
    one, such as a prior or a GNSS fix, does not. All processes must construct this together.
    """

    def __init__(self, problem: Problem, values: Floats, processes: Processes = ALONE) -> None:
        self.problem = problem
        self.layouts = layouts_of(problem)
        self._values = values
        self._processes = processes
        self._roles: dict[str, Role] = {}
        self._tested: dict[tuple[Batch, tuple[Role, ...]], bool] = {}
        # The batch that joins the most families constrains their roles best, so it goes first.
        for batch in sorted(problem.batches, key=lambda batch: -len(set(batch.families) - {None})):
            self._find_positions(batch)
        self._agree()
        self.absolute: list[Batch] = []
        self.relative: list[Batch] = []
        for batch in problem.batches:
            if any(self.role(family) is not Role.INVARIANT for family, _ in batch.variables):
                (self.relative if self._is_relative(batch) else self.absolute).append(batch)
        self._find_directions()
        self._agree()

    def _agree(self) -> None:
        for roles in reversed(self._processes.gather(self._roles)):
            self._roles = self._roles | roles

    def role(self, family: Family) -> Role:
        if family not in self.layouts:
            return Role.INVARIANT
        if not self.layouts[family].has_position:
            return self._roles.get(_name(family), Role.DIRECTION)
        return self._roles.get(_name(family), Role.POSITION if family.count > 1 else Role.INVARIANT)

    def arguments(self, batch: Batch, values: Floats) -> list[Floats]:
        return [family.rows_in(values)[rows] for family, rows in batch.variables]

    def positions(self, batch: Batch, arguments: list[Floats]) -> Floats:
        """The position of the first pose or point of each factor."""
        for (family, _), rows in zip(batch.variables, arguments, strict=True):
            if self.role(family) is Role.POSITION:
                return self.layouts[family].positions(rows)
        return np.zeros((batch.count, 3))

    def move(self, family: Family, rows: Floats, motion: Similarity) -> Floats:
        layout = self.layouts.get(family)
        return layout.moved(rows, self.role(family), motion) if layout else rows

    def moved(self, values: Floats, motions: Similarity, chosen: NDArray[Any]) -> Floats:
        """`chosen` has, for each variable, a row of the motions, or NONE for one that stays."""
        moved = values.copy()
        for family in self.layouts:
            own = chosen[family.variables]
            rows = np.flatnonzero(own != NONE)
            motion = motions.take(own[rows])
            family.rows_in(moved)[rows] = self.move(family, family.rows_in(values)[rows], motion)
        return moved

    def move_arguments(
        self, batch: Batch, arguments: list[Floats], motion: Similarity
    ) -> list[Floats]:
        pairs = zip(batch.variables, arguments, strict=True)
        return [self.move(family, rows, motion) for (family, _), rows in pairs]

    def _changes(self, batch: Batch, steps: Floats) -> Floats:
        """How much each row of steps changes a sample of the residuals.

        That is relative to the largest change from moving one argument alone. Translations are in
        units of the sample's extent.
        """
        sample = _sample(batch)
        slots = len(sample.variables)
        count = sample.count
        repeated = sample.take(np.tile(np.arange(count), len(steps)))
        before = self.arguments(repeated, self._values)
        positions = [
            self.layouts[family].positions(rows[:count])
            for (family, _), rows in zip(sample.variables, before, strict=True)
            if self.role(family) is Role.POSITION
        ]
        points = np.concatenate(positions or [np.zeros((1, 3))])
        size = np.ptp(points, axis=0).max() or 1.0
        steps = steps.repeat(count, axis=0)
        steps[:, TRANSLATION] *= size
        motion = Similarity.of_steps(steps, points[0] + size * np.array([0.3, 0.5, 0.0]))
        after = self.move_arguments(repeated, before, motion)
        # Side by side: nothing moved, everything moved, and each argument moved alone.
        arguments = [
            np.concatenate([old, new, *(new if k == slot else old for k in range(slots))])
            for slot, (old, new) in enumerate(zip(before, after, strict=True))
        ]
        trials = repeated.take(np.tile(np.arange(repeated.count), slots + 2))
        with np.errstate(all="ignore"):
            residuals = evaluate_at(trials, arguments).reshape(slots + 2, len(steps) // count, -1)
            changes = abs(residuals[1:] - residuals[0]).max(axis=2)
            alone = np.fmax.reduce(changes[1:], axis=0, initial=0.0)
            ratios = np.where(changes[0] == 0, 0.0, changes[0] / alone)
        return np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)

    def _is_relative(self, batch: Batch) -> bool:
        roles = tuple(self.role(family) for family, _ in batch.variables)
        if (count := roles.count(Role.POSITION)) < 2:
            return count == 0
        if (batch, roles) not in self._tested:
            self._tested[batch, roles] = self._changes(batch, _TRANSLATION)[0] < _UNCHANGED
        return self._tested[batch, roles]

    def _find_positions(self, batch: Batch) -> None:
        """Try the roles of the families that are new in a batch, until the batch is relative."""
        families = dict.fromkeys(family for family, _ in batch.variables)
        capable = [f for f in families if f in self.layouts and self.layouts[f].has_position]
        new = [family for family in capable if _name(family) not in self._roles]
        if not 0 < len(new) <= _MOST_UNDECIDED:
            return
        known = self._roles
        for roles in itertools.product((Role.POSITION, Role.INVARIANT), repeat=len(new)):
            self._roles = known | dict(zip(map(_name, new), roles, strict=True))
            if any(self.role(family) is Role.POSITION for family in capable) and self._is_relative(
                batch
            ):
                return
        self._roles = known

    def _find_directions(self) -> None:
        """Tell velocities from biases: which vectors must turn with the world to keep residuals."""
        for family, layout in self.layouts.items():
            if self.role(family) is Role.POSITION or not layout.can_be_direction:
                continue
            users = [
                batch
                for batch in self.relative
                if family in batch.families and len(set(batch.families) - {None}) > 1
            ]
            changes = {}
            for role in (Role.INVARIANT, Role.DIRECTION) if users else ():
                self._roles[_name(family)] = role
                changes[role] = sum(self._changes(batch, _GENERATORS[[YAW]])[0] for batch in users)
            if changes:
                self._roles[_name(family)] = min(changes, key=changes.__getitem__)

    def _position_layouts(self) -> Iterator[Layout]:
        used = {family for batch in self.problem.batches for family, _ in batch.variables}
        return (self.layouts[family] for family in used if self.role(family) is Role.POSITION)

    @cached_property
    def is_planar(self) -> bool:
        return (
            self._processes.total(
                any(layout.dimensions == 2 for layout in self._position_layouts())
            )
            > 0
        )

    @cached_property
    def symmetries(self) -> NDArray[np.bool_]:
        """For each generator of the similarities, whether it changes no relative factor."""
        breaks = np.zeros(GENERATOR_COUNT)
        breaks[list(OUT_OF_PLANE)] = self.is_planar
        for batch in self.relative:
            breaks += self._changes(batch, _GENERATORS) >= _UNCHANGED
        has_poses = (
            self._processes.total(any(layout.rotation for layout in self._position_layouts())) > 0
        )
        # Without poses, a motion may move nothing: two points do not roll about their line.
        breaks[ROTATION.start :] += not has_poses
        has_relative = self._processes.total(len(self.relative)) > 0
        return np.asarray((self._processes.add_up(breaks) == 0) & has_relative)
