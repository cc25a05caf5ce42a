"""The constraints and bounds of a solved problem, and what the active ones leave free."""

from dataclasses import dataclass, replace

import numpy as np

from factree.core.problem import Batch, Problem
from factree.nonlinear.chi_square import ChiSquare, chi_square, unknown_count
from factree.nonlinear.sparse_solver import analyze_problem
from factree.runtime.arrays import Floats, Mask


@dataclass(frozen=True, eq=False)
class Constraints:
    multipliers: dict[Batch, Floats]
    """A row for each constraint."""
    weights: dict[Batch, Floats]
    """As the noise of measurements, these would hold the active rows. The others' are zero."""
    is_converged: Mask
    """By variable."""

    def violation(self, values: Floats) -> float:
        worst = [0.0]
        for batch in self.multipliers:
            residuals = batch.evaluate(values, "residual")
            excess = {"==": abs(residuals), "<=": residuals, ">=": -residuals}
            worst.append(np.fmax.reduce(excess[batch.form.constraint or "=="], axis=None))
        return abs(float(np.nanmax(worst)))  # only a piece that could not start has NaN

    def on_active_set(self, measured: Problem, values: Floats) -> Problem:
        """Numbers that are at a bound are held, and active constraints are added as measurements
        that are far more exact than any other."""
        stiff = [
            replace(batch, columns=replace(batch.columns, noise=weights))
            for batch, weights in self.weights.items()
        ]
        families = {}
        for family in measured.families.values():
            held = family.held
            if family.bounds is not None:
                own = family.rows_in(values)
                is_at_bound = (own <= family.bounds.lower) | (own >= family.bounds.upper)
                held = is_at_bound if held is None else held | is_at_bound
            families[family] = replace(family, held=held)
        return replace(measured, batches=measured.batches + stiff).with_families(families)


def without_constraints(problem: Problem) -> Problem:
    return replace(problem, batches=[b for b in problem.batches if not b.form.constraint])


def chi_square_on_active_set(whole: Problem, values: Floats, threads: int) -> ChiSquare:
    """Each independent active constraint gives one degree of freedom back."""
    from factree.marginals.rank import RankAnalysis

    def rank(batches: list[Batch]) -> int:
        if not (part := replace(whole, batches=batches)).structure.sizes.size:
            return 0
        free = RankAnalysis(part, values, analyze_problem(part, threads)).free_unknowns()
        return unknown_count(part) - len(free)

    measured = without_constraints(whole)
    fitted = rank(whole.batches) - rank([b for b in whole.batches if b.form.constraint])
    return chi_square(measured, values, unknown_count(measured) - fitted)
