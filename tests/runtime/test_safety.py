"""Too little memory or disk, a kill, and Ctrl-C. Limits are set only on our own processes."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import factree as ft
from factree.runtime import host
from tests.support.discrete_oracles import sprinkler
from tests.support.oracles import UNIT
from tests.support.places import ROOT

resource = pytest.importorskip("resource")
STREETS = ROOT / "examples" / "streets.g2o"


def tangle(count):
    """Loop closures between random poses, which no ordering can keep sparse."""
    x = ft.Variables("pose", ft.SE3)
    graph = ft.Graph()
    rng = np.random.default_rng(0)
    graph.set(x[:count], ft.SE3.identity())
    a, b = np.hstack([[range(count - 1), range(1, count)], rng.integers(count, size=(2, count))])
    graph.add(ft.between(x[a], x[b], ft.SE3.exp([0.01] * 6), noise=UNIT))
    return graph


def command(*arguments, before="pass", **options):
    script = f"import resource, signal; {before}; from factree.cli.main import main; main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], **options)


def test_a_graph_too_large_for_a_memory_cap_is_refused_with_its_size(tmp_path):
    ft.write(tmp_path / "a.g2o", tangle(30_000))
    cap = "resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))"
    process = command("solve", tmp_path / "a.g2o", before=cap)
    assert "GiB of memory, and there is only 2.00 GiB" in process.communicate()[1]
    assert process.returncode == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts all memory as data")
def test_a_job_that_nearly_fits_is_refused_and_its_memory_is_free_again():
    script = """
import re, resource, numpy, factree as ft
from tests.runtime.test_safety import tangle
small, large, ballast = tangle(50), tangle(3000), numpy.empty(1 << 28)
ft.solve(small)
held = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (held + (40 << 20),) * 2)
try:
    ft.solve(large)
except ft.LimitError as error:
    print(error, error.__context__, ft.solve(small).converged)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert said.startswith("Solving this graph needs more memory than there is (Unable to alloc")
    assert said.endswith("None True\n")


def test_each_large_job_says_what_it_needs(tmp_path, monkeypatch):
    graph = ft.simulate_pose_graph(2000).graph
    solution = ft.solve(graph)
    (tmp_path / "a.g2o").write_text("VERTEX_XY 0 0 0\n" * 300_000)
    (tmp_path / "a.bal").write_text("1 1 1\n" * 400_000)
    (tmp_path / "a.uai").write_text("1 " * 2_000_000)
    (tmp_path / "a.ft").write_bytes(bytes(10**7))
    monkeypatch.setattr(host, "memory_bytes", lambda: 1 << 24)
    for job in (
        lambda: ft.read(tmp_path / "a.g2o"),
        lambda: ft.read(tmp_path / "a.bal"),
        lambda: ft.discrete.read(tmp_path / "a.uai"),
        lambda: ft.load(tmp_path / "a.ft"),
        lambda: ft.solve(tangle(2000)),
        lambda: ft.solve(tangle(2000), robust="gnc-tls"),
        lambda: solution.joint_covariance(graph.keys("pose")),
        lambda: ft.simulate_pose_graph(10**6),
    ):
        with pytest.raises(ft.LimitError, match=r"needs at least [\d.]+ GiB"):
            job()


def test_the_limits_of_a_container_and_of_those_around_it(tmp_path):
    (tmp_path / "own").write_text("5:cpu:/c\n4:memory:/old\n0::/job/step\n")
    for name, text in {
        "memory/old/memory.limit_in_bytes": "3000",
        "job/step/memory.max": "max",
        "job/memory.max": "2000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(host.container_limits(tmp_path / "own", tmp_path)) == [3000, 2000]
    assert list(host.container_limits(tmp_path / "absent", tmp_path)) == []


@contextlib.contextmanager
def room_on_disk(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


WRITERS = {
    **dict.fromkeys(
        ["a.g2o", "a.g2o.gz", "a.g2o.xz", "a.tum", "a.kitti"],
        lambda path, seed: ft.write(path, ft.simulate_pose_graph(50, seed=seed).graph),
    ),
    **dict.fromkeys(
        ["a.bal", "a.out", "model"],
        lambda path, seed: ft.write(path, ft.simulate_bundle(3, 30, seed=seed).graph),
    ),
    "a.ft": lambda path, seed: ft.save(path, ft.simulate_pose_graph(50, seed=seed).graph),
    **dict.fromkeys(["a.bif", "a.uai"], lambda path, _: ft.discrete.write(path, sprinkler())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_old_file_whole(name, tmp_path):
    WRITERS[name](tmp_path / name, 0)
    before = contents(tmp_path)
    largest = max(map(len, before.values()))
    for size in (0, largest // 2, largest * 9 // 10):
        with room_on_disk(size), pytest.raises(OSError, match=name) as caught:
            WRITERS[name](tmp_path / name, 1)
        assert caught.value.errno == errno.EFBIG
        assert contents(tmp_path) == before


def test_a_kill_while_writing_leaves_the_old_file_whole(tmp_path):
    (output := tmp_path / "out.g2o").write_text("old")
    dies_at_the_limit = (
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        f"import factree; factree.read({str(STREETS)!r}); "  # so that only the output is written
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    )
    process = command("convert", STREETS, output, before=dies_at_the_limit)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert output.read_text() == "old"
    assert [path.stat().st_size for path in tmp_path.glob(".factree-*")] == [9000]


def test_ctrl_c_ends_a_command_that_is_deep_in_compiled_code():
    # Like a kernel, this hash runs without the GIL, for minutes, and sees no signal.
    stuck = (
        "import factree, hashlib; factree.read = lambda *_, **__: print(flush=True) or "
        "hashlib.pbkdf2_hmac('sha256', b'', b'', 10**9)"
    )
    with command("solve", STREETS, before=stuck) as process:
        try:
            process.stdout.readline()
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def test_ctrl_c_stops_inference_within_one_clique():
    graph = ft.discrete.FactorGraph()
    graph.add_variables("spin", 29)
    graph.add_factors(list(np.triu_indices(29, 1)), [[1.1, 1], [1, 1.2]])
    sprinkler().infer()
    timer = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    began = time.process_time()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        graph.infer(memory_limit=2**40)
    assert time.process_time() - began < 10  # of the minutes that the whole clique takes


def test_a_name_that_the_terminal_cannot_show(tmp_path):
    (path := tmp_path / "地図.g2o").write_bytes(STREETS.read_bytes())
    process = command("solve", path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\u5730" in process.communicate()[0]
    assert process.returncode == 0
