"""The errors of a trajectory against a reference (Sturm et al., 2012), as `evo` defines them."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from factree.errors import InvalidValueError, ShapeError
from factree.geometry import checks
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3, Sim3
from factree.io.trajectory import Trajectory
from factree.mapping.poses import as_poses
from factree.runtime.arrays import Floats

_COLLINEAR = 1e-12  # the ratio of two singular values below which the smaller is only rounding


@dataclass(frozen=True, eq=False)
class PoseErrors:
    """An error for each pose, or pair of poses."""

    translation: Floats
    """In the reference's unit of length."""
    rotation: Floats
    """In radians."""

    @property
    def translation_rmse(self) -> float:
        return float(np.sqrt(np.mean(self.translation**2)))

    @property
    def rotation_rmse(self) -> float:
        return float(np.sqrt(np.mean(self.rotation**2)))


def _errors(reference: SE3, estimate: SE3) -> PoseErrors:
    return PoseErrors(
        np.linalg.norm(estimate.translation - reference.translation, axis=1),
        np.linalg.norm(reference.rotation.local(estimate.rotation), axis=1),
    )


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `ft.compare_trajectories` returns."""

    reference: SE3
    """The reference's poses that were matched."""
    estimate: SE3
    """The estimate's poses that were matched, after the alignment."""
    alignment: Sim3
    """Takes points from the estimate's world to the reference's."""
    matches: NDArray[np.intp]
    """A row for each match: the index of its pose in the reference, and that in the estimate."""

    def absolute_error(self) -> PoseErrors:
        """Of each matched pose."""
        return _errors(self.reference, self.estimate)

    def relative_error(self, delta: int = 1, *, all_pairs: bool = False) -> PoseErrors:
        """Of the motion over `delta` matched poses. Only with `all_pairs` do motions overlap."""
        count = len(self.matches)
        if not (isinstance(delta, Integral) and 0 < delta < count):
            raise InvalidValueError(
                f"delta must be a positive count below the {count:,} matched poses, not {delta!r}."
            )
        starts = np.arange(0, count - delta, 1 if all_pairs else delta)
        motions = (p[starts].inverse() @ p[starts + delta] for p in (self.reference, self.estimate))
        return _errors(*motions)


def _times(given: Any, count: int, name: str) -> Floats | None:
    if not isinstance(given, Trajectory) or given.times is None:
        return None
    times = checks.as_array(given.times, f"The times of the {name}")
    if times.shape != (count,):
        raise ShapeError(f"The {name} has {count:,} poses, but times of shape {times.shape}.")
    are_ordered = np.isfinite(times) & np.r_[True, times[1:] >= times[:-1]]
    checks.require(are_ordered, f"The {name}'s time", "goes backward or is not finite")
    return times


def _matches_by_time(reference: Floats, estimate: Floats, tolerance: float) -> NDArray[np.intp]:
    """Each time of the shorter trajectory goes with the nearest of the longer one."""
    if len(estimate) > len(reference):
        return _matches_by_time(estimate, reference, tolerance)[:, ::-1]
    gaps, nearest = KDTree(reference[:, np.newaxis]).query(estimate[:, np.newaxis])
    rows = np.flatnonzero(gaps <= tolerance)
    if not len(rows):
        raise InvalidValueError(
            f"No times agree within {tolerance} s, since the nearest are {np.min(gaps):.3g} s "
            "apart. Shift one trajectory's times, or raise max_time_difference."
        )
    return np.column_stack([np.asarray(nearest)[rows], rows])


def _alignment(reference: Floats, estimate: Floats, *, has_scale: bool) -> Sim3:
    """The least-squares fit of positions (Umeyama, 1991)."""
    targets = reference - reference.mean(axis=0)
    sources = estimate - estimate.mean(axis=0)
    spreads = np.linalg.svd(targets.T @ sources, compute_uv=False)
    if spreads[1] <= _COLLINEAR * spreads[0]:
        raise InvalidValueError(
            "The positions lie on one line, which leaves the alignment's roll open. Pass "
            'align="first" or "none".'
        )
    rotation = SO3.from_scipy(Rotation.align_vectors(targets, sources)[0])
    scale = (targets * (rotation @ sources)).sum() / (sources**2).sum() if has_scale else 1.0
    translation = reference.mean(axis=0) - scale * (rotation @ estimate.mean(axis=0))
    return Sim3.from_parts(translation=translation, rotation=rotation, scale=scale)


def compare_trajectories(
    reference: Any,
    estimate: Any,
    *,
    align: Literal["rigid", "similarity", "first", "none"] = "rigid",
    max_time_difference: float = 0.01,
) -> Comparison:
    """Match the poses of two trajectories, and move the estimate onto the reference.

    Each is an `ft.Trajectory`, or only poses. If both have times, poses are matched whose times are
    within `max_time_difference` seconds, and otherwise by their order.
    `align` fits all positions by a rigid motion or a similarity, or makes the first poses agree.
    """
    if align not in ("rigid", "similarity", "first", "none"):
        raise InvalidValueError(f"align must be rigid, similarity, first or none, not {align!r}.")
    if not (isinstance(max_time_difference, Real) and max_time_difference >= 0):
        raise InvalidValueError(
            f"max_time_difference must be a time in seconds, not {max_time_difference!r}."
        )
    true = as_poses(reference, "reference")
    found = as_poses(estimate, "estimate")
    true_times = _times(reference, len(true), "reference")
    found_times = _times(estimate, len(found), "estimate")
    if true_times is not None and found_times is not None:
        matches = _matches_by_time(true_times, found_times, max_time_difference)
    elif len(true) == len(found):
        matches = np.column_stack([np.arange(len(true))] * 2)
    else:
        raise ShapeError(
            f"The reference has {len(true):,} poses and the estimate {len(found):,}. To match them "
            "by time, pass both as ft.Trajectory(poses, times)."
        )
    true = true[matches[:, 0]]
    found = found[matches[:, 1]]
    if align in ("first", "none"):
        motion = true[0] @ found[0].inverse() if align == "first" else SE3.identity()
        moved = Sim3.from_parts(translation=motion.translation, rotation=motion.rotation, scale=1.0)
    else:
        moved = _alignment(true.translation, found.translation, has_scale=align == "similarity")
    rotations = moved.rotation @ found.rotation
    aligned = SE3.from_parts(translation=moved @ found.translation, rotation=rotations)
    return Comparison(true, aligned, moved, matches)
