"""Text that holds only numbers, as BAL, Bundler and most of COLMAP do."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.io.text import numbers
from factree.io.text.numbers import COMMENT, NEWLINE, SPACE, Bytes, read_number
from factree.runtime.arrays import NONE, Floats, Indices
from factree.runtime.host import require_memory
from factree.runtime.kernel import kernel

LINES_AT_ONCE = 1 << 15


@kernel
def _scan(text: Bytes, values: Floats, ends: Indices, scratch: Bytes) -> tuple[int, int]:
    """Returns the count of whole lines, and the place of a word that is no number or else NONE."""
    at = count = line = 0
    while at < len(text):
        if text[at] == COMMENT:
            while text[at] != NEWLINE:
                at += 1
        if text[at] <= SPACE:
            ends[line] = count
            line = line + (text[at] == NEWLINE)
            at = at + 1
            continue
        value, end, flags = read_number(text, at, scratch)
        if flags > numbers.HAS_POINT or not abs(value) < np.inf:
            return line, at
        values[count] = value
        count = count + 1
        at = end
    return line, NONE


class Numbers(NamedTuple):
    """A file's numbers in order, and for each line how many there are up to its end."""

    path: Path
    values: Floats
    line_ends: NDArray[np.int64]
    first_line: int = 1

    def line_of(self, index: Any) -> Any:
        return self.line_ends.searchsorted(index, "right") + self.first_line

    def error(self, index: Any, complaint: str) -> FormatError:
        """About the number at `index`, or the end of the file."""
        line = self.line_of(min(index, len(self.values) - 1))
        return FormatError(f"{self.path}:{line}: {complaint}")

    def leading_counts(self, count: int, most: int) -> list[int]:
        """The counts that make up a file's header."""
        if len(self.values) < count:
            raise FormatError(f"{self.path}: its header is missing or cut short.")
        counts: list[int] = self.integers(slice(0, count), most + 1, "a count").tolist()
        return counts

    def integers(self, places: Any, end: float, what: str, first: int = 0) -> NDArray[np.int64]:
        """The values at an index array or a slice, which must be whole and in range(first, end)."""
        found = self.values[places]
        with np.errstate(invalid="ignore"):
            whole: NDArray[np.int64] = found.astype(np.int64)
        if (whole != found).any() or (found.size and not first <= whole.min() <= whole.max() < end):
            bad = ((whole != found) | (found < first) | (found >= end)).argmax()
            index = (
                places.start + bad * (places.step or 1) if type(places) is slice else places[bad]
            )
            raise self.error(
                index, f"{what} must be from {first} to {int(end) - 1:,}, not {found[bad]:.17g}."
            )
        return whole


def read_numbers(path: Path, chunks: Iterable[bytes], first_line: int = 1) -> Numbers:
    """`chunks` are whole lines. Comments start with #."""
    parts = [np.empty(0)]
    line_ends = [np.empty(0, np.int64)]
    count = 0
    line = first_line
    scratch = np.empty(numbers.LONGEST_NUMBER + 8, np.uint8)
    for text in filter(None, chunks):
        values = np.empty(len(text) // 2)
        ends = np.empty(len(text), np.int32)
        lines, fault = _scan(np.frombuffer(text, np.uint8), values, ends, scratch)
        if fault != NONE:
            word = re.split(rb"\s", text[fault : fault + 40])[0].decode(errors="replace")
            hint = " Use a decimal point, and spaces between values." * bool(
                re.search("[,;]", word)
            )
            raise FormatError(f"{path}:{line + lines}: {word!r} is no finite number.{hint}")
        parts.append(values[: ends[lines - 1]].copy())
        line_ends.append(ends[:lines].astype(np.int64) + count)
        count = count + len(parts[-1])
        line = line + lines
        require_memory(2 * 8 * (count + line - first_line), f"{path}: reading it")
    return Numbers(path, np.concatenate(parts), np.concatenate(line_ends), first_line)


def rows_as_text(table: NDArray[Any]) -> list[bytes]:
    """Each row in the shortest digits that read back the same, ten times faster than by repr."""
    text = orjson.dumps(np.ascontiguousarray(table), option=orjson.OPT_SERIALIZE_NUMPY)
    return text[2:-2].replace(b",", b" ").split(b"] [") if len(table) else []


def joined_rows(*tables: NDArray[Any]) -> list[bytes]:
    """The rows of tables of any types, side by side."""
    return list(map(b" ".join, zip(*map(rows_as_text, tables), strict=True)))


def lines_of(*tables: NDArray[Any], tag: str = "") -> Iterator[bytes]:
    """`joined_rows` as lines that start with `tag`, some thousands at a time."""
    start = f"{tag} ".encode().lstrip()
    for first in range(0, len(tables[0]), LINES_AT_ONCE):
        rows = joined_rows(*(table[first : first + LINES_AT_ONCE] for table in tables))
        yield start + (b"\n" + start).join(rows) + b"\n"


def ranks_within(groups: NDArray[Any]) -> NDArray[np.intp]:
    """For each item, how many earlier ones are in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return ranks
