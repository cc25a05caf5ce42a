"""The same answers with bounds checked, and on narrower instruction sets."""

import os
import platform
import subprocess
import sys

import pytest

from benchmarks.common import ROOT
from factree.runtime import host

CHECKED = [
    "cholesky",
    "discrete_exact",
    "discrete_messages",
    "elimination",
    "files",
    "graph",
    "ordering",
    "robust",
    "schur",
    "smoother",
    "solve",
    "uncertainty",
]
VECTORISED = [
    "tests/test_cholesky.py",
    "tests/test_elimination.py",
    "tests/test_robust.py::test_many_columns_are_solved_as_one_is",
    "tests/test_tracing.py::test_numpy_code_is_traced_and_differentiated",
]


def rerun(tests, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def test_with_bounds_checked():
    rerun([f"tests/test_{name}.py" for name in CHECKED], NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not host.has_feature("avx2"), reason="needs AVX2"
)
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "")])
def test_on_other_processors(name, features):
    rerun(VECTORISED, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
