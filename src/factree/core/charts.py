"""Converts among steps along the world's axes (`shift`), the body's (`retract`), and changes of
the stored numbers."""

import functools

import numpy as np

from factree.autodiff.derivatives import Gradient, gradients_at_zero
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.residual import flatten, step_slopes, trace_step
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import Space
from factree.runtime.arrays import Floats


def _matrix_kernel(rows: list[Gradient], width: int) -> Compiled:
    return compile_program(Program(1, [[row.get(k, 0.0) for row in rows for k in range(width)]]))


def _matrices(code: Compiled, values: Floats, height: int, width: int) -> Floats:
    entries = np.empty((len(values), height * width))
    Launch().add(code, [Port(np.ascontiguousarray(values)), Port(entries)], len(values)).run()
    return entries.reshape(-1, height, width)


@functools.cache
def _kernel(space: Space) -> Compiled:
    tape = Tape()
    value = tape.inputs(0, space.size)
    step = tape.inputs(-1, space.dim)
    local = space.wrap(value).local(space.wrap(trace_step(space, value, step, shift=True)))
    rows = gradients_at_zero(flatten(local, f"{space}.local"), step)
    return _matrix_kernel(rows, space.dim)


def world_to_body(space: Space, values: Floats) -> Floats:
    """For each row of values, the matrix that takes a small `shift` to the equal `retract`."""
    if space.has_world_axes:
        return _matrices(_kernel(space), values, space.dim, space.dim)
    return np.tile(np.eye(space.dim), (len(values), 1, 1))


@functools.cache
def _stored_kernel(space: Space) -> Compiled:
    tape = Tape()
    return _matrix_kernel(step_slopes(tape, space, tape.inputs(0, space.size), False), space.dim)


def stored_slopes(space: Space, values: Floats) -> Floats:
    """For each row of values, the derivative of its numbers by a step of `retract`."""
    return _matrices(_stored_kernel(space), values, space.size, space.dim)


@functools.cache
def _tangent_kernel(space: Space) -> Compiled:
    tape = Tape()
    numbers = tape.inputs(0, space.size)
    change = tape.inputs(-1, space.size)
    value = space.wrap(numbers)
    moved = space.wrap([a + b for a, b in zip(numbers, change, strict=True)])
    local = value.normalized().local(moved.normalized())
    return _matrix_kernel(gradients_at_zero(flatten(local, f"{space}.local"), change), space.size)


def tangent_slopes(space: Space, values: Floats) -> Floats:
    """For each row of values, the derivative of a step by its numbers, which a group normalises.

    Any other manifold must store as many numbers as it has degrees of freedom.
    """
    if issubclass(space.manifold or object, LieGroup):
        return _matrices(_tangent_kernel(space), values, space.dim, space.size)
    return np.linalg.inv(stored_slopes(space, values)).astype(np.float64)
