"""Starts real ranks with mpiexec: for the command, and for the tests in on_ranks.py.

Its name comes after test_schur.py, whose kernels every rank would otherwise compile for itself.
"""

import gzip
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

import factree as ft
from factree.runtime import cache
from tests.support.places import ENVIRONMENT, MPIEXEC, ROOT

pytestmark = pytest.mark.skipif(not MPIEXEC, reason="mpi4py and mpiexec are not installed")

SOLVE = "-m", "factree", "solve", "--mpi"


def on_ranks(count, *arguments, **environment):
    """MPICH's launcher ends the ranks itself if they hang."""
    command = list(map(str, [MPIEXEC, "-n", count, sys.executable, *arguments]))
    environment = ENVIRONMENT | {"MPIEXEC_TIMEOUT": "500"} | environment
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def errors_of(done):
    return [line for line in done.stderr.splitlines() if line.lower().startswith("error")]


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    path = tmp_path_factory.mktemp("mpi") / "problem.bal.gz"
    ft.write(path, ft.simulate_bundle(8, 500).graph)
    return path, ft.solve(ft.read(path))


def test_the_command_prints_once_and_writes_one_file(problem, tmp_path):
    """The ranks also fill the cache at once, with the traced kernels and one of Numba's."""
    (path, expected) = problem
    out = tmp_path / "out.bal.gz"
    absent = shutil.ignore_patterns("traced_*", "*._find_rows-*")
    shutil.copytree(cache.folder(), tmp_path / cache.folder().name, ignore=absent)
    done = on_ranks(2, *SOLVE, path, "-o", out, "--json", FACTREE_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    written = ft.read(out)
    assert (report["ranks"], report["variables"]) == (2, {"camera": 8, "point": 500})
    assert report["factors"] == {"bal_projection": written.factor_count}
    assert report["initial_cost"] == pytest.approx(expected.initial_cost, rel=1e-12)
    assert report["cost"] == pytest.approx(expected.cost, rel=1e-9)
    assert ft.solve(written, max_iterations=0).cost == pytest.approx(report["cost"], rel=1e-12)
    assert done.stderr.count("iteration 1:") == 1


def test_a_fault_that_one_rank_finds_ends_all_with_one_message(problem, tmp_path):
    lines = gzip.decompress(problem[0].read_bytes()).decode().splitlines()
    last = int(lines[0].split()[2])
    lines[last] = "0 499 1e200 0"
    (tmp_path / "bad.bal").write_text("\n".join(lines))
    done = on_ranks(2, *SOLVE, tmp_path / "bad.bal", "-o", tmp_path / "out.bal")
    assert (done.returncode, done.stdout) == (1, "")
    (message,) = errors_of(done)
    assert f"bad.bal:{last + 1}: bal_projection on camera[0], point[499]" in message
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad.bal"]


def test_a_killed_rank_loses_only_the_iterations_since_the_checkpoint(problem, tmp_path):
    (path, expected) = problem
    state = tmp_path / "state"
    program = f"""
import os, sys, factree as ft
from mpi4py.MPI import COMM_WORLD as comm
def die(step):
    if (comm.rank, step.number) == (1, 3):
        os.kill(os.getpid(), {int(signal.SIGKILL)})
part = ft.read(sys.argv[1], comm=comm)
ft.solve(part, comm=comm, callback=die, checkpoint=sys.argv[2], checkpoint_seconds=0)
"""
    assert on_ranks(2, "-c", program, path, state).returncode != 0
    done = on_ranks(1, *SOLVE, path, "--checkpoint", state, "--json")
    report = json.loads(done.stdout)
    assert (report["start"], report["converged"]) == ("checkpoint", True)
    assert report["cost"] == pytest.approx(expected.cost, rel=1e-9)
    assert report["iterations"] - done.stderr.count("iteration ") == 3


def test_the_example_of_the_manual_runs():
    page = (ROOT / "docs" / "how-to" / "mpi.md").read_text()
    (program,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    done = on_ranks(2, "-m", "mpi4py", "-c", program)
    freedom = 2 * 1000 * (2 * 5 - 3)
    assert done.returncode == 0, done.stderr
    assert 2 * float(done.stdout.split()[0]) == pytest.approx(freedom, rel=0.05)


def test_comm_and_checkpoint_are_checked_without_ranks(tmp_path):
    with pytest.raises(ft.InvalidValueError, match="checkpoint needs comm"):
        ft.solve(ft.Graph(), checkpoint=tmp_path / "state")
    program = "import sys; sys.modules['mpi4py'] = None; import factree.__main__"
    command = [sys.executable, "-c", program, "solve", "any.bal", "--mpi"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr.startswith("error: Solving on MPI needs mpi4py")


def test_the_library_on_four_ranks():
    options = "-xq", "--tb=short", "-p", "no:cacheprovider", "tests/support/on_ranks.py"
    done = on_ranks(4, "-m", "mpi4py", "-m", "pytest", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" passed") == 4
