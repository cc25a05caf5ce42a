"""What is logged to Rerun, read back from a file. No viewer runs."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.stats import chi2

import factree as ft

rerun = pytest.importorskip("rerun")


class Recording:
    def __init__(self, path):
        self.path = path
        self.stream = rerun.RecordingStream("test")
        self.stream.save(path)

    def read(self):
        """By step, entity and field."""
        self.stream.disconnect()
        steps = defaultdict(lambda: defaultdict(dict))
        for chunk in rerun.chunk.RrdReader(self.path).stream():
            batch = chunk.to_record_batch()
            fields = [name for name in batch.schema.names if ":" in name]
            for row in (
                batch.select([*fields, "update"]).to_pylist() if "/map" in chunk.entity_path else ()
            ):
                found = {name: np.array(row[name]) for name in fields if row[name] is not None}
                steps[row["update"]][chunk.entity_path] |= found
        return steps


@pytest.fixture
def recording(tmp_path):
    return Recording(tmp_path / "a.rrd")


@pytest.mark.parametrize(("dimensions", "origin"), [(2, 0), (3, 0), (3, 5e6)])
def test_a_solution_with_its_ellipsoids(recording, dimensions, origin):
    world = ft.simulate_pose_graph(120, dimensions=dimensions)
    graph = world.graph
    keys = graph.keys("pose")
    group = type(world.truth)
    shift = group.exp([origin] * dimensions + [0] * (group.dim - dimensions))
    graph.set(keys, shift @ graph[keys])
    solution = ft.solve(graph)
    ft.plot.rerun(solution, recording=recording.stream, covariances=keys[[77]], confidence=0.9)
    (logged,) = recording.read().values()
    offset = logged["/map"]["Transform3D:translation"][0]
    assert offset.any() == bool(origin)
    places = np.pad(solution[keys].translation, [(0, 0), (0, 3 - dimensions)])
    path = logged["/map/path/pose"]["LineStrips3D:strips"] + offset
    np.testing.assert_allclose(path, np.stack([places[:-1], places[1:]], 1), atol=1e-4, rtol=0)
    closures = logged.get("/map/closures", {}).get("LineStrips3D:strips", [])
    assert len(closures) == graph.factor_count - len(path)

    shape = {name.partition(":")[2]: own[0] for name, own in logged["/map/ellipsoids"].items()}
    axes = Rotation.from_quat(shape["quaternions"]).as_matrix() * shape["half_sizes"]
    turn = solution[keys[77]].rotation.to_matrix()
    expected = turn @ solution.covariance(keys[77])[:dimensions, :dimensions] @ turn.T
    found = (axes @ axes.T)[:dimensions, :dimensions] / chi2.ppf(0.9, dimensions)
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.max())
    np.testing.assert_allclose(shape["centers"] + offset, places[77], atol=1e-4, rtol=0)


def test_cameras_look_at_their_points(recording):
    graph = ft.simulate_bundle(5, 60).graph
    ft.plot.rerun(graph, recording=recording.stream)
    (logged,) = recording.read().values()
    (points,) = (own["Points3D:positions"] for name, own in logged.items() if "/points/" in name)
    (frusta,) = (own["LineStrips3D:strips"] for name, own in logged.items() if "frusta" in name)
    assert (len(frusta), len(points)) == (5, 60)
    ahead = frusta[:, [1, 2, 4, 5]].mean(axis=1) - frusta[:, 0]
    assert (np.einsum("ci,ci->c", ahead, points.mean(axis=0) - frusta[:, 0]) > 0).all()


def test_each_update_of_a_smoother_is_a_step(recording):
    x = ft.Variables("odd name/x", ft.SE2)
    noise = ft.Noise.sigma(0.1)
    smoother = ft.Smoother(lag_steps=3)
    smoother.add(ft.prior(x[0], ft.SE2.identity(), noise=noise))
    for k in range(6):
        smoother.set(x[k], [k, 0, 0])
        if k:
            smoother.add(ft.between(x[k - 1], x[k], [1, 0, 0], noise=noise))
        smoother.update()
        ft.plot.rerun(smoother, recording=recording.stream, covariances=x[k])
    steps = recording.read()
    assert sorted(steps) == list(range(6))
    assert list(steps[1][r"/map/poses/odd\ name\/x"]) == ["Clear:is_recursive"]  # now a path
    lines = steps[5][r"/map/path/odd\ name\/x"]["LineStrips3D:strips"]
    np.testing.assert_allclose(lines[..., 0], [[3, 4], [4, 5]], atol=1e-6)
    sizes = [steps[k]["/map/ellipsoids"]["Ellipsoids3D:half_sizes"].max() for k in range(6)]
    assert (np.diff(sizes) > 0).all()


def test_a_refusal_logs_nothing(recording):
    graph = ft.simulate_pose_graph(5).graph
    for item, options, complaint in (
        (graph, {"covariances": True}, "belong to a solution"),
        (graph, {"entity": "/"}, "entity must be a path"),
        (graph, {"recording": "a.rrd"}, "Expected a RecordingStream"),
        (graph, {"recording": None}, "no recording"),
        (ft.Graph(), {}, "nothing to map"),
    ):
        with pytest.raises(ft.FactreeError, match=complaint):
            ft.plot.rerun(item, **{"recording": recording.stream} | options)
    assert not recording.read()
