"""Plain g2o pose graphs and their cost, in NumPy and SciPy alone: the one evaluator."""

import gzip
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

TAGS = {3: ("VERTEX_SE2", "EDGE_SE2"), 7: ("VERTEX_SE3:QUAT", "EDGE_SE3:QUAT")}


@dataclass
class PoseFile:
    """Poses are numbered from 0, as x y theta or x y z qx qy qz qw."""

    poses: np.ndarray
    pairs: np.ndarray
    measured: np.ndarray
    triangles: np.ndarray

    @classmethod
    def read(cls, path):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as stream:
            rows = [line.split(None, 1) for line in stream if line.strip()]
        width = 3 if any(tag == "EDGE_SE2" for tag, _ in rows) else 7
        vertices, edges = ([text for tag, text in rows if tag == wanted] for wanted in TAGS[width])
        edges = np.loadtxt(edges, ndmin=2)
        pairs = edges[:, :2].astype(int)
        measured = edges[:, 2 : 2 + width]
        if vertices:
            vertices = np.loadtxt(vertices, ndmin=2)
            poses = vertices[np.argsort(vertices[:, 0]), 1:]
        else:
            poses = _planar_dead_reckoning(pairs, measured)
        return cls(poses, pairs, measured, edges[:, 2 + width :])

    def write(self, path, rotation_scale=1.0):
        """`rotation_scale` multiplies the rotation part of a 3D error's weight."""
        vertex, edge = TAGS[self.poses.shape[1]]
        triangles = self.triangles
        if self.poses.shape[1] == 7:
            scale = np.repeat([1, rotation_scale], 3)
            triangles = triangles * np.outer(scale, scale)[np.triu_indices(6)]
        with path.open("w") as stream:
            for index, pose in enumerate(self.poses.tolist()):
                print(vertex, index, *pose, file=stream)
            for pair, numbers in zip(
                self.pairs.tolist(), np.hstack([self.measured, triangles]).tolist(), strict=True
            ):
                print(edge, *pair, *numbers, file=stream)

    def cost(self, poses):
        a, b, z = poses[self.pairs[:, 0]], poses[self.pairs[:, 1]], self.measured
        if poses.shape[1] == 3:
            step = ((b - a)[:, :2] @ [1, 1j]) * np.exp(-1j * a[:, 2])
            offset = (step - z[:, :2] @ [1, 1j]) * np.exp(-1j * z[:, 2])
            turn = np.angle(np.exp(1j * (b - a - z)[:, 2]))
            error = np.column_stack([offset.real, offset.imag, turn])
        else:
            ra, rb, rz = (Rotation.from_quat(pose[:, 3:]) for pose in (a, b, z))
            offset = rz.inv().apply(ra.inv().apply((b - a)[:, :3]) - z[:, :3])
            error = np.hstack([offset, (rz.inv() * ra.inv() * rb).as_quat(canonical=True)[:, :3]])
        rows, columns = np.triu_indices(error.shape[1])
        products = error[:, rows] * error[:, columns] * np.where(rows == columns, 0.5, 1.0)
        return float((products * self.triangles).sum())


def _planar_dead_reckoning(pairs, measured):
    steps = np.zeros((pairs.max(), 3))
    is_odometry = pairs[:, 1] == pairs[:, 0] + 1
    steps[pairs[is_odometry, 0]] = measured[is_odometry]
    angles = np.concatenate([[0], steps[:, 2].cumsum()])
    places = np.concatenate([[0], ((steps[:, :2] @ [1, 1j]) * np.exp(1j * angles[:-1])).cumsum()])
    return np.column_stack([places.real, places.imag, np.angle(np.exp(1j * angles))])
