"""COLMAP models. A rank's part is a model too: all the images, with a share of their features."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.machines import RankProcesses
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import Namesakes, Route, announced, even_share, funnelled
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError
from factree.io.colmap import binary, reader, text, writer
from factree.io.colmap.model import Image, Model, Points, joined_points
from factree.io.colmap.replacement import replace_files


def _slices(points: Points, bounds: NDArray[Any]) -> Iterator[Points]:
    entries = np.append(0, points[0]["length"].astype(np.intp).cumsum())
    for first, end in itertools.pairwise(bounds):
        yield points[0][first:end].copy(), points[1][entries[first] : entries[end]].copy()


def _share_of_points(ranks: Ranks, points: Points) -> Points:
    rows, entries = even_share(ranks, points[0]["length"])
    return points[0][rows].copy(), points[1][entries].copy()


def _shares_of_images(
    ranks: Ranks, folder: Path, images: Iterator[Image], tracks: NDArray[np.uint32]
) -> Iterator[Image]:
    """The images, with the features in this rank's tracks. Untracked ones go round-robin."""
    order = np.argsort(tracks[:, 0], kind="stable")
    labels = tracks[order, 0]
    indices = tracks[order, 1]
    for row, image in enumerate(images):
        label = np.uint32(image.id)
        is_named = np.zeros(len(image.features))
        named = indices[labels.searchsorted(label) : labels.searchsorted(label, "right")]
        if len(named) and named.max() >= len(is_named):
            raise reader.missing_feature(folder, image.id, named.max(), len(is_named))
        is_named[named] = 1
        is_left = ranks.add_up(is_named.copy()) == 0
        own = np.flatnonzero(is_named + is_left * (row % ranks.size == ranks.rank))
        yield image._replace(features=image.features[own], indices=own.astype(np.uint32))


def read_colmap_part(ranks: Ranks, path: Path) -> Graph:
    def first_rank_reads() -> Iterator[Any]:
        folder, is_binary = reader.find_model(path)
        files = binary if is_binary else text
        yield folder, is_binary, files.read_cameras(folder), files.read_rigs(folder)

    folder, is_binary, cameras, rigs = next(announced(ranks, first_rank_reads()))
    files = binary if is_binary else text
    shares = [_share_of_points(ranks, p) for p in announced(ranks, files.read_points(folder))]
    counts = [len(some) for some, _ in shares]
    points, tracks = joined_points(shares)
    del shares
    ids = np.unique(points["id"])
    if (repeats := Namesakes(ranks, ids).reduce(np.add, np.ones(len(ids), int)) > 1).any():
        raise FormatError(f"{folder}: two points have the id {ids[repeats][0]}.")
    images = _shares_of_images(ranks, folder, announced(ranks, files.read_images(folder)), tracks)
    model = Model(cameras, list(images), points, tracks, *rigs)
    return reader.graph_of(model, folder, is_binary, RankProcesses(ranks), counts)


def _whole_images(ranks: Ranks, model: Model) -> Iterator[tuple[int, Image]]:
    """This rank's round-robin share of the images, with all their features and their rows."""
    rows = np.arange(len(model.images)).repeat([len(image.features) for image in model.images])
    shares = (image.indices for image in model.images if image.indices is not None)
    route = Route(ranks, rows % ranks.size)
    keys = route.send((rows << 32) + np.concatenate([np.empty(0, np.uint32), *shares]))
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    features = route.send(reader.all_features(model))[order]
    for row in range(ranks.rank, len(model.images), ranks.size):
        first, end = keys.searchsorted([row << 32, (row + 1) << 32])
        if (keys[first:end] != (row << 32) + np.arange(end - first)).any():
            raise FormatError("The ranks' graphs are not the parts of one model.")
        yield row, model.images[row]._replace(features=features[first:end], indices=None)


def write_colmap_parts(
    ranks: Ranks, folder: Path, problem: Problem, source: reader.Source, is_binary: bool
) -> list[str]:
    notes: list[str] = []
    model = writer.updated_model(source, problem, notes)
    files_of, suffix = (binary.binary_files, ".bin") if is_binary else (text.text_files, ".txt")
    contents = files_of(model)

    def join(name: str, count: float, parts: Iterator[tuple[int, Model]]) -> None:
        """In both forms, a file's first piece is its header and the rest are its entries."""
        header = struct.pack("<Q", int(count)) if is_binary else next(contents[name])
        pieces = ((k, b"".join(list(files_of(part)[name])[1:])) for k, part in parts)
        contents[name] = itertools.chain([header], funnelled(ranks, pieces))

    images = ((row, model._replace(images=[image])) for row, image in _whole_images(ranks, model))
    join("images" + suffix, len(model.images), images)
    written = np.flatnonzero(np.isin(source.model.points["id"], model.points["id"]))
    bounds = written.searchsorted(np.cumsum([0, *(source.shares or [])]))
    shares = _slices((model.points, model.tracks), bounds)
    points = (model._replace(points=some, tracks=tracks) for some, tracks in shares)
    join("points3D" + suffix, ranks.total(len(model.points)), enumerate(points))
    if ranks.rank == 0:
        replace_files(folder, contents)
    else:
        list(itertools.chain(contents["images" + suffix], contents["points3D" + suffix]))
    return notes
