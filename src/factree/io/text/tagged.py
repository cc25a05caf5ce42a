"""Text whose lines are a tag, some ids and some numbers, read into a table for each tag."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError
from factree.io.text import numbers
from factree.io.text.numbers import (
    LOWER_CASE,
    NEWLINE,
    SPACE,
    Bytes,
    ends_word,
    read_id,
    read_number,
)
from factree.runtime.arrays import NONE, Indices
from factree.runtime.host import require_memory
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import wide

ONLY_IDS = 1 << 30

# How ids are written. A signed one is stored as an int64, and a name such as A12 as GTSAM's key.
UNSIGNED, SIGNED, NAMED = range(3)
NAME_SHIFT = 56
_ID_WORDS = "an id from 0 to 2**64 - 1", "an id of under 64 bits", "a name such as A12"
_LETTER_A, _LETTER_Z = b"AZ"
_WORD = re.compile(rb"[^\0- #]+")

_BYTES_PER_VALUE = 24  # at the least, by the time that the graph is built


class Syntax(NamedTuple):
    id_count: int  # with ONLY_IDS, each id of a record gets a row
    number_counts: tuple[int, ...] = (0,)  # the full count first
    part: "Part | None" = None  # which follows the ids, as many times as the last of them says
    id_style: int = UNSIGNED
    first_id: int = 0  # the count of numbers before the ids; a table has them before the others


class Part(NamedTuple):
    """A tag, a weight, then ids and numbers. A table has all the parts' ids after its own."""

    tag: str
    id_count: int
    number_count: int

    @property
    def size(self) -> int:
        return 2 + self.id_count + self.number_count


class Table(NamedTuple):
    """The records that have one tag and one length."""

    tag: str
    lines: NDArray[np.int64]
    ids: NDArray[np.uint64]
    numbers: NDArray[np.float64]

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Table":
        return Table(self.tag, self.lines[rows], self.ids[rows], self.numbers[rows])


_LINE = np.dtype(
    [
        ("start", np.int32),
        ("tag", np.int32),  # NONE if it is unknown; one past the last if the line is blank
        ("first_value", np.int32),
        ("value_count", np.int32),
        ("flags", np.int32),  # of its numbers, as `read_number` reports them
        ("malformed", np.int32),  # the first value that is, or NONE
    ]
)


class _Tags(NamedTuple):
    names: Bytes  # each followed by a space
    starts: Indices
    id_counts: Indices
    id_styles: Indices
    first_ids: Indices
    part_tags: Indices
    part_id_counts: Indices
    part_sizes: Indices  # 0 for a record without parts


@inline
def _skip_blanks(text: Bytes, at: int) -> int:
    while text[at] <= SPACE and text[at] != NEWLINE:
        at += 1
    return at


@inline
def _find_tag(text: Bytes, at: int, tags: _Tags, likely: int) -> int:
    for attempt in range(-1, len(tags.starts)):
        tag = likely if attempt < 0 else attempt
        name = tags.starts[tag]
        length = 0
        while not ends_word(text[at + length]):
            if text[at + length] | LOWER_CASE != tags.names[name + length] | LOWER_CASE:
                break
            length += 1
        if ends_word(text[at + length]) and tags.names[name + length] == SPACE:
            return tag
    return NONE


@inline
def _read_id(text: Bytes, at: int, style: int) -> tuple[Any, int, int]:
    letter = text[at] & ~LOWER_CASE
    is_negative = style == SIGNED and text[at] == numbers.MINUS
    is_name = style == NAMED and _LETTER_A <= letter <= _LETTER_Z
    value, end, found = read_id(text, at + (is_negative or is_name))
    if style == NAMED:
        found |= 0 if is_name and value >> np.uint64(NAME_SHIFT) == 0 else numbers.IS_MALFORMED
        value |= np.uint64(letter) << np.uint64(NAME_SHIFT)
    elif style == SIGNED:
        found |= numbers.IS_MALFORMED if value >> np.uint64(63) else 0
        value = np.uint64(0) - value if is_negative else value
    return value, end, found


