"""The order of a table's numbers in UAI and XDSL files.

Both formats have the last variable vary fastest, and a child is last. Two libraries differ:

- aGrUM has the child vary fastest and then the first parent. A MARKOV table's order is not that of
  its scope, but is in a comment before it, fastest first.
- pgmpy's BAYES tables have the first variable vary fastest, so the child is slowest.
"""

import re
from collections.abc import Sequence

import numpy as np

from factree.discrete.conditionals import ROW_TOLERANCE
from factree.errors import FormatError
from factree.io.discrete.formats import Dialect
from factree.io.discrete.text import FILE_TOLERANCE, Source
from factree.runtime.arrays import Floats

NOTES = {
    "agrum": "Read in aGrUM's order, in which a table's first variable or parent varies fastest.",
    "pgmpy": "Read in pgmpy's order, in which a table's child varies slowest.",
}

AGRUM_MARKOV_COMMENT = "# nbr Nodes"
AGRUM_SCOPE_COMMENT = "   # "  # and the child's name, after each scope of a BAYES file

# A comment such as P(b | a) is no name, so a person wrote it.
_NAMED_SCOPE = re.compile(r"^[ \t]*+\d++(?:[ \t]++\d++)++([ \t]*+# ?)[^|\n]*+$", re.MULTILINE)
_AGRUM_AXES = re.compile(r"#[ \t]*+\{([\d, \t]*+)\}")
_PGMPY_LAYOUT = re.compile(r"BAYES\n(?:[\d ]++\n)++(?:\n\d++\n[^\n]++)++\s*+")


def file_axes(dialect: Dialect, count: int) -> list[int]:
    """A conditional table's axes as the file nests them, slowest first. It is its own inverse."""
    if dialect == "agrum" and count:
        return [*reversed(range(count - 1)), count - 1]
    return [*reversed(range(count))] if dialect == "pgmpy" else [*range(count)]


def as_read(numbers: Floats, shape: Sequence[int], dialect: Dialect) -> Floats:
    axes = file_axes(dialect, len(shape))
    return numbers.reshape([shape[axis] for axis in axes]).transpose(axes)


def is_agrum_markov(source: Source) -> bool:
    words = map(re.escape, AGRUM_MARKOV_COMMENT.split())
    return "#" in source.text and bool(re.search(r"\s*".join(words), source.text, re.IGNORECASE))


def agrum_markov_scopes(source: Source, scopes: list[list[int]]) -> list[list[int]]:
    """In the order of their tables. With no comments, aGrUM has the lowest vary fastest."""
    comments = list(_AGRUM_AXES.finditer(source.text))
    if not comments:
        return [sorted(scope, reverse=True) for scope in scopes]
    if len(comments) != len(scopes):
        complaint = "aGrUM lists each table's variables in a comment, but there are"
        raise source.error(comments[0].start(), f"{complaint} {len(comments)} for {len(scopes)}.")
    ordered = []
    for factor, (comment, scope) in enumerate(zip(comments, scopes, strict=True)):
        listed = comment[1].replace(",", " ").split()
        if sorted(listed) != sorted(map(str, scope)):
            raise source.error(comment.start(), f"these are not the variables of factor {factor}.")
        ordered.append(list(map(int, reversed(listed))))
    return ordered


def _largest_deviation(tables: list[Floats], shapes: list[list[int]], dialect: Dialect) -> float:
    """How far a row is from summing to 1. It stops at the first that is no distribution."""
    largest = 0.0
    for numbers, shape in zip(tables, shapes, strict=True):
        if len(shape) > 1 and largest <= FILE_TOLERANCE:
            with np.errstate(over="ignore"):
                sums = as_read(numbers, shape, dialect).sum(axis=-1)
            largest = max(largest, abs(sums - 1).max())
    return largest


def _standard_unless_it_matters(
    source: Source, tables: list[Floats], shapes: list[list[int]], other: Dialect, sign: str
) -> Dialect:
    for numbers, shape in zip(tables, shapes, strict=True):
        if (as_read(numbers, shape, other).ravel() != numbers).any():
            raise FormatError(
                f"{source.path}: {sign}, so the order of its tables is in doubt. Pass "
                f"dialect='standard' or dialect='{other}' (--dialect)."
            )
    return "standard"


def of_bayes_file(source: Source, tables: list[Floats], shapes: list[list[int]]) -> Dialect:
    """aGrUM's files are known by their comments, and pgmpy's by the rows that sum to 1."""
    text = source.text
    marks = _NAMED_SCOPE.findall(text) if "#" in text else []
    if marks and marks.count(AGRUM_SCOPE_COMMENT) >= len(tables):
        return "agrum"
    if 2 * len(marks) > len(tables):
        sign = "it has names in comments after its scopes, much as aGrUM writes"
        return _standard_unless_it_matters(source, tables, shapes, "agrum", sign)
    if (as_pgmpy := _largest_deviation(tables, shapes, "pgmpy")) > FILE_TOLERANCE:
        return "standard"
    as_standard = _largest_deviation(tables, shapes, "standard")
    if as_standard > max(2 * as_pgmpy, ROW_TOLERANCE):
        return "pgmpy"
    if as_pgmpy > max(2 * as_standard, ROW_TOLERANCE) or not _PGMPY_LAYOUT.fullmatch(text):
        return "standard"
    sign = "it is laid out as pgmpy writes, and its rows sum to 1 in either order"
    return _standard_unless_it_matters(source, tables, shapes, "pgmpy", sign)
