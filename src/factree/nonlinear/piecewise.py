"""Levenberg-Marquardt on many small independent pieces at once.

They share each evaluation and factorisation, but each has its own damping, and accepts its own
steps. Under one damping, a hard piece would hold all the others back.
"""

import numpy as np

from factree.nonlinear.components import Pieces
from factree.nonlinear.minimizer import CLOSE_PREDICTION
from factree.nonlinear.sparse_solver import SparseSolver
from factree.nonlinear.state import is_steady
from factree.nonlinear.strategies import LEAST_DAMPING, LEAST_RATIO, damping_ratio
from factree.runtime.arrays import NONE, Floats, Mask

_UNRESOLVED = 1e-13  # of a cost, which cannot show whether so small a step helps


class PiecewiseDescent:
    """It only brings the pieces to where their steps are negligible, and gives no verdict."""

    def __init__(self, pieces: Pieces, tolerances: Floats) -> None:
        self._pieces = pieces
        self._tolerances = tolerances
        self._damping = np.zeros(pieces.count)
        self._shortening = np.full(pieces.count, 2.0)
        self.costs = np.zeros(pieces.count)
        self.is_moving: Mask = np.ones(pieces.count, np.bool_)

    def go_on_with(self, solver: SparseSolver) -> None:
        """Its problem must have all the pieces that still move."""
        of_variables = self._pieces.of_variables
        problem = solver.problem
        self._solver = solver
        self._of_unknowns = of_variables[solver.owners()]
        self._of_factors = np.concatenate(
            [of_variables[batch.members()].max(axis=0) for batch in problem.batches]
        )
        numbers = []
        unknowns = []
        for family in problem.families.values():
            if family.space.manifold is None:
                own, rows = solver.state.unknowns_of(family)
                places = np.arange(family.numbers.start, family.numbers.stop)
                numbers.append(places.reshape(-1, family.space.size)[rows].ravel())
                unknowns.append(own.ravel())
        self._vector_numbers = np.concatenate([np.empty(0, np.intp), *numbers])
        self._vector_unknowns = np.concatenate([np.empty(0, np.intp), *unknowns])
        sizes = [np.full(f.count, f.space.size) for f in problem.families.values()]
        of_numbers = of_variables.repeat(np.concatenate(sizes))
        self._numbers = np.flatnonzero(np.append(self.is_moving, False)[of_numbers])
        self._of_numbers = of_numbers[self._numbers]
        self.costs = np.where(self.is_moving, self._linearize(), self.costs)

    def _linearize(self) -> Floats:
        self._solver.linearize()
        costs = self._solver.state.evaluator.costs
        return np.bincount(self._of_factors - NONE, costs, len(self.costs) + 1)[1:].astype(float)

    def _sum(self, numbers: Floats | Mask) -> Floats:
        return np.bincount(self._of_unknowns, numbers, len(self.costs)).astype(float)

    def _risks_evaporation(self, step: Floats, diagonal: Floats) -> Mask:
        """`State.risks_evaporation`, by piece."""
        unknowns = self._vector_unknowns
        is_long = np.zeros(len(step), np.bool_)
        is_long[unknowns] = abs(step[unknowns]) > abs(self._solver.values[self._vector_numbers])
        is_unsteady = np.zeros(len(step), np.bool_)
        if is_long.any():
            is_unsteady[unknowns] = ~is_steady(diagonal, self._solver.diagonal())[unknowns]
        return (self._sum(is_long) > 0) & (self._sum(is_unsteady) > 0)

    def iterate(self) -> tuple[float, bool]:
        """Returns the decrease that was predicted, and whether any piece took its step."""
        solver = self._solver
        state = solver.state
        diagonal = solver.diagonal()
        scale = solver.scale()
        gradient = solver.gradient()
        damping = np.where(self.is_moving, self._damping, np.inf)
        step = solver.solve_shifted(damping[self._of_unknowns] * scale)
        squares = self._sum(scale * step * step)
        decreases = (self._damping * squares - self._sum(gradient * step)) / 2
        state.retract(step)
        costs = self._linearize()
        ratios = (self.costs - costs) / decreases
        is_doubtful = self._risks_evaporation(step, diagonal) & (abs(ratios - 1) > CLOSE_PREDICTION)
        noise = _UNRESOLVED * self.costs
        is_trusted = (self._damping == 0) & (decreases <= noise) & (costs <= self.costs + noise)
        accepted = self.is_moving & (is_trusted | ((costs < self.costs) & ~is_doubtful))
        undone = self._numbers[~accepted[self._of_numbers]]
        state.trial[undone] = state.accepted[undone]
        state.accept()
        self.is_moving &= decreases > self._tolerances * self.costs
        self.costs = np.where(accepted, costs, self.costs)
        if (self.is_moving & ~accepted).any():
            solver.linearize()

        curvatures = np.fmax(2 * decreases / squares - self._damping, LEAST_DAMPING)
        raised = self._damping + (self._shortening - 1) * np.maximum(curvatures, self._damping)
        lowered = self._damping * np.maximum(damping_ratio(ratios), LEAST_RATIO)
        self._damping = np.where(self.is_moving, np.where(accepted, lowered, raised), 0.0)
        self._shortening = np.where(accepted, 2.0, 2 * self._shortening)
        return float(np.nansum(decreases)), bool(accepted.any())
