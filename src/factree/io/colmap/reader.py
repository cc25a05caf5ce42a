"""Builds a graph from a COLMAP model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import GroupKey
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.problem import Problem
from factree.core.table import VariableTable
from factree.core.variables import Keys, Variables
from factree.errors import FormatError
from factree.factors.projection import projection, rig_projection
from factree.geometry.cameras import MODELS
from factree.geometry.rotation import QUATERNION_TOLERANCE
from factree.geometry.spatial import SE3
from factree.initialize.cheirality import behind_camera
from factree.io.bundle import POINT, notes_on_underobserved
from factree.io.colmap import binary, text
from factree.io.colmap.model import (
    CAMERA_SENSOR,
    FEATURE,
    NO_POINT,
    Model,
    Motion,
    joined_points,
    joined_records,
    poses_of,
)
from factree.io.colmap.replacement import finish_replacement
from factree.io.options import ReadOptions
from factree.linear.schur.processes import ALONE, Processes
from factree.runtime.arrays import Floats

POSE = Variables("pose", SE3)
OFFSET = Variables("offset", SE3)
PARTS = ("cameras", "images", "points3D", "rigs", "frames")


class Source(NamedTuple):
    """What a graph keeps of its model besides its variables and factors."""

    model: Model
    is_binary: bool
    families: dict[str, Variables]  # by camera model
    pose_ids: list[int]  # by image: its frame's id, or its own
    has_offset: list[bool]  # by image
    entries: dict[GroupKey, NDArray[np.intp]]  # of the tracks, for each factor
    is_left_out: NDArray[np.bool_]  # by entry of the tracks
    values: Floats  # as they were read
    format: str = "colmap"
    shares: list[int] | None = None  # of one rank: its count of points from each piece of the file

    def extras(self) -> list[str]:
        lost = "image names, image sizes, colours, errors and features without a point"
        behind = f"{self.is_left_out.sum():,} observations behind their cameras are not carried."
        return [f"COLMAP's {lost} are not carried.", *[behind] * bool(self.is_left_out.any())]


def _rows(known: Any, wanted: Any, folder: Path, what: str, referrer: str) -> NDArray[np.intp]:
    """Where each wanted id is among the known ones, which must be distinct."""
    known = np.array(known, np.uint64)
    wanted = np.ascontiguousarray(wanted, np.uint64)
    table = VariableTable(POINT)
    if (repeats := table.include(known) != np.arange(len(known))).any():
        raise FormatError(f"{folder}: two {what}s have the id {known[repeats][0]}.")
    rows = table.find(wanted).astype(np.intp)
    if (absent := rows < 0).any():
        raise FormatError(
            f"{folder}: {referrer} names {what} {wanted[absent][0]}, which is not there."
        )
    return rows


def _poses(ids: Sequence[int], motions: Sequence[Motion], folder: Path, what: str) -> SE3:
    numbers = np.reshape(motions, (-1, 7))
    with np.errstate(all="ignore"):
        is_unit = abs(np.linalg.norm(numbers[:, :4], axis=1) - 1) < QUATERNION_TOLERANCE
    if not (is_rigid := is_unit & (abs(numbers) < 1e150).all(axis=1)).all():
        label = ids[int(is_rigid.argmin())]
        motion = motions[int(is_rigid.argmin())]
        raise FormatError(f"{folder}: the pose of {what} {label} is no rigid motion: {motion}.")
    return poses_of(motions)


def _set_cameras(graph: Graph, model: Model, folder: Path) -> dict[str, Variables]:
    kinds = {entry.model: MODELS[entry.model] for entry in model.cameras}
    families = {}
    for name, kind in kinds.items():
        family = families[name] = Variables(
            f"camera_{name.lower()}" if len(kinds) > 1 else "camera", kind
        )
        own = [entry for entry in model.cameras if entry.model == name]
        numbers = np.array([entry.params for entry in own])
        if not (is_finite := np.isfinite(numbers).all(axis=1)).all():
            raise FormatError(
                f"{folder}: camera {own[is_finite.argmin()].id} holds NaN or infinity."
            )
        keys = family[[entry.id for entry in own]]
        graph.set(keys, numbers)
        graph.fix(keys, list(map(kind.names.index, kind.image_names)))
    return families


def _set_poses(graph: Graph, model: Model, folder: Path) -> tuple[list[int], list[bool]]:
    """Returns each image's pose, and whether its camera is offset from that."""
    if model.frames is None or model.rigs is None:
        ids = [image.id for image in model.images]
        graph.set(POSE[ids], _poses(ids, [image.motion for image in model.images], folder, "image"))
        return ids, [False] * len(ids)
    frames = model.frames
    ids = [frame.id for frame in model.frames]
    _rows(ids, [], folder, "frame", "")
    _rows([rig.id for rig in model.rigs], [f.rig_id for f in frames], folder, "rig", "a frame")
    graph.set(POSE[ids], _poses(ids, [frame.motion for frame in frames], folder, "frame"))
    mounted = [s for rig in model.rigs for s in rig.sensors[1:] if s.kind == CAMERA_SENSOR]
    if offsets := {sensor.id: sensor.motion for sensor in mounted if sensor.motion is not None}:
        graph.set(
            OFFSET[list(offsets)], _poses(list(offsets), list(offsets.values()), folder, "sensor")
        )
    frame_of = {d[2]: frame for frame in frames for d in frame.data if d[0] == CAMERA_SENSOR}
    leaders = {(rig.id, *sensor[:2]) for rig in model.rigs for sensor in rig.sensors[:1]}
    has_offset = []
    for image in model.images:
        if image.id not in frame_of:
            raise FormatError(f"{folder}: image {image.id} is in no frame.")
        has_offset.append(
            (frame_of[image.id].rig_id, CAMERA_SENSOR, image.camera_id) not in leaders
        )
        if has_offset[-1] and image.camera_id not in offsets:
            raise FormatError(f"{folder}: camera {image.camera_id} has no pose in its rig.")
    return [frame_of[image.id].id for image in model.images], has_offset


