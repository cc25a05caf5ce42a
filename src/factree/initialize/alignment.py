"""A start for a map that is right in itself, but lies elsewhere than its absolute factors say.

A linear step cannot turn or scale a map that far, so each connected piece is first moved as a whole
by a similarity: one fitted in closed form, then refined if some factors have no closed form.
"""

from dataclasses import replace

import numpy as np

from factree.autodiff.launch import Launch, Port
from factree.core.problem import Batch, Problem
from factree.core.table import FIXED
from factree.factors.projection import POINT_SLOT, projections
from factree.initialize.correspondences import Anchors, find_correspondences
from factree.initialize.gauge import Gauge
from factree.initialize.similarity import Role, layouts_of
from factree.initialize.similarity_fit import SimilarityFit
from factree.initialize.similarity_search import best_similarities
from factree.linear.records import dot
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.point_detection import has_many_points
from factree.runtime.arrays import NONE, Floats, Mask

# A guess is left as it is if its absolute factors are within two standard deviations on average,
# or their sum of squares is so small that an ordinary descent removes it.
_CLOSE_MEAN_SQUARE = 4.0
_CLOSE_SUM_OF_SQUARES = 1000.0


def _position_counts(problem: Problem) -> list[int]:
    """For each batch, how many of its variables could be poses or points."""
    layouts = layouts_of(problem)
    return [
        sum(f in layouts and layouts[f].has_position and f.count > 1 for f, _ in batch.variables)
        for batch in problem.batches
    ]


def _fixed_point_sightings(problem: Problem) -> dict[Batch, Mask]:
    """The projections of control points that are fixed variables, in batches with free points."""
    found = {}
    for batch in projections(problem):
        points = batch.families[POINT_SLOT]
        if points and batch.families[0]:
            is_fixed = problem.flags[points.variables] & FIXED != 0
            if is_fixed.any() and not is_fixed.all():
                found[batch] = is_fixed[batch.variables[-1][1]]
    return found


