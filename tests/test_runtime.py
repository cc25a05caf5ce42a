"""The same answers in other threads and processes, and whatever the state of the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import factree as ft
from benchmarks.common import ROOT
from factree.jit import cache

SOLVE = "import factree as ft; print(ft.solve(ft.simulate_pose_graph(3000).graph).cost.hex())"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def bits():
    return ft.solve(ft.simulate_pose_graph(3000).graph).cost.hex()


def test_threads_that_solve_at_once(bits):
    graph = ft.simulate_pose_graph(3000).graph
    with ThreadPoolExecutor(4) as pool:
        assert {solution.cost.hex() for solution in pool.map(ft.solve, [graph] * 16)} == {bits}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_other_processes_and_their_forks(bits):
    script = f"import os\n{SOLVE}\nif os.fork(): os.wait()\nelse: {SOLVE}"
    assert python("-uc", script).stdout.split() == [bits, bits]


def test_a_damaged_cache_entry_is_compiled_again(bits, tmp_path):
    (copy := tmp_path / cache.folder().name).mkdir()
    for entry in cache.folder().iterdir():
        content = entry.read_bytes()
        damaged = entry.name.startswith("traced") or ".dot-" in entry.name
        (copy / entry.name).write_bytes(content[:-50] if damaged else content)
    done = python("-c", SOLVE, FACTREE_CACHE_DIR=str(tmp_path))
    assert done.stdout.strip() == bits
    assert "compiling" in done.stderr


def test_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    script = "import factree as ft; g = ft.Graph(); g.set(ft.Variables('s', float)[3], 1); print(g)"
    done = python("-c", script, FACTREE_CACHE_DIR=str(tmp_path / "file"))
    assert "1 variables" in done.stdout
    assert "No cache folder" in done.stderr
