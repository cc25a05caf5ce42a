"""The table of graph formats: which one a file is in, and which one a name asks for.

To add a format, write a module with a reader, a writer or both, and enter it in `FORMATS`.
"""

import errno
import itertools
import os
import pkgutil
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from factree.core.file_source import FileSource
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError, InvalidValueError
from factree.factors.projection import DEPTHS, bal_projection
from factree.io.discrete.formats import BY_SUFFIX as DISCRETE_SUFFIXES
from factree.io.options import ReadOptions
from factree.io.streams import LONGEST_LINE, MOST_CHARACTERS, plain_suffix, text_chunks

_COLMAP_FILE = re.compile(r"(cameras|images|points3D|rigs|frames)\.(bin|txt)")
_FIRST_NUMBERS = re.compile(rb"(?:[ \t]*+(?:#[^\n]*+)?\n)*+[ \t]*+([-+]?\d[^#\n]*)")
_NAMED_VERTEX = re.compile(  # after a time, except for a landmark
    rb"^[ \t]*(?:(?:VERTEX|EDGE)_\S+[ \t]+[-+.,\dE]+[ \t]+[A-Z]|VERTEX_XYZ?[ \t]+L)\d+\s",
    re.IGNORECASE | re.MULTILINE,
)
_SEARCHED_BYTES = 1 << 14  # for a named vertex, so that large g2o files are not slowed down


def first_line_length(head: bytes) -> int:
    """The count of words on the first line that is no comment, or 0 unless a number starts it."""
    numbers = _FIRST_NUMBERS.match(head)
    return len(numbers[1].split()) if numbers else 0


def _is_bundler(suffix: str, head: bytes) -> bool:
    if re.match(rb"\s*# Bundle file v", head):
        return suffix == ".bal" or 1 <= first_line_length(head) <= 3
    return suffix != ".bal" and first_line_length(head) == 2


def _is_bal(suffix: str, head: bytes) -> bool:
    return (suffix == ".bal" or 1 <= first_line_length(head) <= 3) and not _is_bundler(suffix, head)


def _is_pyfg(suffix: str, head: bytes) -> bool:
    return bool(_NAMED_VERTEX.search(head, 0, len(head) if suffix == ".pyfg" else _SEARCHED_BYTES))


def _is_json(suffix: str, head: bytes) -> bool:
    return suffix == ".json" or bool(re.match(rb"\s*\{", head))


class FileFormat(NamedTuple):
    """Functions are named as "module:function" within `factree.io`, and imported when needed."""

    title: str
    suffix: str | None = None  # that asks for this format in writing
    writer: str | None = None  # (path, problem, source) -> notes on what was not carried
    reader: str | None = None  # (path, text chunks, ReadOptions) -> Graph
    detect: Callable[[str, bytes], bool] | None = None  # from a file's suffix and first chunk


# A file is read by the first format that detects it, or else as g2o.
FORMATS = {
    "g2o": FileFormat("g2o", ".g2o", "g2o.writer:write_g2o", "g2o.reader:read_g2o"),
    "bal": FileFormat("BAL", ".bal", "bal:write_bal", "bal:read_bal", _is_bal),
    "bundler": FileFormat(
        "Bundler", ".out", "bundler:write_bundler", "bundler:read_bundler", _is_bundler
    ),
    "pyfg": FileFormat(
        "PyFactorGraph", ".pyfg", "g2o.pyfg_writer:write_pyfg", "g2o.pyfg:read_pyfg", _is_pyfg
    ),
    "open3d": FileFormat("Open3D", ".json", "open3d:write_open3d", "open3d:read_open3d", _is_json),
    "colmap": FileFormat("COLMAP", reader="colmap.reader:read_colmap"),  # written as one of:
    "colmap-text": FileFormat("COLMAP", writer="colmap.writer:write_text"),
    "colmap-binary": FileFormat("COLMAP", writer="colmap.writer:write_binary"),
    "tum": FileFormat("TUM", ".tum", "trajectory:write_tum"),
    "kitti": FileFormat("KITTI", ".kitti", "trajectory:write_kitti"),
}
# Unless a format is entered for one of these, a graph under that name would be mistaken for it.
_FOREIGN_SUFFIXES = {".graph", ".toro", ".isam", ".csv", ".npz", ".zip", ".zst", ".ply"}
_FOREIGN_SUFFIXES |= {".nvm", *DISCRETE_SUFFIXES}


