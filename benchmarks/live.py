"""The smoother driven from Python a pose at a time, beside GTSAM's driven in the same way."""

import functools
import gzip
import importlib.util
import json
import sys
import time

import numpy as np

from benchmarks.common import print_table, report_of
from benchmarks.peers.runner import megabytes
from tests.support.places import DATA
from tests.support.pose_file import PoseFile

FULL = [
    "pose2/intel.g2o.gz",
    "pose3/parking-garage.g2o.gz",
    "landmarks/victoria_park.txt.gz",
    "pose2/city10000.g2o.gz",
    "pose3/sphere2500.g2o.gz",
]
LAGGED = [
    ("pose2/intel.g2o.gz", 20),
    ("pose2/city10000.g2o.gz", 100),
    ("pose3/sphere2500.g2o.gz", 100),
]


def _steps(file, lag):
    """For each pose, its edges as (is_sighting, a, b, numbers, information), odometry first."""
    if "victoria" in file:
        edges = []
        text = gzip.decompress((DATA / file).read_bytes()).decode()
        for tag, a, b, *numbers in map(str.split, text.splitlines()):
            size = 3 if tag == "ODOMETRY" else 2
            numbers = np.array(numbers, float)
            edges.append(
                (
                    size == 2,
                    int(a),
                    int(b),
                    numbers[:size],
                    np.linalg.inv(_symmetric(numbers[size:], size)),
                )
            )
    else:
        graph = PoseFile.read(DATA / file)
        size = min(graph.poses.shape[1], 6)
        edges = []
        halves = np.repeat([1, 0.5], 3) if size == 6 else np.ones(3)  # both sides use the logarithm
        for (a, b), numbers, triangle in zip(
            graph.pairs.tolist(), graph.measured, graph.triangles, strict=True
        ):
            edges.append(
                (False, a, b, numbers, _symmetric(triangle, size) * np.outer(halves, halves))
            )
    steps = {}
    for edge in edges:
        is_sighting, a, b = edge[:3]
        if is_sighting or not lag or abs(a - b) < lag:
            steps.setdefault(a if is_sighting else max(a, b), []).append(edge)
    return {k: sorted(steps[k], key=lambda e: (e[0], abs(e[1] - e[2]))) for k in sorted(steps)}


def _symmetric(triangle, size):
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = triangle
    return matrix + np.triu(matrix, 1).T


class Factree:
    def __init__(self, is_planar, lag):
        import factree as ft
        from factree.factors.g2o import point_2d

        self.ft = ft
        self.group = ft.SE2 if is_planar else ft.SE3
        self.sighting = point_2d
        self.x = ft.Variables("x", self.group)
        self.marks = ft.Variables("mark", ft.Vec2)
        self.smoother = ft.Smoother(lag_steps=lag or None)
        self.smoother.set(self.x[0], self.group.identity())
        self.smoother.add(ft.prior(self.x[0], self.group.identity(), noise=ft.Noise.sigma(1e-3)))
        self.smoother.update()
        self.newest = self.smoother[self.x[0]]

    def prepare(self, is_sighting, a, b, numbers, information):
        read = self.ft.SE2.from_xytheta if len(numbers) == 3 else self.ft.SE3.from_xyz_xyzw
        return (
            is_sighting,
            a,
            b,
            numbers if is_sighting else read(numbers),
            self.ft.Noise.information(information),
        )

    def step(self, pose, edges, seen):
        smoother = self.smoother
        x = self.x
        (_, a, _, motion, _) = edges[0]
        guess = self.newest @ (motion if a < pose else motion.inverse())
        smoother.set(x[pose], guess)
        for is_sighting, a, b, measured, noise in edges:
            if not is_sighting:
                smoother.add(self.ft.between(x[a], x[b], measured, noise=noise))
                continue
            if b not in seen:
                seen.add(b)
                smoother.set(self.marks[b], guess @ measured)
            smoother.add(self.sighting(x[a], self.marks[b], measured, noise=noise))
        smoother.update()
        self.newest = smoother[x[pose]]

    def cost(self):
        return self.smoother.cost

    def optimum(self):
        return self.ft.solve(self.smoother.graph()).cost


