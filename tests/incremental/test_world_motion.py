"""The smoother's traced action of a similarity agrees with the batch solver's closed forms."""

import numpy as np
import pytest

import factree as ft
from factree.core.charts import world_to_body
from factree.geometry.spaces import space_of
from factree.incremental.world_motion import POINT, generator_steps
from factree.initialize.similarity import Role, layout_of

POSITIONS = ft.Vec2, ft.Vec3, ft.SE2, ft.SE3, ft.Sim3
ATTITUDES = ft.SO2, ft.SO3, ft.Unit3


@pytest.mark.parametrize("kind", POSITIONS + ATTITUDES)
def test_the_generators_are_those_of_the_batch_solver(kind):
    space = space_of(kind)
    values = np.random.default_rng(0).normal(size=(5, space.dim))
    if space.manifold:
        start = ft.Unit3([0.0, 0.0, 1.0]) if kind is ft.Unit3 else kind.identity()
        values = np.ascontiguousarray(start.retract(values).params)
    role = Role.POSITION if kind in POSITIONS else Role.DIRECTION
    in_world = layout_of(space).generators(values, role, np.zeros(3))
    in_body = world_to_body(space, values) @ in_world
    assert generator_steps(space, POINT, False, values) == pytest.approx(in_body, abs=1e-12)
    if space.has_world_axes:
        assert generator_steps(space, POINT, True, values) == pytest.approx(in_world, abs=1e-12)
