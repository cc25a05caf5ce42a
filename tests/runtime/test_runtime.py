"""The same answers in other threads and processes, and whatever the state of the cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import factree as ft
from factree.runtime import cache
from tests.support.discrete_oracles import sprinkler
from tests.support.places import ROOT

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


def test_threads_that_do_different_jobs_from_the_first_import():
    script = """
from concurrent.futures import ThreadPoolExecutor
import factree as ft

def own():
    shifted = ft.factor(lambda value: value * value - 2.0)
    graph, x = ft.Graph(), ft.Variables("x", float)
    graph.set(x[0], 1.0)
    graph.add(shifted(x[0], noise=ft.Noise.sigma(1.0)))
    return ft.solve(graph)[x[0]]

def covariance():
    graph = ft.read("examples/streets.g2o")
    return ft.solve(graph).covariance(graph.keys("pose")).sum()

jobs = [own, covariance, lambda: ft.solve(ft.simulate_bundle(8, 2000).graph).cost] * 3
with ThreadPoolExecutor(len(jobs)) as pool:
    together = list(pool.map(lambda job: job(), jobs))
print(together == [job() for job in jobs])
"""
    assert python("-c", script).stdout.split() == ["True"]


def test_graphs_models_and_solutions_travel_to_spawned_processes(bits):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(ft.solve, ft.simulate_pose_graph(3000).graph).result().cost.hex() == bits
        assert pool.submit(sprinkler().infer).result().log_evidence == pytest.approx(0)


def test_processes_that_fill_one_cache_at_once(bits, tmp_path):
    """Only part of it is empty, since all of it would take each of them many seconds."""
    absent = shutil.ignore_patterns("traced*", "*.table.*")
    shutil.copytree(cache.folder(), tmp_path / cache.folder().name, ignore=absent)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(python, "-c", SOLVE, FACTREE_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [run.result().stdout.strip() for run in runs] == [bits] * 3


def test_a_read_only_cache_is_still_used(bits):
    done = python("-c", f"import os; os.access = lambda *_, **__: False\n{SOLVE}")
    assert (done.stdout.strip(), done.stderr) == (bits, "")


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
