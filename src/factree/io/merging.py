"""Reads several robots' files as one graph."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from factree.core.anchors import is_pose
from factree.core.between_factors import between_factors_of
from factree.core.composition import Overlap
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.core.variables import Variables
from factree.errors import FactreeError, FormatError, InvalidValueError
from factree.factors.projection import DEPTHS
from factree.io.formats import read_graph
from factree.io.g2o.anchors import anchor
from factree.io.g2o.records import Source
from factree.io.options import ReadOptions


def _steps(graph: Graph, family: Variables) -> Iterator[tuple[int, bytes]]:
    """For each relative pose between successive ids, the later id and the measurement."""
    for link in between_factors_of(Problem.of(graph)):
        (own, a), (_, b) = link.batch.variables
        if own.table.family is family:
            ids = own.table.ids
            rows = np.flatnonzero(ids[b] - ids[a] == 1)
            measured = link.batch.take(rows).columns.arguments[link.slot]
            numbers = np.broadcast_to(measured, (len(rows), measured.shape[1]))
            yield from zip(ids[b[rows]].tolist(), map(np.ndarray.tobytes, numbers), strict=True)


def _colliding_pose(graph: Graph, other: Graph) -> int | None:
    """One through which each has a path of its own, as when two robots both count from zero.

    Files may repeat each other's odometry, or give a second odometer for the same vertices.
    """
    for name, table in other.tables.items():
        ours = graph.tables.get(name)
        if ours is None or ours.family is not table.family or not is_pose(table.family):
            continue
        overlap = Overlap(ours, table)
        if not len(overlap.keys):
            continue
        known = set(_steps(graph, table.family))
        rivals = {label for label, _ in set(_steps(other, table.family)) - known}
        rivals &= {label for label, _ in known}
        rivals -= set(overlap.keys[overlap.agree].labels())
        differing = rivals & set(overlap.keys[overlap.differ].labels())
        if differing or 2 * len(rivals) > min(ours.count, table.count):
            return min(differing or rivals)
    return None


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
    paths: list[Path], options: ReadOptions, offsets: Sequence[int] | None, same_frame: bool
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
        if offsets is None and (label := _colliding_pose(graph, other)) is not None:
            raise FormatError(
                f"{path}: it and an earlier file both have a path through pose {label}, and the "
                "two differ. If they are different robots, move their ids apart with "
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