def missing_feature(folder: Path, image: int, index: int, count: int) -> FormatError:
    return FormatError(
        f"{folder}: a track names feature {index} of image {image}, which has {count:,}."
    )


def feature_places(model: Model, folder: Path) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """For each entry of the tracks: its image's row, and its place among all images' features."""
    rows = _rows(
        [image.id for image in model.images], model.tracks[:, 0], folder, "image", "a track"
    )
    counts = np.array([len(image.features) for image in model.images], np.intp)
    if shares := [image.indices for image in model.images if image.indices is not None]:
        sorted_keys = np.concatenate(shares) + (np.arange(len(shares)) << 32).repeat(counts)
        return rows, sorted_keys.searchsorted(model.tracks[:, 1] + (rows << 32))
    if (beyond := model.tracks[:, 1] >= counts[rows]).any():
        image, index = model.tracks[beyond.argmax()]
        raise missing_feature(folder, image, index, counts[rows[beyond.argmax()]])
    return rows, (counts.cumsum() - counts)[rows] + model.tracks[:, 1]


def all_features(model: Model) -> NDArray[Any]:
    return joined_records((image.features for image in model.images), FEATURE)


def _observations(
    graph: Graph, model: Model, folder: Path, processes: Processes
) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    """Sets the points. Returns each observation's image row, point id and pixel."""
    points = model.points
    rows, places = feature_places(model, folder)
    features = all_features(model)
    _rows(points["id"], [], folder, "point", "")
    if not (is_finite := np.isfinite(points["place"]).all(axis=1)).all():
        raise FormatError(
            f"{folder}: point {points['id'][is_finite.argmin()]} holds NaN or infinity."
        )
    graph.set(POINT[points["id"]], points["place"])
    point_rows = np.arange(len(points)).repeat(points["length"].astype(np.intp))
    ids = points["id"].take(point_rows)
    seen = features.take(places)
    pixels = np.column_stack([*seen["pixel"].T])
    is_finite = np.isfinite(pixels)
    if (wrong := (seen["point"].view("<u8") != ids) | ~is_finite[:, 0] | ~is_finite[:, 1]).any():
        at = wrong.argmax()
        raise FormatError(
            f"{folder}: the track of point {ids[at]} names feature {model.tracks[at, 1]} of image "
            f"{model.tracks[at, 0]}, which is of point {seen['point'][at]} at {seen['pixel'][at]}."
        )
    if (untracked := int(processes.total(np.sum(features["point"] != NO_POINT) - len(ids)))) > 0:
        if processes.total(len(points)) == 0:
            raise FormatError(
                f"{folder}: points3D is empty, but {untracked:,} features name a point."
            )
        graph.notes.append(
            f"{untracked:,} features name a point but are in no track. Is points3D cut short?"
        )
    graph.notes += notes_on_underobserved(
        rows, len(model.images), point_rows, len(points), processes
    )
    return rows, ids, pixels


