"""Simulated problems, and their files. The same file serves both sides."""

import functools
import logging

import numpy as np

import factree as ft
from benchmarks.common import SCRATCH

POSES = 100, 3000, 30_000
CAMERAS = 4, 20, 200  # with 200 points for each
NODES = 10, 300, 3000


@functools.cache
def pose_file(poses, dimensions=2, suffix=".g2o"):
    path = SCRATCH / f"poses-{poses}-{dimensions}{suffix}"
    graph = ft.simulate_pose_graph(poses, dimensions=dimensions, seed=poses)[0]
    ft.write(plain := path.with_suffix(".g2o"), graph)
    lines = [line.split() for line in plain.read_text().splitlines() if line[:3] != "FIX"]
    if suffix == ".graph":
        lines = [
            ["EDGE2", *w[1:8], w[9], w[11], w[8], w[10]] if len(w) > 5 else ["VERTEX2", *w[1:]]
            for w in lines
        ]
    path.write_text("".join(" ".join(words) + "\n" for words in lines))
    return path


@functools.cache
def bundle_file(cameras, format):
    logging.getLogger("factree").setLevel(logging.ERROR)  # what a format makes up or drops
    suffix = {"bal": ".bal", "bundler": ".out"}.get(format, f"-{format}")
    path = SCRATCH / f"bundle-{cameras}{suffix}"
    ft.write(path, ft.simulate_bundle(cameras, 200 * cameras)[0], format=format)
    return path


@functools.cache
def net_file(nodes, suffix):
    """Three states a node, and up to three parents among the eight before it."""
    rng = np.random.default_rng(nodes)
    net = ft.discrete.BayesNet()
    for node in range(nodes):
        parents = rng.permutation(range(max(node - 8, 0), node))[: rng.integers(1, 4)]
        table = rng.dirichlet([2, 2, 2], (3,) * len(parents)).round(4)
        table[..., 0] = (1 - table[..., 1:].sum(axis=-1)).round(4)
        net.add(f"n{node}", ["low", "mid", "high"], abs(table), parents=[f"n{k}" for k in parents])
    path = SCRATCH / f"net-{nodes}{suffix}"
    if suffix in (".bif", ".uai"):
        ft.discrete.write(path, net)
    else:  # formats that we only read
        import pyagrum

        pyagrum.saveBN(pyagrum.loadBN(str(net_file(nodes, ".bif"))), str(path))
    return path


def gtsam_graph(poses, dimensions=2):
    from benchmarks.peers.runner import Gtsam

    return Gtsam(dimensions == 2, 2).read(pose_file(poses, dimensions))