class Gtsam:
    def __init__(self, is_planar, lag, kind="IncrementalFixedLagSmoother"):
        import gtsam

        self.gtsam = gtsam
        self.lag = lag
        self.is_planar = is_planar
        self.between = gtsam.BetweenFactorPose2 if is_planar else gtsam.BetweenFactorPose3
        self.solver = getattr(gtsam, kind)(lag - 0.5) if lag else gtsam.ISAM2()
        self.newest = gtsam.Pose2() if is_planar else gtsam.Pose3()
        graph = gtsam.NonlinearFactorGraph()
        values = gtsam.Values()
        prior = gtsam.PriorFactorPose2 if is_planar else gtsam.PriorFactorPose3
        graph.add(
            prior(0, self.newest, gtsam.noiseModel.Isotropic.Sigma(3 if is_planar else 6, 1e-3))
        )
        values.insert(0, self.newest)
        self.update(graph, values, 0)
        self.read = getattr(self.solver, f"calculateEstimatePose{2 if is_planar else 3}")

    def prepare(self, is_sighting, a, b, numbers, information):
        gtsam = self.gtsam
        noise = self.gtsam.noiseModel.Gaussian.Information
        if is_sighting:  # it has no factor for a point in a pose's frame, so this is its polar form
            reach = np.hypot(*numbers)
            angle = np.arctan2(numbers[1], numbers[0])
            slopes = np.column_stack([[-numbers[1], numbers[0]], numbers / reach])
            return (
                True,
                a,
                b,
                (gtsam.Rot2(angle), reach, numbers),
                noise(slopes.T @ information @ slopes),
            )
        if self.is_planar:
            return False, a, b, gtsam.Pose2(*numbers), noise(information)
        turn = gtsam.Rot3.Quaternion(*np.roll(numbers[3:], 1) / np.linalg.norm(numbers[3:]))
        return False, a, b, gtsam.Pose3(turn, numbers[:3]), noise(np.roll(information, 3, (0, 1)))

    def update(self, graph, values, pose):
        self.solver.update(graph, values, *([{pose: float(pose)}] if self.lag else []))

    def step(self, pose, edges, seen):
        graph = self.gtsam.NonlinearFactorGraph()
        values = self.gtsam.Values()
        (_, a, _, motion, _) = edges[0]
        guess = self.newest.compose(motion if a < pose else motion.inverse())
        values.insert(pose, guess)
        for is_sighting, a, b, measured, noise in edges:
            if not is_sighting:
                graph.add(self.between(a, b, measured, noise))
                continue
            if b not in seen:
                seen.add(b)
                values.insert(b, guess.transformFrom(measured[2]))
            graph.add(self.gtsam.BearingRangeFactor2D(a, b, *measured[:2], noise))
        self.update(graph, values, pose)
        self.newest = self.read(pose)

    def cost(self):
        return (
            None
            if self.lag
            else self.solver.getFactorsUnsafe().error(self.solver.calculateEstimate())
        )


SOLVERS = {
    "factree": Factree,
    "gtsam": Gtsam,
    "gtsam-batch": functools.partial(Gtsam, kind="BatchFixedLagSmoother"),
}


def _drive(name, file, lag):
    steps = _steps(file, lag)
    for count in (50, len(steps)):  # the first round loads the code
        solver = SOLVERS[name]("pose3" not in file, lag)
        seen = set()
        seconds = []
        prepared = [
            (pose, [solver.prepare(*edge) for edge in edges])
            for pose, edges in list(steps.items())[:count]
        ]
        for pose, edges in prepared:
            began = time.perf_counter()
            solver.step(pose, edges, seen)
            seconds.append(time.perf_counter() - began)
    median, slow = 1e6 * np.percentile(seconds, [50, 99])
    optimum = solver.optimum() if name == "factree" and not lag else None
    return {
        "total": sum(seconds),
        "median": median,
        "p99": slow,
        "cost": solver.cost(),
        "optimum": optimum,
    }