def find_model(path: Path) -> tuple[Path, bool]:
    """The folder of a model that is named by itself or by one of its files, and if it is binary."""
    finish_replacement(path if path.is_dir() else path.parent)
    if not path.is_dir():
        return path.parent, path.suffix == ".bin"
    for suffix in (".bin", ".txt"):  # the order in which COLMAP looks
        if all((path / f"{part}{suffix}").exists() for part in PARTS[:3]):
            return path, suffix == ".bin"
    inner = sorted(
        file.parent
        for depth in ("[!.]*", "[!.]*/[!.]*")
        for file in path.glob(f"{depth}/points3D.*")
    )
    raise FormatError(
        f"{path}: a COLMAP model needs cameras, images and points3D, all .bin or all .txt."
        + (f" Did you mean {inner[0]}?" if inner else "")
    )


def read_colmap(path: Path, _chunks: Iterable[bytes], _: ReadOptions) -> Graph:
    folder, is_binary = find_model(path)
    files = binary if is_binary else text
    cameras = files.read_cameras(folder)
    images = list(files.read_images(folder))
    points = joined_points(files.read_points(folder))
    return graph_of(Model(cameras, images, *points, *files.read_rigs(folder)), folder, is_binary)


def graph_of(
    model: Model,
    folder: Path,
    is_binary: bool,
    processes: Processes = ALONE,
    shares: list[int] | None = None,
) -> Graph:
    graph = Graph()
    camera_ids = np.array([image.camera_id for image in model.images], np.uint64)
    camera_rows = _rows(
        [entry.id for entry in model.cameras], camera_ids, folder, "camera", "an image"
    )
    pose_ids, has_offset = _set_poses(graph, model, folder)
    families = _set_cameras(graph, model, folder)
    rows, point_ids, pixels = _observations(graph, model, folder, processes)
    graph.notes.append("The principal points are fixed, as COLMAP has them by default.")

    forms = [(model.cameras[row].model, o) for row, o in zip(camera_rows, has_offset, strict=True)]
    entries = {}
    is_left_out = np.zeros(len(rows), np.bool_)
    noise = Noise.sigma(1.0)
    for form in dict.fromkeys(forms):
        own = np.flatnonzero(np.array([other == form for other in forms])[rows])
        if len(own) == 0:
            continue
        camera_model, is_on_rig = form
        images, seen = (rows, point_ids) if len(own) == len(rows) else (rows[own], point_ids[own])
        poses = Keys(POSE, POSE[pose_ids].ids[images])
        cameras = camera_ids[images]
        rest = Keys(families[camera_model], cameras), Keys(POINT, seen), pixels.take(own, axis=0)
        if is_on_rig:
            handle = graph.add(rig_projection(poses, OFFSET[cameras], *rest, noise=noise))
        else:
            handle = graph.add(projection(poses, *rest, noise=noise))
        entries[handle.group.key] = own
        is_left_out[own] = behind_camera(graph, handle)
        if is_left_out[own].any():
            graph.remove(handle[is_left_out[own]])
    if behind := int(processes.total(is_left_out.sum())):
        graph.notes.append(
            f"{behind:,} observations of points that are not in front of the camera "
            "take no part in a solve. A COLMAP model that is written keeps them."
        )
    graph.source = Source(
        model,
        is_binary,
        families,
        pose_ids,
        has_offset,
        entries,
        is_left_out,
        Problem.of(graph).values,
        shares=shares,
    )
    return graph
