"""Several files read as one graph, against the one file that holds them all."""

import json

import numpy as np
import pytest

import factree as ft
from tests.cli.test_command import run
from tests.support.oracles import data_file
from tests.support.robots import STRIDE, fleet


def written(folder, robots, suffix=".g2o"):
    """A file for each robot, and last one of the closures, without vertices."""
    paths = [folder / f"robot{k}{suffix}" for k in range(len(robots.maps))]
    for path, graph in zip(paths, robots.maps, strict=True):
        ft.write(path, graph)
    closures = ft.Graph()
    closures.add(robots.true_closures)
    closures.add(robots.false_closures)
    ft.write(last := folder / f"closures{suffix}", closures)
    lines = last.read_text().splitlines(keepends=True)
    last.write_text("".join(line for line in lines if line.startswith("EDGE")))
    return [*paths, last]


def optimum(folder, robots):
    ft.write(folder / "whole.g2o", robots.whole)
    return pytest.approx(ft.solve(ft.read(folder / "whole.g2o")).cost, rel=1e-4)


def edges(*paths):
    return [line for path in paths for line in path.read_text().splitlines() if "EDGE" in line]


@pytest.mark.parametrize("anchor", [None, "fixed", "origin"])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 0, 1]])
def test_files_of_unrelated_frames_solve_as_one(tmp_path, anchor, order):
    robots = fleet(0, anchor=anchor, steps=30, far=1e5)
    paths = [written(tmp_path, robots)[k] for k in order]
    assert ft.solve(ft.read(paths)).cost == optimum(tmp_path, robots)
    graph = ft.Graph()
    for path in paths:  # each with the anchors that the reader gives it
        graph.add(ft.read(path))
    assert ft.solve(graph).cost == optimum(tmp_path, robots)


def test_closures_may_come_after_the_files(tmp_path):
    robots = fleet(0, steps=30)
    *maps, closures = written(tmp_path, robots)
    graph = ft.read(maps)
    graph.add(ft.read(closures))
    assert ft.solve(graph).cost == optimum(tmp_path, robots)


@pytest.mark.parametrize("anchor", [None, "origin"])
def test_maps_that_were_written_together_still_have_their_own_frames(tmp_path, anchor):
    robots = fleet(0, steps=30, anchor=anchor)
    *maps, closures = written(tmp_path, robots)
    ft.write(together := tmp_path / "together.g2o", ft.read(maps))
    for paths in ([together, closures], [closures, together]):
        assert ft.solve(ft.read(paths)).cost == optimum(tmp_path, robots)


def test_the_command_can_be_told_that_priors_only_choose_frames(tmp_path):
    robots = fleet(0, steps=30, anchor="prior")
    report = json.loads(run("solve", *written(tmp_path, robots), "--own-frames", "--json").stdout)
    assert report["cost"] == optimum(tmp_path, robots)


@pytest.mark.parametrize("suffix", [".g2o", ".pyfg"])
def test_the_records_are_written_back_file_by_file(tmp_path, suffix):
    paths = written(tmp_path, fleet(0, steps=10), suffix)
    for time, path in enumerate(paths if suffix == ".pyfg" else ()):
        path.write_text(path.read_text().replace("EDGE_SE2 0.0 ", f"EDGE_SE2 {time}.5 "))
    ft.save(tmp_path / "all.ft", ft.read(paths))
    ft.write(merged := tmp_path / f"all{suffix}", ft.load(tmp_path / "all.ft"))
    assert [line.split()[:6] for line in edges(merged)] == [e.split()[:6] for e in edges(*paths)]
    assert suffix == ".g2o" or "EDGE_SE2 2.5 " in merged.read_text()


def test_two_robots_that_count_from_zero_need_offsets(tmp_path):
    robots = fleet(0, robots=2, steps=30, anchor="fixed")
    paths = written(tmp_path, robots)
    paths[1].write_text(paths[1].read_text().replace(" 1000", " ").replace(" 100", " "))
    assert ft.read(paths[1]).keys("pose").ids.max() == 29
    with pytest.raises(ft.FormatError, match=r"robot1.g2o: .* through pose 1, .*offsets="):
        ft.read(paths)
    assert ft.solve(ft.read(paths, offsets=[0, STRIDE, 0])).cost == optimum(tmp_path, robots)
    with pytest.raises(ft.InvalidValueError, match=r"robot1.g2o: pose\[0\] is fixed in both"):
        ft.read(paths, offsets=[0, 0, 0])
    with pytest.raises(ft.InvalidValueError, match="one offset for each of 3"):
        ft.read(paths, offsets=[0, 1])
    for path in paths:
        path.write_text("\n".join(edges(path)))
    with pytest.raises(ft.FormatError, match="offsets="):
        ft.read(paths)


def test_a_sensor_offset_of_one_id_may_differ_between_files(tmp_path):
    paths = [tmp_path / f"{k}.g2o" for k in range(2)]
    for k, path in enumerate(paths):
        path.write_text(
            f"PARAMS_SE3OFFSET 0 {k + 1} 0 0 0 0 0 1\nVERTEX_SE3:QUAT {k} {k} 0 0 0 0 0 1\n"
            f"VERTEX_TRACKXYZ 9 1 2 3\nEDGE_SE3_TRACKXYZ {k} 9 0 5 6 7 1 0 0 1 0 1\n"
        )
    ft.write(tmp_path / "all.g2o", ft.read(paths))
    wanted = sum(ft.solve(ft.read(path)).initial_cost for path in paths)
    assert ft.solve(ft.read(tmp_path / "all.g2o")).initial_cost == pytest.approx(wanted)


def test_one_file_may_be_read_at_two_offsets(tmp_path):
    (path := tmp_path / "step.g2o").write_text("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n")
    ft.save(tmp_path / "twice.ft", ft.read([path, path], offsets=[0, 10]))
    ft.write(tmp_path / "twice.g2o", ft.load(tmp_path / "twice.ft"))
    assert [line.split()[1] for line in edges(tmp_path / "twice.g2o")] == ["0", "10"]


def test_closures_in_both_robots_files_count_once():
    paths = [data_file(f"dialects/two_robots_{k}.g2o") for k in range(2)]
    graph = ft.read(paths)
    assert graph.factor_count == len({tuple(line.split()[1:3]) for line in edges(*paths)})
    assert "30 EDGE_SE3:QUAT records" in graph.notes[0]
    (rejected,) = ft.solve(graph, robust=True).rejected
    assert (rejected.measurements["measured"].translation[:, 2] > 3).tolist() == [True, True]


def test_what_cannot_be_read_together_is_named(tmp_path):
    (scene := tmp_path / "scene.bal").write_text("1 1 1\n0 0 1 2\n0 0 0 0 0 -5 500 0 0\n1 2 3\n")
    with pytest.raises(ft.FormatError, match=r"scene.bal: only g2o"):
        ft.read([scene, scene])
    with pytest.raises(ft.InvalidValueError, match="empty"):
        ft.read([])


def test_the_command_names_the_file_of_each_false_closure(tmp_path):
    robots = fleet(0, robots=2, steps=30, anchor="fixed", false=5)
    paths = written(tmp_path, robots)
    report = json.loads(
        run("solve", *paths, "--robust", "--json", "-o", tmp_path / "all.g2o").stdout
    )
    places = [(entry["file"], entry["line"]) for entry in report["rejected"]]
    assert places == [(str(paths[2]), line) for line in np.arange(21, 26)]
    assert ft.solve(ft.read(tmp_path / "all.g2o")).initial_cost == optimum(tmp_path, robots)
