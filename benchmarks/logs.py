"""Sensor logs to paths, Open3D's pose graphs, and dense maps."""

import importlib.util
import itertools
import multiprocessing
import os
import statistics
import struct
import subprocess
import sys
import time
from functools import partial

import numpy as np
import orjson
from scipy.integrate import trapezoid
from scipy.spatial import KDTree

import factree as ft
from benchmarks.common import SCRATCH, print_table
from benchmarks.peers.runner import timed
from examples import kitti
from tests.support.building import Building
from tests.support.places import DATA, ENVIRONMENT

HOUR = SCRATCH / "hour.bag"
OPEN3D_PATIENCE = 200  # s
OPEN3D_LIMIT = 100  # the chi-square of an edge, beyond which Open3D is to prune it


def _median_seconds(repeats, job):
    runs = [timed(job) for _ in range(repeats + 1)]
    return runs[0][0], statistics.median(seconds for _, seconds in runs[1:])


def _write_hour(drives):
    """The library takes minutes to serialise so many samples, so they are patched into one."""
    from rosbags import rosbag1
    from rosbags.highlevel import AnyReader

    drive = drives.Car(0).drive(3600, imu_rate=200)
    samples = drive.imu.tolist()
    drive.imu = drive.imu[:1]
    template = SCRATCH / "template.bag"
    draft = SCRATCH / "draft.bag"
    for file in (template, draft):
        file.unlink(missing_ok=True)
    with AnyReader([drives.write_bag(template, drive)]) as reader, rosbag1.Writer(draft) as writer:
        made = {
            own.topic: writer.add_connection(own.topic, own.msgtype, typestore=reader.typestore)
            for own in reader.connections
        }
        received = itertools.count(1)
        for own, _, raw in reader.messages():
            if own.topic != "/imu":
                writer.write(made[own.topic], next(received), raw)
                continue
            message = bytearray(raw)
            for row in samples:
                struct.pack_into("<iI", message, 4, *divmod(round(row[0] * 1e9), 10**9))
                struct.pack_into("<3d72x3d72x", message, len(raw) - 192, *row[4:], *row[1:4])
                writer.write(made["/imu"], next(received), bytes(message))
    draft.replace(HOUR)


def _hour(drives):
    if not HOUR.exists():  # apart, since a child's peak memory begins at its parent's
        writing = multiprocessing.get_context("fork").Process(target=_write_hour, args=[drives])
        writing.start()
        writing.join()
    command = [sys.executable, "-m", "factree", "fuse", HOUR, "-o", SCRATCH / "hour.tum"]
    command += ["--origin", *map(str, drives.ORIGIN)]
    for _ in range(2):
        began = time.perf_counter()
        with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0
    table = np.loadtxt(SCRATCH / "hour.tum")
    error = drives.rms(table[:, 1:4] - drives.Car(0).position(table[:, 0] - drives.EPOCH))
    found = f"{seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB, {error:.2f} m RMS"
    yield ["an hour at 200 Hz, the whole command", found, "15 s, 1 GB"]


def _real_logs(drives):
    tuned = kitti.load(DATA)
    errors = []
    for seed in range(3):
        drive, withheld = drives.kitti(DATA, seed)
        (bag := SCRATCH / "kitti.bag").unlink(missing_ok=True)
        path = ft.Fusion.from_log(drives.write_bag(bag, drive), origin=drives.ORIGIN).solve()
        places = drives.positions_at(withheld[:, 0], path.times, path.poses.translation)
        errors.append(f"{drives.rms(places - withheld[:, 1:]):.2f}")
    example = kitti.error(tuned, kitti.batch(tuned).translation)
    yield ["KITTI, m RMS in three draws", ", ".join(errors), f"the example: {example:.2f}"]
    errors, squares, reckoned = drives.husky_outages(DATA)
    theirs = f"wheels and gyroscope: {drives.rms(reckoned):.2f}"
    yield ["Husky, m RMS in outages", f"{drives.rms(errors):.2f}", theirs]
    yield ["Husky, fixes inside the 95% ellipse", f"{np.mean(squares < 5.99):.0%}", "95%"]
    path = ft.Fusion.from_log(DATA / "logs/jackal.bag").solve()
    wheels = drives.series_of(DATA / "logs/jackal.bag")["odometry"]
    length = np.linalg.norm(np.diff(path.poses.translation, axis=0), axis=1).sum()
    driven = trapezoid(wheels.rows[:, 0], wheels.times)
    yield ["Jackal with no GNSS, m of path", f"{length:.1f}", f"the wheels: {driven:.1f}"]


