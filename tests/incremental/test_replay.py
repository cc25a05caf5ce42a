"""Whole graphs, fed to the smoother a step at a time."""

import json

import numpy as np
import pytest

import factree as ft
from factree.incremental.replay import Replay, moments
from factree.runtime import thread_pool
from tests.support.driving import close, state
from tests.support.oracles import UNIT, data_file


def test_exploring_the_ring_touches_few_variables():
    scene = json.loads(data_file("scenes/ring.json").read_text())
    pose = ft.Variables("pose", ft.SE3)
    mark = ft.Variables("mark", ft.Vec3)
    smoother = ft.Smoother()
    poses = ft.SE3.exp(np.outer(np.arange(60) * np.pi / 30, [0, 0, 0, 0, 0, 1])) @ ft.SE3.exp(
        [10, 0, 0, 0, 0, 0]
    )
    points = np.array(scene["points"])
    counts = []
    rng = np.random.default_rng(0)
    for k, seen in enumerate(scene["points_seen_from_pose"]):
        smoother.set(pose[k], poses[k])
        step = poses[k - 1].inverse() @ poses[k]
        smoother.add(
            ft.between(pose[k - 1], pose[k], step, noise=ft.Noise.sigma(0.05))
            if k
            else ft.prior(pose[0], poses[0], noise=ft.Noise.sigma(0.01))
        )
        new = [j for j in seen if mark[j] not in smoother]
        smoother.set(mark[new], points[new])
        rays = poses[k].inverse() @ points[seen] + rng.normal(0, 0.002, (len(seen), 3))
        smoother.add(ft.bearing(pose[k], mark[seen], rays, noise=ft.Noise.sigma(0.003)))
        counts.append(smoother.update().reeliminated_count)
    assert np.mean(counts[10:54]) < 25
    in_view = [len(seen) for seen in scene["points_seen_from_pose"]]
    assert max(np.subtract(counts, in_view)[10:54]) < 12  # whatever the size of the graph
    close(smoother[mark[0:120]], points, 0.2)


@pytest.mark.parametrize(
    "name",
    [
        "pose2/intel.g2o.gz",
        "pose2/intel_carlone.g2o",
        "pose2/MIT.g2o",
        "pose2/M3500c.g2o.gz",
        "pose2/kitti_00.g2o.gz",
        "pose3/parking-garage.g2o.gz",
        "landmarks/victoriaPark_reduced_1k.g2o",
        "dialects/hdl_graph_slam_gnss.g2o",
    ],
)
def test_real_graphs_end_at_the_batch_optimum(name):
    graph = ft.read(data_file(name))
    player = Replay(ft.Smoother())
    for moment in moments(graph):
        player.play(moment)
    for _ in range(3):
        player.smoother.update()
    assert player.smoother.factor_count == graph.factor_count
    assert player.smoother.cost == pytest.approx(ft.solve(graph).cost, rel=0.01)


def test_growing_fill_brings_a_full_reordering():
    smoother = ft.Smoother()
    reports = []
    chain = 3000
    smoother.set(state[0:chain], np.zeros((chain, 3)))
    smoother.add(ft.prior(state[0], np.zeros(3), noise=UNIT))
    smoother.add(ft.between(state[0 : chain - 1], state[1:chain], np.zeros(3), noise=UNIT))
    smoother.update()
    for first, second in np.random.default_rng(0).permutation(chain)[:1200].reshape(60, 2, 10):
        smoother.add(ft.between(state[first], state[second], np.zeros(3), noise=UNIT))
        reports.append(smoother.update())
    full = [report.reeliminated_count for report in reports if report.reordered]
    assert 0 < len(full) < 10
    assert set(full) == {chain}


def test_helpers_on_large_fronts_change_no_bit(monkeypatch):
    wide = ft.Variables("wide", ft.Vec(5))
    rng = np.random.default_rng(0)
    found = []
    earlier = (rng.random((150, 8)) * np.arange(150)[:, None]).astype(int)
    measured = np.ones(5)
    monkeypatch.setattr("factree.incremental.passes._LEAST_SHARED_FILL", 0)
    for threads in "13":
        monkeypatch.setenv("FACTREE_THREADS", threads)
        smoother = ft.Smoother()
        smoother.set(wide[0], np.zeros(5))
        smoother.fix(wide[0])
        for k in range(1, 150):
            smoother.set(wide[k], np.zeros(5))
            smoother.add(ft.between(wide[earlier[k]], wide[k], measured, noise=UNIT))
            smoother.update()
        found.append(smoother[wide[0:150]])
    assert smoother.engine.store.views()[1].task_queue[thread_pool.BATCH_SIZE] > 1
    assert np.array_equal(*found)
    np.testing.assert_allclose(found[0], ft.solve(smoother.graph())[wide[0:150]], atol=0.05)


def test_a_camera_is_not_moved_with_its_pose():
    pose = ft.Variables("pose", ft.SE3)[0]
    camera = ft.Variables("camera", ft.PinholeCamera)[0]
    point = ft.Variables("point", ft.Vec3)[0]
    graph = ft.Graph()
    graph.set(pose, ft.SE3.exp([1, 0, 0, 0, 0, 0]))
    graph.set(camera, ft.PinholeCamera([500, 500, 320, 240]))
    graph.set(point, [1, 0, 5])
    graph.fix(pose)
    graph.fix(camera)
    graph.add(ft.projection(pose, camera, point, [320, 240], noise=ft.Noise.sigma(1.0)))
    player = Replay(ft.Smoother())
    player.play(*moments(graph))
    close(player.smoother[camera].params, [500, 500, 320, 240])
