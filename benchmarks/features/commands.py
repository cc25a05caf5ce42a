"""The command from start to exit, beside a short script that does the job with a peer."""

import importlib.util
import subprocess
import sys
from functools import partial

from benchmarks.common import SCRATCH
from benchmarks.features.inputs import bundle_file, net_file, pose_file
from benchmarks.features.job import Job
from tests.support.places import ENVIRONMENT, ROOT

POSES = (100, 10_000, 100_000)
CAMERAS = (4, 100, 1000)
NODES = (10, 1000, 10_000)
OUT = SCRATCH / "command-output"

_SOLVE = """
graph, values = gtsam.readG2o(source)
graph.addPriorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3))
gtsam.writeG2o(graph, gtsam.LevenbergMarquardtOptimizer(graph, values).optimize(), out)
"""
_REPLAY = """
graph, values = gtsam.readG2o(source)
steps = [gtsam.NonlinearFactorGraph() for _ in range(values.size())]
for factor in map(graph.at, range(graph.size())):
    steps[max(factor.keys())].add(factor)
steps[0].addPriorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3))
smoother, pose = gtsam.ISAM2(), values.atPose2(0)
for k, factors in enumerate(steps):
    new = gtsam.Values()
    new.insert(k, pose.compose(values.atPose2(max(k - 1, 0)).between(values.atPose2(k))))
    smoother.update(factors, new)
    pose = smoother.calculateEstimatePose2(k)
"""
_CONVERT = """
import os
os.makedirs(out, exist_ok=True)
pycolmap.Reconstruction(source).write_text(out)
"""
_INFER = """
net = pyagrum.loadBN(source)
engine = pyagrum.ShaferShenoyInference(net)
engine.setEvidence({"n9": "low"})
engine.makeInference()
print([engine.posterior(node).tolist() for node in net.nodes()])
"""


def _process(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return partial(
        subprocess.run, command, env=ENVIRONMENT, cwd=ROOT, capture_output=True, check=True
    )


def _job(name, sizes, file, options=(), peer=None, script=""):
    def theirs(size):
        if importlib.util.find_spec(module := peer.lower()) is None:
            raise ModuleNotFoundError(module)
        out = str(OUT.with_name(f"peer-{name.split()[0]}"))
        return _process(
            "-c", f"import {module}\nsource, out = {str(file(size))!r}, {out!r}{script}"
        )

    def ours(size):
        return _process("-m", "factree", name.split()[0], file(size), *options)

    return Job(name, sizes, ours, peer, theirs if peer else None)


JOBS = [
    _job("solve", POSES, pose_file, ["-o", OUT.with_suffix(".g2o")], "GTSAM", _SOLVE),
    _job("solve 1,000 poses", (1000,), pose_file, ["-o", OUT.with_suffix(".g2o")], "GTSAM", _SOLVE),
    _job("replay", (100, 1000, 4000), pose_file, [], "GTSAM", _REPLAY),
    _job("inspect", POSES, pose_file),
    _job(
        "convert COLMAP to text",
        CAMERAS,
        partial(bundle_file, format="colmap-binary"),
        [OUT, "--format", "colmap-text"],
        "pycolmap",
        _CONVERT,
    ),
    _job("infer", NODES, partial(net_file, suffix=".bif"), ["-e", "n9=low"], "pyAgrum", _INFER),
    _job("simulate", POSES, "--poses={}".format, ["-o", OUT.with_suffix(".g2o")]),
]
