"""The same answers with bounds checked, and on narrower instruction sets."""

import platform

import pytest

from factree.jit import host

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


def on_processor(name, features):
    if platform.machine() != "x86_64" or not host.has_feature("avx2"):
        return pytest.mark.skip(reason="needs AVX2")
    return pytest.mark.rerun(*VECTORISED, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


BUILDS = {
    "bounds": pytest.mark.rerun(
        *(f"tests/test_{name}.py" for name in CHECKED), NUMBA_BOUNDSCHECK="1"
    ),
    "avx2": on_processor("haswell", "+avx2,+fma"),
    "sse2": on_processor("x86-64", ""),
}


@pytest.mark.parametrize("build", [pytest.param(name, marks=mark) for name, mark in BUILDS.items()])
def test_other_builds(build, reruns, request):
    done = reruns[request.node].result()
    assert done.returncode == 0, f"{build}:\n{done.stdout}{done.stderr}"
    assert " passed" in done.stdout
