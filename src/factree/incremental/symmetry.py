"""Finds the gauge: the rigid motions and scalings of the world that relative factors cannot see.

Nothing is declared. Each kind of factor is linearised at random values, and each family is given
the role under which the factor is blind to the most motions. So a vector turns out to be a point,
a velocity or a bias, and gravity leaves only the turn about the vertical.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from factree.core.variables import Variables
from factree.geometry.direction import Unit3
from factree.geometry.spaces import Space
from factree.incremental.world_motion import POINT, generator_steps, roles_of
from factree.initialize.similarity import GENERATOR_COUNT, ROTATION, SCALE, TRANSLATION
from factree.runtime.arrays import Floats

SAMPLES = 32
# Of the effect that a motion has through one variable alone. Finite differences must pass.
_BLIND = 1e-6
_MOST_FAMILIES = 5  # without a role, in one kind of factor


def _random_values(space: Space, actual: Floats, rng: np.random.Generator) -> Floats:
    """Only what the world's motion could act on is random: a camera must stay a camera."""
    if len(roles_of(space)) == 1:
        return np.tile(actual, (SAMPLES, 1))
    steps = rng.normal(size=(SAMPLES, space.dim))
    if space.manifold is None:
        return steps
    start = Unit3([0.0, 0.0, 1.0]) if space.manifold is Unit3 else space.manifold.identity()  # type: ignore[attr-defined]
    return np.ascontiguousarray(start.retract(steps).params)


def _blind_axes(effects: list[Floats], axes: Floats) -> tuple[Floats, bool] | None:
    """The turns, among `axes`, that a factor does not see, and whether it sees no scaling.

    `effects` has each variable's, by generator. None unless it is blind to translations as well.
    """
    sizes = np.abs(effects).sum(axis=0)
    total = sum(effects) / (sizes.max(axis=1, keepdims=True) + 1e-300)
    if abs(total[:, TRANSLATION]).max() > _BLIND:
        return None
    _, seen, combinations = np.linalg.svd(total[:, ROTATION] @ axes.T, full_matrices=False)
    blind = axes if seen.max() <= _BLIND else combinations[seen <= _BLIND] @ axes
    moves = np.abs(np.array(effects)[..., ROTATION] @ blind.T).max(initial=0) > _BLIND * sizes.max()
    return (blind, bool(abs(total[:, SCALE]).max() <= _BLIND)) if moves else None


class Gauge:
    """What the factors examined so far have shown. Until one shows anything, nothing moves."""

    def __init__(self) -> None:
        self.roles: dict[str, int] = {}  # by family
        self.axes = np.eye(3)  # of the free turns, as rows
        # Whether any kind is blind to it. Others may see it, as odometry does beside a camera, but
        # so weakly that a prior's disagreement about it would count for more.
        self.has_scale = False

    def generators(self) -> Floats:
        """As rows, of which those that are not free are zero."""
        rows = np.zeros((GENERATOR_COUNT, GENERATOR_COUNT))
        rows[TRANSLATION, TRANSLATION] = np.eye(3)
        rows[ROTATION][: len(self.axes), ROTATION] = self.axes
        rows[SCALE, SCALE] = self.has_scale
        return rows

    def examine(
        self,
        variables: Sequence[tuple[Variables, bool, Floats]],
        linearize: Callable[[list[Floats]], Floats],
    ) -> None:
        """Learn from one factor. Each variable is a family, whether it shifts, and a value.

        `linearize` gives the Jacobians at SAMPLES values of each. A kind that would leave no turn
        free is an absolute measurement, which comes and goes, and is ignored.
        """
        families = list(dict.fromkeys(family for family, _, _ in variables))
        choices = [
            [self.roles[family.name]] if family.name in self.roles else roles_of(family.space)
            for family in families
        ]
        movable = [family for family, _, _ in variables if len(roles_of(family.space)) > 1]
        if len(movable) < 2 or sum(len(roles) > 1 for roles in choices) > _MOST_FAMILIES:
            return
        rng = np.random.default_rng(0)
        samples = [_random_values(family.space, value, rng) for family, _, value in variables]
        jacobians = linearize(samples)
        is_finite = np.isfinite(jacobians).all(axis=(1, 2))
        if not is_finite.any() or not np.ptp(jacobians[is_finite], axis=0).any():
            return  # a linear factor, whose priors are exact as they are
        ends = np.cumsum([family.space.dim for family, _, _ in variables])
        blocks = np.split(jacobians[is_finite], ends[:-1], axis=2)

        @functools.cache
        def effect(slot: int, role: int) -> Floats:
            family, shift, _ = variables[slot]
            steps = generator_steps(family.space, role, shift, samples[slot])[is_finite]
            return (blocks[slot] @ steps).reshape(-1, GENERATOR_COUNT)

        found = []
        for choice in itertools.product(*choices):
            roles = [choice[families.index(family)] for family, _, _ in variables]
            if blind := _blind_axes([effect(*pair) for pair in enumerate(roles)], self.axes):
                found.append((choice, roles.count(POINT), *blind))
        if found:
            choice, point_count, axes, has_scale = max(
                found, key=lambda each: (len(each[2]), each[3])
            )
            self.roles |= {f.name: role for f, role in zip(families, choice, strict=True)}
            if point_count > 1:  # a velocity in the world's axes says nothing of the others
                self.axes = axes
                self.has_scale |= has_scale
