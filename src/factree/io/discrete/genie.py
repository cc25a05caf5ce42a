"""GeNIe's XDSL, for `cpt` and `deterministic` nodes."""

from pathlib import Path

from factree.io.discrete import markup
from factree.io.discrete.network import NetBuilder
from factree.io.discrete.text import Source
from factree.tables.bayes_net import BayesNet


def read(path: Path, normalize: bool) -> BayesNet:
    source = Source(path)
    root = markup.parse(source).only(source, "smile")
    if dynamic := root.all("dynamic"):
        raise source.error(dynamic[0].offset, "the net is dynamic. Unroll it in GeNIe first.")
    nodes, builder = root.only(source, "nodes").children, NetBuilder(source)
    for node in nodes:
        name = node.attributes.get("id", "")
        if node.tag not in ("cpt", "deterministic"):
            raise builder.not_chance(node.offset, name, node.tag)
        builder.declare(node.offset, name, [s.attributes.get("id", "") for s in node.all("state")])
    for node in nodes:
        parents = [name for listed in node.all("parents") for name in listed.text.split()]
        child, table = builder.open(node.offset, node.attributes["id"], parents)
        if node.tag == "cpt":
            builder.fill(child, node.only(source, "probabilities").text.split())
            continue
        results, size = node.only(source, "resultingstates").text.split(), table.shape[-1]
        builder.imply(node.offset, len(results) * size)
        words = ["0"] * (len(results) * size)
        with source.blaming(node.offset):
            for row, result in enumerate(results):
                words[row * size + builder.domain.state(child, result)] = "1"
        builder.fill(child, words)
    return builder.finish(normalize)
