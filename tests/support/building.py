"""A simulated building whose map has drifted."""

import numpy as np

import factree as ft


class Building:
    """The outer wall of a ring corridor as a mesh, walked with drift for more than a lap."""

    def __init__(self, count=200, laps=1.2, around=900, up=12):
        rng = np.random.default_rng(0)
        angles = np.linspace(0, laps * 2 * np.pi, count)
        self.truth = ft.SE3.from_parts(
            translation=np.column_stack([10 * np.cos(angles), 10 * np.sin(angles), 0 * angles]),
            rotation=ft.SO3.exp(np.outer(angles, [0, 0, 1])),
        )
        steps = self.truth[:-1].inverse() @ self.truth[1:]
        noise = rng.normal(size=(count - 1, 6)) * 0.002 + [0, 0, 0.003, 0, 0, 0.001]
        steps = steps @ ft.SE3.exp(noise)
        graph = ft.Graph()
        x = ft.Variables("x", ft.SE3)[np.arange(count)]
        poses = [self.truth[0]]
        for step in steps:
            poses.append(poses[-1] @ step)
        self.before = ft.SE3.stack(poses)
        graph.set(x, self.before)
        graph.fix(x[0])
        graph.add(ft.between(x[:-1], x[1:], steps, noise=ft.Noise.sigma(0.002)))
        lap = round(count / laps)
        closures = self.truth[:-lap].inverse() @ self.truth[lap:]
        graph.add(ft.between(x[:-lap], x[lap:], closures, noise=ft.Noise.sigma(0.002)))
        self.after = ft.solve(graph)[x]
        around, up = np.meshgrid(np.linspace(0, angles[-1], around), np.linspace(-1, 2, up))
        self.normals = np.stack([-np.cos(around), -np.sin(around), 0 * up], axis=-1)
        self.wall = -12 * self.normals + up[..., np.newaxis] * [0, 0, 1]
        self.seen_from = np.rint(around / angles[1]).astype(int)
        drift = (self.before @ self.truth.inverse())[self.seen_from[0]]
        self.points = drift @ self.wall
        self.drifted_normals = drift.rotation @ self.normals