class Alignment:
    """Call it for values that cost less than the given ones, or None."""

    def __init__(self, pieces: Pieces) -> None:
        problem = pieces.problem
        total = pieces.processes.total
        counts = _position_counts(problem)
        # Only these can be absolute, and their residuals are a cheap test of whether to go on.
        unary = [batch for batch, count in zip(problem.batches, counts, strict=True) if count == 1]
        self._pieces = pieces
        self._sightings = _fixed_point_sightings(problem)
        sighting_count = sum(int(rows.sum()) for rows in self._sightings.values())
        self._row_count = total(
            sum(batch.count * batch.form.residual.size for batch in unary) + 2 * sighting_count
        )
        self._row_count *= total(sum(count > 1 for count in counts)) > 0
        # Images give no scale, so a descent can shrink a turned scene to nothing. Vague fixes
        # would not show that in their residuals.
        self._may_collapse = (
            self._row_count > 0
            and total(sum(batch.count for batch in unary)) > 1
            and total(has_many_points(problem)) > 0
        )
        self._values = np.empty(len(problem.values) if self._row_count else 0)
        self._launch = Launch()
        self._unary = unary
        self._residuals = []
        for batch in unary if self._row_count else ():
            residuals = np.empty((batch.count, batch.form.residual.size))
            ports = [*batch.ports(self._values), Port(residuals)]
            self._launch.add(batch.kernel("whitened"), ports, batch.count)
            self._residuals.append(residuals.ravel())

    @property
    def is_possible(self) -> bool:
        return self._row_count > 0

    def _control_batches(self) -> list[Batch]:
        found = self._sightings.items()
        return [batch.take(np.flatnonzero(rows)) for batch, rows in found if rows.any()]

    def _is_close(self, values: Floats) -> bool:
        self._values[:] = values
        self._launch.run()
        control = [batch.evaluate(values, "whitened").ravel() for batch in self._control_batches()]
        squares = sum(dot(own, own) for own in (*self._residuals, *control))
        most = max(_CLOSE_MEAN_SQUARE * self._row_count, _CLOSE_SUM_OF_SQUARES)
        return self._pieces.processes.total(squares) <= most

    def may_move(self, values: Floats) -> Mask:
        """The pieces that it would try to move if each were alone."""
        pieces = self._pieces
        squares = np.zeros(pieces.count + 1)
        rows = np.zeros(pieces.count + 1)
        for batch in [*self._unary, *self._control_batches()] if self.is_possible else ():
            owners = pieces.of_variables[batch.members()].max(axis=0)
            np.add.at(squares, owners, (batch.evaluate(values, "whitened") ** 2).sum(axis=1))
            np.add.at(rows, owners, batch.form.residual.size)
        is_close = squares <= np.maximum(_CLOSE_MEAN_SQUARE * rows, _CLOSE_SUM_OF_SQUARES)
        return np.asarray(~is_close | (self._may_collapse & (rows > 0)))[:-1]

    def _costs(self, values: Floats) -> Floats:
        evaluator = Evaluator(self._pieces.problem, values, 1)
        evaluator.cost()
        return np.nan_to_num(self._pieces.sum_factors(evaluator.costs), nan=np.inf, posinf=np.inf)

    def _gauge(self, values: Floats) -> Gauge:
        """Without the projections of fixed points, which may be behind their cameras for now."""
        problem = self._pieces.problem
        batches = (
            batch.take(np.flatnonzero(~self._sightings[batch]))
            if batch in self._sightings
            else batch
            for batch in problem.batches
        )
        problem = replace(problem, batches=[batch for batch in batches if batch.count])
        return Gauge(problem, values, self._pieces.processes)

    def _anchors(self, gauge: Gauge) -> list[Anchors]:
        """The absolute factors of the pieces that can move: those with no component held."""
        pieces = self._pieces
        is_held = np.zeros(len(pieces.problem.flags))
        for family in pieces.problem.families.values():
            if family.held is not None and gauge.role(family) is not Role.INVARIANT:
                held = gauge.layouts[family].moving_components(family.held)
                is_held[family.variables] = held.any(axis=1)
        may_move = np.append(pieces.sum_variables(is_held) == 0, False)
        found = []
        for batch in (*gauge.absolute, *self._control_batches()):
            owners = pieces.of_variables[batch.members()].max(axis=0)
            if len(rows := np.flatnonzero(may_move[owners])):
                found.append(Anchors(batch.take(rows), owners[rows]))
        return found

    def _merged(self, values: Floats, others: Floats, chosen: Mask) -> Floats:
        """`values`, with `others` in the chosen pieces."""
        merged = values.copy()
        is_chosen = np.append(chosen, False)[self._pieces.of_variables]
        for family in self._pieces.problem.families.values():
            rows = is_chosen[family.variables]
            family.rows_in(merged)[rows] = family.rows_in(others)[rows]
        return merged

    def __call__(self, values: Floats) -> Floats | None:
        if not self.is_possible or (not self._may_collapse and self._is_close(values)):
            return None
        pieces = self._pieces
        gauge = self._gauge(values)
        is_planar = gauge.is_planar  # all processes must ask for it together
        anchors = self._anchors(gauge)
        pairs, is_complete = find_correspondences(gauge, anchors, values, pieces.processes)
        best = values
        costs = None
        if pairs is not None:
            fit = SimilarityFit(pairs)
            rows = np.full(pieces.count + 1, NONE)
            rows[fit.pieces] = np.arange(len(fit.pieces))
            for motion in fit.candidates(is_planar):
                costs = self._costs(values) if costs is None else costs
                moved = gauge.moved(values, motion, rows[pieces.of_variables])
                moved_costs = self._costs(moved)
                # While control points are behind their cameras, the better fit is the better start.
                if (wins := (moved_costs < costs) | np.isinf(costs)).any():
                    best = self._merged(best, moved, wins)
                    costs = np.minimum(costs, moved_costs)
        if not (is_complete or self._is_close(best)) and gauge.symmetries.any():
            motion, wins = best_similarities(gauge, pieces, anchors, best)
            if wins.any():
                moved = gauge.moved(best, motion, pieces.of_variables)
                costs = self._costs(best) if costs is None else costs
                moved_costs = self._costs(moved)
                if (wins := wins & (moved_costs < costs)).any():
                    best = self._merged(best, moved, wins)
                    costs = np.where(wins, moved_costs, costs)
        is_finite = costs is not None and np.isfinite(costs).all()
        return best if best is not values and is_finite else None
