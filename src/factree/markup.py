"""HTML for notebooks and the report. Every string is escaped unless it is already `Html`."""

import html
import itertools
from collections.abc import Iterable, Sequence

_MOST_NOTEBOOK_ROWS = 30


class Html(str):
    """Markup that is safe to put in a page as it is."""


def printable(text: str) -> str:
    """Control characters, and the bytes of a file's name that are not UTF-8, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def joined(parts: Iterable[object]) -> Html:
    return Html("".join(p if type(p) is Html else html.escape(printable(str(p))) for p in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_="a", data_id=3` give class="a" data-id="3"."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{joined([value])}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{listed}>{joined(children)}</{name}>")


def notebook_table(item: object, rows: Iterable[Sequence[object]]) -> Html:
    """The first rows about an item, under its repr."""
    shown = list(itertools.islice(rows, _MOST_NOTEBOOK_ROWS + 1))
    if len(shown) > _MOST_NOTEBOOK_ROWS:
        shown[-1] = ["..."]
    left = "text-align:left"
    lines = (tag("tr", *(tag("td", cell, style=left) for cell in row)) for row in shown)
    # The class keeps a notebook from setting names between dollar signs as formulas.
    return tag(
        "div",
        tag("b", repr(item).removeprefix("<").removesuffix(">")),
        tag("table", *lines),
        class_="mathjax_ignore tex2jax_ignore",
    )
