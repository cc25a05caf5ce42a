"""A conditional distribution that is held as a few numbers for each parent, with no table."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Indices

FLAG_ENTRIES = 4  # in a chain of flags, for each of the effects; see chains.py


class Chances(NamedTuple):
    """Of less than a level, and of exactly that level."""

    below: NDArray[np.float64]
    at: NDArray[np.float64]


def _chances(effects: NDArray[np.float64]) -> Chances:
    below = np.zeros_like(effects)
    below[..., 1:] = effects[..., :-1].cumsum(axis=-1)
    return Chances(below, effects)


def _highest(first: Chances, second: Chances) -> Chances:
    """Of two independent levels. Nothing is subtracted, so a tiny chance keeps its digits."""
    at = first.at * (second.below + second.at) + first.below * second.at
    return Chances(first.below * second.below, at)


@dataclass(frozen=True, eq=False)
class NoisyMax:
    """Each cause, and a leak, gives a level by itself. The child has the highest (Díez, 1993).

    As a factor, its variables are the causes and then the child, unless that has been observed.
    """

    effects: NDArray[np.float64]  # P(level): a row for each state of each cause, then the leak's
    cause_sizes: tuple[int, ...]
    levels: NDArray[np.int64]  # of the child's states, or only of the one observed
    has_child: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the table that it stands for."""
        return (*self.cause_sizes, len(self.levels)) if self.has_child else self.cause_sizes

    @property
    def first_rows(self) -> NDArray[np.int64]:
        """Where each cause's rows start in `effects`, and then the leak's."""
        return np.cumsum((0, *self.cause_sizes))

    def chances(self) -> Chances:
        """For each row of `effects` and each of `levels`."""
        below, at = _chances(self.effects)
        return Chances(below[:, self.levels], at[:, self.levels])

    def table(self) -> NDArray[np.float64]:
        below, at = self.chances()
        so_far = Chances(below[-1], at[-1])
        for first, end in itertools.pairwise(self.first_rows):
            widened = Chances(*(part[..., np.newaxis, :] for part in so_far))
            so_far = _highest(widened, Chances(below[first:end], at[first:end]))
        return so_far.at.reshape(self.shape)

    def compact(self) -> "NoisyMax | NDArray[np.float64]":
        """Its table, if that is no larger than the chain of tables that would stand for it."""
        chain_entries = self.effects.size * min(self.effects.shape[1], FLAG_ENTRIES)
        entries = math.prod(max(size, 2) for size in self.shape)  # an axis is never free
        return self.table() if entries <= chain_entries else self

    def given(self, states: Sequence[int]) -> "NoisyMax":
        """Without the variables whose state is not negative. Such causes join the leak."""
        *cause_states, child_state = states
        is_free = np.array(cause_states) < 0
        observed_rows = (self.first_rows[:-1] + cause_states)[~is_free]
        leak = functools.reduce(_highest, map(_chances, self.effects[[*observed_rows, -1]])).at
        free_rows = self.effects[:-1][is_free.repeat(self.cause_sizes)]
        rest = dataclasses.replace(
            self,
            effects=np.vstack([free_rows, leak]),
            cause_sizes=tuple(np.compress(is_free, self.cause_sizes).tolist()),
        )
        if child_state < 0:
            return rest
        return dataclasses.replace(rest, levels=self.levels[[child_state]], has_child=False)

    def draw(self, causes: Sequence[Indices], rng: np.random.Generator) -> NDArray[Any]:
        """A state for each draw of the causes."""
        count = len(causes[0])
        bounds = self.effects.cumsum(axis=1)
        bounds = bounds[:, :-1] / bounds[:, -1:]
        highest = np.zeros(count, np.int64)
        for first, states in zip(self.first_rows, [*causes, 0], strict=True):
            own = (bounds[first + states] <= rng.random((count, 1))).sum(axis=1)
            np.maximum(highest, own, out=highest)
        return self.levels.argsort()[highest]
