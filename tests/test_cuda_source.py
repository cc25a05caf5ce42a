"""What can be checked without a GPU: the emitted source, built for the host, and the refusals."""

import ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from oracles import UNIT
from scenes import pinhole_scene

import factree as ft
from factree.cuda import programs
from factree.cuda.source import kernel_text
from factree.model.problem import Problem
from factree.trace.launch import Launch, Port

# Blocks of one thread, so that no warp shares a place.
HOST_PRELUDE = """
#include <math.h>
#include <string.h>
#define __global__
#define __device__
static struct { unsigned x; } blockIdx, threadIdx, blockDim = {1};
static bool __all_sync(unsigned, bool) { return false; }
static int __shfl_sync(unsigned, int value, int) { return value; }
static double __shfl_down_sync(unsigned, double value, int) { return value; }
static void atomicAdd(double* place, double value) { *place += value; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }
"""
HOST_LAUNCH = """
extern "C" void launch(const Port* ports, long long count) {
  for (blockIdx.x = 0; blockIdx.x < count + 3; ++blockIdx.x) run(ports, count);
}
"""


@pytest.fixture
def run_on_host(tmp_path):
    if (compiler := shutil.which("c++")) is None:
        pytest.skip("needs a C++ compiler named c++")

    def run(program, ports, count):
        library = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.so"
        text = HOST_PRELUDE + kernel_text(program) + HOST_LAUNCH
        command = [compiler, "-x", "c++", "-shared", "-fPIC", "-o", library, "-"]
        subprocess.run(command, input=text, text=True, check=True)
        table = []
        for array, rows in ports:
            strides = (len(array) > 1) * array.strides[0] // 8, array.strides[1] // 8
            table += [array.ctypes.data, *strides, 0 if rows is None else rows.ctypes.data]
        entries = (ctypes.c_int64 * len(table))(*table)
        ctypes.CDLL(str(library)).launch(entries, ctypes.c_int64(count))

    return run


@ft.factor
def assorted(pose: ft.SE2, v: ft.Vec2):
    x, y = pose.translation
    return [
        ft.where((x > 0) & ~(y > 1), np.exp(-abs(x)), np.tanh(v[0])),
        np.arctan2(y, v[1]) + np.sin(x) * np.cos(y) + (2 + x * x) ** 1.3,
    ]


def test_factors_give_the_numbers_of_the_cpu_kernels(run_on_host):
    rng, (graph, _, _) = np.random.default_rng(0), pinhole_scene()
    x, v = ft.Variables("x", ft.SE2), ft.Variables("v", ft.Vec2)
    graph.set(x[0:40], ft.SE2.exp(rng.normal(size=(40, 3))))
    graph.set(v[0:40], rng.normal(size=(40, 2)))
    noise = ft.Noise.covariance([[2, 0.5], [0.5, 1]])
    graph.add(assorted(x[0:40], v[rng.permutation(40)], noise=noise, loss=ft.Cauchy(1.5)))
    problem = Problem.of(graph)
    for batch in problem.batches:
        residual, inputs = batch.form.residual, batch.ports(problem.values)
        widths = residual.size * (sum(residual.dims) + 1), 1
        expected = [Port(np.empty((batch.count, width))) for width in widths]
        Launch().add(batch.kernel("jacobian"), inputs + expected, batch.count).run()
        found = [Port(np.zeros((width, batch.count)).T) for width in widths]
        program = programs.factor_program(batch.form, "jacobian", (False,) * len(residual.dims))
        run_on_host(program, inputs + found, batch.count)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.array, theirs.array, rtol=1e-9, atol=1e-9)


def test_a_product_adds_up_over_the_factors(run_on_host):
    rng, count = np.random.default_rng(0), 50
    jacobians, cameras = rng.normal(size=(count, 2, 8)), rng.normal(size=(6, 4))
    own, seen = rng.integers(0, 6, (2, count), np.int32)
    expected, found = np.zeros((2, 6, 3))
    couplings = jacobians[:, :, 4:7].transpose(0, 2, 1) @ jacobians[:, :, :4]
    np.add.at(expected, seen, np.einsum("nij,nj->ni", couplings, cameras[own]))
    ports = [Port(jacobians.reshape(count, -1)), Port(cameras, own), Port(found, seen)]
    run_on_host(programs.product_program(programs.Shape(2, (4, 3), 1), (0,), (1,)), ports, count)
    np.testing.assert_allclose(found, expected)


@pytest.fixture
def graph():
    graph, v = ft.Graph(), ft.Variables("v", ft.Vec2)
    graph.add(ft.prior(v[0], [1, 2], noise=UNIT))
    return graph


def test_no_cupy_is_an_error(graph, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ft.DeviceError, match="needs CuPy"):
        ft.solve(graph, device="cuda")


def test_no_gpu_is_an_error(graph, monkeypatch):
    def count_devices():
        raise RuntimeError("cudaErrorNoDevice")

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count_devices))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    with pytest.raises(ft.DeviceError, match=r"needs an NVIDIA GPU.*cudaErrorNoDevice"):
        ft.solve(graph, device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "cpu or cuda"),
        ({"device": "cuda", "linear_solver": "qr"}, "On a GPU, linear_solver"),
        ({"device": "cuda", "ordering": "amd"}, "takes no ordering"),
    ],
)
def test_options_that_a_gpu_lacks_are_refused(graph, options, message):
    with pytest.raises(ft.InvalidValueError, match=message):
        ft.solve(graph, **options)
