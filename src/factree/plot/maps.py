"""Trajectories and landmarks on Matplotlib's axes, in the plane or in space."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factree.batch.solution import Solution, require_solution
from factree.core.group import Handle
from factree.core.problem import Selection
from factree.plot import style
from factree.plot.ellipses import chosen_regions, require_confidence
from factree.plot.layers import Layer, layers_of, start_layers
from factree.plot.places import Places
from factree.plot.subject import Drawable, Subject
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINES_AT_ONCE = 2000  # the renderer refuses a path that crosses too many pixels
_MOST_POSES_MARKED = 100
_MOST_CLOSURES_MARKED = 400
_WIDTHS = {"path": 1.1, "closures": 0.8, "sightings": 0.6, "rejected": 0.7, "start": 1.0}


def _polyline(ends: Floats) -> Floats:
    """Lines of shape (n, 2, dimensions) as one, with NaN where they do not meet."""
    points = np.concatenate([ends, np.full_like(ends[:, :1], np.nan)], axis=1)
    kept = np.ones(points.shape[:2], np.bool_)
    kept[:-1, 1:] = (ends[:-1, 1] != ends[1:, 0]).any(axis=1, keepdims=True)
    return np.asarray(points[kept])


def _draw(ax: "Axes", layer: Layer, xyz: Floats) -> None:
    is_dot = layer.pairs[:, 0] == layer.pairs[:, 1]
    ends = xyz[layer.pairs[~is_dot]]
    dots = xyz[layer.pairs[is_dot, 0]]
    label = style.literal(layer.label)
    count = len(layer.pairs)
    shared: dict[str, Any] = {"color": layer.colour, "alpha": layer.opacity}
    if xyz.shape[1] == 3:
        shared["axlim_clip"] = True  # or stray points would spill over the page
    if layer.kind == "path" and count < _MOST_POSES_MARKED:
        shared |= {"marker": "o", "markersize": 3}
    elif layer.kind == "closures" and count < _MOST_CLOSURES_MARKED:  # solved, they may be points
        shared |= {"marker": "o", "markersize": 3.5, "markeredgewidth": 0}
    for first in range(0, len(ends), _LINES_AT_ONCE):
        width = _WIDTHS[layer.kind] * float(np.clip((2000 / count) ** 0.3, 0.4, 1))
        line = _polyline(ends[first : first + _LINES_AT_ONCE])
        ax.plot(*line.T, linewidth=width, label=label, **shared)
        label = ""
    if len(dots):
        marker = {"cameras": "^", "rejected": "x"}.get(layer.kind, "o")
        size = float(np.clip(60 / len(dots) ** 0.45, 0.7, 5 if marker == "o" else 6))
        shared |= {"marker": marker, "markersize": size, "markeredgewidth": 1.2 * (marker == "x")}
        ax.plot(*dots.T, linestyle="", label=label, **shared)


def _frame(ax: Any, bounds: Floats, axes: Sequence[int], up_sign: int) -> None:
    """Equal scales, and the world's vertical upward or toward the viewer."""
    extents = np.ptp(bounds, axis=0)
    longest = extents.max() or 1.0
    extents = np.maximum(extents, (0.25 if len(axes) == 3 else 0.02) * longest) + 0.04 * longest
    limits = bounds.mean(axis=0) + np.multiply.outer([-0.5, 0.5], extents)
    ax.set(**{f"{own}label": "xyz"[axis] for own, axis in zip("xyz", axes, strict=False)})
    if len(axes) == 2:
        ax.update_datalim(limits)
        ax.set_aspect("equal", adjustable="datalim")
        ax.margins(0)
        style.tidy(ax)
        return
    ax.set(xlim=limits[:, 0], ylim=limits[:, 1], zlim=limits[::up_sign, 2])
    ax.set_box_aspect(tuple(extents), zoom=0.92)
    ax.grid(False)
    ax.view_init(elev=28, azim=-60)
    for axis, extent in zip((ax.xaxis, ax.yaxis, ax.zaxis), extents, strict=True):
        axis.set_pane_color("#f7f8fa")
        axis.pane.set_edgecolor(style.PALE)
        axis.get_major_locator().set_params(nbins=max(2, round(5 * extent / longest)))


