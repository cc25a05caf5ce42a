"""Moves rows between ranks, none of which ever holds them all."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from factree.backends.mpi.ranks import Ranks
from factree.core.variables import Ids

T = TypeVar("T")


class Route:
    """Takes each row to a given rank. Rows arrive by rank of origin, and then in their order."""

    def __init__(self, ranks: Ranks, destinations: NDArray[Any]) -> None:
        small = destinations.astype(np.min_scalar_type(ranks.size))  # these sort by radix
        self._ranks = ranks
        self._order = np.argsort(small, kind="stable")
        self._sent = np.bincount(small, minlength=ranks.size)
        self._received = ranks.swap_counts(self._sent)

    def send(self, rows: NDArray[Any]) -> NDArray[Any]:
        return self._ranks.exchange(rows.take(self._order, axis=0), self._sent, self._received)

    def reply(self, rows: NDArray[Any]) -> NDArray[Any]:
        """From a row for each that arrived, a row for each that was sent."""
        back = self._ranks.exchange(rows, self._received, self._sent)
        replies = np.empty_like(back)
        replies[self._order] = back
        return replies


def even_cuts(ranks: Ranks, keys: NDArray[Any]) -> NDArray[Any]:
    """The last key of each rank but the last, if each is to get about as many of all the keys."""
    keys = np.sort(keys, kind="stable")
    counts, largest = zip(*ranks.gather((len(keys), int(keys.max(initial=0)))), strict=True)
    wanted = sum(counts) * np.arange(1, ranks.size) / ranks.size
    low, high = (np.full(len(wanted), bound, keys.dtype) for bound in (0, max(largest)))
    while (is_open := low < high).any():
        middle = low + (high - low) // 2
        suffices = ranks.add_up(keys.searchsorted(middle, "right").astype(np.float64)) >= wanted
        low = np.where(is_open & ~suffices, middle + 1, low)
        high = np.where(suffices, middle, high)
    return low


def route_in_order(ranks: Ranks, keys: NDArray[Any]) -> Route:
    """Gives each rank a range of the keys, which are not negative, and about as many rows."""
    return Route(ranks, even_cuts(ranks, keys).searchsorted(keys))


def even_share(ranks: Ranks, lengths: NDArray[Any]) -> tuple[slice, slice]:
    """Of lists that all ranks know: this one's range of them, and of their items."""
    starts = np.append(0, lengths.astype(np.intp).cumsum())
    owners = (starts[1:] - 1).clip(0) * ranks.size // max(starts[-1], 1)
    first, end = owners.searchsorted([ranks.rank, ranks.rank + 1])
    return slice(first, end), slice(starts[first], starts[end])


def scrambled(words: NDArray[Any]) -> Ids:
    """The finaliser of SplitMix64, in which each bit of a word changes about half of them."""
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    mixed: Ids = words ^ (words >> 31)
    return mixed


class Namesakes:
    """Brings together what the ranks say about each id. No rank gives an id twice."""

    def __init__(self, ranks: Ranks, ids: Ids) -> None:
        self._route = Route(ranks, scrambled(ids) % ranks.size)
        self.distinct, self._groups = np.unique(self._route.send(ids), return_inverse=True)
        """This rank's share of all the ids."""
        self._order = np.argsort(self._groups, kind="stable")
        self._starts = self._groups[self._order].searchsorted(np.arange(len(self.distinct)))

    def reduce(self, operation: np.ufunc, rows: NDArray[Any]) -> NDArray[Any]:
        """For each of this rank's ids, the reduction of its row on all the ranks that have it."""
        reduced = operation.reduceat(self._route.send(rows)[self._order], self._starts)
        return self._route.reply(reduced[self._groups])


def all_distinct(ranks: Ranks, ids: Ids, most: float = np.inf) -> Ids | None:
    """Those of all the ranks, ascending, or None if there are over `most`."""
    share = Namesakes(ranks, ids).distinct
    return None if ranks.total(len(share)) > most else np.sort(np.concatenate(ranks.gather(share)))


def dealt(ranks: Ranks, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Deals the first rank's pieces, which are not empty. In the last round some may get b""."""
    while True:
        hand = list(itertools.islice(pieces, ranks.size if ranks.rank == 0 else 0))
        if not ranks.total(len(hand)):
            return
        sent = np.array([*map(len, hand), *[0] * (ranks.size - len(hand))], np.intp)
        cards = np.frombuffer(b"".join(hand), np.uint8)
        yield ranks.exchange(cards, sent, ranks.swap_counts(sent)).tobytes()


def announced(ranks: Ranks, items: Iterator[T]) -> Iterator[T]:
    """The first rank's items, on all the ranks."""
    while box := ranks.from_rank(0, list(itertools.islice(items, int(ranks.rank == 0)))):
        yield box[0]


def funnelled(ranks: Ranks, pieces: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
    """On the first rank, all the ranks' pieces by their places, and on the others as many b"".

    Each rank gives its pieces with ascending places; those of one place go by rank.
    """
    own = list(pieces)[::-1]  # made now, side by side with the other ranks'
    places = ranks.gather([place for place, _ in own])
    for _, owner in sorted((place, rank) for rank, some in enumerate(places) for place in some):
        piece = own.pop()[1] if owner == ranks.rank else b""
        sent = np.array([len(piece), *[0] * (ranks.size - 1)], np.intp)
        yield ranks.exchange(
            np.frombuffer(piece, np.uint8), sent, ranks.swap_counts(sent)
        ).tobytes()
