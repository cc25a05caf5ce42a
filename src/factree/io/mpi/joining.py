"""Writes one file from the text of all the ranks."""

from collections.abc import Iterable
from pathlib import Path

from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.routes import funnelled
from factree.io.streams import replacing


def write_joined(
    ranks: Ranks, path: Path, head: Iterable[bytes], pieces: Iterable[tuple[int, bytes]]
) -> None:
    """The first rank's `head`, and then the pieces in the order that `funnelled` gives them."""
    texts = funnelled(ranks, pieces)
    if ranks.rank:
        list(texts)
        return
    with replacing(path) as stream:
        stream.writelines(head)
        stream.writelines(texts)
