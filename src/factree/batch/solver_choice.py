"""The linear solvers by name, and the choice among them for "auto"."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from factree.core.ordering import OrderingLike
from factree.core.problem import Problem
from factree.errors import InvalidValueError
from factree.initialize.guesses import Chains
from factree.initialize.starts import guess_is_close
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.point_detection import has_many_points as has_many_points
from factree.nonlinear.sparse_solver import Analysis, SparseSolver, analyze_problem
from factree.nonlinear.timing import Stopwatch
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.nonlinear.schur.system import HostSchurSolver


class Request(NamedTuple):
    """What a linear solver is made from."""

    name: str
    problem: Problem
    values: Floats
    threads: int
    clock: Stopwatch
    ordering: OrderingLike = "auto"
    earlier: Analysis | None = None

    @property
    def has_ordering(self) -> bool:
        return not (isinstance(self.ordering, str) and self.ordering == "auto")


def sparse_solver(request: Request) -> SparseSolver:
    problem = request.problem
    analysis = analyze_problem(problem, request.threads, request.earlier, request.ordering)
    request.clock.start("compile")
    return SparseSolver(problem, analysis, request.values, request.clock, None, request.name)


def schur_solver(request: Request) -> LinearSolver:
    """The named one, or for "auto" the cheapest."""
    if request.has_ordering:
        raise InvalidValueError(f"{request.name} finds its own order, so it takes no ordering.")
    problem = request.problem
    if len(problem.structure.sizes) == 0:
        return sparse_solver(request)
    return schur_system(problem, request.name, request.values, request.threads, request.clock)[1]


LINEAR_SOLVERS: dict[str, Callable[[Request], LinearSolver]] = {
    "cholesky": sparse_solver,
    "qr": sparse_solver,
    "dense-schur": schur_solver,
    "sparse-schur": schur_solver,
    "iterative-schur": schur_solver,
    "conjugate-gradients": schur_solver,
}
WITH_PIVOTS = "cholesky", "qr", "dense-qr"  # the last is that of small pieces


def choose_solver(request: Request, chains: Sequence[Chains]) -> LinearSolver:
    if request.name != "auto":
        return LINEAR_SOLVERS[request.name](request)
    # The starts that cure a poor guess need the factorisation of the whole graph.
    if (
        not request.has_ordering
        and has_many_points(request.problem)
        and guess_is_close(chains, request.values)
    ):
        return schur_solver(request)
    return sparse_solver(request)


def schur_system(
    problem: Problem, linear_solver: str, guess: Floats, threads: int, clock: Stopwatch
) -> "tuple[str, HostSchurSolver]":
    # Imported here, so that a pose graph does not wait for them.
    from factree.nonlinear.schur.cost_model import eliminate_points
    from factree.nonlinear.schur.system import HostSchurSolver

    name, elimination = eliminate_points(problem, linear_solver, threads)
    return name, HostSchurSolver(name, elimination, guess, threads, clock)
