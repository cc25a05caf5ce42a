"""Reads several robots' files as one graph."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from factree.core.anchors import is_pose
from factree.core.graph import Graph
from factree.core.overlap import colliding_pose
from factree.errors import FactreeError, FormatError, InvalidValueError
from factree.factors.projection import DEPTHS
from factree.io.formats import read_graph
from factree.io.g2o.anchors import anchor
from factree.io.g2o.source import Source
from factree.io.options import ReadOptions


def _read_one(path: Path, options: ReadOptions) -> Graph:
    graph = read_graph(path, options._replace(anchors=False))
    has_cameras = any(key.form.residual.kind in DEPTHS for key in graph.groups)
    if has_cameras or not isinstance(graph.source, Source):
        raise FormatError(
            f"{path}: only g2o, TORO, iSAM and PyFactorGraph files without cameras are read "
            "together. Read it alone, and use graph.add(other, offset=...)."
        )
    graph.notes = [f"{path}: {note}" for note in graph.notes]
    return graph


def read_together(
    paths: list[Path], options: ReadOptions, offsets: Sequence[int] | None, same_frame: bool | None
) -> Graph:
    """Given offsets are taken at their word. Without any, ids that seem to collide are refused."""
    if not paths:
        raise InvalidValueError("The list of files is empty.")
    if offsets is not None and np.shape(offsets) != (len(paths),):
        raise InvalidValueError(f"Give one offset for each of {len(paths)} files, not {offsets}.")
    graph = Graph()
    for path, offset in zip(
        paths, itertools.repeat(0) if offsets is None else offsets, strict=False
    ):
        other = _read_one(path, options)
        if offsets is None and (pose := colliding_pose(graph, other)) is not None:
            raise FormatError(
                f"{path}: it and an earlier file both have a path through pose {pose.label}, "
                "and the two differ. If they are different robots, move their ids apart with "
                "offsets=[0, 100000] (--offsets 0,100000). If the poses are the same, give zeros."
            )
        try:
            graph.add(other, offset=offset, same_frame=same_frame)
        except FactreeError as error:
            raise type(error)(f"{path}: {error}") from None
    fixed = [pose for keys in anchor(graph) for pose in keys if is_pose(pose.family)]
    if len(fixed) > 1 and not same_frame:
        graph.provisional_anchors = [*graph.provisional_anchors, *fixed]
    return graph
