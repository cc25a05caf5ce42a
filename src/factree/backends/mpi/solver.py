"""A batch solve by all the ranks of a communicator, each with its own part of the graph."""

import logging
import math
import time
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

import numpy as np

import factree
from factree.backends.mpi.machines import threads_for
from factree.backends.mpi.part import Part
from factree.backends.mpi.pieces import SharedPieces
from factree.backends.mpi.ranks import Ranks
from factree.backends.mpi.system import SharedSolver
from factree.batch.options import Options
from factree.batch.search import Search, Setup
from factree.batch.solution import Solution
from factree.batch.solver import run
from factree.core.graph import Graph
from factree.core.hypotheses import has_hypotheses
from factree.core.problem import Problem
from factree.core.table import HAS_VALUE
from factree.errors import FormatError, Interrupted, InvalidValueError, RankError
from factree.initialize.guesses import complete
from factree.nonlinear.chi_square import exceeds_noise
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.linear_solver import LinearSolver
from factree.nonlinear.minimizer import Descent, Iteration, Outcome
from factree.nonlinear.timing import Stopwatch
from factree.runtime import host
from factree.runtime.arrays import Floats

LINEAR_SOLVERS = ("auto", "dense-schur", "sparse-schur", "iterative-schur")


class Progress(NamedTuple):
    """What a solve needs to go on."""

    values: Floats
    history: list[Iteration]
    damping: float


class Checkpoint(Protocol):
    seconds: float
    """The least time between two saves."""

    def load(self, part: Part, guess: Floats) -> Progress | None: ...

    def save(self, part: Part, progress: Progress) -> None: ...


def _check(ranks: Ranks, options: Options, has_checkpoint: bool) -> None:
    options.check()
    if options.linear_solver not in LINEAR_SOLVERS:
        raise InvalidValueError(
            f"On MPI, linear_solver must be one of {', '.join(LINEAR_SOLVERS)}, "
            f"not {options.linear_solver!r}."
        )
    if not (isinstance(options.ordering, str) and options.ordering == "auto"):
        raise InvalidValueError("A solve on MPI finds its own order, so it takes no ordering.")
    names = "method", "linear_solver", "max_iterations", "tolerance"
    facts = {name: getattr(options, name) for name in names} | {
        "whether there is a checkpoint": has_checkpoint,
        "the version of factree": factree.__version__,
        "the processor's vector width": host.LANES,  # which lays out the blocks that are summed
    }
    first, *others = ranks.gather(facts)
    for rank, own in enumerate(others, 1):
        if name := next((name for name in first if own[name] != first[name]), None):
            raise RankError(
                f"The ranks must agree on {name}, which is {first[name]!r} on rank 0 and "
                f"{own[name]!r} on rank {rank}."
            )


class _SharedSearch(Search):
    """One descent, which goes on from a checkpoint if there is one and keeps it up to date."""

    def __init__(
        self, part: Part, setup: Setup, options: Options, checkpoint: Checkpoint | None
    ) -> None:
        self._part = part
        self._checkpoint = checkpoint
        self._callback = options.callback
        self._earlier = checkpoint and checkpoint.load(part, setup.guess)
        values = self._earlier.values if self._earlier else setup.guess
        self.shared = SharedSolver(
            part, options.linear_solver, values, options.threads, setup.clock
        )
        pieces = SharedPieces(part, self.shared.state.processes)
        if self._earlier:
            options = options._replace(initialize=False)
        super().__init__(self.shared, pieces, options)
        self.start = "checkpoint" if self._earlier else "guess"
        self._is_on_subproblem = False  # then the history is ahead of the values
        self._descent: Descent | None = None
        self._saved_count = 0
        self._due = -math.inf

    def values(self) -> Floats:
        return self._whole_values(self.shared)

    @staticmethod
    def _whole_values(solver: SharedSolver) -> Floats:
        values = solver.values.copy()
        solver.part.share_values(values)
        return values

    def solver_for(self, problem: Problem, values: Floats) -> LinearSolver:
        self._is_on_subproblem = True
        options = self.options
        flags = problem.flags | (self._part.users > 0) * np.uint8(HAS_VALUE)
        part = Part(self._part.ranks, replace(problem, values=values, flags=flags))
        return SharedSolver(
            part, options.linear_solver, values, options.threads, self.shared.state.clock
        )

    def take_over(self, solver: LinearSolver) -> Floats:
        self._is_on_subproblem = False
        return self._whole_values(cast(SharedSolver, solver))

    def descend(self, descent: Descent, limit: int) -> Outcome:
        if self._earlier:
            history = self._earlier.history
            if not math.isclose(
                self.shared.state.cost(), history[-1].cost, rel_tol=1e-6, abs_tol=1e-9
            ):
                raise FormatError(
                    f"{self._checkpoint}: its values no longer have the cost that they had, so a "
                    "factor's function has changed, or the file has. Remove it, or name another "
                    "checkpoint."
                )
            descent.history += history
            descent.first_damping = self._earlier.damping
        self._descent = descent
        self._saved_count = len(descent.history)
        return super().descend(descent, limit)

    def after_iteration(self, iteration: Iteration) -> bool:
        """Whether any rank's callback stops the solve."""
        ranks = self._part.ranks
        if self._checkpoint and ranks.total(ranks.rank == 0 and time.monotonic() >= self._due):
            self.save()
        with ranks.together():  # so that all leave the descent in the same way
            stops = self._callback is not None and bool(self._callback(iteration))
        return ranks.total(stops) > 0

    def save(self) -> None:
        descent = self._descent
        if self._checkpoint is None or descent is None or self._is_on_subproblem:
            return
        if len(descent.history) > self._saved_count:
            progress = Progress(self.shared.values, descent.history, descent.damping)
            self._checkpoint.save(self._part, progress)
            self._saved_count = len(descent.history)
            self._due = time.monotonic() + self._checkpoint.seconds


