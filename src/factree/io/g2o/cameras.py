"""g2o's bundle adjustment records, whose intrinsics become fixed variables.

VERTEX_CAM holds the camera's pose in the world, and so does VERTEX_SE3:EXPMAP for the g2o library;
g2opy reads and writes the inverses of that record and of EDGE_SE3:EXPMAP.
"""

from pathlib import Path
from typing import Any

import numpy as np

from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys, Variables
from factree.errors import MissingValueError, UnknownVariableError
from factree.factors.projection import projection
from factree.geometry.cameras import PinholeCamera, SimplePinholeCamera
from factree.geometry.spatial import SE3
from factree.initialize.cheirality import behind_camera
from factree.io.g2o import records
from factree.io.g2o.builder import Builder
from factree.io.g2o.information import to_triangles
from factree.io.g2o.limits import foreign_records, ids_past_int
from factree.io.g2o.records import (
    CAMERA_EDGE_TAG,
    CAMERA_TAG,
    EDGES,
    LENS_EDGE_TAG,
    LENS_TAG,
    OLD_POINT_TAG,
    VIEW_TAG,
)
from factree.io.g2o.source import Source
from factree.io.scene import lenses_of, scene_of
from factree.io.streams import replacing
from factree.io.text.plain import lines_of
from factree.io.text.tagged import Table

_G2OPY = "world to camera, as in g2opy"
_INTRINSICS = {LENS_EDGE_TAG: LENS_TAG, CAMERA_EDGE_TAG: CAMERA_TAG}
_EDGES_COMPARED = 1000


def is_bundle_adjustment(tables: list[Table]) -> bool:
    """Whether the only edges are the pixels of single cameras."""
    plain = {records.FIX_TAG, *records.VERTICES, *records.PARAMETER_WIDTHS, *_INTRINSICS}
    return all(table.tag in plain for table in tables)


