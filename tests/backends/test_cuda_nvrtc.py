"""NVIDIA's compiler accepts the kernels that are emitted. That needs no GPU."""

import sys

import numpy as np
import pytest

import factree as ft
from factree.autodiff.expr import MEANINGS, Tape
from factree.autodiff.program import Program
from factree.backends.cuda.source import kernel_text
from factree.core.problem import Problem
from factree.nonlinear.timing import Stopwatch
from tests.support import gpu_graphs, host_gpu
from tests.support.scenes import pinhole_scene

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the extra test-nvrtc")

GRAPHS = [
    lambda: pinhole_scene()[0],
    lambda: ft.simulate_bundle(3, 20).graph,
    lambda: gpu_graphs.ranged_loop(ft.Cauchy(2.0)),
    gpu_graphs.inertial_run,
    gpu_graphs.with_a_mixture,
    gpu_graphs.with_a_wide_factor,
    gpu_graphs.with_dense_factors,
    gpu_graphs.with_grids,
    gpu_graphs.with_switches,
]


def complaints(text):
    """NVRTC's log if it refuses the text, for the oldest GPUs that CUDA 13 supports."""
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"run.cu", 0, [], [])
    options = [b"-arch=compute_75", b"--std=c++17", b"--Ofast-compile=max"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return "" if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else f"{status}: {log.decode()}"


def test_every_operation_and_odd_constant():
    tape = Tape()
    operands = (*tape.inputs(0, 2), 2.0)
    counts = {op: getattr(meaning, "nin", 3) for op, meaning in MEANINGS.items()} | {"where": 3}
    terms = [tape.node(op, operands[:count]) for op, count in counts.items() if op != "entry"]
    terms.append(tape.node("entry", (operands[0], 2.0, -0.5)))  # whose table is constant
    text = kernel_text(Program(1, [[*terms, np.inf, -np.inf, np.nan, -0.0, 5e-324]]))
    assert complaints(text) == ""
    assert "undefined" in complaints(text.replace("tanh(", "tanh_of_no_library("))


def test_every_kernel_of_a_solve(monkeypatch):
    texts = set()
    with host_gpu.installed():
        from factree.backends.cuda.system import CudaSolver

        stand_in = sys.modules["cupy"].RawKernel
        monkeypatch.setattr(stand_in, "compile", lambda kernel: texts.add(kernel._text))
        monkeypatch.setattr(stand_in, "__call__", lambda *_: None)
        for make in GRAPHS:
            problem = Problem.of(make())
            system = CudaSolver("iterative-schur", problem, problem.values, Stopwatch("analyze"))
            system.curvature(system.gradient())  # its kernels are made on first use
    assert len(texts) > 5 * len(GRAPHS)
    assert list(filter(None, map(complaints, texts))) == []
