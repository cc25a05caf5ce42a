"""A start for a very long trajectory: one Gauss-Newton step, applied to its relative poses.

Small corrections add up, over a hundred thousand poses, to turns of the far end that no linear
step can follow, and over that distance the chordal rotations decay to zero. The step is still right
about each pose relative to its neighbour, so it is integrated along a spanning forest instead.
"""

import functools
import math

import numpy as np

from factree.autodiff.derivatives import gradients_at_zero
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Compiled, Launch, Port, compile_program
from factree.autodiff.program import Program
from factree.autodiff.scalars import stack
from factree.core.residual import dot, flatten
from factree.geometry.spaces import Space
from factree.initialize.guesses import NO_ROOTS, Chains
from factree.initialize.start import Start
from factree.nonlinear.sparse_solver import SparseSolver
from factree.runtime.arrays import NONE, Floats
from factree.symbolic.forest import grow_forest


@functools.cache
def integration_kernel(space: Space) -> Compiled:
    """Ports: the parent and child before, their steps, the parent after, the child after."""
    tape = Tape()
    dim = space.dim
    parent, child, moved_parent = (space.wrap(tape.inputs(port, space.size)) for port in (0, 1, 4))
    probe = tape.inputs(-1, 2 * dim)
    relative = parent.inverse() @ child
    changed = parent.retract(stack(probe[:dim])).inverse() @ child.retract(stack(probe[dim:]))
    slopes = gradients_at_zero(flatten(relative.local(changed), "local"), probe)
    steps = tape.inputs(2, dim) + tape.inputs(3, dim)
    change = [dot(list(row.values()), [steps[k] for k in row]) for row in slopes]
    moved = (moved_parent @ relative).retract(stack(change))
    return compile_program(
        Program(5, [list(moved.components)], frozenset(range(6)), sequential=True)
    )


def _integrate(solver: SparseSolver, padded: Floats, chain: Chains, after: Floats) -> None:
    """Set the chain's poses in `after`, a copy of the solver's values. Its anchors stay.

    `padded` is the step, and then zeros for the poses that have no unknowns.
    """
    before = solver.values
    first_unknown = solver.first_unknown
    forest = grow_forest(chain.a, chain.b, chain.anchors(), NO_ROOTS)
    unknowns = np.where(first_unknown == NONE, np.int32(solver.unknown_count), first_unknown)
    parents, children = (
        chain.problem.first_numbers[ends] for ends in (forest.parents, forest.variables)
    )
    ports = [Port(before, parents), Port(before, children)]
    ports += Port(padded, unknowns[forest.parents]), Port(padded, unknowns[forest.variables])
    ports += Port(after, parents), Port(after, children)
    Launch().add(integration_kernel(chain.space), ports, len(children)).run()


class TreeIntegrationStart(Start):
    def instead_of_guess(self) -> Floats | None:
        solver = self.context.solver
        if self.context.guess_is_close or not math.isfinite(solver.linearize()):
            return None
        widest = max(chain.space.dim for chain in self.context.chains)
        padded = np.append(solver.solve(0.0).vector, np.zeros(widest))
        solver.state.clock.start("initialize")
        values = solver.values.copy()
        for chain in self.context.chains:
            _integrate(solver, padded, chain, values)
        return self.context.with_landmarks(values)
