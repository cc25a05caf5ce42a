"""np.interp in compiled code, against NumPy's own."""

import numpy as np
import pytest

import factree as ft
from factree.autodiff.derivatives import gradients
from factree.autodiff.expr import Tape
from factree.autodiff.launch import Launch, Port, compile_program
from factree.autodiff.program import Program


def table(count):
    random = np.random.default_rng(count)
    knots = 1e6 + np.cumsum(random.uniform(0.1, 3, count))
    if count > 3:
        knots[2] = knots[1]  # a jump
    return knots, random.normal(size=count)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 301])
def test_values_and_slopes(count):
    knots, values = table(count)
    between = np.random.default_rng(0).uniform(knots[0] - 2, knots[-1] + 2, 100)
    points = np.concatenate([between, knots, [np.inf, -np.inf]])
    x = Tape().input(0, 0)
    y = np.interp(x, knots, values, left=7.0)
    slope = gradients([y], {x.index: {0: 1.0}})[0].get(0, 0.0)
    found = np.empty((len(points), 2))
    ports = [Port(points[:, np.newaxis]), Port(found)]
    Launch().add(compile_program(Program(1, [[y, slope]])), ports, len(points)).run()
    np.testing.assert_allclose(found[:, 0], np.interp(points, knots, values, left=7.0), atol=1e-12)
    rise = np.interp(between + 2**-20, knots, values) - np.interp(between, knots, values)
    np.testing.assert_allclose(found[:100, 1], rise * 2**20, atol=1e-7)


def test_a_factor_follows_its_table_and_can_be_saved(tmp_path):
    readings = [0.0, 10.0, 30.0]

    @ft.factor
    def thermistor(temperatures: ft.Vec2, measured: ft.Vec2):
        return np.interp(temperatures, [0, 1, 5], readings) - measured

    t = ft.Variables("t", ft.Vec2)[0]
    for top in range(30, 100, 10):  # more sets of constants than are compiled in
        readings[2] = float(top)
        graph = ft.Graph()
        graph.set(t, [0.9, 0.9])
        graph.add(thermistor(t, [5.0, 20.0], noise=ft.Noise.sigma(1.0)))
        wanted = np.interp([5, 20], readings, [0, 1, 5])
        np.testing.assert_allclose(ft.solve(graph)[t], wanted, atol=1e-6)
    ft.save(tmp_path / "graph.npz", graph)
    loaded = ft.load(tmp_path / "graph.npz", factors=[thermistor])
    np.testing.assert_allclose(ft.solve(loaded)[t], wanted, atol=1e-6)


def test_other_tables_are_refused():
    x = Tape().input(0, 0)
    for arguments, options, message in [
        (([0, 1], np.stack([x, x])), {}, "`fp` is an argument"),
        (([1, 0], [0, 1]), {}, "increasing"),
        (([0, 1], [0, np.nan]), {}, "NaN"),
        (([], []), {}, "1 to 10,000"),
        (([0, 1], [0, 1]), {"period": 2}, "period"),
    ]:
        with pytest.raises(ft.TraceError, match=message):
            np.interp(x, *arguments, **options)