def format_by_suffix(path: Path) -> str | None:
    suffix = plain_suffix(path)
    return next((name for name, entry in FORMATS.items() if entry.suffix == suffix), None)


def identify(path: Path, readers: int = 1) -> tuple[str, Iterator[bytes]]:
    """The format, which is told from the content, and a file's `text_chunks`."""
    suffix = plain_suffix(path)
    if suffix in DISCRETE_SUFFIXES and not path.is_dir():
        raise FormatError(
            f"{path}: its name is a discrete model's. Use ft.discrete.read, or `factree infer`."
        )
    if suffix == ".ft" and zipfile.is_zipfile(path):
        raise FormatError(f"{path}: ft.save wrote it. Open it with ft.load.")
    if path.is_dir() or (_COLMAP_FILE.fullmatch(path.name) and path.exists()):
        return "colmap", iter(())
    # JSON may be one line.
    rest = text_chunks(path, MOST_CHARACTERS if suffix == ".json" else LONGEST_LINE, readers)
    head = next(rest, b"\n")
    found = (name for name, entry in FORMATS.items() if entry.detect and entry.detect(suffix, head))
    return next(found, "g2o"), itertools.chain([head], rest)


def read_graph(path: Path, options: ReadOptions) -> Graph:
    format, chunks = identify(path)
    read = pkgutil.resolve_name(f"factree.io.{FORMATS[format].reader}")
    graph: Graph = read(path, chunks, options)
    return graph


def check_name(path: Path, format: str | None = None) -> None:
    """Refuse a name that promises a format which is not written."""
    if format is not None:
        if format not in list(FORMATS):
            raise InvalidValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    elif plain_suffix(path) == ".ft":
        raise FormatError(f"{path}: that name is for factree's own format, which ft.save writes.")
    elif _COLMAP_FILE.fullmatch(path.name):
        raise FormatError(f"{path}: that is one file of a COLMAP model. Name the model's folder.")
    elif plain_suffix(path) in _FOREIGN_SUFFIXES and not format_by_suffix(path):
        *titles, last = dict.fromkeys(entry.title for entry in FORMATS.values() if entry.writer)
        suffixes = ", ".join(entry.suffix for entry in FORMATS.values() if entry.suffix)
        raise FormatError(
            f"{path}: only {', '.join(titles)} and {last} are written. "
            f"End the name in one of {suffixes}, or name a folder."
        )


def _implied_format(path: Path, graph: Graph) -> str:
    kinds = {key.form.residual.kind for key in graph.groups}
    origin = graph.source.format if isinstance(graph.source, FileSource) else None
    is_scene = origin == "colmap" or not kinds.isdisjoint(DEPTHS)
    if is_scene and (not (path.suffix or path.exists()) or path.is_dir()):
        return "colmap"
    if named := format_by_suffix(path):
        return named
    if origin == "colmap" and plain_suffix(path) == ".txt":
        return "bal"
    return origin or ("bal" if bal_projection in kinds else "g2o")


def choose_format(path: Path, graph: Graph, format: str | None) -> str:
    """As asked, or by the name, or the graph's own. Refuses a place that cannot take it."""
    check_name(path, format)
    format = format or _implied_format(path, graph)
    if format.startswith("colmap"):
        from factree.io.colmap.writer import choose_encoding

        return choose_encoding(path, graph.source, format)
    if FORMATS[format].writer is None:
        raise FormatError(f"{path}: {FORMATS[format].title} is only read. Name another format.")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder", os.fspath(path))
    return format


def write_graph(path: Path, problem: Problem, source: FileSource | None, format: str) -> list[str]:
    """Returns what was not carried. `format` is one that `choose_format` gave."""
    write = pkgutil.resolve_name(f"factree.io.{FORMATS[format].writer}")
    notes: list[str] = write(path, problem, source)
    return notes
