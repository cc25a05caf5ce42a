"""Writes a COLMAP model: the one that was read, with new values, or one made from a scene."""

import errno
import functools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.core.file_source import FileSource, own_source
from factree.core.problem import Batch, Problem
from factree.core.variables import Keys
from factree.errors import FormatError
from factree.factors.projection import DEPTHS
from factree.io.bundle import POINT
from factree.io.colmap import model as files
from factree.io.colmap.binary import binary_files
from factree.io.colmap.model import CAMERA_SENSOR, NO_POINT, CameraEntry, Image, Model, motions_of
from factree.io.colmap.reader import OFFSET, PARTS, POSE, Source, all_features, feature_places
from factree.io.colmap.replacement import replace_files
from factree.io.colmap.text import text_files
from factree.io.scene import Scene, fixes_lost, scene_of, weights_lost
from factree.io.text.plain import ranks_within
from factree.runtime.arrays import Floats

_UNKNOWN_ERROR = -1.0


def _values(problem: Problem, keys: Keys) -> Any:
    family, rows = problem.locate(keys)
    return family.space.from_rows(family.rows_in(problem.values)[rows.reshape(keys.ids.shape)])


def _with_values(source: Source, problem: Problem) -> Model:
    model = source.model

    def motion(keys: Keys, offset: Keys | None = None) -> list[float]:
        pose = _values(problem, keys)
        found: list[float] = motions_of(
            pose if offset is None else pose @ _values(problem, offset)
        ).tolist()
        return found

    cameras = [
        entry._replace(params=_values(problem, source.families[entry.model][entry.id]).components)
        for entry in model.cameras
    ]
    images = [
        image._replace(motion=motion(POSE[pose], OFFSET[image.camera_id] if is_offset else None))
        for image, pose, is_offset in zip(
            model.images, source.pose_ids, source.has_offset, strict=True
        )
    ]
    points = model.points.copy()
    points["place"] = _values(problem, POINT[points["id"]])
    model = model._replace(cameras=cameras, images=images, points=points)
    if model.rigs is None or model.frames is None:
        return model
    rigs = [
        rig._replace(
            sensors=[
                s._replace(motion=motion(OFFSET[s.id]))
                if s.kind == CAMERA_SENSOR and s.motion
                else s
                for s in rig.sensors
            ]
        )
        for rig in model.rigs
    ]
    frames = [frame._replace(motion=motion(POSE[frame.id])) for frame in model.frames]
    return model._replace(rigs=rigs, frames=frames)


def _set_errors(points: Any, point_rows: Any, distances: Any) -> None:
    """A point's error is its mean distance from its pixels."""
    point_rows = point_rows[np.isfinite(distances)]
    distances = distances[np.isfinite(distances)]
    counts, totals = (np.bincount(point_rows, terms, len(points)) for terms in (None, distances))
    points["error"] = np.where(counts > 0, totals / np.maximum(counts, 1), points["error"])


def _entries_of(batch: Batch, source: Source, pixels: Floats) -> NDArray[np.intp] | None:
    """Each factor's entry in the tracks, if they are all observations that were read."""
    entries = source.entries.get(batch.group.key)
    if entries is None or len(entries) != batch.group.count:
        return None
    entries = entries[batch.rows_in_group]
    pairs = zip(batch.columns.arguments[-1].T, pixels.T, strict=True)
    return entries if all((mine == read[entries]).all() for mine, read in pairs) else None


def updated_model(source: Source, problem: Problem, notes: list[str]) -> Model:
    """The model that was read, with the graph's values and less the observations removed."""
    is_kept = source.is_left_out.copy()
    distances = np.full(len(source.is_left_out), np.nan)
    places = feature_places(source.model, Path())[1]
    pixels = all_features(source.model).take(places)["pixel"]
    for batch in problem.batches:
        if (entries := _entries_of(batch, source, pixels)) is not None:
            is_kept[entries] = True
            errors = batch.evaluate(problem.values, "residual")
            distances[entries] = np.sqrt(np.einsum("ij,ij->i", errors, errors))
        elif batch.form.residual.kind in DEPTHS:
            raise FormatError(
                "The observations of this graph are no longer those of the model it was read from. "
                "To write a new model, with no names or colours, set graph.source = None."
            )
        else:
            notes.append(f"The {batch.count:,} {batch.form.residual.name} factors are not carried.")
    if is_kept.all() and np.array_equal(problem.values, source.values):
        return source.model
    if POINT.name in problem.families and problem.families[POINT.name].count > len(
        source.model.points
    ):
        notes.append("The points that were added, which no image sees, are not carried.")
    model = _with_values(source, problem)
    point_rows = np.arange(len(model.points)).repeat(model.points["length"].astype(np.intp))
    _set_errors(model.points, point_rows, distances)
    return model if is_kept.all() else _with_entries(model, is_kept, point_rows, places, notes)


