"""A robot that drives through a grid of streets, or of floors and ramps, and revisits places."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import Variables
from factree.errors import InvalidValueError, LimitError
from factree.factors import g2o
from factree.geometry.planar import SE2
from factree.geometry.rotation import SO3
from factree.geometry.spatial import SE3
from factree.runtime.host import require_memory
from factree.simulate.counts import require_count

_BYTES_PER_AXIS = 150  # of each pose, at the peak
MOST_POSES = 20_000_000

_BLOCK = 3  # steps between junctions


class Simulation(NamedTuple):
    """`graph` starts from dead reckoning. `truth` has the true value of pose 0, 1, 2 and so on."""

    graph: Graph
    truth: SE2 | SE3


def _drive(
    count: int, dimensions: int, rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Integer positions, and headings in quarter turns."""
    blocks = count // _BLOCK + 1
    turns = rng.choice([-1, 0, 1, 2], blocks, p=[0.3, 0.25, 0.3, 0.15])
    turns[0] = 0
    headings = turns.cumsum().repeat(_BLOCK)[:count] % 4
    steps = [np.array([1, 0, -1, 0])[headings], np.array([0, 1, 0, -1])[headings]]
    if dimensions == 3:
        steps.append(rng.choice([-1, 0, 1], blocks, p=[0.05, 0.9, 0.05]).repeat(_BLOCK)[:count])
    moves = np.column_stack(steps)
    return moves.cumsum(axis=0) - moves, headings


def _revisits(positions: NDArray[Any], window: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each pose that stands where one of the last `window` did, and the latest such one."""
    order = np.lexsort(positions.T)
    earlier = order[:-1]
    later = order[1:]
    closes = (positions[earlier] == positions[later]).all(axis=1) & (later - earlier <= window)
    by_time = np.argsort(later[closes])
    return earlier[closes][by_time], later[closes][by_time]


def _dead_reckoning(odometry: Any) -> Any:
    """The running product of the steps after the identity, by doubling."""
    group = type(odometry)
    poses = np.vstack([group.identity().params, odometry.params])
    reach = 1
    while reach < len(poses):
        poses[reach:] = (group(poses[:-reach]) @ group(poses[reach:])).normalized().params
        reach *= 2
    return group(poses)


def simulate_pose_graph(
    poses: int,
    *,
    dimensions: int = 2,
    window: int | None = 100,
    translation_sigma: float = 0.05,
    rotation_sigma: float = 0.01,
    seed: int = 0,
) -> Simulation:
    """Odometry over steps of 1 m, and a loop closure wherever the robot stands in an old place.

    A place is remembered for `window` poses, or for ever if that is None. The factors are g2o's
    edges, with noise that is exactly as they state it; the sigmas are in metres and radians.
    """
    require_count("poses", poses, 1)
    require_count("window", window or 0)
    require_count("seed", seed)
    if poses > MOST_POSES:
        raise LimitError(f"At most {MOST_POSES:,} poses can be simulated, not {poses:,}.")
    if dimensions not in (2, 3):
        raise InvalidValueError(f"dimensions must be 2 or 3, not {dimensions!r}.")
    if not (0 < translation_sigma < 1e6 and 0 < rotation_sigma <= 1):
        raise InvalidValueError("The sigmas must be positive, and that of rotation at most 1 rad.")
    require_memory(poses * dimensions * _BYTES_PER_AXIS, f"Simulating {poses:,} poses")
    rng = np.random.default_rng(seed)
    positions, headings = _drive(poses, dimensions, rng)
    earlier, later = _revisits(positions, poses if window is None else window)
    a = np.concatenate([np.arange(poses - 1), earlier])
    b = np.concatenate([np.arange(1, poses), later])

    truth: Any
    if dimensions == 2:
        kind = g2o.edge_se2
        sigmas = [translation_sigma] * 2 + [rotation_sigma]
        truth = SE2.from_xytheta(np.column_stack([positions, headings * np.pi / 2])).normalized()
        errors: Any = SE2.from_xytheta(rng.normal(0, sigmas, (len(a), 3)))
    else:
        kind = g2o.edge_se3
        sigmas = [translation_sigma] * 3 + [rotation_sigma / 2] * 3
        sway = rng.normal(0, 0.1, (poses, 2)) * (np.arange(poses) > 0)[:, np.newaxis]
        attitude = SO3.from_rpy(np.column_stack([sway, headings * np.pi / 2]))
        truth = SE3.from_parts(translation=positions, rotation=attitude)
        draws = rng.normal(0, sigmas, (len(a), 6))
        errors = SE3.from_parts(translation=draws[:, :3], rotation=SO3.exp(2 * draws[:, 3:]))
    measured = (truth[a].inverse() @ truth[b] @ errors.inverse()).normalized()

    x = Variables("pose", type(truth))
    graph = Graph()
    graph.set(x[0:poses], _dead_reckoning(measured[: poses - 1]))
    graph.fix(x[0])
    graph.add(kind(x[a], x[b], measured, noise=Noise.sigma(sigmas)))
    return Simulation(graph, truth)