def _live(drives):
    car = drives.Car(0)
    drive = car.drive(120, imu_rate=200)
    drives.falsify(car.rng, drive.fixes)
    fusion = ft.Fusion(origin=drives.ORIGIN, lag_seconds=2)
    parts = drive.arrivals(0.1, lambda role, _: 0.5 * (role == "fixes"))
    calls = [timed(ft.Fusion.state, part.add_to(fusion)) for part in parts]
    states = [state for state, _ in calls if state and state.is_absolute]
    truth = car.position(np.array([state.time for state in states]) - drives.EPOCH)
    error = drives.rms(np.array([state.pose.translation for state in states]) - truth)
    yield ["live, m RMS", f"{error:.2f}", f"batch: {car.error(drive.fusion().solve()):.2f}"]
    times = 1e3 * np.percentile([seconds for _, seconds in calls], [50, 99, 100])
    yield ["live, ms for `state`: median, 99%, most", ", ".join(f"{t:.1f}" for t in times), ""]


def run_fusion():
    from tests.fusion import drives

    parts = [_hour, _live]
    if (DATA / "logs").exists():
        parts.insert(1, _real_logs)
    else:
        print(f"\nSkipped the real logs: they are not in {DATA}. Set FACTREE_DATA.")
    rows = itertools.chain.from_iterable(part(drives) for part in parts)
    print_table("Fusing logs", ["job", "factree", "compare"], rows)


def _open3d_seconds(file, connection):
    import open3d

    registration = open3d.pipelines.registration
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    graph = open3d.io.read_pose_graph(str(file))
    option = registration.GlobalOptimizationOption(
        max_correspondence_distance=np.sqrt(OPEN3D_LIMIT / graph.edges[0].information[5, 5]),
        reference_node=0,
    )
    connection.send("ready")
    began = time.perf_counter()
    registration.global_optimization(
        graph,
        registration.GlobalOptimizationLevenbergMarquardt(),
        registration.GlobalOptimizationConvergenceCriteria(),
        option,
    )
    connection.send((time.perf_counter() - began, len(graph.edges)))


def _open3d_solve(file):
    """Its time and the edges that it kept, or None if it takes too long."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_open3d_seconds, args=[file, theirs])
    child.start()
    theirs.close()
    try:
        ours.recv()
        return ours.recv() if ours.poll(OPEN3D_PATIENCE) else None
    finally:
        child.kill()
        child.join()


def _open3d_file(count, sigma):
    """Every closure is uncertain, and one for each hundred nodes is false."""
    file = SCRATCH / "open3d.json"
    noise = {"translation_sigma": sigma, "rotation_sigma": sigma / 5}
    ft.write(file, ft.simulate_pose_graph(count, dimensions=3, **noise).graph)
    content = orjson.loads(file.read_bytes())
    edges = content["edges"]
    pairs = np.random.default_rng(0).choice(count, (count // 100, 2), replace=False)
    edges += [edges[0] | {"source_node_id": a, "target_node_id": b} for a, b in pairs.tolist()]
    for edge in edges:
        edge["uncertain"] = abs(edge["source_node_id"] - edge["target_node_id"]) > 1
    file.write_bytes(orjson.dumps(content))
    return file


def _open3d_rows(repeats):
    has_open3d = importlib.util.find_spec("open3d") is not None
    for count, sigma in ((500, 0.01), (2500, 0.01), (2500, 0.05)):
        file = _open3d_file(count, sigma)
        graph = ft.read(file)
        solution, seconds = _median_seconds(repeats, partial(ft.solve, graph))
        kept = graph.factor_count - sum(map(len, solution.rejected))
        row = [
            f"{count:,}, {graph.factor_count:,}, {100 * sigma:g} cm",
            f"{seconds:.2f} s ({kept:,})",
        ]
        if not has_open3d or (count, sigma) == (2500, 0.01):  # once at this size takes minutes
            yield [*row, "not run", ""]
        elif found := _open3d_solve(file):
            theirs, kept = found
            yield [*row, f"{theirs:.1f} s ({kept:,})", f"{theirs / seconds:,.0f}x"]
        else:
            yield [*row, f"over {OPEN3D_PATIENCE} s", f"over {OPEN3D_PATIENCE / seconds:,.0f}x"]


def _open3d_agreement():
    for given, solved in (
        ("fragment_000.json.gz", "fragment_optimized_000.json.gz"),
        ("refined_registration.json", "refined_registration_optimized.json"),
    ):
        graph, theirs = (ft.read(DATA / "open3d" / name) for name in (given, solved))
        keys = graph.keys("pose")
        ours = ft.solve(graph)[keys]
        gaps = (ours[0].inverse() @ ours).translation
        gaps = gaps - (theirs[keys[0]].inverse() @ theirs[keys]).translation
        yield [given, f"{1e3 * np.linalg.norm(gaps, axis=1).max():.1f}"]


@ft.factor
def _rigidity(node: ft.SE3, neighbour: ft.SE3, offset: ft.Vec3):
    """Sumner's regularisation: a node predicts where its neighbour goes."""
    return node @ offset - neighbour.translation


