"""Discrete factor graphs: any product of tables and parity checks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.discrete.domain import Selection, repeated, state_names
from factree.discrete.model import Model
from factree.discrete.noisy_max import NoisyMax
from factree.discrete.storage import EVEN, NOISY_MAX, ODD, Batch, Product, as_weights, table_entries
from factree.errors import InvalidValueError, ShapeError
from factree.geometry.checks import require_unmasked
from factree.runtime.arrays import Indices


class FactorGraph(Model):
    """The weight of an assignment is the product of the factors. Nothing is normalised."""

    def __init__(self) -> None:
        super().__init__()
        self._batches: list[Batch] = []
        self._factor_count = 0

    def __repr__(self) -> str:
        counts = f"{len(self._domain.names):,} variables and {self._factor_count:,} factors"
        return f"<FactorGraph of {counts}>"

    def _product(self) -> Product:
        return Product.of_constant(self._domain.sizes()).times(self._batches)

    def add_variable(self, name: str, states: int | Sequence[str] = 2) -> int:
        """Returns its number, which serves wherever its name does."""
        number = self._domain.add(name, state_names(name, states))
        self._compiled = None
        return number

    def add_variables(
        self, name: str, shape: int | Sequence[int], states: int | Sequence[str] = 2
    ) -> NDArray[np.int64]:
        """A family, with members named as in "x[2,5]". Returns their numbers, in that shape."""
        lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        numbers = self._domain.add_family(name, lengths, state_names(name, states))
        self._compiled = None
        return numbers

    def _append(self, batch: Batch) -> range:
        self._batches.append(batch)
        self._compiled = None
        first = self._factor_count
        self._factor_count += len(batch.scopes)
        return range(first, self._factor_count)

    def _add_noisy_max(self, variables: Selection, noisy: NoisyMax) -> None:
        rows = np.array([self._domain.select(variables)], np.int32)
        self._append(Batch(rows, np.array([NOISY_MAX], np.int64), np.zeros((0, 0)), noisy))

    def _named_twice(self, variable: int) -> InvalidValueError:
        return InvalidValueError(f"A factor names {self._domain.names[variable]!r} twice.")

    def _rows(self, scopes: NDArray[np.int64]) -> tuple[Indices, tuple[int, ...]]:
        """The scopes in rows, and the counts of states that they share."""
        rows = scopes.reshape(-1, scopes.shape[-1]).astype(np.int32)
        names = self._domain.names
        ordered = np.sort(rows)
        if (twice := ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]).size:
            raise self._named_twice(twice[0])
        sizes = self._domain.sizes(rows)
        if (unlike := rows[sizes != sizes[0]]).size:
            raise ShapeError(
                f"Factors added in one call need one shape, but {names[unlike[0]]!r} has another "
                "count of states than the first factor's variable in its place."
            )
        return rows, tuple(sizes[0].tolist())

    def add_factor(self, variables: Selection, table: ArrayLike) -> int:
        """One factor, whose table has an axis for each variable. Returns its number."""
        scope = self._domain.select(variables)
        shape = tuple(len(self._domain.states[variable]) for variable in scope)
        table_entries(shape, f"Factor {self._factor_count}")
        weights = as_weights(table, f"The table of factor {self._factor_count}")
        if len(set(scope)) < len(scope):
            raise self._named_twice(repeated(scope))
        if weights.shape != shape:
            raise ShapeError(
                f"The table over {[self._domain.names[variable] for variable in scope]} needs "
                f"shape {shape}, not {weights.shape}."
            )
        rows = np.array([scope], np.int32)
        return self._append(Batch(rows, np.zeros(1, np.int64), weights.reshape(1, -1)))[0]

    def add_factors(self, variables: Sequence[Selection], tables: ArrayLike) -> range:
        """Many factors, from an array of variables for each axis of the table.

        `add_factors([x[:-1], x[1:]], table)` is a chain. There is one table for all, or one for
        each factor along leading axes. Returns the factors' numbers.
        """
        if not isinstance(variables, list | tuple) or not variables:
            raise ShapeError("Give a list with an array of variables for each axis: [a] or [a, b].")
        columns = [self._domain.array(column) for column in variables]
        try:
            scopes = np.stack(np.broadcast_arrays(*columns), axis=-1)
        except ValueError:
            shapes = [column.shape for column in columns]
            raise ShapeError(f"The arrays of variables do not match: {shapes}.") from None
        weights = as_weights(tables, "The array of tables")
        if not scopes.size:
            return range(self._factor_count, self._factor_count)
        rows, shape = self._rows(scopes)
        table_entries(shape, f"Factor {self._factor_count}")
        if weights.shape not in (shape, scopes.shape[:-1] + shape):
            raise ShapeError(
                f"These factors need a table of shape {shape}, or one each in shape "
                f"{scopes.shape[:-1] + shape}, not {weights.shape}."
            )
        flat = weights.reshape(1 if weights.shape == shape else len(rows), -1)
        return self._append(Batch(rows, np.arange(len(rows)) % len(flat) * flat.shape[1], flat))

    def add_parity(self, variables: Selection, odd: ArrayLike = False) -> range:
        """Factors that are 1 where the states along the last axis have an even sum, or else 0."""
        scopes = np.atleast_1d(self._domain.array(variables))
        if not scopes.size:
            raise ShapeError("A parity factor needs at least one variable.")
        rows, shape = self._rows(scopes)
        for variable, size in zip(rows[0], shape, strict=True):
            if size != 2:
                name = self._domain.names[variable]
                raise ShapeError(f"Parity factors need 2 states, and {name!r} has {size}.")
        parities = np.asarray(odd)
        require_unmasked(odd, "odd", parities.ndim)
        if parities.shape not in ((), scopes.shape[:-1]) or not np.isin(parities, (0, 1)).all():
            raise InvalidValueError("odd must be True or False, for all factors or for each.")
        offsets = np.where(parities.ravel(), ODD, EVEN) + np.zeros(len(rows), np.int64)
        return self._append(Batch(rows, offsets, np.zeros((0, 0))))
