"""XML as a tree, in any letter case. Entities are refused, and no DTD is fetched."""

import itertools
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from factree.errors import FormatError, LimitError
from factree.io.discrete.text import Place, Source

_MOST_DEPTH = 200
_FIRST_PIECE = 1 << 20  # characters


def text(element: Element) -> str:
    """Its own, stripped."""
    if len(element):
        return "".join([element.text or "", *(child.tail or "" for child in element)]).strip()
    return (element.text or "").strip()


def attribute(element: Element, name: str) -> str:
    for key, value in element.items():
        if key.lower() == name:
            return value
    return ""


class Children(dict[str, list[Element]]):
    """Those of one element, by their tags in lower case. `aliases` renames some tags."""

    __slots__ = ("_document", "_parent")

    def __init__(self, document: "Document", parent: Element) -> None:
        self._document = document
        self._parent = parent
        aliases = document.aliases
        for child in parent:
            tag = child.tag.lower()
            self.setdefault(aliases.get(tag, tag), []).append(child)

    def only(self, tag: str) -> Element:
        if len(found := self.get(tag, [])) != 1:
            complaint = f"<{self._parent.tag.lower()}> needs one <{tag}>, found {len(found)}."
            raise self._document.error(self._parent, complaint)
        return found[0]


class Document(Source):
    """An element is a place in it. No Python runs for each, unless an error needs its line."""

    def __init__(self, path: Path, aliases: dict[str, str]) -> None:
        super().__init__(path)
        self.aliases = aliases
        builder = TreeBuilder()
        self.top = builder.start("file", {})  # whose one child is the root element
        parser = expat.ParserCreate()

        def refuse_entity(name: str, *_: Any) -> None:
            line = parser.CurrentLineNumber
            raise FormatError(f"{path}:{line}: entities, such as {name!r}, are not expanded.")

        parser.buffer_text = True
        parser.StartElementHandler = builder.start
        parser.EndElementHandler = builder.end
        parser.CharacterDataHandler = builder.data
        parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
        start = 0
        end = _FIRST_PIECE
        try:
            while start < len(self.text):  # in pieces, so that endless nesting is stopped early
                parser.Parse(self.text[start:end])
                self._check_depth()
                start = end
                end = 4 * end
            parser.Parse("", True)
        except expat.ExpatError as error:
            offset = self._line_start(error.lineno)
            line = self.text[offset : offset + 60].partition("\n")[0].strip()
            reason = expat.ErrorString(error.code)
            raise self.error(offset, f"it is not well-formed XML ({reason}): {line!r}.") from None
        finally:  # a cycle would keep the tree until the next collection
            parser.EntityDeclHandler = parser.SkippedEntityHandler = None

    def _check_depth(self) -> None:
        level = list(self.top)
        for _ in range(_MOST_DEPTH):
            if not (level := list(itertools.chain.from_iterable(level))):
                return
        raise self.located(level[0], LimitError(f"elements nest over {_MOST_DEPTH} deep."))

    def _line_start(self, line: int) -> int:
        return len(self.text) - len(self.text.split("\n", line - 1)[-1])

    def offset(self, place: Place) -> int:
        if isinstance(place, int):
            return place
        if place is self.top:
            return 0
        parser = expat.ParserCreate()
        elements = itertools.islice(self.top.iter(), 1, None)

        def start(*_: Any) -> None:
            if next(elements) is place:
                raise StopIteration(parser.CurrentLineNumber)

        parser.StartElementHandler = start
        try:
            parser.Parse(self.text)
        except StopIteration as found:
            return self._line_start(found.value)
        return len(self.text)
