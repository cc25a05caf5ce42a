"""Which format a file is in, which one a name asks for, and what a change of format loses."""

import errno
import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from factree.choices import Format
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError, InvalidValueError
from factree.factors.projection import DEPTHS, bal_projection
from factree.io.discrete.formats import BY_SUFFIX as DISCRETE_SUFFIXES
from factree.io.streams import plain_suffix, text_chunks

BY_SUFFIX = {
    ".g2o": "g2o",
    ".bal": "bal",
    ".out": "bundler",
    ".pyfg": "pyfg",
    ".tum": "tum",
    ".kitti": "kitti",
}
_NOT_WRITTEN = [
    ".graph",
    ".toro",
    ".isam",
    ".json",
    ".csv",
    ".npz",
    ".zip",
    ".zst",
    ".ply",
    ".nvm",
    *DISCRETE_SUFFIXES,
]
_COLMAP_FILE = re.compile(r"(cameras|images|points3D|rigs|frames)\.(bin|txt)")
_FIRST_NUMBERS = re.compile(rb"(?:[ \t]*+(?:#[^\n]*+)?\n)*+[ \t]*+([-+]?\d[^#\n]*)")
_NAMED_VERTEX = re.compile(  # after a time, except for a landmark
    rb"^[ \t]*(?:(?:VERTEX|EDGE)_\S+[ \t]+[-+.,\dE]+[ \t]+[A-Z]|VERTEX_XYZ?[ \t]+L)\d+\s",
    re.IGNORECASE | re.MULTILINE,
)
_HEAD = 1 << 14  # bytes that are searched for one


def identify(path: Path, readers: int = 1) -> tuple[str, Iterator[bytes]]:
    """The format, which is told from the content, and a file's `text_chunks`."""
    if plain_suffix(path) in DISCRETE_SUFFIXES and not path.is_dir():
        raise FormatError(
            f"{path}: its name is a discrete model's. Use ft.discrete.read, or `factree infer`."
        )
    if plain_suffix(path) == ".ft" and zipfile.is_zipfile(path):
        raise FormatError(f"{path}: ft.save wrote it. Open it with ft.load.")
    if path.is_dir() or (_COLMAP_FILE.fullmatch(path.name) and path.exists()):
        return "colmap", iter(())
    rest = text_chunks(path, readers=readers)
    first = next(rest, b"\n")
    chunks = itertools.chain([first], rest)
    numbers = _FIRST_NUMBERS.match(first)
    words = len(numbers[1].split()) if numbers else 0
    if not 1 <= words <= 3 and plain_suffix(path) != ".bal":
        end = len(first) if plain_suffix(path) == ".pyfg" else _HEAD
        return "pyfg" if _NAMED_VERTEX.search(first, 0, end) else "g2o", chunks
    version = re.match(rb"\s*# Bundle file (v\S*)", first)
    if version and version[1] != b"v0.3":
        raise FormatError(f"{path}:1: of Bundler's formats, only v0.3 is read.")
    return "bundler" if version or (words == 2 and plain_suffix(path) != ".bal") else "bal", chunks


def read_graph(path: Path, dialect: str | None, skip_unknown: bool, repair: bool) -> Graph:
    """Each reader is imported only if it is needed."""
    format, chunks = identify(path)
    if format == "colmap":
        from factree.io.colmap.reader import read_colmap

        return read_colmap(path)
    if format == "g2o":
        from factree.io.g2o.reader import read_g2o

        return read_g2o(path, chunks, dialect, skip_unknown, repair)
    if format == "pyfg":
        from factree.io.g2o.pyfg import read_pyfg

        return read_pyfg(path, chunks, skip_unknown)
    if format == "bundler":
        from factree.io.bundler import read_bundler

        return read_bundler(path, chunks)
    from factree.io.bal import read_bal

    return read_bal(path, chunks)


