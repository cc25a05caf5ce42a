"""The inputs of a layer: where each goes in a problem, and the derivative by it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from factree.core.charts import tangent_slopes
from factree.core.grid import Grid, GridSpace
from factree.core.group import Handle
from factree.core.noise import upper_triangle
from factree.core.problem import Batch, Problem
from factree.core.residual import Residual
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys
from factree.errors import (
    HandleError,
    InvalidValueError,
    VariableTypeError,
)
from factree.geometry import checks
from factree.geometry.manifold import LieGroup
from factree.geometry.spaces import SCALAR, Space, Vec
from factree.marginals.gradient import Gradient, data_slot, require_noise, tangent_shape
from factree.runtime.arrays import Floats

Input: TypeAlias = Keys | Grid | tuple[Handle, str]
"""Fixed variables, a grid, or factors and a name: of data, "sqrt_information" or "loss_scale"."""


def stored_shape(space: Space) -> tuple[int, ...]:
    return (space.size,) if space.manifold else tangent_shape(space)


def _require_input_type(space: Space, what: str) -> None:
    is_group = issubclass(space.manifold or object, LieGroup)
    if isinstance(space, GridSpace):
        raise VariableTypeError(f"{what} is a grid. To learn it, list the ft.Grid as the input.")
    if not (is_group or space.size == space.dim):
        raise VariableTypeError(f"{what} is a {space}, which cannot be the input of a layer.")


def _checked_rows(space: Space, numbers: Floats, what: str) -> Floats:
    """A quaternion may have any length but zero, so that it can be learned freely."""
    rows = numbers.reshape(-1, space.size)
    if space.manifold is None:
        return rows
    value = space.from_rows(rows)
    with np.errstate(all="ignore"):
        rows = space.to_rows(value.normalized() if isinstance(value, LieGroup) else value, what)
    if not np.isfinite(rows).all():
        raise InvalidValueError(f"{what} has a quaternion of length zero.")
    return rows


def _by_stored_numbers(space: Space, numbers: Floats, by_tangent: Floats) -> Floats:
    if space.manifold is None:
        return by_tangent.reshape(numbers.shape)
    slopes = tangent_slopes(space, numbers.reshape(-1, space.size))
    return (by_tangent.reshape(-1, 1, space.dim) @ slopes).reshape(numbers.shape)


class Slot(Protocol):
    """Where one input goes."""

    name: str
    shape: tuple[int, ...]

    def check(self, numbers: Floats) -> None: ...

    def filled(self, problem: Problem, numbers: Floats) -> Problem: ...

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats: ...


class _FixedValues:
    def __init__(self, problem: Problem, keys: Keys) -> None:
        self._keys = keys
        self._family, self._rows = family, rows = problem.locate(keys)
        self.name = f"The input for {keys}"
        self.shape = keys.ids.shape + stored_shape(family.space)
        _require_input_type(family.space, str(keys))
        if not (problem.flags[family.variables][rows] & FIXED).all():
            raise InvalidValueError(f"{keys} must be fixed as a whole to be an input.")

    def check(self, numbers: Floats) -> None:
        checks.require(np.isfinite(numbers), self.name, "is NaN or infinite")

    def filled(self, problem: Problem, numbers: Floats) -> Problem:
        family = self._family
        values = problem.values.copy()
        flags = problem.flags.copy()
        family.rows_in(values)[self._rows] = _checked_rows(family.space, numbers, self.name)
        flags[family.variables][self._rows] |= HAS_VALUE
        return replace(problem, values=values, flags=flags)

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats:
        return _by_stored_numbers(self._family.space, numbers, gradient.fixed(self._keys))


class _FactorColumn:
    def __init__(self, problem: Problem, handle: Handle, field: str) -> None:
        self._handle = handle
        self._field = field
        self.name = f"The input for `{field}` of {handle.name}"
        rows = handle.rows.ravel()
        found = [k for k, batch in enumerate(problem.batches) if batch.group is handle.group]
        if not found or not np.isin(rows, problem.batches[found[0]].rows_in_group).all():
            raise HandleError(f"These {handle.name} factors are not all in the graph.")
        self._index = found[0]
        batch = problem.batches[self._index]
        self._rows = batch.rows_in_group.searchsorted(rows)
        residual = batch.form.residual
        if field == "sqrt_information":
            require_noise(handle)
            self._port = len(residual.spaces)
            own = (residual.size,) * (1 if batch.form.diagonal_noise else 2)
            self._space: Space = Vec(batch.columns.noise.shape[1])
        elif field == "loss_scale":
            if batch.form.loss is None:
                raise InvalidValueError(f"These {handle.name} factors have no robust loss.")
            self._port = len(residual.spaces) + 1
            own = ()
            self._space = SCALAR
        else:
            self._port = data_slot(handle, field)
            self._space = residual.spaces[self._port]
            own = stored_shape(self._space)
            _require_input_type(self._space, f"`{field}` of {handle.name}")
        self._is_triangle = field == "sqrt_information" and not batch.form.diagonal_noise
        self.shape = handle.rows.shape + own

    def check(self, numbers: Floats) -> None:
        checks.require(np.isfinite(numbers), self.name, "is NaN or infinite")
        if self._is_triangle:
            checks.require(np.tril(numbers, -1) == 0, self.name, "is not upper triangular")
        if self._field == "loss_scale":
            checks.require(numbers > 0, self.name, "must be positive")

    def filled(self, problem: Problem, numbers: Floats) -> Problem:
        if self._is_triangle:
            numbers = numbers[(..., *upper_triangle(numbers.shape[-1]))]
        batches = list(problem.batches)
        batch = batches[self._index]
        stored = list(batch.columns)
        column = np.broadcast_to(stored[self._port], (batch.count, self._space.size)).copy()
        column[self._rows] = _checked_rows(self._space, numbers, self.name)
        stored[self._port] = column
        columns = batch.columns.from_stored(stored, len(batch.families))
        batches[self._index] = replace(batch, columns=columns)
        return replace(problem, batches=batches)

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats:
        if self._field == "sqrt_information":
            return gradient.sqrt_information(self._handle)
        if self._field == "loss_scale":
            return gradient.loss_scale(self._handle)
        return _by_stored_numbers(self._space, numbers, gradient.data(self._handle, self._field))


def _with_grid(batch: Batch, old: GridSpace, new: GridSpace) -> Batch:
    residual = batch.form.residual
    if old not in residual.spaces:
        return batch
    spaces = tuple(new if space == old else space for space in residual.signature.spaces)
    signature = residual.signature._replace(spaces=spaces)
    changed = Residual(residual.kind, signature, residual.listing, residual.constants)
    return replace(batch, form=batch.form._replace(residual=changed))


class _GridValues:
    """For all the factors that read the grid, in one problem."""

    def __init__(self, problem: Problem, grid: Grid) -> None:
        self._space = space = GridSpace(grid)
        self.name = f"The input for {grid}"
        self.shape = grid.values.shape
        self._readers = [
            (Handle(batch.group, batch.rows_in_group), residual.names[residual.spaces.index(space)])
            for batch in problem.batches
            if space in (residual := batch.form.residual).spaces
        ]
        if not self._readers:
            raise InvalidValueError(f"No factor of the graph reads the input {grid}.")
        if grid.values.dtype != np.float64:
            raise VariableTypeError(f"To be an input, {grid} must be made of float64 values.")

    def check(self, numbers: Floats) -> None:
        checks.require(np.isfinite(numbers), self.name, "is NaN or infinite")

    def filled(self, problem: Problem, numbers: Floats) -> Problem:
        new = GridSpace(Grid(numbers.reshape(self.shape), **self._space.grid.settings()))
        return replace(problem, batches=[_with_grid(b, self._space, new) for b in problem.batches])

    def derivative(self, gradient: Gradient, numbers: Floats) -> Floats:
        return functools.reduce(np.add, (gradient.data(*reader) for reader in self._readers))


def slot_of(problem: Problem, given: object) -> Slot:
    match given:
        case Keys():
            return _FixedValues(problem, given)
        case Grid():
            return _GridValues(problem, given)
        case (Handle() as handle, str() as field):
            return _FactorColumn(problem, handle, field)
    raise VariableTypeError(
        "An input is some fixed variables, a grid, or a pair of a handle and a name, "
        f"not {given!r:.60}."
    )


def require_distinct(inputs: Sequence[Any]) -> None:
    """Otherwise a number that another overwrites would still get a derivative."""
    seen: set[Any] = set()
    for given in inputs:
        match given:
            case Keys():
                labels: list[Any] = [(given.family, own) for own in given.ids.ravel().tolist()]
            case (handle, field):
                labels = [(handle.group, field, row) for row in handle.rows.ravel().tolist()]
            case _:
                labels = [given]
        count = len(seen)
        seen.update(labels)
        if len(seen) < count + len(labels):
            raise InvalidValueError(f"The input {given} names some numbers a second time.")
