"""What elimination gives: a conditional for each variable, which together are the rows of R."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.core.factor import Factors
from factree.core.graph import Graph
from factree.core.variables import Keys
from factree.errors import InvalidValueError, MissingValueError, UnderconstrainedError
from factree.gaussian.bayes_tree import BayesTree, bayes_tree
from factree.gaussian.extension import linearize_beside
from factree.gaussian.index import Steps, VariableIndex
from factree.gaussian.triangle import Triangle, substitute_back
from factree.linear.qr import QR
from factree.linear.reflections import fold_rows
from factree.runtime.arrays import NONE, Floats
from factree.symbolic.graph import Lists
from factree.symbolic.ranges import spans_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from factree.gaussian.linear_graph import LinearGraph


@dataclass(frozen=True, eq=False, repr=False)
class Conditional:
    """R step + S separator's steps = d, up to noise of unit covariance."""

    variable: Keys
    separator: list[Keys]
    R: Floats
    S: Floats
    d: Floats

    def __repr__(self) -> str:
        given = f" | {', '.join(map(str, self.separator))}" if self.separator else ""
        return f"p({self.variable}{given})"


class _Rows(NamedTuple):
    """Dense rows [coefficients, right-hand side] on the variables at some ascending places."""

    places: NDArray[Any]
    matrix: Floats


