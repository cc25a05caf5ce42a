"""A kill at any step of writing, and what it leaves behind."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import factree as ft
from factree.io.streams import replacing
from tests.support.colmap_cost import colmap_cost

STEPS = "replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir", "fsync"
FILES = ["cameras.bin", "images.bin", "notes.txt", "points3D.bin"]


def cost(graph):
    return ft.solve(graph, max_iterations=0).cost


def dies_after(count, job):
    """Whether the job takes that many steps in the file system, after the last of which it dies."""
    if not hasattr(os, "fork"):
        pytest.skip("It kills forks of itself.")
    left = [count]

    def counted(step):
        def take(*arguments, **options):
            step(*arguments, **options)
            left[0] -= 1
            if not left[0]:
                os._exit(9)

        return take

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.filters", [("ignore", None, DeprecationWarning, None, 0)])
        child = os.fork()
    if not child:
        try:
            for name in STEPS:
                setattr(os, name, counted(getattr(os, name)))
            job()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.fixture
def scenes(tmp_path):
    old, new = (ft.simulate_bundle(3, 12, seed=seed).graph for seed in (0, 1))
    ft.write(tmp_path / "old", old)
    (tmp_path / "old" / "notes.txt").write_text("the user's")
    return old, new


@pytest.mark.parametrize("has_links", [True, False])
def test_a_killed_model_is_the_old_one_or_the_new_one(tmp_path, scenes, has_links, monkeypatch):
    pycolmap = pytest.importorskip("pycolmap")
    (old, new) = scenes
    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
    costs = [pytest.approx(cost(scene)) for scene in scenes]
    found = []
    was_killed = True
    while was_killed:
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(len(found)))
        was_killed = dies_after(len(found) + 1, lambda folder=folder: ft.write(folder, new))
        can_open = has_links or (folder / "points3D.bin").exists()
        theirs = colmap_cost(pycolmap.Reconstruction(folder)) if can_open else None
        found.append(costs.index(cost(ft.read(folder))))
        assert theirs is None or theirs == costs[found[-1]]
        ft.write(folder, old)
        assert sorted(path.name for path in folder.iterdir()) == FILES
        assert not any(path.is_symlink() for path in folder.iterdir())
        assert cost(ft.read(folder)) == costs[0]
    assert found == sorted(found)
    assert min(found.count(0), found.count(1)) > 3


def test_a_killed_first_write_leaves_no_model_or_the_whole(tmp_path, scenes):
    count = 1
    outcomes = set()
    while dies_after(count, lambda count=count: ft.write(tmp_path / str(count), scenes[1])):
        try:
            outcomes.add(cost(ft.read(tmp_path / str(count))) == pytest.approx(cost(scenes[1])))
        except ft.FormatError as error:
            outcomes.add(str(error).endswith("all .bin or all .txt.") and "none")
        count += 1
    assert outcomes == {"none", True}


def test_a_model_that_was_put_there_after_a_kill_stays(tmp_path, scenes):
    folder = tmp_path / "old"
    ft.write(tmp_path / "third", third := ft.simulate_bundle(3, 12, seed=2).graph)
    count = 1
    while not (folder / "images.bin").is_symlink():
        assert dies_after(count := count + 1, lambda: ft.write(folder, scenes[1]))
    for file in (tmp_path / "third").iterdir():
        file.replace(folder / file.name)
    assert cost(ft.read(folder)) == pytest.approx(cost(third))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_a_model_keeps_its_permissions(tmp_path, scenes):
    (file := tmp_path / "old" / "images.bin").chmod(0o600)
    ft.write(tmp_path / "old", scenes[1])
    assert file.stat().st_mode & 0o777 == 0o600


def test_drafts_are_cleared_away_unless_they_may_be_in_use(tmp_path):
    graph = ft.simulate_pose_graph(5).graph
    ft.write(tmp_path / "a.g2o", graph)

    def drafts():
        return set(tmp_path.glob(".factree-*"))

    assert dies_after(1, lambda: ft.write(tmp_path / "b.g2o", graph))
    (of_another,) = drafts()
    assert dies_after(1, lambda: ft.write(tmp_path / "a.g2o", graph))
    assert len(drafts()) == 2
    with replacing(tmp_path / "a.g2o") as stream:
        ft.write(tmp_path / "a.g2o", graph)
        stream.write(b"the later one")
    assert (tmp_path / "a.g2o").read_text() == "the later one"
    assert drafts() == {of_another}
    os.utime(of_another, (0, 0))
    ft.write(tmp_path / "a.g2o", graph)
    assert not drafts()


@pytest.mark.parametrize("name", ["a.bal", "model"])
def test_writers_of_one_place_do_not_mix(tmp_path, scenes, name):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda scene: ft.write(tmp_path / name, scene), scenes * 8))
    assert cost(ft.read(tmp_path / name)) in [pytest.approx(cost(scene)) for scene in scenes]
    assert not list(tmp_path.rglob(".factree-*"))
