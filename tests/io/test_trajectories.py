"""TUM and KITTI trajectories, as evo reads them."""

from decimal import Decimal

import numpy as np
import pytest

import factree as ft
from tests.cli.test_command import EXAMPLE, run

POSES = ft.SE3.exp(np.random.default_rng(0).normal(size=(5, 6)))
STAMPS = 1_403_715_523_002_140_001 + 5_000_000 * np.arange(5)


def test_evo_reads_both_formats(tmp_path):
    evo = pytest.importorskip("evo.tools.file_interface")
    ft.write_trajectory(tmp_path / "a.tum", POSES, STAMPS, time_unit="ns")
    ft.write_trajectory(tmp_path / "a.txt", list(POSES), format="kitti")
    tum = evo.read_tum_trajectory_file(tmp_path / "a.tum")
    assert np.allclose(tum.timestamps, STAMPS / 1e9, rtol=0, atol=1e-6)
    for trajectory in (tum, evo.read_kitti_poses_file(tmp_path / "a.txt")):
        assert trajectory.check()[0]
        assert np.allclose(trajectory.poses_se3, POSES.to_matrix(), rtol=0, atol=1e-14)


@pytest.mark.parametrize("stamps", [STAMPS, np.arange(-2, 3) * 600_000_001])
def test_nanoseconds_keep_every_digit(tmp_path, stamps):
    ft.write_trajectory(tmp_path / "a.tum", POSES, stamps, time_unit="ns")
    lines = (tmp_path / "a.tum").read_text().splitlines()
    assert [Decimal(line.split()[0]) * 10**9 for line in lines] == stamps.tolist()


def test_a_graph_is_written_by_ascending_id_and_planar_poses_lie_in_the_plane(tmp_path):
    x = ft.Variables("x", ft.SE2)
    graph = ft.Graph()
    graph.set(x[[7, 3]], ft.SE2.from_xytheta([[1, 2, np.pi / 2], [4, 5, 0]]))
    assert "Their ids stand for times." in ft.write(tmp_path / "a.tum.gz", graph)
    expected = [[3, 4, 5, 0, 0, 0, 0, 1], [7, 1, 2, 0, 0, 0, 0.5**0.5, 0.5**0.5]]
    assert np.allclose(np.loadtxt(tmp_path / "a.tum.gz"), expected)
    graph.set(ft.Variables("y", ft.SE2)[0], ft.SE2.identity())
    with pytest.raises(ft.FormatError, match="poses in x and y"):
        ft.write(tmp_path / "a.tum", graph)


def test_cameras_make_the_same_trajectory_from_bal_and_colmap(tmp_path):
    scene = ft.simulate_bundle(4, 40).graph
    for name in ("scene.bal", "model"):
        ft.write(tmp_path / name, scene)
        ft.write(tmp_path / f"{name}.kitti", ft.read(tmp_path / name))
    from_bal = np.loadtxt(tmp_path / "scene.bal.kitti")
    assert from_bal.shape == (4, 12)
    assert np.allclose(from_bal, np.loadtxt(tmp_path / "model.kitti"))


def test_the_commands_write_trajectories(tmp_path):
    graph = ft.read(EXAMPLE)
    poses = graph.keys("pose")
    assert run("solve", EXAMPLE, "-o", tmp_path / "solved.tum").returncode == 0
    assert run("convert", EXAMPLE, tmp_path / "guess.txt", "--format", "kitti").returncode == 0
    solved = np.loadtxt(tmp_path / "solved.tum")
    guess = np.loadtxt(tmp_path / "guess.txt")
    assert np.allclose(solved[:, 1:3], ft.solve(graph)[poses].translation)
    assert np.allclose(guess[:, [3, 7]], graph[poses].translation)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("a.txt", (POSES,), "end the name in .tum or .kitti"),
        ("a.tum", (POSES.params,), "SE2, SE3 or Sim3 values"),
        ("a.tum", (POSES[0],), "batch shape"),
        ("a.tum", (POSES, [0, 1]), "5 poses, but 2 times"),
        ("a.tum", (POSES, [0, 1, 1, 2, 3]), "pose 2, 1, repeats"),
        ("a.tum", (POSES, STAMPS), 'time_unit="ns"'),
        ("a.tum", (ft.SE2.from_xytheta([[0, 0, 0], [np.nan, 0, 0]]),), "index 1 holds NaN"),
        ("a.kitti", (POSES, range(5)), "no place for times"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, arguments, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ft.FactreeError, match=message):
        ft.write_trajectory(tmp_path / name, *arguments)
    assert (tmp_path / name).read_text() == "old"
