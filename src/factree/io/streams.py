"""Opening plain and compressed files, and replacing files atomically."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from factree.errors import FormatError, LimitError
from factree.io.drafts import draft_of

MOST_CHARACTERS = 16 << 30
LONGEST_LINE = 1 << 20
# These guard against decompression bombs.
MOST_EXPANSION = 200  # times a compressed file's size
FREE_EXPANSION = 1 << 25  # characters, to which any file may expand
_CHUNK = 1 << 20

_COMPRESSORS: dict[str, Callable[..., IO[Any]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def plain_suffix(path: Path) -> str:
    """The suffix in lower case, looking past a compressor's."""
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSORS else path
    return plain.suffix.lower()


def text_chunks(
    path: Path,
    longest_line: int = LONGEST_LINE,
    readers: int = 1,
    check_length: Callable[[int], None] = lambda _: None,
) -> Iterator[bytes]:
    """A UTF-8 text file in pieces of some thousand lines, each line ending in a plain newline.

    `readers` is the count of processes between which the pieces are divided. `check_length` is
    given the count of characters so far, before a line is refused for its length.
    """
    opener = _COMPRESSORS.get(path.suffix.lower(), open)
    total = 0
    is_packed = opener is not open and path.is_file()
    room = max(MOST_EXPANSION * path.stat().st_size, FREE_EXPANSION) if is_packed else sys.maxsize
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
        if opener in (bz2.open, lzma.open):
            # They would take a later stream that starts damaged for the end of the file.
            cast(Any, stream).buffer._buffer.raw._trailing_error = ()
        while True:
            try:
                text = stream.read(_CHUNK)
                text += (rest := stream.readline(min(longest_line, room)))
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise FormatError(f"{path}: it is cut short or damaged ({error}).") from None
            if not text:
                return
            if "\0" in text:
                raise FormatError(
                    f"{path}: it is not UTF-8 text. Save it as that or, if it is compressed, "
                    f"end its name in {', '.join(_COMPRESSORS)}."
                )
            total += len(text)
            if total > room:
                raise LimitError(
                    f"{path}: it expands to over {MOST_EXPANSION} times its size. If it is sound, "
                    "decompress it first."
                )
            check_length(total)
            if len(rest) == longest_line:
                raise LimitError(f"{path}: a line has over {longest_line:,} characters.")
            if total > (most := readers * MOST_CHARACTERS):
                raise LimitError(f"{path}: it holds over {most >> 30} GiB of text.")
            yield (text if text.endswith("\n") else text + "\n").encode(errors="surrogateescape")


@contextmanager
def replacing(path: Path, *, compress: bool = True) -> Iterator[IO[bytes]]:
    """A binary stream whose content takes the place of `path` only once it is whole."""
    suffix = path.suffix.lower() if compress else ""
    if path.exists() and not path.is_file():  # a pipe or device must not be replaced by a file
        with path.open("wb") as stream:
            yield stream
        return
    with draft_of(path) as file:
        if suffix == ".gz":  # with no name or time in it, so that equal graphs give equal files
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        elif suffix in _COMPRESSORS:
            with _COMPRESSORS[suffix](file, "wb") as stream:
                yield stream
        else:
            yield file
