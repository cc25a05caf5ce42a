"""A batch solve takes mixtures and switchable factors as they are. `robust` alternates."""

from collections.abc import Callable

from factree.batch.options import Options
from factree.batch.solution import Solution
from factree.core.problem import Problem


def solve_in_rounds(
    problem: Problem, options: Options, solve: Callable[[Problem, Options], Solution]
) -> Solution:
    return solve(problem, options)
