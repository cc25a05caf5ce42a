"""Bundler files. The first rank parses them, and each takes a share of every piece."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from factree.backends.mpi.machines import RankProcesses
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import announced, even_share
from factree.core.graph import Graph
from factree.core.problem import Problem
from factree.errors import FormatError
from factree.io import bundler, scene
from factree.io.bundle import CAMERA, POINT, Bundle
from factree.io.bundler import Piece
from factree.io.mpi.joining import write_joined


def _share(ranks: Ranks, piece: Piece) -> Piece:
    points, views = even_share(ranks, piece.lengths)
    return Piece(
        ids=piece.ids[points].copy(),
        points=piece.points[points].copy(),
        colours=piece.colours[points].copy(),
        lengths=piece.lengths[points].copy(),
        observers=piece.observers[views].copy(),
        keys=piece.keys[views].copy(),
        pixels=piece.pixels[views].copy(),
    )


def read_bundler_part(ranks: Ranks, path: Path, chunks: Iterator[bytes]) -> Graph:
    pieces = announced(ranks, bundler.read_pieces(path, chunks))
    cameras = next(pieces)
    shares = [_share(ranks, piece) for piece in pieces]
    counts = [len(share.ids) for share in shares]
    return bundler.graph_of(path, cameras, shares, RankProcesses(ranks), counts)


def write_bundler_parts(
    ranks: Ranks, path: Path, problem: Problem, source: bundler.Source
) -> list[str]:
    if problem.batches:
        bundle = scene.bundle_of(problem, "Bundler", [])
    else:
        cameras, points = (
            problem.families[f.name].rows_in(problem.values) for f in (CAMERA, POINT)
        )
        bundle = Bundle(cameras, points, np.empty(0, int), np.empty(0, int), np.empty((0, 2)))
    if (len(bundle.points), len(bundle.pixels)) != (len(source.colours), len(source.keys)):
        raise FormatError(
            f"{path}: on MPI, Bundler is written only with the points and observations that were "
            "read. Write BAL."
        )
    texts = bundler.point_texts(bundle, source)
    shares = source.shares or []
    pieces = enumerate(b"".join(itertools.islice(texts, count)) for count in shares)
    head = bundler.head_text(bundle.cameras, int(ranks.total(len(bundle.points))))
    write_joined(ranks, path, head, pieces)
    return scene.fixes_lost(problem)
