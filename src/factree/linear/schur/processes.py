"""The processes that share a problem's points, as far as the Schur solvers must know of them."""

from typing import TypeVar

from factree.runtime import host
from factree.runtime.arrays import Floats, Indices

T = TypeVar("T")


class Processes:
    """One process, which has all the points. Several call each method together."""

    most_spans = 32
    """Into how many spans this one divides its points, for threads to share."""

    def add_up(self, numbers: Floats) -> Floats:
        """Replace contiguous numbers by their sums over the processes, and return them."""
        return numbers

    def total(self, number: float) -> float:
        return number

    def gather(self, item: T) -> list[T]:
        """Each one's item, in the same order for all."""
        return [item]

    def memory_bytes(self) -> int:
        """What every one of them may use."""
        return host.memory_bytes()

    def all_pairs(self, pairs: Indices | None, most: int) -> Indices | None:
        """Rows of two that any process has. None if any gives None, or there are over `most`."""
        return pairs


ALONE = Processes()
