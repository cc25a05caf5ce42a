"""The container of saved files and checkpoints: a NumPy .npz of plain arrays and a JSON header.

The header names the format and its version. Nothing in the file is code.
"""

import io
import itertools
import json
import struct
import tokenize
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import FactreeError, FormatError, LimitError
from factree.io.streams import replacing

# What reading a damaged file may raise.
_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    ImportError,
    RuntimeError,
    SyntaxError,
    struct.error,
    tokenize.TokenError,
)


def require(is_sound: object, what: str) -> None:
    """A check on a file's content, for use within `Container.reading`."""
    if not is_sound:
        raise ValueError(f"{what} is malformed")


class _StoredArrays(Mapping[str, NDArray[Any]]):
    """Each is read when it is asked for. They are not compressed, so none exceeds the file."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        members = archive.infolist()
        if any(member.compress_type for member in members):
            raise LimitError(f"{path}: it is compressed, which a factree file never is.")
        size = path.stat().st_size
        require(sum(member.file_size for member in members) <= size, "its list of arrays")
        require(all(0 <= member.header_offset < size for member in members), "its list of arrays")
        self._archive = archive
        self._members = {member.filename.removesuffix(".npy"): member for member in members}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __getitem__(self, name: str) -> NDArray[Any]:
        # Read whole, so that its checksum is checked before any of it is believed.
        stream = io.BytesIO(self._archive.read(self._members[name]))
        np.lib.format.read_magic(stream)
        shape, is_fortran, kind = np.lib.format.read_array_header_1_0(stream)
        if kind.hasobject:
            raise ValueError("it holds a pickle")
        array = np.frombuffer(stream.getbuffer()[stream.tell() :], kind)
        return array.reshape(shape, order="F" if is_fortran else "C")


class Container(NamedTuple):
    format: str
    version: int  # that is written; every earlier one is read too
    writer: str  # the rest are for error messages
    if_foreign: str
    advice: str = ""

    def write(
        self, path: Path, header: dict[str, Any], arrays: Iterable[tuple[str, NDArray[Any]]]
    ) -> None:
        """Holds only one of the arrays at a time."""
        header = {"format": self.format, "version": self.version, **header}
        text = np.frombuffer(json.dumps(header, default=np.generic.item).encode(), np.uint8)
        with replacing(path, compress=False) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, array in itertools.chain([("header", text)], arrays):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[dict[str, Any], Mapping[str, NDArray[Any]]]]:
        """The header and the arrays. An error in the block is reported as the file's."""
        try:
            with zipfile.ZipFile(path) as archive:
                arrays = _StoredArrays(path, archive)
                header = json.loads(arrays["header"].tobytes())
                self._check(header)
                yield header, arrays
        except LimitError:
            raise
        except FactreeError as error:
            raise FormatError(f"{path}: {error}") from None
        except _DAMAGE as error:
            raise FormatError(
                f"{path}: it is damaged, or {self.if_foreign} ({error!s:.200}).{self.advice}"
            ) from None

    def _check(self, header: dict[str, Any]) -> None:
        for other in (SAVED_FILE, CHECKPOINT):
            if header.get("format") == other.format != self.format:
                raise ValueError(f"{other.writer} wrote it")
        if header["version"] > self.version:
            raise FormatError(
                f"It is of format version {header['version']}, from a later factree; "
                f"this one reads up to {self.version}."
            )
        require(header["format"] == self.format, "its header")


SAVED_FILE = Container("factree", 2, "ft.save", "was not written by ft.save")
CHECKPOINT = Container(
    "factree checkpoint",
    1,
    "ft.solve(checkpoint=...)",
    "is no checkpoint",
    " Remove it, or name another checkpoint.",
)
