"""Whole figures, made of the pictures that take an `ax`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from factree.batch.solution import Solution, require_solution
from factree.core.graph import Graph, require_graph
from factree.core.ordering import OrderingLike
from factree.errors import FormatError, InvalidValueError
from factree.io.streams import replacing
from factree.plot import charts, maps, style
from factree.plot.matrices import sparsity
from factree.plot.places import Places
from factree.plot.subject import Subject
from factree.symbolic.orderings import available_methods

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OVERVIEW_SIZE = 12, 9
PICTURE_SUFFIXES = ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp"


def overview(solution: Solution, *, figure: "Figure | None" = None) -> "Figure":
    """Draw the map before and after a solve, its convergence and its residuals."""
    subject = Subject.of(require_solution(solution)).decided()
    places = Places.of(subject.problem)
    has_map = bool(places.is_placed.any())
    width, height = _OVERVIEW_SIZE
    figure = figure or style.new_figure(width, height if has_map else height / 2.5)
    rows = figure.add_gridspec(1 + has_map, 2, height_ratios=[2, 1][: 1 + has_map])
    if has_map:
        state = "after" if solution.converged else "not converged"
        start = subject._replace(problem=replace(subject.problem, values=solution.guess))
        stages = [
            (start, f"before: cost {solution.initial_cost:,.7g}"),
            (subject, f"{state}: cost {solution.cost:,.7g}"),
        ]
        for column, (stage, title) in enumerate(stages):
            ax = figure.add_subplot(rows[0, column], projection={3: "3d"}.get(places.dimensions))
            ax.set_title(title)
            maps.Scene(stage, None, ax).draw()
    charts.convergence(solution, ax=figure.add_subplot(rows[-1, 0]))
    charts.residuals(solution, ax=figure.add_subplot(rows[-1, 1]))
    return figure


def orderings(
    graph: Graph,
    orderings: Sequence[OrderingLike] | Mapping[str, OrderingLike] | None = None,
    *,
    figure: "Figure | None" = None,
) -> "Figure":
    """Draw the information matrix above R, in a column for each ordering. A mapping names them.

    The default is natural, AMD and, if PyMetis is installed, METIS.
    """
    require_graph(graph)
    if orderings is None:
        orderings = [name for name in ("natural", "amd", "metis") if name in available_methods()]
    if isinstance(orderings, str) or not orderings:
        raise InvalidValueError(f"orderings must be a list or mapping of them, not {orderings!r}.")
    named = (
        list(orderings.items())
        if isinstance(orderings, Mapping)
        else [(str(ordering), ordering) for ordering in orderings]
    )
    figure = figure or style.new_figure(3.8 * len(named), 7.6)
    columns = figure.subplots(2, len(named), squeeze=False, sharex=True, sharey=True).T
    for (name, ordering), (top, bottom) in zip(named, columns, strict=True):
        sparsity(graph, ordering, matrix="information", ax=top)
        top.set_title(f"{style.literal(name)}\n{top.get_title()}", fontsize="medium")
        sparsity(graph, ordering, ax=bottom)
    return figure


def picture_format(path: Path) -> str:
    """The format that a file's name stands for. A command asks before it solves."""
    style.require_matplotlib()
    if (suffix := path.suffix.lower()) not in PICTURE_SUFFIXES:
        raise FormatError(f"{path}: a picture's name ends in .png, .svg, .pdf, .jpg or .webp.")
    return suffix[1:]


def write_overview(path: Path, solution: Solution) -> None:
    figure = overview(solution, figure=style.new_figure(*_OVERVIEW_SIZE, shown=False))
    with replacing(path) as stream:
        figure.savefig(stream, format=picture_format(path), dpi=120)
