"""Preintegration, prediction on EuRoC and fusion on KITTI, beside GTSAM."""

import importlib.util
import statistics

import numpy as np

import factree as ft
from benchmarks.common import print_table
from benchmarks.peers.runner import timed
from examples import kitti
from tests.support.euroc import Euroc, predict_ours
from tests.support.places import DATA

HAS_GTSAM = importlib.util.find_spec("gtsam") is not None
if HAS_GTSAM:
    from tests.support import gtsam_inertial as peer


def _preintegrate(drive):
    readings = {"accelerometer": drive.accelerometer, "gyroscope": drive.gyroscope}
    return drive.imu.preintegrate(drive.times, **readings, keyframes=drive.fix_times)


def _stream(drive):
    stream = drive.imu.stream(drive.fix_times[0])
    ends = set(drive.fix_times[1:].tolist())
    samples = zip(drive.times.tolist(), drive.accelerometer, drive.gyroscope, strict=True)
    for time, force, rate in samples:
        stream.push(time, accelerometer=force, gyroscope=rate)
        if time in ends:
            stream.take(time)


def _solve(graph):
    return ft.solve(graph)[graph.keys("x")].translation


def _as_it_is(drive):
    return drive


def _median_time(drive, repeats, prepare, job):
    runs = [timed(job, prepare(drive)) for _ in range(repeats + 1)]
    return runs[0][0], 1e3 * statistics.median(seconds for _, seconds in runs[1:])


def _kitti_rows(repeats):
    drive = kitti.load(DATA)
    ours = {
        "preintegration": (_as_it_is, _preintegrate),
        "the same, streamed a sample a call": (_as_it_is, _stream),
        "batch fusion, from the samples": (_as_it_is, lambda d: _solve(kitti.graph_of(d))),
        "its solve alone": (kitti.graph_of, _solve),
        "live fusion": (_as_it_is, lambda d: kitti.live(d).translation),
    }
    for row, (title, job) in enumerate(ours.items()):
        jobs = [job, _peer_jobs()[row]] if HAS_GTSAM else [job]
        results, times = zip(*(_median_time(drive, repeats, *each) for each in jobs), strict=True)
        errors = [f"{kitti.error(drive, r):.3f}" for r in results if isinstance(r, np.ndarray)]
        theirs = ["not installed", "-"]
        if HAS_GTSAM:
            theirs = [f"{times[1]:.1f}", f"{times[1] / times[0]:.1f}x"]
        yield [title, f"{times[0]:.1f}", *theirs, " / ".join(errors)]


def _peer_jobs():
    return [
        (_as_it_is, peer.preintegrate),
        (_as_it_is, peer.preintegrate),
        (_as_it_is, lambda drive: peer.solve(peer.problem(drive))),
        (peer.problem, peer.solve),
        (_as_it_is, peer.live),
    ]


def run(repeats):
    if not (DATA / "imu").exists():
        print(f"\nSkipped the inertial data: it is not in {DATA}. Set FACTREE_DATA.")
        return
    header = ["job", "factree", "GTSAM", "ratio", "RMS at withheld fixes, m"]
    print_table("KITTI: milliseconds", header, list(_kitti_rows(repeats)))
    flight = Euroc.load()
    jobs = {"factree": predict_ours} | ({"GTSAM": peer.predict} if HAS_GTSAM else {})
    rows = [
        [name, *(f"{error:.2f}" for error in 1e3 * flight.errors(*job(flight)))]
        for name, job in jobs.items()
    ]
    print_table("EuRoC V1_02: RMS error after a second", ["", "mm", "mrad", "mm/s"], rows)
