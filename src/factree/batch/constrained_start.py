"""Where a solve with constraints or bounds starts."""

from dataclasses import replace

import numpy as np

from factree.batch.constraints import without_constraints
from factree.batch.options import Options
from factree.batch.solver import solve_batch
from factree.batch.unstarted import unable_to_start
from factree.core.between_factors import between_factors_of
from factree.core.bounds import Bounds
from factree.core.problem import Family, Problem
from factree.core.table import FIXED, HAS_VALUE
from factree.errors import InvalidValueError
from factree.initialize.guesses import chains_of, with_values
from factree.initialize.starts import guess_is_close, pose_chains
from factree.nonlinear.components import Pieces
from factree.runtime.arrays import Floats, Mask

_MARGIN = 0.01  # of a bound's size or of 1, but at most of the range, as in IPOPT


def _is_held(problem: Problem, family: Family) -> Mask:
    is_fixed: Mask = problem.flags[family.variables, np.newaxis] & FIXED != 0
    return is_fixed if family.held is None else is_fixed | family.held


def within_bounds(problem: Problem, values: Floats) -> Floats:
    moved = values.copy()
    for family in problem.families.values():
        if family.bounds is not None:
            own = family.rows_in(moved)
            inside = family.bounds.clip(own)
            if (is_outside := inside != own).any():
                has_value = problem.flags[family.variables] & HAS_VALUE != 0
                if (is_stuck := (_is_held(problem, family) & is_outside).any(1) & has_value).any():
                    raise InvalidValueError(
                        f"{family.keys(is_stuck)} is fixed outside its bounds. Free it, or move it."
                    )
                own[:] = inside
    return moved


def _inward_steps(bounds: Bounds, values: Floats) -> Floats:
    margins = _MARGIN * np.minimum(np.maximum(abs(values), 1.0), bounds.upper - bounds.lower)
    return np.select([values == bounds.lower, values == bounds.upper], [margins, -margins])


def off_singular_bounds(pieces: Pieces, guess: Floats) -> Floats:
    """A bound may be the very edge of a function's domain, as zero is for a root or a logarithm.
    A piece that is not finite on its bounds starts a little inside them, if it is finite there."""
    problem = pieces.problem
    inside = guess.copy()
    for family in problem.families.values():
        if family.bounds is not None:
            own = family.rows_in(inside)
            own += _inward_steps(family.bounds, own) * ~_is_held(problem, family)
    if np.array_equal(inside, guess) or not (failed := unable_to_start(pieces, guess)).any():
        return guess
    return pieces.where(failed & ~unable_to_start(pieces, inside), inside, guess)


def relaxed_start(problem: Problem, guess: Floats, options: Options) -> Floats | None:
    """For a pose graph whose guess is poor: the optimum of the measurements that have no bounds."""
    batches = [
        batch
        for batch in without_constraints(problem).batches
        if all(family.bounds is None for family, _ in batch.variables)
    ]
    relaxed = replace(with_values(problem, guess), batches=batches)
    chains = chains_of(relaxed, between_factors_of(relaxed))
    if not pose_chains(chains) or guess_is_close(chains, guess):
        return None
    return solve_batch(relaxed, Options(threads=options.threads)).values
