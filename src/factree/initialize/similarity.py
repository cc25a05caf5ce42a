"""How a similarity of the world (a shift, a turn and a scale) acts on each type of variable."""

from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.problem import Family, Problem
from factree.factors.projection import bal_projection
from factree.geometry.cameras import bal_motion, bal_pose
from factree.geometry.direction import Unit3
from factree.geometry.planar import SE2, SO2, wrap_angle
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Space, Vec
from factree.geometry.spatial import SE3, Sim3
from factree.runtime.arrays import Floats, Mask

# A step has a coordinate for each generator of the similarities, in the order of Sim3's tangent.
GENERATOR_COUNT = 7
TRANSLATION = slice(0, 3)
ROTATION = slice(3, 6)
YAW = 5
SCALE = 6
OUT_OF_PLANE = (2, 3, 4)  # planar types lie in z = 0


class Role(Enum):
    POSITION = "a pose or point in the world"
    DIRECTION = "turns with the world, as a velocity or an attitude does"
    INVARIANT = "belongs to a body or a sensor"


class Similarity(NamedTuple):
    """p -> target + scale * rotation @ (p - centre), with a row for each thing that it moves."""

    rotation: Floats  # quaternions
    scale: Floats
    centre: Floats
    target: Floats

    @classmethod
    def of_steps(cls, steps: Floats, centre: Floats) -> "Similarity":
        """From rows of a translation, a rotation vector and the logarithm of a scale."""
        turn = SO3.exp(steps[:, ROTATION]).params
        return cls(turn, np.exp(steps[:, SCALE]), centre, centre + steps[:, TRANSLATION])

    def followed_by(self, steps: Floats) -> "Similarity":
        """Steps that turn and scale about the target."""
        step = Similarity.of_steps(steps, self.target)
        turn = (SO3(step.rotation) @ SO3(self.rotation)).params
        return Similarity(turn, step.scale * self.scale, self.centre, step.target)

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
    rotation: range | None = None
    is_bal: bool = False
    scale: int | None = None

    @property
    def can_be_direction(self) -> bool:
        return self.rotation is None or not self.has_position

    def moving_components(self, held: Mask) -> Mask:
        """The columns of `held` that a similarity changes: all but those of a BAL camera's lens."""
        return held[:, : SE3.dim] if self.is_bal else held

    def positions(self, rows: Floats) -> Floats:
        return bal_pose(rows).translation if self.is_bal else _in_space(rows[:, : self.dimensions])

    def moved(self, rows: Floats, role: Role, motion: Similarity) -> Floats:
        if role is Role.INVARIANT:
            return rows
        moved = rows.copy()
        size = self.dimensions
        if self.is_bal:
            poses = _LAYOUTS[SE3].moved(bal_pose(rows).params, role, motion)
            moved[:, : SE3.dim] = bal_motion(SE3.of(tuple(poses.T)))
            return moved
        if role is Role.POSITION:
            moved[:, :size] = motion.apply(self.positions(rows))[:, :size]
        elif self.rotation is None:
            moved[:, :size] = motion.turn(self.positions(rows))[:, :size]
        if self.rotation and size == 2:
            yaw = 2 * np.arctan2(motion.rotation[:, 2:3], motion.rotation[:, 3:])
            moved[:, self.rotation] = wrap_angle(rows[:, self.rotation] + yaw)
        elif self.rotation:
            own = SO3.of(tuple(rows[:, self.rotation].T))
            moved[:, self.rotation] = (SO3.of(tuple(motion.rotation.T)) @ own).normalized().params
        if self.scale:
            moved[:, self.scale] *= motion.scale
        return moved

    def generators(self, rows: Floats, role: Role, centres: Floats) -> Floats:
        """The derivative of `moved` at the identity, as steps along the world's axes.

        Its shape is (rows, tangent dimension, generators). BAL's cameras have no such steps.
        """
        size = self.dimensions
        blocks = []
        if self.has_position or self.rotation is None:
            vectors = self.positions(rows) - (centres if role is Role.POSITION else 0.0)
            block = np.zeros((len(rows), 3, GENERATOR_COUNT))
            block[..., ROTATION] = np.cross(np.eye(3), vectors[:, np.newaxis]).swapaxes(-1, -2) * (
                size > 1
            )
            if role is Role.POSITION:
                block[..., TRANSLATION] = np.eye(3)
                block[..., SCALE] = vectors
            blocks.append(
                block[:, :size]
                if self.has_position
                else Unit3(rows).basis().swapaxes(-1, -2) @ block
            )
        own = [YAW] if size == 2 else [*range(GENERATOR_COUNT)[ROTATION]]
        own = (own if self.rotation else []) + ([SCALE] if self.scale else [])
        blocks.append(np.tile(np.eye(GENERATOR_COUNT)[own], (len(rows), 1, 1)))
        return np.concatenate(blocks, axis=1)


_LAYOUTS: dict[Any, Layout] = {
    Vec(2): Layout(2, has_position=True),
    Vec(3): Layout(3, has_position=True),
    Unit3: Layout(3, has_position=False),
    SO2: Layout(2, has_position=False, rotation=range(1)),
    SO3: Layout(3, has_position=False, rotation=range(4)),
    SE2: Layout(2, has_position=True, rotation=range(2, 3)),
    SE3: Layout(3, has_position=True, rotation=range(3, 7)),
    Sim3: Layout(3, has_position=True, rotation=range(3, 7), scale=7),
}
_BAL_CAMERA = Layout(3, has_position=True, rotation=range(3), is_bal=True)


def layout_of(space: Space) -> Layout | None:
    """None for a type that no change of frame moves."""
    return _LAYOUTS.get(space.manifold or space)


def layouts_of(problem: Problem) -> dict[Family, Layout]:
    """The layouts of the families that a change of frame could move."""
    found = {
        family: layout
        for family in problem.families.values()
        if (layout := layout_of(family.space))
    }
    for batch in problem.batches:
        if batch.form.residual.kind is bal_projection and batch.families[0]:
            found[batch.families[0]] = _BAL_CAMERA
    return found
