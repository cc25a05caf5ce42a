"""A model's factors as flat arrays."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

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


def starts_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Where each of these pieces starts, and where the last one ends."""
    starts = np.zeros(np.size(lengths) + 1, np.int64)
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
            f"{owner} holds {weights[tuple(place)]} at {place}: weights are finite and not negative."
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
        old = self.tables
        ends, items, offsets = [old.scopes.start], [old.scopes.items], [old.offsets]
        values, scaled = [old.values], [self.scaled]
        slot, top, log_scale = len(old.scopes.items), len(old.values), self.log_scale
        for scopes, own_offsets, tables in batches:
            ends.append(slot + scopes.shape[1] * np.arange(1, len(scopes) + 1))
            items.append(scopes.ravel())
            offsets.append(np.where(own_offsets < 0, own_offsets, own_offsets + top))
            slot, top = slot + scopes.size, top + tables.size
            if tables.size:
                largest = tables.max(axis=1, keepdims=True)
                largest[largest == 0] = 1
                values.append(tables.ravel())
                # What would round to zero stays above it, so that the kernels see the underflow.
                scaled.append(np.maximum(tables / largest, 1e-300 * (tables > 0)).ravel())
                log_scale += float(np.log(largest)[own_offsets // tables.shape[1]].sum())
        joined = Tables(
            old.sizes if sizes is None else sizes,
            Lists(np.concatenate(ends, dtype=np.int32), np.concatenate(items, dtype=np.int32)),
            np.concatenate(offsets),
            np.concatenate(values),
        )
        return Product(joined, np.concatenate(scaled), log_scale, bool((joined.offsets < 0).any()))

    @functools.cached_property
    def without_parity(self) -> "Product":
        """Each parity factor as a chain of running sums, which are new variables after the others."""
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
