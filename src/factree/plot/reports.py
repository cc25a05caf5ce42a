"""One HTML page about a graph or a discrete model, which works offline."""

import os
from pathlib import Path

from numpy.typing import ArrayLike

from factree.api import solve
from factree.batch.solution import Solution
from factree.core.graph import Graph
from factree.discrete.evidence import Evidence
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Posterior
from factree.errors import (
    FactreeError,
    ImpossibleEvidenceError,
    InvalidValueError,
    LimitError,
    VariableTypeError,
    within_memory,
)
from factree.io.streams import replacing
from factree.plot.cloud import Cloud
from factree.plot.graph_report import graph_page
from factree.plot.net_report import net_page


@within_memory("This report")
def report(
    path: str | os.PathLike[str],
    item: Graph | Model,
    result: Solution | Posterior | Beliefs | FactreeError | None = None,
    *,
    evidence: Evidence = None,
    cloud: ArrayLike | None = None,
    title: str = "factree report",
) -> None:
    """Write a page about a graph and its solution, or a discrete model and its posteriors.

    Without a `result` it solves the graph, or infers from `evidence`. If that fails, or `result`
    is the error of such a failure, the page says why.
    `cloud` has points in the solution's world frame, which are drawn under the map.
    """
    if isinstance(item, Graph) and evidence is None:
        points = None if cloud is None else Cloud.of(cloud)
        try:
            result = result or solve(item)
        except FactreeError as error:
            result = error
        if not isinstance(result, Solution | FactreeError):
            raise VariableTypeError(f"Expected an ft.Solution, not {type(result).__name__}.")
        text = graph_page(title, item, result, points)
    elif isinstance(item, Model):
        if cloud is not None:
            raise InvalidValueError("A discrete model has no map to draw a cloud on.")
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