def _with_entries(
    model: Model, is_kept: NDArray[np.bool_], point_rows: Any, places: Any, notes: list[str]
) -> Model:
    """Keep only some entries of the tracks. As in COLMAP, a track cut below two is dropped."""
    lengths = np.bincount(point_rows[is_kept], minlength=len(model.points))
    stays = (lengths > 1) | (lengths == model.points["length"])
    if not stays.all():
        notes.append(f"{np.sum(~stays):,} points left with under two observations are not carried.")
    is_kept = is_kept & stays[point_rows]
    features = all_features(model)
    points = model.points[stays]
    features["point"][places[~is_kept]] = NO_POINT
    parts = np.split(features, np.cumsum([len(image.features) for image in model.images])[:-1])
    images = [image._replace(features=own) for image, own in zip(model.images, parts, strict=True)]
    points["length"] = lengths[stays]
    return model._replace(images=images, points=points, tracks=model.tracks[is_kept])


def _new_model(scene: Scene, problem: Problem, notes: list[str]) -> Model:
    notes.append("COLMAP's image names, image sizes and colours are made up.")
    labels = [scene.image_ids, scene.camera_ids, scene.point_ids]
    for index, (what, end) in enumerate(
        {"images": 2**31, "cameras": 2**31, "points": 2**53}.items()
    ):
        if labels[index].max() >= end:
            notes.append(f"The ids of the {what} are too large to carry; they count from 1.")
            labels[index] = np.arange(1, len(labels[index]) + 1, dtype=np.uint64)
    image_ids, camera_ids, point_ids = labels
    cameras = [
        CameraEntry(
            label,
            camera.model,
            camera.components,
            *(int(np.clip(length, 1, 2**31)) for length in camera.image_size()),
        )
        for label, camera in zip(camera_ids.tolist(), scene.cameras, strict=True)
    ]
    features = np.empty(len(scene.pixels), files.FEATURE)
    features["pixel"] = scene.pixels
    features["point"] = point_ids[scene.point_rows]
    ends = np.bincount(scene.image_rows, minlength=len(image_ids)).cumsum()
    parts = np.split(features[np.argsort(scene.image_rows, kind="stable")], ends[:-1])
    entries = (
        image_ids.tolist(),
        motions_of(scene.poses).tolist(),
        camera_ids[scene.camera_rows].tolist(),
    )
    images = [
        Image(label, motion, camera, b"%06d.jpg" % label, own)
        for label, motion, camera, own in zip(*entries, parts, strict=True)
    ]
    points = np.zeros(len(point_ids), files.POINT)
    points["id"] = point_ids
    points["place"] = scene.points
    points["error"] = _UNKNOWN_ERROR
    points["length"] = np.bincount(scene.point_rows, minlength=len(points))
    if lone := np.sum(points["length"] == 1):
        notes.append(f"{lone:,} points are seen once, which COLMAP's bundle adjuster refuses.")
    residuals = np.concatenate([b.evaluate(problem.values, "residual") for b in problem.batches])
    _set_errors(points, scene.point_rows, np.linalg.norm(residuals, axis=1))
    tracks = np.column_stack([image_ids[scene.image_rows], ranks_within(scene.image_rows)])
    return Model(
        cameras,
        images,
        points,
        tracks[np.argsort(scene.point_rows, kind="stable")].astype(np.uint32),
    )


def _check_folder(folder: Path, is_binary: bool, *, has_rigs: bool) -> None:
    """Refuse a folder in which COLMAP would mix a new model's files with others."""
    names = {part + (".bin" if is_binary else ".txt") for part in PARTS[: 5 if has_rigs else 3]}
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "A COLMAP model needs a folder", str(folder))
    known = (f"{part}{suffix}" for suffix in (".bin", ".txt") for part in PARTS)
    if stale := [name for name in known if name not in names and (folder / name).exists()]:
        raise FormatError(
            f"{folder} holds {stale[0]} of another model, which would not be replaced. "
            "Remove that model, or choose another folder."
        )


def choose_encoding(folder: Path, source: FileSource | None, format: str) -> str:
    """Plain "colmap" is binary, unless the model was read from text. Checks the folder too."""
    own = source if isinstance(source, Source) else None
    if format == "colmap":
        format = "colmap-text" if own and not own.is_binary else "colmap-binary"
    has_rigs = own is not None and own.model.rigs is not None
    _check_folder(folder, format == "colmap-binary", has_rigs=has_rigs)
    return format


def _write(
    folder: Path, problem: Problem, source: FileSource | None, *, is_binary: bool
) -> list[str]:
    notes: list[str] = []
    if own := own_source(source, Source, notes):
        model = updated_model(own, problem, notes)
    else:
        model = _new_model(scene_of(problem, "COLMAP", notes), problem, notes)
        notes += fixes_lost(problem)
    if any(image.indices is not None for image in model.images):
        raise FormatError(f"{folder}: this graph is one rank's part of a model. Pass comm= too.")
    replace_files(folder, binary_files(model) if is_binary else text_files(model))
    return notes + weights_lost(problem)


write_text = functools.partial(_write, is_binary=False)
write_binary = functools.partial(_write, is_binary=True)
