"""A fixed-lag smoother on feature tracks, beside a batch solve of its window and GTSAM's."""

import contextlib
import importlib.util
import json
import sys
import time

import numpy as np

import factree as ft
from benchmarks.common import print_table, report_of
from examples.visual_inertial import point, x
from tests.support import tracks
from tests.support.tracks import LAG

SCENES = {
    "KITTI, stereo": tracks.kitti,
    "KITTI, 1% mismatches": lambda: tracks.with_mismatches(tracks.kitti(), 0.01),
    "stereo and IMU, 300": lambda: _simulated(True, 300),
    "stereo and IMU, 1,000": lambda: _simulated(True, 1000),
    "stereo and IMU, 1,000, 1% mismatches": lambda: tracks.with_mismatches(
        _simulated(True, 1000), 0.01
    ),
    "mono and IMU, 300": lambda: _simulated(False, 300),
    "mono and IMU, 1,000": lambda: _simulated(False, 1000),
}


def _simulated(is_stereo, track_count):
    return tracks.simulated(is_stereo=is_stereo, track_count=track_count, frame_count=100)


def _window_seconds(scene, states, solution):
    """A batch solve of the last frames, from the guesses that the smoother was given.

    Tracks that began earlier start at their solution.
    """
    first = len(states) - LAG
    window = scene._replace(frames=scene.frames[first:], start=tuple(states[first]))
    seconds = []
    for _ in range(4):
        graph = ft.Graph()
        older = point[window.frames[0].labels[~window.frames[0].is_new]]
        graph.set(older, solution[older])
        for k in range(LAG):
            tracks.enter(graph, window, k, states[first + k - 1])
        began = time.perf_counter()
        ft.solve(graph)
        seconds.append(time.perf_counter() - began)
    return np.median(seconds[1:])


def _ours(scene):
    for count in (LAG + 3, len(scene.frames)):  # the first round loads the code
        smoother = ft.Smoother(lag_steps=LAG)
        states = []
        stamps = [time.perf_counter()]
        for state in tracks.track(smoother, scene._replace(frames=scene.frames[:count])):
            stamps.append(time.perf_counter())
            states.append(state)
    median, slow = np.percentile(np.diff(stamps)[LAG:], [50, 99])
    newest = x[len(states) - 1]
    solution = tracks.batch_solution(scene, states)
    error = solution[newest].local(smoother[newest])
    return {
        "median": median,
        "p99": slow,
        "window": _window_seconds(scene, states, solution),
        "sigmas": max(abs(error) / np.sqrt(smoother.covariance(newest).diagonal())),
    }


def _gtsam(name):
    """The median update of its quickest set-up that finishes, and which that is."""
    from benchmarks.peers.gtsam_tracks import SET_UPS, update_seconds

    scene = SCENES[name]()
    scene = scene._replace(frames=scene.frames[: 2 * LAG])
    states = list(tracks.track(ft.Smoother(lag_steps=LAG), scene))
    found = {}
    for set_up in SET_UPS:
        with contextlib.suppress(RuntimeError, IndexError):  # it finds the system indeterminate
            limit = min(found.values(), default=np.inf)
            found[set_up] = np.median(update_seconds(scene, states, set_up, 3 * limit)[LAG:])
    return {"median": min(found.values()), "set-up": min(found, key=found.get)}


def run():
    command = sys.executable, "-m", "benchmarks.live_cameras"
    rows = []
    for name in SCENES:
        if "KITTI" in name and not tracks.KITTI.exists():
            continue
        ours = report_of(*command, "factree", name)
        theirs = importlib.util.find_spec("gtsam") and report_of(*command, "gtsam", name)
        cells = [f"{1e3 * ours[key]:.1f}" for key in ("median", "p99", "window")]
        peer = "no result"
        if theirs:
            gain = theirs["median"] / ours["median"]
            peer = f"{1e3 * theirs['median']:.0f} ({gain:.1f}x), {theirs['set-up']}"
        rows.append([name, *cells, peer, f"{ours['sigmas']:.2f}"])
    header = ["median, ms", "99th percentile", "batch window", "GTSAM", "sigmas from batch"]
    print_table("Cameras with a lag of ten frames", ["tracks", *header], rows)


if __name__ == "__main__":
    solver, name = sys.argv[1:]
    print(json.dumps(_ours(SCENES[name]()) if solver == "factree" else _gtsam(name)))