def _legend(ax: "Axes") -> None:
    """Under the axis's label, where it hides nothing."""
    from matplotlib.transforms import offset_copy

    legend = ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=offset_copy(ax.transAxes, ax.get_figure(root=True), y=-34, units="points"),
        ncols=3,
        reverse=True,
        frameon=False,
        fontsize="small",
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.4,
    )
    for sample in legend.get_lines():
        sample.set(alpha=1, linewidth=1.5, markersize=max(sample.get_markersize(), 4))


class Scene:
    """Gathers what a map shows, so that a refusal leaves the axes as they were."""

    def __init__(self, subject: Subject, variables: Selection | None, ax: "Axes | None") -> None:
        self._ax = ax
        self._variables = variables
        self._problem = subject.problem
        self._places = places = Places.of(subject.problem, variables).required()
        is_spatial = places.dimensions == 3 if ax is None else hasattr(ax, "zaxis")
        axes, self._up_sign = places.axes(subject.problem.values)
        self._axes = axes = axes[: 2 + is_spatial]
        self._layers = [(layer, places.xyz[:, axes]) for layer in layers_of(subject, places)]
        self._in_view = [places.bounds()[:, axes]]
        self._rings: dict[str, Floats] = {}

    def underlay(self, start: Subject) -> None:
        places = Places.of(start.problem, self._variables)
        for layer in start_layers(layers_of(start, places)):
            self._layers.insert(0, (layer, places.xyz[:, self._axes]))
            self._in_view.append(places.bounds()[:, self._axes])

    def encircle(self, item: Drawable, chosen: bool | Selection | None, confidence: float) -> None:
        size = len(self._axes)
        regions = chosen_regions(self._problem, item, self._places, chosen, confidence, self._axes)
        if regions is None:
            return
        curves = regions.outlines()
        if "camera" not in self._places.roles.values():  # whose far points have vast ellipses
            self._in_view.append(curves.reshape(-1, size))
        apart = np.pad(curves, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
        self._rings[f"{100 * confidence:g}% regions"] = apart.reshape(-1, size)

    def draw(self) -> "Axes":
        ax = style.axes(self._ax, 7, 6, "3d" if len(self._axes) == 3 else None)
        known = ax.dataLim.frozen()
        for layer, xyz in self._layers:
            _draw(ax, layer, xyz)
        for label, rings in self._rings.items():
            ax.plot(*rings.T, color=style.PURPLE, linewidth=0.6, label=label)
        ax.dataLim.set(known)  # stray points do not count
        inside = np.concatenate(self._in_view)
        _frame(ax, np.array([inside.min(axis=0), inside.max(axis=0)]), self._axes, self._up_sign)
        _legend(ax)
        return ax


def map(
    item: Drawable,
    solution: Solution | None = None,
    *,
    ax: "Axes | None" = None,
    variables: Selection | None = None,
    covariances: bool | Selection | None = False,
    confidence: float = 0.95,
    rejected: Handle | Sequence[Handle] = (),
) -> "Axes":
    """Draw the poses, landmarks and loop closures of a graph, solution or smoother.

    Given a graph and its solution, it draws the graph's values in grey under the solution's.
    A spatial map goes on 3D axes, or on plain ones as seen from above. `variables` limits what is
    drawn. `covariances` is True or some variables, for ellipses that hold them with the
    probability `confidence`. `rejected` factors are red, as are those that the solve rejected.
    """
    require_confidence(confidence)
    main = item if solution is None else require_solution(solution)
    scene = Scene(Subject.of(main, rejected).decided(), variables, ax)
    if solution is not None:
        scene.underlay(Subject.of(item).decided())
    scene.encircle(main, covariances, confidence)
    return scene.draw()
