"""A smoother that takes whole graphs, derives its own guesses, and reports its residuals."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import factree as ft
from tests.cli.test_command import EXAMPLE, run
from tests.support.driving import ODOMETRY, STEP, close, drive, x


@pytest.mark.parametrize("lag", [None, 3])
def test_poses_take_their_values_from_odometry(lag):
    smoother = drive(ft.Smoother(lag_steps=lag), 0, 1)
    for k in range(1, 20, 2):
        smoother.set(x[k : k + 2])
        smoother.add(ft.between(x[k + 1], x[k], STEP.inverse(), noise=ODOMETRY))
        smoother.add(ft.between(x[k - 1], x[k], STEP, noise=ODOMETRY))
        assert smoother.update().iterations == 1
    close(smoother[x[20]].local(ft.SE2.exp(20 * STEP.log())), 0)


def test_a_variable_that_no_factor_reaches_fails_the_update():
    smoother = drive(ft.Smoother(), 0, 3)
    smoother.set(x[9])
    with pytest.raises(ft.MissingValueError, match=r"x\[9\]"):
        smoother.update()
    assert x[9] not in smoother


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize("forward", [0, 1.5])
def test_monocular_points_are_triangulated_as_views_arrive(forward, unit):
    pose = ft.Variables("pose", ft.SE3)
    point = ft.Variables("point", ft.Vec3)[0:8]
    camera = ft.PinholeCamera([500, 500, 320, 240])
    places = np.random.default_rng(0).uniform([-4, -3, 5], [4, 3, 30], (8, 3)) * unit
    smoother = ft.Smoother()
    smoother.set(point)
    for k in range(3):
        truth = ft.SE3.exp([0.5 * k * unit, 0, forward * k * unit, 0, 0.02 * k, 0])
        smoother.set(pose[k], truth)
        smoother.fix(pose[k])
        pixels = camera.project(truth.inverse() @ places)
        smoother.add(ft.projection(pose[k], camera, point, pixels, noise=ft.Noise.sigma(0.5)))
        smoother.update()
        smoother = pickle.loads(pickle.dumps(smoother))
        assert smoother.is_determined(point).tolist() == [k > 0] * 8
    close(smoother[point] / unit, places / unit, 0.05)


def test_a_stored_map_goes_on_as_its_batch_solve():
    graph = ft.read(EXAMPLE)
    solution = ft.solve(graph)
    poses = graph.keys("pose")
    graph.set(poses, solution[poses])
    smoother = ft.Smoother()
    handles = smoother.add(graph)
    smoother.update()
    close(smoother.covariance(poses[-1]), solution.covariance(poses[-1]), 1e-5)
    for live, stored in zip(handles, graph.factors, strict=True):
        close(smoother.costs(live[::-1]), solution.costs(stored[::-1]), 1e-2)
        close(smoother.residuals(live[0]), solution.residuals(stored[0]), 1e-3)


def test_a_graph_that_is_refused_leaves_nothing_waiting():
    smoother = ft.Smoother(lag_seconds=1.0)
    graph = drive(ft.Smoother(), 0, 3).graph()
    with pytest.raises(ft.InvalidValueError, match="time="):
        smoother.add(graph)
    assert x[0] not in smoother
    smoother.add(graph, permanent=True)
    smoother.update()
    assert smoother.keys(x) == x[0:3]


def test_the_command_writes_the_last_estimates(tmp_path):
    assert run("replay", EXAMPLE, "-o", tmp_path / "live.g2o").returncode == 0
    written = ft.solve(ft.read(tmp_path / "live.g2o"))
    assert written.initial_cost == pytest.approx(ft.solve(ft.read(EXAMPLE)).cost, rel=1e-3)


def test_what_a_graph_has_fixed_takes_its_value():
    smoother = drive(ft.Smoother(), 0, 2)
    graph = ft.Graph()
    graph.set(x[0:2], [[9, 9, 0], [1.1, 0.1, 0.2]])
    graph.fix(x[1])
    smoother.add(graph)
    smoother.update()
    close(smoother[x[1]].params, [1.1, 0.1, 0.2])
    close(smoother[x[0]].params, 0, 0.2)


@ft.factor
def height(place: ft.Vec2, field: ft.Grid):
    return field(place)


def test_a_grid_is_freed_once_its_factors_have_left():
    place = ft.Variables("place", ft.Vec2)
    smoother = ft.Smoother(lag_steps=2)
    grids = []
    for k in range(12):
        grid = ft.Grid(np.add.outer(np.arange(20.0) - k, np.zeros(4)), order=1)
        grids.append(weakref.ref(grid))
        smoother.set(place[k], [1, 1])
        smoother.add(ft.prior(place[k], [1, 1], noise=ft.Noise.sigma(1e3)))
        smoother.add(height(place[k], grid, noise=ft.Noise.sigma(0.1)))
        smoother.update()
        close(smoother[place[k]], [k, 1], 1e-4)
    gc.collect()
    assert [grid() for grid in grids[:8]] == [None] * 8
