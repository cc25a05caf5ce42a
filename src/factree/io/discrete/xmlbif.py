"""XMLBIF 0.3, whose tables are DEFINITIONs, and the older dialect, where they are PROBABILITYs."""

from pathlib import Path

from factree.io.discrete import markup
from factree.io.discrete.network import NetBuilder
from factree.io.discrete.text import Source
from factree.tables.bayes_net import BayesNet


def read(path: Path, normalize: bool) -> BayesNet:
    source = Source(path)
    root = markup.parse(source).only(source, "bif")
    network, builder = root.only(source, "network"), NetBuilder(source)
    for variable in network.all("variable"):
        name = variable.only(source, "name").text
        for kind in (
            variable.attributes.get("type"),
            *(kind.text for kind in variable.all("type")),
        ):
            if kind and kind.lower() not in ("nature", "chance", "discrete"):
                raise builder.not_chance(variable.offset, name, kind)
        builder.declare(variable.offset, name, [s.text for s in variable.all("outcome", "value")])
    for table in network.all("definition", "probability"):
        if rows := table.all("entry", "default"):
            raise source.error(
                rows[0].offset, f"<{rows[0].tag}> is not read: give one whole <table>."
            )
        parents = [given.text for given in table.all("given")]
        child, _ = builder.open(table.offset, table.only(source, "for").text, parents)
        is_older = table.tag == "probability" and root.attributes.get("version") != "0.3"
        builder.fill(child, table.only(source, "table").text.split(), child_is_slowest=is_older)
    return builder.finish(normalize)
