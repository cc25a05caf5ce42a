import numpy as np

import factree as ft
from factree.autodiff.launch import Launch, Port
from factree.geometry.spaces import space_of
from factree.nonlinear.evaluator import step_kernel


class Wide(ft.Manifold):
    """Wider than any vector, and its last numbers after a step depend on its first."""

    size = dim = 20

    def retract(self, delta):
        first, *_ = self.components
        late = [part + step * first for part, step in zip(self.components, delta, strict=True)]
        return self.of([*delta[:10], *late[10:]])


def test_a_step_in_place_reads_a_value_before_it_overwrites_it():
    values, steps = np.random.default_rng(0).normal(size=(2, 11, 20))
    expected = np.hstack([steps[:, :10], (values + steps * values[:, :1])[:, 10:]])
    firsts = np.arange(0, steps.size, 20, dtype=np.int32)
    ports = Port(values), Port(steps.ravel(), firsts), Port(values)
    Launch().add(step_kernel(space_of(Wide), False), ports, len(values)).run()
    np.testing.assert_allclose(values, expected, rtol=1e-12)