class BayesNet:
    """Iterate for the conditionals in their order, or index by a variable for its own.

    `index` has the eliminated variables in that order, then the others in their separators.
    """

    def __init__(
        self,
        index: VariableIndex,
        count: int,
        root: Triangle,
        target: Floats,
        remaining: "LinearGraph",
    ) -> None:
        self.index = index
        self.remaining = remaining
        self._count = count
        self._root = root
        self._target = target
        self._changed: dict[int, _Rows] = {}  # by place: what updates put in the place of R's rows

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return (
            " ".join(map(repr, self))
            if 0 < len(self) <= 12
            else f"<BayesNet of {len(self):,} conditionals>"
        )

    def _rows(self, place: int, index: VariableIndex) -> _Rows:
        first, end = index.starts[place : place + 2]
        if place in self._changed:
            return self._changed[place]
        if first >= len(self._target):  # a new variable
            return _Rows(np.array([place]), np.zeros((end - first, end - first + 1)))
        starts = self._root.starts[first : end + 1]
        columns = self._root.columns[starts[0] : starts[1]]
        matrix = np.zeros((end - first, len(columns) + 1))
        for row in range(end - first):
            matrix[row, row:-1] = self._root.entries[starts[row] : starts[row + 1]]
        matrix[:, :-1], matrix[:, -1] = matrix[:, columns.argsort()], self._target[first:end]
        return _Rows(np.unique(index.starts.searchsorted(columns, "right") - 1), matrix)

    def _conditional(self, place: int) -> Conditional:
        places, matrix = self._rows(place, self.index)
        variable, *separator = self.index.problem.keys_of(self.index.members[places])
        own, others, target = np.hsplit(matrix.copy(), [len(matrix), -1])
        return Conditional(variable, separator, own, others, target[:, 0])

    def __iter__(self) -> Iterator[Conditional]:
        return map(self._conditional, range(len(self)))

    def __getitem__(self, variable: Keys) -> Conditional:
        places = self.index.places_of(variable)
        if len(places) != 1 or places[0] >= len(self):
            raise InvalidValueError(f"{variable} is not one eliminated variable.")
        return self._conditional(int(places[0]))

    def _current(self) -> tuple[Triangle, Floats]:
        """R and d, with the rows that updates changed."""
        if self._changed:
            index = self.index
            old = self._root
            size = int(self.index.starts[-1])
            sources = np.arange(size)
            target = np.zeros(size)
            target[: len(self._target)] = self._target
            starts = old.starts.tolist()
            entries = [old.entries]
            columns: list[NDArray[Any]] = [old.columns]
            for places, matrix in self._changed.values():
                own = index.columns(places)
                for row, numbers in enumerate(matrix):
                    sources[own[row]], target[own[row]] = len(starts) - 1, numbers[-1]
                    entries.append(numbers[row:-1])
                    columns.append(own[row:])
                    starts.append(starts[-1] + len(own) - row)
            joined = np.concatenate(columns, dtype=np.int32)
            root = Triangle(np.array(starts), joined, np.concatenate(entries))
            self._root = root.take(sources, np.arange(size))
            self._target = target
            self._changed = {}
        return self._root, self._target

    def square_root(self) -> "tuple[csr_array[np.float64], Floats]":
        """The upper triangular R, with whole blocks stored, and d. R' R is the information."""
        from scipy.sparse import csr_array

        (starts, columns, entries), target = self._current()
        shape = len(target), int(self.index.starts[-1])
        root: Any = csr_array((entries, columns, starts), shape=shape, copy=True)
        root.sort_indices()
        return root, target.copy()

    def log_determinant(self) -> float:
        """Of the information matrix of the eliminated variables, given the others."""
        return float(2 * np.log(self._current()[0].diagonal()).sum())

    def _substitute(self, noise: Floats, given: Mapping[Keys, ArrayLike] | None) -> Steps:
        (root, target) = self._current()
        index = self.index
        given = given or {}
        unset = np.arange(len(index)) >= len(self)
        places = index.places[index.problem.select(list(given))]
        places = places[places != NONE]  # the conditionals do not depend on the others
        if (places < len(self)).any():
            raise InvalidValueError("Only variables that were not eliminated can be given.")
        unset[places] = False
        if unset.any():
            raise MissingValueError(
                f"The conditionals depend on {index.variable(int(unset.argmax()))}. "
                "Pass its step in `given`."
            )
        vector = index.vector_of(given)
        size = len(target)
        steps = np.empty((*noise.shape[:-1], len(vector)))
        steps[..., :size], steps[..., size:] = target + noise, vector[size:]
        if size:
            substitute_back(root, steps.reshape(-1), len(vector))
        return Steps(index, steps)

    def solve(self, given: Mapping[Keys, ArrayLike] | None = None) -> Steps:
        """The mean, by back-substitution. A partial net needs the steps that it depends on."""
        return self._substitute(np.zeros(self.index.starts[len(self)]), given)

    def sample(
        self,
        count: int,
        *,
        given: Mapping[Keys, ArrayLike] | None = None,
        rng: np.random.Generator | int | None = None,
    ) -> Steps:
        """Draws from the density, along a first axis."""
        shape = count, self.index.starts[len(self)]
        return self._substitute(np.random.default_rng(rng).standard_normal(shape), given)

    def bayes_tree(self) -> BayesTree:
        """The conditionals gathered into cliques."""
        root = self.square_root()[0]
        index = self.index
        place_at = np.full(index.starts[-1], NONE, np.int32)
        place_at[index.starts[:-1]] = np.arange(len(index))
        leading = root[index.starts[: len(self)]]
        return bayes_tree(
            index, len(self), Lists(leading.indptr.astype(np.int32), place_at[leading.indices])
        )

    def update(self, addition: Graph | Factors) -> list[Keys]:
        """Fold new factors into R as it stands. Returns the variables whose rows changed.

        They are linearised at the same point as before. A graph gives the values of new variables,
        which come last in the order. A failed call changes nothing.
        """
        if len(self.remaining.index):
            raise InvalidValueError(
                "Only a net in which every variable is eliminated can be updated."
            )
        index, runs = linearize_beside(self.index, addition)
        waiting: dict[int, list[_Rows]] = {}
        for run in runs:
            for places, matrix in zip(index.places[run.members], run.matrices, strict=True):
                if len(places):
                    waiting.setdefault(int(places.min()), []).append(
                        _Rows(places, matrix * np.append(np.ones(matrix.shape[1] - 1), -1))
                    )
        queue = sorted({*waiting, *range(len(self), len(index))})
        changed = {}
        while queue:
            place = heapq.heappop(queue)
            changed[place], rest = _fold(index, self._rows(place, index), waiting.pop(place, []))
            if len(rest.places) and len(rest.matrix):
                following = int(rest.places[0])
                if following not in waiting and following < len(self):
                    heapq.heappush(queue, following)
                waiting.setdefault(following, []).append(rest)
        self._changed |= changed
        self.index, self._count = index, len(index)
        return index.problem.keys_of(index.members[list(changed)])


def _fold(index: VariableIndex, own: _Rows, incoming: list[_Rows]) -> tuple[_Rows, _Rows]:
    """A variable's new conditional, and the rows that go on to its separator."""
    places = np.unique(np.concatenate([rows.places for rows in (own, *incoming)]))
    sizes = index.sizes[places]
    starts = sizes.cumsum() - sizes
    spread = []
    for rows in (own, *incoming):
        within = places.searchsorted(rows.places)
        spread.append(np.zeros((len(rows.matrix), sizes.sum() + 1)))
        np.add.at(
            spread[-1].T, np.append(spans_of(starts[within], sizes[within]), -1), rows.matrix.T
        )
    size = len(own.matrix)
    everything = np.concatenate(spread)
    folded = fold_rows(everything[:size], everything[size:])
    if (
        folded.diagonal()[:size] ** 2 <= QR.LEAST_PIVOT * (everything[:, :size] ** 2).sum(axis=0)
    ).any():
        raise UnderconstrainedError(
            f"The new factors do not determine {index.variable(places[0])}. "
            "Add it together with more measurements, or with a prior."
        )
    return _Rows(places, folded[:size]), _Rows(places[1:], folded[size:, size:])
