"""A fused path as a picture, and as a report in one HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from factree.core.graph import Graph
from factree.core.noise import Noise
from factree.core.variables import Variables
from factree.factors.motion import between, prior
from factree.fusion import report
from factree.geometry.spaces import Vec2
from factree.io.streams import replacing
from factree.markup import tag
from factree.plot import maps, page, style
from factree.plot.figures import picture_format
from factree.plot.graph_report import MapView, chart
from factree.plot.subject import Subject

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from factree.fusion.trajectory import FusedPath


def _from_above(path: "FusedPath") -> Subject:
    """As a graph, which maps know how to draw. A false fix is marked on the path, since it may
    lie too far off to show."""
    places = path.poses.translation[:, :2]
    keys = Variables("path", Vec2)[np.arange(len(places))]
    unit = Noise.sigma(1.0)
    graph = Graph()
    graph.set(keys, places)
    graph.add(between(keys[:-1], keys[1:], np.zeros(2), noise=unit))
    rejected = []
    if fixes := path.fixes:
        true = fixes.positions[~fixes.is_false, :2]
        graph.set(Variables("fixes", Vec2)[np.flatnonzero(~fixes.is_false)], true)
        states = path.times.searchsorted(fixes.times[fixes.is_false]).clip(max=len(places) - 1)
        if len(states):
            rejected.append(graph.add(prior(keys[states], np.zeros(2), noise=unit)))
    return Subject.of(graph, rejected)


def _over_time(ax: "Axes", title: str) -> None:
    ax.set(xlabel="seconds", ylabel="m", title=title)
    ax.legend(frameon=False, fontsize="small")
    style.tidy(ax)


def uncertainty(path: "FusedPath", *, ax: "Axes") -> None:
    covariances = path.covariances
    seconds = path.times - path.times[0]
    widest = np.linalg.eigvalsh(covariances[:, :2, :2])[:, -1]
    ax.plot(seconds, np.sqrt(widest), color=style.BLUE, linewidth=1, label="horizontal")
    ax.plot(seconds, np.sqrt(covariances[:, 2, 2]), color=style.TEAL, linewidth=1, label="vertical")
    ax.set_ylim(bottom=0)
    _over_time(ax, "standard deviation of the position")


def residuals(path: "FusedPath", *, ax: "Axes") -> None:
    assert path.fixes
    fixes = path.fixes
    for is_chosen, label, marker, colour in (
        (~fixes.is_false, "used", ".", style.AMBER),
        (fixes.is_false, "false", "x", style.RED),
    ):
        if is_chosen.any():
            seconds = fixes.times[is_chosen] - path.times[0]
            distances = np.linalg.norm(fixes.errors[is_chosen], axis=1)
            ax.semilogy(seconds, distances, marker, color=colour, label=label, rasterized=True)
    _over_time(ax, "distance of each fix from the path")


def write_picture(file: Path, path: "FusedPath") -> None:
    format = picture_format(file)
    charts = [uncertainty, residuals] if path.fixes else [uncertainty]
    figure = style.new_figure(12, 7, shown=False)
    grid = figure.add_gridspec(len(charts), 2, width_ratios=[3, 2])
    ax = maps.Scene(_from_above(path), None, figure.add_subplot(grid[:, 0])).draw()
    if path.origin:
        ax.set(xlabel="east, m", ylabel="north, m")
    for row, draw in enumerate(charts):
        draw(path, ax=figure.add_subplot(grid[row, 1]))
    with replacing(file) as stream:
        figure.savefig(stream, format=format, dpi=120)


def write_report(file: Path, path: "FusedPath") -> None:
    view = MapView(_from_above(path), None, None)
    charts = [uncertainty, residuals] if path.fixes else [uncertainty]
    pictures = tag("div", *(chart(draw, path) for draw in charts), id="charts")
    body = [
        page.banner("Converged." if path.converged else "Did not converge.", path.converged),
        page.table((), report.rows(path.report), class_="facts"),
        view.section(),
        page.section("Uncertainty and residuals", pictures),
    ]
    text = page.page("factree fuse", body, "map.js", view.data(None))
    with replacing(file) as stream:
        stream.write(text.encode())
