"""Solves a bundle of BAL cameras that lies far from the origin in a frame near the cameras.

A BAL camera stores -R c in place of its centre c, so its steps turn it about the world's origin.
At map coordinates, a turn of a milliradian is then metres away from its linearisation.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from factree.autodiff.expr import Term
from factree.autodiff.scalars import stack
from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core.annotations import Parameter
from factree.core.factor import FactorKind
from factree.core.problem import Batch, Problem
from factree.core.residual import Residual
from factree.core.table import HAS_VALUE
from factree.errors import Interrupted
from factree.factors.projection import bal_projection
from factree.geometry.cameras import bal_pose
from factree.geometry.manifold import Manifold
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Vec
from factree.initialize.alignment import Alignment
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import Layout, Role
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import Floats

_FAR = 100.0  # extents of the cameras; nearer than this, the origin costs few iterations


def _translated(layout: Layout, numbers: list[Any], shift: list[Any]) -> list[Any]:
    """The components of a pose or point after a shift, as arrays or as traced terms."""
    first = 0
    if layout.is_bal:
        first = 3
        shift = [-part for part in SO3._exp(*numbers[:3])._act(*shift)]
    moved = list(numbers)
    for axis in range(layout.dimensions):
        moved[first + axis] = numbers[first + axis] + shift[axis]
    return moved


@functools.cache
def _in_local_frame(residual: Residual, layouts: tuple[Layout | None, ...]) -> Residual:
    """An absolute residual for local variables. It has the origin as one more argument."""

    def local(*arguments: Any) -> list[Term]:
        *own, origin = arguments
        for slot, layout in enumerate(layouts):
            if layout:
                value = own[slot]
                numbers = list(value.components if isinstance(value, Manifold) else value)
                own[slot] = stack(_translated(layout, numbers, list(origin)))
        return residual.called_on(own)

    local.__name__ = residual.name
    names = [*residual.names, "origin"]
    kind = FactorKind(local, [Parameter(name, (), None) for name in names], None, {})
    is_variable = tuple(slot in residual.variable_slots for slot in range(len(names)))
    return kind.residual_for(names, (*residual.spaces, Vec(3)), is_variable)


class _LocalFrame:
    def __init__(self, gauge: Gauge, origin: Floats) -> None:
        self._gauge = gauge
        self._origin = origin
        self._layouts = {
            family: layout
            for family, layout in gauge.layouts.items()
            if gauge.role(family) is Role.POSITION
        }

    def is_equivalent(self) -> bool:
        """It is not if a part of a camera's pose is held, or an absolute factor has no trace."""
        held = [
            layout.moving_components(family.held)
            for family, layout in self._layouts.items()
            if layout.is_bal and family.held is not None
        ]
        is_traced = all(batch.form.residual.has_function for batch in self._gauge.absolute)
        return is_traced and all((own == own[:, :1]).all() for own in held)

    def shifted(self, values: Floats, sign: int) -> Floats:
        moved = values.copy()
        for family, layout in self._layouts.items():
            columns = _translated(layout, list(family.rows_in(values).T), list(sign * self._origin))
            family.rows_in(moved)[:] = np.column_stack(columns)
        return moved

    def batch(self, batch: Batch) -> Batch:
        if batch not in self._gauge.absolute:
            return batch
        layouts = tuple(family and self._layouts.get(family) for family in batch.families)
        arguments = [*batch.columns.arguments, self._origin[np.newaxis]]
        return replace(
            batch,
            form=batch.form._replace(residual=_in_local_frame(batch.form.residual, layouts)),
            families=(*batch.families, None),
            columns=replace(batch.columns, arguments=arguments),
        )


def solve_near_cameras(
    problem: Problem, options: Options, solve: Callable[[Problem, Options], Solution]
) -> Solution:
    """Calls `solve`, on the problem itself unless that has BAL cameras far from the origin."""
    kinds = {batch.form.residual.kind: batch for batch in problem.batches}
    cameras = kinds[bal_projection].families[0] if bal_projection in kinds else None
    if cameras is None or not (problem.flags & HAS_VALUE).all():
        return solve(problem, options)
    with np.errstate(all="ignore"):
        may_align = options.initialize and len(kinds) > 1
        aligned = Alignment(Pieces(problem))(problem.values) if may_align else None
        start = problem.values if aligned is None else aligned
        centres = bal_pose(cameras.rows_in(start)).translation
    origin = centres.mean(axis=0)
    if not abs(origin).max() > _FAR * np.ptp(centres, axis=0).max() > 0:
        return solve(problem, options)
    frame = _LocalFrame(Gauge(problem, start), origin)
    if not frame.is_equivalent():
        return solve(problem, options)
    local_start = frame.shifted(start, -1)

    def in_world(local: Solution) -> Solution:
        # What is fixed comes back exactly, without the rounding of two shifts.
        values = np.where(local.values == local_start, start, frame.shifted(local.values, 1))
        name = local.start if aligned is None else "alignment"
        return replace(local, problem=problem, values=values, guess=problem.values, start=name)

    batches = list(map(frame.batch, problem.batches))
    try:
        return in_world(solve(replace(problem, batches=batches, values=local_start), options))
    except Interrupted as stop:
        raise Interrupted(in_world(stop.solution)) from None
