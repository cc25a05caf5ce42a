"""Photographs taken all around a site, each of which sees the side that faces it."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import MOST_FACTORS
from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import Variables
from factree.errors import InvalidValueError, LimitError
from factree.factors.projection import BalCamera, bal_projection
from factree.geometry.cameras import bal_project
from factree.geometry.rotation import SO3
from factree.geometry.spaces import Vec
from factree.runtime import host
from factree.runtime.arrays import Floats
from factree.simulate.counts import require_count

_VIEWS = 0.25  # the part of all the cameras that can see a point
_TAIL = 1.1  # the spread of the logarithm of a track's length beyond two
_ROWS_AT_ONCE = 1 << 14
_BYTES_PER_OBSERVATION = 150

# The relative sizes of the start's errors, each of which moves a pixel by about as much.
_CAMERA_ERRORS = np.array([1e-3] * 3 + [0.03] * 3 + [3.0, 3e-3, 1e-3])
_POINT_ERROR = 0.04


class BundleSimulation(NamedTuple):
    """`graph` has a perturbed start. The others are the true values of ids 0, 1, 2 and so on."""

    graph: Graph
    cameras: Floats
    points: Floats


def _ring(turns: Floats, radii: Floats, heights: Floats) -> Floats:
    angles = 2 * np.pi * turns
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])


def _cameras(count: int, rng: np.random.Generator) -> Floats:
    centres = _ring(np.arange(count) / count, rng.uniform(32, 50, count), rng.uniform(0, 8, count))
    back = centres - rng.normal([0, 0, 4], 2, (count, 3))
    back /= np.linalg.norm(back, axis=1, keepdims=True)
    right = np.cross(rng.normal([0, 0, 1], 0.05, (count, 3)), back)
    right /= np.linalg.norm(right, axis=1, keepdims=True)
    turn = SO3.from_matrix(np.stack([right, np.cross(back, right), back], axis=1))
    lens = rng.normal([1000, 0, 0], [100, 0.03, 0.005], (count, 3))
    return np.hstack([turn.log(), -(turn @ centres), lens])


def _track_lengths(count: int, mean: float, most: int, rng: np.random.Generator) -> NDArray[Any]:
    extra = (mean - 2) * rng.lognormal(-(_TAIL**2) / 2, _TAIL, count)
    lengths: NDArray[Any] = np.minimum(2 + extra + rng.random(count), most).astype(np.int64)
    return lengths


def _observers(
    turns: Floats, lengths: NDArray[Any], cameras: int, rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each observation its camera and its point, sorted by point and then by camera."""
    widths = np.maximum(lengths, rng.uniform(0.2, 1, len(turns)) * _VIEWS * cameras).astype(int)
    points = np.arange(len(turns)).repeat(lengths)
    place = np.arange(len(points)) - (lengths.cumsum() - lengths)[points]
    # A point's range of cameras is cut into as many parts as it has observers, one from each.
    width = widths[points]
    length = lengths[points]
    offsets = rng.integers(place * width // length, (place + 1) * width // length)
    firsts = np.rint(turns * cameras - (widths - 1) / 2).astype(int)
    return np.sort(points * cameras + (firsts[points] + offsets) % cameras) % cameras, points


def _pixels(cameras: Floats, points: Floats, observers: NDArray[Any], seen: NDArray[Any]) -> Floats:
    parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(seen), _ROWS_AT_ONCE))
    return np.concatenate([bal_project(cameras[observers[p]], points[seen[p]]) for p in parts])


def _require_size(name: str, value: object, smallest: float = 0) -> None:
    if not (isinstance(value, Real) and smallest <= float(value) <= 1000):
        raise InvalidValueError(f"{name} must be from {smallest} to 1000, not {value!r}.")


def simulate_bundle(
    cameras: int,
    points: int | None = None,
    *,
    track_length: float = 5.0,
    pixel_sigma: float = 1.0,
    start_error: float = 10.0,
    seed: int = 0,
) -> BundleSimulation:
    """A bundle adjustment problem in BAL's model, by default with 500 points for each camera.

    Tracks have 2 or more observations, `track_length` on average, and a long tail. In each
    coordinate, pixels have noise of `pixel_sigma` and the start misses by `start_error` (RMS).
    """
    require_count("cameras", cameras, 2)
    points = 500 * cameras if points is None else points
    require_count("points", points, 1)
    require_count("seed", seed)
    _require_size("track_length", track_length, 2)
    _require_size("pixel_sigma", pixel_sigma)
    _require_size("start_error", start_error)
    most = min(MOST_FACTORS, host.memory_bytes() // _BYTES_PER_OBSERVATION)
    if points > most or max(points * track_length, 4 * cameras) > most:
        raise LimitError(f"A simulation on this machine has at most {most:,} observations.")
    rng = np.random.default_rng(seed)
    true_cameras = _cameras(cameras, rng)
    turns = np.sort(rng.random(points))
    facing = turns + rng.normal(0, 0.05, points)
    true_points = _ring(facing, rng.uniform(4, 20, points), rng.uniform(-4, 14, points))
    observers, seen = _observers(
        turns, _track_lengths(points, track_length, cameras, rng), cameras, rng
    )
    exact = _pixels(true_cameras, true_points, observers, seen)

    camera_errors = rng.normal(0, _CAMERA_ERRORS, (cameras, 9))
    point_errors = rng.normal(0, _POINT_ERROR, (points, 3))
    some = slice(0, None, len(seen) // 50_000 + 1)
    moved = true_cameras + camera_errors, true_points + point_errors
    scale = start_error / np.sqrt(
        np.mean((_pixels(*moved, observers[some], seen[some]) - exact[some]) ** 2)
    )

    camera = Variables("camera", BalCamera)
    point = Variables("point", Vec(3))
    graph = Graph()
    graph.set(camera[0:cameras], true_cameras + scale * camera_errors)
    graph.set(point[0:points], true_points + scale * point_errors)
    exact += rng.normal(0, pixel_sigma, exact.shape)
    pixels = exact.round(4) if pixel_sigma >= 0.01 else exact  # as short in a file as real ones
    graph.add(bal_projection(camera[observers], point[seen], pixels, noise=Noise.sigma(1.0)))
    return BundleSimulation(graph, true_cameras, true_points)
