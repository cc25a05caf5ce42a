"""A small bundle adjustment problem with shared intrinsics, for several test files."""

import numpy as np

import factree as ft
from tests.support.oracles import UNIT

POSE = ft.Variables("pose", ft.SE3)
POINT = ft.Variables("point", ft.Vec3)
CAMERA = ft.Variables("camera", ft.OpenCVCamera)


def pinhole_scene(seed=0, noise=1.0, perturbation=0.01, set_points=True, views=6, count=60):
    """The graph, its observations, which are in no order, and the true points."""
    rng = np.random.default_rng(seed)
    graph = ft.Graph()
    camera = ft.OpenCVCamera([500, 520, 320, 240, -0.1, 0.02, 0, 0])
    points = rng.uniform([-2, -2, 4], [2, 2, 8], (count, 3))
    centre = ft.SE3.exp([0, 0, 6, 0, 0, 0])
    poses = centre @ ft.SE3.exp(rng.normal(0, 0.3, (views, 6))) @ centre.inverse()
    ranks = rng.random((views, count)).argsort(axis=0)
    images, seen = rng.permutation(np.argwhere(ranks < rng.integers(3, views + 1, count))).T
    pixels = camera.project(poses[images].inverse() @ points[seen])
    pixels += rng.normal(0, noise, pixels.shape)
    graph.set(POSE[0:views], poses.retract(rng.normal(0, perturbation, (views, 6))))
    graph.set(CAMERA[0], camera)
    if set_points:
        graph.set(POINT[0:count], points + rng.normal(0, 5 * perturbation, points.shape))
    handle = graph.add(ft.projection(POSE[images], CAMERA[0], POINT[seen], pixels, noise=UNIT))
    return graph, handle, points


def displaced_survey(shift=0.0, turn=0.0, scale=1.0, fix_sigma=0.05):
    """The scene with a position fix for each pose, and its guess in another frame and unit."""
    graph, _, _ = pinhole_scene()
    poses = graph[POSE[0:6]]
    points = graph[POINT[0:60]]
    graph.fix(CAMERA[0])
    graph.add(ft.position(POSE[0:6], poses.translation, noise=ft.Noise.sigma(fix_sigma)))
    rotation = ft.SO3.exp(turn * np.array([0.6, 0, 0.8]))
    places = scale * (rotation @ poses.translation) + shift
    graph.set(POSE[0:6], ft.SE3.from_parts(translation=places, rotation=rotation @ poses.rotation))
    graph.set(POINT[0:60], scale * (rotation @ points) + shift)
    return graph
