"""Lays a clique tree out as fronts: where each row, record and matrix goes. No numbers yet."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.linear.front import Front, panel_offset, strips
from factree.linear.merging import front_work
from factree.linear.records import RecordShapes
from factree.runtime.arrays import NONE, Indices
from factree.runtime.host import LANES
from factree.runtime.kernel import inline, kernel
from factree.runtime.spans import wide
from factree.symbolic.graph import Lists, indices
from factree.symbolic.tree import CliqueTree

_FRONT = np.dtype(
    [
        ("panel", np.int64),
        ("update", np.int64),
        ("work", np.int64),
        ("first_row", np.int64),  # in `row_unknowns` and `row_targets`
        ("pivot_count", np.int32),
        ("row_count", np.int32),
        ("first_pivot", np.int32),
        ("parent", np.int32),
        ("first_child", np.int32),
        ("next_sibling", np.int32),
        ("first_load", np.int32),  # in `loads`
        ("end_load", np.int32),
    ]
)
Fronts: TypeAlias = Annotated[NDArray[Any], _FRONT]


class Plan(NamedTuple):
    """Unknowns are numbered in elimination order. The right-hand sides follow, then a zero."""

    fronts: Fronts
    row_unknowns: Indices  # each front's rows below its pivots, padded to whole strips
    row_targets: Indices  # the same rows' places in the parent
    loads: Indices  # for each factor of each front: its run, its index there, its variables' rows


class Layout(NamedTuple):
    plan: Plan
    first_unknown: Indices  # by variable; one more entry, NONE, serves fixed variables
    unknown_count: int
    panel_size: int
    tallest: int  # the most rows of any front, padding included


@inline
def front_of(entry: Any) -> Front:
    return Front(
        wide(entry.pivot_count),
        wide(entry.row_count),
        wide(entry.first_pivot),
        entry.panel,
        entry.update,
    )


@kernel
def _size_fronts(
    cliques: CliqueTree, sizes: Indices, sides: int, fronts: Fronts, offsets: Indices
) -> tuple[int, int, int]:
    """Returns the panels' total size, the rows' total count and the tallest front's."""
    offsets[0] = 0
    for position in range(len(sizes)):
        offsets[position + 1] = offsets[position] + sizes[cliques.order[position]]
    panel = rows = tallest = 0
    for clique in range(len(fronts)):
        entry = fronts[clique]
        entry.first_pivot = offsets[cliques.first_frontal[clique]]
        entry.pivot_count = offsets[cliques.first_frontal[clique + 1]] - entry.first_pivot
        row_count = sides
        for at in range(cliques.separators.start[clique], cliques.separators.start[clique + 1]):
            position = cliques.separators.items[at]
            row_count += offsets[position + 1] - offsets[position]
        entry.row_count = row_count
        entry.panel = panel
        entry.first_row = rows
        entry.parent = cliques.parent[clique]
        entry.first_child = cliques.first_child[clique]
        entry.next_sibling = cliques.next_sibling[clique]
        entry.work = front_work(entry.pivot_count, row_count)
        height = strips(entry.pivot_count) + strips(row_count)
        panel += panel_offset(entry.pivot_count, height)
        rows += strips(row_count) * LANES
        tallest = max(tallest, height * LANES)
    return panel, rows, tallest


@inline
def _list_rows(
    cliques: CliqueTree, clique: int, plan: Plan, offsets: Indices, row_of: Indices
) -> None:
    """Fill in a front's unknowns, and set `row_of` for them and for its pivots."""
    entry = plan.fronts[clique]
    for pivot in range(entry.pivot_count):
        row_of[entry.first_pivot + pivot] = pivot
    at = entry.first_row
    for item in range(cliques.separators.start[clique], cliques.separators.start[clique + 1]):
        position = cliques.separators.items[item]
        for unknown in range(offsets[position], offsets[position + 1]):
            plan.row_unknowns[at] = unknown
            at += 1
    unknown_count = offsets[len(offsets) - 1]
    for side in range(entry.first_row + strips(entry.row_count) * LANES - at):
        plan.row_unknowns[at + side] = min(unknown_count + side, len(row_of) - 1)
    below_pivots = strips(entry.pivot_count) * LANES
    for row in range(entry.row_count):
        row_of[plan.row_unknowns[entry.first_row + row]] = below_pivots + row


@kernel
def _map_rows(
    cliques: CliqueTree,
    unknowns: Lists,
    shapes: RecordShapes,
    run_of: Indices,
    plan: Plan,
    offsets: Indices,
    row_of: Indices,
) -> None:
    load = 0
    for clique in range(len(plan.fronts)):
        entry = plan.fronts[clique]
        _list_rows(cliques, clique, plan, offsets, row_of)
        child = entry.first_child
        while child != NONE:
            below = plan.fronts[child]
            for at in range(below.first_row, below.first_row + below.row_count):
                plan.row_targets[at] = row_of[plan.row_unknowns[at]]
            child = below.next_sibling
        entry.first_load = load
        for item in range(cliques.factors.start[clique], cliques.factors.start[clique + 1]):
            factor = cliques.factors.items[item]
            run = shapes.runs[run_of[factor]]
            if run.arity:
                plan.loads[load] = run_of[factor]
                plan.loads[load + 1] = factor - run.first_factor
                for slot in range(run.arity):
                    unknown = unknowns.items[unknowns.start[factor] + slot]
                    plan.loads[load + 2 + slot] = NONE if unknown == NONE else row_of[unknown]
                load += 2 + run.arity
                entry.work += 2 * run.record_size
        entry.end_load = load


def lay_out(
    cliques: CliqueTree, factors: Lists, sizes: Indices, shapes: RecordShapes
) -> tuple[Layout, Lists]:
    """The layout for variables of the given sizes, and each factor's first unknowns.

    A variable of size 0 takes no part, so one tree serves several systems on the same graph.
    """
    fronts = np.empty(len(cliques.parent), _FRONT)
    offsets = indices(len(sizes) + 1)
    panel_size, row_total, tallest = _size_fronts(
        cliques, sizes, shapes.side_count, fronts, offsets
    )
    unknown_count = int(offsets[-1])
    first_unknown = np.full(len(sizes) + 1, NONE, np.int32)
    offsets.take(cliques.position, out=first_unknown[:-1], mode="wrap")
    unknowns = Lists(factors.start, first_unknown.take(factors.items))
    loads = indices(2 * len(factors.start) + len(factors.items))
    plan = Plan(fronts, indices(row_total), indices(row_total + 1), loads)
    run_of = np.arange(len(shapes.runs), dtype=np.int32).repeat(shapes.runs["count"])
    row_of = indices(unknown_count + shapes.side_count + 1)
    _map_rows(cliques, unknowns, shapes, run_of, plan, offsets, row_of)
    return Layout(plan, first_unknown, unknown_count, panel_size, tallest), unknowns