def _user_graph():
    """A deformation graph of a user's own: a slab of 5,000 nodes, with one end pulled aside."""
    places = np.indices((100, 25, 2)).reshape(3, -1).T.astype(float)
    pairs = KDTree(places).query_pairs(1.5, output_type="ndarray")
    first, second = np.vstack([pairs, pairs[:, ::-1]]).T
    nodes = ft.Variables("node", ft.SE3)[np.arange(len(places))]
    graph = ft.Graph()
    graph.set(nodes, ft.SE3.from_parts(translation=places, rotation=ft.SO3.identity()))
    offsets = places[second] - places[first]
    graph.add(_rigidity(nodes[first], nodes[second], offsets, noise=ft.Noise.sigma(0.1)))
    ends = np.flatnonzero(places[:, 0] % 99 == 0)
    targets = places[ends] + np.outer(places[ends, 0] / 99, [0, 3, 2])
    graph.add(ft.position(nodes[ends], targets, noise=ft.Noise.sigma(0.1)))
    return graph


def _deform_rows(repeats):
    b = Building(around=10_000, up=1_000)
    points, normals, wall, seen_from = (
        np.ascontiguousarray(own.swapaxes(0, 1))
        for own in (b.points, b.drifted_normals, b.wall, b.seen_from)
    )
    pose_error = np.sqrt(np.square(b.after.translation - b.truth.translation).sum(axis=1).mean())
    for title, given in (("with", seen_from), ("without", None)):
        job = partial(ft.deform, points, b.before, b.after, seen_from=given, normals=normals)
        (moved, _), seconds = _median_seconds(repeats, job)
        ratio = np.sqrt(np.square(moved - wall).sum(axis=-1).mean()) / pose_error
        title = f"ten million points with normals, {title} `seen_from`"
        yield [title, f"{seconds:.2f}", f"{ratio:.2f} times the poses' error"]
    graph = _user_graph()
    _, seconds = _median_seconds(repeats, lambda: ft.solve(graph))
    _, direct = _median_seconds(repeats, lambda: ft.solve(graph, initialize=False))
    note = f"{direct:.2f} s with `initialize=False`"
    yield ["`ft.solve` on a user's deformation graph of 5,000 nodes", f"{seconds:.2f}", note]


def run_open3d(repeats):
    print_table(
        "Open3D's pose graphs",
        ["nodes, edges, noise", "factree (edges kept)", "Open3D", "ratio"],
        _open3d_rows(repeats),
    )
    if (DATA / "open3d").exists():
        print_table(
            "From Open3D's own result", ["file", "largest distance, mm"], _open3d_agreement()
        )


def run_deform(repeats):
    print_table("Deformation", ["job", "seconds", ""], _deform_rows(repeats))
