"""After `ft.precompile`, updates neither load code nor import modules."""

import sys

import numpy as np
import pytest

import factree as ft
from factree.incremental import rescue
from factree.runtime import machine_code
from tests.differential.live_runs import Run
from tests.differential.live_scenarios import SCENARIOS, World
from tests.runtime.test_runtime import python


def example_of(kind):
    """The factors of a short run, at the truth."""
    graph = ft.Graph()
    for seed in range(3):  # some runs have no fixes
        for step in SCENARIOS[kind](World(np.random.default_rng(seed), length=6)):
            for new in step.new:
                graph.set(new.key, new.truth)
            for measurement in step.measurements:
                graph.add(measurement.draw())
    return graph


def loaded():
    return {*machine_code._addresses, *sys.modules}


def print_what_updates_load(kind):
    ft.precompile(example_of(kind))
    late = set()
    for seed in range(8):
        world = World(np.random.default_rng(seed), length=25)
        lag = 4 if seed % 2 else None
        run = Run(world, ft.Smoother(lag_steps=lag, method="dog-leg", robust=seed > 5))
        for k, step in enumerate(SCENARIOS[kind](world)):
            run.advance(step)
            if k % 5 == 4:
                run.edit(["set", "fix", "marginalize", "remove", "replace"][k // 5], k)
            before = loaded()
            run.smoother.update()
            if k == 22:  # few runs need it
                rescue.better_values(run.smoother.engine.store)
            late |= loaded() - before
    print(*sorted(late))


@pytest.mark.parametrize(
    "kind",
    [
        "ranges",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("landmarks", "monocular", "IMU and fixes")
        ),
    ],
)
def test_no_update_loads_anything(kind):
    script = f"from {__name__} import print_what_updates_load as run; run({kind!r})"
    assert python("-c", script).stdout.split() == []


def print_what_reviews_load():
    """Landmarks outnumber poses, their factors have a loss, and fixes move the map."""
    x = ft.Variables("x", ft.SE2)
    tree = ft.Variables("tree", ft.Vec2)
    noise = ft.Noise.sigma(0.1)
    trees = np.random.default_rng(0).uniform([0, 2], [8, 6], (40, 2))

    def add_step(target, k):
        seen = trees - [k, 0]
        measured = np.arctan2(seen[:, 1], seen[:, 0]), np.hypot(*seen.T) + 5 * (np.arange(40) == k)
        target.add(ft.between(x[k - 1], x[k], [1.0, 0.0, 0.0], noise=noise))
        target.add(ft.bearing_range(x[k], tree[0:40], *measured, noise=noise, loss=ft.Huber(1.3)))
        target.add(ft.position(x[k], [k, 3.0 * (k == 4)], noise=noise))

    example = ft.Graph()
    add_step(example, 1)
    ft.precompile(example)
    smoother = ft.Smoother(robust=True)
    smoother.set(x[0], ft.SE2.identity())
    smoother.fix(x[0])
    smoother.set(tree[0:40], trees)
    late = set()
    for k in range(1, 8):
        smoother.set(x[k], [k, 0.0, 0.0])
        add_step(smoother, k)
        before = loaded()
        smoother.update()
        smoother.update()  # with no changes, it reviews
        late |= loaded() - before
    assert smoother.rejected
    print(*sorted(late))


@pytest.mark.slow
def test_no_review_of_many_landmarks_loads_anything():
    script = f"from {__name__} import print_what_reviews_load as run; run()"
    assert python("-c", script).stdout.split() == []


def test_the_example_stays_as_it_is_and_need_not_be_solvable():
    x = ft.Variables("x", ft.SE2)
    example = ft.Graph()
    example.add(ft.between(x[0], x[1], [1.0, 0.0, 0.0], noise=ft.Noise.sigma(1.0)))
    ft.precompile(example)
    assert not example.is_fixed(x[0:2]).any()
    with pytest.raises(ft.MissingValueError):
        example[x[1]]


class Angle(ft.Manifold):
    size = dim = 1

    def retract(self, delta):
        return self.of([self.components[0] + delta[0]])


@pytest.mark.slow
def test_every_type_of_variable_and_form_of_factor_is_taken():
    noise = ft.Noise.sigma(1.0)
    example = ft.Graph()
    values = {ft.Mat(2, 2): np.eye(2), float: 1.0, ft.Unit3: ft.Unit3([0.0, 0.0, 1.0])}
    for kind, value in (values | {ft.SO2: ft.SO2.identity(), ft.Sim3: ft.Sim3.identity()}).items():
        key = ft.Variables(str(kind), kind)[0]
        example.set(key, value)
        example.add(ft.prior(key, value, noise=noise, loss=ft.Huber(1.0)))
    angle = ft.Variables("angle", Angle)[0]
    example.set(angle, Angle([0.5]))
    example.add(ft.factor(lambda value: value.components[0])(angle, noise=noise))
    x = ft.Variables("x", ft.SE2)
    steps = [ft.between(x[0], x[1], [length, 0.0, 0.0], noise=noise) for length in (1.0, 2.0)]
    example.add(ft.max_mixture(*steps, weights=[0.5, 0.5]))
    example.set(x[0:2], ft.SE2.identity())
    example.fix(x[0], [0])
    ft.precompile(example)
    assert example.factor_count == 7


def test_what_no_smoother_takes_is_refused():
    s = ft.Variables("s", float)
    limited = ft.Graph()
    limited.add(ft.prior(s[0], 0.0, constraint="<="))
    with pytest.raises(ft.InvalidValueError, match="no inequality constraints"):
        ft.precompile(limited)
    with pytest.raises(ft.VariableTypeError, match=r"ft\.Graph"):
        ft.precompile([])
