"""What the writers take for granted of a graph's source, which an edited archive may not have.

A check may fail with any exception that the container takes for damage.
"""

from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from factree.core.mixture import Mixtures, is_mixture
from factree.core.problem import Batch
from factree.factors.projection import DEPTHS
from factree.io.archive.container import require
from factree.io.g2o import records
from factree.io.g2o import source as g2o
from factree.io.g2o.information import triangle_count
from factree.io.streams import MOST_CHARACTERS
from factree.io.text.tagged import Syntax, Table


def _is_array(item: Any, kind: Any, *shape: int | None) -> bool:
    """None in `shape` is any length."""
    return (
        isinstance(item, np.ndarray)
        and np.issubdtype(item.dtype, kind)
        and item.dtype.isnative
        and item.ndim == len(shape)
        and all(wanted in (None, length) for wanted, length in zip(shape, item.shape, strict=True))
    )


def _are_ids(items: Any) -> bool:
    return all(type(item) is int and 0 <= item < 2**64 for item in items)


def _are_numbers(items: Any) -> bool:
    return all(type(item) in (int, float) and np.isfinite(float(item)) for item in items)


def check_records(batch: Batch) -> None:
    """The lines and numbers that factors from a g2o file keep, to be written back."""
    if (origin := batch.group.key.origin) is None or (lines := batch.columns.line) is None:
        return
    kept = batch.columns.kept
    what = f"its {origin.tag} text"
    syntax = (records.SYNTAXES | {records.RANGE_TAG: Syntax(2, (2,))})[origin.tag]
    require(isinstance(origin.path, str) and _is_array(lines, np.int64, batch.count, 1), what)
    require(lines.min() >= 0 and lines.max() <= MOST_CHARACTERS, what)
    require(all(c.dtype in (np.float64, np.uint64) and np.isfinite(c).all() for c in kept), what)
    widths = [column.shape[1] for column in kept]
    if origin.tag in records.MIXTURES:
        edge = records.EDGES[records.MIXTURES[origin.tag]]
        each = [edge.encoding.width, triangle_count(edge.size)]
        require(is_mixture(batch) and widths == each * len(Mixtures(batch)), what)
    elif batch.form.residual.kind not in DEPTHS:  # those are written from their values
        width = syntax.id_count + syntax.number_counts[0]
        require(len(batch.variables) + sum(widths) == width, what)


def _check_g2o(source: g2o.Source) -> None:
    offsets = source.offsets
    extras = source.vertex_extras
    require(source.dialect in ("g2o", "gtsam"), "its dialect")
    require(source.point_tag in ("VERTEX_TRACKXYZ", records.OLD_POINT_TAG), "its tag for points")
    require(isinstance(offsets, dict) and _are_ids(offsets), "a sensor offset")
    require(all(len(own) == 7 and _are_numbers(own) for own in offsets.values()), "a sensor offset")
    for label, baseline in source.baselines:
        require(_are_ids([label]) and _are_numbers([baseline]), "a stereo baseline")
    require(all(isinstance(tag, str) for tag in source.sensor_tags), "a sensor's tag")
    widths = {tag: len(vertex.extra) for tag, vertex in records.VERTICES.items()}
    widths |= records.PARAMETER_WIDTHS | {g2o.POSE_TIMES: 1, g2o.EDGE_TIMES: 1}
    for table in (*source.tables, *([] if extras is None else [extras])):
        require(isinstance(table, Table) and _is_array(table.ids, np.uint64, None, 1), "a record")
        require(_is_array(table.numbers, np.float64, len(table.ids), widths[table.tag]), "a record")
        require(np.isfinite(table.numbers).all(), "a record")


def _check_bundler(source: Any) -> None:
    from factree.io.bundler import Source

    require(isinstance(source, Source), "its source")
    require(_is_array(source.colours, np.integer, None, 3), "its list of colours")
    require(_is_array(source.keys, np.integer, None), "its list of keys")


def _check_model(model: Any) -> None:
    from factree.io.colmap import binary, reader
    from factree.io.colmap import model as files

    points = model.points
    tracks = model.tracks
    rigs = model.rigs or []
    frames = model.frames or []
    lists = {
        files.CameraEntry: model.cameras,
        files.Image: model.images,
        files.Rig: rigs,
        files.Frame: frames,
        files.Sensor: [sensor for rig in rigs for sensor in rig.sensors],
    }
    for kind, items in lists.items():
        is_sound = isinstance(items, list) and all(isinstance(item, kind) for item in items)
        require(is_sound, f"a COLMAP {kind.__name__}")
    require((model.rigs is None) == (model.frames is None), "its list of rigs")
    sensors = *lists[files.Sensor], *(datum for frame in frames for datum in frame.data)
    require(all(files.SENSOR_NAMES[sensor[0]] for sensor in sensors), "a sensor")
    require(_is_array(points, np.void, None) and points.dtype == files.POINT, "its list of points")
    require(_is_array(tracks, np.uint32, sum(points["length"].tolist()), 2), "its list of tracks")
    for image in model.images:
        features = image.features
        what = f"image {image.id}"
        require(_is_array(features, np.void, None) and features.dtype == files.FEATURE, what)
        require(image.indices is None or _is_array(image.indices, np.uint32, len(features)), what)
    places = reader.feature_places(model, Path("its model"))[1]
    require((places < sum(len(image.features) for image in model.images)).all(), "a track")
    # Packing them checks the type and range of every number in the lists.
    for parts in binary.binary_files(model._replace(points=points[:0], tracks=tracks[:0])).values():
        deque(parts, 0)


def _check_colmap(source: Any) -> None:
    from factree.geometry.cameras import MODELS
    from factree.io.colmap.model import Model
    from factree.io.colmap.reader import Source

    require(isinstance(source, Source) and isinstance(source.model, Model), "its source")
    _check_model(model := source.model)
    for camera in model.cameras:
        kind = MODELS[camera.model]
        family = source.families[camera.model]
        require(family.space.manifold is kind and len(camera.params) == kind.size, "a camera")
    counts = {len(source.pose_ids), len(source.has_offset), len(model.images)}
    require(len(counts) == 1 and _are_ids(source.pose_ids), "its list of poses")
    require(_is_array(source.is_left_out, np.bool_, len(model.tracks)), "its list of tracks")
    require(_is_array(source.values, np.float64, None), "its list of values")
    for key, entries in source.entries.items():
        require(key is None or key.form.residual.kind in DEPTHS, "a track")
        require(_is_array(entries, np.intp, None), "a track")
        require(((entries >= 0) & (entries < len(model.tracks))).all(), "a track")


def check_source(source: Any) -> None:
    if isinstance(source, g2o.Source):
        require(source.format in ("g2o", "pyfg"), "its source")
        _check_g2o(source)
    elif hasattr(source, "format"):  # the writers ignore any other
        {"bundler": _check_bundler, "colmap": _check_colmap}[source.format](source)
        require(source.shares is None or _are_ids(source.shares), "its list of shares")
