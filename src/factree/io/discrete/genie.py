"""GeNIe's XDSL, for `cpt` and `deterministic` nodes."""

from pathlib import Path

from factree.io.discrete.markup import Children, Document, attribute, text
from factree.io.discrete.network import NetBuilder
from factree.tables.bayes_net import BayesNet


def read(path: Path, normalize: bool) -> BayesNet:
    source = Document(path, {})
    root = Children(source, Children(source, source.top).only("smile"))
    for dynamic in root.get("dynamic", ()):
        raise source.error(dynamic, "the net is dynamic. Unroll it in GeNIe first.")
    nodes = [(node, attribute(node, "id"), Children(source, node)) for node in root.only("nodes")]
    builder = NetBuilder(source)
    for node, name, parts in nodes:
        if node.tag.lower() not in ("cpt", "deterministic"):
            raise builder.not_chance(node, name, node.tag.lower())
        builder.declare(node, name, [attribute(state, "id") for state in parts.get("state", ())])
    for node, name, parts in nodes:
        parents = " ".join(map(text, parts.get("parents", ()))).split()
        child, table = builder.open(node, name, parents)
        if node.tag.lower() == "cpt":
            builder.fill(child, text(parts.only("probabilities")).split())
            continue
        results, size = text(parts.only("resultingstates")).split(), table.shape[-1]
        builder.imply(node, len(results) * size)
        words = ["0"] * (len(results) * size)
        with source.blaming(node):
            for row, result in enumerate(results):
                words[row * size + builder.domain.state(child, result)] = "1"
        builder.fill(child, words)
    return builder.finish(normalize)
