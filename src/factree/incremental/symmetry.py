"""Finds the gauge: the rigid motions and scalings of the world that relative factors cannot see.

Nothing is declared. Each kind of factor is linearised at random values, and each family is given
the role under which the factor is blind to the most motions. So a vector turns out to be a point,
a velocity or a bias, and gravity leaves only the turn about the vertical.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factree.autodiff.derivatives import gradients_at_zero
from factree.autodiff.expr import Tape, Term
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import atan2, stack
from factree.core.residual import flatten, trace_step
from factree.core.variables import Variables
from factree.geometry.direction import Unit3
from factree.geometry.manifold import Manifold
from factree.geometry.planar import SE2, SO2
from factree.geometry.rotation import SO3, rotate
from factree.geometry.spaces import Space, Vec
from factree.geometry.spatial import SE3, Sim3
from factree.runtime.arrays import Floats

# How the world's motion acts on a variable. Poses, and rotations too, move as points do. A
# mounting on a body only grows with the world.
STAYS, POINT, DIRECTION, MOUNTING = range(4)
GENERATORS = Sim3.dim  # three translations, three rotations and the scale
# A frame is a similarity, then its centre.
CENTRE = Sim3.size
FRAME_SIZE = Sim3.size + 3

_TRANSLATION_SIZES: dict[Any, int] = {SE2: 2, SE3: 3, Sim3: 3, SO2: 0, SO3: 0, Unit3: 0}
SAMPLES = 32
# Of the effect that a motion has through one variable alone. Finite differences must pass.
_BLIND = 1e-6
_MOST_FAMILIES = 5  # without a role, in one kind of factor


def roles_of(space: Space) -> tuple[int, ...]:
    """Those that it could have, the likeliest first."""
    if space.manifold in (SE2, SE3):
        return POINT, STAYS, MOUNTING
    if space.manifold in _TRANSLATION_SIZES:
        return POINT, STAYS
    return (STAYS, POINT, DIRECTION, MOUNTING) if space in (Vec(2), Vec(3)) else (STAYS,)


def translation_size(space: Space) -> int:
    """How many of its numbers, from the first, are a length."""
    return space.size if space.manifold is None else _TRANSLATION_SIZES.get(space.manifold, 0)


def _moved(space: Space, role: int, motion: Sim3, parts: Sequence[Term]) -> list[Term]:
    """Planar types lie in z = 0."""
    if role == STAYS:
        return list(parts)
    if space.manifold is Sim3:
        return list(motion._compose(Sim3.of(parts)).components)
    size = translation_size(space)
    if role == MOUNTING:
        return [*(motion.components[-1] * part for part in parts[:size]), *parts[size:]]
    if role == DIRECTION:
        motion = Sim3.of((0.0, 0.0, 0.0, *motion.components[3:]))
    place = motion._act(*parts[:size], *[0.0] * (3 - size))[:size]
    turn = motion.rotation
    if space.manifold in (SE3, SO3):
        return [*place, *turn._compose(SO3.of(parts[size:])).components]
    if space.manifold in (SE2, SO2):
        return [*place, parts[size] + 2 * atan2(*turn.components[2:])]
    return list(rotate(turn.components, parts) if space.manifold is Unit3 else place)


@functools.cache
def chart_kernel(space: Space, role: int, shift: bool) -> Compiled:
    """From a value, an origin and a frame: the step from the origin to the value as the frame moves
    it. Each row has the derivatives by the value's step, then by the generators, then the step."""
    tape = Tape()
    value = tape.inputs(0, space.size)
    origin = tape.inputs(1, space.size)
    frame = tape.inputs(2, FRAME_SIZE)
    size = translation_size(space) if role == POINT else 0

    def centred(parts: Sequence[Term]) -> list[Term]:
        return [*(parts[k] - frame[CENTRE + k] for k in range(size)), *parts[size:]]

    def step_to(parts: Sequence[Term]) -> list[Term]:
        start = space.wrap(centred(origin))
        end = space.wrap(_moved(space, role, Sim3.of(frame[:CENTRE]), parts))
        return flatten(start.local(end) if isinstance(start, Manifold) else end - start, "local")

    steps = tape.inputs(-1, space.dim + GENERATORS)
    x, y, z, *turn, growth = steps[space.dim :]
    nudge = Sim3.of((x, y, z, *(0.5 * angle for angle in turn), 1.0, 1.0 + growth))
    stepped = centred(trace_step(space, value, steps[: space.dim], shift))
    slopes = gradients_at_zero(step_to(_moved(space, role, nudge, stepped)), steps)
    rows = [
        [*(row.get(k, 0.0) for k in range(len(steps))), step]
        for row, step in zip(slopes, step_to(centred(value)), strict=True)
    ]
    return compile_program(Program(3, [list(itertools.chain(*rows))], sequential=True))


@functools.cache
def gauge_kernel() -> Compiled:
    """From a frame and a further motion: the frame that undoes both, and their logarithm."""
    tape = Tape()
    frame = tape.inputs(0, FRAME_SIZE)
    undone = Sim3.exp(-stack(tape.inputs(1, GENERATORS))) @ Sim3.of(frame[:CENTRE])
    terms = [*undone.normalized().components, *frame[CENTRE:], *flatten(-undone.log(), "log")]
    return compile_program(Program(3, [terms], sequential=True))


def _generators(space: Space, role: int, shift: bool, values: Floats) -> Floats:
    """Shape (values, dim, 7): the step that each generator gives each value."""
    if role == STAYS:
        return np.zeros((len(values), space.dim, GENERATORS))
    frame = np.concatenate([Sim3.identity().params, np.zeros(3)])[np.newaxis]
    rows = np.empty((len(values), space.dim, space.dim + GENERATORS + 1))
    ports = [Port(array) for array in (values, values, frame, rows.reshape(len(values), -1))]
    Launch().add(chart_kernel(space, POINT, shift), ports, len(values)).run()
    steps: Any = np.linalg.solve(rows[..., : space.dim], rows[..., space.dim : -1])
    if role == DIRECTION:
        steps[..., :3] = 0
    if role == MOUNTING:
        steps[..., :6] = 0
    return np.asarray(steps)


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
    if abs(total[:, :3]).max() > _BLIND:
        return None
    _, seen, combinations = np.linalg.svd(total[:, 3:6] @ axes.T, full_matrices=False)
    blind = axes if seen.max() <= _BLIND else combinations[seen <= _BLIND] @ axes
    moves = np.abs(np.array(effects)[..., 3:6] @ blind.T).max(initial=0) > _BLIND * sizes.max()
    return (blind, bool(abs(total[:, 6]).max() <= _BLIND)) if moves else None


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
        rows = np.zeros((GENERATORS, GENERATORS))
        rows[:3, :3] = np.eye(3)
        rows[3 : 3 + len(self.axes), 3:6] = self.axes
        rows[6, 6] = self.has_scale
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
            steps = _generators(family.space, role, shift, samples[slot])[is_finite]
            return (blocks[slot] @ steps).reshape(-1, GENERATORS)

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