def _warn_of_split_points(part: Part) -> None:
    counted = part.users[part.is_owner]
    whole, split = part.ranks.add_up(np.array([(counted == 1).sum(), (counted > 1).sum()], float))
    if split > max(whole, 100) and part.ranks.rank == 0:
        logging.getLogger("factree").warning(
            "%d of the %d variables have factors on several ranks, and every rank solves for them. "
            "It is much faster to give all the observations of a point to one rank.",
            split,
            split + whole,
        )


def _as_part(part: Part, solution: Solution) -> Solution:
    """With the variables that moved on other ranks, and the initial cost of all."""
    initial_cost = part.ranks.total(solution.initial_cost)
    values = solution.values
    part.share_values(values)
    flags = solution.problem.flags | (part.users > 0) * np.uint8(HAS_VALUE)
    problem = replace(solution.problem, values=solution.guess, flags=flags)
    return replace(solution, problem=problem).as_part(part.ranks.size, initial_cost)


def _explain_misfit(part: Part, solution: Solution, redundancy: float) -> str:
    """By the factors of the rank where they are furthest above their noise."""
    ranks = part.ranks
    problem = part.problem
    freedom = redundancy * problem.residual_count
    excesses = ranks.gather(2 * Evaluator(problem, solution.values, 1).cost() - freedom)
    worst = excesses.index(max(excesses))
    explanation = solution.explain_misfit(problem, freedom) if worst == ranks.rank else ""
    return f"on rank {worst}, " * (ranks.size > 1) + ranks.from_rank(worst, explanation)


def solve_on_ranks(
    ranks: Ranks, graph: Graph, options: Options, threads: int | None, checkpoint: Checkpoint | None
) -> Solution:
    options = options._replace(threads=threads_for(ranks, threads))
    _check(ranks, options, checkpoint is not None)
    clock = Stopwatch("initialize")
    part = Part(ranks, Problem.of(graph))
    _warn_of_split_points(part)
    guess = complete(part.problem, [] if options.initialize else None)
    clock.start("analyze")
    setup = Setup(part.problem, [], guess, clock)
    search = _SharedSearch(part, setup, options, checkpoint)
    options = options._replace(callback=search.after_iteration)
    try:
        solution = run(search, setup, options)
    except Interrupted as interrupted:
        if not ranks.have_failed:
            raise KeyboardInterrupt from None  # here alone, by a signal handler of the user's
        ranks.have_failed = False
        solution = interrupted.solution
        search.save()
        solution = _as_part(part, replace(solution, cost=ranks.total(solution.cost)))
        raise Interrupted(solution) from None
    search.save()
    totals = search.pieces.totals
    freedom = int(totals.residuals - totals.unknowns)
    solution = _as_part(part, solution)
    if ranks.total(has_hypotheses(part.problem)) or not exceeds_noise(
        part.problem, solution.cost, freedom
    ):
        return solution
    return solution.with_misfit(_explain_misfit(part, solution, freedom / totals.residuals))
