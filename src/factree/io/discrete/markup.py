"""XML as a tree whose elements remember their place. Entities are refused; no DTD is fetched."""

import itertools
from dataclasses import dataclass, field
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
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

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
    parser, stack = expat.ParserCreate(), [Element("file", 0, {})]
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in source.text.split("\n"))]

    def start(tag: str, attributes: dict[str, str]) -> None:
        line = parser.CurrentLineNumber
        if len(stack) > _MOST_DEPTH:
            raise LimitError(f"{source.path}:{line}: elements nest over {_MOST_DEPTH} deep.")
        lowered = {name.lower(): value for name, value in attributes.items()}
        stack.append(Element(tag.lower(), line_starts[line - 1], lowered))
        stack[-2].children.append(stack[-1])

    def refuse_entity(name: str, *_: Any) -> None:
        line = parser.CurrentLineNumber
        raise FormatError(f"{source.path}:{line}: entities, such as {name!r}, are not expanded.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].pieces.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(source.text, True)
    except expat.ExpatError as error:
        offset = line_starts[min(error.lineno, len(line_starts)) - 1]
        line = source.text[offset : offset + 60].partition("\n")[0].strip()
        reason = expat.ErrorString(error.code)
        raise source.error(offset, f"it is not well-formed XML ({reason}): {line!r}.") from None
    return stack[0]