def _compare(file, lag, peers):
    """Our report and the quickest peer's, and the cells that they share."""
    command = sys.executable, "-m", "benchmarks.live"
    ours = report_of(*command, "factree", file, lag)
    found = [
        report_of(*command, peer, file, lag) for peer in peers if importlib.util.find_spec("gtsam")
    ]
    theirs = min(filter(None, found), key=lambda report: report["total"], default=None)
    cells = [file.split("/")[1].split(".")[0]]
    for key, digits in (("total", 2), ("median", 0), ("p99", 0)):
        peer = (
            f"{theirs[key]:.{digits}f} ({theirs[key] / ours[key]:.1f}x)"
            if theirs
            else "no GTSAM result"
        )
        cells.append(f"{ours[key]:.{digits}f} against {peer}")
    return ours, theirs, cells


_TIMES = ["graph", "total, s", "median, µs", "99th percentile, µs"]


def _has_data():
    if not (found := all((DATA / file).exists() for file in FULL)):
        print(f"\nSkipped the smoother: the graphs are not in {DATA}. Set FACTREE_DATA.")
    return found


def run_full():
    rows = []
    for file in FULL if _has_data() else ():
        ours, theirs, cells = _compare(file, 0, ["gtsam"])
        rows.append(
            [
                *cells,
                f"{ours['optimum']:.6g}",
                f"{ours['cost']:.6g}",
                f"{theirs['cost']:.6g}" if theirs else "-",
            ]
        )
    print_table(
        "The smoother against GTSAM's iSAM2", [*_TIMES, "optimum", "our cost", "GTSAM's"], rows
    )


def run_fixed_lag():
    rows = [
        [*_compare(file, lag, ["gtsam", "gtsam-batch"])[2], lag]
        for file, lag in (LAGGED if _has_data() else ())
    ]
    print_table("Fixed lag against the quicker of GTSAM's two", [*_TIMES, "lag"], rows)


def run_endurance():
    """A million steps with a lag of 20, a short loop closure in each and a rare position fix."""
    import factree as ft

    x = ft.Variables("x", ft.SE2)
    smoother = ft.Smoother(lag_steps=20)
    noise = ft.Noise.sigma(0.05)
    step = ft.SE2.from_xytheta([1, 0, 0.01])
    rng = np.random.default_rng(0)
    rows = []
    steps = list(step.retract(rng.normal(0, 0.01, (1000, 3))))
    smoother.set(x[0:2], [ft.SE2.identity(), step])
    smoother.fix(x[0:2])
    for tenth in range(10):
        began = time.perf_counter()
        for k in range(max(2, tenth * 100_000), (tenth + 1) * 100_000):
            smoother.set(x[k], guess := smoother[x[k - 1]] @ step)
            smoother.add(ft.between(x[k - 1], x[k], steps[k % 1000], noise=noise))
            smoother.add(ft.between(x[k - 2], x[k], step @ steps[k % 997], noise=noise))
            if k % 100 == 0:
                smoother.add(ft.position(x[k], guess.translation, noise=noise))
            smoother.update()
        if tenth in (0, 4, 9):
            rows.append(
                [
                    f"{k + 1:,}",
                    f"{10 * (time.perf_counter() - began):.0f}",
                    f"{megabytes('VmRSS:'):.0f}",
                ]
            )
    print_table(
        "A million steps at a fixed lag", ["step", "µs a step over the last 100,000", "MiB"], rows
    )


if __name__ == "__main__":
    print(json.dumps(_drive(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
