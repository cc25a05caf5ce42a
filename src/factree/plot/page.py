"""The frame of a report, and the parts that both kinds of report use."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import numpy as np

import factree
from factree.markup import Html, joined, tag

ZOOM_HINT = "To zoom, pinch, or scroll with Ctrl held or after a click."

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _asset(name: str) -> str:
    return resources.files("factree.plot").joinpath("assets", name).read_text(encoding="utf-8")


def _encoded(value: Any) -> str:
    """An array as the bytes that JavaScript's typed arrays read."""
    if not isinstance(value, np.ndarray):
        raise TypeError(type(value))
    return base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()


def table(header: Sequence[str], rows: Iterable[Sequence[object]], **attributes: object) -> Html:
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    top = [tag("tr", *(tag("th", title) for title in header))] * bool(header)
    return tag("table", *top, *lines, **attributes)


def section(title: str, *content: object) -> Html:
    return tag("section", tag("h2", title), *content, id=title.lower().replace(" ", "-"))


def banner(text: str, is_good: bool, *, has_caveat: bool = False) -> Html:
    mood = "bad" if not is_good else "caveat" if has_caveat else "good"
    return tag("p", text, id="outcome", class_=mood)


def viewer(picture: Html, controls: Iterable[Html], hint: str) -> Html:
    """A picture to pan and zoom."""
    buttons = [
        tag("button", text, id=name, title=name.replace("-", " "))
        for name, text in (("zoom-in", "+"), ("zoom-out", "\N{MINUS SIGN}"), ("fit", "Fit"))
    ]
    buttons.append(tag("button", "Clear mark", id="clear", hidden=""))
    return joined(
        [
            tag("div", *buttons, *controls, id="controls"),
            tag("div", picture, tag("div", id="tip", hidden=""), id="viewer"),
            tag("p", hint, class_="hint"),
        ]
    )


def _links(body: Sequence[Html]) -> Html:
    """To the parts that `section` made."""
    sections = filter(None, (re.match('<section id="(.*?)"><h2>(.*?)</h2>', part) for part in body))
    return tag("nav", *(tag("a", Html(found[2]), href=f"#{found[1]}") for found in sections))


def page(title: str, body: Sequence[Html], script: str | None, data: object = None) -> str:
    """Its policy lets the page fetch nothing, and run no script but its own."""
    code = f'"use strict";\n{_asset("view.js")}\n{_asset(script)}' if script else ""
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    numbers = json.dumps(data, default=_encoded, allow_nan=False).replace("<", r"\u003c")
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<link rel="icon" href="data:,">'
    )
    return "<!DOCTYPE html>\n" + tag(
        "html",
        tag("head", head, tag("title", title), tag("style", Html(_asset("report.css")))),
        tag(
            "body",
            tag("h1", title),
            _links(body),
            *body,
            tag("footer", f"factree {factree.__version__}"),
            tag("script", Html(numbers), type="application/json", id="data"),
            tag("script", Html(code)),
        ),
        lang="en",
    )
