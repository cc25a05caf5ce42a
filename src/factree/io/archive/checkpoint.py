"""The file from which a solve on MPI goes on: a NumPy .npz of values by family and id.

It says nothing of the ranks that wrote it. Only the first rank opens it, and it passes through
that one in pieces.
"""

import contextlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.part import Part, ids_of
from factree.backends.mpi.routes import announced, funnelled
from factree.backends.mpi.solver import Progress
from factree.errors import FactreeError, FormatError, InvalidValueError
from factree.io.archive.checks import require
from factree.io.archive.saved_file import DAMAGE, arrays_in, history_from
from factree.io.streams import replacing
from factree.runtime.arrays import NONE, Floats

VERSION = 1
_FORMAT = "factree checkpoint"
_ROWS_AT_ONCE = 1 << 16
_ADVICE = "Remove it, or name another checkpoint."


def _row_type(size: int) -> np.dtype[Any]:
    return np.dtype([("family", "<u4"), ("id", "<u8"), ("value", "<f8", (size,))])


def _npy(array: NDArray[Any]) -> bytes:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()


def _pieces(part: Part, values: Floats) -> Iterator[tuple[int, bytes]]:
    chosen = part.moves & part.is_owner
    for number, name in enumerate(part.kinds):
        if family := part.problem.families.get(name):
            own = np.flatnonzero(chosen[family.variables])
            for first in range(0, len(own), _ROWS_AT_ONCE):
                rows = own[first : first + _ROWS_AT_ONCE]
                piece = np.empty(len(rows), _row_type(family.space.size))
                piece["family"], piece["id"] = number, ids_of(family)[rows]
                piece["value"] = family.rows_in(values)[rows]
                yield number, _npy(piece)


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
            "format": _FORMAT,
            "version": VERSION,
            "fingerprint": self._fingerprint,
            "families": list(part.kinds),
            "damping": progress.damping,
        }
        pieces = funnelled(part.ranks, _pieces(part, progress.values))
        if part.ranks.rank:
            list(pieces)
            return
        with replacing(self._path, compress=False) as stream, zipfile.ZipFile(stream, "w") as file:
            file.writestr("header.npy", _npy(np.frombuffer(json.dumps(header).encode(), np.uint8)))
            file.writestr("history.npy", _npy(np.array(progress.history, np.float64)))
            for number, piece in enumerate(pieces):
                file.writestr(f"values{number}.npy", piece)

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except FactreeError:
            raise
        except DAMAGE as error:
            raise FormatError(
                f"{self}: it is damaged, or is no checkpoint ({error!s:.200}). {_ADVICE}"
            ) from None

    def _contents(self, part: Part) -> Iterator[Any]:
        """If the file exists: the history and the damping, then pieces of the values."""
        if not self._path.exists():
            return
        with self._refusing_damage():
            arrays = (array for _, array in arrays_in(self._path))
            header = json.loads(next(arrays, np.empty(0)).tobytes())
            if header["format"] != _FORMAT:
                raise ValueError("ft.save wrote it" if "graph" in header else "its format differs")
            if header["version"] > VERSION:
                raise FormatError(
                    f"{self}: it is of version {header['version']}, from a later factree; this "
                    f"one reads up to {VERSION}."
                )
            if header["fingerprint"] != self._fingerprint:
                raise FormatError(
                    f"{self}: it is the checkpoint of another problem, whose factors or fixed "
                    f"values differ. {_ADVICE}"
                )
            history = history_from(next(arrays, np.empty(0)))
            require(history and all(0 <= step.cost < math.inf for step in history), "its history")
            require(0 <= header["damping"] < math.inf, "its damping")
            yield history, float(header["damping"])
            for piece in arrays:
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
            raise FormatError(f"{self}: it is damaged, and has no value of {missing}. {_ADVICE}")
        return Progress(values, *state)
