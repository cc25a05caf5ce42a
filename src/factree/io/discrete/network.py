"""Assembles a Bayes net from the declarations that a reader finds, in any order."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.errors import CycleError, FactreeError, FormatError, LimitError
from factree.io.discrete.text import MOST_IMPLIED, Place, Source
from factree.tables.bayes_net import BayesNet
from factree.tables.conditionals import ROW_TOLERANCE, refusal, row_name, table_shape, wrong_sums
from factree.tables.domain import Domain, state_names
from factree.tables.storage import Floats, starts_of
from factree.tables.structure import parents_first

_FILE_TOLERANCE = 0.0101  # rows typed to two digits, as 0.33 0.33 0.33


class _Table(NamedTuple):
    place: Place
    parents: list[int]
    shape: tuple[int, ...]


class NetBuilder:
    """Declare every variable, then `open` and `fill` each table, then `finish`."""

    def __init__(self, source: Source) -> None:
        self.source, self.domain = source, Domain()
        self.notes: list[str] = []
        self._implied = 0
        self._places: list[Place] = []
        self._tables: dict[int, _Table] = {}
        self._weights: dict[int, list[float]] = {}

    def declare(self, place: Place, name: str, states: Sequence[str]) -> None:
        if "\ufffd" in name + "".join(states):
            raise self.source.error(place, "a name here is not UTF-8 text. Save the file as that.")
        try:
            self.domain.add(name, state_names(name, states))
        except FactreeError as error:
            raise self.source.placed(place, error) from None
        self._places.append(place)

    def not_chance(self, place: Place, name: str, kind: str) -> FormatError:
        complaint = f"{name!r} is a {kind} node. Only discrete chance nodes with tables are read."
        return self.source.error(place, complaint)

    def imply(self, place: Place, entries: int) -> None:
        """Count entries that are not spelt out, so that a small file cannot fill memory."""
        self._implied += entries
        if self._implied > MOST_IMPLIED:
            complaint = f"the file implies over {MOST_IMPLIED:,} entries that it does not list."
            raise self.source.placed(place, LimitError(complaint))

    def open(self, place: Place, name: str, parent_names: Sequence[str]) -> tuple[int, _Table]:
        try:
            child, *parents = map(self.domain.number, (name, *parent_names))
            shape = table_shape(self.domain, name, len(self.domain.states[child]), parents)
        except FactreeError as error:
            raise self.source.placed(place, error) from None
        if child in self._tables:
            raise self.source.error(place, f"{name!r} has a second table.")
        self._tables[child] = _Table(place, parents, shape)
        return child, self._tables[child]

    def fill(self, child: int, words: Sequence[str], *, child_is_slowest: bool = False) -> None:
        place, _, shape = self._tables[child]
        owner = f"the table of {self.domain.names[child]!r}"
        weights = self.source.numbers(words, place, owner)
        if len(words) != (needed := math.prod(shape)):
            raise self.source.error(
                place, f"{owner} needs {needed:,} numbers, found {len(words):,}."
            )
        if child_is_slowest and (rows := needed // shape[-1]) > 1:
            weights = [weight for row in range(rows) for weight in weights[row::rows]]
        self._weights[child] = weights

    def finish(self, normalize: bool) -> BayesNet:
        names, count = self.domain.names, len(self.domain.names)
        if not count:
            raise self.source.error(0, "the file declares no variables.")
        for child in range(count):
            if child not in self._weights:
                raise self.source.error(self._places[child], f"{names[child]!r} has no table.")
        tables = [self._tables[child] for child in range(count)]
        weights = [self._weights[child] for child in range(count)]
        starts = starts_of(list(map(len, weights)))
        values = np.fromiter(itertools.chain.from_iterable(weights), np.float64, starts[-1])
        self._normalize(values, starts, normalize)
        parents = [table.parents for table in tables]
        try:
            parents_first(parents, names)
        except CycleError as error:
            raise FormatError(f"{self.source.path}: {error}") from None
        shaped = [
            values[start:end].reshape(table.shape)
            for table, (start, end) in zip(tables, itertools.pairwise(starts.tolist()), strict=True)
        ]
        net = BayesNet._of_checked(self.domain, parents, list(shaped))
        net.notes += self.notes
        return net

    def _normalize(self, values: Floats, starts: NDArray[np.int64], any_sum: bool) -> None:
        """Rescale the rows of all tables at once."""
        sizes = self.domain.sizes()
        lengths = sizes.repeat((starts[1:] - starts[:-1]) // sizes)
        row_starts = starts_of(lengths)[:-1]
        with np.errstate(over="ignore"):
            sums = np.add.reduceat(values, row_starts)
        misses = abs(sums - 1)
        if misses.max() > ROW_TOLERANCE:
            is_wrong = wrong_sums(sums, math.inf if any_sum else _FILE_TOLERANCE)
            row = int((is_wrong if is_wrong.any() else misses).argmax())
            child = int(starts.searchsorted(row_starts[row], "right")) - 1
            place, parents, _ = self._tables[child]
            own_row = (row_starts[row] - starts[child]) // sizes[child]
            worst = row_name(self.domain, self.domain.names[child], parents, own_row)
            if is_wrong.any():
                raise self.source.error(place, refusal(worst, sums[row]))
            self.notes.append(
                f"Rescaled {np.count_nonzero(misses > ROW_TOLERANCE):,} rows to sum to 1. "
                f"The furthest, {worst}, summed to {sums[row]:.7g}."
            )
        values /= sums.repeat(lengths)
