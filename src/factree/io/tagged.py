"""Text whose lines are a tag, some ids and some numbers, read into a table for each tag."""

import contextlib
import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.io.streams import line_chunks


class Syntax(NamedTuple):
    id_count: int  # -1 for any number of ids and nothing else, which gives a row for each id
    number_counts: tuple[int, ...] = (0,)  # the full count first


class Table(NamedTuple):
    """The records that have one tag and one length."""

    tag: str
    lines: NDArray[np.int64]
    ids: NDArray[np.uint64]
    numbers: NDArray[np.float64]

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Table":
        return Table(self.tag, self.lines[rows], self.ids[rows], self.numbers[rows])


def _parse(tag: str, id_count: int, count: int, lines: list[int], texts: list[str]) -> Table:
    kind = np.dtype([("ids", np.uint64, (id_count,)), ("numbers", np.float64, (count,))])
    rows = np.loadtxt(texts, kind, comments=None, ndmin=1)
    return Table(tag, np.array(lines), rows["ids"], rows["numbers"])


class _Reader:
    def __init__(self, path: Path, syntaxes: Mapping[str, Syntax], skip_unknown: bool) -> None:
        self.path, self.syntaxes, self.skip_unknown = path, syntaxes, skip_unknown
        self.parts: defaultdict[tuple[str, int], list[Table]] = defaultdict(list)
        self.skipped: Counter[str] = Counter()
        self.has_decimal_commas = False

    def error(self, line: int, complaint: str) -> FormatError:
        return FormatError(f"{self.path}:{line}: {complaint}")

    def read(self, lines: list[str], first_line: int) -> None:
        by_tag: dict[str, tuple[list[int], list[str]]] = {}
        for number, line in enumerate(lines, first_line):
            if words := line.partition("#")[0].split(None, 1):
                numbers, texts = by_tag.get(words[0]) or by_tag.setdefault(words[0], ([], []))
                numbers.append(number)
                texts.append(words[1] if len(words) > 1 else "")
        for written, (numbers, texts) in by_tag.items():
            tag = written.upper()
            if tag in self.syntaxes:
                self.read_records(tag, numbers, texts)
            elif self.skip_unknown:
                self.skipped[written[:40]] += len(numbers)
            else:
                raise self.error(numbers[0], self.unknown(written))

    def unknown(self, tag: str) -> str:
        if re.search("[,;]", tag):
            return f"{tag[:40]!r} is no record: values must be separated by spaces or tabs."
        nearest = difflib.get_close_matches(tag[:40].upper(), self.syntaxes, 1, 0.85)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return (
            f"{tag[:40]!r} is not a known record.{hint} "
            "To leave such records out, pass skip_unknown=True (--skip-unknown)."
        )

    def read_records(self, tag: str, lines: list[int], texts: list[str]) -> None:
        id_count, counts = self.syntaxes[tag]
        if id_count < 0:
            words = [text.split() or [""] for text in texts]
            lines = [line for line, ids in zip(lines, words, strict=True) for _ in ids]
            id_count, texts = 1, [word for ids in words for word in ids]
        count = len(texts[0].split()) - id_count
        if count in counts and all(texts):
            with contextlib.suppress(ValueError):
                self.parts[tag, count].append(_parse(tag, id_count, count, lines, texts))
                return
        by_count: defaultdict[int, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for line, text in zip(lines, texts, strict=True):
            count = len(text.split()) - id_count
            if count not in counts:
                cut = " Is the file cut short?" if count < counts[0] else ""
                needed, found = id_count + counts[0], id_count + count
                raise self.error(line, f"{tag} needs {needed} values, found {found}.{cut}")
            by_count[count][0].append(line)
            by_count[count][1].append(text)
        for count, (lines, texts) in by_count.items():
            self.parts[tag, count].append(self.parse_slowly(tag, id_count, count, lines, texts))

    def parse_slowly(
        self, tag: str, id_count: int, count: int, lines: list[int], texts: list[str]
    ) -> Table:
        """Allow decimal commas, and find the value that cannot be read."""
        for index, text in enumerate(texts):
            if "," in text:
                if "." in text:
                    raise self.error(lines[index], "it mixes commas with decimal points.")
                texts[index], self.has_decimal_commas = text.replace(",", "."), True
        try:
            return _parse(tag, id_count, count, lines, texts)
        except ValueError:
            if len(lines) > 1:
                for part in (slice(len(lines) // 2), slice(len(lines) // 2, None)):
                    self.parse_slowly(tag, id_count, count, lines[part], texts[part])
        for place, word in enumerate(texts[0].split()):
            is_id = place < id_count
            try:
                _parse(tag, int(is_id), int(not is_id), lines, [word])
            except ValueError:
                wanted = "an id from 0 to 2**64 - 1" if is_id else "a number"
                complaint = f"value {place + 1} of {tag} must be {wanted}, not {word[:40]!r}."
                raise self.error(lines[0], complaint) from None
        raise self.error(lines[0], f"the values of {tag} must be separated by spaces or tabs.")


def read_tables(
    path: Path, syntaxes: Mapping[str, Syntax], skip_unknown: bool
) -> tuple[list[Table], list[str]]:
    """The file's tables in order of first appearance, and notes on what was left out."""
    reader, line = _Reader(path, syntaxes, skip_unknown), 1
    for lines in line_chunks(path):
        reader.read(lines, line)
        line += len(lines)
    tables = []
    for (tag, _), parts in reader.parts.items():
        table = Table(
            tag, *(np.concatenate(column) for column in list(zip(*parts, strict=True))[1:])
        )
        parts.clear()
        if (np.diff(table.lines) < 0).any():  # one tag in several letter cases
            table = table.take(np.argsort(table.lines, kind="stable"))
        if not np.isfinite(table.numbers).all():
            bad = np.isfinite(table.numbers).all(axis=1).argmin()
            raise reader.error(table.lines[bad], f"{tag} holds NaN or infinity.")
        tables.append(table)
    notes = [f"Skipped {count:,} unknown {tag} records." for tag, count in reader.skipped.items()]
    if reader.has_decimal_commas:
        notes.append("Read commas as decimal points.")
    return sorted(tables, key=lambda table: table.lines[0]), notes