def check_name(path: Path, format: str | None = None) -> None:
    """Refuse a name that promises a format which is not written."""
    if format not in (None, *(known := get_args(Format))):
        raise InvalidValueError(f"format must be one of {', '.join(known)}, not {format!r}.")
    if format is None and plain_suffix(path) == ".ft":
        raise FormatError(f"{path}: that name is for factree's own format, which ft.save writes.")
    if format is None and _COLMAP_FILE.fullmatch(path.name):
        raise FormatError(f"{path}: that is one file of a COLMAP model. Name the model's folder.")
    if format is None and plain_suffix(path) in _NOT_WRITTEN:
        raise FormatError(
            f"{path}: only g2o, BAL, Bundler, COLMAP, PyFactorGraph, TUM and KITTI are written. "
            "End the name in .g2o, .bal, .out, .pyfg, .tum or .kitti, or name a folder."
        )


def _origin(source: Any) -> str:
    return getattr(source, "format", "")


def _implied_format(path: Path, graph: Graph) -> str:
    kinds = {key.form.residual.kind for key in graph.groups}
    origin = _origin(graph.source)
    is_scene = origin == "colmap" or not kinds.isdisjoint(DEPTHS)
    if is_scene and (not (path.suffix or path.exists()) or path.is_dir()):
        return "colmap"
    if plain_suffix(path) in BY_SUFFIX:
        return BY_SUFFIX[plain_suffix(path)]
    if origin == "colmap":
        return "bal" if plain_suffix(path) == ".txt" else origin
    return origin or ("bal" if bal_projection in kinds else "g2o")


def choose_format(path: Path, graph: Graph, format: str | None) -> str:
    """As asked, or by the name, or the graph's own. Refuses a place that cannot take it."""
    check_name(path, format)
    format = format or _implied_format(path, graph)
    if not format.startswith("colmap"):
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "It is a folder", os.fspath(path))
        return format
    from factree.io.colmap.writer import check_folder

    own = graph.source if _origin(graph.source) == "colmap" else None
    if format == "colmap":
        format = "colmap-text" if own and not own.is_binary else "colmap-binary"
    check_folder(path, "binary" in format, has_rigs=bool(own and own.model.rigs is not None))
    return format


def write_graph(path: Path, problem: Problem, source: Any, format: str) -> list[str]:
    """Returns what was not carried. `format` is one that `choose_format` gave."""
    if format in ("tum", "kitti"):
        from factree.io.trajectory import write_graph_poses

        return write_graph_poses(path, problem, format)
    notes: list[str] = []
    name = format.partition("-")[0]
    is_tagged = {name, _origin(source)} <= {"g2o", "pyfg"}  # whose sources are alike
    own = source if _origin(source) == name or is_tagged else None
    if name == "pyfg":
        from factree.io.g2o.pyfg_writer import write_pyfg

        return write_pyfg(path, problem, own)
    if name == "g2o" and not any(batch.form.residual.kind in DEPTHS for batch in problem.batches):
        from factree.io.g2o.writer import write_g2o

        return write_g2o(path, problem, own)
    from factree.io import bal, bundler, scene
    from factree.io.colmap import writer as colmap
    from factree.io.g2o import cameras as g2o_cameras

    if own is None and _origin(source):
        notes += source.extras()
    if name == "g2o":
        g2o_cameras.write_cameras(path, problem, own, notes)
        return notes
    if name == "bal":
        bal.write_bal(path, scene.bundle_of(problem, "BAL", notes))
    elif name == "bundler":
        bundle = scene.bundle_of(problem, "Bundler", notes)
        bundler.write_bundler(path, bundle, bundler.source_for(problem, bundle, own, notes))
    elif own is not None:
        colmap.write_colmap(path, colmap.updated_model(own, problem, notes), "binary" in format)
        return notes + scene.weights_lost(problem)
    else:
        model = colmap.new_model(scene.scene_of(problem, "COLMAP", notes), problem, notes)
        colmap.write_colmap(path, model, "binary" in format)
    if problem.pinned().any():
        notes.append(scene.FIXED_LOST)
    return notes + scene.weights_lost(problem)
