"""The same answers with bounds checked, and on narrower instruction sets."""

import os
import platform
import subprocess
import sys

import pytest

from factree.runtime import host
from tests.runtime.test_runtime import python
from tests.support.places import ROOT

pytestmark = pytest.mark.slow

CHECKED = [
    "linear/test_cholesky.py",
    "linear/test_vectors.py",
    "discrete/test_exact.py",
    "discrete/test_messages.py",
    "gaussian/test_elimination.py",
    "io/test_files.py",
    "core/test_graph.py",
    "symbolic/test_ordering.py",
    "robust/test_robust.py",
    "nonlinear/test_schur.py",
    "incremental/test_smoother.py",
    "incremental/test_replay.py",
    "batch/test_solve.py",
    "marginals/test_uncertainty.py",
]
VECTORISED = [
    "tests/linear/test_cholesky.py",
    "tests/gaussian/test_elimination.py",
    "tests/robust/test_robust.py::test_many_columns_are_solved_as_one_is",
    "tests/autodiff/test_tracing.py::test_numpy_code_is_traced_and_differentiated",
]
WITH_THREADS = ["-p", "tests.support.checked_threads", "--capture=sys"]
CHOICES = """
import factree as ft
from factree.linear.schur.tracks import MOST_POINT_SIZE
from tests.linear.test_cholesky import RandomSystem

print(RandomSystem(0, 300, 4).cholesky.symbolic.layout.plan.fronts["work"].tolist())
for cameras in range(60, 200, 10):
    print(ft.solve(ft.simulate_bundle(cameras, 1500).graph, max_iterations=0).linear_solver)
print(MOST_POINT_SIZE)
"""
OVERRUN_ON_A_WORKER = """
import time
import numba, numpy as np
from factree.runtime import thread_pool

read_past_the_end = numba.njit(lambda values: values[len(values)])

def test_overrun():
    def job(worker):
        time.sleep(60) if worker.is_caller else read_past_the_end(np.zeros(3))
    thread_pool.run(job, threads=2)
"""


def run_pytest(arguments, **environment):
    options = "-qx", "--slow", "-p", "no:cacheprovider", "-c", "pyproject.toml"
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def rerun(arguments, **environment):
    done = run_pytest(arguments, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def test_with_bounds_checked():
    tests = [f"tests/{name}" for name in CHECKED]
    rerun([*WITH_THREADS, *tests], NUMBA_BOUNDSCHECK="1", FACTREE_THREADS="2")


def test_the_bounds_check_notices_an_overrun_on_a_worker_thread(tmp_path):
    (test := tmp_path / "test_overrun.py").write_text(OVERRUN_ON_A_WORKER)
    done = run_pytest([*WITH_THREADS, "-p", "tests.conftest", test], NUMBA_BOUNDSCHECK="1")
    assert done.returncode == 1
    assert "IndexError" in done.stderr


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not host.has_feature("avx2"), reason="needs AVX2"
)
@pytest.mark.parametrize("baseline", ["x86-64-v3", "x86-64"])
def test_on_other_processors(baseline):
    rerun(VECTORISED, FACTREE_CPU=baseline)


@pytest.mark.skipif(host.LANES == host.LEAST_LANES, reason="needs AVX-512")
def test_the_vector_width_changes_no_clique_and_no_choice_of_solver():
    wide = python("-c", CHOICES).stdout
    assert {"dense-schur", "iterative-schur"} <= set(wide.split())
    assert python("-c", CHOICES, FACTREE_CPU="x86-64-v3").stdout == wide
