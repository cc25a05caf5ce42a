"""Open3D's pose graphs, as JSON or in memory.

A node is a pose in the world. An edge takes its source's points to its target's frame, so it is the
source as seen from the target. Matrices go by columns, and information has rotation first.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from factree.core.file_source import FileSource
from factree.core.graph import Graph
from factree.core.hypotheses import hypotheses_of
from factree.core.mixture import is_mixture
from factree.core.noise import Noise
from factree.core.problem import Batch, Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Variables
from factree.errors import FactreeError, FormatError, VariableTypeError
from factree.factors import g2o, motion
from factree.factors.uncertain import uncertain_edge, uncertain_edges
from factree.geometry import checks
from factree.geometry.spatial import SE3
from factree.io.g2o.anchors import anchor
from factree.io.g2o.records import POSE
from factree.io.options import ReadOptions
from factree.io.streams import replacing
from factree.runtime.arrays import Floats, Indices
from factree.runtime.host import require_memory

_EDGE_FIELDS = "source_node_id target_node_id transformation information uncertain confidence"
_BYTES_PER_CHARACTER = 12  # of parsed JSON
# The length of each written kind's rotation error, for a turn of one radian.
_ROTATION_SCALES = {motion.between: 1, motion.odometry: 1, uncertain_edge: 1, g2o.edge_se3: 0.5}


def _swap_blocks(information: Floats) -> Floats:
    """From rotation first to translation first, or back."""
    return np.roll(information, 3, axis=(-2, -1))


def _column(entries: Sequence[Any], field: str, what: str) -> list[Any]:
    for index, entry in enumerate(entries):
        if not isinstance(entry, Mapping) or field not in entry:
            raise FormatError(f'{what} at index {index} has no "{field}".')
    return [entry[field] for entry in entries]


def _matrices(entries: Sequence[Any], field: str, size: int, what: str) -> Floats:
    rows = _column(entries, field, what)
    what = f'"{field}" of {what.lower()}'
    are_whole = [
        isinstance(row, list) and len(row) == size**2 and {*map(type, row)} <= {int, float}
        for row in rows
    ]
    checks.require(np.array(are_whole, np.bool_), what, f"must be a list of {size**2} numbers")
    matrices = np.array(rows, np.float64).reshape(-1, size, size).swapaxes(-1, -2)
    checks.require((abs(matrices) < 1e150).all(axis=(1, 2)), what, "holds NaN or a huge number")
    return matrices


def _poses(entries: Sequence[Any], field: str, what: str) -> SE3:
    matrices = _matrices(entries, field, 4, what)
    try:
        return SE3.from_matrix(matrices)
    except FactreeError as error:
        raise FormatError(f'in "{field}", whose matrices go by columns: {error}') from None


def _node_ids(edges: Sequence[Any], field: str, count: int) -> Indices:
    ids = _column(edges, field, "The edge")
    are_known = np.array([type(i) in (int, float) and i in range(count) for i in ids])
    checks.require(are_known, f'"{field}" of the edge', f"must be from 0 to {count - 1:,}")
    return np.array(ids, np.int32)


def _add_edges(graph: Graph, edges: Sequence[Any]) -> None:
    poses = graph.variables[POSE]
    sources = _node_ids(edges, "source_node_id", graph.variable_count)
    targets = _node_ids(edges, "target_node_id", graph.variable_count)
    checks.require(sources != targets, "The edge", "joins a node to itself")
    measured = _poses(edges, "transformation", "The edge")
    information = _swap_blocks(_matrices(edges, "information", 6, "The edge"))
    Noise.information(information)  # so that a refusal has the index among all edges
    flags = _column(edges, "uncertain", "The edge")
    are_flags = np.array([flag in (True, False) for flag in flags])
    checks.require(are_flags, '"uncertain" of the edge', "must be true or false")
    is_uncertain = np.array(flags, np.bool_)
    if len(rows := np.flatnonzero(~is_uncertain)):
        noise = Noise.information(information[rows])
        ends = poses[targets[rows]], poses[sources[rows]]
        graph.add(motion.between(*ends, measured[rows], noise=noise))
    if len(rows := np.flatnonzero(is_uncertain)):
        noise = Noise.information(information[rows])
        ends = poses[targets[rows]], poses[sources[rows]]
        graph.add(uncertain_edges(*ends, measured[rows], noise))
        graph.notes.append(f"Edges that are uncertain, which a solve may reject: {len(rows):,}.")
    if any(edge.get("confidence", 1) != 1 for edge in edges):
        graph.notes.append("The edges' confidences, which Open3D's solver left, are not kept.")


def _graph_of(nodes: Sequence[Any], edges: Sequence[Any], name: str) -> Graph:
    if not nodes:
        raise FormatError(f"{name}: it has no nodes.")
    graph = Graph()
    try:
        graph.set(Variables(POSE, SE3)[np.arange(len(nodes))], _poses(nodes, "pose", "The node"))
        if edges:
            _add_edges(graph, edges)
    except FactreeError as error:
        raise FormatError(f"{name}: {error}") from None
    anchor(graph)
    return graph


def read_open3d(path: Path, chunks: Iterable[bytes], _: ReadOptions) -> Graph:
    text = bytearray()
    for chunk in chunks:
        text += chunk
        require_memory(_BYTES_PER_CHARACTER * len(text), f"{path}: reading it")
    try:
        content = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise FormatError(
            f"{path}:{error.lineno}: it is no valid JSON, or is cut short ({error.msg})."
        ) from None
    if not isinstance(content, dict) or content.get("class_name") != "PoseGraph":
        raise FormatError(f'{path}: it is no pose graph of Open3D, with "class_name": "PoseGraph".')
    for field in ("nodes", "edges"):
        if field not in content or not isinstance(content[field], list | None):
            raise FormatError(f'{path}: it has no list of "{field}".')
    return _graph_of(content["nodes"], content["edges"], str(path))


def from_open3d(pose_graph: Any) -> Graph:
    """The graph of an `open3d.pipelines.registration.PoseGraph`, as `ft.read` gives for its file.

    Node i is `graph.variables["pose"][i]`. `ft.solve` rejects the uncertain edges that are false.
    """

    def entry(item: Any, fields: list[str]) -> dict[str, Any]:
        values = {field: np.asarray(getattr(item, field)) for field in fields}
        return {f: v.ravel("F").tolist() if v.ndim else v.item() for f, v in values.items()}

    try:
        nodes = [entry(node, ["pose"]) for node in pose_graph.nodes]
        edges = [entry(edge, _EDGE_FIELDS.split()) for edge in pose_graph.edges]
    except (AttributeError, TypeError):
        raise VariableTypeError(
            f"Expected Open3D's PoseGraph, not {type(pose_graph).__name__}. ft.read takes its file."
        ) from None
    return _graph_of(nodes, edges, "The pose graph")


def _entry(class_name: str, **fields: Any) -> dict[str, Any]:
    return {"class_name": class_name, **fields, "version_major": 1, "version_minor": 0}


def _by_columns(matrices: Floats, count: int) -> list[list[float]]:
    rows = matrices.swapaxes(-1, -2).reshape(len(matrices), -1)
    columns: list[list[float]] = np.broadcast_to(rows, (count, rows.shape[1])).tolist()
    return columns


def _edge_entries(batch: Batch, node_ids: Indices) -> list[dict[str, Any]]:
    """A factor with a null hypothesis is an uncertain edge."""
    plain = hypotheses_of(batch).only() or batch
    scale = _ROTATION_SCALES.get(plain.form.residual.kind)
    if scale is None or plain.form.residual.variable_slots != [0, 1]:
        raise FormatError(
            f"Open3D's pose graphs hold only relative poses, and not the {batch.describe(0)}."
        )
    scales = np.repeat([1, scale], 3)
    information = _swap_blocks(plain.information() * np.outer(scales, scales))
    targets, sources = (node_ids[rows].tolist() for _, rows in plain.variables)
    transformations = _by_columns(SE3(plain.columns.arguments[2]).to_matrix(), batch.count)
    return [
        _entry(
            "PoseGraphEdge",
            confidence=1.0,
            information=weights,
            source_node_id=source,
            target_node_id=target,
            transformation=transformation,
            uncertain=is_mixture(batch),
        )
        for source, target, transformation, weights in zip(
            sources, targets, transformations, _by_columns(information, batch.count), strict=True
        )
    ]


def _only_family(problem: Problem) -> Family:
    families = [family for family in problem.families.values() if family.count]
    if [family.space.manifold for family in families] != [SE3]:
        found = ", ".join(f"{f.table.family.name} ({f.space})" for f in families) or "no variables"
        raise FormatError(f"Open3D's pose graphs hold one family of SE3, and this has {found}.")
    (family,) = families
    if (unset := np.flatnonzero(problem.flags[family.variables] & HAS_VALUE == 0)).size:
        raise FormatError(f"{family.keys(unset)} has no value to write. Solve the graph first.")
    return family


def write_open3d(path: Path, problem: Problem, source: FileSource | None) -> list[str]:
    """Returns what was not carried."""
    family = _only_family(problem)
    ids = family.table.ids[: family.count]
    order = np.argsort(ids)
    node_ids = np.argsort(order).astype(np.int32)
    poses = SE3(family.rows_in(problem.values)[order]).to_matrix()
    nodes = [_entry("PoseGraphNode", pose=pose) for pose in _by_columns(poses, len(poses))]
    edges = [edge for batch in problem.batches for edge in _edge_entries(batch, node_ids)]
    edges.sort(key=lambda edge: (edge["source_node_id"], edge["target_node_id"]))
    notes = source.extras() if isinstance(source, FileSource) else []
    if ids.max() >= len(ids):
        notes.append("The ids are not carried: the nodes count from 0, by ascending id.")
    if any(batch.form.loss for batch in problem.batches):
        notes.append("Losses are not carried.")
    if (problem.flags[family.variables][order[1:]] & FIXED).any() or family.held is not None:
        notes.append("What is fixed is not carried.")
    content = _entry("PoseGraph", edges=edges, nodes=nodes)
    with replacing(path) as stream:
        stream.write(orjson.dumps(content, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    return notes
