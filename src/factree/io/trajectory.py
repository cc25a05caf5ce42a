"""Writes poses as TUM's benchmark and KITTI's odometry benchmark take them."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.file_source import FileSource
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.errors import FormatError, InvalidValueError, ShapeError, VariableTypeError
from factree.geometry import checks
from factree.geometry.planar import SE2
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3, Sim3
from factree.imu.stamps import rising_stamps, ticks_per_second
from factree.io.streams import plain_suffix, replacing
from factree.io.text.plain import LINES_AT_ONCE, lines_of, rows_as_text

LATEST_SECOND = 1e11  # Unix time passes that in the year 5138


class Trajectory(NamedTuple):
    """Poses in order, with their times in seconds if those are known."""

    poses: SE3
    times: NDArray[np.float64] | None = None


def in_space(poses: Any) -> SE3:
    if isinstance(poses, list | tuple) and poses and isinstance(poses[0], SE2 | SE3 | Sim3):
        poses = type(poses[0]).stack(poses)
    if not isinstance(poses, SE2 | SE3 | Sim3):
        raise VariableTypeError(
            f"A trajectory is SE2, SE3 or Sim3 values, such as solution[x[ids]], not {poses!r:.60}."
        )
    if len(poses.shape) != 1 or not len(poses):
        raise ShapeError(f"A trajectory has batch shape (n,) with n > 0, not {poses.shape}.")
    checks.require(np.isfinite(poses.params).all(axis=1), "The pose", "holds NaN or infinity")
    poses.check("The pose")
    if isinstance(poses, SE2):
        rotation = SO3.from_rpy(np.multiply.outer(poses.angle, [0, 0, 1]))
        return SE3.of((poses.x, poses.y, 0.0, *rotation.components))
    return SE3.of(poses.components[:7])


def _as_seconds(stamps: NDArray[Any], per_second: int) -> list[bytes]:
    """Integers are divided in decimal, which keeps every digit."""
    if stamps.dtype.kind == "f":
        return rows_as_text(stamps.astype(np.float64)[:, np.newaxis] / per_second)
    if per_second == 1:
        return [b"%d" % stamp for stamp in stamps.tolist()]
    pattern = b"%%s%%d.%%0%dd" % (len(str(per_second)) - 1)
    return [pattern % (b"-" * (s < 0), *divmod(abs(s), per_second)) for s in stamps.tolist()]


def _tum_lines(poses: SE3, stamps: NDArray[Any], per_second: int) -> Iterator[bytes]:
    table = poses.to_xyz_xyzw()
    for first in range(0, len(table), LINES_AT_ONCE):
        rows = slice(first, first + LINES_AT_ONCE)
        columns = zip(_as_seconds(stamps[rows], per_second), rows_as_text(table[rows]), strict=True)
        yield b"\n".join(map(b" ".join, columns)) + b"\n"


def _write(path: Path, poses: SE3, stamps: NDArray[Any], per_second: int, format: str) -> None:
    with replacing(path) as stream:
        if format == "tum":
            stream.writelines(_tum_lines(poses, stamps, per_second))
        else:
            stream.writelines(lines_of(poses.to_matrix()[:, :3].reshape(-1, 12)))


def write_poses(path: Path, values: Any, times: Any, format: str | None, unit: str) -> None:
    if format not in (None, "tum", "kitti"):
        raise InvalidValueError(f"format must be tum or kitti, not {format!r}.")
    format = format or plain_suffix(path)[1:]
    if format not in ("tum", "kitti"):
        raise FormatError(
            f'{path}: end the name in .tum or .kitti, or pass format="tum" or "kitti".'
        )
    poses = in_space(values)
    per_second = ticks_per_second(unit)
    stamps = np.arange(len(poses)) if times is None else rising_stamps(times, "pose")
    if len(stamps) != len(poses):
        raise ShapeError(f"There are {len(poses):,} poses, but {len(stamps):,} times.")
    if times is not None and format == "kitti":
        raise FormatError(f"{path}: KITTI's format has no place for times. Leave them out.")
    if stamps[-1] > LATEST_SECOND * per_second:
        raise InvalidValueError(
            f"The time of pose {len(stamps) - 1}, {stamps[-1]}, is too large to be in {unit}. For "
            'nanoseconds, pass time_unit="ns".'
        )
    _write(path, poses, stamps, 1 if times is None else per_second, format)


def poses_of(problem: Problem) -> tuple[NDArray[Any], Any]:
    """The ids and values of a graph's one trajectory."""
    found = {
        family.table.family.name: family
        for family in problem.families.values()
        if family.count and family.space.manifold in (SE2, SE3, Sim3)
    }
    if not found:
        from factree.factors.projection import bal_projection
        from factree.io.scene import scene_of

        if not any(batch.form.residual.kind is bal_projection for batch in problem.batches):
            raise FormatError("A trajectory needs poses, and this graph has none.")
        scene = scene_of(problem, "A trajectory", [])
        return scene.image_ids, scene.poses
    if len(found) > 1 and "pose" not in found:
        raise FormatError(
            f"The graph has poses in {' and '.join(found)}. Choose with ft.write_trajectory."
        )
    family = found.get("pose") or found.popitem()[1]
    if (unset := np.flatnonzero(problem.flags[family.variables] & HAS_VALUE == 0)).size:
        raise FormatError(f"{family.keys(unset)} has no value to write. Solve the graph first.")
    return family.table.ids[: family.count], family.space.from_rows(family.rows_in(problem.values))


def _write_graph(path: Path, problem: Problem, _: FileSource | None, format: str) -> list[str]:
    """By ascending id, with the ids as times. Returns what was not carried."""
    ids, values = poses_of(problem)
    order = np.argsort(ids, kind="stable")
    _write(path, in_space(values[order]), ids[order], 1, format)
    notes = [f"Only the {len(ids):,} poses are carried, by ascending id."]
    if isinstance(values, Sim3):
        notes.append("Their scales are not carried.")
    if format == "tum":
        rounded = " A reader that takes them as doubles will round them." * bool(ids.max() > 2**53)
        notes.append(f"Their ids stand for times.{rounded}")
    return notes


write_tum = functools.partial(_write_graph, format="tum")
write_kitti = functools.partial(_write_graph, format="kitti")
