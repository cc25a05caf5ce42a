"""g2o's bundle adjustment records, whose intrinsics become fixed variables.

Both edges name the point first. VERTEX_CAM holds the camera's pose in the world, and so does
VERTEX_SE3:EXPMAP for the g2o library; g2opy reads and writes that record's inverse.
"""

from pathlib import Path
from typing import Any

import numpy as np

from factree.batch.viewing import behind_camera, projections
from factree.elimination.graph import NONE
from factree.errors import FormatError
from factree.geometry.cameras import PinholeCamera, SimplePinholeCamera
from factree.io import g2o_records as records
from factree.io.g2o_records import CAMERA_EDGE_TAG, CAMERA_TAG, LENS_EDGE_TAG, LENS_TAG, Source
from factree.io.plain import lines_of
from factree.io.scene import information_of, lenses_of, scene_of
from factree.io.streams import replacing
from factree.io.tagged import Table
from factree.model.graph import Graph
from factree.model.problem import Problem
from factree.model.table import HAS_VALUE
from factree.model.variables import Keys, Variables

_G2OPY = "world to camera, as in g2opy"


def add_cameras(graph: Graph, table: Table, is_only_kind: bool) -> Variables:
    """From either record that holds intrinsics, whose last number is a stereo baseline."""
    kind = SimplePinholeCamera if table.tag == LENS_TAG else PinholeCamera
    family = Variables("camera" if is_only_kind else f"camera_{kind.model.lower()}", kind)
    keys = family[table.ids[:, 0]]
    graph.set(keys, table.numbers[:, -1 - kind.size : -1])
    graph.fix(keys)
    baselines = tuple(zip(keys.ids.tolist(), table.numbers[:, -1].tolist(), strict=True))
    graph.source = graph.source._replace(baselines=graph.source.baselines + baselines)
    return family


def cameras_of(graph: Graph, family: Variables | None, table: Table, path: Path) -> Keys:
    """The intrinsics of some edges: their last id names those."""
    ids, tag = (
        np.ascontiguousarray(table.ids[:, -1]),
        LENS_TAG if table.tag == LENS_EDGE_TAG else CAMERA_TAG,
    )
    absent = (
        np.ones(len(ids), np.bool_)
        if family is None
        else graph.tables[family.name].find(ids) == NONE
    )
    if family is None or absent.any():
        raise FormatError(
            f"{path}:{table.lines[absent][0]}: no {tag} record has the id {ids[absent][0]}."
        )
    return family[ids]


def _median_miss(graph: Graph) -> float:
    problem = Problem.of(graph)
    misses = [batch.evaluate(problem.values, "residual") for batch in projections(problem)]
    return float(np.median(np.nan_to_num(abs(np.concatenate(misses)), nan=1e100)))


def orient_views(graph: Graph, views: Keys, dialect: str | None) -> None:
    """Invert the poses of VERTEX_SE3:EXPMAP records, unless the file is the g2o library's.

    That is told by its old tag for points, or by pixels that fit twice as well.
    """
    poses, inverts = graph[views], dialect == "g2opy"
    if dialect is None and graph.source.point_tag != records.OLD_POINT_TAG:
        as_written = _median_miss(graph)
        graph.set(views, poses.inverse())
        inverts = not 2 * as_written < _median_miss(graph)
    graph.set(views, poses.inverse() if inverts else poses)
    graph.source = graph.source._replace(inverts_views=inverts)
    if dialect is None:
        meaning, other = (_G2OPY, "g2o") if inverts else ("camera to world, as in g2o", "g2opy")
        graph.notes.append(f"Read {records.VIEW_TAG} as {meaning}. The other dialect is {other}.")


def leave_out_behind(graph: Graph, handle: Any) -> None:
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
    is_new, source = source is None, source or Source("g2o", {}, None)
    if is_new:
        notes.append("g2o's intrinsics are constants, and it fixes no single components.")
    known = dict(source.baselines)
    baselines = [known.get(label, 0.0) for label in scene.camera_ids.tolist()]
    lenses, pose_ids, point_ids = (
        np.column_stack([lenses, baselines]),
        scene.image_ids,
        scene.point_ids,
    )
    if len(np.intersect1d(pose_ids, point_ids)):
        notes.append("g2o has one set of ids, so the poses count from 0 and the points follow.")
        ids = np.arange(len(pose_ids) + len(point_ids), dtype=np.uint64)
        pose_ids, point_ids = ids[: len(pose_ids)], ids[len(pose_ids) :]
    ends = [point_ids[scene.point_rows], pose_ids[scene.image_rows]]
    poses = pose_ids[:, np.newaxis], scene.poses.to_xyz_xyzw()
    if any("fx" in camera.names for camera in scene.cameras):
        edge_tag, parts = (
            CAMERA_EDGE_TAG,
            [lines_of(*poses, lenses[scene.camera_rows], tag=CAMERA_TAG)],
        )
    else:
        views = scene.poses.inverse() if source.inverts_views else scene.poses
        if is_new:
            notes.append(f"{records.VIEW_TAG} is written {_G2OPY}; the g2o library inverts it.")
        edge_tag, parts = (
            LENS_EDGE_TAG,
            [
                lines_of(scene.camera_ids[:, np.newaxis], lenses[:, 1:], tag=LENS_TAG),
                lines_of(poses[0], views.to_xyz_xyzw(), tag=records.VIEW_TAG),
            ],
        )
        ends.append(scene.camera_ids[scene.camera_rows[scene.image_rows]])
    information = np.concatenate(
        [
            np.broadcast_to(records.to_triangles(information_of(b)), (b.count, 3))
            for b in problem.batches
        ]
    )
    fixed = np.append(pose_ids[scene.fixed_images], point_ids[scene.fixed_points])
    parts += [
        lines_of(point_ids[:, np.newaxis], scene.points, tag=source.point_tag),
        lines_of(fixed[:, np.newaxis], tag=records.FIX_TAG),
        lines_of(np.column_stack(ends), scene.pixels, information, tag=edge_tag),
    ]
    with replacing(path) as stream:
        for part in parts:
            stream.writelines(part)
