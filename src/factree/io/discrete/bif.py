"""The Bayesian Interchange Format, as bnlearn, aGrUM, pgmpy and JavaBayes (0.15) write it."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from factree.discrete.bayes_net import BayesNet
from factree.errors import FormatError
from factree.io.discrete.formats import Options
from factree.io.discrete.network import NetBuilder
from factree.io.discrete.text import QUOTED, Source, unquoted

_COMMENTS_AND_QUOTES = re.compile(rf'//[^\n]*|/\*.*?(?:\*/|\Z)|{QUOTED}|"', re.DOTALL)
_BLOCK = re.compile(
    r"\s*+(network|variable|probability)\b([^{}]*+)\{([^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+)\}[\s;]*+",
    re.IGNORECASE,
)
_TYPE = re.compile(r"\s*type\s+discrete\s*\[\s*(\d{1,9})\s*\]\s*\{([^}]*)\}\s*;?\s*", re.IGNORECASE)
_PROPERTY = re.compile(r"(?:^|(?<=[;}]))\s*+property\b[^;]*+;?", re.IGNORECASE)
_FAMILY = re.compile(r"\s*\((.*)\)\s*", re.DOTALL)
_COMMA_OUTSIDE_INTERVALS = re.compile(r",(?![^,()\[\]]*+[)\]])")
_PLAIN_NAME = re.compile(r"(?!.*//)[\w<>=+./-]+", re.ASCII)

_Rows: TypeAlias = dict[tuple[str, ...], list[str]]  # the numbers, by the parents' states


def _names(text: str) -> list[str]:
    words = text.replace(",", " ").split()
    return words if text.isascii() else list(map(unquoted, words))


def _states(text: str, count: int) -> list[str]:
    """pgmpy quotes nothing, so the count decides what separates them: "very low", "(0, 1.5]"."""
    if len(words := _names(text)) != count:
        for pieces in (
            text.split(","),
            re.split(r",\s", text),
            _COMMA_OUTSIDE_INTERVALS.split(text),
        ):
            if len(pieces) == count and all(map(str.strip, pieces)):
                return [unquoted(" ".join(piece.split())) for piece in pieces]
    return words


def _read_variable(builder: NetBuilder, offset: int, head: str, body: str) -> None:
    source = builder.source
    words = _names(head)
    name = " ".join(words)
    kind = _TYPE.fullmatch(body) or _TYPE.fullmatch(_PROPERTY.sub("", body))
    if kind is None:
        raise source.error(offset, f"{name!r} needs 'type discrete [ count ] {{ states }};'.")
    states = _states(kind[2], count := int(kind[1]))
    if len(states) != count:
        raise source.error(offset, f"{name!r} declares {count} states and lists {len(states)}.")
    builder.declare(offset, name, states, word_count=len(words))
    if "observed" in body and re.search(r"property\s+\W?observed", body):
        builder.notes.append(f"The file marks {name!r} as observed. Pass that as evidence.")


def _with_whole_labels(rows: _Rows, states: list[tuple[str, ...]]) -> _Rows:
    """Where a label takes several words. A row that fits no states keeps its words."""
    spellings = [{tuple(_names(state)): state for state in own} for own in states]
    lengths = [sorted(set(map(len, own))) for own in spellings]
    whole = {}
    for words, numbers in rows.items():
        readings: dict[int, tuple[str, ...]] = {0: ()}  # by how many words they take
        for own, own_lengths in zip(spellings, lengths, strict=True):
            readings = {
                start + length: (*labels, own[words[start : start + length]])
                for start, labels in readings.items()
                for length in own_lengths
                if words[start : start + length] in own
            }
        whole[readings.get(len(words), words)] = numbers
    return whole


def _read_table(builder: NetBuilder, block: re.Match[str]) -> None:
    source = builder.source
    domain = builder.domain
    offset = block.start(1)
    family = _FAMILY.fullmatch(block[2])
    pieces = family[1].replace("|", ",").split(",") if family else []
    if not (names := [name for piece in pieces for name in builder.names(offset, _names(piece))]):
        raise source.unexpected(block.start(2), "'( child | parents )'")
    child, (_, parents, shape, _) = builder.open(offset, names[0], names[1:])
    owner = f"the table of {names[0]!r}"
    size = shape[-1]
    is_plain = block[3].isascii()
    rows: _Rows = {}
    others: dict[str, list[str]] = {}
    statements = block[3].replace(",", " ").split(";")

    def error(index: int, complaint: str) -> FormatError:
        blank = len(statements[index]) - len(statements[index].lstrip())
        place = block.start(3) + sum(map(len, statements[:index])) + index + blank
        return source.error(place, complaint)

    for index, statement in enumerate(statements):
        statement = statement.lstrip()
        if statement[:1] == "(":
            inside, _, rest = statement[1:].rpartition(")")
            labels = tuple(inside.split() if is_plain else _names(inside))
            words = rest.split()
            if labels in rows:
                raise error(index, f"{owner} has the row ({', '.join(labels)}) twice.")
            rows[labels] = words
        elif statement:
            keyword, *words = statement.split()
            if (keyword := keyword.lower()) == "property":
                continue
            if keyword not in ("table", "default") or keyword in others:
                raise error(index, f"expected a row, 'table' or 'default', found {keyword[:40]!r}.")
            others[keyword] = words
            if keyword == "table":
                continue
        else:
            continue
        if len(words) != size:
            raise error(index, f"a row of {owner} needs {size} numbers, found {len(words)}.")
    if "table" in others:
        if rows:
            raise source.error(offset, f"{owner} is given both whole and by rows.")
        builder.fill(child, others["table"], child_is_slowest=True)
        return
    combinations = itertools.product(*(domain.states[parent] for parent in parents))
    if max(map(len, rows), default=0) > len(parents):
        rows = _with_whole_labels(rows, [domain.states[parent] for parent in parents])
    if default := others.get("default"):
        builder.imply(offset, math.prod(shape))
    words = []
    missing = None
    for labels in combinations:
        if (row := rows.pop(labels, default)) is None:
            missing = labels
            break
        words += row
    for labels in rows:  # a misspelt label explains a missing row better than the row does
        if len(labels) != len(parents):
            raise source.error(
                offset, f"the row ({', '.join(labels)}) needs {len(parents)} labels."
            )
        with source.locating(offset):
            list(map(domain.state, parents, labels))
    if missing is not None:
        raise source.error(offset, f"{owner} lacks the row ({', '.join(missing)}).")
    builder.fill(child, words)


def read(path: Path, options: Options) -> BayesNet:
    source = Source(path)
    if '"' in source.text or "/" in source.text:
        source.simplify(_COMMENTS_AND_QUOTES)
    builder = NetBuilder(source)
    tables = []
    end = 0
    while block := _BLOCK.match(source.text, end):
        keyword = block[1].lower()
        end = block.end()
        if keyword == "variable":
            _read_variable(builder, block.start(1), block[2], block[3])
        elif keyword == "probability":
            tables.append(block)
    if source.text[end:].strip():
        raise source.unexpected(end, "a whole network, variable or probability block")
    for block in tables:
        _read_table(builder, block)
    return builder.finish(options.normalize)


def _word(name: str) -> str:
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    if not name.isprintable():
        raise FormatError(f"BIF cannot hold the name {name!r}.")
    return name if _PLAIN_NAME.fullmatch(name) else f'"{escaped}"'


def lines(net: BayesNet) -> Iterator[str]:
    states = {name: list(map(_word, net.states(name))) for name in net.variables}
    yield "network unknown {\n}"
    for name, own in states.items():
        listed = ", ".join(own)
        yield f"variable {_word(name)} {{\n  type discrete [ {len(own)} ] {{ {listed} }};\n}}"
    for name, own in states.items():
        parents = net.parents(name)
        given = f" | {', '.join(map(_word, parents))}" if parents else ""
        yield f"probability ( {_word(name)}{given} ) {{"
        rows = net.table(name).reshape(-1, len(own)).tolist()
        for labels, row in zip(
            itertools.product(*(states[parent] for parent in parents)), rows, strict=True
        ):
            start = f"({', '.join(labels)})" if parents else "table"
            yield f"  {start} {', '.join(map(repr, row))};"
        yield "}"
