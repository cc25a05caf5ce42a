"""Which files the ranks can read and write together."""

from pathlib import Path
from typing import Any

from factree.backends.mpi.ranks import Ranks
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError
from factree.io import formats, scene
from factree.io.mpi import bal, bundler, colmap
from factree.io.streams import plain_suffix


def read_part(ranks: Ranks, path: Path) -> Graph:
    format, chunks = formats.identify(path, ranks.size) if ranks.rank == 0 else ("", iter(()))
    if (format := ranks.from_rank(0, format)) == "bal":
        return bal.read_bal_part(ranks, path, chunks)
    if format == "colmap":
        return colmap.read_colmap_part(ranks, path)
    if format == "bundler":
        return bundler.read_bundler_part(ranks, path, chunks)
    raise FormatError(
        f"{path}: on MPI, only BAL, Bundler and COLMAP are read. If this is a bundle adjustment, "
        "`factree convert` makes one of those."
    )


def choose_common_format(ranks: Ranks, path: Path, graph: Graph, format: str | None) -> str:
    """As in one process, if the parts can be written in that format."""
    if format is None and not graph.groups:  # whose factors would have told
        format = formats.BY_SUFFIX.get(plain_suffix(path), "bal")
    chosen = ranks.from_rank(
        0, formats.choose_format(path, graph, format) if not ranks.rank else ""
    )
    origin = graph.source.format if getattr(graph.source, "shares", None) is not None else "bal"
    possible = ("bundler", "bal") if origin == "bundler" else (origin,)
    if not chosen.startswith(possible):
        raise FormatError(
            f"{path}: on MPI, this graph can be written only as {' or '.join(possible)}, "
            f"not {chosen}. `factree convert` changes the format afterwards."
        )
    return chosen


def write_parts(ranks: Ranks, path: Path, problem: Problem, source: Any, format: str) -> list[str]:
    """`format` is one that `choose_common_format` gave. Returns what any part lost."""
    if format == "bal":
        notes = bal.write_bal_parts(ranks, path, problem) + (source.extras() if source else [])
    elif format == "bundler":
        notes = bundler.write_bundler_parts(ranks, path, problem, source)
    else:
        notes = colmap.write_colmap_parts(ranks, path, problem, source, "binary" in format)
    parts = ranks.gather(notes + scene.weights_lost(problem))
    return list(dict.fromkeys(note for some in parts for note in some))
