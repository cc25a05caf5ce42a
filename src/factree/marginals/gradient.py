"""The gradient of a loss on a solution, by the implicit function theorem.

The cost's gradient g(x, p) is zero at the solution x for any parameters p. With the adjoint
a = -H^-1 dL/dx, the loss's derivative is therefore dL/dp = a' dg/dp, a sum over the factors.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from factree.core.charts import world_to_body
from factree.core.grid import GridSpace
from factree.core.group import Handle, require_handle
from factree.core.mixture import is_mixture
from factree.core.noise import root_matrices
from factree.core.problem import Batch, Problem
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import (
    InvalidValueError,
    NumericalError,
    ShapeError,
    UnderconstrainedError,
    VariableTypeError,
)
from factree.geometry import checks
from factree.geometry.rotation import SO3
from factree.geometry.spaces import SCALAR, Mat, Space
from factree.geometry.spatial import SE3, Sim3
from factree.marginals.active_set import with_multipliers
from factree.marginals.adjoint import ByFamily, solve_adjoint
from factree.marginals.rank import column_blocks
from factree.marginals.second_derivatives import mixed_derivatives, sample_derivatives
from factree.nonlinear.components import Pieces
from factree.nonlinear.sparse_solver import analyze_problem
from factree.runtime.arrays import NONE, Floats, Mask

if TYPE_CHECKING:
    from factree.batch.solution import Solution

_ROTATION_AXES: dict[Any, slice] = {SO3: slice(0, 3), SE3: slice(3, 6), Sim3: slice(3, 6)}


def tangent_shape(space: Space) -> tuple[int, ...]:
    if isinstance(space, Mat):
        return space.shape
    return () if space == SCALAR else (space.dim,)


def require_differentiable(problem: Problem) -> None:
    for batch in problem.batches:
        residual = batch.form.residual
        if is_mixture(batch) or residual.kind.untraced or not residual.has_function:
            kind = "a mixture" if is_mixture(batch) else "not traced"
            raise VariableTypeError(
                f"A gradient needs second derivatives of every factor, and {batch.describe(0)} is "
                f"{kind}. Write it as a plain, traced @ft.factor."
            )
    for family in problem.families.values():
        axes = _ROTATION_AXES.get(family.space.manifold)
        if axes and family.held is not None:
            is_free = problem.flags[family.variables] & FIXED == 0
            if (is_open := is_free & (family.held[:, axes].sum(axis=1) == 1)).any():
                raise InvalidValueError(
                    f"The gradient does not exist: {family.keys(is_open)} is fixed about just one "
                    "axis, so where it ends depends on the solver's path. Use a prior instead."
                )


def data_slot(handle: Handle, name: str) -> int:
    residual = require_handle(handle).group.key.form.residual
    signature = residual.signature
    names = [n for slot, n in enumerate(signature.names) if not signature.is_variable[slot]]
    if name not in names:
        raise InvalidValueError(
            f"{handle.name} has no data {name!r}; it has {', '.join(names) or 'none'}."
        )
    return signature.names.index(name)


def require_noise(handle: Handle) -> None:
    if require_handle(handle).group.key.form.constraint:
        raise InvalidValueError(f"These {handle.name} constraints have no noise.")


def active_problem(solution: "Solution") -> Problem:
    """The one whose cost is stationary at the solution: with active constraints and bounds."""
    if not (constraints := solution.constraints):
        return solution.problem
    active = constraints.on_active_set(solution.problem, solution.values)
    return with_multipliers(active, constraints.multipliers)


def _solver_slopes(problem: Problem, values: Floats, given: Mapping[Keys, ArrayLike]) -> ByFamily:
    if not isinstance(given, Mapping):
        raise VariableTypeError(
            f"gradient takes a dict from variables to slopes, not {type(given).__name__}."
        )
    slopes = {name: np.zeros((f.count, f.space.dim)) for name, f in problem.families.items()}
    for keys, numbers in given.items():
        family, rows = problem.locate(keys, "solution")
        what = f"The slope of {keys}"
        own = checks.as_array(numbers, what)
        if own.shape != (shape := keys.ids.shape + tangent_shape(family.space)):
            raise ShapeError(f"{what} must have shape {shape}, not {own.shape}.")
        checks.require(np.isfinite(own), what, "is NaN or infinite")
        own = own.reshape(-1, family.space.dim)
        if family.in_world_axes:
            changes = world_to_body(family.space, family.rows_in(values)[rows])
            own = np.einsum("nij,ni->nj", changes, own)
        for total, column in zip(slopes[keys.family.name].T, own.T, strict=True):
            np.add.at(total, rows, column)  # many times as fast as on whole rows
    return slopes


def _pieces_of_loss(solution: "Solution", problem: Problem, slopes: ByFamily) -> Pieces:
    """The loss has no slope in the others, so they need not have a gradient, or have converged."""
    pieces = Pieces(problem)
    is_chosen = np.zeros(pieces.count, np.bool_)
    for name, family in problem.families.items():
        is_free = problem.flags[family.variables] & FIXED == 0
        rows = np.flatnonzero(slopes[name].any(axis=1) & is_free)
        own = pieces.of_variables[family.variables][rows]
        if (is_unused := own == NONE).any():
            raise UnderconstrainedError(
                f"The gradient does not exist: {family.keys(rows[is_unused])} is in no factor."
            )
        if not (solution.converged or solution.is_converged(keys := family.keys(rows)).all()):
            raise NumericalError(
                f"A gradient needs a converged solution at {keys[~solution.is_converged(keys)]}, "
                f"but {solution.reason}."
            )
        is_chosen[own] = True
    return pieces if is_chosen.all() else Pieces(pieces.subproblem(is_chosen))


class Gradient:
    """The derivatives of a loss on a solution. `Solution.gradient` makes it.

    Each factor has its own row, so sum the rows of factors that share a number.
    """

    def __init__(
        self, solution: "Solution", slopes: Mapping[Keys, ArrayLike], is_unique: bool
    ) -> None:
        self._solution = solution
        self._is_pinned = solution.problem.pinned()  # before active bounds hold more
        self._held = {name: family.held for name, family in solution.problem.families.items()}
        problem = active_problem(solution)
        self._slopes = _solver_slopes(problem, solution.values, slopes)
        pieces = _pieces_of_loss(solution, problem, self._slopes)
        self._problem = pieces.problem
        require_differentiable(self._problem)
        analysis = analyze_problem(self._problem, solution.threads, solution.analysis)
        self._adjoint = solve_adjoint(pieces, analysis, solution.values, self._slopes, is_unique)

    def __repr__(self) -> str:
        return "<Gradient of a loss on a solution>"

    def _steps(self, batch: Batch) -> Floats:
        steps = self._adjoint.steps
        return np.hstack([steps[f.table.family.name].take(rows, 0) for f, rows in batch.variables])

    def _parts(self, handle: Handle) -> Iterator[tuple[Mask | slice, Batch]]:
        """Those of a handle's factors that the loss depends on, and where they are in it."""
        rows = handle.rows.ravel()
        batches = [batch for batch in self._problem.batches if batch.group is handle.group]
        if len(batches) == 1 and np.array_equal(batches[0].rows_in_group, rows):
            yield slice(None), batches[0]
            return
        self._solution.is_rejected(handle)  # raises unless they were all in the graph
        for batch in batches:
            if (is_here := np.isin(rows, own := batch.rows_in_group)).any():
                yield is_here, batch.take(own.searchsorted(rows[is_here]))

    def _mixed(self, batch: Batch, port: int | None, width: int) -> Floats:
        values = self._adjoint.values
        threads = self._solution.threads
        return mixed_derivatives(batch, values, self._steps(batch), port, width, threads)

    def _by_grid(self, handle: Handle, slot: int, shape: tuple[int, ...]) -> Floats:
        total = np.zeros(math.prod(shape))
        for _, batch in self._parts(handle):
            # A layer puts another grid in the place of the handle's.
            samples = cast(GridSpace, batch.form.residual.spaces[slot]).grid.values
            addresses, slopes = sample_derivatives(batch, self._adjoint.values, self._steps(batch))
            places = (addresses - samples.ctypes.data) // samples.itemsize
            is_here = (places >= 0) & (places < samples.size)  # and not in another grid
            np.add.at(total, places[is_here], slopes[is_here])
        return total.reshape(shape)

    def _by_port(self, handle: Handle, port: int, width: int) -> Floats:
        """A row for each factor, flattened."""
        rows = np.zeros((handle.rows.size, width))
        for places, batch in self._parts(handle):
            rows[places] = self._mixed(batch, port, width)
        return rows

    def data(self, handle: Handle, name: str) -> Floats:
        """By the factors' argument of this name; for a pose or other manifold, by its tangent.

        For a grid it is by the values, in their shape, and summed over the factors.
        """
        slot = data_slot(handle, name)
        space = handle.group.key.form.residual.spaces[slot]
        if isinstance(space, GridSpace):
            return self._by_grid(handle, slot, space.grid.values.shape)
        rows = self._by_port(handle, slot, space.dim)
        return rows.reshape(handle.rows.shape + tangent_shape(space))[()]

    def sqrt_information(self, handle: Handle) -> Floats:
        """By 1 / sigma of each component, or for full noise by the upper triangular root."""
        require_noise(handle)
        form = handle.group.key.form
        size = form.residual.size
        port = len(form.residual.spaces)
        if form.diagonal_noise:
            return self._by_port(handle, port, size).reshape(*handle.rows.shape, size)
        rows = self._by_port(handle, port, size * (size + 1) // 2)
        return root_matrices(rows, size, is_diagonal=False).reshape(*handle.rows.shape, size, size)

    def loss_scale(self, handle: Handle) -> Floats:
        """By the scale of each factor's robust loss."""
        form = require_handle(handle).group.key.form
        if form.loss is None:
            raise InvalidValueError(f"These {handle.name} factors have no robust loss.")
        rows = self._by_port(handle, len(form.residual.spaces) + 1, 1)
        return rows.reshape(handle.rows.shape)[()]

    @cached_property
    def _by_variables(self) -> ByFamily:
        totals = {name: slopes.copy() for name, slopes in self._slopes.items()}
        for whole in self._problem.batches:
            batch = whole.take(
                np.flatnonzero(self._is_pinned[np.array(whole.members())].any(axis=0))
            )
            if batch.count:
                products = self._mixed(batch, None, sum(batch.form.residual.dims))
                for family, rows, columns in column_blocks(batch, products):
                    np.add.at(totals[family.table.family.name], rows, columns)
        return totals

    def fixed(self, keys: Keys) -> Floats:
        """By the tangent of variables that are fixed, in whole or in part."""
        family, rows = self._problem.locate(keys, "solution")
        if (is_free := ~self._is_pinned[family.variables][rows]).any():
            raise InvalidValueError(
                f"{family.keys(rows[is_free])} is not fixed, so its value is only a guess."
            )
        slopes = self._by_variables[keys.family.name][rows]
        if (held := self._held[keys.family.name]) is not None:
            is_fixed = self._problem.flags[family.variables][rows, np.newaxis] & FIXED != 0
            slopes *= is_fixed | held[rows]
        if family.in_world_axes:
            changes = world_to_body(family.space, family.rows_in(self._adjoint.values)[rows])
            slopes = np.linalg.solve(changes.swapaxes(-1, -2), slopes[..., np.newaxis]).astype(
                np.float64
            )
        return slopes.reshape(keys.ids.shape + tangent_shape(family.space))[()]
