"""Many independent problems in one call, beside loops of peers that solve one at a time.

Our time includes building the graph. A peer's arguments are prepared before its clock starts.
"""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import factree as ft
from benchmarks.common import THREADS, print_table

FAR_EVERY = 200
CAMERA = ft.PinholeCamera([500.0, 500.0, 320.0, 240.0])
MATRIX = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])
PIXEL_NOISE = ft.Noise.sigma(1.0)
MOST_LOOPED = 20_000  # a peer's time and failures are scaled up from so many problems

pose = ft.Variables("pose", ft.SE3)
point = ft.Variables("point", ft.Vec3)
joints = ft.Variables("joints", ft.Vec(7))


def timed(function, repeats):
    """The median time after a warm-up, and the result."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]), result


def spreads(count, near, far):
    return np.where(np.arange(count) % FAR_EVERY, near, far)[:, np.newaxis]


def pixels_of(poses, points):
    seen = poses.inverse() @ points
    return 500 * seen[..., :2] / seen[..., 2:] + [320, 240]


def fit_failures(errors, errors_at_truth):
    """A fit has failed if it is worse than the truth, which no optimum is."""
    squares, at_truth = ((own**2).sum(axis=(1, 2)) for own in (errors, errors_at_truth))
    return np.count_nonzero(~(squares <= at_truth))


class Poses:
    name = "10,000 poses from 20 points"
    count = 10_000

    def __init__(self, rng):
        self.truth = ft.SE3.exp(rng.normal(size=(self.count, 6)))
        seen = rng.uniform([-2, -1.5, 4], [2, 1.5, 8], (self.count, 20, 3))
        self.points = self.truth[:, np.newaxis] @ seen
        self.pixels = pixels_of(self.truth[:, np.newaxis], self.points)
        self.pixels += rng.normal(size=self.pixels.shape)
        steps = rng.normal(size=(self.count, 6)) * spreads(self.count, 0.05, 0.5)
        # No pixel is defined behind a camera, so a far start is turned until it sees its points.
        while (
            is_blind := (ft.SE3.exp(steps)[:, None].inverse() @ seen)[..., 2].min(1) < 0.1
        ).any():
            steps[is_blind] = 0.5 * rng.normal(size=(is_blind.sum(), 6))
        self.starts = self.truth @ ft.SE3.exp(steps)
        self.peers = {"OpenCV `solvePnPRefineLM`": self.opencv}

    def ours(self):
        ids = np.arange(self.count)
        graph = ft.Graph()
        graph.set(pose[ids], self.starts)
        graph.add(
            ft.projection(pose[ids[:, None]], CAMERA, self.points, self.pixels, noise=PIXEL_NOISE)
        )
        return ft.solve(graph, threads=THREADS)[pose[ids]]

    def opencv(self):
        import cv2

        inverse = self.starts.inverse()
        turns = inverse.rotation.log()[..., np.newaxis]
        shifts = inverse.translation[..., np.newaxis]
        problems = list(zip(self.points, self.pixels, turns, shifts, strict=True))

        def loop():
            return [
                cv2.solvePnPRefineLM(points, pixels, MATRIX, None, turn.copy(), shift.copy())
                for points, pixels, turn, shift in problems
            ]

        def poses(found):
            turns, shifts = np.array(found)[..., 0].swapaxes(0, 1)
            return ft.SE3(np.hstack([shifts, ft.SO3.exp(turns).params])).inverse()

        return loop, poses

    def failures(self, poses):
        errors = (pixels_of(own[:, None], self.points) - self.pixels for own in (poses, self.truth))
        return fit_failures(*errors)


class Triangulations:
    name = "1,000,000 points from 4 views"
    count = 1_000_000

    def __init__(self, rng):
        self.poses = ft.SE3.exp(rng.normal(size=(100, 6)) * [2, 2, 0.2, 0.05, 0.05, 0.05])
        self.views = (rng.integers(100, size=(self.count, 1)) + np.array([0, 7, 19, 42])) % 100
        self.truth = rng.uniform([-3, -3, 8], [3, 3, 16], (self.count, 3))
        self.pixels = pixels_of(self.poses[self.views], self.truth[:, np.newaxis])
        self.pixels += rng.normal(size=self.pixels.shape)
        self.starts = self.truth + rng.uniform(-1, 1, (self.count, 3)) * spreads(self.count, 0.3, 5)
        self.peers = {
            "GTSAM `triangulateNonlinear`": self.gtsam,
            "COLMAP `triangulate_multi_view_point` (linear)": self.colmap,
        }

    def ours(self):
        ids = np.arange(self.count)
        graph = ft.Graph()
        graph.set(pose[0:100], self.poses)
        graph.fix(pose[0:100])
        graph.set(point[ids], self.starts)
        graph.add(
            ft.projection(
                pose[self.views], CAMERA, point[ids[:, None]], self.pixels, noise=PIXEL_NOISE
            )
        )
        return ft.solve(graph, threads=THREADS)[point[ids]]

    def gtsam(self):
        import gtsam

        calibration = gtsam.Cal3_S2(500, 500, 0, 320, 240)
        poses = list(map(gtsam.Pose3, self.poses.to_matrix()))
        problems = [
            ([poses[view] for view in self.views[k]], calibration, list(self.pixels[k]), start)
            for k, start in enumerate(self.starts[:MOST_LOOPED])
        ]
        return lambda: [gtsam.triangulateNonlinear(*problem) for problem in problems], np.array

    def colmap(self):
        import pycolmap

        matrices = self.poses.inverse().to_matrix()[:, :3]
        planar = (self.pixels[:MOST_LOOPED] - [320, 240]) / 500
        rays = np.dstack([planar, np.ones(planar.shape[:2])])
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
        problems = [(list(matrices[self.views[k]]), own) for k, own in enumerate(rays)]
        return lambda: [pycolmap.triangulate_multi_view_point(*own) for own in problems], np.array

    def failures(self, points):
        some = slice(len(points))
        poses = self.poses[self.views[some]]
        errors = (
            pixels_of(poses, own[:, None]) - self.pixels[some] for own in (points, self.truth[some])
        )
        return fit_failures(*errors)


# A seven-joint arm like KUKA's iiwa: each joint's offset along z, its axis, and its limit.
OFFSETS = [0.0, 0.36, 0.0, 0.42, 0.0, 0.4, 0.0]
AXES = "zyzyzyz"
LIMITS = np.radians([170, 120, 170, 120, 170, 120, 175])
TOOL = 0.126


def hand(angles):
    """For an array of shape (7, ...), or for traced angles."""
    found = ft.SE3.identity()
    for angle, offset, axis in zip(angles, OFFSETS, AXES, strict=True):
        zero = 0 * angle
        sine = np.sin(angle / 2)
        turn = [zero, sine, zero] if axis == "y" else [zero, zero, sine]
        found @= ft.SE3.of([zero, zero, offset + zero, *turn, np.cos(angle / 2)])
    return found @ ft.SE3.exp([0, 0, TOOL, 0, 0, 0])


@ft.factor
def reach(angles: ft.Vec(7), target: ft.SE3):
    reached = hand(angles)
    return [reached.translation - target.translation, target.rotation.local(reached.rotation)]


class InverseKinematics:
    name = "10,000 arm configurations within limits"
    count = 10_000

    def __init__(self, rng):
        truth = rng.uniform(-LIMITS, LIMITS, (self.count, 7))
        self.targets = hand(truth.T)
        starts = truth + rng.normal(size=truth.shape) * spreads(self.count, 0.2, 1.0)
        self.starts = starts.clip(-LIMITS, LIMITS)
        self.peers = {
            "Robotics Toolbox `ik_LM`": functools.partial(self.toolbox, 1),
            "the same with up to 100 random starts": functools.partial(self.toolbox, 100),
            "OptIK": self.optik,
        }

    def ours(self):
        ids = np.arange(self.count)
        graph = ft.Graph()
        graph.set(joints[ids], self.starts)
        graph.bound(joints[ids], lower=-LIMITS, upper=LIMITS)
        graph.add(reach(joints[ids], self.targets, noise=ft.Noise.sigma(1e-3)))
        return ft.solve(graph, threads=THREADS)[joints[ids]]

    def toolbox(self, searches):
        from roboticstoolbox import ET, ETS

        links = []
        for offset, axis, limit in zip(OFFSETS, AXES, LIMITS, strict=True):
            links += [ET.tz(offset)] * (offset > 0)
            links.append((ET.Ry if axis == "y" else ET.Rz)(qlim=[-limit, limit]))
        arm = ETS([*links, ET.tz(TOOL)])
        problems = list(zip(self.targets.to_matrix(), self.starts, strict=True))
        return (
            lambda: [arm.ik_LM(*own, slimit=searches, tol=5e-13, k=0.1).q for own in problems],
            np.array,
        )

    def optik(self):
        import optik

        parts = [f'<link name="{k}"/>' for k in range(9)]
        for k, (offset, axis, limit) in enumerate(zip(OFFSETS, AXES, LIMITS, strict=True)):
            parts.append(
                f'<joint name="j{k}" type="revolute"><parent link="{k}"/><child link="{k + 1}"/>'
                f'<origin xyz="0 0 {offset}"/><axis xyz="{"0 1 0" if axis == "y" else "0 0 1"}"/>'
                f'<limit lower="{-limit}" upper="{limit}" effort="1" velocity="1"/></joint>'
            )
        parts.append(
            '<joint name="tool" type="fixed"><parent link="7"/><child link="8"/>'
            f'<origin xyz="0 0 {TOOL}"/></joint>'
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "arm.urdf")
            path.write_text(f'<robot name="arm">{"".join(parts)}</robot>')
            arm = optik.Robot.from_urdf_file(str(path), "0", "8")
        arm.set_parallelism(1)
        config = optik.SolverConfig(max_restarts=1, tol_f=1e-12)
        problems = list(zip(self.targets.to_matrix().tolist(), self.starts.tolist(), strict=True))
        return (
            lambda: [arm.ik(config, *own) for own in problems],
            lambda found: np.array([own[0] if own else np.zeros(7) for own in found]),
        )

    def failures(self, angles):
        misses = np.linalg.norm(self.targets.local(hand(angles.T)), axis=1)
        return np.count_nonzero(~((misses < 1e-5) & (abs(angles) <= LIMITS + 1e-12).all(axis=1)))


def rows_of(task, repeats):
    seconds, found = timed(task.ours, repeats)
    failures = task.failures(found)
    for name, prepare in task.peers.items():
        try:
            loop, convert = prepare()
        except ImportError:
            continue
        theirs, results = timed(loop, 1)
        scale = task.count // len(results)
        yield [
            *(task.name, f"{1e3 * seconds:,.0f}", failures, name, f"{1e3 * theirs * scale:,.0f}"),
            *(f"{task.failures(convert(results)) * scale:,}", f"{theirs * scale / seconds:.1f}x"),
        ]


def run(repeats, kinds=(Poses, Triangulations, InverseKinematics)):
    header = ["problems", "factree, ms", "failures", "peer", "its loop, ms", "failures", "speed-up"]
    tasks = (kind(np.random.default_rng(0)) for kind in kinds)
    rows = (row for task in tasks for row in rows_of(task, min(repeats, 5)))
    print_table("Independent problems", header, rows)


def pose_graphs(size, count):
    """Graphs with one structure and their own noise, as one graph and as one each."""
    rng = np.random.default_rng(0)
    simulated = ft.simulate_pose_graph(size, dimensions=3)
    a, b = (keys.ids for keys in simulated.graph.keys_of(simulated.graph.factors[0]))
    truth = simulated.truth
    whole = ft.Graph()
    each = [ft.Graph() for _ in range(count)]
    for k, alone in enumerate(each):
        measured = (truth[a].inverse() @ truth[b]).retract(0.01 * rng.normal(size=(len(a), 6)))
        starts = truth.retract(0.03 * rng.normal(size=(size, 6)))
        for graph, first in ((whole, k * size), (alone, 0)):
            graph.set(pose[first : first + size], starts)
            graph.fix(pose[first])
            graph.add(
                ft.between(pose[first + a], pose[first + b], measured, noise=ft.Noise.sigma(0.01))
            )
    return whole, each


def run_pose_graphs(repeats, sizes=(64, 256, 2048)):
    def solve(graph):
        graph.analysis = None
        return ft.solve(graph, threads=THREADS).cost

    def row(size):
        whole, each = pose_graphs(size, 128)
        together, cost = timed(lambda: solve(whole), min(repeats, 3))
        looped, costs = timed(lambda: sum(map(solve, each)), min(repeats, 3))
        assert abs(cost - costs) <= 1e-12 * cost
        return [f"{size:,}", f"{1e3 * together:,.0f}", f"{1e3 * looped:,.0f}"]

    header = ["poses in each", "one graph, ms", "a loop of `ft.solve`, ms"]
    print_table("128 pose graphs", header, map(row, sizes))
