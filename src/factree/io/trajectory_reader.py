"""Reads poses from TUM's and KITTI's formats, or from a graph file."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from factree.core.problem import Problem
from factree.errors import FactreeError, FormatError, within_memory
from factree.geometry.spatial import SE3, Sim3
from factree.io.formats import first_line_length, identify, read_graph
from factree.io.options import ReadOptions
from factree.io.streams import plain_suffix, text_chunks
from factree.io.text.plain import Numbers, read_numbers
from factree.io.trajectory import LATEST_SECOND, Trajectory, in_space, poses_of
from factree.runtime.arrays import Floats

_TUM_WIDTH = 8
_KITTI_WIDTH = 12
_SAME_TIME = 1e-3  # seconds, to which programs round


def _kitti_poses(table: Floats) -> SE3:
    last_rows = np.broadcast_to([0.0, 0.0, 0.0, 1.0], (len(table), 4))
    return SE3.from_matrix(np.hstack([table, last_rows]).reshape(-1, 4, 4))


def _tum_poses(table: Floats) -> SE3:
    return SE3.from_xyz_xyzw(table[:, 1:])


def _located(numbers: Numbers, table: Floats, convert: Callable[[Floats], SE3], first: int) -> SE3:
    """`convert(table)`. If that refuses a row, bisection finds its line."""
    try:
        return convert(table)
    except FactreeError as error:
        if len(table) == 1:
            raise numbers.error(first, str(error).replace(" at index 0", "")) from None
        head, tail = np.array_split(table, 2)
        _located(numbers, head, convert, first)
        _located(numbers, tail, convert, first + head.size)
        raise


def _parse(path: Path, chunks: Iterable[bytes]) -> Trajectory:
    numbers = read_numbers(path, chunks)
    lengths = np.diff(numbers.line_ends, prepend=0)
    if not len(lines := np.flatnonzero(lengths)):
        raise FormatError(f"{path}: it has no poses.")
    width = int(lengths[lines[0]])
    if (is_odd := (lengths[lines] != width) | (width not in (_TUM_WIDTH, _KITTI_WIDTH))).any():
        line = lines[is_odd.argmax()]
        raise FormatError(
            f"{path}:{line + 1}: it has {lengths[line]} numbers. Every line needs {_TUM_WIDTH} in "
            f"TUM's format, or {_KITTI_WIDTH} in KITTI's."
        )
    table = numbers.values.reshape(-1, width)
    if width == _KITTI_WIDTH:
        return Trajectory(_located(numbers, table, _kitti_poses, 0))
    times = table[:, 0].copy()
    if (is_late := times > LATEST_SECOND).any():
        raise numbers.error(is_late.argmax() * width, "the time is too large to be in seconds.")
    if (goes_back := times[1:] < times[:-1]).any():
        raise numbers.error((goes_back.argmax() + 1) * width, "the time goes backward.")
    return Trajectory(_located(numbers, table, _tum_poses, 0), times)


@within_memory("Reading this trajectory")
def read_trajectory(path: str | os.PathLike[str]) -> Trajectory:
    """Read poses in TUM's format, with times, or in KITTI's, with none. The content says which."""
    return _parse(Path(path), text_chunks(Path(path)))


def _is_trajectory(path: Path) -> bool:
    if plain_suffix(path) in (".tum", ".kitti"):
        return True
    return first_line_length(next(identify(path)[1], b"")) in (_TUM_WIDTH, _KITTI_WIDTH)


def read_poses(path: Path) -> Trajectory:
    """Those of a graph file go by ascending id, with the ids as times."""
    if _is_trajectory(path):
        return read_trajectory(path)
    graph = read_graph(path, ReadOptions())
    ids, values = poses_of(Problem.of(graph))
    if isinstance(values, Sim3):
        raise FormatError(f"{path}: its poses have scales, and only rigid ones are taken.")
    order = np.argsort(ids)
    return Trajectory(in_space(values[order]), ids[order].astype(np.float64))


def read_before_and_after(before: Path, after: Path) -> tuple[SE3, SE3]:
    """The poses of two files, which must be the same ones in the same order."""
    old = read_poses(before)
    new = read_poses(after)
    if len(old.poses) != len(new.poses):
        raise FormatError(
            f"{before} has {len(old.poses):,} poses, but {after} has {len(new.poses):,}."
        )
    are_alike = _is_trajectory(before) == _is_trajectory(after)
    if are_alike and old.times is not None and new.times is not None:
        differs = abs(old.times - new.times) > _SAME_TIME
        if differs.any():
            raise FormatError(
                f"Pose {differs.argmax():,} has another time or id in {before} than in {after}."
            )
    return old.poses, new.poses
