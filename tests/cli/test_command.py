import csv
import json
import subprocess
import sys

import numpy as np
import pytest

import factree as ft
from tests.support.places import ROOT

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
        (["{dir}"], 1, "a COLMAP model needs"),
        (["{dir}/cut.g2o"], 1, "cut.g2o:2: EDGE_SE2 needs 11"),
        ([EXAMPLE, "--max-iterations", "1"], 3, "was not written"),
        ([EXAMPLE, "--method", "magic"], 2, "dog-leg"),
        ([EXAMPLE, "-o", "{dir}/absent/out.g2o"], 1, "no such folder"),
        ([EXAMPLE, "-o", "{dir}/out.graph"], 1, "only g2o, BAL"),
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
    assert "click" in done.stderr
    assert "numba" not in done.stderr


def test_warmup_leaves_nothing_to_compile():
    assert run("warmup").returncode == 0
    assert "compiling" not in run("solve", EXAMPLE, "--method", "dog-leg").stderr


def test_solve_writes_covariances(tmp_path):
    source = tmp_path / "in.g2o"
    source.write_text("EDGE_SE2 0 1 1 0 1 4 0 0 16 0 100\nEDGE_SE2_XY 0 7 1 1 4 0 25\n")
    done = run(
        "solve",
        source,
        "--covariances",
        tmp_path / "c.csv",
        "--linear-solver",
        "qr",
        "--ordering",
        "colamd",
    )
    assert done.returncode == 0
    fixed, pose, point = csv.DictReader((tmp_path / "c.csv").read_text().splitlines())
    assert float(fixed["c_0_0"]) == 0
    assert [float(pose[f"c_{k}_{k}"]) for k in range(3)] == pytest.approx([1 / 4, 1 / 16, 1 / 100])
    assert (point["family"], point["id"], point["c_2_2"]) == ("point", "7", "")
    assert float(point["c_1_1"]) == pytest.approx(1 / 25)


def test_covariances_that_do_not_exist_leave_no_output(tmp_path):
    source = tmp_path / "in.g2o"
    source.write_text("EDGE_SE2 0 1 1 0 1 4 0 0 16 0 0\n")
    done = run("solve", source, "-o", tmp_path / "out.g2o", "--covariances", tmp_path / "c.csv")
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [source])
    assert "pose[1] can move alone" in done.stderr


def test_inspect_finds_the_false_edge_and_the_loose_part(tmp_path):
    lines = EXAMPLE.read_text().splitlines()
    lines += (
        "EDGE_SE2 10 12 2 3 0 400 0 0 400 0 400",
        "EDGE_SE2 900 901 1 0 0",
        "EDGE_PRIOR_SE2_XY 900 0 0",
    )
    (tmp_path / "in.g2o").write_text("\n".join(lines))
    report = json.loads(run("inspect", tmp_path / "in.g2o", "--json").stdout)
    assert [(part["size"], part["fixed"], part["priors"]) for part in report["components"]] == [
        (500, "pose[0]", ""),
        (2, "", "pose[900]"),
    ]
    assert (
        f"in.g2o:{len(lines) - 2}: EDGE_SE2 on pose[10], pose[12]"
        in report["worst_factors"][0]["factor"]
    )
    assert 0 < report["certificate"]["lower_bound"] <= report["certificate"]["objective"]
    assert report["chi_square"]["verdict"] == "too large"
    assert report["chi_square"]["degrees_of_freedom"] == 3 * (642 - 499)
    assert report["orderings"]["amd"]["entries"] < report["orderings"]["natural"]["entries"]
    assert (
        "pose[900..901] can move together (1 rotation)"
        in run("inspect", tmp_path / "in.g2o").stdout
    )


def test_replay_reports_latency_and_the_batch_cost():
    report = json.loads(run("replay", EXAMPLE, "--json").stdout)
    assert report["cost"] == pytest.approx(ft.solve(ft.read(EXAMPLE)).cost, rel=0.01)
    assert (report["steps"], report["skipped"]) == (500, 0)
    assert 0 < report["latency"]["p50"] <= report["latency"]["p99"]
    a, b = (graph := ft.read(EXAMPLE)).keys_of(graph.factors[0])
    assert (
        f"skipped    {np.count_nonzero(b.ids - a.ids > 20)} factors"
        in run("replay", EXAMPLE, "--lag", 20).stdout
    )


def test_convert_takes_the_options_that_a_readers_errors_ask_for(tmp_path):
    (source := tmp_path / "a.graph").write_text("EDGE2 0 1 1 0 0 1 0 2 3 0 0\nLASER 0 1\n")
    done = run("convert", source, tmp_path / "a.g2o", "--dialect", "toro", "--skip-unknown")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "a.g2o").read_text().endswith(" 1.0 0.0 0.0 2.0 0.0 3.0\nFIX 0\n")