def _median_error(builder: Builder, tables: list[Table], *, inverted: bool) -> float:
    errors = []
    for table in tables:
        some = table.take(np.arange(0, len(table.lines), 1 + len(table.lines) // _EDGES_COMPARED))
        arguments = builder.arguments(some, edge := EDGES[table.tag])
        try:
            values = [builder.graph[item] if isinstance(item, Keys) else item for item in arguments]
        except (MissingValueError, UnknownVariableError):
            continue
        values = [item.inverse() if inverted and isinstance(item, SE3) else item for item in values]
        with np.errstate(all="ignore"):
            errors.append(abs(edge.kind.function(*values)).max(axis=1))
    return float(np.median(np.nan_to_num(np.concatenate(errors), nan=1e100))) if errors else 0.0


def _inverted(table: Table) -> Table:
    poses = records.XYZ_XYZW.read(table.numbers[:, :7]).inverse()
    return table._replace(numbers=np.hstack([poses.to_xyz_xyzw(), table.numbers[:, 7:]]))


def choose_release(builder: Builder, dialect: str | None) -> None:
    """Decide what the views mean, once the vertices are set, and which tags will be written.

    A file is the library's if it has the old tag for points, or if its edges fit twice as well so.
    """
    graph = builder.graph
    tables = builder.tables
    is_old = any(table.tag == OLD_POINT_TAG for table in tables)
    edges = [t for t in tables if t.tag in EDGES and EDGES[t.tag].pose_tag == VIEW_TAG]
    inverts = dialect == "g2opy"
    if edges and dialect is None:
        if not is_old:
            as_written = _median_error(builder, edges, inverted=False)
            inverts = not 2 * as_written < _median_error(builder, edges, inverted=True)
        meaning, other = (_G2OPY, "g2o") if inverts else ("camera to world, as in g2o", "g2opy")
        graph.notes.append(f"Read {VIEW_TAG} as {meaning}. The other dialect is {other}.")
    if edges and inverts:
        builder.each([VIEW_TAG], lambda table: builder.add_vertices(_inverted(table)))
    if is_old and dialect == "g2o":
        builder.remember(point_tag=OLD_POINT_TAG)
    elif is_old and not inverts:
        graph.notes.append(
            f"Only old releases of g2o know {OLD_POINT_TAG}, so a file that is written will be in "
            "g2opy's form. To keep the old one, pass dialect='g2o' (--dialect)."
        )
        builder.tables = [
            builder.locating(table, _inverted) if table.tag == records.VIEW_EDGE_TAG else table
            for table in tables
        ]
        inverts = True
    builder.remember(inverts_views=inverts)


def _add_cameras(builder: Builder, table: Table, is_only_kind: bool) -> Variables:
    """From either record that holds intrinsics, whose last number is a stereo baseline."""
    kind = SimplePinholeCamera if table.tag == LENS_TAG else PinholeCamera
    family = Variables("camera" if is_only_kind else f"camera_{kind.model.lower()}", kind)
    keys = family[table.ids[:, 0]]
    builder.graph.set(keys, table.numbers[:, -1 - kind.size : -1])
    builder.graph.fix(keys)
    baselines = tuple(zip(keys.ids.tolist(), table.numbers[:, -1].tolist(), strict=True))
    builder.remember(baselines=builder.source.baselines + baselines)
    return family


def add_projections(builder: Builder) -> None:
    graph = builder.graph
    holders = [table for table in builder.tables if table.tag in _INTRINSICS.values()]
    families = {table.tag: _add_cameras(builder, table, len(holders) == 1) for table in holders}
    for table in (table for table in builder.tables if table.tag in _INTRINSICS):
        edge = EDGES[table.tag]
        noise, _ = builder.weights(table, edge)
        point, pose, pixels = builder.arguments(table, edge._replace(lookups=()))
        builder.look_up(table, edge.lookups[0])  # for its refusal
        camera = families[_INTRINSICS[table.tag]][np.ascontiguousarray(table.ids[:, -1])]
        factors = projection(pose, camera, point, pixels, noise=noise)
        _leave_out_behind(graph, builder.add(table, factors, []))


def _leave_out_behind(graph: Graph, handle: Any) -> None:
    if all(_has_values(graph, keys) for keys in graph.keys_of(handle)):
        is_behind = behind_camera(graph, handle)
        if is_behind.any():
            graph.remove(handle[is_behind])
            graph.notes.append(
                f"Left out {is_behind.sum():,} {handle.name} records whose point is not in front "
                "of the camera; a file that is written will lack them."
            )


def _has_values(graph: Graph, keys: Keys) -> bool:
    table = graph.tables[keys.family.name]
    return bool((table.flags[table.find(keys.ids)] & HAS_VALUE).all())


def write_cameras(path: Path, problem: Problem, source: Source | None, notes: list[str]) -> None:
    scene = scene_of(problem, "g2o's bundle adjustment", notes)
    lenses = lenses_of(scene, ("fx", "fy", "cx", "cy"), "g2o")
    if any(batch.form.loss for batch in problem.batches):
        notes.append("The robust losses are not carried.")
    is_new = source is None
    source = source or Source("g2o", {}, None)
    if is_new:
        notes.append("g2o's intrinsics are constants, and it fixes no single components.")
    known = dict(source.baselines)
    baselines = [known.get(label, 0.0) for label in scene.camera_ids.tolist()]
    lenses = np.column_stack([lenses, baselines])
    pose_ids = scene.image_ids
    point_ids = scene.point_ids
    if len(np.intersect1d(pose_ids, point_ids)):
        notes.append("g2o has one set of ids, so the poses count from 0 and the points follow.")
        ids = np.arange(len(pose_ids) + len(point_ids), dtype=np.uint64)
        pose_ids, point_ids = np.split(ids, [len(pose_ids)])
    ends = [point_ids[scene.point_rows], pose_ids[scene.image_rows]]
    poses = pose_ids[:, np.newaxis], scene.poses.to_xyz_xyzw()
    if any("fx" in camera.names for camera in scene.cameras):
        if is_new:
            notes.append(
                f"g2opy ignores the intrinsics in {CAMERA_TAG}; the g2o library reads them."
            )
        edge_tag = CAMERA_EDGE_TAG
        parts = [lines_of(*poses, lenses[scene.camera_rows], tag=CAMERA_TAG)]
    else:
        views = scene.poses.inverse() if source.inverts_views else scene.poses
        if is_new:
            notes.append(f"{records.VIEW_TAG} is written {_G2OPY}; the g2o library inverts it.")
        edge_tag = LENS_EDGE_TAG
        parts = [
            lines_of(scene.camera_ids[:, np.newaxis], lenses[:, 1:], tag=LENS_TAG),
            lines_of(poses[0], views.to_xyz_xyzw(), tag=records.VIEW_TAG),
        ]
        ends.append(scene.camera_ids[scene.camera_rows[scene.image_rows]])
    information = np.concatenate(
        [np.broadcast_to(to_triangles(b.information()), (b.count, 3)) for b in problem.batches]
    )
    fixed = np.append(pose_ids[scene.fixed_images], point_ids[scene.fixed_points])
    parts += [
        lines_of(point_ids[:, np.newaxis], scene.points, tag=source.point_tag),
        lines_of(fixed[:, np.newaxis], tag=records.FIX_TAG),
        lines_of(np.column_stack(ends), scene.pixels, information, tag=edge_tag),
    ]
    notes += source.lost_records() + foreign_records([source.point_tag]) + ids_past_int(ends)
    with replacing(path) as stream:
        for part in parts:
            stream.writelines(part)
