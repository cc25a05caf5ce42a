"""Containers, limits, and other libraries and settings in the same process."""

import os
import sys

import pytest

from factree.errors import InvalidValueError, LimitError
from factree.runtime import cache, host
from tests.runtime.test_runtime import python

FIRST_KERNEL = (
    "import factree as ft; g = ft.Graph(); g.set(ft.Variables('s', float)[3], 1); print(g)"
)


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "400 100"}, [4]),
        (
            "3:cpuset:/docker/1\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_the_cpu_quotas_of_containers(tmp_path, membership, files, quotas):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(host.container_quotas(tmp_path / "own", tmp_path)) == quotas


@pytest.mark.parametrize(("quota", "count"), [(0.5, 1), (3.5, 4), (64, 12)])
def test_threads_keep_to_the_quota(monkeypatch, quota, count):
    monkeypatch.delenv("FACTREE_THREADS", raising=False)
    monkeypatch.setattr(host, "cores", lambda: set(range(12)))
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert host.thread_count() == count
    assert host.thread_count(7) == 7


def test_the_installed_memory_is_known_and_limits_a_job():
    assert 1 << 28 < host.memory_bytes() < 1 << 44
    with pytest.raises(LimitError, match="needs at least 16,384"):
        host.require_memory(1 << 44, "It")


def test_compiling_after_pycolmap_was_imported_first(tmp_path):
    pytest.importorskip("pycolmap")
    done = python("-c", f"import pycolmap; {FIRST_KERNEL}", FACTREE_CACHE_DIR=str(tmp_path))
    assert "1 variables" in done.stdout
    assert "compiling" in done.stderr


def test_disabling_numba_affects_only_the_users_functions(tmp_path):
    script = f"{FIRST_KERNEL}; import numba; print(type(numba.njit(lambda: 0)))"
    done = python("-c", script, FACTREE_CACHE_DIR=str(tmp_path), NUMBA_DISABLE_JIT="1")
    assert "1 variables" in done.stdout
    assert "<class 'function'>" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no sys.abiflags")
def test_a_free_threaded_python_has_its_own_cache(tmp_path):
    script = "import numba, sys; sys.abiflags += 't'; from factree.runtime import cache as c"
    done = python("-c", f"{script}; print(c.folder())", FACTREE_CACHE_DIR=str(tmp_path))
    assert done.stdout.startswith(os.fspath(tmp_path))
    assert cache.folder().name not in done.stdout


def test_a_baseline_must_be_one_that_the_processor_has():
    offered = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3,+avx,-avx2"
    assert host.baseline("x86-64-v2", "x86_64-pc-linux-gnu", offered)[0] == "x86-64-v2"
    assert host.baseline("armv8-a", "arm64-apple-darwin", "") == ("generic", "")
    with pytest.raises(InvalidValueError, match="lacks avx2, bmi"):
        host.baseline("x86-64-v3", "x86_64-pc-linux-gnu", offered)
    with pytest.raises(InvalidValueError, match="one of native, armv8-a, not 'x86-64'"):
        host.baseline("x86-64", "aarch64-unknown-linux-gnu", "")


@pytest.mark.skipif(not host.has_feature("sse4.2"), reason="needs x86-64-v2")
def test_a_baseline_cache_serves_another_processor(tmp_path):
    settings = {"FACTREE_CACHE_DIR": str(tmp_path / "built"), "FACTREE_CPU": "x86-64-v2"}
    assert "compiling" in python("-c", FIRST_KERNEL, **settings).stderr
    settings["FACTREE_CACHE_DIR"] = str((tmp_path / "built").rename(tmp_path / "copied"))
    other = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features["avx"] = not features["avx"]
llvm.get_host_cpu_name = lambda: "nehalem"
llvm.get_host_cpu_features = lambda: features
"""
    done = python("-c", other + FIRST_KERNEL, **settings)
    assert ("1 variables" in done.stdout, done.stderr) == (True, "")
