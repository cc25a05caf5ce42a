"""Trajectories, dense maps, logs, and what a solution can tell. Sizes count poses unless stated."""

import functools
from functools import partial

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation, Slerp

import factree as ft
from benchmarks.common import SCRATCH
from benchmarks.features.inputs import POSES, pose_file
from benchmarks.features.job import Job
from tests.fusion.drives import Car

OUT = SCRATCH / "maps-output"
POINTS = 100, 10_000, 1_000_000


@functools.cache
def _world(poses):
    """The graph, its keys, and its solution."""
    graph = ft.read(pose_file(poses, 3))
    return graph, graph.keys("pose"), ft.solve(graph)


@functools.cache
def _tum_files(poses):
    """Of the solution and of the guess."""
    graph, keys, solution = _world(poses)
    paths = [SCRATCH / f"{name}-{poses}.tum" for name in ("solved", "guess")]
    for path, values in zip(paths, (solution, graph), strict=True):
        ft.write_trajectory(path, values[keys], np.arange(poses) / 10)
    return paths


def _evo_files():
    from evo.tools import file_interface

    return file_interface


def write_tum(poses):
    read = ft.read_trajectory(_tum_files(poses)[0])
    return partial(ft.write_trajectory, OUT.with_suffix(".tum"), read.poses, read.times)


def evo_write_tum(poses):
    read = _evo_files().read_tum_trajectory_file(_tum_files(poses)[0])
    return partial(_evo_files().write_tum_trajectory_file, OUT.with_suffix(".tum"), read)


def absolute_error(poses):
    both = list(map(ft.read_trajectory, _tum_files(poses)))
    return lambda: ft.compare_trajectories(*both).absolute_error().translation_rmse


def evo_absolute_error(poses):
    from evo.core import metrics, sync

    both = list(map(_evo_files().read_tum_trajectory_file, _tum_files(poses)))

    def compare():
        reference, estimate = sync.associate_trajectories(*both)
        estimate.align(reference)
        error = metrics.APE()
        error.process_data((reference, estimate))
        return error.get_statistic(metrics.StatisticsType.rmse)

    return compare


@functools.cache
def _open3d_file(poses):
    ft.write(path := SCRATCH / f"open3d-{poses}.json", _world(poses)[0])
    return path


def open3d_read(poses):
    import open3d

    return partial(open3d.io.read_pose_graph, str(_open3d_file(poses)))


def open3d_write(poses):
    import open3d

    return partial(open3d.io.write_pose_graph, str(OUT.with_suffix(".json")), open3d_read(poses)())


def deform(count):
    graph, keys, solution = _world(300)
    seen_from = np.arange(count) * 300 // count
    points = graph[keys[seen_from]] @ np.random.default_rng(0).normal(0, 0.3, (count, 3))
    return partial(ft.deform, points, graph[keys], solution[keys], seen_from=seen_from)


def fuse(seconds):
    drive = Car(0).drive(seconds, imu_rate=100)
    return lambda: drive.fusion().solve()


def merge(poses):
    def both():
        graph = ft.Graph()
        for offset in (0, poses):
            graph.add(_world(poses)[0], offset=offset)

    return both


def gradient(poses):
    graph, keys, solution = _world(poses)
    slopes = np.ones((poses, 6))
    return lambda: solution.gradient({keys: slopes}).sqrt_information(graph.factors[0])


def _image_and_places(count):
    rng = np.random.default_rng(0)
    return rng.normal(size=(480, 640)), rng.uniform(0, 479, (count, 2))


def look_up(count):
    image, places = _image_and_places(count)
    return partial(ft.Grid(image, order=1), places)


def scipy_look_up(count):
    image, places = _image_and_places(count)
    return partial(ndimage.map_coordinates, image, places.T.copy(), order=1)


def interpolate(count):
    ends = ft.SO3.exp([[0.1, 0.2, 0.3], [1.0, -0.5, 0.2]])
    return partial(ft.interpolate, ends[0], ends[1], np.linspace(0, 1, count))


def scipy_interpolate(count):
    ends = Rotation.from_rotvec([[0.1, 0.2, 0.3], [1.0, -0.5, 0.2]])
    return partial(Slerp([0, 1], ends), np.linspace(0, 1, count))


JOBS = [
    Job(
        "read TUM",
        POSES,
        lambda poses: partial(ft.read_trajectory, _tum_files(poses)[0]),
        "evo",
        lambda poses: partial(_evo_files().read_tum_trajectory_file, _tum_files(poses)[0]),
    ),
    Job("write TUM", POSES, write_tum, "evo", evo_write_tum),
    Job("align, and find the absolute error", POSES, absolute_error, "evo", evo_absolute_error),
    Job(
        "read Open3D's graph",
        POSES,
        lambda poses: partial(ft.read, _open3d_file(poses)),
        "Open3D",
        open3d_read,
    ),
    Job(
        "write Open3D's graph",
        POSES,
        lambda poses: partial(ft.write, OUT.with_suffix(".json"), ft.read(_open3d_file(poses))),
        "Open3D",
        open3d_write,
    ),
    Job("look up points in an image", POINTS, look_up, "SciPy", scipy_look_up),
    Job("interpolate rotations", POINTS, interpolate, "SciPy", scipy_interpolate),
    Job("deform points along 300 poses", POINTS, deform),
    Job("fuse seconds of a drive", (10, 60, 600), fuse),
    Job("merge two graphs", POSES, merge),
    Job("solve", POSES, lambda poses: partial(ft.solve, _world(poses)[0])),
    Job("solve robustly", POSES, lambda poses: partial(ft.solve, _world(poses)[0], robust=True)),
    Job("gradient", POSES, gradient),
    Job("certify", POSES, lambda poses: partial(ft.certify, *_world(poses)[::2])),
]
