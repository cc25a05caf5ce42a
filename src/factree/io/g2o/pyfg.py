"""PyFactorGraph's text: g2o's tags with a time, names such as A12 and L0, and covariances.

A name's letter is its robot's, or L for a landmark.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.errors import FormatError
from factree.factors import landmarks
from factree.io.g2o import records
from factree.io.g2o.anchors import anchor
from factree.io.g2o.builder import Builder
from factree.io.g2o.information import for_quaternion_error, inverse_covariances, to_triangles
from factree.io.g2o.records import EDGES, POINT, POSE, RANGE_TAG, VERTICES
from factree.io.g2o.source import EDGE_TIMES, POSE_TIMES, edge_labels
from factree.io.options import ReadOptions
from factree.io.text.tagged import NAME_SHIFT, NAMED, Grammar, Syntax, Table, merged, read_tables

ROBOT_STRIDE = 10_000_000  # B12 is pose 10,000,012, and the ids of all robots fit g2o's int
LANDMARK = ord("L") - ord("A")

# With the g2o record that has the same numbers.
VERTEX_TAGS = {
    "VERTEX_SE2": "VERTEX_SE2",
    "VERTEX_SE3:QUAT": "VERTEX_SE3:QUAT",
    "VERTEX_XY": "VERTEX_XY",
    "VERTEX_XYZ": "VERTEX_TRACKXYZ",
}
EDGE_TAGS = {
    "VERTEX_SE2:PRIOR": "EDGE_PRIOR_SE2",
    "VERTEX_SE3:QUAT:PRIOR": "EDGE_SE3_PRIOR",
    "VERTEX_XY:PRIOR": "EDGE_PRIOR_XY",
    "VERTEX_XYZ:PRIOR": "EDGE_POINTXYZ_PRIOR",
    "EDGE_SE2": "EDGE_SE2",
    "EDGE_SE3:QUAT": "EDGE_SE3:QUAT",
    "EDGE_SE2_XY": "EDGE_SE2_XY",
    "EDGE_SE3_XYZ": "EDGE_SE3_TRACKXYZ",
}


def _syntax(name_count: int, number_count: int, *, has_time: bool = True) -> Syntax:
    return Syntax(name_count, (number_count + has_time,), id_style=NAMED, first_id=has_time)


_GRAMMAR = Grammar(
    {
        **{
            tag: _syntax(1, VERTICES[own].encoding.width, has_time=VERTICES[own].role == POSE)
            for tag, own in VERTEX_TAGS.items()
        },
        **{
            tag: _syntax(len(EDGES[own].variables), EDGES[own].number_count)
            for tag, own in EDGE_TAGS.items()
        },
        RANGE_TAG: _syntax(2, 2),
    }
)


def _with_ids(path: Path, table: Table, roles: list[str] | None) -> tuple[Table, Any]:
    """The table with ids for its names, and which of them are landmarks'."""
    letters, numbers = np.divmod(table.ids, np.uint64(1 << NAME_SHIFT))
    robots = letters - np.uint64(ord("A"))
    is_point = robots == LANDMARK
    faults = {
        f"the number in a name must be under {ROBOT_STRIDE:,}.": numbers >= ROBOT_STRIDE,
        "the names of landmarks, and no others, start with L.": is_point
        != (is_point if roles is None else np.array(roles) == POINT),
    }
    for complaint, is_wrong in faults.items():
        if is_wrong.any():
            raise FormatError(f"{path}:{table.lines[is_wrong.any(axis=1)][0]}: {complaint}")
    ids = np.where(is_point, numbers, robots * np.uint64(ROBOT_STRIDE) + numbers)
    return table._replace(ids=ids), is_point


def _as_g2o_edges(path: Path, table: Table) -> Table:
    edge = EDGES[EDGE_TAGS[table.tag]]
    _, measured, triangles = np.hsplit(table.numbers, [1, 1 + edge.encoding.width])
    information, unusable = inverse_covariances(triangles, edge.size)
    if unusable.any():
        raise FormatError(
            f"{path}:{table.lines[unusable][0]}: the covariance of {table.tag} is not positive "
            "definite. Was it written with too few digits?"
        )
    if edge.encoding is records.XYZ_XYZW:
        information = for_quaternion_error(information)
    table, _ = _with_ids(path, table, [role for role, _ in edge.variables])
    numbers = np.hstack([measured, to_triangles(information)])
    return table._replace(tag=EDGE_TAGS[table.tag], numbers=numbers)


def _add_ranges(builder: Builder, table: Table) -> None:
    table, is_point = _with_ids(builder.path, table, None)
    if (is_wrong := table.numbers[:, 2] <= 0).any():
        raise builder.error(
            table, is_wrong.argmax(), f"the variance of {RANGE_TAG} must be positive."
        )
    for pattern in np.unique(is_point, axis=0):
        own = table.take((is_point == pattern).all(axis=1))
        ends = []
        for column, role in enumerate(POINT if flag else POSE for flag in pattern):
            if role not in builder.graph.variables:
                raise builder.error(own, 0, f"{RANGE_TAG} names a {role}, and the file has none.")
            ends.append(builder.keys(own, column, role, builder.graph.variables[role].space))
        noise = builder.locating(own, lambda part: Noise.sigma(np.sqrt(part.numbers[:, 2:])))
        factors = landmarks.range(*ends, own.numbers[:, 1], noise=noise)
        builder.add(own, factors, [own.numbers[:, 1:].copy()])


def read_pyfg(path: Path, chunks: Iterable[bytes], options: ReadOptions) -> Graph:
    contents = read_tables(path, chunks, _GRAMMAR, options.skip_unknown)
    tables = contents.tables
    if not tables:
        raise FormatError(f"{path}: it holds no vertex or edge.")
    translated: list[Table] = []
    times = []
    for table in tables:
        if table.tag in VERTEX_TAGS:
            role, encoding, _ = VERTICES[tag := VERTEX_TAGS[table.tag]]
            table, _ = _with_ids(path, table, [role])
            translated.append(table._replace(tag=tag, numbers=table.numbers[:, -encoding.width :]))
            if role == POSE:
                times.append(table._replace(tag=POSE_TIMES, numbers=table.numbers[:, :1]))
            continue
        labels = edge_labels(str(path), table.lines)[:, np.newaxis]
        times.append(Table(EDGE_TIMES, table.lines, labels, table.numbers[:, :1]))
        if table.tag in EDGE_TAGS:
            edges = _as_g2o_edges(path, table)
            has_offset = EDGES[edges.tag].lookups
            translated += records.with_no_offset(edges, []) if has_offset else [edges]
    builder = Builder(path, merged(translated), "g2o", repair_information=False)
    builder.graph.notes += contents.notes
    builder.add_variables()
    builder.add_factors()
    for table in (table for table in tables if table.tag == RANGE_TAG):
        _add_ranges(builder, table)
    builder.remember(format="pyfg", tables=tuple(merged(times)))
    if options.anchors:
        anchor(builder.graph)
    return builder.graph
