"""The file from which a solve on MPI is resumed: its history, and values by family and id.

It says nothing of the ranks that wrote it. Only the first rank opens it, and the values pass
through that one in pieces.
"""

import io
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from factree.backends.mpi.part import Part, ids_of
from factree.backends.mpi.routes import announced, funnelled
from factree.backends.mpi.solver import Progress
from factree.errors import FormatError, InvalidValueError
from factree.io.archive.container import CHECKPOINT, require
from factree.io.archive.history import history_from, history_rows
from factree.runtime.arrays import NONE, Floats

_ROWS_AT_ONCE = 1 << 16


def _row_type(size: int) -> np.dtype[Any]:
    return np.dtype([("family", "<u4"), ("id", "<u8"), ("value", "<f8", (size,))])


def _pieces(part: Part, values: Floats) -> Iterator[tuple[int, bytes]]:
    chosen = part.moves & part.is_owner
    for number, name in enumerate(part.kinds):
        if family := part.problem.families.get(name):
            own = np.flatnonzero(chosen[family.variables])
            for first in range(0, len(own), _ROWS_AT_ONCE):
                rows = own[first : first + _ROWS_AT_ONCE]
                piece = np.empty(len(rows), _row_type(family.space.size))
                piece["family"] = number
                piece["id"] = ids_of(family)[rows]
                piece["value"] = family.rows_in(values)[rows]
                np.save(stream := io.BytesIO(), piece)
                yield number, stream.getvalue()


class CheckpointFile:
    def __init__(self, path: str | os.PathLike[str], seconds: float) -> None:
        if not (isinstance(seconds, int | float | np.number) and seconds >= 0):
            raise InvalidValueError(f"checkpoint_seconds must be 0 or more, not {seconds!r}.")
        self._path = Path(path)
        self.seconds = float(seconds)
        self._fingerprint = ""

    def __str__(self) -> str:
        return str(self._path)

    def save(self, part: Part, progress: Progress) -> None:
        header = {
            "fingerprint": self._fingerprint,
            "families": list(part.kinds),
            "damping": progress.damping,
        }
        pieces = funnelled(part.ranks, _pieces(part, progress.values))
        if part.ranks.rank:
            list(pieces)
            return
        history = [("history", history_rows(progress.history))]
        values = ((f"values{k}", np.load(io.BytesIO(piece))) for k, piece in enumerate(pieces))
        CHECKPOINT.write(self._path, header, itertools.chain(history, values))

    def _contents(self, part: Part) -> Iterator[Any]:
        """If the file exists: the history and the damping, then pieces of the values."""
        if not self._path.exists():
            return
        with CHECKPOINT.reading(self._path) as (header, arrays):
            if header["fingerprint"] != self._fingerprint:
                raise FormatError(
                    "it is the checkpoint of another problem, whose factors or fixed values "
                    f"differ.{CHECKPOINT.advice}"
                )
            history = history_from(arrays["history"])
            require(history and all(0 <= step.cost < math.inf for step in history), "its history")
            require(0 <= header["damping"] < math.inf, "its damping")
            yield history, float(header["damping"])
            for piece in (arrays[key] for key in arrays if key.startswith("values")):
                name = header["families"][piece["family"][0]]
                require(name in list(part.kinds), "its list of families")
                piece = piece.astype(_row_type(part.kinds[name].size), casting="equiv")
                require(piece.ndim == 1 and np.isfinite(piece["value"]).all(), f"a {name}")
                yield name, piece["id"].copy(), piece["value"].copy()

    def load(self, part: Part, guess: Floats) -> Progress | None:
        self._fingerprint = part.fingerprint()
        contents = announced(part.ranks, self._contents(part))
        if (state := next(contents, None)) is None:
            return None
        values = guess.copy()
        is_missing = part.moves.copy()
        for name, ids, numbers in contents:
            if family := part.problem.families.get(name):
                rows = family.table.find(ids)
                family.rows_in(values)[rows[rows != NONE]] = numbers[rows != NONE]
                is_missing[family.variables][rows[rows != NONE]] = False
        if is_missing.any():
            missing = part.problem.name_variables(is_missing)
            raise FormatError(
                f"{self}: it is damaged, and has no value of {missing}.{CHECKPOINT.advice}"
            )
        return Progress(values, *state)
