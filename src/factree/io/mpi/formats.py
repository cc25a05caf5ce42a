"""Which files the ranks can read and write together."""

from pathlib import Path

from factree.backends.mpi.ranks import Ranks
from factree.core.file_source import FileSource
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError
from factree.io import formats, scene
from factree.io.bundler import Source as BundlerSource
from factree.io.colmap.reader import Source as ColmapSource
from factree.io.mpi import bal, bundler, colmap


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
        format = formats.format_by_suffix(path) or "bal"
    chosen = ranks.from_rank(
        0, formats.choose_format(path, graph, format) if not ranks.rank else ""
    )
    origin = "bal"
    if isinstance(graph.source, BundlerSource | ColmapSource) and graph.source.shares is not None:
        origin = graph.source.format
    possible = ("bundler", "bal") if origin == "bundler" else (origin,)
    if not chosen.startswith(possible):
        raise FormatError(
            f"{path}: on MPI, this graph can be written only as {' or '.join(possible)}, "
            f"not {chosen}. `factree convert` changes the format afterwards."
        )
    return chosen


def write_parts(
    ranks: Ranks, path: Path, problem: Problem, source: FileSource | None, format: str
) -> list[str]:
    """`format` is one that `choose_common_format` gave. Returns what any part lost."""
    if format == "bundler" and isinstance(source, BundlerSource):
        notes = bundler.write_bundler_parts(ranks, path, problem, source)
    elif format.startswith("colmap") and isinstance(source, ColmapSource):
        notes = colmap.write_colmap_parts(ranks, path, problem, source, format == "colmap-binary")
    else:
        notes = bal.write_bal_parts(ranks, path, problem) + (source.extras() if source else [])
    parts = ranks.gather(notes + scene.weights_lost(problem))
    return list(dict.fromkeys(note for some in parts for note in some))