@kernel
def _scan(
    text: Bytes,
    tags: _Tags,
    lines: Annotated[NDArray[Any], _LINE],
    ids: NDArray[np.uint64],
    reals: NDArray[np.float64],
    scratch: Bytes,
) -> None:
    """`text` ends in a newline. `ids` and `reals` are two views of the memory for the values."""
    at = value = likely = 0
    for index in range(len(lines)):
        line = lines[index]
        line.start = at
        line.first_value = value
        line.malformed = NONE
        flags = 0
        at = _skip_blanks(text, at)
        line.tag = len(tags.starts) if ends_word(text[at]) else _find_tag(text, at, tags, likely)
        if 0 <= line.tag < len(tags.starts):
            likely = wide(line.tag)
            found = 0
            while True:
                while not ends_word(text[at]):
                    at += 1
                at = _skip_blanks(text, at)
                if ends_word(text[at]):
                    break
                place = value - line.first_value - tags.first_ids[likely] - tags.id_counts[likely]
                is_id = -tags.id_counts[likely] <= place < 0
                is_tag = False
                if not is_id and tags.part_sizes[likely]:
                    place %= tags.part_sizes[likely]
                    is_id = 2 <= place < 2 + tags.part_id_counts[likely]
                    is_tag = place == 0
                if is_tag:
                    wanted = wide(tags.part_tags[likely])
                    is_right = _find_tag(text, at, tags, wanted) == wanted
                    found = 0 if is_right else numbers.IS_MALFORMED
                elif is_id:
                    ids[value], at, found = _read_id(text, at, tags.id_styles[likely])
                else:
                    reals[value], at, found = read_number(text, at, scratch)
                if found & numbers.IS_MALFORMED and line.malformed == NONE:
                    line.malformed = value - line.first_value
                value = value + 1
                flags = flags | found
        line.value_count = value - line.first_value
        line.flags = flags
        while text[at] != NEWLINE:
            at += 1
        at += 1


class Grammar:
    """The syntax of each tag.

    Records with a tag in `ignored` are counted, and those in `irregular` are handed on as text.
    `refusals` says of some others why they cannot be read.
    """

    def __init__(
        self,
        syntaxes: Mapping[str, Syntax],
        *,
        ignored: Collection[str] = (),
        irregular: Collection[str] = (),
        refusals: Mapping[str, str] | None = None,
    ) -> None:
        self.syntaxes = syntaxes
        self.names = list(syntaxes)
        self.ignored = ignored
        self.irregular = irregular
        self.refusals = refusals or {}
        ids = [(syntax.id_count, syntax.id_style, syntax.first_id) for syntax in syntaxes.values()]
        parts = [
            (self.names.index(part.tag), part.id_count, part.size) if part else (0, 0, 0)
            for part in (syntax.part for syntax in syntaxes.values())
        ]
        self.tags = _Tags(
            np.frombuffer(" ".join([*syntaxes, ""]).encode(), np.uint8),
            np.cumsum([0, *(len(name) + 1 for name in self.names[:-1])], dtype=np.int32),
            *np.array(ids, np.int32).T.copy(),
            *np.array(parts, np.int32).T.copy(),
        )


class IrregularRecord(NamedTuple):
    tag: str
    line: int
    text: bytes  # after the tag


class Contents(NamedTuple):
    tables: list[Table]  # in order of first appearance
    irregular: list[IrregularRecord]
    ignored: Counter[str]
    notes: list[str]


