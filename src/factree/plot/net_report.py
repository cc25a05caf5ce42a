"""The report on a discrete model: a Bayes net's graph, and each variable's posterior."""

import itertools
from collections.abc import Iterator

import numpy as np

from factree.discrete import evidence as findings
from factree.discrete.bayes_net import BayesNet
from factree.discrete.evidence import Evidence
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Marginals, Posterior
from factree.errors import FactreeError
from factree.markup import Html, tag
from factree.plot import page
from factree.plot.arrangement import arrange

_Shares = list[tuple[str, float]]

_MOST_DRAWN = 3000
_MOST_LISTED = 10_000
_MOST_STATES_DRAWN = 6
_MOST_STATES_LISTED = 100
_LONGEST_LABEL = 28
# In pixels, for the monospaced font.
_LETTER = 7.3
_LINE = 16
_HEAD = 24
_MARGIN = 8
_ARROW = Html(
    '<marker id="arrow" viewBox="0 -3 8 6" refX="8" markerWidth="9" markerHeight="9" '
    'markerUnits="userSpaceOnUse" orient="auto"><path d="M0-3L8 0L0 3z"/></marker>'
)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share == 0 or share >= 5e-4 else "<0.1%"


def _shares(marginals: Marginals | None, name: str, most: int) -> _Shares:
    return [] if marginals is None or name not in marginals else marginals._likeliest(name, most)


def _box(name: str, shares: _Shares, width: float, height: float) -> Iterator[Html]:
    yield tag("title", name)
    yield tag("rect", width=f"{width:.0f}", height=height, rx=5, class_="box")
    yield tag("text", _shortened(name), x=_MARGIN, y=16, class_="name")
    for line, (state, share) in enumerate(shares):
        top = _HEAD + line * _LINE
        yield tag("rect", x=4, y=top, width=f"{share * (width - 8):.1f}", height=_LINE - 2)
        yield tag("text", _shortened(state), x=_MARGIN, y=top + 11)
        yield tag("text", _percent(share), x=f"{width - _MARGIN:.0f}", y=top + 11, class_="share")


def _curve(route: list[tuple[float, float, float]], entry: float) -> str:
    """Straight through each row, and bending between them. It ends at x = `entry`."""
    parts = [f"M{route[0][0]:.0f} {route[0][1]:.0f}"]
    for (x, _, bottom), (to, top, _) in itertools.pairwise([*route[:-1], (entry, *route[-1][1:])]):
        middle = (bottom + top) / 2
        parts.append(
            f"V{bottom:.0f}C{x:.0f} {middle:.0f} {to:.0f} {middle:.0f} {to:.0f} {top - 8:.0f}"
        )
    return "".join(parts) + "v8"


def _drawing(net: BayesNet, marginals: Marginals | None, observed: set[int]) -> Html:
    names = net.variables
    shares = [_shares(marginals, name, _MOST_STATES_DRAWN) for name in names]
    letters = [
        max([len(_shortened(name)), *(len(_shortened(state)) + 8 for state, _ in own)])
        for name, own in zip(names, shares, strict=True)
    ]
    heights = [_HEAD + _LINE * len(own) + 2 * bool(own) for own in shares]
    sizes = np.column_stack([np.array(letters) * _LETTER + 2 * _MARGIN, heights])
    corners, routes = arrange(net._parents, names, sizes)
    arcs = []
    waiting = iter(routes)
    for child, parents in enumerate(net._parents):
        incoming = sorted(zip(parents, waiting, strict=False), key=lambda arc: arc[1][-2][0])
        for place, (parent, route) in enumerate(incoming, 1):
            entry = corners[child, 0] + sizes[child, 0] * place / (len(parents) + 1)
            arcs.append(tag("path", d=_curve(route, entry), data_ends=f"{parent} {child}"))
    boxes = (
        tag(
            "g",
            *_box(name, shares[number], *sizes[number]),
            transform="translate({:.0f} {:.0f})".format(*corners[number]),
            class_="node observed" if number in observed else "node",
            data_node=number,
        )
        for number, name in enumerate(names)
    )
    return tag("svg", _ARROW, tag("g", tag("g", *arcs, id="arcs"), *boxes, id="net", class_="far"))


def _outcome(result: Posterior | Beliefs | FactreeError) -> Html:
    if isinstance(result, Posterior):
        return page.banner(
            f"Exact posteriors. The log evidence is {round(result.log_evidence, 9):z.7g}.", True
        )
    if isinstance(result, FactreeError):
        return page.banner(f"There are no posteriors: {result}", False)
    kind = "exact on this tree" if result.exact else "approximate"
    state = "converged" if result.converged else "did not converge"
    text = f"Belief propagation, {kind}: it {state} in {result.iterations} iterations."
    return page.banner(text, result.converged)


def net_page(
    title: str, model: Model, result: Posterior | Beliefs | FactreeError, evidence: Evidence
) -> str:
    names = model.variables
    observed = set(findings.parse(model._domain, evidence).variables())
    marginals = None if isinstance(result, FactreeError) else result.marginals
    facts = [
        ("model", repr(model)[1:-1]),
        ("evidence", ", ".join(f"{k} = {v}" for k, v in (evidence or {}).items()) or "none"),
        *(("note", note) for note in model.notes),
    ]
    body = [_outcome(result), page.table((), facts, class_="facts")]
    is_drawn = isinstance(model, BayesNet) and 0 < len(names) <= _MOST_DRAWN
    if isinstance(model, BayesNet) and is_drawn:
        hint = f"Drag to pan. {page.ZOOM_HINT} Point at a variable, or tap it, for its arcs. "
        picture = page.viewer(_drawing(model, marginals, observed), (), hint + "Evidence is amber.")
        body.append(page.section("Graph", picture))
    elif isinstance(model, BayesNet) and names:
        body.append(page.section("Graph", f"Over {_MOST_DRAWN:,} variables are not drawn."))
    if marginals is not None:
        rows = [
            (
                tag("b", name) if number in observed else name,
                tag(
                    "div",
                    *(
                        tag("span", f"{state} ", tag("b", f"{share:.4g}"), style=f"--p:{share:.1%}")
                        for state, share in _shares(marginals, name, _MOST_STATES_LISTED)
                    ),
                    class_="states",
                ),
                tag("button", "show", data_mark=number) if is_drawn else "",
            )
            for number, name in enumerate(names[:_MOST_LISTED])
        ]
        rest = f"factree infer lists the other {len(names) - len(rows):,}." * (
            len(rows) < len(names)
        )
        body.append(page.section("Posteriors", page.table((), rows), tag("p", rest)))
    return page.page(title, body, "net.js" if is_drawn else None)
