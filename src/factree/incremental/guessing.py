"""Starting values for variables that were set with none, by the rules of a batch solve.

One monocular view gives a point no depth. It starts on its ray, and is triangulated when a later
view has the parallax.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from factree.core.graph import Graph
from factree.core.problem import Batch, Family, Problem
from factree.core.table import HAS_VALUE
from factree.core.variables import Variables
from factree.errors import MissingValueError
from factree.factors.projection import POINT_SLOT, projections, require_values
from factree.geometry.triangulation import meeting_points
from factree.incremental.changes import Changes
from factree.initialize.guesses import completed
from factree.initialize.triangulation import rays_of

if TYPE_CHECKING:
    from factree.incremental.estimates import Estimates

FirstRays = dict[tuple[Variables, int], list[float]]
"""The origin and direction of the first view of each point that is not yet triangulated,
and then 1 if its depth is a mere convention."""

_LEAST_PARALLAX = 0.03  # radians: more than the error of a guessed attitude
_WORTH_MOVING = 0.3  # of a point's distance


def _graph_around(changes: Changes, estimates: "Estimates", rays: FirstRays) -> Graph:
    """The waiting factors on those variables, with the values of the others in them."""
    graph = Graph()
    for factors, _ in changes.additions:
        members = zip(factors.families, factors.columns.arguments, strict=True)
        names = {
            (family, label) for family, ids in members if family for label in ids[:, 0].tolist()
        }
        is_wanted = not (names.isdisjoint(changes.valueless) and rays.keys().isdisjoint(names))
        if is_wanted and not factors.form.constraint:
            graph.add(factors)
    for family in graph.variables.values():
        labels = graph.keys(family).labels()
        if known := [label for label in labels if (family, label) not in changes.valueless]:
            graph.set(family[known], estimates[family[known]])
    for family, label in changes.valueless:
        if family[label] not in graph:
            raise MissingValueError(
                f"{family[label]} was set with no value, and is in no new factor to take one from."
            )
    return graph


def _triangulate(
    problem: Problem, points: Family, views: list[Batch], changes: Changes, rays: FirstRays
) -> None:
    names = [(points.table.family, label) for label in points.table.ids[: points.count].tolist()]
    rows = np.concatenate([batch.variables[-1][1] for batch in views])
    seen = np.vstack([np.hstack(rays_of(batch, problem.values)[:2]) for batch in views])
    is_usable = np.isfinite(seen).all(axis=1)
    rows = rows[is_usable]
    seen = seen[is_usable]
    for row, ray in zip(rows.tolist(), seen.tolist(), strict=True):
        if names[row] in changes.valueless:
            rays.setdefault(names[row], [*ray, 1.0])
    first = np.array([rays.get(name, [np.nan] * 7) for name in names])
    is_arbitrary = first[:, 6] == 1
    first = first[:, :6]
    origins, directions = np.split(first, 2, axis=1)
    parallax, baseline = np.zeros((2, points.count))
    np.fmax.at(parallax, rows, np.linalg.norm(seen[:, 3:] - directions[rows], axis=1))
    np.fmax.at(baseline, rows, np.linalg.norm(seen[:, :3] - origins[rows], axis=1))
    both = np.vstack([first, seen])
    met = meeting_points(np.r_[0 : points.count, rows], points.count, both[:, :3], both[:, 3:])
    has_parallax = (parallax > _LEAST_PARALLAX) & np.isfinite(met[:, 0])

    current = np.where(is_arbitrary[:, np.newaxis], np.nan, points.rows_in(problem.values))
    depths = np.linalg.norm(current - origins, axis=1)
    others = np.linalg.norm(
        np.where(has_parallax[:, np.newaxis], met, current)[rows] - seen[:, :3], axis=1
    )
    typical = np.nanmedian(others) if np.isfinite(others).any() else 0.0
    # With so little parallax, it is at least this far off.
    least = baseline / _LEAST_PARALLAX
    guessed = np.maximum(2 * least, typical)
    on_ray = origins + np.where(guessed > 0, guessed, 1.0)[:, np.newaxis] * directions
    places = np.where(has_parallax[:, np.newaxis], met, on_ray)
    is_off = np.linalg.norm(met - current, axis=1) > _WORTH_MOVING * np.linalg.norm(
        met - origins, axis=1
    )
    moves = is_arbitrary | np.where(has_parallax, is_off, depths < least / 2)
    for row in np.flatnonzero(moves & np.isfinite(places[:, 0])).tolist():
        changes.values[names[row]] = places[row].tolist()
        rays[names[row]] = [*first[row].tolist(), float(guessed[row] == 0)]
    for row in np.flatnonzero(has_parallax).tolist():
        del rays[names[row]]


def derive_values(changes: Changes, estimates: "Estimates", rays: FirstRays) -> FirstRays:
    """Fill in the changes' values. Returns the first rays as they are once the update stands."""
    changes.valueless = {name: None for name in changes.valueless if name not in changes.values}
    rays = {
        (family, label): ray
        for (family, label), ray in rays.items()
        if (family, label) not in changes.values and estimates.has_estimate(family, label)
    }
    problem = Problem.of(_graph_around(changes, estimates, rays))
    monocular = [batch for batch in projections(problem) if not batch.form.residual.kind.guesses]
    others = [batch for batch in problem.batches if batch not in monocular]
    guessed = completed(replace(problem, batches=others))
    problem = replace(problem, values=guessed.values, flags=guessed.flags)
    for family in problem.families.values():
        labels = family.table.ids[: family.count].tolist()
        has_values = (problem.flags[family.variables] & HAS_VALUE).tolist()
        for label, row, has_value in zip(
            labels, family.rows_in(problem.values), has_values, strict=True
        ):
            if has_value and (family.table.family, label) in changes.valueless:
                changes.values[family.table.family, label] = row.tolist()
    changes.valueless = {name: None for name in changes.valueless if name not in changes.values}
    for batch in monocular:
        require_values(problem, batch, but=batch.families[POINT_SLOT])
    for points in dict.fromkeys(batch.families[POINT_SLOT] for batch in monocular):
        if points:
            views = [batch for batch in monocular if batch.families[POINT_SLOT] is points]
            _triangulate(problem, points, views, changes, rays)
    if lost := [own[k] for own, k in changes.valueless if (own, k) not in changes.values]:
        raise MissingValueError(f"No new factor gives {lost[0]} a value. Give it one with `set`.")
    return rays
