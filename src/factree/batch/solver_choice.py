"""Decides whether a solve eliminates its points first. That takes microseconds for a pose graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from factree.core.problem import Problem
from factree.errors import InvalidValueError
from factree.initialize.guesses import Chains
from factree.initialize.starts import guess_is_close
from factree.nonlinear.point_detection import has_many_points as has_many_points
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.nonlinear.schur.system import SchurSystem

SCHUR_SOLVERS = ("dense-schur", "sparse-schur", "iterative-schur", "conjugate-gradients")


def uses_schur(
    problem: Problem, linear_solver: str, ordering: object, chains: Sequence[Chains], guess: Floats
) -> bool:
    has_ordering = not (isinstance(ordering, str) and ordering == "auto")
    if linear_solver in SCHUR_SOLVERS:
        if has_ordering:
            raise InvalidValueError(
                f"{linear_solver} finds its own order, so it takes no ordering."
            )
        return len(problem.structure.sizes) > 0
    if linear_solver != "auto" or has_ordering or not has_many_points(problem):
        return False
    return guess_is_close(chains, guess)  # a better start needs the whole graph's factorisation


def schur_system(
    problem: Problem, linear_solver: str, guess: Floats, threads: int, clock: Stopwatch
) -> "tuple[str, SchurSystem]":
    """The system of a named solver, or of the cheapest for "auto", with the solver's name."""
    # Imported here, so that a pose graph does not wait for them.
    from factree.nonlinear.schur.cost_model import eliminate_points
    from factree.nonlinear.schur.system import SchurSystem

    name, elimination = eliminate_points(problem, linear_solver, threads)
    clock.start("compile")
    return name, SchurSystem(elimination, guess, threads, clock)
