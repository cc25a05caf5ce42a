"""GeNIe's XDSL, for `cpt`, `deterministic` and `noisymax` nodes."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from factree.discrete.bayes_net import BayesNet
from factree.io.discrete import dialects
from factree.io.discrete.formats import Dialect, Options
from factree.io.discrete.markup import Children, Document, attribute, text
from factree.io.discrete.network import NetBuilder

_AGRUM_COMMENT = re.compile(r"<!--\s*This network was created by (?:py)?agrum", re.IGNORECASE)


def _dialect(source: Document, root: Children) -> Dialect:
    tools = (attribute(tool, "app") for part in root.get("extensions", ()) for tool in part)
    is_agrum = any(tool.lower().startswith("agrum") for tool in tools)
    return "agrum" if is_agrum or _AGRUM_COMMENT.search(source.text) else "standard"


def _words(parts: Children, tag: str) -> list[str]:
    return " ".join(map(text, parts.get(tag, ()))).split()


def _read_cpt(
    builder: NetBuilder, node: Element, parents: list[str], parts: Children, dialect: Dialect
) -> None:
    child, table = builder.open(node, attribute(node, "id"), parents)
    words = text(parts.only("probabilities")).split()
    rows = None
    if dialect == "agrum" and len(words) == math.prod(table.shape):
        rows = np.arange(len(words) // table.shape[-1]).reshape(table.shape[-2::-1]).T.ravel()
    builder.fill(child, words, rows=rows)


def _read_deterministic(
    builder: NetBuilder, node: Element, parents: list[str], parts: Children
) -> None:
    child, table = builder.open(node, attribute(node, "id"), parents)
    results = text(parts.only("resultingstates")).split()
    size = table.shape[-1]
    builder.imply(node, len(results) * size)
    words = ["0"] * (len(results) * size)
    with builder.source.locating(node):
        for row, result in enumerate(results):
            words[row * size + builder.domain.state(child, result)] = "1"
    builder.fill(child, words)


def _read_noisy_max(
    builder: NetBuilder, node: Element, parents: list[str], parts: Children
) -> None:
    """`strengths` lists each parent's states in the order of its rows of `parameters`.

    A row is what that state gives by itself, without the leak, whose row is the last.
    """
    name = attribute(node, "id")
    strengths = _words(parts, "strengths")
    child, table = builder.open(node, name, parents, is_noisy=True)
    if strengths and len(strengths) != table.shape[0] - 1:
        complaint = f"{name!r} needs {table.shape[0] - 1:,} strengths, found {len(strengths):,}."
        raise builder.source.error(node, complaint)
    rows: list[int] = []
    for parent, number in zip(parents, table.parents, strict=True):
        states = list(map(str, range(len(builder.domain.states[number]))))
        listed = strengths[len(rows) : len(rows) + len(states)] or states
        row_of = {state: row for row, state in enumerate(listed, len(rows))}
        if row_of.keys() != set(states):
            complaint = f"the strengths of {name!r} must list each state of {parent!r} once"
            raise builder.source.error(node, f"{complaint}, by its position from 0.")
        rows += map(row_of.__getitem__, states)
    builder.fill(child, text(parts.only("parameters")).split(), rows=np.array([*rows, len(rows)]))


def read(path: Path, options: Options) -> BayesNet:
    source = Document(path, {})
    root = Children(source, Children(source, source.top).only("smile"))
    for dynamic in root.get("dynamic", ()):
        raise source.error(dynamic, "the net is dynamic. Unroll it in GeNIe first.")
    nodes = [(node, node.tag.lower(), Children(source, node)) for node in root.only("nodes")]
    builder = NetBuilder(source)
    dialect = options.dialect or _dialect(source, root)
    if dialect == "agrum":
        builder.notes.append(dialects.NOTES[dialect])
    for node, kind, parts in nodes:
        name = attribute(node, "id")
        if kind not in ("cpt", "deterministic", "noisymax"):
            raise builder.not_chance(node, name, kind)
        states = [attribute(state, "id") for state in parts.get("state", ())]
        builder.declare(node, name, states, word_count=len(name.split()))
    for node, kind, parts in nodes:
        parents = builder.names(node, _words(parts, "parents"))
        if kind == "cpt":
            _read_cpt(builder, node, parents, parts, dialect)
        elif kind == "deterministic":
            _read_deterministic(builder, node, parents, parts)
        else:
            _read_noisy_max(builder, node, parents, parts)
    return builder.finish(options.normalize)
