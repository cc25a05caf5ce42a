"""The rows of R in plain arrays, and back-substitution in them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from factree.runtime.arrays import Floats, Indices
from factree.runtime.kernel import kernel
from factree.symbolic.graph import indices


class Triangle(NamedTuple):
    """Compressed rows. Each starts with its diagonal entry; the others are in any order."""

    starts: NDArray[np.int64]
    columns: Indices
    entries: Floats

    def diagonal(self) -> Floats:
        return self.entries[self.starts[:-1]]

    def take(self, rows: NDArray[np.intp], names: NDArray[np.intp]) -> "Triangle":
        """Some rows, in which each column has the number that `names` gives it."""
        starts = np.zeros(len(rows) + 1, np.int64)
        (self.starts[1:] - self.starts[:-1])[rows].cumsum(out=starts[1:])
        taken = Triangle(starts, indices(int(starts[-1])), np.empty(starts[-1]))
        _copy_rows(self, rows, names, taken)
        return taken


@kernel
def _copy_rows(
    source: Triangle, rows: NDArray[np.intp], names: NDArray[np.intp], target: Triangle
) -> None:
    for row in range(len(rows)):
        shift = source.starts[rows[row]] - target.starts[row]
        for at in range(target.starts[row], target.starts[row + 1]):
            target.columns[at] = names[source.columns[at + shift]]
            target.entries[at] = source.entries[at + shift]


@kernel
def substitute_back(root: Triangle, vectors: Floats, width: int) -> None:
    """In place, on vectors that have each row's right-hand side and then the given unknowns."""
    for first in range(0, len(vectors), width):
        for row in range(len(root.starts) - 2, -1, -1):
            rest = vectors[first + row]
            for at in range(root.starts[row] + 1, root.starts[row + 1]):
                rest -= root.entries[at] * vectors[first + root.columns[at]]
            vectors[first + row] = rest / root.entries[root.starts[row]]
