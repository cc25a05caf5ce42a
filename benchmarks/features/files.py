"""Each reader and writer. Sizes count poses, cameras or nodes."""

import pickle
from functools import partial
from importlib import import_module

import factree as ft
from benchmarks.common import SCRATCH
from benchmarks.features.inputs import (
    CAMERAS,
    NODES,
    POSES,
    bundle_file,
    gtsam_graph,
    net_file,
    pose_file,
)
from benchmarks.features.job import Job

OUT = SCRATCH / "written"


def _pair(name, sizes, file, peer, their_read, their_write=None, home=ft, **options):
    """Rows for reading and, if the peer's writer is given, for writing what was read."""

    def peers(size):
        return import_module(peer.lower()), str(file(size))

    def ours_out(size):
        path = file(size)
        return partial(home.write, OUT.with_name(f"out-{path.name}"), home.read(path), **options)

    def theirs_out(size):
        out = OUT.with_name(f"peer-{file(size).name}")
        if file(size).is_dir():
            out.mkdir(exist_ok=True)
        return partial(their_write, peers(size)[0], their_read(*peers(size)), str(out))

    yield Job(
        f"read {name}",
        sizes,
        lambda size: partial(home.read, file(size)),
        peer,
        lambda size: partial(their_read, *peers(size)),
    )
    if their_write:
        yield Job(f"write {name}", sizes, ours_out, peer, theirs_out)


def _g2o(dimensions):
    return _pair(
        f"g2o, {dimensions}D",
        POSES,
        partial(pose_file, dimensions=dimensions),
        "GTSAM",
        lambda gtsam, path: gtsam.readG2o(path, dimensions == 3),
        lambda gtsam, problem, path: gtsam.writeG2o(*problem, path),
    )


def _colmap(form):
    return _pair(
        f"COLMAP {form}",
        CAMERAS,
        partial(bundle_file, format=f"colmap-{form}"),
        "pycolmap",
        lambda colmap, path: colmap.Reconstruction(path),
        lambda _, model, path: getattr(model, f"write_{form}")(path),
    )


def _net(name, suffix, is_written=False):
    return _pair(
        name,
        NODES,
        partial(net_file, suffix=suffix),
        "pyAgrum",
        lambda gum, path: gum.loadBN(path),
        (lambda gum, net, path: gum.saveBN(net, path)) if is_written else None,
        home=ft.discrete,
    )


def _write_bundler(cameras):
    return partial(ft.write, OUT.with_suffix(".out"), ft.read(bundle_file(cameras, "bundler")))


def _save(poses):
    return partial(ft.save, OUT, ft.read(pose_file(poses)))


def _load(poses):
    _save(poses)()
    return partial(ft.load, OUT)


def _gtsam_save(poses):
    problem = gtsam_graph(poses)
    return lambda: OUT.write_bytes(pickle.dumps(problem))


def _gtsam_load(poses):
    _gtsam_save(poses)()
    return lambda: pickle.loads(OUT.read_bytes())


JOBS = [
    *_g2o(2),
    *_g2o(3),
    *_pair("TORO", POSES, partial(pose_file, suffix=".graph"), "GTSAM", lambda g, p: g.load2D(p)),
    *_pair(
        "BAL",
        CAMERAS,
        partial(bundle_file, format="bal"),
        "GTSAM",
        lambda gtsam, path: gtsam.readBal(path),
        lambda gtsam, scene, path: gtsam.writeBAL(path, scene),
    ),
    *_pair(
        "Bundler",
        CAMERAS,
        partial(bundle_file, format="bundler"),
        "GTSAM",
        lambda gtsam, path: gtsam.SfmData.FromBundlerFile(path),
    ),
    Job("write Bundler", CAMERAS, _write_bundler),
    *_colmap("text"),
    *_colmap("binary"),
    *_net("BIF", ".bif", is_written=True),
    *_net("UAI", ".uai", is_written=True),
    *_net("XMLBIF", ".bifxml"),
    *_net("Hugin", ".net"),
    *_net("GeNIe", ".xdsl"),
    Job("save", POSES, _save, "GTSAM", _gtsam_save),
    Job("load", POSES, _load, "GTSAM", _gtsam_load),
]
