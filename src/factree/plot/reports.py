"""One HTML page about a graph or a discrete model, which works offline."""

import os
from pathlib import Path

from factree.api import solve
from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.discrete.evidence import Evidence
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Posterior
from factree.errors import (
    FactreeError,
    ImpossibleEvidenceError,
    LimitError,
    VariableTypeError,
    within_memory,
)
from factree.io.streams import replacing
from factree.plot.graph_report import graph_page
from factree.plot.net_report import net_page


@within_memory("This report")
def report(
    path: str | os.PathLike[str],
    item: Graph | Model,
    result: Solution | Posterior | Beliefs | FactreeError | None = None,
    *,
    evidence: Evidence = None,
    title: str = "factree report",
) -> None:
    """Write a page about a graph and its solution, or a discrete model and its posteriors.

    Without a `result` it solves the graph, or infers from `evidence`. If that fails, or `result`
    is the error of such a failure, the page says why.
    """
    if isinstance(item, Graph) and evidence is None:
        try:
            result = result or solve(item)
        except FactreeError as error:
            result = error
        if not isinstance(result, Solution | FactreeError):
            raise VariableTypeError(f"Expected an ft.Solution, not {type(result).__name__}.")
        text = graph_page(title, item, result)
    elif isinstance(item, Model):
        try:
            result = result or item.infer(evidence)
        except (LimitError, ImpossibleEvidenceError) as error:
            result = error
        if not isinstance(result, Posterior | Beliefs | FactreeError):
            raise VariableTypeError(
                f"Expected a posterior or beliefs, not {type(result).__name__}."
            )
        text = net_page(title, item, result, evidence)
    else:
        raise VariableTypeError(
            f"Expected an ft.Graph, or a discrete model with any evidence, not {item!r:.60}."
        )
    with replacing(Path(path)) as stream:
        stream.write(text.encode())
