"""How a similarity of the world acts on a smoother's variables, as traced kernels."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from factree.autodiff.derivatives import gradients_at_zero
from factree.autodiff.expr import Tape, Term
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import atan2, stack
from factree.core.residual import flatten, trace_step
from factree.geometry.direction import Unit3
from factree.geometry.manifold import Manifold
from factree.geometry.planar import SE2, SO2
from factree.geometry.poses import translation_size
from factree.geometry.rotation import SO3, rotate
from factree.geometry.spaces import Space
from factree.geometry.spatial import SE3, Sim3
from factree.initialize.similarity import GENERATOR_COUNT, SCALE, TRANSLATION, layout_of
from factree.runtime.arrays import Floats

# How the world's motion acts on a variable. Poses, and rotations too, move as points do. A
# mounting on a body only grows with the world.
STAYS, POINT, DIRECTION, MOUNTING = range(4)
# A frame is a similarity, then its centre.
CENTRE = Sim3.size
FRAME_SIZE = Sim3.size + 3


def roles_of(space: Space) -> tuple[int, ...]:
    """Those that it could have, the likeliest first."""
    if space.manifold in (SE2, SE3):
        return POINT, STAYS, MOUNTING
    if layout_of(space) is None:
        return (STAYS,)
    return (POINT, STAYS) if space.manifold else (STAYS, POINT, DIRECTION, MOUNTING)


def position_size(space: Space) -> int:
    """How many of its numbers, from the first, are a length."""
    return space.size if space.manifold is None else translation_size(space.manifold)


def _moved(space: Space, role: int, motion: Sim3, parts: Sequence[Term]) -> list[Term]:
    """Planar types lie in z = 0."""
    if role == STAYS:
        return list(parts)
    if space.manifold is Sim3:
        return list(motion._compose(Sim3.of(parts)).components)
    size = position_size(space)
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
    size = position_size(space) if role == POINT else 0

    def centred(parts: Sequence[Term]) -> list[Term]:
        return [*(parts[k] - frame[CENTRE + k] for k in range(size)), *parts[size:]]

    def step_to(parts: Sequence[Term]) -> list[Term]:
        start = space.wrap(centred(origin))
        end = space.wrap(_moved(space, role, Sim3.of(frame[:CENTRE]), parts))
        return flatten(start.local(end) if isinstance(start, Manifold) else end - start, "local")

    steps = tape.inputs(-1, space.dim + GENERATOR_COUNT)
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
    undone = Sim3.exp(-stack(tape.inputs(1, GENERATOR_COUNT))) @ Sim3.of(frame[:CENTRE])
    terms = [*undone.normalized().components, *frame[CENTRE:], *flatten(-undone.log(), "log")]
    return compile_program(Program(3, [terms], sequential=True))


def generator_steps(space: Space, role: int, shift: bool, values: Floats) -> Floats:
    """Shape (values, dim, 7): the step that each generator gives each value."""
    if role == STAYS:
        return np.zeros((len(values), space.dim, GENERATOR_COUNT))
    frame = np.concatenate([Sim3.identity().params, np.zeros(3)])[np.newaxis]
    rows = np.empty((len(values), space.dim, space.dim + GENERATOR_COUNT + 1))
    ports = [Port(array) for array in (values, values, frame, rows.reshape(len(values), -1))]
    Launch().add(chart_kernel(space, POINT, shift), ports, len(values)).run()
    steps: Any = np.linalg.solve(rows[..., : space.dim], rows[..., space.dim : -1])
    if role == DIRECTION:
        steps[..., TRANSLATION] = 0
    if role == MOUNTING:
        steps[..., :SCALE] = 0
    return np.asarray(steps)
