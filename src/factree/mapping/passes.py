"""Which pass over a place saw a point, where the user does not say.

Progress counts how far the view has moved on along the poses, in diameters of the sensor's reach.
"""

import numpy as np
from scipy.spatial import KDTree

from factree.errors import InvalidValueError
from factree.geometry.spatial import SE3
from factree.runtime.arrays import Floats, Indices

_SPOTS_IN_A_VIEW = 4
_CANDIDATES = 24  # the nearest spots, of which one pass brings about ten
_REACH = 1.5  # ranges beyond the nearest pose, within which another may have seen a point
_OTHER_PASS = 2.0  # of progress
_NOTABLE_RATIO = 2.5  # of the disagreement between passes to that within one
_ROUNDING = 1e-3  # of the range
_MOST_SPOTS = 2_000
_MOST_BLOCKS = 4_000
_MOST_STRAY_BLOCKS = 0.01


def progress_of(poses: SE3, sensor_range: float, spacing: float) -> Floats:
    """Consecutive poses are at most 1 apart."""
    steps = poses[:-1].inverse() @ poses[1:]
    motions = np.linalg.norm(steps.translation, axis=1)
    motions += sensor_range * np.linalg.norm(steps.rotation.log(), axis=1)
    return np.asarray(np.r_[0, np.minimum(motions / max(2 * sensor_range, spacing), 1).cumsum()])


def _spots(progress: Floats, step: float) -> Indices:
    """Poses at even steps of progress, and the last."""
    firsts = np.unique(progress // step, return_index=True)[1]
    return np.union1d(firsts, [len(progress) - 1]).astype(np.int32)


def _contested(
    sample: Floats, before: SE3, after: SE3, progress: Floats, sensor_range: float
) -> str | None:
    """Describes the point that two passes would move farthest apart, if that is far."""
    spots = _spots(progress, 1 / _SPOTS_IN_A_VIEW)
    ranks = np.arange(min(_CANDIDATES, len(spots))) + 1
    distances, found = map(np.asarray, KDTree(before.translation[spots]).query(sample, ranks))
    poses = spots[found]
    nearest = distances[:, :1]
    is_near = (distances <= nearest + _REACH * sensor_range) & (nearest <= 2 * sensor_range)
    moved = after[poses] @ (before[poses].inverse() @ sample[:, np.newaxis])
    gaps = np.linalg.norm(moved - moved[:, :1], axis=2) * is_near
    apart = abs(progress[poses] - progress[poses[:, :1]])
    usual = np.quantile((gaps * (apart <= 1)).max(axis=1), 0.9)
    gaps *= apart > _OTHER_PASS
    row, rank = np.unravel_index(gaps.argmax(), gaps.shape)
    if gaps[row, rank] <= _NOTABLE_RATIO * usual + _ROUNDING * sensor_range:
        return None
    first, second = sorted(poses[row, [0, rank]])
    return (
        f"Poses {first:,} and {second:,} may both have seen the point at {sample[row]}, and would "
        f"move it to places {gaps[row, rank]:.3g} apart"
    )


def _rising_match(centres: Floats, places: Floats) -> Indices:
    """A place for each centre, never an earlier one than the last, by least squares (Viterbi)."""
    costs = np.zeros(len(places))
    numbers = np.arange(len(places), dtype=np.int16)
    sources = np.empty((len(centres), len(places)), np.int16)
    for source, centre in zip(sources, centres, strict=True):
        best = np.minimum.accumulate(costs)
        source[:] = np.maximum.accumulate(numbers * (costs == best))
        costs = best + np.square(places - centre).sum(axis=1)
    match = np.empty(len(centres), np.int32)
    match[-1] = costs.argmin()
    for row in range(len(centres) - 1, 0, -1):
        match[row - 1] = sources[row, match[row]]
    return match


def _poses_by_order(
    points: Floats, positions: Floats, progress: Floats, sensor_range: float
) -> Indices | None:
    """If the points are stored as they were seen, blocks of them follow all the poses in turn."""
    spots = np.arange(len(positions), dtype=np.int32)
    if len(spots) > _MOST_SPOTS:
        spots = _spots(progress, progress[-1] / _MOST_SPOTS)
    bounds = np.linspace(0, len(points), min(len(points), _MOST_BLOCKS) + 1).astype(np.intp)
    sizes = np.diff(bounds)
    centres = np.add.reduceat(points, bounds[:-1]) / sizes[:, np.newaxis]
    poses = spots[_rising_match(centres, positions[spots])]
    distances = np.linalg.norm(centres - positions[poses], axis=1)
    is_stray = distances > KDTree(positions).query(centres)[0] + 2 * sensor_range
    skipped = np.diff(np.r_[0, progress[poses], progress[-1]]).max()
    spread = np.linalg.norm(centres - centres.mean(axis=0), axis=1)
    follows = is_stray.mean() <= _MOST_STRAY_BLOCKS and distances.mean() < spread.mean() / 2
    return poses.repeat(sizes) if follows and skipped <= _OTHER_PASS else None


def inferred_poses(
    points: Floats, sample: Floats, before: SE3, after: SE3, sensor_range: float, spacing: float
) -> Indices | None:
    """The pose that saw each point, or None if the nearest will do."""
    progress = progress_of(before, sensor_range, spacing)
    if not (contest := _contested(sample, before, after, progress, sensor_range)):
        return None
    poses = _poses_by_order(points, before.translation, progress, sensor_range)
    if poses is None:
        raise InvalidValueError(
            f"{contest}. Say which pose saw each point with seen_from, or store the points in the "
            'order in which they were seen. If the passes are fused into one surface, "nearest" '
            "as seen_from moves them together."
        )
    return poses
