"""Which columns of a matrix belong to which variable."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.core.charts import world_to_body
from factree.core.problem import Problem, Selection
from factree.core.table import FIXED
from factree.core.variables import Keys
from factree.errors import ShapeError, UnknownVariableError
from factree.geometry import checks
from factree.geometry.spaces import SCALAR
from factree.runtime.arrays import NONE, Floats, Indices
from factree.symbolic.ranges import spans_of


@dataclass(frozen=True, eq=False, repr=False)
class VariableIndex:
    """Variables in the order of a matrix's blocks. Iterate for them; `index[keys]` gives columns.

    Fixed variables and held components have no columns. In a family of poses with held components,
    the columns are along the world's axes.
    """

    problem: Problem  # its values are the point of linearisation
    members: Indices  # in the problem's numbering

    @cached_property
    def sizes(self) -> Indices:
        sizes = np.empty(len(self.problem.flags), np.int32)
        for family in self.problem.families.values():
            sizes[family.variables] = family.space.dim - (
                0 if family.held is None else family.held.sum(axis=1)
            )
        return sizes[self.members]

    @cached_property
    def starts(self) -> NDArray[np.intp]:
        """Each variable's first column, and then the count of columns."""
        return np.concatenate([[0], self.sizes.cumsum()])

    @cached_property
    def places(self) -> Indices:
        """By the problem's variables, with one more entry for NONE: the place here, or NONE."""
        places = np.full(len(self.problem.flags) + 1, NONE, np.int32)
        places[self.members] = np.arange(len(self.members))
        return places

    def places_of(self, selection: Selection) -> Indices:
        variables = self.problem.select(selection)
        places = self.places[variables]
        if (places == NONE).any():
            absent = self.problem.keys_of(variables[places == NONE][:1])[0]
            raise UnknownVariableError(
                f"{absent} has no columns here: it is fixed, eliminated or in no factor."
            )
        return places

    def variable(self, place: Any) -> Keys:
        return self.problem.keys_of(self.members[place, np.newaxis])[0]

    def columns(self, places: NDArray[Any]) -> NDArray[np.intp]:
        return spans_of(self.starts[places], self.sizes[places])

    def __getitem__(self, selection: Selection) -> NDArray[np.intp]:
        return self.columns(self.places_of(selection))

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Keys]:
        return iter(self.problem.keys_of(self.members))

    def __repr__(self) -> str:
        return f"<VariableIndex of {len(self):,} variables in {self.starts[-1]:,} columns>"

    def components(self, keys: Keys, *, required: bool = True) -> NDArray[np.intp]:
        """Shape (variables, dim): the column of each component, or NONE if it is fixed.

        A variable that is absent for another reason is an error if it is `required`.
        """
        family, rows = self.problem.locate(keys)
        is_free = np.ones((len(rows), family.space.dim), np.bool_)
        is_free[self.problem.flags[family.variables][rows] & FIXED != 0] = False
        if not required:
            is_free[self.places[family.variables][rows] == NONE] = False
        if family.held is not None:
            is_free &= ~family.held[rows]
        columns = np.full(is_free.shape, NONE)
        columns[is_free] = self[keys.family[keys.ids.ravel()[is_free.any(axis=1)]]]
        return columns

    def to_body(self, keys: Keys) -> Floats | None:
        """What takes each variable's columns to a step for `retract`; None if they are one."""
        family, rows = self.problem.locate(keys)
        return (
            world_to_body(family.space, family.rows_in(self.problem.values)[rows])
            if family.in_world_axes
            else None
        )

    def vector_of(self, steps: Mapping[Keys, ArrayLike]) -> Floats:
        """A vector with these steps in their columns, and zeros elsewhere."""
        vector = np.zeros(self.starts[-1] + 1)
        for keys, step in steps.items():
            columns = self.components(keys, required=False)
            what = f"The step of {keys}"
            numbers = checks.as_array(step, what)
            tail = () if keys.family.space == SCALAR else columns.shape[1:]
            if numbers.shape not in (tail, keys.ids.shape + tail):
                raise ShapeError(
                    f"{what} must have shape {keys.ids.shape + tail}, not {numbers.shape}."
                )
            checks.require(np.isfinite(numbers), what, "is NaN or infinite")
            rows = numbers.reshape(-1, columns.shape[1], 1)
            if (changes := self.to_body(keys)) is not None:
                rows = np.linalg.inv(changes) @ rows
            vector[columns] = rows[..., 0]
        return vector[:-1]


@dataclass(frozen=True, eq=False)
class Steps:
    """Steps from the point of linearisation: `vector` has a column for each of `index`'s."""

    index: VariableIndex
    vector: Floats

    def __getitem__(self, keys: Keys) -> Any:
        """Steps for `retract`: shape (..., dim) after any axis of samples, or (...) for scalars."""
        columns = self.index.components(keys)
        padded = np.concatenate([self.vector, np.zeros((*self.vector.shape[:-1], 1))], axis=-1)
        tail = () if keys.family.space == SCALAR else columns.shape[1:]
        steps = padded[..., columns]
        if (changes := self.index.to_body(keys)) is not None:
            steps = (changes @ steps[..., np.newaxis])[..., 0]
        return steps.reshape((*self.vector.shape[:-1], *keys.ids.shape, *tail))[()]
