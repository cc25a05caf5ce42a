"""Open3D's pose graphs."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import factree as ft
from tests.support.places import DATA

COUNT = 40
FALSE = [(3, 25), (10, 31)]


def matrix(rotation, translation):
    result = np.eye(4)
    result[:3, :3] = Rotation.from_rotvec(rotation).as_matrix()
    result[:3, 3] = translation
    return result


def entry(name, **fields):
    fields = {k: v.ravel("F").tolist() if np.ndim(v) else v for k, v in fields.items()}
    return {"class_name": name, "version_major": 1, "version_minor": 0, **fields}


def scan(unit=1.0, correspondences=20_000):
    """A pose graph as Open3D makes them, with two false closures, and the true poses."""
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 6, COUNT)
    truth = [
        matrix([0.2, 0, a], unit * np.array([3 * np.cos(a), 3 * np.sin(a), 9])) for a in angles
    ]
    points = unit * (rng.normal(size=(50, 3)) + np.array([0, 0, 2]))
    jacobians = np.array([np.hstack([np.cross(np.eye(3), p).T, np.eye(3)]) for p in points])
    information = (jacobians.swapaxes(-1, -2) @ jacobians).mean(axis=0) * correspondences
    pairs = [(i, i + step) for step in (1, 2, 5) for i in range(COUNT - step)] + [(0, COUNT - 1)]
    edges = []
    for source, target in pairs + FALSE:
        error = rng.normal(size=6) * (0.3 if (source, target) in FALSE else 0.001)
        true = np.linalg.inv(truth[target]) @ truth[source]
        edge = entry(
            "PoseGraphEdge",
            source_node_id=source,
            target_node_id=target,
            transformation=true @ matrix(error[:3], unit * error[3:]),
            information=information,
            uncertain=target - source > 1,
            confidence=1.0,
        )
        edges.append(edge)
    guess = [t @ matrix([0, 0, 0.01 * i], [0.02 * unit * i, 0, 0]) for i, t in enumerate(truth)]
    nodes = [entry("PoseGraphNode", pose=pose) for pose in guess]
    return entry("PoseGraph") | {"nodes": nodes, "edges": edges}, np.array(truth)


def saved(folder, content):
    (path := folder / "graph.json").write_text(json.dumps(content))
    return path


def positions(content):
    return np.array([node["pose"][12:15] for node in content["nodes"]])


def pairs_of(content):
    return {(e["source_node_id"], e["target_node_id"], e["uncertain"]) for e in content["edges"]}


@pytest.mark.parametrize(
    ("unit", "correspondences"), [(1, 20_000), (1, 1), (1000, 20_000), (0.002, 20_000)]
)
def test_false_uncertain_edges_are_pruned_by_default(tmp_path, unit, correspondences):
    content, truth = scan(unit, correspondences)
    graph = ft.read(saved(tmp_path, content))
    ft.write(tmp_path / "solved.json", graph, ft.solve(graph))
    solved = json.loads((tmp_path / "solved.json").read_text())
    assert pairs_of(content) - pairs_of(solved) == {(*pair, True) for pair in FALSE}
    assert abs(positions(solved) - truth[:, :3, 3]).max() < 0.02 * unit


def test_an_uncertain_step_may_be_the_false_one(tmp_path):
    content, truth = scan()
    content["edges"][15]["uncertain"] = True
    content["edges"][15]["transformation"][12] += 1
    graph = ft.read(saved(tmp_path, content))
    solution = ft.solve(graph)
    assert sum(map(len, solution.rejected)) == len(FALSE) + 1
    assert abs(solution[graph.keys("pose")].translation - truth[:, :3, 3]).max() < 0.02


def test_certain_edges_are_trusted_unless_robust_is_asked_for(tmp_path):
    content, _ = scan()
    content["edges"][-1]["uncertain"] = False
    graph = ft.read(saved(tmp_path, content))
    certain = graph.factors[0]
    assert not ft.solve(graph).is_rejected(certain).any()
    assert ft.solve(graph, robust=True).is_rejected(certain).sum() == 1


def test_the_cost_is_half_of_open3ds(tmp_path):
    content, _ = scan()
    edge = content["edges"][0]
    content |= {"nodes": content["nodes"][:2], "edges": [edge]}
    source, target = (np.reshape(node["pose"], (4, 4)).T for node in content["nodes"])
    error = np.linalg.inv(target @ np.reshape(edge["transformation"], (4, 4)).T) @ source
    vector = np.array([*(error - error.T)[[2, 0, 1], [1, 2, 0]] / 2, *error[:3, 3]])
    expected = vector @ np.reshape(edge["information"], (6, 6)) @ vector / 2
    graph = ft.read(saved(tmp_path, content))
    assert ft.solve(graph).initial_cost == pytest.approx(expected, rel=0.02)


def test_files_archives_and_g2o_keep_the_edges(tmp_path):
    content, _ = scan()
    ft.save(tmp_path / "graph.ft", graph := ft.read(saved(tmp_path, content)))
    ft.write(tmp_path / "graph.g2o", graph)
    content["edges"].sort(key=lambda edge: (edge["source_node_id"], edge["target_node_id"]))
    for copy in (ft.load(tmp_path / "graph.ft"), ft.read(tmp_path / "graph.g2o")):
        ft.write(tmp_path / "copy.json", copy)
        written = json.loads((tmp_path / "copy.json").read_text())
        assert pairs_of(written) == pairs_of(content)
        for field in ("information", "transformation"):
            ours, theirs = ([edge[field] for edge in c["edges"]] for c in (written, content))
            np.testing.assert_allclose(ours, theirs, atol=1e-8)
    ft.save(tmp_path / "solution.ft", solution := ft.solve(graph))
    restored = ft.load(tmp_path / "solution.ft")
    assert sum(map(len, restored.rejected)) == len(FALSE)
    keys = graph.keys("pose")
    np.testing.assert_allclose(restored.covariance(keys), solution.covariance(keys), atol=1e-12)


def test_a_pose_graph_in_memory_is_like_its_file(tmp_path):
    def item(fields):
        square = {k: v for k, v in fields.items() if isinstance(v, list)}
        square = {k: np.reshape(v, (int(len(v) ** 0.5), -1)).T for k, v in square.items()}
        return SimpleNamespace(**fields | square)

    content, _ = scan()
    pose_graph = SimpleNamespace(**{k: list(map(item, content[k])) for k in ("nodes", "edges")})
    expected = ft.solve(ft.read(saved(tmp_path, content))).cost
    assert ft.solve(ft.from_open3d(pose_graph)).cost == expected
    with pytest.raises(ft.VariableTypeError, match="PoseGraph, not str"):
        ft.from_open3d("graph.json")


@pytest.mark.slow
def test_open3d_reads_what_is_written(tmp_path):
    open3d = pytest.importorskip("open3d")
    graph = ft.from_open3d(open3d.io.read_pose_graph(str(saved(tmp_path, scan()[0]))))
    ft.write(tmp_path / "solved.json", graph, solution := ft.solve(graph))
    theirs = open3d.io.read_pose_graph(str(tmp_path / "solved.json"))
    assert len(theirs.edges) == graph.factor_count - len(FALSE)
    expected = solution[graph.keys("pose")].to_matrix()
    np.testing.assert_allclose([node.pose for node in theirs.nodes], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("source_node_id", COUNT, "index 7 must be from 0 to 39"),
        ("source_node_id", 8, "index 7 joins a node to itself"),
        ("uncertain", "no", "index 7 must be true or false"),
        ("information", [1] * 21, "index 7 must be a list of 36"),
        ("information", (-np.eye(6)).ravel().tolist(), "index 7 is indefinite"),
        ("transformation", matrix([0, 0, 0], [1, 2, 3]).ravel().tolist(), "by columns.*index 7"),
    ],
)
def test_a_bad_edge_is_named(tmp_path, field, value, complaint):
    content, _ = scan()
    content["edges"][7][field] = value
    with pytest.raises(ft.FormatError, match=f"graph.json: .*{complaint}"):
        ft.read(saved(tmp_path, content))


def test_other_files_and_graphs_are_refused(tmp_path):
    path = tmp_path / "graph.json"
    for text, complaint in [('{\n"nodes": [', "cut short"), ("[1]", "no pose graph")]:
        path.write_text(text)
        with pytest.raises(ft.FormatError, match=complaint):
            ft.read(path)
    graph = ft.read(saved(tmp_path, scan()[0]))
    graph.add(ft.prior(graph.variables["pose"][0], ft.SE3.identity(), noise=ft.Noise.sigma(1)))
    with pytest.raises(ft.FormatError, match="not the prior"):
        ft.write(path, graph)
    with pytest.raises(ft.FormatError, match="one family of SE3"):
        ft.write(path, ft.simulate_pose_graph(10).graph)


def test_the_result_is_open3ds_own(tmp_path):
    if not (folder := DATA / "open3d").exists():
        pytest.skip(f"needs {folder}")
    graph = ft.read(folder / "fragment_000.json.gz")
    ft.write(tmp_path / "solved.json", graph, ft.solve(graph))
    ours = json.loads((tmp_path / "solved.json").read_text())
    theirs = json.loads(gzip.decompress((folder / "fragment_optimized_000.json.gz").read_bytes()))
    assert pairs_of(ours) == pairs_of(theirs)
    assert abs(positions(ours) - positions(theirs)).max() < 1e-3
