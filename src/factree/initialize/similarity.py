"""Moves the variables of a problem as a change of the world's frame and unit would.

No factor is known by name. What a family stands for is found by moving it, and seeing which
residuals stay as they are.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Batch, Family, Problem
from factree.factors.projection import bal_projection
from factree.geometry.cameras import bal_motion, bal_pose
from factree.geometry.direction import Unit3
from factree.geometry.planar import SE2, SO2, wrap_angle
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Vec
from factree.geometry.spatial import SE3, Sim3
from factree.linear.schur.processes import Processes
from factree.runtime.arrays import NONE, Floats

_SAMPLE = 8  # factors of a batch, which share their function
_UNCHANGED = 1e-6  # of the change that moving one argument alone makes
_MOST_UNDECIDED = 6  # families of one batch

# Steps as `Similarity.of_steps` takes them, so small that no point passes behind its camera.
_TRANSLATION = np.array([[0.031, 0.057, 0.043, 0, 0, 0, 0]])
_GENERATORS = 0.05 * np.eye(7)
_YAW = _GENERATORS[5:6]


class Role(Enum):
    PLACE = "a pose or point in the world"
    DIRECTION = "turns with the world, as a velocity or an attitude does"
    STILL = "belongs to a body or a sensor"


class Similarity(NamedTuple):
    """p -> target + scale * rotation @ (p - centre), with a row for each thing that it moves.

    The plane is z = 0.
    """

    rotation: Floats  # quaternions
    scale: Floats
    centre: Floats
    target: Floats

    @classmethod
    def of_steps(cls, steps: Floats, centre: Floats) -> "Similarity":
        """From rows of a translation, a rotation vector and the logarithm of a scale."""
        turn = SO3.exp(steps[:, 3:6]).params
        return cls(turn, np.exp(steps[:, 6]), centre, centre + steps[:, :3])

    def take(self, rows: NDArray[Any]) -> "Similarity":
        return Similarity(*(column[rows] for column in self))

    def turn(self, vectors: Floats) -> Floats:
        turned: Floats = SO3.of(tuple(self.rotation.T)) @ vectors
        return turned

    def apply(self, points: Floats) -> Floats:
        return self.target + self.scale[:, np.newaxis] * self.turn(points - self.centre)


def _in_space(vectors: Floats) -> Floats:
    return np.column_stack([vectors, np.zeros((len(vectors), 3 - vectors.shape[1]))])


class Layout(NamedTuple):
    """Where a type keeps its position, or vector, and its rotation."""

    dimensions: int
    has_position: bool
    rotation: slice | None = None
    is_bal: bool = False

    @property
    def can_be_direction(self) -> bool:
        return self.rotation is None or not self.has_position

    def positions(self, rows: Floats) -> Floats:
        return bal_pose(rows).translation if self.is_bal else _in_space(rows[:, : self.dimensions])

    def moved(self, rows: Floats, role: Role, motion: Similarity) -> Floats:
        if role is Role.STILL:
            return rows
        moved = rows.copy()
        size = self.dimensions
        if self.is_bal:
            poses = _LAYOUTS[SE3].moved(bal_pose(rows).params, role, motion)
            moved[:, :6] = bal_motion(SE3.of(tuple(poses.T)))
            return moved
        if role is Role.PLACE:
            moved[:, :size] = motion.apply(self.positions(rows))[:, :size]
        elif self.rotation is None:
            moved[:, :size] = motion.turn(self.positions(rows))[:, :size]
        if self.rotation and size == 2:
            yaw = 2 * np.arctan2(motion.rotation[:, 2:3], motion.rotation[:, 3:])
            moved[:, self.rotation] = wrap_angle(rows[:, self.rotation] + yaw)
        elif self.rotation:
            own = SO3.of(tuple(rows[:, self.rotation].T))
            moved[:, self.rotation] = (SO3.of(tuple(motion.rotation.T)) @ own).normalized().params
        if rows.shape[1] == Sim3.size:
            moved[:, -1] *= motion.scale
        return moved


_LAYOUTS: dict[Any, Layout] = {
    Vec(2): Layout(2, True),
    Vec(3): Layout(3, True),
    Unit3: Layout(3, False),
    SO2: Layout(2, False, slice(0, 1)),
    SO3: Layout(3, False, slice(0, 4)),
    SE2: Layout(2, True, slice(2, 3)),
    SE3: Layout(3, True, slice(3, 7)),
    Sim3: Layout(3, True, slice(3, 7)),
}
_BAL_CAMERA = Layout(3, True, slice(0, 3), is_bal=True)  # a pose in the guise of a vector


def layouts_of(problem: Problem) -> dict[Family, Layout]:
    """Of the families that a change of frame could move."""
    found = {
        family: layout
        for family in problem.families.values()
        if (layout := _LAYOUTS.get(family.space.manifold or family.space))
    }
    for batch in problem.batches:
        if batch.form.residual.kind is bal_projection and batch.families[0]:
            found[batch.families[0]] = _BAL_CAMERA
    return found


def _sample(batch: Batch) -> Batch:
    return batch.take(np.arange(0, batch.count, -(-batch.count // _SAMPLE)))


def whitened_at(batch: Batch, arguments: list[Floats]) -> Floats:
    """The residuals where each factor has values of its own, a row in each variable argument."""
    own = iter(arguments)
    first = 0
    families = list(batch.families)
    columns = list(batch.columns)
    for slot, family in enumerate(batch.families):
        if family is not None:
            end = first + next(own).size
            families[slot] = replace(family, numbers=slice(first, end))
            columns[slot] = np.arange(batch.count, dtype=np.int32)[:, np.newaxis]
            first = end
    values = np.concatenate([rows.ravel() for rows in arguments])
    return replace(batch, families=tuple(families), columns=columns).evaluate(values, "whitened")


def _name(family: Family) -> str:
    return family.table.family.name


class Scene:
    """A problem's families by their roles, and its batches by what they measure.

    An *anchor* measures where something is in the world. A *tie* stays the same when the places
    that it joins are translated together. All processes make one together, and agree on the roles.
    """

    def __init__(self, problem: Problem, values: Floats, processes: Processes) -> None:
        self.problem = problem
        self.layouts = layouts_of(problem)
        self._values = values
        self._processes = processes
        self._roles: dict[str, Role] = {}
        # The batch that joins the most kinds of thing leaves the least doubt about each.
        for batch in sorted(problem.batches, key=lambda batch: -len(set(batch.families) - {None})):
            self._find_places(batch)
        self._agree()
        self.anchors: list[Batch] = []
        self.ties: list[Batch] = []
        for batch in problem.batches:
            if any(self.role(family) is not Role.STILL for family, _ in batch.variables):
                (self.ties if self._is_tie(batch) else self.anchors).append(batch)
        self._find_directions()
        self._agree()

    def _agree(self) -> None:
        for roles in reversed(self._processes.gather(self._roles)):
            self._roles = self._roles | roles

    def role(self, family: Family) -> Role:
        if family not in self.layouts:
            return Role.STILL
        if not self.layouts[family].has_position:
            return self._roles.get(_name(family), Role.DIRECTION)
        return self._roles.get(_name(family), Role.PLACE if family.count > 1 else Role.STILL)

    def arguments(self, batch: Batch, values: Floats) -> list[Floats]:
        return [family.rows_in(values)[rows] for family, rows in batch.variables]

    def positions(self, batch: Batch, arguments: list[Floats]) -> Floats:
        """Of each factor's first place."""
        for (family, _), rows in zip(batch.variables, arguments, strict=True):
            if self.role(family) is Role.PLACE:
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
        """For each row of steps, by how much it changes a sample of the residuals: as a part of
        what moving any one argument alone does. A translation is in units of the sample's size."""
        sample = _sample(batch)
        slots = len(sample.variables)
        count = sample.count
        repeated = sample.take(np.tile(np.arange(count), len(steps)))
        before = self.arguments(repeated, self._values)
        places = [
            self.layouts[family].positions(rows[:count])
            for (family, _), rows in zip(sample.variables, before, strict=True)
            if self.role(family) is Role.PLACE
        ]
        points = np.concatenate(places or [np.zeros((1, 3))])
        size = np.ptp(points, axis=0).max() or 1.0
        steps = (steps * np.repeat([size, 1.0], [3, 4])).repeat(count, axis=0)
        motion = Similarity.of_steps(steps, points[0] + size * np.array([0.3, 0.5, 0.0]))
        after = self.move_arguments(repeated, before, motion)
        # Side by side: nothing moved, everything moved, and each argument moved alone.
        arguments = [
            np.concatenate([old, new, *(new if k == slot else old for k in range(slots))])
            for slot, (old, new) in enumerate(zip(before, after, strict=True))
        ]
        trials = repeated.take(np.tile(np.arange(repeated.count), slots + 2))
        with np.errstate(all="ignore"):
            residuals = whitened_at(trials, arguments).reshape(slots + 2, len(steps) // count, -1)
            changes = abs(residuals[1:] - residuals[0]).max(axis=2)
            alone = np.fmax.reduce(changes[1:], axis=0, initial=0.0)
            ratios = np.where(changes[0] == 0, 0.0, changes[0] / alone)
        return np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)

    def _is_tie(self, batch: Batch) -> bool:
        places = sum(self.role(family) is Role.PLACE for family, _ in batch.variables)
        return places == 0 or (places > 1 and self._changes(batch, _TRANSLATION)[0] < _UNCHANGED)

    def _find_places(self, batch: Batch) -> None:
        """Try the roles of the families that are new in a batch, until it is a tie of places."""
        families = dict.fromkeys(family for family, _ in batch.variables)
        capable = [f for f in families if f in self.layouts and self.layouts[f].has_position]
        new = [family for family in capable if _name(family) not in self._roles]
        if not 0 < len(new) <= _MOST_UNDECIDED:
            return
        known = self._roles
        for roles in itertools.product((Role.PLACE, Role.STILL), repeat=len(new)):
            self._roles = known | dict(zip(map(_name, new), roles, strict=True))
            if any(self.role(family) is Role.PLACE for family in capable) and self._is_tie(batch):
                return
        self._roles = known

    def _find_directions(self) -> None:
        """Of what is no place, that turns with the world which the ties of places need to."""
        for family, layout in self.layouts.items():
            if self.role(family) is Role.PLACE or not layout.can_be_direction:
                continue
            users = [
                batch
                for batch in self.ties
                if family in batch.families and len(set(batch.families) - {None}) > 1
            ]
            changes = {}
            for role in (Role.STILL, Role.DIRECTION) if users else ():
                self._roles[_name(family)] = role
                changes[role] = sum(self._changes(batch, _YAW)[0] for batch in users)
            if changes:
                self._roles[_name(family)] = min(changes, key=changes.__getitem__)

    def _placed(self) -> Iterator[Layout]:
        used = {family for batch in self.problem.batches for family, _ in batch.variables}
        return (self.layouts[family] for family in used if self.role(family) is Role.PLACE)

    @cached_property
    def is_planar(self) -> bool:
        return self._processes.total(any(layout.dimensions == 2 for layout in self._placed())) > 0

    @cached_property
    def symmetries(self) -> NDArray[np.bool_]:
        """Which of the three translations, three rotations and the scale change no tie."""
        breaks = np.zeros(7)
        breaks[2:5] = self.is_planar
        for batch in self.ties:
            breaks += self._changes(batch, _GENERATORS) >= _UNCHANGED
        has_poses = self._processes.total(any(layout.rotation for layout in self._placed())) > 0
        # Without poses, a motion may move nothing: two points do not roll about their line.
        breaks[3:] += not has_poses
        has_ties = self._processes.total(len(self.ties)) > 0
        return np.asarray((self._processes.add_up(breaks) == 0) & has_ties)
