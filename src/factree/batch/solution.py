"""The result of a solve."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.batch.constraints import Constraints, chi_square_on_active_set
from factree.batch.measurements import measurements
from factree.batch.solver_choice import WITH_PIVOTS
from factree.batch.unstarted import without_unstarted_pieces
from factree.batch.verdict import NOT_UNIQUE, converged_variables
from factree.core.graph import Graph, read_values, require_graph
from factree.core.group import Handle, require_handle
from factree.core.hypotheses import decided, has_hypotheses
from factree.core.matching import without
from factree.core.mixture import Mixtures
from factree.core.problem import Batch, Problem
from factree.core.residual import Evaluation
from factree.core.table import HAS_VALUE
from factree.core.variables import Keys, require_keys
from factree.errors import (
    HandleError,
    InvalidValueError,
    VariableTypeError,
    within_memory,
)
from factree.initialize.guesses import with_values
from factree.marginals.misfit import explain_misfit
from factree.markup import notebook_table
from factree.nonlinear.chi_square import (
    FAILED_CHECK,
    ChiSquare,
    chi_square,
    exceeds_noise,
    redundancy,
)
from factree.nonlinear.evaluator import Evaluator
from factree.nonlinear.minimizer import Iteration
from factree.nonlinear.sparse_solver import Analysis, analyze_problem
from factree.runtime.arrays import Floats, Mask

if TYPE_CHECKING:
    from factree.marginals.covariance import Frame, Marginals
    from factree.marginals.gradient import Gradient


class _Located(NamedTuple):
    batch: Batch
    is_here: Mask  # for each of a handle's factors
    rows: NDArray[np.intp]  # in the batch, of those that are here


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Solution:
    """The values that a solve found. Later changes to the graph do not affect it."""

    cost: float
    """Half the sum of the whitened squares, after any losses."""
    converged: bool
    reason: str
    """Why the solve stopped."""
    history: Sequence[Iteration]
    times: Mapping[str, float]
    """Seconds in each phase."""
    start: str
    """Where the last descent began: "guess", "alignment", "relaxation",
    "growth" or "rejection"."""
    problem: Problem
    threads: int
    analysis: Analysis | None = None  # the symbolic factorisation, which covariances can reuse
    values: Floats
    guess: Floats
    linear_solver: str
    """The linear solver that was asked for, or that "auto" began with."""
    rank_count: int = 1
    """If over 1, this is one rank's part of a solve, though its costs are those of the whole."""
    robust: str | None = None
    """The method that looked for false factors, if one did."""
    rejected_batches: tuple[Batch, ...] = ()  # `problem` is without them
    uncorroborated_batches: tuple[Batch, ...] = ()
    constraints: Constraints | None = None  # `problem` is without them
    converged_variables: Mask | None = None  # if the pieces were solved apart

    @property
    def _constraint_batches(self) -> list[Batch]:
        return list(self.constraints.multipliers) if self.constraints else []

    @cached_property
    def _started(self) -> Problem:
        """The pieces that could start, with any active constraints and bounds."""
        problem = self.problem
        if self.constraints:
            problem = self.constraints.on_active_set(problem, self.values)
        if self.converged or self.rank_count > 1:
            return problem
        return without_unstarted_pieces(problem, self.values)

    @cached_property
    def violation(self) -> float:
        """The most by which any constraint's residual is on the wrong side of zero."""
        return self.constraints.violation(self.values) if self.constraints else 0.0

    def multipliers(self, handle: Handle) -> Floats:
        """A row for each constraint: how fast the cost would fall if the zero that its residual is
        compared with were raised. It is zero where an inequality is not active."""
        form = require_handle(handle).group.key.form
        if not form.constraint:
            raise HandleError(f"These {handle.name} factors are measurements, not constraints.")
        found = np.empty((handle.rows.size, form.residual.size))
        for each in self._locate(handle):
            assert self.constraints is not None
            found[each.is_here] = self.constraints.multipliers[each.batch][each.rows]
        return found.reshape(*handle.rows.shape, form.residual.size)

    @cached_property
    def is_converged_by_variable(self) -> Mask:
        if self.converged_variables is not None:
            return self.converged_variables
        if self.constraints:
            return self.constraints.is_converged
        if self.converged:
            return np.ones(len(self.flags), np.bool_)
        self._require_whole("is_converged")
        return converged_variables(decided(self.problem, self.values), self.values, self.threads)

    def is_converged(self, keys: Keys) -> Any:
        """For each variable, whether its connected piece of the graph has converged."""
        family, rows = self.problem.locate(keys, "solution")
        return self.is_converged_by_variable[family.variables][rows].reshape(keys.ids.shape)[()]

    @property
    def iterations(self) -> int:
        return len(self.history)

    @cached_property
    def initial_cost(self) -> float:
        """The cost of the graph's own values, with any missing ones derived."""
        return Evaluator(self.problem, self.guess, self.threads).cost()

    def as_part(self, rank_count: int, initial_cost: float) -> "Solution":
        """A copy marked as one rank's part, with the initial cost of the whole problem."""
        part = replace(self, rank_count=rank_count)
        vars(part)["initial_cost"] = initial_cost
        return part

    def with_verdict(self) -> "Solution":
        """A copy whose `reason` says why the residuals fail the chi-square check, if they do."""
        if self.constraints or not exceeds_noise(self.problem, self.cost):
            return self
        return self.with_misfit(self.explain_misfit(self._started, redundancy(self._started)))

    def with_misfit(self, explanation: str) -> "Solution":
        caveat = "" if self.converged else "they may only need more iterations; "
        return replace(self, reason=f"{self.reason}; {FAILED_CHECK}: {caveat}{explanation}")

    def explain_misfit(self, problem: Problem, freedom: float) -> str:
        """Why some factors' residuals are too large for so many degrees of freedom."""
        for_outliers = "if they are false, robust=True or --robust rejects them"
        if self.robust:
            for_outliers = "they were trusted or kept: is their noise understated?"
        elif self.rank_count > 1:
            for_outliers += ", in one process"
        return explain_misfit(problem, self.values, self.guess, freedom, for_outliers, self.threads)

    def advice_on(self, fit: ChiSquare) -> str:
        """What explains the result of `chi_square`, if it is a failure."""
        if fit.verdict == "too large":
            active, _ = measurements(self.problem, self.values)
            return self.explain_misfit(active, fit.degrees_of_freedom)
        is_small = fit.verdict == "too small"
        return "the noise is overstated, and so are the covariances" if is_small else ""

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        state += f" after {self.iterations} iterations"
        if self.robust:
            state += f", with {sum(map(len, self.rejected)):,} factors rejected"
        if count := sum(map(len, self.uncorroborated)):
            state += f" and {count:,} closures uncorroborated"
        return f"<Solution of cost {self.cost:.7g}, {state}>"

    def _repr_html_(self) -> str:
        rows = {
            "cost": f"{self.initial_cost:.7g} -> {self.cost:.7g}",
            "reason": self.reason,
            "start": self.start,
            "solver": self.linear_solver,
            "time": f"{1e3 * sum(self.times.values()):,.1f} ms",
        }
        return notebook_table(self, rows.items())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the factorisations, whose layout is specific to this machine."""
        state = vars(self) | {"analysis": None}
        state.pop("_marginals", None)
        return state

    @property
    def factors(self) -> list[Handle]:
        """A handle for the factors of each kind that were solved."""
        return [
            Handle(batch.group, batch.rows_in_group)
            for batch in (*self.problem.batches, *self._constraint_batches)
        ]

    @property
    def rejected(self) -> list[Handle]:
        """A handle for the factors of each kind that a robust solve found false, and left out."""
        return [Handle(batch.group, batch.rows_in_group) for batch in self.rejected_batches]

    @property
    def uncorroborated(self) -> list[Handle]:
        """The kept loop closures that decide the map, though nothing else corroborates them."""
        return [Handle(batch.group, batch.rows_in_group) for batch in self.uncorroborated_batches]

    def _locate(self, handle: Handle) -> list[_Located]:
        """A handle's factors, among both the kept batches and the rejected ones."""
        group = require_handle(handle).group
        rows = handle.rows.ravel()
        found = []
        for batch in (*self.problem.batches, *self.rejected_batches, *self._constraint_batches):
            if batch.group is group:
                positions = (solved := batch.rows_in_group).searchsorted(rows)
                if (is_here := solved.take(positions, mode="clip") == rows).any():
                    found.append(_Located(batch, is_here, positions[is_here]))
        if sum(len(each.rows) for each in found) < len(rows):
            raise HandleError(
                f"These {handle.name} factors were not all in the graph that was solved."
            )
        return found

    def is_rejected(self, handle: Handle) -> Any:
        """For each factor, whether a robust solve left it out."""
        mask = np.zeros(require_handle(handle).rows.size, np.bool_)
        for each in self._locate(handle):
            mask[each.is_here] = each.batch in self.rejected_batches
        return mask.reshape(handle.rows.shape)[()]

    @cached_property
    def flags(self) -> NDArray[np.uint8]:
        """The problem's flags, now that every variable that took part has a value."""
        if (self.problem.flags & HAS_VALUE).all():
            return self.problem.flags
        return with_values(self.problem, self.values).flags

    def __getitem__(self, keys: Keys) -> Any:
        """The values of some variables: a group element, an array or a float."""
        family, rows = self.problem.locate(keys, "solution")
        return read_values(keys, rows, family.rows_in(self.values), self.flags[family.variables])

    def applied_to(self, problem: Problem) -> Problem:
        """`problem` with this solution's values. All its variables must be in the solution."""
        values = problem.values.copy()
        flags = problem.flags.copy()
        for target in problem.families.values():
            family, rows = self.problem.locate(
                Keys(target.table.family, target.table.ids[: target.count]), "solution"
            )
            solved = self.flags[family.variables][rows] & HAS_VALUE
            target.rows_in(values)[solved != 0] = family.rows_in(self.values)[rows[solved != 0]]
            flags[target.variables] |= solved
        return replace(problem, values=values, flags=flags)

    def _require_whole(self, what: str) -> None:
        if self.rank_count > 1:
            raise InvalidValueError(
                f"{what} needs the whole graph, and this is the part of one rank of "
                f"{self.rank_count}. Write the result, and read it in one process."
            )

    @cached_property
    def _marginals(self) -> "Marginals":
        from factree.marginals.covariance import Marginals

        self._require_whole("A covariance")
        problem = decided(self._started, self.values)
        analysis = analyze_problem(problem, self.threads, self.analysis)
        use_qr = self.linear_solver == "qr" or bool(self._constraint_batches)
        return Marginals(problem, analysis, self.values, use_qr)

    @within_memory("Finding the covariances")
    def is_determined(self, keys: Keys) -> Any:
        """For each variable, whether the factors determine it, so that it has a covariance."""
        return self._marginals.is_determined(keys)[()]

    @within_memory("Finding the covariances")
    def covariance(self, keys: Keys, *, frame: "Frame" = "body") -> Floats:
        """Each variable's marginal covariance, with shape (..., dim, dim).

        It is that of a step along the variable's own axes, or with `frame="world"` the world's.
        """
        return self._marginals.each(keys, frame)

    @within_memory("This joint covariance")
    def joint_covariance(self, *variables: Keys, frame: "Frame" = "body") -> Floats:
        """One matrix, with a block for each of the variables in the order given."""
        return self._marginals.joint(list(map(require_keys, variables)), frame)

    @within_memory("Finding the covariances")
    def cross_covariance(self, keys: Keys, other: Keys, *, frame: "Frame" = "body") -> Floats:
        """Of each of many variables with one other, with shape (..., dim, the other's dim)."""
        return self._marginals.cross(require_keys(keys), require_keys(other), frame)

    @within_memory("Finding the covariances")
    def relative_covariance(self, a: Keys, b: Keys, *, frame: "Frame" = "body") -> Floats:
        """Of `a.inverse() @ b`, or of `b - a`: along its own axes, or with "world" along a's."""
        return self._marginals.relative(require_keys(a), require_keys(b), frame)

    @within_memory("The chi-square check")
    def chi_square(self) -> ChiSquare:
        """Whether the residuals are as large as the noise models say that they should be."""
        from factree.marginals.rank import RankAnalysis

        self._require_whole("The chi-square check")
        if self.constraints:
            return chi_square_on_active_set(self._started, self.values, self.threads)
        problem, _ = measurements(self._started, self.values)
        analysis = analyze_problem(problem, self.threads, self.analysis)
        free = RankAnalysis(problem, self.values, analysis).free_unknowns()
        return chi_square(problem, self.values, len(free))

    @within_memory("The gradient")
    def gradient(self, slopes: Mapping[Keys, ArrayLike]) -> "Gradient":
        """The derivatives of a loss by the factors' data and noise, and by fixed variables.

        `slopes` has the loss's derivatives along the tangents of the variables that it depends on.
        """
        from factree.marginals.gradient import Gradient

        self._require_whole("A gradient")
        return Gradient(self, slopes, is_known_unique(self))

    def _for_each(
        self, handle: Handle, measure: Callable[[Batch], Any], dtype: type, *shape: int
    ) -> Any:
        """What `measure` gives for each factor, rejected or not: an entry of this shape."""
        found: Any = np.empty((require_handle(handle).rows.size, *shape), dtype)
        for each in self._locate(handle):
            found[each.is_here] = measure(each.batch.take(each.rows))
        return found.reshape((*handle.rows.shape, *shape))[()]

    def _evaluate(self, handle: Handle, output: Evaluation) -> Floats:
        size = 1 if output == "cost" else require_handle(handle).group.key.form.residual.size
        found: Floats = self._for_each(
            handle, lambda batch: batch.evaluate(self.values, output), np.float64, size
        )
        return found

    def winners(self, handle: Handle) -> Any:
        """For each max-mixture, the number of its likeliest component."""
        return self._for_each(handle, lambda batch: Mixtures(batch).winners(self.values), np.intp)

    def residuals(self, handle: Handle, *, whitened: bool = False) -> Floats:
        """A row for each factor: what its function returns, or that in standard deviations."""
        return self._evaluate(handle, "whitened" if whitened else "residual")

    def costs(self, handle: Handle) -> Floats:
        """Each factor's part of `cost`, or for a rejected one what it would add at these values."""
        costs = self._evaluate(handle, "cost")[..., 0]
        return np.zeros_like(costs) if handle.group.key.form.constraint else costs


def is_known_unique(solution: Solution) -> bool:
    """Whether the solve saw, from pivots of this very problem, that no direction is free."""
    is_plain = not (solution.constraints or solution.robust or has_hypotheses(solution.problem))
    has_pivots = solution.analysis is not None or (
        solution.converged_variables is not None and solution.linear_solver in WITH_PIVOTS
    )
    return solution.converged and is_plain and has_pivots and NOT_UNIQUE not in solution.reason


def require_solution(solution: object) -> Solution:
    if not isinstance(solution, Solution):
        raise VariableTypeError(f"Expected an ft.Solution, not {type(solution).__name__}.")
    return solution


def problem_at(graph: Graph, solution: Solution | None) -> Problem:
    """The graph with its own values, or with the solution's and without what that rejected."""
    problem = Problem.of(require_graph(graph))
    if solution is None:
        return problem
    return without(require_solution(solution).applied_to(problem), solution.rejected_batches)
