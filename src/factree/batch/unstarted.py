"""Pieces whose cost or derivatives are not finite at the start, and which so fail alone."""

import numpy as np

from factree.core.problem import Problem
from factree.errors import NumericalError
from factree.factors.advice import failure_advice
from factree.nonlinear.components import Pieces
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import Outcome
from factree.runtime.arrays import Floats, Mask

NOT_FINITE = Outcome(False, "the start is not finite")


def unable_to_start(pieces: Pieces, values: Floats) -> Mask:
    return ~np.isfinite(pieces.sum_factors(Evaluator(pieces.problem, values, 1).linearized_costs()))


def start_error(problem: Problem, values: Floats) -> NumericalError:
    error = Evaluator(problem, values, 1).blame()
    return NumericalError(f"{error}{failure_advice(problem, values)}")


def start_failure(pieces: Pieces, failed: Mask, values: Floats) -> str:
    """For a solution's reason."""
    cause = start_error(pieces.subproblem(failed), values)
    return f"{NOT_FINITE.reason}, for {pieces.name_variables(failed)}: {cause}".rstrip(".")


def without_unstarted_pieces(problem: Problem, values: Floats) -> Problem:
    """Unless no others are left."""
    pieces = Pieces(problem)
    failed = unable_to_start(pieces, values)
    return pieces.subproblem(~failed) if failed.any() and not failed.all() else problem
