"""Solves on a GPU, against the same solves on the CPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import factree as ft
from factree.backends.cuda.device import LINEAR_SOLVERS
from factree.backends.cuda.resources import require_gpu
from tests.support.gpu_graphs import (
    V,
    X,
    inertial_run,
    ranged_loop,
    solve_on_both,
    with_a_mixture,
    with_a_variable_twice,
    with_a_wide_factor,
    with_dense_factors,
    with_switches,
)
from tests.support.oracles import UNIT
from tests.support.places import DATA
from tests.support.scenes import CAMERA, POINT, POSE, pinhole_scene

try:
    require_gpu()
except ft.DeviceError as error:
    pytest.skip(str(error), allow_module_level=True)


@ft.factor
def root(v: ft.Vec2, wanted: ft.Vec2):
    return np.sqrt(v) - wanted


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
@pytest.mark.parametrize("method", ["levenberg-marquardt", "gauss-newton", "dog-leg"])
def test_a_bundle_with_shared_intrinsics_and_fixed_parts(method, linear_solver):
    graph, _, points = pinhole_scene()
    graph.fix(POSE[0])
    graph.fix(POINT[3])
    graph.fix(CAMERA[0], components=[2, 3, 6, 7])
    graph.fix(POINT[5], components=[1])
    graph.set(POINT[1000], [1, 2, 3])
    graph.add(ft.prior(POINT[7:9], points[7:9], noise=UNIT))
    on_cpu, on_gpu = solve_on_both(graph, method=method, linear_solver=linear_solver)
    np.testing.assert_allclose(on_gpu[POINT[0:60]], on_cpu[POINT[0:60]], atol=1e-3)
    np.testing.assert_array_equal(on_gpu[POINT[[3, 1000]]], on_cpu[POINT[[3, 1000]]])
    assert on_gpu[POINT[5]][1] == on_cpu[POINT[5]][1]


@pytest.mark.parametrize("linear_solver", ["dense-schur", "conjugate-gradients"])
@pytest.mark.parametrize("loss", [None, ft.Huber(1.3), ft.Cauchy(2.0)], ids=repr)
def test_a_users_factor_with_a_loss(loss, linear_solver):
    graph = ranged_loop(loss)
    graph.fix(X[4], components=[0])
    on_cpu, on_gpu = solve_on_both(graph, linear_solver=linear_solver)
    np.testing.assert_allclose(on_gpu.covariance(X[9]), on_cpu.covariance(X[9]), atol=1e-5)


def test_dog_leg_bends_its_steps_as_on_the_cpu():
    graph, _, _ = pinhole_scene(perturbation=0.05)

    @ft.factor
    def valley(v: ft.Vec2):
        return [10 * (v[1] - v[0] ** 2), np.arctan(v[0] - 1)]

    graph.set(V[0], [-4, 1])
    graph.add(valley(V[0], noise=ft.Noise.sigma(0.01)))
    _, on_gpu = solve_on_both(graph, rel=1e-4, method="dog-leg")
    assert not all(iteration.accepted for iteration in on_gpu.history)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_graphs_with_nothing_to_keep_or_to_move(linear_solver):
    graph = ft.Graph()
    solve_on_both(graph, linear_solver=linear_solver)
    graph.set(V[0:3], np.ones((3, 2)))
    graph.add(root(V[0:3], [2, 3], noise=UNIT))
    solve_on_both(graph, linear_solver=linear_solver)
    graph.fix(V[0:3])
    solve_on_both(graph, linear_solver=linear_solver)


@pytest.mark.parametrize("linear_solver", ["dense-schur", "iterative-schur"])
def test_a_simulated_bundle(linear_solver):
    solve_on_both(ft.simulate_bundle(20, 3000).graph, linear_solver=linear_solver)


@pytest.mark.parametrize(
    "name",
    [
        "bal/ladybug-49-7776-pre.txt.bz2",
        "bal/trafalgar-21-11315-pre.txt.gz",
        "colmap/test_colmap_binary",
        "pose2/FR079.g2o",
        "pose2/M3500a.g2o.gz",
        "pose2/M3500c.g2o.gz",
        "pose2/MIT.g2o",
        "pose2/city10000.g2o.gz",
        "outliers/manhattanOlson3500_maxmix_1000_random.g2o.gz",
        "pose2/intel_carlone.g2o",
        "pose3/parking-garage.g2o.gz",
        "pose3/sphere_bignoise_vertex3.g2o.gz",
        "pose3/smallGrid3D.g2o",
    ],
)
def test_real_files(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs {DATA}; set FACTREE_DATA")
    solve_on_both(ft.read(DATA / name), rel=1e-4)


@pytest.mark.parametrize("make", [inertial_run, with_a_mixture, with_switches])
def test_sensors_and_doubtful_factors(make):
    solve_on_both(make())


def test_a_residual_that_is_nan_at_the_start_is_named():
    graph = ft.Graph()
    graph.set(V[0:2], [[1, 1], [-1, 1]])
    graph.add(root(V[0:2], [2, 3], noise=UNIT))
    with pytest.raises(ft.NumericalError, match="root factor 1"):
        ft.solve(graph, device="cuda")


def test_a_variable_that_is_too_large_is_refused():
    graph = ft.Graph()
    wide = ft.Variables("wide", ft.Vec(30))
    graph.set(wide[0], np.zeros(30))
    graph.add(ft.prior(wide[0], np.ones(30), noise=UNIT))
    with pytest.raises(ft.DeviceError, match="over 24 components"):
        ft.solve(graph, device="cuda")


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
@pytest.mark.parametrize("make", [with_dense_factors, with_a_wide_factor, with_a_variable_twice])
def test_factors_of_unusual_forms(make, linear_solver):
    on_cpu, on_gpu = solve_on_both(make(), linear_solver=linear_solver)
    assert on_gpu.iterations <= 2 * on_cpu.iterations + 10


def test_too_little_memory_is_an_error():
    import cupy

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=1 << 20)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(ft.LimitError, match="GPU"):
        ft.solve(ft.simulate_bundle(20, 3000).graph, device="cuda")


def test_auto_keeps_within_the_memory_that_is_free():
    import cupy

    graph = ft.simulate_bundle(100, 3000).graph
    pool = cupy.get_default_memory_pool()
    assert ft.solve(graph, device="cuda").linear_solver == "dense-schur"
    pool.free_all_blocks()
    pool.set_limit(size=pool.used_bytes() + (1 << 26))
    try:
        assert ft.solve(graph, device="cuda").linear_solver == "iterative-schur"
    finally:
        pool.set_limit(size=0)


def test_the_command(tmp_path):
    ft.write(path := tmp_path / "scene.bal", graph := ft.simulate_bundle(8, 300).graph)
    command = [sys.executable, "-m", "factree", "solve", path, "--device", "cuda", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["cost"] == pytest.approx(ft.solve(graph).cost, rel=1e-5)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=hidden)
    assert done.returncode == 1
    assert "needs an NVIDIA GPU" in done.stderr
