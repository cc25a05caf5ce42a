"""What can be checked without a GPU: the back end on a stand-in for one, and the refusals."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import factree as ft
from factree.autodiff.launch import Launch, Port
from factree.backends.cuda import programs
from factree.core.problem import Problem
from tests.support import host_gpu
from tests.support.gpu_graphs import mapped_loop, solve_on_both, with_dense_factors, with_grids
from tests.support.oracles import UNIT
from tests.support.scenes import displaced_survey, pinhole_scene


@pytest.fixture(scope="module")
def stand_in():
    if shutil.which("c++") is None or sys.platform != "linux":
        pytest.skip("needs Linux, and a C++ compiler named c++")
    with host_gpu.installed():
        yield


@pytest.fixture
def run_on_host(stand_in):
    def run(program, ports, count):
        from factree.backends.cuda import launch

        ports = [launch.Port(*map(host_gpu.in_place, port)) for port in ports]
        launch.Launch().add(launch.kernel_of(lambda: program), ports, count).run()

    return run


@ft.factor
def assorted(pose: ft.SE2, v: ft.Vec2):
    x, y = pose.translation
    return [
        ft.where((x > 0) & ~(y > 1), np.exp(-abs(x)), np.tanh(v[0])),
        np.arctan2(y, v[1]) + np.sin(x) * np.cos(y) + (2 + x * x) ** 1.3,
    ]


def test_factors_give_the_numbers_of_the_cpu_kernels(run_on_host):
    rng = np.random.default_rng(0)
    (graph, _, _) = pinhole_scene()
    x, v = ft.Variables("x", ft.SE2), ft.Variables("v", ft.Vec2)
    graph.set(x[0:40], ft.SE2.exp(rng.normal(size=(40, 3))))
    graph.set(v[0:40], rng.normal(size=(40, 2)))
    noise = ft.Noise.covariance([[2, 0.5], [0.5, 1]])
    graph.add(assorted(x[0:40], v[rng.permutation(40)], noise=noise, loss=ft.Cauchy(1.5)))
    problem = Problem.of(graph)
    for batch in problem.batches:
        residual = batch.form.residual
        inputs = batch.ports(problem.values)
        widths = residual.size * (sum(residual.dims) + 1), 1
        expected = [Port(np.empty((batch.count, width))) for width in widths]
        Launch().add(batch.kernel("jacobian"), inputs + expected, batch.count).run()
        found = [Port(np.zeros((width, batch.count)).T) for width in widths]
        program = programs.factor_program(batch.form, "jacobian", (False,) * len(residual.dims))
        run_on_host(program, inputs + found, batch.count)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.array, theirs.array, rtol=1e-9, atol=1e-9)


def test_a_product_adds_up_over_the_factors(run_on_host):
    rng = np.random.default_rng(0)
    count = 50
    jacobians = rng.normal(size=(count, 2, 8))
    cameras = rng.normal(size=(6, 4))
    own, seen = rng.integers(0, 6, (2, count), np.int32)
    seen[:32] = 4  # a whole warp on one row
    expected, found = np.zeros((2, 6, 3))
    couplings = jacobians[:, :, 4:7].transpose(0, 2, 1) @ jacobians[:, :, :4]
    np.add.at(expected, seen, np.einsum("nij,nj->ni", couplings, cameras[own]))
    ports = [Port(jacobians.reshape(count, -1)), Port(cameras, own), Port(found, seen)]
    run_on_host(programs.product_program(programs.Shape(2, (4, 3), 1), (0,), (1,)), ports, count)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("linear_solver", ["dense-schur", "iterative-schur"])
@pytest.mark.parametrize("make", [mapped_loop, with_dense_factors])
def test_solves_end_as_on_the_cpu(stand_in, make, linear_solver):
    on_cpu, on_gpu = solve_on_both(make(), linear_solver=linear_solver)
    assert on_gpu.iterations <= on_cpu.iterations + 10


def test_grids_and_tables_give_the_optimum_of_the_cpu(stand_in):
    solve_on_both(with_grids())


def test_untraced_factors_are_refused(stand_in, graph):
    graph.add(ft.factor(traced=False)(lambda v: v)(graph.variables["v"][0], noise=UNIT))
    with pytest.raises(ft.DeviceError, match="is not a traced function"):
        ft.solve(graph, device="cuda")


@pytest.fixture
def graph():
    graph = ft.Graph()
    v = ft.Variables("v", ft.Vec2)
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


def test_no_nvrtc_is_an_error(stand_in, graph, monkeypatch):
    def load():
        raise RuntimeError('Failure finding "libnvrtc.so.13"')

    monkeypatch.setattr(sys.modules["cupy"].cuda.nvrtc, "getVersion", load)
    with pytest.raises(ft.DeviceError, match=r'needs NVRTC.*"cuda12"'):
        ft.solve(graph, device="cuda")


def test_a_displaced_reconstruction_is_georeferenced_beside_another_piece(stand_in):
    graph = displaced_survey(5e6, 2.0, 50)
    graph.add(ft.prior(ft.Variables("other", ft.Scalar)[[0, 0]], [-1.0, 1.0], noise=UNIT))
    assert solve_on_both(graph)[1].start == "alignment"


def test_only_the_dense_solver_needs_cusolver(stand_in, monkeypatch):
    class WithoutCusolver(SimpleNamespace):
        @property
        def cusolver(self):
            raise ImportError('Failure finding "libcusolver.so.12"')

    cupy = sys.modules["cupy"]
    monkeypatch.setattr(cupy, "cuda", WithoutCusolver(**vars(cupy.cuda)))
    with pytest.raises(ft.DeviceError, match=r"needs cuSOLVER.*iterative-schur"):
        ft.solve(mapped_loop(), device="cuda")
    solve_on_both(mapped_loop(), linear_solver="iterative-schur")


@pytest.mark.parametrize(
    ("free", "unused_in_pool", "pool_limit", "chosen"),
    [
        (1 << 30, 0, 0, "dense-schur"),
        (1 << 15, 0, 0, "iterative-schur"),
        (1 << 15, 1 << 30, 0, "dense-schur"),
        (1 << 30, 0, 1 << 15, "iterative-schur"),
    ],
)
def test_auto_heeds_free_memory(stand_in, monkeypatch, free, unused_in_pool, pool_limit, chosen):
    cupy = sys.modules["cupy"]
    pool = SimpleNamespace(
        free_bytes=lambda: unused_in_pool, used_bytes=int, get_limit=lambda: pool_limit
    )
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (free, 1 << 33))
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    assert solve_on_both(mapped_loop())[1].linear_solver == chosen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "cpu or cuda"),
        ({"device": "cuda", "linear_solver": "qr"}, "On a GPU, linear_solver"),
        ({"device": "cuda", "ordering": "amd"}, "takes no ordering"),
        ({"device": "cuda", "robust": True}, "runs on the CPU"),
    ],
)
def test_options_that_a_gpu_lacks_are_refused(graph, options, message):
    with pytest.raises(ft.InvalidValueError, match=message):
        ft.solve(graph, **options)
