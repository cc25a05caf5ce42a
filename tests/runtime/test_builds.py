"""The same answers with bounds checked, and on narrower instruction sets."""

import os
import platform
import subprocess
import sys

import pytest

from factree.runtime import host
from tests.support.places import ROOT

CHECKED = [
    "linear/test_cholesky.py",
    "discrete/test_exact.py",
    "discrete/test_messages.py",
    "gaussian/test_elimination.py",
    "io/test_files.py",
    "core/test_graph.py",
    "symbolic/test_ordering.py",
    "robust/test_robust.py",
    "nonlinear/test_schur.py",
    "incremental/test_smoother.py",
    "batch/test_solve.py",
    "marginals/test_uncertainty.py",
]
VECTORISED = [
    "tests/linear/test_cholesky.py",
    "tests/gaussian/test_elimination.py",
    "tests/robust/test_robust.py::test_many_columns_are_solved_as_one_is",
    "tests/autodiff/test_tracing.py::test_numpy_code_is_traced_and_differentiated",
]


def rerun(tests, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def test_with_bounds_checked():
    rerun([f"tests/{name}" for name in CHECKED], NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not host.has_feature("avx2"), reason="needs AVX2"
)
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "")])
def test_on_other_processors(name, features):
    rerun(VECTORISED, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
