"""XML as a tree whose elements remember their place. Entities are refused; no DTD is fetched."""

import itertools
from dataclasses import dataclass
from typing import Any
from xml.parsers import expat

from factree.errors import FormatError, LimitError
from factree.io.discrete.text import Source

_MOST_DEPTH = 200


@dataclass(slots=True)
class Element:
    """Tags and the names of attributes are in lower case."""

    tag: str
    offset: int  # of its line
    attributes: dict[str, str]
    children: list["Element"]
    text: str = ""  # its own, stripped

    def all(self, *tags: str) -> list["Element"]:
        return [child for child in self.children if child.tag in tags]

    def only(self, source: Source, *tags: str) -> "Element":
        if len(found := self.all(*tags)) != 1:
            raise source.error(
                self.offset, f"<{self.tag}> needs one <{tags[0]}>, found {len(found)}."
            )
        return found[0]


def parse(source: Source) -> Element:
    """The document, whose one child is the root element."""
    parser, stack = expat.ParserCreate(), [Element("file", 0, {}, [])]
    pieces, marks = list[str](), list[int]()  # text, and where each open element's starts
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in source.text.split("\n"))]

    def start(tag: str, attributes: dict[str, str]) -> None:
        line = parser.CurrentLineNumber
        if len(stack) > _MOST_DEPTH:
            raise LimitError(f"{source.path}:{line}: elements nest over {_MOST_DEPTH} deep.")
        if attributes:
            attributes = {name.lower(): value for name, value in attributes.items()}
        element = Element(tag.lower(), line_starts[line - 1], attributes, [])
        stack[-1].children.append(element)
        stack.append(element)
        marks.append(len(pieces))

    def end(_tag: str) -> None:
        first = marks.pop()
        stack.pop().text = "".join(pieces[first:]).strip()
        del pieces[first:]

    def refuse_entity(name: str, *_: Any) -> None:
        line = parser.CurrentLineNumber
        raise FormatError(f"{source.path}:{line}: entities, such as {name!r}, are not expanded.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = pieces.append
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(source.text, True)
    except expat.ExpatError as error:
        offset = line_starts[min(error.lineno, len(line_starts)) - 1]
        line = source.text[offset : offset + 60].partition("\n")[0].strip()
        reason = expat.ErrorString(error.code)
        raise source.error(offset, f"it is not well-formed XML ({reason}): {line!r}.") from None
    return stack[0]
