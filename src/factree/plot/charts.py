"""How a solve went: its costs, and the sizes of what is left."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from factree.batch.measurements import measurements
from factree.batch.solution import Solution, require_solution
from factree.core.group import Handle, as_handles
from factree.core.hypotheses import with_batches
from factree.core.problem import Batch
from factree.nonlinear.chi_square import measurement_count
from factree.plot import style
from factree.plot.subject import batches_of, name_of
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 61
_MOST_STEPS_MARKED = 60


def convergence(
    solution: Solution, *, ax: "Axes | None" = None, label: str | None = None
) -> "Axes":
    """Draw the cost after each step, with a cross where a step was not taken.

    Step 0 is the graph's own values. Calls on the same axes, each with a `label`, compare solves.
    """
    history = require_solution(solution).history
    costs = np.array([solution.initial_cost, *(step.cost for step in history)])
    costs[~np.isfinite(costs)] = np.nan
    ax = style.axes(ax, 6, 4)
    colour = style.SERIES[sum(line.get_linestyle() == "-" for line in ax.lines) % len(style.SERIES)]
    marker = "o" if len(costs) <= _MOST_STEPS_MARKED else ""
    failed = [not step.accepted for step in history]
    ax.plot(
        costs,
        color=colour,
        marker=marker,
        markersize=4,
        markevery=[True, *(step.accepted for step in history)],
        label=style.literal(label or ""),
    )
    if any(failed):
        steps = np.flatnonzero(failed) + 1
        is_named = "step not taken" in ax.get_legend_handles_labels()[1]
        name = "" if is_named else "step not taken"
        ax.plot(steps, costs[steps], "x", color=style.GREY, markersize=5, label=name)
    positive = costs[costs > 0]
    if len(positive) and positive.max() > 10 * positive.min():
        ax.set_yscale("log")
    ax.set(xlabel="iteration", ylabel="cost")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if ax.get_legend_handles_labels()[1]:
        ax.legend(loc="upper right", frameon=False, fontsize="small")
    style.tidy(ax)
    return ax


def _whitened(batches: Sequence[Batch], values: Floats) -> dict[str, Floats]:
    """The components by kind of factor, but for those that the noise gives no weight."""
    by_name: dict[str, list[Floats]] = {}
    for batch in batches:
        rows = batch.evaluate(values, "whitened")
        rows = rows[:, rows.any(axis=0)] if rows.any() else rows
        by_name.setdefault(name_of(batch), []).append(rows[np.isfinite(rows)])
    joined = {name: np.concatenate(parts) for name, parts in by_name.items()}
    return {name: own for name, own in joined.items() if len(own)}


def residuals(
    solution: Solution,
    factors: Handle | Sequence[Handle] | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a histogram of the whitened residuals of each kind of factor, or of `factors`.

    The dashed curve is the standard normal density. If all factors are of one kind, it is narrowed
    by what the unknowns absorb, and so is what their noise predicts.
    """
    values = require_solution(solution).values
    problem = drawn = measurements(solution.problem, values)[0]
    if factors is not None:
        chosen = with_batches(problem, batches_of(problem, as_handles(factors)))
        drawn = measurements(chosen, values)[0]
    samples = _whitened(drawn.batches, values)
    measured = sum(map(measurement_count, problem.batches))
    sigma = 1.0
    curve = "standard normal"
    if len(set(map(name_of, problem.batches))) == 1:  # several kinds would absorb unequally
        absorbed = problem.structure.sizes.sum() / max(measured, 1)
        sigma = math.sqrt(max(0, 1 - absorbed))
        curve = "expected"
    ax = style.axes(ax, 6, 4)
    reach = max((1.5 * np.quantile(abs(own), 0.995) for own in samples.values()), default=0.0)
    reach = max(reach, min(4 * sigma, 4 * reach)) if reach > 1e-6 else 4.0
    most = max((len(own) for own in samples.values()), default=1)
    edges = np.linspace(-reach, reach, 1 + min(_BINS, 2 * math.isqrt(most) + 9))
    width = edges[1] - edges[0]
    tallest = 0.5 / reach
    for number, (name, own) in enumerate(samples.items()):
        density = np.histogram(own, edges)[0] / (len(own) * width)
        outside = np.count_nonzero(abs(own) > reach)
        label = name + f" ({outside:,} off the chart)" * bool(outside)
        colour = style.SERIES[number % len(style.SERIES)]
        tallest = max(tallest, density.max())
        ax.stairs(density, edges, color=colour, fill=True, alpha=0.2)
        ax.stairs(density, edges, color=colour, label=style.literal(label))
    if sigma:
        scores = np.linspace(-8, 8, 321)
        normal = np.exp(-(scores**2) / 2) / (sigma * math.sqrt(2 * math.pi))
        ax.plot(sigma * scores, normal, "--", color=style.INK, linewidth=1, label=curve)
        tallest = max(tallest, normal.max())
    lowest = min(0.5 / (most * width), tallest / 10)
    ax.set(xlabel="whitened residual", ylabel="density", yscale="log", xlim=(-reach, reach))
    ax.set_ylim(lowest, tallest * (tallest / lowest) ** (0.12 * min(len(samples) + 1, 6)))
    ax.legend(loc="upper right", frameon=False, fontsize="small")
    style.tidy(ax)
    return ax
