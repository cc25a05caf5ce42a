"""XMLBIF 0.3, whose tables are DEFINITIONs, and the older dialect, where they are PROBABILITYs."""

from pathlib import Path

from factree.discrete.bayes_net import BayesNet
from factree.io.discrete.formats import Options
from factree.io.discrete.markup import Children, Document, attribute, text
from factree.io.discrete.network import NetBuilder

_ALIASES = {"value": "outcome", "probability": "definition", "default": "entry"}


def read(path: Path, options: Options) -> BayesNet:
    source = Document(path, _ALIASES)
    root = Children(source, source.top).only("bif")
    builder = NetBuilder(source)
    network = Children(source, Children(source, root).only("network"))
    for variable in network.get("variable", ()):
        parts = Children(source, variable)
        name = text(parts.only("name"))
        for kind in (attribute(variable, "type"), *map(text, parts.get("type", ()))):
            if kind and kind.lower() not in ("nature", "chance", "discrete"):
                raise builder.not_chance(variable, name, kind)
        builder.declare(variable, name, list(map(text, parts.get("outcome", ()))))
    for table in network.get("definition", ()):
        parts = Children(source, table)
        for row in parts.get("entry", ()):
            raise source.error(row, f"<{row.tag.lower()}> is not read: give one whole <table>.")
        parents = list(map(text, parts.get("given", ())))
        child, _ = builder.open(table, text(parts.only("for")), parents)
        is_older = table.tag.lower() == "probability" and attribute(root, "version") != "0.3"
        builder.fill(child, text(parts.only("table")).split(), child_is_slowest=is_older)
    return builder.finish(options.normalize)
