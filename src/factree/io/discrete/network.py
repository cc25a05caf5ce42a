"""Assembles a Bayes net from the declarations that a reader finds, in any order."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.discrete.bayes_net import BayesNet
from factree.discrete.conditionals import (
    ROW_TOLERANCE,
    effect_name,
    parent_sizes,
    row_name,
    table_shape,
    wrong_sum_message,
    wrong_sums,
)
from factree.discrete.domain import Domain, state_names
from factree.discrete.noisy_max import NoisyMax
from factree.discrete.storage import starts_of
from factree.discrete.structure import parents_first
from factree.errors import CycleError, FactreeError, FormatError, LimitError
from factree.io.discrete.text import FILE_TOLERANCE, MOST_IMPLIED, Place, Source
from factree.runtime.arrays import Floats

_MOST_WORDS = 32  # of a name without quotes


class _Table(NamedTuple):
    place: Place
    parents: list[int]
    shape: tuple[int, ...]
    is_noisy: bool  # it then holds a noisy-MAX's effects, with the child's highest degree first


class NetBuilder:
    """Declare every variable, then `open` and `fill` each table, then `finish`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.domain = Domain()
        self.notes: list[str] = []
        self._implied = 0
        self._most_words = 1  # in a name that has no quotes
        self._places: list[Place] = []
        self._tables: dict[int, _Table] = {}
        self._weights: dict[int, list[float]] = {}

    def declare(
        self, place: Place, name: str, states: Sequence[str], *, word_count: int = 1
    ) -> None:
        """`word_count` is over 1 for a name that holds spaces and has no quotes."""
        self._most_words = max(self._most_words, min(word_count, _MOST_WORDS))
        if "\ufffd" in name + "".join(states):
            raise self.source.error(place, "a name here is not UTF-8 text. Save the file as that.")
        try:
            self.domain.add(name, state_names(name, states))
        except FactreeError as error:
            raise self.source.located(place, error) from None
        self._places.append(place)

    def names(self, place: Place, words: list[str]) -> list[str]:
        """The declared names that these words spell, or else the words."""
        if self._most_words == 1:
            return words
        readings = [1] + [0] * len(words)  # of the words before each
        last_start = {}
        for start in range(len(words)):
            longest = min(start + self._most_words, len(words))
            for end in range(start + 1, longest + 1) if readings[start] else ():
                if " ".join(words[start:end]) in self.domain.numbers:
                    readings[end] = min(readings[end] + readings[start], 2)
                    last_start[end] = start
        if readings[-1] > 1:
            complaint = f"{' '.join(words)[:80]!r} spells more than one list of variables."
            raise self.source.error(place, f"{complaint} Take the spaces out of their names.")
        if not readings[-1]:
            return words
        found = []
        end = len(words)
        while end:
            found.append(" ".join(words[last_start[end] : end]))
            end = last_start[end]
        return found[::-1]

    def not_chance(self, place: Place, name: str, kind: str) -> FormatError:
        complaint = f"{name!r} is a {kind} node. Only discrete chance nodes with tables are read."
        return self.source.error(place, complaint)

    def imply(self, place: Place, entries: int) -> None:
        """Count entries that are not spelt out, so that a small file cannot fill memory."""
        self._implied += entries
        if self._implied > MOST_IMPLIED:
            complaint = f"the file implies over {MOST_IMPLIED:,} entries that it does not list."
            raise self.source.located(place, LimitError(complaint))

    def open(
        self, place: Place, name: str, parent_names: Sequence[str], *, is_noisy: bool = False
    ) -> tuple[int, _Table]:
        try:
            child, *parents = map(self.domain.number, (name, *parent_names))
            size = len(self.domain.states[child])
            if is_noisy:
                shape: tuple[int, ...] = sum(parent_sizes(self.domain, name, parents)) + 1, size
            else:
                shape = table_shape(self.domain, name, size, parents)
        except FactreeError as error:
            raise self.source.located(place, error) from None
        if child in self._tables:
            raise self.source.error(place, f"{name!r} has a second table.")
        self._tables[child] = _Table(place, parents, shape, is_noisy)
        return child, self._tables[child]

    def fill(
        self,
        child: int,
        words: Sequence[str],
        *,
        child_is_slowest: bool = False,
        rows: NDArray[np.int64] | None = None,
    ) -> None:
        """`rows` says which of the file's rows each of the table's is, if they differ."""
        place, _, shape, _ = self._tables[child]
        owner = f"the table of {self.domain.names[child]!r}"
        weights = self.source.numbers(words, place, owner)
        if len(words) != (needed := math.prod(shape)):
            raise self.source.error(
                place, f"{owner} needs {needed:,} numbers, found {len(words):,}."
            )
        if child_is_slowest and (count := needed // shape[-1]) > 1:
            weights = [weight for row in range(count) for weight in weights[row::count]]
        if rows is not None:
            weights = np.reshape(weights, (-1, shape[-1]))[rows].ravel().tolist()
        self._weights[child] = weights

    def finish(self, normalize: bool) -> BayesNet:
        names = self.domain.names
        count = len(self.domain.names)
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
            self._shaped(table, values[start:end])
            for table, (start, end) in zip(tables, itertools.pairwise(starts.tolist()), strict=True)
        ]
        net = BayesNet._of_checked(self.domain, parents, shaped)
        net.notes += self.notes
        return net

    def _shaped(self, table: _Table, values: Floats) -> Floats | NoisyMax:
        weights = values.reshape(table.shape)
        if not table.is_noisy:
            return weights
        sizes = tuple(len(self.domain.states[parent]) for parent in table.parents)
        return NoisyMax(weights[:, ::-1], sizes, np.arange(table.shape[-1])[::-1]).compact()

    def _normalize(self, values: Floats, starts: NDArray[np.int64], any_sum: bool) -> None:
        """Rescale the rows of all tables at once."""
        sizes = self.domain.sizes()
        lengths = sizes.repeat((starts[1:] - starts[:-1]) // sizes)
        row_starts = starts_of(lengths)[:-1]
        with np.errstate(over="ignore"):
            sums = np.add.reduceat(values, row_starts)
        deviations = abs(sums - 1)
        if deviations.max() > ROW_TOLERANCE:
            is_wrong = wrong_sums(sums, math.inf if any_sum else FILE_TOLERANCE)
            row = int((is_wrong if is_wrong.any() else deviations).argmax())
            child = int(starts.searchsorted(row_starts[row], "right")) - 1
            place, parents, _, is_noisy = self._tables[child]
            own_row = (row_starts[row] - starts[child]) // sizes[child]
            describe = effect_name if is_noisy else row_name
            worst = describe(self.domain, self.domain.names[child], parents, own_row)
            if is_wrong.any():
                raise self.source.error(place, wrong_sum_message(worst, sums[row]))
            self.notes.append(
                f"Rescaled {np.count_nonzero(deviations > ROW_TOLERANCE):,} rows to sum to 1. "
                f"The furthest, {worst}, summed to {sums[row]:.7g}."
            )
        values /= sums.repeat(lengths)
