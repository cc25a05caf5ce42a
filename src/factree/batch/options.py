"""What a caller may choose about a batch solve, and the defaults that depend on the problem."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from factree.batch.solver_choice import LINEAR_SOLVERS
from factree.core.ordering import OrderingLike
from factree.errors import InvalidValueError
from factree.nonlinear.components import Counts
from factree.nonlinear.convergence import SUFFICIENT_TOLERANCE, Criterion
from factree.nonlinear.minimizer import Iteration
from factree.nonlinear.sparse_solver import Analysis
from factree.nonlinear.strategies import METHODS


class Options(NamedTuple):
    """As `ft.solve` describes them."""

    method: str = "levenberg-marquardt"
    linear_solver: str = "auto"
    ordering: OrderingLike = "auto"
    initialize: bool = True
    max_iterations: int | None = None
    tolerance: float | None = None
    callback: Callable[[Iteration], object] | None = None
    threads: int = 1
    earlier: Analysis | None = None
    """That of the graph's last solve, which serves again if only numbers have changed."""
    isolates_failures: bool = False
    """Whether a piece that cannot start ends unconverged, where otherwise the solve raises."""

    def check(self) -> None:
        for option, names in (("method", [*METHODS]), ("linear_solver", ["auto", *LINEAR_SOLVERS])):
            if (name := getattr(self, option)) not in names:
                raise InvalidValueError(
                    f"{option} must be one of {', '.join(names)}, not {name!r}."
                )
        limit = self.max_iterations
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise InvalidValueError(f"max_iterations must be a count, not {limit!r}.")
        tolerance = self.tolerance
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
            raise InvalidValueError(f"tolerance must be at least 0 and below 1, not {tolerance!r}.")
        if self.callback is not None and not callable(self.callback):
            raise InvalidValueError(f"callback must be a function, not {self.callback!r}.")

    def tolerance_for(self, unknown_count: float) -> float:
        """For a connected piece. A small one is solved further than suffices, down to rounding,
        since its iterations are nearly free."""
        if self.tolerance is not None:
            return self.tolerance
        return max(1e-14, SUFFICIENT_TOLERANCE * min(1.0, unknown_count / 3000) ** 3)

    def criterion_by_piece(self, counts: Counts) -> Criterion:
        distinct, places = np.unique(counts.unknowns, return_inverse=True)
        tolerances = np.array(list(map(self.tolerance_for, distinct.tolist())))[places]
        return Criterion.of(tolerances, counts, self.tolerance)

    def iterations_for(self, unknown_count: float) -> int:
        if self.max_iterations is not None:
            return self.max_iterations
        return 2000 if unknown_count < 1000 else 200
