import json
import subprocess
import sys

import numpy as np
import pytest

import factree as ft
from benchmarks.common import ROOT

EXAMPLE = ROOT / "examples" / "streets.g2o"


def run(*arguments, options=()):
    command = [sys.executable, *options, "-m", "factree", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_simulate_then_solve_recovers_the_truth(tmp_path):
    noisy, true, solved = (tmp_path / name for name in ("noisy.g2o.gz", "true.g2o", "solved.g2o"))
    assert (
        run("simulate", "-o", noisy, "--truth", true, "--dimensions", 3, "--poses", 300).returncode
        == 0
    )
    done = run("solve", noisy, "-o", solved, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["converged"], report["variables"]) == (0, True, {"pose": 300})
    assert f"iteration {report['iterations']}: cost" in done.stderr
    before, truth, after = (
        g[g.keys("pose")].translation for g in map(ft.read, (noisy, true, solved))
    )
    assert np.linalg.norm(after - truth) < np.linalg.norm(before - truth)
    assert ft.solve(ft.read(solved)).initial_cost == pytest.approx(report["cost"])


def test_the_summary_reads_well():
    summary = run("solve", EXAMPLE).stdout
    assert "500 pose (SE2)" in summary
    assert f"-> {ft.solve(ft.read(EXAMPLE)).cost:.7g}" in summary


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["{dir}/absent.g2o"], 1, "absent.g2o: No such file"),
        (["{dir}"], 1, "Is a directory"),
        (["{dir}/cut.g2o"], 1, "cut.g2o:2: EDGE_SE2 needs 11"),
        ([EXAMPLE, "--max-iterations", "1"], 3, "was not written"),
        ([EXAMPLE, "--method", "magic"], 2, "dog-leg"),
        ([EXAMPLE, "-o", "{dir}/absent/out.g2o"], 1, "no such folder"),
        ([EXAMPLE, "-o", "{dir}/out.graph"], 1, "only the g2o format"),
    ],
)
def test_a_refusal_has_no_traceback_and_no_output(tmp_path, arguments, code, words):
    (tmp_path / "cut.g2o").write_text("VERTEX_SE2 0 0 0 0\nEDGE_SE2 0 1 1 0")
    done = run(
        "solve", "-o", tmp_path / "out.g2o", *(str(a).format(dir=tmp_path) for a in arguments)
    )
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)
    assert words in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["cut.g2o"]


def test_help_loads_no_compiler():
    done = run("--help", options=["-X", "importtime"])
    assert "simulate" in done.stdout
    assert "typer" in done.stderr
    assert "numba" not in done.stderr


def test_warmup_leaves_nothing_to_compile():
    assert run("warmup").returncode == 0
    assert "compiling" not in run("solve", EXAMPLE, "--method", "dog-leg").stderr
