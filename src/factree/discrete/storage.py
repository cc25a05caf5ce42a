"""A model's factors as flat arrays."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.discrete.noisy_max import NoisyMax
from factree.errors import InvalidValueError, LimitError
from factree.geometry.checks import require_unmasked
from factree.runtime.arrays import Floats, Indices
from factree.symbolic.graph import Lists

# In place of an offset: a parity factor, which has no table.
EVEN = -1
ODD = -2
NOISY_MAX = -3  # likewise
MOST_ENTRIES = 1 << 28  # of one table
MOST_AXES = 60  # NumPy's arrays have up to 64


class Batch(NamedTuple):
    """Factors of one shape. Several may start at the same table."""

    scopes: Indices  # a row a factor
    offsets: NDArray[np.int64]  # into `tables`, or EVEN, ODD or NOISY_MAX
    tables: Floats  # a flat row a table
    noisy: NoisyMax | None = None  # the batch's one factor, if it is such


class Tables(NamedTuple):
    """Factor f's table starts at `values[offsets[f]]`, with its last variable varying fastest."""

    sizes: Indices
    scopes: Lists
    offsets: NDArray[np.int64]
    values: Floats


def starts_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Where each of these pieces starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(np.asarray(lengths, np.int64), out=starts[1:])
    return starts


def table_entries(shape: Sequence[int], owner: str) -> int:
    if len(shape) > MOST_AXES or (entries := math.prod(shape)) > MOST_ENTRIES:
        raise LimitError(
            f"{owner} would be a table over {len(shape):,} variables that is too large: the limits "
            f"are {MOST_ENTRIES:,} entries and {MOST_AXES} variables."
        )
    return entries


def as_table(weights: Floats | NoisyMax, owner: str) -> Floats:
    """A copy, or a noisy-MAX written out."""
    if not isinstance(weights, NoisyMax):
        return weights.copy()
    table_entries(weights.shape, f"{owner} is a noisy-OR or noisy-MAX. Written out, it")
    return weights.table()


def as_weights(table: ArrayLike, owner: str) -> Floats:
    """A checked copy."""
    try:
        weights = np.array(table, np.float64, order="C")
    except (TypeError, ValueError, OverflowError):
        raise InvalidValueError(f"{owner} must be a rectangular array of numbers.") from None
    require_unmasked(table, owner, weights.ndim)
    if weights.size and not (weights.min() >= 0 and weights.max() < math.inf):
        place = np.argwhere(~((weights >= 0) & (weights < math.inf)))[0].tolist()
        raise InvalidValueError(
            f"{owner} holds {weights[tuple(place)]} at {place}: weights are finite, from 0."
        )
    return weights


class Product:
    """The function that a model stands for, in the forms that the kernels read.

    `scaled` is the values with each table divided by its largest entry, so that products only
    shrink. `log_scale` is what that took out of the whole.
    """

    def __init__(
        self, tables: Tables, scaled: Floats, log_scale: float, noisy: Mapping[int, NoisyMax]
    ) -> None:
        self.tables = tables
        self.scaled = scaled
        self.log_scale = log_scale
        self.noisy = noisy  # by factor

    @classmethod
    def of_constant(cls, sizes: Indices) -> "Product":
        scopes = Lists(np.zeros(1, np.int32), np.zeros(0, np.int32))
        return cls(Tables(sizes, scopes, np.zeros(0, np.int64), np.zeros(0)), np.zeros(0), 0, {})

    @functools.cached_property
    def logs(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.tables.values)

    def times(
        self, batches: Sequence[Batch], sizes: Indices | None = None, *, rescale: bool = True
    ) -> "Product":
        """With more factors, and perhaps more variables.

        Conditional tables that a query may leave out must not be rescaled, and need not be.
        """
        old = self.tables
        table_shapes = [batch.tables.shape for batch in batches]
        counts = np.array([len(batch.scopes) for batch in batches], np.int64)
        arities = np.array([batch.scopes.shape[1] for batch in batches], np.int64)
        table_counts, lengths = np.array(table_shapes, np.int64).reshape(-1, 2).T
        offsets = np.concatenate([old.offsets[:0], *(batch.offsets for batch in batches)])
        is_table = offsets >= 0
        offsets += is_table * starts_of(table_counts * lengths)[:-1].repeat(counts)
        values = np.concatenate([old.values[:0], *(batch.tables for batch in batches)], axis=None)
        lengths = lengths.repeat(table_counts)
        starts = starts_of(lengths)[:-1]
        largest = np.maximum.reduceat(values, starts) if rescale else np.ones(len(starts))
        largest[largest == 0] = 1
        # What would round to zero stays above it, so that the kernels see the underflow.
        scaled = np.maximum(values / largest.repeat(lengths), 1e-300 * (values > 0))
        log_scale = self.log_scale + np.log(largest)[starts.searchsorted(offsets[is_table])].sum()
        ends = len(old.scopes.items) + arities.repeat(counts).cumsum()
        scopes = Lists(
            np.concatenate([old.scopes.start, ends], dtype=np.int32),
            np.concatenate([old.scopes.items, *(batch.scopes for batch in batches)], axis=None),
        )
        tables = Tables(
            old.sizes if sizes is None else sizes,
            scopes,
            np.concatenate([old.offsets, offsets + is_table * len(old.values)]),
            np.concatenate([old.values, values]),
        )
        noisy = dict(self.noisy)
        for batch, first in zip(batches, starts_of(counts).tolist(), strict=False):
            if batch.noisy:
                noisy[len(old.offsets) + first] = batch.noisy
        return Product(tables, np.concatenate([self.scaled, scaled]), float(log_scale), noisy)

    def only_tables(self) -> "Product":
        """Without the factors that have no table."""
        sizes, scopes, offsets, values = self.tables
        lengths = np.diff(scopes.start)
        is_table = offsets >= 0
        starts = starts_of(lengths[is_table]).astype(np.int32)
        kept = Lists(starts, scopes.items[is_table.repeat(lengths)])
        tables = Tables(sizes, kept, offsets[is_table], values)
        return Product(tables, self.scaled, self.log_scale, {})

    def factors(self) -> Iterator[tuple[list[int], Floats | NoisyMax]]:
        """Each factor's variables and weights. A parity factor's table is written out."""
        sizes, scopes, offsets, values = self.tables
        starts = scopes.start.tolist()
        items = scopes.items.tolist()
        for factor, offset in enumerate(offsets.tolist()):
            scope = items[starts[factor] : starts[factor + 1]]
            if offset == NOISY_MAX:
                yield scope, self.noisy[factor]
                continue
            shape = sizes[scope].tolist()
            entries = table_entries(shape, f"Factor {factor}")
            if offset < 0:
                is_odd = sum(np.indices(shape, np.int8, sparse=True)) % 2
                yield scope, np.asarray(is_odd == (offset == ODD), np.float64)
            else:
                yield scope, values[offset : offset + entries].reshape(shape)
