"""Decides whether a solve eliminates its points first. That takes microseconds for a pose graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from factree.batch.guesses import Chains
from factree.batch.starts import guess_is_close
from factree.batch.timing import Stopwatch
from factree.elimination.graph import NONE
from factree.errors import InvalidValueError
from factree.linear.front import Floats
from factree.model.problem import Problem

if TYPE_CHECKING:
    from factree.batch.schur_system import SchurSystem

SCHUR_SOLVERS = ("dense-schur", "sparse-schur", "iterative-schur", "conjugate-gradients")

_LARGEST_POINT = 4


def has_many_points(problem: Problem) -> bool:
    """Whether most variables are of one small size, and few factors join two of those.

    Then a front and a record for each would cost several times what the Schur solvers take.
    """
    if len(problem.families) < 2:
        return False
    numbers = problem.structure.numbers
    counts = {f: np.count_nonzero(numbers[f.variables] != NONE) for f in problem.families.values()}
    commonest = max(counts, key=lambda family: counts[family])
    size, least = commonest.space.dim, counts[commonest] / 8
    points = {family for family in counts if family.space.dim == size and counts[family] > least}
    joins = 0
    for batch in problem.batches:
        own = sum(family in points for family, _ in batch.variables)
        joins += batch.count * (own if batch.form.is_wide else max(own - 1, 0))
    count = sum(counts[family] for family in points)
    return bool(
        size <= _LARGEST_POINT and count >= 2 * (sum(counts.values()) - count) and 4 * joins < count
    )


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
    from factree.batch.reduced_cost import eliminate_points
    from factree.batch.schur_system import SchurSystem

    name, elimination = eliminate_points(problem, linear_solver, threads)
    clock.start("compile")
    return name, SchurSystem(elimination, guess, threads, clock)
