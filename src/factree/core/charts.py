"""Converts steps along the world's axes (`shift`) to steps in the body's (`retract`)."""

import functools

import numpy as np

from factree.autodiff.derivatives import gradients_at_zero
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.core.residual import flatten, trace_step
from factree.geometry.spaces import Space
from factree.runtime.arrays import Floats


@functools.cache
def _kernel(space: Space) -> Compiled:
    tape = Tape()
    value = tape.inputs(0, space.size)
    step = tape.inputs(-1, space.dim)
    local = space.wrap(value).local(space.wrap(trace_step(space, value, step, shift=True)))
    rows = gradients_at_zero(flatten(local, f"{space}.local"), step)
    return compile_program(
        Program(1, [[row.get(k, 0.0) for row in rows for k in range(space.dim)]])
    )


def world_to_body(space: Space, values: Floats) -> Floats:
    """For each row of values, the matrix that takes a small `shift` to the equal `retract`."""
    changes = np.tile(np.eye(space.dim), (len(values), 1, 1))
    if space.has_world_axes:
        ports = Port(np.ascontiguousarray(values)), Port(changes.reshape(-1, space.dim**2))
        Launch().add(_kernel(space), ports, len(values)).run()
    return changes