class _Reader:
    def __init__(self, path: Path, grammar: Grammar, skip_unknown: bool) -> None:
        self.path = path
        self.skip_unknown = skip_unknown
        self.syntaxes = grammar.syntaxes
        self.names = grammar.names
        self.tags = grammar.tags
        self.parts: defaultdict[tuple[str, int], list[Table]] = defaultdict(list)
        self.grammar = grammar
        self.skipped: Counter[str] = Counter()
        self.ignored: Counter[str] = Counter()
        self.irregular: list[IrregularRecord] = []
        self.first_line = 1
        self.flags = 0
        self.ambiguous_line = 0
        self.value_count = 0

    def error(self, line: Any, complaint: str) -> FormatError:
        return FormatError(f"{self.path}:{line}: {complaint}")

    def read(self, text: bytes) -> None:
        lines = np.empty(text.count(b"\n"), _LINE)
        values = np.empty(len(text) // 2, np.uint64)
        scratch = np.empty(numbers.LONGEST_NUMBER + 8, np.uint8)
        _scan(
            np.frombuffer(text, np.uint8),
            self.tags,
            lines,
            values,
            values.view(np.float64),
            scratch,
        )
        shapes = lines["tag"].astype(np.int64) * ONLY_IDS + lines["value_count"]
        is_wrong = lines["malformed"] != NONE
        for shape in sorted({shapes.item(0), *shapes[1:][shapes[1:] != shapes[:-1]].tolist()}):
            index, count = divmod(shape, ONLY_IDS)
            (rows,) = (shapes == shape).nonzero()
            if index == NONE:
                places = zip(rows.tolist(), lines["start"][rows].tolist(), strict=True)
                is_wrong[rows] = [not self.set_aside(text, *place) for place in places]
            elif index < len(self.names):
                is_wrong[rows] |= not self.keep(self.names[index], count, rows, lines, values)
        if is_wrong.any():
            row = is_wrong.argmax()
            raise self.error(
                self.first_line + row, self.complaint(lines[row], _words(text, lines["start"][row]))
            )
        is_ambiguous = lines["flags"] & numbers.HAS_AMBIGUOUS_COMMA != 0
        if not self.ambiguous_line and is_ambiguous.any():
            self.ambiguous_line = self.first_line + int(is_ambiguous.argmax())
        self.flags |= int(np.bitwise_or.reduce(lines["flags"]))
        self.first_line += len(lines)
        self.value_count += int(lines["value_count"].sum())
        require_memory(_BYTES_PER_VALUE * self.value_count, f"{self.path}: reading it")

    def set_aside(self, text: bytes, row: int, start: int) -> bool:
        """Account for a record that has no syntax, unless it is an error."""
        found = next(_WORD.finditer(text, start))
        word = found[0][:60].decode(errors="replace")
        if (tag := word.upper()) in self.grammar.ignored:
            self.ignored[tag] += 1
        elif tag in self.grammar.irregular:
            rest = text[found.end() : text.index(b"\n", start) + 1]
            self.irregular.append(IrregularRecord(tag, self.first_line + row, rest))
        elif self.skip_unknown:
            self.skipped[word] += 1
        else:
            return False
        return True

    def keep(
        self,
        tag: str,
        count: int,
        rows: NDArray[np.intp],
        lines: NDArray[Any],
        values: NDArray[np.uint64],
    ) -> bool:
        """Store the records in `rows`, unless `count` values are not what their tag takes."""
        id_count, number_counts, part, _, first_id = self.syntaxes[tag]
        firsts = lines["first_value"][rows]
        line_numbers = rows + self.first_line
        if id_count == ONLY_IDS and count:
            firsts = (firsts[:, np.newaxis] + np.arange(count)).ravel()
            line_numbers = line_numbers.repeat(count)
            id_count = count = 1
        if count - id_count not in number_counts:
            return False
        windows = np.ndarray((len(values) - count + 1, count), np.uint64, values, strides=(8, 8))
        table = windows[firsts]
        if first_id:
            table[:, : first_id + id_count] = np.roll(table[:, : first_id + id_count], id_count, 1)
        ids = table[:, :id_count]
        reals = table[:, id_count:]
        if part is not None:
            reals = reals.reshape(len(table), -1, part.size)
            if (wrong := ids[:, -1] != reals.shape[1]).any():
                raise self.error(
                    line_numbers[wrong][0],
                    f"{tag} announces {ids[wrong, -1][0]} components, but has {reals.shape[1]}.",
                )
            own = slice(2, 2 + part.id_count)
            ids = np.hstack([ids, reals[..., own].reshape(len(table), -1)])
            reals = np.delete(reals, [0, *range(part.size)[own]], 2).reshape(len(table), -1).copy()
        self.parts[tag, count].append(Table(tag, line_numbers, ids, reals.view(np.float64)))
        return True

    def complaint(self, line: Any, words: list[str]) -> str:
        if line["tag"] == NONE:
            if re.search("[,;]", words[0]):
                return f"{words[0]!r} is no record: values must be separated by spaces or tabs."
            nearest = difflib.get_close_matches(words[0].upper(), self.names, 1, 0.92)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            reason = self.grammar.refusals.get(words[0].upper(), f"is not a known record.{hint}")
            cure = "To leave such records out, pass skip_unknown=True (--skip-unknown)."
            return f"{words[0]!r} {reason} {cure}"
        tag = self.names[line["tag"]]
        found = line["value_count"]
        place = line["malformed"]
        id_count, counts, part, id_style, first_id = self.syntaxes[tag]
        needed = 1 if id_count == ONLY_IDS else id_count + counts[0]
        if part is not None and found >= id_count and re.fullmatch("[0-9]+", words[id_count]):
            if not 1 <= int(words[id_count]) <= len(counts):
                return f"{tag} must have 1 to {len(counts)} components, not {words[id_count]}."
            needed = id_count + part.size * int(words[id_count])
        if place == NONE or (place == found - 1 and found < needed):
            cut = " Is the file cut short?" if found < needed else ""
            return f"{tag} needs {needed} values, found {found}.{cut}"
        an_id = _ID_WORDS[id_style]
        a_number = "a finite number"
        wanted = an_id if 0 <= place - first_id < id_count else a_number
        if part is not None and place >= id_count:
            kinds = [part.tag, a_number, *[an_id] * part.id_count, *[a_number] * part.number_count]
            wanted = kinds[(place - id_count) % part.size]
        return f"value {place + 1} of {tag} must be {wanted}, not {words[place + 1]!r}."


def _words(text: bytes, start: int) -> list[str]:
    line = text[start : text.index(b"\n", start)].partition(b"#")[0]
    return [word[:60].decode(errors="replace") for word in _WORD.findall(line)]


def read_tables(
    path: Path, chunks: Iterable[bytes], grammar: Grammar, skip_unknown: bool
) -> Contents:
    reader = _Reader(path, grammar, skip_unknown)
    for text in chunks:
        reader.read(text)
    has_commas = reader.flags & numbers.HAS_DECIMAL_COMMA
    if reader.ambiguous_line and (reader.flags & numbers.HAS_POINT or not has_commas):
        complaint = (
            "a comma here may be a decimal point or may group thousands. Write plain numbers."
        )
        raise reader.error(reader.ambiguous_line, complaint)
    tables = []
    for (tag, _), parts in reader.parts.items():
        table = Table(tag, *map(np.concatenate, list(zip(*parts, strict=True))[1:]))
        parts.clear()
        if not np.isfinite(table.numbers).all():
            bad = np.isfinite(table.numbers).all(axis=1).argmin()
            raise reader.error(table.lines[bad], f"{tag} holds a number too large for a double.")
        tables.append(table)
    notes = [f"Skipped {count:,} unknown {tag!r} records." for tag, count in reader.skipped.items()]
    if has_commas:
        notes.append("Read commas as decimal points.")
    return Contents(merged(tables), reader.irregular, reader.ignored, notes)


def merged(tables: Iterable[Table]) -> list[Table]:
    """One table for each tag and length, in the order of the file."""
    alike: defaultdict[tuple[str, int], list[Table]] = defaultdict(list)
    for table in tables:
        alike[table.tag, table.numbers.shape[1]].append(table)
    found = []
    for table, *others in alike.values():
        if others:
            _, *columns = zip(table, *others, strict=True)
            table = Table(table.tag, *map(np.concatenate, columns))
            table = table.take(np.argsort(table.lines, kind="stable"))
        found.append(table)
    return sorted(found, key=lambda table: table.lines[0])
