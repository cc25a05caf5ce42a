"""The result of a solve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from factree.batch.guesses import with_values
from factree.batch.sparse_system import Analysis, analyze_problem
from factree.batch.trust_region import Iteration
from factree.errors import HandleError
from factree.linear.front import Floats
from factree.model.graph import read_values
from factree.model.group import Handle
from factree.model.linearization import Evaluator
from factree.model.problem import Problem
from factree.model.residual import Output
from factree.model.table import HAS_VALUE
from factree.model.variables import Keys, require_keys

if TYPE_CHECKING:
    from factree.batch.covariance import Frame, Marginals
    from factree.batch.fit import ChiSquare


@dataclass(frozen=True, eq=False, repr=False)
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
    """Where the descent that gave these values began: "guess", "relaxation" or "growth"."""
    problem: Problem
    threads: int
    analysis: Analysis | None  # for covariances, if the solve made one
    values: Floats
    guess: Floats
    linear_solver: str
    """The one that was asked for, or that "auto" began with."""

    @property
    def iterations(self) -> int:
        return len(self.history)

    @cached_property
    def initial_cost(self) -> float:
        """The cost of the graph's own values, with any missing ones derived."""
        return Evaluator(self.problem, self.guess, self.threads).cost()

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"<Solution of cost {self.cost:.7g}, {state} after {self.iterations} iterations>"

    def __getstate__(self) -> dict[str, Any]:
        """Without what is laid out for this machine."""
        return {name: value for name, value in vars(self).items() if name != "_marginals"} | {
            "analysis": None
        }

    @property
    def factors(self) -> list[Handle]:
        """A handle for the factors of each kind that were solved."""
        return [
            Handle(b.group, np.arange(b.count) if b.group_rows is None else b.group_rows)
            for b in self.problem.batches
        ]

    @cached_property
    def flags(self) -> NDArray[np.uint8]:
        """The problem's flags, now that every variable that took part has a value."""
        return with_values(self.problem, self.values).flags

    def __getitem__(self, keys: Keys) -> Any:
        """The values of some variables: a group element, an array or a float."""
        family, rows = self.problem.locate(keys, "solution")
        return read_values(keys, rows, family.rows_in(self.values), self.flags[family.variables])

    def applied_to(self, problem: Problem) -> Problem:
        """`problem` with this solution's values. All its variables must be in the solution."""
        values, flags = problem.values.copy(), problem.flags.copy()
        for target in problem.families.values():
            family, rows = self.problem.locate(
                Keys(target.table.family, target.table.ids[: target.count]), "solution"
            )
            solved = self.flags[family.variables][rows] & HAS_VALUE
            target.rows_in(values)[solved != 0] = family.rows_in(self.values)[rows[solved != 0]]
            flags[target.variables] |= solved
        return replace(problem, values=values, flags=flags)

    @cached_property
    def _marginals(self) -> "Marginals":
        from factree.batch.covariance import Marginals

        analysis = analyze_problem(self.problem, self.threads, self.analysis)
        return Marginals(self.problem, analysis, self.values, self.linear_solver == "qr")

    def covariance(self, keys: Keys, *, frame: "Frame" = "body") -> Floats:
        """Each variable's marginal covariance, with shape (..., dim, dim).

        It is that of a step along the variable's own axes, or with `frame="world"` the world's.
        """
        return self._marginals.each(keys, frame)

    def joint_covariance(self, *variables: Keys, frame: "Frame" = "body") -> Floats:
        """One matrix, with a block for each of the variables in the order given."""
        return self._marginals.joint(list(map(require_keys, variables)), frame)

    def relative_covariance(self, a: Keys, b: Keys, *, frame: "Frame" = "body") -> Floats:
        """Of `a.inverse() @ b`, or of `b - a`: along its own axes, or with "world" along a's."""
        return self._marginals.relative(require_keys(a), require_keys(b), frame)

    def chi_square(self) -> "ChiSquare":
        """Whether the residuals are as large as the noise models say that they should be."""
        from factree.batch.diagnosis import free_direction_count
        from factree.batch.fit import chi_square

        analysis = analyze_problem(self.problem, self.threads, self.analysis)
        return chi_square(
            self.problem, self.values, free_direction_count(self.problem, self.values, analysis)
        )

    def _evaluate(self, handle: Handle, output: Output) -> Floats:
        if not isinstance(handle, Handle):
            raise HandleError(f"Expected what Graph.add returned, not {type(handle).__name__}.")
        wanted = handle.rows.ravel()
        if len(wanted) == 0:
            return np.empty(
                (*handle.rows.shape, 1 if output == "cost" else handle.group.key.form.residual.size)
            )
        for batch in self.problem.batches:
            if batch.group is handle.group:
                solved = np.arange(batch.count) if batch.group_rows is None else batch.group_rows
                rows = solved.searchsorted(wanted)
                if np.array_equal(solved.take(rows, mode="clip"), wanted):
                    return (
                        batch.take(rows)
                        .evaluate(self.values, output)
                        .reshape(*handle.rows.shape, -1)
                    )
        raise HandleError(f"These {handle.name} factors were not all in the graph that was solved.")

    def residuals(self, handle: Handle, *, whitened: bool = False) -> Floats:
        """A row for each factor: what its function returns, or that in standard deviations."""
        return self._evaluate(handle, "whitened" if whitened else "residual")

    def costs(self, handle: Handle) -> Floats:
        """Each factor's part of `cost`."""
        return self._evaluate(handle, "cost")[..., 0]
