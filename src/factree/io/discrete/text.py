"""A model file's text, and errors that point into it."""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from factree.discrete.domain import repeated
from factree.errors import FactreeError, FormatError, LimitError
from factree.io.streams import text_chunks
from factree.runtime import host
from factree.runtime.arrays import Floats

Place: TypeAlias = Any  # an offset into the text, or what a subclass of Source can turn into one

MOST_BYTES = 1 << 30
_BYTES_PER_CHARACTER = 6  # at the least, once it is split into words
MOST_IMPLIED = 1 << 24  # entries or states that a file asks for without listing them
FILE_TOLERANCE = 0.0101  # rows typed to two digits, as 0.33 0.33 0.33

# Within quotes these mean nothing to the grammar, so private code points stand in for them.
_MARKS = " \t\n,;|=(){}[]"
_HIDE = {ord(mark): 0xF0001 + place for place, mark in enumerate(_MARKS)}
_QUOTE = "\U000f0000"  # starts a quoted word, so that none is empty or a keyword
_SHOW = {ord(_QUOTE): None} | {hidden: mark for mark, hidden in _HIDE.items()}
QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'


def unquoted(word: str) -> str:
    """The name that a word of simplified text stands for."""
    return word if word.isascii() else re.sub(r'\\(["\\])', r"\1", word.translate(_SHOW))


def spelt(numbers: list[int] | Floats, separator: str) -> str:
    """In the shortest digits that read back the same."""
    text = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return text[1:-1].replace(",", separator)


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path

        def check_length(length: int) -> None:
            if length > MOST_BYTES:
                raise LimitError(f"{path}: it holds over {MOST_BYTES >> 30} GiB of text.")
            host.require_memory(_BYTES_PER_CHARACTER * length, f"{path}: reading it")

        # A table may be one line, which is read only until it is clear that it does not fit.
        longest_line = min(MOST_BYTES, host.memory_bytes() // _BYTES_PER_CHARACTER) + 1
        chunks = text_chunks(path, longest_line, check_length=check_length)
        self.text = b"".join(chunks).decode(errors="replace")
        if not self.text or self.text.isspace():
            raise self.error(0, "the file is empty.")

    def offset(self, place: Place) -> int:
        return int(place)

    def error(self, place: Place, complaint: str) -> FormatError:
        line = self.text.count("\n", 0, min(self.offset(place), len(self.text) - 1)) + 1
        return FormatError(f"{self.path}:{line}: {complaint}")

    def unexpected(self, offset: int, wanted: str) -> FormatError:
        found = re.compile(r"\S[^\n]{0,40}").search(self.text, offset)
        if found is None:
            return self.error(len(self.text), f"expected {wanted}. Is the file cut short?")
        return self.error(
            found.start(), f"expected {wanted}, found {unquoted(found[0].strip())!r}."
        )

    @contextmanager
    def locating(self, place: Place) -> Iterator[None]:
        """Give a model's own complaint a place in the file."""
        try:
            yield
        except FactreeError as error:
            raise self.located(place, error) from None

    def located(self, place: Place, error: FactreeError) -> FactreeError:
        with_line = self.error(place, str(error))
        return LimitError(str(with_line)) if isinstance(error, LimitError) else with_line

    def simplify(self, comments_and_quotes: re.Pattern[str]) -> None:
        """Blank the comments and make each quoted name a plain word, keeping the lines.

        What the pattern's first group matches, if it has one, is a name that needs no quotes.
        """

        def replacement(match: re.Match[str]) -> str:
            found = match[0]
            if found == '"' or (found.startswith("/*") and not found.endswith("*/")):
                raise self.error(match.start(), f"this {found[:2]} is never closed.")
            if match.lastindex:
                found = f'"{found}"'
            word = _QUOTE + found[1:-1].translate(_HIDE) if found[0] == '"' else ""
            return f" {word} " + "\n" * found.count("\n")

        self.text = comments_and_quotes.sub(replacement, self.text)

    def numbers(self, words: Sequence[str], place: Place, owner: str) -> list[float]:
        """The weights that these words, which follow `place`, spell."""
        try:
            weights = list(map(float, words))
        except ValueError:
            weights = list(map(_number_or_nan, words))
        word = None
        if not (sum(weights) < math.inf and min(weights, default=0) >= 0):
            pairs = zip(words, weights, strict=True)
            word = next((word for word, weight in pairs if not 0 <= weight < math.inf), None)
        if word is None:
            return weights
        offset = self.offset(place)
        found = re.compile(rf"(?<![^\s,(>]){re.escape(word)}(?![^\s,;)<])").search(
            self.text, offset
        )
        raise self.error(
            found.start() if found else offset,
            f"{owner} holds {unquoted(word)[:40]!r}, where a finite number from 0 must be.",
        )


def _number_or_nan(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


class Words:
    """Reads a file that is only words between white space, with `#` comments."""

    def __init__(self, source: Source) -> None:
        self.source = copy.copy(source)
        self.source.text = re.sub("#.*", "", source.text)
        self.words = self.source.text.split()
        self.taken = 0

    def offset(self, index: int) -> int:
        """Where a word starts. It is slow, and only for errors."""
        for count, match in enumerate(re.finditer(r"\S+", self.source.text)):
            if count == index:
                return match.start()
        return len(self.source.text)

    def error(self, index: int, complaint: str) -> FormatError:
        return self.source.error(self.offset(index), complaint)

    def take(self, count: int, wanted: str) -> list[str]:
        if self.taken + count > len(self.words):
            raise self.source.unexpected(len(self.source.text), wanted)
        self.taken += count
        return self.words[self.taken - count : self.taken]

    def integers(self, count: int, wanted: str, least: int = 0, most: int = 1 << 62) -> list[int]:
        words = self.take(count, wanted)
        numbers = [int(word) if word.isdecimal() and len(word) < 19 else -1 for word in words]
        for place, number in enumerate(numbers):
            if not least <= number <= most:
                bounds = f"from {least}" + f" to {most:,}" * (most < 1 << 62)
                raise self.error(
                    self.taken - count + place,
                    f"expected {wanted}, a whole number {bounds}, found {words[place][:40]!r}.",
                )
        return numbers

    def integer(self, wanted: str, least: int = 0, most: int = 1 << 62) -> int:
        return self.integers(1, wanted, least, most)[0]

    def assignment(self, count: int) -> dict[int, int]:
        pairs = self.integers(2 * count, "a variable and its state")
        states = dict(zip(pairs[::2], pairs[1::2], strict=True))
        if len(states) < count:
            raise self.error(self.taken - 1, f"variable {repeated(pairs[::2])} is listed twice.")
        return states

    def finish(self) -> None:
        if self.taken < len(self.words):
            raise self.source.unexpected(self.offset(self.taken), "the end of the file")
