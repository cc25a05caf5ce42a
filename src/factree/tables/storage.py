"""A model's factors as flat arrays."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.elimination.graph import Indices, Lists
from factree.errors import InvalidValueError, LimitError

Floats: TypeAlias = NDArray[np.float64]

EVEN, ODD = -1, -2  # in place of an offset: a parity factor, which has no table
MOST_ENTRIES = 1 << 28  # of one table
MOST_AXES = 60  # NumPy's arrays have up to 64

_XOR = np.array([1.0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1])  # c = a ^ b; then a = 0; then a = 1


class Batch(NamedTuple):
    """Factors of one shape. Several may start at the same table."""

    scopes: Indices  # a row a factor
    offsets: NDArray[np.int64]  # into `tables`, or EVEN or ODD
    tables: Floats  # a flat row a table


class Tables(NamedTuple):
    """Factor f's table starts at `values[offsets[f]]`, with its last variable varying fastest."""

    sizes: Indices
    scopes: Lists
    offsets: NDArray[np.int64]
    values: Floats

    def unpacked(self) -> Iterator[tuple[list[int], Floats]]:
        """Each factor's variables and table. A parity factor's table is written out."""
        starts, items, sizes = (array.tolist() for array in (*self.scopes, self.sizes))
        for factor, offset in enumerate(self.offsets.tolist()):
            scope = items[starts[factor] : starts[factor + 1]]
            shape = [sizes[variable] for variable in scope]
            entries = table_entries(shape, f"Factor {factor}")
            if offset < 0:
                is_odd = np.bitwise_count(np.arange(entries, dtype=np.int32)) % 2
                yield scope, (is_odd == (offset == ODD)).astype(np.float64).reshape(shape)
            else:
                yield scope, self.values[offset : offset + entries].reshape(shape)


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


def as_weights(table: ArrayLike, owner: str) -> Floats:
    """A checked copy."""
    try:
        weights = np.array(table, np.float64, order="C")
    except (TypeError, ValueError, OverflowError):
        raise InvalidValueError(f"{owner} must be a rectangular array of numbers.") from None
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

    def __init__(self, tables: Tables, scaled: Floats, log_scale: float, has_parity: bool) -> None:
        self.tables, self.scaled, self.log_scale = tables, scaled, log_scale
        self.has_parity = has_parity

    @classmethod
    def of_constant(cls, sizes: Indices) -> "Product":
        scopes = Lists(np.zeros(1, np.int32), np.zeros(0, np.int32))
        return cls(Tables(sizes, scopes, np.zeros(0, np.int64), np.zeros(0)), np.zeros(0), 0, False)

    @functools.cached_property
    def logs(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.tables.values)

    def times(self, batches: Sequence[Batch], sizes: Indices | None = None) -> "Product":
        """With more factors, and perhaps more variables."""
        old, table_shapes = self.tables, [batch.tables.shape for batch in batches]
        counts = np.array([len(batch.scopes) for batch in batches], np.int64)
        arities = np.array([batch.scopes.shape[1] for batch in batches], np.int64)
        table_counts, lengths = np.array(table_shapes, np.int64).reshape(-1, 2).T
        offsets = np.concatenate([old.offsets[:0], *(batch.offsets for batch in batches)])
        is_table = offsets >= 0
        offsets += is_table * starts_of(table_counts * lengths)[:-1].repeat(counts)
        values = np.concatenate([old.values[:0], *(batch.tables for batch in batches)], axis=None)
        lengths = lengths.repeat(table_counts)
        starts = starts_of(lengths)[:-1]
        largest = np.maximum.reduceat(values, starts)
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
        has_parity = self.has_parity or not is_table.all()
        return Product(tables, np.concatenate([self.scaled, scaled]), float(log_scale), has_parity)

    @functools.cached_property
    def without_parity(self) -> "Product":
        """Each parity factor as a chain of running sums, which become the last variables."""
        sizes, scopes, offsets, values = self.tables
        lengths, is_parity = np.diff(scopes.start), offsets < 0
        in_parity = is_parity.repeat(lengths)
        bits, bit_starts = scopes.items[in_parity], starts_of(lengths[is_parity])
        checks = np.arange(len(bit_starts) - 1)
        before = len(sizes) + np.arange(len(bits)) + checks.repeat(lengths[is_parity])
        first, last = len(sizes) + bit_starts[:-1] + checks, len(sizes) + bit_starts[1:] + checks
        links = np.column_stack([before, bits, before + 1]).astype(np.int32)
        ends = np.concatenate([first, last]).astype(np.int32)[:, np.newaxis]
        end_offsets = np.concatenate([0 * checks, 2 * (offsets[is_parity] == ODD)])
        others = Lists(starts_of(lengths[~is_parity]).astype(np.int32), scopes.items[~in_parity])
        rest = Tables(sizes, others, offsets[~is_parity], values)
        return Product(rest, self.scaled, self.log_scale, False).times(
            [
                Batch(links, np.zeros(len(links), np.int64), _XOR[:8].reshape(1, 8)),
                Batch(ends, end_offsets, _XOR[8:].reshape(2, 2)),
            ],
            np.concatenate([sizes, np.full(len(bits) + len(checks), 2, np.int32)]),
        )
