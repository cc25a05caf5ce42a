"""Hugin's NET language, for discrete chance nodes. Its rows are weights, which Hugin rescales."""

import re
from pathlib import Path

from factree.discrete.bayes_net import BayesNet
from factree.io.discrete.formats import Options
from factree.io.discrete.network import NetBuilder
from factree.io.discrete.text import QUOTED, Source, unquoted

_COMMENTS_AND_QUOTES = re.compile(rf'%[^\n]*|{QUOTED}|"', re.DOTALL)
_BOUND = r"[-+]?+(?:[\d.]++(?:[eE][-+]?+\d++)?+|inf)"
# aGrUM quotes no label, though an interval's holds a semicolon, as in [0;1.5[ and (0;1].
_WITH_INTERVALS = re.compile(
    rf"{_COMMENTS_AND_QUOTES.pattern}|([][(]{_BOUND};{_BOUND}[][)])", re.DOTALL
)
_BLOCK = re.compile(r"\s*+([^{};]*+)\{([^{}]*+)\}")
_ATTRIBUTE = re.compile(r"\s*+(\w++)\s*+=([^;]*+);")
_CLASS = re.compile(r"\s*+class\s++\w++\s*+\{(?:\s*+\w++\s*+=[^;]*+;)*+", re.IGNORECASE)
_POTENTIAL = re.compile(r"potential\s*\(([^|()]*)(?:\|([^|()]*))?\)\s*", re.IGNORECASE)
_UNSUPPORTED = ("continuous", "decision", "utility", "function", "instance", "class", "temporal")


def _attributes(source: Source, block: re.Match[str]) -> dict[str, str]:
    found = {}
    end = block.start(2)
    while attribute := _ATTRIBUTE.match(source.text, end, block.end(2)):
        name = attribute[1].lower()
        end = attribute.end()
        if name in found and name in ("states", "data"):
            raise source.error(attribute.start(1), f"{name!r} is given twice.")
        found[name] = attribute[2]
    if source.text[end : block.end(2)].strip():
        raise source.unexpected(end, "'name = value;'")
    return found


def _items(value: str) -> list[str]:
    return value.replace("(", " ").replace(")", " ").split()


def _read_potential(builder: NetBuilder, block: re.Match[str]) -> None:
    source = builder.source
    offset = block.start(1)
    family = _POTENTIAL.fullmatch(block[1])

    def names(words: str | None) -> list[str]:
        return builder.names(offset, list(map(unquoted, (words or "").split())))

    if family is None or len(children := names(family[1])) != 1:
        raise source.unexpected(offset, "'potential ( child | parents )'")
    name = children[0]
    attributes = _attributes(source, block)
    child, _ = builder.open(offset, name, names(family[2]))
    if "data" not in attributes:
        raise source.error(
            offset, f"the potential of {name!r} has no data. Have Hugin generate its table."
        )
    builder.fill(child, _items(attributes["data"]))


def read(path: Path, options: Options) -> BayesNet:
    source = Source(path)
    has_intervals = re.search(f";{_BOUND}", source.text)
    source.simplify(_WITH_INTERVALS if has_intervals else _COMMENTS_AND_QUOTES)
    builder = NetBuilder(source)
    potentials = []
    end = 0
    if header := _CLASS.match(source.text):  # a net saved as one class, which holds the blocks
        source.text = source.text.rstrip().removesuffix("}")
        end = header.end()
    while block := _BLOCK.match(source.text, end):
        head = _items(block[1])
        offset = block.start(1)
        end = block.end()
        kinds = [word.lower() for word in head[:-1]]
        if kinds[:1] == ["potential"]:
            potentials.append(block)
        elif kinds[:1] == ["node"] or kinds[:2] == ["discrete", "node"]:
            words = list(map(unquoted, head[kinds.index("node") + 1 :]))
            states = _items(_attributes(source, block).get("states", ""))
            # Hugin lets states go unnamed.
            names = [unquoted(state) or str(place) for place, state in enumerate(states)]
            builder.declare(offset, " ".join(words), names, word_count=len(words))
        elif kind := next((kind for kind in kinds if kind in _UNSUPPORTED), None):
            raise builder.not_chance(offset, unquoted(head[-1]), kind)
        elif block[1].strip().lower() != "net":
            raise source.unexpected(offset, "a net, node or potential block")
    if source.text[end:].strip():
        raise source.unexpected(end, "a whole net, node or potential block")
    for block in potentials:
        _read_potential(builder, block)
    return builder.finish(normalize=True)
